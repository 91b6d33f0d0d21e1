"""Our GPT against closed forms and against itself, and tokens and MFU for any language model."""

import json
from functools import partial

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepbench as sb
from stepbench.experiments.ceilings import Ceilings
from stepbench.results.case_stats import token_rates
from stepbench.timing import census, flags
from stepbench.tuning import changes, outside, search, surveying
from stepbench.workloads import transformer, user_model, zoo

TINY, CPU = transformer.SIZES["tiny"], torch.device("cpu")
LAYERS, WIDTH, VOCABULARY = TINY
MATRICES = LAYERS * 12 * WIDTH**2 + VOCABULARY * WIDTH
TOKEN_FLOPS = 6 * MATRICES + 12 * LAYERS * WIDTH * 16  # in training, as the PaLM paper counts them
tiny = partial(transformer.build, "tiny", batch=4, context=16, device="cpu")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fused_attention": False},
        {"checkpoint": True},
        {"checkpoint": True, "fused_attention": False},
        {"accumulate": 2},
        {"precision": "amp-bf16"},
    ],
    ids=str,
)
def test_the_models_flops_are_the_closed_form_however_it_is_trained(options):
    counts = census.take(tiny(**options))
    assert (counts["tokens"], counts["model_flops"]) == (64, 64 * TOKEN_FLOPS)
    assert TINY.weights == MATRICES
    recomputes = options.get("checkpoint") or options.get("fused_attention", True)
    assert (counts["flops"] > counts["model_flops"]) == recomputes


def test_the_flops_of_prefill_and_decoding():
    prefill, decode = (census.take(tiny(mode=mode)) for mode in ("prefill", "decode"))
    blocks, head = 2 * 12 * LAYERS * WIDTH**2 + 4 * LAYERS * WIDTH * 16, 2 * VOCABULARY * WIDTH
    assert (prefill["tokens"], prefill["model_flops"]) == (64, 4 * (16 * blocks + head))
    assert (decode["tokens"], decode["model_flops"]) == (4, 4 * (blocks + head))
    least = 4 * (MATRICES + TINY.cached(4 * 16))
    assert least < decode["bytes"] < least + 4 * VOCABULARY * WIDTH / 2  # A lookup reads 4 rows.


def test_gpt2_has_its_published_number_of_weights():
    with torch.device("meta"):
        model = transformer.GPT(transformer.SIZES["gpt2"], 1024)
    assert sum(each.numel() for each in model.parameters()) == 124_439_808
    assert transformer.SIZES["1b"].weights == approx(1e9, rel=0.12)


@pytest.mark.parametrize("fused", [True, False])
def test_cached_decoding_gives_the_scores_of_a_full_forward_pass(fused):
    model = transformer.create(TINY, 12, CPU, torch.float64, fused_attention=fused)
    ids, cache = torch.randint(VOCABULARY, (3, 12)), model.new_cache(3)
    steps = [model.next_scores(ids[:, :5], cache)]
    steps += [model.next_scores(ids[:, at : at + 1], cache, at) for at in range(5, 12)]
    torch.testing.assert_close(torch.stack(steps, 1), model.scores(model.hidden(ids))[:, 4:])


def test_either_library_decodes_with_the_same_tokens_and_flops(monkeypatch):
    found = []
    for rows in (range(0), range(9)):
        monkeypatch.setattr(transformer, "ONEDNN_ROWS", rows)
        torch.manual_seed(0)
        step = tiny(mode="decode")
        found.append((step(), census.take(step)["model_flops"]))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("option", ["fused_attention", "padded", "checkpoint"])
def test_an_option_changes_neither_the_loss_nor_the_gradients(option):
    ids, results = torch.randint(VOCABULARY, (2, 9)), []
    for value in (False, True):
        torch.manual_seed(0)
        model = transformer.create(TINY, 8, CPU, torch.float64, **{option: value})
        (loss := model(ids[:, :-1], ids[:, 1:])).backward()
        results.append([loss, *(each.grad for each in model.parameters())])
    torch.testing.assert_close(*results)
    assert model.scores(torch.ones(WIDTH).double()).shape == (1024 if option == "padded" else 1001,)


def test_accumulating_trains_as_the_whole_batch_does():
    losses = []
    for parts in (1, 4):
        torch.manual_seed(0)
        step = tiny(accumulate=parts)
        losses.append([step().item() for _ in range(4)])
    assert losses[1] == approx(losses[0], rel=1e-5) and losses[0][-1] < losses[0][0]


