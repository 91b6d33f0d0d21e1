"""How far an approximate solution is from the true one, judged from its residual.

The error e of an approximation with the residual r = u' - f(t, u) obeys e' = (∂f/∂u) e + r, as long
as it is small. Integrating that sees what a small residual hides: errors that grow.
"""

import math

import torch
from torch import Tensor


def propagators(t: Tensor, residuals: Tensor, jacobians: Tensor) -> Tensor:
    """For each time after the first, the D x (D + 1) matrix [A, b] with e(t) = A e(t[0]) + b.

    Each step is a matrix exponential, so decay and growth of any speed come out right. It is
    computed on the host in float64, and is NaN if anything given is not finite.
    """
    t, residuals, jacobians = (each.cpu().double() for each in (t, residuals, jacobians))
    rates = torch.cat([jacobians, residuals[..., None]], 2)
    steps = t.diff()[:, None, None] * (rates[1:] + rates[:-1]) / 2
    if not steps.abs().max() < 1e15:
        return torch.full_like(steps, math.nan)
    products: Tensor = torch.linalg.matrix_exp(torch.nn.functional.pad(steps, (0, 0, 0, 1)))
    reach = 1
    while reach < len(products):
        products = torch.cat([products[:reach], products[reach:] @ products[:-reach]])
        reach *= 2
    return products[:, :-1]
