"""What a comparison allows a report to say."""

from stepbench import text
from stepbench.results.comparison import Comparison, Comparisons


def claim(result: Comparison) -> str:
    """What may be said of a candidate, after its name."""
    baseline, spread = result.names[0], f"(speed-up {text.span(result.interval)})"
    if result.same_results is None:
        spread = f"{spread[:-1]}; {result.outcome})"
    return {
        "different-results": f"gave different results ({result.check})",
        "inconclusive": f"cannot be told from {baseline} {spread}",
        "same": f"takes the same time as {baseline} {spread}",
    }.get(result.verdict, f"is {text.gain(result.speedup)} than {baseline} {spread}")


def between(results: Comparisons, baseline: str, candidate: str) -> Comparison:
    """One side against another, from the same rounds. It is no better checked than either."""
    if baseline == results.baseline:
        return results[candidate]
    sides = {name: results.details["sides"][name] for name in (baseline, candidate)}
    if (
        not (first := results[baseline]).same_results
        and results[candidate].same_results is not False
    ):
        check = {"same": first.same_results, "words": first.check}
        sides[candidate] = sides[candidate] | {"check": check}
    return Comparison({**results.details, "sides": sides}, candidate, results[baseline].threshold)
