"""`stepbench classic`: measure as pytorch-gpu-benchmark does, and write files in its format."""

import argparse
import json
import platform
import sys
from dataclasses import astuple, dataclass
from datetime import datetime
from itertools import product, zip_longest
from pathlib import Path

from stepbench import host, names
from stepbench.errors import InputError, MeasurementError, choose, duration, whole_number
from stepbench.jobs import remote
from stepbench.processes import machine
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker, start_server
from stepbench.progress import progress_bar
from stepbench.results import store
from stepbench.results.foreign import classic as files
from stepbench.workloads import cnn, zoo

PRECISIONS = {"fp32": "float", "fp16": "half", "fp64": "double"}
MODES = {"train": "fwd-bwd", "inference": "infer"}


@dataclass(frozen=True)
class Protocol:
    warm_up: int
    steps: int
    batch: int  # for each GPU
    classes: int
    gpus: int

    def __post_init__(self) -> None:
        whole_number("WARM_UP", self.warm_up or 1, 100_000)
        whole_number("NUM_TEST", self.steps, 100_000)
        whole_number("BATCH_SIZE", self.batch, zoo.MAX_BATCH)
        whole_number("NUM_CLASSES", self.classes, cnn.CLASSES)
        whole_number("NUM_GPU", self.gpus, 1024)


def _system_info(device: str, started: str) -> str:
    found = machine.describe()
    versions = found["versions"]
    system, release = found["system"].split()[:2]
    if "WSL" in found["system"]:
        release += "-microsoft"
    lines = [
        f"benchmark start : {started}",
        "system_configs\n",
        f"uname_result(system={system!r}, release={release!r}, machine={platform.machine()!r})",
        f"cpu_count: {found['cores']}",
        f"memory_available: {host.available_memory():.0f}",
        "gpu_configs\n",
        f"Number of GPUs on current device : {len(found['devices']) - 1}",
        f"CUDA Version : {versions.get('cuda')}",
        f"Cudnn Version : {versions.get('cudnn')}",
        f"Device Name : {found['devices'][device]['name']}",
        *(
            f"{name.capitalize()} Version : {versions.get(name)}"
            for name in ("torch", "rocm", "driver")
        ),
    ]
    return "\n".join(lines) + "\n"


def _claim(folder: Path, protocol: Protocol, card: str) -> None:
    """Refuse a folder with other settings or hardware, since its files share one config.json."""
    old = files.config(folder) or {}  # Another program's is refused, and so not overwritten.
    named = [m for path in folder.glob("*.csv") if (m := files.NAME.fullmatch(path.name))]
    own = files.NAME.fullmatch(files.file_name(card, 1, "half", "train"))
    settings = tuple(map(old.get, ("WARM_UP", "NUM_TEST", "batch", "NUM_CLASSES")))
    was, now = files.system(folder, card)[0], machine.describe()["versions"]
    if named and (
        settings != astuple(protocol)[:4]
        or any(was.get(name) != now.get(name) for name in ("torch", "cuda", "rocm", "driver"))
        or any(own and name["device"] != own["device"] for name in named)
    ):
        raise InputError(
            f"{folder} holds results of other settings, software or hardware; give another -f"
        )


def _save(path: Path, model: str, milliseconds: list[float]) -> None:
    columns = (files.samples(path) if path.exists() else {}) | {model: milliseconds}
    rows = [columns, *zip_longest(*columns.values(), fillvalue="")]
    store.write(path, "".join(",".join(map(str, row)) + "\n" for row in rows))


def _now() -> str:
    return datetime.now().strftime("%Y/%m/%d %H:%M:%S")


def run(args: argparse.Namespace) -> int:
    """Measure each case in a fresh process and save it at once. Return the exit status."""
    folder: Path = args.folder
    protocol = Protocol(
        args.WARM_UP, args.NUM_TEST, args.BATCH_SIZE, args.NUM_CLASSES, args.NUM_GPU
    )
    start_server()
    wanted = [name for each in args.models or () for name in each] or cnn.CLASSIC
    models = [choose("model", name, zoo.torchvision_models()) for name in dict.fromkeys(wanted)]
    kinds = dict.fromkeys(map(names.precision, args.precision or PRECISIONS))
    kinds = dict.fromkeys(choose("precision", kind, PRECISIONS) for kind in kinds)
    device, timeout = machine.device(args.device), duration("timeout", args.timeout)
    devices = machine.describe()["devices"]
    if protocol.gpus > 1 and (device != "cuda:0" or f"cuda:{protocol.gpus - 1}" not in devices):
        raise InputError(f"-g {protocol.gpus} needs so many CUDA devices, from cuda:0 on; use -g 1")
    card, failures, steps = devices[device]["name"], [], protocol.warm_up + protocol.steps
    config = {"WARM_UP": protocol.warm_up, "NUM_TEST": protocol.steps}
    config |= {"BATCH_SIZE": protocol.batch * protocol.gpus, "NUM_CLASSES": protocol.classes}
    sizes = {"batch": protocol.batch, "classes": protocol.classes, "gpus": protocol.gpus}

    with store.locked(folder):
        _claim(folder, protocol, card)
        settings = config | {"NUM_GPU": protocol.gpus, "folder": folder.name}
        store.write(folder / files.CONFIG, json.dumps(settings, indent=2) + "\n")
        store.write(folder / files.SYSTEM_INFO, info := _system_info(device, _now()))
        with progress_bar(True, "classic", list(product(kinds, MODES, models))) as bar:
            for kind, mode, model in bar:
                bar.set_postfix_str(case := f"{model} {mode} {PRECISIONS[kind]}")
                params = {"model": model, "mode": MODES[mode], "precision": kind, "device": device}
                payload = pack(cnn.classic, {**params, **sizes})
                path = folder / files.file_name(card, protocol.gpus, PRECISIONS[kind], mode)
                try:
                    with Worker() as worker:
                        taken = worker.call(remote.case.totals, payload, steps, timeout=timeout)
                except MeasurementError as error:
                    kept = path.exists() and model in files.samples(path)
                    remark = "; its earlier times stay" if kept else ""
                    bar.write(f"{case}: {error}{remark}", sys.stderr)
                    failures.append(error)
                    continue
                times = [1000 * seconds for seconds in taken[protocol.warm_up :]]
                _save(path, model, times)
                bar.write(f"{case}: {sum(times) / len(times):.2f} ms on average", sys.stdout)
        store.write(folder / files.SYSTEM_INFO, f"{info}benchmark end : {_now()}\n")
    print(f"Stored in {folder}")
    return int(any(failure.status in ("error", "timeout") for failure in failures))
