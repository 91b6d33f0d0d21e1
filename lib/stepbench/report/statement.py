"""A study's finding, as its cells state it piece by piece."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from IPython.display import display
from matplotlib.figure import Figure

from stepbench import text
from stepbench.report import findings
from stepbench.report.display import bullets, picture, say, verdict
from stepbench.report.draft import Draft
from stepbench.report.findings import Claim, Finding
from stepbench.report.missing import Missing
from stepbench.report.run import Run, checksum, executing, marked
from stepbench.results import record, store
from stepbench.results.screening import DISTURBED

Seen = dict[str, list[record.Record]]
# How far an execution of a notebook has come.
BEGUN, MEASURED, NOTED, CONCLUDED = range(4)


class Statement:
    """The half of `Study` that speaks. Each output carries the whole finding so far."""

    def __init__(self, run: Run, key: str, title: str, device: str) -> None:
        self.run, self.key, self.title, self.device = run, key, title, device
        self.name = key.partition(" ")[0]
        # The records as the cells saw them: by the study's own parts, and by others' prefixes.
        self._own: Seen = {}
        self._others: Seen = {}
        # What the cells have said, each with the records that they had seen by then.
        self._said: dict[str, tuple[Any, Seen, Seen]] = {}
        self._disagreements: dict[str, list[str]] = {}  # as they were shown, by the part
        self._claimed = ""
        self._terms: dict[str, str] = {}
        self._figure_name = self.name
        self._file = run.folder / findings.FOLDER / f"{record.slug(key)}.json"
        if executing.folder and not run.replay:
            run.forget(key)
            self._file.unlink(missing_ok=True)
        elif not run.replay:
            self.run = Draft(run.folder, key)

    def _stage(self) -> int:
        standing = self._standing()
        if "conclusion" in standing:
            return CONCLUDED
        if any(said for name, said in standing.items() if name.startswith("note ")):
            return NOTED
        ran = any(each["status"] == "ok" for part in self._own.values() for each in part)
        return MEASURED if ran else BEGUN

    def _last(self) -> tuple[int, Finding | None]:
        """Return the stage of the execution that the summary shows, and its finding if any."""
        with suppress(record.Damaged, KeyError, TypeError):
            content = record.read_json(self._file)
            return int(content.get("stage", CONCLUDED)), Finding(**content["finding"])
        stored = Run(self.run.folder)
        ran = any(stored.read(each)["status"] == "ok" for each in stored.entries(self.key))
        return MEASURED if ran else BEGUN, None

    def _publish(self) -> bool:
        """In JupyterLab, give the summary this execution's plans and finding.

        An earlier execution that came further stays, so that a mistake in a cell loses nothing.
        Then this returns False.
        """
        if not isinstance(self.run, Draft):
            return True
        stage, last = self._last()
        if stage > self._stage() and (last is None or last.is_current(Run(self.run.folder))):
            return False
        self.run.publish()
        if self._said:
            finding = self._fields() | {"picture": self._picture()}
            store.write_json(self._file, {"finding": finding, "stage": self._stage()})
        elif stage < NOTED:  # Of any other, the summary says that its results have changed.
            self._file.unlink(missing_ok=True)
        return True

    def _keep(self, name: str, said: object) -> None:
        self._said[name] = said, dict(self._own), dict(self._others)

    def _standing(self) -> dict[str, Any]:
        """Return what was said, less what rests on records that a cell has replaced since."""
        return {
            name: said
            for name, (said, own, others) in self._said.items()
            if own.items() <= self._own.items() and others.items() <= self._others.items()
        }

    def note(
        self,
        name: str,
        sentence: str,
        figure: Figure | None = None,
        terms: Mapping[str, str] | None = None,
    ) -> None:
        """Show a sentence that the summary repeats under the main figure.

        The first note stands in for a conclusion that is missing, and the first `figure` for its
        figure. `name` tells the notes apart, so that a cell can run again.
        """
        self._keep(f"note {name}", sentence)
        self._terms |= terms or {}
        first = self._standing().get("figure", (name, None))[0]
        if sentence:
            self._show(sentence, figure if first == name else None, name)

    def speed(self, sentence: str) -> None:
        """Show a sentence on how fast this machine is. The summary opens with those."""
        self._keep("speed", sentence)
        self._show(sentence)

    def leave_out(self, reason: str) -> None:
        """Show why something was not measured. The summary lists it, as it does a stopped cell."""
        self._keep(f"left out {reason}", reason)
        self._show(f"Not measured: {reason}.")

    def claim(self, claimed: str) -> str:
        """Name the published claim that the study tests. It is not testable until it is judged."""
        self._claimed = claimed
        return claimed

    def judge(self, claim: Claim) -> None:
        """Show what became of the published claim. The summary repeats it."""
        self._keep("claim", claim)
        self._show_verdict()
        self._show("")

    def conclude(
        self,
        finding: str,
        more: Iterable[str] = (),
        *,
        figure: Figure | None = None,
        figure_name: str | None = None,
        claim: Claim | None = None,
        terms: Mapping[str, str] | None = None,
    ) -> None:
        """State what the study found. The summary shows exactly this, with the notes.

        Args:
            finding: A sentence or two for the list at the top of the summary.
            more: Further sentences, which the summary puts under the figure.
            figure: The main figure, as it was last shown.
            figure_name: A word for that figure's file, in place of the study's name.
            claim: The published claim that the study tests, with its verdict.
            terms: An explanation of each term that these use and a reader may not know.
        """
        self._keep("conclusion", [finding, *more])
        if claim:
            self._keep("claim", claim)
        self._terms |= terms or {}
        self._figure_name = figure_name or self.name
        stated = self._finding()
        bullets([stated.sentence, *stated.more])
        if claim:
            self._show_verdict()
        proof = f"Checksum of the stored records: {stated.checksum}."
        self._show(proof, figure)

    def _stopped(self, cause: Missing) -> None:
        self._keep("stop", cause)
        if not cause.status:  # The summary finds failed measurements by itself.
            self._keep(f"left out {cause.reason}", cause.reason)
        if not self._show(str(cause)):
            say("The summary keeps what this notebook found before.")

    def _lack(self) -> str:
        """Say how many measurements a later command would add, or nothing."""
        statuses = [marked(each)["status"] for part in self._own.values() for each in part]
        lacking = [status for status in statuses if status in (record.POSTPONED, DISTURBED)]
        if not lacking:
            return ""
        verb, how = "is" if len(lacking) == 1 else "are", " or ".join(dict.fromkeys(lacking))
        total = text.count(len(statuses), "measurement")
        return f"{len(lacking)} of the {total} for this {verb} {how}"

    def _judged(self) -> Claim | None:
        claim: Claim = self._standing().get("claim", Claim(self._claimed))
        if not claim.text:
            return None
        if lack := self._lack():
            claim = claim._replace(why=f"{claim.why}; {lack}")
        if claim.gpus and claim.verdict == findings.NOT_REPRODUCED and self.device == "cpu":
            why = f"the claim is about GPUs, and on this CPU {claim.why}"
            claim = claim._replace(verdict=findings.INCONCLUSIVE, why=why)
        return claim

    def _show_verdict(self) -> None:
        if claim := self._judged():
            verdict(claim.verdict, claim.text, claim.why)

    def _finding(self) -> Finding:
        standing = self._standing()
        conclusion, stop = standing.get("conclusion", []), standing.get("stop")
        notes = [sentence for name, sentence in standing.items() if name.startswith("note ")]
        said = list(dict.fromkeys(filter(None, [*conclusion, *notes])))
        if not said:
            said = [str(stop or "Not measured in this run.")]
        elif stop and not conclusion:
            said[0] += f" The main result is missing: {stop.reason}."
        if lack := self._lack():
            said[0] += f" {lack}."
        if differing := {each for part in self._disagreements.values() for each in part}:
            said[0] += f" The page marks {text.count(len(differing), 'step')} whose times disagree."
        seen = [*self._own.values(), *self._others.values()]
        return Finding(
            key=self.key,
            title=self.title,
            device=self.device,
            sentence=said[0],
            more=said[1:],
            claim=self._judged(),
            terms=dict(self._terms),
            speed=standing.get("speed", ""),
            left_out=[why for name, why in standing.items() if name.startswith("left out ")],
            disagreements=dict(self._disagreements),
            parts=list(self._own),
            reads=list(self._others),
            checksum=checksum(each for records in seen for each in records),
            figure_name=self._figure_name,
        )

    def _fields(self) -> dict[str, Any]:
        return {k: v for k, v in asdict(self._finding()).items() if k not in ("picture", "page")}

    def _picture(self) -> Any:
        return self._standing().get("figure", (None, None))[1]

    def _show(self, sentence: str, figure: Figure | None = None, note: str | None = None) -> bool:
        """Show a sentence. Its output also carries the finding, for the summary to gather.

        Return whether the summary gets that finding.
        """
        if figure:
            self._keep("figure", (note, vars(figure).get("shown") or picture(figure)))
        markup = f"<p>{text.escape(sentence)}</p>" if sentence else "<span></span>"
        data = {findings.MIME: self._fields(), "text/html": markup, "text/plain": sentence}
        metadata = {"picture": self._picture()} if figure and executing.folder else {}
        display(data, metadata=metadata, raw=True)
        return self._publish()
