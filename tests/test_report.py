"""Whole reports: measured for real on the smoke profile, then replayed, moved and altered."""

import itertools
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import papermill
import psutil
import pytest

import stepbench as sb
from stepbench.cli import main
from stepbench.report import building, execution, studies
from stepbench.report.run import Run
from stepbench.results import record, store

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
COMMITTED = sorted(
    path.parent
    for path in ROOT.glob("reports/*/run.json")
    if not path.parent.name.startswith("local-")
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports") / "a run"
    argv = ["report", "--study=cnn", "--profile=smoke", "--device=cpu", "--precision=fp32,tf32"]
    assert main([*argv, f"--out={folder}"]) == 0
    return folder


@pytest.fixture
def run(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "moved"))


def test_the_report_is_whole_offline_and_anonymous(original):
    pages = {path.name: path.read_text() for path in original.glob("*.html")}
    assert set(pages) == {"index.html", "01_cnn-cpu-fp32.html", "01_cnn-cpu-tf32.html"}
    for page in pages.values():
        assert "<script" not in page
        assert "import " not in page
        for link in re.findall(r'(?:href|src)="([^"#]+)"', page):
            assert link.startswith("data:") or (original / link).exists()
    cases = pd.read_csv(original / "cases.csv")
    assert sorted(cases.status) == ["ok", "ok", "unsupported", "unsupported"]
    assert "tf32 needs an NVIDIA GPU" in pages["index.html"]
    assert (original / "figures/index-step-time-cpu.png").read_bytes().startswith(b"\x89PNG")
    for path in filter(Path.is_file, original.rglob("*")):
        for private in (original.parent, ROOT, sys.prefix, "ipykernel_"):
            assert str(private).encode() not in path.read_bytes(), path


def test_altering_one_sample_fails_validation(run, capsys):
    path = next(run.glob("results/*train-fp32*"))
    case = json.loads(path.read_text())
    # The slowest, so that the median stays as it is.
    case["samples"][case["samples"].index(max(case["samples"]))] += 1e-9
    path.write_text(json.dumps(case))
    assert main(["validate", f"--out={run}"]) == 1
    assert "do not follow from the stored results" in capsys.readouterr().err


def test_altering_a_page_of_this_release_fails_validation(run):
    (run / "index.ipynb").write_text((run / "index.ipynb").read_text().replace("4 of 6", "6 of 6"))
    assert main(["validate", f"--out={run}"]) == 1


def test_a_missing_case_fails_validation_and_is_not_measured(run, capsys):
    path = next(run.glob("results/*"))
    path.unlink()
    assert main(["validate", f"--out={run}"]) == 1
    assert path.name in capsys.readouterr().err
    assert not path.exists()


def test_a_stripped_notebook_fails_validation(run, capsys):
    notebook = nbformat.read(run / "index.ipynb", 4)
    notebook.cells[-1].update(outputs=[], execution_count=None)
    nbformat.write(notebook, run / "index.ipynb")
    assert main(["validate", f"--out={run}"]) == 1
    assert "without outputs" in capsys.readouterr().err


def test_a_moved_run_marked_as_cuda_renders_and_validates_here(run):
    card = "Card <b>$9$</b>"
    for path in run.glob("results/*"):
        case = json.loads(path.read_text())
        case["params"]["device"] = "cuda:0"
        case["environment"]["devices"]["cuda:0"] = {"name": card, "memory": 2**33}
        path.write_text(json.dumps(case | {"device": "cuda:0", "device_name": card}))
    (run / "run.json").write_text(
        (run / "run.json").read_text().replace("cpu", "cuda:0").replace("cnn-cuda:0", "cnn-cuda-0")
    )
    (run / "plans/cnn-cpu-fp32.json").rename(run / "plans/cnn-cuda-0-fp32.json")
    (run / "plans/cnn-cpu-tf32.json").unlink()
    stored = {path: path.read_bytes() for path in run.glob("results/*")}

    assert main(["render", f"--out={run}"]) == 0
    assert main(["validate", f"--out={run}"]) == 0
    assert {path: path.read_bytes() for path in run.glob("results/*")} == stored
    for page in ("index.html", "01_cnn-cuda-0-fp32.html"):
        assert "Card &lt;b&gt;" in (run / page).read_text()
        assert "<b>" not in (run / page).read_text()
    assert "Not measured in this run" in (run / "01_cnn-cuda-0-tf32.html").read_text()


