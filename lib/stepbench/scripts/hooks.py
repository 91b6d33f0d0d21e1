"""Wrapping torch's entry points, to mark a script's phases and to tell a listener of its calls.

A step that gives a total time is only followed as far as it takes to find its end. Its other calls
pass through their wrappers, and the listener hears nothing of them.

torch.compile must notice nothing. While it traces, each wrapper only calls what it wraps. When one
runs between two graphs, its frame is skipped and its bookkeeping runs with compiling turned off.
"""

import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from threading import get_ident
from types import FrameType
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter

from stepbench.processes import importing
from stepbench.scripts import passes
from stepbench.scripts.course import Course
from stepbench.timing import phases
from stepbench.timing.phases import OTHER

# The kinds of call that are told apart. Those that are not in PHASES name their own phase.
DATA, TRANSFER, FORWARD, BACKWARD = "data", "transfer", "forward", "backward"
EPOCH, CLEAR, UPDATE, CLOSURE = "epoch", "clear", "update", "closure"
PHASES = {EPOCH: DATA, CLEAR: "optimizer", UPDATE: "optimizer", CLOSURE: OTHER}
EVERY_KIND = frozenset((EPOCH, DATA, TRANSFER, FORWARD, BACKWARD, CLEAR, UPDATE))
OPENING = EVERY_KIND - {TRANSFER, CLEAR}  # the calls with which a step can begin
CAN_NEST = None, FORWARD  # what may hold a backward pass or an update
TRANSFERS = "to", "cuda", "pin_memory"
Function = Callable[..., Any]


class Listener(Protocol):
    def reach(self, kind: str, thing: Any) -> None:
        """The script is about to begin a call, and could be paused here."""

    def begin(self, kind: str, thing: Any, args: Any, options: Any) -> bool:
        """A call begins. Return false if it belongs to an evaluation, and so to no phase."""

    def end(self, kind: str, thing: Any, result: Any, free: bool) -> None:
        """A call has ended. If `free`, the script could be paused here."""


class _State:
    """This is an object, since setting an attribute of a class makes Python redo its lookups."""

    listener: Listener

    def __init__(self) -> None:
        self.thread: int | None = None
        self.inside: str | None = None  # the innermost call that is being followed
        self.in_closure = False
        self.heard = EVERY_KIND  # Other calls pass straight through their wrappers.
        self.due = False  # whether the call that closes a step has been made
        self.any_update_closes = False  # Then an update only sets `due`, and is not heard.
        self.marking = False  # whether this step's phases are recorded
        self.marked: list[str] = []  # the script's own open phases
        self.optimizers = 0  # how many the script has made
        self.scale: Tensor | None = None  # by which a GradScaler has just multiplied the loss
        self.batches = self.rows = 0  # that DataLoaders have drawn
        self.course: Course | None = None  # One process that knows its steps has it.
        self.transfers: dict[str, Any] = {}  # what `Tensor` itself had, before their wrappers


state = _State()


def _skipped(function: Function) -> Function:
    skip_code(function.__code__)
    return function


@_skipped
def _follow(kind: str, thing: Any, call: Function, args: Any, options: Any, point: bool) -> Any:
    """Make a call inside its phase. `point` says whether a step can begin with it."""
    outer, listener = state.inside, state.listener
    compiler = set_eval_frame(None)
    free = outer is None and compiler is None and not state.in_closure
    if point and free:
        listener.reach(kind, thing)
        if kind not in state.heard:  # A step has begun in which such calls are not followed.
            return call(*args, **options)
    own = listener.begin(kind, thing, args, options)
    if shown := state.marking and not state.marked:  # Its own mark keeps all the time in its block.
        phases.mark(PHASES.get(kind, kind) if own else OTHER)
    state.inside = None if kind == CLOSURE else kind  # A closure's calls are followed in turn.
    set_eval_frame(compiler)
    try:
        result = call(*args, **options)
    finally:
        set_eval_frame(None)
        state.inside = outer
        if shown:
            phases.mark(None)
        set_eval_frame(compiler)
    set_eval_frame(None)
    listener.end(kind, thing, result, free)
    set_eval_frame(compiler)
    return result


def _wrap(kind: str, call: Function, at: int | None, point: bool, nests: bool = False) -> Function:
    """Wrap a function whose argument `at` is its subject. If it `nests`, a forward may hold it."""
    within = CAN_NEST if nests else (None,)

    @wraps(call)
    @_skipped
    def wrapper(*args: Any, **options: Any) -> Any:
        if is_dynamo_compiling() or kind not in state.heard or state.inside not in within:
            return call(*args, **options)
        if is_compiling() or state.thread != get_ident():
            return call(*args, **options)
        thing = call if at is None else args[at] if len(args) > at else next(iter(options.values()))
        return _follow(kind, thing, call, args, options, point)

    return wrapper


