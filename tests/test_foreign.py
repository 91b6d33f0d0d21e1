"""Other tools' files: every dialect, as people save them, and damaged."""

import json

import pandas as pd
import pytest
from pytest import approx

import stepbench as sb
from stepbench.cli import main
from stepbench.results import community

NAME = "Card X_1_gpus__half_model_train_benchmark.csv"
TEXT = "resnet18,vgg16\n10.5,1200.25\n11.5,1300\n12.5,1400.125\n"
TIMM = "benchmark-infer-amp-nhwc-pt291-cu130-5090-dynamo.csv"
TIMM_TEXT = (
    "model,infer_img_size,infer_step_time,infer_batch_size,infer_gmacs\n"
    "resnet18,224,2.456,1024,1.5\nresnet18,288,4.5,512,2\n"
)


def put(folder, name=NAME, text=TEXT):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "TITAN V_single_model_training_benchmark(2).csv",
            ("TITAN V", 1, "fp32", "fwd-bwd", False),
        ),
        (
            "RTX 5090_4_gpus__float_model_inference_benchmark.csv",
            ("RTX 5090", 4, "fp32", "infer", True),
        ),
        (
            "Tesla_T4_1_gpus_double_model_train_benchmark.csv",
            ("Tesla T4", 1, "fp64", "fwd-bwd", False),
        ),
        (
            "RX_7900_XTX__half_model_train_benchmark.csv",
            ("RX 7900 XTX", 1, "fp16", "fwd-bwd", False),
        ),
        ("RTX_3090__2X__half_model_train_benchmark.csv", ("RTX 3090", 2, "fp16", "fwd-bwd", False)),
    ],
)
def test_dialects(tmp_path, name, expected):
    row = sb.load(put(tmp_path, name)).iloc[0]
    assert tuple(row[["device_name", "workers", "precision", "mode", "tf32"]]) == expected
    assert (row.model, row.n, row.median_s) == ("resnet18", 3, approx(0.0115))
    assert ("copy" in row.timed_region) == ("TITAN" not in name)
    assert row[["batch", "flops", "throughput"]].isna().all()


def test_the_batch_is_for_each_gpu_and_the_users_only_fills_in(tmp_path):
    folder = tmp_path / "results"
    put(folder, NAME.replace("_1_", "_2_"))
    assert sb.load(folder, batch=5).throughput[0] == approx(10 / 0.0115)
    put(folder, "config.json", json.dumps({"BATCH_SIZE": 16, "NUM_GPU": 4}))
    rows = sb.load(folder, batch=5)
    assert (rows.batch[0], rows.workers[0], rows.attrs["damaged"]) == (4, 2, [])
    assert rows.flops[0] == approx(8 * 3 * 2 * 1.814e9, rel=0.03)
    put(folder, "config.json", "{")
    assert "config.json is damaged at line 1" in sb.load(folder).cautions[0]


def test_a_sidecar_counts_only_for_its_own_card(tmp_path):
    info = (
        "uname_result(system='Linux', node='secret', release='5.1-microsoft', machine='x86_64')\r\n"
    )
    put(tmp_path, "system_info.txt", info + "CUDA_Version: 12.8\r\nDevice Name : Card X\r\n")
    put(tmp_path, NAME.replace("X", "Y"), TEXT.replace("10.5", "9.5"))
    put(tmp_path)
    own, _, other, _ = sb.load(tmp_path).itertuples()
    assert (own.system, own.cuda) == ("Linux 5.1 x86_64 (WSL)", "12.8")
    assert pd.isna(other.cuda)
    assert "names another card" in other.cautions


def test_copies_count_once_and_two_runs_stay_two(tmp_path):
    original = put(tmp_path / "a")
    pd.read_csv(original).iloc[:, ::-1].to_csv(put(tmp_path / "fork", NAME.replace(" ", "_")))
    put(tmp_path / "again", text=TEXT.replace("10.5", "10.6"))
    rows = sb.load(tmp_path)
    assert (len(rows), rows.run.nunique(), len(rows.attrs["copies"])) == (4, 2, 1)


def german(text):
    return text.replace(",", ";").replace(".", ",")


