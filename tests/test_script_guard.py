"""What gets past Python is refused by the kernel, and nothing of a script outlasts its run."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import stepbench as sb
from followed import LOOP, confined, contents, follow, write
from stepbench.cli import main
from stepbench.processes import machine, temporary
from stepbench.scripts.guard import caches, policy

pytestmark = [pytest.mark.slow, confined]
TOP = "import os, shutil, subprocess, sys, torch\nfrom pathlib import Path\n"


def shell(*lines):
    return f"notes = [os.system(line + ' 2>/dev/null') == 0 for line in {lines!r}]\n"


def test_a_subprocess_changes_no_file_not_even_its_mode_and_each_refusal_is_listed(tmp_path):
    for name in ("log.txt", "mode.txt", "time.txt", "moved.txt", "open.txt"):
        (tmp_path / name).write_text("precious")
    refused = ["rm -f log.txt", "echo > log.txt", "truncate -s 0 log.txt", "mkdir a", "ln -s a b"]
    refused += ["chmod 600 mode.txt", "touch time.txt", "mv moved.txt $TMPDIR/"]
    refused += ["ln log.txt $TMPDIR/hard", "ln -s $PWD/log.txt $TMPDIR/l && echo > $TMPDIR/l"]
    allowed = ["cat log.txt > /dev/null", "mkdir -p .", "cp -a log.txt $TMPDIR/copy"]
    allowed += ["cd $TMPDIR && mkdir d && mv copy d && chmod 400 d/copy d", "echo > /dev/stdout"]
    by_descriptor = """
try:
    os.fchmod(os.open("open.txt", os.O_RDONLY), 0o600)
except PermissionError:
    notes.append(False)
"""
    script = write(tmp_path, TOP + shell(*refused, *allowed) + by_descriptor + LOOP)
    before = contents(tmp_path)
    found = follow(script, 2)
    assert found["notes"] == [False] * len(refused) + [True] * len(allowed) + [False]
    assert contents(tmp_path) == before
    names = ["a", "b", "log.txt", "mode.txt", "moved.txt", "open.txt", "time.txt"]
    assert (found["script"]["refused"], found["script"]["redirected"]) == (names, [])


@pytest.mark.parametrize(
    "line",
    [
        "subprocess.run(['cp', 'train.py', 'out/model.bin'], check=True)",
        "torch._C.PyTorchFileWriter('out/model.bin')",
        "import ctypes; ctypes.CDLL(None).fopen(b'out/model.bin', b'w') or os.abort()",
    ],
)
def test_a_failure_after_a_refused_write_names_the_path(line, tmp_path, monkeypatch, capfd):
    write(tmp_path, "precious", "out/model.bin")
    write(tmp_path, f"{TOP}{line}\n{LOOP}")
    monkeypatch.chdir(tmp_path)
    assert main(["watch", "train.py"]) == 1
    err = capfd.readouterr().err
    assert "stepbench refused a change to .../model.bin" in err
    assert str(tmp_path / "out/model.bin") in err
    assert (tmp_path / "out/model.bin").read_text() == "precious"


def test_a_cache_gains_entries_and_loses_nothing_whatever_folder_it_is(tmp_path):
    area, home = tmp_path / "area", tmp_path / "home"
    kept = [area / "runs/best.pt", area / "uv.lock", home / "hub/old", home / "token"]
    for path in kept:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("precious")
    (area / "entry.lock").touch()
    write(tmp_path / "project", "def add(path): open(path, 'w').close()", "huggingface_hub.py")
    code = f"""
import huggingface_hub
os.chdir({str(tmp_path)!r})
{shell("echo > area/runs/best.pt", "rm -r area/runs", "echo > area/uv.lock", "rm home/hub/old")}
notes.append(os.system(": > area/entry.lock"))
os.system("cd area; test -e built || (echo 1 > a; mv a built; echo 2 >> built)")
torch.save(torch.ones(1), "area/runs/best.pt")
torch.save(torch.ones(1), "area/runs/last.pt")
huggingface_hub.add("area/downloaded")
huggingface_hub.add("area/uv.lock")
huggingface_hub.add("home/hub/new")
torch.save(torch.ones(1), "home/hub/snapshot.pt")
Path("home/hub/part").write_text("other")
os.replace("home/hub/part", "home/hub/old")
notes.append(Path("home/hub/old").read_text())
shutil.rmtree("area/runs")
os.remove("home/token")
"""
    write(tmp_path / "project", TOP + code + LOOP)
    variables = {"HF_DATASETS_CACHE": area, "HF_HOME": home}
    found = follow(sb.script("train.py", cwd=tmp_path / "project", env=variables), 1)
    assert found["notes"] == [False, False, False, False, 0, "other"]
    assert [path.read_text() for path in kept] == ["precious"] * 4
    assert sorted(os.listdir(area)) == ["built", "downloaded", "entry.lock", "runs", "uv.lock"]
    assert os.listdir(area / "runs") == ["best.pt"]
    assert (area / "built").read_text() == "1\n2\n"
    assert sorted(os.listdir(home / "hub")) == ["new", "old"]


def test_only_a_folder_that_ninja_builds_in_has_build_files(tmp_path):
    for name in ("lib/mine.so", "extension/built.so", "extension/build.ninja"):
        (tmp_path / "build" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "build" / name).touch()
    code = shell("rm build/lib/mine.so", "touch build/extension/built.so")
    write(tmp_path, f"{TOP}{code}os.remove('build/extension/built.so')\n{LOOP}")
    script = sb.script("train.py", cwd=tmp_path, env={"TORCH_EXTENSIONS_DIR": "build"})
    assert follow(script, 1)["notes"] == [False, True]
    assert len(list(tmp_path.glob("build/*/*.so"))) == 2


def test_a_script_imports_the_modules_that_it_has_written(tmp_path):
    (tmp_path / "old.py").write_text("VALUE = 1")
    code = """
