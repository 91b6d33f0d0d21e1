"""No credential is stored or printed for sharing, and nothing harmless is taken for one."""

import ast
import json
import shlex
from argparse import Namespace
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_output

import stepbench as sb
from stepbench import host, masking, places, text, variables
from stepbench.cli import ab, main
from stepbench.report import copies, parameters
from stepbench.report.run import Run
from stepbench.results import frame, history, record, store
from toy_study import write

ROOT = Path(__file__).parents[1]
SECRET = "Zq7xWv93kP"
FORMS = """
    --hf-token|{} --api_key={} db.password={} +wandb.api_key={} TOKEN={} --token|{} --authToken|{}
    PGPASSWORD={} --db-pass|{} --client-secret|{} AWS_SECRET_ACCESS_KEY={} --wandb-key|{}
    HF_TOKEN_WRITE={} DB.PASSWORD|{} -password|{} --use_auth_token|{} --apikey|{}
"""


def holders(folder):
    """The files that have the secret in their name or content."""
    files = (path for path in folder.rglob("*") if path.is_file())
    found = (
        p for p in files if SECRET.lower().encode() in (p.name.encode() + p.read_bytes()).lower()
    )
    return sorted(str(path.relative_to(folder)) for path in found)


@pytest.mark.parametrize("value", [SECRET, "x", "hunter", "p@ss w'o\"rd/=&<", "12345678"])
@pytest.mark.parametrize(
    "form",
    FORMS.split(),
)
def test_an_argument_is_masked_whole(form, value):
    def words(value):
        return ["train.py", *form.format(value).split("|"), "--batch", "64"]

    assert masking.command(words(value)) == words("***")
    assert masking.command_line(shlex.join(words(value))) == shlex.join(words("***"))


@pytest.mark.parametrize(
    "form",
    [
        "train.py --hf-token {} --batch 64",
        "train.py --key {}",
        "train.py --set=db.password={}",
        "postgres://{}@db/x",
        "me:{}@tcp(db:3306)/x",
        "https://b.example/a.tar?X-Amz-Signature={}&download=true",
        "https://b.example/a?sv=2022-11-02&amp;sig={}&amp;sp=r",
        "Max retries exceeded with url: /a?code={} (Caused by None)",
        "Authorization: Bearer {}",
        "{{'Authorization': 'Basic {}', 'Accept': 'text/html'}}",
        "sent bearer {} twice",
        "X-Api-Key: {}",
        '{{"api_key": "{}", "batch": 4}}',
        r"{{\"password\": \"{}\"}}",
        "Namespace(hf_token='{}', lr=0.1)",
        "Command '['a.py', '--token', '{}']' failed",
        "Invalid token: {}.",
        "<td>token={}</td><td>12 ms</td>",
    ],
)
def test_a_credential_in_a_text_is_masked_once_and_for_all(form):
    assert masking.text(form.format(SECRET)) == form.format("***")
    assert masking.text(form.format("***")) == form.format("***")


@pytest.mark.parametrize("user", ["me", "me@corp.example"])
@pytest.mark.parametrize("password", ["pw", "p@ss", "a/b#c?d", "p%40ss", "2024/a", "a<b'c"])
def test_a_password_in_a_url_may_have_any_character(user, password):
    both = f"redis://:{password}@a:6379/0,amqp://{user}:{password}@b"
    assert masking.text(both) == "redis://***@a:6379/0,amqp://***@b"


@pytest.mark.parametrize(
    "line", ["--api-keys {0} {0}", "--hf-tokens {0}", "--wandb_api {0}", "Authorization {0}"]
)
def test_a_random_word_after_a_credentials_name_is_masked_in_any_syntax(line):
    assert masking.command(line.format(SECRET * 2).split()) == line.format("***").split()


def test_a_changed_string_that_an_older_release_stored_is_dropped():
    old = "cfg.A was {}, as imported, and not the caller's {}; cfg.B was 1, as imported, and more"
    assert masking.text(old.format("'none'", '"it\'s private"')) == old.format("***", "***")


def test_a_scripts_name_has_no_folders(tmp_path):
    (tmp_path / "a.py").touch()
    script = sb.script(tmp_path / "a.py", "--data=/home/me/set", "/home/me/b", "out/c", "/d")
    assert script.__name__ == "a.py --data=set b out/c d"


