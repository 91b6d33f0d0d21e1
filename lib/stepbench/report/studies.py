"""Which notebooks a report executes, and with which parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepbench import names
from stepbench.errors import choose, duration
from stepbench.results.record import slug
from stepbench.timing import machine, worker

NOTEBOOKS = {"cnn": "01_cnn.ipynb"}
SUMMARY = "summary.ipynb"


@dataclass
class Page:
    """One execution of a study's notebook."""

    name: str
    title: str
    study: str
    parameters: dict[str, Any]
    failure: str | None = None


def source(notebook: str) -> Path:
    """A notebook as it ships: inside an installed package, or at the top of a checkout."""
    package = Path(__file__).parents[1]
    installed = package / "notebooks" / notebook
    return installed if installed.exists() else package.parents[1] / "notebooks" / notebook


def default_precisions(profile: str, device: str) -> list[str]:
    if profile == "smoke":
        return ["fp32"]
    extra = ["tf32", "amp-bf16"] if profile == "quick" and device != "cpu" else []
    return ["fp32", "fp16", "fp64", *extra]


def _check_cnn_options(options: Mapping[str, Any]) -> None:
    if not options.keys() & {"models", "modes", "batch", "size"}:
        return
    from stepbench import sweeping
    from stepbench.workloads import cnn

    axes = {"model": "models", "mode": "modes", "batch": "batch", "size": "size"}
    grid = {axis: options[option] for axis, option in axes.items() if option in options}
    sweeping.plan(cnn.build, grid | {"device": "cpu"}, "cnn")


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
    for name in options.keys() & {"seconds", "timeout"}:
        duration(name, options[name])
    worker.start_server()  # It imports torch while the models are checked.
    _check_cnn_options(options)
    return [
        Page(
            name=slug(Path(NOTEBOOKS[study]).stem, device, precision),
            title=f"CNNs: {device} {precision}",
            study=study,
            parameters={"profile": profile, "device": device, "precision": precision, **options},
        )
        for study in studies
        for device in dict.fromkeys(map(machine.device, devices or ["auto"]))
        for precision in precisions or default_precisions(profile, device)
    ]
