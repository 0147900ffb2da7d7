"""One short-lived deployment of a pair of proxies."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import ClassVar, TypeVar

from .load import BODY, connect, request_once
from .processes import FAILURES, HOST, LOAD_CORE, MEASURED_CORE, BenchError, Command, Process, free_port

T = TypeVar("T")

ANSWER_ALL = f'location / {{ return 200 "{BODY.decode()}"; }}'
# Debian and Ubuntu install nginx's modules here.
NGINX_MODULES = "/usr/lib/nginx/modules"


@dataclass
class Setting:
    """What all measurements share."""

    programs: dict[str, Path]
    directory: Path
    seconds: int
    fault_seconds: int
    noise_seconds: int
    service_ms: int
    has_equal_priorities: bool
    profile_directory: Path | None


class Contender(contextlib.ExitStack):
    """Leaving `with` ends all that it has started.

    The inbound proxy listens on `mesh_port`, lets in only the identity "client", and passes on to
    `backend_port`. The outbound proxy listens on `host` and `port`, presents `identity`, and reaches the
    inbound proxy at each of the addresses in `endpoints`.
    """

    name: ClassVar[str]
    modes: ClassVar[tuple[str, ...]] = ("tcp", "http")
    host: ClassVar[str] = HOST
    endpoints: Sequence[str] = (HOST,)
    # This is how long `wait_for` keeps trying, unless it is told otherwise.
    patience_seconds: float = 20

    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.setting = setting
        self.processes: list[Process] = []
        self.proxies: list[Process] = []

    @property
    def listen_host(self) -> str:
        """The address on which the inbound proxy and the backend listen."""
        return self.endpoints[0] if len(self.endpoints) == 1 else "0.0.0.0"

    def host_for(self, turn: int) -> str:
        """Returns the address to dial so that successive connections go to different endpoints."""
        return self.host

    def choose_ports(self) -> tuple[int, int]:
        """Returns `port` and `mesh_port`."""
        return free_port(), free_port()

    def prepare(self) -> None:
        """Runs before the proxies start."""

    def inbound_command(self) -> Command:
        raise NotImplementedError

    def outbound_command(self) -> Command:
        raise NotImplementedError

    def spawn(
        self,
        command: Command,
        cores: frozenset[int] = MEASURED_CORE,
        policy: int = os.SCHED_OTHER,
        is_piped: bool = False,
    ) -> Process:
        process = self.enter_context(Process(command, cores, self.setting.directory, policy, is_piped))
        self.processes.append(process)
        return process

    def kill(self, process: Process) -> None:
        """Ends a process without warning. Its end does not count as a failure."""
        self.processes.remove(process)
        process.child.kill()
        process.child.wait()

    def write(self, name: str, text: str) -> Path:
        path = self.setting.directory / name
        path.write_text(text)
        return path

    def check_alive(self) -> None:
        for process in self.processes:
            process.check_alive()

    def proxies_mib(self, field: str) -> float:
        return sum(proxy.mib(field) for proxy in self.proxies)

    def wait_for(self, attempt: Callable[[], T], seconds: float | None = None) -> T:
        """Repeats `attempt` until it stops raising."""
        seconds = seconds or self.patience_seconds
        deadline = time.monotonic() + seconds
        while True:
            self.check_alive()
            try:
                return attempt()
            except FAILURES as error:
                if time.monotonic() > deadline:
                    raise BenchError(f"not ready after {seconds} s: {error}") from error
                time.sleep(0.002)

    def start_proxies(self, mode: str, backend_port: int, identity: str = "client") -> None:
        self.mode, self.backend_port, self.identity = mode, backend_port, identity
        self.port, self.mesh_port = self.choose_ports()
        self.prepare()
        self.proxies.append(self.spawn(self.inbound_command()))
        self.wait_for(lambda: connect(self.mesh_port).close())
        self.proxies.append(self.spawn(self.outbound_command()))

    def start_nginx(
        self,
        locations: str = ANSWER_ALL,
        modules: Sequence[str] = (),
        cores: frozenset[int] = LOAD_CORE,
        policy: int = os.SCHED_OTHER,
    ) -> int:
        port = free_port()
        loads = " ".join(f"load_module {NGINX_MODULES}/{it}.so;" for it in modules)
        paths = " ".join(
            f"{it}_temp_path tmp;" for it in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        config = f"""
            {loads} daemon off; master_process off; pid nginx.pid; error_log stderr crit;
            events {{ worker_connections 8192; }}
            http {{
                access_log off; server_tokens off; {paths}
                keepalive_requests 1000000000; keepalive_timeout 600s;
                server {{
                    listen {self.listen_host}:{port} backlog=4096;
                    location = /status {{ stub_status; }}
                    {locations}
                }}
            }}"""
        command: Command = ["nginx", "-p", self.setting.directory, "-c", self.write("nginx.conf", config)]
        self.spawn(command, cores, policy)
        self.wait_for(lambda: request_once(port))
        return port

    def requests_received(self) -> int:
        """Returns how many requests have reached nginx so far."""
        with contextlib.closing(HTTPConnection(HOST, self.backend_port, timeout=10)) as connection:
            connection.request("GET", "/status")
            # The third line holds the totals of accepted connections, handled connections and requests.
            return int(connection.getresponse().read().splitlines()[2].split()[2])

    def serve(self, mode: str) -> None:
        """Starts the whole chain in front of nginx, and waits for its first answer."""
        self.start_proxies(mode, self.start_nginx())
        self.wait_for(lambda: request_once(self.port, self.host))
