"""Reading a launcher's command line, such as torchrun's, without starting its processes.

The launcher itself runs, in a worker, until it would start them. So it applies its own defaults,
configuration files and variables.
"""

import io
import os
import runpy
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from typing import Any, NamedTuple, NoReturn

from stepbench.errors import InputError, StepbenchError
from stepbench.processes import importing
from stepbench.processes.parallel import OWN_RANKS

# The words that start a launcher, and its module.
TORCHRUN, ACCELERATE = "torch.distributed.run", "accelerate.commands.launch"
MODULES: dict[tuple[str, ...], str] = {
    ("torchrun",): TORCHRUN,
    ("accelerate", "launch"): ACCELERATE,
    ("accelerate-launch",): ACCELERATE,
    **{("-m", name): name for name in (TORCHRUN, "torch.distributed.launch", ACCELERATE)},
}
OTHERS = "accelerate", "deepspeed", "srun", "mpirun", "mpiexec"
LIGHTNINGS = "lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"
LOCAL_RANK = "${local_rank}"  # Each rank puts its own in place of this, in an argument.
ONE_MACHINE = (
    "stepbench starts ranks on one machine; for several, run "
    "`torchrun --nnodes ... -m stepbench watch train.py` on each"
)


class Job(NamedTuple):
    words: tuple[str, ...]  # what follows `python`
    variables: dict[str, str]
    ranks: int  # 0 if the script is started as one plain process


class _Starting(BaseException):
    """Holds the command, the environment, the ranks and the machines that a launcher has chosen."""


def split(words: Sequence[str]) -> tuple[str, list[str]] | None:
    """If these words start a launcher, return its module and its arguments."""
    for start, module in MODULES.items():
        if (os.path.basename(words[0]), *words[1 : len(start)]) == start:
            return module, list(words[len(start) :])
    if (name := os.path.basename(words[0])) in OTHERS:
        raise InputError(f"{name} cannot start a script here; use torchrun or accelerate launch")
    return None


def _stop_before_starting() -> None:
    from torch.distributed.launcher.api import elastic_launch

    def ranks(self: Any, *args: str) -> NoReturn:
        program = sys.executable if callable(self._entrypoint) else self._entrypoint  # --run-path
        size = self._config.nproc_per_node, self._config.max_nodes
        raise _Starting([program, *args], dict(os.environ), *size)

    def process(self: Any, command: Any, *args: Any, **options: Any) -> None:
        if "ACCELERATE_MIXED_PRECISION" in (options.get("env") or ()):
            raise _Starting(command, options["env"], None, 1)
        plain(self, command, *args, **options)

    plain = subprocess.Popen.__init__
    subprocess.Popen.__init__, elastic_launch.__call__ = process, ranks  # type: ignore[method-assign, assignment]


def read(module: str, arguments: list[str], cwd: str) -> Job | str:
    """Return the job that the launcher would start, or else why it cannot be taken."""
    os.chdir(cwd)
    _stop_before_starting()
    sys.argv[:], before, said = [module, *arguments], dict(os.environ), io.StringIO()
    try:
        with redirect_stderr(said):
            runpy.run_module(module, run_name="__main__")
    except _Starting as starting:
        (program, *words), environ, ranks, machines = starting.args
    except (Exception, SystemExit) as error:
        reason = (
            said.getvalue().rpartition("error: ")[2] if isinstance(error, SystemExit) else error
        )
        return f"{module} did not accept this command line: {str(reason).strip()}"
    else:
        return f"{module} starts no script on this machine with these arguments"
    if ranks is not None and ranks < 1:
        return "the launcher needs at least one process"
    if machines > 1:
        return ONE_MACHINE
    if program != sys.executable:
        return f"the launcher would start {program}; have it start a Python script itself"
    changed = {name: value for name, value in environ.items() if before.get(name) != value}
    return Job(tuple(words[words[0] == "-u" :]), changed, ranks or 0)


def follow_spawn(wants: Callable[[int], None] | None) -> None:
    """Make the ranks of `torch.multiprocessing.spawn` ours, each of which runs its own part.

    In a first run, `wants` is called with their number, and with 0 if they end without a loop.
    """
    module, own = sys.modules["torch.multiprocessing.spawn"], os.environ.get(OWN_RANKS)
    plain = module.start_processes

    def start(
        fn: Any, args: Any = (), nprocs: int = 1, join: bool = True, *more: Any, **options: Any
    ) -> Any:
        if not join and "lightning" in getattr(fn, "__module__", ""):
            raise StepbenchError(
                "Lightning's spawned ranks cannot be followed; give strategy='ddp'"
            )
        if wants and join and own is None:
            wants(nprocs)
        if not join or own != str(nprocs):
            return plain(fn, args, nprocs, join, *more, **options)
        fn(int(os.environ["LOCAL_RANK"]), *args)
        return wants and wants(0)

    for holder in (module, sys.modules["torch.multiprocessing"]):
        vars(holder)["start_processes"] = start


def stop_lightning(wants: Callable[[int], None]) -> None:
    """Call `wants` with the number of ranks, where Lightning would start its own."""

    def change(module: Any) -> None:
        plain = module._SubprocessScriptLauncher._call_children_scripts

        def start(self: Any) -> None:
            if self.num_nodes > 1:
                raise StepbenchError(ONE_MACHINE)
            if self.num_processes > 1:
                wants(self.num_processes)
            plain(self)

        module._SubprocessScriptLauncher._call_children_scripts = start

    for package in LIGHTNINGS:
        importing.after(f"{package}.strategies.launchers.subprocess_script", change)
