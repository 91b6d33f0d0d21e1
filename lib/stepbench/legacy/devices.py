"""Several devices side by side, from one run or from several."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from stepbench import text
from stepbench.legacy import cnn, figures, reproduction
from stepbench.report.run import Run
from stepbench.results.difference import WEAKER, difference
from stepbench.results.frame import with_rate_interval


class Member(NamedTuple):
    letter: str
    run_name: str
    run: Run
    device: str
    cases: pd.DataFrame


def members(runs: Mapping[str, Run]) -> list[Member]:
    found: list[Member] = []
    for name, run in runs.items():
        cases = run.cases("cnn")
        for device in reproduction.devices(run):
            rounds, place = divmod(len(found), 26)
            letter = chr(ord("A") + place) + str(rounds or "")
            found.append(Member(letter, name, run, device, cases[cases.device == device]))
    return found


def legend(found: list[Member]) -> pd.DataFrame:
    def cells(member: Member) -> dict[str, str]:
        machine = next(iter(member.run.environments()), {})
        return {
            "": member.letter,
            "device": machine.get("devices", {}).get(member.device, {}).get("name", text.MISSING),
            "as": " ".join(
                filter(None, (member.device, member.run_name and "in", member.run_name))
            ),
            "torch": machine.get("versions", {}).get("torch", text.MISSING),
            "system": machine.get("system", text.MISSING),
        }

    return pd.DataFrame(map(cells, found))


def throughput(found: list[Member]) -> Figure | None:
    parts = [m.cases.assign(device="", machine=m.letter) for m in found if len(m.cases)]
    if not parts:
        return None
    cases = cnn.baseline(cnn.arrange(pd.concat(parts)))
    return figures.dots(
        with_rate_interval(cases, "throughput"),
        "throughput",
        title=f"Throughput on each device: {cnn.setting(cases)}",
        axis="samples a second (log scale)",
        label=text.digits,
        interval=("low", "high"),
        hue="machine",
        band="label",
    )


def findings(found: list[Member]) -> list[str]:
    """Each device against the first, on the CNN cases that they share."""
    timed, said = [member for member in found if len(member.cases)], []
    for other in timed[1:]:
        gap = difference(timed[0].cases, other.cases)
        if gap.pairs.empty:
            why = gap.left_out.most_common(1)[0][0]
            why = "the cases differ" if why.startswith("only in") else why
            said.append(f"{other.letter} is not compared with {timed[0].letter}: {why}.")
            continue
        speeds = 1 / gap.pairs.ratio.max(), 1 / gap.pairs.ratio.min()
        said.append(
            f"{other.letter} is {text.gain(1 / gap.ratio)} than {timed[0].letter}: the geometric "
            f"mean of {text.count(len(gap.pairs), 'shared case')}, from "
            f"{text.gain(speeds[0])} to {text.gain(speeds[1])}."
        )
    return [*said, WEAKER] if any("geometric" in line for line in said) else said


def verdicts(found: list[Member]) -> pd.DataFrame:
    rows: dict[str, dict[str, str]] = {}
    for member in found:
        for study in reproduction.STUDIES:
            if each := reproduction.judge(study, member.run, member.device):
                row = rows.setdefault(study, {"published claim": each.claim})
                row[member.letter] = each.verdict + f" ({each.figure})" * bool(each.figure)
    columns = [member.letter for member in found]
    return pd.DataFrame(rows.values(), columns=[*columns, "published claim"]).fillna("not run")
