"""Sending a script's file operations through an `Overlay`. This runs in a worker.

Python's own functions and a few libraries that write from C are redirected. The guard refuses any
write that gets past them.
"""

import builtins
import errno
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial, update_wrapper, wraps
from types import ModuleType
from typing import Any, Self

from stepbench.processes import importing
from stepbench.scripts import helpers
from stepbench.scripts.guard import policy
from stepbench.scripts.guard.caches import Additions
from stepbench.scripts.guard.seccomp import WRITE_FLAGS
from stepbench.scripts.overlay import Overlay

# Functions that open a path in C: the module, the function, the path's place and keyword, and the
# mode, which is the next argument if it is None.
NATIVE = (
    ("torch.serialization", "_open_zipfile_writer_file.__init__", 1, "name", "w"),
    ("torch._C", "ScriptModule.save", 1, "filename", "w"),
    ("torch", "UntypedStorage.from_file", 0, "filename", "r"),
    ("safetensors", "safe_open", 0, "filename", "r"),
    ("safetensors.torch", "safe_open", 0, "filename", "r"),
    ("safetensors.torch", "serialize_file", 1, "filename", "w"),
    ("safetensors.numpy", "serialize_file", 1, "filename", "w"),
    ("sqlite3", "connect", 0, "database", "a"),
    ("sqlite3.dbapi2", "connect", 0, "database", "a"),
    ("h5py", "File.__init__", 1, "name", None),
    ("torch._C", "import_ir_module", 1, "filename", "r"),
    ("tokenizers", "Tokenizer.save", 1, "path", "w"),
    ("tokenizers", "Tokenizer.from_file", 0, "path", "r"),
    ("cv2", "imwrite", 0, "filename", "w"),
    ("torch.autograd.profiler", "profile.export_chrome_trace", 1, "path", "w"),
    ("subprocess", "Popen.__init__", 10, "cwd", "r"),
)
WRITING = frozenset("wax+")  # in a mode

_view: Overlay | None = None
_local = threading.local()  # Its `plain` is true while the overlay itself is at work.


@contextmanager
def _plain() -> Iterator[None]:
    _local.plain = True
    try:
        yield
    finally:
        _local.plain = False


class _Routed:
    """Stands in for a built-in function. Like one, it does not become a method in a class."""

    __name__: str

    def __init__(self, plain: Callable[..., Any], route: Callable[..., Any]) -> None:
        self.plain, self.route = plain, route
        update_wrapper(self, plain)
        self.__module__ = {"posix": "os", "_io": "io"}.get(plain.__module__, plain.__module__)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if _view is None or getattr(_local, "plain", False):
            return self.plain(*args, **options)
        _local.plain = True
        try:
            return self.route(_view, self.plain, *args, **options)
        finally:
            _local.plain = False

    def __reduce__(self) -> str:
        return self.__name__


def _place(view: Overlay, path: Any, mode: str, dir_fd: int | None = None) -> Any:
    """Return what to open in place of `path`, for a mode as `open` takes it."""
    changes = not WRITING.isdisjoint(mode)
    if not changes and dir_fd is None and view.is_untouched(path):
        return path
    if (real := view.locate(path, dir_fd, changes)) is None:
        return path
    if changes:
        return view.writing(real, keep="w" not in mode)
    place = view.reading(real)
    # A relative path would lead elsewhere from a folder that the script has made.
    as_given = place == real and dir_fd is None and not os.getcwd().startswith(view.files)
    return path if as_given else place


def _open(view: Overlay, plain: Any, file: Any, mode: str = "r", *args: Any, **more: Any) -> Any:
    place = _place(view, file, mode)
    _local.plain = False  # An `opener` may open another path.
    return plain(place, mode, *args, **more)


def _os_open(view: Overlay, plain: Any, path: Any, flags: int, *args: Any, **more: Any) -> Any:
    mode = "w" if flags & os.O_TRUNC else "a" if flags & WRITE_FLAGS else "r"
    return plain(_place(view, path, mode, more.get("dir_fd")), flags, *args, **more)


def _using(mode: str, view: Overlay, plain: Any, path: Any, *args: Any, **more: Any) -> Any:
    return plain(_place(view, path, mode, more.get("dir_fd")), *args, **more)


def _create(view: Overlay, plain: Any, path: Any, *args: Any, **more: Any) -> Any:
    real = view.locate(path, more.get("dir_fd"))
    return plain(path if real is None else view.creating(real), *args, **more)


def _remove(view: Overlay, plain: Any, path: Any, *, dir_fd: int | None = None) -> Any:
    if (real := view.locate(path, dir_fd)) is None:
        return plain(path, dir_fd=dir_fd)
    return view.remove(real, folder=plain.__name__ == "rmdir")


def _remove_tree(view: Overlay, plain: Any, path: Any, *args: Any, **more: Any) -> None:
    if (real := view.locate(path, more.get("dir_fd"))) is None:
        plain(path, *args, **more)
    else:
        forgiving = any(args) or any(more.values())  # It was given ignore_errors or a handler.
        with suppress(OSError) if forgiving else nullcontext():
            view.remove_tree(real)


