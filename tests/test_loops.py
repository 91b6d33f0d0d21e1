"""Verdicts and rates against the closed form of a plain loop, in simulated time."""

import gc
import itertools
import os
import random
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader

import stepbench as sb
from in_process import compare
from simulated import Device, Host, install
from stepbench.checking.later import parting_step
from stepbench.experiments import rounds
from stepbench.timing import loops, sampling
from stepbench.timing.clock import Clock


def loop(base, extra=lambda number: 0, batch=8):
    """Steps of `base` ms. The step of each number, from 1, logs for `extra(number)` ms more."""
    (host, _), numbers = install(), itertools.count(1)

    def step():
        with sb.phase("work"):
            host.work(base / 1e3)
        if more := extra(next(numbers)):
            with sb.phase("log"):
                host.work(more / 1e3)
        return 1.0

    return step


def every(period, cost, offset=0):
    return lambda number: cost * (number % period == offset)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs", "before", "after"),
    [
        ((10, every(4, 4)), (10, every(4, 40, 1)), 11, 20),
        ((10,), (8, every(50, 500)), 10, 18),
        ((10, every(37, 370, 1)), (12,), 20, 12),
        ((10, every(2, 2)), (10, every(2, 0.4)), 11, 10.2),
        ((10, every(10, 100)), (5, every(10, 50)), 20, 10),
        ((10,), (8, lambda number: 30 * (number % 40 >= 32)), 10, 14),
        ((10,), (8, lambda number: number / 10), 10, 8 + 65.5 / 10),
    ],
    ids=["accumulation", "checkpoint", "removed", "small", "both", "block", "growth"],
)
def test_the_speed_up_is_the_loops(ours, theirs, before, after):
    result = compare(partial(loop, *ours), partial(loop, *theirs))
    assert (result.step.baseline, result.step.candidate) == approx((before / 1e3, after / 1e3))
    assert result.verdict == ("faster" if before > after else "slower")
    assert "over steps 11 to 120" in result.summary
    assert result.phases["work"].candidate == approx(theirs[0] / 1e3)
    for side in ("baseline", "candidate"):
        spent = sum(getattr(phase, side) or 0 for phase in result.phases.values())
        assert spent == approx(getattr(result.step, side))


@pytest.mark.slow
def test_a_cost_at_other_steps_in_each_build_counts():
    def chancy():
        offset = random.SystemRandom().randrange(22)
        return loop(8, every(22, 220, offset))

    assert compare(partial(loop, 10), chancy).speedup == approx(10 / 18)


@pytest.mark.slow
@pytest.mark.parametrize(("base", "period", "cost"), [(8, 200, 3000), (10, 22, 10)])
def test_stalls_that_miss_some_passes_or_are_small_still_count(tmp_path, base, period, cost):
    def stalling():
        builds = 1 + len(list(tmp_path.iterdir()))
        (tmp_path / str(builds)).touch()
        return loop(base, every(period, cost, (15 + 57 * builds) % period))

    result = compare(partial(loop, 10), stalling, 5, steps=120)
    assert result.verdict in ("slower", "inconclusive")
    assert result.speedup < 0.97
    assert "by chance or by the clock" in result.cautions[0]


@pytest.mark.slow
def test_a_fault_after_the_checked_steps_shows_in_the_pass():
    def build(evaluates=False, draws=False):
        (host, _), numbers = install(), itertools.count(1)

        def step():
            host.work(0.01)
            if (number := next(numbers)) == 25 and draws:
                torch.rand(1)
            return torch.rand(9).sum() + (evaluates and number > 25)

        return step

    sides = {"late": partial(build, True), "draws": partial(build, draws=True), "twin": build}
    results = compare(build, sides)
    assert [result.same_results for result in results.values()] == [False, None, True]
    assert "until step 26" in results["late"].check
    assert parting_step([1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1 + 1e-7, 2]) is None


@pytest.mark.slow
def test_a_step_that_is_seen_once_is_too_thin_and_more_steps_settle_it():
    sides = partial(loop, 10), partial(loop, 8, every(100, 1000))
    thin, far = compare(*sides), compare(*sides, steps=480)
    assert (thin.verdict, far.verdict, far.steps) == ("inconclusive", "slower", (11, 480))
    assert "steps=480" in thin.summary
    assert "step 100 alone" in thin.cautions[0]
    assert far.speedup == approx(10 / 18)


def test_slow_steps_say_how_short_the_verdict_is_in_the_table_too():
    results = compare(partial(loop, 400), {"late": partial(loop, 200, every(30, 30_000))})
    assert results["late"].steps == (3, 10)
    for shown in (repr(results), results._repr_html_()):
        assert "only 10 steps were run" in shown
        assert "same results" in shown


def overlapped(host_ms, has_events=True):
    host, device = install(True, has_events)

    def step():
        with sb.phase("prepare"):
            host.work(host_ms / 1e3)
        with sb.phase("compute"):
            device.launch(0.030)
        return 1.0

    step.items = 6
    return step


@pytest.mark.slow
@pytest.mark.parametrize("has_events", [True, False])
def test_host_work_that_the_device_hides_gains_nothing(has_events):
    sides = {
        "less": partial(overlapped, 1, has_events),
        "more": partial(overlapped, 60, has_events),
    }
    results = compare(partial(overlapped, 10, has_events), sides, 5 * has_events or 0.05, steps=120)
    assert (results["less"].verdict, results["less"].speedup) == ("same", approx(1, abs=0.005))
    assert results["more"].speedup == approx(0.5, abs=0.005)


def test_throughput_lets_the_host_run_ahead_and_the_median_does_not():
    found = sb.measure(partial(overlapped, 10))
    assert (found.median, found.loop, found.throughput) == approx((0.040, 0.030, 200))
    assert found.loop_phases == approx({"prepare": 0, "compute": 0.030, "other": 0})


