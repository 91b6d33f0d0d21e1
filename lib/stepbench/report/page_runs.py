"""Executing a report's page: to measure, or to draw it over the stored results."""

import math
import sys
from pathlib import Path
from typing import Any

import nbformat

from stepbench.credentials import MASK
from stepbench.errors import InputError
from stepbench.report import (
    execution,
    findings,
    guard,
    parameters,
    repeats,
    studies,
)
from stepbench.report.execution import NotebookFailed
from stepbench.report.passes import Pass
from stepbench.report.run import Run
from stepbench.report.studies import Page
from stepbench.results import record, store


def source(folder: Path, page: Page) -> Path:
    if page.notebook:
        return folder / guard.SOURCES / f"{record.slug(page.study)}.ipynb"
    if page.study not in (shipped := studies.shipped()):
        raise InputError(f"{folder} holds the study {page.study!r}; upgrade stepbench to render it")
    return shipped[page.study].path


def prepared(folder: Path, page: Page, measure: bool, fresh: bool = False) -> Any:
    path = source(folder, page)
    if measure and page.notebook and MASK in path.read_text("utf-8"):
        path = Path(page.notebook)  # Measuring may need the credentials that the copy lacks.
    declared = parameters.read(path)
    given = {n: value for n, value in page.parameters.items() if measure or n in declared.defaults}
    # In a notebook that knows nothing of runs, these two names have their own meaning.
    ours = {"out": ".", "fresh": fresh} if declared.uses_run else {"fresh": True} if fresh else {}
    given |= {name: value for name, value in ours.items() if name in declared.defaults}
    begin = {"key": page.key} | ({"home": page.home} if page.notebook else {})
    return parameters.inject(path, given, begin)


def executed(folder: Path, page: Page, terms: Pass | None, end: float, fresh: bool) -> Any:
    """Execute one page alone. A user's page is marked if it does not replay."""
    notebook = prepared(folder, page, terms is not None, fresh)
    (notebook,) = execution.run([notebook], folder, terms, end)
    if not page.notebook or isinstance(notebook, NotebookFailed):
        return notebook
    drawn_again = repeats.has_changed(findings.of(notebook), Run(folder))  # and validated then
    if not drawn_again and not _replays(notebook, folder):
        notebook.metadata["stepbench"] = {"invalid": True}
        notebook.cells.insert(
            0, nbformat.v4.new_markdown_cell(f"**{findings.INVALID}**", id="invalid")
        )
    return notebook


def drawn(
    folder: Path, pages: list[Page], fresh: bool = False, end: float = math.inf
) -> dict[str, Any]:
    """Execute the pages over the stored results. One that fails gives its NotebookFailed."""
    ours = {page.name: prepared(folder, page, False, fresh) for page in pages if not page.notebook}
    found = dict(zip(ours, execution.run(list(ours.values()), folder, None, end), strict=True))
    # A user's page may write files, so it runs alone.
    return found | {p.name: executed(folder, p, None, end, fresh) for p in pages if p.notebook}


def _replays(notebook: Any, folder: Path) -> bool:
    store.write(trial := folder / "being.validated.ipynb", nbformat.writes(notebook))
    try:
        complaint = execution.replay([trial])
    finally:
        trial.unlink()
    if complaint is not None:
        print(complaint, file=sys.stderr)
    return complaint is None
