"""`report`: measuring a plan of pages into a folder, without destroying what is there."""

import math
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from stepbench import progress
from stepbench.errors import OUT_OF_TIME, InputError
from stepbench.experiments import ceilings, storage
from stepbench.experiments.fingerprint import Fingerprint
from stepbench.experiments.surroundings import Surroundings
from stepbench.jobs import disturbance
from stepbench.processes import machine
from stepbench.report import (
    copies,
    findings,
    guard,
    manifest,
    page_runs,
    parameters,
    rendering,
    schedule,
    tables,
    trust,
)
from stepbench.report.execution import NotebookFailed
from stepbench.report.rendering import DEVICES, INDEX
from stepbench.report.run import MANIFEST, Run
from stepbench.report.studies import Page
from stepbench.results import auditing, record, store
from stepbench.results.screening import screen

# What sweeps and notebooks in JupyterLab leave in a folder.
STORED = (*record.KINDS, "plans", findings.FOLDER)


def _claim(folder: Path, hardware: list[str], fresh: bool) -> list[Page]:
    """Make sure that a new report in `folder` destroys nothing. Returns the pages it replaces."""
    store.refuse_committed(folder)
    if not (folder / MANIFEST).exists():
        present = folder.iterdir() if folder.is_dir() else ()
        if foreign := sorted(p.name for p in present if p.name not in STORED and p.name[0] != "."):
            raise InputError(
                f"{folder} holds other files, such as {foreign[0]}; choose a new folder"
            )
        return []
    if Run(folder).members():
        raise InputError(f"{folder} holds joined runs; choose another folder")
    pages, measured_on = manifest.read(folder)
    if measured_on != hardware and not fresh:
        raise InputError(
            f"{folder} was measured on other hardware ({', '.join(map(str, measured_on))}); choose "
            "another folder, rebuild it with `make render`, or overwrite it with FRESH=1"
        )
    return pages


def _faults(folder: Path, pages: list[Page]) -> list[str]:
    invalid = (each for each in findings.gather(folder) if each.sentence == findings.INVALID)
    failed = [f"{page.title} failed: {page.failure}" for page in pages if page.failed]
    return failed + [f"{each.title}: {each.sentence}" for each in invalid]


def _measure(
    folder: Path, pages: list[Page], state: schedule.Unfinished, kept: dict[str, Any], end: float
) -> dict[str, Any]:
    """Execute the pages. Set each one's `failure`, and return the others' notebooks."""
    able = []
    for page in pages:
        if obstacle := page.obstacle:
            page.failure = None
            progress.note(obstacle)
        else:
            able.append(page)
    users = [page for page in able if page.notebook]
    readers = [page for page in users if parameters.read(page_runs.source(folder, page)).uses_run]
    kept = {name: each for name, each in kept.items() if name not in [p.name for p in readers]}
    order = schedule.Schedule(
        folder, state, kept, partial(page_runs.executed, folder, fresh=state.fresh), end
    )
    # Users' pages come first, except those that may read our results. These get half of the time.
    order.measure([page for page in users if page not in readers], in_passes=False)
    ours = [page for page in able if page not in users]
    order.measure(ours, True, 0.5 if readers else 1)
    order.settle(ours)
    order.measure(readers, in_passes=False)
    order.settle(users)

    # The audit may find a case wrong only beside the cases of a later page.
    cases = screen(Run(folder).cases())
    wrong = set(cases.file[cases.status == auditing.WRONG])
    stale = [
        page
        for page in able
        if isinstance(order.outcomes.get(page.name), dict)
        and (order.is_outdated(page) or wrong & {e.file for e in Run(folder).entries(page.key)})
    ]
    for page in stale:  # If the run goes on, they may have more to measure.
        state.rank_left.setdefault(page.name, schedule.PASSES[-2])
    outcomes = order.outcomes | page_runs.drawn(folder, stale, state.fresh, order.end)
    for page in able:
        outcome = outcomes.get(page.name, NotebookFailed(OUT_OF_TIME))
        page.failure = str(outcome) if isinstance(outcome, NotebookFailed) else None
    return {page.name: outcomes[page.name] for page in able if not page.failure}


