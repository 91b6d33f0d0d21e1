"""`predict`: its counts of work and memory, against closed forms and real steps, and its fit."""

import json
from bisect import bisect
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx
from torch import nn

import stepbench as sb
from followed import write
from stepbench.cli import main
from stepbench.prediction import (
    batches,
    calibration,
    following,
    forecast,
    measured,
    predicting,
    rates,
)
from stepbench.prediction.predicting import work_of
from stepbench.prediction.work import Operation
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker
from stepbench.results import catalogue, frame
from stepbench.workloads import cnn, transformer

GIB = 2**30


def flops(work):
    return sum(operation.flops * times for operation, times in work.operations.items())


def kinds(work):
    return {operation.kind for operation in work.operations}


def mlp(batch=64, width=512, layers=3, device="cpu", every=1, then=lambda y, loss: None):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers))).to(device)
    x, optimizer = torch.randn(batch, width).to(device), torch.optim.Adam(model.parameters())
    count = iter(range(1, 10**6))

    def step():
        loss = (y := model(x)).square().mean()
        then(y, loss)
        loss.backward()
        if next(count) % every == 0:
            optimizer.step()
            optimizer.zero_grad()

    return step


@pytest.fixture(scope="module")
def resnet():
    return work_of(sb.workload("resnet50", batch=12), {})


def test_a_step_of_terabytes_is_followed_and_has_its_closed_form():
    batch, width = 2**26, 4096
    work = work_of(mlp, {"batch": batch, "width": width})
    assert flops(work) == 8 * 2 * batch * width**2  # The input needs no gradient.
    # x, three outputs and four temporaries of the loss's gradient; weights and Adam's state
    assert work.peak_memory == approx(8 * 4 * batch * width + 9 * 4 * width**2, rel=1e-6)
    assert work.notes == []


def test_flops_are_those_of_the_catalogue_and_the_gpts_formula(resnet):
    assert flops(resnet) == 12 * catalogue.models()["resnet50"].train_flops
    size = transformer.SIZES["1b"]
    work = work_of(transformer.build, {"model": "1b", "batch": 64, "context": 2048})
    attention = 4 * size.layers * size.width * 2048 * 3.5 / 2  # causal, with scores recomputed
    assert flops(work) == 64 * 2048 * (6 * size.weights + attention)
    assert work.peak_memory == approx(size.training_memory(64, 2048), rel=0.2)


@pytest.mark.parametrize(
    ("build", "params"),
    [
        (cnn.build, {"model": "mobilenet_v3_small", "batch": 4, "size": 96}),
        (transformer.build, {"model": "mini", "batch": 2, "context": 64, "checkpoint": True}),
        (transformer.build, {"model": "mini", "mode": "decode", "context": 256}),
        (transformer.build, {"model": "tiny", "context": 64, "precision": "amp-bf16"}),
    ],
    ids=["cnn", "checkpoint", "decode", "autocast"],
)
def test_hollow_steps_count_what_real_ones_do(build, params):
    params |= {"device": "cpu"}
    with Worker() as worker:
        real, _ = worker.call(following.follow, pack(build, params), None, timeout=600)
    work = work_of(build, params)
    assert not any("real" in note for note in work.notes)
    assert flops(work) == flops(real)
    assert rates.amounts(work).sum() == approx(rates.amounts(real).sum(), rel=0.01)
    assert work.peak_memory == approx(real.peak_memory, rel=0.01)


def test_peak_memory_is_what_torchs_profiler_sees_allocated():
    with torch.profiler.profile(profile_memory=True) as profiler:
        step = mlp(batch=4096)
        step(), step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    assert work_of(mlp, {"batch": 4096}).peak_memory == approx(held.max(), rel=0.01)


@pytest.mark.parametrize(
    ("build", "params"),
    [
        (cnn.build, {"model": "vgg11", "precision": "amp-fp16"}),
        (transformer.build, {"model": "gpt2", "context": 512}),
        (transformer.build, {"model": "gpt2", "context": 1024, "mode": "decode"}),
    ],
    ids=["vgg", "gpt", "decode"],
)
def test_the_largest_batch_from_batch_1_is_the_largest_that_fits(build, params):
    largest = work_of(build, params | {"batch": 1}).largest_batch(10 * GIB)
    fits, over = (work_of(build, params | {"batch": b}) for b in (largest, int(largest * 1.1) + 1))
    assert fits.peak_memory <= 10 * GIB < over.peak_memory


