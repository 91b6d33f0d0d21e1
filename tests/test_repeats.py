"""One step has one time in a report, or both of its times are marked."""

import math
import re
import shutil
from functools import partial
from pathlib import Path
from statistics import fmean

import pandas as pd
import pytest
from pytest import approx

import simulated
import stepbench as sb
import toy_study
from cells import run_cells
from stepbench.cli import main
from stepbench.jobs import disturbance
from stepbench.report import findings, parameters, quantities, repeats, tables, words
from stepbench.report.run import MANIFEST, Run
from stepbench.report.study import Study
from stepbench.results import frame, record
from stepbench.results.screening import screen

ROOT = Path(__file__).parents[1]
NOISY = ROOT / "tests/frozen/282eb65/run"
COMMITTED = [p.parent for p in ROOT.glob("reports/*/run.json") if "local-" not in p.parent.name]


@pytest.fixture
def noisy(tmp_path):
    return shutil.copytree(NOISY, tmp_path / "run", ignore=shutil.ignore_patterns("*.ipynb"))


def shown_in(notebook):
    outputs = (o for cell in parameters.load(notebook).cells for o in cell.get("outputs", ()))
    return "\n".join(output.get("data", {}).get("text/plain", "") for output in outputs)


def pairs_of(folder):
    """Find the two times of each twinned step from the files alone, without `repeats`."""
    cases = [record.read_json(path) for path in folder.glob("results/*.json")]
    cases = [case for case in cases if case["status"] == "ok" and not case.get("disturbed")]
    for case in (each for each in cases if "turns" in each):
        own, twin = map(fmean, zip(*case["turns"], strict=True))
        for params, seconds in ((case["params"], own), (case["params"] | case["twin"], twin)):
            for other in (each for each in cases if each["params"] == params):
                yield fmean(other.get("free_samples") or other["samples"]), seconds


@pytest.mark.parametrize("folder", COMMITTED, ids=lambda folder: folder.name)
def test_a_committed_run_marks_each_step_that_has_two_times(folder):
    run, pairs = Run(folder), list(pairs_of(folder))
    found = repeats.of_run(run)
    apart = sorted(b for a, b in pairs if max(a / b, b / a) > 1.16)
    assert pairs and set(apart) <= {r.seconds for each in found for r in each.readings}
    pages = {each.key: folder / f"{each.page}.ipynb" for each in findings.gather(folder)}
    for each in found:
        assert str(each) in shown_in(folder / "index.ipynb")
        for part in (reading.entry.part for reading in each.readings):
            (page,) = (path for key, path in pages.items() if f"{part} ".startswith(f"{key} "))
            assert str(each) in shown_in(page)


@pytest.mark.parametrize("folder", [*COMMITTED, NOISY], ids=lambda folder: folder.name)
def test_a_rows_time_rates_and_ratio_agree(folder):
    cases = frame.with_loop(screen(Run(folder).cases())).query("status == 'ok'")
    assert list(cases.flops_per_s * cases.loop_s) == approx(list(cases.flops), nan_ok=True)
    twinned = cases.dropna(subset="paired_speedup")
    assert len(twinned)
    assert list(twinned.twin_s / twinned.paired_s) == approx(list(twinned.paired_speedup))
    for column in ("mfu", "peak_share"):
        high = quantities.interval(cases.astype({column: float}), column)[1]
        assert not ((high > 1) & (cases[column] <= 1)).any()
    assert not tables.brief(cases, ["workload"]).case.duplicated().any()


