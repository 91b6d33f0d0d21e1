"""What the rounds of a comparison show: ratios, intervals and a verdict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

from stepbench import text
from stepbench.timing import stats

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HEADER = ("speed-up", "95% interval", "verdict")


def verdict(speedup: float, interval: tuple[float, float], threshold: float) -> str:
    low, high = interval
    if low > 1 and speedup > 1 + threshold:
        return "faster"
    if high < 1 and speedup < 1 / (1 + threshold):
        return "slower"
    return "same" if 1 / (1 + threshold) <= low and high <= 1 + threshold else "inconclusive"


@dataclass(frozen=True)
class Change:
    """One quantity on both sides. `ratio` is the baseline's over the candidate's."""

    baseline: float | None
    candidate: float | None
    ratio: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    verdict: str | None = None


def _change(
    ours: Sequence[float | None], theirs: Sequence[float | None], threshold: float
) -> Change:
    """From each round's value on the two sides."""
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a and b]
    if len(pairs) < len(ours):
        known = ([value for value in side if value is not None] for side in (ours, theirs))
        base, other = (median(values) if values else None for values in known)
        return Change(base, other)
    centre, half = stats.trimmed_interval([math.log(a / b) for a, b in pairs])
    ratio, interval = math.exp(centre), (math.exp(centre - half), math.exp(centre + half))
    # The candidate's value follows from the ratio, so that the two cannot contradict it.
    level = median(a for a, _ in pairs)
    return Change(level, level / ratio, ratio, interval, verdict(ratio, interval, threshold))


def step_times(
    round_: Mapping[str, Any], names: tuple[str, str], together: bool
) -> tuple[float, float]:
    """A round's step time for each side. Neighbouring bursts met the same noise, and pair up."""
    ours, theirs = ([median(burst) for burst in round_[name]["bursts"]] for name in names)
    if not together:
        return median(ours), median(theirs)
    ratio = math.exp(median(math.log(a / b) for a, b in zip(ours, theirs, strict=True)))
    level = median(ours)
    return level, level / ratio


