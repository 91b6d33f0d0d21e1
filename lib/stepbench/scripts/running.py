"""Running a script in a greenlet, a step at a time. This runs in a worker.

A greenlet stays on the worker's thread, so phases and the counting of operations work as they do
for any other step.
"""

import io
import os
import platform
import runpy
import signal
import sys
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any, NoReturn, cast

import torch
from greenlet import greenlet
from torch._dynamo.utils import counters

from stepbench import text
from stepbench.errors import Ended, Skipping, StepbenchError
from stepbench.jobs import gathering
from stepbench.processes.packing import SCRATCH, FirstRun, Start
from stepbench.schema import CourseFields, ScriptFields
from stepbench.scripts import (
    connections,
    frameworks,
    hooks,
    imports,
    launchers,
    rewriting,
    scratch,
    trackers,
)
from stepbench.scripts.course import Course
from stepbench.scripts.exploring import Explorer
from stepbench.scripts.guard import refusals
from stepbench.scripts.guard.policy import Policy
from stepbench.scripts.reporter import Reporter
from stepbench.scripts.revisions import Checkout
from stepbench.scripts.rhythm import LOADER, Discovery, Rhythm
from stepbench.scripts.steps import Learner, Stepper
from stepbench.timing import lockstep, memory, phases
from stepbench.timing.clock import Clock, Loop, Step

MAX_LISTED_FILES = 20
REGROUPED = "the samples of a step are unknown, as the model's input is not the DataLoader's batch"


class _NoInput(io.TextIOBase):
    def __init__(self, stop: Callable[[Exception], NoReturn]) -> None:
        self._stop = stop

    def read(self, size: int | None = -1) -> NoReturn:
        frame = sys._getframe(1)
        where = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        self._stop(
            StepbenchError(
                f"the script waits for input at {where}, and it runs many times with nobody to "
                "answer; give it the answer as an argument"
            )
        )

    readline = read

    def fileno(self) -> int:
        return 0


def _restart_calls_after_children() -> None:
    """A call that waits for the guard must not fail because a DataLoader's worker has ended."""
    plain = signal.signal

    def handle(number: int, handler: Any) -> Any:
        before = plain(number, handler)
        if number == signal.SIGCHLD:
            signal.siginterrupt(number, False)
        return before

    signal.signal = handle  # type: ignore[assignment]


