"""The pages about CNNs and cards, over a stored run from which results are missing."""

import shutil
from pathlib import Path

import pytest

from cells import run_cells
from stepbench.errors import OUT_OF_TIME
from stepbench.report.findings import NOT_TESTABLE
from stepbench.results import record, store

STORED = Path(__file__).with_name("frozen") / "282eb65" / "run"
ABSENT = "Not measured (missing): this run does not hold it."


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run", ignore=shutil.ignore_patterns("*.ipynb"))


def page(notebook, run, profile="quick", **parameters):
    return run_cells(f"{notebook}.ipynb", run, profile=profile, **parameters)


def remove(run, *plans):
    for plan in plans:
        (run / "plans" / f"{plan}.json").unlink()


def postpone(run, plan, **kept):
    """Leave for later every case of a sweep, except those that have the parameters `kept`."""
    listed = record.read_json(path := run / "plans" / f"{plan}.json")
    for entry in listed["records"]:
        case = record.read_json(run / "results" / entry["file"])
        if not (kept and kept.items() <= case["params"].items()):
            entry["postponed"] = {name: case[name] for name in ("workload", "params")}
            entry["postponed"] |= {"reason": OUT_OF_TIME, "rank": 5}
    store.write_json(path, listed)


def test_the_cnn_page_after_a_first_pass_speaks_of_its_one_model(run):
    postpone(run, "cnn-cpu-fp32", model="resnet50")
    remove(run, "cnn-cpu-fp32-bandwidth", "cnn-cpu-fp32-layers")
    shown = page("01_cnn", run)
    assert list(shown.figures) == ["step-time", "phases", "share-of-peak", "memory"]
    assert shown.figures["step-time"].count("✕ postponed") == 16
    assert shown.finding.sentence.endswith(
        "(resnet50; 1.06 to 2.42 s). 16 of the 18 measurements for this are postponed."
    )
    assert ABSENT in shown.text and "bound by" not in shown.text


def test_a_precision_without_cases_leaves_its_claim_untested(run):
    postpone(run, "cnn-cpu-fp16")
    shown = page("01_cnn", run, precision="fp16")
    assert shown.finding.sentence.startswith(f"Not measured (postponed): {OUT_OF_TIME}.")
    assert "TITAN V" in shown.finding.claim.text
    assert (shown.finding.claim.verdict, shown.figures) == (NOT_TESTABLE, {})


def test_a_precision_without_turns_or_an_fp32_page_gives_its_own_times(run):
    remove(run, "cnn-cpu-fp32")
    for path in run.glob("results/*fp16*"):
        case = record.read_json(path)
        store.write_json(path, {k: v for k, v in case.items() if k not in ("turns", "twin")})
    shown = page("01_cnn", run, precision="fp16")
    assert "no case finished in both fp16 and fp32" in shown.text
    assert "precision" not in shown.figures and "did not take turns" not in shown.text
    assert shown.finding.sentence.startswith("A step of training (fp16")


def test_scaling_keeps_weak_scaling_and_names_no_knee_in_part_of_a_sweep(run):
    postpone(run, "scaling-cpu-batch", mode="infer", batch=2)
    postpone(run, "scaling-cpu-strong")
    shown = page("02_scaling", run)
    assert shown.finding.sentence.startswith("The samples a second are")
    (weak,) = shown.finding.more
    assert weak.startswith("In weak scaling")
    assert "batch 16 in all (✕ postponed)" in shown.figures["workers"]
    assert "no training case finished" in shown.text


@pytest.mark.parametrize(
    ("plan", "opening", "figures"),
    [
        ("batch", "In weak scaling", ["workers"]),
        ("room", "Throughput (resnet18, 96 px, train)", ["batch"]),
        ("weak", "Throughput (resnet18, 96 px, train)", ["batch"]),
        ("profile-1", "Throughput (resnet18, 96 px, train)", ["batch", "workers"]),
    ],
)
def test_a_missing_part_of_scaling_costs_only_its_own_section(run, plan, opening, figures):
    remove(run, f"scaling-cpu-{plan}")
    shown = page("02_scaling", run)
    assert shown.finding.sentence.startswith(opening)
    assert list(shown.figures) == figures and ABSENT in shown.text
    assert any("4 GPUs" in table for table in shown.tables)  # the published DGX table
    assert shown.finding.claim.why == "it needs four GPUs and the full profile"


def test_the_published_tables_are_shown_without_this_machine(run):
    postpone(run, "published-cases")
    shown = page("06_published", run, devices=["cpu"])
    assert list(shown.figures) == ["times", "predictions", "price", "dgx"]
    assert shown.finding.sentence.startswith("Not measured")
    assert shown.finding.claim.verdict == NOT_TESTABLE


def test_the_cnn_studys_cases_place_this_machine_when_the_pages_own_are_missing(run):
    (run / "plans/published-cases.json").rename(path := run / "plans/cnn-cpu-more.json")
    store.write_json(path, record.read_json(path) | {"part": "cnn cpu more"})
    shown = page("06_published", run, devices=["cpu"], profile="full")
    assert ABSENT in shown.text
    assert "slower than the published TITAN V" in shown.finding.sentence


def test_the_community_page_without_its_files_says_how_to_get_them(run, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPBENCH_COMMUNITY", str(tmp_path / "none"))
    shown = page("07_community", run)
    assert "`make data` fetches them" in shown.finding.sentence and not shown.figures


def test_the_community_page_names_each_kind_of_run_that_it_lacks(run, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPBENCH_COMMUNITY", str(tmp_path / "files"))
    (folder := tmp_path / "files/ryujaehun").mkdir(parents=True)
    for card, time in (("Card One", 10), ("Card Two", 40)):
        name = f"{card}_1_gpus__float_model_train_benchmark.csv"
        (folder / name).write_text(f"vgg16\n{time}\n{time + 0.001}\n")
    shown = page("07_community", run)
    assert list(shown.figures) == ["ranking"]
    assert "Card One (ryujaehun), at 2.50x the median run" in shown.finding.sentence
    for lack in ("Its models are vgg16", "timm's files", "both precisions", "V100", "RTX 5090"):
        assert lack in shown.text


def test_the_errors_of_predictions_are_shown_without_a_prediction(run):
    remove(run, "prediction-cards")
    shown = page("09_which_gpu", run)
    assert (shown.finding.sentence, list(shown.figures)) == (ABSENT, ["errors"])
    assert "run make data, and then make report" in shown.finding.left_out[0]


def test_a_device_whose_cases_are_all_postponed_is_not_compared(run, tmp_path):
    joined = tmp_path / "joined"
    for name in ("a", "b"):
        shutil.copytree(run, joined / "runs" / name)
    for precision in ("fp32", "fp16", "fp64"):
        postpone(joined / "runs/b", f"cnn-cpu-{precision}")
    shown = run_cells("side_by_side.ipynb", joined)
    assert "B is not compared with A: a side has no valid time." in shown.text
    assert "B: postponed" in shown.figures["throughput"]
