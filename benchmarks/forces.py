"""The fused AEV and force training, beside TorchANI. Both sides use the same networks."""

import math
import os
from collections.abc import Iterator
from functools import cache, partial

import torch

import stepbench as sb
from common import Result, external, install, measured, study_time
from stepbench import text
from stepbench.timing.clock import Step
from stepbench.workloads.ani import Molecules, aev, features, read_molecules, training


@cache
def pool() -> Molecules:
    install("torchani==2.9.0", "ase", "huggingface_hub")
    file = external("molecules", "timing_pool.npz")
    print(f"| conformers | | {file.name if file.exists() else 'the shipped set'} | |", flush=True)
    return read_molecules(file if file.exists() else None)


def computer(backend: str):
    if backend != "torchani":
        return partial(aev, backend=backend)
    os.environ["TORCHANI_NO_WARN_EXTENSIONS"] = "1"
    import torchani

    return torchani.AEVComputer.like_1x()


def passes(molecules: Molecules, backend: str, threads: int, twice: bool) -> Step:
    torch.set_num_threads(threads)
    compute, batch = computer(backend), training.draw(molecules, 256)
    species, x = torch.tensor(batch.species), torch.tensor(batch.coordinates).float()
    if not twice:
        return lambda: compute(species, x)
    draw = torch.Generator().manual_seed(0)
    g = torch.randn(*species.shape, 384, generator=draw).requires_grad_()
    v = torch.randn(x.shape, generator=draw)

    def step():
        (pulled,) = torch.autograd.grad(
            compute(species, x.requires_grad_()), x, g, create_graph=True
        )
        return pulled, *torch.autograd.grad(pulled, (g, x), v)

    return step


def train(molecules: Molecules, backend: str, threads: int, batch: int = 256, **options) -> Step:
    torch.set_num_threads(threads)
    if backend == "torchani":
        compute = computer(backend)

        def backend(species, x):
            order, padding, counts = features.sort_atoms(species)
            rows = compute(species, x).flatten(0, 1).index_select(0, order[padding:])
            return rows, order[padding:] // species.shape[1], counts

    return training.step(molecules, backend, batch=batch, device="cpu", **options)


def against_torchani(
    what: str, least: float, build, backend="fused", **options
) -> Iterator[Result]:
    for threads in (1, 2):
        sides = (partial(build, pool(), name, threads, **options) for name in ("torchani", backend))
        result = sb.compare(*sides, seconds=12, progress=False)
        target = f"at least {least:g}x" if threads == 1 else "reported"
        met = bool(result.same_results) and (threads == 2 or result.speedup >= least)
        yield Result(f"{what}, {text.count(threads, 'thread')}", target, measured(result), met)


def kernels() -> Iterator[Result]:
    yield from against_torchani("AEV forward", 8, passes, twice=False)
    yield from against_torchani("AEV forward, backward, double backward", 5, passes, twice=True)


def reference() -> Iterator[Result]:
    """At most 1.25x TorchANI's time is at least 0.8x its speed."""
    yield from against_torchani("reference AEV forward", 0.8, passes, "reference", twice=False)
    yield from against_torchani("reference, all passes", 0.8, passes, "reference", twice=True)


def steps() -> Iterator[Result]:
    yield from against_torchani("energy step", 3, train, target="energy")
    yield from against_torchani("energy + force step, plain `backward()`", 4, train)
    yield from against_torchani("the same with `inputs=`", 2.4, train, backward="inputs")


def cluster(atoms: int) -> Step:
    """One cube of atoms on a shaken lattice, at water's density of 0.1 atoms in a Å³."""
    torch.set_num_threads(1)
    draw, side = torch.Generator().manual_seed(0), math.ceil(atoms ** (1 / 3) - 1e-9)
    lattice = 10 ** (1 / 3) * torch.cartesian_prod(*[torch.arange(side)] * 3)[:atoms]
    x = (lattice + 0.25 * torch.randn(atoms, 3, generator=draw))[
        torch.randperm(atoms, generator=draw)
    ]
    species = torch.randint(4, (1, atoms), generator=draw)
    return lambda: aev(species, x[None])


def clusters() -> Iterator[Result]:
    sides = (partial(cluster, atoms) for atoms in (10_000, 1000))
    result = sb.compare(*sides, seconds=8, check=False, progress=False)
    what = "fused AEV, time for 10,000 atoms over 1,000 at the same density"
    yield Result(
        what, "at most 15x", measured(result).partition("; unchecked")[0], result.speedup <= 15
    )


def memory() -> Iterator[Result]:
    for backward in training.BACKWARDS:
        theirs, ours = (
            sb.measure(partial(train, pool(), name, 1, 2560, backward=backward), 1).peak_memory
            for name in ("torchani", "fused")
        )
        words = f"{ours / theirs:.2f}: {text.memory(ours)} against {text.memory(theirs)}"
        what = f"memory growth at batch 2560 over TorchANI's, {backward} backward"
        judged = backward == "plain"
        yield Result(
            what, "at most 1/3" if judged else "reported", words, not judged or 3 * ours <= theirs
        )

    sides = (partial(train, pool(), "fused", 1, batch) for batch in (2560, 256))
    result = sb.compare(*sides, seconds=20, check=False, progress=False)
    for name, change in (("time", result.step), ("memory", result.memory)):
        words = f"{text.ratio(change.ratio)} ({text.span(change.interval)})"
        yield Result(f"{name} at 10x the batch", "at most 12x", words, change.ratio <= 12)


BENCHMARKS = {
    "aev": kernels,
    "aev-cluster": clusters,
    "aev-reference": reference,
    "ani-steps": steps,
    "ani-memory": memory,
    "ani-study": lambda: [study_time("ani", 2.5)],
}
