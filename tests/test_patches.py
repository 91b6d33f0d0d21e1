"""What a program has changed in an installed package reaches a worker, and ends reuse."""

import functools
import importlib
import itertools
import subprocess
import sys
import threading

import pytest
import torch
from torch.nn import functional

import stepbench as sb
from stepbench.jobs import remote
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker, _stop_server
from stepbench.workloads import transformer

CORE = """
import os
LIMIT: int = 1  # a constant
PID = os.getpid()
plugins, _loaded = [], False
started = False
if "NO_SUCH_VARIABLE" in os.environ:
    _FUSED = int(os.environ["NO_SUCH_VARIABLE"])
else:
    _FUSED = 1

def set_fused(on):
    global _FUSED
    _FUSED = 2

def start():
    global started
    if not started:
        plugins.append(1)
    started = True
    return len(plugins)

def one(): return 1
def two(): return 2

class Layer:
    def size(self): return 1
    @staticmethod
    def width(): return 1

class Norm:
    n = 1
"""
DOUBLING = """
import functools, torch
plain = torch.nn.Identity.forward
torch.nn.Identity.forward = functools.wraps(plain)(lambda self, x: 2 * plain(self, x))
"""
numbers = itertools.count()


@pytest.fixture
def package(tmp_path, monkeypatch):
    name = f"installed{next(numbers)}"
    (folder := tmp_path / "site-packages" / name).mkdir(parents=True)
    (folder / "__init__.py").write_text("from . import core, models")
    (folder / "core.py").write_text(CORE)
    (folder / "models.py").write_text("from .core import one")
    (folder.parent / f"kernels{name}.py").write_text("class Norm: n = 2")
    monkeypatch.syspath_prepend(folder.parent)
    yield importlib.import_module(name)
    for each in [each for each in sys.modules if name in each]:
        del sys.modules[each]


def in_worker(expression, module):
    def read():
        return eval(expression, vars(module))

    with Worker() as worker:
        return worker.call(remote.case.value, pack(read, {}), timeout=60)


def test_settings_methods_and_classes_are_the_callers(package):
    core = package.core
    core.set_fused(True)
    core.LIMIT, core.Norm = 2, importlib.import_module(f"kernels{package.__name__}").Norm
    core.Layer.size, core.Layer.width = lambda self: 2, staticmethod(lambda: 2)
    read = "_FUSED, LIMIT, Norm.n, Layer().size(), Layer.width()"
    assert in_worker(read, core) == eval(read, vars(core)) == (2, 2, 2, 2, 2)


def test_a_module_that_took_a_function_before_its_patch_keeps_it(package):
    package.core.one = package.core.two
    assert in_worker("core.one(), models.one()", package) == (2, 1)


def test_a_packages_own_state_stays_the_workers(package):
    package.core.start()
    assert in_worker("start(), PID == os.getpid()", package.core) == (1, True)


def test_a_patch_of_torch_may_call_what_it_replaces(monkeypatch):
    relu, forward = functional.relu, torch.nn.Tanh.forward
    monkeypatch.setattr(functional, "relu", lambda x, inplace: 2 * relu(x))
    monkeypatch.setattr(torch.nn.Tanh, "forward", lambda self, x: forward(self, x) + 3)
    read = "nn.ReLU()(ones(1)).item(), nn.Tanh()(zeros(1)).item()"
    assert in_worker(read, torch) == (2, 3)


def test_patches_of_every_kind_give_the_callers_results(monkeypatch):
    class Scale:
        def __call__(self, x, inplace):
            return 7 * x

    nn, sigmoid = torch.nn, torch.nn.Sigmoid.forward
    for owner, name, patch in (
        (nn, "BatchNorm1d", nn.Identity),
        (nn.Dropout, "forward", nn.Identity.forward),
        (nn.Tanh, "forward", torch.no_grad()(lambda _, x: 5 * x)),
        (nn.Sigmoid, "forward", functools.wraps(sigmoid)(lambda it, x: 2 * sigmoid(it, x - 3))),
        (functional, "softplus", functools.partial(torch.add, other=1)),
        (functional, "elu", functools.partial(torch.add, other=2)),
        (functional, "mish", Scale()),
    ):
        monkeypatch.setattr(owner, name, patch)
    layers = "nn.BatchNorm1d(1), nn.Dropout(1), nn.Tanh(), nn.Sigmoid(), nn.Mish()"
    read = f"[f(tensor(3.0)).item() for f in ({layers}, nn.functional.softplus, nn.functional.elu)]"
    assert in_worker(read, torch) == eval(read, vars(torch)) == [3, 3, 15, 1, 21, 4, 5]


def test_a_patch_made_on_import_is_made_once_and_refused_once_undone(tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text(DOUBLING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.nn.Identity, "forward", torch.nn.Identity.forward)
    mine = importlib.import_module("doubling")
    assert in_worker("torch.nn.Identity()(1)", mine) == 2
    torch.nn.Identity.forward = mine.plain
    with pytest.raises(sb.MeasurementError, match=r"Identity\.forward is patched when your mod"):
        in_worker("torch.nn.Identity()(1)", mine)
    del sys.modules["doubling"]


@pytest.mark.slow
def test_a_patch_that_a_worker_starts_with_is_not_taken_for_an_imports(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(DOUBLING)
    (tmp_path / "harmless.py").write_text("import torch; forward = torch.nn.Identity().forward")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    _stop_server()
    try:
        assert in_worker("forward(1)", importlib.import_module("harmless")) == 2
    finally:
        _stop_server()
        del sys.modules["harmless"]


@pytest.mark.slow
def test_a_comparison_names_the_patch_that_both_sides_got(monkeypatch):
    monkeypatch.setattr(torch.nn.Identity, "forward", lambda _, x: 2 * x)
    found = sb.compare(lambda: lambda: torch.ones(1), lambda: lambda: torch.ones(1), 0.01, steps=20)
    assert "calling process's torch.nn.modules.linear.Identity.forward patched" in str(found)


def test_a_patch_that_cannot_be_sent_is_refused_by_name(monkeypatch):
    lock = threading.Lock()
    monkeypatch.setattr(functional, "relu", lambda x, inplace: lock and x)
    assert in_worker("nn.Tanh()(zeros(1)).item()", torch) == 0
    with pytest.raises(sb.MeasurementError, match=r"torch\.nn\.functional\.relu is not what"):
        in_worker("nn.ReLU()(ones(1))", torch)


@pytest.mark.slow
def test_packages_that_were_only_used_have_no_patch():
    program = """
import timm, torch, torchvision
from transformers import GPT2LMHeadModel
from stepbench.processes import module_values, patches
torch.compile(timm.create_model("resnet18"), backend="eager")
torch.optim.SGD([torch.ones(1)]).step()
print(list(patches.found(module_values.LENDERS)))
timm.layers.set_fused_attn(False)
print(patches.found(module_values.LENDERS))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[]", "{('timm.layers.config', '_USE_FUSED_ATTN'): 0}"]


@pytest.mark.slow
def test_a_result_is_not_reused_across_a_patch(tmp_path, monkeypatch):
    def flops():
        grid = {"model": "tiny", "batch": 1, "context": 8, "device": "cpu"}
        rows = sb.sweep(transformer.build, grid, tmp_path / "rows", seconds=0.01)
        return rows.flops[0], rows.reused[0]

    before, _ = flops()
    assert flops() == (before, True)
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", lambda _, x: x @ torch.eye(128))
    products = 2 * 5  # Each of the five norms has one forward, and one backward.
    assert flops() == (before + products * 2 * 8 * 128**2, False)
