"""What earlier releases stored. It must open whole in every later one."""

import hashlib
import json
import shutil
from pathlib import Path
from statistics import median

import pytest

import stepbench as sb
from stepbench.cli import main
from stepbench.report import execution
from stepbench.report.run import Run
from stepbench.results import record

FOLDER = Path(__file__).with_name("released")
FROZEN = Path(__file__).with_name("frozen")
DIGESTS = {"8e71af9": "5872123496317683", "282eb65": "b364645bf5f068ef"}


def test_a_case():
    stored = json.loads(next(FOLDER.glob("results/*")).read_text())
    (row,) = sb.load(FOLDER).itertuples()
    assert (row.model, row.workers, list(row.samples)) == ("mobilenet_v2", 1, stored["samples"])
    assert row.throughput == 4 / median(stored["samples"])


def test_a_comparison_and_a_series():
    results = sb.Comparisons(record.read_kept(next(FOLDER.glob("comparisons/*"))), 0.02)
    assert "parameter updates agree" in results["in-place"].to_markdown()
    assert (results["in-place"].same_results, results["in-place"].steps) == (True, None)
    assert record.read_kept(next(FOLDER.glob("series/*")))["steps"]


def test_a_stored_check_that_compared_no_update_is_not_called_the_same(tmp_path):
    stored = json.loads(next(FOLDER.glob("comparisons/*")).read_text())
    stored["sides"]["in-place"]["check"]["words"] = (
        "returned values agree over 3 steps (bf16 tolerance); unchecked: parameter updates "
        "from step 1, where the baseline does not reproduce itself"
    )
    (path := tmp_path / "a.json").write_text(json.dumps(stored))
    assert sb.Comparisons(record.read_kept(path))["in-place"].same_results is None


@pytest.mark.parametrize("release", DIGESTS)
def test_a_frozen_run_is_as_it_was(release):
    content = b"".join(path.read_bytes() for path in sorted((FROZEN / release).rglob("[!.]*.*")))
    assert hashlib.sha256(content).hexdigest()[:16] == DIGESTS[release]


@pytest.fixture(params=DIGESTS)
def run(request, tmp_path):
    return Path(shutil.copytree(FROZEN / request.param / "run", tmp_path / "run"))


def test_a_frozen_run_loads_whole(run):
    cases, comparisons = sb.load(run), sb.load(run, kind="comparisons")
    for table, kind in ((cases, "results"), (comparisons, "comparisons")):
        assert set(table.file) == {path.name for path in run.glob(f"{kind}/*.json")}
    assert Run(run).damage() == []
    for row in cases[cases.status == "ok"].itertuples():
        stored = json.loads((run / "results" / row.file).read_text())
        assert row.median_s == pytest.approx(median(stored["samples"]))
    assert Run(run).comparison("sgd cpu update")["fused"].same_results


def test_validating_an_older_run_runs_nothing_and_says_to_render(capsys, monkeypatch):
    monkeypatch.delattr(execution, "replay")
    assert main(["validate", f"--out={FROZEN / '8e71af9' / 'run'}"]) == 1
    assert "Render the run first" in capsys.readouterr().err


@pytest.mark.release
def test_a_frozen_run_renders_and_then_validates(run):
    stored = {path: path.read_bytes() for path in run.glob("*/*.json")}
    assert main(["render", f"--out={run}"]) == 0
    assert main(["validate", f"--out={run}"]) == 0
    assert {path: path.read_bytes() for path in run.glob("*/*.json")} == stored
