"""A meshpact server with ACLs, and the programs that attach to it, each with a token of its own."""

import json
import tempfile
from pathlib import Path
from typing import Any

from .contender import Setting
from .control_plane import instance
from .meshes import Meshpact
from .processes import HOST, LOAD_CORE, BenchError, Process, free_port
from .scenarios import Proxy

READ_CATALOG = 'service_prefix "" { policy = "read" } node_prefix "" { policy = "read" }'


def mesh_instance(service: str, node: int, status: str = "passing") -> dict[str, Any]:
    """A registration that proxies count as an endpoint. None of them connects to it."""
    registration: dict[str, Any] = instance(service, node, status)
    registration["Service"]["Connect"] = {"Native": True}
    return registration


class Secured(Meshpact):
    """`call` sends the management token."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.server_flags = ["--dev", "--acl"]
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(dir=setting.directory)))

    def check_serving(self) -> None:
        self.token: str = self.put("acl/bootstrap")["SecretID"]
        self.headers = {"X-Consul-Token": self.token}

    def put(self, path: str, body: object = None) -> Any:
        return json.loads(self.call("PUT", f"/v1/{path}", body)[0] or "null")

    def configure_entry(self, kind: str, name: str, **fields: object) -> None:
        if self.put("config", {"Kind": kind, "Name": name, **fields}) is not True:
            raise BenchError(f"the {kind} entry {name} has not been written")

    def create_token(self, service: str | None = None, rules: str | None = None) -> str:
        """Returns the secret of a token that has the identity of `service`, and `rules`."""
        token: dict[str, object] = {"ServiceIdentities": [{"ServiceName": service}] if service else []}
        if rules:
            policy = self.put("acl/policy", {"Name": f"for-{service or 'agent'}", "Rules": rules})
            token["Policies"] = [{"ID": policy["ID"]}]
        return str(self.put("acl/token", token)["SecretID"])

    def plan_proxy(self, service: str, upstreams: list[str]) -> Proxy:
        return {"service": service, "token": self.create_token(service), "upstreams": upstreams}

    def start_program(self, role: str, token: str, flags: str) -> Process:
        token_file = self.directory / f"{role}.token"
        token_file.write_text(token)
        program = self.setting.programs["meshpact"]
        return self.spawn([program, role, *flags.split(), "--token-file", token_file], LOAD_CORE)

    def start_proxy(self, role: str, token: str, flags: str) -> Process:
        """Starts a sidecar or a gateway, and waits until it is ready."""
        admin = self.enter_context(Meshpact(self.setting))
        admin.attach(free_port())
        addresses = f"--http-addr {HOST}:{self.http_port} --admin-addr {HOST}:{admin.http_port}"
        proxy = self.start_program(role, token, f"{flags} {addresses}")
        self.wait_for(lambda: admin.call("GET", "/ready"), 120)
        return proxy

    def start_gateway(self) -> Process:
        token = self.create_token("mesh-gateway", 'mesh = "write" peering = "read"')
        return self.start_proxy("gateway", token, f"--address {HOST}:{free_port()}")

    def start_agent(self) -> Meshpact:
        """Returns the agent's API, whose `call` sends the management token."""
        agent = self.enter_context(Meshpact(self.setting))
        agent.attach(free_port())
        agent.headers = self.headers
        token = self.create_token(rules=f'node "agent" {{ policy = "write" }} {READ_CATALOG}')
        flags = f"""--server {HOST}:{self.http_port} --node agent --data-dir {self.directory / "agent"}
            --http-addr {HOST}:{agent.http_port} --dns-addr {HOST}:{free_port()} --advertise {HOST}"""
        self.start_program("agent", token, flags)
        self.wait_for(lambda: agent.call("GET", "/v1/agent/services"))
        return agent

    def start_peer(self, name: str) -> Meshpact:
        """Starts a server without ACLs, which dials this one."""
        peer = self.enter_context(Meshpact(self.setting))
        peer.datacenter = name
        self.processes.append(peer.start_server(LOAD_CORE))
        token = json.loads(self.call("POST", "/v1/peering/token", {"PeerName": name})[0])["PeeringToken"]
        peer.call("POST", "/v1/peering/establish", {"PeerName": self.datacenter, "PeeringToken": token})
        return peer

    def wait_for_import(self, peer: Meshpact, service: str, passing: int) -> None:
        """Waits until `peer` lists exactly this many passing instances of `service`."""

        def check() -> None:
            path = f"/v1/health/service/{service}?passing&peer={self.datacenter}"
            if (count := len(json.loads(peer.call("GET", path)[0]))) != passing:
                raise BenchError(f"{peer.datacenter} has {count} passing instances of {service}")

        self.wait_for(check, 60)
