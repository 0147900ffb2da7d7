"""Every workload, and who runs it."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from . import bad_instance, control_plane, data_plane, noisy_peer
from .contender import Contender
from .envoy import Envoy, EnvoyH2
from .haproxy import HAProxy, HAProxyH2
from .meshes import Consul, Meshpact
from .peers import East
from .processes import ALL_CORES, HOST, MEASURED_CORE, Figures, run
from .replicas import ReplicatedEnvoy, ReplicatedMeshpact

CONTENDERS: list[type[Contender]] = [Meshpact, Envoy, EnvoyH2, HAProxy, HAProxyH2, Consul]
TCP, HTTP = ([it for it in CONTENDERS if mode in it.modes] for mode in ("tcp", "http"))


def scenario(mesh: Meshpact, cores: frozenset[int], *arguments: str | int) -> Figures:
    """One of those in benches/scenarios."""
    return dict(json.loads(run([mesh.setting.programs["scenarios"], *arguments], 600, cores)))


def hub(mesh: Meshpact) -> Figures:
    server = mesh.start_server(ALL_CORES)
    return scenario(mesh, ALL_CORES, "hub", f"{HOST}:{mesh.http_port}") | {"peak_mib": server.mib("VmHWM")}


Workloads = dict[str, tuple[Callable[[Any], Figures], Sequence[type[Contender]]]]

BAD_INSTANCE: Workloads = {
    f"{it}-instance": (partial(bad_instance.measure, fault=it), [ReplicatedMeshpact, ReplicatedEnvoy])
    for it in bad_instance.FAULTS
}
NOISY_PEER: Workloads = {
    f"{it}-peer": (partial(noisy_peer.measure, noise=it), [East]) for it in noisy_peer.NOISES
}
# A group's name selects all of its workloads. The description of its method is printed with their figures.
GROUPS = {"bad-instance": (BAD_INSTANCE, bad_instance.method), "noisy-peer": (NOISY_PEER, noisy_peer.method)}

WORKLOADS: Workloads = {
    "refusal": (data_plane.refusal, CONTENDERS),
    "tcp": (lambda it: data_plane.requests(it, "tcp"), TCP),
    "http": (lambda it: data_plane.requests(it, "http"), HTTP),
    "in-process": (lambda it: scenario(it, MEASURED_CORE, "calls", it.setting.seconds), [Meshpact]),
    "tcp-latency": (lambda it: data_plane.latency(it, "tcp"), TCP),
    "http-latency": (lambda it: data_plane.latency(it, "http"), HTTP),
    "bulk": (data_plane.bulk, TCP),
    "connections": (lambda it: data_plane.requests(it, "tcp", ("-H", "Connection: close")), TCP),
    "memory": (data_plane.memory, TCP),
    "server": (lambda it: control_plane.queries(it, 10_000), [Meshpact, Consul]),
    "large-server": (lambda it: control_plane.queries(it, 100_000), [Meshpact]),
    "one-node": (control_plane.one_node, [Meshpact]),
    "decisions": (lambda it: scenario(it, MEASURED_CORE, "decisions"), [Meshpact]),
    "peer": (lambda it: scenario(it, ALL_CORES, "health", 100, 0), [Meshpact]),
    "frozen-peer": (lambda it: scenario(it, ALL_CORES, "health", 100, 1), [Meshpact]),
    "large-peer": (lambda it: scenario(it, ALL_CORES, "health", 1000, 0), [Meshpact]),
    "hub": (hub, [Meshpact]),
    **BAD_INSTANCE,
    **NOISY_PEER,
}


def expand(names: Sequence[str]) -> list[str]:
    """Replaces the name of each group by the names of its workloads."""
    return list(dict.fromkeys(it for name in names for it in (GROUPS[name][0] if name in GROUPS else [name])))
