"""A git revision in a temporary folder, with the user's untracked files linked into it.

The user's repository is only read. Its index, its branches and its working tree do not change.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from stepbench.errors import InputError, StepbenchError
from stepbench.processes import temporary

_copies: set[Path] = set()  # of untracked modules


class Revision(NamedTuple):
    root: str  # the working tree
    commit: str
    name: str  # as the user gave it


class Checkout(NamedTuple):
    revision: Revision
    folder: str

    def moved(self, word: str) -> str:
        """Return `word`, or its counterpart here if it is an absolute path in the working tree."""
        flag, equals, path = ("", "", word) if os.path.isabs(word) else word.partition("=")
        root = self.revision.root
        if not os.path.isabs(path) or f"{path}/".startswith(f"{self.folder}/"):
            return word
        for spelling in (os.path.normpath(path), os.path.realpath(path)):
            if f"{spelling}/".startswith(f"{root}/"):
                return flag + equals + self.folder + spelling.removeprefix(root)
        return word

    def variables(self, given: Mapping[str, str]) -> dict[str, str]:
        """Return the variables that lead into the working tree, as they lead into this revision."""

        def moved(word: str) -> str:
            new = self.moved(word)  # An untracked file is only linked, and keeps its own path.
            return word if os.path.realpath(new) == os.path.realpath(word) else new

        new = {name: os.pathsep.join(map(moved, v.split(os.pathsep))) for name, v in given.items()}
        return {name: value for name, value in new.items() if value != given[name]}


def _git(folder: Path | str, *words: str, **variables: str) -> str:
    # In a git hook, these would point every command at the user's repository and index.
    located = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "GIT_COMMON_DIR")
    environ = {name: value for name, value in os.environ.items() if name not in located}
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *words], capture_output=True, env=environ | variables
        )
    except FileNotFoundError:
        raise StepbenchError("comparing revisions needs git; install it") from None
    if done.returncode:
        raise StepbenchError(f"git failed: {' '.join(os.fsdecode(done.stderr).split())[:300]}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def find(inside: Path, name: str) -> Revision:
    """Look up a revision in the repository that holds this file or folder."""
    folder = next(each for each in (inside, *inside.parents) if each.is_dir())
    try:
        root = _git(folder, "rev-parse", "--show-toplevel")
    except StepbenchError as error:
        raise InputError(f"a revision needs the script in a git repository; {error}") from None
    try:
        commit = _git(root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    except StepbenchError:
        raise InputError(
            f"git knows no revision {name!r} here; check its spelling, or fetch it "
            f"(in CI, a branch is often called origin/{name})"
        ) from None
    return Revision(os.path.realpath(root), commit, name)


def _entries(root: Path, *command: str) -> dict[str, tuple[str, ...]]:
    """Map each path that git lists to the fields before it, of which the first is its mode."""
    rows = (row.partition("\t") for row in _git(root, *command).split("\0") if row)
    return {path: tuple(fields.split()) for fields, _, path in rows}


def _export(root: Path, commit: str, folder: Path) -> None:
    """Write a commit's files to `folder`, as a repository that borrows the user's objects."""
    folder.mkdir(parents=True, exist_ok=True)
    _git(folder, "init", "--quiet", "--template=")
    index = {"GIT_INDEX_FILE": str(folder / ".git/index")}
    whole = "-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false"
    _git(root, *whole, "read-tree", commit, **index)
    _git(root, *whole, "checkout-index", "--all", f"--prefix={folder}/", **index)
    objects = root / _git(root, "rev-parse", "--git-path", "objects")
    (folder / ".git/objects/info/alternates").write_bytes(os.fsencode(objects) + b"\n")
    (folder / ".git/HEAD").write_text(f"{commit}\n")
    for path, (mode, _, pinned) in _entries(root, "ls-tree", "-r", "-z", commit).items():
        if mode == "160000" and (root / path / ".git").exists():  # a submodule
            _export(root / path, pinned, folder / path)


def _link_untracked(real: Path, copy: Path, tracked: set[Path]) -> None:
    """Link what `real` holds into `copy`, apart from tracked files and what is there already."""
    if (real / ".git").exists() and (copy / ".git").exists():
        files = [Path(path) for path in _entries(real, "ls-files", "--stage", "-z")]
        tracked = {real / part for file in files for part in (file, *file.parents)}
    for entry in real.iterdir() if os.access(real, os.R_OK) else ():
        place = copy / entry.name
        if entry.name in (".git", "__pycache__") or place.is_symlink():
            continue
        if entry.is_dir() and not entry.is_symlink() and (place.is_dir() or entry in tracked):
            if not place.is_file():
                place.mkdir(exist_ok=True)
                _link_untracked(entry, place, tracked)
                if entry in tracked and not any(place.iterdir()):
                    place.rmdir()
        elif entry in tracked or (place.exists() and place not in _copies):
            continue
        elif tracked and entry.suffix == ".py" and entry.is_file():
            # A link's `__file__` would resolve to the working tree, and so find its files.
            shutil.copy2(entry, place)
            _copies.add(place)
        elif not (os.path.exists(entry / "__init__.py") and Path(f"{place}.py").exists()):
            place.symlink_to(entry)  # A package would hide the revision's module of that name.


@cache
def _exported(root: str, commit: str) -> Path:
    """Export a commit under a copy of its own path, so that "../data" can be linked too."""
    top = Path(tempfile.mkdtemp(dir=temporary.own()))
    _export(Path(root), commit, Path(f"{top}{root}"))
    return top


def check_out(revision: Revision, script: str = "") -> Checkout:
    top = _exported(revision.root, revision.commit)
    if script.startswith(f"{revision.root}/") and os.path.isfile(script):
        for folder in reversed(Path(script).parents):  # An untracked one is not to be a link.
            if (place := Path(f"{top}{folder}")).is_symlink() and place.resolve() == folder:
                place.unlink()
            if not (place.exists() or folder.is_symlink()):
                place.mkdir()
            if place.is_symlink() or not place.exists():
                break
    _link_untracked(Path("/"), top, set())
    return Checkout(revision, f"{top}{revision.root}")
