"""Checks that a study can ask for on a report's options, so that a mistake costs no measuring.

Each takes the options that were given for the study, and may put them in their one spelling.
"""

import os
from typing import Any

from stepbench.errors import choose, whole_number
from stepbench.processes import parallel

READING = ("limit", "seed", "key", "energy_unit", "length_unit", "force_unit", "gradients")


def images(options: dict[str, Any]) -> None:
    """Check `models`, `modes`, `batch`, `size`, `input` and `workers` of an image model."""
    for count in options.get("workers", ()):
        whole_number("workers", count, parallel.MAX_LOCAL)
    axes = {"model": "models", "mode": "modes", "batch": "batch", "size": "size", "input": "input"}
    if options.keys() & set(axes.values()):
        from stepbench.experiments import sweeping
        from stepbench.workloads import cnn, zoo

        if "models" in options:  # A notebook runs in another folder.
            options["models"] = list(map(zoo.check_name, options["models"]))
        grid = {axis: options[option] for axis, option in axes.items() if option in options}
        sweeping.plan(cnn.build, grid | {"device": "cpu"}, "cnn")


def molecules(options: dict[str, Any]) -> None:
    """Check `molecules` with their `reading` options, and a `batch` of conformers."""
    for size in options.get("batch", ()):
        whole_number("batch", size, 100_000)
    if options.keys() & {"molecules", "reading"}:
        from stepbench.workloads.ani import read_molecules, training

        if "molecules" in options:
            options["molecules"] = os.path.abspath(os.path.expanduser(options["molecules"]))
        reading = options.get("reading", {})
        for name in reading:
            choose("reading option", name, READING)
        whole_number("limit", reading.get("limit", 1), 10**8)
        some = read_molecules(options.get("molecules"), **reading | {"limit": 100, "quiet": True})
        training.survey(some)


def digits(options: dict[str, Any]) -> None:
    """Check a folder that is given as `mnist`."""
    if options.get("mnist") not in (None, "sample", "download"):
        from stepbench.workloads.digits import read

        options["mnist"] = os.path.abspath(os.path.expanduser(options["mnist"]))
        read(options["mnist"])
