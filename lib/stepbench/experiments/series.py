"""A series: the time, the phases and the returned numbers of each of a workload's first steps."""

from pathlib import Path

from stepbench.experiments import storage
from stepbench.experiments.fingerprint import Fingerprint
from stepbench.experiments.measuring import Build, limits, resolve
from stepbench.processes import remote
from stepbench.processes.packing import pack
from stepbench.processes.worker import Worker
from stepbench.progress import note, progress_bar
from stepbench.schema import SeriesFields


def obtain(
    build: Build,
    steps: int,
    timeout: float | None,
    path: Path | None,
    *,
    wait: bool = True,
    fresh: bool = False,
    progress: bool | str = True,
) -> storage.Kept:
    """Return the series stored at `path` if it is current. Otherwise measure and store it.

    `wait=False` leaves the device unsynchronised, which gives wrong times on purpose. `progress`
    may be the title of the progress bar.
    """
    payload, limit = pack(build, resolve(build, {})), limits(1, timeout)[1]

    def produce() -> SeriesFields:
        with progress_bar(progress, "series", [None]) as bar, Worker() as worker:
            measured = worker.call(remote.case.follow, payload, steps, wait, timeout=limit)
            bar.update()
        return measured

    prints = [Fingerprint(build, steps, wait)]
    request = storage.Request(path, prints, lambda: [payload], 0, limit, fresh, reach=1)
    with storage.opened(path and path.parents[1]):
        kept = storage.obtain(request, produce)
    if progress and kept.traceback:
        note(kept.traceback)
    return kept
