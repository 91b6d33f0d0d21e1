"""Numbers and messages as people read them."""

import html
import json
import math
import re
import socket
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path

from stepbench import masking

MISSING = "n/a"


def digits(value: float) -> str:
    """Three significant digits, never in scientific notation."""
    if not math.isfinite(value):
        return MISSING
    rounded = float(f"{value:.3g}")
    places = max(0, 2 - math.floor(math.log10(abs(rounded)))) if rounded else 0
    return f"{rounded:,.{places}f}"


def _scaled(value: float | None, units: Sequence[tuple[float, str]]) -> str:
    if value is None or not math.isfinite(value):
        return MISSING
    size, unit = next((u for u in units if abs(value) >= 0.9995 * u[0]), units[-1])
    return f"{digits(value / size)} {unit}"


def seconds(value: float | None) -> str:
    return _scaled(value, [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")])


def durations(*values: float) -> list[str]:
    """Return long times with two significant digits, all in the unit that suits the first."""
    units = (
        (2 * 86400, 86400, "days"),
        (7200, 3600, "h"),
        (120, 60, "min"),
        (1, 1, "s"),
        (0, 1e-3, "ms"),
    )
    _, size, unit = next(each for each in units if values[0] >= each[0])
    places = 0 if values[0] / size >= 9.95 else 1
    return [f"{value / size:,.{places}f} {unit}" for value in values]


def memory(value: float | None) -> str:
    return _scaled(value, [(2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")])


def flop_rate(value: float | None) -> str:
    return _scaled(value, [(1e12, "TFLOP/s"), (1e9, "GFLOP/s"), (1e6, "MFLOP/s")])


def percent(share: float) -> str:
    if not math.isfinite(share):
        return MISSING
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def ratio(value: float) -> str:
    return f"{value:.3f}x" if 0.9 < value < 1.1 else f"{digits(value)}x"


def span(interval: tuple[float, float]) -> str:
    return " to ".join(map(ratio, interval))


def gain(speedup: float) -> str:
    size = max(speedup, 1 / speedup)
    places = 0 if size >= 9.95 else 1 if size >= 1.95 else 2
    return f"{size:.{places}f}x {'faster' if speedup >= 1 else 'slower'}"


def moment(timestamp: str) -> str:
    return f"{timestamp[:16].replace('T', ' ')} UTC"


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def listed(items: Iterable[object]) -> str:
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last


def escape(value: object) -> str:
    """Escape text for HTML. Each $ gets its own element, so that Jupyter sees no formula."""
    return html.escape(str(value)).replace("$", "<span>$</span>")


def html_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> str:
    """Each cell carries its column's title, for a screen that is too narrow for a header."""
    left = 'style="text-align:left"'

    def line(row: Sequence[object]) -> str:
        titles = (f' data-title="{html.escape(str(title))}"' for title in header)
        cells = zip_longest(titles, row, fillvalue="")
        return "<tr>" + "".join(f"<td {left}{t}>{escape(cell)}</td>" for t, cell in cells) + "</tr>"

    titles = "".join(f"<th {left}>{escape(title)}</th>" for title in header)
    head = f"<thead><tr>{titles}</tr></thead>" if header else ""
    body = "\n".join(map(line, rows))
    return f'<div style="overflow-x:auto"><table>{head}<tbody>{body}</tbody></table></div>'


def markdown(value: object) -> str:
    """Escape text for one line of Markdown, so that GitHub makes no mention or issue link of it."""
    line = html.escape(" ".join(masking.text(str(value)).split()), quote=False)
    line = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    return re.sub(r"[@#]", r"\g<0>&#8203;", line)


def markdown_table(rows: Iterable[Sequence[object]], header: Sequence[str]) -> str:
    head, *body = ("| " + " | ".join(map(markdown, row)) + " |" for row in (header, *rows))
    return "\n".join([head, "|" + "---|" * len(header), *body])


def plain_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> str:
    lines = [[str(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def as_json(fields: object) -> str:
    """Return the one line that a command prints for `--json`, without credentials."""
    return json.dumps(masking.fields(fields))


def anonymous(message: str) -> str:
    """Remove credentials, folders and the host's name from `message`, so that it can be shared."""
    return without_places(masking.message(message))


def without_places(message: str) -> str:
    """Remove the names of folders and of this host."""
    home = str(Path.home())
    if len(home) > 1:
        message = re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", message)
    message = re.sub(r"(?<![\w/.)\]])~?/(?:[^\s/'\":,;]+/)+", ".../", message)
    host = socket.gethostname()
    return re.sub(rf"\b{re.escape(host)}\b", "<host>", message) if len(host) > 3 else message
