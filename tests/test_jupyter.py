"""What a notebook's user sees, in a real kernel."""

import nbformat
import pytest
from nbclient import NotebookClient

from stepbench.progress import MEASURE
from stepbench.report import execution

pytestmark = pytest.mark.slow

MEASURING = """
import stepbench as sb

def build(n=1):
    print("building")
    return lambda: n

for _ in range(2):
    sb.sweep(build, {"n": [1]}, "run", seconds=0.01)
sb.compare(build, build, 0.05, steps=10);
"""
BROKEN = """
import stepbench as sb

def broken(n=0):
    def step():
        return 1 / n  # the faulty line
    return step
"""


def outputs(cells, folder, monkeypatch):
    """Each cell's outputs, in a kernel that no report has started."""
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    with execution.kernel_environment(False) as variables:
        for name in variables.keys() - {MEASURE}:
            monkeypatch.setenv(name, variables[name])
        client = NotebookClient(notebook, kernel_name=execution.KERNEL, allow_errors=True)
        client.execute(cwd=str(folder))
    return [cell.outputs for cell in notebook.cells]


def test_a_kernel_needs_no_port_that_another_program_could_take(tmp_path):
    code = "import ipykernel\nprint(ipykernel.get_connection_info(unpack=True)['transport'])"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    (executed,) = execution.run([notebook], tmp_path, None)
    assert executed.cells[-1].outputs[0].text == "ipc\n"
    nbformat.write(executed, tmp_path / "a.ipynb")
    assert execution.replay([tmp_path / "a.ipynb"]) is None
    assert [path.name for path in tmp_path.iterdir()] == ["a.ipynb"]


def test_progress_goes_to_stderr_only_in_a_report(tmp_path, monkeypatch):
    in_a_report = [f"import os; os.environ[{MEASURE!r}] = {v!r}{MEASURING}" for v in ("1", "")]
    cells = outputs([MEASURING, *in_a_report], tmp_path, monkeypatch)
    for shown, stream in zip(cells, ("stdout", "stderr", "stderr"), strict=True):
        assert {output.get("name") for output in shown} == {stream}
        text = "".join(output.text for output in shown)
        for words in ("build: 1/1", "compare: ", "reusing 1 stored case", "building"):
            assert words in text


def test_an_error_in_a_cells_step_shows_its_source_line(tmp_path, monkeypatch):
    calls = [
        "sb.measure(broken, 0.01)",
        "sb.compare(lambda: broken(1), broken, 0.01)",
        "sb.profile(broken)",
        "sb.sweep(broken, {'n': [0, 0.0]}, seconds=0.01);",
    ]
    _, *shown = outputs([BROKEN, *calls], tmp_path, monkeypatch)
    for cell in shown:
        text = "".join(output.get("text") or "\n".join(output.traceback) for output in cell)
        assert "ZeroDivisionError" in text and 'In[1]", line 5, in step' in text
        assert text.count("return 1 / n  # the faulty line") == 1
