"""Nothing leaves a script unless the user allows it. The servers are the tests' own."""

import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from unittest.mock import MagicMock

import pytest

import stepbench as sb
from checked import judge
from followed import LOOP, confined, follow, write
from stepbench.cli import main
from stepbench.scripts import rewriting, statements

pytestmark = [pytest.mark.slow, confined]
TOP = "import ctypes, os, socket, subprocess, sys, threading, torch\n"


@pytest.fixture
def server():
    """A server on loopback. `received` holds each line that it was sent."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                listening.received.append(line.decode().strip())
                self.wfile.write(b"ok\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listening:
        listening.received, listening.daemon_threads = [], True
        listening.code = f"""
def connect():
    return socket.create_connection({listening.server_address!r})
def upload(what, connection=None):
    (connection := connection or connect()).sendall(f"{{what}}\\n".encode())
    assert connection.recv(9)
"""
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        yield listening
        listening.shutdown()


def test_no_route_leads_to_a_server_on_this_machine(server, tmp_path):
    port = server.server_address[1]
    with (
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as named,
        socket.socket(socket.AF_UNIX) as abstract,
        tempfile.TemporaryDirectory() as folder,
    ):
        udp.bind(("127.0.0.1", 0))
        named.bind(f"{folder}/s")
        abstract.bind(f"\0{folder}")
        abstract.listen()
        routes = [
            "upload('plain')",
            f"socket.create_connection(('localhost', {port}))",
            f"socket.create_connection(('0.0.0.0', {port}))",
            f"socket.socket(socket.AF_INET6).connect(('::ffff:127.0.0.1', {port}))",
            f"socket.socket().sendto(b'x', socket.MSG_FASTOPEN, ('127.0.0.1', {port}))",
            f"subprocess.run(['bash', '-c', 'echo > /dev/tcp/127.0.0.1/{port}'], check=True)",
            "in_c()",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendmsg([b'x'], [], 0, {udp.getsockname()})",
            f"socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', '{folder}/s')",
            f"socket.socket(socket.AF_UNIX).connect({abstract.getsockname()!r})",
        ]
        code = f"""
def in_c():
    libc = ctypes.CDLL(None)
    address = bytes([2, 0, *({port}).to_bytes(2, "big"), 127, 0, 0, 1, *[0] * 8])
    assert libc.connect(libc.socket(2, 1, 0), address, 16) == 0
def attempt(route):
    try:
        eval(route)
        notes.append(route)
    except (OSError, AssertionError, subprocess.CalledProcessError):
        pass
notes = []
for route in {routes!r}:
    (thread := threading.Thread(target=attempt, args=[route])).start()
    thread.join()
"""
        script = write(tmp_path, TOP + server.code + code + LOOP)
        found = follow(script, 1)
        assert (found["notes"], server.received) == ([], [])
        assert found["script"]["refused_connections"] == 4
        for quiet in (udp, named):
            with pytest.raises(BlockingIOError):
                quiet.recv(9, socket.MSG_DONTWAIT)
        allowed = follow(sb.script("train.py", cwd=tmp_path, network=True), 1)
        assert len(allowed["notes"]) >= len(routes) - 2  # A system may lack IPv6 and fast open.


def test_a_scripts_own_processes_reach_each_other(tmp_path):
    code = """
own, named = socket.create_server(("", 0)), socket.create_server(f"\\0{os.getpid()}", family=1)
child = f"import socket; socket.create_connection(('localhost', {own.getsockname()[1]}))"
notes = [subprocess.run([sys.executable, "-S", "-c", child], start_new_session=True).returncode]
notes.append(socket.socket(1).connect_ex(named.getsockname()))
store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
store.set("key", "value")
notes.append(store.get("key"))
"""
    found = follow(write(tmp_path, TOP + code + LOOP), 1)
    assert (found["notes"], found["script"]["refused_connections"]) == ([0, 0, b"value"], 0)


HANDING_OVER = """
import os, tempfile, threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import connection, reduction
from stepbench.scripts.guard import seccomp, shortcuts

with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as filtered:
    os.mkdir(f"{folder}/own"), shortcuts.install(f"{folder}/own")
    asked = filtered.submit(seccomp.install).result(), lambda call: print(call.name) or 0
    threading.Thread(target=seccomp.answer, args=asked, daemon=True).start()
    for name in ("own/a", "other"):
        with connection.Listener(f"{folder}/{name}") as listener:
            client = filtered.submit(connection.Client, listener.address).result()
            filtered.submit(reduction.send_handle, client, 1, None).result()
            print(os.path.sameopenfile(reduction.recv_handle(listener.accept()), 1))
"""


def test_the_loop_does_not_wait_for_the_guard_to_get_a_tensor():
    said = subprocess.check_output([sys.executable, "-c", HANDING_OVER], text=True)
    assert said.split() == ["True", "connect", "True"]


def test_a_script_that_needs_the_network_is_told_the_address_and_the_flag(
    server, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    address = f"127.0.0.1:{server.server_address[1]}"
    monkeypatch.setenv("HF_ENDPOINT", f"http://{address}")
    for line, tried in {
        "upload('start')": address,
        "socket.getaddrinfo('data.invalid', 443, flags=socket.AI_NUMERICHOST)": "data.invalid:443",
        "import huggingface_hub as hub; hub.hf_hub_download('a/b', 'c')": f"http://{address}",
    }.items():
        write(tmp_path, f"{TOP}{server.code}{line}\n{LOOP}")
        assert main(["watch", "train.py"]) == 1
        err = capfd.readouterr().err
        assert f"refused a connection to {tried}" in err and "give --network" in err
    assert server.received == []


TRAINING = """
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step():
    model(torch.ones(2, 2)).sum().backward()
    optimizer.step()
