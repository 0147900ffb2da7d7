"""Consul and meshpact: a server that speaks Consul's HTTP API and issues certificates, and its sidecars."""

import contextlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from http.client import HTTPConnection, HTTPMessage

from .contender import Contender
from .processes import FAILURES, HOST, LOAD_CORE, BenchError, Command, Process, free_port


def upstream(port: int) -> dict[str, object]:
    """The upstream by which a sidecar leads from a local port to "server"."""
    return {"DestinationName": "server", "LocalBindAddress": HOST, "LocalBindPort": port}


class Mesh(Contender):
    # The headers that `call` sends.
    headers: Mapping[str, str] = {}

    def server_command(self) -> Command:
        raise NotImplementedError

    def sidecar_command(self, service: str) -> Command:
        raise NotImplementedError

    def configure(self) -> None:
        """Sets the protocol, and lets only "client" reach "server"."""
        sources = [{"Name": "client", "Action": "allow"}, {"Name": "*", "Action": "deny"}]
        self.call("PUT", "/v1/config", {"Kind": "service-defaults", "Name": "server", "Protocol": self.mode})
        self.call("PUT", "/v1/config", {"Kind": "service-intentions", "Name": "server", "Sources": sources})

    def new_data_directory(self) -> str:
        return self.enter_context(tempfile.TemporaryDirectory(dir=self.setting.directory))

    def open_api(self) -> HTTPConnection:
        return self.enter_context(contextlib.closing(HTTPConnection(HOST, self.http_port, timeout=20)))

    def call(self, method: str, path: str, body: object = None) -> tuple[bytes, HTTPMessage]:
        try:
            self.api.request(method, path, None if body is None else json.dumps(body).encode(), self.headers)
            response = self.api.getresponse()
            answer = response.read()
        except FAILURES:
            # So that the next call connects anew.
            self.api.close()
            raise
        if response.status != 200:
            raise BenchError(f"{method} {path}: {response.status} {answer[:200]!r}")
        return answer, response.headers

    def attach(self, port: int) -> None:
        """Directs `call` to `port`."""
        self.http_port: int = port
        self.api: HTTPConnection = self.open_api()

    def check_serving(self) -> None:
        """Raises until a new server takes writes."""
        self.call("PUT", "/v1/kv/ready", "yes")

    def start_server(self, cores: frozenset[int]) -> Process:
        self.attach(free_port())
        self.dns_port: int = free_port()
        self.grpc_port: int = free_port()
        server = self.spawn(self.server_command(), cores)
        self.wait_for(self.check_serving)
        return server

    def register(
        self,
        name: str,
        sidecar_port: int,
        upstreams: list[dict[str, object]],
        instance: str | None = None,
        address: str = HOST,
    ) -> None:
        sidecar = {
            "Address": address,
            "Port": sidecar_port,
            # In place of the usual TCP check, which takes up to 10 s to pass.
            "Checks": [{"Name": "up", "TTL": "1h", "Status": "passing"}],
            "Proxy": {"Config": {"bind_address": self.listen_host}, "Upstreams": upstreams},
        }
        service = {"ID": instance or name, "Name": name, "Address": HOST, "Port": self.backend_port}
        self.call("PUT", "/v1/agent/service/register", service | {"Connect": {"SidecarService": sidecar}})

    def prepare(self) -> None:
        self.start_server(LOAD_CORE)
        self.configure()
        # Only the first instance's sidecar runs. It answers at the other instances' addresses too.
        for number, address in enumerate(self.endpoints):
            self.register("server", self.mesh_port, [], f"server-{number}" if number else None, address)
        self.register(self.identity, free_port(), [upstream(self.port)])
        self.wait_for(self.check_ready)

    def check_ready(self) -> None:
        """A proxy of Consul's that asks for its leaf too early backs off for seconds."""
        sidecars = json.loads(self.call("GET", "/v1/health/connect/server?passing")[0])
        if not sidecars or not json.loads(self.call("GET", "/v1/connect/ca/roots")[0])["Roots"]:
            raise BenchError("the mesh has no root or no sidecar yet")

    def inbound_command(self) -> Command:
        return self.sidecar_command("server")

    def outbound_command(self) -> Command:
        return self.sidecar_command(self.identity)


class Consul(Mesh):
    """A single server with a data directory, and the built-in proxy. This needs Consul 1.14 or later."""

    name = "consul"
    modes = ("tcp",)

    def server_command(self) -> Command:
        ports = {"http": self.http_port, "dns": self.dns_port, "server": free_port(), "serf_lan": free_port()}
        config = {
            "node_name": "bench",
            "server": True,
            "bootstrap_expect": 1,
            "data_dir": self.new_data_directory(),
            # Consul recommends this for production. It also shortens the first election.
            "performance": {"raft_multiplier": 1},
            "connect": {"enabled": True},
            "bind_addr": HOST,
            "advertise_addr": HOST,
            "client_addr": HOST,
            "log_level": "err",
            "disable_update_check": True,
            "disable_anonymous_signature": True,
            "limits": {"http_max_conns_per_client": 10000},
            "ports": ports | {"serf_wan": -1, "grpc": -1, "grpc_tls": -1, "https": -1},
        }
        file = self.write("consul.json", json.dumps(config))
        return [self.setting.programs["consul"], "agent", "-config-file", file]

    def sidecar_command(self, service: str) -> Command:
        flags = f"connect proxy -http-addr {HOST}:{self.http_port} -sidecar-for {service} -log-level err"
        return [self.setting.programs["consul"], *flags.split()]


class Meshpact(Mesh):
    name = "meshpact"
    datacenter = "hub"
    server_flags: Sequence[str] = ("--dev",)

    def server_command(self) -> Command:
        ports = {"http": self.http_port, "grpc": self.grpc_port, "dns": self.dns_port}
        flags = [f"--{name}-addr={HOST}:{port}" for name, port in ports.items()]
        flags += [*self.server_flags, f"--datacenter={self.datacenter}"]
        return [self.setting.programs["meshpact"], "server", *flags]

    def sidecar_command(self, service: str) -> Command:
        flags = f"sidecar --http-addr {HOST}:{self.http_port} --sidecar-for {service} --threads 1"
        return [self.setting.programs["meshpact"], *flags.split()]


class DurableMeshpact(Meshpact):
    """Its server has a data directory, like the Consul server that it is compared with."""

    def server_command(self) -> Command:
        self.server_flags = [f"--data-dir={self.new_data_directory()}"]
        return super().server_command()
