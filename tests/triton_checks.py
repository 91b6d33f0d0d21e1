"""Run by test_ani_triton.py in a process of its own: Triton picks its interpreter at import."""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import triton

from stepbench import InputError
from stepbench.workloads.ani import definition as d
from stepbench.workloads.ani import features, fused, gpu, gpu_kernel

fused.kernel_for = lambda device, dtype: gpu.kernel
torch.manual_seed(0)


def passes(species, x, g, v, backend):
    x, g = x.clone().requires_grad_(), g.clone().requires_grad_()
    value = (
        features.by_element(species, x, backend)[0]
        if g.ndim == 2
        else features.aev(species, x, backend)
    )
    (pulled,) = torch.autograd.grad(value, x, g, create_graph=True)
    return value, pulled, *torch.autograd.grad(pulled, (g, x), v)


def compare(species, x, packed=False):
    """Hold all four passes against the reference's in float64."""
    rows = (int((species >= 0).sum()),) if packed else species.shape
    given = x, torch.randn(*rows, d.FEATURES).to(x), torch.randn_like(x)
    expected = passes(species, *(each.double() for each in given), "reference")
    share = 1e-12 if x.dtype == torch.float64 else 2e-5
    for ours, right in zip(passes(species, *given, "fused"), expected, strict=True):
        torch.testing.assert_close(
            ours.double(), right, atol=share * right.abs().max().item(), rtol=0
        )


def small():
    """Every pair of elements, padding that holds NaN or sits on an atom, and atoms on a line."""
    species = torch.tensor(
        [[0, 1, 2, 3, 3, 2, 1, 0], [-1, 2, *[-1] * 6], [0, 1, 1, 0, -1, 2, -1, -1]]
    )
    x = 3 * torch.rand(3, 8, 3, dtype=torch.float64)
    x[2, :6, :2], x[2, :6, 2] = 0, torch.tensor([0, 1.1, 2.3, 30, 0, 5])
    x[1, 2:] = torch.nan
    return species, x


def interpret():
    species, x = small()
    counts = [int((species == kind).sum()) for kind in range(4)]
    compare(features.prepared(species, counts), x, packed=True)
    assert features.aev(species[:0], x[:0]).shape == (0, 8, d.FEATURES)


def refuse():
    for species, place, words in (
        (1, [0, 0, 5e-5], "atoms 0 and 2 of molecule 0 coincide"),
        (1, [0, torch.inf, 0], "atom 2 of molecule 0 has a NaN"),
        (1, [torch.nan, 0, 0], "atom 2 of molecule 0 has a NaN"),
        (4, [1, 0, 0], "species 4"),
        (-2, [1, 0, 0], "species -2"),
    ):
        with pytest.raises(InputError, match=words):
            features.aev([[0, -1, species]], torch.tensor([[[0.0, 0, 0], [0, 0, 0], place]]))


def lists():
    """The lists hold just the neighbours, though there are more than the usual room."""
    gpu.WARP = 512  # The interpreter's time goes by programs and turns, and not by threads.
    species, x = torch.randint(-1, 4, (2, 200)), 9 * torch.rand(2, 200, 3, dtype=torch.float64)
    species[1, :150], x[1, :150] = 2, x[1, :150] / 3
    searches, search = [], gpu._search
    gpu._search = lambda *args: searches.append(search(*args)) or searches[-1]
    gpu.kernel(species, species, x, False)
    assert [flags.tolist() for *_, flags in searches] == [[0, 1], [0, 0]]
    found, lengths = searches[1][0].numpy(), searches[1][1].view(4, -1).numpy()
    assert (lengths % 2**16).max() > gpu.USUAL_ROOM
    apart = torch.cdist(x, x).numpy() + 9 * np.eye(200) + 9 * (species < 0).numpy()[..., None]
    for kind, molecule, atom in np.ndindex(4, 2, 200):
        r = np.where(species[molecule] == kind, apart[molecule, atom], 9)
        far, near = divmod(lengths[kind, 200 * molecule + atom], 2**16)
        own = found[:, kind, 200 * molecule + atom]
        assert sorted(own[:near]) == list(np.flatnonzero(r < 3.5))
        assert sorted(own[::-1][:far]) == list(np.flatnonzero((r >= 3.5) & (r < 5.2)))


def work():
    """Atoms that are nobody's neighbours add no turn to a pass."""
    gpu.WARP, calls = 128, Counter()

    def counted(name, function, *args):
        calls[name] += 1
        return function(*args)

    parts = {n: partial(counted, n, getattr(gpu_kernel, n)) for n in ("_angular", "_radial")}
    for strangers in (0, 100):
        x = torch.cat(
            [torch.rand(4, 3), 10.0 * torch.arange(1, strangers + 1)[:, None].expand(-1, 3)]
        )
        calls.clear()
        with patch.multiple(gpu_kernel, **parts):
            features.aev(torch.zeros(1, len(x), dtype=torch.long), x[None])
        assert calls == {"_angular": 3, "_radial": 3}, calls


def thorough():
    """Several programs and chunks in both precisions, and a cluster that overfills its lists."""
    for dtype in (torch.float32, torch.float64):
        fused.self_check(gpu.kernel, torch.device("cpu"), dtype)
    gpu.USUAL_ROOM = 2
    compare(torch.randint(4, (2, 14)), 2.5 * torch.rand(2, 14, 3))


def golden(path):
    file, gpu.WARP = np.load(path), 512
    names = "aev", "vjp", "double_backward_aev", "double_backward_coordinates"
    for dtype, tolerance in ((torch.float64, 1e-10), (torch.float32, 5e-5)):
        given = (
            torch.tensor(file[n]).to(dtype) for n in ("coordinates", "cotangent", "cotangent2")
        )
        for name, ours in zip(names, passes(file["species"], *given, "fused"), strict=True):
            error = (ours.double() - torch.tensor(file[name])).abs().max().item()
            print(dtype, name, f"{error:.1e}")
            assert error < tolerance


def build(capability, real):
    """Print what ptxas says of the search and of each pass."""
    from triton.backends.compiler import GPUTarget

    lists, sizes = ["*i16", "*i32", "*i32"], ["i32"] * 3
    kernels = [(gpu_kernel.search, ["*i64", f"*{real}", *lists, "*i32", "*i32", *sizes], {})]
    types = [*lists, "*i64", *[f"*{real}"] * 4, *sizes]
    kernels += [(gpu_kernel.run_pass, types, {"WHICH": which}) for which in range(4)]
    for kernel, types, constants in kernels:
        constants |= {"BLOCK": gpu.WARP}
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        # A launch finds torch's tensors aligned, and compiles for that.
        aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(types) if "*" in kind}
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        code = triton.compile(source, GPUTarget("cuda", int(capability), 32), {"num_warps": 1}).asm
        target = re.search(r"\.target (sm_\w+)", code["ptx"])[1]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "a.ptx").write_text(code["ptx"])
            command = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={target}", "a.ptx"]
            log = subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)
        local = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
        loops = re.findall(r"^( +)[^\n]*scf\.for(.*?)^\1}", code["ttgir"], re.M | re.S)
        facts = {
            "target": target,
            "registers": int(re.search(r"Used (\d+) registers", log)[1]),
            "local bytes": list(map(int, local)),
            "exchanges in loops": [body.count("convert_layout") for _, body in loops],
            "float32 constants": len(re.findall(r"arith\.constant.*f32", code["ttir"])),
        }
        print(json.dumps(facts))


if __name__ == "__main__":
    for name in sys.argv[1].split(","):
        with patch.dict(vars(gpu)):  # A check may change its sizes.
            globals()[name](*sys.argv[2:])