def test_a_free_run_waits_for_the_device_only_at_its_ends():
    host = Host()
    device, costs = Device(host), iter([0.01, 0.05, 0.01])
    samples = Clock(lambda: [device], host.now).flow(lambda: device.launch(next(costs)), 3)
    assert ([sample.seconds for sample in samples], device.waits) == (approx([0.01, 0.05, 0.01]), 2)


@pytest.mark.parametrize("period", [2, 7, 31, 50])
@pytest.mark.parametrize("seconds", [1, 2, 5])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_measured_loop_holds_whole_periods(period, seconds, asynchronous):
    host, numbers = Host(), itertools.count(26)
    device = Device(host)
    work = device.launch if asynchronous else host.work
    clock = Clock(lambda: [device] * asynchronous, host.now)
    step = lambda: work(0.01 + 0.01 * period * (next(numbers) % period == 0))  # noqa: E731
    fields = sampling.collect(clock, step, seconds)
    times = fields["free_samples"] or fields["samples"]
    assert loops.mean(times, fields["period"]) == approx(0.02)


def test_a_sweeps_rates_are_the_loops(tmp_path):
    sb.sweep(partial(loop, 10, every(10, 100)), {}, tmp_path, progress=False)
    (row,) = sb.load(tmp_path).itertuples()
    assert (row.median_s, row.loop_s, row.throughput) == approx((0.01, 0.02, 8 / 0.02))


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[16, 32, 64, 96, 112], [8] * 40 + [64] * 40, range(1, 2000)])
def test_flops_and_samples_are_those_of_the_timed_steps(lengths):
    def build():
        (host, _), cycle, weights = install(), itertools.cycle(lengths), torch.ones(4, 4)

        def step():
            step.items = next(cycle)
            host.work(step.items / 1e3)
            return torch.ones(step.items, 4) @ weights

        return step

    found = sb.measure(build, 4)
    assert found.flops / found.loop == approx(2 * 4 * 4 * 1e3, rel=0.03)
    assert found.throughput == approx(1e3)
    assert any("FLOPs are a mean" in caution for caution in found.cautions)


def test_a_loaders_smaller_last_batch_counts_as_what_it_is():
    loader = DataLoader(torch.ones(9, 4), batch_size=8)
    found = sb.measure(sb.workload(torch.nn.Linear(4, 4), loader, mode="infer"), 0.1)
    first, last = found.details["covers"]
    assert found.details["items"] == approx(4.5, abs=4 / (last - first))


def test_a_full_collection_visits_what_it_would_in_a_script():
    def build():
        return lambda: float(gc.get_freeze_count() == 0) or 1 / 0

    assert sb.measure(build, 0.01).median > 0


@pytest.mark.slow
def test_sides_that_work_in_the_background_are_never_paused():
    def prefetching():
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        return loop(10)

    result = sb.compare(partial(loop, 10), prefetching, 0.05)
    assert "4 passes over steps 11 to 120 in fresh processes, one side at a time" in repr(result)


def test_turns_that_move_or_hide_slow_steps_are_noticed():
    def passes(period, cost):
        return [[10 + every(period, cost)(number) for number in range(11, 121)]] * 2

    assert loops.slow_alike(passes(20, 100), passes(20, 110))
    assert not loops.slow_alike(passes(20, 100), passes(10, 100))  # by the wall clock
    assert not loops.slow_alike(passes(20, 100), passes(20, 10))  # a wait for another process


def test_noise_is_rarely_taken_for_unevenness_and_a_small_cost_is_found_in_it():
    draw = np.random.default_rng(0)

    def noisy(extra):
        spikes = 1 + draw.exponential(0.5, (2, 110)) * (draw.random((2, 110)) < 0.03)
        return (1 + extra) * draw.lognormal(0, 0.03, (2, 110)) * spikes * draw.uniform(1, 2, (2, 1))

    small = 0.15 * (np.arange(110) % 4 == 0)
    assert np.mean([loops.uneven(noisy(0)) for _ in range(100)]) <= 0.03
    assert np.mean([loops.uneven(noisy(small)) for _ in range(100)]) >= 0.97


@pytest.mark.slow
@pytest.mark.parametrize("build_number", [2, 4])
@pytest.mark.parametrize("fault", [os.abort, lambda: 1 / 0], ids=["signal", "exception"])
def test_a_crash_in_any_one_round_is_reported(tmp_path, build_number, fault):
    def flaky():
        (tmp_path / str(os.getpid())).touch()
        return fault if len(list(tmp_path.iterdir())) == build_number else loop(5)

    with pytest.raises(sb.MeasurementError, match=r"candidate: .* crashed in round"):
        sb.compare(partial(loop, 10), flaky, 0.05)


@pytest.mark.slow
def test_a_loop_that_ends_limits_the_verdict_and_a_candidate_that_ends_sooner_has_crashed():
    def ending(steps):
        return loop(10, lambda number: 1 / 0 if number > steps else 0)

    result = compare(partial(ending, 100), partial(ending, 100))
    assert (result.steps, result.verdict) == ((11, 100), "same")
    assert "at step 101" in result.cautions[0]
    with pytest.raises(sb.MeasurementError, match=r"candidate: ZeroDivisionError.* at step 61"):
        compare(partial(loop, 10), partial(ending, 60))


@pytest.mark.parametrize(
    ("seconds", "step_s", "steps"),
    [(10, 0.01, 120), (0.1, 0.02, 120), (10, 0.1, 100), (10, 2, 10), (10, 1e-6, 1200)],
)
def test_the_default_reach(seconds, step_s, steps):
    assert rounds.reach(seconds, [{"step_s": step_s}] * 2) == steps
