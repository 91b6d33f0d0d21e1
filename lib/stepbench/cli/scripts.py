"""The commands for an unmodified training script: watch and ab."""

import argparse
import math
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import stepbench as sb
from stepbench import masking, places, text
from stepbench.cli import arguments
from stepbench.cli.arguments import JSON, NewCommand, complain, percentage
from stepbench.errors import InputError, MeasurementError, StepbenchError

if TYPE_CHECKING:
    from stepbench.profiling.findings import Finding

WORKING_TREE = "."
SHOWN_CAUSES, SHOWN_RANKS = 3, 8
SHORT_STEP_S = 0.005
SHORT_STEP = (
    "the shares are rough in a step this short, since marks add 0.1 to 0.3 ms to the steps that "
    "give them; the total comes from steps without marks"
)
USUAL_PHASES = ("data", "transfer", "forward", "backward", "optimizer")
TAKE_VALUES = ("--seconds", "--timeout", "--workers", "--mode", "--revision")


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split what follows `watch` into its own options and the script's command line."""
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] not in ("-m", "--"):
        at += 1 + (words[at] in TAKE_VALUES)
    return list(words[:at]), list(words[at + (words[at : at + 1] == ["--"]) :])


def _phase_table(found: "sb.Measurement", ranks: list[dict[str, Any]]) -> str:
    """Of many ranks, it shows those that wait least for the others."""
    from stepbench.results import scripts

    spent = found.loop_phases
    order = dict.fromkeys([*(name for name in USUAL_PHASES if name in spent), *spent])
    rows = [[n, text.seconds(spent[n]), text.percent(spent[n] / found.loop)] for n in order]
    shown = sorted(ranks, key=lambda rank: rank["communication_s"] or 0)[:SHOWN_RANKS]
    shown.sort(key=lambda rank: rank["rank"])
    for row in rows:
        row += [text.seconds(rank["phases"].get(row[0])) for rank in shown]
    if waits := [rank["communication_s"] for rank in ranks if rank["communication_s"]]:
        mean = sum(waits) / len(ranks)
        rows.append(
            [
                "in these, communication that is not hidden",
                text.seconds(mean),
                text.percent(mean / found.loop),
            ]
        )
        rows[-1] += [text.seconds(rank["communication_s"]) for rank in shown]
    header = ["", "mean", "", *(f"rank {rank['rank']}" for rank in shown)] if ranks else []
    table, lines = text.plain_table(rows, header), scripts.line_rows(found.details)
    return f"{table}\n{text.plain_table(lines)}" if lines else table


