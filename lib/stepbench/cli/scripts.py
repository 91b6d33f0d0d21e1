"""The arguments of the commands for an unmodified training script: watch and ab."""

from collections.abc import Sequence

from stepbench.cli import ab, arguments, watch
from stepbench.cli.arguments import JSON, NewCommand, percentage

TAKE_VALUES = ("--seconds", "--timeout", "--workers", "--mode", "--revision")


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split what follows `watch` into its own options and the script's command line."""
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] not in ("-m", "--"):
        at += 1 + (words[at] in TAKE_VALUES)
    return list(words[:at]), list(words[at + (words[at : at + 1] == ["--"]) :])


def add(command: NewCommand) -> None:
    watching = command(
        "watch", watch.run, "show how long a script's epoch takes, and where the time goes"
    )
    watching.usage = "%(prog)s [options] [torchrun ...] (SCRIPT | -m MODULE) [its arguments]"
    watching.epilog = "These options go before the script. All that follows it is passed on."
    watching.option("--workers", int, "start that many ranks, as torchrun would")
    watching.option("--revision", str, "a git commit to run, in place of the working tree")
    watching.switch("--json", JSON)

    comparing = command("ab", ab.run, "compare two command lines, or two git revisions")
    comparing.add_argument(
        "lines", nargs="+", metavar='"SCRIPT ARGUMENTS"', help="the baseline first"
    )
    both = "the baseline's and the candidate's; a dot, or no second one, is the working tree"
    comparing.add_argument("--revisions", nargs="+", metavar="REVISION", help=both)
    comparing.option("--steps", int, "how far the verdict must reach (default: about 120)")
    gate = "exit with 1 on a larger slowdown or different results, and with 3 if that stays open"
    comparing.option("--fail-slower PERCENT", percentage, gate)
    comparing.option(
        "--max-seconds", float, "how long --fail-slower measures on while it is open", 300
    )
    comparing.option("--tolerance", float, "the relative error that the check allows")
    comparing.switch("--no-check", "do not compare the results")
    forms = comparing.add_mutually_exclusive_group()
    forms.add_argument("--markdown", action="store_true", help="print it for a pull request")
    forms.add_argument("--json", action="store_true", help=JSON)

    for parser in (watching, comparing):
        parser.option("--seconds", float, "the budget for timing", 10)
        parser.option("--timeout", float, "seconds allowed for one start and run")
        parser.option("--mode", str, "train or infer, if the script has both loops")
        arguments.add_permissions(parser)
