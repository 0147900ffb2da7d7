"""Child processes, what they use, and ports for them."""

import contextlib
import ctypes
import http.client
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

HOST = "127.0.0.1"
ALL_CORES = frozenset(os.sched_getaffinity(0))
LOAD_CORE, MEASURED_CORE = frozenset({min(ALL_CORES)}), frozenset({max(ALL_CORES)})

LIBC = ctypes.CDLL(None)

Command = Sequence[str | int | Path]
Figures = dict[str, float]


class BenchError(Exception):
    """One measurement has failed; the others still run."""


FAILURES = (BenchError, OSError, http.client.HTTPException, subprocess.TimeoutExpired)


def set_policy(policy: int) -> None:
    """Puts the calling thread under a scheduling policy, with that policy's lowest priority."""
    os.sched_setscheduler(0, policy, os.sched_param(os.sched_get_priority_min(policy)))


def most_urgent_policy() -> int:
    """Returns a real-time policy if this user may use one, as root may, and otherwise the ordinary policy."""
    try:
        set_policy(os.SCHED_RR)
    except PermissionError:
        return os.SCHED_OTHER
    set_policy(os.SCHED_OTHER)
    return os.SCHED_RR


class Process:
    """A child that is pinned to `cores` under a scheduling `policy`, and killed on leaving `with`.

    If it `is_piped`, its standard input and output are unbuffered pipes.
    """

    def __init__(
        self, command: Command, cores: frozenset[int], directory: Path, policy: int, is_piped: bool = False
    ) -> None:
        def schedule() -> None:
            os.sched_setaffinity(0, cores)
            set_policy(policy)

        self.name = Path(str(command[0])).name
        self.log = tempfile.TemporaryFile(dir=directory)
        self.child = subprocess.Popen(
            list(map(str, command)),
            cwd=directory,
            env={name: value for name, value in os.environ.items() if not name.startswith("CONSUL_")},
            bufsize=0,
            stdin=subprocess.PIPE if is_piped else subprocess.DEVNULL,
            stdout=subprocess.PIPE if is_piped else self.log,
            stderr=self.log,
            preexec_fn=schedule,
        )
        self.proc = Path(f"/proc/{self.child.pid}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.child.kill()
        self.child.wait()
        for file in (self.log, self.child.stdin, self.child.stdout):
            if file:
                file.close()

    def check_alive(self) -> None:
        if self.child.poll() is not None:
            self.log.seek(0)
            tail = self.log.read()[-1500:].decode(errors="replace")
            raise BenchError(f"{self.name} exited with {self.child.returncode}: {tail}")

    def interrupt(self) -> str:
        """Ends a child that reports on SIGINT, and returns all that it has printed."""
        self.check_alive()
        self.child.send_signal(signal.SIGINT)
        if self.child.wait(20):
            self.check_alive()
        self.log.seek(0)
        return self.log.read().decode(errors="replace")

    def cpu_seconds(self) -> float:
        self.check_alive()
        # This clock counts nanoseconds, whereas /proc counts ticks of 10 ms.
        clock = ctypes.c_int()
        if error := LIBC.clock_getcpuclockid(self.child.pid, ctypes.byref(clock)):
            raise OSError(error, os.strerror(error))
        return time.clock_gettime(clock.value)

    def is_asleep(self) -> bool:
        """Returns whether no thread is running, or waiting for a core or the disk."""
        for task in os.listdir(self.proc / "task"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                with open(f"{self.proc}/task/{task}/stat", "rb", buffering=0) as stat:
                    if stat.read().rpartition(b") ")[2][:1] in (b"R", b"D"):
                        return False
        return True

    def freeze(self) -> None:
        self.child.send_signal(signal.SIGSTOP)
        wait_until_asleep([self])

    def thaw(self) -> None:
        self.child.send_signal(signal.SIGCONT)

    def mib(self, field: str) -> float:
        self.check_alive()
        lines = (self.proc / "status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024

    def move_to(self, cores: frozenset[int]) -> None:
        for task in (self.proc / "task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(task.name), cores)


class CpuMeter:
    """The CPU time that some processes use from now on."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self.start = [(process, process.cpu_seconds()) for process in processes]

    def seconds(self) -> float:
        return sum(process.cpu_seconds() - before for process, before in self.start)


def idle_cpu_shares(processes: Sequence[Process], seconds: float) -> list[float]:
    """Waits for `seconds`, and returns the share of one core that each process has used meanwhile."""
    meters = [CpuMeter([it]) for it in processes]
    time.sleep(seconds)
    return [it.seconds() / seconds for it in meters]


def wait_until_asleep(processes: Sequence[Process], seconds: float = 60) -> None:
    """Waits until the processes have no work left. One may wake another, so this takes two looks in a row."""
    deadline, quiet_looks = time.monotonic() + seconds, 0
    while quiet_looks < 2:
        if time.monotonic() > deadline:
            raise BenchError(f"a process is still busy after {seconds} s")
        time.sleep(0.0003)
        quiet_looks = quiet_looks + 1 if all(it.is_asleep() for it in processes) else 0


def run(command: Command, timeout: float, cores: frozenset[int] = LOAD_CORE) -> str:
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=timeout,
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    if done.returncode:
        raise BenchError(f"{Path(str(command[0])).name} failed: {(done.stdout + done.stderr)[-300:]}")
    return done.stdout


def python_module(name: str, *arguments: str | int) -> Command:
    """The command that runs a module of this package as a program, from any directory."""
    path = f"PYTHONPATH={Path(__file__).resolve().parents[1]}"
    return ["env", path, sys.executable, "-m", f"{__package__}.{name}", *arguments]


def free_ports() -> Iterator[int]:
    """From below the ephemeral range, where no connection of the load can take them."""
    for port in random.sample(range(22000, 32000), 10000):
        try:
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                with socket.socket(socket.AF_INET, kind) as probe:
                    probe.bind((HOST, port))
        except OSError:
            continue
        yield port


free_port = free_ports().__next__