def test_a_joined_report_finds_a_planted_gap_and_loses_no_run(original, run, tmp_path, capsys):
    for path in run.glob("results/*fp32*"):
        case = json.loads(path.read_text())
        case["phases"] = {name: s / 4 for name, s in case["phases"].items()}
        path.write_text(json.dumps(case | {"samples": [s / 4 for s in case["samples"]]}))
    argv = ["join", str(original), str(run), f"--out={(out := tmp_path / 'joined')}"]
    assert main(argv) == 0
    page = (out / "index.html").read_text()
    assert "B is 4.0x faster than A" in page
    for link in re.findall(r'href="([^"#]+)"', page):
        assert (out / link).exists()
    assert pd.read_csv(out / "cases.csv").run.nunique() == 2
    assert main(["validate", f"--out={out}"]) == 0
    assert main(argv) == main(["report", "--study=cnn", f"--out={out}"]) == 2
    assert "is not empty" in capsys.readouterr().err


def test_the_notebooks_are_copied_and_an_edited_one_is_kept(tmp_path):
    (tmp_path / "00_tour.ipynb").write_text("edited")
    assert main(["notebooks", str(tmp_path)]) == 0
    assert {p.name for p in tmp_path.iterdir()} == {p.name for p in ROOT.glob("notebooks/*.ipynb")}
    assert (tmp_path / "00_tour.ipynb").read_text() == "edited"


def test_a_rerun_reuses_says_so_and_outlives_a_failed_notebook(run):
    pages = studies.plan(["cnn"], "smoke", ["cpu"], ["fp64", "fp32"], {})
    pages[0].parameters["modes"] = ["trian"]
    (failure,) = building.report(run, pages)
    assert "did you mean 'train'" in failure
    index = (run / "index.html").read_text()
    assert "4 of 4 measurements ran; 4 reused" in index
    assert "01_cnn-cpu-fp64 did not finish" in index
    assert not (run / "01_cnn-cpu-tf32.html").exists()
    assert len(sb.load(run)) == 4


def test_a_report_overwrites_neither_foreign_files_nor_another_machines_run(run, tmp_path):
    with pytest.raises(sb.InputError, match="holds other files"):
        building.report(tmp_path, [])
    manifest = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(manifest | {"hardware": ["A rare card"]}))
    with pytest.raises(sb.InputError, match="A rare card"):
        building.report(run, [])
    assert (run / "index.html").exists()


@pytest.mark.parametrize("code", ["import sys; sys.exit(0)", "import os; os._exit(0)"])
def test_a_notebook_that_stops_early_has_failed(tmp_path, code):
    notebook = nbformat.read(studies.source(studies.SUMMARY), 4)
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in (code, "1")]
    nbformat.write(notebook, tmp_path / "stops.ipynb")
    with pytest.raises(execution.NotebookFailed):
        execution.execute(tmp_path / "stops.ipynb", {}, tmp_path, measure=False)


