"""A study that needs no torch and draws nothing, shipped in place of ours to test the builder."""

import shutil
from contextlib import contextmanager
from unittest.mock import patch

import nbformat
from nbformat.v4 import new_code_cell, new_notebook

from stepbench import places
from stepbench.report import studies, trust

PARAMETERS = 'profile = "smoke"\ndevice = "cpu"\nprecision = "fp32"\nsizes = [1, 2]\nseconds = 0.01'
CODE = """
from stepbench import Unsupported
from stepbench.report.study import Study

def build(size, precision=None):
    if precision:
        raise Unsupported(f"a toy has no {precision}")
    return lambda: sum(range(size))

study = Study("toy", globals(), title="Toy", varies=["device", "precision"])
grid = {"size": sizes} | ({} if precision == "fp32" else {"precision": precision})
cases = study.sweep("", build, grid)
study.conclude(f"It has {len(cases)} cases.")
"""


def write(path, defaults, *cells):
    """Write a notebook whose first cell holds its parameters."""
    first = new_code_cell(defaults, metadata={"tags": ["parameters"]})
    path.parent.mkdir(exist_ok=True)
    nbformat.write(new_notebook(cells=[first, *map(new_code_cell, cells)]), path)
    return path


@contextmanager
def shipped(folder, code=CODE):
    """Inside this block, the toy in `folder` is stepbench's only study."""
    write(folder / "01_toy.ipynb", PARAMETERS, code)
    for name in (studies.SUMMARY, studies.JOINED):
        shutil.copy(studies.source(name), folder)
    real = places.shipped
    try:
        with patch.object(places, "shipped", lambda n: folder if n == "notebooks" else real(n)):
            studies.shipped.cache_clear(), trust._ours.cache_clear()
            yield
    finally:
        studies.shipped.cache_clear(), trust._ours.cache_clear()
