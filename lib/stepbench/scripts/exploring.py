"""Bringing forward the end of an epoch and a script's other chores, and weighing what they took."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from statistics import fmean

import numpy as np
from torch._dynamo.utils import counters

from stepbench import inputs, text
from stepbench.errors import Ended
from stepbench.schema import ChoreFields, CourseFields
from stepbench.scripts import chores, epochs
from stepbench.scripts.chores import PARTS, Chore, Window
from stepbench.scripts.course import Course, Kind
from stepbench.timing.clock import Step
from stepbench.timing.lockstep import everywhere

MAX_WAIT = 60  # steps, for a chore that was brought forward
TIMES = 2  # The first may import, compile and choose kernels, so it counts only if it is alone.
MAX_TIMES = 8
SLOW_S = 10.0  # A chore that takes longer is not repeated, unless something was compiled in it.
MIN_METRIC_S, STRETCH = 0.005, 3  # Work that takes longer is timed after a longer evaluation too.
REAL_EPOCH_S = 30.0  # An epoch that cannot be shortened is run if it takes no longer.


class Explorer:
    """Drives a script by calling `step`, which the clock of its `course` times.

    Among ranks, rank 0 leads, since the others may never come to the test of a chore.
    """

    def __init__(self, course: Course, step: Step) -> None:
        self.course, self._step = course, step
        self._tries = Counter[Kind]()

    def _attempt(self) -> None:
        with suppress(Ended):
            self._step()

    @everywhere
    def _take(self) -> None:
        self.course.clock.warm(self._attempt)

    @everywhere
    def set(self, name: str, value: object) -> None:
        """Change an attribute of the course."""
        setattr(self.course, name, value)

    def run_until(self, done: Callable[[], object], most: float = math.inf) -> None:
        """Take steps until `done()` and no window is open, or for about `most` steps."""
        course, last = self.course, self.course.steps + most
        while not course.over and (course.window or not (done() or course.steps >= last)):
            self._take()

    def settle(self) -> None:
        course = self.course
        self.run_until(lambda: len(course.ordinary) >= 3 and course.epochs.is_settled, MAX_WAIT)

    @everywhere
    def _before_skipping(self) -> None:
        """A model that has skipped steps must not be uploaded."""
        course = self.course
        if course.go_offline:
            course.go_offline()
        course.go_offline = None
        course.note_skip()

    @everywhere
    def _skip_epoch(self) -> None:
        self.course.epochs.skip(self.course.steps)

    @everywhere
    def _skip_turns(self, level: int, left: int) -> None:
        """Skip all but so many turns of the loop at this level."""
        outer = self.course.epochs.levels[level]
        outer.skip(max(0, (outer.length or 0) - outer.given - left))

    def end_epoch(self, real_s: float = REAL_EPOCH_S) -> bool:
        """Go to the next epoch, by skipping or else within `real_s`. Return whether that worked."""
        course, run = self.course, self.course.epochs
        if course.over or not (run.apart and course.ordinary):
            return False
        if course.skipping.steps and run.can_skip:
            self._before_skipping()
            self._skip_epoch()
        elif run.steps_left(course.steps) * fmean(course.ordinary) > real_s:
            return False
        ends = run.ends
        self.run_until(lambda: run.ends > ends or run.lost, run.steps_left(course.steps) + MAX_WAIT)
        return run.ends > ends

    def _bring_forward(self, chore: Chore) -> None:
        course, seen = self.course, len(self.course.windows)
        if course.skipping.steps:
            self._before_skipping()
            self.set("forced", chore)
        if chore.level is not None and course.forced:
            for level in range(chore.level, course.epochs.level):
                if (course.epochs.epochs_in(level) or 0) > 1:
                    self._skip_turns(level, 0)
        if chore.at_end:
            self.end_epoch()
        elif course.forced:
            self.run_until(
                lambda: any(chore in w.chores for w in course.windows[seen:]),
                min(MAX_WAIT, 4 + 2 * chore.gap),
            )
        self.set("forced", None)

    def _by_kind(self) -> dict[Kind, list[Window]]:
        found = defaultdict(list)
        for window in self.course.windows:
            if not window.untimed:
                found[self.course.kind(*window.chores)].append(window)
        return found

    def _frequencies(self) -> dict[Chore, float]:
        """Return how often each chore comes, a step, if it does at all."""
        course, run = self.course, self.course.epochs
        for level in range(1, run.level):
            course.outer_end(level)
        spans = run.steps if run.apart else None, self._run_steps()
        known = [chore for chore in course.chores.values() if course.period(chore)]
        return {chore: often for chore in known if (often := chore.frequency(*spans))}

    def _run_steps(self) -> float | None:
        return self.course.most_steps or self.course.epochs.run_steps()

    def _ends_in_first_epoch(self) -> bool:
        return (self._run_steps() or math.inf) < 0.99 * (self.course.epochs.steps or 0)

    def cover(self, times: int, at_end: bool) -> None:
        """Have each kind of chore come that many `times`, either `at_end` of an epoch or not."""
        course = self.course
        while not course.over and not (at_end and self._ends_in_first_epoch()):
            seen = self._by_kind()
            kinds = {course.kind(chore): chore for chore in reversed(self._frequencies())}
            due = [k for k in kinds if k[0] == at_end and max(len(seen[k]), self._tries[k]) < times]
            if not due:
                return
            began, graphs = course.clock.now(), counters["stats"]["unique_graphs"]
            self._bring_forward(kinds[kind := min(due)])
            slow = (
                course.clock.now() - began > SLOW_S and graphs == counters["stats"]["unique_graphs"]
            )
            self._tries[kind] += MAX_TIMES if slow else 1

    def _weigh_metrics(self) -> None:
        """Find out whether the work after a shortened evaluation grows with its batches."""
        course, growths = self.course, {}
        for kind, windows in sorted(self._by_kind().items()):
            usual = min(windows, key=lambda window: window.after_s)
            whole_s = kind[1] * fmean(course.ordinary)
            at_most = usual.after_s * usual.skipped_batches / (usual.run_batches or 1)
            if usual.after_s < MIN_METRIC_S or at_most < 0.01 * whole_s:
                continue
            seen = len(course.windows)
            self.set("stretch", STRETCH)
            self._bring_forward(max(usual.chores, key=course.kind))
            self.set("stretch", 1)
            for longer in course.windows[seen:]:
                more, added = longer.run_batches - usual.run_batches, longer.after_s - usual.after_s
                if more > 0 and added > max(2 * MIN_METRIC_S, usual.after_s / 2):
                    growths[kind] = added / more
        for kind, per_batch_s in growths.items():
            for window in self._by_kind()[kind]:
                window.evaluation_s += per_batch_s * (window.skipped_batches + window.run_batches)
                window.other_s -= per_batch_s * window.run_batches

    def go_to_last_epoch(self) -> None:
        """Skip the epochs between the current one and the last."""
        run = self.course.epochs
        outer = run.levels.get(0)
        if outer and outer.length and run.level and self.course.skipping.steps:
            self._before_skipping()
            self._skip_turns(0, 1)

    def explore(self, seconds: float) -> CourseFields:
        """See every chore, and again for as long as that takes under that many `seconds`."""
        now = self.course.clock.now
        self.settle()
        began = now()
        for times in range(TIMES, MAX_TIMES + 1):
            for at_end in (False, True):  # The run may end with its first epoch.
                self.cover(times, at_end)
            if now() - began > seconds or self.course.epochs.varies():
                break
        self._weigh_metrics()
        return self._report()

    def _without_epoch(self, ends_seen: bool) -> tuple[str | None, bool]:
        """Return why there is no epoch, if so, and whether an epoch's end is missing for that."""
        run, failure = self.course.epochs, self.course.skipping.failure
        if run.lost:
            return run.lost, run.lost != epochs.ENDLESS
        if not run.steps:
            return "its data has no length" if run.current else epochs.NO_PASS, False
        if self._ends_in_first_epoch():
            return "the run ends before its first epoch does", False
        if ends_seen or not run.apart:
            return None, False
        if failure:
            return f"it fails when steps are skipped ({failure})", True
        if self.course.over:
            return "the run ends before its first epoch does", False
        return "its loop may count its batches, so none can be skipped", True

    def _report(self) -> CourseFields:
        course, often = self.course, self._frequencies()
        used = {kind: each[1:] or each for kind, each in self._by_kind().items() if each}
        windows = [window for each in used.values() for window in each]
        costs = chores.costs(windows, filter(course.period, course.chores.values()))
        costs = {chore: cost for chore, cost in costs.items() if chore in often}
        no_epoch, hidden = self._without_epoch(course.end in costs)
        missed = [f"the end of its epoch, as {no_epoch}"] if hidden else []
        if failure := course.skipping.failure:
            unseen = (chore.place for chore in often if chore not in costs and not chore.at_end)
            missed += [
                f"{place}, as it fails when that comes early ({failure})" for place in unseen
            ]
        if not no_epoch:
            late = (chore for chore in often if chore not in costs and chore.at_end)
            missed += [f"{chore.place}, which comes only in later epochs" for chore in late]
        beside = sum((often[chore] * cost for chore, cost in costs.items()), np.zeros(len(PARTS)))
        # A window may take less than its ordinary steps, by chance or with a small last batch.
        parts = beside.clip(0) * max(0, beside.sum()) / (beside.clip(0).sum() or 1)
        errors = [each[-1].error_s / period for (_, period), each in used.items() if period]
        together = defaultdict(list)  # Those that come as often cannot be told apart.
        for chore in (each for each in costs if each is not course.end):
            together[often[chore]].append(chore)
        exit = course.epochs.open_exit()
        return {
            "epoch_steps": None if no_epoch else course.epochs.steps,
            "no_epoch": no_epoch,
            "missed": "; ".join(missed) or None,
            "run_steps": self._run_steps(),
            "exit": inputs.name_of(exit) if exit else None,
            "varies": inputs.name_of(varies) if (varies := course.epochs.varies()) else None,
            "beside": dict(zip(PARTS, parts.tolist(), strict=True)),
            "beside_error": math.hypot(*errors),
            "chores": [
                ChoreFields(
                    place=text.listed(chore.place for chore in alike),
                    every=1 / frequency,
                    seconds=max(0, sum(costs[chore].sum() for chore in alike)),
                )
                for frequency, alike in together.items()
            ],
            "skipped_steps": course.epochs.skipped_steps,
            "skipped_batches": max((window.skipped_batches for window in windows), default=0),
        }
