"""Every workload, and who runs it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from . import (
    bad_instance,
    control_plane,
    counts,
    data_plane,
    endpoints,
    fleet,
    noisy_peer,
    tunnels,
    write_costs,
)
from .contender import Contender
from .envoy import Envoy, EnvoyH2
from .haproxy import HAProxy, HAProxyH2
from .meshes import Consul, DurableMeshpact, Meshpact
from .peers import East
from .processes import ALL_CORES, HOST, MEASURED_CORE, Figures, idle_cpu_shares
from .replicas import ReplicatedEnvoy, ReplicatedMeshpact
from .scenarios import RunningScenario, scenario
from .secured import Secured
from .ztunnel import Ztunnel

CONTENDERS: list[type[Contender]] = [DurableMeshpact, Envoy, EnvoyH2, HAProxy, HAProxyH2, Ztunnel, Consul]
TCP, HTTP = ([it for it in CONTENDERS if mode in it.modes] for mode in ("tcp", "http"))
# This spans one heartbeat of every peering stream.
HUB_IDLE_SECONDS = 15


def hub(mesh: Meshpact, peers: int, common_services: int) -> Figures:
    """Every peer imports the common services, and each other service has ten importers."""
    server = mesh.start_server(ALL_CORES)
    load = RunningScenario(mesh, ALL_CORES, "hub", f"{HOST}:{mesh.http_port}", peers, common_services)
    figures = load.receive()
    figures["idle_cpu_pct"] = idle_cpu_shares([server], HUB_IDLE_SECONDS)[0] * 100
    memory = {"resident_mib": server.mib("VmRSS"), "peak_mib": server.mib("VmHWM")}
    return figures | memory | {"load_resident_mib": load.process.mib("VmRSS")}


Workloads = dict[str, tuple[Callable[[Any], Figures], Sequence[type[Contender]]]]

DATA_PLANE: Workloads = {
    "tcp": (lambda it: data_plane.requests(it, "tcp"), TCP),
    "http": (lambda it: data_plane.requests(it, "http"), HTTP),
    "tcp-latency": (lambda it: data_plane.latency(it, "tcp"), TCP),
    "http-latency": (lambda it: data_plane.latency(it, "http"), HTTP),
    "bulk": (data_plane.bulk, TCP),
    "connections": (lambda it: data_plane.requests(it, "tcp", ("-H", "Connection: close")), TCP),
    "memory": (data_plane.memory, TCP),
}
BAD_INSTANCE: Workloads = {
    f"{it}-instance": (partial(bad_instance.measure, fault=it), [ReplicatedMeshpact, ReplicatedEnvoy])
    for it in bad_instance.FAULTS
}
NOISY_PEER: Workloads = {
    f"{it}-peer": (partial(noisy_peer.measure, noise=it), [East]) for it in noisy_peer.NOISES
}
WRITE_COSTS: Workloads = {
    "server-writes": (write_costs.server, [Secured]),
    "sidecar-writes": (write_costs.sidecar, [Secured]),
    "peer-writes": (write_costs.peer, [Secured]),
}
TUNNELS: Workloads = {
    "tunnel-tcp": (partial(tunnels.requests, mode="tcp"), [tunnels.Site]),
    "tunnel-http": (partial(tunnels.requests, mode="http"), [tunnels.Site]),
    "tunnel-one-connection": (partial(tunnels.requests, mode="tcp", connections=1), [tunnels.Site]),
    "tunnel-hub": (partial(tunnels.hub_of, peers=1000), [tunnels.Site]),
}
COUNTS: Workloads = {
    f"{it}-counts": (partial(counts.measure, case=it), [counts.ProfiledMeshpact]) for it in counts.CASES
}
# A group's name selects all of its workloads. The description of its method is printed with their figures.
GROUPS = {
    "data-plane": (DATA_PLANE, data_plane.method),
    "counts": (COUNTS, counts.method),
    "bad-instance": (BAD_INSTANCE, bad_instance.method),
    "noisy-peer": (NOISY_PEER, noisy_peer.method),
    "write-costs": (WRITE_COSTS, write_costs.method),
    "tunnels": (TUNNELS, tunnels.method),
}

WORKLOADS: Workloads = {
    "refusal": (data_plane.refusal, CONTENDERS),
    **DATA_PLANE,
    "endpoints": (endpoints.measure, [Meshpact, Envoy, HAProxy, Ztunnel]),
    "in-process": (lambda it: scenario(it, MEASURED_CORE, "calls", it.setting.seconds), [Meshpact]),
    **COUNTS,
    "server": (lambda it: control_plane.queries(it, 10_000), [DurableMeshpact, Consul]),
    # These two show how costs grow with the catalog. Their state is in memory, so that filling it is quick.
    "small-server": (lambda it: control_plane.queries(it, 10_000), [Meshpact]),
    "large-server": (lambda it: control_plane.queries(it, 100_000), [Meshpact]),
    "one-node": (control_plane.one_node, [Meshpact]),
    "decisions": (lambda it: scenario(it, MEASURED_CORE, "decisions"), [Meshpact]),
    "peer": (lambda it: scenario(it, ALL_CORES, "health", 100, 0), [Meshpact]),
    "frozen-peer": (lambda it: scenario(it, ALL_CORES, "health", 100, 1), [Meshpact]),
    "large-peer": (lambda it: scenario(it, ALL_CORES, "health", 1000, 0), [Meshpact]),
    "hub": (partial(hub, peers=100, common_services=0), [Meshpact]),
    "hub-1000": (partial(hub, peers=1000, common_services=1), [Meshpact]),
    "fleet": (fleet.measure, [Secured]),
    **WRITE_COSTS,
    **BAD_INSTANCE,
    **NOISY_PEER,
    **TUNNELS,
}


def expand(names: Sequence[str]) -> list[str]:
    """Replaces the name of each group by the names of its workloads."""
    return list(dict.fromkeys(it for name in names for it in (GROUPS[name][0] if name in GROUPS else [name])))
