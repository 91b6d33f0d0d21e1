"""Following a side's real steps through its first pass and beyond. This runs in a worker.

The trace covers a dozen steps. Here the results, the optimizers' settings and each module's
`training` flag are noted further on, and across a script's epochs. `later` judges them.
"""

import math
import time
import zlib
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

from stepbench.checking import settings
from stepbench.checking.inventory import Inventory
from stepbench.checking.later import History, Reach
from stepbench.checking.recording import capturing
from stepbench.errors import Ended
from stepbench.jobs import round_runner
from stepbench.processes import child
from stepbench.timing import lockstep

HOOK = -1  # The hook keeps one key, or a compiled optimizer would be compiled again for each step.
MAX_STEPS, MAX_ENDS = 20_000, 300
SPARE_STEPS = 3  # by which a candidate's chores may take more steps than the baseline's


class Follower:
    """Stands for a step, and notes what each call of it does."""

    def __init__(self, step: Any) -> None:
        self.step, self.count = step, 0
        explorer = step.explorer(self) if hasattr(step, "explorer") else None
        self.explorer, self.course = explorer, explorer and explorer.course
        self.history = History()
        self._losses: list[float | Tensor] = []
        self._modules: list[tuple[str, nn.Module]] | None = None
        self._read: dict[str, set[Any]] = {}
        self._flags_at: str | None = "the start" if self.course else None

    @lockstep.everywhere
    def _expect_flags(self, after: str) -> None:
        self._flags_at = after

    @lockstep.everywhere
    def _note_reach(self) -> None:
        self.history.reach.steps = self.count
        self.history.random_state = zlib.crc32(torch.get_rng_state().numpy().tobytes())

    def _note_flags(self) -> None:
        if self._flags_at and self._modules:
            flags = {(name, type(each).__name__): each.training for name, each in self._modules}
            self.history.flags.setdefault(self._flags_at, flags)
            self._flags_at = None

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not (torch.compiler.is_compiling() or capturing()):
            self._note_flags()
            for group in optimizer.param_groups:
                for name, value in settings.read(optimizer, group).items():
                    self._read[name].add(value)

    @lockstep.everywhere
    def __call__(self) -> Any:
        course, ends = self.course, self.course.epochs.ends if self.course else 0
        self._read = defaultdict(set)
        _global_optimizer_pre_hooks[HOOK] = self._before_update
        try:
            result = self.step()
        finally:
            del _global_optimizer_pre_hooks[HOOK]
        self.count += 1
        if type(result) is float or (isinstance(result, Tensor) and not result.ndim):
            self._losses.append(result.detach() if isinstance(result, Tensor) else result)
        if not (course and course.skipped):
            self.history.unskipped = self.count
        if not course or self.step.was_ordinary:
            self.history.settings[ends, self.count] = dict(self._read)
            self._note_flags()  # if it has no optimizer
        if course and self._modules is None:
            self._modules = Inventory().modules
        if course and ends < course.epochs.ends <= MAX_ENDS:
            self._flags_at = f"the end of epoch {course.epochs.ends}"
        return result

    def _go_to(self, count: float, seconds: float = math.inf) -> None:
        end = time.monotonic() + seconds
        while self.count < count and time.monotonic() < end:
            self()

    def _cross(self, reach: Reach, seconds: float) -> None:
        """Go through a script's chores and its epochs' ends, in the same steps on each side."""
        explorer, course, reached = self.explorer, self.course, self.history.reach
        assert explorer and course
        explorer.set("sample_s", 0)
        explorer.settle()
        explorer.cover(1, at_end=False)
        self._expect_flags("its periodic work")
        self._go_to(reach.chores or self.count + SPARE_STEPS)
        reached.chores, end = self.count, time.monotonic() + seconds
        while reached.ends < (reach.ends if reach.steps else MAX_ENDS):
            if not explorer.end_epoch(**({"real_s": math.inf} if reach.steps else {})):
                break
            reached.ends += 1
            self.history.skipped_batches += sum(w.skipped_batches for w in course.windows[-1:])
            self._go_to(self.count + 1)
            if not reach.steps and time.monotonic() > end:
                break
        explorer.cover(1, at_end=True)
        self._expect_flags("the work of its later epochs")
        self._go_to(self.count + 1)
        self._visit_last_epoch(reach)

    def _visit_last_epoch(self, reach: Reach) -> None:
        """A schedule may part, or a script fail, only there. The sides need as many epochs."""
        explorer, course, history = self.explorer, self.course, self.history
        assert explorer and course
        epochs = round(course.epochs.epochs_in(0) or 0)
        if not (epochs and history.reach.ends) or (reach.steps and reach.epochs != epochs):
            return
        try:
            explorer.go_to_last_epoch()
            history.last_epoch = course.epochs.ends + 1
            explorer.end_epoch(0), explorer.end_epoch(0)
        except Exception as error:
            if reach.steps:  # It has borne skipped steps before, so they are not the cause.
                vars(error).pop("stepbench_skipped", None)
                raise
        else:  # If the baseline does not bear it, no candidate has to.
            history.reach.epochs = epochs

    def go_on(self, reach: Reach, seconds: float) -> None:
        try:
            self._go_to(reach.steps or MAX_STEPS, math.inf if reach.steps else seconds)
        except Exception:
            self._note_reach()
            raise
        self._note_reach()
        if self.course and seconds:
            self._cross(reach, seconds)

    def finish(self) -> History:
        losses = self._losses if len(self._losses) == self.count else []
        real = (x for x in losses if isinstance(x, float) or not (x.is_meta or x.is_complex()))
        self.history.losses = list(map(float, real))
        self.history.evaluation_modes = self.course.evaluation_modes if self.course else set()
        return self.history


def go_on(reach: Reach | None, seconds: float) -> list[History]:
    """Follow the side after its pass, and return the history of each rank.

    The baseline goes on for `seconds`, and a script as long again across its epochs. A candidate
    goes as far as the baseline's `reach`.
    """
    follower: Any = round_runner.current().followed
    try:
        lockstep.led(lambda: follower.go_on(reach or Reach(), seconds), follower, follower.explorer)
    except Ended:
        pass
    except Exception as error:
        is_script = follower.course is not None
        if is_script and (reach or follower.course.skipped):
            raise
        if is_script:  # Any other workload may simply have run out of data.
            follower.history.failure = f"step {follower.count + 1:,} ({child.classify(error)[1]})"
    return lockstep.gather(follower.finish())
