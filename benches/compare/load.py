"""The clients that make the load."""

import socket
import struct
import time
from collections.abc import Sequence
from pathlib import Path

from .processes import HOST, BenchError, Command, run

BODY = b"hello, mesh\n"
REQUEST = b"GET / HTTP/1.1\r\nHost: server\r\n\r\n"
CONNECTIONS = 32
DNS_IN_FLIGHT = 16


def connect(port: int, timeout: float = 10, host: str = HOST) -> socket.socket:
    connection = socket.create_connection((host, port), timeout)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def exchange(connection: socket.socket) -> None:
    """One request to the backend, and its whole answer."""
    connection.sendall(REQUEST)
    answer = b""
    while not answer.endswith(BODY):
        chunk = connection.recv(4096)
        answer += chunk
        if not chunk or len(answer) > 4096 or not b"HTTP/1.1 200".startswith(answer[:12]):
            raise BenchError(f"a bad answer: {answer[:80]!r}")


def request_once(port: int, host: str = HOST) -> None:
    with connect(port, timeout=2, host=host) as connection:
        exchange(connection)


def ping_pong(port: int, seconds: float, host: str = HOST) -> tuple[float, float]:
    """The median and 99th percentile in microseconds. wrk's are padded for coordinated omission."""
    samples, deadline = [], time.perf_counter() + seconds
    with connect(port, host=host) as connection:
        while (start := time.perf_counter()) < deadline:
            exchange(connection)
            samples.append((time.perf_counter() - start) * 1e6)
    samples.sort()
    return samples[len(samples) // 2], samples[len(samples) * 99 // 100]


def wrk_command(
    port: int,
    seconds: int,
    path: str = "/",
    options: Sequence[str] = (),
    connections: int = CONNECTIONS,
    host: str = HOST,
) -> Command:
    """The last line that this command prints holds its requests, microseconds and errors."""
    script = Path(__file__).with_name("summary.lua")
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "10s", *options]
    authority = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return [*command, "-s", script, f"http://{authority}{path}"]


def wrk(port: int, seconds: int, path: str = "/") -> tuple[float, float]:
    """Requests, and the seconds that they took."""
    return wrk_result(run(wrk_command(port, seconds, path), seconds + 20))


def wrk_result(output: str) -> tuple[float, float]:
    """Reads the requests and seconds from wrk's output. A run in which over 0.1% fail is no measurement."""
    requests, microseconds, errors = map(float, output.splitlines()[-1].split())
    if not requests or errors > requests / 1000:
        raise BenchError(f"{errors:.0f} errors in {requests:.0f} requests")
    return requests, microseconds / 1e6


def dns_queries(port: int, service: str, seconds: float) -> tuple[float, float]:
    """Answers to A queries over UDP, and the seconds that they took."""
    labels = b"".join(bytes([len(label)]) + label.encode() for label in (service, "service", "consul", ""))
    question = struct.pack(">5H", 0x0100, 1, 0, 0, 0) + labels + struct.pack(">2H", 1, 1)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
        client.settimeout(5)
        client.connect((HOST, port))
        sent, answers, start = 0, 0, time.perf_counter()
        while (sending := time.perf_counter() - start < seconds) or answers < sent:
            while sending and sent - answers < DNS_IN_FLIGHT:
                client.send(struct.pack(">H", sent % 65536) + question)
                sent += 1
            reply = client.recv(4096)
            if reply[3] & 15 or reply[6:8] == b"\0\0":
                raise BenchError("a DNS reply holds an error or no answer")
            answers += 1
        return answers, time.perf_counter() - start