def test_a_data_set_on_the_host_takes_no_memory_on_the_card():
    data = torch.utils.data.TensorDataset(torch.randn(4096, 1024), torch.randn(4096, 8))
    loader = torch.utils.data.DataLoader(data, 4)
    work = work_of(sb.workload(nn.Linear(1024, 8), loader, loss=nn.MSELoss()), {})
    assert work.items == 4 and work.peak_memory < 2**20


def test_code_that_names_cuda_is_followed_as_cuda_would_run_it():
    def build():
        layer = nn.TransformerEncoderLayer(256, 4, dropout=0.1, batch_first=True).cuda()
        x, scaler = torch.randn(64, 128, 256, device="cuda:1"), torch.amp.GradScaler("cuda")
        optimizer, mask = torch.optim.AdamW(layer.parameters()), torch.zeros(128, 128).cuda()

        def step():
            with torch.autocast(device_type="cuda"):
                loss = layer(x, mask).cumsum(1, dtype=torch.float32).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            torch.cuda.synchronize()
            return loss.item()

        return step

    work = work_of(build, {})
    assert work.dtype == "float16" and work.notes == []
    assert {"masked attention", "optimizer"} <= kinds(work) and "softmax" not in kinds(work)


@pytest.mark.parametrize(
    "then",
    [
        lambda y, loss: y[y > 0].sum(),
        lambda y, loss: y.detach().numpy(),
        lambda y, loss: y @ y.T if loss > 1e-9 else None,
    ],
    ids=["mask", "numpy", "branch"],
)
def test_a_step_that_needs_its_values_is_counted_for_real(then):
    work = work_of(partial(mlp, then=then), {})
    assert "counted on real steps" in work.notes[-1]
    extra = 2 * 64 * 64 * 512 if "values)" in work.notes[-1] else 0
    assert flops(work) == 8 * 2 * 64 * 512**2 + extra


def test_a_set_up_that_tests_many_values_is_still_followed():
    def build():
        for _ in range(200):  # as torch's truncated normal does for each layer
            bool(torch.randn(2**15).gt(9).any())
        return mlp(then=lambda y, loss: loss.item())

    assert work_of(build, {}).notes == []


def test_accumulation_has_its_share_of_the_update_and_all_of_its_state():
    plain, rare = (work_of(mlp, {"every": every}) for every in (1, 4))
    updates = [
        sum(n for o, n in w.operations.items() if o.kind == "optimizer") for w in (plain, rare)
    ]
    assert updates[1] == updates[0] / 4
    assert rare.peak_memory == approx(plain.peak_memory, rel=0.01)
    assert "steps differ" in rare.notes[0]


def test_what_no_calibration_has_is_declined():
    with pytest.raises(sb.Unsupported, match=r"recurrent layers.*would take"):
        sb.predict(sb.workload(nn.GRU(8, 8), torch.randn(5, 2, 8)))
    with pytest.raises(sb.Unsupported, match="3-D convolutions"):
        sb.predict(sb.workload(nn.Conv3d(8, 8, 3), torch.randn(2, 8, 9, 9, 9)))
    with pytest.raises(sb.Unsupported, match="computes nothing"):
        sb.predict(lambda: lambda: None)


def test_a_failing_step_shows_its_own_error():
    with pytest.raises(sb.MeasurementError, match="cannot be multiplied"):
        sb.predict(sb.workload(nn.Linear(4, 4), torch.randn(2, 5), mode="infer"))


