"""`measure`, through real worker processes. Only bounds that no noise can break are asserted."""

import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx
from torch.nn.attention import SDPBackend, sdpa_kernel

import stepbench as sb
from stepbench import host
from stepbench.jobs import built
from stepbench.processes import child, packing, server
from stepbench.timing import census, flags
from stepbench.timing.clock import Clock


def test_a_measurement_has_every_field():
    def build(size=64):
        a = torch.randn(size, size)

        def step():
            with sb.phase("<sleep>"):
                time.sleep(0.002)
            with sb.phase("product"):
                return a @ a

        return step

    result = sb.measure(build, 0.1, params={"size": 32})
    assert result.interval[0] <= result.median <= result.interval[1]
    assert list(result.phases) == ["<sleep>", "product", "other"]
    assert sum(result.phases.values()) == approx(result.median)
    assert min(*result.samples, result.first_step) >= 0.002
    assert result.flops == 2 * 32**3
    assert result.devices == ["cpu"]
    assert result.details["matmul_flops_per_s"] > result.flops / result.median
    assert "<sleep>" in repr(result)
    assert "&lt;sleep&gt;" in result._repr_html_()


def test_the_first_step_is_kept_out_of_the_samples():
    def build():
        pauses = [0.7]
        return lambda: time.sleep(pauses.pop() if pauses else 0)

    result = sb.measure(build, 0.02)
    assert result.first_step >= 0.7 > max(result.samples)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_peak_memory_is_the_steps_peak_and_not_the_builds():
    def build():
        torch.ones(400 * 2**20, dtype=torch.uint8)
        kept = torch.ones(50 * 2**20, dtype=torch.uint8)
        return lambda: (kept[0], torch.ones(100 * 2**20, dtype=torch.uint8)[0].item())

    assert sb.measure(build, 0.05).peak_memory / 2**20 == approx(150, abs=15)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_peak_memory_holds_the_weights_of_a_model_that_is_passed_in():
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(6)))
    found = sb.measure(sb.workload(model, torch.ones(1, 2048), mode="infer", device="cpu"), 0.01)
    assert found.peak_memory / 2**20 == approx(96, abs=10)


@pytest.mark.slow
def test_the_attention_back_ends_travel_to_the_worker():
    def build():
        q = torch.ones(1, 2, 8, 16)
        return lambda: torch.nn.functional.scaled_dot_product_attention(q, q, q)

    with sdpa_kernel([SDPBackend.MATH], set_priority=True):
        found, wanted = sb.measure(build, 0.01).details, flags.stored()
    assert found["ops"] > sb.measure(build, 0.01).details["ops"] == 1
    assert found["flags"] == wanted | {"threads": found["flags"]["threads"]}


def test_flags_travel_to_the_worker_and_never_back(monkeypatch):
    def meddler():
        torch.set_default_dtype(torch.float64)
        return lambda: None

    assert sb.measure(meddler, 0.01).details["flags"]["default_dtype"] == "float64"
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        flags = sb.measure(lambda: lambda: None, 0.01).details["flags"]
    finally:
        torch.set_num_threads(threads)
    assert (flags["threads"], flags["cudnn_benchmark"]) == (threads + 1, True)
    assert flags["default_dtype"] == "float32"
    assert torch.get_default_dtype() == torch.float32


def test_the_worker_has_todays_folder_and_variables(monkeypatch, tmp_path):
    sb.measure(lambda: lambda: None, 0.01)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GREETING", "hello")
    sb.measure(lambda: os.mkdir(os.environ["GREETING"]) or (lambda: None), 0.01)
    assert (tmp_path / "hello").is_dir()


def test_an_error_in_the_step_says_where():
    def build():
        return lambda: 1 / 0

    with pytest.raises(sb.MeasurementError, match="ZeroDivisionError") as caught:
        sb.measure(build)
    assert f"line {build.__code__.co_firstlineno + 1}, in <lambda>" in caught.value.__notes__[0]


def test_common_mistakes_name_their_remedy():
    lock = threading.Lock()
    with pytest.raises(sb.MeasurementError, match="lambda: step"):
        sb.measure(lambda: torch.ones(1))
    with pytest.raises(sb.MeasurementError, match="without yield"):
        sb.measure(lambda: lambda: (yield))
    with pytest.raises(sb.InputError, match="create that object inside"):
        sb.measure(lambda: lock.locked)
    for seconds in (0, -1, float("nan"), "2"):
        with pytest.raises(sb.InputError, match="positive number"):
            sb.measure(lambda: print, seconds)


def test_phases_inside_compiled_code_cause_no_break_and_no_second_compilation():
    def build():
        graphs = []

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        def inner(x):
            with sb.phase("inside"):
                return x.sin()

        def step():
            with sb.phase("outside"):
                inner(torch.ones(2))
            assert len(graphs) == 1

        return step

    assert list(sb.measure(build, 0.01).phases) == ["outside", "other"]


def test_times_outlive_a_failure_to_count():
    def step():
        if torch._C._len_torch_dispatch_stack():
            raise MemoryError

    result = sb.measure(lambda: step, 0.01)
    assert (result.flops, result.details["ops"]) == (None, None)
    assert "counting a step failed" in result.cautions[0]


