"""Having Linux ask before a system call changes a file or reaches an address.

Landlock alone cannot keep a file's mode, tell a new file from an old one or one server from
another, or say what it has refused. All other calls, such as a GPU's, go ahead without a question.
"""

import ctypes
import errno
import fcntl
import os
import platform
import re
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from stepbench.scripts.guard.landlock import forgo_privileges, syscall

# Each machine's name in a filter, its number of `seccomp`, and its column in the tables below.
MACHINES = {"x86_64": (0xC000003E, 317, 0), "aarch64": (0xC00000B7, 277, 1)}
NETWORK_CALLS = {
    "bind": (49, 200),
    "connect": (42, 203),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
}
FILE_CALLS = {
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "truncate": (76, 45),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "link": (86, None),
    "linkat": (265, 37),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, None),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "lchown": (94, None),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
}
# With an empty path, these may act on their descriptor.
ON_A_DESCRIPTOR = "linkat", "fchmodat2", "fchownat", "futimesat", "utimensat"
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# These are asked about only if that argument has one of these bits.
ONLY_WITH = {"open": (1, WRITE_FLAGS), "openat": (2, WRITE_FLAGS), "sendto": (5, 0xFFFFFFFF)}
# These are not asked about if the 32 bits at that offset in their arguments have this mark. Linux
# ignores the upper half of a descriptor, and these two flags on a Unix socket. See `shortcuts`.
OWN_SOCKET, OWN_MESSAGE = 0x5B5B5B5B, 0x804  # the latter is MSG_CONFIRM | MSG_DONTROUTE
UNLESS = {"connect": (4, OWN_SOCKET), "sendmsg": (16, OWN_MESSAGE)}
# A script sees a kernel without io_uring and openat2, and without any call that is newer than the
# tables. Libraries then use the older calls.
ABSENT, NEWEST = (425, 437), 462

LOAD, IF_EQUAL, IF_ABOVE, IF_ANY, RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
ALLOW, ASK, NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
SET_FILTER, NEW_LISTENER, WAIT_THROUGH_SIGNALS = 1, 1 << 3, 1 << 5
KEEP_SPECULATION = 1 << 2  # Some kernels would otherwise slow down all of the process's code.
RECEIVE, SEND, WAKE_ON_THIS_CORE, GO_AHEAD = 0xC0502100, 0xC0182101, 0x40082104, 1
QUESTION, ANSWER = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
AT_FDCWD, MAX_PATH, NOWHERE = -100, 4096, "/proc/nowhere"


class Call(NamedTuple):
    """A system call that waits for an answer."""

    name: str
    thread: int
    args: tuple[int, ...]

    def read(self, address: int, size: int) -> bytes:
        """Read the caller's memory. The result is shorter if a page of it is missing."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def descriptor(self, at: int) -> str:
        """Return a path that leads to what the argument `at` has open."""
        number = ctypes.c_int(self.args[at]).value
        return f"/proc/{self.thread}/{'cwd' if number == AT_FDCWD else f'fd/{number}'}"

    def path(self, at: int, folder_at: int | None = None) -> str:
        """Return a path that leads this process to where the argument `at` leads the caller.

        If the call names nothing, nor does the result: CUDA's driver starts only if its
        `unlink("")` fails as it would anyway.
        """
        folder = f"/proc/{self.thread}/cwd" if folder_at is None else self.descriptor(folder_at)
        given = self.read(self.args[at], MAX_PATH).partition(b"\0")[0] if self.args[at] else b""
        if not given and self.name not in ON_A_DESCRIPTOR:
            return NOWHERE
        path = os.path.join(folder, os.fsdecode(given)) if given else folder
        return re.sub(r"^/proc/self/|^/dev/(?=fd/)", f"/proc/{self.thread}/", path)


def number_of(name: str) -> int | None:
    return (FILE_CALLS | NETWORK_CALLS)[name][MACHINES[platform.machine()][2]]


def _names() -> dict[int, str]:
    numbers = ((number_of(name), name) for name in FILE_CALLS | NETWORK_CALLS)
    return {number: name for number, name in numbers if number is not None}


def _filter() -> bytes:
    """Return a BPF program. A test skips as many instructions as it says if true, or if false."""

    def step(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
        return struct.pack("=HBBI", code, if_true, if_false, value)

    absent, ask, allow = (step(RETURN, answer) for answer in (NO_SUCH_CALL, ASK, ALLOW))
    program = [step(LOAD, 4), step(IF_EQUAL, MACHINES[platform.machine()][0], 1, 0), absent]
    program += [step(LOAD, 0), step(IF_ABOVE, NEWEST, 0, 1), absent]
    for number in ABSENT:
        program += [step(IF_EQUAL, number, 0, 1), absent]
    for number, name in _names().items():
        body = [ask]
        if name in ONLY_WITH:
            argument, bits = ONLY_WITH[name]
            body = [step(LOAD, 16 + 8 * argument), step(IF_ANY, bits, 0, 1), ask, allow]
        if name in UNLESS:
            offset, mark = UNLESS[name]
            body = [step(LOAD, 16 + offset), step(IF_EQUAL, mark, 1, 0), ask, allow]
        program += [step(IF_EQUAL, number, 0, len(body)), *body]
    return b"".join([*program, allow])


def install() -> int | None:
    """Filter this thread and what it starts. Return the descriptor that gets the questions.

    The result is None if this system cannot ask.
    """
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        return None
    forgo_privileges()
    code = ctypes.create_string_buffer(_filter())
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    for more in (WAIT_THROUGH_SIGNALS, 0):  # Linux has that flag from 5.19 on.
        with suppress(OSError):
            flags = NEW_LISTENER | KEEP_SPECULATION | more
            return syscall(MACHINES[platform.machine()][1], SET_FILTER, flags, program)
    return None


def answer(listener: int, decide: Callable[[Call], int]) -> None:
    """Answer questions for ever. `decide` returns the call's error number, or 0 to allow it."""
    names = _names()
    with suppress(OSError):  # From Linux 6.6 on, this makes an answer several times quicker.
        fcntl.ioctl(listener, WAKE_ON_THIS_CORE, 1)
    while True:
        with suppress(FileNotFoundError, InterruptedError):  # The caller has stopped waiting.
            fcntl.ioctl(listener, RECEIVE, question := bytearray(QUESTION.size))
            ticket, thread, _, number, _, _, *args = QUESTION.unpack(question)
            try:
                error = decide(Call(names[number], thread, tuple(args)))
            except Exception:  # What cannot be examined is refused.
                error = errno.EACCES
            fcntl.ioctl(listener, SEND, ANSWER.pack(ticket, 0, -error, 0 if error else GO_AHEAD))
