"""What the commands' parsers share."""

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

Action = Callable[[argparse.Namespace], int]


def command(commands: Any, name: str, action: Action, summary: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=summary, allow_abbrev=False
    )
    parser.set_defaults(action=action)
    return parser


def path(value: str) -> Path:
    return Path(value).expanduser()


def complain(lines: list[str]) -> int:
    """Print them to stderr. Returns the exit status of a command that failed for these reasons."""
    for line in lines:
        print(f"stepbench: {line}", file=sys.stderr)
    return int(bool(lines))


def words(value: str) -> list[str]:
    if not (found := re.findall(r"[^,\s]+", value)):
        raise argparse.ArgumentTypeError("give at least one value")
    return found


def numbers(value: str) -> list[int]:
    try:
        return [int(word) for word in words(value)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{value!r} is not a list of whole numbers") from None


def settings(value: str) -> dict[str, Any]:
    truths = {"yes": True, "true": True, "no": False, "false": False}
    pairs = [word.partition("=") for word in words(value)]
    if not all(name and given for name, _, given in pairs):
        raise argparse.ArgumentTypeError(f"{value!r} is not a list of name=value")
    return {n: int(v) if v.isdecimal() else truths.get(v.lower(), v) for n, _, v in pairs}