def test_the_table_is_marked_ordered_and_priced(resnet):
    cards = sb.predict(sb.workload("resnet50", batch=256), prices={"3090": 0.36}).set_index(
        "device_name"
    )
    assert cards.step_s.is_monotonic_increasing and cards.basis.str.startswith("predicted").all()
    assert ((cards.low_s < cards.step_s) & (cards.step_s < cards.high_s)).all()
    assert (cards.fits == (cards.largest_batch >= 256)).all() and set(cards.fits) == {True, False}
    card = cards.loc["GeForce RTX 3090"]
    assert card.cost_per_million == approx(card.step_s / 256 * 100)
    assert cards.cost_per_million.count() == 1
    assert "measured at batch 12" in card.unlike
    assert card.high_s / card.step_s >= forecast.extrapolation_factor() - 1e-9
    assert "32 bits" in cards.attrs["declined"]["GeForce RTX 4090"]
    near = forecast.forecast(resnet, calibration.shipped(), {})
    near = near[~near.basis.str.contains("milabench")]  # Its steps are far longer.
    assert set(near.unlike) == {"", "measured at batch 4"}


def test_each_difference_from_the_data_is_named(resnet):
    def unlike(card, **changes):
        cards = forecast.forecast(replace(resnet, **changes), calibration.shipped(), {})
        return cards.set_index("device_name").unlike.get(card, cards.attrs["declined"].get(card))

    attention = {Operation("attention", False, 10**12, 10**9): 1}
    assert unlike("A100-SXM4-40GB", tf32=False) == "measured with TF32 on"
    assert unlike("Tesla T4", tf32=False) == ""
    for card in ("Tesla T4", "Radeon RX 5700"):
        assert unlike(card, dtype="bfloat16") == "no bf16 hardware"
    assert "bf16" not in unlike("Radeon RX 7800 XT", dtype="bfloat16")
    few = {operation: times / 100 for operation, times in resnet.operations.items()}
    assert unlike("Tesla T4", tf32=False, operations=few).startswith("the measured steps took")
    assert unlike("Tesla T4", tokens=9) == "no language model measured"
    assert unlike("Tesla T4", compiled=True) == "measured without torch.compile"
    assert unlike("Tesla T4", channels_last=True) == "measured without channels_last"
    assert unlike("Tesla T4", operations=attention).endswith("little time on attention kernels")


def test_strict_fp32_never_passes_the_vendors_peak():
    cards = sb.predict(cnn.build, params={"model": "vgg16", "batch": 64}).set_index("device_name")
    assert 64 * catalogue.models()["vgg16"].train_flops / cards.step_s["A100-SXM4-40GB"] < 19.5e12


