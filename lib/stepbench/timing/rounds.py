"""Running a comparison: a check of each side, then balanced rounds in fresh processes."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from stepbench.errors import MeasurementError
from stepbench.timing import host, machine
from stepbench.timing.checking import Checker
from stepbench.timing.worker import Worker

FEWEST_ROUNDS = 6
ROUND_S = 0.125  # sampling for each side in a round, at the least
BURST_S = 0.003
WARM_S = 0.02


@contextmanager
def _blaming(side: str) -> Iterator[None]:
    try:
        yield
    except MeasurementError as error:
        error.reason = f"{side}: {error.reason}"
        raise


def order(sides: Sequence[str], turn: int) -> list[str]:
    """Forwards, then backwards, then the same from the next side: no side keeps a place."""
    shift = turn // 2 % len(sides)
    rotated = [*sides[shift:], *sides[:shift]]
    return rotated[::-1] if turn % 2 else rotated


def schedule(seconds: float, sides: Sequence[Mapping[str, Any]]) -> tuple[int, float]:
    """How many rounds, and the sampling time of each. It is fixed before any ratio is seen.

    Rounds are the evidence, so there are many, unless one costs far more to set up than to sample.
    """
    setup = sum(side["build_s"] + side["first_step_s"] + side["step_s"] for side in sides)
    length = max(ROUND_S * len(sides), setup / 2, 2 * sum(side["step_s"] for side in sides))
    rounds = max(FEWEST_ROUNDS, 2 * int(seconds / length / 2))
    return rounds, seconds / rounds


def fit_together(sides: Sequence[Mapping[str, Any]]) -> bool:
    """Judged beforehand, since WSL and macOS swap instead of failing."""
    for device in {device for side in sides for device in side["needs"]}:
        users = [side for side in sides if device in side["needs"]]
        needs = sum(side["needs"][device] for side in users)
        if len(users) > 1 and needs > 0.8 * min(side["room"][device] for side in users):
            return False
    return True


def _round(
    payloads: Mapping[str, bytes],
    sides: Mapping[str, Mapping[str, Any]],
    names: Sequence[str],
    seconds: float,
    timeout: float,
) -> dict[str, dict[str, Any]]:
    """Build these sides anew and let them take turns. A waiting side is stopped."""
    workers: dict[str, Worker] = {}
    core = host.current_core()

    def ask(name: str, function: str, *args: Any) -> Any:
        with _blaming(name), workers[name].resumed():
            return workers[name].call(f"side:{function}", *args, timeout=timeout)

    with ExitStack() as stack:
        for name in names:
            workers[name] = stack.enter_context(Worker())
            ask(name, "prepare", payloads[name], WARM_S, core)
        bursts: dict[str, list[list[float]]] = {name: [] for name in names}
        turn, end = 0, time.perf_counter() + seconds
        while turn < 2 or turn % 2 or time.perf_counter() < end:
            for name in order(names, turn):
                bursts[name].append(ask(name, "burst", max(BURST_S, seconds / 200)))
            turn += 1
        return {
            name: {"bursts": bursts[name], **ask(name, "finish", sides[name]["device"])}
            for name in names
        }


def take(
    payloads: Mapping[str, bytes],
    sides: Mapping[str, Mapping[str, Any]],
    number: int,
    together: bool,
    seconds: float,
    timeout: float,
) -> dict[str, Any]:
    """The round of that number, with its sides in turns or one after the other."""
    turn = order(list(payloads), number)
    groups = [turn] if together else [[name] for name in turn]
    parts = [_round(payloads, sides, group, seconds / len(groups), timeout) for group in groups]
    return {name: side for part in parts for name, side in part.items()}


def run(
    payloads: Mapping[str, bytes],
    seconds: float,
    timeout: float,
    *,
    unchecked: Collection[str] = (),
    tolerance: float | None = None,
    named_files: Sequence[str] = (),
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any]:
    """The measured fields of a comparison. The first payload is the baseline's."""
    names = list(payloads)

    def call(name: str, *request: Any) -> Any:
        with _blaming(name), Worker() as worker:
            return worker.call(*request, timeout=timeout)

    checker = Checker(call, names[0], payloads[names[0]])
    sides = {names[0]: checker.facts}
    for name in names[1:]:
        sides[name] = checker.examine(name, payloads[name], tolerance, name not in unchecked)

    count, length = schedule(seconds, list(sides.values()))
    together = fit_together(list(sides.values()))
    rounds: list[dict[str, Any]] = []
    while len(rounds) < count:
        advance(len(rounds), count)
        try:
            rounds.append(take(payloads, sides, len(rounds), together, length, timeout))
        except MeasurementError as error:
            # Each side has run alone, so it may be memory, or a GPU that takes one process.
            if not together or error.status == "timeout":
                raise
            together, rounds = False, []
    advance(count, count)

    stamps: dict[str, str] = {}
    for side in sides.values():
        stamps |= side.pop("inputs")
        del side["needs"], side["room"]
        side["device_name"] = machine.describe()["devices"].get(side["device"], {}).get("name")
    return {"sides": sides, "rounds": rounds, "together": together, "inputs": stamps}
