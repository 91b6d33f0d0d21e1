"""Levenberg-Marquardt for small, dense and ill-conditioned least squares."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# From the unknowns: the residuals, and a function that gives their Jacobian there.
Model = Callable[[Tensor], tuple[Tensor, Callable[[], Tensor]]]


def least_norm(matrix: Tensor, target: Tensor) -> Tensor:
    """The shortest x for which a wide `matrix` of full rank times x is `target`."""
    q, r = torch.linalg.qr(matrix.T)
    solved: Tensor = q @ torch.linalg.solve_triangular(r.T, target[:, None], upper=False)
    return solved[:, 0]


def damped_step(jacobian: Tensor, residuals: Tensor, damping: float) -> Tensor:
    """The x that minimises |J x + r|² + |damping x|². QR does not square J's condition."""
    if jacobian.is_mps:  # which has no lstsq
        return damped_step(jacobian.cpu(), residuals.cpu(), damping).to(jacobian.device)
    rows, columns = jacobian.shape
    diagonal = torch.diag(jacobian.new_full((min(rows, columns),), damping))
    if rows >= columns:
        matrix = torch.cat([jacobian, diagonal])
        residuals = torch.cat([residuals, residuals.new_zeros(columns)])
    else:
        matrix = torch.cat([jacobian, diagonal], 1)
        if torch.version.hip and matrix.is_cuda:  # whose lstsq refuses a wide matrix
            return least_norm(matrix, -residuals)[:columns]
    step: Tensor = torch.linalg.lstsq(matrix, -residuals[:, None], driver="gels").solution
    return step[:columns, 0]


def descend(
    model: Model, unknowns: Tensor, damping: float, least: float, tries: int
) -> Iterator[tuple[Tensor, float]]:
    """Yield `unknowns` and then each improvement, with the root mean square of its residuals.

    `damping` is relative to the Jacobian's norm, and stays above `least`. The descent ends when
    `tries` steps in a row, each damped more, have failed.
    """
    residuals, jacobian_at = model(unknowns)
    size = float(residuals.norm())
    while True:
        yield unknowns, size / len(residuals) ** 0.5
        jacobian = jacobian_at()
        if not 0 < (scale := float(jacobian.norm())) < torch.inf:
            return
        for attempt in range(tries):
            trial = unknowns + damped_step(jacobian, residuals, damping * scale)
            found = model(trial)
            if (new_size := float(found[0].norm())) < size:
                break
            damping *= 2 ** (attempt + 1)
        else:
            return
        unknowns, (residuals, jacobian_at), size = trial, found, new_size
        damping = max(least, damping / 3)