def _watch(args: argparse.Namespace) -> int:
    from stepbench.processes import parallel
    from stepbench.profiling import running
    from stepbench.profiling.findings import advice
    from stepbench.profiling.profile import findings_for
    from stepbench.progress import note
    from stepbench.results import epochs, scripts
    from stepbench.results.case_stats import loop_time
    from stepbench.results.measurement import token_rows
    from stepbench.scripts import from_command_line
    from stepbench.scripts.guard.policy import can_confine

    words = args.command_line
    line = words[0] if len(words) == 1 and not places.expanded(words[0]).exists() else words
    allowed = arguments.permissions(args)
    script = from_command_line(line, mode=args.mode, revision=args.revision, **allowed)
    safety = "your files stay as they are" if can_confine() else "it is not confined"
    rank, size = parallel.torchrun() or (0, None)
    if not rank:
        note(f"Running {script.__name__}; its output is hidden, and {safety}.")
    workers = size or 1 if args.workers is None else args.workers
    found, profile = running.with_measurement(script, args.seconds, args.timeout, workers)
    if rank:
        return 0
    case, findings = found.details, list["Finding"]()
    cautions = [*found.cautions, SHORT_STEP] if found.loop < SHORT_STEP_S else [*found.cautions]
    if isinstance(profile, MeasurementError):
        cautions.append(f"there are no findings, since profiling failed ({profile.reason[:160]})")
    else:
        findings = findings_for(profile, case)
    ranks = scripts.of_ranks(case, getattr(profile, "files", []))
    tips = masking.fields(advice(case, findings))
    if args.json:
        figures = {"step_s": found.loop, "phases": found.loop_phases, "steps": case["covers"]}
        figures |= {name: getattr(found, name) for name in ("epoch_s", "steps_per_epoch", "run_s")}
        epoch = epochs.time_of(case, "epoch_steps")
        figures |= {"epoch_interval": epoch and epoch.interval, "course": case.get("course")}
        figures |= {"samples": case["items"], "throughput": found.throughput}
        figures |= {"tokens_per_s": found.tokens_per_s, "mfu": found.mfu}
        figures |= {name: case.get(name) for name in ("peak_memory", "lines", "script", "device")}
        slow = [c for c in getattr(profile, "causes", ()) if c["kind"] == "straggler"]
        figures |= {"ranks": ranks, "straggler": slow[0]["count"] if slow else None}
        print(text.as_json(figures | {"cautions": cautions, "findings": findings, "advice": tips}))
        return 0

    _, low, high = loop_time(case) or (0, math.nan, math.nan)
    reach = "over steps {:,} to {:,}".format(*case["covers"])
    if math.isfinite(low):
        reach += f" (95% interval {text.seconds(low)} to {text.seconds(high)} in this process)"
    print(*epochs.opening(case, found.loop), sep="\n")
    print(f"A step takes {text.seconds(found.loop)} {reach}.\n")
    print(_phase_table(found, ranks), end="\n\n")
    rate = "not known, since no batches show the samples in a step"
    if found.throughput:
        rate = f"{text.digits(found.throughput)} samples a second ({case['items']:,.4g} a step"
        rate += " on all ranks" * bool(ranks)
        rate += f", from {case['script']['samples_from']})"
    threads = text.count(case["flags"]["threads"], "thread")
    if ranks:
        machines = f" on {case['machines']} machines" * (case["machines"] > 1)
        threads += f", in each of {len(ranks)} ranks{machines} ({case['parallel']})"
    rows = [
        ("throughput", rate),
        *token_rows(case),
        ("peak memory", f"{text.memory(found.peak_memory)} ({case['memory_kind']})"),
        ("ran on", f"{case['device_name']} ({', '.join(found.devices)}), {threads}"),
        *scripts.rows(case["script"]),
        *(epochs.rows(case["course"]) if "course" in case else ()),
        *(("caution", caution) for caution in cautions),
    ]
    print(text.plain_table(rows))
    if workers == 1 and not args.revision:
        typed = line if isinstance(line, str) else shlex.join(line)
        again = shlex.quote(masking.command_line(typed))
        again += "".join(f" --{name}" for name, given in allowed.items() if given)
        tips.append(f"To try the usual settings and measure each: stepbench tune --script {again}")
    print("\nWhat to try:", *(f"- {tip}" for tip in tips), sep="\n")
    return 0


def _sides(args: argparse.Namespace) -> dict[str, Any]:
    from stepbench.scripts import from_command_line

    lines, revisions = args.lines, args.revisions or []
    if len(lines) > 2 or len(revisions) > 2 or (len(lines) == 1 and not revisions):
        raise InputError(
            'give two command lines, each in quotes, as in ab "train.py" "train.py --amp"; '
            'or one, as in ab "train.py" --revisions main HEAD'
        )
    revisions = [*revisions, WORKING_TREE, WORKING_TREE][:2]
    names = [masking.command_line(lines[0]), masking.command_line(lines[-1])]
    if args.revisions:
        places = ["working tree" if name == WORKING_TREE else name for name in revisions]
        names = places if len(lines) == 1 else list(map("{} at {}".format, names, places))
    if names[0] == names[1] or max(map(len, names)) > 40:
        names = ["A", "B"]
    options = {"mode": args.mode, **arguments.permissions(args)}
    return {
        name: from_command_line(line, revision=None if at == WORKING_TREE else at, **options)
        for name, line, at in zip(names, (lines[0], lines[-1]), revisions, strict=True)
    }


