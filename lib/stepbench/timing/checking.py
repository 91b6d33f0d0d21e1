"""Running the check: each side is traced in a fresh process and judged against the baseline."""

from collections.abc import Callable
from functools import cache
from typing import Any

from stepbench.timing import agreement
from stepbench.timing.agreement import Trace

# Calls `module:function` with the arguments in a fresh process, on the side of that name.
Call = Callable[..., Any]


class Checker:
    """Holds the baseline's trace. `facts` are its counts and the times that planning needs."""

    def __init__(self, call: Call, name: str, payload: bytes) -> None:
        self._call = call
        self._trace, self.facts = call(name, "tracing:run", payload, None, 0.0)
        self._steps = len(self._trace.results)
        self._disturbed: Callable[[float], Trace] = cache(
            lambda jitter: call(name, "tracing:run", payload, self._steps, jitter)[0]
        )

    def examine(
        self, name: str, payload: bytes, tolerance: float | None = None, judged: bool = True
    ) -> dict[str, Any]:
        """A candidate's facts, with its `check`: `same` (True, False or None) and `words`."""
        trace, facts = self._call(name, "tracing:run", payload, self._steps, 0.0)
        check = (
            agreement.judge(self._trace, trace, self._disturbed, tolerance)
            if judged
            else {"same": None, "words": "unchecked: the check was turned off"}
        )
        return dict(facts, check=check)
