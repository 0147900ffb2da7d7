"""An open-loop HTTP client: it sends on a fixed schedule, whether or not earlier calls have been answered.

Latency counts from the time at which a call was due, so a delay cannot hide by holding back later calls.
"""

import math
import re
import select
import socket
import time
from dataclasses import dataclass, field
from typing import Self

from .load import BODY, REQUEST, connect

CALLS_PER_SECOND = 200
PATIENCE_SECONDS = 1.0


@dataclass
class Results:
    """The latency of every call in seconds, failed calls included, and how many of the calls failed."""

    latencies: list[float] = field(default_factory=list)
    failures: int = 0

    def record(self, latency: float, succeeded: bool) -> None:
        self.latencies.append(min(latency, PATIENCE_SECONDS))
        self.failures += not succeeded or latency > PATIENCE_SECONDS

    def percentile_ms(self, percent: int) -> float:
        return sorted(self.latencies)[math.ceil(len(self.latencies) * percent / 100) - 1] * 1e3


@dataclass
class Call:
    due: float
    response: bytes = b""

    def is_answered(self) -> bool:
        head, separator, body = self.response.partition(b"\r\n\r\n")
        if length := re.search(rb"(?i)\r\ncontent-length: *(\d+)", head):
            return bool(separator) and len(body) >= int(length[1])
        return body.endswith(b"0\r\n\r\n")

    def has_succeeded(self) -> bool:
        return self.is_answered() and self.response.startswith(b"HTTP/1.1 200") and BODY in self.response

    def ends_connection(self) -> bool:
        return not self.is_answered() or b"\r\nconnection: close" in self.response.lower()


class OpenLoop:
    """A client with a pool of HTTP/1.1 connections, which it keeps between runs. It never retries."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.idle: list[socket.socket] = []
        self.calls: dict[socket.socket, Call] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in (*self.idle, *self.calls):
            connection.close()

    def run(self, seconds: float) -> Results:
        """Sends calls for that long, and returns once each of them has been answered or given up."""
        results, start = Results(), time.perf_counter()
        schedule = (start + number / CALLS_PER_SECOND for number in range(round(seconds * CALLS_PER_SECOND)))
        due = next(schedule, math.inf)
        while self.calls or due < math.inf:
            wake_up = min([due, *(call.due + PATIENCE_SECONDS for call in self.calls.values())])
            # `select` takes its timeout in microseconds. `epoll`, and so asyncio, would round the timeout
            # up to a millisecond, which is more than the latency of a healthy call.
            timeout = max(wake_up - time.perf_counter(), 0)
            for connection in select.select([*self.calls, *self.idle], [], [], timeout)[0]:
                self.receive(connection, results)
            self.give_up_on_late_calls(results)
            while due <= time.perf_counter():
                self.send(Call(due), results)
                due = next(schedule, math.inf)
        return results

    def send(self, call: Call, results: Results) -> None:
        connection = None
        try:
            connection = self.idle.pop() if self.idle else connect(self.port, PATIENCE_SECONDS)
            connection.sendall(REQUEST)
            self.calls[connection] = call
        except OSError:
            results.record(time.perf_counter() - call.due, succeeded=False)
            if connection:
                connection.close()

    def receive(self, connection: socket.socket, results: Results) -> None:
        call = self.calls.get(connection)
        if call is None:
            # An idle connection becomes readable when the proxy closes it.
            self.idle.remove(connection)
            connection.close()
            return
        try:
            chunk = connection.recv(65536)
        except OSError:
            chunk = b""
        call.response += chunk
        if chunk and not call.is_answered():
            return
        results.record(time.perf_counter() - call.due, call.has_succeeded())
        del self.calls[connection]
        if call.ends_connection():
            connection.close()
        else:
            self.idle.append(connection)

    def give_up_on_late_calls(self, results: Results) -> None:
        """Closing the connection is the only way in which an HTTP/1.1 client can cancel a call."""
        now = time.perf_counter()
        for connection, call in list(self.calls.items()):
            if now >= call.due + PATIENCE_SECONDS:
                results.record(PATIENCE_SECONDS, succeeded=False)
                del self.calls[connection]
                connection.close()
