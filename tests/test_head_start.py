"""A loop behind a DataLoader's workers, against its closed form, in simulated time."""

import itertools
import multiprocessing
import random
from functools import partial
from types import SimpleNamespace

import pytest
from pytest import approx
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter

import stepbench as sb
from in_process import compare
from simulated import Device, Host, install
from stepbench.experiments.evidence import Taken
from stepbench.results.case_stats import cautions
from stepbench.timing import loaders, loops, sampling
from stepbench.timing.clock import Clock


class Loader(_MultiProcessingDataLoaderIter):
    """torch's own iterator, with workers that together give a batch every `each_s`."""

    _shutdown = _persistent_workers = False

    def __init__(self, host, each_s, workers, prefetch, length=10**6, noise=lambda: 1):
        loader = DataLoader(range(length), None, num_workers=workers, prefetch_factor=prefetch)
        _BaseDataLoaderIter.__init__(self, loader)
        self._prefetch_factor, self._in_order, self.host = prefetch, True, host
        self.coming, free_at = [], [0.0] * workers

        def order(worker, task):
            free_at[worker] = max(free_at[worker], host.time) + each_s * workers * noise()
            self.coming.append((free_at[worker], task))

        self._index_queues = [SimpleNamespace(put=partial(order, n)) for n in range(workers)]
        ready = lambda: sum(at <= host.time for at, _ in self.coming)  # noqa: E731
        self._data_queue = SimpleNamespace(qsize=ready)
        self._reset(loader, first_iter=True)

    def _get_data(self):
        self.coming.remove(first := min(self.coming))
        self.host.time = max(self.host.time, first[0])
        return first[1]

    def _shutdown_workers(self):
        pass


pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def workers_are_seen(monkeypatch):
    monkeypatch.setattr(multiprocessing, "active_children", lambda: ["a worker"])
    monkeypatch.setattr(Taken, "_can_pause", lambda taken: False)


def loop(host, work, *loading, step_s=0.05, **options):
    """The first step takes 30 s, in which the workers fill their queue."""
    batches, numbers = Loader(host, *loading, **options), itertools.count()

    def step():
        next(batches)
        work(step_s if next(numbers) else 30)
        return 1.0

    return step


def measured(*loading, on_device=False, limit=None, **options):
    device = Device(host := Host())

    def launch(seconds):  # The host waits for the previous step, as in logging its loss.
        device.synchronize(), device.launch(seconds)

    clock = Clock(lambda: [device] * on_device, host.now)
    step = loop(host, launch if on_device else host.work, *loading, **options)
    clock.warm(step)
    found = sampling.collect(clock, step, 2, 1, limit)
    assert found["covers"][1] <= clock.finished <= (limit or clock.finished)
    return found, loops.mean(found["free_samples"] or found["samples"], found["period"])


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("workers", "prefetch"), [(1, 2), (2, 2), (8, 1), (8, 2), (8, 4), (32, 2)])
@pytest.mark.parametrize("each_s", [0.005, 0.045, 0.055, 0.075, 0.4])
def test_a_step_takes_as_long_as_the_slower_of_loop_and_loader(
    each_s, workers, prefetch, on_device
):
    found, step_s = measured(each_s, workers, prefetch, on_device=on_device)
    assert step_s == approx(max(0.05, each_s), rel=0.01)
    assert not found["head_start"]


def test_workers_that_keep_up_cost_few_steps():
    assert measured(0.001, 16, 2)[0]["covers"][0] == 2 + loaders.MIN_STRETCH


@pytest.mark.parametrize("cut", [{"limit": 100}, {"step_s": 5}])
def test_a_head_start_that_outlasts_the_steps_or_the_time_has_a_caution(cut):
    found, _ = measured(1.1 * cut.get("step_s", 0.05), 4, 16, **cut)
    assert loops.HEAD_START in cautions(found, (1, 1))


