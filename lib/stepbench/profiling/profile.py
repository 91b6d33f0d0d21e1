"""`Profile`: where a step's time and memory go, as numbers and for people."""

import json
from dataclasses import dataclass, field, replace
from operator import mul
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import pandas as pd

from stepbench import text
from stepbench.errors import InputError, choose, duration
from stepbench.profiling import differences, findings, layers
from stepbench.profiling.causes import Cause
from stepbench.schema import CaseFields

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN_LAYERS = 10
TIMES = ["step_s", "span_s", "busy_s", "data_wait_s"]
TIMES += ["communication_s", "exposed_communication_s"]
Table = list[tuple[str, ...]]  # with a header row first


def _bound(busy_share: float) -> str:
    return "the device" if busy_share > 0.85 else "the host" if busy_share < 0.6 else "both"


def _cells(row: Any) -> tuple[str, ...]:
    """Return a row of the layers as text."""
    name = row.layer + (f" ({row.type})" if row.type and row.type not in row.layer else "")
    name += f" x{row.count}" if row.count > 1 else ""
    name += f"  {row.code[:40]}" if row.code and not row.type else ""
    times = (text.seconds(t) if t else "" for t in (row.forward_s, row.backward_s, row.other_s))
    saved = text.memory(row.activation_memory) if row.activation_memory > 0 else ""
    bound = "" if pd.isna(row.bound) else row.bound
    if bound not in ("", layers.HOST):
        bound += f" ({text.percent(row.ceiling_share)} of its ceiling)"
    return text.percent(row.share), name, *times, saved, bound


