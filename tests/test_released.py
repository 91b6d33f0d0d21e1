"""Records that the first release wrote. They must open unchanged in every later one."""

import hashlib
import json
import shutil
from pathlib import Path
from statistics import median

import pytest

import stepbench as sb
from stepbench.cli import main
from stepbench.report.run import Run
from stepbench.results import record

FOLDER = Path(__file__).with_name("released")
FROZEN = Path(__file__).with_name("frozen") / "8e71af9"


def test_a_case():
    stored = json.loads(next(FOLDER.glob("results/*")).read_text())
    (row,) = sb.load(FOLDER).itertuples()
    assert (row.model, row.workers, list(row.samples)) == ("mobilenet_v2", 1, stored["samples"])
    assert row.throughput == 4 / median(stored["samples"])


def test_a_comparison_and_a_series():
    results = sb.Comparisons(record.read_kept(next(FOLDER.glob("comparisons/*"))), 0.02)
    assert "parameter updates agree" in results["in-place"].to_markdown()
    assert record.read_kept(next(FOLDER.glob("series/*")))["steps"]


def test_the_frozen_release_is_as_it_was():
    content = b"".join(path.read_bytes() for path in sorted(FROZEN.rglob("[!.]*.*")))
    assert hashlib.sha256(content).hexdigest()[:16] == "c4b0e593bd46a7fc"


@pytest.fixture
def run(tmp_path):
    return Path(shutil.copytree(FROZEN / "run", tmp_path / "run"))


def test_the_frozen_run_loads_whole(run):
    cases = sb.load(run)
    assert len(cases) == len(list(run.glob("results/*"))) > 0
    assert set(cases.status) == set(Run(run).overview().status) == {"ok"}
    assert cases.loop_s.isna().all()
    update = Run(run).comparison("sgd cpu update")["fused"]
    assert (update.same_results, update.steps) == (True, None)


def test_a_stored_check_that_compared_no_update_is_no_longer_called_the_same():
    stored = record.read_kept(next(FOLDER.glob("comparisons/*")))
    stored["sides"]["in-place"]["check"]["words"] = (
        "returned values agree over 3 steps (bf16 tolerance); unchecked: parameter updates "
        "from step 1, where the baseline does not reproduce itself"
    )
    assert sb.Comparisons(stored, 0.02)["in-place"].same_results is None


@pytest.mark.slow
def test_the_frozen_run_validates_and_renders(run, capsys):
    stored = {path: path.read_bytes() for path in run.glob("*/*.json")}
    assert main(["validate", f"--out={run}"]) == 0
    assert "its stored samples are unaltered" in capsys.readouterr().out
    assert main(["render", f"--out={run}"]) == 0
    assert main(["validate", f"--out={run}"]) == 0
    assert "earlier release" not in capsys.readouterr().out
    assert {path: path.read_bytes() for path in run.glob("*/*.json")} == stored


@pytest.mark.slow
def test_a_correction_does_not_excuse_an_altered_record(run, capsys):
    manifest = json.loads((run / "run.json").read_text())
    manifest["pages"] = [page for page in manifest["pages"] if page["study"] == "sgd"]
    (run / "run.json").write_text(json.dumps(manifest))
    path = next(run.glob("results/*"))
    case = json.loads(path.read_text())
    case["samples"][0] += 1e-9
    path.write_text(json.dumps(case))
    assert main(["validate", f"--out={run}"]) == 1
    assert "do not follow from the stored results" in capsys.readouterr().err
