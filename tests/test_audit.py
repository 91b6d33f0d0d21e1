"""The audit on the published tables and on planted faults, and `stepbench compare`."""

import json

import numpy as np
import pandas as pd
import pytest
import torchvision
from pytest import approx

import stepbench as sb
from stepbench.cli import main
from stepbench.results import catalogue, published_tables
from stepbench.results.difference import difference

MS = {"squeezenet1_1": 3, "resnet18": 6, "resnet34": 11, "resnet50": 20, "vgg16": 34, "vgg19": 40}


def write(folder, times=MS, precision="float", card="TITAN V", batch=12, shape=1):
    folder.mkdir(exist_ok=True)
    noise = np.random.default_rng(len(precision)).normal(1, 0.01, (30, len(times)))
    table = pd.DataFrame(noise * list(times.values()), columns=list(times)).mul(shape, axis=0)
    table.to_csv(folder / f"{card}_1_gpus__{precision}_model_inference_benchmark.csv", index=False)
    if batch:
        (folder / "config.json").write_text(json.dumps({"BATCH_SIZE": batch, "NUM_GPU": 1}))
    return folder


def scaled(factor, **others):
    return {model: others.get(model, factor) * ms for model, ms in MS.items()}


def found(table):
    return {(row.rule, row.severity) for row in sb.audit(table).itertuples()}


def test_exactly_the_known_mistakes_in_the_published_tables_are_wrong():
    wrong = (
        sb.audit(published_tables.cases()).query("severity == 'wrong'").astype(object).fillna("")
    )
    assert set(wrong[["run", "mode", "precision"]].itertuples(index=False, name=None)) == {
        ("published/1080ti", "infer", "fp64"),
        ("published/1080ti", "fwd-bwd", "fp16"),
        ("published/DGX Station", "infer", ""),
        ("published/SINGA", "train", ""),
    }


def test_the_catalogue_agrees_with_torchvision():
    for name in ("resnet50", "vgg16", "densenet121", "mobilenet_v2", "vit_b_32"):
        stated = torchvision.models.get_model_weights(name).DEFAULT.meta["_ops"]
        assert catalogue.models()[name].infer_flops == approx(2e9 * stated, rel=0.005)


@pytest.mark.parametrize(
    ("planted", "expected"),
    [
        ({}, set()),
        ({"times": scaled(0.1)}, {("rate", "wrong")}),
        ({"times": scaled(0.2)}, {("rate", "wrong"), ("rate", "unusual")}),
        ({"times": scaled(0.1), "card": "Newer"}, set()),
        ({"times": scaled(1e-4), "card": "Newer"}, {("rate", "wrong")}),
        ({"times": scaled(1, resnet18=9)}, {("family", "wrong"), ("family", "unusual")}),
        ({"times": scaled(1, vgg16=2)}, {("family", "unusual")}),
        ({"shape": [1] * 20 + [-1] + [1] * 9}, {("not-positive", "wrong")}),
        ({"shape": [3] + [1] * 29}, {("warm-up", "unusual")}),
        ({"shape": np.linspace(1, 1.3, 30)}, {("drift", "unusual")}),
    ],
)
def test_planted_faults(tmp_path, planted, expected):
    assert found(sb.load(write(tmp_path, **planted))) == expected


def test_an_unchanged_precision_is_wrong_only_where_nothing_else_explains_it(tmp_path):
    write(tmp_path)
    assert found(sb.load(write(tmp_path, scaled(1, vgg16=0.5, vgg19=0.5), "half"))) == set()
    assert found(sb.load(write(tmp_path, precision="half"))) == {("precision", "unusual")}
    table = sb.load(write(tmp_path, precision="double"))
    assert found(table) == {("precision", "wrong")}
    assert found(table[~table.model.str.contains("vgg")]) == set()  # These could wait for the host.


