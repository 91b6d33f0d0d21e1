"""Comparisons: the statistics on simulated rounds, and the machinery through real workers."""

import fcntl
import os
from collections import Counter
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from pytest import approx
from scipy.stats import mstats

import stepbench as sb
from simulated import install
from stepbench import stats
from stepbench.experiments import live_sides, rounds
from stepbench.processes import worker
from stepbench.results.estimates import verdict
from stepbench.results.upgrading import upgrade
from stepbench.timing import turns

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def seeded():
    RANDOM.bit_generator.state = np.random.default_rng(0).bit_generator.state


def simulated(speedup=1.0, bias=0.04, count=20, seconds=5, name="candidate", same=True):
    """Each build has a bias for life, and the machine's speed wanders within a round."""

    def side(step, forward, wander):
        times = step * wander * RANDOM.lognormal(0, bias) * RANDOM.lognormal(0, 0.02, wander.shape)
        shares = {"forward": forward / step, "rest": 1 - forward / step, "other": 0.0}
        memory = {"peak_memory": int(1e9 * step), "memory_kind": "allocated tensors"}
        return {"bursts": times[:, None].tolist(), "shares": shares, "nan": False, **memory}

    def one_round():
        wander = RANDOM.lognormal(0, 0.3, 8)
        step = 0.01 / speedup  # All of the change is in the forward pass.
        return {"baseline": side(0.01, 0.008, wander), name: side(step, step - 0.002, wander)}

    facts = {"device": "cuda:0", "device_name": "A card", "flags": {"threads": 2}}
    details = {
        "sides": {
            "baseline": facts,
            name: facts | {"check": {"same": same, "words": "as planted"}},
        },
        "rounds": [one_round() for _ in range(count)],
        "environment": {"versions": {"torch": "2.9"}},
    }
    details |= {"format": 1, "together": True, "unchecked": [], "seconds": seconds}
    return sb.Comparison(upgrade(details), name, 0.02)


@pytest.mark.parametrize("count", [6, 20])
def test_intervals_hold_the_truth_though_builds_are_biased(count):
    results = [simulated(1.0, count=count) for _ in range(400)]
    assert np.mean([low <= 1 <= high for low, high in (r.interval for r in results)]) >= 0.95
    assert np.mean([r.verdict in ("faster", "slower") for r in results]) <= 0.05


def test_the_budget_that_is_advised_usually_settles_it():
    first = (simulated(1.05, count=6, seconds=1.5) for _ in range(100))
    budgets = [result.seconds_needed for result in first if result.verdict == "inconclusive"]
    again = [simulated(1.05, count=min(400, int(4 * seconds))).verdict for seconds in budgets]
    assert len(again) > 20
    assert again.count("faster") > 0.7 * len(again)


def test_the_gain_is_credited_to_its_phase():
    result = simulated(2.0, bias=0.005)
    assert (result.verdict, result.speedup) == ("faster", approx(2, rel=0.02))
    assert result.step.baseline / result.step.candidate == approx(result.speedup)
    assert result.phases["forward"].ratio == approx(8 / 3, rel=0.02)
    assert (result.phases["rest"].verdict, result.memory.ratio) == ("same", approx(2))
    assert result.seconds_needed is None


@pytest.mark.parametrize(
    ("speedup", "interval", "word"),
    [
        (1.05, (1.01, 1.09), "faster"),
        (0.95, (0.91, 0.99), "slower"),
        (1.01, (1.005, 1.015), "same"),
        (1.015, (1.005, 1.03), "inconclusive"),
        (1.20, (0.99, 1.45), "inconclusive"),
    ],
)
def test_verdicts(speedup, interval, word):
    assert verdict(speedup, interval, 0.02) == word


def test_the_trimmed_interval_agrees_with_scipy():
    values = RANDOM.standard_t(2, 100)
    centre, half = stats.trimmed_interval(values.tolist(), 0.95)
    assert (centre - half, centre + half) == approx(mstats.trimmed_mean_ci(values), abs=0.005)


def test_markdown_is_whole_and_keeps_names_as_text():
    result = simulated(2.0, name="a|b <img> @team *x*")
    markdown = result.to_markdown()
    for words in (
        "**faster**",
        "are the same",
        "forward",
        "95% interval",
        "as planted",
        "A card",
        "torch 2.9",
    ):
        assert words in markdown
    assert r"a\|b &lt;img&gt; @&#8203;team \*x\*" in markdown
    assert "<img>" not in result._repr_html_()
    assert result.plot()._repr_png_().startswith(b"\x89PNG")


def test_a_wrong_result_is_never_called_faster_anywhere():
    result = simulated(2.0, same=False)
    assert result.verdict == "different-results"
    assert "faster" not in result.to_markdown() + repr(result) + result._repr_html_()
    assert "unchecked" in simulated(2.0, same=None).summary


