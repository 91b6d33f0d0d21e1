"""What only real hardware can show."""

import time
from functools import partial

import pytest
import torch
from pytest import approx

import stepbench as sb
from stepbench import names
from stepbench.cli import doctor
from stepbench.results.case_stats import derived
from stepbench.timing import census
from stepbench.workloads import checks, cnn, scaling, sgd, transformer
from stepbench.workloads.ani import aev, read_molecules, training
from stepbench.workloads.ode import NNODE, solve
from stepbench.workloads.ode import training as ode
from stepbench.workloads.ode.problems import PROBLEMS
from updates import UPDATES

DEVICE = torch.accelerator.current_accelerator(check_available=True)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE is None, reason="needs a GPU")]


def test_a_step_is_waited_for_even_when_this_process_uses_the_gpu():
    torch.ones(1, device=DEVICE)

    def build():
        a = torch.randn(4096, 4096, device=DEVICE)

        def step():
            with sb.phase("one"):
                a @ a
            with sb.phase("three"):
                a @ a @ a @ a

        return step

    result = sb.measure(build, 1)
    assert result.devices[0].startswith(DEVICE.type)
    assert result.phases["three"] / result.phases["one"] == approx(3, rel=0.3)
    assert result.flops / result.median < 1e15  # Unwaited, the launches alone would exceed it.
    assert result.peak_memory >= 2 * 4 * 4096**2


def test_every_precision_runs_or_is_unsupported():
    grid = {"model": "resnet18", "mode": names.MODES, "precision": names.PRECISIONS.keys()}
    rows = sb.sweep(cnn.build, grid | {"batch": 2, "size": 64}, seconds=0.1)
    assert set(rows.status) <= {"ok", "unsupported"}, rows.reason.dropna().tolist()
    assert (rows.status[rows.precision.isin(["fp32", "fp16"])] == "ok").all()
    assert rows.device.str.startswith(DEVICE.type).all()


def test_compare_checks_and_times_on_the_device():
    build = partial(sgd.whole_step, device=DEVICE.type, model="resnet18", batch=8, size=64)
    result = sb.compare(partial(build, UPDATES["temporaries"]), partial(build, UPDATES["fused"]), 1)
    assert result.same_results, result.check
    assert result.details["sides"]["candidate"]["device"].startswith(DEVICE.type)


