"""What to run, and the first run of it, which shows what a step is. This needs no torch."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

from stepbench import host, masking, places
from stepbench.errors import InputError, MeasurementError, StepbenchError, choose
from stepbench.jobs import remote
from stepbench.processes import machine, parallel
from stepbench.processes.packing import FirstRun, Start, pack
from stepbench.processes.worker import Worker, start_server
from stepbench.scripts import connections, revisions, trackers
from stepbench.scripts.guard import caches, policy
from stepbench.scripts.rhythm import Rhythm
from stepbench.timing.clock import Step

if TYPE_CHECKING:
    from stepbench.scripts.running import Run

LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "srun", "mpirun", "torch.distributed.run")
MIN_HEAVY_MODULES = 100  # Fewer are imported sooner than another fork server starts.
PRELOADED = f"{__package__}.running", f"{__package__}.scratch:install"  # by the fork server


def _flags(params: Mapping[str, Any]) -> list[str]:
    """Turn a sweep's parameters into command-line flags."""
    named = {name if name.startswith("-") else f"--{name}": v for name, v in params.items()}
    return [
        name if value is True else f"{name}={value}"
        for name, value in named.items()
        if value is not False and value is not None
    ]


@dataclass(frozen=True, repr=False)
class Launch:
    """A script that is ready to run in a worker, where calling it builds its step."""

    words: tuple[str, ...]  # what follows `python`
    cwd: str
    variables: dict[str, str]
    mode: str | None
    checkout: revisions.Checkout | None
    worker_start: Start
    rhythm: Rhythm | None = None  # Several ranks find it as they start.
    first_run: FirstRun | None = None

    def _run(self) -> "Run":
        from stepbench.scripts.running import Run

        rules = cast(policy.Policy, self.worker_start.guard)
        return Run(self.words, self.cwd, self.variables, self.checkout, rules)

    def __call__(self, **params: Any) -> Step:
        """Build the step. `params` are among the `words` already."""
        return self._run().build(self.mode, self.rhythm)

    def discover(self) -> tuple[Rhythm, FirstRun, dict[str, str], list[str]]:
        return self._run().discover(self.mode)


@dataclass(frozen=True, repr=False)
class Script:
    """A workload that `script` returns. Keyword arguments become flags on its command line."""

    words: tuple[str, ...]
    cwd: str
    variables: dict[str, str] = field(default_factory=dict)
    mode: str | None = None
    revision: revisions.Revision | None = None
    network: bool = False

    starts_ranks = True  # `workers` in a sweep means ranks, and is not one of its flags

    def __post_init__(self) -> None:
        masking.remember(self.words, self.variables)  # Its errors and its output may print them.

    @property
    def __name__(self) -> str:
        masked = masking.command(self.words)
        words = (re.sub(r"^([^=/]+=)?/(.*/)?(?=[^/])", r"\1", word) for word in masked)
        return shlex.join(words) + (f" at {self.revision.commit[:8]}" if self.revision else "")

    def __repr__(self) -> str:
        return f"<script {self.__name__}>"

    def _start(self, cwd: str, variables: dict[str, str], modules: Sequence[str] = ()) -> Start:
        """Describe the fork server for these variables of the script's, and start it."""
        headers = caches.inductors_default()
        ours = trackers.OFF | ({} if self.network else connections.VARIABLES)
        # Each side's sets must have the same order, as a vocabulary is often made from one.
        for name, default in (("PYTHONHASHSEED", "0"), (caches.INDUCTOR, headers)):
            ours[name] = os.environ.get(name) or default
        variables = ours | variables | {"PYTHONDONTWRITEBYTECODE": "1"}
        found = caches.find(os.environ | variables, cwd)
        rules = policy.Policy(found, headers, self.network, policy.can_confine())
        start_server(start := Start(tuple(variables.items()), (*modules, *PRELOADED), rules))
        return start

    def prepare_for_workers(self, params: Mapping[str, Any], timeout: float, alone: bool) -> Launch:
        """Check out the revision. If it runs `alone`, without other ranks, find its steps too."""
        words, cwd = (*self.words, *_flags(params)), self.cwd
        script, variables = os.path.normpath(os.path.join(cwd, words[0])), self.variables
        checkout = self.revision and revisions.check_out(self.revision, script)
        if checkout:
            variables = checkout.variables(os.environ) | variables | checkout.variables(variables)
            words, cwd = tuple(map(checkout.moved, words)), checkout.moved(cwd)
            needed = cwd if words[0] == "-m" else os.path.join(cwd, words[0])
            if not os.path.exists(needed):
                name = os.path.relpath(needed, checkout.folder)
                raise InputError(f"{name} does not exist at the revision {checkout.revision.name}")
        if not (alone or self.network) and parallel.torchrun():
            raise InputError("torchrun's ranks meet over the network, so give network=True")
        start = self._start(cwd, variables)
        launch = Launch(words, cwd, variables, self.mode, checkout, start)
        machine.describe()  # A GPU's first use may need rights that the script's process drops.
        if not alone:
            return launch
        payload = pack(launch.discover, {})
        payload.start = start
        try:
            with Worker(payload) as worker:
                found = worker.call(remote.case.value, payload, timeout=timeout)
        except MeasurementError as error:
            if error.status == "timeout":
                error.reason = f"the script had not reached its third step, and was {error.reason}"
            raise
        rhythm, first_run, early, modules = found
        if len(modules) < MIN_HEAVY_MODULES or not policy.can_confine():
            modules, early = [], {n: v for n, v in early.items() if n.startswith(host.TUNING)}
        start = self._start(cwd, variables | early, modules)
        return replace(launch, rhythm=rhythm, first_run=first_run, worker_start=start)

    def __call__(self, **params: Any) -> NoReturn:
        raise StepbenchError(
            "a script needs a confined process of its own, so do not call it yourself; pass it to "
            "sb.measure or sb.compare, and add flags with functools.partial(script, batch=64)"
        )