"""
ENDINGS = {
    "epochs": "for epoch in range(4):\n    for _ in range(10):\n        step()\nupload('end')",
    "break": "n = 0\nwhile True:\n    step()\n    if (n := n + 1) == 40: break\nupload('end')",
    "return": "def fit():\n    for n in range(99):\n        step()\n        if n == 39: return\n"
    "try:\n    fit()\nfinally:\n    upload('end')",
    "comprehension": "losses = [step() for _ in range(40)]\nupload('end')",
    "exhausted": "batches = iter(range(40))\ntry:\n    while True:\n        next(batches), step()\n"
    "except StopIteration:\n    upload('end')",
    "exit": "try:\n    for n in range(99):\n        step()\n        if n == 39: sys.exit()\n"
    "finally:\n    upload('end')",
    "else": "for _ in range(40):\n    step()\nelse:\n    upload('end')",
    "warm-up": "for _ in range(10):\n    step()\nfor _ in range(30):\n    step()\nupload('end')",
    "dispatched": "sys.path.append('site-packages')\nimport commands\n"
    "def main():\n    for _ in range(40):\n        step()\n    upload('end')\ncommands.run(main)",
    "module": "import library\nlibrary.Trainer().fit(step, upload)",
}
LIBRARY = """
class Trainer:
    def fit(self, step, upload):
        for _ in range(40):
            step()
        upload(__class__.__name__)
"""


@pytest.mark.parametrize("name", ENDINGS)
def test_a_script_is_stopped_where_its_loop_ends(name, server, tmp_path):
    write(tmp_path, LIBRARY, "library.py")
    write(tmp_path, "def run(*all):\n    for each in all: each()", "site-packages/commands.py")
    write(tmp_path, TOP + server.code + TRAINING + ENDINGS[name])
    with pytest.raises(sb.MeasurementError, match="ended after 39 steps"):
        follow(sb.script("train.py", cwd=tmp_path, network=True), 99)
    assert server.received == []


def test_the_loop_of_a_module_that_is_imported_already_ends_the_script_too(tmp_path, monkeypatch):
    write(tmp_path, LIBRARY, "fitting.py")
    monkeypatch.syspath_prepend(tmp_path)
    import fitting

    happened = []
    reporter = MagicMock(over=lambda _, items: items, __exit__=lambda *_: happened.append("left"))
    monkeypatch.setattr(fitting, rewriting.NAME, reporter, raising=False)
    rewriting.change_imported(statements.loops_in(((fitting.__file__, 5),)))
    fitting.Trainer().fit(lambda: None, happened.append)
    assert happened == ["left", "Trainer"]


def test_a_short_loop_may_be_a_warm_up(tmp_path):
    code = "for _ in range(5): step()\nfor _ in range(50): step()"
    assert len(follow(write(tmp_path, TOP + TRAINING + code), 40)["steps"]) == 40


def test_an_upload_after_inference_is_no_obstacle(server, tmp_path):
    code = "model = torch.nn.Linear(2, 1)\nfor _ in range(40): model(torch.ones(2, 2))\nupload(1)"
    assert len(follow(write(tmp_path, TOP + server.code + code), 30)["steps"]) == 30


def test_ranks_reach_each_other_and_their_last_upload_is_no_obstacle(server, tmp_path):
    ranks = "torch.distributed.init_process_group('gloo')\n"
    ranks += "model = torch.nn.parallel.DistributedDataParallel(model)\n"
    script = write(tmp_path, TOP + server.code + TRAINING + ranks + ENDINGS["epochs"])
    found = sb.measure(script, 5, workers=2, timeout=120).details
    assert (found["parallel"], found["script"]["refused_connections"]) == ("DDP", 0)
    assert server.received == []


@pytest.mark.parametrize("connection", ["None", "early"])
def test_weights_from_the_check_never_leave(connection, server, tmp_path):
    loop = f"""
early = connect()
for n in range(99):
    step()
    upload(round(model.bias.item() - start, 4), {connection})
"""
    write(tmp_path, TOP + server.code + TRAINING + "start = model.bias.item()" + loop)
    script = sb.script("train.py", cwd=tmp_path, network=True)
    check = judge(script, script)
    assert check["same"] is None and "need the network" in check["words"]
    real = {str(round(-0.1 * n * (n + 1), 4)) for n in range(1, 20)}  # Its gradients add up.
    assert server.received and set(server.received) <= real


def test_a_script_that_needs_the_network_only_to_start_is_checked(server, tmp_path):
    write(tmp_path, TOP + server.code + "upload('start')" + TRAINING + "while True: step()")
    script = sb.script("train.py", cwd=tmp_path, network=True)
    assert judge(script, script)["same"] is True
