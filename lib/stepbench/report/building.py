"""`report` and `render`: from a plan of pages to a folder of notebooks, HTML, figures and a CSV."""

import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd

from stepbench.errors import InputError
from stepbench.processes import machine
from stepbench.report import execution, findings, guard, html, parameters, studies
from stepbench.report.run import MANIFEST, MEMBERS, Run
from stepbench.report.studies import Page
from stepbench.results import frame, record, store

INDEX, DEVICES = "index", "side_by_side"  # the pages that no study makes
# What sweeps and notebooks in JupyterLab leave in a folder.
STORED = (*record.KINDS, "plans", findings.FOLDER)


def read_manifest(folder: Path) -> tuple[list[Page], list[str]]:
    """A run's pages, and the names of the hardware it was measured on."""
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(
            f"{folder} is not a report's folder (no {MANIFEST}); run `make report` first"
        )
    manifest = record.read_json(path)
    try:
        pages = [Page(**page) for page in manifest["pages"]]
        if all(page.name == record.slug(page.name) for page in pages):
            return pages, manifest["hardware"]
    except (KeyError, TypeError):
        pass
    raise record.Damaged(f"{path} is damaged; restore it, or measure into another folder")


def _write_manifest(folder: Path, pages: list[Page], hardware: list[str]) -> None:
    def stored(page: Page) -> dict[str, Any]:
        fields = {name: v for name, v in asdict(page).items() if v or name == "failure"}
        fields |= {"notebook": Path(page.notebook).name} if page.notebook else {}
        return fields | {"parameters": parameters.shareable(page.parameters)}

    store.write_json(folder / MANIFEST, {"hardware": hardware, "pages": list(map(stored, pages))})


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
    pages, measured_on = read_manifest(folder)
    if measured_on != hardware and not fresh:
        raise InputError(
            f"{folder} was measured on other hardware ({', '.join(map(str, measured_on))}); choose "
            "another folder, rebuild it with `make render`, or overwrite it with FRESH=1"
        )
    return pages


def _source(folder: Path, page: Page) -> Path:
    if page.notebook:
        return folder / guard.SOURCES / f"{record.slug(page.study)}.ipynb"
    if page.study not in (shipped := studies.shipped()):
        raise InputError(f"{folder} holds the study {page.study!r}; upgrade stepbench to render it")
    return shipped[page.study].path


def _execute(folder: Path, page: Page, measure: bool, fresh: bool = False) -> Any:
    source = _source(folder, page)
    declared = parameters.read(source)
    given = {n: value for n, value in page.parameters.items() if measure or n in declared.defaults}
    # In a notebook that knows nothing of runs, these two names have their own meaning.
    ours = {"out": ".", "fresh": fresh} if declared.uses_run else {"fresh": True} if fresh else {}
    given |= {name: value for name, value in ours.items() if name in declared.defaults}
    begin = {"key": page.key} | ({"home": page.home} if page.notebook else {})
    notebook = execution.execute(source, given, folder, measure, begin)
    if page.notebook and not _replays(notebook, folder):
        notebook.metadata["stepbench"]["invalid"] = True
        notebook.cells.insert(
            0, nbformat.v4.new_markdown_cell(f"**{findings.INVALID}**", id="invalid")
        )
    return notebook


def _replays(notebook: Any, folder: Path) -> bool:
    store.write(trial := folder / "being.validated.ipynb", nbformat.writes(notebook))
    try:
        differing, said = execution.replay([trial])
    finally:
        trial.unlink()
    if differing != []:
        print(said, file=sys.stderr)
    return differing == []


def _faults(folder: Path, pages: list[Page]) -> list[str]:
    invalid = (each for each in findings.gather(folder) if each.sentence == findings.INVALID)
    failed = [f"{page.title} failed: {page.failure}" for page in pages if page.failure]
    return failed + [f"{each.title}: {each.sentence}" for each in invalid]


