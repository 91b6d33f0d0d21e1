"""The study's equations, from NeuralPDE's tests, and their true solutions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch


class Problem(NamedTuple):
    f: Callable[..., Any]  # f(t, u, xp): xp is torch, or math for a classical solver
    u0: list[float]
    tspan: tuple[float, float]
    closed_form: Callable[[np.ndarray], np.ndarray] | None

    def classical(self, tol: float) -> Callable[[np.ndarray], np.ndarray]:
        from scipy.integrate import solve_ivp

        f, method = partial(self.f, xp=math), "RK45" if tol > 5e-8 else "DOP853"
        found = solve_ivp(f, self.tspan, self.u0, method, dense_output=True, rtol=tol, atol=tol)
        return lambda times: np.asarray(found.sol(times).T)

    def truth(self, points: int = 1001) -> tuple[np.ndarray, np.ndarray]:
        """Evenly spaced times, and the solution at them."""
        times = np.linspace(*self.tspan, points)
        exact = self.closed_form or self.classical(1e-13)
        return times, exact(times).reshape(points, -1)


def _cosine(t: Any, u: Any, xp: Any = torch) -> Any:
    return xp.cos(2 * math.pi * t)


def _rational(t: Any, u: Any, xp: Any = torch) -> Any:
    q = (1 + 3 * t**2) / (1 + t + t**3)
    return t**3 + 2 * t + t**2 * q - u * (t + q)


def _damped(t: Any, u: Any, xp: Any = torch) -> Any:
    return -u / 5 + xp.exp(-t / 5) * xp.cos(t)


def _lotka_volterra(t: Any, u: Any, xp: Any = torch) -> Any:
    prey, predators = u
    return [1.5 * prey - prey * predators, prey * predators - 3 * predators]


PROBLEMS = {
    "cosine": Problem(_cosine, [0], (0, 1), lambda t: np.sin(2 * np.pi * t) / (2 * np.pi)),
    "rational": Problem(
        _rational, [1], (0, 1), lambda t: np.exp(-(t**2) / 2) / (1 + t + t**3) + t**2
    ),
    "damped": Problem(_damped, [0], (0, 1), lambda t: np.exp(-t / 5) * np.sin(t)),
    "lotka-volterra": Problem(_lotka_volterra, [1, 1], (0, 3), None),
}
