"""No mark or wrapper is in a total, and the shares from other steps are still the loop's own."""

import itertools
import sys
from collections import Counter
from functools import partial

import greenlet
import pytest
import torch
from pytest import approx

import simulated
import stepbench as sb
from followed import example, write
from stepbench import inputs
from stepbench.jobs import remote
from stepbench.processes.packing import pack, prepared
from stepbench.processes.worker import Worker
from stepbench.timing import loops, sampling
from stepbench.timing.clock import Clock

READ_S = 1e-5  # what it costs to read the clock, or to record an event


class CostlyHost(simulated.Host):
    def now(self):
        self.time += READ_S
        return self.time


class CostlyDevice(simulated.Device):
    events = 0

    def event(self, slot):
        self.events += 1
        self.host.work(READ_S)
        return super().event(slot)


def layers(work, count=50):
    """A step of 10 ms, a quarter of it forward. Its marks would add 20%."""
    for _ in range(count):
        with sb.phase("forward"):
            work(0.0025 / count)
        with sb.phase("backward"):
            work(0.0075 / count)


def test_a_total_on_the_host_holds_one_reading_of_the_clock():
    host = CostlyHost()
    found = sampling.collect(Clock(now=host.now), lambda: layers(host.work), 2)
    assert found["samples"] == approx([0.01 + READ_S] * len(found["samples"]))
    assert sum(found["phases"].values()) == approx(0.01 + READ_S)
    assert found["phases"]["forward"] == approx(0.0025, rel=0.05)


def test_a_timed_step_on_a_device_records_one_event_and_a_synchronised_one_none():
    host, before = simulated.Host(), []
    device = CostlyDevice(host)

    def step():
        before.append(device.events)
        layers(host.work)

    found = sampling.collect(Clock(lambda: [device], host.now), step, 2)
    first, last = found["covers"]
    assert set(before[: len(found["samples"])]) == {0}
    assert {b - a for a, b in itertools.pairwise(before[first - 1 : last])} == {1}
    assert found["samples"] == approx([0.01] * len(found["samples"]))
    assert found["free_samples"] == approx([0.01 + READ_S] * (last - first + 1), rel=1e-4)
    assert found["loop_phases"]["forward"] == approx(0.0025, rel=0.05)


def chores(slow, asynchronous=False, last=None):
    """Steps of 10 ms. Those for whose number `slow` gives a time spend it on a chore as well."""
    (host, device), numbers = simulated.install(asynchronous), itertools.count(1)
    work = device.launch if asynchronous else host.work

    def step():
        if (number := next(numbers)) == last:
            raise StopIteration
        with sb.phase("train"):
            work(0.01)
        if slow(number):
            with sb.phase("chore"):
                work(slow(number))

    return step


CHORES = {
    "an update after 4 steps": lambda number: 0.02 * (number % 4 == 0),
    "an evaluation every 47 steps": lambda number: 0.3 * (number % 47 == 0),
    "one checkpoint among the timed steps": lambda number: 0.5 * (number in (80, 400)),
    "one that is too small to stand out": lambda number: 0.004 * (number in (80, 250)),
    "one just after the timed steps": lambda number: 0.5 * (number == 225),
    "a cost that grows": lambda number: number * 1e-4,
}


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("name", CHORES)
def test_the_shares_of_an_uneven_loop_are_those_of_its_timed_steps(name, asynchronous):
    found = sb.measure(partial(chores, CHORES[name], asynchronous), 2)
    first, last = found.details["covers"]
    chore = loops.mean(list(map(CHORES[name], range(first, last + 1))), found.details["period"])
    assert found.loop == approx(0.01 + chore, rel=1e-3)
    assert found.loop_phases["train"] == approx(0.01, rel=1e-3)
    assert found.loop_phases.get("chore", 0) == approx(chore, rel=1e-3, abs=1e-9)
    assert found.details["phases_match"]


def test_a_checkpoint_in_the_only_marked_step_is_in_no_share():
    first, last = sb.measure(partial(chores, lambda _: 0), 0.01).details["covers"]
    found = sb.measure(partial(chores, lambda number: 0.5 * (last < number <= last + 2)), 0.01)
    assert found.details["covers"] == [first, last] == [first, first + 4]
    assert found.loop_phases["train"] == approx(0.01)


def marked(count, every=None):
    simulated.Host = CostlyHost
    (host, _), numbers = simulated.install(), itertools.count(1)

    def step():
        layers(host.work, count)
        host.work(0.1 * bool(every and next(numbers) % every == 0))

    return step


@pytest.mark.parametrize("every", [None, 10])
def test_a_side_with_more_marks_is_not_slower(every):
    found = sb.compare(partial(marked, 1, every), partial(marked, 50, every), 0.1, progress=False)
    assert found.details["even"] is (every is None)
    assert found.speedup == approx(1, abs=1e-6)
    assert found.step.candidate == approx(0.01 + READ_S + (0.01 if every else 0))
    assert found.phases["backward"].interval


@pytest.mark.parametrize("last", [None, 61])
def test_a_pass_that_later_steps_cannot_stand_for_has_the_first_ones_shares(last):
    sides = (partial(chores, lambda n, s=s: s * (n == 30), last=last) for s in (1.08, 0.54))
    found = sb.compare(*sides, 0.1, steps=60, progress=False)
    chore = found.phases["chore"]
    assert (chore.baseline, chore.candidate) == approx((0.02, 0.01))  # over steps 7 to 60
    assert chore.verdict is None and found.speedup == approx(1.5)


def in_script(script, function):
    launch = prepared(script, {})
    payload = pack(lambda: function(launch()), {})
    payload.start = launch.worker_start
    with Worker(payload) as worker:
        return worker.call(remote.case.value, payload, timeout=300)


