"""Finding the Python that a command line names, and making sure that it can run a worker."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepbench import places
from stepbench.errors import InputError

USUAL_NAMES = "python", "python3"
# What any Python 3 can say of itself, without importing torch.
QUESTION = """
import importlib.util, json, sys
found = {name: importlib.util.find_spec(name) for name in ("stepbench", "torch")}
files = {name: spec and spec.origin for name, spec in found.items()}
print(json.dumps(dict(files, prefix=sys.prefix, version=sys.version_info[:2])))
"""
OLDEST = [3, 11]


def _ask(python: str, environ: Mapping[str, str]) -> dict[str, Any]:
    try:
        done = subprocess.run(
            [python, "-c", QUESTION],
            cwd="/",
            env=environ,
            input="",
            capture_output=True,
            text=True,
            timeout=120,
        )
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.TimeoutExpired, IndexError, ValueError):
        raise InputError(
            f"{python} does not run as Python 3; name an environment's bin/python"
        ) from None


def _code(package: Path) -> dict[Path, bytes]:
    return {file.relative_to(package): file.read_bytes() for file in package.rglob("*.py")}


def _install(python: str, *options: str) -> str:
    clone = places.PACKAGE.parents[1]
    source = str(clone) if (clone / "pyproject.toml").exists() else "/path/to/stepbench's/clone"
    return shlex.join([python, "-m", "pip", "install", *options, source])


def _search(cwd: Path, environ: Mapping[str, str]) -> str:
    return os.pathsep.join(str(cwd / folder) for folder in os.get_exec_path(environ))


def find(name: str, cwd: Path, environ: Mapping[str, str]) -> str | None:
    """Return the path of the interpreter `name`, or None if it is that of this environment.

    A plain `python` that is missing or has no torch cannot be meant, and so stands for this one.
    """
    given = os.path.expanduser(name)
    path = shutil.which(cwd / given if os.sep in given else given, path=_search(cwd, environ))
    usual = name in USUAL_NAMES
    if path is None and not usual:
        raise InputError(
            f"there is no interpreter {name}; name one that exists, such as .venv/bin/python, and "
            f"install stepbench for it: {_install(name)}"
        )
    # The link is not followed, since an environment is known by its folder.
    if path is None or (path := os.path.abspath(path)) == sys.executable:
        return None
    found = _ask(path, environ)
    if os.path.samefile(found["prefix"], sys.prefix) or (usual and not found["torch"]):
        return None
    if found["version"] < OLDEST:
        raise InputError(
            "{} is Python {}.{}, and stepbench needs {}.{}".format(name, *found["version"], *OLDEST)
        )
    if not (found["stepbench"] and found["torch"]):
        lacking = "torch" if found["stepbench"] else "stepbench"
        raise InputError(f"{name} lacks {lacking}; install it with: {_install(path)}")
    if _code(Path(found["stepbench"]).parent) != _code(places.PACKAGE):
        again = _install(path, "--force-reinstall", "--no-deps")
        raise InputError(f"{name} has another version of stepbench; install this one with: {again}")
    return path


def of_launcher(name: str, cwd: Path, environ: Mapping[str, str]) -> str | None:
    """Return the interpreter beside a launcher such as `torchrun`, as `find` does."""
    given = os.path.expanduser(name)
    if os.sep in given:
        return find(os.path.join(os.path.dirname(given), "python"), cwd, environ)
    python = (path := shutil.which(name, path=_search(cwd, environ))) and shutil.which(
        "python", path=os.path.dirname(path)
    )
    return find(python, cwd, environ) if python else None