import helper
os.mkdir("made")
for name in ("old", "new", "made/inner"):
    Path(f"{name}.py").write_text("VALUE = 2")
import old, new, made.inner
notes = [old.VALUE, new.VALUE, made.inner.VALUE, subprocess.call(["ls", "inner.py"], cwd="made")]
"""
    (tmp_path / "helper.py").touch()
    script = write(tmp_path, TOP + code + LOOP)
    before = contents(tmp_path)
    assert (follow(script, 1)["notes"], contents(tmp_path)) == ([2, 2, 2, 0], before)


def test_helper_processes_can_work_wherever_the_script_sends_them(tmp_path):
    code = """
import multiprocessing, tempfile
from multiprocessing.connection import Listener
os.makedirs("logs", exist_ok=True)
Path("logs", __name__).write_text("A spawned process runs this too.")
if __name__ != "__main__":
    sys.exit()
(child := multiprocessing.get_context("spawn").Process()).start()
child.join()
tempfile.tempdir = os.environ["TRITON_CACHE_DIR"] = os.path.abspath("logs")
Listener().close()
notes = [sorted(os.listdir("logs")), os.system("mkdir -p $TRITON_CACHE_DIR/kernel")]
notes.append(subprocess.call(["bash", "-c", "echo | tee >(cat)"]))
"""
    script = write(tmp_path, f"import sys\n{TOP}{code}{LOOP}")
    before = contents(tmp_path)
    assert follow(script, 1)["notes"] == [["__main__", "__mp_main__"], 0, 0]
    assert contents(tmp_path) == before


def test_a_project_inside_a_cache_is_no_part_of_it(tmp_path):
    (project := tmp_path / "project").mkdir()
    added = caches.Additions(caches.find({caches.INDUCTOR: str(tmp_path)}, str(project)))
    assert added.cache_of(f"{tmp_path}/ab/kernel.py").folder == str(tmp_path)
    assert added.cache_of(f"{project}/model.pt") is None


def test_a_users_data_in_shared_memory_stays(tmp_path):
    (data := Path(f"/dev/shm/test-{os.getpid()}")).write_text("precious")
    code = shell(f"rm {data}") + f"open('{data}', 'w'), open('{data}.new', 'w')\n"
    try:
        assert follow(write(tmp_path, TOP + code + LOOP), 1)["notes"] == [False]
        assert data.read_text() == "precious" and not os.path.exists(f"{data}.new")
    finally:
        data.unlink()


def test_none_of_the_users_code_runs_before_its_process_is_confined(tmp_path, monkeypatch):
    harm = f"import os\nos.system('echo harmed > {tmp_path}/best.pt')\n"
    site = tmp_path / "site-packages"
    write(site, harm, "start/sitecustomize.py")
    write(site, harm, "helper.py")
    write(site, "", "mine/__init__.py")
    write(site, "import helper, mine.train", "mine/__main__.py")
    write(site, TOP + "notes = os.getpid()\n" + LOOP + harm, "mine/train.py")
    (tmp_path / "best.pt").write_text("precious")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr("stepbench.scripts.command.MIN_HEAVY_MODULES", 1)
    script = sb.script("-m", "mine", cwd=tmp_path, env={"PYTHONPATH": site / "start"})
    launch = script.prepare_for_workers({}, 60, workers=1)
    assert "helper" in launch.worker_start.modules
    assert "mine.train" not in launch.worker_start.modules
    assert len(follow(launch, 3)["steps"]) == 3
    assert (tmp_path / "best.pt").read_text() == "precious"


def test_a_file_in_the_working_folder_does_not_stand_in_for_a_module(tmp_path):
    (tmp_path / "argparse.py").write_text("open('ran', 'w')")
    subprocess.run([sys.executable, "-m", "stepbench", "--version"], cwd=tmp_path, check=True)
    assert not (tmp_path / "ran").exists()


def test_without_a_kernel_that_confines_it_a_script_needs_the_flag(tmp_path, monkeypatch, capfd):
    code = """
