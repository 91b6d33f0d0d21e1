"""`stepbench ab`: two command lines or revisions, compared."""

import argparse
from typing import Any

import stepbench as sb
from stepbench import masking, text
from stepbench.cli import arguments
from stepbench.cli.arguments import complain
from stepbench.errors import InputError, StepbenchError

WORKING_TREE = "."
SHOWN_CAUSES = 3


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


def run(args: argparse.Namespace) -> int:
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
