"""The rule for a system call that would reach an address. This runs in the guard's process.

A script may reach the sockets of its own processes. Any other is outside, even on this machine.
Under torchrun, the other ranks count as its own.
"""

import errno
import ipaddress
import os
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from stepbench.scripts.guard import files, refusals
from stepbench.scripts.guard.caches import Additions, within
from stepbench.scripts.guard.policy import Policy
from stepbench.scripts.guard.seccomp import Call

# Files in a run's scratch folder: the sockets that lead outside, and a mark that no more may.
OPENED, OFFLINE = "opened", "offline"
# The services that a GPU's driver needs, and those that look up users.
SERVICES = r"(/var)?/run/(nvidia[^/]*|systemd/userdb|nslcd)/.*|/var/lib/sss/pipes/nss"
RESOLVERS, DNS_PORT = r".*/(nscd|systemd/resolve|avahi-daemon)/.*", 53
CHOSEN_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range")
AF_NETLINK, MMSGHDR_BYTES, MAX_ADDRESS_BYTES, MAX_MESSAGES = 16, 64, 128, 1024

IP = ipaddress.IPv4Address | ipaddress.IPv6Address


def _ip(given: str | bytes) -> IP:
    address = ipaddress.ip_address(given.partition("%")[0] if isinstance(given, str) else given)
    return getattr(address, "ipv4_mapped", None) or address


def _is_local(ip: IP) -> bool:
    interfaces = (each for some in psutil.net_if_addrs().values() for each in some)
    own = (_ip(i.address) for i in interfaces if i.family in (socket.AF_INET, socket.AF_INET6))
    return ip.is_loopback or ip.is_unspecified or ip in own


def _addresses(call: Call) -> Iterator[bytes]:
    """Yield each `sockaddr` that the call names."""
    places = [call.args[4:6] if call.name == "sendto" else call.args[1:3]]
    if call.name in ("sendmsg", "sendmmsg"):
        count = 1 if call.name == "sendmsg" else min(call.args[2] & 0xFFFFFFFF, MAX_MESSAGES)
        headers = (call.read(call.args[1] + n * MMSGHDR_BYTES, 12) for n in range(count))
        places = [struct.unpack("=QI", header) for header in headers]
    for pointer, size in places:
        if pointer and size & 0xFFFFFFFF:
            yield call.read(pointer, min(size & 0xFFFFFFFF, MAX_ADDRESS_BYTES))


class Network:
    """Decides for one run, whose first process is `pid`."""

    def __init__(self, pid: int, scratch: str, added: Additions, rules: Policy) -> None:
        self.pid, self.scratch, self.added = pid, scratch, added
        self.open, self.peers = rules.network, rules.peers
        self._own: set[object] = set()  # the addresses that have turned out to be the script's

    def _listening(self, kind: str) -> Iterator[object]:
        family = []
        for pid in {self.pid, *self.peers.launchers}:
            with suppress(psutil.Error):
                family += [first := psutil.Process(pid), *first.children(recursive=True)]
        for process in family:
            with suppress(psutil.Error):
                for each in process.net_connections(kind):
                    if each.status in (psutil.CONN_LISTEN, psutil.CONN_NONE):
                        yield each.laddr

    def _is_peers(self, ip: IP, port: int) -> bool:
        """Another machine's sockets cannot be seen, but its ranks let the kernel choose ports."""
        if ip not in map(_ip, self.peers.addresses):
            return False
        return port == self.peers.port or port >= int(CHOSEN_PORTS.read_text().split()[0])

    def _outside(self, call: Call, error: int, kind: str, name: str, key: str | None = None) -> int:
        if self.open and not os.path.exists(f"{self.scratch}/{OFFLINE}"):
            with suppress(FileNotFoundError), Path(self.scratch, OPENED).open("a") as opened:
                print(os.readlink(call.descriptor(0)), file=opened)
            return 0
        refusals.note(self.scratch, kind, name, key)
        return error

    def _to_port(self, call: Call, ip: IP, port: int) -> int:
        if (ip, port) in self._own:
            return 0
        name = f"[{ip}]:{port}" if ip.version == 6 else f"{ip}:{port}"
        # The C library connects to a name's addresses, with no port, only to sort them.
        kind = refusals.LOOKUP if port == DNS_PORT else refusals.CONNECTION if port else "sorting"
        if not _is_local(ip):
            return (
                0
                if self._is_peers(ip, port)
                else self._outside(call, errno.ENETUNREACH, kind, name)
            )
        bound = (each for each in self._listening("inet") if isinstance(each, tuple) and each)
        hosts = {_ip(host) for host, number in bound if number == port}
        if not any(ip == host or host.is_unspecified or ip.is_unspecified for host in hosts):
            return self._outside(call, errno.ECONNREFUSED, kind, name, str(port))
        refusals.withdraw(self.scratch, kind, str(port))  # A rank may have been early.
        self._own.add((ip, port))
        return 0

    def _to_name(self, call: Call, given: bytes) -> int:
        """Decide for a Unix socket, which is a file or has an abstract name."""
        if given.startswith(b"\0"):
            name = os.fsdecode(given.replace(b"\0", b"@"))
        else:
            path = os.path.join(f"/proc/{call.thread}/cwd", os.fsdecode(given.partition(b"\0")[0]))
            if call.name == "bind":
                return files.decide([files.made(path)], self.scratch, self.added)
            name = os.path.realpath(path)
            if within(name, os.path.dirname(self.scratch)) or not os.path.exists(name):
                return 0
            if re.fullmatch(SERVICES, name) or self.added.may_change(name):
                return 0
        if call.name == "bind" or name in self._own or name in self._listening("unix"):
            self._own.add(name)
            return 0
        kind = refusals.LOOKUP if re.fullmatch(RESOLVERS, name) else refusals.CONNECTION
        return self._outside(call, errno.ECONNREFUSED, kind, name)

    def _decide(self, call: Call, address: bytes) -> int:
        family, port = int.from_bytes(address[:2], "little"), int.from_bytes(address[2:4], "big")
        if family == socket.AF_UNIX:
            return self._to_name(call, address[2:]) if address[2:] else 0
        if family == AF_NETLINK or (family == socket.AF_UNSPEC and call.name == "connect"):
            return 0
        if family not in (socket.AF_INET, socket.AF_INET6):
            return self._outside(call, errno.EACCES, refusals.CONNECTION, f"family {family}")
        if call.name == "bind":
            return 0
        ip = _ip(address[4:8] if family == socket.AF_INET else address[8:24])
        return self._to_port(call, ip, port)

    def decide(self, call: Call) -> int:
        """Return the call's error, or 0 if it may go ahead."""
        return next(filter(None, (self._decide(call, each) for each in _addresses(call))), 0)
