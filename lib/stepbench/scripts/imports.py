"""Watching and steering what a script imports. This runs in a worker."""

import builtins
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from stepbench import inputs
from stepbench.processes import importing
from stepbench.processes.packing import SCRATCH

PATH = str, bytes, os.PathLike
# Python's audit events for files, and how many of their arguments are paths.
FILE_EVENTS = dict.fromkeys(
    ("open", "os.mkdir", "os.remove", "os.rmdir", "os.chmod", "os.utime"), 1
)
FILE_EVENTS |= dict.fromkeys(("os.rename", "os.symlink", "os.link"), 2)
OF_A_RANK = "RANK", "WORLD_SIZE"  # how the variables end that a fork server does not have
SETTERS = "os", "collections.abc", f"{__package__}.helpers"  # the modules behind `os.environ`


def from_checkout(moved: Callable[[str], str]) -> None:
    """Import the project's modules from a revision, even if its working tree is installed."""

    def adjust(spec: ModuleSpec) -> ModuleSpec | None:
        folders = list(spec.submodule_search_locations or ())
        place = folders[0] if folders else spec.origin if spec.has_location else None
        if place is None or not inputs.is_users(place) or moved(place) == place:
            return spec
        if folders:  # The package may have another name than its folder.
            spec.submodule_search_locations = list(map(moved, folders))
        if not spec.origin or not spec.has_location:
            return spec
        if not os.path.exists(origin := moved(spec.origin)):
            if found := PathFinder.find_spec(spec.name, [os.path.dirname(moved(place))]):
                return found
            raise ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)
        loader: Any = type(spec.loader)
        spec.origin, spec.loader = origin, loader(spec.name, origin)
        return spec

    sys.path[:] = [moved(entry) if inputs.is_users(f"{entry}/") else entry for entry in sys.path]
    importing.Finder(adjust)


class _Arguments(list[str]):
    """`sys.argv`, which says when more than the script's name is read."""

    read: Callable[[], None]

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            self.read()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self.read()
        return super().__iter__()

    def __contains__(self, word: object) -> bool:
        return any(word == each for each in self)


class Log:
    """Notes what a fork server can do ahead of the script, without changing what the script gets.

    `early` holds the variables that the script sets before it imports torch. A variable that it
    sets later may affect any later import, so those imports are left to the script. So are all from
    the first one that reads the script's arguments or its rank, opens a file in one of these
    `folders`, or runs a model.
    """

    def __init__(self, folders: Iterable[str]) -> None:
        self.early: dict[str, str] = {}
        self._scratch = os.environ[SCRATCH]  # The next run has another.
        self._before, self._import = set(sys.modules), builtins.__import__
        self._last: list[str] | None = None
        self._has_torch, self._folders = False, tuple(f"{each}/" for each in folders)
        vars(builtins)["__import__"] = self._importing
        sys.argv = arguments = _Arguments(sys.argv)
        arguments.read = self.leave_to_script
        sys.addaudithook(self._noting)

        class Environ(type(os.environ)):  # type: ignore[misc]
            def __getitem__(_, name: str) -> Any:
                value = super().__getitem__(name)
                if name.endswith(OF_A_RANK):
                    self.leave_to_script()
                return value

        os.environ.__class__ = Environ

    def leave_to_script(self) -> None:
        """If an installed module is being imported, keep only those that were complete before."""
        modules = list(sys.modules.items()) if self._last is None else []
        for place, (_, module) in enumerate(modules):  # Each moves to the end once it is complete.
            spec = getattr(module, "__dict__", {}).get("__spec__")
            origin = getattr(spec, "origin", None)
            if getattr(spec, "_initializing", False) and not inputs.is_users(origin):
                self._last = [name for name, _ in modules[:place]]
                return

    def _importing(self, name: str, *args: Any, **options: Any) -> Any:
        if name.partition(".")[0] in ("torch", "torchvision"):
            self._has_torch = True
            vars(builtins)["__import__"] = self._import
        return self._import(name, *args, **options)

    def _noting(self, event: str, args: tuple[Any, ...]) -> None:
        if event in FILE_EVENTS and self._last is None:
            paths = (
                os.path.abspath(os.fsdecode(a))
                for a in args[: FILE_EVENTS[event]]
                if isinstance(a, PATH)
            )
            if any(p.startswith(self._folders) and inputs.is_users(p) for p in paths):
                self.leave_to_script()
        if event != "os.putenv" or self._last is not None:
            return
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in SETTERS:
            frame = frame.f_back
        name, value = map(os.fsdecode, args)
        if os.environ.get(name) == value or value.startswith(self._scratch):
            return
        if inputs.is_users(frame.f_code.co_filename) or "dotenv" in frame.f_code.co_filename:
            if self._has_torch:
                self._last = list(sys.modules)
            else:
                self.early[name] = value

    def installed(self) -> list[str]:
        """Return the installed modules that the script has imported. None of the user's is one."""
        names = (name for name in self._last or list(sys.modules) if name not in self._before)
        files = {n: getattr(sys.modules.get(n), "__dict__", {}).get("__file__") for n in names}
        return [
            name
            for name, file in files.items()
            if isinstance(file, str) and not inputs.is_users(file) and "__main__" not in name
        ]
