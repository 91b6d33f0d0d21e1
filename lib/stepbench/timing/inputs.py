"""Telling a user's files from installed ones, and noticing that a file has changed."""

import hashlib
import os
import site
import sysconfig
from pathlib import Path

MAX_HASHED_BYTES = 32 * 2**20  # Larger files are known by size and modification time.
PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
INSTALLED = tuple(
    os.path.abspath(folder) + os.sep
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)
NOT_INPUTS = (*INSTALLED, PACKAGE, "/proc/", "/sys/")


def is_users(path: str | None) -> bool:
    if path is None or path.startswith(NOT_INPUTS):
        return False
    path = os.path.abspath(path)  # A cluster's modules put further package folders on the path.
    return not (
        path.startswith(NOT_INPUTS) or "/site-packages/" in path or "/dist-packages/" in path
    )


def stamp(path: str) -> str:
    """Return a string that changes when the file, or any file under the folder, changes."""
    try:
        if os.path.isdir(path):
            files = ((file, file.stat()) for file in Path(path).rglob("*") if file.is_file())
            listed = sorted((str(f.relative_to(path)), s.st_size, s.st_mtime_ns) for f, s in files)
            return hashlib.sha256(repr(listed).encode()).hexdigest()
        if not os.path.isfile(path):
            return "no file"
        if (status := os.stat(path)).st_size <= MAX_HASHED_BYTES:
            return hashlib.sha256(Path(path).read_bytes()).hexdigest()
        return f"{status.st_size} {status.st_mtime_ns}"
    except OSError:
        return "unreadable"
