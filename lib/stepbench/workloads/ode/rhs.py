"""The user's f(t, u), written for one point, evaluated on many."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepbench.errors import InputError

Function = Callable[[Tensor, Tensor], Any]


def _gist(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()).split('. ')[0]:.160}"


class RightSide:
    """`batched` says whether f runs once under vmap, or once for each point; `note` says why."""

    def __init__(self, f: Function, u0: Tensor, time: float, batched: bool) -> None:
        if not callable(f):
            raise InputError(f"f must be a function f(t, u), not {type(f).__name__}")
        if batched not in (True, False):
            raise InputError(f"ode_batch_eval must be True or False, not {batched!r}")
        self.f, self.batched, self.note = f, batched, ""
        self._mapped = torch.vmap(self._one)
        t, u = u0.new_full((2,), time), u0.expand(2, -1)
        try:
            with torch.no_grad():
                if batched and (obstacle := self._obstacle(t, u)):
                    self.batched = False
                    self.note = (
                        "f cannot be batched, so it is called once for each point, which is slow "
                        f"({obstacle}). To batch it, use torch.where for an if, torch's functions "
                        "for math's or NumPy's, and return a list or torch.stack."
                    )
                if not self.batched and u0.is_cpu:
                    self._one(t[0].clone(), u0.clone())
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"f(t, u) failed at t = {time:g} and u = u0 ({_gist(error)}). It gets t as a "
                f"scalar tensor and u as one of length {len(u0)}, both {u0.dtype} on {u0.device}."
            ) from error
        if not (self.batched or u0.is_cpu):
            why = self.note or "Leave ode_batch_eval at True."
            raise InputError(f'on {u0.device}, f must be batched; or pass device="cpu". {why}')
        if self.note:
            warnings.warn(self.note, stacklevel=3)

    def _obstacle(self, t: Tensor, u: Tensor) -> str | None:
        try:
            self(t, u)
        except InputError:
            raise
        except Exception as error:  # If f fails on one point too, that is what gets reported.
            return _gist(error)
        return None

    def _one(self, t: Tensor, u: Tensor) -> Tensor:
        value = self.f(t, u)
        if isinstance(value, list | tuple):
            parts = [self._tensor(part, u) for part in value]
            if any(part.numel() != 1 for part in parts) or not parts:
                shapes = [tuple(part.shape) for part in parts]
                raise InputError(
                    f"f returned a list of the shapes {shapes}; return one number for each "
                    "equation, and index u as u[0]"
                )
            value = torch.stack([part.reshape(()) if part.ndim else part for part in parts])
        else:  # A copy, since f may fill the same buffer every time.
            value = self._tensor(value, u, copy=not self.batched)
        if value.shape == u.shape:
            return value
        if value.ndim == 0 and len(u) == 1:
            return value[None]
        raise InputError(
            f"f returned the shape {tuple(value.shape)}, where u has {tuple(u.shape)}; return one "
            "number for each equation, for the one point that f is given"
        )

    @staticmethod
    def _tensor(value: Any, u: Tensor, copy: bool = False) -> Tensor:
        if isinstance(value, int | float):
            return torch.full((), value, dtype=u.dtype, device=u.device)
        if not isinstance(value, Tensor) and hasattr(value, "__array__"):
            value = torch.as_tensor(value)
        if not isinstance(value, Tensor) or value.is_complex():
            kind = getattr(value, "dtype", type(value).__name__)
            raise InputError(f"f must return real numbers, as a tensor or a list, not {kind}")
        return value.to(u.device, u.dtype, copy=copy)

    def _one_or_nan(self, t: Tensor, u: Tensor) -> Tensor:
        try:
            return self._one(t, u)
        except InputError:
            raise
        except (ArithmeticError, ValueError):  # math.sqrt raises where torch.sqrt gives NaN.
            return torch.full_like(u, math.nan)

    def __call__(self, t: Tensor, u: Tensor) -> Tensor:
        """N times and N x D states give N x D rates."""
        t, u = t.clone(), u.clone()  # f may change its arguments.
        if self.batched:
            rates: Tensor = self._mapped(t, u)
            return rates
        return torch.stack(list(map(self._one_or_nan, t.unbind(), u.unbind())))

    def jacobians(self, t: Tensor, u: Tensor, rates: Tensor, span: float) -> Tensor:
        """∂f/∂u at each point, by differences: autograd misses what passes through `math`."""
        size, finfo = u.shape[1], torch.finfo(u.dtype)
        scale = u.abs().amax(0) + abs(span) * rates.abs().median(0).values
        scale = torch.where(scale > 0, scale, scale.max().clamp(min=1e-6))
        # The step suits an f that rounds to float32 somewhere, too.
        steps = max(1e-5, finfo.eps**0.5) * scale.clamp(min=finfo.tiny**0.5)
        moved = (u[:, None] + torch.diag(steps)).flatten(0, 1)
        changes = self(t.repeat_interleave(size), moved).view(-1, size, size) - rates[:, None]
        return changes.mT / steps

    def hides_gradient(self, t: Tensor, u: Tensor, span: float) -> bool:
        """Whether autograd's ∂f/∂u is wrong here, as after `math.sin` or `torch.tensor([...])`."""
        given = u.detach().requires_grad_()
        with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
            try:
                rates = self(t, given)
                totals = rates.sum(0) + 0 * given.sum()
                rows = [torch.autograd.grad(each, given, retain_graph=True)[0] for each in totals]
            except RuntimeError:  # NumPy refuses such a tensor.
                return True
        differences = self.jacobians(t, u, rates.detach(), span)
        gaps = (torch.stack(rows, 1) - differences).abs()
        share = min(0.5, max(2e-3, 30 * torch.finfo(u.dtype).eps ** 0.5))
        return bool((gaps > share * differences.abs().amax((0, 2), keepdim=True)).any())

    def differenced(self, t: Tensor, u: Tensor, span: float) -> Tensor:
        """The rates, with a gradient that comes from `jacobians`."""
        rates = self(t, fixed := u.detach())
        by_state = self.jacobians(t, fixed, rates.detach(), span).detach()
        return rates + (by_state @ (u - fixed)[..., None])[..., 0]
