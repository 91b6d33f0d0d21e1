"""Loading the community's results, and the two notebooks on published figures."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from common import Result, Verdict, elapsed, external, study_time
from stepbench.results import community, loading


def corpus() -> Path:
    return external("gpu-results") if external("gpu-results").is_dir() else community.folder()


def load() -> Iterator[Result]:
    if not corpus().is_dir():
        yield Result("`load` of the corpus", "under 5 s", "needs `make data`", Verdict.NOT_MEASURED)
        return
    cases = len(loading.quietly(corpus()))
    with tempfile.TemporaryDirectory() as folder:
        for copy in range(10):
            for file in (f for f in corpus().rglob("*") if f.suffix in (".csv", ".json", ".txt")):
                target = Path(folder, str(copy), file.relative_to(corpus()))
                target.parent.mkdir(parents=True, exist_ok=True)
                content = file.read_bytes()  # Other digits, or they would count as copies.
                is_table = file.suffix == ".csv"
                target.write_bytes(content.replace(b".", b".%d" % copy) if is_table else content)
        assert len(loading.quietly(folder)) == 10 * cases
        turns = [
            [elapsed(lambda path=path: loading.quietly(path)) for path in (corpus(), folder)]
            for _ in range(3)
        ]
    once, ratio = median(a for a, _ in turns), median(b / a for a, b in turns)
    yield Result(f"`load` of {cases:,} cases", "under 5 s", f"{once:.1f} s", once < 5)
    yield Result("ten times as much", "linear: at most 12x", f"{ratio:.1f}x", ratio <= 12)


BENCHMARKS = {
    "corpus": load,
    "published-study": lambda: [
        study_time("published,community", 1, STEPBENCH_COMMUNITY=str(corpus()))
    ],
}
