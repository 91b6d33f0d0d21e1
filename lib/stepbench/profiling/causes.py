"""Measuring the usual causes of a slow step. `findings` decides which are worth a sentence."""

from collections.abc import Iterator
from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd

from stepbench.profiling.places import BACKWARD, DATA, FORWARD, LOADER, Places
from stepbench.profiling.reading import Trace, named
from stepbench.profiling.steps import UPDATE, Steps
from stepbench.profiling.timeline import TINY_S
from stepbench.profiling.tracks import NONE, innermost, outermost, pick

# The operators that bring a value to the host. `tolist` and `numpy` show only as `resolve_conj`.
READS = r"^aten::(?:item|is_nonzero|nonzero|equal|allclose|masked_select|resolve_conj)$"
BLOCKING = r"Synchronize$|^(?:cuda|hip)Memcpy(?:WithStream|Async)?$"
FUSABLE = r"#(?:Adam|AdamW|SGD|Adagrad)\.step$"
MAX_USUAL_READS = 3  # A loop may log its loss and its accuracy.


class Cause(TypedDict):
    kind: str
    seconds: float  # what it costs a step
    place: str
    row: NotRequired[str]  # of the table of layers
    count: NotRequired[float]  # how often it happens in a step
    detail: NotRequired[str]


class Search:
    def __init__(self, trace: Trace, steps: Steps, places: Places, slices: pd.DataFrame) -> None:
        self.trace, self.steps, self.places, self.slices = trace, steps, places, slices
        self.on_device, self.count = not steps.kernels.empty, steps.count or 1
        self.operators = self._placed(steps.within(steps.operators))
        self.waits: pd.DataFrame | None = None  # the calls in which the host waited for the device
        # The host's time that no cause has claimed yet.
        self.free = slices.seconds[slices.host & slices.part.isin([FORWARD, BACKWARD, "transfer"])]

    def _placed(self, events: pd.DataFrame) -> pd.DataFrame:
        where = self.places.at((events.start + events.end) / 2).set_axis(events.index)
        return pd.concat([events, where], axis=1).assign(seconds=events.end - events.start)

    def _cause(self, kind: str, seconds: float, at: pd.DataFrame, detail: str = "") -> Cause:
        """Place a cause at the site where the rows of `at` spend the most."""
        site, row = at.groupby(["site", "row"]).seconds.sum().idxmax()
        place, count = self.places.site(site).words, len(at) / self.count
        return Cause(kind=kind, seconds=seconds, place=place, row=row, count=count, detail=detail)

    def data(self) -> Iterator[Cause]:
        slices = self.slices
        waits = slices[(slices.part == DATA) & (slices.host | (not self.on_device))]
        if len(waits):
            loaders = self.steps.within(named(self.steps.host, LOADER))
            spent = loaders.end - loaders.start
            single = loaders.name.astype(str).str.contains("Single")
            detail = "one process" if spent[single].sum() > spent.sum() / 2 else "workers"
            yield self._cause("data", waits.seconds.sum(), waits, detail if len(loaders) else "")

    def blocking(self) -> Iterator[Cause]:
        """Had the host not waited, it could have queued that much work for the idle device."""
        steps, calls = self.steps, self.steps.within(named(self.trace.calls, BLOCKING))
        calls = self._placed(calls[calls.thread.isin(steps.host.thread.unique())])
        pageable = named(steps.kernels, r"^Memcpy HtoD \(Pageable")
        operator = innermost(steps.operators)
        inside = operator.at(calls.start)
        copying = np.isin(inside, operator.at(pageable.launch)) & (inside != NONE)
        # The profiler ends with a wait of its own, and an asynchronous copy only waits for results.
        results = named(steps.kernels, r"DtoH \(Device -> Pageable").link
        waits = ~calls.name.isin(["cudaMemcpyAsync", "hipMemcpyAsync"]) | calls.link.isin(results)
        waits &= (calls.start < steps.kernels.launch.max()) | (inside != NONE)
        names = pick(steps.operators.name, inside, "")
        calls = calls.assign(within=np.where(names == "", calls.name.astype(object), names))
        for kind, found in (("copies", calls[copying]), ("sync", calls[waits & ~copying])):
            if len(found):
                self.waits = found if kind == "sync" else None
                gain = min(found.seconds.sum() / self.count, self.free.sum())
                self.free = self.free * (1 - gain / (self.free.sum() or 1))
                if kind == "copies":
                    found = found.drop_duplicates("link")[lambda f: f.link.isin(pageable.link)]
                    gain += (pageable.end - pageable.start).sum() / self.count
                if len(found):
                    longest = found.groupby("within").seconds.sum().idxmax()
                    yield self._cause(kind, gain, found, longest)

    def reads(self) -> Iterator[Cause]:
        """Without a device nothing waits, so this looks for the reads that would stall one."""
        reads = named(self.operators, READS)
        reads = reads[reads.part.isin([FORWARD, BACKWARD])]
        sites = {site: self.places.site(site) for site in reads.site.unique()}
        reads = reads[reads.site.map(lambda n: sites[n].custom or not sites[n].layer).astype(bool)]
        if len(reads) <= MAX_USUAL_READS * self.count:
            reads = reads[reads.site.map(lambda n: sites[n].custom).astype(bool)]
        if len(reads):
            seconds = self.slices.seconds[innermost(reads).on(self.slices.start)].sum()
            seconds = min(seconds or np.inf, reads.seconds.sum() / self.count)
            yield self._cause("reads", seconds, reads.assign(seconds=1), reads.name.mode()[0])

    def tiny(self) -> Iterator[Cause]:
        """Yield the host's time around tiny operations: in all, and in the row that has most."""
        work = self.operators
        if self.on_device:
            kernels = self.steps.kernels
            work = self._placed(kernels.assign(start=kernels.launch, end=kernels.launch))
            work["seconds"] = kernels.end - kernels.start
        work = work[work.part.isin([FORWARD, BACKWARD])]
        tiny = work[work.seconds < TINY_S].assign(seconds=1)
        if tiny.empty or self.free.empty:
            return
        rows = self.slices.row[self.free.index]
        # A row's host time may also be a sleep or a Python loop, which no operation explains.
        spent = self.free.groupby(rows).sum()
        started = work.groupby("row").size().reindex(spent.index, fill_value=0) / self.count
        most = started * 10 * TINY_S
        spent = spent.where(spent < 0.05 * self.slices.seconds.sum(), np.minimum(spent, most))
        yield self._cause("tiny", spent.sum(), tiny) | {"place": "", "row": ""}
        if len(own := tiny[tiny.row == spent.idxmax()]):
            yield self._cause("tiny here", spent.max(), own)

    def optimizer(self) -> Iterator[Cause]:
        updates = outermost(named(named(self.steps.host, UPDATE), FUSABLE))
        work = self.operators[self.operators.part == "optimizer"]
        work = work.assign(update=innermost(updates).at(work.start)).query("update >= 0")
        fused = named(work, "^aten::_fused_|Compiled|^triton_")["update"]
        work = work[~work["update"].isin(fused)]
        if work.name.nunique() > 1:  # Plain SGD makes one pass over the weights as it is.
            slices, launch = self.slices, self.steps.kernels.launch
            began = pick(launch, slices.kernel.to_numpy(), np.nan)
            update = innermost(updates).at(np.where(np.isnan(began), slices.start, began))
            spent = slices.seconds[np.isin(update, work["update"]) & (slices.part == "optimizer")]
            name = updates.name.iloc[work["update"].mode()[0]].partition("#")[2]
            yield self._cause("optimizer", spent.sum(), work, name.removesuffix(".step"))

    def compiling(self) -> Iterator[Cause]:
        spans = self.steps.within(named(self.steps.host, r"compile_inner|^entire_frame_compile"))
        if len(spans := outermost(spans)):
            spent = self.slices.seconds[innermost(spans).on(self.slices.start)].sum()
            yield self._cause("compiling", spent, self._placed(spans))

    def all(self) -> list[Cause]:
        waits = self.blocking() if self.on_device else self.reads()
        found = [*self.data(), *waits, *self.tiny(), *self.optimizer(), *self.compiling()]
        return [cause | {"seconds": float(cause["seconds"])} for cause in found]
