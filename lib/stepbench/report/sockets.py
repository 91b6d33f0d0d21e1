"""Where a kernel listens: on Unix sockets, as another program can take a port while it starts."""

import os
import secrets

from stepbench.processes import temporary

MAX_PATH_BYTES = 100  # macOS allows 104 with the socket's number.


def settings() -> dict[str, str]:
    """Return a kernel manager's arguments. Under a very long TMPDIR, only ports will do."""
    path = f"{temporary.own()}/{secrets.token_hex(6)}"
    return {"transport": "ipc", "ip": path} if len(os.fsencode(path)) <= MAX_PATH_BYTES else {}
