"""A comparison as its user sees it: the verdict, how far it reaches, and its tables."""

import math
from collections.abc import Callable, Iterable, Mapping
from pkgutil import resolve_name
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

import pandas as pd

from stepbench import stats, text
from stepbench.results import epochs, estimates, footnotes, scripts
from stepbench.results.estimates import Change
from stepbench.timing import loops

if TYPE_CHECKING:
    from matplotlib.figure import Figure

THRESHOLD = 0.02  # A change of less than this counts as none.
MAX_NO_DIFFERENCE = 10  # percent; a wider interval is no finding
HEADER = ("speed-up", "95% interval", "verdict")
OUTCOMES = {True: "same results", False: "different results", None: "results unchecked"}
COUNTS = ("ops", "allocations", "bytes", "transfers")
# The columns of `to_frame`, which docs/api.md explains. Parameters and phases follow them.
COLUMNS = {
    **dict.fromkeys(("candidate", "baseline"), object),
    **dict.fromkeys(("step_s", "baseline_s", "speedup", "speedup_low", "speedup_high"), float),
    **dict.fromkeys(("verdict", "same_results", "status", "check", "reach", "cautions"), object),
    **dict.fromkeys(("peak_memory", *COUNTS), float),
    **dict.fromkeys(("device", "device_name"), object),
}

Table = tuple[list[tuple[str, ...]], tuple[str, ...]]  # the rows and the header


