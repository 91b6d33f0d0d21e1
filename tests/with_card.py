"""Giving the workers a stand-in for a GPU; see stand_in/card.py."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from stepbench.processes import machine, worker


@contextmanager
def inserted(name):
    """Inside this block, workers see the card of that name."""
    folders = Path(__file__).with_name("stand_in"), os.environ.get("PYTHONPATH")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, filter(None, folders))))
        patch.setenv("STAND_IN_CARD", name)
        patch.setenv("TORCH_STAND_IN", name)  # A new tuning variable gives a new server.
        patch.setattr(machine, "_descriptions", {})
        try:
            yield
        finally:
            worker._stop_server()