@pytest.mark.parametrize(("name", "text"), [(NAME, TEXT), (TIMM, TIMM_TEXT)])
@pytest.mark.parametrize(
    "save",
    [
        german,
        lambda text: "".join(f"{n or 'trial'},{line}\n" for n, line in enumerate(text.split())),
        lambda text: text.replace("\n", ",checked\n").replace("checked", "remarks", 1),
        lambda text: german(text).replace("1200,", "1.200,").replace("1300", "1.300"),
        lambda text: text.replace("1200.25", '"1,200.25"'),
        lambda text: '"' + german(text).strip().replace(";", '","').replace("\n", '"\n"') + '"',
        lambda text: ("sep=;\n" + german(text)).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: "Results\nOur card, 2024\n,,\n" + text.replace("\n", "\n\n,\n"),
        lambda text: "".join(f"{n or ''},{line},\n" for n, line in enumerate(text.split())),
        lambda text: text.upper().replace(",", " , ").replace("\n", "\r"),
    ],
)
def test_a_saved_file_reads_like_a_clean_one(tmp_path, name, text, save):
    clean, saved = (sb.load(put(tmp_path, name, each)) for each in (text, save(text)))
    pd.testing.assert_frame_equal(clean, saved)


def test_a_suffix_may_be_in_capitals(tmp_path):
    put(tmp_path, NAME.replace(".csv", ".CSV"))
    assert list(sb.load(tmp_path).median_s) == approx([0.0115, 1.3])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TEXT.replace("11.5", "11.5x"), "line 3: '11.5x' in resnet18 is not a number"),
        (TEXT[:-10], "line 4: it has 1 cells"),
        (TEXT.replace(".", ","), "line 2: it has 4 cells"),
        (TEXT + TEXT, "line 5: 'resnet18'"),
        (TEXT.replace("vgg16", "ResNet18"), "two columns"),
        (german(TEXT).replace("11,5", "11.5"), "line 3: '11.5'"),
        ("resnet18;vgg16\n950;1.200\n", "ambiguous at line 2"),
        (",resnet18\n0,1.5\nmean,1.5\n", "line 3: 'mean'"),
        ("resnet18\n1\n2\n2\n2\n2\n9\n", "line 7: this row is the sum"),
        ("resnet18\n", "no rows"),
        pytest.param("resnet18\n" + "1" * 2**18, "field larger", id="a huge cell"),
        ("", "no header"),
    ],
)
def test_damage_is_named_and_hides_nothing_else(tmp_path, text, words):
    put(tmp_path / "bad", text=text)
    put(tmp_path / "good")
    with pytest.warns(UserWarning, match=words):
        assert len(sb.load(tmp_path)) == 2


def test_another_table_is_skipped_with_a_note(tmp_path):
    other = put(tmp_path, "dgx.csv", ",batchs,gpus,times\nhalf,16,1,15.6\n")
    with pytest.raises(sb.InputError, match="no result file"):
        sb.load(other)
    put(tmp_path)
    with pytest.warns(UserWarning, match=r"skipped.*dgx\.csv"):
        assert len(sb.load(tmp_path)) == 2