@_skipped
def _wrap_forward(frame: FrameType) -> None:
    """A layer is called from a `forward` that the script has called itself. Follow that next."""
    for kind in type(frame.f_locals.get("self")).__mro__:
        plain = vars(kind).get("forward")
        if issubclass(kind, nn.Module) and getattr(plain, "__code__", None) is frame.f_code:
            _replace(kind, forward=_wrap(FORWARD, cast(Function, plain), 0, True))


def _wrap_modules() -> None:
    plain = nn.Module.__call__

    @_skipped
    def call(self: nn.Module, *args: Any, **options: Any) -> Any:
        outermost = not is_dynamo_compiling() and FORWARD in state.heard and state.inside is None
        if outermost and state.thread == get_ident() and not is_compiling():
            if (caller := sys._getframe(1)).f_code.co_name == "forward":
                _wrap_forward(caller)
            return _follow(FORWARD, self, plain, (self, *args), options, True)
        # This does the work of `plain`, so that an inner module pays for no further call.
        if self._compiled_call_impl is not None:
            return self._compiled_call_impl(*args, **options)
        return self._call_impl(*args, **options)

    _replace(nn.Module, __call__=call)
    plain_compile = torch.compile

    @wraps(plain_compile)
    def compile(model: Any = None, *args: Any, **options: Any) -> Any:
        made = plain_compile(model, *args, **options)
        whole = model is None or made is model or isinstance(made, nn.Module | type)
        return made if whole else _wrap(FORWARD, made, None, True)

    torch.compile = compile


def _wrap_step(step: Function) -> Function:
    @wraps(step)
    @_skipped
    def wrapper(self: Optimizer, *args: Any, **options: Any) -> Any:
        if is_dynamo_compiling() or state.inside not in CAN_NEST or state.thread != get_ident():
            return step(self, *args, **options)
        if state.any_update_closes and not (args or options):  # the usual timed step
            state.inside = UPDATE
            try:
                return step(self)
            finally:
                state.inside, state.due, state.heard = None, True, OPENING
        if is_compiling():
            return step(self, *args, **options)
        closure = args[0] if args else options.get("closure")
        if not callable(closure):
            return _follow(UPDATE, self, step, (self, *args), options, False)

        @_skipped
        def followed() -> Any:
            """The closure's forward and backward passes are no part of the optimizer's phase."""
            if is_compiling() or BACKWARD not in state.heard:
                return closure()
            before, state.in_closure = state.in_closure, True
            try:
                return _follow(CLOSURE, self, closure, (), {}, False)
            finally:
                state.in_closure = before

        if args:
            return _follow(UPDATE, self, step, (self, followed, *args[1:]), options, True)
        return _follow(UPDATE, self, step, (self,), options | {"closure": followed}, True)

    vars(wrapper)["followed"] = True
    return wrapper