def test_a_noisy_run_says_so_first_and_marks_both_times(noisy):
    summary = run_cells("summary.ipynb", noisy)
    assert summary.texts[0].startswith("- How far to trust this run. This machine was noisy")
    assert "a caution on 69 of 69 cases" in summary.texts[0]
    assert "The Community page needs other people's result files: run make data" in summary.text

    said = "The same step (squeezenet1_1, infer, fp32, batch 4) took"
    for precision in ("fp32", "fp64"):
        page = run_cells("01_cnn.ipynb", noisy, profile="quick", precision=precision)
        assert said in page.text and "whose times disagree" in page.finding.sentence
        assert "also timed at" in page.figures["step-time"] and "also timed at" in page.tables[0]
    assert "its step was also timed at" in page.figures["share-of-peak"]
    twins = run_cells("01_cnn.ipynb", noisy, profile="quick", precision="fp16").tables[-1]
    assert "259 ms (also timed at" in twins  # The case's own time lies between its two twins'.


def test_a_side_of_a_comparison_is_held_against_the_case_that_does_the_same(noisy):
    found = repeats.disagreements(Run(noisy), "ani")
    backends = {"free AEV": "free", "fused, inputs=": "fused", "reference, inputs=": "reference"}
    assert found
    for each in found:
        assert each.name == f"batch 256, {backends[each.readings[-1].place]}"
    assert "its step was also timed at" in " ".join(
        run_cells("04_ani.ipynb", noisy, profile="quick").tables
    )


def test_the_transformer_page_gives_one_time_for_a_step_and_one_range_of_mfu(noisy):
    page = run_cells("08_transformer.ipynb", noisy, profile="quick")
    said = re.search(r"whose step takes (\S+ ms) .* against (\S+ ms)", page.text).groups()
    (decoding,) = (table for table in page.tables if "each further token" in table)
    assert all(time in decoding for time in said)
    (trades,) = (table for table in page.tables if "with neither" in table)
    assert "MFU" not in trades
    (ladder,) = (table for table in page.tables if "over the plain step" in table)
    assert "all up to fused AdamW" in ladder and "adding fused AdamW" in page.figures["ladder"]


def drifting(counter, slow_builds, size):
    """A step of `size` ms. It takes twice as long in the builds whose numbers are given."""
    with open(counter, "a") as file:
        file.write(".")
        factor = 1 + (str(file.tell()) in slow_builds)
    host, _ = simulated.install()
    return lambda: host.work(factor * size / 1000)


@pytest.mark.parametrize(("slow_builds", "settled"), [("1", True), ("14", False)])
def test_the_longer_time_is_measured_once_more(tmp_path, slow_builds, settled):
    build = partial(drifting, str(tmp_path / "count"), slow_builds)
    study = Study("mine", {"out": tmp_path, "seconds": 0.05})
    cases = study.sweep("", build, {"size": [10, 20]}, reruns=False, against={"size": 10})
    assert (tmp_path / "count").read_text() == "...."
    assert list(cases.loop_s) == approx([0.01 if settled else 0.02, 0.02])
    assert cases.loop_s_note[0] == (None if settled else "also timed at 10.0 ms")
    assert cases.twin_s_note[1] == (None if settled else "also timed at 20.0 ms")
    assert len(sb.load(tmp_path, earlier=True)) == 1  # The first try stays stored.


def test_in_jupyterlab_running_again_marks_the_earlier_cell(tmp_path, capsys):
    def notebook():
        study = Study("mine", {"out": tmp_path, "seconds": 0.01, "profile": "smoke"})
        first = study.sweep("first", drifts, {"size": 10})
        study.sweep("second", drifts, {"size": 20}, against={"size": 10})
        return first.loop_s_note[0], "Run all cells again" in capsys.readouterr().out

    drifts = partial(drifting, str(tmp_path / "count"), "14")
    assert notebook() == (None, True)
    assert notebook() == ("also timed at 10.0 ms", False)


PAGES = """
from stepbench.report.study import Study

study = Study("toy", globals(), title="Toy", varies=["device", "precision"])
def build(size, counter):
    import sys
    sys.path.append(TESTS)
    import simulated
    with open(counter, "a") as file:
        file.write(".")
        factor = 1 + (file.tell() == 1)
    host, _ = simulated.install()
    return lambda: host.work(factor * size / 1000)

import functools
build = functools.partial(build, counter=COUNTER)
cases = study.sweep("", build, {"size": int(precision[2:])}, reruns=False, against={"size": 32})
study.conclude(f"It takes {cases.loop_s[0]:.3f} s.")
"""


