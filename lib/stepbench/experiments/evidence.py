"""What the passes and rounds of a comparison show, and which of them a verdict may rest on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

from stepbench.schema import Evidence, Round, Side
from stepbench.timing import loops
from stepbench.timing.loops import times_of

MAX_PAUSE_GAIN = 1.3  # A side that gains more from taking turns works in the background.
MAX_NEW_PLANS = 2  # for a DataLoader's head start


@dataclass
class Taken:
    """The timings of a comparison's sides so far. The first side is the baseline."""

    sides: Mapping[str, Side]
    steps: int  # in a pass
    chosen: bool  # The user has given that number.
    together: bool  # All sides can be loaded at once.
    plain: list[Round] = field(default_factory=list)  # passes in which each side ran undisturbed
    paired: list[Round] = field(default_factory=list)  # passes in which the sides took turns
    short: list[Round] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    assume_even: bool = False  # Then no pass is run.
    ends: bool = False  # A side's loop is too short for anything but passes.
    lead: int = 0  # the steps that outlast a DataLoader's head start
    new_plans: int = 0
    ahead: bool = False  # Some of that head start is left in the steps that count.
    first: dict[str, loops.HeadStart] = field(default_factory=dict)  # each side's in its first pass

    @property
    def warm(self) -> int:
        """The steps at the start of a pass that do not count."""
        lead = min(self.lead, self.steps // 2) if self.chosen or self.ends else self.lead
        return max(2, min(10, self.steps // 10), lead)

    def plan_after(self, ahead: loops.HeadStart) -> None:
        """Begin anew if passes must be longer to count whole turns after this head start."""
        plan = self.warm, self.steps
        count, early = self.steps - self.warm, ahead.left or ahead.steps > self.warm
        few = ahead.turn > 1 and count < loops.MIN_TURNS * ahead.turn
        if (early or few) and self.new_plans < MAX_NEW_PLANS:
            self.lead = max(self.warm, ahead.steps * 3 // 2)  # It differs from run to run.
            if not (self.chosen or self.ends):
                self.steps = self.lead + ahead.whole(count)
        if plan == (self.warm, self.steps):
            self.ahead |= early
        else:
            self.plain, self.paired, self.ahead = [], [], False
            self.new_plans += 1

    def times(self, name: str, rounds: Sequence[Round] | None = None) -> list[list[float]]:
        return [times_of(each[name]) for each in rounds or self.plain + self.paired]

    def _can_pause(self) -> bool:
        """Whether the sides may take turns. Background work would get ahead while a side waits."""
        if not all(side["can_pause"] for side in self.plain[0].values()):
            return False
        paused = self.paired + self.short
        return len(paused) < 2 or all(
            min(map(fmean, self.times(name, self.plain)))
            < MAX_PAUSE_GAIN * median(map(fmean, self.times(name, paused)))
            for name in self.sides
        )

    def _stalling(self) -> list[str]:
        """Return the sides whose slow steps come at random or on a timer, not at fixed steps."""

        def shares(name: str) -> list[float]:
            passes = self.times(name)
            known = loops.recurring(passes)
            own = [loops.stall_share(times, known) for times in passes]
            return own + [each[name]["stalls"] for each in self.short]

        (baseline, ours), *others = ((name, shares(name)) for name in self.sides)
        lopsided = [(name, theirs) for name, theirs in others if loops.one_sided(ours, theirs)]
        return sorted({name if sum(theirs) > sum(ours) else baseline for name, theirs in lopsided})

    @property
    def even(self) -> bool:
        """Whether the steps are so alike that short rounds represent the whole loop."""
        pauses = all(side["can_pause"] for each in self.short for side in each.values())
        return (self.assume_even and pauses and not self.ends) or (
            bool(self.plain)
            and not self.ends
            and self._can_pause()
            and not self._stalling()
            and not any(loops.uneven(self.times(name)) for name in self.sides)
        )

    def pairing_is_fair(self) -> bool:
        """Whether the sides may take turns within a pass without changing what is measured.

        Turns would let a device's queue run empty, and would shift work that runs on a timer.
        """
        if not (self.together and self._can_pause()) or self._stalling():
            return False
        if any(side["device"] != "cpu" for side in self.sides.values()):
            return False
        return len(self.paired) < 2 or all(
            loops.slow_alike(self.times(name, self.plain), self.times(name, self.paired))
            for name in self.sides
        )

    @property
    def evidence(self) -> list[Round]:
        """The rounds that a verdict would rest on now."""
        if self.even:
            return self.paired + self.short
        return self.paired if self.paired and self.pairing_is_fair() else self.plain[1:]

    def _first_shares(self, name: str) -> dict[str, float]:
        """Return a side's shares in its first pass, with any wait that a head start spared it."""
        shares = (self.plain or self.evidence)[0][name].get("shares", {})
        if not (shares and self.first.get(name, loops.HeadStart()).steps > self.warm):
            return shares
        marked, *timed = map(fmean, self.times(name, self.plain[:1] + self.evidence))
        kept, waiting = min(1, marked / fmean(timed)), "data" if "data" in shares else "other"
        return {each: part * kept + (1 - kept) * (each == waiting) for each, part in shares.items()}

    def fields(self) -> Evidence:
        """The evidence as the fields of a record."""
        evidence, even = self.evidence, self.even
        # A side that has no shares gets those of its first pass, which marked the same steps.
        lacking = any("shares" not in side for each in evidence for side in each.values())
        return {
            "rounds": [
                {n: {"shares": self._first_shares(n), **side} for n, side in each.items()}
                for each in evidence
            ],
            "shares_of_one_pass": lacking and not even,
            "together": self.together and (even or evidence is self.paired),
            "even": even,
            "covers": [self.warm + 1, self.steps],
            "reach_chosen": self.chosen,
            "periods": {
                n: 1 if even else loops.period(loops.recurring(self.times(n))) for n in self.sides
            },
            "stalling": [] if even else self._stalling(),
            "notes": self.notes + [loops.HEAD_START] * self.ahead,
            "nan": [n for n in self.sides if any(each[n]["nan"] for each in self.plain + evidence)],
        }