def test_a_later_epochs_head_start_is_a_part_of_the_run():
    host = Host()
    epochs = (Loader(host, 0.075, 8, 4, length=50) for _ in itertools.count())
    batches = itertools.chain.from_iterable(epochs)
    with loaders.watched() as backlog:
        Clock(now=host.now).flow(lambda: (next(batches), host.work(0.05)), 200)
    assert backlog.head_start(200, 200) == loops.HeadStart()


def built(*loading, **options):
    host, _ = install()
    return loop(host, host.work, *loading, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs", "step_s"),
    [
        ((0.075, 8, 2), (0.075, 8, 8), 0.05),
        ((0.3, 2, 2), (0.075, 8, 4), 0.05),
        ((1.5, 4, 2), (0.75, 8, 2), 0.5),
        ((0.06, 8, 4), (0.03, 16, 4), 0.05),
    ],
    ids=["a longer queue", "more workers", "slow steps", "enough workers"],
)
def test_a_comparison_counts_no_head_start_as_a_gain(ours, theirs, step_s):
    found = compare(*(partial(built, *side, step_s=step_s) for side in (ours, theirs)))
    truth = [max(step_s, side[0]) for side in (ours, theirs)]
    assert [found.step.baseline, found.step.candidate] == approx(truth, rel=0.01)
    assert loops.HEAD_START not in found.cautions


@pytest.mark.slow
def test_a_comparison_keeps_to_the_steps_that_were_asked_for_and_says_what_they_miss():
    found = compare(partial(built, 0.06, 8, 2), partial(built, 0.06, 8, 8), steps=60)
    assert found.steps == (31, 60) and loops.HEAD_START in found.cautions


def test_the_wait_that_only_the_marked_pass_was_spared_counts_as_data():
    def side(step_s, **more):
        return {"a": {"bursts": [[step_s] * 110], "can_pause": False, "nan": False, **more}}

    passes = [side(0.012, shares={"data": 1 / 6, "work": 5 / 6}), side(0.015), side(0.015)]
    taken = Taken({"a": {}}, 120, False, True, passes, first={"a": loops.HeadStart(80)})
    assert taken.fields()["rounds"][0]["a"]["shares"] == approx({"data": 1 / 3, "work": 2 / 3})


@pytest.mark.slow
def test_a_step_whose_data_runs_out_is_measured_within_it():
    def build():
        (host, _), batches = install(), iter(range(50))
        return lambda: host.work(0.01 + 0 * next(batches))

    found = sb.measure(build)
    assert found.loop == approx(0.01) and found.details["covers"][1] < 50


@pytest.mark.parametrize("seed", range(20))
def test_noise_in_the_loading_does_not_hide_a_head_start(seed):
    host, noise = Host(), partial(random.Random(seed).expovariate, 1)
    step, clock = loop(host, host.work, 0.075, 4, 8, noise=noise), Clock(now=host.now)
    clock.warm(step)
    assert loaders.use_up(clock, step).steps >= 28 / (1 - 0.05 / 0.075)


def test_real_workers_that_are_held_up_have_a_backlog():
    gate = multiprocessing.Semaphore(0)

    def collate(items):
        return items if items[0] < 4 else gate.acquire()

    options = {"collate_fn": collate, "multiprocessing_context": "fork"}
    batches = iter(DataLoader(range(99), num_workers=1, prefetch_factor=4, **options))
    with loaders.watched() as backlog:
        assert list(itertools.islice(batches, 4)) == [[0], [1], [2], [3]]
    assert backlog.workers == 0  # The watch has seen this epoch begin.
    with loaders.watched() as backlog:
        backlog.note(batches)
    assert backlog.series == [3]  # Of its four orders, the worker has begun one.
    for _ in range(4):
        gate.release()


def test_steps_are_not_taken_for_even_once_a_side_has_workers():
    taken = Taken({"a": {}, "b": {}}, 120, chosen=False, together=True, assume_even=True)
    assert taken.even
    taken.short.append({"a": {"can_pause": True}, "b": {"can_pause": False}})
    assert not taken.even