@pytest.mark.slow
def test_a_report_measures_an_earlier_page_again_and_draws_the_later_one_anew(tmp_path):
    code = PAGES.replace("TESTS", repr(str(ROOT / "tests")))
    code = code.replace("COUNTER", repr(str(tmp_path / "count")))
    options = ["--device=cpu", "--profile=quick", "--precision=fp32,fp16", f"--out={tmp_path}/run"]
    with toy_study.shipped(tmp_path / "notebooks", code):
        assert main(["report", *options]) == 0
    said = [each.sentence for each in findings.gather(tmp_path / "run")]
    assert said == ["It takes 0.032 s.", "It takes 0.016 s."]


@pytest.mark.slow
@pytest.mark.parametrize(("slow_builds", "marked"), [("1", False), ("14", True)])
def test_a_users_page_measures_an_earlier_cell_again_and_is_valid(tmp_path, slow_builds, marked):
    cells = f"""
import sys
sys.path.append({str(ROOT / "tests")!r})
from functools import partial
from stepbench.report import words
from stepbench.report.study import Study
from test_repeats import drifting

study = Study("mine", globals())
build = partial(drifting, {str(tmp_path / "count")!r}, {slow_builds!r})
first = study.sweep("first", build, {{"size": 10}}, reruns=False)
study.sweep("second", build, {{"size": 20}}, reruns=False, against={{"size": 10}})
study.conclude(words.amount(first, "loop_s"), ["More."])
"""
    path = toy_study.write(tmp_path / "mine/mine.ipynb", 'seconds = 0.01\nout = "."', cells)
    assert main(["report", f"--notebook={path}", f"--out={tmp_path}/run"]) == 0
    (found,) = findings.gather(tmp_path / "run")
    assert found.sentence.startswith("20.0 ms (also timed at 10.0 ms)" if marked else "10.0 ms")
    assert "More." in (tmp_path / "run/index.html").read_text()


def test_a_disturbed_comparison_keeps_its_ratio_marks_its_times_and_is_not_reused(
    tmp_path, monkeypatch
):
    def build(seconds):
        host, _ = simulated.install()
        return lambda: host.work(seconds)

    def compared():
        sides = {"slow": partial(build, 0.02), "quick": partial(build, 0.01)}
        return Study("mine", {"out": tmp_path, "profile": "smoke"}).compare("", sides)

    monkeypatch.delenv(disturbance.VARIABLE)
    monkeypatch.setattr(disturbance, "share", lambda *_: 0.4)
    busy = compared()
    assert busy["quick"].speedup == approx(2) and "other work took 40%" in repr(busy["quick"])
    assert list(quantities.written(busy.to_frame(), ["step_s"]).step) == ["10.0 ms (disturbed)"]
    assert "other work disturbed 1 of 1" in run_cells("summary.ipynb", tmp_path).texts[0]

    monkeypatch.setattr(disturbance, "share", lambda *_: 0.0)
    quiet = compared()
    assert not quiet.details["reused"] and "step_s_note" not in quiet.to_frame()


def test_the_summary_forgets_an_entry_and_keeps_its_records(tmp_path):
    for precision in ("fp32", "fp16"):
        study = Study("mine", {"out": tmp_path, "precision": precision}, varies=["precision"])
        study.compute("sum", lambda: {"sum": 1})
        study.conclude(f"Found in {precision}.")
    shown = run_cells("summary.ipynb", tmp_path, forget="mine: fp16")
    assert "Found in fp32" in shown.text and "fp16" not in shown.text
    assert "fp16" not in run_cells("summary.ipynb", tmp_path).text
    assert len(list(tmp_path.glob("series/*.json"))) == 2


