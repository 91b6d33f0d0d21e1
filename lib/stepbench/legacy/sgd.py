"""What the SGD notebook and the summary draw and say. None is a part not measured."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from stepbench import places, text
from stepbench.legacy import figures
from stepbench.legacy.claims import claim
from stepbench.results.comparison import Comparisons
from stepbench.results.frame import PHASE, phases_of

BEFORE, AFTER, FLOOR = "temporaries", "in-place", "memory floor"
Curves = Mapping[str, pd.DataFrame | None]


def published(name: str) -> pd.DataFrame:
    return pd.read_csv(
        places.shipped("data") / "published" / f"singa_{name}.csv", index_col="variant"
    )


def update_table(update: Comparisons | None) -> pd.DataFrame:
    """A row for each variant, with its time on the scale of the baseline's."""
    if update is None:
        return pd.DataFrame()
    sides, before = update.details["sides"], update[AFTER].step.baseline or 0
    rows = pd.DataFrame(sides).T[["ops", "allocations", "bytes"]].astype(int)
    rows["seconds"] = [before, *(before / each.speedup for each in update.values())]
    rows["bandwidth"] = rows["bytes"] / rows.seconds
    rows["share"] = rows.bandwidth / rows.bandwidth[FLOOR]
    rows["verdict"] = ["baseline", *(each.verdict for each in update.values())]
    return rows


def update_cells(update: Comparisons | None) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "variant": row.Index,
            "update": text.seconds(row.seconds),
            "operations": f"{row.ops:,}",
            "temporaries": f"{row.allocations:,}",
            "bytes moved": f"{text.digits(row.bytes / 1e6)} MB",
            "rate": f"{text.digits(row.bandwidth / 1e9)} GB/s",
            "of the bandwidth": text.percent(row.share),
            "verdict": "the yardstick" if row.Index == FLOOR else row.verdict,
        }
        for row in update_table(update).itertuples()
    )


def _setting(results: Comparisons) -> str:
    params = results.details["sides"][BEFORE]["params"]
    forms = {"model": "{}", "batch": "batch {}", "size": "{} px"}
    return ", ".join(form.format(params[name]) for name, form in forms.items() if name in params)


def update_finding(update: Comparisons | None) -> str:
    if update is None:
        return ""
    rows = update_table(update)
    sound = [name for name, each in update.items() if each.same_results]
    words = f"For the SGD update alone ({_setting(update)}), {AFTER} {claim(update[AFTER])}."
    if sound:
        best = max(sound, key=lambda name: update[name].speedup)
        words += (
            f" The quickest is {best}, at {text.ratio(update[best].speedup)} "
            f"({text.span(update[best].interval)}); it takes "
            f"{text.ratio(rows.seconds[best] / rows.seconds[FLOOR])} the time of the memory floor."
        )
    return words


def _singa_phases() -> pd.DataFrame:
    """SINGA's step in exclusive phases: its backward contains its update."""
    singa = published("resnet50_phases")
    return pd.DataFrame(
        {
            "step": singa.total_s,
            "forward": singa.forward_s,
            "loss": singa.softmax_s,
            "backward": singa.backward_s - singa.sgd_s,
            "optimizer": singa.sgd_s,
        }
    )


def step_table(whole: Comparisons | None) -> pd.DataFrame:
    """Seconds for the step and its phases: ours, and SINGA's as published."""
    rows: dict[str, dict[str, float | None]] = {}
    if whole is not None:
        for name, result in whole.items():
            changes = {"step": result.step, **result.phases}
            rows.setdefault(f"here, {BEFORE}", {phase: c.baseline for phase, c in changes.items()})
            rows[f"here, {name}"] = {phase: c.candidate for phase, c in changes.items()}
    rows |= {f"SINGA, {name}": row.to_dict() for name, row in _singa_phases().iterrows()}
    batch = whole and whole.details["sides"][BEFORE]["params"]["batch"]
    return pd.DataFrame(rows).T.assign(
        batch=[32 if name.startswith("SINGA") else batch for name in rows]
    )


def step_cells(whole: Comparisons | None) -> pd.DataFrame:
    rows = step_table(whole)
    cells = rows.drop(columns="batch").map(text.seconds)
    cells.insert(0, "batch", rows.batch.astype(str))
    return cells.assign(**{"images/s": (rows.batch / rows.step).map(text.digits)}).reset_index(
        names=""
    )


def step_split(whole: Comparisons | None) -> Figure | None:
    rows = step_table(whole)
    labels = [f"{name} (batch {batch})" for name, batch in rows.batch.items()]
    phases = rows.drop(columns=["step", "batch"]).rename(columns=PHASE.format)
    title = "Where the step goes, here and in SINGA's ResNet-50"
    wrong = [f"here, {name}" for name, c in (whole or {}).items() if c.same_results is False]
    status = ["different-results" if name in wrong else "ok" for name in rows.index]
    return figures.phase_shares(phases.assign(label=labels, status=status), title=title, panel=None)


def amdahl(share: float, speedup: float) -> float:
    """The whole step's speed-up, when a part that is `share` of it gains `speedup`."""
    return 1 / (1 - share + share / speedup)


