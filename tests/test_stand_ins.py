"""Whole reports on stand-ins for four cards; see stand_in/card.py. No figure here is a result."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import pytest
import torch
import torchvision

import stepbench as sb
import with_card
from cells import measure_pages
from stepbench.report import parameters, preflight, repeats, studies
from stepbench.report.run import Run
from stepbench.report.study import Study
from stepbench.workloads import cnn as cnn_workload
from stepbench.workloads import scaling

pytestmark = pytest.mark.slow

# These make each measurement small, and leave their number as it is.
SMALLER = {
    "sizes = [16, 64, 256, 1024]": "sizes = [1, 2, 3, 4]",
    "[*sizes, 4096]": "[*sizes, 5]",
    "study.pick([2560],": "study.pick([2],",
    "study.pick(4000,": "study.pick(40,",
    "study.pick(20, smoke=2": "study.pick(2, smoke=2",
    "decades = [10, 100, 1000, 10_000]": "decades = [2, 3, 4, 5]",
    "study.pick(2, smoke=0.05": "study.pick(0.01, smoke=0.05",
    "seeds = study.pick(3,": "seeds = study.pick(1,",
    "steps=study.pick(4,": "steps=study.pick(1,",
    "study.pick(224, smoke=32": "study.pick(48, smoke=32",
    "study.pick(1024, smoke=16": "study.pick(16, smoke=16",
    "study.pick(8192, smoke=32": "study.pick(64, smoke=32",
    "study.pick([256, 1024, 4096]": "study.pick([8, 16, 32]",
    "study.pick((256, 4096)": "study.pick((2, 16)",
    # A stand-in's times are noise, so second tries would make the counts a matter of chance.
    "study = Study(": "from stepbench.report import repeats\n"
    "repeats.MIN_GAP = repeats.MAX_GAP = 1e9\nstudy = Study(",
}


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Call it with a card's name. It returns a function that reads the stand-in's log."""

    def insert(name):
        monkeypatch.setenv("STAND_IN_LOG", str(log := tmp_path / "log"))
        stack.enter_context(with_card.inserted(name))
        return lambda kind: [
            words[1:] for words in map(json.loads, log.read_text().splitlines()) if words[0] == kind
        ]

    with ExitStack() as stack:
        yield insert


@pytest.fixture
def smaller(monkeypatch):
    load = parameters.load
    sources = "".join(
        cell.source for each in studies.shipped().values() for cell in load(each.path).cells
    )
    assert [old for old in SMALLER if old not in sources] == []

    def edited(path):
        notebook = load(path)
        for cell in notebook.cells:
            for old, new in SMALLER.items():
                cell.source = cell.source.replace(old, new)
        return notebook

    monkeypatch.setattr(parameters, "load", edited)
    for gap in ("MIN_GAP", "MAX_GAP"):  # The edited cells also run here.
        monkeypatch.setattr(repeats, gap, getattr(repeats, gap))


@cache
def convolutions(model):
    """The shapes for which cuDNN would search in the real model."""
    shapes = set()
    with torch.device("meta"):
        network = torchvision.models.get_model(model)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_pre_hook(
                lambda m, x: shapes.add((x[0].shape, m.weight.shape, m.stride, m.padding))
            )
    network(torch.empty(2, 3, 224, 224, device="meta"))
    return shapes


def searches(log):
    """Count each model that meets a shape for the first time in its process and precision."""
    known, count = {}, 0
    for pid, model, *setting in log("search"):
        shapes = known.setdefault((pid, *setting), set())
        count += not convolutions(model) <= shapes
        shapes |= convolutions(model)
    return count


def held_against(**counts):
    """Each count comes with its target and a bound. A miss within the bound is a known one."""
    assert all(0 < count <= bound for count, _, bound in counts.values()), counts
    missed = [f"{n} {name} for {target}" for name, (n, target, _) in counts.items() if n > target]
    if missed:
        pytest.xfail(f"over the target, with {' and '.join(missed)}")


def quick(out, chosen):
    """Measure these studies' quick profile on the card, and return what each page shows."""
    pages = studies.plan(chosen.split(), None, None, None, {"seconds": 0.01})
    preflight.launch(device for page in pages for device in page.devices)
    shown = measure_pages(out, pages)
    assert not any("Not measured" in page.finding.sentence for page in shown.values())
    return shown


def test_smoke_on_an_h100_pairs_its_precisions_and_finds_the_largest_batch(card, tmp_path):
    card("H100")
    pages = studies.plan(["cnn", "scaling"], "smoke", None, ["fp32", "fp16"], {})
    shown = measure_pages(tmp_path, pages)
    cases = Run(tmp_path).cases()
    assert (set(cases.status), set(cases.device)) == ({"ok"}, {"cuda:0"})
    paired = cases[cases.paired_speedup.notna()]
    assert list(zip(paired.workload, paired.precision, strict=True)) == [("cnn", "fp16")] * 2
    assert "Batch 8 fits" in shown["scaling cuda:0"].text


