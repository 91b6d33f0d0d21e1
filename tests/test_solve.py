"""`solve` against closed forms and a tight classical solution, and where it must fail."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

import stepbench as sb
from stepbench.workloads.ode import defect, solve
from stepbench.workloads.ode.problems import PROBLEMS, Problem

pytestmark = pytest.mark.filterwarnings("ignore:f cannot be batched")


def lorenz(t, u, xp=torch):
    return [10 * (u[1] - u[0]), u[0] * (28 - u[2]) - u[1], u[0] * u[1] - 8 / 3 * u[2]]


def epidemic(t, u, xp=torch):
    return [-3e-7 * u[0] * u[1], 3e-7 * u[0] * u[1] - 0.1 * u[1], 0.1 * u[1]]


SOLVABLE = PROBLEMS | {
    "lorenz": Problem(lorenz, [1, 1, 1], (0, 8), None),
    "a million people": Problem(epidemic, [1e6, 1, 0], (0, 160), None),
    "van der pol": Problem(
        lambda t, u, xp=torch: [u[1], (1 - u[0] ** 2) * u[1] - u[0]], [2, 0], (0, 20), None
    ),
    "backwards, far from 0": Problem(
        lambda t, u: -u, [1], (1005, 1000), lambda t: np.exp(1005 - t)
    ),
    "nanoseconds": Problem(lambda t, u: -1e9 * u, [1], (0, 5e-9), lambda t: np.exp(-1e9 * t)),
    "errors grow": Problem(
        lambda t, u: u * (1 - u), [1e-12], (0, 50), lambda t: 1 / (1 + (1e12 - 1) * np.exp(-t))
    ),
    "a narrow pulse": Problem(
        lambda t, u: 300 / torch.cosh(300 * (t - 0.37)) ** 2,
        [-1],
        (0, 1),
        lambda t: np.tanh(300 * (t - 0.37)),
    ),
    "a switch": Problem(
        lambda t, u: 1 if t > 0.3 else 0, [0], (0, 1), lambda t: np.maximum(t - 0.3, 0)
    ),
    "singular at the start": Problem(
        lambda t, u: [u[1], -u[0] - 2 * u[1] / t], [1, 0], (0, 3), None
    )._replace(
        closed_form=lambda t: np.stack(
            [np.sinc(t / np.pi), (np.cos(t) - np.sinc(t / np.pi)) / np.maximum(t, 1e-9)], 1
        )
    ),
    "math and float32": Problem(
        lambda t, u: torch.tensor([-math.exp(math.log(u))]).float(),
        [1],
        (0, 2),
        lambda t: np.exp(-t),
    ),
    "a fast decay": Problem(lambda t, u: -1e4 * u, [1], (0, 1), lambda t: np.exp(-1e4 * t)),
    "a constant that float32 would round": Problem(
        lambda t, u: torch.where(t < 200, 100.1, 0.0), [0], (0, 100), lambda t: 100.1 * t
    ),
    "defined only near the solution": Problem(
        lambda t, u: math.sqrt(u[0] - t + 1), [0], (0, 4), lambda t: t
    ),
    "from almost nothing": Problem(
        lambda t, u: -2 * t * u, [math.exp(-49)], (-7, 7), lambda t: np.exp(-t * t)
    ),
    "at rest": Problem(lambda t, u: u, [0], (0, 1), lambda t: 0 * t),
}


def error_of(solution, problem):
    times, truth = problem.truth(2001)
    values = solution(times)
    assert values.shape == truth.shape
    return abs(values.numpy() - truth).max()


@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVABLE)
def test_the_error_is_within_tol(name):
    solution = solve(*SOLVABLE[name][:3], tol=1e-5)
    assert solution.converged, solution
    assert error_of(solution, SOLVABLE[name]) < 1e-5


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
def test_converged_is_true_only_within_tol(precision):
    problem, verdicts = PROBLEMS["lotka-volterra"], []
    for tol in (1e-1, 1e-3, 1e-5, 1e-7, 1e-10, 1e-17):
        solution = solve(*problem[:3], tol, precision=precision)
        verdicts.append(solution.converged)
        assert not solution.converged or error_of(solution, problem) < tol
    assert verdicts[:2] == [True, True]
    assert sum(verdicts) == 5 if precision == "fp64" else not any(verdicts[3:])


def test_the_rounding_of_u0_counts_as_error():
    assert not solve(lambda t, u: u - 1, 1 + 1e-8, (0, 15), 1e-3, precision="fp32").converged


def test_a_tiny_solution_is_still_resolved():
    solution = solve(lambda t, u: -u, 1e-12, (0, 3))
    assert solution(3).item() == approx(1e-12 * math.exp(-3), rel=1e-4, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "u0", "words", "reached"),
    [
        (lambda t, u: u * u, 1, "blows up", 1),
        (lambda t, u: u * math.nan, 1, "NaN", 0),
        (lambda t, u: math.sqrt(1 - t), 1, "NaN", 1),
        (lambda t, u: [1e7 * u[1], -1e7 * u[0]], [1, 0], "stiff", 0),
        # cos t leaves a tiny residual here, but the true solution runs away from it.
        (lambda t, u: 1000 * (u - t.cos()) - t.sin(), 1 + 1e-9, "unstable", 0),
    ],
)
def test_what_it_cannot_solve_is_not_converged_after_bounded_work(f, u0, words, reached):
    calls = []
    solution = solve(lambda t, u: calls.append(1) or f(t, u), u0, (0, 1.9), max_fits=150)
    assert not solution.converged
    assert words in repr(solution)
    assert solution.reached == approx(reached, abs=0.1)
    assert solution([1.9]).isnan().all()
    assert solution.note or len(calls) < 150 * 30


@pytest.mark.slow
def test_chaos_is_not_converged_though_every_residual_is_small():
    solution = solve(lorenz, [-8, 7, 27], (0, 35))
    assert not solution.converged
    assert solution.reached == 35


def test_the_error_equation_against_its_closed_form():
    t = torch.linspace(0, 2, 38, dtype=torch.float64)
    rate = torch.tensor([[0.0, 1], [-1, 0]]).expand(38, 2, 2)
    last = defect.propagators(t, torch.tensor([0.0, 1]).expand(38, 2), rate)[-1]
    cos, sin = math.cos(2), math.sin(2)
    assert last.numpy() == approx(np.array([[cos, sin, 1 - cos], [-sin, cos, sin]]))


def test_times_in_any_form_and_order_but_only_within_tspan():
    state = torch.get_rng_state()
    solution = solve(*PROBLEMS["lotka-volterra"][:3])
    assert torch.equal(state, torch.get_rng_state())
    right = solution(np.arange(4.0))
    assert right[0].tolist() == [1, 1]
    assert solution([3, 0, 2]).numpy() == approx(right[[3, 0, 2]].numpy())
    assert torch.equal(solution(torch.arange(4.0)[:, None]), right)
    assert solution([]).shape == (0, 2)
    with pytest.raises(sb.InputError, match="outside tspan"):
        solution([3.01])


@pytest.mark.parametrize(
    "options", [{"tol": 0}, {"tol": "1e-5"}, {"u0": [1] * 65}, {"max_fits": 0}, {"seed": -1}]
)
def test_bad_arguments(options):
    with pytest.raises(sb.InputError, match="must be"):
        solve(**{"f": lambda t, u: u, "u0": 1, "tspan": (0, 1)} | options)
