"""Fetching the community's results, and the page about them."""

import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import stepbench as sb
from cells import run_cells
from stepbench.cli import main
from stepbench.results import community

NAME = "Card One_1_gpus__float_model_train_benchmark.csv"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve the repositories under `tmp_path` over HTTP, through git's own back end."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            path, _, query = self.path.partition("?")
            variables = {"GIT_PROJECT_ROOT": str(tmp_path), "GIT_HTTP_EXPORT_ALL": "1"}
            variables |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command}
            variables["CONTENT_TYPE"] = self.headers.get("Content-Type", "")
            variables["GIT_PROTOCOL"] = self.headers.get("Git-Protocol", "")
            asked = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            output = subprocess.run(
                ["git", "http-backend"],
                input=asked,
                env=os.environ | variables,
                capture_output=True,
            ).stdout
            self.send_response(404 if b"Status: 404" in output[:200] else 200)
            self.flush_headers()
            self.wfile.write(output)

        do_GET = do_POST = answer

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        threading.Thread(target=served.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{served.server_port}"
        served.shutdown()


def test_data_clones_the_pinned_commit_and_outlives_a_source_that_fails(tmp_path, server, capsys):
    def git(*words):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.invalid", *words]
        return subprocess.check_output(command, cwd=tmp_path / "origin", text=True).strip()

    commits = []
    (tmp_path / "origin").mkdir()
    for text in ("vgg16,resnet18\n10,5\n11,6\n", "later"):
        (tmp_path / "origin" / NAME).write_text(text)
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "results"]):
            git(*words)
        commits.append(git("rev-parse", "HEAD"))

    def fetch(**sources):
        (listed := tmp_path / "list.toml").write_text(
            "".join(
                f'[{name}]\nurl = "{server}/{place}"\ncommit = "{commit}"\n'
                for name, (place, commit) in sources.items()
            )
        )
        return main(["data", f"--list={listed}", f"--out={tmp_path}/got"])

    assert fetch(gone=("nowhere", commits[0]), one=("origin", commits[0])) == 1
    assert "not found" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "got").iterdir() if path.is_dir()] == ["one"]
    assert len(sb.load(tmp_path / "got")) == 2
    shutil.rmtree(tmp_path / "origin")
    assert fetch(one=("origin", commits[0])) == 0
    assert fetch(one=("origin", commits[1])) == 1
    assert "not at its pinned commit" in capsys.readouterr().err
    assert fetch(one=("origin", "main")) == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:skipped")
def test_the_page_from_every_pinned_source_counts_a_forks_copy_once(
    external, tmp_path, monkeypatch
):
    files = shutil.copytree(external / "gpu-results", tmp_path / "files")
    assert {path.name for path in files.iterdir() if path.is_dir()} == set(community.sources())
    for path in files.glob("ryujaehun/**/*A100*.csv"):  # One fork has renamed its copies.
        (copy := files / "MatrixSP/copied").mkdir(exist_ok=True)
        shutil.copy(path, copy / path.name.replace("A100-SXM4-", "A100 SXM4 "))
    monkeypatch.setenv(community.VARIABLE, str(files))
    shown = run_cells("07_community.ipynb", tmp_path)

    assert "Forks hold copies of" in shown.text and "Not measured" not in shown.text
    assert shown.figures["ranking"].count("A100") == 1
    assert "the fastest of 25 published runs is RTX 5090 (MatrixSP, Fedora)" in shown.text
    assert "The fastest is 19% faster than the next, RTX 5090 (MatrixSP, WSL)" in shown.text
    assert "resnet50 inference in fp16" in shown.text and "resnet50 training in fp16" in shown.text
    assert len(shown.figures) == 8 and not any("✕" in each for each in shown.figures.values())
