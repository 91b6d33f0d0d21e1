"""FLOP counts against closed forms and torchvision's published ones."""

import runpy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from pytest import approx
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.flop_counter import register_flop_formula

from stepbench.timing import census, windows


@pytest.mark.parametrize("groups", [1, 4, 16])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("input_gradient", [False, True])
def test_each_gradient_of_a_convolution_costs_one_forward_pass(kind, groups, input_gradient):
    layer = kind(16, 32, 3, padding=1, groups=groups)
    x = torch.randn(2, 16, 8, 8, requires_grad=input_gradient)
    forward = 2 * (2 * 32 * 8 * 8) * (16 // groups * 3 * 3)
    assert census.take(lambda: layer(x))["flops"] == forward
    passes = 3 if input_gradient else 2
    assert census.take(lambda: layer(x).sum().backward())["flops"] == passes * forward


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2", "resnext50_32x4d", "vit_b_32"])
def test_models_agree_with_torchvision(name):
    with torch.device("meta"):
        model, x = torchvision.models.get_model(name), torch.randn(2, 3, 224, 224)
    published = torchvision.models.get_model_weights(name).DEFAULT.meta["_ops"] * 1e9
    forward = census.take(lambda: model(x))["flops"]
    assert forward == approx(2 * 2 * published, rel=0.005)  # two images, two FLOPs a multiply-add
    assert 2.9 < census.take(lambda: model(x).sum().backward())["flops"] / forward <= 3


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_attention_on_a_cpu_is_counted_whichever_kernel_runs(context):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    x = torch.randn(3, 10, 32)
    expected = 2 * 3 * 10 * (4 * 32 * 32 + 2 * 10 * 32 + 2 * 32 * 64)
    with context():
        assert census.take(lambda: layer(x))["flops"] == expected
        assert census.take(lambda: layer.self_attn(x, x, x))["flops"] == expected - 4 * 30 * 32 * 64


def test_flops_that_are_not_known_are_missing():
    x, lstm = torch.randn(4, 4), nn.LSTM(4, 4)
    assert census.take(lambda: x + x) == {
        "notes": [],
        "tokens": None,
        "model_flops": None,
        "convolution_flops": 0,
        "ops": 1,
        "bytes": 3 * 64,
        "allocations": 1,
        "transfers": 0,
        "convolves": False,
        "dtypes": ["float32"],
        "flops": None,
        "uncounted": [],
        "dtype": "float32",
        "devices": ["cpu"],
    }
    sparse = x.to_sparse()
    assert census.take(lambda: (x @ x, torch.sparse.mm(sparse, x)))["flops"] is None
    # Either the fused kernel runs and the total is unknown, or every product is seen.
    assert census.take(lambda: lstm(x @ x))["flops"] in (None, 128 + 2 * 4 * 2 * 16 * 4)


def test_the_dtype_is_the_one_that_the_products_ran_in():
    layer, x = nn.Linear(8, 8), torch.randn(8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert census.take(lambda: layer(x + 1 + 1 + 1 + 1))["dtype"] == "bfloat16"


def test_only_copies_from_the_host_to_a_device_are_transfers():
    host, there = torch.ones(3), torch.ones(3, device="meta")
    assert census.take(lambda: (host.to("meta"), there.copy_(host)))["transfers"] == 2
    others = census.take(lambda: (host.double(), there.double(), torch.tensor([1.0]), there + 1))
    assert others["transfers"] == 0


def test_a_custom_operator_has_its_formula_or_makes_the_total_missing():
    @torch.library.custom_op("census::scores", mutates_args=())
    def scores(a: torch.Tensor) -> torch.Tensor:
        return a @ a.mT

    x = torch.ones(4, 8)
    found = census.take(lambda: scores(x @ x.T))
    assert (found["flops"], found["uncounted"]) == (None, ["census::scores"])
    register_flop_formula(torch.ops.census.scores)(lambda a, **_: 2 * a[0] ** 2 * a[1])
    assert census.take(lambda: scores(x @ x.T))["flops"] == 2 * 4 * 4 * 8 + 2 * 4**3


@pytest.mark.parametrize(
    "call",
    [
        torch.linalg.inv,
        torch.linalg.matrix_exp,
        lambda x: torch.cdist(x, x, 1),
        lambda x: torch.addbmm(x, x[None], x[None]),
        lambda x: torch.bilinear(x, x, x[None], None),
    ],
)
def test_torchs_other_products_make_the_total_missing(call):
    found = census.take(lambda: call(torch.eye(4) @ torch.eye(4)))
    assert found["flops"] is None and found["uncounted"]


def test_what_multiplies_no_matrices_leaves_the_total():
    def step():
        x = torch.eye(4) @ torch.eye(4)
        F.interpolate(x[None, None], scale_factor=2, mode="bilinear").cummax(0)
        torchvision.ops.nms(x, x[0], 0.5), x.norm(), x.lgamma(), x.addmm_(x.clone(), x.clone())

    assert census.take(step)["flops"] == 2 * 2 * 4**3


def test_a_triton_kernel_with_products_makes_the_total_missing(monkeypatch, tmp_path):
    jit = pytest.importorskip("triton.runtime.jit")
    source = """
import triton.language as tl
from triton.runtime.jit import JITFunction
@JITFunction
def inner(x): return tl.dot(x, x)
@JITFunction
def outer(x): inner(x)
@JITFunction
def plain(x): tl.sum(tl.load(x))
"""
    (tmp_path / "kernels.py").write_text(source)
    kernels = runpy.run_path(str(tmp_path / "kernels.py"))
    monkeypatch.setattr(jit.JITFunction, "run", lambda *_, **__: None)
    found = census.take(lambda: [kernels[name][(1,)](None) for name in ("outer", "plain")])
    assert found["uncounted"] == ["outer"]


AT = torch.arange(512)
CAUSAL = AT[:, None] >= AT
WINDOW = CAUSAL & (AT[:, None] - AT < 32)


def attending(attend):
    """Return the keys that each query is counted to see, and the step's notes."""
    table = torch.nn.Embedding(4, 16)

    def step():
        out = attend(table(torch.zeros(2, 512, dtype=torch.long))[:, None])
        return out.requires_grad and out.sum().backward()

    found = census.take(step)
    return found["model_flops"] / (12 * 16 * 2 * 512), found["notes"]


@pytest.mark.parametrize(
    ("mask", "keys", "is_cautioned"),
    [
        (None, 512, False),
        (CAUSAL, 512, False),
        (WINDOW, 32, False),
        (torch.where(WINDOW, 0.5, torch.finfo().min).expand(2, 1, -1, -1), 32, False),
        (AT[None] < 128, 128, False),
        (WINDOW | (AT[:, None] == 511), 512, True),
    ],
)
def test_mfu_counts_the_window_of_a_mask(mask, keys, is_cautioned):
    found = attending(lambda x: F.scaled_dot_product_attention(x, x, x, mask))
    assert found == (keys, [windows.IN_FULL] * is_cautioned)


def test_attention_by_hand_says_that_its_window_is_counted_in_full():
    for mask, notes in ((CAUSAL, []), (WINDOW, [windows.IN_FULL])):
        by_hand = lambda x: (x @ x.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ x  # noqa: B023, E731
        assert attending(by_hand) == (512, notes)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_counted_with_its_window():
    window = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < 32), 1, 1, 512, 512, "cpu")
    for mask, keys in ((None, 512), (window, 32)):
        forward = torch.no_grad()(lambda x: flex_attention(*[x.detach()] * 3, block_mask=mask))  # noqa: B023
        assert attending(forward) == (pytest.approx(keys / 3), [])

    def by_score(score, b, h, q, k):
        return torch.where((q >= k) & (q - k < 32), score, -torch.inf)

    forward = torch.no_grad()(lambda x: flex_attention(*[x.detach()] * 3, by_score))
    assert attending(forward) == (pytest.approx(32 / 3), [])
