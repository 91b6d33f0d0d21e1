"""Two listeners to a script's calls: one learns its rhythm, and one pauses it after each step."""

import itertools
import sys
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves
from torch.utils.data.dataloader import _DatasetKind

from stepbench.errors import Ended, StepbenchError
from stepbench.scripts import rhythm, statements
from stepbench.scripts.hooks import (
    BACKWARD,
    CLEAR,
    DATA,
    EPOCH,
    EVERY_KIND,
    FORWARD,
    OPENING,
    TRANSFER,
    UPDATE,
    state,
)
from stepbench.scripts.rhythm import ANY, LOADER, REQUEST, Event, Rhythm
from stepbench.timing import lockstep

MAX_UPDATES, MAX_BATCHES = 100, 512  # in one step


def _first_tensor(*values: Any) -> Tensor | None:
    if values[0] and type(values[0]) in (tuple, list) and isinstance(values[0][0], Tensor):
        return values[0][0]  # the usual case, which is much quicker this way
    return next((leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)), None)


def _batch_size(iterator: Any, batch: Any) -> int | None:
    """Return the samples in the batch that a DataLoader has just given, if that is known."""
    if not (sizes := vars(iterator).get("batch_sizes")):
        return None
    # An iterator that has resumed from a checkpoint counts batches that it never drew.
    size: int = sizes[min(iterator._num_yielded, len(sizes)) - 1]
    if iterator._dataset_kind == _DatasetKind.Iterable:  # Its last batch may be smaller.
        tensor = _first_tensor([], batch)
        if tensor is not None and tensor.ndim and size not in tensor.shape[:2]:
            return min(size, len(tensor))
    return size


def _is_loss(options: Any) -> bool:
    """A backward pass that builds a graph is a part of the forward pass, as in a penalty."""
    return not options.get("create_graph")


class Feeding:
    """The sizes that the models were given in one step, to hold the DataLoader's count against."""

    def __init__(self) -> None:
        self.sizes: dict[tuple[int, str], list[int]] = defaultdict(list)  # by module and by place
        self.has_input = False
        self.loaded: set[torch.Size] = set()  # the shapes of one sample, as DataLoaders gave them

    def drew(self, batch: Any, size: int | None) -> None:
        if (tensor := _first_tensor([], batch)) is not None and not tensor.is_nested:
            self.loaded |= {tensor.shape[1:]} if tensor.shape[:1] == (size,) else set()

    def given(self, key: int, args: Any, options: Any) -> None:
        if (tensor := _first_tensor(args, options)) is not None and tensor.ndim:
            self.has_input = True
            self.sizes[key, "rows"].append(tensor.size(0))
            is_sequence = tensor.ndim > 1 + tensor.is_floating_point() and not tensor.is_nested
            if is_sequence and tensor.shape[1:] not in self.loaded:
                self.sizes[key, "after the sequence"].append(tensor.size(1))
        if args and isinstance(args[0], list | tuple):  # as a detector takes its images
            self.sizes[key, "listed"].append(len(args[0]))

    def returned(self, key: int, result: Any) -> None:
        """A network for graphs takes all their nodes, and returns a row for each graph."""
        if (tensor := _first_tensor([], result)) is not None and tensor.ndim:
            self.sizes[key, "returned"].append(tensor.size(0))

    def contradicts(self, samples: int) -> bool:
        """A model may take the samples in parts, and several times."""
        agree = (max(n) <= samples <= sum(n) and not sum(n) % samples for n in self.sizes.values())
        return self.has_input and not (samples and any(agree))


