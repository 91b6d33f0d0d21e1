"""What the notebook on the three published cards, and the summary, draw and say."""

from functools import cache
from statistics import geometric_mean

import pandas as pd
from matplotlib.figure import Figure

from stepbench import names, places, text
from stepbench.legacy import cnn, figures
from stepbench.report.run import Run
from stepbench.results import auditing, catalogue, loading
from stepbench.results.difference import Difference, difference

BASELINE = "TITAN V"
PRECISIONS, MODES = ("fp16", "fp32", "fp64"), ("infer", "fwd-bwd")
LOOKS = [(figures.GREEN, "s"), (figures.PINK, "o"), (figures.BLACK, "|"), (figures.ORANGE, "^")]


def load() -> pd.DataFrame:
    return loading.quietly(places.shipped("data") / "published")


def specifications() -> pd.DataFrame:
    return pd.read_csv(places.shipped("data") / "published" / "gpu_specs.csv", index_col="gpu")


def specification_cells() -> pd.DataFrame:
    forms = {
        "released": ("released", "{}"),
        "cuda_cores": ("CUDA cores", "{:,}"),
        "tensor_cores": ("tensor cores", "{:,}"),
        **{f"{kind}_gflops": (f"{kind} GFLOP/s", "{:,.0f}") for kind in PRECISIONS},
        "memory_gb": ("memory", "{} GB"),
        "bandwidth_gb_s": ("bandwidth", "{} GB/s"),
        "launch_price_usd": ("launch price", "{:,} USD"),
    }
    specs = specifications()
    return pd.DataFrame(
        {"": label, **specs[column].map(form.format)} for column, (label, form) in forms.items()
    )


def cards(table: pd.DataFrame, findings: pd.DataFrame) -> pd.DataFrame:
    """The step times, with `wrong` set for each printed row that holds an impossible value."""
    rows = table[table.device_name.isin(specifications().index) & (table.workload == "cnn")]
    wrong = findings[findings.severity == auditing.WRONG]
    keys = ["run", "mode", "precision"]
    spoilt = pd.MultiIndex.from_frame(rows[keys]).isin(pd.MultiIndex.from_frame(wrong[keys]))
    return rows.assign(wrong=spoilt, card=rows.run.str.rpartition("/")[2])


def times(rows: pd.DataFrame) -> Figure:
    models = list(dict.fromkeys(cnn.arrange(rows).model))
    title = "Published step times at batch 12; the rows that the audit calls wrong are left out"
    with figures.canvas(title, 3, 7, rows=2, sharex=True, sharey=True) as (figure, panels):
        settings = ((mode, precision) for mode in MODES for precision in PRECISIONS)
        for axes, (mode, precision) in zip(panels, settings, strict=True):
            part = rows[(rows["mode"] == mode) & (rows.precision == precision)]
            for (card, own), (colour, marker) in zip(part.groupby("card"), LOOKS, strict=False):
                own = own[~own.wrong]
                place = own.model.map(models.index)
                axes.plot(1e3 * own.mean_s, place, marker, color=colour, label=card, markersize=4.5)
            kin = pd.Series(models).groupby(pd.Series(models).map(names.family), sort=False)
            for _, members in list(kin)[::2]:
                axes.axhspan(
                    members.index[0] - 0.5, members.index[-1] + 0.5, color="#f3f3f3", zorder=0
                )
            missing = "".join(f" (✕ {card})" for card in part.card[part.wrong].unique())
            axes.set(title=f"{mode}, {precision}{missing}", xscale="log", xlim=(1.5, 9000))
            axes.set(yticks=range(len(models)), yticklabels=models, ylim=(len(models) - 0.5, -0.5))
            figures.log_ticks(axes.xaxis, *axes.get_xlim())
            axes.grid(axis="x")
        for axes in panels[3:]:
            axes.set_xlabel("mean step (ms, log scale)")
        figure.legend(handles=panels[1].lines, loc="outside lower center", ncols=4)
    return figure


def against_specifications(rows: pd.DataFrame) -> pd.DataFrame:
    """Each card's speed over the baseline's: measured, and as its peak and bandwidth predict."""
    specs, found = specifications(), []
    sound = rows[~rows.wrong].pivot_table("mean_s", ["precision", "mode", "model"], "device_name")
    for card in specs.index.drop(BASELINE):
        for precision in PRECISIONS:
            ratios = (sound[BASELINE] / sound[card]).dropna()[precision]
            share = specs.loc[card, [f"{precision}_gflops", "bandwidth_gb_s"]]
            share /= specs.loc[BASELINE, share.index]
            values = {
                "measured": geometric_mean(ratios),
                "peak": share.iloc[0],
                "bandwidth": share.iloc[1],
            }
            label = f"{card.removeprefix('GeForce ')}, {precision}"
            found += [
                {"label": label, "kind": k, "speed": v, "status": "ok"} for k, v in values.items()
            ]
    return pd.DataFrame(found)


