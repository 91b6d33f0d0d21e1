"""`make bench`. It measures this checkout's stepbench, which need not be installed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("stepbench needs Python 3.11 or later")
    sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "lib"))
    from runner.command import main

    sys.exit(main())
