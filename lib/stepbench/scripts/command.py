"""What to run, and the first run of it, which shows what a step is. This needs no torch."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from stepbench import host, masking
from stepbench.errors import InputError, MeasurementError, StepbenchError
from stepbench.jobs import remote
from stepbench.processes import machine, parallel
from stepbench.processes.packing import FirstRun, Start, pack
from stepbench.processes.worker import Worker, start_server
from stepbench.scripts import connections, launchers, revisions, trackers
from stepbench.scripts.guard import caches, policy
from stepbench.scripts.rhythm import Discovery, Rhythm
from stepbench.timing import lockstep
from stepbench.timing.clock import Step

if TYPE_CHECKING:
    from stepbench.scripts.running import Run

MIN_HEAVY_MODULES = 100  # Fewer are imported sooner than another fork server starts.
PRELOADED = f"{__package__}.running", f"{__package__}.scratch:install"  # by the fork server

Result = TypeVar("Result")
Within = Callable[[], AbstractContextManager[None]]


def _flags(params: Mapping[str, Any]) -> list[str]:
    """Turn a sweep's parameters into command-line flags."""
    named = {name if name.startswith("-") else f"--{name}": v for name, v in params.items()}
    return [
        name if value is True else f"{name}={value}"
        for name, value in named.items()
        if value is not False and value is not None
    ]


def _in_worker(function: Callable[[], Result], start: Start, timeout: float) -> Result:
    payload = pack(function, {})
    payload.start = start
    with Worker(payload) as worker:
        return cast(Result, worker.call(remote.case.value, payload, timeout=timeout))


@dataclass(frozen=True, repr=False)
class Launch:
    """A script that is ready to run in a worker, where calling it builds its step."""

    words: tuple[str, ...]  # what follows `python`
    cwd: str
    variables: dict[str, str]
    mode: str | None
    checkout: revisions.Checkout | None
    worker_start: Start
    rhythms: tuple[Rhythm, ...] = ()  # one for each rank
    first_run: FirstRun | None = None

    def _run(self) -> "Run":
        from stepbench.scripts.running import Run

        return Run(self.words, self.cwd, self.variables, self.checkout, self.worker_start)

    def __call__(self, **params: Any) -> Step:
        """Build the step. `params` are among the `words` already."""
        return self._run().build(self.rhythms[lockstep.rank])

    def discover(self, has_gpu: bool, within: Within | None) -> Discovery | int:
        run = self._run()
        with (within or nullcontext)():
            return run.discover(self.mode, has_gpu and not within)


