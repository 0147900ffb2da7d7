"""Workloads for the tunnels of gateways that dial out."""

import json
import random

from .contender import Setting
from .data_plane import under_load
from .load import CONNECTIONS, request_once
from .meshes import Meshpact, upstream
from .processes import (
    ALL_CORES,
    HOST,
    LOAD_CORE,
    MEASURED_CORE,
    Figures,
    Process,
    free_port,
    idle_cpu_shares,
)
from .scenarios import RunningScenario

# This spans one heartbeat of every peering stream.
PHASE_SECONDS = 15


def method(setting: Setting) -> str:
    return f"""Tunnels: the two sidecars and the gateways of a path share one core, and a CPU figure is their
        sum over {setting.seconds} s. The paths take turns in a random order. The hub is a server and a
        gateway, through which the peering streams run too. Its memory for each peer is the growth of both
        processes' anonymous resident memory, divided by the number of peers."""


class Site(Meshpact):
    """One cluster. Leaving `with` ends the clusters that it has peered with too."""

    def start_gateway(self, flags: str, cores: frozenset[int] = MEASURED_CORE) -> Process:
        command = f"gateway --http-addr {HOST}:{self.http_port} {flags}"
        return self.spawn([self.setting.programs["meshpact"], *command.split()], cores)

    def start_exporter(self, name: str, mode: str, gateway_flags: str) -> list[Process]:
        """Starts a peer that exports this site's backend. Returns that peer's gateway and sidecar."""
        peer = self.enter_context(Site(self.setting))
        peer.datacenter, peer.backend_port = name, self.backend_port
        peer.start_server(LOAD_CORE)
        token = json.loads(self.call("POST", "/v1/peering/token", {"PeerName": name})[0])["PeeringToken"]
        peer.call("POST", "/v1/peering/establish", {"PeerName": self.datacenter, "PeeringToken": token})
        service = {"Name": "server", "Consumers": [{"Peer": self.datacenter}]}
        for entry in (
            {"Kind": "service-defaults", "Name": "server", "Protocol": mode},
            {"Kind": "exported-services", "Name": "default", "Services": [service]},
        ):
            peer.call("PUT", "/v1/config", entry)
        peer.register("server", free_port(), [])
        return [peer.start_gateway(gateway_flags), peer.spawn(peer.sidecar_command("server"))]

    def start_caller(self, name: str, peer: str, gateway_mode: str) -> tuple[int, Process]:
        """Starts a sidecar that leads to the backend through `peer`. Returns its port, and the sidecar."""
        port = free_port()
        settings = {"DestinationPeer": peer, "MeshGateway": {"Mode": gateway_mode}}
        self.register(name, free_port(), [upstream(port) | settings])
        sidecar = self.spawn(self.sidecar_command(name))
        self.wait_for(lambda: request_once(port))
        return port, sidecar


def requests(hub: Site, mode: str, connections: int = CONNECTIONS) -> Figures:
    """Compares a tunnel with two ordinary gateways, and with the exporter's ordinary gateway alone."""
    hub.backend_port = hub.start_nginx()
    hub.start_server(LOAD_CORE)
    hub_gateway = hub.start_gateway(f"--address {HOST}:{free_port()}")
    exporters = {
        "east": hub.start_exporter("east", mode, f"--address {HOST}:{free_port()}"),
        "shop": hub.start_exporter("shop", mode, "--dial-out"),
    }
    paths = [("tunnel", "shop", "none"), ("two_gateways", "east", "local"), ("one_gateway", "east", "none")]
    figures: Figures = {}
    for path, peer, gateway_mode in random.sample(paths, len(paths)):
        port, sidecar = hub.start_caller(path.replace("_", "-"), peer, gateway_mode)
        _, costs = under_load(hub, port, [hub_gateway, *exporters[peer], sidecar], connections)
        figures |= {f"{path}_us": sum(costs), f"{path}_gateways_us": sum(costs[:2])}
    return dict(sorted(figures.items())) | {
        "ratio_to_two": figures["tunnel_us"] / figures["two_gateways_us"],
        "ratio_to_one": figures["tunnel_us"] / figures["one_gateway_us"],
        "gateways_ratio_to_two": figures["tunnel_gateways_us"] / figures["two_gateways_gateways_us"],
    }


def hub_of(hub: Site, peers: int) -> Figures:
    """Measures the hub while idle, under one call a second to each peer, and after its gateway's crash."""
    server = hub.start_server(ALL_CORES)
    flags = f"--address {HOST}:{free_port()}"
    processes = {"server": server, "gateway": hub.start_gateway(flags, ALL_CORES)}
    hub.call("PUT", "/v1/config", {"Kind": "mesh", "Peering": {"PeerThroughMeshGateways": True}})
    # This succeeds once the gateway has registered.
    hub.wait_for(lambda: hub.call("POST", "/v1/peering/token", {"PeerName": "spoke-0"}))
    empty = {name: it.mib("RssAnon") for name, it in processes.items()}

    def measure(phase: str) -> Figures:
        shares = idle_cpu_shares(list(processes.values()), PHASE_SECONDS)
        kib = {name: (it.mib("RssAnon") - empty[name]) * 1024 / peers for name, it in processes.items()}
        return {
            f"{phase}_kib_per_peer": sum(kib.values()),
            **{f"{phase}_{name}_kib_per_peer": kib[name] for name in processes},
            **{f"{phase}_{name}_cpu_pct": share * 100 for name, share in zip(processes, shares, strict=True)},
        }

    load = RunningScenario(hub, ALL_CORES, "spokes", f"{HOST}:{hub.http_port}", peers)
    figures = load.receive() | measure("idle")
    load.send("call each")
    load.receive()
    load.send(PHASE_SECONDS + 1)
    figures |= measure("busy") | load.receive()
    hub.kill(processes["gateway"])
    hub.start_gateway(flags, ALL_CORES)
    load.send("call each")
    return figures | {"recovery_s": load.receive()["all_answered_s"]}
