"""Reading a script's name or command line, and refusing one that cannot run."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepbench import places
from stepbench.errors import InputError, choose
from stepbench.scripts import interpreters, launchers, revisions
from stepbench.scripts.command import Script
from stepbench.scripts.guard import policy


def script(
    path: str | os.PathLike[str],
    *args: object,
    cwd: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    env: Mapping[str, object] | None = None,
    mode: str | None = None,
    network: bool = False,
    unguarded: bool = False,
    python: str | os.PathLike[str] | None = None,
) -> Script:
    """Make a workload for `measure`, `sweep`, `compare`, `profile` or `tune` from a script.

        sb.measure(sb.script("train.py", "--batch", 64))
        sb.measure(sb.script("torchrun", "--nproc-per-node", 2, "train.py"))

    The script needs no edit. What it writes goes to a scratch folder, so your files do not change,
    and it cannot reach the network.
    A sweep's parameters are added to its arguments, as `--name=value`.

    Args:
        path: The script, relative to `cwd`, or "-m" followed by a module's name. It may also be a
            launcher: `torchrun`, or `accelerate` followed by `launch`.
        *args: Its command-line arguments, one word each.
        cwd: The folder to run it in. The default is the working folder.
        revision: A git commit, branch or tag to run, in place of the working tree.
        env: Environment variables to start it with.
        mode: `train` or `infer`, to say which loop to measure. By default it is a training loop,
            unless the script only calls its model for 10 s, or until it ends.
        network: Let it reach the network, and servers on this machine. It is started many times.
        unguarded: Run it even where the kernel cannot confine it, as on macOS. Its subprocesses
            and C libraries can then change files and reach the network.
        python: The interpreter of another environment, which must have stepbench too.
    """
    folder = Path(os.path.realpath(places.expanded(cwd or ".")))
    if not folder.is_dir():
        raise InputError(f"the folder {cwd} does not exist; cwd is where the script runs")
    first = str(path)
    words = [*(first.split() if first.startswith("-m ") else [first]), *map(str, args)]
    if words[0] == "-m":
        if not re.fullmatch(r"[\w.-]+", "".join(words[1:2])):
            raise InputError("-m needs the name of a module, such as -m project.train")
    elif words[0].startswith("-"):
        raise InputError(
            f"{first} is not a Python script; give such options as variables, like PYTHONOPTIMIZE"
        )
    elif first.endswith((".sh", ".ipynb")):
        raise InputError(f"{first} is not a Python script; give a .py file, or -m and a module")
    else:
        words[0] = os.path.expanduser(words[0])
    variables = {name: str(value) for name, value in (env or {}).items()}
    launched, where = launchers.split(words), (folder, os.environ | variables)
    other = python and interpreters.find(str(python), *where)
    if launched and not python and words[0] != "-m":
        other = interpreters.of_launcher(words[0], *where)
    file = folder if launched or words[0] == "-m" else folder / words[0]
    if revision is None and not file.exists():
        hint = "; give each argument as a word of its own" if " " in first else ""
        raise InputError(f"there is no script {words[0]} in {folder}{hint}")
    if not unguarded:
        policy.require_confinement()
    return Script(
        tuple(words),
        str(folder),
        variables,
        mode and choose("mode", mode, ("train", "infer")),
        None if revision is None else revisions.find(file, str(revision)),
        bool(network),
        other or None,
    )


def from_command_line(line: str | list[str], **options: Any) -> Script:
    """Call `script` for a line such as "SEED=1 python train.py --batch 64"."""
    try:
        words = shlex.split(line) if isinstance(line, str) else list(line)
    except ValueError as error:
        raise InputError(f"cannot read the script's command line: {error}".lower()) from None
    variables = {}
    while words and (setting := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", words[0])):
        variables[setting[1]] = setting[2]
        del words[0]
    if words and re.fullmatch(r"python[\d.]*t?", os.path.basename(words[0])):
        options["python"] = words[0]
        del words[: 1 + (words[1:2] == ["-u"])]
    if not words:
        raise InputError('name a script, as in "train.py --batch 64"')
    return script(*words, env=variables, **options)
