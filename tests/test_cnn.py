"""The CNN workload, mostly on the meta device, which fails on any tensor left on the host."""

import pytest
import torch

import stepbench as sb
from stepbench import names
from stepbench.timing import census, flags
from stepbench.timing.clock import Clock
from stepbench.workloads import cnn, scaling, zoo
from stepbench.workloads.precision import Precision

SMALL = {"model": "squeezenet1_1", "batch": 2, "size": 32, "device": "cpu"}


def test_the_classic_models_are_32_of_torchvisions():
    assert len(set(cnn.CLASSIC) & set(zoo.torchvision_models())) == 32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "size"),
    [
        ("googlenet", None),
        ("inception_v3", None),
        ("vit_b_32", 64),
        ("swin_t", 32),
        ("resnet18", 50),
    ],
)
def test_unusual_models_train(model, size):
    with torch.device("meta"):  # so that no weights are initialised
        step = cnn.build(model, "train", batch=2, size=size, device="meta")
    loss = step()
    assert (loss.shape, loss.device.type) == ((), "meta")


@pytest.mark.parametrize(
    ("mode", "phases"),
    [
        ("infer", []),
        ("fwd-bwd", ["loss", "backward"]),
        ("train", ["loss", "backward", "optimizer"]),
    ],
)
def test_each_mode_has_its_phases_and_only_training_learns(mode, phases):
    step = cnn.build("shufflenet_v2_x0_5", mode, batch=4, size=32, device="cpu")
    assert list(Clock().sample(step).phases) == ["transfer", "forward", *phases, "other"]
    first, second = step(), step()
    assert not first.requires_grad
    assert torch.equal(first, second) == (mode != "train")


@pytest.mark.parametrize("precision", [name for name in names.PRECISIONS if name != "tf32"])
def test_each_precision_really_runs_in_its_dtype(precision):
    torch.backends.cudnn.allow_tf32 = True
    step = cnn.build(mode="train", precision=precision, **SMALL)
    bits = {"fp32": "float32", "fp64": "float64", "fp16": "float16", "bf16": "bfloat16"}
    assert census.take(step)["dtype"] == bits[precision.removeprefix("amp-")]
    assert not flags.read()["tf32_conv"]


def test_updates_that_the_scaler_skips_are_counted(monkeypatch):
    monkeypatch.setattr(Precision, "scaler", lambda _: torch.amp.GradScaler("cpu", 2.0**60))
    overflowing = cnn.build(precision="amp-fp16", **SMALL)
    monkeypatch.undo()
    sound = cnn.build(**SMALL)
    for _ in range(3):
        overflowing(), sound()
    assert (overflowing.counters, sound.counters) == (
        {"skipped_updates": 3},
        {"skipped_updates": 0},
    )


@pytest.mark.parametrize(
    ("device", "capability", "lacking"),
    [
        ("cuda:0", (9, 0), set()),
        ("cuda:0", (7, 5), {"tf32", "bf16", "amp-bf16"}),
        ("mps", None, {"tf32", "fp64"}),
        ("cpu", None, {"tf32"}),
    ],
)
def test_a_precision_that_a_device_lacks_is_unsupported(monkeypatch, device, capability, lacking):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    for name in names.PRECISIONS:
        if name in lacking:
            with pytest.raises(sb.Unsupported):
                Precision(name, torch.device(device))
        else:
            Precision(name, torch.device(device))
            assert flags.read()["tf32_conv"] == flags.read()["tf32_matmul"] == (name == "tf32")


def test_the_best_device_is_the_default():
    available = ["cuda:0", "cuda:1", "cpu"]
    assert [names.device(n, available) for n in ("auto", "cuda", "cpu:0")] == [
        "cuda:0",
        "cuda:0",
        "cpu",
    ]
    with pytest.raises(sb.InputError, match="no device 'cuda:2'"):
        names.device("cuda:2", available)


def test_aliases_are_one_case():
    rows = sb.sweep(cnn.build, SMALL | {"precision": ["float", "single", "fp32"]}, seconds=0.01)
    assert list(zip(rows.workload, rows.precision, rows.status, strict=True)) == [
        ("cnn", "fp32", "ok")
    ]


@pytest.mark.parametrize("build", [scaling.build, scaling.data_parallel])
def test_the_scaling_workloads_move_only_the_batch(build):
    ran = census.take(build("resnet18", "train", "fp16", 2, 32, "meta"))
    assert (ran["devices"][0], ran["transfers"], ran["dtype"]) == ("meta", 1, "float16")


def test_the_study_adds_only_the_copy_to_a_named_models_step():
    ours = census.take(cnn.build(**SMALL | {"device": "meta"}))
    theirs = census.take(sb.workload(**SMALL)(device="meta"))
    assert (ours["flops"], ours["transfers"], theirs["transfers"]) == (theirs["flops"], 1, 0)


@pytest.mark.parametrize("typed", ["ResNet-50", "resnet_50", "RESNET50"])
def test_a_name_as_papers_write_it_suggests_ours(typed):
    with pytest.raises(sb.InputError, match="did you mean 'resnet50'"):
        sb.sweep(cnn.build, {"model": typed})
