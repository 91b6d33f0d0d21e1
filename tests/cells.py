"""Run a study's cells in this process, with edits, and collect what they show."""

import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from stepbench.report import display, findings, studies, study


def run_cells(notebook, out, edits=(), **parameters):
    """Each edit is (old, new), and must match in exactly one cell."""
    cells = json.loads(studies.source(notebook).read_text())["cells"]
    cells = [(c["metadata"], "".join(c["source"])) for c in cells if c["cell_type"] == "code"]
    for old, new in edits:
        assert sum(old in source for _, source in cells) == 1, old
        cells = [(metadata, source.replace(old, new)) for metadata, source in cells]
    shown = SimpleNamespace(texts=[], tables=[], figures={}, finding=None, names={})

    def collect(data, metadata=None, raw=True):
        if findings.MIME in data:
            shown.finding = findings.Finding(**data[findings.MIME])
        elif "figure" in (metadata or {}):
            shown.figures[metadata["figure"]] = data["text/plain"]
        else:
            (shown.tables if "<table" in data["text/html"] else shown.texts).append(
                data["text/plain"]
            )

    def words_in(figure):  # in place of drawing it
        labels = [*figure.rows, *(key.get_label() for key in figure.keys)]
        labels += [words.get_text() for axes in figure.axes for words in axes.texts]
        return {"title": " | ".join([figure.title, *labels]), "wide": ""}

    before = Path.cwd()
    shown.names["__name__"] = "__main__"
    with (
        patch.object(display, "display", collect),
        patch.object(study, "display", collect),
        patch.object(display, "picture", words_in),
        patch.object(study, "picture", words_in),
    ):
        try:
            os.chdir(out)  # A folder that has a run.json replays.
            for metadata, source in cells:
                exec(source, shown.names)
                if "parameters" in metadata.get("tags", ()):
                    shown.names |= {"out": ".", "profile": "smoke", "device": "cpu"} | parameters
        finally:
            os.chdir(before)
    shown.text = " ".join(shown.texts)
    return shown
