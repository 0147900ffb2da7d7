"""The CPU time that single writes cost, including all that their watchers cause."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from .contender import Contender
from .processes import Process, idle_cpu_shares, wait_until_asleep

# Writes by name, which are made in this order again and again. Each is passed the number of the turn.
Cycle = dict[str, Callable[[int], object]]

# These are even, so that a write which alternates between two values ends where it began.
TURNS = 200
TURNS_PER_BLOCK = 10
# A slow cycle gets fewer turns, so as to end after about this long.
CYCLE_SECONDS = 5
IDLE_SECONDS = 3


class WriteMeter:
    """Makes writes to `deployment`, and records what they cost the `measured` processes."""

    def __init__(self, deployment: Contender, measured: Sequence[Process]) -> None:
        self.deployment, self.measured = deployment, measured
        self.costs: dict[str, list[list[float]]] = defaultdict(list)
        self.settle()
        self.idle_shares = idle_cpu_shares(measured, IDLE_SECONDS)

    def settle(self) -> None:
        """Waits until the deployment has no work left. Watchers would otherwise take two writes as one."""
        wait_until_asleep(self.deployment.processes)

    def run(self, cycle: Cycle, turns: range) -> None:
        for turn in turns:
            for name, write in cycle.items():
                start, before = time.monotonic(), [it.cpu_seconds() for it in self.measured]
                write(turn)
                self.settle()
                elapsed = time.monotonic() - start
                readings = zip(self.measured, before, self.idle_shares, strict=True)
                self.costs[name].append(
                    [it.cpu_seconds() - cpu - idle * elapsed for it, cpu, idle in readings]
                )

    def micros(self, name: str, process: int = 0) -> float:
        """The mean cost of a write to one of the measured processes, less what that uses when idle."""
        return sum(it[process] for it in self.costs[name]) * 1e6 / len(self.costs[name])


def alternate(runs: Sequence[tuple[WriteMeter, Cycle]]) -> None:
    """Runs the cycles in alternating blocks, so that a drift in the machine's speed affects all alike."""
    deadline = time.monotonic() + CYCLE_SECONDS
    for first in range(0, TURNS, TURNS_PER_BLOCK):
        for meter, cycle in runs:
            meter.run(cycle, range(first, first + TURNS_PER_BLOCK))
        if time.monotonic() > deadline:
            break


def status(turn: int) -> str:
    """The status of a check that starts as passing, and changes in every turn."""
    return ("critical", "passing")[turn % 2]