class Comparison:
    """A candidate against the baseline. `speedup` is the baseline's time over the candidate's.

    `step`, `memory` and each of `phases` is a `Change`. `check` says how the results were
    compared, and `details` is the stored record.
    """

    def __init__(self, details: Mapping[str, Any], name: str, threshold: float) -> None:
        self.details, self.threshold = details, threshold
        self.names = names = (next(iter(details["sides"])), name)
        rounds = details["rounds"]
        times = [step_times(each, names, details["together"]) for each in rounds]
        self.round_speedups = [a / b for a, b in times]
        self.step = _change([a for a, _ in times], [b for _, b in times], threshold)
        self.speedup, self.interval = self.step.ratio, self.step.interval

        def spent(phase: str, side: int) -> list[float | None]:
            shares = (each[names[side]]["shares"].get(phase) for each in rounds)
            return [s and s * pair[side] for s, pair in zip(shares, times, strict=True)]

        phases = dict.fromkeys(p for each in rounds for side in names for p in each[side]["shares"])
        self.phases = {
            phase: _change(spent(phase, 0), spent(phase, 1), threshold)
            for phase in sorted(phases, key="other".__eq__)
        }
        ours, theirs = ([each[side]["peak_memory"] for each in rounds] for side in names)
        self.memory = _change(ours, theirs, threshold)
        if len({rounds[0][side]["memory_kind"] for side in names}) > 1:
            self.memory = Change(self.memory.baseline, self.memory.candidate)

        check = details["sides"][name]["check"]
        self.same_results: bool | None = check["same"]
        self.check: str = check["words"]
        broken = [side for side in names if any(each[side]["nan"] for each in rounds)]
        if broken and self.same_results is not False and name not in details["unchecked"]:
            self.same_results = False
            self.check = f"{text.listed(broken)} returned NaN while being timed"
        self.verdict = "different-results" if self.same_results is False else str(self.step.verdict)

    @property
    def seconds_needed(self) -> float | None:
        """For an inconclusive comparison, a budget that would probably settle it."""
        if self.verdict != "inconclusive":
            return None
        effect, margin = abs(math.log(self.speedup)), math.log1p(self.threshold)
        # The half-width must fall below the effect, or fit between it and the threshold.
        room = effect if effect > margin else max(margin - effect, margin / 4)
        half = math.log(self.interval[1] / self.speedup)
        timed = (
            sum(burst)
            for each in self.details["rounds"]
            for side in each.values()
            for burst in side["bursts"]
        )
        needed = max(self.details["seconds"], sum(timed)) * max(2, 1.5 * (half / room) ** 2)
        return float(f"{needed:.2g}")

    @property
    def summary(self) -> str:
        """The verdict in a sentence."""
        baseline, candidate = self.names
        spread = f"speed-up {text.ratio(self.speedup)}, 95% interval {text.span(self.interval)}"
        if self.verdict == "different-results":
            return f"{candidate} does not compute what {baseline} does, so its time says nothing."
        claim = {
            "same": f"{candidate} is within {100 * self.threshold:g}% of {baseline} ({spread}).",
            "inconclusive": f"{candidate} cannot be told from {baseline} yet ({spread}). "
            f"Run it for about seconds={self.seconds_needed or 0:g} to settle it.",
        }.get(self.verdict, f"{candidate} is {text.gain(self.speedup)} than {baseline} ({spread}).")
        return claim if self.same_results else f"{claim} The results are unchecked."

    def _rows(self) -> list[tuple[str, ...]]:
        def row(name: str, change: Change, form: Any = text.seconds) -> tuple[str, ...]:
            values = name, form(change.baseline), form(change.candidate)
            if change.verdict is None:
                return *values, "", "", ""
            word = change.verdict if self.same_results is not False else ""
            if change is self.memory:
                word = {"faster": "less", "slower": "more"}.get(word, word)
            return *values, text.ratio(change.ratio), text.span(change.interval), word

        phases = self.phases if len(self.phases) > 1 else {}
        return [
            row("step", self.step),
            *(row(f"· {name}", change) for name, change in phases.items()),
            row("peak memory", self.memory, text.memory),
        ]

    def _mean_speedup(self) -> float:
        def mean(side: Mapping[str, Any]) -> float:
            return fmean(seconds for burst in side["bursts"] for seconds in burst)

        return median(
            mean(r[self.names[0]]) / mean(r[self.names[1]]) for r in self.details["rounds"]
        )

    def _notes(self) -> list[str]:
        details = self.details
        ours, theirs = (details["sides"][name] for name in self.names)
        how = (
            "interleaved"
            if details["together"]
            else "one side at a time, as they do not fit together"
        )
        hardware = dict.fromkeys(
            f"{side['device_name']} ({side['device']}), "
            f"{text.count(side['flags']['threads'], 'thread')}"
            for side in (ours, theirs)
        )
        versions = ", ".join(
            f"{name} {v}" for name, v in details["environment"]["versions"].items()
        )
        notes = [
            f"Check: {self.check.rstrip('.')}{'' if self.check.endswith('?') else '.'}",
            f"Method: {len(details['rounds'])} rounds in fresh processes, {how}.",
            f"Hardware: {' against '.join(hardware)}; {versions}.",
        ]
        flags = [
            f"{n} {v} against {theirs['flags'][n]}"
            for n, v in ours["flags"].items()
            if v != theirs["flags"][n]
        ]
        if inherited := ours.get("inherited"):
            settings = ", ".join(f"{name} {value}" for name, value in inherited.items())
            notes.append(f"Both sides started with the calling process's {settings}.")
        cautions = (note for side in (ours, theirs) for note in side.get("notes", ()))
        notes += [f"Caution: {note}." for note in dict.fromkeys(cautions)]
        if details.get("reused"):
            notes.append(f"Reused from {text.moment(details['measured_at'])}.")
        if flags:
            notes.append(f"Settings that differ: {', '.join(flags)}.")
        if abs(math.log((mean := self._mean_speedup()) / self.speedup)) > 0.15:
            notes.append(
                f"Caution: by mean step time the speed-up is {text.ratio(mean)}; some steps "
                f"are much slower than the median."
            )
        return notes

    def to_markdown(self) -> str:
        """Ready to paste into a pull request."""
        table = text.markdown_table(self._rows(), ("", *self.names, *HEADER))
        notes = "\n".join(f"- {text.markdown(note)}" for note in self._notes())
        return f"**{self.verdict}**: {text.markdown(self.summary)}\n\n{table}\n\n{notes}\n"

    def plot(self) -> "Figure":
        from stepbench.report import figures

        return figures.comparison(self)

    def __repr__(self) -> str:
        table = text.plain_table(self._rows(), ("", *self.names, *HEADER))
        return "\n".join([f"{self.verdict}: {self.summary}", table, *self._notes()])

    def _repr_html_(self) -> str:
        table = text.html_table(self._rows(), ("", *self.names, *HEADER))
        notes = "<br>".join(map(text.escape, self._notes()))
        headline = f"<p><b>{self.verdict}</b>: {text.escape(self.summary)}</p>"
        return f"{headline}{table}<p><small>{notes}</small></p>"


class Comparisons(dict[str, Comparison]):
    """Candidate's name -> its comparison with the one baseline. All ran in the same rounds."""

    def __init__(self, details: Mapping[str, Any], threshold: float) -> None:
        self.details = details
        self.baseline, *candidates = details["sides"]
        super().__init__({name: Comparison(details, name, threshold) for name in candidates})

    def _table(self) -> tuple[list[tuple[str, ...]], tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [
            (
                name,
                text.seconds(c.step.baseline),
                text.seconds(c.step.candidate),
                text.ratio(c.speedup),
                text.span(c.interval),
                c.verdict,
                c.check,
            )
            for name, c in self.items()
        ]
        return rows, ("candidate", self.baseline, "its step", *HEADER, "check")

    def to_markdown(self) -> str:
        return "\n".join(
            [
                text.markdown_table(*self._table()) + "\n",
                *(each.to_markdown() for each in self.values()),
            ]
        )

    def plot(self, title: str | None = None) -> "Figure":
        from stepbench.report import figures

        return figures.speedups(
            {name: c.step for name, c in self.items()},
            title or f"Speed-up over {self.baseline}",
            {name for name, c in self.items() if c.same_results is False},
        )

    def __repr__(self) -> str:
        return text.plain_table(*self._table())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:  # IPython would print a dict.
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        return text.html_table(*self._table())