def cost_of_ten_steps(step):
    """Count what 20 timed steps take, less what 10 take."""
    clock, counts = Clock(), Counter()

    def note(frame, event, called):
        own = frame.f_code.co_filename.startswith(inputs.PACKAGE + "scripts")
        if own and event == "call":
            counts["calls"] += sign
        elif own and event == "c_call" and isinstance(called.__self__, torch.Tensor):
            counts["operations"] += sign

    clock.warm(step)
    clock.sample(step)
    clock.flow(step, 2)
    greenlet.settrace(lambda *_: counts.update(switches=sign))
    for sign, count in ((1, 20), (-1, 10)):  # noqa: B007
        sys.setprofile(note)
        clock.flow(step, count)
        sys.setprofile(None)
    return counts["calls"], counts["operations"], counts["switches"], "to" in vars(torch.Tensor)


def test_a_scripts_timed_step_adds_few_calls_and_no_operation_or_switch():
    calls, *rest = in_script(example("plain"), cost_of_ten_steps)
    # Six take the place of torch's own for the modules, five wrap a call, and three end the step.
    # Four follow the epoch: one for the batch, one for the loop's item, and two for the step.
    assert (calls, rest) == (10 * (6 + 5 + 3 + 4), [0, 0, False])


def in_turns(step):
    """Time steps by the script's own count of them, with and without marks in turns."""
    toy = sys.modules["toy"]
    clock, taken = Clock(now=lambda: len(toy.ends)), []
    clock.warm(step)
    for _ in range(4):
        times = [each.seconds for each in clock.flow(step, 19)] + [clock.total(step)]
        times.append(clock.sample(step).seconds)
        taken.append((times, step.items, float(clock.result.sum()) - toy.losses[-1], toy.notes))
    return taken


SAMPLES = {"plain": 8, "accumulating": 24, "adversarial": 8, "scaled": 8, "closure": 8}
SAMPLES |= {"by_hand": 16, "inference": 8}


@pytest.mark.parametrize("name", SAMPLES)
def test_each_timed_step_is_one_of_the_scripts_own(name):
    for times, items, gap, _ in in_script(example(name), in_turns):
        assert (times, items, gap) == ([1] * 21, SAMPLES[name], approx(0, abs=1e-5))


@pytest.mark.release
@pytest.mark.parametrize("part", ["model", "step", "update"])
def test_turning_the_marks_on_and_off_compiles_nothing(part):
    def run(step):
        step()
        return [list(sys.modules["toy"].notes), in_turns(step)]

    first, taken = in_script(example("compiled", PART=part, BACKEND="aot_eager"), run)
    assert [(times, notes) for times, *_, notes in taken] == [([1] * 21, first)] * 4


TICKING = """
    import torch
    from torch.utils.data import DataLoader
    now = 0
    def spend(ticks):
        global now
        now += ticks
    class Net(torch.nn.Linear):
        def forward(self, x): return spend(10) or super().forward(x)
    model, loader = Net(3, 1), DataLoader(torch.ones(10, 3), 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    def train(x):
        model(x).sum().backward()
        optimizer.step()
        spend(len(x))
    class Whole(torch.nn.Module):
        def forward(self, x): train(x), model(x)
    whole = Whole()
    while True:
        for x in loader:
            {}(x)
        with torch.no_grad():
            model(x), model(x)
"""


@pytest.mark.parametrize("call", ["train", "whole"])
def test_a_step_ends_at_the_same_place_with_and_without_marks(call, tmp_path):
    def run(step):
        clock = Clock(now=lambda: sys.modules["__main__"].now)
        clock.warm(step)
        return [[s.seconds for s in clock.flow(step, 6, marked)] for marked in (False, True)]

    timed, shares = in_script(write(tmp_path, TICKING.format(call)), run)
    assert timed == shares and len(set(timed)) == 3


def test_a_scripts_samples_are_those_of_its_timed_steps(tmp_path):
    found = sb.measure(write(tmp_path, TICKING.format("train")), 0.05).details
    first, last = found["covers"]
    sizes = [(2, 4, 4)[number % 3] for number in range(first, last + 1)]
    assert found["items"] == approx(loops.mean(sizes, found["period"]), rel=0.02)


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "samples"),
    [("with_lightning", 8), ("with_trainer", 16)],
)
def test_each_timed_step_is_one_of_a_frameworks_own(name, samples):
    taken = in_script(example(name), in_turns)
    assert [(times, items) for times, items, *_ in taken] == [([1] * 21, samples)] * 4


SHORT_BATCH = """
import time, torch

class Model(torch.nn.Linear):
    def forward(self, x):
        time.sleep(len(x) / 1000)
        return super().forward(x)

model = Model(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
while True:
    for batch in torch.randn(701, 4).split(100):
        model(batch).mean().backward()
        optimizer.step()
"""


def test_a_short_batch_that_only_a_timed_step_has_is_counted(tmp_path):
    found = sb.measure(write(tmp_path, SHORT_BATCH), 0.5).details
    first, last = found["covers"]
    sizes = [100 if number % 8 else 1 for number in range(first, last + 1)]
    assert 1 in sizes
    assert found["items"] == approx(loops.mean(sizes, found["period"]))


@pytest.mark.parametrize(
    ("times", "quick"),
    [([10, 10, 7, 10, 10], True), ([10, 9, 11, 30, 10], False), ([10] * 200 + [1], False)],
)
def test_quick_steps_count_only_where_they_move_the_mean(times, quick):
    assert loops.has_quick_steps(times) is quick