def _explain(found: "sb.Comparison", baseline: Any, candidate: Any, timeout: float | None) -> None:
    """Add the largest causes of a slowdown. The verdict stands if they cannot be found."""
    from stepbench.profiling import differences, running

    try:
        rows = running.why_slower(baseline, candidate, found.step, timeout)
    except StepbenchError as error:
        found.details["notes"].append(
            f"profiling failed, so no cause is known ({str(error)[:160]})"
        )
    else:
        found.causes = [
            dict(zip(differences.HEADER, r, strict=True))
            for r in differences.cells(differences.largest(rows, SHOWN_CAUSES))
        ]


def _ab(args: argparse.Namespace) -> int:
    from stepbench.results import gate

    allowed = None if args.fail_slower is None else args.fail_slower / 100
    (a, baseline), (b, candidate) = (sides := _sides(args)).items()
    options = {"steps": args.steps, "timeout": args.timeout, "tolerance": args.tolerance}
    options |= {"baseline_name": a, "check": not args.no_check}
    options |= {"rule_out": allowed, "max_seconds": args.max_seconds}
    found = sb.compare(baseline, {b: candidate}, args.seconds, **options)[b]
    found.option_form = "--{} {}"
    if found.verdict == found.step.verdict == "slower":
        _explain(found, baseline, candidate, args.timeout)
    legend = [
        f"{name} is {side.__name__}." for name, side in sides.items() if name != side.__name__
    ]
    if baseline.words != candidate.words and baseline.__name__ == candidate.__name__:
        legend.append("They differ in a part that is not shown: a credential or a folder.")
    if args.json:
        fields = (
            "verdict",
            "speedup",
            "interval",
            "same_results",
            "check",
            "steps",
            "cautions",
            "unit",
            "causes",
            "packages",
        )
        times = {"baseline_s": found.step.baseline, "candidate_s": found.step.candidate}
        whole = found.whole.baseline, found.whole.candidate
        times |= zip(
            ("baseline_epoch_s", "candidate_epoch_s"),
            whole if found.unit == "epoch" else (None, None),
            strict=True,
        )
        named = {"baseline": baseline.__name__, "candidate": candidate.__name__}
        print(text.as_json({name: getattr(found, name) for name in fields} | times | named))
    elif args.markdown:
        print(
            found.to_markdown() + "".join(f"- {text.markdown(line)}\n" for line in legend), end=""
        )
    else:
        print(masking.text(repr(found)), *legend, sep="\n")
    outcome, reason = (gate.Outcome.SOUND, None) if allowed is None else gate.judge(found, allowed)
    complain([reason] if reason else [])
    return int(outcome)


def add(command: NewCommand) -> None:
    watch = command(
        "watch", _watch, "show how long a script's epoch takes, and where the time goes"
    )
    watch.usage = "%(prog)s [options] [torchrun ...] (SCRIPT | -m MODULE) [its arguments]"
    watch.epilog = "These options go before the script. All that follows it is passed on."
    watch.option("--workers", int, "start that many ranks, as torchrun would")
    watch.option("--revision", str, "a git commit to run, in place of the working tree")
    watch.switch("--json", JSON)

    ab = command("ab", _ab, "compare two command lines, or two git revisions")
    ab.add_argument("lines", nargs="+", metavar='"SCRIPT ARGUMENTS"', help="the baseline first")
    both = "the baseline's and the candidate's; a dot, or no second one, is the working tree"
    ab.add_argument("--revisions", nargs="+", metavar="REVISION", help=both)
    ab.option("--steps", int, "how far the verdict must reach (default: about 120)")
    gate = "exit with 1 on a larger slowdown or different results, and with 3 if that stays open"
    ab.option("--fail-slower PERCENT", percentage, gate)
    ab.option("--max-seconds", float, "how long --fail-slower measures on while it is open", 300)
    ab.option("--tolerance", float, "the relative error that the check allows")
    ab.switch("--no-check", "do not compare the results")
    forms = ab.add_mutually_exclusive_group()
    forms.add_argument("--markdown", action="store_true", help="print it for a pull request")
    forms.add_argument("--json", action="store_true", help=JSON)

    for parser in (watch, ab):
        parser.option("--seconds", float, "the budget for timing", 10)
        parser.option("--timeout", float, "seconds allowed for one start and run")
        parser.option("--mode", str, "train or infer, if the script has both loops")
        arguments.add_permissions(parser)