@pytest.mark.parametrize("sides", ["ab", "abc", "abcde"])
def test_every_side_takes_every_place_equally_often(sides):
    orders = [turns.order(sides, turn) for turn in range(2 * len(sides))]
    assert set(Counter(pair for order in orders for pair in enumerate(order)).values()) == {2}


def test_a_larger_budget_buys_more_rounds():
    side = {"build_s": 0.01, "first_step_s": 0.01, "step_s": 0.001}
    assert [rounds.schedule(seconds, [side, side])[0] for seconds in (0.1, 5, 50)] == [6, 20, 200]


def test_sides_that_would_swap_are_kept_apart():
    def side(need):
        return {"needs": {"cpu": 1, "cuda:0": need}, "room": {"cpu": 100, "cuda:0": 10}}

    assert live_sides.fit_together([side(3), side(4)])
    assert not live_sides.fit_together([side(5), side(4)])
    # Devices that one side fills alone must not hide the one that both need.
    alone = {f"cuda:{index}": 10 for index in range(1, 64)}
    greedy = {field: values | alone for field, values in side(5).items()}
    assert not live_sides.fit_together([greedy, side(4)])


def sleeper(seconds=0.001, value=1.0):
    host, _ = install()

    def step():
        with sb.phase("sleep"):
            host.work(seconds)
        return value

    return step


@pytest.mark.slow
def test_several_candidates_are_stored_and_replayed(tmp_path):
    candidates = {"right": sleeper, "wrong": partial(sleeper, value=1.01)}
    options = {"seconds": 0.05, "out": tmp_path, "name": "../sleep"}
    results = sb.compare(partial(sleeper, 0.004), candidates, **options)
    assert (results["right"].same_results, results["wrong"].verdict) == (True, "different-results")
    assert results["right"].step.baseline == approx(0.004)
    (path,) = tmp_path.glob("comparisons/*")
    assert sb.load(path).speedup_low[0] == results["right"].interval[0]


@pytest.mark.slow
def test_settings_stay_on_their_side_and_each_round_builds_anew(tmp_path):
    def build(meddles):
        host, _ = install()
        (tmp_path / str(os.getpid())).touch()
        if meddles:
            torch.set_num_threads(7)
            torch.backends.cudnn.benchmark = True

        def step():
            host.work(0.01)
            assert (torch.get_num_threads() == 7) == torch.backends.cudnn.benchmark == meddles

        return step

    result = sb.compare(partial(build, False), partial(build, True), 0.05)
    assert "cudnn_benchmark False against True" in repr(result)
    assert result.check.startswith("unchecked")
    assert len(list(tmp_path.iterdir())) == 2 * (2 + len(result.details["rounds"]))  # check, pass
    assert not torch.backends.cudnn.benchmark
    assert psutil.Process(worker.start_server().process.pid).children() == []


@pytest.mark.slow
@pytest.mark.parametrize("message", ["CUDA out of memory", "CUDA-capable device is busy"])
def test_sides_that_do_not_fit_together_still_compare(tmp_path, message):
    def hog():
        host, _ = install()
        memory = open(tmp_path / "memory", "w")  # noqa: SIM115
        try:
            fcntl.flock(memory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(message) from None
        return lambda: host.work(0.01) or memory.closed

    result = sb.compare(hog, hog, 0.05)
    assert len(result.details["rounds"]) == 6
    assert message in result.cautions[0]
    assert "one side at a time" in result.to_markdown()


def test_nan_after_the_checked_steps_does_not_pass():
    def diverges():
        values = iter([1.0] * 4)
        return lambda: next(values, float("nan"))

    result = sb.compare(lambda: lambda: 1.0, diverges, 0.05)
    assert (result.verdict, result.check) == (
        "different-results",
        "candidate returned NaN while being timed",
    )


@pytest.mark.slow
def test_settings_that_both_sides_inherit_are_named(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert "calling process's cudnn_benchmark True" in repr(sb.compare(sleeper, sleeper, 0.05))


def test_a_failure_names_its_side():
    with pytest.raises(sb.MeasurementError, match="candidate: ZeroDivisionError"):
        sb.compare(sleeper, lambda: 1 / 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"candidate": {}}, "1 to 32 candidates"),
        ({"candidate": {"baseline": sleeper}}, "rename it"),
        ({"candidate": 3}, "a workload is a function"),
        ({"candidate": sleeper, "threshold": 2}, "0.02 for 2%"),
        ({"candidate": {"fused": sleeper}, "check": ["fsued"]}, "did you mean 'fused'"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(sb.InputError, match=words):
        sb.compare(sleeper, **options)
