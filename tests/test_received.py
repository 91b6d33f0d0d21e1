"""A run from someone else is data: none of its code runs, and no edit of it gives a traceback."""

import copy
import json
import random
import shutil
from pathlib import Path

import nbformat
import pytest

import stepbench as sb
from stepbench import places
from stepbench.cli import main
from stepbench.report import manifest, page_runs, parameters, rendering, trust
from stepbench.report.run import Run
from stepbench.results import record
from stepbench.results.comparisons import Comparisons

ROOT = Path(__file__).parents[1]
FROZEN = ROOT / "tests/frozen/8e71af9/run"
COMMITTED = next(ROOT.glob("reports/*-cores"))


def test_the_committed_pages_have_todays_code():
    pages = COMMITTED.glob("*.ipynb")
    outdated = [path.name for path in pages if not trust.is_ours(parameters.load(path))]
    assert not outdated, f"run `make render OUT={COMMITTED.relative_to(ROOT)}`"


@pytest.mark.parametrize("tag", [None, *sorted(trust.FILLED_IN)])
@pytest.mark.parametrize(
    "code",
    [
        "import os",
        "seconds = open('a', 'w')",
        "seconds = [print(1)]",
        "seconds = f'{print(1)}'",
        "!ls",
        "seconds = !ls",
        "_guard = 1",
        "_guard.begin(key=print(1))",
        "_guard.begin(key='a', home='b')",
        "_guard.expect(print(1), {}, [])",
        "_guard.expect(globals(), {}, [print(1)])",
        "_guard.os.system('ls')",
    ],
)
def test_code_that_is_added_to_a_page_of_ours_makes_it_someone_elses(code, tag):
    notebook = parameters.load(COMMITTED / "03_sgd-cpu.ipynb")
    notebook.cells.append(nbformat.v4.new_code_cell(code, metadata={"tags": [tag] * bool(tag)}))
    assert not trust.is_ours(notebook)


def empty_run(folder):
    folder.mkdir()
    (folder / "run.json").write_text('{"format": 1, "hardware": [], "pages": []}')
    return folder


@pytest.mark.slow
def test_nothing_is_imported_from_a_run_and_join_copies_no_html(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f".:{ROOT / 'lib'}")
    monkeypatch.chdir(tmp_path)
    run, marker = empty_run(tmp_path / "run"), tmp_path / "marker"
    for name in (
        "pandas",
        "ipykernel_launcher",
        "sitecustomize",
        "conftest",
        "__init__",
        "stepbench",
    ):
        (run / f"{name}.py").write_text(f"open({str(marker)!r}, 'a').write({name!r})")
    (photos := tmp_path / "photos").mkdir()
    (photos / "mine.png").touch()
    (run / "figures").symlink_to(photos)
    assert main(["render", f"--out={run}"]) == main(["validate", f"--out={run}"]) == 0
    for name in ("index.html", "extra.html"):
        (run / name).write_text("<script>theirs</script>")
    assert main(["join", str(run), str(empty_run(tmp_path / "other")), "--out=joined"]) == 0
    assert not marker.exists(), marker.read_text()
    assert (photos / "mine.png").exists() and (tmp_path / "joined/runs/01-run/index.html").exists()
    copied = (path for path in (tmp_path / "joined").rglob("*") if path.is_file())
    assert [p for p in copied if p.suffix == ".py" or b"<script>theirs" in p.read_bytes()] == []


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.release) for seed in range(1, 5))]
VALUES = [
    None,
    True,
    -1,
    0,
    1e308,
    10**400,
    float("nan"),
    "",
    "text",
    [],
    [None],
    [[]],
    {},
    {"a": None},
]


def edited(content, draw):
    """Change or remove one value, anywhere in a JSON document."""
    holder = content = copy.deepcopy(content)
    while True:
        key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and draw.random() < 0.75):
            break
        holder = holder[key]
    if draw.random() < 0.2:
        del holder[key]
    else:
        holder[key] = draw.choice(VALUES)
    return content


