"""Progress bars and notes, shown where they do not look like errors."""

import os
import sys
from typing import Any, TextIO

from tqdm import tqdm

from stepbench import masking

MEASURE = "STEPBENCH_MEASURE"  # stepbench sets it for every notebook that it executes itself.
BAR = "{desc}: {n_fmt}/{total_fmt} |{bar:12}| {elapsed} spent, {remaining} left{postfix}"
LINE, LOG_EVERY_S = BAR.replace(" |{bar:12}|", ","), 300


def _stream() -> TextIO:
    """Return stderr, or stdout in a user's notebook, where Jupyter draws stderr in a red box.

    A report forwards its notebooks' stderr to the terminal and leaves it out of the pages.
    """
    in_jupyter = type(sys.stderr).__module__.startswith("ipykernel.")
    return sys.stdout if in_jupyter and MEASURE not in os.environ else sys.stderr


def note(message: str) -> None:
    """Show a message about the work in progress, above any progress bar."""
    tqdm.write(masking.text(message), stream := _stream())
    stream.flush()


class _Log(tqdm):  # type: ignore[misc]
    """Progress for a file or a pipe: a plain line now and then, and no bar."""

    lines = 0

    def clear(self, nolock: bool = False) -> None:
        pass

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if (due := int(self.format_dict["elapsed"] / LOG_EVERY_S)) > self.lines:
            self.lines = due
            print(self, file=self.fp, flush=True)

    def close(self) -> None:
        self.disable = True
        self._instances.discard(self)


def progress_bar(progress: bool | str, title: str, items: list[Any] | None = None) -> Any:
    """Return a tqdm bar over `items`. `progress` turns it on or off, or replaces its `title`."""
    title, stream = progress if isinstance(progress, str) else title, _stream()
    kind, form = _Log, LINE
    if stream.isatty() or type(stream).__module__.startswith("ipykernel."):
        kind, form = tqdm, BAR
    return kind(
        items, title, file=stream, disable=not progress, bar_format=form, smoothing=0, miniters=1
    )