def _rename(view: Overlay, plain: Any, src: Any, dst: Any, **more: Any) -> None:
    old, new = view.locate(src, more.get("src_dir_fd")), view.locate(dst, more.get("dst_dir_fd"))
    source = src if old is None else view.taking(old, copy=new is None)
    target = dst if new is None else view.slot(new)
    try:
        plain(source, target, **more)
    except OSError as error:  # The scratch folder may be on another disk than a cache.
        if error.errno != errno.EXDEV or (old is None and new is None):
            raise
        shutil.move(source, target)


def _hard_link(view: Overlay, plain: Any, src: Any, dst: Any, **more: Any) -> None:
    old, new = view.locate(src, more.get("src_dir_fd")), view.locate(dst, more.get("dst_dir_fd"))
    plain(src if old is None else view.writing(old), dst if new is None else view.creating(new))


def _symlink(view: Overlay, plain: Any, src: Any, dst: Any, *args: Any, **more: Any) -> None:
    if (link := view.locate(dst, more.get("dir_fd"))) is not None:
        src = os.path.join(os.path.dirname(link), os.fsdecode(src))
        if target := view.locate(src, changes=False):
            src = view.reading(target) if os.path.lexists(target) else view.files + target
        dst = view.creating(link)
    plain(src, dst, *args, **more)


class _Entry:
    """An entry of a folder, with its path as the caller spelt it."""

    def __init__(self, entry: os.DirEntry[str], folder: Any) -> None:
        self._entry = entry
        self.name = os.fsencode(entry.name) if isinstance(folder, bytes) else entry.name
        self.path = os.path.join(folder, self.name)

    def __fspath__(self) -> Any:
        return self.path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)


class _Listing:
    """What `os.scandir` returns, for a folder that has changed."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __iter__(self) -> Self:
        return self

    def close(self, *exception: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close


def _list(view: Overlay, plain: Any, path: Any = None) -> Any:
    real = view.locate(folder := "." if path is None else path, changes=False)
    if real is None or (found := view.entries(real)) is None:
        return plain(_place(view, folder, "r"))
    entries = [_Entry(entry, folder) for entry in found]
    return _Listing(entries) if plain.__name__ == "scandir" else [each.name for each in entries]


ROUTES: dict[str, Callable[..., Any]] = {
    "open": _os_open,
    **dict.fromkeys(("stat", "lstat", "access", "readlink", "chdir"), partial(_using, "r")),
    **dict.fromkeys(("getxattr", "listxattr", "statvfs"), partial(_using, "r")),
    **dict.fromkeys(("chmod", "chown", "utime", "truncate", "setxattr"), partial(_using, "a")),
    **dict.fromkeys(("mkdir", "mkfifo"), _create),
    **dict.fromkeys(("remove", "unlink", "rmdir"), _remove),
    **dict.fromkeys(("rename", "replace"), _rename),
    **dict.fromkeys(("listdir", "scandir"), _list),
    "link": _hard_link,
    "symlink": _symlink,
}


def _route_native(name: str, at: int, keyword: str, mode: str | None, module: ModuleType) -> None:
    *owners, last = name.split(".")
    owner = getattr(module, owners[0], None) if owners else module
    if (plain := getattr(owner, last, None)) is None:
        return

    @wraps(plain, updated=())
    def routed(*args: Any, **options: Any) -> Any:
        path = args[at] if len(args) > at else options.get(keyword)
        if _view is None or str(path).startswith((":memory:", "file:")):
            return plain(*args, **options)
        with _plain():
            given = args[at + 1] if len(args) > at + 1 else options.get("mode")
            place = _place(_view, path, mode or given or "r")
        if len(args) > at:
            return plain(*args[:at], place, *args[at + 1 :], **options)
        return plain(*args, **options | {keyword: place})

    setattr(owner, last, routed)


@cache
def install() -> None:
    """Replace the functions, wherever modules hold them. They work as before until `begin`."""
    routes = {getattr(os, name): route for name, route in ROUTES.items() if hasattr(os, name)}
    routes |= {builtins.open: _open, shutil.rmtree: _remove_tree, io.open_code: ROUTES["stat"]}
    routed = {id(plain): _Routed(plain, route) for plain, route in routes.items()}
    spaces = [
        getattr(m, "__dict__", {}) for n, m in sys.modules.items() if n not in ("posix", "_io")
    ]
    with suppress(KeyError, AttributeError):  # for numpy.savetxt
        spaces.append(sys.modules["numpy.lib._datasource"]._file_openers._file_openers)
    for space in spaces:
        if type(space) is dict:
            space.update({name: routed[id(v)] for name, v in space.items() if id(v) in routed})
    vars(sys.modules["importlib._bootstrap_external"]).update(_os=os, _io=io)  # for imports
    for module, *how in NATIVE:
        importing.after(module, partial(_route_native, *how))  # type: ignore[arg-type]


def begin(folder: str, rules: policy.Policy) -> None:
    """Send all writes to `folder` from now on. What lies beside it is its fork server's."""
    global _view
    install()
    helpers.use_temporary(policy.make_temporary(folder, rules.headers), rules)
    helpers.run_first_when_spawned(partial(begin, folder, rules))
    _view = Overlay(folder, os.path.dirname(folder), Additions(rules.caches))


def folders() -> list[str]:
    """Return the folders in which every change to a file shows."""
    return [_view.files, _view.gone] if _view else []


def changed() -> list[str]:
    with _plain():
        return _view.changed() if _view else []
