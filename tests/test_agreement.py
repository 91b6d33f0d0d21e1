"""The check that two sides compute the same thing, against planted faults and harmless changes."""

import secrets
from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

import stepbench as sb
from checked import judge
from stepbench.checking import agreement
from stepbench.checking.traces import Returned, Trace
from stepbench.workloads import cnn, sgd
from updates import UPDATES

pytestmark = pytest.mark.slow


def training(change="", lr=0.01, returns=True, update=True, every=1):
    """The design's example, with one thing changed."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()),
        *(nn.Dropout(0.1), nn.Linear(8 * 6 * 6, 10)),
    )
    x, y = torch.randn(32, 3, 8, 8), torch.randint(10, (32,))
    if change == "draws more":
        torch.randn(5)
    if change == "channels_last":
        model[0].to(memory_format=torch.channels_last)
    if change in ("bfloat16", "float64"):
        model, x = model.to(getattr(torch, change)), x.to(getattr(torch, change))
    if change == "frozen bias":
        model[-1].bias.requires_grad_(False)
    momentum = 0 if change == "no momentum" else 0.9
    if change == "temporaries":
        optimizer = sgd.ByRule(model.parameters(), UPDATES[change], lr, momentum)
    else:
        kernel = {"fused" if change == "fused" else "foreach": True}
        optimizer = torch.optim.SGD(model.parameters(), lr, momentum, **kernel)
    scaler = torch.amp.GradScaler("cpu", 2.0**24, enabled=change == "amp-fp16")
    half = torch.float16 if change == "amp-fp16" else torch.bfloat16
    calls = []

    def step():
        calls.append(None)
        if change not in ("no zero_grad", "clears last") and (len(calls) - 1) % every == 0:
            optimizer.zero_grad()
        with sb.phase("forward"), torch.autocast("cpu", half, enabled=change.startswith("amp")):
            loss = nn.functional.cross_entropy(model(x), y)
        if change != "no backward":
            scaler.scale(loss).backward()
        if update and change != "no step" and len(calls) % every == 0:
            scaler.step(optimizer)
            scaler.update()
        if change == "clears last":
            optimizer.zero_grad()
        loss = {"1% off": loss * 1.01, "NaN": loss * torch.nan, "item": loss.item()}.get(
            change, loss
        )
        return loss if returns else None

    return step


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("1% off", "returned values differ by 1% at step 1"),
        ("NaN", "the candidate returns NaN"),
        ("no backward", "is backward() or optimizer.step() missing?"),
        ("no step", "is backward() or optimizer.step() missing?"),
        ("no zero_grad", "at step 2"),
        ("no momentum", "momentum is 0.9 in the baseline and 0 in the candidate"),
        ("frozen bias", "in 5.bias"),
    ],
)
def test_a_planted_fault_is_found(change, words):
    check = judge(training, partial(training, change))
    assert check["same"] is False
    assert words in check["words"]


@pytest.mark.parametrize(
    ("change", "precision"),
    [
        *(
            (c, "fp32")
            for c in ("", "draws more", "channels_last", "item", "clears last", "float64")
        ),
        *((c, "fp32") for c in ("temporaries", "fused")),
        *(("amp-bf16", "bf16"), ("amp-fp16", "fp16"), ("bfloat16", "bf16")),
    ],
)
def test_a_harmless_change_passes_at_the_lower_precision(change, precision):
    check = judge(training, partial(training, change))
    assert check["same"], check
    assert "returned values agree" in check["words"]
    assert f"{precision} tolerance" in check["words"]


@pytest.mark.parametrize(
    ("shared", "fault"),
    [
        ({"returns": False}, {"change": "no step"}),
        ({"returns": False}, {"lr": 0.0101}),
        ({"lr": 1e-6}, {"change": "no backward"}),  # The loss barely moves.
        ({"update": False}, {"change": "no backward"}),
        ({"change": "bfloat16", "returns": False, "lr": 1e-3}, {"lr": 2e-3}),
        ({"every": 8}, {"change": "no step"}),
        ({"change": "amp-bf16"}, {"update": False}),
        ({"change": "amp-bf16", "returns": False}, {"lr": 0.02}),
    ],
)
def test_a_fault_that_the_loss_does_not_show_is_found(shared, fault):
    assert judge(partial(training, **shared), partial(training, **shared | fault))["same"] is False


@pytest.mark.release
def test_a_deep_network_amplifies_rounding_and_still_tells_a_fault_from_it():
    def resnet(layout=torch.contiguous_format, lr=0.01):
        model = torchvision.models.resnet50(num_classes=10).to(memory_format=layout)
        x, y = torch.randn(4, 3, 64, 64), torch.randint(10, (4,))
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        return lambda: sgd.train_step(model, optimizer, x, y)[0]

    reordered = partial(resnet, torch.channels_last)
    assert judge(resnet, reordered)["same"]
    assert judge(resnet, reordered, tolerance=1e-4)["same"] is False
    assert judge(resnet, partial(resnet, lr=0.012))["same"] is False


@pytest.mark.parametrize("change", [{"precision": "amp-fp16"}, {"precision": "fp64"}])
def test_the_built_in_workload_agrees_with_itself_across_precisions(change):
    build = partial(cnn.build, "squeezenet1_1", "fwd-bwd", batch=2, size=32, device="cpu")
    check = judge(build, partial(build, **change))
    assert check["same"], check
    assert "gradients agree" in check["words"]


def test_a_loss_that_one_draw_of_rounding_happens_to_spare_is_no_yardstick():
    ours, theirs = (traced(np.array([loss]), "float32") for loss in (1.0, 1.004))
    draws = iter(traced(np.array([loss]), "float32") for loss in (1.0001, 1.003))
    assert agreement.judge(ours, theirs, lambda *_: next(draws)).same


def test_dropout_masks_do_not_depend_on_the_layout_but_on_the_rate():
    def build(layout=torch.contiguous_format, p=0.5):
        x = torch.randn(2, 4, 8, 8).contiguous(memory_format=layout)
        return partial(nn.Dropout(p), x)

    assert judge(build, partial(build, torch.channels_last))["same"]
    assert judge(build, partial(build, p=0.4))["same"] is False


def traced(value, *precisions):
    result = {"": Returned(value.shape, str(value.dtype), value)}
    return Trace([result], [], [], list(precisions))


def test_tf32_on_both_sides_does_not_excuse_one_percent():
    ours, theirs = (traced(np.full(3, scale), "float32", "tf32") for scale in (1.0, 1.01))
    assert agreement.judge(ours, theirs, lambda *_: ours).same is False
    assert agreement.judge(traced(np.ones(3), "float32"), theirs, None).same


def test_a_few_labels_may_flip_only_in_another_precision():
    labels = np.arange(100)
    ours, flipped = traced(labels, "float32"), np.where(labels == 7, 99, labels)
    assert agreement.judge(ours, traced(flipped, "bfloat16", "float32"), None).same
    assert agreement.judge(ours, traced(flipped, "float32"), None).same is False


def giving(value):
    return lambda: lambda: value


ONES = torch.ones(10_000)


@pytest.mark.parametrize(
    ("ours", "theirs", "same"),
    [
        (None, None, None),
        (ONES, None, False),
        (ONES, ONES.numpy(), True),
        (ONES, ONES.view(100, 100), False),
        (ONES, ONES.index_fill(0, torch.tensor(7), 1.01), False),
        ({"a": 1.0, "b": "x"}, {"b": "x", "a": 1.0}, True),
        ({"a": 1.0, "b": "x"}, {"b": "y", "a": 1.0}, False),
        (100_000, 100_001, False),
        (float("nan"), float("nan"), False),
        (float("inf"), float("inf"), False),
        (np.array([-np.inf, 1]), np.array([-np.inf, 1]), True),
        (torch.zeros(3), torch.full([3], 1e-9), False),
        (1 + 1j, 1 - 1j, False),
    ],
)
def test_what_steps_return(ours, theirs, same):
    assert judge(giving(ours), giving(theirs))["same"] is same


def test_a_baseline_that_ignores_the_seed_is_unchecked_and_not_different():
    def unseeded():
        return lambda: np.random.default_rng(secrets.randbits(64)).normal(size=1000)

    check = judge(unseeded, unseeded)
    assert check["same"] is None
    assert "does not reproduce itself" in check["words"]
