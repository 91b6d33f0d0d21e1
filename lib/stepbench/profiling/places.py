"""Which layer and which source line a moment on the host belongs to."""

import re
import sys
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from stepbench.profiling.reading import Trace, named
from stepbench.profiling.steps import Steps
from stepbench.profiling.tracks import NONE, Track, innermost, outermost, pick

LOADER = r"^enumerate\((?:DataLoader|DataPipe)\)#"
OPTIMIZER = r"^Optimizer\.(?:step|zero_grad)#"
OF_A_MODEL = "linear|conv|matmul|attention|embedding"
MODULE = "nn.Module: "
ENGINE = "_engine_run_backward"
FORWARD, BACKWARD, DATA, OTHER = "forward", "backward", "data", "other"
NOT_THE_MODEL = (DATA, "transfer", "optimizer")  # the phases whose time is in no pass


class Site(NamedTuple):
    """The innermost module and the innermost line of the user's code. Either may be empty."""

    layer: str = ""
    type: str = ""  # the module's class
    line: str = ""
    code: str = ""
    custom: bool = False  # The module is none of torch.nn's.

    @property
    def words(self) -> str:
        """The site as a finding names it."""
        line = f"{self.line} ({self.code})" if self.code else self.line
        layer = f"layer {self.layer}" if self.layer else ""
        return " in ".join(filter(None, (line, layer)))


class Sites(NamedTuple):
    known: list[Site]
    track: Track  # positions in `known`
    engine: pd.DataFrame  # the spans in which Python waits for a backward pass
    phases: pd.DataFrame  # the spans of `sb.phase`, with their names


def _is_users(frame: str) -> bool:
    package = re.split(r"[/.(]", frame.rpartition("-packages/")[2])[0]
    return bool(re.match(r"[^<].*\(\d+\): ", frame)) and not (
        package == "torch" or package in sys.stdlib_module_names
    )


def recorded(trace: Trace, steps: Steps) -> Sites:
    """Return the sites in a trace with Python stacks. These name functions, and not their lines."""
    frames = trace.python[trace.python.thread.isin(steps.host.thread.unique())]
    modules = named(frames, f"^{MODULE}")
    functions = frames[frames.name.isin(list(filter(_is_users, frames.name.unique())))]
    tracks = innermost(modules), innermost(functions)
    times = np.union1d(tracks[0].times, tracks[1].times)
    module_at, function_at = (track.at(times) for track in tracks)
    pairs = zip(
        pick(modules.name, module_at, ""),
        pick(functions.name, function_at, ""),
        pick(functions.start, function_at, np.nan) >= pick(modules.start, module_at, np.nan),
        strict=True,
    )
    numbers: dict[tuple[str, str, bool], int] = {}
    values = [numbers.setdefault(pair, len(numbers)) for pair in pairs]
    known = []
    for module, function, custom in numbers:
        layer, (line, _, name) = module.removeprefix(MODULE), function.partition("): ")
        line = ":".join(line.rpartition("(")[::2]) if line else ""
        kind = layer.rpartition("_")[0]
        known.append(Site(layer, kind, line, name and f"in {name}", bool(custom)))
    loading = named(steps.host, f"^{DATA}$")
    return Sites(known, Track(times, np.array(values)), named(frames, ENGINE), loading)


def _origins(steps: Steps, nodes: pd.DataFrame) -> np.ndarray:
    """Return a moment inside the operator that made each node, or NaN if it is not in the trace.

    Of the operators with the node's sequence number, the last made it. Each thread counts its own.
    """
    makers = steps.host[~(steps.host.origin > 0)].dropna(subset="link")
    makers = makers.drop_duplicates(["thread", "link"], keep="last")
    moments = pd.Series(np.nan, nodes.index)
    for _, group in nodes[nodes.origin > 0].groupby("origin"):
        if len(fitting := makers[makers.link.isin(group.link)]):
            own = fitting[fitting.thread == fitting.thread.value_counts(sort=False).idxmax()]
            middles = ((own.start + own.end) / 2).set_axis(own.link)
            moments[group.index] = group.link.map(middles)
    moments = moments.where(moments < nodes.start)
    # A gradient is accumulated straight after the node that computed it.
    return np.asarray(moments.where(nodes.origin > 0, moments.ffill()), float)


class Places:
    """Looks up moments. A node of the backward pass belongs where its forward operator ran."""

    def __init__(self, steps: Steps, sites: Sites) -> None:
        self.sites = sites
        self._nodes, self._origins = innermost(steps.nodes), _origins(steps, steps.nodes)
        self.known = pd.DataFrame([*sites.known, Site()], columns=Site._fields)
        self._names = self.known[["layer", "line"]].to_numpy(object)
        self._layers = pd.factorize(self.known.layer)[0]
        self._begun_in = self._layers[sites.track.at(steps.nodes.start)]
        self._phases, self._engine = innermost(sites.phases), innermost(sites.engine)
        self._loading = innermost(named(steps.host, LOADER))
        updates = outermost(named(steps.host, OPTIMIZER))
        self._updating = innermost(updates)
        closures = np.isin(range(len(updates)), self._updating.at(steps.nodes.start))
        self._closure_caller = np.where(closures, sites.track.at(updates.start), np.nan)
        passes = pd.concat([steps.nodes, named(steps.operators, OF_A_MODEL)])
        ends = passes.end.groupby(self._updating.at(passes.start)).max()
        self._closure_end = np.where(closures, ends.reindex(range(len(updates))), np.nan)
        tracks = sites.track, self._nodes, self._phases, self._engine, self._loading, self._updating
        self.changes = np.concatenate([track.times for track in tracks])

    def _site(self, moments: np.ndarray) -> np.ndarray:
        for _ in range(3):  # A node may have been made by another node, for a second derivative.
            node, site = self._nodes.at(moments), self.sites.track.at(moments)
            origin = pick(self._origins, node, np.nan)
            # A module that runs inside a node is being recomputed, and keeps its own time.
            follow = ~np.isnan(origin) & (self._layers[site] == pick(self._begun_in, node, NONE))
            moments = np.where(follow, origin, moments)
        return self.sites.track.at(moments)

    def at(self, moments: Any) -> pd.DataFrame:
        """Return each moment's `site` (a position), `phase`, `part` of the step and table `row`."""
        moments = np.asarray(moments, float)
        phase = pick(self.sites.phases.name, self._phases.at(moments), OTHER)
        site, marked = self._site(moments), phase != OTHER
        layer, line = self._names[site].T
        part = np.full(len(moments), FORWARD, object)
        # An optimizer's closure runs the model inside the optimizer's span.
        update = self._updating.at(moments)
        caller = pick(self._closure_caller, update, np.nan)
        in_closure = (layer != "") | ((site != caller) & ~np.isnan(caller))
        # Without Python's lines, only what follows the model's last pass is surely the update.
        in_closure |= (line == "") & (moments < pick(self._closure_end, update, np.nan))
        part[self._updating.on(moments) & ~in_closure] = "optimizer"
        for name in NOT_THE_MODEL:
            part[phase == name] = name
        part[self._nodes.on(moments) | self._engine.on(moments) | (phase == BACKWARD)] = BACKWARD
        part[self._loading.on(moments)] = DATA
        rest = np.where(marked | (part == FORWARD), phase, part)
        row = np.where(layer != "", layer, np.where(line != "", line, "(" + rest + ")"))
        return pd.DataFrame({"site": site, "phase": phase, "part": part, "row": row})

    def site(self, position: int) -> Site:
        return Site() if position == NONE else self.sites.known[position]