@pytest.mark.slow
@pytest.mark.parametrize("fused", [True, False])
def test_the_estimate_of_memory_is_enough_and_not_far_more(fused):
    params = {"model": "mini", "batch": 2, "context": 512, "fused_attention": fused}
    found = sb.profile(transformer.build, params=params | {"device": "cpu"})
    tensors = sum(found.memory.values()) - found.memory["other"]
    assert tensors < transformer.SIZES["mini"].training_memory(2, 512, fused) < 2.2 * tensors


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"model": "gpt-2"}, "did you mean 'gpt2'"),
        ({"accumulate": 3}, "must divide"),
        ({"mode": "decode", "checkpoint": True}, "for training"),
        ({"precision": "fp16"}, "amp-fp16"),
        ({"context": 0}, "context"),
    ],
)
def test_bad_parameters(params, words):
    with pytest.raises(sb.InputError, match=words):
        sb.measure(transformer.build, params=params)


class Language(nn.Module):
    """It looks up positions first, in a larger table, and has a bias for each pair of places."""

    def __init__(self):
        super().__init__()
        self.places, self.words = nn.Embedding(99, 8), nn.Embedding(20, 8)
        self.pairs, self.out = nn.Embedding(1, 1), nn.Linear(8, 20, bias=False)

    def forward(self, ids):
        x = self.out(self.places(torch.arange(ids.shape[1])[None]) + self.words(ids))
        return x + self.pairs(torch.zeros(ids.shape[1], ids.shape[1], dtype=int)).sum()


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_tokens_are_the_ids_of_the_input_and_mfu_leaves_out_the_optimizer(reentrant):
    model, ids = Language(), torch.randint(20, (3, 10))
    optimizer = torch.optim.Muon([model.out.weight])

    def step():
        for _ in range(2):
            if reentrant is None:
                output = model(ids)
            else:
                one = torch.ones(1, requires_grad=True)
                output = checkpoint(lambda y: y * model(ids), one, use_reentrant=reentrant)
            output.square().sum().backward()
        optimizer.step()

    counts = census.take(step)
    assert (counts["tokens"], counts["model_flops"]) == (60, 60 * 6 * 8 * 20)
    assert counts["flops"] > counts["model_flops"]


def test_labels_and_codes_are_no_tokens():
    table, layer, x = nn.Embedding(9, 4), nn.Linear(4, 9), torch.randn(5, 6, 4)
    assert census.take(lambda: layer(table(torch.arange(5))))["tokens"] is None
    assert census.take(lambda: table(layer(x).argmax(-1)))["tokens"] is None


def test_the_rates_follow_from_the_loop_and_the_ceiling():
    case = {"samples": [0.5] * 6, "period": 1, "tokens": 100, "model_flops": 10**9}
    assert token_rates(case) == approx({"tokens_per_s": 200})
    assert token_rates(case | {"matmul_flops_per_s": 8e9})["mfu"] == approx(0.25)
    assert token_rates(case | {"tokens": None, "matmul_flops_per_s": 8e9}) == {}


def test_a_sweep_and_a_script_report_tokens_and_mfu(tmp_path):
    (row,) = sb.sweep(tiny, {"mode": "train"}, seconds=0.05, progress=False).itertuples()
    assert row.tokens_per_s * row.loop_s == approx(64)
    assert row.mfu * row.matmul_flops_per_s == approx(row.tokens_per_s * TOKEN_FLOPS)
    (script := tmp_path / "train.py").write_text(
        "import torch\n"
        "model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50))\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.0)\n"
        "for n in range(10**9):\n"
        "    model(torch.randint(50, (3, 7))).mean().backward()\n"
        "    optimizer.step()\n"
    )
    found = sb.measure(sb.script(script), 0.05)
    assert found.tokens_per_s * found.loop == approx(21) and "MFU" in repr(found)


def test_tune_offers_the_other_attention_back_ends():
    layer, x = nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True), torch.randn(2, 4, 16)
    found, plain = (
        search.surveyed(outside.ModelStep(user_model.parts_of(model, x), "train", "cpu"), 60)[0]
        for model in (layer, nn.Linear(16, 2))
    )
    card = found | {"kind": "cuda", "nvidia": True}
    offered = {c.name: c for c in changes.applicable(card, False, True) if "attention" in c.name}
    assert list(offered) == ["attention=efficient", "attention=cudnn", "attention=math"]
    for name, used in [("attention=efficient", "flash"), ("attention=math", "math")]:
        exec(offered[name].code, {"torch": torch})
        assert surveying.attention_in(lambda: layer(x)) == used
        vars(torch).pop("attention_choice").__exit__(None, None, None)
    assert not [c for c in changes.applicable(plain, False, True) if "attention" in c.name]


