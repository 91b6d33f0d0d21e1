"""`predict`: a workload's step and memory on cards that are not here."""

import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import pandas as pd

from stepbench import names, text
from stepbench.errors import InputError, MeasurementError, Unsupported
from stepbench.experiments.measuring import Build, limits, resolve
from stepbench.prediction import batches, calibration, following, forecast, measured
from stepbench.prediction.calibration import Calibration
from stepbench.prediction.work import Work
from stepbench.processes.packing import pack, ranks_of
from stepbench.processes.worker import Worker
from stepbench.results import catalogue
from stepbench.scripts.command import Script
from stepbench.workloads import user_model, zoo

ANSWERS = 0, 1e4  # for a step that reads a value which was never computed
MAX_BATCHES, BATCH_TIMEOUT_S = 20, 60  # for finding the largest batch
NEEDS_A_CARD = (
    "it makes a call that only a real GPU can answer, such as one for events, streams or the "
    "card's properties; leave that call out for a prediction"
)


def _hollow(payload: bytes, timeout: float, like: Work | None) -> Work:
    works, steady = [], bool(like and like.steady)
    for answer in ANSWERS:
        with Worker(payload) as worker:
            work, reads = worker.call(following.follow, payload, answer, steady, timeout=timeout)
        works.append(work)
        if like or not reads:
            break
    if works[0].operations != work.operations:
        raise MeasurementError("unsupported", "what it does depends on its tensors' values")
    return works[0]


def _on_a_card(build: Build, hollow: bool) -> Build:
    """A script's first run must not need a GPU either, or the memory for its tensors."""
    if isinstance(build, partial) and isinstance(build.func, Script):
        return partial(_on_a_card(build.func, hollow), **build.keywords)
    if isinstance(build, Script):
        return replace(build, within=partial(following.as_on_a_card, hollow))
    return build


def work_of(
    build: Build, params: Mapping[str, Any], timeout: float | None = None, like: Work | None = None
) -> Work:
    """Follow a workload without its large tensors, or else count real steps on the CPU.

    `like` is its work at another batch, which has shown that it does not depend on its values. It
    is then followed once, for no more steps than that needed, and never run for real.
    """
    allowed, resolved = limits(1, timeout)[1], resolve(build, params)
    if isinstance(resolved.get("device"), str) and "device" in inspect.signature(build).parameters:
        resolved["device"] = "cpu"
    if resolved.get("workers", 1) != 1:
        raise InputError("a prediction is for one card; leave out workers")

    def packed(hollow: bool) -> bytes:
        payload = pack(_on_a_card(build, hollow), resolved, allowed)
        if ranks_of(payload) > 1:
            raise InputError("a prediction is for one card; have the script start one rank")
        return payload

    try:
        return _hollow(packed(True), allowed, like)
    except MeasurementError as error:
        if error.status == "timeout" or like:
            raise
        if re.search("NVIDIA driver|with CUDA|CUDA GPUs", why := error.reason):
            error.status, error.reason = "unsupported", NEEDS_A_CARD
            raise
    try:
        with Worker(payload := packed(False)) as worker:
            work, _ = worker.call(following.follow, payload, None, timeout=allowed)
    except MeasurementError as error:
        if error.status not in ("oom", "timeout"):
            raise
        raise Unsupported(
            f"the step has to run for real ({why}), and is too large for this machine; "
            "predict a smaller batch, and read its largest_batch"
        ) from None
    return replace(work, real=True, notes=[*work.notes, f"it was counted on real steps ({why})"])


def _unchecked(work: Work, why: str) -> Work:
    note = f"the largest batch is not checked on every card ({why}), and may be too large"
    return replace(work, notes=[*work.notes, note]) if work.items else work


def _checked(build: Build, params: Mapping[str, Any], work: Work, rooms: list[float]) -> Work:
    """Follow other batches until the largest that fits in each room is known.

    One step cannot tell a contrastive loss, or a copy of the weights, from what a sample needs.
    """
    build = user_model.with_batch(build)
    if isinstance(getattr(build, "func", build), Script):
        return _unchecked(work, "a script is followed at its own batch only")
    batch = resolve(build, params).get("batch")
    if type(batch) is not int or not work.items:
        return _unchecked(work, "the workload has no `batch` parameter to vary")
    if work.real:
        return _unchecked(work, "other batches would have to run for real")
    guesses = {room: (work.largest_batch(room) or 0) * batch / work.items for room in rooms}
    peaks: dict[float, int] = {batch: work.peak_memory}
    work = replace(work, peaks={work.items: work.peak_memory})
    while size := batches.to_follow(peaks, guesses, zoo.MAX_BATCH):
        if len(peaks) > MAX_BATCHES:
            return _unchecked(work, f"{MAX_BATCHES} other batches did not settle it")
        try:
            other = work_of(build, {**params, "batch": size}, BATCH_TIMEOUT_S, like=work)
        except (MeasurementError, InputError):  # Its data may have no batch of that size.
            return _unchecked(work, f"batch {size:,} could not be followed")
        if not other.items or other.items in work.peaks:
            return _unchecked(work, f"a `batch` of {size:,} does not change its samples")
        peaks[size] = work.peaks[other.items] = other.peak_memory
    if max(peaks.values()) <= max(rooms, default=0):
        return _unchecked(work, f"no batch over {zoo.MAX_BATCH:,} is followed")
    return work


