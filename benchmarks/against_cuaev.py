"""The AEV's passes and the whole force step, against TorchANI's CUDA extension cuAEV.

Without cuAEV the rows hold our kernel against the reference in plain PyTorch. That still shows its
values and its times, and says nothing on the targets. forces.py has TorchANI's PyTorch path.
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch
from torch import Tensor

import stopwatch
from common import Result, Row, Verdict, pick, setting
from figures import Figure, on_an_h100
from stepbench import text
from stepbench.workloads.ani import aev, features, read_molecules, training

PASSES = "the AEV's passes against cuAEV", "at least as fast, with the same values"
STEP = "the force step against cuAEV, with the same networks", "at least 2x"
MAX_ERROR = 1e-3  # of a result's norm; cuAEV is compiled with fast, less exact functions
SPACING = 2.15  # Å between the atoms of the cluster, which gives it the density of water

Computer = Callable[[Tensor, Tensor], Tensor]
Times = dict[str, list[float]]


def lacks_cuaev() -> str:
    if setting().device == "cpu":
        return "cuAEV needs a GPU; add DEVICES=cuda"
    remedy = "run `ani build-extensions`, which needs nvcc"
    if not find_spec("torchani"):
        return f"it needs TorchANI; install torchani 2.9, and then {remedy}"
    os.environ["TORCHANI_NO_WARN_EXTENSIONS"] = "1"
    try:
        from torchani import AEVComputer, csrc  # noqa: F401
    except Exception as error:
        return f"TorchANI cannot be imported ({error}); install what it needs"
    return "" if csrc.CUAEV_IS_INSTALLED else f"cuAEV is not built; {remedy}"


def _computer(peer: str) -> Computer:
    if peer != "cuAEV":
        return partial(aev, backend="reference")
    from torchani import AEVComputer

    return AEVComputer.like_1x(strategy="cuaev").to(setting().device)


def _batch_size() -> int:
    return pick(2560, 256, 4)


def _batch() -> tuple[str, Tensor, Tensor]:
    drawn = training.draw(read_molecules(), _batch_size())
    species, x = torch.tensor(drawn.species).long(), torch.tensor(drawn.coordinates).float()
    return f"at batch {len(x):,}", species, x


def _cluster() -> tuple[str, Tensor, Tensor]:
    atoms = pick(10_000, 1000, 20)
    side = torch.arange(int(atoms ** (1 / 3)) + 1)
    grid = SPACING * torch.cartesian_prod(side, side, side)[None, :atoms]
    x = grid + torch.rand_like(grid) - 0.5
    return f"on one cluster of {atoms:,} atoms", torch.randint(4, (1, atoms)), x


def _passes(compute: Computer, species: Tensor, x: Tensor, g: Tensor, v: Tensor) -> list[Tensor]:
    """Run the three passes of force training. cuAEV's last gives no derivative for `x`."""
    x, g = x.detach().requires_grad_(), g.detach().requires_grad_()
    values = compute(species, x)
    (pulled,) = torch.autograd.grad(values, x, g, create_graph=True)
    return [values.detach(), pulled.detach(), *torch.autograd.grad(pulled, g, v)]


def _in_turns(steps: dict[str, Any]) -> Times:
    return stopwatch.in_turns(steps, pick(0.05, 0.2, 0), pick(10, 10, 2))


def _worst_error(ours: list[Tensor], theirs: list[Tensor]) -> float:
    """Return the largest relative error, which is NaN if any result holds one."""
    errors = [(a - b).norm() / b.norm() for a, b in zip(ours, theirs, strict=True)]
    return float(torch.stack(errors).max())


