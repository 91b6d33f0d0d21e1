"""`compare`: is the candidate faster than the baseline, and does it compute the same thing?

`experiments.comparing` times the sides, and is handed the check here.
"""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, overload

from stepbench import masking
from stepbench.checking import later
from stepbench.checking.checker import Checker
from stepbench.errors import InputError, MeasurementError, choose, duration
from stepbench.experiments import comparing, storage
from stepbench.experiments.comparing import SECONDS, Candidates
from stepbench.experiments.live_sides import Call, Lease, Sides, blaming, build_together
from stepbench.experiments.measuring import Build
from stepbench.experiments.rounds import Until
from stepbench.processes.packing import ranks_of
from stepbench.processes.worker import Args, Result, Worker
from stepbench.progress import note
from stepbench.results import gate
from stepbench.results.comparison import THRESHOLD, Comparison
from stepbench.results.comparisons import Comparisons
from stepbench.schema import ComparisonFields, Side

# Jobs for a worker.
START, GO_ON = "stepbench.checking.tracing:start", "stepbench.checking.following:go_on"
FOLLOW_SHARE = 0.2  # of the budget, for following a side beyond its first pass
MAX_SECONDS = 300.0


def _share(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1:
        raise InputError(f"{name} must lie between 0 and 1, such as 0.02 for 2%, not {value!r}")
    return value


class Examiner:
    """The check of one comparison's sides. `check` and `tolerance` are those of `compare`."""

    follower = "stepbench.checking.following:Follower"

    def __init__(
        self,
        sides: Collection[str],
        check: bool | Collection[str] = True,
        tolerance: float | None = None,
    ) -> None:
        self.baseline, *candidates = sides
        if isinstance(check, bool):
            check = candidates if check else ()
        wanted = [check] if isinstance(check, str) else check
        checked = [choose("candidate", name, candidates) for name in wanted]
        self.unchecked = [name for name in candidates if name not in checked]
        self.tolerance = None if tolerance is None else _share("tolerance", tolerance)
        self._histories: dict[str, list[later.History]] = {}  # one for each rank
        self._followed: set[str] = set()
        self._follows = False

    def _started(
        self, payloads: Mapping[str, bytes], timeout: float, lease: Lease, stack: ExitStack
    ) -> dict[str, Worker]:
        """Start scripts for their first traces all at once, if that is worth it and they fit."""
        runs = [run for each in payloads.values() if (run := getattr(each, "first_run", None))]
        if len(runs) < len(payloads) or not build_together(runs):
            return {}
        workers = {name: stack.enter_context(lease(each)) for name, each in payloads.items()}
        for name, worker in workers.items():
            worker.send(START, payloads[name])
        try:
            for worker in workers.values():
                with worker.resumed():
                    worker.receive(timeout)
        except MeasurementError:  # Each is then started alone, and may fail there in its own right.
            stack.close()
            return {}
        return workers

    def examine(
        self, payloads: Mapping[str, bytes], timeout: float, lease: Lease
    ) -> dict[str, Side]:
        seen: set[str] = set()

        def call(name: str, function: Callable[[*Args], Result], *args: *Args) -> Result:
            # A side's first step is timed in its first trace, so that needs a new process.
            process = started.pop(name, None) or lease(payloads[name], new=name not in seen)
            with blaming(name), process as worker:
                seen.add(name)
                worker.resume()
                return worker.call(function, *args, timeout=timeout)

        with ExitStack() as stack:
            started = self._started(payloads, timeout, lease, stack)
            checker = Checker(call, self.baseline, payloads[self.baseline])
            candidates = {
                name: checker.examine(name, payload, self.tolerance, name not in self.unchecked)
                for name, payload in payloads.items()
                if name != self.baseline
            }
        self._follows, ranks = checker.follows, ranks_of(payloads[self.baseline])
        alike = {name for name, each in payloads.items() if ranks_of(each) == ranks}
        self._followed = alike - set(self.unchecked)
        return {self.baseline: checker.facts} | candidates

    def follow(self, name: str, call: Call, seconds: float) -> None:
        reach = None if name == self.baseline else self._histories[self.baseline][0].reach
        if name in self._followed:
            self._histories[name] = call(GO_ON, reach, FOLLOW_SHARE * seconds * self._follows)

    def revise(self, sides: Sides) -> None:
        ours = self._histories[self.baseline]
        for name, side in sides.items():
            if "check" in side and name in self._followed:
                theirs, on_cpu = self._histories[name], side["device"] == "cpu"
                side["check"] = later.revised_on_ranks(
                    side["check"], ours, theirs, on_cpu, self.tolerance
                )


@overload
def compare(
    baseline: Build, candidate: Build, seconds: float = ..., **options: Any
) -> Comparison: ...
@overload
def compare(
    baseline: Build, candidate: Candidates, seconds: float = ..., **options: Any
) -> Comparisons: ...
def compare(  # type: ignore[misc]
    baseline: Build,
    candidate: Build | Candidates,
    seconds: float = SECONDS,
    *,
    steps: int | None = None,
    threshold: float = THRESHOLD,
    check: bool | Collection[str] = True,
    tolerance: float | None = None,
    timeout: float | None = None,
    baseline_name: str = "baseline",
    out: str | os.PathLike[str] | None = None,
    name: str = "comparison",
    fresh: bool = False,
    progress: bool = True,
    rule_out: float | None = None,
    max_seconds: float = MAX_SECONDS,
) -> Comparison | Comparisons:
    """Find out whether a loop of the candidate's steps is faster, and computes the same thing.

        sb.compare(build, lambda: build(fused=True), steps=500)

    Args:
        baseline: The workload to compare against: a function that builds and returns a step.
        candidate: The changed workload, or a dict or list of up to 32 of them.
        seconds: The time budget. A comparison of small, even steps takes up to twice as long.
        steps: The number of training steps that the verdict must cover. The default is about
            120, and fewer if the steps are slow.
        threshold: The relative change in time that still counts as the same.
        check: Whether to check that the results agree, or the names of the candidates to check.
        tolerance: The relative error that the check allows. The default depends on the precision.
        timeout: The seconds allowed for each build and each burst of steps, beyond the time that
            those steps should take. The default is 600 plus four times `seconds`.
        baseline_name: The baseline's name in tables and messages.
        out: A folder to store the comparison in. A stored one is reused only if nothing has
            changed, and no side reads a file or a variable.
        name: The name to store the comparison under.
        fresh: Measure again even if a stored comparison could be reused.
        progress: Whether to show a progress bar.
        rule_out: A slowdown, such as 0.05 for 5%. The comparison then measures on for as long as
            its interval holds that.
        max_seconds: The time after which it starts no further round for `rule_out`.

    Returns:
        A `Comparison`, or `Comparisons` if the candidates are a dict or a list.

    Raises:
        MeasurementError: A side crashed, ran out of memory or timed out.
    """
    _share("threshold", threshold)
    sides = comparing.name_sides(baseline, candidate, str(baseline_name))
    path = None if out is None else storage.path_for(Path(out), "comparisons", name)

    def is_open(fields: ComparisonFields) -> bool:
        return any(gate.wants_more(each, rule_out or 0) for each in Comparisons(fields).values())

    until = None if rule_out is None else Until(is_open, duration("max_seconds", max_seconds))
    asked = comparing.request(
        sides,
        seconds,
        timeout,
        path,
        steps=steps,
        threshold=threshold,
        keep_others=True,
        fresh=fresh or bool(until) or any(masking.text(s) != s for s in sides),  # A record masks.
        check=Examiner(sides, check, tolerance),
        progress=progress,
        until=until,
    )
    with storage.opened(path and path.parents[1]):
        kept = storage.restated(storage.obtain(asked), threshold=threshold)
    if kept.replaced:
        note(
            f"{kept.file} had other inputs or settings; "
            "sb.load(out, kind='comparisons', earlier=True) still reads what was measured then."
        )
    if kept.error:
        raise kept.error
    results = Comparisons(kept.record | {"reused": kept.reused})
    return results["candidate"] if callable(candidate) else results