@dataclass(frozen=True, repr=False)
class Script:
    """A workload that `script` returns. Keyword arguments become flags on its command line."""

    words: tuple[str, ...]
    cwd: str
    variables: dict[str, str] = field(default_factory=dict)
    mode: str | None = None
    revision: revisions.Revision | None = None
    network: bool = False
    python: str | None = None  # if it is not the caller's
    within: Within | None = None  # what its first run is made inside

    starts_ranks = True  # `workers` in a sweep means ranks, and is not one of its flags

    def __post_init__(self) -> None:
        masking.remember(self.words, self.variables)  # Its errors and its output may print them.

    @property
    def __name__(self) -> str:
        masked = masking.command(self.words)
        words = (re.sub(r"^([^=/]+=)?/(.*/)?(?=[^/])", r"\1", word) for word in masked)
        line = shlex.join(words) + (f" at {self.revision.commit[:8]}" if self.revision else "")
        return f"{line} in {Path(self.python).parents[1].name}" if self.python else line

    def __repr__(self) -> str:
        return f"<script {self.__name__}>"

    def _start(self, job: launchers.Job, cwd: str, modules: Sequence[str] = ()) -> Start:
        """Describe the fork server for this job, and start it."""
        headers, peers = caches.inductors_default(), parallel.Peers()
        ours = trackers.OFF | ({} if self.network else connections.VARIABLES)
        # Each side's sets must have the same order, as a vocabulary is often made from one.
        for name, default in (("PYTHONHASHSEED", "0"), (caches.INDUCTOR, headers)):
            ours[name] = os.environ.get(name) or default
        if job.ranks and parallel.torchrun():
            ours["MASTER_ADDR"] = (peers := parallel.peers()).master
        variables = ours | job.variables | {"PYTHONDONTWRITEBYTECODE": "1"}
        found = caches.find(os.environ | variables, cwd)
        rules = policy.Policy(found, headers, self.network, policy.can_confine(), peers)
        ahead = *modules, *PRELOADED
        start_server(start := Start(tuple(variables.items()), ahead, rules, self.python, job.ranks))
        return start

    def _job(self, workers: int, timeout: float) -> tuple[launchers.Job, revisions.Checkout | None]:
        """Check out the revision, and have a launcher say what it would start there."""
        checkout = self.revision and revisions.check_out(self.revision)
        moved = checkout.moved if checkout else str
        job = launchers.Job(self.words, self.variables, workers if workers > 1 else 0)
        if launcher := launchers.split(self.words):
            if job.ranks or parallel.torchrun():
                raise InputError(
                    "this command line starts its ranks; leave out workers and any outer torchrun"
                )
            (module, arguments), cwd = launcher, moved(self.cwd)
            ask = partial(launchers.read, module, list(map(moved, arguments)), cwd)
            if isinstance(read := _in_worker(ask, self._start(job, cwd), timeout), str):
                raise InputError(read)
            job = read._replace(variables=job.variables | read.variables)
        elif job.ranks and "OMP_NUM_THREADS" not in os.environ and not parallel.torchrun():
            job = job._replace(variables={"OMP_NUM_THREADS": "1"} | job.variables)  # as torchrun
        if self.revision and checkout:
            revisions.check_out(
                self.revision, os.path.normpath(os.path.join(self.cwd, job.words[0]))
            )
            variables = (
                checkout.variables(os.environ) | job.variables | checkout.variables(job.variables)
            )
            job = job._replace(variables=variables)
        name = "." if job.words[0] == "-m" else job.words[0]
        if not os.path.exists(needed := os.path.join(moved(self.cwd), moved(name))):
            if not checkout:
                raise InputError(f"there is no script {name} in {self.cwd}")
            name = os.path.relpath(needed, checkout.folder)
            raise InputError(f"{name} does not exist at the revision {checkout.revision.name}")
        return job, checkout

    def prepare_for_workers(
        self, params: Mapping[str, Any], timeout: float, workers: int
    ) -> Launch:
        """Run the script's first steps, to find what a step is."""
        job, checkout = self._job(workers, timeout)
        moved = checkout.moved if checkout else str
        words, cwd = tuple(map(moved, (*job.words, *_flags(params)))), moved(self.cwd)
        if job.ranks:
            parallel.require_same(repr((self.__name__, _flags(params))))
        # A GPU's first use may need rights that the script's process drops, so this comes first.
        has_gpu = machine.device() != "cpu" and not self.python
        while True:
            launch = Launch(words, cwd, job.variables, self.mode, checkout, self._start(job, cwd))
            try:
                found = _in_worker(
                    partial(launch.discover, has_gpu, self.within), launch.worker_start, timeout
                )
            except MeasurementError as error:
                if error.status == "timeout":
                    error.reason = f"the script had not reached its third step: {error.reason}"
                raise
            if isinstance(found, Discovery):
                break
            # The script would start that many ranks itself. With none, its processes were helpers.
            own = {parallel.OWN_RANKS: str(found)}
            job = job._replace(ranks=found and parallel.check(found), variables=job.variables | own)
        rhythms, first_run, early, modules = found
        if len(modules) < MIN_HEAVY_MODULES or not policy.can_confine():
            modules, early = [], {n: v for n, v in early.items() if n.startswith(host.TUNING)}
        start = self._start(job._replace(variables=job.variables | early), cwd, modules)
        return replace(launch, rhythms=rhythms, first_run=first_run, worker_start=start)

    def __call__(self, **params: Any) -> NoReturn:
        raise StepbenchError(
            "a script needs a confined process of its own, so do not call it yourself; pass it to "
            "sb.measure or sb.compare, and add flags with functools.partial(script, batch=64)"
        )