@pytest.mark.parametrize(
    "start", ["hf_", "ghp_", "github_pat_", "sk-", "sk-proj-", "xoxb-", "glpat-", "eyJabcdefgh.a."]
)
def test_a_well_known_token_needs_no_name(start):
    assert masking.text(f"401 for {start}{SECRET * 3}, sorry") == "401 for ***, sorry"


@pytest.mark.parametrize(
    "line",
    [
        "--max-tokens 512 --tokenizer gpt2 --pad-token-id 0 --key-dim 64 tokens_per_s=1200.5",
        "--eos-token '</s>' --unk_token unk --mask-token [MASK] --eos-token-id 128001,128009",
        "--max_new_tokens=20 --token-budget 1000000000 --token-dropout 0.1 --token-mixer pool",
        "--label-key val/loss --key state_dict --key-dtype float16 --sort-key=length --keys a1b2c3",
        "--use-auth-token --batch 64 --use_auth_token True --token-file /run/x9Y2k --no-auth data",
        "--num-passes 3 --forward-pass fused --bypass cache --pat 10 --pw 1.0 --author Kim",
        "--keypoints coco17 --monkey a1b2c3 --num_key_value_heads 8 TOKENIZERS_PARALLELISM=false",
        "--data hf://datasets/a/b@main --url http://localhost:8080/a@b?rank=0 --metric val:acc@1",
        "--image pytorch:2.4@sha256:9f3ac1d07b --commit 9f3ac1d07b9f3ac1d07b9f3ac1d07b9f3ac1d07b",
        "--which-pass forward --pool-token cls n_token=267735 --lang-token en_XX",
        "--token-mixer MLPMixer --label-key ImageNet1K --metric-key mAP_0.5 --credentials key.json",
        "ms_per_token=3.2 net.py:build auth.py:12 sk-learn-baseline-resnet50 hf_model_name",
    ],
)
def test_a_harmless_argument_stays(line):
    assert masking.command_line(line) == masking.message(line) == line


@pytest.mark.parametrize(
    "said",
    [
        "usage: train.py [--hf-token HF_TOKEN]\nerror: argument --hf-token: expected one argument",
        "KeyError: 'HF_TOKEN'",
        "KeyError: 'x9y2_k7'; missing key: 'CUDA_VISIBLE_DEVICES'",
        "HF_TOKEN: not set",
        'Missing key(s) in state_dict: "layer1.0.conv1.weight". Unexpected key: fc.bias',
        "login(token=args.token); rows.sort(key=len); token = next(tokens)",
        "time to first token: 12 ms; backward pass: 3 ms; a bearer token is needed",
    ],
)
def test_a_harmless_message_stays(said):
    assert masking.message(said) == said


def test_nothing_that_we_ship_or_have_stored_is_taken_for_a_credential():
    runs = [*ROOT.glob("reports/*-cores"), *ROOT.glob("tests/frozen/*/run")]
    assert [copies.unmasked(run) for run in runs] == [[], [], []]
    for path in (*places.shipped("notebooks").glob("*.ipynb"), *runs[0].glob("*.ipynb")):
        copies.mask(notebook := parameters.load(path))
        assert notebook == parameters.load(path), path


def test_a_value_is_masked_where_it_is_printed_without_its_name(monkeypatch, tmp_path):
    monkeypatch.setenv("DB_PASSWORD", "a b&c/d")
    monkeypatch.setenv("CREDENTIALS", str(tmp_path))
    (tmp_path / "a.py").touch()
    sb.script(tmp_path / "a.py", "--token", SECRET, env={"MY_SECRET": "hunter"})
    error = sb.MeasurementError(
        "error", f"{SECRET} a b&c/d a%20b%26c%2Fd hunter hunters {tmp_path}"
    )
    error.add_note(f"rejected {SECRET}")
    assert (str(error), error.__notes__) == (
        f"*** *** *** *** hunters {tmp_path}",
        ["rejected ***"],
    )
    assert SECRET not in repr(error) + text.markdown(SECRET) + text.as_json({"a": [SECRET]})
    assert record.slug("a", SECRET, 1) == "a-1"


def test_a_password_that_is_a_common_word_spoils_no_record(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "train")
    case = {"params": {"mode": "train"}, "train": 1, "reason": "train was refused"}
    assert record.masked(case) == case | {"reason": "*** was refused"}


