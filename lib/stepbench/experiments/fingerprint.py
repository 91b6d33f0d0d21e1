"""What a workload depends on: a digest of all that can be seen, and the names of what cannot."""

import builtins
import dis
import hashlib
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from stepbench import inputs, places
from stepbench.experiments import self_contained
from stepbench.processes import module_values
from stepbench.processes.digests import Definition, Digest, closure

MAX_HASHED_BYTES = 32 * 2**20  # Larger files are known by their size and time stamps.
# Our code reads no file but those that it is given, unless it runs a script or calibrates.
OURS = re.compile(r"stepbench\.(?!scripts|prediction)")
BY_NAME = re.compile(r"stepbench\.workloads\.(cnn|scaling|user_model)\.")  # of a model
# A model's name that stands for a user's code, as net.py:build does, or for files on the Hub.
FOREIGN_MODEL = re.compile(r"(?P<file>.+):[^\W\d][\w.]*|hf/.+")
REPOSITORY = re.compile(r"(?!timm/)[\w-]+/[\w.-]+")  # on the Hub, unless it is a path here
BOOKKEEPING = {"__slotnames__", "__firstlineno__", "__dict__", "__weakref__", "_abc_impl"}


class Fingerprint(Digest):
    """A digest of some values, including the code and closures of any functions among them.

    Attributes:
        paths: The files and folders that the values name.
        mentions: Every text among them that may be a path or a variable's name.
        readers: Our own functions among the values that may read those.
        unknown: Whatever else they use that may read a file, a variable or the clock.
    """

    def _take(self, root: Any) -> None:
        self.paths: set[str] = set()
        self.mentions: set[str] = set()
        self.readers: set[str] = set()
        self._users_functions: list[FunctionType] = []
        self._in_users_code = False
        super()._take(root)
        # A user's function may compute a file's name, so it may not use our readers either.
        self._in_users_code = True
        while self._users_functions:
            function = self._users_functions.pop()
            super()._take((function.__code__, list(_used_by(function))))

    def _note_values(self, module: ModuleType) -> None:
        self._add(Digest(module_values.values_of(module)).digest)

    def _note_name(self, thing: Definition) -> None:
        name = f"{thing.__module__}.{thing.__qualname__}"
        if BY_NAME.match(name) and not self._in_users_code:
            return  # The model's name is among the values, and `_note_text` judges it.
        if not self_contained.is_known(name):
            ours = OURS.match(name) and not self._in_users_code
            (self.readers if ours else self.unknown).add(name)

    def _note_text(self, text: str) -> None:
        self._add(text, os.environ.get(text) if text.isidentifier() else None)
        if model := FOREIGN_MODEL.fullmatch(text):
            self.unknown.add(text)
            text = model["file"] or text
        exists = os.path.exists(path := os.path.expanduser(text))
        if (
            exists
            or "/" in text
            or (text.isidentifier() and (text.isupper() or text in os.environ))
        ):
            self.mentions.add(text)
        if exists and (_is_surely_a_path(path) or not self._in_users_code):
            self.paths.add(path)
        elif REPOSITORY.fullmatch(text):
            self.unknown.add(text)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, PurePath):
            self.mentions.add(str(value))
        elif isinstance(value, ModuleType):
            self.unknown.add(value.__name__)  # Nothing shows which of its functions are called.
            file = vars(value).get("__file__")
            if file and inputs.is_users(file):
                self._add(stamp(file))
                self._note_values(value)
                self.paths.add(file)
                self.mentions.add(file)
        return super()._parts(value)

    def _visit(self, value: Any) -> list[Any]:
        if isinstance(value, Definition) and not _travels(value):
            self._note_name(value)
        return super()._visit(value)

    def _definition(self, thing: Definition) -> Iterator[Any]:
        if isinstance(thing, BuiltinFunctionType):
            yield from super()._definition(thing)
        elif home := _users_home(thing):
            if not _travels(thing):
                yield sys.modules[home]
            if isinstance(thing, type):
                yield thing.__bases__
                yield {name: part for name, part in vars(thing).items() if name not in BOOKKEEPING}
            else:
                self._users_functions.append(thing)
        elif isinstance(thing, FunctionType) and "<locals>" in thing.__code__.co_qualname:
            yield thing.__code__.co_firstlineno, thing.__defaults__, thing.__kwdefaults__
            yield vars(thing), closure(thing)
        elif thing.__module__.startswith(module_values.OURS):
            self._note_values(sys.modules[thing.__module__])


class Outline(Fingerprint):
    """A digest that tells values of one name apart, such as two lambdas or two scripts.

    Code that has a name counts by that name, and a tensor by its shape. So the digest outlasts an
    edit of a function, a change of a file, and new random weights.
    """

    def _note_text(self, text: str) -> None:
        self._add(text)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, ModuleType):
            self._add(value.__name__)
        elif isinstance(value, np.ndarray):
            self._add(value.shape, str(value.dtype))
        elif is_named(value):
            self._add(value.__module__, value.__qualname__)
        elif isinstance(value, FunctionType) and value.__name__ != "<lambda>":
            self._add(value.__module__, value.__qualname__)
            yield value.__defaults__, value.__kwdefaults__, closure(value)
        else:
            yield from super()._parts(value)

    def _tensor(self, tensor: Any, torch: ModuleType) -> Iterator[Any]:
        yield str((tensor.shape, tensor.dtype, tensor.device, tensor.layout))


