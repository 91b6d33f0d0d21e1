"""A pytest plugin under which nbval compares outputs as a page stores them, without credentials."""

from typing import Any

from nbval import kernel

from stepbench import masking
from stepbench.report import sockets


def _masked(output: Any) -> Any:
    if isinstance(output, str):
        masking.remember(output)  # A later output may repeat a credential that this one names.
    return masking.fields(output)


def pytest_configure() -> None:
    plain = kernel.KernelManager
    kernel.KernelManager = lambda **given: plain(**given, **sockets.settings())


def pytest_collection_modifyitems(items: list[Any]) -> None:
    for cell in items:
        cell.sanitize = _masked