def test_a_parameter_is_masked_and_a_measured_number_never():
    params = {"hf_token": "x", "password": 1234, "token": 7, "args": ["--api-key", "x"], "key": "a"}
    shown = params | {"hf_token": "***", "password": "***", "args": ["--api-key", "***"]}
    measured = {"values": {"secret": 123456789, "token": "hello"}, "key": "9f3a" * 16}
    assert record.masked({"params": params, **measured}) == {"params": shown, **measured}
    assert record.plain({"token": "x", "lr": 1}) == "{'token': '***', 'lr': 1}"
    assert list(record.told_apart(["s3://a:b@c", "s3://a:d@c"]).values()) == [
        "s3://***@c",
        "s3://***@c #2",
    ]


def test_a_swept_credential_is_in_no_row_and_no_file_name(tmp_path):
    grid = {"hf_token": [SECRET, "x"], "db": f"db://me:{SECRET}@db"}
    cases = sb.sweep(lambda hf_token, db: lambda: 1, grid, tmp_path, 0.01, progress=False)
    assert all(value.startswith("***") for value in cases.hf_token) and cases.file.nunique() == 2
    assert holders(tmp_path) == []


def test_a_parameter_may_hold_itself():
    params = {"password": SECRET}
    masking.remember(params | {"self": params.setdefault("self", params)})
    assert masking.text(SECRET) == "***"


def test_only_listed_variables_are_stored_and_the_others_still_count(monkeypatch):
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    monkeypatch.setenv("TRITON_API_KEY", SECRET)
    monkeypatch.setenv("NCCL_COMM_ID", "node7.example:29500")
    before = host.describe()
    assert before["variables"]["NCCL_ALGO"] == "Ring"
    assert not any(word in repr(before) for word in (SECRET, "node7", "NCCL_COMM_ID"))
    monkeypatch.setenv("NCCL_COMM_ID", "node8.example:29500")
    assert host.describe() != before
    assert all(name.startswith(host.TUNING) for name in variables.STORED)


def test_sides_that_differ_only_in_a_credential_stay_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").touch()
    lines = ["a.py --token x", "a.py --token y"]
    sides = ab._sides(
        Namespace(lines=lines, revisions=None, mode=None, network=False, unguarded=True)
    )
    assert {name: side.words[-1] for name, side in sides.items()} == {"A": "x", "B": "y"}

    stored = {"sides": dict.fromkeys(lines, 1), "nan": lines[1:], "environment": {}}
    store.write_record(path := tmp_path / "comparisons/a.json", stored)
    read = record.read_kept(path)
    assert list(read["sides"]) == ["a.py --token ***", *read["nan"]]
    assert read["nan"] == ["a.py --token *** #2"]


