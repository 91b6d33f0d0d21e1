"""Executing a notebook with papermill, and replaying it with nbval, in this very environment."""

import json
import logging
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nbformat
import papermill
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from stepbench import host, masking, text
from stepbench.errors import OUT_OF_TIME, StepbenchError
from stepbench.progress import MEASURE
from stepbench.report import copies, sockets, trust
from stepbench.report.passes import VARIABLE, Pass
from stepbench.report.run import PAGES

KERNEL = "stepbench"
REPLAY_CELL_TIMEOUT, START_TIMEOUT = 600, 300
MAX_KERNELS, KERNEL_BYTES = 8, 2**30


class NotebookFailed(StepbenchError):
    """A notebook did not run to its end."""


@contextmanager
def kernel_environment(measure: bool) -> Iterator[dict[str, str]]:
    """Variables under which a kernel is this interpreter, free of the user's IPython profile."""
    with tempfile.TemporaryDirectory(prefix="stepbench-") as folder:
        spec = Path(folder, "kernels", KERNEL, "kernel.json")
        spec.parent.mkdir(parents=True)
        argv = [
            sys.executable,
            "-P",  # Nothing is imported from the working folder, which is the run's.
            "-m",
            "ipykernel_launcher",
            "-f",
            "{connection_file}",
            "--log-level=ERROR",
            "--InteractiveShellApp.ignore_cwd=True",
        ]
        spec.write_text(json.dumps({"argv": argv, "display_name": KERNEL, "language": "python"}))
        variables = {"JUPYTER_PATH": folder, "IPYTHONDIR": folder, MEASURE: "1" if measure else ""}
        if path := os.environ.get("PYTHONPATH"):  # A relative entry would lead into the run.
            variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
        yield variables


def _tidy(notebook: Any) -> None:
    """Drop what differs between executions or is private: times, paths, stderr and credentials."""
    copies.drop_metadata(notebook)
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    copies.mask(notebook)
    for cell in notebook.cells:
        if {"injected-parameters", "guard"} & set(cell.metadata.get("tags", ())):
            cell.source = text.without_places(cell.source)


def at_once() -> int:
    """Return how many pages to draw at a time."""
    return int(
        max(1, min(MAX_KERNELS, host.usable_cores(), host.available_memory() // KERNEL_BYTES))
    )


def _one(prepared: Any, folder: Path, measure: bool, manager: type) -> Any:
    try:
        notebook = papermill.execute_notebook(
            prepared,
            None,
            kernel_name=KERNEL,
            kernel_manager_class=manager,
            language="python",
            resources={"metadata": {"path": str(folder)}},  # `cwd` would change this process's.
            progress_bar=False,
            log_output=False,
            stderr_file=sys.stderr,
            start_timeout=START_TIMEOUT,
            shutdown_kernel="immediate",  # A graceful one can log a spurious interrupt.
            # A measuring cell is bounded by the timeouts of its cases.
            execution_timeout=None if measure else REPLAY_CELL_TIMEOUT,
        )
    except papermill.PapermillExecutionError as error:
        return NotebookFailed(text.anonymous(f"{error.ename}: {error.evalue}"))
    except DeadKernelError:
        return NotebookFailed("its kernel died")
    except TimeoutError:
        return NotebookFailed(f"a cell ran for over {REPLAY_CELL_TIMEOUT} s")
    for cell in notebook.cells:  # papermill takes sys.exit(0) for success.
        if cell.cell_type == "code" and (
            cell.execution_count is None or any(o.output_type == "error" for o in cell.outputs)
        ):
            return NotebookFailed("it stopped before its last cell")
    _tidy(notebook)
    trust.remember(notebook)
    return nbformat.from_dict(notebook)


def run(
    prepared: Sequence[Any], folder: Path, terms: Pass | None, end: float = math.inf
) -> list[Any]:
    """Execute notebooks side by side, and return each one executed, or its NotebookFailed.

    They measure on these `terms`, and replay without any. Their stderr, where progress shows, goes
    to ours. At `end`, by `time.monotonic`, their kernels are killed. papermill runs on threads,
    since on the main one it takes Ctrl-C for itself.
    """
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    managers: list[Any] = []
    measure = terms is not None

    class Manager(AsyncKernelManager):
        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings, **sockets.settings())
            managers.append(self)

    with (
        kernel_environment(measure) as variables,
        patch.dict(os.environ, variables | {PAGES: "1", VARIABLE: json.dumps(terms or Pass())}),
        ThreadPoolExecutor(at_once()) as pool,
    ):
        jobs = [pool.submit(_one, each, folder.absolute(), measure, Manager) for each in prepared]
        try:
            late = wait(jobs, None if end == math.inf else end - time.monotonic()).not_done
        finally:
            while not all([job.cancel() or job.done() for job in jobs]):  # noqa: C419
                for manager in managers:
                    if process := getattr(manager.provisioner, "process", None):
                        process.kill()
                wait(jobs, 0.2)
    return [NotebookFailed(OUT_OF_TIME) if job in late else job.result() for job in jobs]


def replay(notebooks: list[Path]) -> str | None:
    """Replay executed notebooks. Return nbval's complaint, or None if every output is the same."""
    import_module("matplotlib.font_manager")  # Its first import can print, which would fail a cell.
    options = ["--nbval", f"--nbval-kernel-name={KERNEL}", "-q", "-p", "no:cacheprovider"]
    options += [f"--nbval-cell-timeout={REPLAY_CELL_TIMEOUT}", "--noconftest"]
    options += ["-c", os.devnull, "--rootdir=.", "-p", "no:python", "--disable-warnings", "-rf"]
    options += [f"--nbval-kernel-startup-timeout={START_TIMEOUT}", "--tb=short"]
    options += ["-p", "stepbench.report.masked_replay"]
    with kernel_environment(measure=False) as variables:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "pytest", *options, *(path.name for path in notebooks)],
            cwd=notebooks[0].parent,
            env=os.environ | variables | {"PYTEST_ADDOPTS": ""},
            capture_output=True,
            text=True,
            check=False,
        )
    if done.returncode == 0:
        return None
    lines = masking.message(done.stdout + done.stderr).splitlines()
    return "\n".join(line[:200] for line in lines[:60])
