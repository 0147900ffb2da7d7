"""Runs the scenarios in benches/scenarios, which link against the library."""

import json
import select
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypedDict

from .meshes import Meshpact
from .processes import HOST, BenchError, CpuMeter, Figures, run, wait_until_asleep

TIMEOUT_SECONDS = 600


def scenario(mesh: Meshpact, cores: frozenset[int], *arguments: str | int) -> Figures:
    """Runs a scenario to its end, and returns its figures."""
    return dict(json.loads(run([mesh.setting.programs["scenarios"], *arguments], TIMEOUT_SECONDS, cores)))


class RunningScenario:
    """A scenario that runs until `mesh` ends, and exchanges lines of JSON with this process."""

    def __init__(self, mesh: Meshpact, cores: frozenset[int], *arguments: str | int) -> None:
        self.process = mesh.spawn([mesh.setting.programs["scenarios"], *arguments], cores, is_piped=True)

    def send(self, message: object) -> None:
        assert self.process.child.stdin
        # The pipe itself is unbuffered, and might take only part of a long message.
        with open(self.process.child.stdin.fileno(), "w", closefd=False) as pipe:
            print(json.dumps(message), file=pipe)

    def receive(self, seconds: float = TIMEOUT_SECONDS) -> Figures:
        output = self.process.child.stdout
        assert output
        if not select.select([output], [], [], seconds)[0]:
            raise BenchError(f"the scenario has not answered within {seconds} s")
        line = output.readline()
        if not line:
            self.process.child.wait(20)
            self.process.check_alive()
        return dict(json.loads(line))


class Proxy(TypedDict):
    service: str
    token: str
    upstreams: list[str]


class Delays(NamedTuple):
    """The seconds until a change had reached the median proxy and the last one, and their CPU time for it."""

    median: float
    last: float
    cpu: float


class Proxies(RunningScenario):
    """Embedded workloads that stand in for sidecars, each with its own connection to the server."""

    def __init__(self, mesh: Meshpact, cores: frozenset[int], proxies: Sequence[Proxy]) -> None:
        """Returns once every proxy holds its certificate, its intentions and its upstreams."""
        super().__init__(mesh, cores, "proxies", f"{HOST}:{mesh.http_port}")
        self.send(proxies)
        self.receive()

    def time_decision(
        self, source: str, destination: str, is_allowed: bool, write: Callable[[], object]
    ) -> Delays:
        """Times from the start of `write` until the proxies of `destination` decide as given."""
        self.send({"source": source, "destination": destination, "is_allowed": is_allowed})
        self.receive()
        wait_until_asleep([self.process])
        meter, start = CpuMeter([self.process]), time.time()
        write()
        arrivals = self.receive(60)
        return Delays(arrivals["median"] - start, arrivals["last"] - start, meter.seconds())

    def check_current(self) -> None:
        self.send("stale")
        if stale := self.receive()["proxies"]:
            raise BenchError(f"{stale} proxies report a stale view")