def report(folder: Path, pages: list[Page], fresh: bool = False) -> list[str]:
    """Measure every page and build the report. Returns a line for each notebook that failed."""
    hardware = sorted({device["name"] for device in machine.describe()["devices"].values()})
    _claim(folder, hardware, fresh)  # before the lock file is put there
    with store.locked(folder, "report"):
        own = {page.study: Path(page.notebook).read_bytes() for page in pages if page.notebook}
        # The old pages go first: after an interruption they would misstate the results.
        for name in (INDEX, DEVICES, *(page.name for page in _claim(folder, hardware, fresh))):
            for suffix in (".ipynb", ".html"):
                (folder / f"{name}{suffix}").unlink(missing_ok=True)
        (folder / "cases.csv").unlink(missing_ok=True)
        for derived in ("plans", "figures", findings.FOLDER):
            shutil.rmtree(folder / derived, ignore_errors=True)
        for page in pages:
            page.failure = "the run was interrupted"
            if page.notebook:
                store.write(_source(folder, page), own[page.study])
                page.home = guard.remember_home(Path(page.notebook).parent)
        _write_manifest(folder, pages, hardware)

        notebooks = {}
        for number, page in enumerate(pages, 1):
            heading = page.obstacle or page.title
            print(f"[{number}/{len(pages) + 1}] {heading}", file=sys.stderr, flush=True)
            try:
                if not page.obstacle:
                    notebooks[page.name] = _execute(folder, page, True, fresh)
                page.failure = None
            except execution.NotebookFailed as error:
                page.failure = str(error)
            _write_manifest(folder, pages, hardware)
        print(f"[{len(pages) + 1}/{len(pages) + 1}] Summary", file=sys.stderr, flush=True)
        for page in pages:  # A later page may have measured what an earlier one reads.
            stated = findings.of(notebooks[page.name]) if page.name in notebooks else []
            if not all(each.is_current(Run(folder)) for each in stated):
                notebooks[page.name] = _execute(folder, page, False, fresh)
        _publish(folder, pages, notebooks)
    return _faults(folder, pages)


def render(folder: Path) -> list[str]:
    """Execute today's notebooks over a run's stored results. If one fails, nothing is changed."""
    read_manifest(folder)  # before the lock file is put there
    with store.locked(folder, "report"):
        for member in Run(folder).members().values():
            if not findings.gather(member.folder):  # An earlier release's pages state none.
                render(member.folder)
        pages, notebooks = read_manifest(folder)[0], {}
        for page in pages:
            obstacle = page.obstacle
            if page.notebook and not guard.home_of(page.home):
                obstacle = (
                    f"{page.title}: kept as it is, since its notebook is not from this machine"
                )
            if obstacle:
                print(obstacle, file=sys.stderr)
                if (kept := folder / f"{page.name}.ipynb").exists():
                    notebooks[page.name] = nbformat.read(kept, as_version=4)
            elif not page.failure:
                print(page.title, file=sys.stderr, flush=True)
                notebooks[page.name] = _execute(folder, page, False)
        shutil.rmtree(folder / findings.FOLDER, ignore_errors=True)
        _publish(folder, pages, notebooks)
    return []


def _publish(folder: Path, pages: list[Page], notebooks: dict[str, Any]) -> None:
    """Write the pages, then the summary that gathers their findings, and then the HTML."""

    def write(name: str) -> None:
        store.write(folder / f"{name}.ipynb", nbformat.writes(notebooks[name]) + "\n")

    members = Run(folder).members()
    titles = {INDEX: "Summary"} | {p.name: p.title for p in pages if p.name in notebooks}
    titles |= {f"{MEMBERS}/{name}/{INDEX}": name for name in members}
    for name in notebooks:
        write(name)
    last = {INDEX: studies.JOINED if members else studies.SUMMARY}
    if len({each.device for each in findings.gather(folder)} - {""}) > 1:
        last[DEVICES], titles[DEVICES] = studies.JOINED, "Devices side by side"
    for name, source in last.items():
        notebooks[name] = execution.execute(studies.source(source), {"out": "."}, folder, False)
        write(name)

    joined = [member.cases().assign(run=name) for name, member in members.items()]
    cases = pd.concat(joined) if joined else Run(folder).cases()
    store.write(folder / "cases.csv", frame.to_csv(cases))
    figures = set()
    for name, notebook in notebooks.items():
        for figure, image in html.figures(notebook).items():
            figures.add(path := folder / "figures" / f"{name}-{record.slug(figure)}.png")
            store.write(path, image)
        store.write(folder / f"{name}.html", html.page(notebook, name, titles))
    for outdated in set(folder.glob("figures/*.png")) - figures:
        outdated.unlink()