def _calibrations(rows: pd.DataFrame, work: Work, progress: bool) -> list[Calibration]:
    bits = rows.precision.map(names.PRECISIONS).map(forecast.BITS)
    rows = rows[(rows.trains == work.trains) & (bits == forecast.BITS.get(str(work.dtype)))]
    parts = measured.settings(measured.counted(rows, progress=progress)) if len(rows) else ()
    enough = [part for part in parts if len(part) >= calibration.MIN_CASES]
    if not (enough or work.unknown):
        raise InputError(
            f"results has no card with {calibration.MIN_CASES} sound cases of "
            f"{'training' if work.trains else 'inference'} in {work.dtype} from one run; they must "
            "be of torchvision's models, our GPT, or timm's with timm installed, and have a batch"
        )
    return [calibration.calibrate(calibration.held_out(part)) for part in enough]


def _by_card(prices: Mapping[str, float], cards: list[str]) -> dict[str, float]:
    """Give each card its price. A narrower name overrides one that more cards share."""
    matches = {
        name: {card for card in cards if catalogue.same_card(card, str(name))} for name in prices
    }
    for name, same in matches.items():
        if not same:
            raise InputError(f"no card is called {name!r}; choose from: {', '.join(cards)}")
    found = {}
    for card in cards:
        named = [name for name, same in matches.items() if card in same]
        closest = [n for n in named if not any(matches[other] < matches[n] for other in named)]
        if len({prices[name] for name in closest}) > 1:
            raise InputError(
                f"{text.listed(map(repr, closest))} give {card} different prices; keep one"
            )
        if closest:
            found[card] = float(prices[closest[0]])
    return found


def predict(
    build: Build,
    results: pd.DataFrame | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    prices: Mapping[str, float] | None = None,
    timeout: float | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Predict a workload's step and memory on other cards, without running it at full size.

        sb.predict(sb.workload("resnet50", batch=256), prices={"RTX 4090": 0.40})

    There is one row a card, the fastest first. `low_s` and `high_s` are a 90% interval for
    `step_s`. `basis` names the measurements behind a row, and `unlike` says how the step differs
    from them, which widens the interval. `.attrs["step"]` says what was predicted and assumed, and
    `.attrs["declined"]` has the cards without a prediction.

    Args:
        build: A workload or a script. It is followed on the CPU, whichever device it names.
        results: A table from `sb.load` to calibrate on, in place of the shipped rates.
        params: Keyword arguments for the workload.
        prices: The price of an hour on some cards, in any currency, for `cost_per_million` samples.
        timeout: The seconds allowed for following the workload. The default is about 600.
        progress: Whether to show a progress bar while the models in `results` are counted.
    """
    if not isinstance(prices := prices or {}, Mapping) or not all(
        isinstance(price, Real) and 0 <= float(price) < math.inf for price in prices.values()
    ):
        raise InputError('prices gives each card a number from 0, as in {"RTX 4090": 0.40}')
    if isinstance(build, str):
        raise InputError(f"give a workload, such as sb.workload({build!r}, batch=64)")
    if name := user_model.without_a_shape(build, params or {}):
        raise InputError(
            f"the time and the memory of {name} depend on its input, which is not known; give one "
            "sample's shape, as in --input 3,224,224 or --input 512 for tokens (in Python, input=)"
        )
    rows = None if results is None else measured.usable(results)
    work = work_of(build, params or {}, timeout)
    known = calibration.shipped() if rows is None else _calibrations(rows, work, progress)
    priced = _by_card(prices, list(dict.fromkeys(each.card for each in known)))
    rooms = [room for room in map(forecast.room_on, known) if not math.isnan(room)]
    return forecast.forecast(_checked(build, params or {}, work, rooms), known, priced)


def describe(found: pd.DataFrame) -> str:
    """Return `predict`'s table as text for a terminal."""
    marks = {why: f"[{n}]" for n, why in enumerate(filter(None, found.unlike.unique()), 1)}
    header = ["card", "predicted step", "90% interval", "samples/s", "bound", "fits"]
    header += ["largest batch", "cost of a million", "calibrated on"]
    rows = [
        [
            row.device_name,
            f"~{text.seconds(row.step_s)} {marks.get(row.unlike, '')}".strip(),
            f"{text.seconds(row.low_s)} to {text.seconds(row.high_s)}",
            "" if pd.isna(row.throughput) else text.digits(row.throughput),
            row.bound,
            {True: "yes", False: "NO"}.get(row.fits, "unknown"),
            "" if pd.isna(row.largest_batch) else f"{row.largest_batch:,}",
            "" if pd.isna(row.cost_per_million) else text.digits(row.cost_per_million),
            found.attrs["sources"][row.device_name],
        ]
        for row in found.itertuples()
    ]
    if found.cost_per_million.isna().all():
        for cells in (header, *rows):
            del cells[-2]
    lines = [
        f"Predicted, and not measured: {found.attrs['step']}. "
        f"Its tensors take {text.memory(found.peak_memory[0])} at their peak.",
        text.plain_table(rows, header),
        *(
            f"{mark} Extrapolated, as the data is unlike this step: {why}."
            for why, mark in marks.items()
        ),
    ]
    declined = pd.Series(found.attrs["declined"], dtype=object)
    lines += [
        f"Not predicted ({why}): {', '.join(part.index)}."
        for why, part in declined.groupby(declined)
    ]
    return "\n".join([*lines, *(f"Caution: {note}." for note in found.attrs["cautions"])])
