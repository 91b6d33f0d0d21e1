"""What a result says about the script that it came from, in words."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from stepbench import text
from stepbench.schema import CaseFields, ScriptFields

SHOWN_FILES = 4


def rows(script: ScriptFields) -> list[tuple[str, str]]:
    """Say what a step is, and what was kept from happening."""
    found = [("a step is", script["step"])]
    if versions := script.get("versions"):
        found.append(("another environment", versions))
    if count := script["redirected_count"]:
        files = script["redirected"][:SHOWN_FILES]
        files += [f"{count - len(files):,} more"] if count > len(files) else []
        found.append(("redirected", f"{text.listed(files)}, to a scratch folder"))
    if refused := script.get("refused"):
        found.append(("refused", f"changes to {text.listed(refused[:SHOWN_FILES])}"))
    if count := script.get("refused_connections", 0):
        words = (
            f"{text.count(count, 'connection')}, so a step takes another time than with --network"
        )
        found.append(("refused", words))
    if script["trackers"]:
        found.append(("turned off", f"{text.listed(script['trackers'])}, whose cost is left out"))
    if not script["enforced"]:
        found.append(("unguarded", "its subprocesses and C libraries were not confined"))
    return found


def line_rows(case: CaseFields) -> list[tuple[str, str]]:
    """List the lines that take the time outside all phases."""
    other_s = case["loop_phases"].get("other", 0)
    return [
        (
            f"    {line['place']}",
            f"about {text.seconds(line['share'] * other_s)}: {line['code']}"
            + (f" (mostly in {line['within']})" if line["within"] else ""),
        )
        for line in case.get("lines", ())
    ]


def of_ranks(case: CaseFields, profiled: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return each rank's figures. Its communication is known if it was `profiled`."""
    waits = {each["rank"]: each["exposed_communication_s"] for each in profiled}
    return [
        {"rank": n, "phases": case["rank_phases"][n], "communication_s": waits.get(n)}
        | {"device": rank["device"], "peak_memory": rank["peak_memory"]}
        for n, rank in enumerate(case.get("ranks", ()))
    ]


def incomparable(
    sides: Sequence[Mapping[str, Any]], runs: Sequence[float | None], same: bool | None
) -> str | None:
    """Say why two scripts that are compared by the step may do other work in one, if so.

    `runs` holds the steps of their whole loops, and `same` is the outcome of the check.
    """
    scripts = [side.get("script") or {} for side in sides]
    if any(script.get("by_call") for script in scripts):
        remedy = "loop over at least 20 requests with `for`, or take them from a DataLoader"
        if all(runs) and runs[0] != runs[1]:
            calls = " and ".join(f"{count:,.0f}" for count in filter(None, runs))
            return f"the sides make {calls} calls, and no requests can be told apart; {remedy}"
        if not all(runs) and any(script.get("generates") for script in scripts):
            return f"the sides' calls can be neither counted nor told apart by request; {remedy}"
    ours, theirs = (side.get("items") for side in sides)
    if not same and ours and theirs and not math.isclose(ours, theirs, rel_tol=0.02):
        return (
            f"a step seems to have {ours:,.4g} and {theirs:,.4g} samples, and no epoch or run of a "
            "known length is there to compare; give both sides a loop that ends"
        )
    return None


def cautions(baseline: Mapping[str, Any]) -> list[str]:
    """Return what limits a comparison of two scripts."""
    if "script" in baseline and not baseline["script"]["trains"]:
        return ["the check compares the output of each step's last module, and nothing after"]
    return []
