"""What one write costs a server, a sidecar and a peer, at one size and at ten times that."""

from collections.abc import Sequence
from functools import partial

from .contender import Setting
from .meshes import upstream
from .processes import MEASURED_CORE, Figures, free_port
from .secured import Secured, mesh_instance
from .sockets import traffic
from .watched_cluster import INHERITING_SERVICES, PROXIES, WatchedCluster
from .write_meter import TURNS, Cycle, WriteMeter, alternate, status

TABLE_SIZES = (500, 5000)
UPSTREAM_SIZES = (100, 1000)
EXPORT_SIZES = (100, 1000)
SHORT_EXPORTS = 10
# This write is itself ten times as large at the larger size, because it names every service.
LONG_EXPORTS = "long_exports"


def compare(name: str, sizes: Sequence[int], costs: Sequence[float]) -> Figures:
    figures = {f"{name}_at_{size}_us": cost for size, cost in zip(sizes, costs, strict=True)}
    return figures | {f"{name}_ratio": costs[1] / costs[0]}


def health_cycle(mesh: Secured) -> Cycle:
    return {"health": lambda turn: mesh.put("catalog/register", mesh_instance("server", 0, status(turn)))}


def start_with_instances(mesh: Secured, instances: int) -> None:
    mesh.start_server(MEASURED_CORE)
    for node in range(instances):
        mesh.put("catalog/register", mesh_instance("server", node))


def server(owner: Secured) -> Figures:
    clusters = [owner.enter_context(WatchedCluster(owner.setting)) for _ in TABLE_SIZES]
    for cluster, size in zip(clusters, TABLE_SIZES, strict=True):
        cluster.start(size)
    meters = [WriteMeter(it, [it.server]) for it in clusters]

    def measure(cycles: Sequence[Cycle]) -> None:
        alternate(list(zip(meters, cycles, strict=True)))

    def exports(name: str, cluster: WatchedCluster, names: int) -> Cycle:
        return {name: lambda turn: cluster.write_exports(names, turn + 1)}

    for cycles in zip(*(it.cycles() for it in clusters), strict=True):
        measure(cycles)
    measure([exports(LONG_EXPORTS, it, it.size) for it in clusters])
    for cluster, meter in zip(clusters, meters, strict=True):
        cluster.write_exports(SHORT_EXPORTS, 0)
        meter.settle()
    measure([exports("exported_services", it, SHORT_EXPORTS) for it in clusters])
    for cluster in clusters:
        cluster.check_watchers()

    figures = Figures()
    for name in meters[0].costs:
        figures |= compare(name, TABLE_SIZES, [it.micros(name) for it in meters])
    figures["worst_ratio"] = max(figures[f"{it}_ratio"] for it in meters[0].costs if it != LONG_EXPORTS)
    for size, meter in zip(TABLE_SIZES, meters, strict=True):
        figures[f"idle_cpu_at_{size}_pct"] = meter.idle_shares[0] * 100
    return figures


def sidecar(owner: Secured) -> Figures:
    def write_resolver(mesh: Secured, number: int, turn: int) -> None:
        mesh.configure_entry("service-resolver", f"svc-{number}", ConnectTimeout=f"{turn + 2}s")

    meshes, meters = [owner.enter_context(Secured(owner.setting)) for _ in TABLE_SIZES], []
    for mesh, resolvers, instances in zip(meshes, TABLE_SIZES, UPSTREAM_SIZES, strict=True):
        start_with_instances(mesh, instances)
        for number in range(resolvers):
            write_resolver(mesh, number, -1)
        mesh.backend_port = free_port()
        mesh.register("client", free_port(), [upstream(free_port())])
        proxy = mesh.start_proxy("sidecar", mesh.create_token("client"), "--sidecar-for client --threads 1")
        meters.append(WriteMeter(mesh, [proxy]))
    runs = list(zip(meters, meshes, strict=True))
    alternate([(meter, {"resolver": partial(write_resolver, mesh, 0)}) for meter, mesh in runs])
    alternate([(meter, health_cycle(mesh)) for meter, mesh in runs])
    # A ratio of two figures that should both be zero would be noise.
    unrelated = zip(TABLE_SIZES, meters, strict=True)
    figures = {f"unrelated_resolver_at_{size}_us": it.micros("resolver") for size, it in unrelated}
    return figures | compare("health", UPSTREAM_SIZES, [it.micros("health") for it in meters])


def peer(owner: Secured) -> Figures:
    meshes, meters, importers = [owner.enter_context(Secured(owner.setting)) for _ in EXPORT_SIZES], [], []
    for mesh, instances in zip(meshes, EXPORT_SIZES, strict=True):
        start_with_instances(mesh, instances)
        importers.append(mesh.start_peer("west"))
        export = {"Name": "server", "Consumers": [{"Peer": "west"}]}
        mesh.configure_entry("exported-services", "default", Services=[export])
        mesh.start_gateway()
        mesh.wait_for_import(importers[-1], "server", instances)
        meters.append(WriteMeter(mesh, [mesh.processes[0], importers[-1].processes[0]]))
    before = [traffic(it.grpc_port) for it in meshes]
    alternate([(meter, health_cycle(mesh)) for meter, mesh in zip(meters, meshes, strict=True)])

    figures = Figures()
    for process, name in enumerate(("exporter", "importer")):
        figures |= compare(name, EXPORT_SIZES, [it.micros("health", process) for it in meters])
    for mesh, meter, importer, start, size in zip(
        meshes, meters, importers, before, EXPORT_SIZES, strict=True
    ):
        end = traffic(mesh.grpc_port)
        total = end.sent + end.received - start.sent - start.received
        figures[f"bytes_at_{size}"] = total / len(meter.costs["health"])
        mesh.put("catalog/register", mesh_instance("server", 0, "critical"))
        mesh.wait_for_import(importer, "server", size - 1)
    return figures


def method(_: Setting) -> str:
    return f"""
        Each figure of write-costs is the mean CPU time of up to {TURNS} writes, less what the process uses
        when idle. A write is sent only once every process has finished with the one before, so no watcher can
        take two as one. The servers keep their state in memory, and have ACLs. In server-writes, the size is
        the number of services, of entries of each kind that can have many, and of keys, sessions, tokens,
        policies and roles. The watchers are {PROXIES} embedded workloads, a gateway, an agent, blocking
        queries, a peer that imports every service by name, and one that imports through a wildcard.
        exported_services writes an entry of {SHORT_EXPORTS} names. long_exports writes one that names every
        service, and so is left out of worst_ratio. default_protocol changes the protocol of the
        {INHERITING_SERVICES} services that set none of their own."""
