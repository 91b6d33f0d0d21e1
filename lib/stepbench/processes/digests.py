"""A digest of Python values that is the same in any process.

Hashing a pickle would not work, since it holds a notebook cell's file name and the addresses of
tensors.
"""

import copyreg
import hashlib
import io
import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import _lru_cache_wrapper
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

Definition = FunctionType | BuiltinFunctionType | type


class Digest:
    """A module counts by its name, and so does a function or a class that can be imported.

    Attributes:
        digest: The digest of the values.
        unknown: The kinds of value among them that cannot be looked into.
    """

    def __init__(self, *values: Any) -> None:
        self.unknown: set[str] = set()
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}  # Holding an object keeps its id unique.
        self._take(values)
        self.digest = self._hash.hexdigest()
        del self._hash, self._seen

    def _take(self, root: Any) -> None:
        pending = [root]
        while pending:
            pending.extend(reversed(self._visit(pending.pop())))

    def _add(self, *words: object) -> None:
        self._hash.update(repr(words).encode(errors="backslashreplace"))

    def _note_text(self, text: str) -> None:
        self._add(text)

    def _visit(self, value: Any) -> list[Any]:
        """Hash what `value` itself is, and return its parts."""
        kind = type(value)
        if kind is str:
            self._note_text(value)
            return []
        if kind is bytes:
            self._add(hashlib.sha256(value).hexdigest())
            return []
        if value is None or kind in (bool, int, float, complex):
            self._add(value)
            return []
        if isinstance(value, io.IOBase | logging.Handler) and kind not in (io.BytesIO, io.StringIO):
            self.unknown.add(kind.__qualname__)  # Each process has its own.
            return []
        if kind is not tuple:
            if id(value) in self._seen:
                self._add("seen", self._seen[id(value)][0])
                return []
            self._seen[id(value)] = len(self._seen), value
        parts = list(self._parts(value))
        self._add(kind.__name__, len(parts))
        return parts

    def _parts(self, value: Any) -> Iterator[Any]:
        torch = sys.modules.get("torch")
        if type(value) in (tuple, list):
            yield from value
        elif type(value) is dict:
            yield from value.items()
        elif type(value) in (set, frozenset):
            yield from sorted(value, key=lambda member: _Member(member).digest)
        elif isinstance(value, ModuleType):
            self._add(value.__name__)
        elif isinstance(value, CodeType):
            self._add(value.co_code, value.co_names, value.co_varnames, value.co_exceptiontable)
            yield value.co_consts
        elif isinstance(value, Definition):
            self._add(value.__module__, value.__qualname__)
            yield from self._definition(value)
        elif isinstance(value, staticmethod | classmethod | _lru_cache_wrapper):
            yield value.__wrapped__
        elif isinstance(value, property):
            yield from (value.fget, value.fset)
        elif torch and isinstance(value, torch.Tensor):
            yield type(value), vars(value)
            if value.is_nested or torch.nn.parameter.is_lazy(value):
                self.unknown.add("a tensor without a shape")
            else:
                yield from self._tensor(value, torch)
        else:
            yield type(value)
            try:
                reducer = copyreg.dispatch_table.get(type(value))
                recipe = reducer(value) if reducer else value.__reduce_ex__(4)
            except Exception:  # Any class may refuse in its own way.
                self.unknown.add(type(value).__qualname__)
                with suppress(AttributeError):
                    yield object.__getattribute__(value, "__dict__")
                return
            for part in [recipe] if isinstance(recipe, str) else recipe:
                yield list(part) if isinstance(part, Iterator) else part

    def _definition(self, thing: Definition) -> Iterator[Any]:
        """Yield what defines a function or a class, where its name does not say it all."""
        if isinstance(thing, BuiltinFunctionType):
            if not isinstance(thing.__self__, ModuleType):
                yield thing.__self__
        elif isinstance(thing, FunctionType) and "<" in thing.__qualname__:
            yield thing.__code__, thing.__defaults__, thing.__kwdefaults__, closure(thing)

    def _tensor(self, tensor: Any, torch: ModuleType) -> Iterator[Any]:
        self._add(tensor.shape, tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad)
        if "sparse" in str(tensor.layout):
            entries = tensor.detach().to_sparse_coo().coalesce()
            yield from (entries.indices(), entries.values())
        elif not tensor.is_meta:
            dense = tensor.detach().to_dense().cpu()
            self._add(dense.stride())
            flat = dense.resolve_conj().contiguous().view(-1)
            flat = flat.as_strided(flat.shape, (1,))  # One element may have any stride.
            self._hash.update(flat.view(torch.uint8).numpy())


class _Member(Digest):
    """Orders a set's members. It stays out of their own sets, which may lead back to the first."""

    def _parts(self, value: Any) -> Iterator[Any]:
        return iter([len(value)]) if type(value) is set else super()._parts(value)


def closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an empty cell
            found[name] = cell.cell_contents
    return found