def test_ctrl_c_ends_a_report_with_one_line_and_no_process(tmp_path, until, gone):
    options = ["--profile=smoke", "--precision=fp32,fp64", "--batch=1,2,3,4", "--seconds=1"]
    with subprocess.Popen(
        [sys.executable, "-m", "stepbench", "report", *options, f"--out={tmp_path}"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        until(lambda: any(tmp_path.glob("results/*.json")))
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1]
    assert process.returncode == 130
    assert "Traceback" not in said
    assert said.endswith("run again to resume.\n")
    until(lambda: all(gone(member.pid) for member in family), 20)
    assert set(sb.load(tmp_path).precision) == {"fp32"}


def test_an_unknown_notebook_parameter_is_refused(tmp_path):
    with pytest.raises(sb.InputError, match="did you mean 'models'"):
        execution.execute(studies.source("01_cnn.ipynb"), {"modelz": []}, tmp_path, measure=True)


def test_source_notebooks_are_clean_and_measure_under_nbval(tmp_path):
    (tmp_path / "notebooks").mkdir()
    for source in ROOT.glob("notebooks/*.ipynb"):
        assert not any(cell.get("outputs") for cell in nbformat.read(source, 4).cells)
        parameters = {"profile": "smoke"} if "profile" in papermill.inspect_notebook(source) else {}
        copy = tmp_path / "notebooks" / source.name
        papermill.execute_notebook(source, copy, parameters, prepare_only=True)
    command = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", "notebooks"]
    subprocess.run([*command, "--nbval-cell-timeout=600"], cwd=tmp_path, check=True)
    run = Run(tmp_path / "reports/lab")
    assert set(run.overview().status) == {"ok"}
    assert set(run.overview().kind) == {"results", "comparisons", "series"}
    device = run.device("auto")
    assert len(run.cases(f"scaling {device} batch")) > 1
    assert run.comparison(f"sgd {device} update")["fused"].same_results
    assert run.comparison(f"ani {device} step energy+force 8")["reference, inputs="].same_results
    assert all(c.same_results for c in run.comparison(f"ode {device} step rational 10").values())


def test_an_sgd_page_without_its_results_renders_as_not_measured(tmp_path):
    page = {"name": "sgd", "title": "SGD", "study": "sgd", "parameters": {"device": "cuda:0"}}
    store.write_json(tmp_path / "run.json", {"hardware": [], "pages": [page]})
    for name, seconds in (("waited", 0.01), ("unwaited", 0.001)):
        phases = dict.fromkeys(("forward", "backward", "optimizer"), seconds)
        steps = [{"seconds": 3 * seconds, "phases": phases, "values": {}}] * 4
        series = {"status": "ok", "steps": steps, "environment": {}}
        store.write_json(
            tmp_path / f"series/{name}.json", series | {"checksum": record.checksum(series)}
        )
        Run(tmp_path).note(f"sgd cuda:0 timer {name}", "series", [(f"{name}.json", False)])
    building.render(tmp_path)
    words = re.sub(r"(<[^>]*>)+", " ", (tmp_path / "sgd.html").read_text())
    assert "this run does not hold it" in words
    assert "step 30.0 ms 3.00 ms 10%" in words


def test_other_pages_without_their_results_render_as_not_measured(tmp_path):
    pages = [
        {"name": study, "title": study, "study": study, "parameters": {"device": "cuda:0"}}
        for study in ("ani", "ode", "scaling")
    ]
    store.write_json(tmp_path / "run.json", {"hardware": [], "pages": pages})
    building.render(tmp_path)
    for study in ("ani", "ode"):
        assert "this run does not hold it" in (tmp_path / f"{study}.html").read_text()
    assert "Not measured in this run" in (tmp_path / "scaling.html").read_text()


def test_a_planted_run_on_four_gpus_renders_and_is_judged(original, tmp_path):
    case = json.loads(next(original.glob("results/*infer-fp32*")).read_text())
    page = {"name": "gpus", "title": "GPUs", "study": "scaling"}
    page["parameters"] = {"device": "cuda:0", "profile": "full"}
    store.write_json(tmp_path / "run.json", {"hardware": [], "pages": [page]})
    for part, totals in (("dgx", (16, 32)), ("classic", (48,))):
        files = []
        for total, gpus in itertools.product(totals, (1, 4)):
            params = case["params"] | {"device": "cuda:0", "workers": gpus, "global_batch": total}
            seconds = 0.01 * gpus
            fields = {"params": params, "samples": [seconds + 0.5] * 5}
            fields["phases"] = {"transfer": 0.5, "other": seconds}
            files.append((f"{part}-{total}-{gpus}.json", False))
            store.write_json(tmp_path / "results" / files[-1][0], case | fields)
        Run(tmp_path).note(f"scaling cuda:0 {part}", "results", files)
    building.render(tmp_path)
    assert "40.0 ms (0.25x)" in (tmp_path / "gpus.html").read_text()
    assert "Reproduced:</strong> four GPUs have 0.250x" in (tmp_path / "index.html").read_text()


def test_the_community_page_needs_its_files_and_says_so(tmp_path, monkeypatch, capsys):
    files, out = tmp_path / "files", f"--out={tmp_path / 'run'}"
    monkeypatch.setenv("STEPBENCH_COMMUNITY", str(files))
    assert main(["report", "--study=community", out]) == 0
    assert "`make data` fetches them" in capsys.readouterr().err

    (files / "ryujaehun").mkdir(parents=True)
    for card, time in (("Card One", 10), ("Card Two", 40)):
        name = f"{card}_1_gpus__float_model_train_benchmark.csv"
        (files / "ryujaehun" / name).write_text(f"vgg16\n{time}\n{time + 0.001}\n")
    assert main(["render", out]) == 0
    page = (tmp_path / "run/07_community.html").read_text()
    assert "Card One (ryujaehun), at 2.50x the median run" in page

    shutil.rmtree(files)
    assert main(["validate", out]) == 0
    assert "Community: skipped" in capsys.readouterr().out


def test_the_committed_runs_validate():
    assert COMMITTED
    assert [main(["validate", f"--out={folder}"]) for folder in COMMITTED] == [0] * len(COMMITTED)
