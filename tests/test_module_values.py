"""A worker sees the values that the caller's modules hold, or refuses to use them by name."""

import functools
import importlib
import itertools
import sys
import threading

import pytest
import torch

import stepbench as sb
from stepbench.jobs import remote
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker
from stepbench.workloads import transformer

SETTINGS = """
import argparse, concurrent.futures, dataclasses, enum, functools, logging, threading
from os import environ
from sys import stdout
import numpy as np, torch

@dataclasses.dataclass
class Options:
    n: int = 1

class Config:
    n = 1
    def size(self): return 1

class Kind(enum.Enum):
    A, B = 1, 2

class Kernel:
    def __init__(self, function): self.function, self.cache = function, {}
    def __call__(self):
        self.cache[0] = threading.Lock()
        return self.function()

@Kernel
def kernel(): return 1

class Connection:
    def __init__(self): self.n = 1
    def __getstate__(self): raise TypeError("it cannot be pickled")

def helper(): return 1
def default(n=1): return n
def shared(config=(NESTED := {"a": [1]})): return config["a"][0]

N, _PRIVATE, NOTHING, KIND, TOKEN = 1, 1, None, Kind.A, "none"
options, arguments, connection = Options(), argparse.Namespace(n=1), Connection()
array, tensor = np.array([1]), torch.ones(1)
locked, log = {"n": 1, "lock": threading.Lock()}, logging.getLogger("mine")
torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 1)
torch.seed()
hooked, seen = torch.nn.Linear(1, 1), {}
hooked.register_forward_hook(lambda *_: seen.update(forward=True))
hooked.weight.register_post_accumulate_grad_hook(lambda _: seen.update(backward=True))
hooked.compile(backend="eager")
buffer, compiled_function = np.zeros(1), np.random.default_rng
view, pool, made = torch.from_numpy(buffer), concurrent.futures.ThreadPoolExecutor(1), None
def lazily():
    global made
    made = made or {"lock": threading.Lock()}
    return len(made)
"""
WORK = """
from {0} import *
import {0} as settings
def read(expression): return eval(expression)
def late(): return __import__("{0}_late").N
"""
numbers = itertools.count()


@pytest.fixture
def work(tmp_path, monkeypatch):
    name = f"settings{next(numbers)}"
    (tmp_path / f"{name}.py").write_text(SETTINGS)
    (tmp_path / f"{name}_late.py").write_text("N = 1")
    (tmp_path / f"work_{name}.py").write_text(WORK.format(name))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(f"work_{name}")
    for each in (name, f"{name}_late", f"work_{name}"):
        sys.modules.pop(each, None)


def in_worker(function, **params):
    with Worker() as worker:
        return worker.call(remote.case.value, pack(function, params), timeout=60)


def test_every_kind_of_change_reaches_the_worker(work):
    mine = work.settings
    mine.N = mine._PRIVATE = mine.NOTHING = mine.NEW = mine.Config.n = 2
    mine.NESTED["a"][0] = mine.options.n = mine.arguments.n = mine.array[0] = 2
    mine.tensor += 1
    mine.KIND, mine.default.__defaults__ = mine.Kind.B, (2,)
    mine.helper, mine.Config.size = lambda: 2, lambda self: 2
    changed = """settings.N, settings._PRIVATE, settings.NOTHING, settings.NEW, Config.n,
        NESTED["a"][0], shared(), options.n, arguments.n, int(array[0]), int(tensor),
        settings.KIND.value, default(), settings.helper(), Config().size()"""
    assert in_worker(work.read, expression=f"[{changed}]") == [2] * 15
    # What was copied before the change keeps its value, as it does here.
    assert in_worker(work.read, expression="N, helper()") == (work.N, work.helper()) == (1, 1)


def test_a_module_that_the_step_imports_late_gets_its_values(work):
    importlib.import_module(f"{work.settings.__name__}_late").N = 2
    assert in_worker(work.late) == 2


def test_values_that_share_objects_still_do(work):
    work.optimizer.param_groups[0]["lr"] = 2
    same = "(group := optimizer.param_groups[0])['lr'], group['params'][0] is settings.model.weight"
    assert in_worker(work.read, expression=same) == (2, True)


