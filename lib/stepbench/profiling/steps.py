"""Finding a trace's steps, and the work that the host and the device did in them."""

import numpy as np
import pandas as pd

from stepbench.profiling.reading import Trace, named
from stepbench.profiling.tracks import innermost, outermost

STEP, UPDATE = r"^ProfilerStep#", r"^Optimizer\.step#"
NODE = r"^autograd::engine::evaluate_function|^torch::autograd::AccumulateGrad"
# On a CPU, a compiled graph's kernels are no operators, so the graph stands for them.
COMPILED = r"^## Call CompiledFxGraph|^CompiledFunction|^triton_"
OPERATOR = rf"^(?!autograd::|torch::autograd|profiler::|FSDP::)\w+::|{COMPILED}"
STUB = 0.1  # A last step with less than this share of the others' events is cut short.
MAX_UPDATES = 8


class Steps:
    """The steps of a trace.

    Attributes:
        host: The operators and annotations of the loop's thread and of autograd's threads.
        nodes: Those among them that are nodes of a backward pass.
        operators: The operators that Python or such a node has called directly.
        marks: Each step on the host. Without steps, this is the whole trace as one row.
        count: The number of steps, or None if the trace does not show them.
        kernels: The busiest device's work that these steps launched, with each `launch` time.
        windows: Each step, from where the device ended the one before to where it ended this one.
    """

    def __init__(self, trace: Trace) -> None:
        self.cautions: list[str] = []
        marks = named(trace.host, STEP)
        updates = named(trace.host, UPDATE)
        nodes = trace.host[(trace.host.origin > 0)].index.union(named(trace.host, NODE).index)
        self.nodes = trace.host.loc[nodes]
        others = trace.host[~trace.host.thread.isin(self.nodes.thread)]
        telling = marks, updates, trace.host[trace.host.origin == 0], others, trace.host
        self.thread = next((each.thread.mode()[0] for each in telling if len(each)), None)
        self.host = trace.host[trace.host.thread.isin([self.thread, *self.nodes.thread.unique()])]
        self.operators = outermost(named(self.host, OPERATOR))
        work = _launched(trace)
        self.marks, self.count = self._marks(marks, updates, trace.calls, work)
        own = innermost(self.marks).on(work.launch) if self.count else work.launch.notna()
        spent = (work.end - work.start)[own].groupby(work.process[own]).sum()
        self.device = spent.idxmax() if len(spent) else None
        if len(spent) > 1:
            self.cautions.append(f"the trace has {len(spent)} devices, and this is the busiest")
        here = work.process == self.device
        self.kernels = work[own & here]
        self.windows = self._windows(work[here & ~(work.launch >= self.marks.start.iloc[0])])

    def _marks(
        self, marks: pd.DataFrame, updates: pd.DataFrame, calls: pd.DataFrame, work: pd.DataFrame
    ) -> tuple[pd.DataFrame, int | None]:
        marks = outermost(marks[(marks.thread == self.thread) & (marks.end > marks.start)])
        updates = outermost(updates[updates.thread == self.thread])
        if len(marks) > 1:
            starts = np.sort(np.append(self.operators.start, work.launch.dropna()))
            held = np.searchsorted(starts, marks.end) - np.searchsorted(starts, marks.start)
            marks = marks[:-1] if held[-1] < STUB * np.median(held[:-1]) else marks
        elif marks.empty and len(updates):
            last = updates.name.drop_duplicates().iloc[-1]
            ends = updates.end[updates.name == last].to_numpy()
            period = _period(np.diff(np.searchsorted(self.operators.start, ends)))
            if len(ends := ends[period - 1 :: period]) > 1:
                marks = pd.DataFrame({"start": ends[:-1], "end": ends[1:]})
                step = f"runs from one {last} to the next"
                if period > 1:
                    step = f"is {period} of {last}, as the work between them takes turns"
                self.cautions.append(
                    f"the trace has no step marks, so a step {step}; "
                    "call the profiler's step() in your loop to mark them"
                )
        if len(marks):
            return marks[["start", "end"]].reset_index(drop=True), len(marks)
        self.cautions.append(
            "the trace has no step marks, so the figures are for all of it; give the profiler a "
            "schedule and call its step() in your loop"
        )
        everything = pd.concat([self.host, calls, work.dropna(subset="launch")])
        everything = everything if len(everything) else work
        whole = {"start": [everything.start.min()], "end": [everything.end.max()]}
        return pd.DataFrame(whole), None

    def _windows(self, earlier: pd.DataFrame) -> pd.DataFrame:
        if self.kernels.empty:
            return self.marks
        step = innermost(self.marks).at(self.kernels.launch)
        done = self.kernels.end.groupby(step).max().reindex(self.marks.index)
        ends = np.fmax(self.marks.end, done).cummax()
        before = min(earlier.end.max(), self.kernels.start.min()) if len(earlier) else -np.inf
        starts = np.maximum(self.marks.start, ends.shift(fill_value=before))
        starts[0] = min(starts[0], self.kernels.start.min())  # The two clocks may disagree.
        return pd.DataFrame({"start": starts, "end": ends})

    def within(self, events: pd.DataFrame) -> pd.DataFrame:
        """Return the host's events that begin in a step."""
        return events[innermost(self.marks).on(events.start)]


def _period(operators: np.ndarray) -> int:
    """Return the updates in a step, from the operators between them. A GAN has two."""
    later = operators[1:]  # An optimizer's first update makes its state.
    for period in range(1, min(MAX_UPDATES, len(later) - 1) + 1):
        if np.allclose(later[period:], later[:-period], rtol=0.05):
            return period
    return 1


def _launched(trace: Trace) -> pd.DataFrame:
    """Add `launch` to the device's work. It is missing for work that was queued before the trace.

    Launches are numbered in order, which places a kernel whose call was not recorded.
    """
    calls, work = trace.calls.dropna(subset="link").sort_values("link"), trace.device
    if calls.empty:
        return work.assign(launch=work.start)
    launch = np.interp(work.link, calls.link, (calls.start + calls.end) / 2, left=np.nan)
    return work.assign(launch=np.where(work.link.isna(), work.start, launch))
