"""The files that a workload reads, its modules included, so that a change to one is noticed."""

import builtins
import hashlib
import io
import os
import site
import sys
import sysconfig
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

HASH_UP_TO = 32 * 2**20  # Larger files are known by size and modification time.
PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
INSTALLED = tuple(
    os.path.abspath(folder) + os.sep
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)
NOT_INPUTS = (*INSTALLED, PACKAGE, "/proc/", "/sys/", "/dev/")


def is_users(path: str | None) -> bool:
    if path is None or path.startswith(NOT_INPUTS):
        return False
    path = os.path.abspath(path)  # A cluster's modules put further package folders on the path.
    return not (
        path.startswith(NOT_INPUTS) or "/site-packages/" in path or "/dist-packages/" in path
    )


def stamp(path: str) -> str:
    """Something that changes when the file, or anything directly in the folder, does."""
    try:
        status = os.stat(path)
        if os.path.isdir(path):
            entries = sorted(
                (
                    entry.name,
                    *((entry.stat().st_size, entry.stat().st_mtime_ns) if entry.is_file() else ()),
                )
                for entry in os.scandir(path)
            )
            return hashlib.sha256(repr(entries).encode()).hexdigest()
        if os.path.isfile(path) and status.st_size <= HASH_UP_TO and is_users(path):
            return hashlib.sha256(Path(path).read_bytes()).hexdigest()
        return f"{status.st_size} {status.st_mtime_ns}"
    except OSError:
        return "absent"


class Watch:
    """Notes what is opened or listed inside its `with` block, and what is imported from then on.

    It wraps functions, since an audit hook could not be removed before the timing starts.
    """

    def __init__(self, named: Iterable[str]) -> None:
        self.read = set(named)
        self.written: set[str] = set()
        self.modules = set(sys.modules)
        self.started = time.time_ns()
        self._originals: list[tuple[Any, str, Callable[..., Any]]] = []

    def __enter__(self) -> Self:
        _watches.append(self)
        for owner, name in ((builtins, "open"), (io, "open"), (os, "listdir"), (os, "scandir")):
            original = getattr(owner, name)
            self._originals.append((owner, name, original))
            setattr(owner, name, self._noting(original))
        return self

    def __exit__(self, *exception: object) -> None:
        for owner, name, original in self._originals:
            setattr(owner, name, original)
        self._originals.clear()

    def _noting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            target = args[0] if args else kwargs.get("file", kwargs.get("path", "."))
            mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
            if self._originals and isinstance(target, str | bytes | os.PathLike):
                noted = self.written if set(mode) & set("wax") else self.read
                noted.add(os.path.abspath(os.fsdecode(target)))
            return original(*args, **kwargs)

        return wrapper

    def stamps(self) -> dict[str, str]:
        # Looking for packages lists every folder of the import path.
        paths = self.read - self.written - {os.path.abspath(entry) for entry in sys.path}
        paths = set(filter(is_users, paths))
        for name in sys.modules.keys() - self.modules:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            package = "." not in name and name not in sys.stdlib_module_names
            if isinstance(file, str) and (is_users(file) or package):
                paths.add(os.path.abspath(file))
        stamps = {path: stamp(path) for path in sorted(paths)}
        for path in stamps:
            with suppress(OSError):
                if self.started < os.stat(path).st_mtime_ns <= time.time_ns():
                    stamps[path] = "changed while it was measured"
        return stamps


_watches: list[Watch] = []


def stamps() -> dict[str, str]:
    """Every input of this process's workload so far, also when it has failed."""
    return {path: value for watch in _watches for path, value in watch.stamps().items()}
