"""The `stepbench` command. Commands import what they need, so that --help is instant."""

import argparse
import io
import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence

from stepbench import __version__
from stepbench.cli import diagnosing, measuring, result_files, scripts
from stepbench.cli.arguments import Action, Parser
from stepbench.errors import InputError, StepbenchError, choose


def _parser() -> tuple[Parser, Mapping[str, Parser]]:
    parser = Parser("stepbench", description="Where does a PyTorch training step spend its time?")
    parser.add_argument("--version", action="version", version=f"stepbench {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, action: Action, summary: str) -> Parser:
        new = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        new.set_defaults(action=action)
        return new

    for group in (scripts, measuring, result_files, diagnosing):
        group.add(command)
    return parser, commands.choices


def _dispatch(argv: Sequence[str]) -> int:
    parser, commands = _parser()
    theirs: list[str] = []
    if argv and not argv[0].startswith("-"):
        choose("command", argv[0], commands)
        flags = re.findall(r"--[A-Za-z][\w-]*", commands[argv[0]].format_help())
        if argv[0] == "watch":  # What follows the script's name is the script's.
            own, theirs = scripts.split(argv[1:])
            argv = ["watch", *own]
        for word in argv[1:]:
            if word.startswith("--") and word != "--":
                choose("option", word.partition("=")[0], dict.fromkeys(flags))
    args = parser.parse_args(argv, argparse.Namespace(command_line=theirs))
    if "action" not in args:
        parser.print_help()
        return 0
    return int(args.action(args))


def _leave(number: int, _: object) -> None:
    """End as on Ctrl-C, with every worker stopped and every temporary folder removed."""
    signal.signal(number, signal.SIG_IGN)
    raise SystemExit(128 + number)


def main(argv: Sequence[str] | None = None) -> int:
    if sys.platform == "win32":
        print("stepbench: it needs Linux or macOS; on Windows, run it in WSL", file=sys.stderr)
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="namereplace")  # Not every console can print "±".
    if argv is None:  # This process is the command's own.
        argv = sys.argv[1:]
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup has it ignored.
                signal.signal(number, _leave)
    try:
        return _dispatch(argv)
    except StepbenchError as error:
        print(f"stepbench: {error}", file=sys.stderr)
        if getattr(error, "of_script", False):
            print(*getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        print(f"stepbench: {error}; what was stored is intact", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        stores = argv and argv[0] in ("run", "report")
        resume = " Finished cases are stored; run again to resume." if stores else ""
        print(f"\nstepbench: interrupted.{resume}", file=sys.stderr)
        return 130
