"""The core's jobs that run in a worker, for callers that must not import torch.

    case = worker.call(remote.case.run, payload, seconds, timeout=600)

mypy sees the real modules, so it checks the arguments and the result of such a call. At run time
`remote.case.run` is only the text "module:function", which is how any other job is named too.
"""

from typing import TYPE_CHECKING

__all__ = ["case", "pairs", "probe", "ranks", "round_runner"]


class Module:
    """Stands for a module at run time. Each attribute is the name of that function in it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, function: str) -> str:
        if function.startswith("_"):
            raise AttributeError(function)
        return f"{self._name}:{function}"


if TYPE_CHECKING:
    from stepbench.jobs import case, pairs, probe, ranks, round_runner
else:
    globals().update({name: Module(f"stepbench.jobs.{name}") for name in __all__})
