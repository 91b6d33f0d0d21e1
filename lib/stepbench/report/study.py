"""`Study`: what a notebook measures through, and how it states its finding."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

import pandas as pd
from IPython.display import display
from matplotlib.figure import Figure

from stepbench import names, text
from stepbench.errors import choose
from stepbench.experiments.measuring import Build
from stepbench.experiments.sweeping import Grid
from stepbench.report import findings, tables
from stepbench.report.display import bullets, picture, say, table, verdict
from stepbench.report.run import Run, executing, key_of
from stepbench.report.words import differing
from stepbench.results import frame, record, store
from stepbench.results.comparison import Comparisons

T = TypeVar("T")
SMOKE_SECONDS = 0.1


class Study:
    """A notebook's measurements and its finding. A report replays them from what was stored.

        study = Study("sgd", globals(), title="SGD update", varies=["device"])

    `stepbench report` reads this call from the notebook without running it, so write its arguments
    as plain values. Making the study again replaces its earlier cases in the summary.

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

    def sweep(
        self, name: str, build: Build, grid: Grid, seconds: float = 1.0, quiet: bool = False
    ) -> pd.DataFrame:
        """Return `sb.sweep(build, grid)`, and say how many cases ran unless `quiet` is set.

        `seconds` is the quick profile's budget for each case. `full` takes five times as long.
        """
        module = getattr(getattr(build, "func", build), "__module__", None) or ""
        shared = module.startswith("stepbench.workloads.")
        budget = self._budget(seconds, 5)
        cases = self.run.sweep(self._part(name), build, grid, budget, self.timeout, shared)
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
    ) -> Comparisons:
        """Return `sb.compare` of the first of `sides` with the others, or say why there is none.

        Every side is checked, except those named in `unchecked`. A candidate that fails is a row
        with its status, and the others are compared without it. `seconds` is the quick profile's
        budget, and `full` takes ten times as long.
        """
        left, failed, results = dict(sides), dict[str, str](), None
        self._forget(name)
        while len(left) > 1 and results is None:
            part = self._part(name, *(f"without {side}" for side in failed))
            self._parts.setdefault(name, []).append(part)
            checked = [side for side in list(left)[1:] if side not in unchecked]
            results = self.run.compare(part, left, self._budget(seconds, 10), self.timeout, checked)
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
    ) -> pd.DataFrame:
        """Run each workload's first `steps` steps, and return a row for each step.

        The columns are `by`, which names the keys of `builds`, `step` (from 1), `seconds`, the
        phases, and whatever the step returned in a dict. `wait=False` leaves the device
        unsynchronised, which gives wrong times on purpose.
        """
        keys = {key: key if isinstance(key, tuple) else (key,) for key in builds}
        parts = {key: self._part(name, *words) for key, words in keys.items()}
        self._forget(name)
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

    def compute(self, name: str, function: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
        """Return the dict of numbers, texts and lists that `function` gives in a fresh process.

        It is empty if the function failed. Use this for whatever depends on the machine.
        """
        values = self.run.compute(part := self._part(name), function, self.timeout)
        self._say_status(part)
        return values or {}

    def cases(self, prefix: str) -> pd.DataFrame:
        """Return the cases that other notebooks measured into this run, such as "cnn cpu"."""
        self._reads = list(dict.fromkeys([*self._reads, prefix]))
        return self.run.cases(prefix)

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