class Run:
    """The one run of a script that a process can hold."""

    def __init__(
        self,
        words: tuple[str, ...],
        cwd: str,
        variables: dict[str, str],
        checkout: Checkout | None,
        start: Start,
    ) -> None:
        if SCRATCH not in os.environ or hooks.state.thread is not None:
            raise StepbenchError("a script needs a confined process of its own")
        self.words, self.cwd, self.checkout, self.python = words, cwd, checkout, start.python
        self.policy = policy = cast(Policy, start.guard)
        self.inner, self.over, self.scratch = greenlet(self._main), False, os.environ[SCRATCH]
        self.beat: Callable[[], Rhythm | None] = lambda: None  # as far as it is known
        self.framework: str | None = None
        self.refused_after_loop = 0  # Such a connection takes no time from a step.
        os.environ.update(variables)
        os.chdir(cwd)
        os.environ["PWD"] = cwd
        own = variables.get("PYTHONPATH", "").split(os.pathsep)
        sys.path[:0] = map(os.path.abspath, filter(None, own))
        if checkout:
            imports.from_checkout(checkout.moved)
        scratch.begin(self.scratch, policy)
        trackers.turn_off(os.environ["TMPDIR"])
        if not policy.network:
            self._keep_offline()
        _restart_calls_after_children()
        sys.stdin = _NoInput(self.stop)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    def _keep_offline(self) -> None:
        connections.note_names(self.scratch)
        if not self.policy.enforced:
            connections.refuse_in_python(self.scratch)

    def go_offline(self) -> bool:
        """Take the network away for good. Return whether the script had it."""
        if self.policy.network:
            connections.cut(self.scratch)
            self._keep_offline()
        return self.policy.network

    def _start(self) -> None:
        own = os.environ.get("LOCAL_RANK", "0")
        first, *rest = (word.replace(launchers.LOCAL_RANK, own) for word in self.words)
        try:
            if first == "-m":
                sys.argv[:], sys.path[:0] = rest, [self.cwd]
                runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
            else:
                sys.argv[:] = first, *rest
                sys.path.insert(0, os.path.dirname(os.path.realpath(first)))
                runpy.run_path(os.path.abspath(first), run_name="__main__")
        except SystemExit as stopped:
            if stopped.code not in (None, 0):
                how = "with code" if isinstance(stopped.code, int) else "saying:"
                error = StepbenchError(f"the script exited {how} {stopped.code}")
                raise error.with_traceback(stopped.__traceback__) from None

    def _main(self) -> None:
        try:
            self._start()
        except Exception as error:
            if not self.policy.network:
                connections.note_hub(self.scratch, error)
            if not self._failed_to_upload(error):
                self._explain(error)
                raise
            self.refused_after_loop = 1
        finally:
            self.over = True

    def _failed_to_upload(self, error: Exception) -> bool:
        """Whether the script was refused the network after its loop, where it had to go on."""
        refused = (refusals.read(self.scratch, k) for k in (refusals.CONNECTION, refusals.LOOKUP))
        beat = self.beat() if any(refused) else None
        return bool(beat and beat.loops and not beat.loops[0].raised(error))

    def _leave(self) -> None:
        self.over = True
        self.inner.parent.switch(None)

    def _explain(self, error: Exception) -> None:
        """Add the remedy to an error that the script would not have had on its own."""
        words, hint = str(error), ""
        if "RANK" not in os.environ and any(n in words for n in ("RANK", "WORLD_SIZE", "MASTER_")):
            hint = "it expects a launcher, so put `torchrun --nproc-per-node 2` before it"
        elif "No such file" in words and not isinstance(error, OSError) and scratch.changed():
            hint = "C code may have missed a file or folder that exists only in the scratch folder"
        if hint and not isinstance(error, StepbenchError):
            explained = RuntimeError(f"{hint}: {type(error).__name__}: {words}")
            raise explained.with_traceback(error.__traceback__) from None

    def resume(self) -> Any:
        """Run the script until it pauses, and return what it hands over; None if it has ended."""
        return None if self.over else self.inner.switch()

    def pause(self, *handed: Any) -> None:
        if (course := hooks.state.course) and not course.steps:
            self.framework = frameworks.follow(course)
        for _ in hooks.state.marked:  # A phase of the script's goes on in the next step.
            phases.mark(None)
        before = sys.gettrace()
        self.inner.parent.switch(handed)
        if (tracer := sys.gettrace()) is not before:
            # From Python 3.12 on, a new tracer gets lines only from frames that were not paused.
            sys.settrace(None)
            sys.settrace(tracer)
        for name in hooks.state.marked:
            phases.mark(name)

    def stop(self, error: Exception) -> NoReturn:
        """Raise an error in the caller, where the script cannot catch it."""
        self.over = True
        self.inner.parent.throw(error)
        raise error

    def discover(self, mode: str | None, has_gpu: bool) -> Discovery | int:
        """Run the script's first steps, or return the number of ranks that it would start.

        `has_gpu` says whether its interpreter can use a GPU when it is not confined.
        """

        def wants(ranks: int) -> None:
            if ranks or not learner.trains:
                self.pause(ranks)

        launchers.stop_lightning(wants)
        launchers.follow_spawn(wants)
        peak, began = memory.Peak(), time.monotonic()
        learner = Learner(mode, self.pause)
        hooks.install(learner)
        log = imports.Log([self.cwd, *scratch.folders()])
        learner.at_new_place = log.leave_to_script
        self.beat = lambda: learner.look(over=True)
        (found,) = self.resume() or [learner.look(over=True)]
        if isinstance(found, int):
            return found
        if has_gpu and torch.cuda.device_count() and not torch.cuda.is_available():
            raise StepbenchError(
                "the GPU's driver does not start in a confined process, so the script has used the "
                "CPU; measure its step as a function, and report this with `stepbench doctor`"
            )
        if not found:
            raise _no_rhythm(learner)
        # Where an upload could succeed, make sure that this loop is no warm-up before the real one.
        while self.policy.network and found.steps_in(learner.events) <= Ended.MIN_STEPS:
            if not self.resume():
                break
        found = found.with_loops(learner.events)
        if self.over and found.by_call:
            found = found._replace(total=found.steps_in(learner.events))
        needs, room = peak.footprint()
        first = FirstRun(
            build_s=(learner.began or time.monotonic()) - began, needs=needs, room=room
        )
        early = lockstep.gather(log.early)
        common = {n: v for n, v in log.early.items() if all(e.get(n) == v for e in early)}
        rhythms = _in_step(found, learner)
        return Discovery(rhythms, gathering.combined(first), common, log.installed())

    def build(self, beat: Rhythm) -> Step:
        """Run the script up to its first step."""
        stepper, course = Stepper(beat, self.pause, self.stop), Course(beat)
        course.go_offline = self.go_offline if self.policy.network else None
        rewriting.report_to(Reporter(course, stepper, self._leave), beat.loops)
        hooks.state.course = course
        hooks.install(stepper)
        launchers.follow_spawn(None)
        if not self.resume():
            raise Ended("the script", None)
        self.beat = lambda: stepper.beat
        return ScriptStep(self, stepper, course)

    def about(self, beat: Rhythm) -> ScriptFields:
        def shown(path: str) -> str:
            name = os.path.relpath(self.checkout.moved(path) if self.checkout else path, self.cwd)
            return text.anonymous(path) if name.startswith("../..") else name

        refused = refusals.read(self.scratch, refusals.WRITE)
        changed = [path for path in scratch.changed() if path not in refused]
        unreached = len(refusals.read(self.scratch, refusals.CONNECTION))
        source = "the DataLoader's batches" if beat.samples == LOADER else "the model's input"
        return {
            "step": beat.words,
            "trains": beat.trains,
            "by_call": beat.by_call,
            "generates": beat.request_level is not None,
            "compiled": counters["stats"]["unique_graphs"] > 0,
            "framework": self.framework,
            "versions": self.python
            and f"Python {platform.python_version()}, torch {torch.__version__}",
            "samples_from": None if beat.samples is None else source,
            "redirected": [shown(path) for path in changed[:MAX_LISTED_FILES]],
            "redirected_count": len(changed),
            "refused": [shown(path) for path in sorted(refused)[:MAX_LISTED_FILES]],
            "refused_connections": max(0, unreached - self.refused_after_loop),
            "enforced": self.policy.enforced,
            "trackers": trackers.in_use(),
        }


