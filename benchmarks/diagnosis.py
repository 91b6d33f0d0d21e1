"""`sb.profile`: planted faults, how much of a step it accounts for, and large traces."""

import gzip
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import nn

import stepbench as sb
from common import Result, Verdict, external
from stepbench import text

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Smooth(nn.Module):
    """A slow layer: it sorts its input a few times, for nothing."""

    def forward(self, x):
        return x + 0 * sum(x.detach().flatten()[:150_000].sort().values[0] for _ in range(3))


def cnn(extra):
    layers = []
    for before, after in [(3, 32), (32, 64), (64, 64), (64, 128)]:
        layers += [nn.Conv2d(before, after, 3, 1 + (after == 128), 1), nn.BatchNorm2d(after)]
        layers += [nn.ReLU()]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 100)
    model = nn.Sequential(*layers[:3], extra, *layers[3:], *head)
    return model, torch.randn(16, 3, 32, 32), torch.randint(100, (16,))


def transformer(extra):
    blocks = [nn.TransformerEncoderLayer(192, 4, 768, 0.0, batch_first=True) for _ in range(3)]
    head = nn.Linear(192, 500), nn.Flatten(0, 1)
    model = nn.Sequential(nn.Embedding(500, 192), blocks[0], extra, *blocks[1:], *head)
    return model, torch.randint(500, (8, 128)), torch.randint(500, (8 * 128,))


def build(network, fault=None):
    model, x, y = (e.to(DEVICE) for e in network(Smooth() if fault == "layer" else nn.Identity()))
    optimizer, kept = torch.optim.SGD(model.parameters(), 1e-3), []

    def step():
        optimizer.zero_grad()
        with sb.phase("forward"):
            output = model(x)
            loss = nn.functional.cross_entropy(output, y)
            if fault == "line":
                kept[:] = [sum(n * n for n in range(600_000))]
        with sb.phase("backward"):
            loss.backward()
        if fault == "sync":
            kept[:] = [each.grad.norm().item() for each in model.parameters()]
        if fault == "leak":
            kept.append(output.detach())
        optimizer.step()

    return step


# What the first finding must say.
NAMED = {"layer": "(Smooth)", "line": "range(600_000)", "sync": "norm().item()", "leak": "grows"}


def planted() -> Iterator[Result]:
    for network in (cnn, transformer):
        for fault in (None, *NAMED):
            found = sb.profile(partial(build, network, fault))
            first = next(iter(found.findings), "")
            met = NAMED[fault] in first if fault else not first
            target = "named first" if fault else "no finding"
            yield Result(f"{network.__name__}, {fault or 'healthy'}", target, first or "none", met)


def accounted() -> Iterator[Result]:
    """Named layers and lines against the phases of `measure`, which runs in other processes."""
    for network in (cnn, transformer):
        shares, overheads = [], []
        for _ in range(5):
            phases = sb.measure(partial(build, network)).loop_phases
            found = sb.profile(partial(build, network))
            rows = found.layers[~found.layers.layer.str.startswith("(")]
            passes = (phases["forward"] + phases["backward"]) / sum(phases.values())
            shares.append((rows.forward_s + rows.backward_s).sum() / found.step_s / passes)
            overheads.append(found.overhead)
        words = f"{min(shares):.1%} to {max(shares):.1%}; overhead {sorted(overheads)[2]:+.0%}"
        what = f"{network.__name__}: layers and lines against the two passes"
        yield Result(what, "at least 90%", words, min(shares) >= 0.9)


def known_line() -> Iterator[Result]:
    """A Python loop is what the tracer slows the most, so this is the hardest case for scaling."""
    times, step = [], build(cnn)
    for _ in range(20):
        step()  # torch's threads spin for a while after it, which slows the line.
        start = time.perf_counter()
        sum(n * n for n in range(600_000))
        times.append(time.perf_counter() - start)
    rows = sb.profile(partial(build, cnn, "line")).layers
    said, true = rows[rows.code.str.contains("600_000")].total_s.sum(), sum(times) / len(times)
    words = f"{text.seconds(said)} against {text.seconds(true)}"
    yield Result(
        "a Python line, against a stopwatch", "within 25%", words, abs(said / true - 1) < 0.25
    )


def _repeated(source: Path, path: Path, megabytes: int) -> None:
    """Write a real trace's events again and again, with later times and new numbers."""
    events = json.loads(gzip.decompress(source.read_bytes()))["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    length = max(e["ts"] + e["dur"] for e in spans) - min(e["ts"] for e in spans)
    with path.open("w") as file:
        file.write('{"traceEvents": [')
        while file.tell() < megabytes * 1e6:
            for event in events:
                event["ts"] = event.get("ts", 0) + length
                for name in event.get("args", {}).keys() & {"correlation", "Sequence number"}:
                    event["args"][name] += 10**7
            file.write(json.dumps(events)[1:-1] + ",")
        file.write("{}]}")


def large() -> Iterator[Result]:
    source = external("traces", "HolisticTraceAnalysis", "v100-resnet.json.gz")
    code = (
        "import resource, sys, stepbench as sb; str(sb.profile(sys.argv[1]));"
        "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)"
    )
    costs = []
    for megabytes in (200, 800) if source.exists() else ():
        with tempfile.TemporaryDirectory() as folder:
            _repeated(source, path := Path(folder, "trace.json"), megabytes)
            start = time.perf_counter()
            memory = int(subprocess.check_output([sys.executable, "-c", code, path]))
            costs.append((path.stat().st_size, time.perf_counter() - start, memory))
    if not costs:
        lack = "it needs STEPBENCH_EXTERNAL_DATA"
        yield Result("a 200 MB trace", "under 15 s", lack, Verdict.NOT_MEASURED)
        return
    (size, seconds, memory), (times, slower, larger) = (
        costs[0],
        (b / a for a, b in zip(*costs, strict=True)),
    )
    words = f"{seconds:.1f} s and {text.memory(memory)} for {size / 1e6:.0f} MB"
    yield Result("a 200 MB trace", "under 15 s", words, seconds < 15)
    words = f"{slower:.1f}x the time and {larger:.1f}x the memory"
    yield Result(f"one {times:.1f}x as large", "linear", words, max(slower, larger) < 1.25 * times)


BENCHMARKS = {"profile-faults": planted, "profile-accounted": accounted}
BENCHMARKS |= {"profile-line": known_line, "profile-trace": large}