def test_a_page_leaves_alone_one_whose_value_starts_alike(tmp_path):
    for model in ("gpt2-medium", "gpt2"):
        study = Study("mine", {"out": tmp_path, "model": model}, varies=["model"])
        study.compute("sum", lambda: {"sum": 1})
        study.conclude(f"Found for {model}.")
    parts = lambda prefix: [each.part for each in Run(tmp_path).entries(prefix)]  # noqa: E731
    assert parts("mine") == ["mine gpt2-medium sum", "mine gpt2 sum"]
    assert parts("mine gpt2") == ["mine gpt2 sum"]


def test_forgetting_spares_an_entry_whose_name_starts_alike_and_refuses_a_report(tmp_path):
    for name in ("mine", "mine too"):
        study = Study(name, {"out": tmp_path})
        study.compute("sum", lambda: {"sum": 1})
        study.conclude(f"Found by {name}.")
    found = {each.key: each for each in findings.gather(tmp_path)}
    findings.forget(Run(tmp_path), found.pop("mine"))
    (other,) = found.values()
    assert [entry.part for entry in Run(tmp_path).entries()] == other.parts

    (tmp_path / MANIFEST).write_text("{}")
    with pytest.raises(sb.InputError, match="holds a report"):
        findings.forget(Run(tmp_path), other)
    assert other.is_current(Run(tmp_path))


def test_a_range_gives_the_interval_of_each_end():
    rows = pd.DataFrame({"n": ["a", "b"], "mfu": [0.9, 0.3], "mfu_low": [0.6, 0.2]})
    rows["mfu_high"] = [1.44, 0.4]
    assert words.extremes(rows, "mfu", ["n"]) == "from 30% (b; 20% to 40%) to 90% (a; 60% to 100%)"


@pytest.mark.parametrize(
    ("rerun", "twin_s", "marked"),
    [
        (0.001, 1.04, False),  # outside the interval, but too near to matter
        (0.001, 1.08, True),
        (0.001, 1 / 1.08, True),
        (0.05, 1.08, False),  # inside the interval, which is ±12%
        (0.5, 1.2, True),  # inside a wide interval, but too far
        (None, 1.08, False),  # The interval holds in one process only.
    ],
)
def test_a_time_outside_the_printed_interval_disagrees(rerun, twin_s, marked):
    reruns = [{"loop": math.exp(rerun), "own": False}] * 3 if rerun else None
    case = {"workload": "w", "params": {}, "samples": [1.0] * 20, "period": 1, "reruns": reruns}
    case |= {"twin": {"half": False}, "turns": [[twin_s, 5.0]]}
    (_, own), (_, in_turns), _ = repeats._readings([(None, case)], [])
    assert own.disagrees(in_turns) == in_turns.disagrees(own) == marked


def test_a_speed_up_is_marked_where_the_cases_own_times_would_give_another():
    run = Run(ROOT / "reports/h100")
    cases = repeats.noted(run.cases(), repeats.of_run(run)).query("status == 'ok'")
    times = cases.pivot(index=["model", "mode"], columns="precision", values="loop_s")
    half = cases.query("precision == 'fp16'").set_index(["model", "mode"])
    quicker = (times.fp16 < times.fp32)[half.index]
    contradicted = half[quicker & (half.paired_speedup_high < 0.96)]
    assert len(contradicted) == 3
    assert set(quantities.notes(contradicted, "paired_speedup")) == {"times disagree"}
    assert "" in set(quantities.notes(half, "paired_speedup"))


def test_the_committed_summary_has_the_pages_own_ranges_and_cautions():
    summary = shown_in(ROOT / "reports/xeon-2-cores/index.ipynb")
    # resnet18's 268 ms over a TITAN V's 4.83 ms, and squeezenet1_0's 309 ms over 4.57 ms.
    assert "55x to 68x slower, from those cases' intervals" in summary
    assert "batched has slow steps by chance" in summary  # a comparison's caution
    assert "predicted against measured times, which need the community's files" in summary
