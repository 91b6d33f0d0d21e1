"""What a comparison allows a report to say."""

from stepbench import text
from stepbench.results.comparison import Comparison, Comparisons


def claim(result: Comparison) -> str:
    """What may be said of a candidate, after its name."""
    baseline, spread = result.names[0], f"(speed-up {text.span(result.interval)})"
    return {
        "different-results": f"gave different results ({result.check})",
        "inconclusive": f"cannot be told from {baseline} {spread}",
        "same": f"takes the same time as {baseline} {spread}",
    }.get(result.verdict, f"is {text.gain(result.speedup)} than {baseline} {spread}")


def between(results: Comparisons, baseline: str, candidate: str) -> Comparison:
    """One side against another, from the same rounds. If either was wrong, so is this."""
    if baseline == results.baseline:
        return results[candidate]
    sides = {name: results.details["sides"][name] for name in (baseline, candidate)}
    if results[baseline].same_results is False:
        sides[candidate] = sides[candidate] | {
            "check": {"same": False, "words": results[baseline].check}
        }
    return Comparison({**results.details, "sides": sides}, candidate, results[baseline].threshold)