def script(
    path: str | os.PathLike[str],
    *args: object,
    cwd: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    env: Mapping[str, object] | None = None,
    mode: str | None = None,
    network: bool = False,
    unguarded: bool = False,
) -> Script:
    """Make a workload for `measure`, `sweep`, `compare`, `profile` or `tune` from a script.

        sb.measure(sb.script("train.py", "--batch", 64))

    The script needs no edit. What it writes goes to a scratch folder, so your files do not change,
    and it cannot reach the network.
    A sweep's parameters are added to its arguments, as `--name=value`.

    Args:
        path: The script, relative to `cwd`, or "-m" followed by a module's name.
        *args: Its command-line arguments, one word each.
        cwd: The folder to run it in. The default is the working folder.
        revision: A git commit, branch or tag to run, in place of the working tree.
        env: Environment variables to start it with.
        mode: `train` or `infer`, to say which loop to measure. By default it is a training loop,
            unless the script only calls its model for 10 s, or until it ends.
        network: Let it reach the network, and servers on this machine. It is started many times.
        unguarded: Run it even where the kernel cannot confine it, as on macOS. Its subprocesses
            and C libraries can then change files and reach the network.
    """
    folder = Path(os.path.realpath(places.expanded(cwd or ".")))
    if not folder.is_dir():
        raise InputError(f"the folder {cwd} does not exist; cwd is where the script runs")
    first = str(path)
    words = [*(first.split() if first.startswith("-m ") else [first]), *map(str, args)]
    if words[0] == "-m":
        if not re.fullmatch(r"[\w.-]+", "".join(words[1:2])):
            raise InputError("-m needs the name of a module, such as -m project.train")
    elif words[0].startswith("-") or first.endswith((".sh", ".ipynb")):
        raise InputError(f"{first} is not a Python script; give a .py file, or -m and a module")
    else:
        words[0] = os.path.expanduser(words[0])
    if launcher := next((w for w in words[: 1 + (words[0] == "-m")] if w in LAUNCHERS), None):
        raise InputError(f"leave out {launcher}, and give the number of processes as workers")
    file = folder if words[0] == "-m" else folder / words[0]
    if revision is None and not file.exists():
        hint = "; give each argument as a word of its own" if " " in first else ""
        raise InputError(f"there is no script {words[0]} in {folder}{hint}")
    if not unguarded:
        policy.require_confinement()
    return Script(
        tuple(words),
        str(folder),
        {name: str(value) for name, value in (env or {}).items()},
        mode and choose("mode", mode, ("train", "infer")),
        None if revision is None else revisions.find(file, str(revision)),
        bool(network),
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
    if words and re.fullmatch(r"python[\d.]*", words[0]):
        del words[: 1 + (words[1:2] == ["-u"])]
    if not words:
        raise InputError('name a script, as in "train.py --batch 64"')
    return script(*words, env=variables, **options)
