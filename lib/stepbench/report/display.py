"""Showing sentences, tables and figures in a notebook: escaped, and the same on every replay."""

import base64
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from urllib.parse import quote

import pandas as pd
from IPython.display import display
from matplotlib.figure import Figure
from pandas.api.types import is_numeric_dtype
from PIL import Image

from stepbench import text
from stepbench.report import quantities, words
from stepbench.report.canvas import NARROW, WIDE, Plot
from stepbench.report.run import PAGES
from stepbench.results.record import slug

Picture = dict[str, str]  # `title`, and PNGs in base64 under `wide` and perhaps `narrow`


def _emit(markup: str, plain: str) -> None:
    display({"text/html": markup, "text/plain": plain}, raw=True)


def say(*sentences: str) -> None:
    """A paragraph."""
    if paragraph := " ".join(filter(None, sentences)):
        _emit(f"<p>{text.escape(paragraph)}</p>", paragraph)


def verdict(word: str, claim: str, why: str) -> None:
    """A published claim, and what became of it."""
    claim, word, why = f"{claim}.", f"{word.capitalize()}:", f"{why}."
    markup = f"{text.escape(claim)}<br><strong>{text.escape(word)}</strong> {text.escape(why)}"
    _emit(f"<blockquote>{markup}</blockquote>", f"{claim} {word} {why}")


def bullets(sentences: Iterable[str]) -> None:
    """A list. Empty sentences are left out."""
    linked((None, "", sentence) for sentence in sentences if sentence)


def linked(items: Iterable[tuple[str | None, str, str]]) -> None:
    """A list of (page, title, sentence). The title is a link if there is a page."""
    markup, plain = "", []
    for page, title, sentence in items:
        head = text.escape(title)
        head = f'<a href="{escape(quote(page))}.html">{head}</a>' if page else head
        markup += f"<li>{f'<strong>{head}.</strong> ' if title else ''}{text.escape(sentence)}</li>"
        plain.append(f"- {title}. {sentence}" if title else f"- {sentence}")
    if plain:
        _emit(f"<ul>{markup}</ul>", "\n".join(plain))


def table(
    cells: pd.DataFrame,
    folded: str | None = None,
    header: bool = True,
    columns: Sequence[str] | Mapping[str, str] | None = None,
    by: Sequence[str] = (),
) -> None:
    """Show a DataFrame with each number in the unit that its column's name gives.

        table(cases, columns=["model", "median_s", "peak_memory"])

    A row whose `status` is not `ok` shows no measured numbers, and a speed-up shows its interval.

    Args:
        cells: The numbers and texts.
        folded: A label. The table then opens on a click at it.
        header: Whether to show the columns' titles.
        columns: Those to show, or a dict that gives each a title. An absent one is left out.
        by: Columns that name a row. They are joined into one, which comes first.
    """
    if cells.empty:
        return
    if columns is None and (any(cells.index.names) or not is_numeric_dtype(cells.index)):
        cells = cells.reset_index(allow_duplicates=True)
    written = quantities.written(cells, list(cells) if columns is None else columns)
    if by:
        written.insert(0, "", list(quantities.labels(cells, by)), allow_duplicates=True)
    rows, names = written.to_numpy().tolist(), list(written) if header else []
    markup = text.html_table(rows, names)
    if folded:
        markup = f"<details><summary>{text.escape(folded)}</summary>{markup}</details>"
    _emit(markup, text.plain_table(rows, names))


def checks(comparisons: pd.DataFrame, by: Sequence[str] = ()) -> None:
    """Say which variants of `to_frame()` were checked, with each check and caution folded away."""
    rows = comparisons[comparisons.verdict != "baseline"]
    say(words.checked(rows))
    shown = ["reach", "check", *(["cautions"] if rows.cautions.any() else [])]
    table(rows, "Each check", columns=shown, by=[*by, "candidate"])


def _png(figure: Figure) -> str:
    drawn, packed = io.BytesIO(), io.BytesIO()
    figure.savefig(drawn, format="tiff", dpi=140, facecolor="white")  # It takes no time to pack.
    palette = Image.open(drawn).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
    palette.save(packed, "png")  # a third of the size
    return base64.b64encode(packed.getvalue()).decode()


def picture(figure: Figure) -> Picture:
    """Draw a figure. For a report's page, one of ours is also drawn at a phone's width."""
    drawn = {"title": getattr(figure, "title", "") or figure.get_suptitle(), "wide": _png(figure)}
    if isinstance(figure, Plot) and os.environ.get(PAGES):
        figure.arrange(NARROW)
        drawn["narrow"] = _png(figure)
        figure.arrange(WIDE)
    return drawn


def show(figure: Figure | Picture | None, name: str) -> None:
    """A figure, which a report also saves under `name`. None stands for one without data."""
    if figure is None:
        say("Not measured in this run.")
        return
    drawn = figure
    if isinstance(drawn, Figure):
        drawn = vars(figure)["shown"] = picture(drawn)
    metadata = {"figure": slug(name), "narrow": drawn.get("narrow"), "image/png": {"width": 860}}
    display({"image/png": drawn["wide"], "text/plain": drawn["title"]}, metadata=metadata, raw=True)
