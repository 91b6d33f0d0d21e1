"""The commands that explain a machine or one model: doctor, profile, predict and tune."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

import stepbench as sb
from stepbench import masking, names, text
from stepbench.cli import arguments
from stepbench.cli.arguments import DEVICE, INPUT, JSON, MODEL, NewCommand, complain, model, path
from stepbench.errors import InputError

OPTIMIZER = "adamw, adam, sgd, momentum, ... (default: adamw for tokens, and else momentum)"


def _doctor(args: argparse.Namespace) -> int:
    from stepbench.cli import doctor

    print("```", flush=True)
    ok = True
    for line in doctor.examine():
        print(line, flush=True)
        ok &= line.ok
    print("```")
    return int(not ok)


def _given(args: argparse.Namespace, *more: str) -> dict[str, Any]:
    wanted = "mode", "batch", "size", "input", "device", *more
    return {name: value for name in wanted if (value := getattr(args, name)) is not None}


def _show(found: "sb.Profile | sb.Tuning", as_json: bool) -> None:
    print(text.as_json(json.loads(found.to_json())) if as_json else masking.text(repr(found)))


def _model_or_trace(value: str) -> str | Path:
    if value.endswith(".py"):
        raise argparse.ArgumentTypeError(
            f"for a script, give --script {value}; for a model, name the function that "
            f"makes it, as in {value}:build"
        )
    if os.path.basename(value) == "config.json":  # of a Hugging Face model
        return value
    is_path = value.endswith((".json", ".gz", os.sep)) or os.path.isabs(value)
    if ":" in value and not value.endswith((".json", ".gz")):
        is_path = False
    return Path(value) if is_path or os.path.exists(value) else model(value)


def _named(args: argparse.Namespace, kinds: str = "a model") -> Any:
    """Return the command's one subject as it was typed: one of these `kinds`, or a script."""
    if (args.script is None) == (args.model is None):
        raise InputError(f'give {kinds}, or a script as in --script "train.py --batch 64"')
    return args.model or args.script


def _script(line: str, args: argparse.Namespace, given: dict[str, Any]) -> Any:
    from stepbench.scripts import from_command_line

    if stray := given.keys() & {"batch", "size", "input", "device", "precision", "optimizer"}:
        raise InputError(f"--{min(stray)} is for a model; put the script's flags in its quotes")
    return from_command_line(line, mode=given.get("mode"), **arguments.permissions(args))


def _subject(named: str | Path, args: argparse.Namespace) -> Any:
    """Return a script, a trace's path or a model's workload."""
    given = _given(args, "precision", "optimizer")
    if args.script is not None:
        return _script(str(named), args, given)
    if not isinstance(named, Path):
        return sb.workload(named, **given)
    if stray := given.keys() | ({"trace"} if args.trace else set()):
        raise InputError(f"--{min(stray)} is for a model, and {named} is read as a trace")
    return named


def _show_difference(new: "sb.Profile", old: "sb.Profile", as_json: bool) -> None:
    from stepbench.profiling import differences

    found, cautions = new.against(old), list(dict.fromkeys(old.cautions + new.cautions))
    if old.device != new.device:
        cautions.append(f"the old step ran on {old.device}, and the new one on {new.device}")
    if as_json:
        print(text.as_json(found.attrs | {"rows": found.to_dict("records"), "cautions": cautions}))
        return
    table = [text.plain_table(differences.cells(found), differences.HEADER)] * bool(len(found))
    notes = (f"Caution: {each}." for each in cautions)
    print(masking.text("\n".join([differences.headline(found), *table, *notes])))


def _profile(args: argparse.Namespace) -> int:
    new, old = _subject(_named(args, "a trace, a model"), args), None
    if args.against is not None:
        try:
            old = _subject(args.against if args.script else _model_or_trace(args.against), args)
        except argparse.ArgumentTypeError as error:
            raise InputError(f"--against: {error}") from None
    found = sb.profile(new, trace=args.trace, timeout=args.timeout)
    if old is None:
        _show(found, args.json)
    else:
        _show_difference(found, sb.profile(old, timeout=args.timeout), args.json)
    return 0