@dataclass(frozen=True, repr=False)
class Profile:
    """Why a step takes as long as it does, as `profile` returns it. Times are seconds a step.

        result = sb.profile(build)
        result.findings, result.layers, result.memory

    A figure that the trace does not hold is None, and such a table is empty.

    Attributes:
        step_s: The step without the profiler, or as a saved trace recorded it.
        device: The device that the step ran on.
        busy_share: The share of the step in which the device was busy. It is None on a CPU and
            on MPS.
        unexplained_share: The share in which it is neither seen to work nor waits for the host.
        kind: Whether `top` lists the device's kernels or the host's operators.
        top: For each of the most costly ones, its name, its share of the time and its calls a step.
        steps: The number of steps that were recorded.
        span_s: `step_s`, or the whole of a trace that shows no steps. The other times are then for
            all of it too.
        busy_s: The time in which the device ran a kernel, a copy or a memset.
        data_wait_s: The time in which the device, or the loop on a CPU, waited for data.
        communication_s: The time in which a collective ran.
        exposed_communication_s: The part of it with no computing beside it.
        saved: Whether this comes from a saved trace, whose times include the profiler's cost.
        overhead: By what share the profiler slowed the step. That is taken out of all times.
        memory: The bytes of `weights`, `gradients`, `optimizer`, `activations` and `other` at the
            peak. They add up to `peak_memory`.
        most_memory: The most bytes that each of the first four has at any moment.
        peak_memory: The peak number of bytes in use.
        memory_kind: What those bytes count.
        flops_per_s: The device's measured rate for matrix products in the step's precision.
        bytes_per_s: The device's measured memory bandwidth.
        cautions: What limits the figures.
        places: The numbers behind `layers`.
        causes: The numbers behind `findings`.
        files: The numbers behind `ranks`.
        spent: The numbers behind `against`.
        rank: Of a job's ranks, the one that this describes: that which holds up the others, or 0.
        outer_lines: The lines under which a library updates the weights. It may run its loop there.
    """

    step_s: float | None
    device: str
    busy_share: float | None
    kind: str
    top: list[Any]
    steps: int | None = 1
    span_s: float = 0.0
    busy_s: float | None = None
    data_wait_s: float | None = None
    communication_s: float | None = None
    exposed_communication_s: float | None = None
    saved: bool = False
    overhead: float | None = None
    memory: dict[str, int] | None = None
    most_memory: dict[str, int] | None = None
    peak_memory: int | None = None
    memory_kind: str = "allocated tensors"
    flops_per_s: float | None = None
    bytes_per_s: float | None = None
    cautions: list[str] = field(default_factory=list)
    places: list[dict[str, Any]] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    files: list[dict[str, Any]] = field(default_factory=list)
    outer_lines: list[str] = field(default_factory=list)
    spent: list[dict[str, Any]] = field(default_factory=list)
    rank: int | None = None
    unexplained_share: float = 0.0

    def __post_init__(self) -> None:
        # Format 1 stores only the first five fields, with NaN for no busy share.
        share = None if pd.isna(self.busy_share) else self.busy_share
        vars(self).update(span_s=self.span_s or self.step_s, busy_share=share)
        vars(self)["steps"] = self.steps and int(self.steps)  # A study stores numbers as floats.

    @property
    def idle_s(self) -> float | None:
        return None if self.busy_s is None else max(0.0, self.span_s - self.busy_s)

    @property
    def hidden_communication_s(self) -> float | None:
        if self.communication_s is None or self.exposed_communication_s is None:
            return None
        return self.communication_s - self.exposed_communication_s

    @property
    def layers(self) -> pd.DataFrame:
        """A row for each module, and for each line outside all modules. They add up to the step."""
        return layers.table(self.places, self.flops_per_s, self.bytes_per_s)

    def folded(self, by: str = "block") -> pd.DataFrame:
        """Return `layers` with one row for the same layer of every `block`, or for each `type`."""
        by = choose("way to fold", by, ("block", "type"))
        return layers.table(self.places, self.flops_per_s, self.bytes_per_s, by)

    @property
    def findings(self) -> list[findings.Finding]:
        """What is worth fixing, the most important first. A healthy step has none."""
        return findings_for(self, None)

    @property
    def ranks(self) -> pd.DataFrame:
        """A row for each rank of a job, or each trace of a folder."""
        return pd.DataFrame(self.files)

    def against(self, old: "Profile") -> pd.DataFrame:
        """Return the layers, lines, kernels and phases that account for the change from `old`.

        The largest comes first, and `change_s` adds up to the change in the step. If no part has
        changed beyond its noise, the table is empty. Its `plot()` draws it.
        """
        if not isinstance(old, Profile):
            raise InputError(
                "against takes a profile, as in sb.profile(new).against(sb.profile(old))"
            )
        if not (self.spent and old.spent):
            raise InputError("a profile without times by place cannot be compared; take it again")
        if not (self.steps and old.steps):
            raise InputError(
                "a trace shows no steps, so it may cover other work than the other; give the "
                "profiler a schedule, and call its step() in your loop"
            )
        if self.saved != old.saved:
            raise InputError(
                "only a saved trace holds the profiler's own cost; give two traces or two workloads"
            )
        if bool(self.places) != bool(old.places):
            raise InputError(
                "only one of the traces has Python stacks, which slow the host; record both with "
                "with_stack=True, or both without"
            )
        return differences.table(old.spent, self.spent)

    def scaled(self, step_s: float) -> "Profile":
        """Return this profile for a step time that was measured elsewhere, such as in a sweep.

        Kernels keep their times as far as they fit, so on a GPU it is the host's time that changes.
        """
        host = self.idle_s or 0
        factor = duration("step_s", step_s) / self.span_s
        of_host = of_rest = factor
        if self.busy_s and host:
            of_rest = min(1.0, step_s / self.busy_s)
            of_host = max(0.0, step_s - self.busy_s) / host
        changed: dict[str, Any] = {"span_s": step_s, "step_s": self.step_s and step_s}
        for name in TIMES[2:]:
            if (value := getattr(self, name)) is not None:
                changed[name] = value * (of_host if name == "data_wait_s" else of_rest)
        if self.busy_share:
            changed["busy_share"] = min(1.0, self.busy_share / factor)
        places = []
        for row in self.places:
            total = sum(row[name] for name in layers.TIMES[:3])
            new = row["host_s"] * of_host + (total - row["host_s"]) * of_rest
            times = {name: row[name] * new / (total or 1) for name in layers.TIMES[:3]}
            places.append(row | times | {"host_s": row["host_s"] * of_host})
        rest = step_s / (sum(row[name] for row in places for name in layers.TIMES[:3]) or 1)
        places = [row | {name: row[name] * rest for name in layers.TIMES} for row in places]
        causes = [
            c if c["kind"] in findings.URGENT else c | {"seconds": c["seconds"] * of_host}
            for c in self.causes
        ]
        factors = [of_host if row["on_host"] else of_rest for row in self.spent]
        rest = step_s / (sum(map(mul, factors, (row["seconds"] for row in self.spent))) or 1)
        spent = [
            row | {name: row[name] * by * rest for name in ("seconds", "noise")}
            for row, by in zip(self.spent, factors, strict=True)
        ]
        return replace(self, **changed, places=places, causes=causes, spent=spent)

    @property
    def verdict(self) -> str:
        step = f"{'a step' if self.steps else 'a trace'} of {text.seconds(self.span_s)}"
        if self.device == "cpu" and self.saved:
            return f"This is the host's side of {step}, and no device's work is recorded."
        if self.device == "cpu":
            return f"The CPU does all the work of {step}."
        if self.busy_share is None:
            return f"The profiler saw nothing of {self.device}, so its busy share is not known."
        busy = f"{self.device} is busy for {text.percent(self.busy_share)} of {step}"
        bound = _bound(self.busy_share)
        if (self.exposed_communication_s or 0) > self.span_s / 2:
            bound = "communication"
        elif bound != _bound(self.busy_share + self.unexplained_share):
            return (
                f"{busy}. The trace does not show what it does for another "
                f"{text.percent(self.unexplained_share)}, so there is no verdict."
            )
        return f"{busy}: it is bound by {bound}."

    def _figures(self) -> Table:
        times = {
            "device busy": self.busy_s,
            "device idle": self.idle_s,
            "waiting for data": self.data_wait_s,
            "communication, hidden": self.hidden_communication_s,
            "communication, not hidden": self.exposed_communication_s,
        }
        rows: Table = [
            (name, f"{text.seconds(value)} ({text.percent(value / self.span_s)})")
            for name, value in times.items()
            if value is not None
        ]
        if self.rank is not None:
            rows.append(("ranks", f"{len(self.files)}, and these figures are of rank {self.rank}"))
        if self.peak_memory is not None:
            rows.append(("peak memory", f"{text.memory(self.peak_memory)} ({self.memory_kind})"))
        if self.overhead is not None:
            way = "slower" if self.overhead > 0 else "faster"
            steps = text.count(self.steps or 0, "step")
            ran = f"it ran {text.percent(abs(self.overhead))} {way} over {steps}"
            rows.append(
                ("with the profiler", f"{ran}; all times are scaled to the step without it")
            )
        elif self.saved:
            over = f"the mean of {text.count(self.steps, 'step')}, " if self.steps else ""
            rows.append(("times", f"{over}as recorded; a profiler slows the host"))
        return rows + [("caution", caution) for caution in self.cautions]

    def _tables(self) -> list[Table]:
        titles = "share", "layer or line", "forward", "backward", "other", "activations", "bound by"
        tables = [[titles, *map(_cells, self.folded().head(SHOWN_LAYERS).itertuples())]]
        if self.memory and (most := self.most_memory):
            kinds = [
                (name, text.memory(size), text.memory(most[name]) if name in most else "")
                for name, size in self.memory.items()
            ]
            tables.append([("memory", "at the peak", "at its most"), *kinds])
        if len(self.files) > 1:
            names = "span_s", "busy_s", "data_wait_s", "exposed_communication_s"
            ranks: Table = [("file", "rank", "step", "busy", "data", "communication, not hidden")]
            for file in self.files:
                rank = "" if file["rank"] is None else str(file["rank"])
                ranks.append(
                    (file.get("file", ""), rank, *(text.seconds(file[name]) for name in names))
                )
            tables.append([row[self.rank is not None :] for row in ranks])
        top = [(text.percent(share), f"{calls:,.6g}", name) for name, share, calls in self.top]
        tables.append([("share", "calls a step" if self.steps else "calls", self.kind), *top])
        return [table for table in tables if len(table) > 1]

    def _said(self) -> list[str]:
        return list(self.findings) or ["Nothing stands out."]

    def __repr__(self) -> str:
        said = "\n".join(f"- {finding}" for finding in self._said())
        tables = [text.plain_table(table) for table in (self._figures(), *self._tables()) if table]
        return "\n\n".join([self.verdict, said, *tables])

    def _repr_html_(self) -> str:
        said = "".join(f"<li>{text.escape(finding)}</li>" for finding in self._said())
        tables = "".join(text.html_table(rows, header) for header, *rows in self._tables())
        figures = text.html_table(self._figures())
        return f"<p>{text.escape(self.verdict)}</p><ul>{said}</ul>{figures}{tables}"

    def to_json(self) -> str:
        """Return the figures, the layers and the findings as one JSON object."""
        fields = {
            k: v for k, v in vars(self).items() if k not in ("places", "causes", "files", "spent")
        }
        fields |= {"idle_s": self.idle_s, "hidden_communication_s": self.hidden_communication_s}
        fields |= {"layers": json.loads(self.layers.to_json(orient="records")), "ranks": self.files}
        fields["findings"] = [{"text": each, **vars(each)} for each in self.findings]
        return json.dumps(fields)

    def plot(self, title: str | None = None) -> "Figure":
        """Draw the slowest layers and lines under `title`, or the top kernels if there are none."""
        draw = resolve_name("stepbench.report.profile_plot:draw")  # Drawing is the report's job.
        figure: Figure = draw(self, title or f"Where {text.seconds(self.span_s)} go")
        return figure


def findings_for(found: Profile, case: CaseFields | None) -> list[findings.Finding]:
    """Return the findings, as shares of the epoch if `case` is a script's measurement with one."""
    talk = Cause(kind="communication", seconds=found.exposed_communication_s or 0, place="")
    span = findings.Span(found.span_s, bool(found.steps), found.busy_s is None, case)
    tables = found.layers, found.folded()
    return findings.ranked([*found.causes, talk], tables, span, found.outer_lines)