@pytest.mark.parametrize(
    ("capability", "convolves", "tf32"),
    [((8, 0), True, True), ((8, 0), False, False), ((7, 0), True, False)],
)
def test_torchs_default_flags_mean_tf32_only_for_convolutions_on_ampere(
    monkeypatch, capability, convolves, tf32
):
    counted = {"devices": ["cuda:0"], "dtype": "float32", "dtypes": ["float32"], "ops": 1}
    monkeypatch.setattr(census, "take", lambda *_: counted | {"convolves": convolves, "notes": []})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    ran = built.survey(print, Clock(lambda: [SimpleNamespace(name="cuda:0")]))
    built.check_took_effect({"precision": "tf32" if tf32 else "fp32"}, ran)
    with pytest.raises(sb.StepbenchError, match="did not take effect"):
        built.check_took_effect({"precision": "fp32" if tf32 else "tf32"}, ran)


def test_a_function_of_a_built_in_module_travels_by_its_name():
    assert packing.unpack(packing.pack(int, {}))[0] is int


def test_nan_is_a_caution():
    result = sb.measure(lambda: lambda: torch.zeros(1) / 0, 0.01)
    assert "the step returned NaN or infinity" in result.cautions


@dataclass
class Output:
    loss: object


@pytest.mark.parametrize(
    "holding",
    [
        float,
        np.float16,
        lambda x: np.array([[1, x]], complex),
        lambda x: {"parts": ["text", 3, Output(torch.tensor([1, x]))]},
        lambda x: torch.tensor([[0, x]]).to_sparse(),
    ],
)
def test_nan_and_infinity_are_found_wherever_a_result_holds_numbers(holding):
    for value in (1.0, np.inf, np.nan):
        (found,) = built.numbers_in(holding(value))
        assert (found.isnan().any(), found.isfinite().all()) == (np.isnan(value), value == 1)


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_neither_jupyter_nor_torch(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, stepbench as sb\n"
        "print('start')\n"
        "print(len(sb.measure(lambda: lambda: None, 0.01).samples) >= 5)\n"
        "print(sorted({'IPython', 'papermill', 'torch'} & set(sys.modules)))\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "start\nTrue\n[]\n"


@pytest.mark.slow
def test_a_worker_can_start_without_a_fork_of_torch():
    """The way of macOS, and of a server in which an import opened a GPU driver."""
    code = (
        "import stepbench as sb\n"
        "from stepbench.processes import server\n"
        "command = server.command\n"
        "def unpreloaded(module, descriptor):\n"
        "    words = command(module, descriptor)\n"
        "    words[2] = words[2].replace('m.main', 'm._preload = bool; m.main')\n"
        "    return words\n"
        "server.command = unpreloaded\n"
        "from stepbench.processes.worker import Worker\n"
        "with Worker() as worker:\n"
        "    print(worker.call('torch:get_default_dtype', timeout=60))\n"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "torch.float32\n"


@pytest.mark.slow
def test_preloading_never_asks_for_cuda():
    """After that, a forked worker could not use the GPU."""
    code = (
        "import importlib, os, torch\n"
        "torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: os._exit(9)\n"
        f"for module in {server.PRELOAD}: importlib.import_module(module)\n"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_device_that_the_clock_missed_is_an_error(monkeypatch):
    monkeypatch.setattr(census, "take", lambda *_: {"devices": ["cuda:1", "cpu"]})
    clock = Clock(lambda: [SimpleNamespace(name="cuda:0")])
    with pytest.raises(sb.StepbenchError, match="cuda:1, which the clock could not wait for"):
        built.survey(print, clock)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "oom"),
        (RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)"), "oom"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "oom"),
        (RuntimeError("\"avg_pool3d_out_frame\" not implemented for 'Half'"), "unsupported"),
        (NotImplementedError("Module is missing the required forward function"), "error"),
        (ValueError("out of memory"), "error"),
    ],
)
def test_errors_are_classified(error, status):
    assert child.classify(error)[0] == status


def test_the_tightest_cgroup_quota_counts(tmp_path):
    (tmp_path / "jobs/7").mkdir(parents=True)
    (tmp_path / "jobs/7/cpu.max").write_text("max 100000\n")
    assert host.cpu_quota(tmp_path, "0::/jobs/7\n") == float("inf")
    (tmp_path / "jobs/cpu.max").write_text("250000 100000\n")
    assert host.cpu_quota(tmp_path, "0::/jobs/7\n") == 2.5
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/cpu.cfs_quota_us").write_text("150000\n")
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000\n")
    assert host.cpu_quota(tmp_path, "3:cpu:/\n") == 1.5


def test_a_result_without_flops_names_the_operator_that_has_no_formula():
    def build():
        @torch.library.custom_op("mine::square", mutates_args=())
        def square(a: torch.Tensor) -> torch.Tensor:
            return a @ a

        return lambda: square(torch.ones(8, 8))

    assert "unknown, as no formula gives the FLOPs of mine::square" in str(sb.measure(build, 0.01))
