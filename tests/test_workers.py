"""Several workers, for real on gloo: their gradients, their clock, and their failures."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from pytest import approx

import stepbench as sb
from stepbench.jobs import launcher, remote
from stepbench.processes import packing, parallel
from stepbench.processes.worker import Worker
from stepbench.results.case_stats import derived
from stepbench.timing import replicas


def network():
    torch.manual_seed(1)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def learner(folder, batch=3, device="cpu", wrap=sb.replicate):
    """Leaves its data and its first gradients in `folder`."""
    x, rank = torch.randn(batch, 4), dist.get_rank()
    model, note = wrap(network()), Path(folder, f"{rank}.json")

    def step():
        model.zero_grad()
        model(x).square().mean().backward()
        if not note.exists():
            note.write_text(json.dumps([x.tolist(), [p.grad.tolist() for p in model.parameters()]]))

    return step


def test_three_workers_give_the_gradients_of_one_on_the_joined_batch(tmp_path):
    result = sb.measure(learner, 0.1, params={"folder": str(tmp_path)}, workers=3)
    notes = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json"))]
    joined, model = torch.tensor([row for x, _ in notes for row in x]), network()
    assert len(joined.unique(dim=0)) == 9
    model(joined).square().mean().backward()
    for _, gradients in notes:
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            torch.testing.assert_close(torch.tensor(gradient), parameter.grad)
    assert result.flops == 9 * 2 * (2 * 4 * 8 + 3 * 8)  # The input needs no gradient.
    assert (result.details["items"], result.details["parallel"]) == (9, "DDP")


def test_training_without_replicate_is_refused(tmp_path):
    with pytest.raises(sb.MeasurementError, match=r"sb\.replicate\(model\)"):
        sb.measure(lambda: learner(tmp_path, wrap=lambda model: model), 0.1, workers=2)


@pytest.mark.slow
def test_a_workload_may_share_its_gradients_by_hand():
    def build():
        model = network()

        def step():
            model(torch.ones(4)).sum().backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad.zero_())

        return step

    found = sb.measure(build, 0.1, workers=2).details
    assert (found["parallel"], found["collectives"], found["probe"]) == ("collectives", 4, None)


@pytest.mark.slow
def test_a_step_is_the_slowest_ranks_and_all_take_as_many(tmp_path):
    def build(device="cpu"):
        rank, x = dist.get_rank(), torch.ones(1)

        def step():
            with sb.phase("rest"):
                time.sleep(0.03 * rank)
            with open(tmp_path / str(rank), "a") as log:
                log.write("." if not replicas._apart else "")
            return x + 1

        return step

    (row,) = sb.sweep(build, {"workers": 2}, tmp_path / "run", 0.2).itertuples()
    assert min(row.samples) >= 0.03  # A sleep is never shorter.
    assert (tmp_path / "0").read_text() == (tmp_path / "1").read_text() != ""
    assert (row.workers, row.parallel, len(row.rank_memory)) == (2, "independent", 2)


def test_efficiency_and_communication_come_from_paired_steps():
    probe = {"together": [10, 20, 40], "apart": [9, 18, 36], "alone": [8, 16, 32]}
    found = derived({"probe": probe})
    assert (found["efficiency"], found["communication_s"]) == (approx(0.8), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "error", "rank 1: .*signal 11"),
        (lambda: torch.empty(2**50), "oom", "rank 1: "),
        (lambda: 1 / 0, "error", "rank 1: ZeroDivisionError"),
        (lambda: time.sleep(600), "timeout", "rank 1 hangs at .*; not finished"),
    ],
)
def test_a_failing_rank_costs_its_case_and_leaves_no_process(
    tmp_path, until, gone, fault, status, reason
):
    def build():
        (tmp_path / str(os.getpid())).touch()
        dist.barrier()
        return fault if dist.get_rank() else lambda: None

    with pytest.raises(sb.MeasurementError, match=reason) as caught:
        sb.measure(build, 0.1, workers=2, timeout=8 if status == "timeout" else 120)
    assert caught.value.status == status
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 2
    until(lambda: all(map(gone, pids)), 10)


def test_the_cause_is_told_and_not_its_echo():
    reasons = ["the process exited with code 75", "DistBackendError: NCCL error"]
    cause = parallel.cause([{"status": "error", "reason": reason} for reason in reasons], [])
    assert cause["reason"].startswith("rank 1: DistBackendError")


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])  # Once a GPU's driver is open, it spawns.
def test_a_local_run_listens_on_loopback_only(tmp_path, start):
    def build():
        family = psutil.Process(), psutil.Process().parent()
        sockets = [each for process in family for each in process.net_connections()]
        addresses = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
        (tmp_path / f"listens{dist.get_rank()}").write_text(" ".join(addresses))
        return lambda: None

    with Worker() as worker:
        if start == "spawn":
            worker.call(
                exec, "import stepbench.processes.server as s; s.can_fork = bool", {}, timeout=9
            )
        worker._ranks = parallel.Ranks(2, worker.scratch)
        worker.call(*worker._ranks.start, timeout=120)
        case = worker.call(remote.ranks.run, packing.pack(build, {}), 0.05, "cpu", 2, timeout=120)
    assert len(case["ranks"]) == 2
    heard = {ip for path in tmp_path.glob("listens*") for ip in path.read_text().split()}
    assert heard and heard <= {"127.0.0.1", "::1"}


@pytest.mark.slow
def test_two_launchers_join_and_outlive_a_failed_case(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, torch, stepbench as sb\n"
        "def build(broken, device='cpu'):\n"
        "    if broken and os.environ['RANK'] == '1':\n"
        "        os._exit(3)\n"
        "    model = sb.replicate(torch.nn.Linear(2, 2))\n"
        "    return lambda: model(torch.ones(2)).sum().backward()\n"
        "sb.sweep(build, {'broken': [True, False], 'workers': 2}, 'out' + os.environ['RANK'], 0.1)"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": launcher.LOOPBACK, "OMP_NUM_THREADS": "1"}
    nodes = [
        subprocess.Popen([*command, f"--node-rank={n}", "job.py"], cwd=tmp_path, env=variables)
        for n in range(2)
    ]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    rows = sb.load(tmp_path / "out0").set_index("broken")
    cause = rows.reason[True].partition("; its last output")[0]  # torch 2.9's gloo prints a line.
    assert cause == "rank 1: the process exited with code 3"
    assert (rows.status[False], rows.workers[False], rows.parallel[False]) == ("ok", 2, "DDP")
    assert not (tmp_path / "out1").exists()


@pytest.mark.parametrize("workers", [0, 65, 1.5, "2"])
def test_a_bad_number_of_workers(workers):
    with pytest.raises(sb.InputError, match="workers"):
        sb.measure(lambda: lambda: None, workers=workers)
