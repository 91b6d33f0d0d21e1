"""Several candidates against one baseline, from the same rounds."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd

from stepbench import text
from stepbench.results.comparison import HEADER, OUTCOMES, THRESHOLD, Comparison, Table, draw, table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Comparisons(dict[str, Comparison]):
    """A dict of each candidate's `Comparison` with one baseline. All ran in the same rounds.

        results = sb.compare(build, {"fused": fused, "foreach": foreach})
        results["fused"].speedup, results.to_frame()

    Args:
        details: The stored record of the comparison. Its first side is the baseline.
        threshold: The relative change within which two sides count as the same. The default is
            the one that the record holds, or else 2%.
    """

    def __init__(self, details: Mapping[str, Any], threshold: float | None = None) -> None:
        if threshold is None:
            threshold = details.get("threshold") or THRESHOLD
        self.details, self.threshold = details, threshold
        self.failed: dict[str, str] = {}  # the status of each candidate that was left out
        self.baseline, *candidates = details.get("sides") or [""]
        super().__init__({name: Comparison(details, name, threshold) for name in candidates})

    def against(self, name: str) -> "Comparisons":
        """Return the same rounds with the side `name` as the baseline, or none if it is absent.

        Each side was checked against the first baseline only. Two sides therefore have the same
        results only if both agreed with it.
        """
        if name == self.baseline:
            return self
        if name not in self:
            return Comparisons({})
        sides, pivot = self.details["sides"], self[name]
        others = {}
        for other in (self.baseline, *self):
            pair = (pivot, self.get(other, pivot))
            worst = min(pair, key=lambda each: (False, None, True).index(each.same_results))
            check = {"same": worst.same_results, "words": worst.check}
            if other in self and not any(each.same_results for each in pair):
                check = {"same": None, "words": f"unchecked: neither matched {self.baseline}"}
            others[other] = sides[other] | {"check": check}
        return Comparisons({**self.details, "sides": {name: sides[name]} | others}, self.threshold)

    def to_frame(self, baseline: bool = False) -> pd.DataFrame:
        """Return the numbers, one row a candidate. With `baseline`, its row comes first."""
        first = [each.row(True) for each in list(self.values())[:1]] if baseline else []
        failed = [
            {"candidate": name, "baseline": self.baseline, "status": status, "verdict": status}
            for name, status in self.failed.items()
        ]
        own = [each.row() for each in self.values()]
        return table([*first, *own, *failed] if own else [])

    def _table(self) -> Table:
        rows: list[tuple[str, ...]] = [
            (
                name,
                text.seconds(c.step.baseline),
                text.seconds(c.step.candidate),
                text.ratio(c.speedup),
                text.span(c.interval),
                c.verdict,
                c.reach,
                f"{OUTCOMES[c.same_results]}: {c.check.removeprefix('unchecked: ')}",
            )
            for name, c in self.items()
        ]
        header = ("candidate", self.baseline, "its step", *HEADER, "over", "check")
        if not any(cautions := ["; ".join(c.cautions) for c in self.values()]):
            return rows, header
        return [(*row, own) for row, own in zip(rows, cautions, strict=True)], (*header, "caution")

    def to_markdown(self) -> str:
        each = (comparison.to_markdown() for comparison in self.values())
        return "\n".join([text.markdown_table(*self._table()) + "\n", *each])

    def plot(self, title: str | None = None) -> "Figure":
        """Draw each candidate's speed-up under `title`."""
        return draw(self.to_frame(), title or f"Speed-up over {self.baseline}")

    def __repr__(self) -> str:
        return text.plain_table(*self._table())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:  # IPython would print a dict.
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        return text.html_table(*self._table())
