"""The commands that explain a machine or a step: doctor and profile."""

import argparse
from typing import Any

from stepbench import names
from stepbench.cli import arguments


def _doctor(args: argparse.Namespace) -> int:
    from stepbench import doctor

    print("```", flush=True)
    sound = True
    for line in doctor.examine():
        print(line, flush=True)
        sound &= line.sound
    print("```")
    return int(not sound)


def _profile(args: argparse.Namespace) -> int:
    from stepbench.profiles import profile
    from stepbench.workloads import cnn

    given = {n: getattr(args, n) for n in ("model", "mode", "precision", "batch", "size", "device")}
    params = {name: value for name, value in given.items() if value is not None}
    print(profile(cnn.build, params=params, trace=args.trace))
    return 0


def add(commands: Any) -> None:
    arguments.command(commands, "doctor", _doctor, "check this machine, for a bug report too")
    profile = arguments.command(commands, "profile", _profile, "show what a step is bound by")
    profile.add_argument("model", metavar="MODEL", help="such as resnet50")
    profile.add_argument("--mode", help=f"{', '.join(names.MODES)} (default: train)")
    profile.add_argument("--precision", help=f"{', '.join(names.PRECISIONS)} (default: fp32)")
    profile.add_argument("--batch", type=int, help="(default: 12)")
    profile.add_argument("--size", type=int, help="image side in pixels (default: 224)")
    profile.add_argument("--device", help="cpu, cuda:N, mps or auto")
    profile.add_argument(
        "--trace", metavar="FILE", help="write a Chrome trace, for ui.perfetto.dev"
    )
