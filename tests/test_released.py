"""Records that the first release wrote. They must open unchanged in every later one."""

import json
from pathlib import Path
from statistics import median

import stepbench as sb
from stepbench.results import record

FOLDER = Path(__file__).with_name("released")


def test_a_case():
    stored = json.loads(next(FOLDER.glob("results/*")).read_text())
    (row,) = sb.load(FOLDER).itertuples()
    assert (row.model, row.workers, list(row.samples)) == ("mobilenet_v2", 1, stored["samples"])
    assert row.throughput == 4 / median(stored["samples"])


def test_a_comparison_and_a_series():
    results = sb.Comparisons(record.read_kept(next(FOLDER.glob("comparisons/*"))), 0.02)
    assert "parameter updates agree" in results["in-place"].to_markdown()
    assert record.read_kept(next(FOLDER.glob("series/*")))["steps"]