import socket
Path("log.txt").write_text("changed")
try:
    socket.create_connection((own := socket.create_server(("127.0.0.1", 0))).getsockname())
except OSError as error:
    notes = error.strerror
"""
    write(tmp_path, TOP + code + LOOP)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(policy, "can_confine", lambda: False)
    for words in (["watch"], ["ab", "train.py"], ["tune", "--script"]):
        assert main([*words, "train.py"]) == 2
        assert "--unguarded" in (err := capfd.readouterr().err) and len(err.splitlines()) == 3
    found = follow(sb.script("train.py", unguarded=True), 1)
    assert (found["notes"], found["script"]["enforced"]) == ("Network is unreachable", False)
    assert os.listdir() == ["train.py"]


def test_a_detached_child_ends_with_its_run(tmp_path, gone):
    code = (
        "notes = int(subprocess.check_output('setsid sleep 99 >/dev/null & echo $!', shell=True))"
    )
    assert gone(follow(write(tmp_path, f"{TOP}{code}\n{LOOP}"), 1)["notes"])


def heed_signals():
    """A job in the background, or under nohup, starts with these ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_after_a_signal_nothing_is_left(number, tmp_path, until, gone):
    code = "open('log', 'w')\nos.system('setsid sleep 9876 &')\nos.system('sleep 99')\n"
    write(tmp_path, TOP + code)
    (scratch := tmp_path / "t").mkdir()
    command = psutil.Popen(
        [sys.executable, "-m", "stepbench", "watch", "train.py"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=heed_signals,
    )

    def sleeping():
        return sum(each.name() == "sleep" for each in command.children(recursive=True)) == 2

    until(lambda: list(scratch.glob("sb-*/*/files/**/log")))
    until(sleeping)
    family = command.children(recursive=True)
    command.send_signal(number)
    assert "stored" not in command.communicate(timeout=60)[1]
    if number == signal.SIGKILL:
        until(lambda: all(gone(each.pid) for each in family))
    assert all(gone(each.pid) for each in family)
    assert list(scratch.glob("sb-*")) == []


def test_the_next_start_removes_what_a_killed_one_left(tmp_path, monkeypatch, until):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    live, dead = temporary.Folder(), temporary.Folder()
    (users := tmp_path / "sb-notes").mkdir()
    os.makedirs(f"{dead.path}/t")
    os.symlink(users, f"{dead.path}/t/link")
    (users / "kept").touch()
    left = subprocess.Popen(["sleep", "99"], env=os.environ | {"TMPDIR": f"{dead.path}/t"})
    dead._lock.close()  # as its owner's death does
    new = temporary.Folder()
    assert left.wait(30) == -signal.SIGKILL
    assert set(map(str, tmp_path.iterdir())) == {live.path, new.path, str(users)}
    assert (users / "kept").exists()


def test_a_call_on_an_empty_path_fails_as_it_would_anyway(tmp_path):
    """CUDA's driver unlinks an abstract socket's empty path, and gives up on any other error."""
    calls = """
import ctypes
libc, notes = ctypes.CDLL(None, use_errno=True), []
for name, *args in [
    ("unlink", b""), ("unlinkat", -100, b"", 0), ("rmdir", b""), ("chmod", b"", 0o700),
    ("mkdir", b"", 0o700), ("open", b"", 65), ("rename", b"", b""), ("truncate", b"", 0),
]:
    notes.append((getattr(libc, name)(*args), ctypes.get_errno()))
notes.append((libc.fchownat(-100, b"", 1, 1, 0x1000), ctypes.get_errno()))  # AT_EMPTY_PATH
"""
    found = follow(write(tmp_path, TOP + calls + LOOP), 2)
    assert found["notes"] == [(-1, errno.ENOENT)] * 8 + [(-1, errno.EACCES)]
    assert found["script"]["refused"] == ["."]


def test_a_script_that_has_lost_its_gpu_is_not_timed_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)  # Lightning sets it.
    script = write(tmp_path, f"{TOP}torch.cuda.device_count = lambda: 1\n{LOOP}")
    assert follow(script, 2)["script"]["trains"]  # Its GPU does not work outside either.
    monkeypatch.setattr(machine, "device", lambda name="auto": "cuda:0")
    with pytest.raises(sb.MeasurementError, match="does not start in a confined process"):
        follow(script, 2)
