"""Which notebooks may be executed. A run from someone else is data, and its code is not run.

A notebook is trusted if its code is that of a notebook that we ship, or if the user has run or
trusted it on this machine.
"""

import ast
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

from stepbench import places, text
from stepbench.errors import InputError
from stepbench.report import parameters
from stepbench.report.studies import Page
from stepbench.results import record, store

FILLED_IN = {"parameters", "injected-parameters", "guard"}  # the tags of cells that a report writes
GUARD = "from stepbench.report import guard as _guard"
SETTINGS = ("matplotlibrc",)  # Libraries read these from the working folder, and they can run code.


def _code(notebook: Any) -> list[Any]:
    return [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]


def _is_filled_in(cell: Any) -> bool:
    return bool(FILLED_IN.intersection(cell.metadata.get("tags", ())))


def body(notebook: Any) -> str:
    """Return a digest of the code that is the same in a source and in all its pages."""
    return record.digest([c.source for c in _code(notebook) if not _is_filled_in(c)])[:32]


@cache
def _ours() -> set[str]:
    return {body(parameters.load(path)) for path in places.shipped("notebooks").glob("*.ipynb")}


def _only_sets(statement: ast.stmt) -> bool:
    """Whether a statement is one that a report writes: a plain parameter, or a call of `guard`."""
    values: list[ast.expr]
    match statement:
        case ast.Assign([ast.Name(name)], value) if not name.startswith("_"):
            values = [value]
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("_guard"), "begin"), [], [keyword])):
            return keyword.arg == "key" and isinstance(keyword.value, ast.Constant)
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("_guard"), "expect"), [first, *values], [])):
            if ast.unparse(first) != "globals()":
                return False
        case _:
            return ast.unparse(statement) == GUARD
    return all(parameters.plain(value) is not parameters.COMPUTED for value in values)


def is_ours(notebook: Any) -> bool:
    sources = (cell.source for cell in _code(notebook) if _is_filled_in(cell))
    try:
        cells = [ast.parse(TransformerManager().transform_cell(each)) for each in sources]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return body(notebook) in _ours() and all(_only_sets(s) for cell in cells for s in cell.body)


def _mark(notebook: Any, page: Page | None) -> Path:
    values = page and parameters.shareable(page.parameters)  # They can name code too.
    code = [cell.source for cell in _code(notebook)]
    return places.cache() / "trusted" / record.digest([code, values])


def remember(notebook: Any, page: Page | None = None) -> None:
    """Note that the user has run or trusted this code, or this source of a `page` of theirs."""
    if not _mark(notebook, page).exists():
        store.write(_mark(notebook, page), "")


def require(
    folder: Path, notebooks: Iterable[tuple[Path, Page | None]], trust: bool, sources: bool = False
) -> None:
    """Refuse unless these notebooks of a run may be executed. With `trust`, they may from now on.

    Each comes with its page. The `sources` of users' pages are never ours, even as copies of
    ours, since such a page is free to measure whatever its parameters name.
    """
    unknown = [folder / name for name in SETTINGS if (folder / name).exists() and not trust]
    for path, page in notebooks:
        notebook, owner = parameters.load(path), page if sources else None
        if trust:
            remember(notebook, owner)
        if not _mark(notebook, owner).exists() and (sources or not is_ours(notebook)):
            unknown.append(path)
    if unknown:
        raise InputError(
            f"the code in {text.listed(unknown)} is not stepbench's, and has not been run on this "
            "machine; read it, and if you trust it, add --trust (TRUST=1 for make)"
        )
