"""`Study`: what a notebook measures through."""

from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from functools import partial
from typing import Any, TypeVar

import pandas as pd

from stepbench import names, text
from stepbench.checking.comparing_results import Examiner
from stepbench.errors import InputError, choose
from stepbench.experiments import comparing, series, storage, sweeping
from stepbench.experiments.measuring import Build
from stepbench.report import passes, repeats, tables
from stepbench.report.display import bullets, say, table
from stepbench.report.missing import Missing, Stops
from stepbench.report.run import ABSENT, Run, executing, key_of
from stepbench.report.statement import Statement
from stepbench.results import frame, record
from stepbench.results.comparisons import Comparisons
from stepbench.results.screening import screen
from stepbench.results.series import steps as steps_of

T = TypeVar("T")
DEFAULT_RANK = 5
SMOKE_SECONDS, FEW_STEPS = 0.1, 10


def _failure(result: Mapping[str, Any]) -> Missing:
    return Missing(result["reason"], result["status"])


class Study(Statement):
    """A notebook's measurements and its finding. A report replays them from what was stored.

        study = Study("sgd", globals(), title="SGD update", varies=["device"])

    `stepbench report` reads this call from the notebook without running it, so write its arguments
    as plain values. A new execution replaces the last one in the summary once it has come as far.

    A measuring method without a result stops its cell, which shows the reason. So does every cell
    that uses that cell's variables. Each method takes a `rank`: under a time limit, a report
    measures ranks 0 and 1 of all its studies first, then rank 2, and then the rest.

    Args:
        name: One word, which starts the names of the study's stored parts.
        parameters: The notebook's `globals()`. The study uses `profile`, `device`, `seconds`,
            `timeout`, `out` and `fresh`, as far as the parameters cell has them.
        title: The study's name in a report's menu and summary.
        varies: The parameters for which a report has a page for each value.
        private: Parameters that mean something else in other studies. A report's option reaches
            them only if no other chosen study has it.
        check: "module:function", which checks a report's options before anything is measured.
        skip_if: "module:function", which returns why the study cannot run here, or None.
        needs: What a skipped study needs, and how to get it, for the summary.
    """

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, Any],
        *,
        title: str | None = None,
        varies: Sequence[str] = (),
        private: Sequence[str] = (),
        check: str | None = None,
        skip_if: str | None = None,
        needs: str | None = None,
    ) -> None:
        given = dict(parameters)
        run = Run(executing.folder or given.get("out", "../reports/lab"))
        self.replay, self.fresh = run.replay, bool(given.get("fresh"))
        self.profile = choose("profile", given.get("profile", "quick"), names.PROFILES)
        if isinstance(given.get("device"), str):
            given["device"] = run.device(given["device"])
        self.seconds, self.timeout = given.get("seconds"), given.get("timeout")
        values = [given[choose("parameter", each, given)] for each in varies]
        key = executing.key or key_of(name, zip(varies, values, strict=True))
        varied = key.partition(" ")[2]
        title = f"{title or name}: {varied}" if varied else title or name
        self._before = [] if self.replay else run.entries(key)  # the plans that are about to go
        super().__init__(run, key, title, str(given.get("device") or ""))
        self._calls: dict[str, list[str]] = {}  # the parts of each call, by its name
        self.stops = Stops(self._stopped)
        self.stops.install()

    def require(self, condition: object, reason: str = "") -> None:
        """Stop this cell and those that depend on it, unless `condition` is true or has rows.

            study.require(study.device != "cpu", "it needs a GPU")

        Without a `reason` they show nothing, which suits a section that does not apply.
        """
        if not (len(condition) if isinstance(condition, Sized) else condition):
            raise Missing(reason)

    def pick(self, value: T, **others: T) -> T:
        """Return `value`, or what `others` gives for this profile: `smoke`, `cpu` or `full`.

            batch = study.pick(32, cpu=2)

        `cpu` is for the quick profile on a CPU, and for `smoke` unless that is given too.
        """
        for name in others:
            choose("profile", name, ("smoke", "cpu", "full"))
        order = {"smoke": ["smoke", "cpu"], "full": ["full"], "quick": []}[self.profile]
        order += ["cpu"] if self.profile == "quick" and self.device == "cpu" else []
        return next((others[name] for name in order if name in others), value)

    def _budget(self, quick: float, longer: float) -> float:
        if self.seconds is not None:
            return float(self.seconds)
        return self.pick(quick, smoke=min(quick, SMOKE_SECONDS), full=longer * quick)

    def _part(self, *words: object) -> str:
        return " ".join(filter(None, (self.key, *map(str, words))))

    def _begin(self, name: str) -> None:
        """Forget this call's earlier parts. In JupyterLab it may run again, with other variants."""
        for part in () if self.replay or executing.folder else self._calls.get(name, ()):
            self.run.forget(part, exactly=True)
            self._own.pop(part, None)
            self._disagreements.pop(part, None)
        self._calls[name] = []

    def _measure(
        self,
        part: str,
        kind: str,
        requests: Callable[[], Sequence[storage.Request]],
        rank: passes.Rank,
        reruns: bool = False,
        timed: bool = True,
    ) -> None:
        """Measure a part and store its plan, unless this is a replay."""
        if not self.replay:
            if executing.folder and self.run.has(part):
                raise InputError(
                    f"this report already has a measurement named {part!r}; give each a name of "
                    "its own, or leave out the study that this notebook is a copy of"
                )
            with storage.opened(self.run.folder, timed):
                asked = requests()
                listed = passes.obtain(part, asked, rank, self.device, self.fresh, reruns)
                self.run.note(part, kind, listed)
                if kind != "series" and self.profile != "smoke":
                    self._settle(part, asked)
        self._own[part] = list(map(self.run.read, self.run.part(part)))
        self._publish()

    def _settle(self, part: str, asked: Sequence[storage.Request]) -> None:
        """Measure again each of a part's results that disagrees with a shorter time of its step."""
        doubted = repeats.doubted(repeats.disagreements(self.run, self.name, self._before))
        listed = zip(asked, self.run.part(part), strict=True)
        firsts = [(request, self.run.read(e)) for request, e in listed if e.file in doubted]
        passes.measure_again(firsts, self.device)

    def _say_disagreements(self, part: str) -> list[repeats.Disagreement]:
        """Say where a part's times disagree with others of the same step."""
        found = repeats.disagreements(self.run, self.name, self._before)
        self._disagreements[part] = repeats.sentences(found, part)
        bullets(self._disagreements[part])
        shown = self._disagreements.items()
        if not executing.folder and any(s != repeats.sentences(found, p) for p, s in shown):
            say("Run all cells again, so that the earlier ones measure again or mark their times.")
        return found

    def _result(
        self,
        part: str,
        kind: str,
        request: Callable[..., storage.Request],
        rank: float,
        timed: bool = True,
    ) -> record.Record:
        """Return the one record of a part, for which `request(path=...)` asks."""
        path = storage.path_for(self.run.folder, kind, part)
        self._measure(part, kind, lambda: [request(path=path)], rank, timed=timed)
        return self.run.result(part)

    def _say_status(self, results: Mapping[str, record.Record]) -> None:
        """Say which of these parts failed or were reused. Stop the cell if all of them failed."""
        if results and all(result["status"] != "ok" for result in results.values()):
            raise _failure(next(iter(results.values())))
        said: dict[str, list[str]] = {}
        for part, result in results.items():
            if result["status"] != "ok":
                status = str(_failure(result))
            elif result.get("disturbed"):
                status = (
                    f"Other work took {result['disturbance']:.0%} of the time. The speed-ups may "
                    "stand, but the times are disturbed, and are measured again in the next run."
                )
            elif result["reused"]:
                status = f"Reused from {text.moment(result['measured_at'])}."
            else:
                continue
            said.setdefault(status, []).append(part.removeprefix(self.key).strip())
        say(*(f"{text.listed(which)}: {status}" for status, which in said.items()))

    def _screened(self, cases: pd.DataFrame) -> pd.DataFrame:
        # A user's page is not drawn again when later pages have added cases.
        alone = executing.own or not executing.folder
        return frame.with_loop(screen(cases, None if alone else self.run.cases()))

    def sweep(
        self,
        name: str,
        build: Build,
        grid: sweeping.Grid,
        seconds: float = 1.0,
        quiet: bool = False,
        *,
        rank: passes.Rank = DEFAULT_RANK,
        reruns: bool = True,
        against: Mapping[str, Any] | None = None,
    ) -> pd.DataFrame:
        """Return `sb.sweep(build, grid)`, and say how many cases ran unless `quiet` is set.

        `seconds` is the quick profile's budget for each case. `full` takes five times as long.
        `rank` may be a function of a case's parameters. On CUDA the cases share a process.
        A case that failed, was disturbed or is impossible has a status and no figures, and the
        cell stops if all of them do. A `quiet` sweep may ask what fits, so there running out of
        memory counts as a result.
        """
        part, budget = self._part(name), self._budget(seconds, 5)
        # Studies share the cases of our own workloads.
        module = getattr(getattr(build, "func", build), "__module__", None) or ""
        label = "" if module.startswith("stepbench.workloads.") and not executing.own else part
        where = build, grid, self.run.folder, budget, self.timeout
        requests = partial(sweeping.requests, *where, label=label, against=against)
        reruns = reruns and self.profile != "smoke"
        self._measure(part, "results", list if grid == [] else requests, rank, reruns)
        if grid != [] and not self.run.has(part):
            raise Missing(ABSENT, "missing")
        cases = self._screened(self.run.table(self.run.part(part)))
        cases = repeats.noted(cases, self._say_disagreements(part))
        if len(cases) and not quiet:
            table(tables.brief(cases), folded=tables.tally(cases))
        if len(cases) and not cases.status.isin(["ok", "oom"] if quiet else ["ok"]).any():
            raise _failure(cases.iloc[0].to_dict())
        return cases

    def compare(
        self,
        name: str,
        sides: Mapping[str, Build],
        seconds: float = 3.0,
        unchecked: Collection[str] = (),
        *,
        rank: float = DEFAULT_RANK,
    ) -> Comparisons:
        """Return `sb.compare` of the first of `sides` with the others.

        Every side is checked, except those named in `unchecked`. A candidate that fails is a row
        with its status, and the others are compared without it. `seconds` is the quick profile's
        budget, `full` takes ten times as long, and `smoke` covers only 10 steps.
        """
        left, failed = dict(sides), dict[str, str]()
        self.require(len(left) > 1, "there is no second variant to compare with")
        self._begin(name)
        # Our own variants have no periodic cost, and longer passes would take a CPU minutes.
        ours = executing.folder and not executing.own
        steps = self.pick(None, smoke=FEW_STEPS, cpu=FEW_STEPS if ours else None)
        budget = self._budget(seconds, 10)
        results = {}
        while len(left) > 1:
            part = self._part(name, *(f"without {side}" for side in failed))
            self._calls[name].append(part)
            checked = [side for side in list(left)[1:] if side not in unchecked]
            check = Examiner(left, checked)
            options: dict[str, Any] = {"steps": steps, "check": check, "progress": part}
            request = partial(comparing.request, left, budget, self.timeout, **options)
            results[part] = result = self._result(part, "comparisons", request, rank)
            reason = result.get("reason") or ""
            blamed = [side for side in list(left)[1:] if reason.startswith(f"{side}: ")]
            if not blamed:
                break
            side = max(blamed, key=len)
            failed[side] = result["status"]
            del left[side]
        if result["status"] != "ok":
            raise _failure(result)
        self._say_status(results)
        notes, (entry,) = repeats.notes(self._say_disagreements(part)), self.run.part(part)
        noted = {
            side: facts | {"time_note": notes.get((entry.file, side))}
            for side, facts in result["sides"].items()
        }
        comparisons = Comparisons(result | {"sides": noted})
        comparisons.failed = failed
        return comparisons

    def follow(
        self,
        name: str,
        builds: Mapping[Any, Build],
        steps: int | Mapping[Any, int],
        by: Sequence[str] = ("variant",),
        wait: bool = True,
        *,
        rank: float = DEFAULT_RANK,
    ) -> pd.DataFrame:
        """Run each workload's first `steps` steps, and return a row for each step.

        The columns are `by`, which names the keys of `builds`, `step` (from 1), `seconds`, the
        phases, and whatever the step returned in a dict. `wait=False` leaves the device
        unsynchronised, which gives wrong times on purpose.
        """
        self._begin(name)
        results, found = {}, []
        for key, build in builds.items():
            words = key if isinstance(key, tuple) else (key,)
            part = self._part(name, *words)
            self._calls[name].append(part)
            count = steps[key] if isinstance(steps, Mapping) else steps
            request = partial(series.request, build, count, self.timeout, wait=wait)
            results[part] = result = self._result(part, "series", request, rank)
            if result["status"] == "ok":
                rows, labels = steps_of(result), dict(zip(by, words, strict=True))
                found.append(rows.assign(**labels, step=rows.index + 1).fillna(float("nan")))
        self._say_status(results)
        self.require(found, "there is nothing to follow")
        return pd.concat(found, ignore_index=True)

    def _values(
        self, name: str, request: Callable[..., storage.Request], rank: float, timed: bool = True
    ) -> dict[str, Any]:
        part = self._part(name)
        result = self._result(part, "series", request, rank, timed)
        self._say_status({part: result})
        return dict(result["steps"][0]["values"])

    def compute(
        self,
        name: str,
        function: Callable[[], Mapping[str, Any]],
        *,
        rank: float = DEFAULT_RANK,
        timed: bool = True,
    ) -> dict[str, Any]:
        """Return the dict of numbers, texts and lists that `function` gives in a fresh process.

        Use this for whatever depends on the machine. If it times nothing, give `timed=False`, and
        other notebooks do not wait for it.
        """
        request = partial(series.request, lambda: function, 1, self.timeout)
        return self._values(name, request, rank, timed)

    def bandwidth(self, *, rank: float = DEFAULT_RANK) -> float:
        """Return the bytes a second that the device's memory gives. A run measures it once."""

        def request(path: object) -> storage.Request:
            return series.bandwidth(self.device or "cpu", self.run.folder)

        return float(self._values("bandwidth", request, rank)["bytes_per_s"])

    def read(self, reader: Callable[..., T], *args: Any, **options: Any) -> T | None:
        """Return `reader(*args, **options)`, or None in a replay, which needs no input files."""
        return None if self.replay else reader(*args, **options)

    def cases(self, prefix: str) -> pd.DataFrame:
        """Return the cases that other notebooks measured into this run, such as "cnn cpu"."""
        self._others[prefix] = list(map(self.run.read, self.run.entries(prefix)))
        return self._screened(self.run.cases(prefix))
