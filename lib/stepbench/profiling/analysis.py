"""From a trace to the fields of a `Profile`. Live profiles and saved traces both come this way."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from stepbench import text
from stepbench.profiling import places, spending, timeline
from stepbench.profiling.allocations import Allocations
from stepbench.profiling.causes import Search
from stepbench.profiling.places import BACKWARD, FORWARD, Places, Sites
from stepbench.profiling.reading import Trace, named
from stepbench.profiling.steps import OPERATOR, Steps
from stepbench.profiling.tracks import NONE, innermost

TOP = 8
LAUNCH, MAX_LOST = r"Launch\w*Kernel|GraphLaunch", 0.1
EVENT_WEIGHT = 3  # An event of the profiler costs about as much as following three Python calls.


class Analysis:
    """A trace, cut into slices. Without `sites`, its own Python stacks give the places."""

    def __init__(self, trace: Trace, sites: Sites | None = None) -> None:
        self.trace, self.steps = trace, Steps(trace)
        self.places = Places(self.steps, sites or places.recorded(trace, self.steps))
        self.slices = timeline.cut(trace, self.steps, self.places)
        self.allocations = Allocations(trace, self.steps, self.places)
        self.on_device = not self.steps.kernels.empty
        self.recorded_s = float(self.slices.seconds.sum())

    def fit(self, mean: Mapping[str, float], typical: Mapping[str, float], followed: Any) -> None:
        """Scale to the unprofiled phases. `followed` counts the Python events at each site."""
        trace, starts = self.trace, self.slices.start.to_numpy()
        moments = np.concatenate([trace.host.start, trace.calls.start, trace.blocks["at"]])
        weights = np.append(np.full(len(moments), EVENT_WEIGHT), followed)
        moments = np.append(moments, self.places.sites.track.times)
        inside = innermost(self.steps.windows).on(moments)
        slice_of = np.searchsorted(starts, moments[inside], side="right") - 1
        events = np.bincount(slice_of, weights[inside], len(starts)) / (self.steps.count or 1)
        self.slices = timeline.fit(self.slices, mean, typical, events, self.on_device)

    def _top(self) -> list[list[Any]]:
        """The kernels with the most time, or the operators with the most time of their own."""
        work = self.steps.kernels
        seconds = (work.end - work.start).to_numpy()
        if not self.on_device:
            work = self.steps.within(named(self.steps.host, OPERATOR))
            track = innermost(work)
            seconds = np.bincount(track.values[:-1] + 1, np.diff(track.times), len(work) + 1)[1:]
        spent = pd.Series(seconds, dtype=float).groupby(work.name.to_numpy(object))
        totals, calls = spent.sum().nlargest(TOP), spent.size() / (self.steps.count or 1)
        return [
            [name[:120], float(total / seconds.sum()), float(calls[name])]
            for name, total in totals[totals > 0].items()
        ]

    def _rows(self) -> list[dict[str, Any]]:
        slices = self.slices
        seconds, passes = slices.seconds, slices.part.isin([FORWARD, BACKWARD])
        columns = {
            "forward_s": seconds * (slices.part == FORWARD),
            "backward_s": seconds * (slices.part == BACKWARD),
            "other_s": seconds * ~passes,
            "host_s": seconds * slices.host,
        }
        rows = pd.DataFrame(columns).groupby(slices.row).sum()
        by_site = seconds.groupby([slices.row, slices.site]).sum().sort_values(kind="stable")
        heaviest = dict(by_site.index.tolist())
        found = []
        for row, times in rows.to_dict("index").items():
            site = self.places.site(NONE if row.startswith("(") else heaviest[row])
            own = site.custom or not site.layer  # One of torch's layers has only its caller's line.
            about = {"layer": row, "type": site.type, "custom": site.custom}
            about |= {"line": site.line * own, "code": site.code * own}
            found.append(about | times)
        return found

    def _outer_lines(self) -> list[str]:
        """Return the lines that hold an update, and a loader or a layer too, as `fit()` does."""
        sites = self.slices.site.map(self.places.site)
        lines, parts = sites.map(lambda site: site.line), self.slices.part
        updating = set(lines[parts == "optimizer"])
        others = set(lines[(parts == places.DATA) | sites.map(lambda site: bool(site.layer))])
        return sorted((updating & others) - {""})

    def _lost_share(self) -> float:
        launches = self.steps.within(named(self.trace.calls, LAUNCH)).link.dropna()
        lost = ~launches.isin(self.trace.device.link)
        return float(lost.mean()) if self.on_device and len(lost) else 0.0

    def fields(self) -> dict[str, Any]:
        slices, steps = self.slices, self.steps
        seconds, total = slices.seconds, float(slices.seconds.sum())
        causes = (search := Search(self.trace, steps, self.places, slices)).all()
        busy = float(seconds[slices.kernel != NONE].sum()) if self.on_device else None
        talks, queued = slices.communicating, (slices.kernel == NONE) & ~slices.host
        exposed = float(seconds[talks & ~slices.computing].sum()) if talks.any() else None
        if self.on_device or not talks.any():  # What gloo's threads free is not recorded.
            causes += self.allocations.growth()
        waits = [cause["seconds"] for cause in causes if cause["kind"] == "data"]
        loads = waits or len(named(steps.host, places.LOADER))
        cautions, lost = list(steps.cautions), self._lost_share()
        if lost > MAX_LOST:
            queued = slices.kernel == NONE
            causes = [cause for cause in causes if cause["kind"] in ("growth", "compiling")]
            cautions.append(
                f"the kernels of {text.percent(lost)} of the launches are not in the trace, so the "
                "device was busier than it shows; record it again, and to its end"
            )
        return {
            "step_s": total if steps.count else None,
            "device": (self.trace.cards.get(steps.device or "") or "the device") if busy else "cpu",
            "busy_share": busy and min(1.0, busy / total),
            "unexplained_share": float(seconds[queued].sum() / total) if busy else 0.0,
            "kind": "kernel" if self.on_device else "operator on the host",
            "top": self._top(),
            "steps": steps.count,
            "span_s": total,
            "busy_s": busy,
            "data_wait_s": float(sum(waits)) if loads else None,
            "communication_s": float(seconds[talks].sum()) if talks.any() else None,
            "exposed_communication_s": exposed,
            "peak_memory": self.allocations.peak(),
            "places": self._rows() if self.places.sites.known and lost <= MAX_LOST else [],
            "spent": spending.rows(slices, steps, self.places, search.waits),
            "causes": causes,
            "cautions": cautions,
            "outer_lines": self._outer_lines(),
        }
