"""Which notebooks a report executes, and with which parameters."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepbench import names, places
from stepbench.errors import InputError, choose, duration, whole_number
from stepbench.processes import machine, parallel, worker
from stepbench.results import community
from stepbench.results.record import slug
from stepbench.workloads import digits

NOTEBOOKS = {
    "cnn": "01_cnn.ipynb",
    "scaling": "02_scaling.ipynb",
    "sgd": "03_sgd.ipynb",
    "ani": "04_ani.ipynb",
    "ode": "05_ode.ipynb",
    "published": "06_published.ipynb",
    "community": "07_community.ipynb",
}
# The options that each study's notebook takes, beside `seconds` and `timeout`.
OPTIONS = {
    "cnn": ("models", "modes", "batch", "size", "input"),
    "scaling": ("models", "batch", "size", "input", "workers"),
    "sgd": ("mnist",),
    "ani": ("molecules", "reading", "batch"),
    "ode": (),
    "published": (),
    "community": (),
}
READING = ("limit", "seed", "key", "energy_unit", "length_unit", "force_unit", "gradients")
TITLES = {"scaling": "Scaling"}
SUMMARY, JOINED = "summary.ipynb", "side_by_side.ipynb"


@dataclass
class Page:
    """One execution of a study's notebook."""

    name: str
    title: str
    study: str
    parameters: dict[str, Any]
    failure: str | None = None

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be executed on this machine, which is no failure."""
        absent = self.study == "community" and not community.available()
        return f"{self.title}: {community.ABSENT}" if absent else None


def source(notebook: str) -> Path:
    return places.shipped("notebooks") / notebook


def default_precisions(profile: str, device: str) -> list[str]:
    if profile == "smoke":
        return ["fp32"]
    extra = ["tf32", "amp-bf16"] if profile == "quick" and device != "cpu" else []
    return ["fp32", "fp16", "fp64", *extra]


def _check_cnn_options(options: dict[str, Any]) -> None:
    if not options.keys() & set(OPTIONS["cnn"]):
        return
    from stepbench.experiments import sweeping
    from stepbench.workloads import cnn, zoo

    if "models" in options:  # A notebook runs in another folder.
        options["models"] = list(map(zoo.check_name, options["models"]))
    axes = {"model": "models", "mode": "modes", "batch": "batch", "size": "size", "input": "input"}
    grid = {axis: options[option] for axis, option in axes.items() if option in options}
    sweeping.plan(cnn.build, grid | {"device": "cpu"}, "cnn")


def _check_ani_options(options: dict[str, Any]) -> None:
    if not options.keys() & {"molecules", "reading"}:
        return
    from stepbench.workloads.ani import read_molecules, training

    if "molecules" in options:
        options["molecules"] = os.path.abspath(os.path.expanduser(options["molecules"]))
    reading = options.get("reading", {})
    for name in reading:
        choose("reading option", name, READING)
    whole_number("limit", reading.get("limit", 1), 10**8)
    some = read_molecules(options.get("molecules"), **reading | {"limit": 100, "quiet": True})
    training.survey(some)


def plan(
    studies: Sequence[str] | None,
    profile: str,
    devices: Sequence[str] | None,
    precisions: Sequence[str] | None,
    options: Mapping[str, Any],
) -> list[Page]:
    """Every page of a report. All names are checked here, before anything is measured."""
    studies = [choose("study", study, NOTEBOOKS) for study in dict.fromkeys(studies or NOTEBOOKS)]
    choose("profile", profile, names.PROFILES)
    precisions = list(dict.fromkeys(map(names.precision, precisions or ())))
    options = {name: value for name, value in options.items() if value is not None}
    shared = {
        name: duration(name, options.pop(name))
        for name in ("seconds", "timeout")
        if name in options
    }
    for name in options:
        if not any(name in OPTIONS[study] for study in studies):
            raise InputError(
                f"{name} has no effect on the study {' or '.join(studies)}; leave it out"
            )
    worker.start_server()  # It imports torch while the options are checked.
    for count in options.get("workers", ()):
        whole_number("workers", count, parallel.MOST_LOCAL)
    if images := "cnn" in studies or "scaling" in studies:
        _check_cnn_options(options)
    elif "batch" in options:
        options["batch"] = [whole_number("batch", size, 100_000) for size in options["batch"]]
    if "ani" in studies:
        _check_ani_options(options)
    if options.get("mnist") not in (None, "sample", "download"):
        options["mnist"] = os.path.abspath(os.path.expanduser(options["mnist"]))
        digits.read(options["mnist"])

    pages = []
    for study in (study for study in NOTEBOOKS if study in studies):
        own = shared | {name: options[name] for name in OPTIONS[study] if name in options}
        if study == "ani" and images:
            own.pop("batch", None)  # It counts images then.
        chosen = list(dict.fromkeys(map(machine.device, devices or ["auto"])))
        if study in ("published", "community"):  # one page for all devices
            parameters = (
                {"profile": profile, "devices": chosen, **own} if study == "published" else {}
            )
            pages.append(Page(Path(NOTEBOOKS[study]).stem, study.title(), study, parameters))
            continue
        for device in chosen:
            settings = [{"device": device}]
            if study == "scaling" and precisions:
                own["precisions"] = precisions
            if study == "cnn":
                each = precisions or default_precisions(profile, device)
                settings = [{"device": device, "precision": precision} for precision in each]
            for setting in settings:
                name = slug(Path(NOTEBOOKS[study]).stem, *setting.values())
                title = f"{TITLES.get(study, study.upper())}: {' '.join(setting.values())}"
                pages.append(Page(name, title, study, {"profile": profile, **setting, **own}))
    return pages
