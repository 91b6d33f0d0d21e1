"""The commands that explain a machine or one model: doctor, profile and tune."""

import argparse
from typing import Any

from stepbench import names
from stepbench.cli import arguments


def _doctor(args: argparse.Namespace) -> int:
    from stepbench import doctor

    print("```", flush=True)
    ok = True
    for line in doctor.examine():
        print(line, flush=True)
        ok &= line.ok
    print("```")
    return int(not ok)


def _given(args: argparse.Namespace, *more: str) -> dict[str, Any]:
    wanted = "model", "mode", "batch", "size", "input", "device", *more
    return {name: value for name in wanted if (value := getattr(args, name)) is not None}


def _profile(args: argparse.Namespace) -> int:
    from stepbench.experiments.profiling import profile
    from stepbench.workloads import cnn

    print(profile(cnn.build, params=_given(args, "precision"), trace=args.trace))
    return 0


def _tune(args: argparse.Namespace) -> int:
    from stepbench.experiments.tuning import tune

    found = tune(**_given(args, "seconds", "compile", "exact"))
    print(found.to_json() if args.json else found)
    return 0


def add(commands: Any) -> None:
    arguments.command(commands, "doctor", _doctor, "check this machine, for a bug report too")
    profile = arguments.command(commands, "profile", _profile, "show what a step is bound by")
    tune = arguments.command(commands, "tune", _tune, "find a model's fastest verified settings")
    for parser in (profile, tune):
        parser.add_argument("model", type=arguments.model, metavar="MODEL", help=arguments.MODEL)
        parser.add_argument("--mode", help=f"{', '.join(names.MODES)} (default: train)")
        parser.add_argument("--batch", type=int, help="(default: 12)")
        parser.add_argument("--size", type=int, help="image side in pixels (default: 224)")
        parser.add_argument("--input", metavar="SHAPE", help=arguments.INPUT)
        parser.add_argument("--device", help="cpu, cuda:N, mps or auto")
    profile.add_argument("--precision", help=f"{', '.join(names.PRECISIONS)} (default: fp32)")
    profile.add_argument(
        "--trace", metavar="FILE", help="write a Chrome trace, for ui.perfetto.dev"
    )
    tune.add_argument(
        "--seconds", type=float, help="the whole budget (default: 180 to infer, 600 to train)"
    )
    tune.add_argument("--compile", action="store_true", help="try torch.compile and CUDA graphs")
    tune.add_argument("--exact", action="store_true", help="try no lower precision")
    tune.add_argument("--json", action="store_true", help="print one JSON object")
