"""Rebuild `rates.csv` and `extrapolation.csv` from the results that `make data` has fetched.

    python data/prediction/make.py MILABENCH [further folders of results]

MILABENCH is the folder `config/scaling` of github.com/mila-iqia/milabench. This needs timm and
transformers, and takes about 20 minutes.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import rented

import stepbench as sb
from stepbench.prediction import calibration, measured, rates
from stepbench.results import community

# A calibration of one card, and cases of the same card that are unlike its own.
TIMM, CLASSIC = "source == 'timm' and not trains", "source != 'timm' and not trains"
INFERS, TRAINS = f"{TIMM} and not channels_last", "trains and not channels_last"
TRIALS = {
    "CNNs at batch 12 to timm's models": ("5090", CLASSIC, TIMM),
    "timm's models to CNNs at batch 12": ("5090", TIMM, CLASSIC),
    "to channels_last, in inference": ("4090", INFERS, "not trains and channels_last"),
    "to channels_last, in training": ("3090", TRAINS, "trains and channels_last"),
    "inference to training": ("3090", INFERS, TRAINS),
}


def extrapolated(cases):
    """Return how far predictions are off for cases that are unlike their calibration's."""
    cases, rows = cases[cases.precision.str.endswith("fp16")], []
    for name, (card, known, unlike) in TRIALS.items():
        own = cases[cases.device_name.str.contains(card)]
        known, unlike = own.query(known), own.query(unlike)
        fitted = rates.fit(calibration.amounts_of(known), known.measured_s.to_numpy())
        ratios = rates.seconds(fitted, calibration.amounts_of(unlike)) / unlike.measured_s
        errors = {
            "median_error": np.median(abs(ratios - 1)),
            "factor": calibration.factor_of(ratios),
        }
        rows.append({"trial": name, "card": f"RTX {card}", "cases": len(unlike), **errors})
    return pd.DataFrame(rows)


def write(cases, of_rented):
    fitted = [calibration.calibrate(calibration.held_out(s)) for s in measured.settings(cases)]
    fitted += rented.calibrations(of_rented)
    fitted = [each for each in fitted if each.factor <= calibration.MAX_FACTOR]
    rows = [vars(each) | dict(zip(rates.TERMS, each.rates, strict=True)) for each in fitted]
    tables = {
        "rates": pd.DataFrame(rows).drop(columns=["memory", "rates"]),
        "extrapolation": extrapolated(cases),
    }
    for name, rows in tables.items():
        rows.to_csv(Path(__file__).with_name(f"{name}.csv"), index=False, float_format="%.3g")


if __name__ == "__main__":
    milabench, *others = sys.argv[1:]
    table = measured.usable(pd.concat([community.load(), *map(sb.load, others)]))
    counted = measured.counted(calibration.one_run_each(table))
    write(counted, rented.counted(rented.measurements(milabench)))
