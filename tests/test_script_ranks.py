"""Scripts as people launch them, for real on gloo: torchrun, accelerate and Lightning."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import psutil
import pytest
from pytest import approx

import stepbench as sb
from checked import judge
from followed import SCRIPTS, confined, contents, write
from stepbench.checking import later
from stepbench.cli import main
from stepbench.processes.packing import prepared
from stepbench.profiling import stragglers
from stepbench.scripts import from_command_line

pytestmark = confined
RANKED = shlex.quote(str(SCRIPTS / "ranked.py"))
TWO = f"torchrun --nproc-per-node 2 {RANKED}"


@cache
def job(*args):
    return prepared(sb.script(SCRIPTS / "ranked.py", *args), {}, 120, workers=2)


def watched(capsys, line):
    assert main(["watch", "--json", "--seconds", "0.5", "--timeout", "120", line]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sharing", "fault", "phase"), [("fsdp", "loop", "other"), ("all_reduce", "data", "data")]
)
def test_watch_gives_each_rank_and_names_the_slow_one(
    sharing, fault, phase, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    found = watched(capsys, f"{TWO} --sharing {sharing} --fault {fault}")
    assert (found["samples"], found["steps_per_epoch"], found["straggler"]) == (16, 200, 1)
    assert found["throughput"] == approx(16 / found["step_s"])
    assert f"in the phase {phase} at" in found["findings"][0]
    assert f"# in the {fault}" in found["findings"][0]
    quick, slow = found["ranks"]
    assert slow["phases"][phase] > quick["phases"][phase]
    assert quick["communication_s"] > slow["communication_s"]
    assert found["step_s"] >= 0.05  # A sleep is never shorter.
    assert found["script"]["redirected"] == ["progress.pt"] and not list(tmp_path.iterdir())


def test_only_a_clear_and_large_excess_makes_a_straggler():
    even = np.random.default_rng(0).normal(10, 0.3, (4, 40))
    assert stragglers._slowest(even, 0.8) is None
    slow = even + np.array([[0], [0], [2], [0]])
    rank, typical, excess = stragglers._slowest(slow, 0.8)
    assert (rank, excess) == (2, approx(2, abs=0.15)) and typical != 2
    even[1, 7] += 100  # one stall, as when the system runs something else
    assert stragglers._slowest(even, 0.8) is None
    slow[1, 7] += 100
    assert stragglers._slowest(slow, 0.8)[::2] == (2, approx(2, abs=0.15))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("args", "same", "words"),
    [
        ("--sharing fsdp", True, "gradients agree"),
        ("--sharing all_reduce", True, "gradients agree"),
        ("--sharing none", False, "gradients differ"),
        ("--fault lr", False, "0.02 in the candidate, for 0.weight on rank 1"),
        ("--sharing fsdp --fault loss", False, "returned values on rank 1 differ by 100%"),
        ("--sharing fsdp --clip 20", False, "on enlarged gradients"),
    ],
)
def test_the_check_covers_every_rank_and_sharded_parameters(args, same, words):
    check = judge(job(), job(*args.split()))
    assert check["same"] is same and words in check["words"]


LATE = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for epoch in range(3):
    for x in torch.utils.data.DataLoader(torch.ones(400, 2), 2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    if not dist.get_rank() or "mistake" not in sys.argv:
        optimizer.param_groups[0]["lr"] /= 2
"""


@pytest.mark.slow
def test_a_mistake_of_one_rank_at_the_end_of_an_epoch(tmp_path):
    write(tmp_path, LATE)
    line = "python -m torch.distributed.run --nproc_per_node=2 train.py"
    sides = (from_command_line(line + more, cwd=tmp_path) for more in ("", " mistake"))
    found = sb.compare(*sides, 0.5, steps=20, progress=False)
    assert found.verdict == "different-results" and found.check.endswith("(on rank 1)")


@pytest.mark.slow
def test_one_rank_and_two_are_compared_by_the_epoch():
    one = from_command_line(f"torchrun --nproc-per-node 1 {RANKED}")
    found = sb.compare(one, from_command_line(TWO), 0.5, steps=20, progress=False)
    assert (found.unit, found.lengths("epoch"), found.same_results) == ("epoch", (400, 200), None)
    assert "1 and 2 ranks" in found.check and "in each of 2 ranks" in repr(found)
    assert "Samples in the epoch" not in repr(found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("hang", r"rank 1 hangs at \S*ranked.py:\d+, and the others wait for it; not finished"),
        ("exit", "rank 1: the process exited with code 7"),
        ("raise", "rank 1: ValueError: a bad batch"),
    ],
)
def test_a_rank_that_dies_or_hangs_is_named_and_none_is_left(fault, reason):
    ready, family = job("--fault", fault), psutil.Process().children
    before = set(family(recursive=True))
    with pytest.raises(sb.MeasurementError, match=reason):
        sb.measure(ready, 1, timeout=12 if fault == "hang" else 120)
    assert set(family(recursive=True)) <= before


