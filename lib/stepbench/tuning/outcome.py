"""The result of `tune`, and its display as text, HTML and JSON."""

import json
from dataclasses import dataclass, field, fields

from stepbench import text
from stepbench.results.comparison import Comparison


@dataclass(frozen=True, repr=False)
class Tuning:
    """The settings that `tune` kept and rejected, and what they gain.

        result = sb.tune(model, example)
        print(result.speedup, result.code)

    Attributes:
        kept: The names of the changes that were kept.
        rejected: The names of the other changes.
        reasons: Why each change was kept or rejected.
        speedup: The speed-up of all kept changes together. It is 1 if none was kept.
        interval: The 95% interval of the speed-up.
        code: The lines that apply the kept changes in your script.
        lowers_precision: The kept changes that compute in a lower precision.
        check: How closely the tuned results agree with the original ones.
        payback_steps: The number of steps after which compiling has paid for itself.
        loading_left_out: Whether one batch of a DataLoader was repeated, so loading was not timed.
        comparison: The final comparison, which alone gives `speedup` and `interval`.
    """

    kept: list[str]
    rejected: list[str]
    reasons: dict[str, str]  # for every change, why it was kept or rejected
    speedup: float = 1.0
    interval: tuple[float, float] | None = None
    code: str = ""
    lowers_precision: list[str] = field(default_factory=list)
    check: str | None = None
    payback_steps: int | None = None
    loading_left_out: bool = False
    comparison: Comparison | None = None

    def to_json(self) -> str:
        plain = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "comparison"}
        return json.dumps(plain, allow_nan=False)

    def _summary(self) -> list[str]:
        if not (self.kept and self.comparison):
            return ["No change was confirmed to be faster. Keep your settings."]
        step, side = self.comparison.whole, self.comparison.details["sides"]["defaults"]
        memory = self.comparison.memory
        each = "an epoch" if self.comparison.unit == "epoch" else f"a {self.comparison.unit}"
        lines = [
            f"{text.gain(self.speedup)} (95% interval {text.span(self.comparison.interval)}): from "
            f"{text.seconds(step.baseline)} to {text.seconds(step.candidate)} {each} on "
            f"{side['device_name']}, confirmed over {self.comparison.reach} of a new comparison.",
            f"Check: {self.check}.",
            *(f"Caution: {note}." for note in self.comparison.cautions),
            f"Peak memory: from {text.memory(memory.baseline)} to {text.memory(memory.candidate)}.",
        ]
        if self.loading_left_out:
            lines[0] += (
                " That is on one repeated batch. If your loop waits for data, it gains less: "
                "sb.measure(sb.workload(...)) shows the wait."
            )
        if "assumed" in side:
            lines.append(f"Made up by stepbench: {side['assumed']}.")
        if self.lowers_precision:
            lines.append(f"Lower precision: {text.listed(self.lowers_precision)}.")
        if self.payback_steps is not None:
            lines.append(f"Compiling pays for itself after about {self.payback_steps:,} steps.")
        return lines

    def _rows(self) -> list[tuple[str, str, str]]:
        verdicts = dict.fromkeys(self.kept, "kept")
        for name in self.rejected:
            verdicts[name] = "" if self.reasons[name].startswith("not tried") else "rejected"
        return [(verdict, name, self.reasons[name]) for name, verdict in verdicts.items()]

    def __repr__(self) -> str:
        parts = "\n".join(self._summary()), text.plain_table(self._rows()), self.code
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        summary = "<br>".join(map(text.escape, self._summary()))
        code = f"<pre>{text.escape(self.code)}</pre>" if self.code else ""
        return f"<p>{summary}</p>{text.html_table(self._rows())}{code}"
