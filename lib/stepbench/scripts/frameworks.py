"""What Trainer's and Lightning's arguments say of a run: its length, and when chores are due."""

import sys
import traceback
from functools import partial
from typing import Any

from stepbench.scripts import epochs, hooks, passes
from stepbench.scripts.chores import Chore
from stepbench.scripts.course import Course
from stepbench.scripts.passes import Pass

TRAINER, LIGHTNING = "Trainer", "Lightning"
# Each of Trainer's chores: the argument for its strategy, that for its period, and its flag.
TRAINERS_CHORES = (
    ("logging_strategy", "logging_steps", "should_log"),
    ("eval_strategy", "eval_steps", "should_evaluate"),
    ("save_strategy", "save_steps", "should_save"),
)


def _is_due(course: Course, argument: str, counter: int, every: int, at_end: bool = False) -> bool:
    least = Chore.least if argument == "logging_steps" else epochs.MIN_STEPS - 1
    return course.is_due(argument, counter, partial(Chore, argument, every, at_end, least=least))


def _follow_trainer(trainer: Any, course: Course) -> None:
    class Chores(sys.modules["transformers"].TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            for strategy, period, flag in TRAINERS_CHORES:
                if getattr(args, strategy) == "steps" and (every := getattr(state, period)) > 0:
                    due = _is_due(course, period, state.global_step, int(every))
                    setattr(control, flag, getattr(control, flag) or due)

    trainer.add_callback(Chores())
    trainer._save_checkpoint = hooks.as_saving(trainer._save_checkpoint)
    course.most_steps = trainer.state.max_steps
    # Without a length, its loop over an epoch has the length of the whole run.
    course.epochs.wanted = hasattr(trainer.train_dataset, "__len__")


class _Lightning:
    """Lightning ends an epoch when its fetcher is done, and validates by the batch's number."""

    def __init__(self, trainer: Any, course: Course) -> None:
        self.trainer, self.course = trainer, course
        self.loop, self.epoch = trainer.fit_loop.epoch_loop, trainer.current_epoch
        self.this = self._new_pass()
        self._plain_test = self.loop._should_check_val_fx
        self.loop._should_check_val_fx = self._should_validate
        trainer.save_checkpoint = hooks.as_saving(trainer.save_checkpoint)
        for callback in trainer.checkpoint_callbacks:
            if every := getattr(callback, "_every_n_train_steps", 0):
                plain = callback.on_train_batch_end
                callback.on_train_batch_end = partial(self._may_save, callback, plain, every)
        course.epochs.own, course.batches_of = self.current, self._batches_of
        steps = trainer.estimated_stepping_batches
        if 0 < steps < float("inf") and trainer.lightning_module.automatic_optimization:
            course.most_steps = steps

    def _new_pass(self) -> Pass:
        batches = self.trainer.num_training_batches
        return _Shortened(self.trainer.fit_loop, batches if batches < float("inf") else None)

    def current(self) -> Pass:
        """Return the current epoch's pass, brought up to date."""
        fetched = self.trainer.fit_loop._data_fetcher.fetched
        if self.trainer.current_epoch == self.epoch:
            self.this.given = fetched + self.this.skipped
        elif fetched >= self.this.given - self.this.skipped:  # It is between two epochs.
            self.this.over = True
        else:
            self.this, self.epoch = self._new_pass(), self.trainer.current_epoch
            self.this.given = fetched
        return self.this

    def _batches_of(self, length: int | None) -> int | None:
        """Apply `limit_val_batches` to a loader's length."""
        if self.trainer.validating:
            loop = self.loop.val_loop
            for loader, most in zip(loop._combined_loader.flattened, loop.max_batches, strict=True):
                if passes.length_of(loader) == length and most < float("inf"):
                    return int(most)
        return length

    def _should_validate(self, *args: Any) -> bool:
        trainer, plain = self.trainer, self._plain_test(*args)
        if self.current().spent and self.course.epochs.apart:
            self.course.be_alert()
        every, each_epoch = trainer.val_check_batch, trainer.check_val_every_n_epoch
        if not trainer.enable_validation or every in (None, float("inf")):
            return bool(plain)
        if each_epoch and every == trainer.num_training_batches:
            if not self.loop._num_ready_batches_reached():
                return bool(plain)
            if each_epoch == 1:
                return True
            epoch = trainer.current_epoch + 1
            return _is_due(self.course, "check_val_every_n_epoch", epoch, each_epoch, True)
        batch = (self.loop.batch_idx if each_epoch else self.loop.total_batch_idx) + 1
        if (each_epoch or 1) > 1:
            batch, every = self.loop.total_batch_idx + 1, every * each_epoch
        return _is_due(self.course, "val_check_interval", batch, every)

    def _may_save(self, callback: Any, plain: Any, every: int, *args: Any, **options: Any) -> None:
        if _is_due(self.course, "every_n_train_steps", self.trainer.global_step, every):
            callback._every_n_train_steps = 1
            plain(*args, **options)
            callback._every_n_train_steps = every


class _Shortened(Pass):
    def __init__(self, fit_loop: Any, length: int | None) -> None:
        super().__init__(length)
        self._fit_loop = fit_loop

    def skip(self, count: int) -> None:
        super().skip(count)
        self._fit_loop._data_fetcher.length = (self.length or 0) - self.skipped


def follow(course: Course) -> str | None:
    """If a framework runs the current step, have it report to the course, and return its name."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module == "transformers.trainer" and function == "train":
            _follow_trainer(frame.f_locals["self"], course)
            return TRAINER
        if (
            module.endswith(("lightning.trainer.trainer", "pytorch.trainer.trainer"))
            and function == "fit"
        ):
            _Lightning(frame.f_locals["self"], course)
            return LIGHTNING
    return None
