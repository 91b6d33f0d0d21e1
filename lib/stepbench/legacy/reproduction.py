"""Each published claim against what a run measured: reproduced, not reproduced or not testable."""

from collections.abc import Callable
from statistics import geometric_mean
from typing import NamedTuple

from stepbench import text
from stepbench.legacy import ani, cnn, ode, published, scaling, sgd
from stepbench.report.run import Run
from stepbench.results import catalogue
from stepbench.results.comparison import Comparison

YES, NO, OPEN = "reproduced", "not reproduced", "not testable here"
ALIKE = 1.25  # for one card, across years of drivers and libraries


class Judged(NamedTuple):
    claim: str
    verdict: str
    why: str
    figure: str = ""  # the number that the verdict rests on
    finding: str = ""


def by_gain(result: Comparison | None, gain: float, what: str) -> tuple[str, str, str]:
    """A gain is reproduced when its whole interval is at least half the published one."""
    if result is None:
        return OPEN, f"{what} was not measured in this run", ""
    if not result.same_results:
        word = OPEN if result.same_results is None else NO
        return word, f"{what} was not shown to give the same results", ""
    needed, figure = 1 + (gain - 1) / 2, text.ratio(result.speedup)
    where = result.details["sides"][result.names[1]]["device"]
    said = f"{what} gives {figure} on {'the CPU' if where == 'cpu' else where}"
    said += f" ({text.span(result.interval)})"
    if result.verdict == "faster" and result.interval[0] >= needed:
        return YES, said, figure
    if result.verdict in ("faster", "inconclusive") and result.interval[1] >= needed:
        return OPEN, f"{said}, which is too noisy to tell", figure
    short = "less than half the published gain" if result.verdict == "faster" else "no clear gain"
    return NO, f"{said}: {short}", figure


def _cnn(run: Run, device: str) -> Judged:
    rows = published.sound_cards().query("mode == 'fwd-bwd' and device_name == 'TITAN V'")
    times = rows.pivot(index="model", columns="precision", values="mean_s")
    gain = geometric_mean(times.fp32 / times.fp16)
    claim = (
        f"pytorch-gpu-benchmark: on a TITAN V, training is {text.gain(gain)} in fp16 than in fp32"
    )
    cases = run.cases("cnn")
    cases = cnn.arrange(cases[cases.device == device])
    finding = " ".join(cnn.findings(cases))
    pairs = cnn.against_fp32(cases).query("precision == 'fp16' and mode != 'infer'")
    if (gains := pairs.speedup.dropna()).empty:
        return Judged(claim, OPEN, "this run did not train in both precisions", "", finding)
    here = geometric_mean(gains)
    why = f"fp16 is {text.gain(here)}, over {text.count(len(gains), 'case')}"
    if device == "cpu":
        return Judged(claim, OPEN, f"the claim is about GPUs; on this CPU {why}", "", finding)
    verdict = YES if here >= max(cnn.CLEAR, 1 + (gain - 1) / 2) else NO
    return Judged(claim, verdict, why, text.ratio(here), finding)


def _scaling(run: Run, device: str) -> Judged:
    claim = "pytorch-gpu-benchmark: under DataParallel, four GPUs lose to one at batch 16 and 32"
    finding = " ".join(scaling.findings(run, device)[-2:])
    seconds = scaling.dgx_seconds(run.cases(f"scaling {device} dgx")).get("fp32")
    ends = None if seconds is None else seconds.reindex(index=[16, 32], columns=[1, 4])
    if ends is None or ends.isna().any(axis=None):
        return Judged(claim, OPEN, "it needs four GPUs and the full profile", "", finding)
    gains = ends[1] / ends[4]
    figure = text.listed(map(text.ratio, gains))
    why = f"four GPUs have {figure} the speed of one"
    return Judged(claim, YES if (gains < 1).all() else NO, why, figure, finding)


def _sgd(run: Run, device: str) -> Judged:
    spent = sgd.published("resnet50_phases").sgd_s
    gain, update = spent["before"] / spent["after"], run.comparison(f"sgd {device} update")
    claim = f"SINGA: on a GPU, the SGD update is {text.gain(gain)} in place than with temporaries"
    verdict = by_gain(update[sgd.AFTER] if update else None, gain, "updating in place")
    return Judged(claim, *verdict, sgd.step_finding(run.comparison(f"sgd {device} step")))


def _ani(run: Run, device: str) -> Judged:
    rows = ani.published().query("target == @ani.FORCE and where == 'V100'").set_index("variant")
    gain = rows.epoch[ani.REFERENCE] / rows.epoch[ani.FUSED]
    claim = f"TorchANI: on a V100, training on forces is {text.gain(gain)} with a fused AEV"
    steps = ani.stored_steps(run, device)
    largest = {key: steps[key] for key in sorted(k for k in steps if k[0] == ani.FORCE)[-1:]}
    fused = next((each.get(ani.FUSED) for each in largest.values() if each), None)
    return Judged(claim, *by_gain(fused, gain, "fusing"), " ".join(ani.step_findings(largest)))


def _ode(run: Run, device: str) -> Judged:
    claim = "NeuralPDE, without a figure: batching the right-hand side makes a step faster"
    steps = ode.stored_steps(run, device)
    largest = dict(sorted(steps.items(), key=lambda item: item[0][1])[-1:])
    name, result = next(iter(ode.pairs_of(largest, "batch").items()), ("the grid", None))
    finding = " ".join(ode.accuracy_findings(ode.stored_curves(run, device))[-1:])
    return Judged(claim, *by_gain(result, 1, f"batching ({name})"), finding)


def _published(run: Run, device: str) -> Judged:
    claim = "pytorch-gpu-benchmark: the step times of a TITAN V, a GTX 1080 Ti and an RTX 2080 Ti"
    standings, cases = published.own_standings(run), published.own_cases(run)
    own = {key: each for key, each in standings.items() if device in set(cases[key[0]].device)}
    finding = " ".join(published.standing_findings(own))
    for (name, card), each in own.items():
        if catalogue.same_card(cases[name].device_name.iloc[0], card):
            verdict = YES if 1 / ALIKE < each.ratio < ALIKE else NO
            why = f"this one is {text.gain(each.ratio)} than the published one"
            return Judged(claim, verdict, why, text.ratio(each.ratio), finding)
    return Judged(claim, OPEN, "this run did not measure one of these cards", "", finding)


STUDIES: dict[str, Callable[[Run, str], Judged]] = {
    "cnn": _cnn,
    "scaling": _scaling,
    "sgd": _sgd,
    "ani": _ani,
    "ode": _ode,
    "published": _published,
}


def devices(run: Run, study: str | None = None) -> list[str]:
    """Those that one study ran on, or any."""
    if study == "published":  # It also counts the CNN study's cases that match.
        cases = published.own_cases(run)
        shared = (cases[name].device.iloc[0] for name, _ in published.own_standings(run))
        return list(dict.fromkeys([*run.cases(study).device, *shared]))
    if study == "cnn":  # A device whose records are all damaged has nothing to show.
        return list(run.cases(study).device.dropna().unique())
    if study:
        return run.devices(study)
    return list(dict.fromkeys(device for each in STUDIES for device in devices(run, each)))


def judge(study: str, run: Run, device: str) -> Judged | None:
    """None if the run does not hold that study for that device."""
    return STUDIES[study](run, device) if device in devices(run, study) else None