def _wrap_optimizers() -> None:
    patch, scale = Optimizer._patch_step_function, torch.amp.GradScaler.scale

    def patch_step(self: Optimizer) -> None:
        patch(self)
        state.optimizers += "_stepbench_seen" not in vars(self)  # Loading a state calls this again.
        vars(self)["_stepbench_seen"] = True
        if not hasattr(type(self).step, "followed"):
            _replace(type(self), step=_wrap_step(type(self).step))

    @wraps(scale)
    @_skipped
    def noting_scale(self: Any, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        if not is_compiling():
            state.scale = self._scale if self._enabled else None
        return scaled

    _replace(Optimizer, _patch_step_function=patch_step)
    _replace(Optimizer, zero_grad=_wrap(CLEAR, Optimizer.zero_grad, 0, False))
    # An update that a scaler skips still ends the step.
    scaled_step = _wrap(UPDATE, torch.amp.GradScaler.step, 1, False, nests=True)
    _replace(torch.amp.GradScaler, scale=noting_scale, step=scaled_step)


def _wrap_loaders() -> None:
    next_index: Function = _BaseDataLoaderIter._next_index
    reset: Function = _MultiProcessingDataLoaderIter._reset
    next_batch: Function = _BaseDataLoaderIter.__next__

    def noting_size(self: Any) -> Any:
        indices = next_index(self)
        if self._auto_collation and hasattr(indices, "__len__"):
            vars(self).setdefault("batch_sizes", []).append(size := len(indices))
            state.batches += 1
            state.rows += size
        return indices

    def start_again(self: Any, *args: Any, **options: Any) -> None:
        """Persistent workers keep their iterator, and finish the last pass's orders here."""
        vars(self).pop("batch_sizes", None)
        last, course = vars(self).pop("this_pass", None), state.course
        alert = course and last and course.epochs.was_cut_short(last) and course.alert
        with alert.left_out() if alert else nullcontext():
            reset(self, *args, **options)

    def counting(self: Any) -> Any:
        if state.course is None or state.thread != get_ident():
            return next_batch(self)
        if not (this := vars(self).get("this_pass")):
            this = self.this_pass = passes.Pass(passes.length_of(self))
        state.course.epochs.drawn[this] = None
        if state.course.alert:
            state.course.draw(this, self._num_workers, getattr(self, "_prefetch_factor", 0))
        try:
            if this.skipped and this.spent:
                raise StopIteration
            batch = next_batch(self)
        except StopIteration:
            this.over = True
            raise
        this.given += 1
        return batch

    _replace(DataLoader, __iter__=_wrap(EPOCH, DataLoader.__iter__, 0, True))
    fetch = _wrap(DATA, _skipped(counting), 0, True)
    _replace(_BaseDataLoaderIter, __next__=fetch, _next_index=noting_size)
    _replace(_MultiProcessingDataLoaderIter, _reset=start_again)


def as_saving(save: Function) -> Function:
    """Wrap a function that writes a checkpoint, so that an epoch's end shows its time."""

    @wraps(save)
    def wrapper(*args: Any, **options: Any) -> Any:
        if not (state.course and state.course.alert and state.thread == get_ident()):
            return save(*args, **options)
        with state.course.alert.saving():
            return save(*args, **options)

    return wrapper


def _wrap_saving() -> None:
    def wrap_safetensors(module: Any) -> None:
        module.serialize_file = as_saving(module.serialize_file)

    torch.save = torch.serialization.save = as_saving(torch.save)
    importing.after("safetensors.torch", wrap_safetensors)


def _wrap_phases() -> None:
    @_skipped
    def change(name: str | None) -> None:
        if not is_compiling() and state.thread == get_ident():
            compiler = set_eval_frame(None)
            state.marked = state.marked[:-1] if name is None else [*state.marked, name]
            phases.mark(name)
            set_eval_frame(compiler)

    enter, leave = _skipped(lambda self: change(self.name)), _skipped(lambda *_: change(None))
    _replace(phases.phase, __enter__=enter, __exit__=leave)


def _replace(owner: Any, **functions: Function) -> None:
    for name, function in functions.items():
        setattr(owner, name, function)


def _wrap_transfer(name: str) -> Function:
    plain = getattr(Tensor, name)

    @_skipped
    def wrapper(self: Tensor, *args: Any, **options: Any) -> Any:
        if is_compiling() or type(self) in (Tensor, nn.Parameter):
            if is_compiling() or state.inside is not None or state.thread != get_ident():
                return plain(self, *args, **options)
            if isinstance(args[0], torch.dtype) if args else options.keys() == {"dtype"}:
                return plain(self, *args, **options)
            return _follow(TRANSFER, self, plain, (self, *args), options, False)
        # A subclass is told which function was called, and may know only torch's own.
        setattr(Tensor, name, plain)
        try:
            return plain(self, *args, **options)
        finally:
            setattr(Tensor, name, wrapper)

    return wrapper


def set_marking(wanted: bool) -> None:
    """Turn the marks on or off between two steps. Transfers are wrapped only while they are on.

    Call this after the script's imports, whose tables of functions must hold torch's own.
    """
    state.marking = wanted
    for name in TRANSFERS:
        if wanted:
            state.transfers[name] = vars(Tensor).get(name)
            setattr(Tensor, name, _wrap_transfer(name))
        elif earlier := state.transfers.pop(name):
            setattr(Tensor, name, earlier)
        else:
            delattr(Tensor, name)


def install(listener: Listener) -> None:
    """Follow the calls of this thread, for as long as the process lives."""
    state.listener, state.thread = listener, get_ident()
    os.register_at_fork(after_in_child=lambda: setattr(state, "thread", None))
    _wrap_modules()
    _wrap_optimizers()
    _wrap_loaders()
    _wrap_saving()
    _wrap_phases()
    for name in ("backward", "grad"):
        followed = _wrap(BACKWARD, getattr(torch.autograd, name), 0, True, nests=True)
        setattr(torch.autograd, name, followed)
