"""What accounts for the change from one profile to another. docs/profiling.md has the rules."""

import re
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from pkgutil import resolve_name
from typing import Any

import pandas as pd

from stepbench import text
from stepbench.profiling.spending import KEYS

Spent = Sequence[dict[str, Any]]

COLUMNS = ["kind", "name", "old_s", "new_s", "change_s", "status", "phase", "line", "kernel"]
PLACE = ["phase", "layer", "type", "code", "kernel"]  # A line is known by its code.
# Each kind of row takes what the earlier kinds have left, in groups by these columns.
KINDS = {
    "layer": ["layer", "type"],
    "line": ["code"],
    "kernel": ["kernel", "phase"],
    "phase": ["phase"],
}
REST = "all the rest"
MIN_SHARE, MIN_HOST_SHARE = 0.02, 0.05  # of the step; page faults move the host's time about
# By these shares the same work differs from one process to the next, on a device and on the host.
DEVICE_NOISE, HOST_NOISE = 0.03, 0.4
MAX_NAME = 56
HEADER = "change", "what", "before", "after", "mostly in"


def _frame(spent: Spent) -> pd.DataFrame:
    rows = pd.DataFrame(list(spent), columns=[*KEYS, "seconds", "noise", "corrected"])
    unwrapped = rows.layer.str.replace(
        r"(^|\.)(module|_checkpoint_wrapped_module)(?=\.)", "", regex=True
    )
    rows["layer"], rows["type"] = unwrapped.str.lstrip("."), rows.type.str.removeprefix("FSDP")
    own = rows.custom | (rows.layer == "")  # One of torch's layers has only its caller's line.
    rows["code"] = rows.code.mask(rows.code == "", rows.line).where(own, "")
    scatter = rows.on_host.map({True: HOST_NOISE, False: DEVICE_NOISE})
    rows["doubt"] = rows.corrected + rows.seconds * scatter / 2
    rows["host_s"] = rows.seconds * rows.on_host
    return rows