def test_a_hugging_face_model_by_its_type_or_its_configuration(tmp_path):
    assert (zoo.check_name("gpt2"), zoo.shape_of("hf/gpt2", None, None)) == ("hf/gpt2", (512,))
    sizes = {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": 2, "vocab_size": VOCABULARY}
    sizes |= {"model_type": "gpt2", "n_positions": 16, "attn_pdrop": 0, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    found = sb.measure(sb.workload(str(tmp_path), batch=4, device="cpu"), 0.05).details
    assert (found["tokens"], found["dtype"]) == (64, "float32")
    assert found["model_flops"] == 64 * TOKEN_FLOPS
    with pytest.raises(sb.MeasurementError, match="at most 16 tokens"):
        sb.measure(sb.workload(str(tmp_path), input=17))
    for other in ("resnet", "bart"):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": other}))
        with pytest.raises(sb.InputError, match="no causal language model"):
            sb.workload(str(tmp_path))


def test_a_hugging_face_name_without_transformers(monkeypatch):
    monkeypatch.setattr(zoo.hugging_face, "find_spec", lambda _: None)
    with pytest.raises(sb.InputError, match="pip install transformers"):
        sb.workload("an-owner/a-model")


def test_tokens_are_counted_once_in_each_trained_pass():
    words, pairs, out = nn.Embedding(20, 8), nn.Embedding(31, 2), nn.Linear(8, 20)
    ids, square = torch.randint(20, (3, 10)), torch.zeros(10, 10, dtype=int)

    def read(ids):  # a bias first, a table that is made anew, and segments in that same table
        bias, table = pairs(square).sum(), words.weight * 2
        return out(sum(nn.functional.embedding(each, table) for each in (ids, 0 * ids))) + bias

    def train():
        for _ in range(4):
            read(ids).sum().backward()
        with torch.no_grad():
            read(ids.repeat(5, 1))

    trained, generated = map(census.take, (train, lambda: [read(ids), read(ids[:, :1])]))
    assert (trained["tokens"], trained["notes"]) == (120, [])
    assert (generated["tokens"], generated["notes"]) == (33, [census.GENERATES])


def test_a_backward_pass_that_makes_a_graph_is_no_recomputation():
    model, x = nn.Linear(8, 20, bias=False), torch.randn(5, 8)
    counts = census.take(
        lambda: torch.autograd.grad(model(x).square().sum(), model.weight, create_graph=True)
    )
    assert counts["model_flops"] == counts["flops"] == 2 * 2 * 5 * 8 * 20


def test_the_experts_of_a_mixture_count_only_their_own_tokens():
    x = torch.randn(16, 8, dtype=torch.bfloat16, requires_grad=True)
    experts = torch.randn(2, 8, 24, dtype=torch.bfloat16, requires_grad=True)
    ends = torch.tensor([8, 16], dtype=torch.int32)
    counts = census.take(lambda: torch._grouped_mm(x, experts, ends).square().sum().backward())
    assert counts["flops"] == 3 * 2 * 16 * 8 * 24


@pytest.mark.parametrize(("convolutions", "tf32"), [(10, False), (90, True)])
def test_tf32_is_the_ceiling_only_of_a_step_that_does_most_in_it(convolutions, tf32, monkeypatch):
    monkeypatch.setattr(Ceilings, "_rate", lambda *asked: 8 if asked[-1]["tf32_matmul"] else 1)
    case = {"flops": 100, "convolution_flops": convolutions, "dtype": "float32", "tf32": True}
    case |= {"device": "cuda:0", "devices": ["cuda:0"]}
    case["flags"] = flags.read() | {"tf32_matmul": False}
    assert Ceilings().beside(case) == (8 if tf32 else 1)


@pytest.mark.slow
def test_compiled_decoding_chooses_the_same_token(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    found = []
    for compiled in (False, True):
        torch.manual_seed(0)
        found.append(transformer.build("tiny", "decode", "fp32", 2, 16, "cpu", compile=compiled)())
    torch.testing.assert_close(*found)
