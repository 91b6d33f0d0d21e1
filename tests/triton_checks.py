"""Run by test_ani_triton.py in a process of its own: Triton picks its interpreter at import."""

import sys

import torch
import triton

from stepbench.workloads.ani import definition as d
from stepbench.workloads.ani import features, fused, gpu


def interpret():
    from stepbench import InputError

    gpu.BLOCK = 4  # The interpreter is slow, so few atoms must fill several blocks.
    for dtype in (torch.float32, torch.float64):
        fused.self_check(gpu.run, torch.device("cpu"), dtype, (3, 2, 1))

    # The packed rows that training uses, over several molecules with padding that holds NaN.
    fused.kernel_for = lambda device, dtype: gpu.run
    torch.manual_seed(0)
    species = torch.tensor([[-1, 3, 0, -1, 1], [-1, -1, 2, -1, -1], [0, 1, 1, 0, -1]])
    x = 2.5 * torch.rand(3, 5, 3, dtype=torch.float64)
    x[2, :4] = torch.tensor([[0.0, 0, 0], [0, 0, 1.1], [0, 0, 2.3], [0, 0, 30]])
    x[species < 0] = torch.nan
    found = []
    for backend in ("reference", "fused"):
        x = x.detach().requires_grad_()
        rows = features.by_element(species, x, backend)[0]
        (pulled,) = torch.autograd.grad(rows.sin().sum(), x, create_graph=True)
        found.append([rows, pulled, *torch.autograd.grad(pulled.square().sum(), x)])
    torch.testing.assert_close(*found, atol=1e-10, rtol=0)
    try:
        features.aev([[0, 1]], torch.ones(1, 2, 3))
    except InputError as error:
        print(error)


def build():
    from triton.backends.compiler import GPUTarget

    for capability, real in ((80, "*fp32"), (90, "*fp32"), (80, "*fp64"), (90, "*fp64")):
        types = [real, "*i64", "*i64", real, real, real, real, "*i32", "i32"]
        signature = dict(zip(gpu.kernel.arg_names, types + ["constexpr"] * 2, strict=True))
        for which in (d.FORWARD, d.PULL, d.PUSH, d.CURVE):
            constants = {"WHICH": which, "BLOCK": gpu.BLOCK}
            source = triton.compiler.ASTSource(gpu.kernel, signature, constants)
            target = GPUTarget("cuda", capability, 32)
            code = triton.compile(source, target, {"num_warps": gpu.WARPS}).asm
            assert f"sm_{capability}" in code["ptx"]
            # A constant that passed through float32 would cost float64 half its digits.
            assert real == "*fp32" or "f32" not in code["ttir"]
            print(capability, real, which, len(code["cubin"]))


if __name__ == "__main__":
    {"interpret": interpret, "build": build}[sys.argv[1]]()
