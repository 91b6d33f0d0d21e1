"""The wheel holds all that the commands need, outside any checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from followed import SCRIPTS

pytestmark = pytest.mark.slow


ROOT = Path(__file__).parents[1]


@pytest.fixture
def site(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"-d{tmp_path}"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    return tmp_path / "site"


def test_the_wheel_holds_the_notebooks_the_data_and_the_command(site):
    for pattern in ("notebooks/*.ipynb", "data/p*/*.csv", "data/m*/*.*z"):
        packed = {path.name for path in site.glob(f"stepbench/{pattern}")}
        assert packed == {path.name for path in ROOT.glob(pattern)} != set()
    assert (site / "stepbench/report/page.css").exists()
    assert "stepbench.cli:main" in next(site.glob("*.dist-info/entry_points.txt")).read_text()


@pytest.mark.release
def test_the_wheel_reports_watches_and_predicts(site, tmp_path):
    work = tmp_path / "work"
    work.mkdir()

    def python(*words):
        variables = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *words], cwd=work, env=variables, text=True)

    where = "from stepbench import places; print(places.shipped('data'))"
    assert python("-c", where).strip() == str(site / "stepbench" / "data")
    python("-m", "stepbench", "report", "--profile=smoke", "--study=cnn", "--out=run")
    assert "2 of 2 cases ran" in (work / "run" / "01_cnn-cpu-fp32.html").read_text()
    assert "backward" in python("-m", "stepbench", "watch", "--seconds=0.2", SCRIPTS / "plain.py")
    assert "RTX 3090" in python("-m", "stepbench", "predict", "resnet18", "--batch=64")
