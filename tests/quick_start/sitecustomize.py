"""conftest.py puts this on the path of the kernels and commands that the tests start.

It saves each of them one to three seconds of importing, and changes nothing of stepbench.
"""

import gc
import sys

gc.set_threshold(100_000)  # A quarter of torch's import is spent in the garbage collector.
sys.modules["rfc3987_syntax"] = None  # jsonschema would compile this optional grammar for URLs.
