"""Whether everything runs at all: each study at `smoke`, `doctor`, the commands and the tests."""

import json
import shlex
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import agreeing
from common import JUPYTER, ROOT, Result, Row, Verdict, lacking, python, setting, stepbench
from stepbench import Unsupported, text

STUDIES = "ani transformer cnn scaling sgd ode prediction published community".split()  # noqa: SIM905
TARGET = "no failure"
DOCTOR, TESTS, COMMANDS = "`doctor`", "the GPU tests", "the commands `watch` and `ab`"


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2][:300]


def smoke(study: str) -> Iterator[Result]:
    from stepbench.report import studies
    from stepbench.report.run import Run

    what, declared = f"the study {study} at `smoke`", studies.shipped()[study]
    words = ["report", "--profile=smoke", f"--study={study}"]
    if declared.defaults.keys() & {"device", "devices"}:
        words.append(f"--device={setting().device}")
    with tempfile.TemporaryDirectory() as folder:
        done = python("-m", "stepbench", *words, f"--out={folder}")
        if done.returncode:
            yield Result(what, TARGET, _last_line(done.stdout), False)
            return
        if not list(Path(folder).glob(f"{declared.path.stem}*.html")):
            raise Unsupported(done.stdout.strip().partition("\n")[0])  # It says what it lacks.
        parts = Run(folder).overview()
    lacked = parts[parts.status == "unsupported"]
    failed = parts[~parts.status.isin(["ok", "unsupported"])]
    words = f"{len(parts) - len(lacked) - len(failed)} of {len(parts)} measurements ran"
    for part in failed.drop_duplicates("reason").itertuples():
        words += f"; {part.part}: {part.reason}"
    if len(lacked) < len(parts) or parts.empty:
        yield Result(what, TARGET, words, failed.empty)
    for part in lacked.drop_duplicates("reason").itertuples():
        yield Result(f"its part {part.part}", TARGET, part.reason, Verdict.NOT_MEASURED)


def doctor() -> Iterator[Result]:
    done = python("-m", "stepbench", "doctor")
    faults = [" ".join(line.split()) for line in done.stdout.splitlines() if "FAILED" in line]
    words = "; ".join(faults) or _last_line(done.stdout) if done.returncode else "nothing is wrong"
    yield Result(DOCTOR, TARGET, words, not done.returncode)


def commands() -> Iterator[Result]:
    def answer(*words: str) -> dict:
        printed = stepbench(*words).splitlines()
        return json.loads(next(line for line in reversed(printed) if line.startswith("{")))

    line = [str(agreeing.SCRIPT), *agreeing.flags(agreeing.options("host"))]
    device = answer("watch", "--unguarded", "--json", "--seconds=0.1", *line)["device"]
    yield Result("the command `watch`", TARGET, f"on {device}", device.startswith(setting().device))
    found = answer(
        "ab", "--unguarded", "--json", "--seconds=0.1", "--steps=10", *[shlex.join(line)] * 2
    )
    what = "the command `ab`, on one script twice"
    yield Result(what, "the same results", found["check"], found["same_results"] is True)


def summary_of_tests(report: Path) -> Result:
    """Read pytest's JUnit file. Tests that were all skipped have shown nothing."""
    tests = list(ElementTree.parse(report).iter("testcase"))
    failed = [t.get("name") for t in tests if {"failure", "error"} & {child.tag for child in t}]
    skipped = [skip.get("message") for test in tests for skip in test.iter("skipped")]
    words = f"{len(tests) - len(failed) - len(skipped)} passed"
    if skipped:
        words += f"; {len(skipped)} skipped ({text.listed(dict.fromkeys(skipped))})"
    if failed:
        words += f"; {text.listed(failed)} failed"
    if len(skipped) == len(tests):
        return Result(TESTS, TARGET, words, Verdict.NOT_MEASURED)
    return Result(TESTS, TARGET, words, not failed)


def gpu_tests() -> Iterator[Result]:
    """When the row runs again alone, the cache lets it repeat only the tests that failed."""
    cache = Path(tempfile.gettempdir(), "gpu-tests")
    words = [str(ROOT / "tests" / "test_gpu.py"), "--last-failed", "-o", f"cache_dir={cache}"]
    words += ["-k", "not doctor", "--tb=short", "-v"]  # `doctor` has a row of its own.
    if find_spec("xdist") and not cache.exists():
        words.append(f"--numprocesses={min(4, setting().cores)}")
    with tempfile.TemporaryDirectory() as folder:
        done = python("-m", "pytest", *words, f"--junitxml={folder}/tests.xml")
        if done.returncode not in (0, 1):
            yield Result(TESTS, TARGET, _last_line(done.stdout), False)
            return
        yield summary_of_tests(Path(folder, "tests.xml"))


def _lacks_for_tests() -> str:
    if setting().device == "cpu":
        return "they need a GPU; add DEVICES=cuda"
    return lacking("pytest", "psutil")


BENCHMARKS = {
    # These two hold some times against each other, which other rows on the device can upset.
    "gpu-tests": Row(gpu_tests, TESTS, TARGET, 100, 3, _lacks_for_tests, again_alone=True),
    "doctor": Row(doctor, DOCTOR, TARGET, 90, cores=1, again_alone=True),
    "commands": Row(commands, COMMANDS, TARGET, 80, cores=1, lacks=agreeing.lacks_greenlet),
}
for name in STUDIES:
    BENCHMARKS[f"smoke-{name}"] = Row(
        partial(smoke, name),
        f"the study {name} at `smoke`",
        TARGET,
        seconds=120,
        cores=1,
        lacks=partial(lacking, *JUPYTER),
    )