def survives(path, read, trials, seed):
    """Whatever is edited, `read` gives an answer or one of our own errors."""
    original, draw = json.loads(path.read_text()), random.Random(seed)
    for _ in range(trials):
        path.write_text(json.dumps(content := edited(original, draw)))
        try:
            read()
        except sb.StepbenchError:
            pass
        except Exception as error:
            changed = {name for name in original if repr(content.get(name)) != repr(original[name])}
            pytest.fail(f"{error!r} after an edit of {changed}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("run", [FROZEN, COMMITTED], ids=["first", "latest"])
@pytest.mark.parametrize("seed", SEEDS)
def test_no_edit_of_a_record_ends_in_a_traceback(run, seed, tmp_path):
    def cases():
        table = sb.load(tmp_path / "results")
        sb.audit(table)

    def comparisons():
        sb.load(tmp_path, kind="comparisons")
        Comparisons(record.read_any(next(tmp_path.glob("comparisons/*")))).to_markdown()

    readers = {"results": cases, "comparisons": comparisons}
    for kind in record.KINDS:
        source = random.Random(seed).choice(sorted(run.glob(f"{kind}/*.json")))
        (tmp_path / kind).mkdir()
        path = Path(shutil.copy(source, tmp_path / kind))
        survives(path, readers.get(kind, lambda path=path: record.read_any(path)), 150, seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_edit_of_a_manifest_or_a_plan_ends_in_a_traceback(seed, tmp_path):
    def read():
        for page in manifest.read(tmp_path)[0]:
            assert isinstance(page.key, str) and isinstance(page.devices, list)
            page_runs.prepared(tmp_path, page, False) if page.study == "sgd" else None
        Run(tmp_path).failures(), Run(tmp_path).overview()

    (tmp_path / "plans").mkdir()
    plan = random.Random(seed).choice(sorted(COMMITTED.glob("plans/sgd*")))
    for path in (COMMITTED / "run.json", plan):
        survives(Path(shutil.copy(path, tmp_path / path.relative_to(COMMITTED))), read, 150, seed)
        shutil.copy(path, tmp_path / path.relative_to(COMMITTED))


@pytest.mark.parametrize(
    "line",
    [
        "run resnet18 --out ~nobody-here/x",
        "run __main__:build",
        "report --study ani --reading key=5",
        "report --study ani --molecules ~nobody-here/x",
        "join run loop",
        "join run run --out loop",
        "render --out loop",
        "audit loop",
        "audit big.json",
        "watch ~nobody-here/x.py",
    ],
)
def test_a_wrong_argument_gives_one_line(line, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    empty_run(tmp_path / "run")
    Path("loop").symlink_to("loop")
    Path("big.json").write_text('{"format": 1, "x": ' + "9" * 5000 + "}")
    assert main(line.split()) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_a_copy_of_our_notebook_is_not_ours_as_someones_page(tmp_path, monkeypatch):
    """Such a page may measure, and its parameters can name a file to import."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "notebooks").mkdir()
    shutil.copy(places.shipped("notebooks") / "01_cnn.ipynb", tmp_path / "notebooks/mine.ipynb")

    def receive(model):
        page = dict.fromkeys(("name", "title", "study", "notebook", "home"), "mine")
        pages = [page | {"parameters": {"models": [model]}}]
        (tmp_path / "run.json").write_text(
            json.dumps({"format": 1, "hardware": [], "pages": pages})
        )
        with pytest.raises(sb.InputError, match="--trust"):
            rendering.require_trust(tmp_path)

    receive("resnet18")
    rendering.require_trust(tmp_path, trusted=True)
    rendering.require_trust(tmp_path)
    receive("net.py:build")


@pytest.mark.slow
def test_a_page_that_is_kept_as_it_came_runs_no_script(tmp_path, monkeypatch):
    monkeypatch.delenv("STEPBENCH_EXTERNAL_DATA", raising=False)
    page = {"name": "07_community", "title": "C", "study": "community", "parameters": {}}
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "hardware": [], "pages": [page]}))
    cells = [nbformat.v4.new_markdown_cell("<script>theirs</script>")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "07_community.ipynb")
    assert main(["render", f"--out={tmp_path}"]) == 0
    assert "default-src 'none'" in (tmp_path / "07_community.html").read_text().split("<body>")[0]
