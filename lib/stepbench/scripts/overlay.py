"""A writable view of the file system whose changes all land in one folder.

A changed file lives under `files/`, at a copy of its own path. A deleted one has a marker in
`gone/`. All of that is on disk, so a DataLoader's workers and other ranks share the view.
"""

import errno
import hashlib
import mmap
import os
import shutil
import stat
from functools import lru_cache
from importlib.machinery import PathFinder
from os.path import dirname, isdir, islink, lexists, realpath
from pathlib import Path, PurePath
from typing import Any

from stepbench import text
from stepbench.errors import StepbenchError
from stepbench.scripts.guard.caches import Additions
from stepbench.scripts.guard.files import is_system

MAX_COPY_BYTES = 2**31
MAX_KNOWN_FOLDERS, VERSION_BYTES = 32_768, 8

_real_folder = lru_cache(MAX_KNOWN_FOLDERS)(realpath)


def _exists(path: str) -> bool:
    return os.access(path, os.F_OK, follow_symlinks=False)  # lexists is slower, as it raises.


def _refuse(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


class Overlay:
    """Its methods take paths from `locate`, and need the functions of `os` as they really are."""

    def __init__(self, folder: str, passed: str, added: Additions) -> None:
        self.files, self.gone = f"{folder}/files", f"{folder}/gone"
        self.any_gone = f"{folder}/any-gone"  # Until it exists, no read need look for a marker.
        self.passed, self.added = f"{passed}/", added
        for each in (self.files, self.gone):
            os.makedirs(each, exist_ok=True)
        with open(f"{folder}/version", "a+b") as file:
            file.truncate(VERSION_BYTES)
            self._version = mmap.mmap(file.fileno(), VERSION_BYTES)  # Any process may change it.
        self._is_untouched = lru_cache(MAX_KNOWN_FOLDERS)(self._look_at)

    def _look_at(self, folder: str, version: bytes) -> bool:
        """The `version` is only a part of the cache's key, so any change has it look again."""
        if folder.startswith(self.files) or not isdir(folder) or _exists(self.any_gone):
            return False
        return not _exists(self.files + _real_folder(folder))

    def is_untouched(self, path: Any) -> bool:
        """Whether nothing has changed in the path's folder, so that it can be read as it is.

        A loader may read thousands of files in a step, so this must not ask the disk again.
        """
        if not isinstance(path, str | PurePath):
            return False
        folder, slash, name = str(path).rpartition("/")
        if not (folder + slash).startswith("/"):
            folder = f"{os.getcwd()}/{folder}"
        return name not in ("", ".", "..") and self._is_untouched(folder, self._version[:])

    def _note_change(self) -> None:
        self._version[:] = os.urandom(VERSION_BYTES)

    def _goes_to_cache(self, path: str) -> bool:
        """Whether a cache's own library adds to it here, or changes only what it may."""
        cache = self.added.cache_of(path)
        if not (cache and cache.is_being_filled()) or self.reading(path) != path:
            return False
        if not lexists(path) and isdir(dirname(path)):
            self.added.paths.add(path)
        return self.added.may_change(path)

    def locate(self, path: Any, dir_fd: int | None = None, changes: bool = True) -> str | None:
        """Return the absolute path that a call means, or None if it may go ahead as it is."""
        if not isinstance(path, str | bytes | os.PathLike) or not (full := os.fsdecode(path)):
            return None
        if not full.startswith("/"):
            base = os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
            full = f"{base}/{full}"
        parent, _, name = full.removeprefix(self.files).rstrip("/").rpartition("/")
        if name in ("", ".", ".."):
            real = realpath(f"{parent}/{name}")
        else:
            real = f"{_real_folder(parent or '/').rstrip('/')}/{name}"
        if f"{real}/".startswith(self.passed) or is_system(real):
            return None
        return None if changes and self._goes_to_cache(real) else real

    def _marker(self, path: str) -> str:
        return f"{self.gone}/{hashlib.sha1(os.fsencode(path)).hexdigest()}"

    def _hide(self, path: str) -> None:
        if lexists(path):
            os.makedirs(dirname(self.files + path), exist_ok=True)  # `entries` looks for it.
            Path(self._marker(path)).write_bytes(os.fsencode(path))
            Path(self.any_gone).write_bytes(b"")
            self._note_change()

    def reading(self, path: str) -> str:
        """Return where the path's current content is."""
        place = self.files + path
        if not (_exists(dirname(place)) or _exists(self.any_gone)):
            return path
        if _exists(self._marker(path)):
            return place
        return place if _exists(place) and not (isdir(path) and not islink(place)) else path

    def slot(self, path: str) -> str:
        """Return the path's place in this folder, with its parent made if the real one exists."""
        place = self.files + path
        if not f"{(parent := realpath(dirname(place)))}/".startswith(f"{self.files}/"):
            return self.slot(os.path.join(parent, os.path.basename(path)))  # through a link
        if path.endswith(".py"):  # The real folder's time, which imports go by, does not change.
            PathFinder.invalidate_caches()
        if isdir(self.reading(dirname(path))):
            os.makedirs(parent, exist_ok=True)
        self._note_change()
        return place

    def writing(self, path: str, keep: bool = True) -> str:
        """Return a place to change the path at. With `keep`, it starts as a copy."""
        place, source = self.slot(path), realpath(self.reading(path))
        if source.startswith(f"{self.files}/"):
            return place
        if os.path.exists(source) and not (isdir(source) or os.path.isfile(source)):
            return source  # a device or a pipe
        if islink(place):
            os.unlink(place)
        if isdir(source):
            os.makedirs(place, exist_ok=True)
        elif os.path.isfile(source) and not keep:
            Path(place).touch()
        elif os.path.isfile(source):
            if os.path.getsize(source) > MAX_COPY_BYTES:
                raise StepbenchError(
                    f"the script opens {path} for writing, and it is too large to copy for each "
                    f"run (over {text.memory(MAX_COPY_BYTES)}); open it for reading only"
                )
            shutil.copy2(source, place)
        return place

    def creating(self, path: str) -> str:
        """Return the place for a new folder or link."""
        if lexists(self.reading(path)):
            raise _refuse(errno.EEXIST, path)
        return self.slot(path)

    def entries(self, path: str) -> list[os.DirEntry[str]] | None:
        """List a folder, or return None if nothing in it has changed."""
        path = realpath(current := self.reading(path)).removeprefix(self.files)
        if not isdir(self.files + path):
            return None
        real = os.scandir(path) if isdir(path) and isdir(current) else ()
        found = {each.name: each for each in real if not _exists(self._marker(each.path))}
        return list((found | {each.name: each for each in os.scandir(self.files + path)}).values())

    def _names(self, path: str) -> list[str]:
        entries = self.entries(path)
        return os.listdir(self.reading(path)) if entries is None else [e.name for e in entries]

    def _is_folder(self, path: str) -> bool:
        return stat.S_ISDIR(os.lstat(self.reading(path)).st_mode)

    def remove(self, path: str, folder: bool) -> None:
        if self._is_folder(path) != folder:
            raise _refuse(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and self._names(path):
            raise _refuse(errno.ENOTEMPTY, path)
        if lexists(place := self.slot(path)):
            (os.rmdir if folder else os.unlink)(place)
        self._hide(path)

    def remove_tree(self, path: str) -> None:
        if folder := self._is_folder(path):
            for name in self._names(path):
                self.remove_tree(f"{path}/{name}")
        self.remove(path, folder)

    def taking(self, path: str, copy: bool) -> str:
        """Return a place that holds the path's content, which the caller will move away."""
        place = self.slot(path)
        if self._is_folder(path):
            os.makedirs(place, exist_ok=True)
            for name in self._names(path):
                self.taking(f"{path}/{name}", copy)
        elif copy:
            self.writing(path)
        elif not lexists(place):
            os.symlink(path, place)  # `writing` makes a copy, if it comes to that.
        self._hide(path)
        return place

    def changed(self) -> list[str]:
        """Return the paths of the files that were written, moved or deleted."""
        written = (f"{top}/{name}" for top, _, names in os.walk(self.files) for name in names)
        deleted = (os.fsdecode(marker.read_bytes()) for marker in Path(self.gone).iterdir())
        return sorted({*(path.removeprefix(self.files) for path in written), *deleted})