def step_finding(whole: Comparisons | None) -> str:
    if whole is None:
        return ""
    result = whole[AFTER]
    words = f"In the whole training step ({_setting(whole)}), {AFTER} {claim(result)}."
    if result.same_results is False:
        return words
    update = result.phases["optimizer"]
    share = (update.baseline or 0) / (result.step.baseline or 1)
    return (
        f"{words} The update is {share:.1%} of that step, so its own speed-up of "
        f"{text.ratio(update.ratio)} predicts {text.ratio(amdahl(share, update.ratio))}, and "
        f"a free "
        f"update would give {text.ratio(1 / (1 - share))}."
    )


def singa_step_finding() -> str:
    before, after = (row for _, row in _singa_phases().iterrows())
    return (
        f"SINGA's update was {text.percent(before.optimizer / before.step)} of its step, "
        f"which gained "
        f"{text.ratio(before.step / after.step)}. Its "
        f"{text.ratio(before.optimizer / after.optimizer)} "
        f"for the update overstates the change: the update fell by "
        f"{text.seconds(before.optimizer - after.optimizer)}, "
        f"but the step by only {text.seconds(before.step - after.step)}."
    )


def _measured(curves: Curves) -> dict[str, pd.DataFrame]:
    return {name: curve for name, curve in curves.items() if curve is not None}


def learning(curves: Curves) -> Figure | None:
    if not (curves := _measured(curves)):
        return None
    panels = {
        "loss": ("training loss", "mean cross-entropy", 1),
        "train_accuracy": ("training accuracy", "%", 100),
        "held_out_accuracy": ("held-out accuracy", "%", 100),
        "seconds": ("time", "seconds, with evaluation", 1),
    }
    looks: Any = zip(
        (figures.BLACK, figures.ORANGE, figures.SKY, figures.PINK), "osD^", strict=True
    )
    with figures.canvas("MNIST epoch by epoch, for each update", len(panels)) as (figure, row):
        for size, (name, curve), (colour, marker) in zip(
            (9, 7, 5, 3), curves.items(), looks, strict=False
        ):
            for axes, (column, (title, unit, scale)) in zip(row, panels.items(), strict=True):
                line = {"color": colour, "marker": marker, "markersize": size, "linewidth": 1}
                axes.plot(
                    curve.index + 1, scale * curve[column], label=name, fillstyle="none", **line
                )
                axes.set(title=title, xlabel="epoch", ylabel=unit)
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        for axes in (row[0], row[-1]):
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        figure.legend(handles=row[0].lines, loc="outside lower center", ncols=len(curves))
    return figure


def epoch_cells(curves: Curves) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "variant": name,
            "epoch": str(epoch.Index + 1),
            "loss": f"{epoch.loss:.4f}",
            "training accuracy": f"{epoch.train_accuracy:.1%}",
            "held-out accuracy": f"{epoch.held_out_accuracy:.1%}",
            "time": text.seconds(epoch.seconds),
        }
        for name, curve in _measured(curves).items()
        for epoch in curve.astype(float).itertuples()
    )


def learning_finding(curves: Curves) -> str:
    if not (curves := _measured(curves)):
        return ""
    ends = [curve.held_out_accuracy.iloc[-1] for curve in curves.values()]
    reach = " to ".join(dict.fromkeys(f"{end:.1%}" for end in (min(ends), max(ends))))
    name, first = next(iter(curves.items()))
    share = phases_of(first).optimizer.sum() / first.seconds.sum()
    return (
        f"After {text.count(len(first), 'epoch')} on {first.train_images[0]:,.0f} MNIST digits, "
        f"accuracy on {first.held_out_images[0]:,.0f} held-out ones is {reach} over "
        f"{text.count(len(curves), 'variant')} of the update. With {name} the update is "
        f"{share:.1%} of an epoch, "
        f"so no update could gain more than {text.ratio(1 / (1 - share))}."
    )


def singa_learning_finding() -> str:
    epochs = published("mnist_epochs").groupby("variant")
    times, accuracy = epochs.epoch_s.mean(), epochs.test_accuracy.last()
    return (
        f"SINGA, on all of MNIST, went from {text.seconds(times.before)} to "
        f"{text.seconds(times.after)} an epoch "
        f"({text.ratio(times.before / times.after)}), and ended at {accuracy.before:.1%} and "
        f"{accuracy.after:.1%}."
    )


def timer_cells(waited: pd.DataFrame | None, unwaited: pd.DataFrame | None) -> pd.DataFrame:
    """The medians of the later half of the steps, which are warm."""
    if waited is None or unwaited is None:
        return pd.DataFrame()
    right, wrong = (
        phases_of(steps).assign(step=steps.seconds).iloc[len(steps) // 2 :].median()
        for steps in (waited, unwaited)
    )
    return pd.DataFrame(
        {
            "": phase,
            "synchronised": text.seconds(right[phase]),
            "not synchronised": text.seconds(wrong[phase]),
            "share that the second timer sees": text.percent(wrong[phase] / right[phase]),
        }
        for phase in ("step", "forward", "backward", "optimizer")
    )


def update_speedups(update: Comparisons | None) -> Figure | None:
    return None if update is None else update.plot(f"The SGD update alone: speed-up over {BEFORE}")
