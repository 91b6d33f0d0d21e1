"""An executed notebook as a page that needs no network, no script and no knowledge of the code."""

import base64
from collections.abc import Mapping
from html import escape
from itertools import zip_longest
from pathlib import Path
from typing import Any
from urllib.parse import quote

from nbconvert.filters import markdown2html_mistune

STYLE = Path(__file__).with_name("page.css")


def _outputs(notebook: Any) -> list[Any]:
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def figures(notebook: Any) -> dict[str, bytes]:
    """Name -> PNG, for each figure that `show` displayed."""
    return {
        output.metadata["figure"]: base64.b64decode(output.data["image/png"])
        for output in _outputs(notebook)
        if "figure" in output.get("metadata", {})
    }


def _output(output: Any) -> str:
    data = output.get("data", {})
    if "image/png" in data:
        alt = escape(data.get("text/plain", ""))
        image = data["image/png"].strip()
        return f'<figure><img alt="{alt}" src="data:image/png;base64,{image}"></figure>'
    if "text/html" in data:
        return str(data["text/html"])
    return f"<pre>{escape(output.get('text') or data.get('text/plain', ''))}</pre>"


def page(notebook: Any, name: str, titles: Mapping[str, str]) -> str:
    parts = []
    for cell, following in zip_longest(
        notebook.cells, notebook.cells[1:], fillvalue=notebook.cells[0]
    ):
        if cell.cell_type == "markdown":
            tags = cell.metadata.get("tags", [])
            # An optional section is one for a study that the run need not hold.
            if "lab-only" not in tags and ("optional" not in tags or following.get("outputs")):
                parts.append(markdown2html_mistune(cell.source))
        parts += map(_output, cell.get("outputs", []))
    links = " ".join(
        f'<a href="{quote(other)}.html"{" aria-current=page" * (other == name)}>{escape(title)}</a>'
        for other, title in titles.items()
    )
    body = "\n".join(parts)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>stepbench: {escape(titles[name])}</title>
<style>{STYLE.read_text()}</style>
</head>
<body>
<nav>{links}</nav>
<main>
{body}
</main>
<footer>Made by stepbench from <a href="{name}.ipynb">{name}.ipynb</a>.
Every case is in <a href="cases.csv">cases.csv</a>, and every sample under results/.</footer>
</body>
</html>
"""