def test_second_tries_on_a_card_share_one_process(card, tmp_path, monkeypatch):
    def build(size):
        x = torch.ones(size, device="cuda")
        return lambda: x + x

    log = card("H100")
    study = Study("mine", {"out": tmp_path, "device": "cuda:0", "seconds": 0.01})
    files = set(study.sweep("", build, {"size": [1, 2, 3]}, reruns=False).file)
    before = len(log("process"))
    monkeypatch.setattr(repeats, "doubted", lambda found: files)
    study.sweep("", build, {"size": [1, 2, 3]}, reruns=False)
    assert (len(sb.load(tmp_path, earlier=True)), len(log("process")) - before) == (3, 1)


@pytest.mark.release
def test_quick_on_an_h100_is_whole_and_starts_few_processes(card, smaller, tmp_path, capsys):
    log, out = card("H100"), tmp_path / "run"
    shown = quick(out, "cnn scaling sgd ani ode published")  # The next test has the others.
    run = Run(out)
    overview, cases = run.overview(), run.cases()
    with capsys.disabled():
        print(
            f"\n{len(log('process'))} processes, {len(log('opened'))} GPU, {searches(log)} searches"
        )
    failed = overview[overview.status != "ok"]
    assert set(failed.status) == {"oom"} and failed.part.str.contains(" fit ").all(), failed.values

    cnn = run.cases("cnn")
    assert len(cnn) == 9 * 3 * 5 and set(cnn.device) == {"cuda:0"}
    assert set(cnn.precision) == {"fp32", "fp16", "fp64", "tf32", "amp-bf16"}
    assert (cnn.paired_speedup.notna() == (cnn.precision != "fp32")).all()
    assert cnn.first_step_s.notna().sum() == 5  # One case of each page came first in its process.
    assert (cnn.reruns == 6).all()
    own = cases[cases.workload.isin(["cnn", "scaling"]) & (cases.status == "ok")]
    assert (own.groupby("precision").matmul_flops_per_s.nunique(False) == 1).all()
    # The same case holds the same memory, whatever ran before it in its process.
    assert (cnn.groupby(["mode", "precision"]).peak_memory.nunique() == 1).all()

    page = shown["scaling cuda:0"].text
    assert "fits, and" in page and "does not." in page
    assert "not synchronised" in " ".join(shown["sgd cuda:0"].tables)
    assert "that both have" in shown["cnn cuda:0 fp16"].finding.claim.why
    held_against(processes=(len(log("process")), 150, 160), searches=(searches(log), 60, 145))


@pytest.mark.release
def test_the_transformer_and_prediction_pages_on_an_h100(card, smaller, tmp_path, capsys):
    log, out = card("H100"), tmp_path / "run"
    shown = quick(out, "transformer prediction")
    with capsys.disabled():
        print(f"\n{len(log('process'))} more processes")
    overview = Run(out).overview()
    assert set(overview.status) == {"ok"}, overview.values
    assert set(Run(out).cases().precision) == {"fp32", "amp-bf16", "bf16"}
    page = shown["transformer cuda:0"].text
    assert "Adding mixed precision" in page and "longer with torch.compile" in page
    held_against(processes=(len(log("process")), 32, 36))


@pytest.mark.parametrize(
    ("name", "precisions", "search", "versions"),
    [
        ("T4", {"fp32", "fp16", "fp64", "amp-fp16"}, True, "cuda"),
        ("V100", {"fp32", "fp16", "fp64", "amp-fp16"}, True, "cuda"),
        ("ROCm", {"fp32", "fp16", "fp64", "amp-bf16"}, False, "rocm"),
    ],
)
def test_each_card_gets_what_it_can_run(card, name, precisions, search, versions):
    log = card(name)
    pages = studies.plan(["cnn"], None, None, None, {})
    grid = {
        "model": "resnet18",
        "size": 32,
        "precision": [p.parameters["precision"] for p in pages],
    }
    cases = sb.sweep(cnn_workload.build, grid, seconds=0.01, progress=False)
    assert (set(cases.precision), set(cases.status)) == (precisions, {"ok"})
    assert bool(log("search")) is search
    assert cases[versions].notna().all()
    assert cases.sm_mhz.notna().all() == (versions == "cuda")
    refused = sb.sweep(cnn_workload.build, {"precision": "tf32"}, progress=False)
    assert list(refused.status) == ["unsupported"]


def test_one_card_refuses_two_workers_of_either_kind(card):
    card("H100")
    grid = {"model": "resnet18", "size": 32, "workers": [1, 2]}
    for build, more in ((cnn_workload.build, {}), (scaling.data_parallel, {"global_batch": 3})):
        cases = sb.sweep(build, grid | more, seconds=0.01, progress=False)
        assert list(cases.status) == ["ok", "unsupported"], cases.reason.tolist()
    assert list(cases.batch) == [3, 2]


@pytest.mark.release
def test_a_report_needs_nothing_that_an_offline_host_lacks(tmp_path):
    absent = ["jupyterlab", "jupyter_server", "h5py", "numba", "pynvml", "timm", "debugpy"]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules |= dict.fromkeys({absent})"
    )
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-m", "stepbench", "report", "--profile=smoke", "--study=ani"]
    subprocess.run(
        [*command, "--device=cpu"], check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}
    )
    overview = Run(tmp_path / "reports/local-smoke").overview()
    (reason,) = overview.reason.dropna()
    assert "needs numba" in reason and (overview.status == "ok").sum() > 5
