"""Giving a worker the values that the caller's modules hold, where a fresh import has others.

This covers the user's modules that a workload may import, the tables of our own workloads, and
the `patches` of installed packages.
"""

import os
import pickle
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from stepbench import masking
from stepbench.errors import InputError
from stepbench.processes import importing, patches
from stepbench.processes.digests import Definition, Digest
from stepbench.processes.patches import Place

OURS = "stepbench.workloads."
LENDERS = "torch", "numpy", "torchvision", "timm", "transformers"  # what our workloads are made of
NOT_INSTALLED = {"__main__", "stepbench", *sys.stdlib_module_names}
IMPORTS = re.compile(r"^.*import.*$", re.MULTILINE)
# The objects of these packages belong to one process, and the worker keeps its own.
OF_A_PROCESS = {
    "asyncio",
    "concurrent",
    "multiprocessing",
    "queue",
    "socket",
    "tempfile",
    "threading",
}
# What torch leaves out when it pickles a module, a tensor or an optimizer.
NOT_PICKLED = ["_compiled_call_impl", "_post_accumulate_grad_hooks"]
NOT_PICKLED += ["_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"]
UNSENDABLE = (
    "{} is not what a fresh import gives it, and cannot be sent to the process that measures; "
    "set it in the module's file, or inside the function that builds the step"
)
EDITED = "{} is not what its file now says; reload the module, as with importlib.reload"
UNDONE = (
    "{} is patched when your modules are imported, but not in the calling process; "
    "make the patch in a function, and call that where it is wanted"
)

_first_seen: dict[str, tuple[object, str]] = {}  # each module's spec and source
patched: list[str] = []  # in a worker, the patches that it was given


class Group(NamedTuple):
    """Values that share objects, as a model and its optimizer do, and so travel together."""

    digests: dict[Place, tuple[str, str]]  # of each value's outline, and of its arrays' contents
    pickled: bytes | None
    refusal: str
    whole: bool  # whether the pickle holds all that they are
    lazy: bool  # whether their module's own functions set them


class Values(NamedTuple):
    groups: Sequence[Group] = ()
    earlier: Sequence[str] = ()  # the installed modules to import before any is patched
    patched: Sequence[Place] = ()
    patchable: Sequence[str] = ()  # the packages that the user's modules may patch when imported


class _Value(Digest):
    """The digest of a value's outline, which leaves out what its tensors and arrays contain.

    Attributes:
        arrays: Those tensors and arrays.
        held: The objects in it that could change.
        whole: Whether a pickle would keep all of it.
    """

    def _take(self, root: Any) -> None:
        self.arrays: list[Any] = []
        self.whole = True
        super()._take(root)
        fixed = Definition | ModuleType | Enum
        self.held = {key: it for key, (_, it) in self._seen.items() if not isinstance(it, fixed)}

    def digests(self) -> tuple[str, str]:
        return self.digest, Digest(self.arrays).digest

    def _definition(self, thing: Definition) -> Iterator[Any]:
        yield from super()._definition(thing)
        if isinstance(thing, FunctionType):
            yield thing.__code__.co_qualname  # A wrapper takes the name of what it wraps.
            used = map(thing.__globals__.get, thing.__code__.co_names)
            if "<" in thing.__qualname__ and thing.__module__ != "__main__":
                self.whole &= not any(type(each) in (dict, list, set) for each in used)

    def _tensor(self, tensor: Any, torch: ModuleType) -> Iterator[Any]:
        self.arrays.append(tensor)
        self.whole &= not tensor._backward_hooks
        yield len(tensor._backward_hooks or ())
        yield str((tensor.shape, tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad))

    def _parts(self, value: Any) -> Iterator[Any]:
        package = str(type(value).__module__).partition(".")[0]  # Cython's may be no text.
        if value is os.environ or value is sys.modules or package in OF_A_PROCESS:
            return
        if type(value) is OrderedDict and all(map(_is_a_hook, value.items())):
            yield from value.values()
            return
        if type(value) is np.ndarray and not value.dtype.hasobject:
            self.arrays.append(value)
            yield str((value.shape, value.dtype))
            return
        if any(str(kind.__module__).startswith("torch") for kind in type(value).__mro__):
            dropped = [name for name in NOT_PICKLED if _has(value, name)]
            self.whole &= not dropped
            yield from dropped
        yield from super()._parts(value)