def _price(value: str) -> list[tuple[str, float]]:
    card, _, price = value.rpartition("=")
    if card and re.fullmatch(r"\d+\.?\d*|\.\d+", price):
        return [(card, float(price))]
    raise argparse.ArgumentTypeError(f"{value!r} is no price; write it as in 4090=0.40")


def _predict(args: argparse.Namespace) -> int:
    from stepbench.prediction.predicting import describe
    from stepbench.results import loading

    if len(dict(args.price)) < len(set(args.price)):
        raise InputError("--price gives one card different prices; keep one")
    results = loading.quietly(args.results, args.results_batch) if args.results else None
    complain([] if results is None else loading.notes(results))
    args.device = args.model and "cpu"  # No card of this machine is looked for.
    subject = _subject(_named(args), args)
    found = sb.predict(subject, results, prices=dict(args.price), timeout=args.timeout)
    cards = json.loads(found.to_json(orient="records"))
    fields = {"predicted": cards, **found.attrs}
    print(text.as_json(fields) if args.json else masking.text(describe(found)))
    return 0


def _tune(args: argparse.Namespace) -> int:
    given = _given(args, "seconds", "compile", "exact")
    subject = _named(args)
    if args.script is not None:
        subject = _script(subject, args, given)
        given.pop("mode", None)
    _show(sb.tune(subject, **given), args.json)
    return 0


def add(command: NewCommand) -> None:
    command("doctor", _doctor, "check this machine, for a bug report too")
    profile = command("profile", _profile, "say why a step is slow")
    tune = command("tune", _tune, "find a model's or a script's fastest verified settings")
    predict = command("predict", _predict, "predict a model's step and memory on other cards")

    either = f"a saved trace of torch.profiler, a folder with one for each rank, or {MODEL}"
    profile.add_argument(
        "model", nargs="?", type=_model_or_trace, metavar="TRACE|MODEL", help=either
    )
    tune.add_argument("model", nargs="?", type=model, metavar="MODEL", help=MODEL)
    predict.add_argument("model", nargs="?", type=model, metavar="MODEL", help=MODEL)
    for verb, parser in {"profile": profile, "tune": tune, "predict": predict}.items():
        parser.option('--script "SCRIPT ARGUMENTS"', str, f"{verb} this, and not a model")
        arguments.add_permissions(parser)
        parser.switch("--json", JSON)
        parser.option("--mode", str, f"{', '.join(names.MODES)} (default: train)")
        parser.option("--batch", int, "(default: 12)")
        parser.option("--size", int, "image side in pixels (default: 224)")
        parser.option("--input SHAPE", str, INPUT)
    for parser in (profile, tune):
        parser.option("--device", str, DEVICE)
    default = "torch's, fp32 with TF32 convolutions"
    for parser in (profile, predict):
        parser.option("--precision", str, f"{', '.join(names.PRECISIONS)} (default: {default})")
        parser.option("--optimizer", str, OPTIMIZER)
        parser.option("--timeout", float, "seconds allowed for one start and run")

    profile.option("--trace FILE", str, "write a Chrome trace, for ui.perfetto.dev")
    profile.option("--against OLD", str, "another of the same kind: list what has changed since")

    predict.set_defaults(price=[])
    hourly = "an hour's price, such as 4090=0.40; repeat it for more cards"
    predict.values("--price CARD=PRICE", _price, hourly)
    predict.option("--results PATH", path, "calibrate on these results")
    predict.option("--results-batch N", int, "their batch, if their files do not give it")

    tune.option("--seconds", float, "the whole budget (default: 180 to infer, 600 to train)")
    tune.switch("--compile", "try torch.compile and CUDA graphs")
    tune.switch("--exact", "try no lower precision")