def test_a_failing_script_shows_and_stores_no_credential(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "import sys\nprint('using', sys.argv[2])\nraise OSError('.' * 385 + sys.argv[2])"
    (tmp_path / "a.py").write_text(code)
    assert main(["watch", "a.py", "--hf-token", SECRET]) == 1
    said = capsys.readouterr().err
    assert "using ***" in said and SECRET[:4] not in said
    cases = sb.sweep(sb.script("a.py", "--hf-token", SECRET), {}, "run", progress=False)
    assert list(cases.workload) == ["script.a.py --hf-token '***'"]
    assert len(sb.load("run")) == 1 and holders(tmp_path) == []


@pytest.mark.parametrize(
    "form",
    [
        "HF_TOKEN = '{}'",
        "token: str = '{}'",
        "os.environ['WANDB_API_KEY'] = '{}'",
        "sb.script('a.py', '--hf-token', '{}')",
        "grid = {{'api_key': ['{}'], 'batch': ['a']}}",
        "connect('postgres://{}@db')  # or with --password {}",
        "token = 'hello'; login(token=token); url = f'a://{{user}}:{{pw}}@b?token=' + x + '&a'",
    ],
)
def test_a_cell_stays_python(form):
    assert masking.code(form.format(SECRET, SECRET)) == form.format("***", "***")
    assert ast.parse(form.format("***", "***"))


@pytest.mark.parametrize(
    "form",
    [
        "%%bash\nexport DB_PASSWORD={}",
        "%%writefile a.yaml\npassword: {}",
        "%env WANDB_API_KEY {}",
        "!wandb login {}",
        "os.environ.setdefault('DB_PASSWORD', '{}')",
        "parser.add_argument('--password', default='{}')",
        "password: str | None = '''{}'''",
        "requests.get(url, auth=('me', '{}'))",
    ],
)
def test_a_cell_loses_its_credential_in_any_syntax(form):
    assert masking.code(form.format(SECRET * 2)) == form.format("***")


@pytest.fixture
def older(tmp_path):
    """A run as an earlier release stored it, with credentials in a case and in a series."""
    run = tmp_path / "older"
    case = json.loads(next((ROOT / "tests/released/results").iterdir()).read_text())
    case |= {"workload": f"script.a.py --hf-token {SECRET}", "notes": [f"it printed {SECRET}"]}
    case["environment"]["variables"] = {"NCCL_COMM_ID": f"{SECRET}:1", "OMP_NUM_THREADS": "2"}
    series = {"format": 2, "status": "error", "reason": f"no db://me:{SECRET}@db"}
    series |= {"environment": case["environment"]}
    files = {"run.json": {"hardware": [], "pages": []}}
    for kind, part, fields in (("results", "a", case), ("series", f"b token={SECRET}", series)):
        name = f"{kind}-{SECRET.lower()}-0123456789ab.json"
        files[f"{kind}/{name}"] = fields | {"checksum": record.checksum(fields)}
        plan = {"part": part, "kind": kind, "records": [{"file": name, "reused": False}]}
        files[f"plans/{part.lower()}.json"] = plan
    for name, fields in files.items():
        store.write(run / name, store.as_json(fields))
    return run


def test_an_older_run_is_read_whole_and_masked(older):
    run = Run(older)
    (row,) = run.cases().itertuples()
    assert list(row.samples) == list(sb.load(ROOT / "tests/released").samples[0])
    assert run.result(f"b token={SECRET}")["reason"] == "no db://***@db"
    assert run.environments()[0]["variables"] == {"NCCL_COMM_ID": "***", "OMP_NUM_THREADS": "2"}
    assert SECRET.lower() not in frame.to_csv(run.cases()).lower()


def test_an_earlier_result_with_a_credential_is_reported(older):
    (stored,) = older.glob("results/*.json")
    history.supersede(stored, record.read(stored))
    assert [file.parent.name for file in copies.unmasked(older)].count("earlier") == 1


def test_a_copy_of_an_older_run_holds_every_result_and_no_credential(older, tmp_path):
    copies.of_run(older, copy := tmp_path / "copy", [])
    assert holders(copy) == copies.unmasked(copy) == Run(copy).damage() == []
    assert Run(copy).overview().equals(Run(older).overview())
    assert Run(copy).cases().file.equals(Run(older).cases().file)


@pytest.mark.slow
def test_render_masks_all_that_it_writes_and_changes_no_record(older, capsys):
    stored, before = {p: p.read_bytes() for p in older.rglob("*.json")}, holders(older)
    assert main(["render", f"--out={older}"]) == 0
    assert "stored private values in 3 files" in capsys.readouterr().err
    assert "NCCL_COMM_ID=***" in (older / "index.html").read_text()
    assert holders(older) == before and all(p.read_bytes() == stored[p] for p in stored)


@pytest.mark.slow
def test_a_notebook_enters_a_run_without_outputs_or_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", f"{SECRET}2")
    code = "import os\nprint(hf_token, os.environ['MY_API_KEY'])\n"
    code += "if os.environ['STEPBENCH_MEASURE']:\n    _ = open('got', 'w').write(hf_token)"
    path = write(tmp_path / "work/mine.ipynb", f"hf_token = '{SECRET}'", code)
    notebook = nbformat.read(path, 4)
    notebook.cells[1].outputs = [new_output("stream", text="an old output")]
    notebook.metadata["widgets"] = {"state": "an old output"}
    nbformat.write(notebook, path)
    assert main(["report", f"--notebook={path}", f"--out={tmp_path / 'run'}"]) == 0
    assert (tmp_path / "work/got").read_text() == SECRET
    assert "*** ***" in (tmp_path / "run/mine.html").read_text()
    assert "an old output" not in (tmp_path / "run/notebooks/mine.ipynb").read_text()
    assert holders(tmp_path / "run") == []
