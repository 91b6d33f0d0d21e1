"""The `stepbench` command. Commands import what they need, so that --help is instant."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from stepbench import __version__, names
from stepbench.errors import InputError, StepbenchError, choose


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def _words(value: str) -> list[str]:
    if not (words := re.findall(r"[^,\s]+", value)):
        raise argparse.ArgumentTypeError("give at least one value")
    return words


def _numbers(value: str) -> list[int]:
    try:
        return [int(word) for word in _words(value)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{value!r} is not a list of whole numbers") from None


def _settings(value: str) -> dict[str, Any]:
    truths = {"yes": True, "true": True, "no": False, "false": False}
    pairs = [word.partition("=") for word in _words(value)]
    if not all(name and given for name, _, given in pairs):
        raise argparse.ArgumentTypeError(f"{value!r} is not a list of name=value")
    return {n: int(v) if v.isdecimal() else truths.get(v.lower(), v) for n, _, v in pairs}


def _add_case_options(parser: argparse.ArgumentParser, defaults: dict[str, str]) -> None:
    for flag, kind, meaning in (
        ("mode", _words, ", ".join(names.MODES)),
        ("precision", _words, ", ".join(names.PRECISIONS)),
        ("batch", _numbers, "samples a step"),
        ("size", _numbers, "image side in pixels"),
        ("device", _words, "cpu, cuda:N, mps or auto"),
    ):
        default = defaults.get(flag, "the profile's")
        parser.add_argument(
            f"--{flag}", type=kind, action="extend", help=f"{meaning} (default: {default})"
        )
    parser.add_argument("--seconds", type=float, help="sampling budget for each case")
    parser.add_argument("--timeout", type=float, help="seconds after which a case is given up")
    parser.add_argument("--fresh", action="store_true", help="measure stored cases again")


def _run(args: argparse.Namespace) -> int:
    from stepbench.report import tables
    from stepbench.sweeping import sweep
    from stepbench.text import plain_table
    from stepbench.timing.measurement import SECONDS
    from stepbench.workloads import cnn

    grid = {"model": [name for words in args.models for name in words]}
    grid |= {n: getattr(args, n) for n in ("mode", "precision", "batch", "size", "device")}
    grid = {name: values for name, values in grid.items() if values}
    seconds = SECONDS if args.seconds is None else args.seconds
    frame = sweep(cnn.build, grid, args.out, seconds, args.timeout, fresh=args.fresh)
    shown = tables.cases(frame)
    print(plain_table(shown.itertuples(index=False), list(shown.columns)))
    print(f"\nStored in {args.out}")
    return int(frame.status.isin(["error", "timeout"]).any())


def _report(args: argparse.Namespace) -> int:
    from stepbench.report import building, studies

    options = {"models": args.model, "modes": args.mode, "batch": args.batch, "size": args.size}
    options |= {"seconds": args.seconds, "timeout": args.timeout, "mnist": args.mnist}
    options |= {"molecules": args.molecules, "reading": args.reading}
    pages = studies.plan(args.study, args.profile, args.device, args.precision, options)
    out = args.out or Path("reports", f"local-{args.profile}")
    return _finish(out, building.report(out, pages, fresh=args.fresh))


def _render(args: argparse.Namespace) -> int:
    from stepbench.report import building

    return _finish(args.out, building.render(args.out))


def _finish(out: Path, failures: list[str]) -> int:
    for failure in failures:
        print(f"stepbench: {failure}", file=sys.stderr)
    if (out / "index.html").exists():
        print(out / "index.html")
    return int(bool(failures))


def _validate(args: argparse.Namespace) -> int:
    from stepbench.report.validation import validate

    return int(not validate(args.out))


def _parser() -> tuple[_Parser, dict[str, Any]]:
    parser = _Parser(
        prog="stepbench", description="Where does a PyTorch training step spend its time?"
    )
    parser.add_argument("--version", action="version", version=f"stepbench {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, action: Any, summary: str, out: str | None, out_help: str) -> Any:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(action=action)
        sub.add_argument(
            "--out", type=lambda p: Path(p).expanduser(), default=out, metavar="DIR", help=out_help
        )
        return sub

    lists = "Lists take commas or spaces: --batch 1,12."
    run = command(
        "run",
        _run,
        "measure torchvision models and print a table",
        "reports/local-run",
        "where cases are stored (default: %(default)s)",
    )
    run.epilog = lists
    run.add_argument("models", nargs="+", type=_words, metavar="MODEL", help="such as resnet50")
    _add_case_options(
        run,
        {"mode": "train", "precision": "fp32", "batch": "12", "size": "224", "device": "the best"},
    )

    report = command(
        "report",
        _report,
        "run the studies and build an HTML report",
        None,
        "the run's folder (default: reports/local-PROFILE)",
    )
    report.epilog = lists
    report.add_argument(
        "--study", type=_words, action="extend", help="studies to run (default: all)"
    )
    report.add_argument("--profile", default="quick", help="smoke, quick (the default) or full")
    report.add_argument(
        "--model", type=_words, action="extend", help="models (default: the profile's)"
    )
    report.add_argument(
        "--mnist", help="sample, download or a folder of IDX files (default: the profile's)"
    )
    report.add_argument(
        "--molecules", help="an HDF5, extended XYZ or npz file (default: the shipped set)"
    )
    report.add_argument(
        "--reading", type=_settings, help='how to read it: "energy_unit=kcal/mol gradients=yes"'
    )
    _add_case_options(report, {"device": "the best"})

    command(
        "render",
        _render,
        "rebuild a run's report from its stored results",
        "reports/local-quick",
        "the run's folder (default: %(default)s)",
    )
    command(
        "validate",
        _validate,
        "replay reports under strict nbval",
        "reports",
        "a run, or a folder of runs (default: %(default)s)",
    )
    return parser, commands.choices


def _dispatch(argv: Sequence[str]) -> int:
    parser, commands = _parser()
    if argv and not argv[0].startswith("-"):
        choose("command", argv[0], commands)
        flags = re.findall(r"--[a-z-]+", commands[argv[0]].format_help())
        for word in argv[1:]:
            if word.startswith("--") and word != "--":
                choose("option", word.partition("=")[0], dict.fromkeys(flags))
    args = parser.parse_args(argv)
    if "action" not in args:
        parser.print_help()
        return 0
    return int(args.action(args))


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except StepbenchError as error:
        print(f"stepbench: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:
        print(f"stepbench: {error}; what was stored is intact", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(
            "\nstepbench: interrupted. Finished cases are stored; run again to resume.",
            file=sys.stderr,
        )
        return 130
