"""Showing sentences, tables and figures in a notebook: escaped, and the same on every replay."""

import base64
import io

import pandas as pd
from IPython.display import display
from matplotlib.figure import Figure
from PIL import Image

from stepbench import text
from stepbench.results.record import slug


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


def bullets(sentences: list[str]) -> None:
    sentences = list(filter(None, sentences))
    items = "".join(f"<li>{text.escape(sentence)}</li>" for sentence in sentences)
    _emit(f"<ul>{items}</ul>", "\n".join(f"- {sentence}" for sentence in sentences))


def table(cells: pd.DataFrame, folded: str | None = None, header: bool = True) -> None:
    """A table of text. With `folded`, it opens on a click at that label."""
    if not cells.empty:
        rows, names = cells.to_numpy().tolist(), list(cells.columns) if header else []
        markup = text.html_table(rows, names)
        if folded:
            markup = f"<details><summary>{text.escape(folded)}</summary>{markup}</details>"
        _emit(markup, text.plain_table(rows, names))


def show(figure: Figure | None, name: str) -> None:
    """A figure, which a report also saves under `name`. None stands for one without data."""
    if figure is None:
        say("Not measured in this run.")
        return
    drawn, packed = io.BytesIO(), io.BytesIO()
    figure.savefig(drawn, format="png", dpi=140, facecolor="white")
    palette = Image.open(drawn).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
    palette.save(packed, "png")  # a third of the size
    data = {
        "image/png": base64.b64encode(packed.getvalue()).decode(),
        "text/plain": figure.get_suptitle(),
    }
    metadata = {"figure": slug(name), "image/png": {"width": 860}}
    display(data, metadata=metadata, raw=True)