def is_named(value: Any) -> bool:
    """Whether this is a function or a class whose name leads to no other."""
    return isinstance(value, FunctionType | type) and "<" not in value.__qualname__


def _is_surely_a_path(path: str) -> bool:
    """A word such as "train" or "." may only happen to name a folder, and a large one."""
    return "/" in path.strip("/") or os.path.isfile(path)


def _users_home(thing: Definition) -> str | None:
    """Return the name of the module that defines a function or a class, if it is a user's."""
    if isinstance(thing, BuiltinFunctionType):
        return None
    written_in = getattr(thing, "__globals__", {}).get("__name__", thing.__module__)
    for name in (thing.__module__, written_in):  # They differ under functools.wraps.
        module = sys.modules.get(name)
        if module is None or name == "__main__" or inputs.is_users(vars(module).get("__file__")):
            return str(name)
    return None


def _travels(thing: Definition) -> bool:
    """Whether this is a user's code that a worker gets as it is here.

    The worker imports any other from its module, whose top level may read anything.
    """
    if (home := _users_home(thing)) is None:
        return False
    importable = home in sys.modules and home != "__main__" and "<" not in thing.__qualname__
    return not importable or home in cloudpickle.list_registry_pickle_by_value()


def _used_by(function: FunctionType) -> Iterator[Any]:
    """Yield every value from outside itself that a function can reach."""
    yield from (function.__defaults__, function.__kwdefaults__, vars(function))
    yield from _loaded(function.__code__, vars(builtins) | function.__globals__, closure(function))


def _loaded(code: CodeType, names: Mapping[str, Any], cells: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the globals and closure variables that this code and its inner functions load."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for number, step in enumerate(steps, 1):
        if step.opname == "IMPORT_NAME":
            yield builtins.__import__
        elif re.fullmatch(r"LOAD_\w*(GLOBALS?|NAME|DEREF)", step.opname):
            scope = cells if step.opname.endswith("DEREF") else names
            yield _followed(scope.get(step.argval), steps[number:])
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _loaded(constant, names, cells)


def _followed(value: Any, steps: Sequence[dis.Instruction]) -> Any:
    """Follow the attributes that these steps take from a module, as in torch.nn.Linear."""
    for step in steps:
        package = value.__name__.partition(".")[0] if isinstance(value, ModuleType) else None
        if package not in self_contained.PACKAGES:
            break
        if step.opname == "STORE_ATTR":  # Setting a flag reads nothing.
            return None
        if step.opname not in ("LOAD_ATTR", "LOAD_METHOD") or not hasattr(value, step.argval):
            break
        value = getattr(value, step.argval)
    return value


def _state(status: os.stat_result) -> str:
    """`cp -p` and `tar` can give other contents the same modification time, but not this ctime."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def stamp(path: str) -> str:
    """Return a string that changes when the file, or any file under the folder, changes."""
    try:
        if os.path.isdir(path):
            files = filter(Path.is_file, Path(path).rglob("*"))
            listed = sorted((str(file.relative_to(path)), _state(file.stat())) for file in files)
            return hashlib.sha256(repr(listed).encode()).hexdigest()
        if not os.path.isfile(path):
            return "no file"
        if (status := os.stat(path)).st_size <= MAX_HASHED_BYTES:
            return hashlib.sha256(Path(path).read_bytes()).hexdigest()
        return _state(status)
    except OSError:
        return "unreadable"


def stamps(prints: Sequence[Fingerprint]) -> list[str]:
    """Return a stamp for each file that these workloads are seen to depend on."""
    paths = {path for each in prints for path in each.paths}
    if any(each.unknown for each in prints):
        # Such a workload may write to a file that it names, so only its source files count.
        folders = {Path(path).parent if path.endswith(".py") else Path(path) for path in paths}
        paths = {str(file) for folder in folders for file in folder.glob("*.py")}
    elif not any(each.readers for each in prints):
        paths = set(filter(_is_surely_a_path, paths))
    return [stamp(path) for path in sorted(paths)]


@cache
def package_digest() -> str:
    """Return a digest of stepbench's code and data, and of the libraries that lend it models."""
    data = places.shipped("data")
    files = {*places.PACKAGE.rglob("*.py"), *data.glob("*/*.*")} - set(data.glob("community/*"))
    found = [stamp(str(file)) for file in sorted(files)]
    for library in ("timm", "transformers"):
        with suppress(PackageNotFoundError):
            found.append(version(library))
    return hashlib.sha256(" ".join(found).encode()).hexdigest()
