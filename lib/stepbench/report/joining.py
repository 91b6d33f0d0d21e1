"""`join`: finished runs, copied into one report that shows them side by side."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from stepbench.errors import InputError
from stepbench.report import building
from stepbench.report.run import MANIFEST, MEMBERS
from stepbench.results import record, store

MAX_RUNS = 16


def _ignored(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if name.startswith(".") or Path(folder, name).is_symlink()]


def join(runs: Sequence[Path], out: Path) -> None:
    """`out` must be new, so that no run is ever lost to a copy."""
    runs = list(dict.fromkeys(run.resolve() for run in runs))
    if not 2 <= len(runs) <= MAX_RUNS:
        raise InputError(f"give 2 to {MAX_RUNS} different runs, not {len(runs)}")
    hardware = {name for run in runs for name in building.read_manifest(run)[1]}
    for run in runs:
        if (run / MEMBERS).is_dir():
            raise InputError(f"{run} is itself joined; name the runs in {run / MEMBERS}")
        if out.resolve().is_relative_to(run):
            raise InputError(f"{out} lies in one of the runs; choose another folder")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} is not empty; remove it, or choose a new folder")
    try:
        for number, run in enumerate(runs, 1):
            copy = out / MEMBERS / record.slug(f"{number:02}", run.name)
            shutil.copytree(run, copy, ignore=_ignored, copy_function=shutil.copyfile)
        store.write_json(out / MANIFEST, {"hardware": sorted(hardware), "pages": []})
        building.render(out)
    except BaseException:
        shutil.rmtree(out, ignore_errors=True)
        raise