def test_what_belongs_to_a_process_and_compiled_code_stay_the_workers_own(work):
    work.kernel()
    own = "kernel(), locked['n'], stdout.write(''), environ is __import__('os').environ, log.name"
    assert in_worker(work.read, expression=own) == (1, 1, 0, True, "mine")
    assert in_worker(work.read, expression="connection.n") == 1


def test_a_change_that_cannot_be_sent_is_refused_by_name_if_it_is_used(work):
    work.locked["n"], work.settings.lock = 2, threading.Lock()
    work.settings.helper, work.connection.n = functools.wraps(work.helper)(lambda: 2), 2
    assert in_worker(work.read, expression="N") == 1
    uses = {"locked": "['n']", "lock": ".acquire()", "helper": "()", "connection": ".n"}
    for name, use in uses.items():
        with pytest.raises(sb.MeasurementError, match=rf"\.{name} is not what a fresh import"):
            in_worker(work.read, expression=f"settings.{name}{use}")


def test_an_edited_file_gives_new_code_but_no_value_that_the_caller_lacks(work, tmp_path):
    assert in_worker(work.read, expression="helper()") == 1
    edited = SETTINGS.replace("helper(): return 1", "helper(): return 33")
    (tmp_path / work.settings.__file__).write_text(f"{edited}N = 2")
    assert in_worker(work.read, expression="helper()") == 33
    with pytest.raises(sb.MeasurementError, match=r"\.N is not what its file now says; reload"):
        in_worker(work.read, expression="list(range(settings.N))")
    importlib.reload(work.settings)
    assert in_worker(work.read, expression="settings.N") == 2


def test_a_package_that_pip_has_put_beside_the_users_keeps_its_own_state(work, tmp_path):
    (record := tmp_path / "it-1.dist-info" / "RECORD").parent.mkdir()
    record.write_text(f"{work.settings.__name__}.py,sha256=0,1")
    work.settings._PRIVATE = 2
    assert in_worker(work.read, expression="settings._PRIVATE") == 1


def test_values_in_a_circle_of_sets_are_sent(work):
    work.settings.ring = (one := work.Config(), other := work.Config())
    one.peers, other.peers = {other}, {one}
    assert in_worker(work.read, expression="settings.ring[1].peers == {settings.ring[0]}")


def test_a_model_with_other_weights_keeps_its_hooks_and_gets_the_callers_weights(work):
    work.buffer[0] = 2
    ran = "hooked(torch.ones(1)).backward(), sorted(seen), hooked.weight.item()"
    _, seen, weight = in_worker(work.read, expression=ran)
    assert (seen, weight) == (["backward", "forward"], work.hooked.weight.item())
    assert in_worker(work.read, expression="(view.item(), buffer.fill(3), view.item())[::2]") == (
        2,
        3,
    )
    assert in_worker(work.read, expression="hooked._compiled_call_impl is not None")
    work.hooked.extra = 1
    with pytest.raises(sb.MeasurementError, match=r"\.hooked is not what a fresh import"):
        in_worker(work.read, expression=ran)


def test_what_the_caller_has_only_used_is_not_refused(work):
    work.pool.submit(work.lazily).result()
    assert in_worker(work.read, expression="pool.submit(lazily).result()") == 1


def test_any_callable_may_replace_a_function(work):
    work.settings.helper, work.default.n = torch.nn.Linear(1, 2), 2
    assert in_worker(work.read, expression="settings.helper.out_features, default.n") == (2, 2)


def test_a_credential_that_was_sent_is_masked(work):
    work.settings.TOKEN = "Zq81hhYw03kLmm"
    with pytest.raises(sb.MeasurementError, match=r"\*\*\*") as caught:
        in_worker(work.read, expression="{}[settings.TOKEN]")
    assert "Zq81" not in str(caught.value)


@pytest.mark.slow
def test_an_edited_table_of_ours_is_measured_and_never_reused(tmp_path, monkeypatch):
    def flops():
        grid = {"model": "tiny", "batch": 1, "context": 8, "device": "cpu"}
        rows = sb.sweep(transformer.build, grid, tmp_path / "rows", seconds=0.01)
        return rows.flops[0], rows.reused[0]

    before, _ = flops()
    assert flops() == (before, True)
    monkeypatch.setitem(transformer.SIZES, "tiny", transformer.Size(4, 128, 1_001))
    layers = 2 * 8 * 6 * 12 * 128**2
    assert flops() == (pytest.approx(before + layers, rel=0.01), False)