TOP = """
import sys, time, torch, torch.distributed as dist
from torch.utils.data import DataLoader

def train(rank, size):
    dist.init_process_group("gloo", init_method="tcp://127.0.0.1:1", rank=rank, world_size=size)
    net = torch.nn.Linear(2, 1)
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    def update(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
"""
LAUNCHED = """
import os
train(int(os.environ["RANK"]), 2)
"""
IN_A_LAYER = """
    def work(*_):
        time.sleep(0.05)
        if rank:
            time.sleep(0.02)
    net.register_forward_hook(work)
    for epoch in range(99):
        for x in DataLoader(torch.ones(4 * 12 + 1, 2), 4):
            update(x)
        if not rank:
            time.sleep(0.5)
        dist.barrier()
"""


@pytest.mark.slow
def test_a_slow_line_in_a_layer_is_named_beside_another_ranks_evaluation(tmp_path, capsys):
    write(tmp_path, TOP + IN_A_LAYER + LAUNCHED)
    found = watched(capsys, f"torchrun --nproc-per-node 2 {tmp_path}/train.py")
    assert (found["straggler"], found["samples"]) == (1, 8)  # The short batch ends an epoch.
    assert "in the phase forward" in found["findings"][0]
    assert "(time.sleep(0.02))" in found["findings"][0]


@pytest.mark.slow
def test_the_ranks_of_mp_spawn_are_followed_and_its_helpers_are_left_alone(tmp_path):
    loop = "    for x in DataLoader(torch.ones(40_000, 2), 4):\n        update(x)\n"
    spawning = "if __name__ == '__main__':\n    torch.multiprocessing.spawn({}, (2,), 2)\n"
    ranks = write(tmp_path, TOP + loop + spawning.format("train"))
    assert sb.measure(ranks, 0.2, timeout=120).details["items"] == 8
    alone = "    train(0, 1)\n"
    code = (TOP + loop).replace('init_method="tcp://127.0.0.1:1"', "store=dist.HashStore()")
    helped = write(tmp_path, code + spawning.format("print") + alone)
    assert sb.measure(helped, 0.2, timeout=120).details["items"] == 4


UNEVEN = {
    "rank 1: the script ended after 8 steps": """
    for number in range(8 if rank else 10_000):
        update(torch.ones(4, 2))
""",
    "rank 0 has ended its step or its loop, and rank 1 waits for it at train.py": """
    for epoch in range(999):
        with model.join():
            for number in range(30 - rank):
                update(torch.ones(4, 2))
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("reason", UNEVEN)
def test_ranks_that_take_other_steps_are_told_so_without_a_timeout(reason, tmp_path):
    with pytest.raises(sb.MeasurementError, match=reason):
        sb.measure(write(tmp_path, TOP + UNEVEN[reason] + LAUNCHED), 1, workers=2, timeout=200)


@pytest.mark.slow
def test_inference_may_have_a_batch_more_on_one_rank(tmp_path):
    loop = """
    with torch.no_grad():
        for x in DataLoader(torch.ones(4 * (101 - rank), 2), 4):
            net(x)
"""
    write(tmp_path, TOP + loop + LAUNCHED)
    found = sb.measure(sb.script("train.py", cwd=tmp_path, mode="infer"), 1, workers=2, timeout=120)
    assert found.details["items"] == 8


def test_the_first_rank_whose_results_part_is_named():
    def history(wrong_from):
        return later.History(losses=[1.0 + (n >= wrong_from) for n in range(1, 30)], unskipped=29)

    check, sound = {"same": True, "words": "", "steps": 3}, [history(99), history(99)]
    words = later.revised_on_ranks(check, sound, [history(18), history(17)], True, None)["words"]
    assert "until step 17" in words and words.endswith("(on rank 1)")


ACCELERATED = """
import torch
from accelerate import Accelerator
accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), torch.nn.Linear(4, 1)
assert accelerator.mixed_precision == "bf16"
loader = torch.utils.data.DataLoader(torch.ones(6400, 4), 16)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for epoch in range(50):
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
"""
LIT = """
import os, lightning, torch
from lightning.pytorch.utilities import rank_zero_only
assert rank_zero_only.rank == int(os.environ.get("RANK", 0))
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, x, number):
        return self.layer(x).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=50)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(6400, 4), 32))
