"""`stepbench watch`: one script's epoch, step and findings."""

import argparse
import math
import shlex
from typing import Any

import stepbench as sb
from stepbench import masking, places, text
from stepbench.cli import arguments
from stepbench.errors import MeasurementError

SHOWN_RANKS = 8
SLIVER = 0.05  # of the phase `other`
SHORT_STEP_S = 0.005
SHORT_STEP = (
    "the shares are rough in a step this short, since marks add 0.1 to 0.3 ms to the steps that "
    "give them; the total comes from steps without marks"
)
USUAL_PHASES = ("data", "transfer", "forward", "backward", "optimizer")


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
    table = f"{table}\n{text.plain_table(lines)}" if lines else table
    return "\n".join([table, *_not_found(spent, found.details["script"]["trains"])])


def _not_found(spent: dict[str, float], trains: bool) -> list[str]:
    """Say which of the usual phases may lie in `other`, unless the script marks its own."""
    if not spent.keys() <= {*USUAL_PHASES, "other"}:
        return []
    passes, other = ["forward", "optimizer"] if trains else ["forward"], spent.get("other", 0)
    lost = {
        "Not found, and so part of other": [n for n in ("data", *passes) if n not in spent],
        "Perhaps found only in part, with the rest in other": [
            name for name in passes if spent.get(name, math.inf) < SLIVER * other
        ],
    }
    return [f"{how}: {text.listed(n)}. sb.phase can mark it." for how, n in lost.items() if n]


def run(args: argparse.Namespace) -> int:
    from stepbench.processes import parallel
    from stepbench.profiling import running
    from stepbench.profiling.findings import advice
    from stepbench.profiling.profile import findings_for
    from stepbench.progress import note
    from stepbench.results import case_stats, epochs, scripts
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
    case, findings = found.details, []
    _, low, high = case_stats.loop_time(case) or (0, math.nan, math.nan)
    cautions = case_stats.cautions(case, (low, high)) + [SHORT_STEP] * (found.loop < SHORT_STEP_S)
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

    reach = "over steps {:,} to {:,}".format(*case["covers"])
    if math.isfinite(low):
        reach += f" (95% interval {text.seconds(low)} to {text.seconds(high)} in this process)"
    print(*epochs.opening(case, found.loop), sep="\n")
    print(f"A step takes {text.seconds(found.loop)} {reach}.\n")
    print(_phase_table(found, ranks), end="\n\n")
    rate = "not known, since nothing shows the samples in a step for sure"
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