def _is_a_hook(entry: tuple[Any, Any]) -> bool:
    """torch keeps a hook, and its options, under a number that is another in each process."""
    return type(entry[0]) is int and (callable(entry[1]) or entry[1] is True)


def _has(value: Any, name: str) -> bool:
    try:
        return bool(object.__getattribute__(value, name))
    except AttributeError:
        return False


def _wraps(value: Any, name: str, depth: int = 3) -> bool:
    """Whether a decorator has made this of the function with that name, as Triton's does."""
    if isinstance(value, FunctionType):
        return value.__name__ == name
    inner = list(getattr(value, "__dict__", {}).values()) if callable(value) and depth else []
    return any(_wraps(each, name, depth - 1) for each in inner)


def _inside(owner: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """Yield the values of a module or a class, with those of the classes and functions in it."""
    for name, value in list(vars(owner).items()):
        if name.startswith(("__", "_abc_")) and not isinstance(value, FunctionType):
            continue
        yield (at := (*place, name)), value
        if issubclass(type(value), type | FunctionType) and value.__module__ == place[0]:
            if isinstance(value, type) and value.__qualname__ == ".".join(at[1:]):
                yield from _inside(value, at)
            elif isinstance(value, FunctionType):
                for defaults in ("__defaults__", "__kwdefaults__"):
                    yield (*at, defaults), getattr(value, defaults)
                public = ((n, it) for n, it in vars(value).items() if not n.startswith("_"))
                yield from (((*at, n), it) for n, it in public if not callable(it))


def values_of(module: ModuleType) -> dict[Place, Any]:
    found = _inside(module, (module.__name__,))
    if module.__name__.startswith(OURS):
        return {place: value for place, value in found if place[1].isupper()}
    return dict(found)


def _reachable(payload: bytes) -> tuple[dict[ModuleType, str], set[str]]:
    """Return the modules whose values travel, with their source, and the packages that they name.

    Those are our workloads, and the user's packages that the payload names or that those import.
    """
    loaded = {n: m for n, m in list(sys.modules.items()) if type(m) is ModuleType}
    files = {m: vars(m).get("__file__") for n, m in loaded.items() if n == m.__name__ != "__main__"}
    left = {m: f for m, f in files.items() if isinstance(f, str) and patches.is_own(m.__name__, f)}
    found, texts = {m: "" for m in files if m.__name__.startswith(OURS)}, [payload]
    others, packages = {name for name in loaded if "." not in name} - NOT_INSTALLED, set(LENDERS)
    while texts:
        text = texts.pop()
        packages |= {name for name in others if name.encode() in text}
        for module in [m for m in left if m.__name__.partition(".")[0].encode() in text]:
            found[module] = patches.text_of(left.pop(module))
            texts.append(" ".join(IMPORTS.findall(found[module])).encode())
    return found, packages


def _is_edited(module: ModuleType, source: str) -> bool:
    """Reloading a module gives it a new spec."""
    spec, first = _first_seen.get(module.__name__, (None, ""))
    if spec is not module.__spec__ or spec is None:
        _first_seen[module.__name__] = module.__spec__, (first := source)
    return first != source


def gather(payload: bytes, dumps: Callable[[Any], bytes]) -> Values:
    """In the caller, pickle the values that the workload in `payload` may use."""
    sources, packages = _reachable(payload)
    edited = {module.__name__ for module, text in sources.items() if _is_edited(module, text)}
    values = {place: value for module in sources for place, value in values_of(module).items()}
    values |= (changed := patches.found(packages))
    lazy = patches.globals_in("\n".join(sources.values()))
    groups: list[tuple[dict[int, Any], dict[Place, _Value]]] = []
    for place, value in values.items():
        if not isinstance(value, Definition) and _wraps(value, place[-1]):
            continue  # It is code, and may hold a cache of compiled kernels.
        held, members = (own := _Value(value)).held, {place: own}
        for other in [group for group in groups if not held.keys().isdisjoint(group[0])]:
            groups.remove(other)
            held, members = held | other[0], members | other[1]
        groups.append((held, members))
    found = []
    for _, members in groups:
        pickled, stale = None, any(place[0] in edited for place in members)
        with suppress(Exception):  # Only a value that differs and is used has to be sent.
            pickled = None if stale else dumps({place: values[place] for place in members})
        digests = {place: each.digests() for place, each in members.items()}
        whole, is_lazy = all(it.whole for it in members.values()), {p[-1] for p in members} <= lazy
        found.append(Group(digests, pickled, EDITED if stale else UNSENDABLE, whole, is_lazy))
    patchable = sorted(packages) if any(sources.values()) else []
    return Values(found, patches.passed_by(changed, packages), list(changed), patchable)


class _Refused:
    """Stands for a value that could not be sent. Using it is an error."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(self._reason)

    __getattr__ = __call__ = __getitem__ = __iter__ = __len__ = __enter__ = __index__ = _refuse
    __float__ = __str__ = __eq__ = __add__ = __mul__ = __radd__ = __rmul__ = _refuse


def _put(place: Place, value: Any) -> None:
    owner: Any = sys.modules[place[0]]
    with suppress(AttributeError, TypeError):  # An enumeration's members cannot be set.
        for name in place[1:-1]:
            owner = getattr(owner, name)
        setattr(owner, place[-1], value)


def adopt(values: Values) -> None:
    """In a worker, give each module the caller's values as soon as it has been imported."""
    groups = values.groups
    done, replaced = set[str](), dict[int, dict[Place, Any]]()

    def change(module: ModuleType) -> None:
        done.add(module.__name__)
        own = values_of(module)
        masking.remember({place[-1]: it for place, it in own.items() if type(it) is str})
        for group in groups:
            places = [place for place in group.digests if place[0] == module.__name__]
            if id(group) not in replaced and not _filled(group, places, own):
                replaced[id(group)] = _replacements(group, own)
            for place, value in replaced.get(id(group), {}).items():
                if place[0] in done:
                    _put(place, value)

    patched.extend(".".join(place) for place in values.patched)
    for name in values.earlier:
        with suppress(ImportError):  # A package may have made it without a file of that name.
            import_module(name)
    for name in dict.fromkeys(place[0] for group in groups for place in group.digests):
        importing.after(name, change)


def refuse_undone(values: Values, imported: set[str]) -> None:
    """In a worker, refuse the patches that an import has made and that the caller has undone."""
    for place in set(patches.made_by(imported, values.patchable)).difference(values.patched):
        _put(place, _Refused(UNDONE.format(".".join(place))))


def _unpickled(group: Group) -> dict[Place, Any]:
    values = {}
    with suppress(Exception):
        values = pickle.loads(group.pickled or b"")
    masking.remember({place[-1]: it for place, it in values.items() if type(it) is str})
    return values


def _filled(group: Group, places: list[Place], own: dict[Place, Any]) -> bool:
    """If only the contents of arrays differ, as random weights do, copy those and return true.

    The worker's own objects then keep their hooks, their compilation and what they share.
    """
    ours = {place: _Value(own[place]) for place in places if place in own}
    if any(p not in ours or ours[p].digest != group.digests[p][0] for p in places):
        return False
    differing = [place for place in places if ours[place].digests() != group.digests[place]]
    theirs = _unpickled(group) if differing else {}
    try:
        for place in differing:
            for old, new in zip(ours[place].arrays, _Value(theirs[place]).arrays, strict=True):
                if isinstance(old, np.ndarray):
                    old[...] = new
                else:
                    old.detach().copy_(new.detach())
    except (KeyError, ValueError, RuntimeError):
        return False
    return True


def _replacements(group: Group, own: dict[Place, Any]) -> dict[Place, Any]:
    values = _unpickled(group) if group.whole else {}
    if not values and group.lazy and all(own.get(place) is None for place in group.digests):
        return {}  # The module makes them when they are first needed.
    for place, (outline, _) in group.digests.items():
        value = values.get(place)
        # A function that bears another's name is pickled as that name.
        mistaken = isinstance(value, FunctionType) and value is own.get(place)
        if place not in values or (mistaken and _Value(value).digest != outline):
            values[place] = _Refused(group.refusal.format(".".join(place)))
    return values