def _time_passes(atoms: Callable[[], Any], peer: str) -> tuple[str, float, dict[str, Times]]:
    where, species, x = atoms()
    g, v = torch.randn(*species.shape, 384), torch.randn_like(x)
    species, x, g, v = (each.to(setting().device) for each in (species, x, g, v))
    sides = {"ours": partial(aev, backend="fused"), "theirs": _computer(peer)}
    once = {side: partial(compute, species, x) for side, compute in sides.items()}
    thrice = {side: partial(_passes, compute, species, x, g, v) for side, compute in sides.items()}
    error = _worst_error(thrice["ours"](), thrice["theirs"]())
    return where, error, {"forward pass": _in_turns(once), "three passes": _in_turns(thrice)}


def _by_element(compute: Computer, species: Tensor, x: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    order, padding, counts = features.sort_atoms(species)
    real = order[padding:]
    return compute(species, x).flatten(0, 1).index_select(0, real), real // species.shape[1], counts


def _time_steps(peer: str, graph: bool) -> tuple[float, Times]:
    """The error is the worst of the first losses and of the layers' gradients."""
    molecules, device = read_molecules(), setting().device
    theirs = partial(_by_element, _computer(peer))
    options = {"backward": "inputs", "batch": _batch_size(), "device": device}
    ours = {"graph": True} if graph else {}
    steps = {}
    for side, backend, more in (("ours", "fused", ours), ("theirs", theirs, {})):
        torch.manual_seed(0)
        steps[side] = training.step(molecules, backend, **options, **more)
    errors = [_worst_error(*([step() for _ in range(3)] for step in steps.values()))]
    errors += training.gradient_gaps(molecules, device, "fused", theirs).values()
    return float(torch.tensor(errors).max()), _in_turns(steps)


def _values(what: str, peer: str, error: float) -> Result:
    what = f"{what}: its error against {peer}"
    return Result(what, f"under {MAX_ERROR:g}", f"{error:.1e}", error < MAX_ERROR)


def speed(what: str, peer: str, times: Times, least: float, error: float) -> Result:
    """A speed meets its target only against cuAEV, and with the same values."""
    gain = Figure.of_ratios(times["theirs"], times["ours"])
    ours, theirs = (text.seconds(median(times[side])) for side in ("ours", "theirs"))
    words = f"{gain.words(text.ratio)} in one process; {ours} against {theirs}"
    if peer != "cuAEV":
        return Result(f"{what}, against {peer}", "reported", words, Verdict.REPORTED)
    verdict = on_an_h100(gain.within(least)) if error < MAX_ERROR else Verdict.MISSED
    return Result(f"{what}, against {peer}", f"at least {least:g}x", words, verdict)


def _peer(question: tuple[str, str]) -> tuple[str, list[Result]]:
    """Return the peer's name, and the line that says why it is not cuAEV."""
    if lack := lacks_cuaev():
        return "our reference", [Result(*question, lack, Verdict.NOT_MEASURED)]
    return "cuAEV", []


def passes() -> Iterator[Result]:
    peer, lines = _peer(PASSES)
    yield from lines
    for atoms in (_batch, _cluster):
        where, error, timed = stopwatch.in_a_fresh_process(partial(_time_passes, atoms, peer))
        yield _values(f"the AEV {where}", peer, error)
        for name, times in timed.items():
            yield speed(f"the AEV's {name} {where}", peer, times, 1, error)


def force_step() -> Iterator[Result]:
    """The peer's step stays eager, as cuAEV reads counts from the device."""
    peer, lines = _peer(STEP)
    yield from lines
    for graph in [False] if setting().device == "cpu" else [False, True]:
        error, times = stopwatch.in_a_fresh_process(partial(_time_steps, peer, graph))
        what = f"the force step at batch {_batch_size():,}, {'as a graph' if graph else 'eager'}"
        yield _values(what, peer, error)
        yield speed(what, peer, times, 2, error)


BENCHMARKS = {
    "cuaev-passes": Row(passes, *PASSES, 30, lacks=lacks_cuaev, runs_anyway=True),
    "cuaev-step": Row(force_step, *STEP, 25, lacks=lacks_cuaev, runs_anyway=True),
}
