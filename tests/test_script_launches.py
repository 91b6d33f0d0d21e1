"""How often a script is started, as a server of the test's own counts it."""

import socket
import threading

import pytest

import stepbench as sb
from followed import write
from stepbench.cli import main
from stepbench.experiments import live_sides, measuring, rounds
from stepbench.processes.worker import Worker

pytestmark = pytest.mark.slow
TRAIN = """\
import socket, sys, time, torch
def tell(word):
    with socket.create_connection(("127.0.0.1", {port})) as line:
        line.send(word.encode()), line.recv(1)
tell("start")
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for epoch in range(9):
    for _ in range(10**5):
        time.sleep(0.002)
        optimizer.zero_grad(), model(torch.ones(2, 3)).sum().backward(), optimizer.step()
    if "--upload" in sys.argv:
        tell("upload")
"""


@pytest.fixture
def told(tmp_path, monkeypatch):
    """What the script has told. Every start counts as a slow one."""
    heard = []

    def serve():
        while True:
            with server.accept()[0] as line:
                if not (word := line.recv(99).decode()):
                    return
                heard.append(word)

    with socket.create_server(("127.0.0.1", 0)) as server:
        (thread := threading.Thread(target=serve)).start()
        write(tmp_path, TRAIN.format(port=server.getsockname()[1]))
        monkeypatch.chdir(tmp_path)
        for module in (measuring, live_sides):
            monkeypatch.setattr(module, "SLOW_BUILD_S", 0)
        monkeypatch.setattr(rounds, "BUILDING_S", 0)
        yield heard
        socket.create_connection(server.getsockname()).close()
        thread.join()


def test_watch_starts_a_script_twice_for_its_epoch_its_lines_and_its_findings(told, capfd):
    assert main(["watch", "--network", "--seconds=0.3", "train.py"]) == 0
    out = capfd.readouterr().out
    assert out.startswith("An epoch takes ") and "100,000 steps of" in out
    assert "The whole loop of 9 epochs" in out and "The line train.py:10" in out
    assert told == ["start"] * 2


def test_a_model_that_has_skipped_steps_is_never_uploaded(told):
    found = sb.measure(sb.script("train.py", "--upload", network=True), 0.1)
    assert found.epoch_s is None and "upload" not in told
    assert "fails when steps are skipped" in found.details["course"]["no_epoch"]


def test_slow_sides_start_together_for_few_rounds(told, monkeypatch):
    alone, call = [], Worker.call

    def noting(self, function, *args, timeout):
        before = len(told)
        answer = call(self, function, *args, timeout=timeout)
        if function != "stepbench.processes.child:adopt":  # Its twin may be starting by then.
            alone.extend(range(before, len(told)))
        return answer

    monkeypatch.setattr(Worker, "call", noting)
    monkeypatch.setattr(rounds.Taken, "even", property(lambda trial: bool(trial.plain)))
    sides = (sb.script("train.py", flag, network=True) for flag in ("-a", "-b"))
    found = sb.compare(*sides, 0.01, steps=20, progress=False)
    assert (found.unit, found.same_results, len(found.details["rounds"])) == ("epoch", True, 3)
    # Each starts to find the step, for the check, for the first pass and for the rounds.
    assert len(told) == 2 * (1 + 1 + 1 + 3)
    assert alone == [0, 1]  # Only the first starts show that they are slow.