def _in_step(own: Rhythm, learner: Learner) -> tuple[Rhythm, ...]:
    """Return each rank's rhythm. All first pause equally long before their first backward pass."""
    passes = (event.point for event in learner.events if event.kind == hooks.BACKWARD)
    found = lockstep.gather((own, next(passes, own.start) - own.start))
    lead = min(lead for _, lead in found)
    return tuple(each._replace(start=each.start + its - lead) for each, its in found)


def _no_rhythm(learner: Learner) -> Exception:
    if learner.trains:
        return Ended("the script", max(0, learner.updates - 1) or None)
    calls = sum(event.kind == hooks.FORWARD for event in learner.events)
    if hooks.state.optimizers or learner.mode == "train":
        infer = '; to measure its forward passes, give mode="infer" (--mode infer)'
        cause = "the script ended without training: it ran no backward pass"
        return StepbenchError(cause + infer if calls > 3 else cause)
    return StepbenchError(
        "the script ended without training, and called no model in a loop; "
        "check that these arguments start its training, and not in a subprocess"
    )


class ScriptStep(Loop):
    """Calling it runs one more of the script's steps, and returns that step's result."""

    def __init__(self, run: Run, stepper: Stepper, course: Course) -> None:
        self._run, self._stepper, self._course = run, stepper, course
        self.items: int | None = None  # the samples in the latest step; a timed step has none
        self._counted: list[int] = []  # those of every step that has them
        self.notes: list[str] = []

    @property
    def steps_taken(self) -> int:
        return self._stepper.steps

    @property
    def was_ordinary(self) -> bool:
        """Whether the latest step held no end of an epoch, and no other chore."""
        return self._course.latest_window < self._course.steps

    def __call__(self) -> Any:
        if phases.are_recorded() != hooks.state.marking:
            hooks.set_marking(phases.are_recorded())
        phases.entered.add(phases.OTHER)  # A script always has phases.
        self._stepper.bare = phases.are_left_out()
        course = self._course
        try:
            if not (handed := self._run.resume()):
                raise Ended("the script", self._stepper.steps)
        except Exception as error:
            vars(error)["stepbench_skipped"] = course.skipped
            if not course.over:
                course.end_step(last=True, holds_step=hooks.state.due)
            if not isinstance(error, Ended):  # The other ranks may have a few steps more.
                lockstep.share_failure(error)
            raise
        result, self.items = handed
        counts = self.items is not None and self.was_ordinary
        if counts and self._stepper.contradicted and self.steps_taken > 1:
            self.notes, self._counted = [REGROUPED], []
        if self.notes:
            self.items = None
        elif counts:
            self._counted.append(cast(int, self.items))
        return result

    def repeat(self, count: int, read: Callable[[], Any], ends: list[Any]) -> None:
        stepper = self._stepper
        stepper.ahead, stepper.stamp, stepper.ends = count - 1, read, ends
        self()
        ends.append(read())

    def follow(self, clock: Clock, skipping: Skipping, sample_s: float) -> None:
        course = self._course
        course.clock, course.skipping, course.sample_s = clock, skipping, sample_s
        clock.sift = course.sift

    def explorer(self, step: Step) -> Explorer:
        return Explorer(self._course, step)

    def course(self, step: Step, seconds: float) -> CourseFields | None:
        explorer = self.explorer(step)
        return lockstep.led(lambda: explorer.explore(seconds), explorer)

    def go_offline(self) -> bool:
        return self._run.go_offline()

    def script(self) -> ScriptFields:
        return self._run.about(self._stepper.beat)

    def samples(self) -> tuple[list[int], bool]:
        beat, state, counted = self._stepper.beat, hooks.state, self._counted[1:]
        if beat.samples != LOADER or not counted:
            return counted, len(set(counted)) <= 1
        drawn = state.rows / state.batches * beat.batches
        return counted, abs(fmean(counted) - drawn) <= 0.01 * drawn
