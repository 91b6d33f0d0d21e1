"""The studies' own cells on planted results: their arithmetic, sentences and claims."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from pytest import approx

import stepbench as sb
from cells import run_cells
from stepbench.report import findings, studies, words
from stepbench.report.findings import INCONCLUSIVE, NOT_REPRODUCED, NOT_TESTABLE, REPRODUCED
from stepbench.report.run import Run
from stepbench.report.study import Study
from stepbench.results import comparison, published_tables, record, store

FROZEN = Path(__file__).with_name("frozen") / "8e71af9" / "run"


@pytest.fixture
def run(tmp_path):
    store.write_json(tmp_path / "run.json", {"hardware": [], "pages": []})
    return Run(tmp_path)


def plant(run, part, *cases):
    """Each case is (parameters, seconds), and no seconds is out of memory."""
    files = []
    for params, seconds in cases:
        case = {"workload": "cnn", "params": params, "environment": {}, "device": params["device"]}
        case |= {"status": "oom", "reason": "too big"}
        if seconds:
            phases = {"forward": seconds / 4, "backward": seconds * 3 / 4}
            case |= {"status": "ok", "samples": [seconds] * 5, "phases": phases}
        files.append((f"{record.digest([part, params])}.json", False))
        store.write_json(run.folder / "results" / files[-1][0], case)
    run.note(part, "results", files)


def plant_room(run, gpus):
    steps = [{"seconds": 0, "phases": {}, "values": {"units": gpus}}]
    series = {"status": "ok", "steps": steps, "environment": {}}
    store.write_record(run.folder / "series/room.json", series)
    run.note("scaling cuda:0 room", "series", [("room.json", False)])


def case(model="resnet18", precision="fp32", batch=12, device="cuda:0", **more):
    shape = {"mode": "train", "batch": batch, "size": 224, "device": device}
    return {"model": model, "precision": precision, **shape, **more}


@pytest.mark.parametrize(
    ("device", "times", "said", "verdict"),
    [
        ("cuda:0", (0.05, 0.025), "is 4.0x faster than one in fp32", REPRODUCED),
        ("cuda:0", (0.104, 0.205), "is not clearly different from one in fp32", NOT_REPRODUCED),
        (
            "cuda:0",
            (0.05, None),
            "2.0x faster than one in fp32, on average over 1 case",
            REPRODUCED,
        ),
        ("cpu", (2.6, 5.2), "is 26x slower than one in fp32", NOT_TESTABLE),
    ],
)
def test_what_is_said_of_a_precision(run, device, times, said, verdict):
    for precision, own in (("fp32", (0.1, 0.2)), ("fp16", times)):
        models = (case(model, precision, device=device) for model in ("resnet18", "resnet50"))
        no_twin = case("vgg11", precision, 1 + (precision == "fp16"), device), 9
        plant(run, f"cnn {device} {precision}", *zip(models, own, strict=True), no_twin)
    found = run_cells("01_cnn.ipynb", run.folder, device=device, precision="fp16").finding
    assert said in found.sentence
    assert found.claim.verdict == verdict


def test_the_published_titan_v_reproduces_itself_on_the_quick_profiles_models(run):
    titan = published_tables.cards().query("mode == 'fwd-bwd' and device_name == 'TITAN V'")
    for precision, rows in titan.groupby("precision"):
        quick = rows[rows.model.isin(["squeezenet1_1", "densenet121", "resnet50"])]
        light = [(case(model, precision), 0.01) for model in ("mnasnet0_5", "mobilenet_v2")]
        theirs = [(case(row.model, precision), row.mean_s) for row in quick.itertuples()]
        plant(run, f"cnn cuda:0 {precision}", *theirs, *light)
    claim = run_cells("01_cnn.ipynb", run.folder, device="cuda:0", precision="fp16").finding.claim
    assert claim.verdict == REPRODUCED
    assert re.fullmatch(
        r"on the 3 models that both have, training is (.*) here \(.*\) and \1 there", claim.why
    )


def test_a_gain_whose_interval_leaves_the_claim_open_is_inconclusive(run):
    plant(run, "cnn cuda:0 fp16", (case("resnet50", "fp16"), 0.1))
    amend(run, 12, turns=[[0.1, twin] for twin in (0.08, 0.08, 0.2, 0.2) * 2])
    claim = run_cells("01_cnn.ipynb", run.folder, device="cuda:0", precision="fp16").finding.claim
    assert claim.verdict == INCONCLUSIVE


def test_the_cnn_finding_gives_the_extremes_and_the_split(run):
    plant(run, "cnn cuda:0 fp32", (case("vgg11"), 2), (case(), 0.1), (case("vgg19"), None))
    shown = run_cells("01_cnn.ipynb", run.folder, device="cuda:0")
    assert "from 100 ms (resnet18) to 2.00 s (vgg11)" in shown.finding.sentence
    assert "backward 75% and forward 25%" in shown.text
    assert "✕ oom" in shown.figures["step-time"]


def test_a_page_in_which_nothing_finished_gives_the_reason(run):
    plant(run, "cnn cuda:0 fp32", (case("vgg11"), None))
    shown = run_cells("01_cnn.ipynb", run.folder, device="cuda:0")
    assert "oom: too big" in shown.tables[0]
    assert shown.finding.sentence == "Not measured (oom): too big."


def test_the_knee_and_the_gain_of_workers(run):
    times = {1: 0.1, 2: 0.1, 4: 0.105, 8: 0.2, 16: None}
    plant(run, "scaling cuda:0 batch", *((case(batch=n), s) for n, s in times.items()))
    plant_room(run, 2)
    plant(run, "scaling cuda:0 weak", (case(batch=8), 0.2), (case(batch=8, workers=2), 0.125))
    plant(run, "scaling cuda:0 strong", (case(batch=16), 0.5))
    shown = run_cells("02_scaling.ipynb", run.folder, device="cuda:0")
    assert (
        "levels off at about batch 4, with 38.1 samples a second, against 10.0 at batch 1"
        in shown.text
    )
    assert "batch 8 each), 2 workers train on 1.60x" in shown.text  # The planted case has no items.
    assert "batch 16 in all), 2 workers train on 2.00x" in shown.text


@pytest.mark.parametrize(
    ("tries", "said"),
    [
        ({8: None, 6: 0.1, 7: None}, "Batch 6 fits, and 7 does not."),
        ({8: None}, "Batch 4 fits. The search stopped at 6 (missing)."),
    ],
)
def test_one_gpu_searches_past_a_batch_that_does_not_fit_and_has_no_workers(run, tries, said):
    plant_room(run, 1)
    plant(run, "scaling cuda:0 batch", (case(batch=2), 0.1), (case(batch=4), 0.1))
    for batch, seconds in tries.items():
        plant(run, f"scaling cuda:0 fit {batch}", (case(batch=batch), seconds))
    shown = run_cells("02_scaling.ipynb", run.folder, device="cuda:0")
    assert said in shown.text and "room for one worker only" in shown.text
    assert list(shown.figures) == ["batch"]
    assert shown.finding.claim.why == "it needs four GPUs and the full profile"


@pytest.mark.parametrize(
    ("notebook", "words"),
    [
        ("01_cnn.ipynb", "this run does not hold it"),
        ("02_scaling.ipynb", "this run does not hold it"),
        ("03_sgd.ipynb", "this run does not hold it"),
        ("04_ani.ipynb", "this run does not hold it"),
        ("05_ode.ipynb", "this run does not hold it"),
    ],
)
def test_a_page_without_its_results_says_so(run, notebook, words):
    assert words in run_cells(notebook, run.folder, device="cuda:0").text


def test_an_unsynchronised_timer_is_held_against_one_that_waits(run):
    for name, seconds in (("waited", 0.01), ("unwaited", 0.001)):
        phases = dict.fromkeys(("forward", "backward", "optimizer"), seconds)
        steps = [{"seconds": 3 * seconds, "phases": phases, "values": {}}] * 4
        series = {"status": "ok", "steps": steps, "environment": {}}
        store.write_record(run.folder / f"series/{name}.json", series)
        run.note(f"sgd cuda:0 timer {name}", "series", [(f"{name}.json", False)])
    tables = run_cells("03_sgd.ipynb", run.folder, device="cuda:0").tables
    assert "step 30.0 ms 3.00 ms 10%" in " ".join(" ".join(tables).split())


def test_a_planted_run_on_four_gpus_is_judged(run):
    for part, totals in (("dgx", (16, 32)), ("classic", (48,))):
        cases = [case(workers=gpus, global_batch=total) for total in totals for gpus in (1, 4)]
        plant(run, f"scaling cuda:0 {part}", *((each, 1) for each in cases))
    for path in run.folder.glob("results/*"):
        seconds = 0.01 * (stored := record.read_json(path))["params"]["workers"]
        times = {"samples": [seconds + 0.5] * 5, "phases": {"transfer": 0.5, "other": seconds}}
        store.write_json(path, stored | times)
    plant_room(run, 4)
    shown = run_cells("02_scaling.ipynb", run.folder, device="cuda:0", profile="full")
    assert "40.0 ms (0.25x)" in " ".join(shown.tables)
    assert shown.finding.claim.verdict == REPRODUCED
    assert shown.finding.claim.why.startswith("four GPUs have 0.250x")
    assert "train fp32 4 " in " ".join(shown.tables[-1].split())  # the classic models


def test_four_gpus_are_not_judged_without_the_time_of_one(run):
    plant_room(run, 4)
    cases = [(case(workers=4, global_batch=total), 0.1) for total in (16, 32)]
    plant(run, "scaling cuda:0 dgx", *cases, (case(workers=1, global_batch=16), None))
    for path in run.folder.glob("results/*"):
        store.write_json(path, record.read_json(path) | {"phases": {"transfer": 0.01}})
    shown = run_cells("02_scaling.ipynb", run.folder, device="cuda:0", profile="full")
    assert shown.tables[-1].endswith("90.0 ms")
    assert shown.finding.claim.verdict == NOT_TESTABLE


def test_singas_claim_is_judged_on_its_step_and_amdahls_law_holds(tmp_path):
    shown = run_cells("03_sgd.ipynb", shutil.copytree(FROZEN, tmp_path / "run"))
    singa, steps = shown.names["singa"], shown.names["steps"]
    assert singa.filter(like="phase").sum(axis=1).tolist() == approx(singa.step_s.tolist())
    assert "1.27x" in shown.finding.claim.text
    before, after = steps.itertuples()
    saved = before.phase_optimizer_s - after.phase_optimizer_s
    assert after.predicted_speedup == approx(before.step_s / (before.step_s - saved))


def test_the_epoch_table_keeps_the_published_figures_and_scales_ours(tmp_path):
    names = run_cells("04_ani.ipynb", shutil.copytree(FROZEN, tmp_path / "run")).names
    rows = names["epoch_table"].set_index(["where", "target", "candidate"])
    assert rows.speedup["V100", "energy+force", "fused"] == approx(161.435 / 59.490)
    assert rows.phase_force_s["GTX 1080", "energy+force", "pytorch"] == 107.252
    ours = rows.loc["here"]
    assert ours.epoch_s.tolist() == approx((names["steps"].step_s * 80 / 8).tolist())


def test_an_optimisers_time_adds_up_without_evaluating_and_a_restarts_does_not(run):
    names = run_cells("05_ode.ipynb", run.folder).names
    curves = {
        "adam": (5, [[1, 0.1], [1, None], [1, 1e-6]]),
        "lm": (1, [[1, 1e-6, 1e-7], [1, 1, 1e-8], [1e-9] * 3]),
        "solve_ivp": (0.5, [[1, 1, 1e-6, 1e-13]]),
    }
    race = pd.DataFrame(
        {"problem": "p", "precision": "fp64", "method": method, "seed": seed, "error": error}
        | {"seconds": seconds + 7, "phase_evaluate_s": 7}
        for method, (seconds, seeds) in curves.items()
        for seed, errors in enumerate(seeds)
        for error in errors
    )
    assert names["standings"](names["timed"](race)).time.tolist() == [
        "over 10.0 s",
        "2.00 s (1.00 s to 3.00 s)",
        "500 ms",
    ]


@pytest.mark.parametrize(("classical_s", "wins"), [(0.5, True), (3, False)])
def test_the_classical_solver_wins_only_when_it_does(run, classical_s, wins):
    def curve(precision, method, seconds, error):
        steps = [{"seconds": seconds, "phases": {"evaluate": 0}, "values": {"seed": 0} | error}]
        store.write_record(
            path := run.folder / "series" / f"{precision}-{method}.json",
            {"status": "ok", "steps": steps, "environment": {}},
        )
        run.note(f"ode cpu race rational {precision} {method}", "series", [(path.name, False)])

    for method in ("adam", "lbfgs", "lm", "solve"):
        curve("fp64", method, 2, {"error": 1e-8})
        curve("fp32", method, 1, {"error": 1e-6})
    curve("fp64", "solve_ivp", classical_s, {"error": 1e-13})
    shown = run_cells("05_ode.ipynb", run.folder)
    assert ("The classical solver wins." in shown.text) is wins
    assert "of any network is 1.0e-06 in fp32 and 1.0e-08 in fp64" in shown.text


def row(speedup, low, high, verdict, same=True):
    fields = {"candidate": "b", "baseline": "a", "verdict": verdict, "same_results": same}
    fields |= {"speedup": speedup, "speedup_low": low, "speedup_high": high}
    return comparison.table([fields | {"status": verdict if same is False else "ok"}])


@pytest.mark.parametrize(
    ("found", "verdict", "said"),
    [
        (row(2.2, 2.0, 2.4, "faster"), REPRODUCED, "is 2.2x faster (2.0x to 2.4x)"),
        (row(2.1, 1.9, 2.3, "faster"), INCONCLUSIVE, "the whole interval must reach 2.0x faster"),
        (
            row(1.09, 1.012, 1.16, "faster"),
            NOT_REPRODUCED,
            "is 9% faster (1% to 16%), which is less",
        ),
        (row(0.4, 0.25, 0.5, "slower"), NOT_REPRODUCED, "is 2.5x slower (2.0x to 4.0x)"),
        (row(2.1, 0.9, 4.9, "inconclusive"), INCONCLUSIVE, "(11% slower to 4.9x faster)"),
        (row(1.0, 0.9, 1.1, "inconclusive"), NOT_REPRODUCED, "no clear difference"),
        (row(9, 8, 10, "different-results", False), NOT_REPRODUCED, "its time says nothing"),
        (row(9, 8, 10, "faster", None), INCONCLUSIVE, "results unchecked"),
        (comparison.table([]), NOT_TESTABLE, "not measured"),
    ],
)
def test_a_threefold_gain_needs_a_clear_twofold_one(found, verdict, said):
    claim = findings.by_gain("It is 3x faster", 3, found, "it")
    assert claim.verdict == verdict
    assert said in claim.why


def test_a_variant_counts_as_checked_only_if_it_is_in_every_comparison():
    rows = pd.concat([row(2, 1.5, 3, "faster"), row(2, 1.5, 3, "faster", None)])
    assert words.checked(rows) == "Not checked: b."


@pytest.mark.parametrize(("gpus", "verdict"), [(True, INCONCLUSIVE), (False, NOT_REPRODUCED)])
def test_a_claim_about_gpus_is_never_not_reproduced_on_a_cpu(tmp_path, gpus, verdict):
    study = Study("mine", {"out": tmp_path, "device": "cpu"})
    study.conclude("Found.", claim=findings.Claim("It gains", NOT_REPRODUCED, "it loses", "", gpus))
    assert [each.claim.verdict for each in findings.gather(tmp_path)] == [verdict]


def test_running_a_notebook_again_replaces_its_cases_and_its_finding(tmp_path):
    def notebook(name, sizes):
        study = Study(name, {"out": tmp_path, "seconds": 0.01})
        for size in sizes:
            study.sweep(f"size {size}", lambda size: lambda: size, {"size": size})
        study.conclude(f"{name} has {sizes}.")

    notebook("mine", [1, 2])
    notebook("mine-too", [4])
    notebook("mine", [3])
    shown = run_cells("summary.ipynb", tmp_path)
    assert sorted(shown.names["cases"]["size"]) == [3, 4]
    assert "mine has [3]." in shown.text and "[1, 2]" not in shown.text
    assert len(sb.load(tmp_path)) == 4  # The earlier cases stay stored.

    Run(tmp_path).forget("mine")
    text = run_cells("summary.ipynb", tmp_path).text
    assert "mine is left out" in text and "mine has" not in text and "mine-too has [4]." in text


def test_variants_whose_names_have_one_slug_stay_apart(tmp_path):
    builds = {name: lambda n=n: lambda: {"n": n} for n, name in enumerate(["in place", "in-place"])}
    Study("mine", {"out": tmp_path}).follow("", builds, 1)
    assert [Run(tmp_path).values(f"mine {name}")["n"] for name in builds] == [0, 1]


def test_the_builder_and_the_summary_name_no_study():
    report = Path(studies.__file__).parent
    for path in (
        *map(report.joinpath, ["building.py", "studies.py", "validation.py"]),
        studies.source(studies.SUMMARY),
    ):
        assert [name for name in studies.shipped() if f'"{name}' in path.read_text()] == []


def amend(run, batch, **fields):
    for path in run.folder.glob("results/*"):
        if (stored := record.read_json(path))["params"]["batch"] == batch:
            store.write_json(path, stored | fields)


def test_a_knee_is_not_named_across_a_disturbed_case(run):
    times = {1: 0.1, 2: 0.1, 4: 0.1, 8: 0.2}
    plant(run, "scaling cuda:0 batch", *((case(batch=n), s) for n, s in times.items()))
    amend(run, 4, disturbed=True, disturbance=0.4)
    said = run_cells("02_scaling.ipynb", run.folder, device="cuda:0").finding.sentence
    assert "rising" not in said and "levels off" not in said
    assert said.endswith("1 of the 4 measurements for this is disturbed.")


def test_the_gain_of_a_precision_comes_from_its_turns_and_not_from_the_other_page(run):
    plant(run, "cnn cuda:0 fp32", (case(batch=2), 0.9))
    plant(run, "cnn cuda:0 fp16", (case(precision="fp16", batch=2), 0.1))
    amend(run, 2, turns=[[0.1, 0.2]] * 8)
    shown = run_cells("01_cnn.ipynb", run.folder, device="cuda:0", precision="fp16")
    assert "is 2.0x faster than one in fp32" in shown.finding.sentence
    assert "did not take turns" not in shown.text


def test_an_impossible_rate_is_no_finding(run):
    plant(run, "cnn cuda:0 fp32", (case("vgg11", batch=1), 0.1), (case(batch=2), 0.2))
    for batch, ceiling in ((1, 2.8e9), (2, 140e9)):
        amend(run, batch, flops=6.5e9, dtype="float32", matmul_flops_per_s=ceiling)
    shown = run_cells("01_cnn.ipynb", run.folder, device="cuda:0")
    assert "reach 140 GFLOP/s" in shown.text and "vgg11" not in shown.finding.sentence
    assert "✕ wrong" in shown.figures["share-of-peak"]


@pytest.mark.slow
def test_what_times_nothing_does_not_wait_for_a_measurement(tmp_path):
    study = Study("mine", {"out": tmp_path})
    with store.locked(tmp_path):
        assert study.compute("sum", lambda: {"sum": 2}, timed=False) == {"sum": 2}
