"""The two cells that a report adds to a notebook, so that its executed copy replays honestly."""

import ast
import gc
import os
import random
import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stepbench import masking, places, text
from stepbench.errors import InputError
from stepbench.processes import worker
from stepbench.progress import MEASURE
from stepbench.report.run import MANIFEST, Run, executing
from stepbench.results import record, store

SOURCES = "notebooks"  # a run's folder for its users' notebooks and their computed parameters
REMEDY = "to measure, edit and run its source notebook (`stepbench notebooks` copies ours)"


def remember_home(folder: Path) -> str:
    """Return a token for the folder of a user's notebook. A run holds no path of this machine."""
    store.write(places.cache() / "homes" / (token := secrets.token_hex(10)), os.fsencode(folder))
    return token


def home_of(token: str | None) -> Path | None:
    """Return the folder behind a token, if this machine made the token."""
    path = places.cache() / "homes" / record.slug(token)
    return Path(os.fsdecode(path.read_bytes())) if path.is_file() else None


def begin(key: str, home: str | None = None) -> None:
    """Tie this kernel to the run in its folder. `home` is the token of a user's notebook."""
    if executing.folder is None and not Path(MANIFEST).exists():
        raise InputError(f"this notebook replays a run, so open it in that run's folder; {REMEDY}")
    executing.folder = executing.folder or Path.cwd()
    executing.key, executing.own = key, home is not None
    if home is None:
        gc.set_threshold(100_000)  # Collecting would take a quarter of the page's imports.
        if os.environ.get(MEASURE):
            worker.start_server()  # It imports torch while the page does.
        return
    from stepbench.report import recording

    if (folder := home_of(home)) and folder.is_dir():  # Its files and modules lie beside it.
        os.chdir(folder)
        sys.path.insert(0, str(folder))
    recording.install(Run(executing.folder), key)
    _steady()


def _steady() -> None:
    """Keep random numbers, addresses and warnings from making a replay differ."""
    import numpy as np
    import torch
    from IPython.core.getipython import get_ipython

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    shell: Any = get_ipython()
    formatter = shell.display_formatter
    original: Any = type(formatter).format

    def without_addresses(*args: Any, **options: Any) -> Any:
        data, metadata = original(formatter, *args, **options)
        if "text/plain" in data:
            data["text/plain"] = re.sub(r" at 0x[0-9a-f]+", "", data["text/plain"])
        return data, metadata

    formatter.format = without_addresses
    if os.environ.get(MEASURE) == "":  # A page keeps no stderr, so its validation must see none.
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def _written(value: Any) -> str:
    """Write a value without what differs between processes or names this machine."""
    written = repr(sorted(map(repr, value)) if isinstance(value, set | frozenset) else value)
    return text.anonymous(re.sub(r" at 0x[0-9a-f]+", "", written))[:10_000]


def expect(
    namespace: dict[str, Any], plain: Mapping[str, Any], computed: Sequence[str] = ()
) -> None:
    """Refuse to replay under other parameters than those that the run was measured with.

    The values of the `computed` ones are known only once the notebook runs, so they are stored.
    """
    assert executing.folder
    path = executing.folder / SOURCES / f"{record.slug(executing.key)}.json"
    now = {name: _written(namespace.get(name)) for name in (*plain, *computed)}
    now |= masking.fields({name: now[name] for name in computed}, "computed")
    if os.environ.get(MEASURE) and computed:
        store.write_json(path, {"computed": {name: now[name] for name in computed}})
    then = record.read_json(path)["computed"] if computed and path.exists() else {}
    for name, value in (then | {n: _written(v) for n, v in plain.items()}).items():
        if os.environ.get(MEASURE) or now.get(name) == value:
            continue
        if name in then and MEASURE in os.environ:  # It may depend on the machine that validates.
            with suppress(ValueError, SyntaxError):
                namespace[name] = ast.literal_eval(value)
            continue
        raise InputError(
            f"this notebook replays results that were measured with {name} = {value:.200}, and "
            f"cannot show them as {name} = {now.get(name)!s:.200}; {REMEDY}"
        )
