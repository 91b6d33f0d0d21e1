"""What a trace's allocations were for, and whether they pile up from step to step."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from stepbench.profiling.causes import Cause
from stepbench.profiling.places import BACKWARD, FORWARD, Places
from stepbench.profiling.reading import Trace
from stepbench.profiling.steps import Steps
from stepbench.profiling.tracks import innermost

KINDS = ("weights", "gradients", "optimizer", "activations", "other")
MIN_GROWTH = 1024  # bytes a step; a list of losses stays below it


class Allocations:
    """The blocks of one device's memory, or of the host's if the steps ran there."""

    def __init__(self, trace: Trace, steps: Steps, places: Places) -> None:
        self.steps, self.places = steps, places
        events = trace.blocks
        on_card = (events["type"] != 0) & (events["index"].map("{:.0f}".format) == steps.device)
        self.events = events = events[on_card if on_card.any() else events["type"] == 0]
        self.complete = bool(on_card.any())  # The host's total leaves out what is older.
        following = events.groupby("address")["at"].shift(-1, fill_value=np.inf)
        made = events.assign(freed=following)[events["size"] > 0].reset_index(drop=True)
        self.blocks = pd.concat([made, places.at(made["at"])], axis=1)
        self.during = events[events["at"].between(steps.marks.start.min(), steps.marks.end.max())]

    def _live(self, moment: float) -> pd.DataFrame:
        return self.blocks[(self.blocks["at"] <= moment) & (self.blocks.freed > moment)]

    def growth(self) -> Iterator[Cause]:
        """Yield a cause if what the steps leave behind makes the total grow."""
        ends = self.steps.marks.end.to_numpy()
        if len(ends) < 3 or self.events.empty:
            return
        after = np.append(np.nan, self.events.total)[np.searchsorted(self.events["at"], ends)]
        live = self._live(ends[-1]).query(f"at > {float(ends[0])}")
        kept, half = live[live["at"] < ends[-2]], len(ends) // 2
        left = kept["size"].groupby(np.searchsorted(ends, kept["at"])).sum()  # by each step
        rate = left.median() * len(left) / (len(ends) - 2)
        # The total may dip, as when accumulated gradients are freed.
        piles = len(left) >= 3 and rate >= MIN_GROWTH
        piles = piles and after[-half:].max() - after[:half].max() >= rate * half / 2
        # A tensor that `cat` extends is made anew in each step, so nothing old is kept.
        climbs = np.diff(after).min() >= MIN_GROWTH and (len(kept) > 0 or len(ends) >= 6)
        if piles or climbs:
            site = (kept if len(kept) else live).groupby("site")["size"].sum().idxmax()
            grown = float(np.diff(after).mean() if climbs else rate)
            yield Cause(kind="growth", seconds=0, place=self.places.site(site).words, count=grown)

    def peak(self) -> int | None:
        return int(self.during.total.max()) if self.complete and len(self.during) else None

    def by_kind(self, held: Mapping[int, tuple[str, int]]) -> dict[str, Any]:
        """Divide the memory at its peak, given the kind and size of each lasting tensor's address.

        Gradients are what a backward pass allocates and leaves behind. Activations are what the
        forward pass of the same step allocates.
        """
        blocks, marks = self.blocks, self.steps.marks
        kind = pd.Series("other", blocks.index, object)
        step = innermost(marks).at(blocks["at"])
        kind[(blocks.part == FORWARD) & (step >= 0)] = "activations"
        engine = self.places.sites.engine
        ends = np.append(engine.end, np.inf)[np.searchsorted(engine.end, blocks["at"])]
        kind[(blocks.part == BACKWARD) & (blocks.freed > ends)] = "gradients"
        lasting = (blocks.freed == np.inf) & blocks.address.isin(list(held))
        kind[lasting] = blocks.address[lasting].map(lambda address: held[int(address)][0])
        older = dict.fromkeys(KINDS, 0)
        for address in held.keys() - set(blocks.address[lasting].astype(int)):
            older[held[address][0]] += held[address][1]

        times = self.during["at"].to_numpy() if len(self.during) else marks.end.to_numpy()
        curves = {}
        for name in KINDS:
            own = blocks[kind == name]
            freed = own.freed
            if name == "activations":  # What outlives its step is kept for another reason.
                freed = np.minimum(freed, marks.end.to_numpy()[step[own.index]])
            curves[name] = older[name] + _sum_until(own["at"], own["size"], times)
            curves[name] -= _sum_until(freed, own["size"], times)
        top = int(np.argmax(self.during.total)) if len(self.during) else 0
        fullest = times[np.argmax(curves["activations"])]
        of_that_step = (kind == "activations") & (step == innermost(marks).at(fullest))
        saved = self._live(fullest).loc[lambda live: of_that_step[live.index]]
        tracked = int(self.during.total.iloc[top]) if len(self.during) else 0
        return {
            "at_peak": {name: int(curves[name][top]) for name in KINDS[:-1]},
            "most": {name: int(curves[name].max()) for name in KINDS[:-1]},
            "tensors": tracked + (0 if self.complete else sum(older.values())),
            "rows": saved.groupby("row")["size"].sum(),
        }


def _sum_until(moments: Any, sizes: Any, times: np.ndarray) -> np.ndarray:
    order = np.argsort(moments := np.asarray(moments), kind="stable")
    sums = np.append(0, np.cumsum(np.asarray(sizes)[order]))
    return np.asarray(sums[np.searchsorted(moments[order], times, side="right")])
