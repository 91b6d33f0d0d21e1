import os
import shutil
import time
from functools import wraps
from pathlib import Path
from unittest.mock import patch

import cloudpickle
import psutil
import pytest
import torch

from stepbench import masking
from stepbench.experiments import ceilings
from stepbench.results import store
from stepbench.timing import flags


def pytest_collection_modifyitems(items):
    """Build the smoke run first. Otherwise a second process would wait minutes for it."""
    if first := next((item for item in items if "smoke" in item.fixturenames), None):
        items.insert(0, items.pop(items.index(first)))


@pytest.fixture(scope="session")
def common(tmp_path_factory):
    """A folder that all of pytest's processes share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(autouse=True, scope="session")
def environment(common):
    path = Path(__file__).with_name("quick_start"), os.environ.get("PYTHONPATH")
    variables = {
        "XDG_CACHE_HOME": str(common / "cache"),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "STEPBENCH_MAX_DISTURBANCE": "1",  # No test may depend on this machine's load.
    }
    with patch.dict(os.environ, variables):
        yield


@pytest.fixture(autouse=True)
def no_credential_is_remembered(monkeypatch):
    monkeypatch.setattr(masking, "_remembered", set())


@pytest.fixture(scope="session")
def once(common):
    """Return the folder that `build(folder)` fills, once for all processes. Do not change it."""

    def folder_of(name, build):
        with store.locked(common, name):
            if not (done := common / f"{name}.done").exists():
                shutil.rmtree(common / name, ignore_errors=True)  # A build may have failed.
                build(common / name)
                done.touch()
        return common / name

    return folder_of


@pytest.fixture(autouse=True, scope="session")
def ceilings_are_measured_once():
    measure, rates = ceilings._measure, {}

    @wraps(measure)
    def remembered(*question):
        if repr(question) not in rates:
            rates[repr(question)] = measure(*question)
        return rates[repr(question)]

    with patch.object(ceilings, "_measure", remembered):
        yield


@pytest.fixture(autouse=True)
def workloads_travel_by_value(request):
    """Otherwise each worker would import the test's module, and all that this imports."""
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture
def until():
    """Wait for a condition that another process brings about."""

    def wait(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "gave up waiting"
            time.sleep(0.05)

    return wait


@pytest.fixture
def gone():
    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return is_gone


@pytest.fixture(autouse=True)
def restore_flags():
    """A test that builds a workload in this process changes them."""
    before = flags.read()
    torch.manual_seed(0)
    yield
    flags.apply(before)


@pytest.fixture
def external():
    if not (folder := os.environ.get("STEPBENCH_EXTERNAL_DATA")):
        pytest.skip("needs other people's files: set STEPBENCH_EXTERNAL_DATA")
    return Path(folder)