"""
ACCELERATE = "accelerate launch --multi_gpu --num_processes 2 --mixed_precision bf16"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "launcher", "code"),
    [("accelerate", ACCELERATE, ACCELERATED), ("lightning", "", LIT)],
    ids=["accelerate", "lightning"],
)
def test_a_framework_has_its_ranks_and_an_exact_throughput(package, launcher, code, tmp_path):
    pytest.importorskip(package)
    write(tmp_path, code)
    before = contents(tmp_path)
    found = sb.measure(from_command_line(f"{launcher} train.py", cwd=tmp_path), 0.5, timeout=240)
    assert (found.details["items"], found.steps_per_epoch) == (64, 100)
    assert (len(found.details["ranks"]), found.details["parallel"]) == (2, "DDP")
    assert contents(tmp_path) == before


SPLIT = """
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4))
plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x in torch.utils.data.DataLoader(torch.ones(8000, 4), 8):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.slow
def test_samples_that_the_ranks_work_on_together_are_not_added_up(tmp_path):
    found = sb.measure(write(tmp_path, SPLIT), 0.3, workers=2, timeout=120)
    assert (found.throughput, found.details["parallel"]) == (None, "model parallel")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"torchrun --nnodes 2 {RANKED}", "-m stepbench watch train.py` on each"),
        (f"torchrun --nproc-per-nod3 2 {RANKED}", "unrecognized arguments: --nproc-per-nod3"),
        ("torchrun --nproc-per-node 2 trian.py", "there is no script trian.py"),
        (f"torchrun --nproc-per-node 0 {RANKED}", "at least one process"),
        ("torchrun --no-python echo", "would start echo"),
        ("deepspeed train.py", "use torchrun or accelerate launch"),
    ],
)
def test_a_launchers_line_that_cannot_be_taken(line, words, capsys):
    assert main(["watch", line]) == 2
    assert words in capsys.readouterr().err


# Two network namespaces, joined by a cable, stand for two machines. The second has a server.
MACHINES = """
set -e
unshare -n sleep 600 & other=$!
trap 'kill $other $server' EXIT
until [ "$(readlink /proc/$other/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
there="nsenter -t $other -n"
ip link add cable type veth peer name cable netns $other
ip address add 10.9.0.1/24 dev cable && $there ip address add 10.9.0.2/24 dev cable
for link in lo cable; do ip link set $link up && $there ip link set $link up; done
$there $PYTHON -m http.server 5000 2> served & server=$!
run="$PYTHON -m torch.distributed.run --nnodes 2 --master-addr 10.9.0.1 --master-port 29500"
$there $run --node-rank 1 -m stepbench "$@" > second & second=$!
$run --node-rank 0 -m stepbench "$@"
wait $second
"""
VISITOR = f"""
import runpy, sys, urllib.request
try:
    urllib.request.urlopen("http://10.9.0.2:5000", timeout=5)
except OSError:
    pass
sys.path.insert(0, {str(SCRIPTS)!r})
exec(compile(open(path := {str(SCRIPTS / "ranked.py")!r}).read(), path, "exec"))
"""


def on_two_machines(folder, *words):
    probe = ["unshare", "-rn", "ip", "link", "add", "cable", "type", "veth"]
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))) or subprocess.call(probe):
        pytest.skip("needs network namespaces, and the program ip")
    write(folder, VISITOR)
    environ = {name: v for name, v in os.environ.items() if not name.lower().endswith("_proxy")}
    environ |= {"PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
    command = ["unshare", "-rn", "bash", "-c", MACHINES, "machines", *words]
    return subprocess.run(
        command, cwd=folder, env=environ, capture_output=True, text=True, timeout=400
    )


@pytest.mark.slow
def test_watch_on_two_machines_reaches_the_other_rank_and_no_server(tmp_path):
    done = on_two_machines(
        tmp_path, "watch", "--json", "--seconds", "0.5", "train.py", "--fault=loop"
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert (found["samples"], len(found["ranks"]), found["straggler"]) == (16, 2, 1)
    assert found["script"]["refused_connections"] == 1
    assert (tmp_path / "served").read_text() == (tmp_path / "second").read_text() == ""


@pytest.mark.slow
def test_a_rank_that_hangs_on_another_machine_is_named(tmp_path):
    done = on_two_machines(tmp_path, "watch", "--timeout", "15", "train.py", "--fault=hang")
    assert done.returncode and "rank 1 hangs at" in done.stderr
