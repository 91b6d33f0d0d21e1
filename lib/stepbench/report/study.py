"""`Study`: what a notebook measures through, and how it states its finding."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

import pandas as pd
from IPython.display import display
from matplotlib.figure import Figure

from stepbench import names, text
from stepbench.errors import choose
from stepbench.experiments import queueing
from stepbench.experiments.measuring import Build
from stepbench.experiments.queueing import DEFAULT_RANK, Rank
from stepbench.experiments.sweeping import Grid
from stepbench.report import findings, tables
from stepbench.report.display import bullets, picture, say, table, verdict
from stepbench.report.run import Run, executing, key_of
from stepbench.report.words import differing
from stepbench.results import frame, record, store
from stepbench.results.comparison import Comparisons
from stepbench.results.screening import DISTURBED, screen

T = TypeVar("T")
SMOKE_SECONDS, SMOKE_STEPS = 0.1, 10

_read: dict[str, Any] = {}


class Study:
    """A notebook's measurements and its finding. A report replays them from what was stored.

        study = Study("sgd", globals(), title="SGD update", varies=["device"])

    `stepbench report` reads this call from the notebook without running it, so write its arguments
    as plain values. Making the study again replaces its earlier cases in the summary.

    Each measuring method takes a `rank`. A report measures the lowest ranks of all its studies
    first: 0 for what later cells need, 1 for a study's main finding, and 5 by default.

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
    ) -> None:
        given = dict(parameters)
        out = executing.folder or given.get("out", "../reports/lab")
        self.run = Run(out, bool(given.get("fresh")))
        self.replay = self.run.replay
        self.profile = choose("profile", given.get("profile", "quick"), names.PROFILES)
        if isinstance(given.get("device"), str):
            given["device"] = self.run.device(given["device"])
        self.device: str = str(given.get("device") or "")
        self.seconds, self.timeout = given.get("seconds"), given.get("timeout")
        values = [given[choose("parameter", each, given)] for each in varies]
        self.key = executing.key or key_of(name, zip(varies, values, strict=True))
        self.name, _, varied = self.key.partition(" ")
        self.title = f"{title or name}: {varied}" if varied else title or name
        self._reads = [self.key]
        self._parts: dict[str, list[str]] = {}
        self._stated = self.run.folder / findings.FOLDER / f"{record.slug(self.key)}.json"
        if not self.replay:
            self.run.forget(self.key)
            self._stated.unlink(missing_ok=True)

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

    def _forget(self, name: str) -> None:
        """In JupyterLab a cell may run again, with other variants."""
        for part in () if self.replay or executing.folder else self._parts.pop(name, ()):
            self.run.forget(part, exactly=True)

    def _say_status(self, *parts: str) -> None:
        said: dict[str, list[str]] = {}
        for part in parts:
            said.setdefault(self.run.status(part), []).append(part.removeprefix(self.key).strip())
        say(*(f"{text.listed(which)}: {status}" for status, which in said.items() if status))

    def _on_terms(self, rank: Rank, reruns: bool = False) -> None:
        """Tell a report's queue how to treat the next requests."""
        if queueing.active:
            queueing.active.terms = queueing.Terms(rank, self.device, reruns)

    def _screened(self, cases: pd.DataFrame) -> pd.DataFrame:
        # A user's page is not drawn again when later pages have added cases.
        alone = executing.own or executing.unseen or not executing.folder
        return screen(cases, None if alone else self.run.cases())

    def sweep(
        self,
        name: str,
        build: Build,
        grid: Grid,
        seconds: float = 1.0,
        quiet: bool = False,
        *,
        rank: Rank = DEFAULT_RANK,
        reruns: bool = True,
        against: Mapping[str, Any] | None = None,
    ) -> pd.DataFrame:
        """Return `sb.sweep(build, grid)`, and say how many cases ran unless `quiet` is set.

        `seconds` is the quick profile's budget for each case. `full` takes five times as long.
        `rank` may be a function of a case's parameters; on CUDA, a report's cases of one workload
        and one rank share a process. A disturbed or impossible case has a status and no figures.
        """
        module = getattr(getattr(build, "func", build), "__module__", None) or ""
        shared = module.startswith("stepbench.workloads.")
        budget = self._budget(seconds, 5)
        self._on_terms(rank, reruns := reruns and self.profile != "smoke")
        options = {"against": against, "reruns": None if reruns else 0}
        found = self.run.sweep(
            self._part(name), build, grid, budget, self.timeout, shared, **options
        )
        cases = self._screened(found)
        if len(cases) and not quiet:
            naming = differing(
                cases, list(dict.fromkeys([*tables.NAMING, *frame.parameters(cases)]))
            )
            table(tables.cases(cases, naming), folded=tables.tally(cases))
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
        """Return `sb.compare` of the first of `sides` with the others, or say why there is none.

        Every side is checked, except those named in `unchecked`. A candidate that fails is a row
        with its status, and the others are compared without it. `seconds` is the quick profile's
        budget, `full` takes ten times as long, and `smoke` covers only 10 steps.
        """
        left, failed, results = dict(sides), dict[str, str](), None
        self._forget(name)
        self._on_terms(rank)
        budget, steps = self._budget(seconds, 10), self.pick(None, smoke=SMOKE_STEPS)
        while len(left) > 1 and results is None:
            part = self._part(name, *(f"without {side}" for side in failed))
            self._parts.setdefault(name, []).append(part)
            checked = [side for side in list(left)[1:] if side not in unchecked]
            results = self.run.compare(part, left, budget, self.timeout, checked, steps)
            self._say_status(part)
            status, reason = self.run.outcome(part)
            blamed = [side for side in list(left)[1:] if reason.startswith(f"{side}: ")]
            if not blamed:
                break
            failed[side := max(blamed, key=len)] = status
            del left[side]
        if len(left) < 2:
            say(f"{name}: there is no second variant to compare with.")
        results = results or Comparisons({})
        results.failed = failed
        return results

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
        keys = {key: key if isinstance(key, tuple) else (key,) for key in builds}
        parts = {key: self._part(name, *words) for key, words in keys.items()}
        self._forget(name)
        self._on_terms(rank)
        self._parts[name], found = list(parts.values()), []
        for key, build in builds.items():
            count = steps[key] if isinstance(steps, Mapping) else steps
            rows = self.run.follow(parts[key], build, count, self.timeout, wait)
            if rows is not None:
                labels = dict(zip(by, keys[key], strict=True))
                found.append(rows.assign(**labels, step=rows.index + 1).fillna(float("nan")))
        self._say_status(*parts.values())
        empty = pd.DataFrame(columns=[*by, "step", "seconds"])
        return pd.concat(found, ignore_index=True) if found else empty

    def compute(
        self, name: str, function: Callable[[], Mapping[str, Any]], *, rank: float = DEFAULT_RANK
    ) -> dict[str, Any]:
        """Return the dict of numbers, texts and lists that `function` gives in a fresh process.

        It is empty if the function failed. Use this for whatever depends on the machine.
        """
        self._on_terms(rank)
        values = self.run.compute(part := self._part(name), function, self.timeout)
        self._say_status(part)
        return values or {}

    def bandwidth(self, *, rank: float = DEFAULT_RANK) -> float:
        """Return the bytes a second that the device's memory gives, or NaN if that is not known."""
        self._on_terms(rank)
        rate = self.run.bandwidth(part := self._part("bandwidth"), self.device or "cpu")
        self._say_status(part)
        return rate or float("nan")

    def read(self, reader: Callable[..., T], *args: Any, **options: Any) -> T | None:
        """Return `reader(*args, **options)`, or None in a replay, which needs no input files.

        A report runs a study's cells several times, and reads only the first time.
        """
        if self.replay or not executing.unseen:
            return None if self.replay else reader(*args, **options)
        if (call := repr((reader, args, options))) not in _read:
            _read[call] = reader(*args, **options)
        return _read[call]  # type: ignore[no-any-return]

    def cases(self, prefix: str) -> pd.DataFrame:
        """Return the cases that other notebooks measured into this run, such as "cnn cpu"."""
        self._reads = list(dict.fromkeys([*self._reads, prefix]))
        return self._screened(self.run.cases(prefix))

    def conclude(
        self,
        finding: str,
        more: Iterable[str] = (),
        *,
        figure: Figure | None = None,
        figure_name: str | None = None,
        claim: findings.Claim | None = None,
        terms: Mapping[str, str] | None = None,
    ) -> None:
        """State what the study found. The summary shows exactly this.

        Args:
            finding: A sentence or two for the list at the top of the summary.
            more: Further sentences, which the summary puts under the figure.
            figure: The main figure, as it was last shown.
            figure_name: A word for that figure's file, in place of the study's name.
            claim: The published claim that the study tests.
            terms: An explanation of each term that these use and a reader may not know.
        """
        statuses = self.run.overview(self.key).status
        if len(missing := statuses[statuses.isin([record.POSTPONED, DISTURBED])]):
            lack = f"{len(missing)} of this page's {len(statuses)} measurements"
            lack += f" {'is' if len(missing) == 1 else 'are'} {' or '.join(missing.unique())}"
            finding = f"{finding} {lack}.".strip()
            claim = claim and claim._replace(why=f"{claim.why}; {lack}")
        if (
            claim
            and claim.gpus
            and claim.verdict == findings.NOT_REPRODUCED
            and self.device == "cpu"
        ):
            why = f"the claim is about GPUs, and on this CPU {claim.why}"
            claim = claim._replace(verdict=findings.NOT_TESTABLE, why=why)
        stated = findings.Finding(
            key=self.key,
            title=self.title,
            device=self.device,
            sentence=finding or "Not measured in this run.",
            more=[sentence for sentence in more if sentence and sentence != finding],
            claim=claim,
            terms=dict(terms or {}),
            reads=self._reads,
            checksum=self.run.checksum_under(self._reads),
            figure_name=figure_name or self.name,
        )
        bullets([stated.sentence, *stated.more])
        if claim:
            verdict(claim.verdict, claim.text, claim.why)
        fields = {k: v for k, v in asdict(stated).items() if k not in ("picture", "page")}
        drawn = (vars(figure).get("shown") or picture(figure)) if figure else None
        proof = f"Checksum of the stored records: {stated.checksum}."
        data = {findings.MIME: fields, "text/html": f"<p>{proof}</p>", "text/plain": proof}
        display(data, metadata={"picture": drawn} if executing.folder else {}, raw=True)
        if not (self.replay or executing.folder):
            store.write_json(self._stated, {"finding": fields | {"picture": drawn}})