def test_the_fit_finds_planted_rates_despite_outliers_and_its_interval_holds():
    random = np.random.default_rng(0)
    used = [
        rates.TERMS.index(t) for t in ("convolution flops", "batch norm bytes", "softmax bytes")
    ]
    amount, true = np.zeros((400, len(rates.TERMS))), np.zeros(len(rates.TERMS))
    true[used] = 1 / 80e12, 1 / 900e9, 1 / 300e9
    amount[:, used] = random.lognormal(-4, 1, (400, 3)) / true[used]
    times = amount @ true * random.lognormal(0, 0.05, 400)
    times[::25] *= 3
    assert rates.fit(amount, times)[used] == approx(true[used], rel=0.05)
    ratios = rates.held_out(amount, times, [str(n // 40) for n in range(400)]) / times
    factor = calibration.factor_of(ratios[:200])
    assert np.mean(np.abs(np.log(ratios[200:])) <= np.log(factor)) == approx(0.9, abs=0.05)


def test_a_held_out_family_does_not_see_its_own_times():
    amount = np.zeros((12, len(rates.TERMS)))
    amount[:, 0], groups = np.arange(1, 13) * 1e12, list("aaaabbbbcccc")
    times = amount[:, 0] / 1e13
    changed = np.concatenate([times[:4] * 5, times[4:]])
    assert (rates.held_out(amount, times, groups) == rates.held_out(amount, changed, groups))[
        :4
    ].all()


def planted_card(models, **more):
    """Results of a card that does 2 TFLOP/s whatever else a model asks of it."""
    facts = {"workload": "cnn", "mode": "infer", "precision": "fp32", "batch": 64, "size": 224}
    facts |= {"workers": 1, "device_name": "Rare Card", "run": "theirs", "torch": "2.9.1"}
    facts |= {"timed_region": catalogue.STEP, "source": "stepbench", "device_memory": 2 * GIB}
    seconds = [64 * (catalogue.flops_an_image(m, "infer", 224) or 1) / 2e12 for m in models]
    return frame.table(
        frame.foreign_row(facts | {"model": model, "mean_s": s} | more)
        for model, s in zip(models, seconds, strict=True)
    )


def test_results_calibrate_another_card_and_their_names_are_never_run(tmp_path):
    (evil := tmp_path / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    models = ["alexnet", "vgg11", "vgg16", "resnet18", "resnet50", "squeezenet1_0", f"{evil}:build"]
    build = sb.workload("resnet34", mode="infer", batch=64, precision="fp32")
    (card,) = sb.predict(build, planted_card(models), progress=False).itertuples()
    true = 64 * catalogue.models()["resnet34"].infer_flops / 2e12
    assert card.step_s == approx(true, rel=0.1) and card.low_s < true < card.high_s
    assert (card.device_name, card.device_memory, card.fits) == ("Rare Card", 2 * GIB, True)
    assert "6 fp32 cases of theirs (torch 2.9.1)" in card.basis
    assert not (tmp_path / "ran").exists()
    with pytest.raises(sb.InputError, match="no card with 4 sound cases of training"):
        sb.predict(sb.workload("resnet18"), planted_card(models))


@pytest.mark.parametrize(
    "change", [{"status": "oom"}, {"workers": 2}, {"compiled": True}, {"workload": "mine"}]
)
def test_cases_that_would_mislead_are_not_calibrated_on(change):
    assert len(measured.usable(planted_card(["vgg11"]))) == 1
    assert measured.usable(planted_card(["vgg11"], **change)).empty


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"results": "reports/run"}, "a table of cases"),
        ({"results": pd.DataFrame({"a": [1]})}, "a table of cases"),
        ({"prices": {"3090": -1}}, "a number from 0"),
        ({"prices": {"4090": 0.4, "RTX 4090": 4}}, "different prices"),
        ({"prices": {"H900": 1}}, "no card is called 'H900'"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(sb.InputError, match=words):
        sb.predict(mlp, **arguments)


def test_the_command(capsys):
    argv = ["predict", "resnet18", "--mode=infer", "--batch=512", "--precision=amp-fp16"]
    assert main([*argv, "--price", "rtx 4090=0.4"]) == 0
    said = capsys.readouterr().out
    assert (
        said.startswith("Predicted, and not measured: inference of resnet18")
        and "timm (torch 2.9.1" in said
        and "cost of" in said
    )
    assert main([*argv, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["predicted"][0]["device_name"] == "H100 SXM 80GB"
    assert main([*argv, "--price=4090"]) == 2
    assert main([*argv, "--price=4090=1", "--price=4090=2"]) == 2


def test_the_shipped_rates_agree_with_the_measured_files(external):
    table = sb.load(external / "calibration" / "timm").query("model == 'resnet50' and size == 224")
    (case,) = table[table.run.str.endswith("pt291-cu128-4090")].itertuples()
    build = sb.workload("timm/resnet50", mode="infer", batch=int(case.batch), precision="amp-fp16")
    card = sb.predict(build).set_index("device_name").loc["GeForce RTX 4090"]
    assert card.low_s < case.mean_s < card.high_s < 2 * card.low_s


def test_inference_rates_stand_in_for_training_and_say_so():
    work = work_of(sb.workload("resnet50", batch=256, precision="amp-fp16"), {})
    shipped = calibration.shipped()
    inference = [each for each in shipped if not each.trains]
    own, other = (
        forecast.forecast(work, known, {}).set_index("device_name")
        for known in (shipped, inference)
    )
    assert own.unlike["GeForce RTX 4090"] == "measured in inference only"
    card = other.loc["GeForce RTX 3090"]
    assert card.low_s < own.step_s["GeForce RTX 3090"] < card.high_s
    # The A100 was measured at batch 12 only, where its two modes disagree about the card.
    assert (
        own.low_s["A100-SXM4-40GB"] < other.step_s["A100-SXM4-40GB"] < own.step_s["A100-SXM4-40GB"]
    )


def test_no_matrix_product_passes_a_cards_peak():
    def build(batch=16):
        layer = nn.Linear(8192, 8192).half()
        return partial(torch.no_grad()(layer), torch.randn(batch, 512, 8192).half())

    cards = sb.predict(build).set_index("device_name")
    fastest = 2 * 16 * 512 * 8192**2 / cards.low_s / 1e12
    assert fastest["GeForce GTX 1080 Ti"] < 11.31 and fastest["GeForce RTX 4090"] < 165.3
    assert "vendor's peak" in cards.unlike["GeForce GTX 1080 Ti"]


def test_a_frozen_backbone_is_like_inference_and_a_top_5_is_no_obstacle():
    def build():
        body, head = nn.Conv2d(64, 64, 3).requires_grad_(False), nn.Linear(64, 10)
        x = torch.randn(12, 64, 64, 64)

        def step():
            (y := head(body(x).mean((2, 3)))).sum().backward()
            y.topk(5)

        return step

    work = work_of(build, {})
    assert not work.trains and len(forecast.forecast(work, calibration.shipped(), {})) > 10
    with pytest.raises(sb.Unsupported, match="sort"):
        sb.predict(lambda: torch.randn(10**7).sort)


def pooled(batch=64, where="cpu", pick="rows", keep=False):
    """A layer of 4 MiB, and 4 GiB of data."""
    layer, kept = nn.Linear(1024, 1024, bias=False).to(0), []
    data = 2 * torch.randn(2**20, 1024, device=where)

    @torch.no_grad()
    def step():
        x = data[:batch] if pick == "slice" else data[torch.randint(len(data), (batch,))]
        y = layer(x.cuda())
        if keep:
            kept.append(y.cpu())

    return step


@pytest.mark.parametrize("pick", ["slice", "rows"])
@pytest.mark.parametrize(("where", "data"), [("cpu", 0), ("cuda", 4 * GIB)])
def test_only_what_is_on_the_card_counts(pick, where, data):
    work = work_of(pooled, {"batch": 4096, "where": where, "pick": pick, "keep": True})
    copies = 1 if (where, pick) == ("cuda", "slice") else 2
    assert work.peak_memory - data == approx(2**22 + copies * 2**24, rel=0.01)
    assert work.largest_batch(8 * GIB) == approx((8 * GIB - data) / 4096 / copies, rel=0.01)


def test_code_that_asks_for_cuda_takes_its_gpu_branch():
    def build():
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        layer, x = nn.Linear(512, 512).to(device), torch.randn(64, 512, device=device)
        return partial(torch.autocast(device.type, enabled=device.type == "cuda")(layer), x)

    assert work_of(build, {}).dtype == "float16"


def test_a_loop_that_waits_for_a_value_is_counted_for_real():
    def build():
        layer, x = nn.Linear(512, 512), torch.randn(64, 512)

        def step():
            while not layer(x).isfinite().all():
                pass

        return step

    assert flops(work_of(build, {}, timeout=60)) == 2 * 64 * 512**2


def test_the_largest_batch_is_checked_against_other_batches():
    def averaged(batch):
        step, copy = mlp(batch, width=2048), torch.randn(2**28, device="cuda")
        return lambda: (step(), copy.mul_(0.9))

    card = sb.predict(averaged, params={"batch": 2}).set_index("device_name").loc["Tesla T4"]
    room = (card.device_memory - forecast.RESERVED_BYTES) / forecast.SPARE
    assert work_of(averaged, {"batch": int(card.largest_batch)}).peak_memory == approx(
        room, rel=0.02
    )


@pytest.mark.parametrize("batch", [1, 256, 200_000])
def test_the_largest_batch_of_pairwise_scores_is_the_root_of_their_quadratic(batch):
    def build(batch):
        x = torch.randn(batch, 4096, device="cuda")
        return lambda: x @ x.T

    cards = sb.predict(build, params={"batch": batch})
    room = (cards.device_memory - forecast.RESERVED_BYTES) / forecast.SPARE
    root = (2048**2 + room / 4) ** 0.5 - 2048  # of 4 * (4096 * batch + batch**2) = room
    assert (cards.largest_batch / root).between(0.98, 1).all() and not cards.attrs["cautions"]


@pytest.mark.parametrize("first", [1, 40, 10**6])
@pytest.mark.parametrize(
    ("peak", "most"),
    [
        (lambda b: GIB + b * 2**24, 5),
        (lambda b: max(4 * GIB + b * 2**10, GIB + b * 2**26), 8),
        (lambda b: 10 * GIB + b * 2**33, 8),
        (lambda b: b * 2**19 + 12 * b**2, predicting.MAX_BATCHES),
    ],
    ids=["line", "optimizer first", "few fit", "quadratic"],
)
def test_few_batches_settle_the_largest_for_every_room(peak, most, first):
    rooms = [gib * GIB for gib in (5, 7, 10, 14, 15, 22, 30, 37)]
    peaks, guesses = {first: peak(first)}, {room: first * room / peak(first) for room in rooms}
    while size := batches.to_follow(peaks, guesses, 2**20):
        peaks[size] = peak(size)
        assert len(peaks) <= 1 + most
    for room in rooms:
        true = bisect(range(1, 2**20), room, key=peak)
        assert 0.98 * true - 1 < int(batches.largest(peaks, room)) <= true


def test_a_step_that_reads_its_loss_is_followed_once_at_each_other_batch(monkeypatch):
    started, found = [], []
    monkeypatch.setattr(predicting, "Worker", lambda job: started.append(job) or Worker(job))
    for then in (lambda y, loss: None, lambda y, loss: loss.item()):
        started.clear()
        cards = sb.predict(partial(mlp, then=then), params={"batch": 8, "width": 4096})
        found.append((len(started), list(cards.largest_batch)))
    (silent, largest), reading = found
    assert silent > 2 and reading == (silent + 1, largest)


@pytest.mark.parametrize("habit", ["steady", "keeps its outputs", "evaluates in step 6"])
def test_other_batches_are_followed_for_as_many_steps_as_their_peak_needs(habit, tmp_path):
    def build(batch):
        kept = []

        def then(y, loss):
            with open(tmp_path / str(batch), "a") as file:
                file.write("x")
            kept.append(y.detach() if habit == "keeps its outputs" else None)
            if habit == "evaluates in step 6" and len(kept) == 6:
                y.detach().repeat(8, 1)

        return mlp(batch, 4096, then=then)

    first = work_of(build, {"batch": 8})
    other = work_of(build, {"batch": 50_000}, like=first)
    assert len((tmp_path / "50000").read_text()) == (2 if habit == "steady" else 9)
    assert other.peak_memory == work_of(build, {"batch": 50_000}).peak_memory


def test_a_largest_batch_that_was_not_checked_has_a_caution():
    def limited(batch):
        if batch > 64:
            raise IndexError("the data has 64 rows")
        return mlp(batch)

    def fixed():
        step = mlp(8)
        step.items = 8
        return step

    def said(build, **params):
        cards = sb.predict(build, params=params)
        assert cards.largest_batch.notna().all()
        return " ".join(cards.attrs["cautions"])

    assert "could not be followed" in said(limited, batch=8)
    assert "no `batch` parameter" in said(fixed)
    assert "does not change its samples" in said(lambda batch: fixed(), batch=8)
    assert "no batch over 1,048,576" in said(mlp, batch=8)
    assert "largest batch" not in said(mlp, batch=8, width=16384)


def test_each_cards_shares_are_of_its_own_step():
    cards = sb.predict(mlp, params={"batch": 8192, "width": 4096})
    shares = pd.DataFrame(cards.attrs["shares"])
    assert list(shares) == list(cards.device_name)
    assert list(shares.sum()) == approx([1] * len(cards))
    assert set(shares.idxmax()) == {"product"} and not shares.loc["convolution"].any()
    assert shares.loc["product"].nunique() > 1


def test_a_price_for_a_card_without_a_prediction_has_a_caution():
    build = sb.workload("resnet18", batch=8, precision="amp-bf16")
    cards = sb.predict(build, prices={"Tesla T4": 1, "3090": 1})
    (said,) = (each for each in cards.attrs["cautions"] if "price" in each)
    assert "Tesla T4" in said and "Tesla T4" in cards.attrs["declined"]


def test_the_largest_batch_of_a_model_with_random_input_is_checked_too():
    def build(batch):
        return sb.workload(
            nn.Linear(512, 8192), input=[512], batch=batch, loss=lambda y: (y @ y.T).exp().mean()
        )

    card = sb.predict(build(64)).set_index("device_name").loc["Tesla T4"]
    room = (card.device_memory - forecast.RESERVED_BYTES) / forecast.SPARE
    assert 0.96 * room < work_of(build(int(card.largest_batch)), {}).peak_memory <= room


def test_a_narrower_name_has_its_own_price_in_either_order():
    build, prices = sb.workload("resnet18", batch=8), [("V100-SXM2-32GB", 3), ("V100", 2)]
    for order in (prices, prices[::-1]):
        cards = sb.predict(build, prices=dict(order)).set_index("device_name")
        hourly = cards.cost_per_million * cards.throughput * 3600 / 1e6
        assert list(hourly[["Tesla V100-SXM2-32GB", "Tesla V100-SXM2-16GB"]]) == approx([3, 2])


def tiny_language_model():
    return nn.Sequential(nn.Embedding(4096, 4096), nn.Linear(4096, 4096, bias=False))


@pytest.mark.parametrize(
    ("optimizer", "words", "copies"),
    [(None, "AdamW (assumed)", 5), ("momentum", "momentum SGD", 3), ("SGD", "SGD", 2)],
)
def test_a_language_model_has_adamw_unless_another_is_named(optimizer, words, copies):
    build = sb.workload(tiny_language_model, batch=1, input=[2], optimizer=optimizer)
    work = work_of(build, {})
    assert work.words == (
        f"training of Sequential (33.6 million weights) in float32, on an input of 1x2, "
        f"with {words}"
    )
    # The weights, their gradients and the state; AdamW also has a temporary of their size.
    assert work.peak_memory == approx(copies * 4 * 2 * 4096**2, rel=0.01)


def test_the_input_of_a_users_model_is_never_guessed(tmp_path):
    (tmp_path / "net.py").write_text("from torch import nn\ndef build(): return nn.Conv2d(3, 8, 1)")
    name = f"{tmp_path}/net.py:build"
    for build, params in ((sb.workload(name), {}), (cnn.build, {"model": name})):
        with pytest.raises(sb.InputError, match=r"net\.py:build depend on its input"):
            sb.predict(build, params=params)
    assert "12x3x8x8, with" in work_of(sb.workload(name, size=8), {}).words
    assert "12x3x224x224 (assumed)" in work_of(sb.workload("squeezenet1_1"), {}).words


ON_A_CARD = """
import sys, torch
model = torch.nn.Linear(2**15, 2**15, bias=False).cuda()
optimizer = torch.optim.Adam(model.parameters())
class Rows(list):
    def __getitem__(self, index): return torch.from_numpy(torch.ones(2**15).exp().numpy())
for x in torch.utils.data.DataLoader(Rows(range(999)), 4, num_workers=2, pin_memory=True):
    optimizer.zero_grad()
    x = x.to("cuda", non_blocking=True)
    has_one = x.is_cuda and model.weight.device.type == "cuda" and torch.cuda.device_count() == 1
    with torch.autocast("cuda", enabled=has_one):
        loss = model(x).abs().sum()
    loss.backward()
    optimizer.step()
    print(loss.item())
"""


@pytest.mark.slow
def test_a_script_is_followed_with_its_own_model_and_optimizer_and_needs_no_gpu(tmp_path):
    work = work_of(write(tmp_path, ON_A_CARD), {})
    assert work.words.endswith("in float16, on an input of 4x32768, with Adam")
    assert (flops(work), work.items, work.real) == (2 * 2 * 4 * 2**30, 4, False)
    assert work.peak_memory == approx(5 * 4 * GIB, rel=0.001)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_a_frameworks_fp16_stays_fp16(framework, tmp_path):
    pytest.importorskip(framework)
    loops = {
        "lightning": """
class Net(lightning.LightningModule):
    def training_step(self, x): return self.model(x).sum()
    def configure_optimizers(self): return optimizer
(net := Net()).model = model
lightning.Trainer(accelerator="gpu", precision="16-mixed", max_epochs=9).fit(net, loader)""",
        "accelerate": """
model, optimizer = (one := accelerate.Accelerator(mixed_precision="fp16")).prepare(model, optimizer)
for x in loader:
    one.backward(model(x).sum())
    one.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()""",
    }
    start = f"""import torch, {framework}
model, loader = torch.nn.Linear(256, 256), torch.utils.data.DataLoader(torch.ones(999, 256), 8)
optimizer = torch.optim.SGD(model.parameters())"""
    assert work_of(write(tmp_path, start + loops[framework]), {}).dtype == "float16"


@pytest.mark.slow
def test_a_scripts_largest_batch_is_that_of_one_pass_of_the_model_that_learns(tmp_path):
    script = """
    import sys, torch
    teacher, model = torch.nn.Linear(4096, 4096).requires_grad_(False), torch.nn.Linear(4096, 512)
    optimizer = torch.optim.SGD(model.parameters())
    for step, x in enumerate(torch.utils.data.DataLoader(torch.ones(9999, 4096), 8), 1):
        model(teacher(x)).sum().backward()
        if step % int(sys.argv[1].partition("=")[2]) == 0:
            optimizer.step()
    """
    once, often = (work_of(write(tmp_path, script), {"every": n}) for n in (1, 4))
    assert "(2.10 million weights) in float32, on 4 inputs of 8x4096" in often.words
    assert often.largest_batch(GIB) == approx(once.largest_batch(GIB), rel=0.3)
    cards = forecast.forecast(once, calibration.shipped(), {})
    assert "L40S" in set(cards.device_name)


def test_a_call_that_needs_a_real_card_is_named_as_that():
    if torch.cuda.is_available():
        pytest.skip("a real card would answer it")
    with pytest.raises(sb.MeasurementError, match="only a real GPU can answer"):
        work_of(lambda: torch.cuda.get_device_properties, {})


def test_a_language_model_on_a_card_without_one_is_also_scaled_from_the_h100():
    params = {"model": "gpt2", "precision": "amp-bf16", "batch": 16, "context": 1024}
    work = work_of(transformer.build, params)
    cards = forecast.forecast(work, calibration.shipped(), {}).set_index("device_name")
    size = transformer.SIZES["gpt2"]
    at_mfu = 16 * 1024 * (6 * size.weights + 12 * size.layers * size.width * 1024) / 312e12
    a100 = cards.loc["A100-SXM4-40GB"]  # LLM Foundry reached 45% there, and eager code gets less.
    assert a100.low_s < at_mfu / 0.35 < a100.high_s and "scaled by the peaks" in a100.basis
    longer = forecast.forecast(replace(work, items=1), calibration.shipped(), {})
    assert "up to 1,024 tokens" in longer.set_index("device_name").unlike["H100 SXM 80GB"]


def test_the_fastest_cards_are_all_that_none_is_clearly_faster_than():
    rows = [("a", 1, 2, False), ("b", 3, 9, True), ("c", 4, 6, True), ("d", 5.9, 20, None)]
    cards = pd.DataFrame(
        [*rows, ("e", 7, 8, True)], columns=["device_name", "low_s", "high_s", "fits"]
    )
    assert forecast.fastest(cards) == ["b", "c", "d"]


@pytest.mark.slow
def test_the_h100s_rates_give_the_times_that_its_report_measured():
    """That run is of other code, batches and precisions than the rates were fitted to."""
    cases = sb.load(Path(__file__).parents[1] / "reports" / "h100").query("precision == 'fp32'")
    cases = cases[(cases["mode"] == "train") & cases.model.isin(["vgg11", "wide_resnet50_2"])]
    known = [each for each in calibration.shipped() if each.card.startswith("H100")]
    for case in cases.itertuples():
        work = work_of(cnn.build, {"model": case.model})
        card = forecast.forecast(work, known, {}).iloc[0]
        assert card.low_s < case.loop_s < card.high_s
    assert len(cases) == 2