def _command(folder: Path, pages: list[Page]) -> str:
    """Return a digest of all that a command must have in common with one that it goes on from."""
    sources = [Path(page.notebook or page_runs.source(folder, page)).read_bytes() for page in pages]
    asked = [(page.name, page.notebook, page.parameters) for page in pages]
    return record.digest([str(folder.resolve()), storage.key_of([Fingerprint(sources, asked)])])


def _unfinished(folder: Path, command: str, around: Surroundings) -> schedule.Unfinished | None:
    """Return the run to go on with, unless a file that it may have read has changed."""
    if (folder / schedule.FILE).exists() and (change := around.change()):
        progress.note(f"Starting the unfinished run again, as {change}.")
        return None
    return schedule.Unfinished.read(folder, command)


def _watch(around: Surroundings, page: Page) -> None:
    """Note the files that a page may read. A study adds those of its workloads as it runs."""
    given = Fingerprint(page.parameters)
    if page.notebook:
        cells = [cell.source for cell in parameters.load(Path(page.notebook)).cells]
        around.watch([str(Path(page.notebook).parent), *cells, *given.mentions])
    elif given.unknown:
        around.watch(given.mentions)


def _clear(folder: Path, pages: list[Page], going_on: bool, fresh: bool) -> dict[str, Any]:
    """Remove these old pages, which would misstate the results after an interruption.

    Return the notebooks of those that a run which goes on need not execute again.
    """
    paths = {page.name: folder / f"{page.name}.ipynb" for page in pages if not page.failure}
    kept = {
        name: parameters.load(path) for name, path in paths.items() if going_on and path.exists()
    }
    for name in (INDEX, DEVICES, *(page.name for page in pages)):
        for suffix in (".ipynb", ".html"):
            (folder / f"{name}{suffix}").unlink(missing_ok=True)
    for name in ("cases.csv", *([ceilings.FILE] if fresh else [])):
        (folder / name).unlink(missing_ok=True)
    for derived in ("figures", findings.FOLDER, *([] if going_on else ["plans"])):
        shutil.rmtree(folder / derived, ignore_errors=True)
    return kept


def report(
    folder: Path, pages: list[Page], fresh: bool = False, end: float = math.inf
) -> list[str]:
    """Measure every page and build the report. Returns a line for each notebook that failed.

    It ends by `end`, a value of `time.monotonic`, and leaves the least important results for later.
    """
    hardware = sorted({device["name"] for device in machine.describe()["devices"].values()})
    disturbance.limit()  # A bad value is refused before any page is removed.
    _claim(folder, hardware, fresh)  # before the lock file is put there
    with store.locked(folder, "report"):
        own = {page.study: copies.source(Path(page.notebook)) for page in pages if page.notebook}
        command, around = _command(folder, pages), Surroundings(folder)
        earlier = None if fresh else _unfinished(folder, command, around)
        if earlier is None:
            around.begin()
        state = earlier or schedule.Unfinished(command, fresh)
        kept = _clear(folder, _claim(folder, hardware, fresh), earlier is not None, fresh)
        for page in pages:
            page.failure = "the run was interrupted"
            _watch(around, page)
            if page.notebook:
                store.write(page_runs.source(folder, page), own[page.study])
                trust.remember(parameters.load(page_runs.source(folder, page)), page)
                page.home = guard.remember_home(Path(page.notebook).parent)
        manifest.write(folder, pages, hardware)
        state.write(folder)

        notebooks = _measure(folder, pages, state, kept, end)
        manifest.write(folder, pages, hardware)
        rendering.publish(folder, pages, notebooks)
        left = tables.postponed(Run(folder).overview(), Run(folder).failures())
        if left:
            state.write(folder)
            again = "without FRESH " if fresh else ""
            progress.note(f"{left} Run the same command {again}to go on from here.")
        else:
            (folder / schedule.FILE).unlink()
            around.forget()
    return _faults(folder, pages)
