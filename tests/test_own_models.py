"""Users' models: by name, from a file, and through `sb.workload`."""

import subprocess
import sys
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepbench as sb
from stepbench.cli import main
from stepbench.experiments import measuring
from stepbench.results.case_stats import cautions
from stepbench.timing import census
from stepbench.workloads import cnn, steps, user_model, zoo

SOURCE = """
from torch import nn
from widths import HIDDEN

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(28, HIDDEN), nn.Linear(HIDDEN, 3))

def pair():
    return build(), 1

if __name__ == "__main__":
    raise SystemExit("it ran as a script")
"""


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, input_ids, mask=None):
        return {"logits": self.head(self.layer(self.embed(input_ids), src_key_padding_mask=mask))}


@pytest.fixture
def net(tmp_path):
    (folder := tmp_path / "my models").mkdir()
    (folder / "net.py").write_text(SOURCE)
    (folder / "widths.py").write_text("HIDDEN = 5")
    return folder / "net.py"


@pytest.mark.slow
def test_a_model_from_a_file_is_measured_again_after_an_edit(net, tmp_path):
    def run():
        options = ["--input=1,4,7", "--batch=2", "--mode=infer", "--seconds=0.05"]
        assert main(["run", f"{net}:build", *options, f"--out={tmp_path / 'run'}"]) == 0
        return next(sb.load(tmp_path / "run").itertuples())

    first = run()
    assert (first.flops, first.input) == (2 * 2 * (28 * 5 + 5 * 3), "1,4,7")
    assert str(tmp_path) not in next(tmp_path.glob("run/results/*")).read_text()
    net.write_text(SOURCE.replace("HIDDEN, 3", "HIDDEN, 4"))
    assert run().flops == 2 * 2 * (28 * 5 + 5 * 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    ["--study=cnn", pytest.param("--study=scaling --workers=1", marks=pytest.mark.release)],
)
def test_a_module_in_the_working_folder_goes_through_a_report(net, options):
    command = [sys.executable, "-P", "-m", "stepbench", "report", *options.split()]
    command += ["--profile=smoke", "--model=net:build", "--input=28"]
    subprocess.run(command, cwd=net.parent, check=True)
    cases = sb.load(net.parent / "reports/local-smoke")
    assert set(zip(cases.model, cases.status, strict=True)) == {("net:build", "ok")}
    assert "input 28" in (net.parent / "reports/local-smoke/index.html").read_text()


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("{net}:biuld", {}, "did you mean 'build'"),
        ("{net}", {}, "name the function"),
        ("absent.py:build", {}, "cannot read absent.py"),
        ("absent.module:build", {}, "no module 'absent.module'"),
        ("resnet18", {"input": "3,a"}, "one sample's shape"),
        ("resnet18", {"input": "3,0"}, "whole number"),
        ("resnet18", {"input": "3,8,8", "size": 8}, "leave one out"),
    ],
)
def test_a_bad_name_or_shape_is_refused_before_measuring(net, name, shape, words):
    with pytest.raises(sb.InputError, match=words):
        measuring.resolve(cnn.build, {"model": name.format(net=net), "device": "cpu", **shape})


def test_a_function_must_return_a_module(net):
    with pytest.raises(sb.MeasurementError, match="pair returned tuple"):
        sb.measure(cnn.build, params={"model": f"{net}:pair"})


def test_timm_is_asked_for_what_torchvision_lacks():
    assert zoo.check_name("timm/resnet18") == "timm/resnet18"
    assert "timm" in type(zoo.create("timm/resnet18", 32)).__module__
    assert "torchvision" in type(zoo.create("resnet18", 32)).__module__
    assert zoo.default_size("test_vit") == 160
    assert cnn.build("test_vit", batch=2, size=32, device="cpu")().isfinite()


def test_a_model_that_embeds_gets_token_ids():
    ids = zoo.random_input(Transformer(), (4, 100))
    assert (ids.dtype, int(ids.max())) == (torch.int64, 49)
    assert zoo.random_input(nn.Linear(100, 1), (4, 100)).dtype == torch.float32


IDS, MASK = torch.arange(12).view(2, 6), torch.zeros(2, 6, dtype=torch.bool)


@pytest.mark.parametrize("example", [IDS, (IDS, MASK), {"mask": MASK, "input_ids": IDS}])
def test_any_example_gives_the_step_that_one_would_write(example):
    def run(step):
        torch.manual_seed(1)
        return [step().item() for _ in range(3)]

    torch.manual_seed(0)
    ours = run(sb.workload(Transformer, example, target=IDS, device="cpu")())
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW((model := Transformer()).parameters(), 1e-4)

    def step():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(IDS)["logits"].view(12, 50), IDS.flatten())
        loss.backward()
        optimizer.step()
        return loss

    assert ours == pytest.approx(run(step), rel=1e-5)


@pytest.mark.slow
def test_a_workload_sweeps_and_leaves_the_users_model_alone():
    model = nn.Linear(4, 2)
    before = model.weight.clone()
    build = sb.workload(model, torch.ones(3, 4), loss=lambda out: out.sum(), device="cpu")
    rows = sb.sweep(build, {"precision": ["single", "fp64"]}, seconds=0.05)
    assert list(rows.dtype) == ["float32", "float64"]
    assert list(rows.throughput * rows.loop_s) == pytest.approx([3, 3])
    assert torch.equal(model.weight, before)


def test_nothing_is_left_on_the_host():
    parts = user_model.parts_of(Transformer, {"input_ids": IDS}, optimizer="momentum")
    step = user_model.build(parts, "train", "meta")  # AdamW would count its steps on the host.
    assert census.take(step)["devices"] == ["meta"]


class Slow(TensorDataset):
    def __getitem__(self, index):
        time.sleep(0.005)
        return super().__getitem__(index)


def test_the_wait_for_a_data_loader_is_a_phase():
    loader = DataLoader(Slow(torch.ones(8, 4), torch.zeros(8, dtype=torch.long)), 4)
    result = sb.measure(sb.workload(nn.Linear(4, 2), loader), 0.2)
    assert result.phases["data"] > 0.019  # A sleep is never shorter.
    assert result.details["items"] == 4


def test_samples_are_counted_and_a_short_batch_is_noticed():
    rows = [{"x": torch.ones(4), "label": 1}] * 5
    step = sb.workload(nn.Linear(4, 2), DataLoader(rows, 3), target="label", device="cpu")()
    step(), step()
    assert (step.items, step.counters["batches_of_another_size"]) == (3, 1)
    assert sb.workload(nn.Linear(4, 2), DataLoader(rows, 99), target="label")().items == 5
    assert sb.workload(nn.LSTM(8, 8), torch.ones(50, 4, 8), batch=4)().items == 4


def test_a_frozen_layer_stays_frozen():
    model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2).eval())
    sb.workload(model, torch.randn(3, 4), device="cpu")()()
    assert model[1].num_batches_tracked == 0


def test_a_wait_that_the_median_hides_is_told():
    case = {"samples": [0.01, 0.01, 0.01, 0.17] * 10, "mean_phases": {"data": 0.04, "other": 0.01}}
    assert "data comes in bursts" in cautions(case, (0.01, 0.01))[-1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "an example input"),
        ({"example": (3, 4)}, "write input="),
        ({"example": IDS, "size": 3}, "its own shape"),
        ({"example": IDS, "optimizer": steps.sgd([nn.Parameter(torch.ones(1))])}, "a function of"),
        ({"example": IDS, "mode": "trian"}, "did you mean 'train'"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(sb.InputError, match=words):
        sb.workload(nn.Linear(4, 2), **arguments)
