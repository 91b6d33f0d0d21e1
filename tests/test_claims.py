"""Published claims against planted results."""

from types import SimpleNamespace

import pytest

from stepbench.legacy import reproduction
from stepbench.legacy.reproduction import NO, OPEN, YES


@pytest.mark.parametrize(
    ("speedup", "interval", "verdict", "same", "expected"),
    [
        (2.2, (2.0, 2.4), "faster", True, YES),
        (2.1, (1.9, 2.3), "faster", True, OPEN),
        (1.5, (1.4, 1.6), "faster", True, NO),
        (1.9, (1.5, 2.4), "faster", True, OPEN),
        (2.1, (0.9, 4.9), "inconclusive", True, OPEN),
        (1.0, (0.9, 1.1), "inconclusive", True, NO),
        (9.0, (8.0, 9.9), "different-results", False, NO),
    ],
)
def test_a_threefold_gain_needs_a_clear_twofold_one(speedup, interval, verdict, same, expected):
    result = SimpleNamespace(speedup=speedup, interval=interval, verdict=verdict, same_results=same)
    vars(result).update(names="ab", details={"sides": {"b": {"device": "cpu"}}})
    assert reproduction.by_gain(result, 3, "it")[0] == expected


def test_what_was_not_measured_is_not_judged():
    assert reproduction.by_gain(None, 3, "it")[0] == OPEN
