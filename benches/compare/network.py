"""The network namespace in which the whole benchmark runs.

Its only interface is loopback, and it has no packet filter. A program in it may listen on every address
without being reachable from outside. Linux removes it when its last process ends.
"""

import ctypes
import errno
import os
from pathlib import Path

from .processes import run

CLONE_NEWNET = 0x40000000
# Every address that starts with this is local, like those in 127.0.0.0/8, but is not a loopback address.
IPV6_PREFIX = "fd00::"
SYSCTLS = {
    # An IPv6 listener then leaves the same port free for an IPv4 listener.
    "ipv6/bindv6only": "1",
    # By default, only connections between loopback addresses may reuse a port that is in TIME-WAIT.
    "ipv4/tcp_tw_reuse": "1",
}


def enter_namespace() -> bool:
    """Moves this process and its future children to a new namespace. Returns False if this user may not."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        if (error := ctypes.get_errno()) == errno.EPERM:
            return False
        raise OSError(error, os.strerror(error))
    run(["ip", "link", "set", "lo", "up"], 10)
    return True


def configure_ipv6() -> None:
    """Adds what a pair of ztunnels needs. This must be called only after `enter_namespace` has succeeded."""
    run(["ip", "-6", "route", "add", "local", f"{IPV6_PREFIX}/64", "dev", "lo"], 10)
    for name, value in SYSCTLS.items():
        Path("/proc/sys/net", name).write_text(value)