class Names:
    """Numbers modules and optimizers by first use, which is the same in every run of a script."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Callable[[], Any], int]] = {}
        self._counts = itertools.count(), itertools.count()  # for modules, and for optimizers

    def of(self, thing: Any) -> int:
        if groups := getattr(thing, "__dict__", {}).get("param_groups"):
            # An optimizer is known by its parameters, since a script may make a new one for them.
            thing = next((group["params"][0] for group in groups if group["params"]), thing)
        held, key = self._known.get(id(thing), (None, -1))
        if held is None or held() is not thing:
            key = -1
            if not isinstance(thing, nn.Module) or next(thing.parameters(), None) is not None:
                key = next(self._counts[bool(groups)])
            self._known[id(thing)] = weakref.ref(thing), key
        return key


def _sample_of_leaves(loss: Tensor | None) -> list[Tensor]:
    """Copy some values of each parameter that the loss depends on."""
    leaves, seen, pending = [], set(), [None if loss is None else loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            leaves += [node.variable] if hasattr(node, "variable") else []
            pending += [following for following, _ in node.next_functions]
    leaves = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)] or leaves
    plain = (leaf for leaf in leaves if type(leaf.data) is Tensor and leaf.layout == torch.strided)
    held = (leaf for leaf in plain if leaf.untyped_storage().nbytes())  # FSDP frees its copies.
    return [leaf.detach().flatten()[:256].clone().nan_to_num() for leaf in held]


class Learner:
    """Notes a script's calls until they show its rhythm, and then calls `found` with it.

    `at_new_place` is called for each call from a place that is new.
    """

    def __init__(self, mode: str | None, found: Callable[[Rhythm], None]) -> None:
        self.mode, self.found, self.names = mode, found, Names()
        self.events: list[Event] = []
        self.points = self.updates = 0
        self.trains = False
        self.began: float | None = None
        self.next_look = 0
        self.modules: dict[int, tuple[str, int, bool]] = {}
        self.weights: list[Tensor] = []  # some of their values at the last backward pass
        self.at_new_place: Callable[[], None] = lambda: None
        self._stacks: dict[statements.Stack, statements.Stack] = {}

    def look(self, over: bool = False) -> Rhythm | None:
        seconds = time.monotonic() - self.began if self.began else 0.0
        found = rhythm.find(self.events, state.optimizers, self.mode, seconds, over)
        return found and found.with_loops(self.events)

    def _note(self, kind: str, *fields: Any, changed: bool = False) -> None:
        if (stack := statements.stack_of(sys._getframe())) not in self._stacks:
            self._stacks[stack] = stack
            self.at_new_place()
        event = Event(kind, self.points, *fields)
        self.events.append(event._replace(changed=changed, stack=self._stacks[stack]))

    def reach(self, kind: str, thing: Any) -> None:
        self.points += 1

    def begin(self, kind: str, thing: Any, args: Any, options: Any) -> bool:
        if kind == FORWARD:
            self.names.of(thing)
        elif kind == BACKWARD and _is_loss(options) and self.mode != "infer":
            now = [] if self.updates else _sample_of_leaves(_first_tensor([thing]))
            before = self.weights if self.trains else now
            same = len(now) == len(before) and all(map(torch.equal, now, before))
            self.weights, self.trains = now, True
            self._note(kind, changed=not same)
        return True

    def _describe(self, module: Any) -> tuple[str, int, bool]:
        if not isinstance(module, nn.Module):  # a compiled function
            return getattr(module, "__name__", "a compiled function"), 1, False
        weight = sum(each.numel() for each in module.parameters() if not is_lazy(each))
        # torch's recurrent and attention layers take the sequence first, unless they are told.
        rows = all(getattr(each, "batch_first", True) for each in module.modules())
        return type(getattr(module, "_orig_mod", module)).__name__, weight, rows and weight > 0

    def end(self, kind: str, thing: Any, result: Any, free: bool) -> None:
        if kind == DATA and _batch_size(thing, result):
            self._note(kind)
        elif kind == UPDATE and self.trains:
            self.updates += 1
            self._note(kind, self.names.of(thing), type(thing).__name__)
        elif kind == UPDATE:
            self.names.of(thing)
        elif kind == FORWARD:
            if (key := self.names.of(thing)) not in self.modules:
                self.modules[key] = self._describe(thing)
            self.began = self.began or (time.monotonic() if key >= 0 else None)
            if torch.is_grad_enabled() or not self.trains:
                self._note(kind, key, *self.modules[key])
        closes = kind == UPDATE or (
            kind == (BACKWARD if self.trains else FORWARD) and not self.updates
        )
        if closes and (self.trains or len(self.events) >= self.next_look):
            self.next_look = len(self.events) * 5 // 4
            if found := self.look():
                self.found(found)


class Stepper:
    """Calls `pause` with each step's result and samples, when the next step is about to begin.

    The first call, before the first step, has neither. Ranks must not wait for each other in the
    script while one is paused, so their pause comes straight after the update.

    A step that is `bare` has neither a result nor samples. Until the call that closes it, no other
    kind of call is heard. As many steps as are `ahead` end with `stamp()` in place of a pause.
    """

    def __init__(
        self,
        beat: Rhythm,
        pause: Callable[[Any, int | None], None],
        stop: Callable[[Exception], None],
    ) -> None:
        self.beat, self.pause, self.stop = beat, pause, stop
        self.names, self.trains, self.at_once = Names(), beat.trains, lockstep.size > 1
        self.points, self.started = 0, False
        self.steps = self.closers = self.updates = 0
        self.trained: set[int] = set()
        self.frozen: set[int] = set()  # the modules that ordinary steps call without gradients
        self.result: Any = None
        self.samples = self.waiting = 0  # those that were used, and those that are only loaded
        self.repeating, self.feeding, self.contradicted = False, Feeding(), False
        # In training: the dataset and size of each batch that no step has counted yet, and for the
        # forward passes since the last one, whether they had gradients.
        self.loaded: deque[tuple[int, int]] = deque(maxlen=MAX_BATCHES)
        self.passes: set[bool] = set()
        self.bare, self.closing = False, frozenset([beat.closer])
        self.ahead, self.ends = 0, list[Any]()
        self.stamp: Callable[[], Any] = time.perf_counter

    def _load(self, source: int, size: int) -> None:
        """Note a batch for training. One that only went through `no_grad` was an evaluation's."""
        if self.passes == {False} and self.loaded:
            last = self.loaded[-1][0]
            self.loaded = deque((each for each in self.loaded if each[0] != last), MAX_BATCHES)
        self.passes.clear()
        if torch.is_grad_enabled():
            self.loaded.append((source, size))

    def _take_batches(self) -> int:
        """Return the samples of the step that has ended. It may have fetched batches ahead."""
        count, loaded = self.beat.batches, list(self.loaded)
        sources = {source for source, _ in loaded[-count:]}
        own = [each for each in loaded if each[0] in sources]
        self.loaded = deque(own[count:], MAX_BATCHES)
        return sum(size for _, size in own[:count])

    def _note_evaluation(self, module: Any) -> None:
        if state.course and self.trains and not torch.is_grad_enabled():
            key = self.names.of(module)
            if not state.course.alert:
                self.frozen |= {key} - self.trained
                return
            training = getattr(module, "training", False)
            if key in self.trained and isinstance(module, nn.Module) and key >= 0:
                state.course.evaluation_modes.add(training)
            if key not in self.frozen and not training:
                state.course.alert.note_call()

    def next_step(self) -> None:
        course, listened = state.course, self.closing
        if course and self.started:
            course.end_step()
            listened = self.closing | {FORWARD} if course.alert else listened
        if self.ahead:
            self.ends.append(self.stamp())
            self.ahead -= 1
            self.steps += 1
            self.updates, state.due, state.heard = 0, False, listened
            return
        counted = not self.bare and self.beat.samples is not None
        if counted and self.trains and self.beat.samples == LOADER and self.started:
            self.samples = self._take_batches()
        self.contradicted = self.beat.samples == LOADER and self.feeding.contradicts(self.samples)
        self.feeding = Feeding()
        finished = self.result, (self.samples if counted else None)
        self.steps += self.started
        self.started, state.due, self.result, self.samples, self.updates = True, False, None, 0, 0
        state.scale = None if self.bare else state.scale
        self.pause(*finished)
        state.heard = listened if self.bare else EVERY_KIND
        simple = self.beat.key == ANY and self.closing == {UPDATE} and not self.at_once
        state.any_update_closes = self.bare and simple

    def reach(self, kind: str, thing: Any) -> None:
        if self.beat.key == REQUEST:  # Its loop tells when one begins.
            return
        if not self.started:
            self.points += 1
            if self.points >= self.beat.start or (kind == BACKWARD and self.trains):
                self.next_step()
        elif state.due and (self.trains or self._opens(kind, thing)):
            self.next_step()

    def _opens(self, kind: str, thing: Any) -> bool:
        if self.beat.key == LOADER:
            return kind in (EPOCH, DATA)
        return kind == FORWARD and self.names.of(thing) == self.beat.key

    def begin(self, kind: str, thing: Any, args: Any, options: Any) -> bool:
        if kind == FORWARD:
            self._note_evaluation(thing)
        if self.bare:
            if kind == BACKWARD and self.trains and _is_loss(options):
                self._close(BACKWARD)
            return True
        learning = torch.is_grad_enabled() or not self.trains
        if kind == FORWARD:
            key = self.names.of(thing)
            self.passes.add(learning)
            if key < 0 and max(self.trained, default=-1) < 0 and self.trains:
                return False  # A loss alone is no forward pass, where the model is no module.
            if learning:
                self.trained.add(key)
            elif key in self.trained and not getattr(thing, "training", False):
                return False
            if learning and key >= 0:
                self.feeding.given(key, args[isinstance(thing, nn.Module) :], options)
            if key == self.beat.samples and learning and not self.repeating:
                tensor = _first_tensor(args[1:], options)
                self.waiting += len(tensor) if tensor is not None and tensor.ndim > 1 else 0
            if not self.trains:
                self.samples, self.waiting = self.samples + self.waiting, 0
        elif kind == BACKWARD and self.trains and _is_loss(options):
            self._add_loss(thing if isinstance(thing, Tensor) else _first_tensor([thing]))
            self.samples, self.waiting = self.samples + self.waiting, 0
            self.passes.add(True)
            self.repeating = state.in_closure  # A closure goes over the same batch again.
            self._close(BACKWARD)
        if kind == CLEAR and self.beat.closer == BACKWARD:
            return False  # The update is by hand, and clearing alone is not its phase.
        return learning or kind not in (EPOCH, DATA, TRANSFER)

    def _add_loss(self, loss: Tensor | None) -> None:
        if loss is not None:
            value = loss.detach().sum()  # This copies it, since a CUDA graph reuses its output.
            value, state.scale = value if state.scale is None else value / state.scale, None
            self.result = value if self.result is None else self.result + value

    def _close(self, kind: str) -> None:
        if kind == self.beat.closer:
            self.closers += 1
            if self.closers % self.beat.every == 0:
                state.due, state.heard = True, state.heard | OPENING

    def end(self, kind: str, thing: Any, result: Any, free: bool) -> None:
        if kind == self.beat.closer and not free and FORWARD not in self.closing:
            self.closing |= {FORWARD}  # It is inside a module's call, which the step must outlast.
        if kind == FORWARD:
            self._note_evaluation(thing)
            if not self.bare and (key := self.names.of(thing)) >= 0:
                self.feeding.returned(key, result)
        if kind == DATA and not self.bare:
            self.feeding.drew(result, size := _batch_size(thing, result))
            if self.beat.samples == LOADER and size and self.trains:
                self._load(id(thing._dataset), size)
            elif self.beat.samples == LOADER:
                self.waiting += size or 0
        elif kind == FORWARD and not self.trains:
            self.result = None if self.bare else result
            state.due, state.heard = True, state.heard | OPENING
        elif kind == UPDATE:
            self.updates, self.repeating = self.updates + 1, False
            if self.beat.key == ANY or self.beat.key == self.names.of(thing):
                self._close(UPDATE)
            if self.updates > MAX_UPDATES and self.trains:
                self.stop(self._lost())
        if self.at_once and state.due and free and self.trains:
            self.next_step()

    def _lost(self) -> Exception:
        if not state.due:
            return Ended("the script's first training loop", self.steps)
        return StepbenchError(
            "the script's whole loop runs inside one compiled function or module, so its steps "
            "cannot be told apart; compile the model or the step, and not the loop"
        )
