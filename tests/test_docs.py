"""The examples in the README and the docs run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from stepbench.experiments import measuring

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    "docs/profiling.md": "activations",
    "docs/prediction.md": "RTX 4090",
    "docs/workloads.md": "MFU.*384.*: converged",
    "docs/hardware.md": "efficiency",
    "docs/tuning.md": "data",
    "docs/api.md": "parameter updates agree.*peak_share",
    "docs/reports.md": "against left first: right first",
}


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


@pytest.mark.slow
@pytest.mark.parametrize(("page", "words"), EXAMPLES.items())
def test_the_examples_run(page, words, tmp_path, monkeypatch, capsys):
    """Every budget is cut short here, and the next test runs them as they are printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measuring, "duration", lambda name, s: 0.05 if name == "seconds" else s)
    exec(code_in(page), {"__name__": "__main__"})
    assert re.search(words, capsys.readouterr().out, re.DOTALL)


@pytest.mark.release
@pytest.mark.parametrize(("page", "words"), EXAMPLES.items())
def test_the_examples_run_as_scripts(page, words, tmp_path):
    command = [sys.executable, "-c", code_in(page)]
    assert re.search(words, subprocess.check_output(command, cwd=tmp_path, text=True), re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