def _renumbered(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Give old layers their new names, where an added or removed one has moved the numbers."""
    before, after = (list(dict.fromkeys(zip(r.layer, r.type, strict=True))) for r in (old, new))
    if set(before) == set(after):
        return old
    ours, theirs = (
        [(re.sub(r"\d+", "", name), kind) for name, kind in each] for each in (before, after)
    )
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    names = {before[a + n]: after[b + n][0] for a, b, size in blocks for n in range(size)}
    taken = {(name, kind) for (_, kind), name in names.items()}
    names |= {key: f"the former {key[0]}" for key in before if key not in names and key in taken}
    return old.assign(
        layer=[names.get(key, key[0]) for key in zip(old.layer, old.type, strict=True)]
    )


def _told_apart(rows: pd.DataFrame, other: pd.DataFrame) -> pd.DataFrame:
    """Add spaces to each further line with the same code. One that the other side has is first."""
    shared = set(zip(other.code, other.line, strict=True))
    lines = dict.fromkeys(places := list(zip(rows.code, rows.line, strict=True)))
    names, seen = {}, Counter[str]()
    for code, line in sorted(lines, key=lambda each: each not in shared):
        names[code, line] = code and code + " " * seen[code]
        seen[code] += 1
    return rows.assign(code=[names[each] for each in places])


def _edited(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """Take a line whose code has changed in its place for the same line."""
    added = new[~new.code.isin(["", *old.code])]
    fresh = dict(zip(added.line, added.code, strict=True))
    gone = old[~old.code.isin(["", *new.code]) & old.line.isin(fresh)]
    return old.assign(code=old.code.mask(old.index.isin(gone.index), old.line.replace(fresh)))


def _joined(old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    both = pd.concat(
        [new.assign(new_s=new.seconds, old_s=0.0), old.assign(new_s=0.0, old_s=old.seconds)]
    )
    sums = dict.fromkeys(("old_s", "new_s", "noise", "doubt", "host_s"), "sum")
    return both.groupby(PLACE, sort=False).agg(sums | {"line": "first"})


def _syncs(rows: pd.DataFrame, old: pd.DataFrame, new: pd.DataFrame) -> list[dict[str, Any]]:
    """A synchronisation that only one side has takes from `rows` the idle time that it adds."""
    found = []
    ways = (new, old, "new_s", "old_s", "appeared"), (old, new, "old_s", "new_s", "vanished")
    for own, other, more, less, status in ways:
        for name, exposed in own[~own.sync.isin(["", *other.sync])].groupby("sync"):
            added = (rows[more] - rows[less]).clip(lower=0)
            idle = exposed.groupby(PLACE).seconds.sum()
            taken = idle.reindex(rows.index, fill_value=0).clip(upper=added)
            if taken.sum() >= MIN_SHARE * own.seconds.sum():
                rows[more] -= taken
                times = {more: taken.sum(), less: 0.0, "line": exposed.sync_line.iloc[0]}
                found.append({"kind": "synchronisation", "name": name, "status": status, **times})
    return found


def _described(kind: str, rows: pd.DataFrame) -> dict[str, Any]:
    """Name a group of rows, with the phase, line and kernel that have most of its change."""
    change, first = rows.new_s - rows.old_s, rows.iloc[0]
    found = {"kind": kind, "old_s": rows.old_s.sum(), "new_s": rows.new_s.sum()}
    for column in ("phase", "line", "kernel"):
        shares = change.groupby(rows[column]).sum() / change.sum()
        found[column] = shares.idxmax() if shares.max() > 0.5 else ""
    layer = first.layer if first.type in first.layer else f"{first.layer} ({first.type})"
    return found | {"name": {"layer": layer, "line": first.code.strip()}.get(kind) or first[kind]}


def _stands_out(group: pd.DataFrame, step_s: float, on_both_sides: bool) -> bool:
    """Work that only one side has cannot be the same work at another speed."""
    total = group[["old_s", "new_s", "noise", "doubt", "host_s"]].sum()
    on_host = on_both_sides and total.host_s > (total.old_s + total.new_s) / 2
    least = step_s * (MIN_HOST_SHARE if on_host else MIN_SHARE)
    noise = total.noise + total.doubt * on_both_sides
    return bool(abs(total.new_s - total.old_s) > max(least, noise))


def _accounted(old: pd.DataFrame, new: pd.DataFrame) -> list[dict[str, Any]]:
    joined = _joined(old, new)
    found, rows = _syncs(joined, old, new), joined.reset_index()
    step_s = min(old.seconds.sum(), new.seconds.sum())
    for kind, columns in KINDS.items():
        naming = columns[: 1 + (kind == "layer")]
        before, after = (set(side[naming].itertuples(False, None)) for side in (old, new))
        for key, group in rows[rows[columns[0]] != ""].groupby(columns, sort=False):
            name = key[: len(naming)]
            status = "appeared" if name not in before else "" if name in after else "vanished"
            if _stands_out(group, step_s, not status):
                found.append(_described(kind, group) | {"status": status})
                rows = rows.drop(group.index)
    found.sort(key=lambda row: -abs(row["new_s"] - row["old_s"]))
    rest = {"name": REST, "old_s": rows.old_s.sum(), "new_s": rows.new_s.sum()}
    return [dict.fromkeys(COLUMNS, "") | row for row in (*found, rest) if found]


class Difference(pd.DataFrame):  # type: ignore[misc]
    """The table that `Profile.against` returns. Whatever is made from it is a plain DataFrame."""

    def plot(self, title: str | None = None) -> Any:
        """Draw each row's change under `title`."""
        return resolve_name("stepbench.report.profile_plot:difference")(
            self, title or headline(self)
        )


def table(old: Spent, new: Spent) -> Difference:
    """Return the rows that account for the change, the largest first, and then the rest."""
    before, after = _frame(old), _frame(new)
    before, after = _told_apart(before, after), _told_apart(after, before)
    before = _edited(_renumbered(before, after), after)
    rows = pd.DataFrame(_accounted(before, after), columns=COLUMNS)
    rows = rows.astype({"old_s": float, "new_s": float})
    rows["change_s"] = rows.new_s - rows.old_s
    found = Difference(rows)
    found.attrs = {"old_s": float(before.seconds.sum()), "new_s": float(after.seconds.sum())}
    return found


def largest(found: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return that many rows, with all others added to the rest."""
    rest = found[min(count, len(found) - 1) :][["old_s", "new_s", "change_s"]].sum()
    return pd.concat([found[:-1][:count], found[-1:].assign(**rest)], ignore_index=True)


def signed(seconds: float) -> str:
    return ("-" if seconds < 0 else "+") + text.seconds(abs(seconds)) if seconds else "no change"


def headline(found: pd.DataFrame) -> str:
    old, new = found.attrs["old_s"], found.attrs["new_s"]
    times = (
        f"A step takes {text.seconds(new)} in place of {text.seconds(old)} ({signed(new - old)})"
    )
    return f"{times}." if len(found) else f"{times}, and no one part of it stands out."


def _short(name: str) -> str:
    """Leave out a kernel's signature, and the end of any long name."""
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    name = re.split(r"(?<=[\w>])\(", name)[0]
    return name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 1]}…"


def label(row: Any) -> str:
    words = f"{row.kind} {_short(row.name) if row.kind == 'kernel' else row.name}".strip()
    if row.kind == "line" and re.fullmatch(r"in [\w<>]+", row.name):  # as in a saved trace
        words = f"function {row.name.removeprefix('in ')} of {row.line.rpartition(':')[0]}"
    elif row.kind == "line" and row.line != row.name:
        words = f"line {row.line} ({row.name})"
    return f"{words}, which {row.status}" if row.status else words


def cells(found: pd.DataFrame) -> list[tuple[str, ...]]:
    """Return the rows as text, for the `HEADER`."""
    shown = []
    for row in found.itertuples():
        parts = {"phase": row.phase, "line": row.line, "kernel": _short(row.kernel)}
        where = (part for kind, part in parts.items() if kind != row.kind)
        times = (text.seconds(t) if t else "" for t in (row.old_s, row.new_s))
        shown.append((signed(row.change_s), label(row), *times, ", ".join(filter(None, where))))
    return shown