def test_swapped_modes_and_a_data_loaders_workers(tmp_path):
    table = sb.load(write(tmp_path))
    faster = table.assign(mode="fwd-bwd", median_s=table.median_s / 3)
    assert ("order", "unusual") in found(pd.concat([table, faster]))
    assert found(table.assign(workers=0)) == found(table.assign(workers="auto")) == set()


def test_phases_and_what_a_finding_is_about():
    table = pd.DataFrame(
        {"model": list("abc"), "median_s": 1.0, "phase_x_s": [0.9, 1.2, 0.5], "phase_other_s": 0.1},
        index=[7, 8, 9],
    )
    (finding,) = sb.audit(table).itertuples()
    assert (finding.rule, finding.severity, finding.rows) == ("phases", "wrong", (8, 9))
    assert sb.audit(table[:0]).empty
    with pytest.raises(sb.InputError, match="takes a table"):
        sb.audit("a path")


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (scaled(2), "the device"),
        ({m: max(ms, 0.15 * catalogue.operations(m, "infer")) for m, ms in MS.items()}, "the host"),
        (scaled(1.01), "no clear gap"),
    ],
)
def test_compare_tells_the_device_from_the_host(tmp_path, times, cause):
    result = difference(sb.load(write(tmp_path / "a")), sb.load(write(tmp_path / "b", times)))
    assert result.ratio == approx(np.prod([times[m] / MS[m] for m in MS]) ** (1 / 6))
    assert cause in result.cause


@pytest.mark.parametrize(
    ("other", "flags", "status", "words"),
    [
        ({"times": scaled(1.2)}, ["--fail-slower=25"], 0, "B takes 1.20x"),
        ({"times": scaled(1.2)}, ["--fail-slower=15%"], 1, "20.0% slower"),
        ({"times": scaled(0.5)}, ["--fail-slower=0"], 0, "weaker evidence"),
        ({"times": scaled(1, vgg19=1.5)}, ["--fail-slower=15"], 0, "to 1.50x"),
        ({"times": scaled(1, vgg19=1.5)}, ["--fail-slower=15", "--each"], 1, "in 1 case"),
        ({"card": "RTX 3090"}, [], 0, "TF32 off on"),
        ({"batch": 4}, ["--fail-slower=15"], 1, "12 cases: the batches differ"),
        ({"batch": None}, [], 1, "the batch is not known"),
        ({"batch": None}, ["--batch=12"], 0, "of 6 cases"),
        ({}, ["--b=model=vgg16"], 0, "5 cases: only in A"),
        ({}, ["--fail-slower=nan"], 2, "a percentage"),
    ],
)
def test_the_command(tmp_path, capsys, other, flags, status, words):
    sides = write(tmp_path / "a"), write(tmp_path / "b", **other)
    assert main(["compare", *map(str, sides), *flags]) == status
    assert words in " ".join("".join(capsys.readouterr()).split())


def test_several_runs_timm_and_failures_are_never_paired(tmp_path):
    one = sb.load(write(tmp_path / "a"))
    for other, words in (
        (pd.concat([one, one]), "several runs"),
        (one.assign(workload="timm"), "timm"),
    ):
        result = difference(one, other)
        assert result.pairs.empty
        assert all(words in reason for reason in result.left_out)
    failed = difference(one, one.assign(status="oom", median_s=np.nan, mean_s=np.nan))
    assert (len(failed.pairs), failed.broken) == (0, 6)
    twice = difference(one, pd.concat([one, one[:2]]))
    assert (len(twice.pairs), twice.broken) == (4, 2)
    assert difference(one, one[:2]).broken == 0


def test_our_copy_is_subtracted_beside_a_table_without_it(tmp_path):
    ours = sb.load(write(tmp_path)).assign(phase_transfer_s=0.002)
    table = published_tables.cases()
    pairs = difference(ours, table[table.device_name == "TITAN V"]).pairs.set_index("model")
    assert list(pairs.loc["resnet18", ["a_s", "b_s"]]) == approx([0.004, 0.004827], rel=0.01)
