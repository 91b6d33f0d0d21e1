"""Executing a notebook with papermill, and replaying it with nbval, in this very environment."""

import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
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

from stepbench import text
from stepbench.errors import StepbenchError
from stepbench.report import parameters as cells
from stepbench.report.run import MEASURE, PAGES

KERNEL = "stepbench"
REPLAY_CELL_TIMEOUT = 600
# It goes up with each release that shows stored results differently. The first left no number.
EDITION = 3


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
            "-m",
            "ipykernel_launcher",
            "-f",
            "{connection_file}",
            "--log-level=ERROR",
        ]
        spec.write_text(json.dumps({"argv": argv, "display_name": KERNEL, "language": "python"}))
        yield {"JUPYTER_PATH": folder, "IPYTHONDIR": folder, MEASURE: "1" if measure else ""}


def _tidy(notebook: Any) -> None:
    """Drop what differs between executions or names this machine: times, paths and stderr."""
    notebook.metadata = {
        "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
        "stepbench": {"edition": EDITION},
    }
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        cell.metadata = {"tags": tags} if (tags := cell.metadata.get("tags")) else {}
        if {"injected-parameters", "guard"} & set(tags or ()):
            cell.source = text.anonymous(cell.source)
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]


def _interruptibly(*args: Any, **options: Any) -> Any:
    """papermill on a thread. On the main one it takes Ctrl-C for itself, and may carry on."""
    managers: list[Any] = []

    class Manager(AsyncKernelManager):
        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings)
            managers.append(self)

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(
            papermill.execute_notebook, *args, kernel_manager_class=Manager, **options
        )
        try:
            return job.result()
        finally:
            while not job.done():
                for manager in managers:
                    if process := getattr(manager.provisioner, "process", None):
                        process.kill()
                wait([job], 0.2)


def execute(
    source: Path,
    parameters: Mapping[str, Any],
    folder: Path,
    measure: bool,
    page: Mapping[str, Any] | None = None,
) -> Any:
    """Return the executed notebook. Its stderr, where progress shows, goes to ours.

    `page` holds the arguments of `guard.begin`, for a notebook that becomes a study's page.
    """
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    prepared = cells.inject(source, parameters, page)
    try:
        with (
            kernel_environment(measure) as variables,
            patch.dict(os.environ, variables | {PAGES: "1"}),
        ):
            notebook = _interruptibly(
                prepared,
                None,
                kernel_name=KERNEL,
                language="python",
                cwd=str(folder),
                progress_bar=False,
                log_output=False,
                stderr_file=sys.stderr,
                start_timeout=300,
                shutdown_kernel="immediate",  # A graceful one can log a spurious interrupt.
                # A measuring cell is bounded by the timeouts of its cases.
                execution_timeout=None if measure else REPLAY_CELL_TIMEOUT,
            )
    except papermill.PapermillExecutionError as error:
        raise NotebookFailed(text.anonymous(f"{error.ename}: {error.evalue}")) from None
    except DeadKernelError:
        raise NotebookFailed("its kernel died") from None
    except TimeoutError:
        raise NotebookFailed(f"a cell ran for over {REPLAY_CELL_TIMEOUT} s") from None
    for cell in notebook.cells:  # papermill takes sys.exit(0) for success.
        if cell.cell_type == "code" and (
            cell.execution_count is None or any(o.output_type == "error" for o in cell.outputs)
        ):
            raise NotebookFailed("it stopped before its last cell")
    _tidy(notebook)
    return nbformat.from_dict(notebook)


def replay(notebooks: list[Path]) -> tuple[list[str] | None, str]:
    """The notebooks whose outputs differ now, or None if one fails to run; and nbval's words."""
    import_module("matplotlib.font_manager")  # Its first import can print, which would fail a cell.
    options = ["--nbval", f"--nbval-kernel-name={KERNEL}", "-q", "-p", "no:cacheprovider"]
    options += [f"--nbval-cell-timeout={REPLAY_CELL_TIMEOUT}", "--noconftest"]
    options += ["-c", os.devnull, "--rootdir=.", "--disable-warnings", "-rf"]
    with kernel_environment(measure=False) as variables:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "pytest", *options, *(path.name for path in notebooks)],
            cwd=notebooks[0].parent,
            env=os.environ | variables | {"PYTEST_ADDOPTS": ""},
            capture_output=True,
            text=True,
            check=False,
        )
    said = done.stdout + done.stderr
    differing = sorted(set(re.findall(r"^FAILED (.+?)\.ipynb::", said, re.MULTILINE)))
    broken = done.returncode and (
        not differing or re.search("Cell execution caused|Timeout of", said)
    )
    return None if broken else differing, "\n".join(line[:200] for line in said.splitlines()[:60])
