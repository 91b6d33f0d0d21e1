"""The sentences under a comparison's table: how it was measured, on what, and what was left out."""

from collections.abc import Mapping, Sequence
from typing import Any

from stepbench import text
from stepbench.results import epochs, estimates, scripts

Record = Mapping[str, Any]


def _listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _method(details: Record, reach: str) -> str:
    how = "interleaved" if details["together"] else "one side at a time"
    count = len(details["rounds"])
    if not details["even"]:
        return f"{count} passes over {reach} in fresh processes, {how}"
    why = f", as a plain loop showed {reach} to be even" if details["covers"] else ""
    return f"{count} rounds in fresh processes, {how}{why}"


def _of_scripts(details: Record, names: tuple[str, str]) -> list[str]:
    sides = [details["sides"][name] for name in names]
    courses = [course for name in names for course in estimates.courses(details, name)[-1:]]
    rows = [row for side in sides if "script" in side for row in scripts.rows(side["script"])]
    if (unit := estimates.unit(details, names)) != "step":
        counts = (estimates.steps_in(details, name, unit) or 0 for name in names)
        shown = dict.fromkeys(f"{epochs.whole_steps(count):,}" for count in counts)
        rows.append((f"steps in the {unit}", " against ".join(shown)))
    rows += [("no epoch", course["no_epoch"]) for course in courses if course["no_epoch"]]
    rows += dict(row for course in reversed(courses) for row in epochs.rows(course, False)).items()
    return [f"{label.capitalize()}: {words}." for label, words in rows]


def notes(
    details: Record, names: tuple[str, str], check: str, reach: str, cautions: Sequence[str]
) -> list[str]:
    """Return the sentences about these two sides. One that holds for both comes once."""
    ours, theirs = sides = [details["sides"][name] for name in names]
    hardware = dict.fromkeys(
        f"{s['device_name']} ({s['device']}), {text.count(s['flags']['threads'], 'thread')}"
        for s in sides
    )
    versions = _listed(details["environment"].get("versions", {}))
    found = [
        f"Check: {check.rstrip('.')}{'' if check.endswith('?') else '.'}",
        f"Method: {_method(details, reach)}.",
        f"Hardware: {' against '.join(hardware)}; {versions}.",
    ]
    if inherited := ours.get("inherited"):
        found.append(f"Both sides started with the calling process's {_listed(inherited)}.")
    found += _of_scripts(details, names)
    found += [f"Made up by stepbench: {s['assumed']}." for s in sides if "assumed" in s]
    found += [f"Caution: {note}." for note in cautions]
    if details.get("reused"):
        found.append(f"Reused from {text.moment(details['measured_at'])}.")
    a, b = ours["flags"], theirs["flags"]
    differing = {name: f"{a[name]} against {b[name]}" for name in a if a[name] != b[name]}
    if differing:
        found.append(f"Settings that differ: {_listed(differing)}.")
    return list(dict.fromkeys(found))
