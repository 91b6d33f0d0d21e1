"""The commands for everyone's results: audit, compare, classic and data."""

import argparse
from typing import Any

from stepbench import text
from stepbench.cli.arguments import DEVICE, NewCommand, complain, path, percentage, words
from stepbench.errors import InputError, choose


def _load(
    paths: Any, batch: int | None, only: list[str] | None = None, earlier: bool = False
) -> Any:
    from stepbench.results import loading

    table = loading.quietly(paths, batch, earlier)
    complain(loading.notes(table))
    if earlier and table.empty:
        raise InputError(f"{paths} holds no earlier cases; leave out --earlier, and give A and B")
    for column, _, value in (each.partition("=") for each in only or ()):
        cells = table[choose("column", column, table.columns)].map(str).str.removesuffix(".0")
        table = table[cells == choose(column, value, set(cells) - {"nan", "None"})]
    return table


def _audit(args: argparse.Namespace) -> int:
    from stepbench.results import auditing

    table = _load(args.paths, args.batch)
    found = auditing.audit(table)
    for finding in found.iloc[::-1].itertuples():  # The worst stay on the screen.
        print(
            f"{finding.severity}: {finding.rule}: {auditing.describe(finding)}\n  {finding.message}"
        )
    print(auditing.tally(table, found))
    if unrated := int((table.batch.isna() & (table.workload == "cnn")).sum()):
        print(f"The rates of {text.count(unrated, 'case')} are unchecked; give their --batch.")
    return int(
        args.strict and (any(found.severity == auditing.WRONG) or bool(table.attrs["damaged"]))
    )


def _compare(args: argparse.Namespace) -> int:
    from stepbench.report import tables
    from stepbench.results import difference

    gated = args.fail_slower is not None
    if args.each and not gated:
        raise InputError("give --fail-slower a percentage from 0, such as 10")
    if not (args.second or args.earlier):
        raise InputError("give B too, or --earlier to hold A's cases against those they replaced")
    second = args.second or args.first
    a, b = _load(args.first, args.batch, args.a, args.earlier), _load(second, args.batch, args.b)
    found = difference.difference(a, b)
    first = f"the earlier cases in {args.first}" if args.earlier else args.first
    print(f"A: {first}\nB: {second}\n\n{tables.difference(found)}")
    failures = difference.regressions(found, args.fail_slower, args.each) if gated else []
    if gated and (a.attrs["damaged"] or b.attrs["damaged"]):
        failures.append("a damaged file may hide a regression")
    if found.pairs.empty:
        failures.append("no case could be compared")
    return complain(failures)


def _classic(args: argparse.Namespace) -> int:
    from stepbench.cli import classic

    return classic.run(args)


def _data(args: argparse.Namespace) -> int:
    from stepbench.results import community

    root = args.out or community.folder()
    status = complain(community.fetch(root, args.list))
    print(root)
    return status


def add(command: NewCommand) -> None:
    audit = command("audit", _audit, "find impossible and unusual results")
    audit.add_argument("paths", nargs="+", type=path, metavar="PATH", help="files or folders")
    audit.switch("--strict", "exit with 1 if anything is wrong")

    compare = command("compare", _compare, "compare two sets of results")
    compare.add_argument("first", type=path, metavar="A", help="the baseline")
    compare.add_argument(
        "second", nargs="?", type=path, metavar="B", help="what is held against it"
    )
    compare.switch("--earlier", "take the cases that were replaced in A; B is A by default")
    for side in "ab":
        only = f"take only these of {side.upper()}"
        compare.add_argument(f"--{side}", action="append", metavar="COLUMN=VALUE", help=only)
    gate = "exit with 1 if B's geometric mean is slower by more, or a case broke"
    compare.option("--fail-slower PERCENT", percentage, gate)
    compare.switch("--each", "hold each case to that limit too")
    for parser in (audit, compare):
        parser.option("--batch", int, "for each device, where a file gives none")

    classic = command("classic", _classic, "run as pytorch-gpu-benchmark does")
    for short, long, default, meaning in (
        ("-w", "--WARM_UP", 5, "steps that are not kept"),
        ("-n", "--NUM_TEST", 50, "steps that are kept"),
        ("-b", "--BATCH_SIZE", 12, "images for each GPU"),
        ("-c", "--NUM_CLASSES", 1000, "classes that the labels are drawn from"),
        ("-g", "--NUM_GPU", 1, "GPUs under DataParallel"),
    ):
        classic.add_argument(short, long, type=int, default=default, help=f"{meaning} ({default})")
    classic.add_argument("-f", "--folder", type=path, default="result", help="(result)")
    classic.add_argument("--models", nargs="+", type=words, action="extend", help="(its 32 models)")
    classic.values("--precision", words, "(float,half,double)")
    classic.option("--device", str, DEVICE, "auto")
    classic.option("--timeout", float, "seconds for one case", 3600)

    data = command("data", _data, "fetch the community's published results")
    data.option("--list", path, "the sources (data/community.toml)")
    data.option("--out DIR", path, "(data/community)")
