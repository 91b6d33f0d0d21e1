"""The ODE report's arithmetic and sentences, on planted curves."""

import pandas as pd

from stepbench.legacy import ode


def curve(seconds, *errors_by_seed):
    return pd.DataFrame(
        {"seed": seed, "error": error, "seconds": seconds + 7, "phase_evaluate_s": 7}
        for seed, errors in enumerate(errors_by_seed)
        for error in errors
    )


def race(classical_seconds):
    return {
        ("p", "fp64", "adam"): curve(5, [1, 0.1], [1, None], [1, 1e-6]),
        ("p", "fp64", "lm"): curve(1, [1, 1e-6, 1e-7], [1, 1, 1e-8], [1e-9, 1e-9, 1e-9]),
        ("p", "fp32", "lm"): curve(0.1, [1e-6]),
        ("p", "fp64", "solve"): None,
        ("p", "fp64", "solve_ivp"): curve(classical_seconds, [1, 1, 1e-6, 1e-13]),
    }


def test_training_accumulates_time_but_not_that_of_evaluating_and_a_restart_does_not():
    assert ode.accuracy_findings(race(0.5)) == [
        "To solve the p ODE within 1e-05: scipy's solve_ivp 500 ms, Levenberg-Marquardt 2.00 s and "
        "Adam over 10.0 s. The classical solver wins."
    ]


def test_the_classical_solver_wins_only_when_it_does():
    assert "wins" not in ode.accuracy_findings(race(3))[0]


def test_precisions_are_held_against_each_other_on_networks_alone():
    assert "1.0e-06 against 1.0e-08 on p" in ode.precision_finding(race(1))