def test_timm(tmp_path):
    row = sb.load(put(tmp_path, TIMM, TIMM_TEXT)).iloc[1]
    names = ["workload", "precision", "batch", "size", "layout", "compiled", "torch", "cuda"]
    assert list(row[names]) == ["timm", "amp-fp16", 512, 288, "nhwc", True, "2.9.1", "13.0"]
    assert (row.mean_s, row.flops) == approx((0.0045, 512 * 4e9))
    assert row[["median_s", "n"]].isna().all()
    with pytest.raises(sb.InputError, match="line 4: 'Total'"):
        sb.load(put(tmp_path, TIMM, TIMM_TEXT + "Total,512,6.956,1536,3.5\n"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:skipped")
def test_the_whole_corpus(external, monkeypatch):
    root = external / "gpu-results"
    for name, count in {
        "ryujaehun": 3560,
        "aisensiy": 1872,
        "MatrixSP": 1136,
        "lamikr": 924,
    }.items():
        assert len(sb.load(root / name)) == count
    monkeypatch.setenv(community.VARIABLE, str(root))
    rows = community.load()
    lines = sum(len(pd.read_csv(file)) for file in root.glob("timm/results/*.csv"))
    assert (len(rows), rows.n.sum(), rows.attrs["damaged"]) == (7492 + lines, 363_800, [])
    assert set(rows.device_name[rows.batch.isna()]) == {"AMD Radeon RX 7900 XTX"}
    assert "wrong" not in set(sb.audit(rows).severity)


@pytest.mark.slow
def test_load_reads_what_classic_wrote_and_a_rerun_loses_nothing(tmp_path, capsys):
    flags = [
        "classic",
        "-w",
        "1",
        "--NUM_TEST",
        "2",
        "-c",
        "10",
        "-f",
        str(tmp_path),
        "--device=cpu",
    ]
    assert main([*flags, "-b", "1", "--models", "squeezenet1_1"]) == 0
    assert len(list(tmp_path.glob("*_1_gpus__*_model_*_benchmark.csv"))) == 6
    assert main([*flags, "-b", "1", "--models", "squeezenet1_0", "--precision=float"]) == 0
    rows = sb.load(tmp_path)
    assert (len(rows), set(rows.n), set(rows.batch)) == (8, {2}, {1})
    assert set(rows["mode"]) == {"infer", "fwd-bwd"}
    assert rows.torch.notna().all()
    assert main([*flags, "-b", "2"]) == main([*flags, "-g", "2"]) == 2
    assert "holds results of other settings" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cell", "status"),
    [
        ("", "error"),
        ("n/a", "error"),
        ("Err:502", "error"),
        ("OOM", "oom"),
        ('"Out of memory\nfor 20.00 MiB"', "oom"),
    ],
)
def test_a_missing_entry_costs_its_case_and_not_the_file(cell, status, tmp_path):
    (tmp_path / "benchmark-infer-amp-nchw-pt240-cu124-card.csv").write_text(
        "model,infer_img_size,infer_batch_size,infer_step_time,infer_gmacs\n"
        f"small,224,8.0,50.0,\nlarge,448,,{cell},500.0\n"
    )
    (tmp_path / "Card_1_gpus__half_model_train_benchmark.csv").write_text(
        f"resnet18,vgg19,vgg16\n1.5,{cell},3.5\n2.5,{cell},{cell}\n2.0,{cell},3.0\n"
    )
    table = sb.load(tmp_path).set_index("model")
    assert table.mean_s.dropna().to_dict() == {"resnet18": 0.002, "small": 0.05}
    assert set(table.status[["large", "vgg19", "vgg16"]]) == {status}
    assert table.reason["vgg16"].endswith(f"at line {3 + cell.count(chr(10))}")
    assert sb.audit(table.reset_index()) is not None


@pytest.mark.parametrize(
    "text", ['{"BATCH_SIZE": "24", "NUM_GPU": 2.0}', '{"batch_size": 24, "num_gpu": 2}']
)
def test_a_config_as_people_type_it(text, tmp_path):
    (tmp_path / "config.json").write_text(text, "utf-16")
    (tmp_path / "Card_2_gpus__half_model_train_benchmark.csv").write_text("resnet18\n1.5\n2.5\n")
    assert list(sb.load(tmp_path).batch) == [12]


@pytest.mark.parametrize("summary", ["42.0,", "42,0", "10.5,\n0.2,", "10.5,\n0.173,"])
def test_a_summary_row_is_no_step_even_beside_a_failed_model(summary, tmp_path):
    (tmp_path / "Card_1_gpus__half_model_train_benchmark.csv").write_text(
        f"resnet18,vgg19\n10.4,OOM\n10.4,OOM\n10.8,OOM\n10.401,OOM\n{summary}\n"
    )
    with pytest.raises(sb.InputError, match="the sum or the mean of the others"):
        sb.load(tmp_path)


def test_timm_rows_that_are_short_or_zero_cost_themselves(tmp_path):
    (tmp_path / "benchmark-infer-amp-nchw-pt240-cu124-card.csv").write_text(
        "model,infer_img_size,infer_batch_size,infer_step_time,error\n"
        "good,224,8,50,NA\nshort,224,8\nzero,224,0,0,\nlarge,,,,OOM\n"
    )
    assert list(sb.load(tmp_path).status) == ["ok", "error", "error", "oom"]


def test_a_quote_that_is_never_closed_swallows_no_row(tmp_path):
    rows = sb.load(put(tmp_path, text=TEXT.replace("1300", '"OOM')))
    assert (list(rows.status), rows.n[0]) == (["ok", "oom"], 3)
