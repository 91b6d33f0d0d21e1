"""Reading NVIDIA cards through NVML while a step runs. A figure that cannot be read is None."""

import time
from collections import defaultdict
from statistics import median
from typing import Any

import torch

from stepbench.timing.clock import Clock, Step

# The energy counter moves about every 100 ms, so a shorter window has none.
ENERGY_WINDOW_S, SHORT_WINDOW_S, POLL_S = 2.0, 0.2, 0.1
# NVML's utilisation is over a period of up to a second, which may have ended a second ago.
SETTLE_S, IDLE_SHARE = 2.2, 0.1
# The power cap, 0x4, is normal under load.
SLOWDOWNS = {0x8: "hardware slow-down", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class Card:
    def __init__(self, nvml: Any, uuid: str) -> None:
        """Find the card by its UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES."""
        self.nvml, self.handle = nvml, nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        self.polls: defaultdict[str, list[int]] = defaultdict(list)  # the answers to each question

    def ask(self, name: str, *args: Any) -> Any:
        try:
            return getattr(self.nvml, f"nvmlDeviceGet{name}")(self.handle, *args)
        except (self.nvml.NVMLError, AttributeError):  # The function may be too new, or too old.
            return None

    def poll(self) -> None:
        reasons = self.ask("CurrentClocksEventReasons")
        answers = {
            "mhz": self.ask("ClockInfo", self.nvml.NVML_CLOCK_SM),
            "celsius": self.ask("Temperature", self.nvml.NVML_TEMPERATURE_GPU),
            "reasons": self.ask("CurrentClocksThrottleReasons") if reasons is None else reasons,
        }
        for name, answer in answers.items():
            if answer is not None:
                self.polls[name].append(answer)

    def others(self) -> int | None:
        """Return the number of other processes on the card, or None if NVML lists none at all.

        In a container NVML gives the host's pids, so we subtract one instead of looking for our
        own.
        """
        running = self.ask("ComputeRunningProcesses")
        return len(running) - 1 if running else None

    def others_busy(self) -> float | None:
        """Return the share of the time that other processes use the card, while this one rests."""
        end = time.monotonic() + SETTLE_S
        while self.others() and (rates := self.ask("UtilizationRates")):
            if rates.gpu <= 100 * IDLE_SHARE:  # A desktop needs a little.
                return 0.0
            if time.monotonic() >= end:
                return float(rates.gpu) / 100
            time.sleep(POLL_S)
        return None

    def summary(self) -> dict[str, Any]:
        clocks, masks = self.polls["mhz"], self.polls["reasons"]
        slowdowns = {why for bit, why in SLOWDOWNS.items() for mask in masks if mask & bit}
        return {
            "sm_mhz": median(clocks) if clocks else None,
            "max_sm_mhz": self.ask("MaxClockInfo", self.nvml.NVML_CLOCK_SM),
            "temperature_c": max(self.polls["celsius"], default=None),
            "slowdowns": sorted(slowdowns) if masks else None,
            "other_processes": self.others(),
            "others_busy": self.others_busy(),
        }


def uuids(clock: Clock) -> dict[str, str]:
    names = [d.name for d in clock.devices if d.name.startswith("cuda") and not torch.version.hip]
    return {name: str(torch.cuda.get_device_properties(name).uuid) for name in names}


def cards(wanted: dict[str, str]) -> dict[str, Card]:
    """Open all the cards, or none if NVML lacks one: a partial total of energy would mislead."""
    try:
        import pynvml
    except ImportError:
        return {}
    try:
        pynvml.nvmlInit()
        return {name: Card(pynvml, uuid) for name, uuid in wanted.items()}
    except pynvml.NVMLError:  # no driver library, or a MIG slice
        return {}


def watch(
    clock: Clock, step: Step, seconds: float, wanted: dict[str, str]
) -> dict[str, Any] | None:
    """Keep a warm step running for a while, and read each card between steps."""
    if not wanted:
        return None
    found, window = cards(wanted), ENERGY_WINDOW_S if seconds >= ENERGY_WINDOW_S else SHORT_WINDOW_S
    before = {name: card.ask("TotalEnergyConsumption") for name, card in found.items()}
    steps, start, polled = 0, clock.agreed_now(), -POLL_S
    spent = 0.0
    while spent < window:  # also with no card to read, since other ranks may have one
        clock.total(step)
        steps, spent = steps + 1, clock.agreed_now() - start
        if spent >= polled + POLL_S:
            polled = spent
            for card in found.values():
                card.poll()

    def joules(name: str) -> float | None:
        after = found[name].ask("TotalEnergyConsumption")
        if window < ENERGY_WINDOW_S or None in (after, before[name]) or after <= before[name]:
            return None
        return float(after - before[name]) / 1000 / steps

    energies = {name: joules(name) for name in found}
    return {n: {"step_joules": energies[n], **card.summary()} for n, card in found.items()} or None


def cautions(readings: dict[str, Any] | None) -> list[str]:
    found = []
    for name, card in (readings or {}).items():
        if card["slowdowns"]:
            found.append(f"{name} was throttled ({', '.join(card['slowdowns'])})")
        if card["other_processes"]:
            found.append(f"{name} was shared with other processes ({card['other_processes']})")
    return found
