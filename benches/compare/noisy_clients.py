"""HTTP clients that misbehave. This runs as a program, whose arguments are a behaviour and a port.

The program runs until SIGINT, and then prints its figures as JSON.
"""

import contextlib
import json
import signal
import socket
import struct
import sys
import time
from collections import deque
from collections.abc import Callable

from .processes import HOST, Figures

STALLED_READERS = 200
CANCELLING_CALLERS = 64
CANCEL_AFTER_SECONDS = 0.01


def send_request(port: int, path: str) -> socket.socket:
    connection = socket.socket()
    # A small buffer keeps this end's kernel from reading much of the response on the client's behalf.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    # With a linger time of zero, closing sends a reset. A proxy could take a plain close for a half-close,
    # and carry on with the request.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.connect((HOST, port))
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: server\r\n\r\n".encode())
    return connection


def stall(port: int, is_stopped: Callable[[], bool]) -> Figures:
    """Asks for a huge response many times and reads nothing. Counts the responses that did begin."""
    connections, begun = [send_request(port, "/huge") for _ in range(STALLED_READERS)], 0
    while not is_stopped():
        time.sleep(0.01)
    for connection in connections:
        with connection, contextlib.suppress(OSError):
            begun += connection.recv(12, socket.MSG_DONTWAIT) == b"HTTP/1.1 200"
    return {"west_stalled": begun}


def cancel(port: int, is_stopped: Callable[[], bool]) -> Figures:
    """Sends requests, and cancels each once the sidecar has had a moment to forward it."""
    in_flight: deque[tuple[float, socket.socket]] = deque()
    start, cancelled = time.perf_counter(), 0
    while not is_stopped():
        if len(in_flight) == CANCELLING_CALLERS:
            deadline, connection = in_flight.popleft()
            time.sleep(max(deadline - time.perf_counter(), 0))
            connection.close()
            cancelled += 1
        connection = send_request(port, "/slow")
        in_flight.append((time.perf_counter() + CANCEL_AFTER_SECONDS, connection))
    return {"west_cancelled_per_s": cancelled / (time.perf_counter() - start)}


def main(behaviour: str, port: str) -> None:
    # The signal stays pending, so that it cannot interrupt a client halfway through a step.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    client = {"stalling": stall, "cancelling": cancel}[behaviour]
    print(json.dumps(client(int(port), lambda: signal.SIGINT in signal.sigpending())))


if __name__ == "__main__":
    main(*sys.argv[1:])
