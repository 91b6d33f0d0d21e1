"""`report` and `render`: from a plan of pages to a folder of notebooks, HTML, figures and a CSV."""

import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd
import papermill

from stepbench.errors import InputError
from stepbench.processes import machine
from stepbench.report import execution, html, studies
from stepbench.report.run import MANIFEST, MEMBERS, Run
from stepbench.report.studies import Page
from stepbench.results import frame, record, store

INDEX = "index"
STORED = (*record.KINDS, "plans")  # what sweeps and notebooks in JupyterLab leave in a folder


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


def _shareable(page: Page) -> dict[str, Any]:
    return {
        name: record.plain(value) if isinstance(value, str) else value
        for name, value in page.parameters.items()
    }


def _write_manifest(folder: Path, pages: list[Page], hardware: list[str]) -> None:
    store.write_json(
        folder / MANIFEST,
        {
            "hardware": hardware,
            "pages": [asdict(page) | {"parameters": _shareable(page)} for page in pages],
        },
    )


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


def report(folder: Path, pages: list[Page], fresh: bool = False) -> list[str]:
    """Measure every page and build the report. Returns a line for each notebook that failed."""
    hardware = sorted({device["name"] for device in machine.describe()["devices"].values()})
    _claim(folder, hardware, fresh)  # before the lock file is put there
    with store.locked(folder, "report"):
        # The old pages go first: after an interruption they would misstate the results.
        for name in (INDEX, *(page.name for page in _claim(folder, hardware, fresh))):
            for suffix in (".ipynb", ".html"):
                (folder / f"{name}{suffix}").unlink(missing_ok=True)
        (folder / "cases.csv").unlink(missing_ok=True)
        for derived in ("plans", "figures"):
            shutil.rmtree(folder / derived, ignore_errors=True)
        for page in pages:
            page.failure = "the run was interrupted"
        _write_manifest(folder, pages, hardware)

        notebooks = {}
        for number, page in enumerate(pages, 1):
            heading = page.obstacle or page.title
            print(f"[{number}/{len(pages) + 1}] {heading}", file=sys.stderr, flush=True)
            measures = page.study != "community"
            parameters = page.parameters | {"out": "."} | ({"fresh": fresh} if measures else {})
            try:
                source = studies.source(studies.NOTEBOOKS[page.study])
                if not page.obstacle:
                    notebooks[page.name] = execution.execute(source, parameters, folder, measures)
                page.failure = None
            except execution.NotebookFailed as error:
                page.failure = str(error)
            _write_manifest(folder, pages, hardware)
        print(f"[{len(pages) + 1}/{len(pages) + 1}] Summary", file=sys.stderr, flush=True)
        _publish(folder, pages, notebooks)
    return [f"{page.title} failed: {page.failure}" for page in pages if page.failure]


def render(folder: Path) -> list[str]:
    """Execute today's notebooks over a run's stored results. If one fails, nothing is changed."""
    read_manifest(folder)  # before the lock file is put there
    with store.locked(folder, "report"):
        pages, notebooks = read_manifest(folder)[0], {}
        for page in pages:
            if page.study not in studies.NOTEBOOKS:
                raise InputError(
                    f"{folder} holds the study {page.study!r}; upgrade stepbench to render it"
                )
            if page.obstacle:
                print(page.obstacle, file=sys.stderr)
                if (kept := folder / f"{page.name}.ipynb").exists():
                    notebooks[page.name] = nbformat.read(kept, as_version=4)
            elif not page.failure:
                print(page.title, file=sys.stderr, flush=True)
                source = studies.source(studies.NOTEBOOKS[page.study])
                known = papermill.inspect_notebook(str(source))
                parameters = {k: v for k, v in page.parameters.items() if k in known} | {"out": "."}
                notebooks[page.name] = execution.execute(source, parameters, folder, measure=False)
        _publish(folder, pages, notebooks)
    return []


def _publish(folder: Path, pages: list[Page], notebooks: dict[str, Any]) -> None:
    members = Run(folder).members()
    source = studies.source(studies.JOINED if members else studies.SUMMARY)
    summary = execution.execute(source, {"out": "."}, folder, measure=False)
    titles = {INDEX: "Summary"} | {
        page.name: page.title for page in pages if page.name in notebooks
    }
    titles |= {f"{MEMBERS}/{name}/{INDEX}": name for name in members}
    joined = [member.cases().assign(run=name) for name, member in members.items()]
    cases = pd.concat(joined) if joined else Run(folder).cases()
    store.write(folder / "cases.csv", frame.to_csv(cases))
    figures = set()
    for name, notebook in (notebooks | {INDEX: summary}).items():
        store.write(folder / f"{name}.ipynb", nbformat.writes(notebook) + "\n")
        for figure, image in html.figures(notebook).items():
            figures.add(path := folder / "figures" / f"{name}-{figure}.png")
            store.write(path, image)
        store.write(folder / f"{name}.html", html.page(notebook, name, titles))
    for outdated in set(folder.glob("figures/*.png")) - figures:
        outdated.unlink()