def predictions(speeds: pd.DataFrame) -> Figure | None:
    return figures.dots(
        speeds,
        "speed",
        title=f"Speed over the {BASELINE}'s: measured, and as peak and bandwidth predict",
        axis="speed (x, log scale)",
        label=text.ratio,
        panel=None,
        hue="kind",
        reference=1,
    )


def prediction_finding(speeds: pd.DataFrame) -> str:
    table = speeds.pivot(index="label", columns="kind", values="speed")
    over = (table.measured / table.peak).sort_values()
    return (
        f"Against the {BASELINE}, the cards are from {text.ratio(over.iloc[0])} ({over.index[0]}) "
        f"to {text.ratio(over.iloc[-1])} ({over.index[-1]}) as fast as their peaks predict."
    )


def for_the_price(rows: pd.DataFrame) -> Figure | None:
    groups = rows.groupby(["device_name", "precision", "mode"])
    table = groups.agg(rate=("throughput", geometric_mean), wrong=("wrong", "any")).reset_index()
    price = table.device_name.map(specifications().launch_price_usd)
    return figures.dots(
        table.assign(
            label=table.device_name,
            value=(1000 * table.rate / price).mask(table.wrong),
            status=table.wrong.map({True: "the published row is wrong", False: "ok"}),
        ),
        "value",
        title="Speed for the launch price: the geometric mean of the 15 models",
        axis="images a second for 1,000 USD",
        label=text.digits,
    )


def dgx_seconds(table: pd.DataFrame) -> pd.DataFrame:
    rows = table[table.global_batch.notna() & (table.precision == "fp32")]
    return rows.pivot(index="global_batch", columns="workers", values="mean_s")


def dgx_cells(seconds: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {"batch, in all": f"{batch:.0f}"}
        | {
            text.count(n, "GPU"): f"{text.seconds(s)} ({row.iloc[0] / s:.2f}x)"
            for n, s in row.dropna().items()
        }
        for batch, row in seconds.iterrows()
    )


def dgx_finding(table: pd.DataFrame) -> str:
    seconds = dgx_seconds(table)
    gains = seconds[1] / seconds[4]
    losing = text.listed(map(int, gains.index[gains < 1]))
    return (
        f"On the DGX Station four GPUs lose to one at batch {losing}, "
        f"and are {text.gain(gains.max())} at batch {gains.idxmax():.0f}."
    )


def audit_cells(findings: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "": row.severity,
            "rule": row.rule,
            "evidence": text.anonymous(f"{auditing.describe(row)}: {row.message}"),
        }
        for row in findings.itertuples()
    )


def own_cases(run: Run) -> dict[str, pd.DataFrame]:
    """This run's CNN cases, by a name for each device."""
    cases = pd.concat([run.cases("cnn"), run.cases("published")]).drop_duplicates("file")
    groups = cases[cases.status == "ok"].groupby(["device", "device_name"])
    return {name + f" ({device})" * (len(groups) > 1): part for (device, name), part in groups}


def standings(rows: pd.DataFrame, run: Run) -> dict[tuple[str, str], Difference]:
    found = {
        (name, card): difference(own, theirs.drop(columns=["wrong", "card"]))
        for name, own in own_cases(run).items()
        for card, theirs in rows[~rows.wrong].groupby("card")
    }
    return {key: each for key, each in found.items() if len(each.pairs)}


def standing(found: dict[tuple[str, str], Difference]) -> Figure | None:
    several = len({name for name, _ in found}) > 1
    rows = [
        {"label": f"{name}: " * several + f"{card}, {text.count(len(each.pairs), 'case')}"}
        | {"speed": each.ratio, "low": each.pairs.ratio.min(), "high": each.pairs.ratio.max()}
        for (name, card), each in found.items()
    ]
    return figures.dots(
        pd.DataFrame(rows),
        "speed",
        title="This machine against each published card, on the cases that they share",
        axis="this machine's speed (x, log scale):\ngeometric mean, and the range over the cases",
        label=text.gain,
        interval=("low", "high"),
        panel=None,
        hue=None,
        reference=1,
    )


def standing_findings(found: dict[tuple[str, str], Difference]) -> list[str]:
    return [
        f"{name} is {text.gain(each.ratio)} than the published {card}, over "
        f"{text.count(len(each.pairs), 'shared case')} at batch 12."
        for (name, card), each in found.items()
        if catalogue.same_card(card, BASELINE)
    ]


@cache
def sound_cards() -> pd.DataFrame:
    table = load()
    return cards(table, auditing.audit(table)).query("not wrong")


def own_standings(run: Run) -> dict[tuple[str, str], Difference]:
    return standings(sound_cards(), run)
