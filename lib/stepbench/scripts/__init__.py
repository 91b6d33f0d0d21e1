"""`script`: a user's unmodified training script as a workload. docs/scripts.md explains it.

`reading`, `interpreters`, `command` and `revisions` run in the calling process. In a worker,
`launchers` finds the ranks that a command line would start, `running` starts the script,
`hooks` reports its calls to torch, `rhythm` learns from them what a step is, and `steps` pauses it
after each one. `rewriting` has its loops report to `reporter`, so that `course` can tell epochs
and chores from steps, and `exploring` can skip to them. `scratch` keeps its writes away from the
user's files, and `guard` has the kernel refuse all other writes and the network.
"""

from stepbench.scripts.command import Script
from stepbench.scripts.reading import from_command_line, script

__all__ = ["Script", "from_command_line", "script"]