def table(rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """Put rows of comparisons in a DataFrame that has every standard column, even when empty."""
    frame = pd.DataFrame(list(rows))
    return frame.reindex(columns=list(dict.fromkeys([*COLUMNS, *frame]))).astype(COLUMNS)


def draw(frame: pd.DataFrame, title: str) -> "Figure":
    """Drawing belongs to the report, which is loaded only when a figure is asked for."""
    dots: Callable[..., Figure] = resolve_name("stepbench.report.plots:dots")
    return dots(frame, x="speedup", y="candidate", title=title, reference=1)


class Comparison:
    """A candidate against the baseline, as `sb.compare` returns it.

        result = sb.compare(build, lambda: build(fused=True))
        result.verdict, result.speedup, result.interval, result.same_results

    `speedup` is the baseline's time over the candidate's. The times are those of a mean step in a
    plain loop, from the first of `steps` to the last. `step`, `memory` and each of `phases` is a
    `Change`. `check` says how the results were compared.

    Scripts are compared by their `unit`: an epoch, or else runs of other lengths, or else a step.
    `whole` is the `Change` of that, and gives the speed-up. If their steps do other work and there
    is no larger unit, `incomparable` says so, and the verdict is inconclusive.
    `packages` has both versions of each package in which their environments differ.

    Args:
        details: The stored record of the comparison.
        name: The candidate's name in that record.
        threshold: The relative change within which the two sides count as the same.
    """

    def __init__(self, details: Mapping[str, Any], name: str, threshold: float) -> None:
        self.details, self.threshold = details, threshold
        self.option_form: str | None = "{}={}"  # how advice writes an option, if it can be given
        self.names = names = (next(iter(details["sides"])), name)
        covers, rounds = details["covers"], details["rounds"]
        self.steps: tuple[int, int] | None = covers and tuple(covers)
        self._stalling = [side for side in names if side in details["stalling"]]
        self._profiles = {side: estimates.profile(details, side) for side in names}
        self._lone = {
            s: lone for s, p in self._profiles.items() if p and (lone := loops.lone_step(p))
        }
        self.unit = estimates.unit(details, names)
        level, speedup = estimates.speedup(details, estimates.whole_times(details, names))
        as_seen = Change.of(level, speedup, threshold)
        if self._lone and not details["reach_chosen"]:
            # In a longer loop, a step that was seen once may never come again, or twice as often.
            a, b = (self._lone.get(side, (0, 0.0))[1] for side in names)
            never, twice = speedup.value * (1 - a) / (1 - b), speedup.value * (1 + a) / (1 + b)
            speedup = speedup.including(never, twice)
        self.step = self.whole = Change.of(level, speedup, threshold)
        if self.unit != "step":
            by_step = estimates.speedup(details, estimates.round_times(details, names))
            self.step = Change.of(*by_step, threshold)
        needs_steps = self._stalling or as_seen.verdict != self.whole.verdict
        self.steps_needed = 4 * self.steps[1] if needs_steps and self.steps else None
        self._courses = [
            course for side in names for course in estimates.courses(details, side)[-1:]
        ]
        self.missed = next(filter(None, (course["missed"] for course in self._courses)), None)
        self.speedup, self.interval = speedup.value, speedup.interval
        self.phases = estimates.phases(details, names, self.step, threshold)
        self.memory = estimates.memory(rounds, names, threshold)

        check = details["sides"][name]["check"]
        self.same_results: bool | None = check["same"]
        self.check: str = check["words"]
        self._nan = [s for s in names if s in details["nan"] or any(r[s]["nan"] for r in rounds)]
        open_to_doubt = self.same_results is not False and name not in details["unchecked"]
        if len(self._nan) == 1 and open_to_doubt:
            self.same_results, self.check = False, f"{self._nan[0]} returned NaN while being timed"
        self.incomparable, self.causes = None, list[dict[str, str]]()  # `ab` adds a slowdown's.
        self.packages = footnotes.packages(details, names)
        if self.unit != "epoch" and any(course["epoch_steps"] for course in self._courses):
            self.missed = self.missed or "the end of an epoch, which only one side has"
        if self.unit == "step" and self._courses:
            runs = [estimates.steps_in(details, side, "run") for side in names]
            sides = [details["sides"][side] for side in names]
            self.incomparable = scripts.incomparable(sides, runs, self.same_results)
        self.verdict = "inconclusive" if self.incomparable else str(self.whole.verdict)
        if self.same_results is False:
            self.verdict = "different-results"

    def seconds_to_narrow(self, half_width: float, spent: float) -> float:
        """Return the seconds, in place of those `spent`, for an interval of that log half-width."""
        half = math.log(self.interval[1] / self.speedup)
        return float(f"{spent * max(2, 1.5 * (half / half_width) ** 2):.2g}")

    @property
    def seconds_needed(self) -> float | None:
        """For an inconclusive comparison, a budget that would probably settle it."""
        if self.verdict != "inconclusive" or self.incomparable:
            return None
        effect, margin = abs(math.log(self.speedup)), math.log1p(self.threshold)
        # The half-width must fall below the effect, or fit between it and the threshold.
        room = effect if effect > margin else max(margin - effect, margin / 4)
        timed = (sum(loops.times_of(s)) for each in self.details["rounds"] for s in each.values())
        return self.seconds_to_narrow(room, max(self.details["seconds"], sum(timed)))

    def _option(self, name: str, value: object) -> str:
        return (self.option_form or "{}={}").format(name, value)

    @property
    def reach(self) -> str:
        """The steps that the verdict covers, in words."""
        return "steps {:,} to {:,}".format(*self.steps) if self.steps else "a typical early step"

    @property
    def summary(self) -> str:
        """The verdict and the outcome of the check, in two or three sentences."""
        baseline, candidate = self.names
        if self.verdict == "different-results":
            return f"{candidate} does not compute what {baseline} does, so its time says nothing."
        if self.incomparable:
            return f"There is no verdict, as {self.incomparable}."
        spread = f"speed-up {text.ratio(self.speedup)}, 95% interval {text.span(self.interval)}"
        over = {"epoch": "an epoch", "run": "the whole run"}.get(self.unit, self.reach)
        scope = f"over {over} ({spread})."
        more = "about " + self._option("seconds", f"{self.seconds_needed or 0:g}")
        if self.steps_needed:
            more = f"{self._option('steps', self.steps_needed)} or more"
        claim = {
            "same": f"{candidate} is within {100 * self.threshold:g}% of {baseline} {scope}",
            "inconclusive": f"{candidate} cannot be told from {baseline} yet {scope} "
            f"Run it for {more} to settle it.",
        }.get(self.verdict, f"{candidate} is {text.gain(self.speedup)} than {baseline} {scope}")
        if self._at_most:
            claim = f"{self._at_most} That holds {scope}"
        claim = " ".join([claim, *self._other_lengths()])
        if not self.same_results:
            return f"{claim} The results are unchecked."
        check = self.details["sides"][candidate]["check"]
        how_far = f" in the first {check['steps']} steps" if check.get("steps") else ""
        if until := check.get("rates_until"):
            how_far += f", and the learning rates up to step {until:,}"
        return f"{claim} The results are the same{how_far}."

    def lengths(self, unit: str) -> tuple[int, int] | None:
        """Return the steps in both sides' `epoch` or `run`, if they differ by more than one."""
        counts = (estimates.steps_in(self.details, name, unit) or 0 for name in self.names)
        ours, theirs = map(epochs.whole_steps, counts)
        return (
            (ours, theirs) if ours and theirs and abs(ours - theirs) > max(1, ours / 200) else None
        )

    def _other_lengths(self) -> list[str]:
        found = (
            (words, self.lengths(unit))
            for unit, words in (("epoch", "An epoch"), ("run", "The whole run"))
        )
        return [
            f"{words} has {both[1]:,} steps in place of {both[0]:,}."
            for words, both in found
            if both
        ]

    @property
    def _at_most(self) -> str | None:
        """If two scripts differ by little or nothing, the sentence that gives the bound."""
        if not self._courses or self.incomparable or self.verdict not in ("same", "inconclusive"):
            return None
        percent = math.ceil(100 * (max(1 / self.interval[0], self.interval[1]) - 1))
        return (
            f"No difference larger than {max(1, percent)}%."
            if percent <= MAX_NO_DIFFERENCE
            else None
        )

    def _headline(self, form: Callable[[str], str], bold: str = "{}") -> str:
        """Return the summary after the verdict, unless its own first words are the verdict."""
        if opening := self._at_most:
            return bold.format(form(opening)) + " " + form(self.summary.removeprefix(f"{opening} "))
        return f"{bold.format(self.verdict)}: {form(self.summary)}"

    @property
    def cautions(self) -> list[str]:
        """What a reader should know before acting on the verdict."""
        details = self.details
        found = [note for side in self.names for note in details["sides"][side].get("notes", ())]
        found += details["notes"]
        if details.get("disturbed"):
            found.append(
                f"other work took {details['disturbance']:.0%} of the time, so the times are too "
                "long; the ratio may stand"
            )
        found += scripts.cautions(details["sides"][self.names[0]])
        found += [
            f"only early epochs were timed, and {course['varies']} may make later ones differ"
            for course in self._courses
            if course["varies"]
        ]
        if len(self._nan) == 2:
            found.append("both sides ended in NaN while being timed; lower the learning rate")
        first, last = self.steps or (1, loops.REACH)
        if last < loops.REACH / 2 and not details["reach_chosen"]:
            remedy = self.option_form and f"; {self._option('steps', loops.REACH)} reaches further"
            found.append(
                f"only {last} steps were run, so a cost that comes later is left out{remedy or ''}"
            )
        found += [
            f"{side} has slow steps by chance or by the clock, and more steps count them better"
            for side in self._stalling
        ]
        found += [
            f"step {first + place:,} alone adds {share:.0%} of {side}'s time, and more steps "
            "would show how often that comes"
            for side, (place, share) in self._lone.items()
        ]
        found += [
            f"{side}'s step time {'rose' if drift > 0 else 'fell'} {abs(drift):.0%} over these "
            "steps, so a longer loop would differ"
            for side, profile in self._profiles.items()
            if abs(drift := stats.drift(profile)) > 0.1
        ]
        if not self.steps:  # Format 1 timed only a typical step.
            means = ([fmean(loops.times_of(r[s])) for s in self.names] for r in details["rounds"])
            by_mean = median(ours / theirs for ours, theirs in means)
            if abs(math.log(by_mean / self.speedup)) > 0.15:
                found.append(
                    f"by mean step time the speed-up is {text.ratio(by_mean)}; some steps "
                    "are much slower than the median"
                )
        return list(dict.fromkeys(found))

    def _table(self) -> Table:
        def row(name: str, change: Change, form: Callable[[float | None], str]) -> tuple[str, ...]:
            values = name, form(change.baseline), form(change.candidate)
            if change.verdict is None:
                return *values, "", "", ""
            word = change.verdict if self.same_results is not False else ""
            word = "" if self.incomparable or (self._at_most and change is self.whole) else word
            if change is self.memory:
                word = {"faster": "less", "slower": "more"}.get(word, word)
            return *values, text.ratio(change.ratio), text.span(change.interval), word

        rows = [row(name, change, text.seconds) for name, change in self._times().items()]
        return [*rows, row("peak memory", self.memory, text.memory)], ("", *self.names, *HEADER)

    def _tables(self) -> list[Table]:
        causes = [tuple(cause.values()) for cause in self.causes]
        return [self._table(), (causes, tuple(self.causes[0]))] if causes else [self._table()]

    def _times(self) -> dict[str, Change]:
        """Return the unit and the step, each followed by its parts if it has several."""
        found, splits = {}, {"step": (self.step, self.phases)}
        if self.unit != "step":
            parts = estimates.parts(self.details, self.names, self.whole)
            splits = {self.unit: (self.whole, parts if self.unit == "epoch" else {})} | splits
        for label, (total, parts) in splits.items():
            found[label] = total
            found |= {f"· {name}": change for name, change in parts.items() if len(parts) > 1}
        return found

    def _notes(self) -> list[str]:
        return footnotes.notes(self.details, self.names, self.check, self.reach, self.cautions)

    def to_markdown(self) -> str:
        """Ready to paste into a pull request."""
        table = "\n\n".join(text.markdown_table(*each) for each in self._tables())
        notes = "\n".join(f"- {text.markdown(note)}" for note in self._notes())
        return f"{self._headline(text.markdown, '**{}**')}\n\n{table}\n\n{notes}\n"

    def row(self, baseline: bool = False) -> dict[str, Any]:
        """Return the candidate's row of `to_frame`, or with `baseline` the baseline's."""
        name, which = (self.names[0], "baseline") if baseline else (self.names[1], "candidate")
        side = self.details["sides"][name]
        row = {"candidate": name, "baseline": self.names[0], "baseline_s": self.step.baseline}
        row |= {"step_s": getattr(self.step, which), "peak_memory": getattr(self.memory, which)}
        row |= {key: side.get(key) for key in (*COUNTS, "device", "device_name")}
        row |= {"speedup": 1.0, "verdict": "baseline", "status": "ok", "reach": self.reach}
        row |= {"same_results": None, "check": "", "cautions": ""}
        if not baseline:
            row |= dict(zip(("speedup_low", "speedup_high"), self.interval, strict=True))
            row |= {"speedup": self.speedup, "verdict": self.verdict, "check": self.check}
            row |= {"same_results": self.same_results, "cautions": "; ".join(self.cautions)}
            row["status"] = self.verdict if self.same_results is False else "ok"
        if note := "disturbed" if self.details.get("disturbed") else side.get("time_note"):
            row["step_s_note"] = note
        if self.unit != "step":
            row[f"{self.unit}_s"] = getattr(self.whole, which)
        for key, value in side.get("params", {}).items():
            row[f"param_{key}" if key in COLUMNS else key] = value
        return row | {f"phase_{n}_s": getattr(change, which) for n, change in self.phases.items()}

    def to_frame(self, baseline: bool = False) -> pd.DataFrame:
        """Return the numbers as one row. With `baseline`, a row for the baseline comes first."""
        return table([self.row(True), self.row()] if baseline else [self.row()])

    def plot(self) -> "Figure":
        """Draw the speed-up of the step, and of each phase that is at least 0.5% of it."""
        least = 0.005 * (self.step.baseline or 0)
        rows = [
            (name, change.ratio, *change.interval)
            for name, change in self._times().items()
            if max(change.baseline or 0, change.candidate or 0) >= least
        ]
        frame = pd.DataFrame(rows, columns=["candidate", "speedup", "speedup_low", "speedup_high"])
        title = f"Speed-up of {self.names[1]} over {self.names[0]}: {self.verdict}"
        if self.same_results is not False:
            title += f"\nOver {self.reach}; {OUTCOMES[self.same_results]}"
        return draw(frame.assign(status=self.row()["status"]), title)

    def __repr__(self) -> str:
        table = "\n\n".join(text.plain_table(*each) for each in self._tables())
        return "\n".join([self._headline(str), table, *self._notes()])

    def _repr_html_(self) -> str:
        table = text.html_table(*self._table())
        notes = "<br>".join(map(text.escape, self._notes()))
        headline = f"<p>{self._headline(text.escape, '<b>{}</b>')}</p>"
        return f"{headline}{table}<p><small>{notes}</small></p>"
