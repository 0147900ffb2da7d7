"""The instructions and heap allocations that a pair of meshpact sidecars needs for one request.

Unlike timings, these counts hardly depend on what else the machine is doing, so they show small changes.
"""

import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import callgrind
from .contender import Setting
from .load import connect, exchange
from .meshes import Meshpact
from .processes import BenchError, Command, Figures, wait_until_asleep

# For each case: the service's protocol, and whether every request opens a new connection.
CASES = {"http": ("http", False), "tcp": ("tcp", False), "connection": ("tcp", True)}
WARM_UP_REQUESTS = 100
REQUESTS = 500


def method(_: Setting) -> str:
    return f"""Counts: both sidecars run under callgrind, which counts their instructions in user space and
        their calls to mimalloc and to the C library's allocator. One client sends {WARM_UP_REQUESTS} requests
        that are not counted, and then {REQUESTS} that are. It sends each when both sidecars have gone back to
        sleep, so no work is shared between requests. A figure is the sum of both sidecars for one request. In
        connection-counts, each request opens and closes a connection."""


class ProfiledMeshpact(Meshpact):
    """meshpact with its sidecars under callgrind."""

    # A sidecar starts many times more slowly under callgrind.
    patience_seconds = 120

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.profiles = Path(self.enter_context(tempfile.TemporaryDirectory(dir=setting.directory)))

    def sidecar_command(self, service: str) -> Command:
        return callgrind.profiled(super().sidecar_command(service), self.profiles)


def exchange_on_new_connection(port: int) -> None:
    with connect(port) as connection:
        exchange(connection)


def measure(mesh: ProfiledMeshpact, case: str) -> Figures:
    mode, is_new_connection = CASES[case]
    mesh.serve(mode)
    request: Callable[[], None] = (
        partial(exchange_on_new_connection, mesh.port)
        if is_new_connection
        else partial(exchange, mesh.enter_context(connect(mesh.port)))
    )

    def send(requests: int) -> None:
        for _ in range(requests):
            request()
            wait_until_asleep(mesh.proxies)

    send(WARM_UP_REQUESTS)
    for proxy in mesh.proxies:
        callgrind.start_counting(proxy, mesh.profiles)
    send(REQUESTS)
    profiles = [callgrind.dump(proxy, mesh.profiles) for proxy in mesh.proxies]

    if kept := mesh.setting.profile_directory:
        for side, profile in zip(("inbound", "outbound"), profiles, strict=True):
            shutil.copyfile(profile, kept / f"callgrind.{case}.{side}")
    inbound, outbound = map(callgrind.read, profiles)
    both = callgrind.Counts(*map(sum, zip(inbound, outbound, strict=True)))
    if not both.rust_allocations:
        raise BenchError("the profiles show no call to mimalloc; has the binary lost its symbols?")
    totals = {
        "instructions": both.instructions,
        "allocations": both.rust_allocations + both.c_allocations,
        "inbound_instructions": inbound.instructions,
        "outbound_instructions": outbound.instructions,
        "c_allocations": both.c_allocations,
    }
    return {name: total / REQUESTS for name, total in totals.items()}
