"""The sentences under a comparison's table: how it was measured, on what, and what was left out."""

from collections.abc import Mapping, Sequence
from typing import Any

from stepbench import text
from stepbench.results import epochs, estimates, scripts

SHOWN_PACKAGES = 12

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


def packages(details: Record, names: tuple[str, str]) -> dict[str, tuple[str | None, ...]]:
    """Return both sides' versions of the packages that differ. Those that both have come first."""
    ours, theirs = (details["sides"][name].get("packages", {}) for name in names)
    both = {name: (ours.get(name), theirs.get(name)) for name in sorted(ours | theirs)}
    order = sorted(both, key=lambda name: (None in both[name], name not in ("python", "torch")))
    return {name: both[name] for name in order if both[name][0] != both[name][1]}


def _of_environments(details: Record, names: tuple[str, str]) -> list[str]:
    if not any("packages" in details["sides"][name] for name in names):
        return []
    found = [
        f"{n} {a or 'missing'} against {b or 'missing'}"
        for n, (a, b) in packages(details, names).items()
    ]
    if more := len(found[SHOWN_PACKAGES:]):
        found[SHOWN_PACKAGES:] = [f"and {more:,} more"]
    return [f"Packages that differ: {', '.join(found) or 'none'}."]


def _of_scripts(details: Record, names: tuple[str, str]) -> list[str]:
    sides = [details["sides"][name] for name in names]
    courses = [course for name in names for course in estimates.courses(details, name)[-1:]]
    rows = [row for side in sides if "script" in side for row in scripts.rows(side["script"])]
    if (unit := estimates.unit(details, names)) != "step":
        counts = [estimates.steps_in(details, name, unit) or 0 for name in names]
        shown = dict.fromkeys(f"{epochs.whole_steps(count):,}" for count in counts)
        rows.append((f"steps in the {unit}", " against ".join(shown)))
        if all(side.get("items") for side in sides):
            a, b = (side["items"] * count for side, count in zip(sides, counts, strict=True))
            if abs(a / b - 1) > 0.05:
                rows.append(
                    (
                        f"samples in the {unit}",
                        f"about {a:,.0f} against {b:,.0f}, so the sides do other work",
                    )
                )
    rows += [("no epoch", course["no_epoch"]) for course in courses if course["no_epoch"]]
    rows += dict(row for course in reversed(courses) for row in epochs.rows(course, False)).items()
    rows = [row for row in rows if row[0] != "another environment"]  # The packages say more.
    return [f"{label.capitalize()}: {words}." for label, words in rows]


def notes(
    details: Record, names: tuple[str, str], check: str, reach: str, cautions: Sequence[str]
) -> list[str]:
    """Return the sentences about these two sides. One that holds for both comes once."""
    ours, theirs = sides = [details["sides"][name] for name in names]
    hardware = dict.fromkeys(
        f"{s['device_name']} ({s['device']}), {text.count(s['flags']['threads'], 'thread')}"
        + (f" in each of {s['ranks']} ranks" if "ranks" in s else "")
        for s in sides
    )
    environments = _of_environments(details, names)
    versions = [] if environments else [_listed(details["environment"].get("versions", {}))]
    found = [
        f"Check: {check.rstrip('.')}{'' if check.endswith('?') else '.'}",
        f"Method: {_method(details, reach)}.",
        f"Hardware: {'; '.join([' against '.join(hardware), *versions])}.",
        *environments,
    ]
    if inherited := ours.get("inherited"):
        found.append(f"Both sides started with the calling process's {_listed(inherited)}.")
    found += _of_scripts(details, names)
    found += [f"Made up by stepbench: {s['assumed']}." for s in sides if "assumed" in s]
    found += [f"Caution: {note}." for note in cautions]
    if details.get("reused"):
        found.append(f"Reused from {text.moment(details['measured_at'])}.")
    a, b = ours["flags"], theirs["flags"]
    pairs = {name: (a.get(name, "default"), b.get(name, "default")) for name in a | b}
    differing = {name: f"{x} against {y}" for name, (x, y) in pairs.items() if x != y}
    if differing:
        found.append(f"Settings that differ: {_listed(differing)}.")
    return list(dict.fromkeys(found))
