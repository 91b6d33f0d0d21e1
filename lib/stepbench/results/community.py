"""Other people's published results: fetching them at pinned commits, and loading them."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stepbench import host, places, progress
from stepbench.errors import InputError, StepbenchError, whole_number
from stepbench.results import loading, store
from stepbench.results.foreign.sheets import read_text

VARIABLE = "STEPBENCH_COMMUNITY"
ABSENT = "skipped, as the community's result files are not here; `make data` fetches them"
TIMEOUT_S = 900


def folder() -> Path:
    """Return the folder of the fetched results: `data/` in a checkout, and otherwise the cache."""
    data = places.shipped("data")
    default = (places.cache() if data.parent == places.PACKAGE else data) / "community"
    return places.expanded(os.environ.get(VARIABLE) or default).absolute()


def sources(path: Path | None = None) -> dict[str, dict[str, Any]]:
    path = path or places.shipped("data") / "community.toml"
    try:
        listed = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    for name, source in listed.items():
        if not (
            re.fullmatch(r"\w[\w.-]*", name)
            and isinstance(source, dict)
            and isinstance(source.get("url"), str)
            and re.fullmatch("[0-9a-f]{40}", str(source.get("commit")))
        ):
            raise InputError(f"{path}: [{name}] needs a plain name, a url and a 40-digit commit")
        whole_number(f"the batch of [{name}]", source.get("batch", 1), loading.MAX_BATCH)
    return listed


def _present(root: Path) -> dict[Path, int | None]:
    homes = {root / n / s.get("folder", ""): s.get("batch") for n, s in sources().items()}
    return {home: batch for home, batch in homes.items() if home.is_dir()}


def available() -> bool:
    return bool(_present(folder()))


def absent() -> str | None:
    """Return why the community's study cannot run here, or None if it can."""
    return None if available() else ABSENT


def load() -> pd.DataFrame:
    """Load every fetched source with its declared batch size. Each `run` starts with its source."""
    parts = []
    for home, batch in _present(root := folder()).items():
        part, above = loading.quietly(home, batch), home.parent.relative_to(root)
        parts.append(part.assign(run=[(above / run).as_posix() for run in part.run]))
    if not parts:
        raise InputError(ABSENT)
    table = pd.concat(parts, ignore_index=True)
    table.attrs["damaged"] = [line for part in parts for line in part.attrs["damaged"]]
    return table


def without_copies(table: pd.DataFrame) -> pd.DataFrame:
    """Drop each case whose samples an earlier source has.

    A fork keeps its origin's files, and may rename them and so their cards.
    """
    samples = table.samples.map(lambda each: each.tobytes() if np.ndim(each) else None)
    cases = table[["model", "mode", "precision"]].assign(samples=samples)
    return table[~(cases.duplicated() & samples.notna())]


def _clone(url: str, commit: str, target: Path) -> None:
    """Fetch one commit into a temporary folder, and rename it to `target` once it is complete."""
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    variables = os.environ | {"GIT_TERMINAL_PROMPT": "0", "GIT_LFS_SKIP_SMUDGE": "1"}
    try:
        for words in (["init"], ["fetch", "--depth=1", "--", url, commit], ["checkout", commit]):
            subprocess.run(
                ["git", "-C", str(partial), *words],
                check=True,
                capture_output=True,
                text=True,
                env=variables,
                timeout=TIMEOUT_S,
            )
        partial.rename(target)
    except subprocess.CalledProcessError as error:
        why = next((line for line in error.stderr.splitlines() if "fatal" in line), "git failed")
        raise StepbenchError(f"{why}; check the network and the list, and run again") from None
    except subprocess.TimeoutExpired:
        raise StepbenchError(f"no answer in {TIMEOUT_S} s; check the network") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def fetch(root: Path, listed: Path | None = None) -> list[str]:
    """Clone what is missing. Returns a line for each source that failed."""
    if not shutil.which("git"):
        raise StepbenchError("fetching the results needs git; install it")
    wanted, failures = sources(listed), []
    with store.locked(root):
        for name, source in wanted.items():
            home = root / name
            try:
                if not home.exists():
                    progress.note(f"{name}: fetching {source['url']}")
                    _clone(source["url"], source["commit"], home)
                elif host.output_of("git", "rev-parse", "HEAD", cwd=home) != source["commit"]:
                    raise StepbenchError(f"{home} is not at its pinned commit; move it away")
            except StepbenchError as error:
                failures.append(f"{name}: {error}")
    return failures
