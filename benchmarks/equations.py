"""The ODE solver, beside its own loop and beside neurodiffeq. One thread, float64."""

import math
import multiprocessing
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median

import numpy as np
import torch

import stepbench as sb
from common import Result, install, measured, study_time
from stepbench import text
from stepbench.workloads.ode import solve, training
from stepbench.workloads.ode.problems import PROBLEMS, Problem

AIM, TIMEOUT_S = 1e-5, 30  # The peer is stopped after so many seconds, and counts as done.


def system(rates, u0, end) -> Problem:
    return Problem(lambda t, u, xp=torch: rates(xp, t, *u), u0, (0, end), None)


SYSTEMS = {
    "logistic": system(lambda xp, t, x: [x * (1 - x)], [1e-6], 30),
    "growth": system(lambda xp, t, x: [x], [1], 10),
    "oscillator": system(lambda xp, t, x, v: [v, -x], [1, 0], 100),
    "driven pendulum": system(
        lambda xp, t, x, v: [v, xp.cos(t) - 9.81 * xp.sin(x) - v / 10], [3, 0], 10
    ),
    "van der Pol": system(lambda xp, t, x, v: [v, 10 * (1 - x * x) * v - x], [2, 0], 40),
    "Brusselator": system(
        lambda xp, t, x, y: [1 + x * x * y - 4 * x, 3 * x - x * x * y], [1.5, 3], 20
    ),
    "SIR": system(
        lambda xp, t, s, i, r: [-3e-4 * s * i, 3e-4 * s * i - i / 10, i / 10], [999, 1, 0], 160
    ),
    "Rössler": system(
        lambda xp, t, x, y, z: [-y - z, x + y / 5, 0.2 + z * (x - 5.7)], [1, 1, 1], 50
    ),
    "Lorenz": system(
        lambda xp, t, x, y, z: [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], [1, 1, 1], 10
    ),
}


def one_thread(batched: bool):
    torch.set_num_threads(1)
    return training.step("rational", 1001, batched, device="cpu")


def batching() -> Iterator[Result]:
    sides = partial(one_thread, False), partial(one_thread, True)
    result = sb.compare(*sides, seconds=12, tolerance=1e-9, progress=False)
    met = bool(result.same_results) and result.speedup >= 20
    yield Result("batched against looped step, 1,001 points", "at least 20x", measured(result), met)


def ours(problem: Problem | str, seed: int = 0) -> tuple[float, float]:
    """Seconds and the largest error, which is infinite unless it converged."""
    torch.set_num_threads(1)
    problem = PROBLEMS[problem] if isinstance(problem, str) else problem
    start = time.perf_counter()
    solution = solve(*problem[:3], AIM, seed=seed)
    seconds, (times, truth) = time.perf_counter() - start, problem.truth()
    return seconds, abs(solution(times).numpy() - truth).max() if solution.converged else math.inf


def theirs(name: str, seed: int) -> tuple[float, float]:
    """L-BFGS on a fixed grid. It stops once the true error allows, which costs it no time."""
    from neurodiffeq import diff
    from neurodiffeq.conditions import IVP
    from neurodiffeq.generators import Generator1D
    from neurodiffeq.networks import FCNN
    from neurodiffeq.solvers import Solver1D

    torch.set_num_threads(1)
    torch.set_default_device("cpu")
    torch.set_default_device(None)  # Its import leaves a mode on, which slows every operation.
    torch.manual_seed(seed)
    warnings.filterwarnings("ignore", "Setting n_batches_valid=0")  # Its best_net is not used.
    problem, start = PROBLEMS[name], time.perf_counter()
    network, grid = FCNN(hidden_units=(32, 32)), Generator1D(32, *problem.tspan, "equally-spaced")
    optimizer = torch.optim.LBFGS(
        network.parameters(), history_size=50, line_search_fn="strong_wolfe"
    )
    solver = Solver1D(
        lambda u, t: [diff(u, t) - problem.f(t, u)],
        [IVP(problem.tspan[0], problem.u0[0])],
        nets=[network],
        train_generator=grid,
        valid_generator=grid,
        optimizer=optimizer,
        loss_fn=lambda residuals, *_: 1e6 * residuals.square().mean(),
        n_batches_valid=0,
    )
    seconds, error, (times, truth) = time.perf_counter() - start, math.inf, problem.truth()
    while not error <= AIM and seconds < TIMEOUT_S:
        start = time.perf_counter()
        solver.run_train_epoch()
        seconds += time.perf_counter() - start
        values = solver.get_solution(best=False)(times, to_numpy=True)
        error = np.abs(values - truth[:, 0]).max()
    return seconds, error


def race() -> Iterator[Result]:
    """Each side has its own process, since importing neurodiffeq changes torch's defaults."""
    install("neurodiffeq==0.7.0", "dill", "ordered_set", "seaborn", "tensorboard")
    pool = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with pool() as peer, pool() as own:
        for name in ("cosine", "rational"):
            runs = [
                (*peer.submit(theirs, name, seed).result(), *own.submit(ours, name, seed).result())
                for seed in range(6)
            ][1:]  # The first warms both up.
            slow, peer_errors, fast, errors = zip(*runs, strict=True)
            gain, times = median(slow) / median(fast), map(text.seconds, map(median, (slow, fast)))
            words = f"{text.ratio(gain)}; {' against '.join(times)}; the peer got there in "
            words += f"{sum(error <= AIM for error in peer_errors)} of 5"
            met = gain >= 30 and all(error <= AIM for error in errors)
            yield Result(f"time to 1e-5 against neurodiffeq, {name}", "at least 30x", words, met)


def untuned() -> Iterator[Result]:
    threads = torch.get_num_threads()
    for name, problem in (PROBLEMS | SYSTEMS).items():
        seconds, error = ours(problem)
        words, met = f"{error:.0e} in {text.seconds(seconds)}", error < 1e-4 and seconds < 10
        yield Result(f"`tol=1e-5`, {name}", "under 1e-4 and 10 s", words, met)
    torch.set_num_threads(threads)


BENCHMARKS = {
    "ode-batch": batching,
    "ode-race": race,
    "ode-solve": untuned,
    "ode-study": lambda: [study_time("ode", 1.5)],
}