def test_running_out_of_device_memory_is_a_row():
    rows = sb.sweep(lambda: torch.empty(2**42, device=DEVICE).zero_, {})
    assert list(rows.status) == ["oom"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_fused_aev_matches_the_reference_or_is_unsupported(dtype):
    data = read_molecules(limit=300)
    if DEVICE.type != "cuda":
        with pytest.raises(sb.Unsupported):
            aev(data.species, torch.tensor(data.coordinates, device=DEVICE))
        return
    found = []
    for backend in ("reference", "fused"):
        x = torch.tensor(data.coordinates, dtype=dtype, device=DEVICE, requires_grad=True)
        value = aev(data.species, x, backend)
        (pulled,) = torch.autograd.grad(value.sin().sum(), x, create_graph=True)
        found.append([value, pulled, *torch.autograd.grad(pulled.sin().sum(), x)])
    for theirs, ours in zip(*found, strict=True):
        assert (ours - theirs).norm() < 1000 * torch.finfo(dtype).eps * theirs.norm()


def test_the_ode_solvers_run_on_the_device():
    problem, options = PROBLEMS["rational"], {"device": DEVICE, "precision": "fp32"}
    times, truth = problem.truth()
    solution = solve(*problem[:3], 1e-4, **options)
    assert solution.converged
    for found in (solution, NNODE(*problem[:3], **options).fit("lm", 30)):
        assert found(times).device.type == DEVICE.type
        assert found(times).detach().cpu().numpy() == approx(truth, abs=1e-3)


cuda = pytest.mark.skipif(DEVICE is None or DEVICE.type != "cuda", reason="needs CUDA or ROCm")
two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
SMALL = {"model": "resnet18", "batch": 8, "size": 64}


def test_doctor_finds_nothing_wrong():
    assert [str(line) for line in doctor.examine() if not line.ok] == []


@cuda
def test_the_profiler_tells_a_busy_device_from_an_idle_one():
    def idle():
        x = torch.ones(1, device="cuda")
        return lambda: (x.add_(1), time.sleep(0.005))

    assert sb.profile(checks.products, params={"device": "cuda"}).busy_share > 0.85
    assert sb.profile(idle).busy_share < 0.1


@cuda
@pytest.mark.parametrize(("atoms", "side"), [(10_000, 46.4), (600, 2.0)], ids=["large", "dense"])
def test_the_fused_aev_of_a_cluster_matches_the_cpus(atoms, side):
    species, x = torch.randint(4, (1, atoms)), side * torch.rand(1, atoms, 3, dtype=torch.float64)
    given, found = (x, torch.randn(1, atoms, 384).double(), torch.randn_like(x)), []
    for device in ("cpu", "cuda"):
        x, g, v = (each.to(device, copy=True).requires_grad_() for each in given)
        value = aev(species, x)
        (pulled,) = torch.autograd.grad(value, x, g, create_graph=True)
        found.append([value, pulled, *torch.autograd.grad(pulled, (g, x), v)])
    for right, ours in zip(*found, strict=True):
        assert (ours.cpu() - right).norm() < 1e-10 * right.norm()


@cuda
@pytest.mark.parametrize(
    ("kind", "x", "words"),
    [(1, 0.0, "coincide"), (1, torch.inf, "infinite"), (6, 1.0, "species 6")],
)
def test_the_gpus_search_refuses_faulty_atoms(kind, x, words):
    with pytest.raises(sb.InputError, match=words):
        aev([[0, kind]], torch.tensor([[[0, 0, 0], [x, 0, 0]]], device="cuda"))


@cuda
def test_a_force_step_never_waits_for_the_gpu():
    step = training.step(read_molecules(limit=300), device="cuda")
    first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [step() for _ in range(5)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < first


def forces(**options):
    return partial(training.step, read_molecules(limit=300), backward="inputs", **options)


@cuda
@pytest.mark.parametrize("name", ["forces", "ode", "decode"])
def test_a_cuda_graph_is_confirmed_against_the_eager_step(name):
    build = {
        "forces": forces(),
        "ode": ode.step,
        "decode": partial(transformer.build, "tiny", "decode", "fp16", 1, 64),
    }[name]
    result = sb.compare(partial(build, device="cuda"), partial(build, device="cuda", graph=True), 1)
    assert result.same_results, result.check
    assert name == "decode" or "updates agree" in result.check


@cuda
def test_a_capture_that_fails_is_one_row():
    grid = {"backend": ["reference", "fused"], "graph": True, "device": "cuda"}
    rows = sb.sweep(forces(), grid, seconds=0.1)
    assert list(rows.status) == ["error", "ok"], rows.reason.tolist()
    assert "could not be captured" in rows.reason[0]


@cuda
def test_nvml_gives_a_plausible_power():
    result = sb.measure(checks.products, 2, params={"device": "cuda"})
    joules = derived(result.details).get("step_joules")
    if joules is None:
        pytest.skip("NVML has no energy counter for this card")
    assert 10 < joules / result.mean < 1500


@cuda
def test_more_workers_than_gpus_are_unsupported():
    rows = sb.sweep(cnn.build, SMALL | {"workers": torch.cuda.device_count() + 1})
    assert list(rows.status) == ["unsupported"]


@two
@pytest.mark.parametrize("build", [cnn.build, scaling.data_parallel])
def test_two_gpus_do_twice_the_work(build):
    rows = sb.sweep(build, SMALL | {"workers": [1, 2]}, seconds=0.3)
    assert list(rows.status) == ["ok", "ok"], rows.reason.tolist()
    assert rows.flops[1] == approx(2 * rows.flops[0], rel=0.02)
    assert list(rows.throughput * rows.median_s) == approx([8, 16])


SCRIPT = """
import os, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(8, 1).to(device)
if "RANK" in os.environ:
    torch.distributed.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x in torch.utils.data.DataLoader(torch.randn(40_000, 8), 4, num_workers=1, pin_memory=True):
    optimizer.zero_grad()
    model(x.to(device)).square().mean().backward()
    optimizer.step()
"""


@cuda
@pytest.mark.parametrize("launcher", [[], ["torchrun", "--nproc-per-node=1"]], ids=["one", "nccl"])
def test_a_confined_script_gets_the_gpu_and_is_refused_nothing(launcher, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = sb.measure(sb.script(*launcher, "train.py", cwd=tmp_path, unguarded=True), 0.2)
    assert result.devices[0].startswith("cuda")
    assert result.details["script"]["refused"] == []
    assert result.throughput * result.loop == approx(4, rel=0.05)


@cuda
def test_the_gpus_attention_kernels_are_counted_with_their_window():
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def sees(b, h, q, k):
        return (q >= k) & (q - k < 128)

    table, at = torch.nn.Embedding(4, 64, device="cuda").half(), torch.arange(1024, device="cuda")
    blocks, mask = create_block_mask(sees, 1, 1, 1024, 1024), sees(0, 0, at[:, None], at)

    def keys(attend):
        found = census.take(lambda: attend(*[table(at[None] % 4)[:, None]] * 3).sum().backward())
        return found["model_flops"] / (12 * 64 * 1024), found["notes"]

    attend = torch.nn.functional.scaled_dot_product_attention
    assert keys(partial(attend, is_causal=True)) == (1024, [])
    assert keys(partial(attend, attn_mask=mask)) == (128, [])
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert keys(partial(attend, attn_mask=mask)) == (128, [])
    assert keys(partial(torch.compile(flex_attention), block_mask=blocks)) == (128, [])


@cuda
@pytest.mark.parametrize(("precision", "fast"), [("highest", False), ("medium", True)])
def test_the_callers_matmul_precision_sets_the_rate_and_its_ceiling(precision, fast):
    torch.set_float32_matmul_precision(precision)

    def build():
        a = torch.randn(4096, 4096, device="cuda")
        return lambda: a @ a

    result = sb.measure(build, 0.2)
    assert result.details["tf32"] == (fast and torch.cuda.get_device_capability() >= (8, 0))
    assert 0.3 < result.flops / min(result.samples) / result.details["matmul_flops_per_s"] < 2
