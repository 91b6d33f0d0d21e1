"""What each page concludes, and how the summary gathers it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from stepbench import text
from stepbench.errors import InputError
from stepbench.report import parameters, words
from stepbench.report.run import MANIFEST, Run, checksum
from stepbench.results import record

REPRODUCED, NOT_REPRODUCED, NOT_TESTABLE = "reproduced", "not reproduced", "not testable here"
INCONCLUSIVE = "inconclusive"  # It was measured, and the result leaves it open.
MIME = "application/vnd.stepbench.finding+json"  # under which a page's outputs hold it
FOLDER = "findings"  # where a notebook that runs in JupyterLab leaves it
INVALID = (
    "This page is NOT VALID, as its outputs differ when it is replayed. Get every time through "
    "stepbench, and show nothing else that changes between runs. Read credentials from variables, "
    "since a replay has *** in their place."
)


class Claim(NamedTuple):
    """A published claim and what became of it here. `figure` is the number that decided it.

    A claim that is about `gpus` is never called not reproduced on a CPU.
    """

    text: str
    verdict: str = NOT_TESTABLE
    why: str = "it was not measured in this run"
    figure: str = ""
    gpus: bool = True


def by_interval(low: float, high: float, needed: float) -> str:
    """Return the verdict on a claim that holds if a figure with this interval reaches `needed`."""
    if low >= needed:
        return REPRODUCED
    return NOT_REPRODUCED if high < needed else INCONCLUSIVE


def by_gain(claim: str, gain: float, rows: pd.DataFrame, what: str, gpus: bool = True) -> Claim:
    """Judge a published speed-up of `gain` by the last of these rows of `to_frame()`.

    It is reproduced if the whole interval gains at least half as much: 2x for a published 3x.
    `what` is the subject of the reason, such as "the fused step".
    """
    if rows.empty:
        return Claim(claim, gpus=gpus)
    row = list(rows.itertuples())[-1]
    why, needed = f"{what} {words.effect(row)}", 1 + (gain - 1) / 2
    if row.status == "different-results":
        return Claim(claim, NOT_REPRODUCED, why, "", gpus)
    if pd.isna(row.same_results):
        return Claim(claim, INCONCLUSIVE, why, "", gpus)
    if row.verdict == "faster" and row.speedup_low >= needed:
        verdict = REPRODUCED
    elif row.verdict in ("faster", "inconclusive") and row.speedup_high >= needed:
        verdict, why = (
            INCONCLUSIVE,
            f"{why}, and the whole interval must reach {words.change(needed)}",
        )
    else:
        verdict = NOT_REPRODUCED
        why += ", which is less than half the published gain" if row.verdict == "faster" else ""
    return Claim(claim, verdict, why, text.ratio(row.speedup), gpus)


@dataclass
class Finding:
    """What a study has stated.

    `checksum` covers the records that it rests on: those of its own `parts`, and those of every
    part that starts with one of `reads`. `disagreements` has what it said of each part's times.
    """

    key: str
    title: str
    device: str = ""
    sentence: str = ""
    more: list[str] = field(default_factory=list)
    claim: Claim | None = None
    terms: dict[str, str] = field(default_factory=dict)
    speed: str = ""  # a sentence on how fast the machine is
    left_out: list[str] = field(default_factory=list)  # why each stopped section has no result
    disagreements: dict[str, list[str]] = field(default_factory=dict)
    parts: list[str] = field(default_factory=list)
    reads: list[str] = field(default_factory=list)
    checksum: str = ""
    figure_name: str = ""
    picture: dict[str, str] | None = None
    page: str | None = None  # the name of its page, in a report

    def __post_init__(self) -> None:
        self.claim = Claim(*self.claim) if self.claim else None

    def is_current(self, run: Run) -> bool:
        """Whether the records that it rests on are still the ones that the run holds."""
        groups = [*map(run.part, self.parts), *map(run.entries, self.reads)]
        records = (run.read(entry) for group in groups for entry in group)
        return not groups or checksum(records) == self.checksum


def forget(run: Run, finding: Finding) -> None:
    """Take a notebook that ran in JupyterLab out of the summary. Its records stay, for reuse."""
    if (run.folder / MANIFEST).exists():
        raise InputError(
            f"{run.folder} holds a report, and `forget` is for notebooks that ran in JupyterLab; "
            "make another report with the STUDIES that you want"
        )
    for part in finding.parts:
        run.forget(part, exactly=True)
    (run.folder / FOLDER / f"{record.slug(finding.key)}.json").unlink(missing_ok=True)


def of(notebook: Any) -> Finding | None:
    """Return an executed notebook's finding as it stated it last, with its last picture."""
    found, picture = None, None
    for output in (output for cell in notebook["cells"] for output in cell.get("outputs", ())):
        if MIME in output.get("data", {}):
            picture = output["metadata"].get("picture") or picture
            found = Finding(**output["data"][MIME], picture=picture)
    return found


def gather(folder: Path) -> list[Finding]:
    """Return the findings of a run's pages, and of the notebooks that ran into it in JupyterLab.

    A page that states none, such as a user's plain notebook, is listed all the same.
    """
    found: dict[str, Finding] = {}
    manifest = folder / MANIFEST
    try:
        for page in record.read_json(manifest)["pages"] if manifest.exists() else []:
            path = folder / f"{record.slug(page['name'])}.ipynb"
            if page.get("failure") or not path.exists():
                continue
            notebook = parameters.load(path)
            stated = of(notebook)
            if notebook["metadata"].get("stepbench", {}).get("invalid"):
                stated = Finding(page["name"], "", sentence=INVALID)
            elif page.get("notebook") and not stated:
                stated = Finding(page["name"], "", sentence="Its page has what it found.")
            if stated:
                stated.page, stated.title = path.stem, page["title"]
                found[stated.key] = stated
        for path in sorted(folder.glob(f"{FOLDER}/*.json")):
            each = Finding(**record.read_json(path)["finding"])
            found[each.key] = each
    except (KeyError, TypeError, ValueError, InputError) as error:
        raise record.Damaged(
            f"{folder} holds a damaged page or finding ({error}); `make render` rebuilds them"
        ) from None
    return list(found.values())
