"""One server on a data directory, with 100,000 instances and 5,000 proxies, which are all in one process."""

import time
from functools import partial
from statistics import median

from .processes import (
    ALL_CORES,
    HOST,
    BenchError,
    CpuMeter,
    Figures,
    Process,
    idle_cpu_shares,
    wait_until_asleep,
)
from .scenarios import Delays, Proxies, scenario
from .secured import Secured
from .sockets import traffic

SERVICES = 1000
PROXIES = 5000
PROXIED_SERVICES = 100
UPSTREAMS = 3
DENIES = 21
# The caller that the timed intentions allow and deny.
CALLER = "caller"
# A client closes the connection that fetched its certificate after 30 to 60 s without a request.
POOL_SECONDS = 65
IDLE_SECONDS = 10
MIB = 1 << 20


def upstreams_of(service: int) -> list[str]:
    return [f"svc-{(service * UPSTREAMS + it) * 3 % SERVICES}" for it in range(1, UPSTREAMS + 1)]


def write_intentions(mesh: Secured, destination: str, action: str | None = None) -> None:
    """A service allows three other callers. Without an `action`, the entry leaves `CALLER` to `*`."""
    sources = [] if destination == "*" else [{"Name": f"web-{it}", "Action": "allow"} for it in range(3)]
    sources += [{"Name": CALLER, "Action": action}] if action else []
    mesh.configure_entry("service-intentions", destination, Sources=sources)


def measure(mesh: Secured) -> Figures:
    # A proxy has a second connection while it starts.
    limit = f"--limit=max_connections={3 * PROXIES}"
    mesh.server_flags = ["--acl", f"--data-dir={mesh.directory / 'server'}", limit]
    server = mesh.start_server(ALL_CORES)
    scenario(mesh, ALL_CORES, "fill", f"{HOST}:{mesh.http_port}", mesh.token, SERVICES)
    for service in range(SERVICES):
        write_intentions(mesh, f"svc-{service}")
    write_intentions(mesh, "*", "allow")
    services = (it % PROXIED_SERVICES for it in range(PROXIES))
    plans = [mesh.plan_proxy(f"svc-{it}", upstreams_of(it)) for it in services]
    figures = {"resident_without_proxies_mib": server.mib("VmRSS")}

    meter, start = CpuMeter([server]), time.monotonic()
    proxies = Proxies(mesh, ALL_CORES, plans)
    first_sync = traffic(mesh.http_port)
    figures |= {
        "first_sync_s": time.monotonic() - start,
        "first_sync_server_cpu_s": meter.seconds(),
        "first_sync_load_cpu_s": proxies.process.cpu_seconds(),
        "first_sync_sent_mib": first_sync.sent / MIB,
        "first_sync_connections": first_sync.connections,
    }
    figures |= idle(mesh, server, proxies)
    figures |= denies(mesh, server, proxies, "deny", [f"svc-{it}" for it in range(DENIES)])
    figures |= denies(mesh, server, proxies, "wildcard_deny", ["*"] * DENIES)
    figures |= delivery(mesh, server, proxies)
    figures["peak_mib"] = server.mib("VmHWM")
    return figures | restart(mesh, server, proxies)


def idle(mesh: Secured, server: Process, proxies: Proxies) -> Figures:
    deadline = time.monotonic() + POOL_SECONDS
    # One connection is this process's own.
    while traffic(mesh.http_port).connections > PROXIES + 1 and time.monotonic() < deadline:
        time.sleep(2)
    server_share, load_share = idle_cpu_shares([server, proxies.process], IDLE_SECONDS)
    connections = traffic(mesh.http_port).connections
    if connections < PROXIES:
        raise BenchError(f"the server has only {connections} connections")
    # The server may have closed this process's connection by now.
    mesh.api.close()
    return {
        "connections": connections,
        "resident_mib": server.mib("VmRSS"),
        "idle_cpu_pct": server_share * 100,
        "load_resident_mib": proxies.process.mib("VmRSS"),
        "load_idle_cpu_pct": load_share * 100,
    }


def denies(mesh: Secured, server: Process, proxies: Proxies, name: str, destinations: list[str]) -> Figures:
    """Denies `CALLER` at each destination in turn. The server's CPU time includes its heartbeats."""
    delays: list[Delays] = []
    server_meter = CpuMeter([server])
    for destination in destinations:
        write = partial(write_intentions, mesh, destination)
        delays.append(proxies.time_decision(CALLER, destination, False, partial(write, "deny")))
        undo = partial(write, "allow" if destination == "*" else None)
        proxies.time_decision(CALLER, destination, True, undo)
    return {
        f"{name}_p50_ms": median(it.last for it in delays) * 1e3,
        f"{name}_max_ms": max(it.last for it in delays) * 1e3,
        f"{name}_to_half_p50_ms": median(it.median for it in delays) * 1e3,
        f"{name}_server_cpu_ms": server_meter.seconds() * 1e3 / (2 * len(destinations)),
        f"{name}_load_cpu_ms": median(it.cpu for it in delays) * 1e3,
    }


def delivery(mesh: Secured, server: Process, proxies: Proxies) -> Figures:
    """Times a wildcard deny until it is in every proxy's socket, which is the server's part of the delay.

    The proxies are frozen meanwhile, as if they used other machines' cores. They must then get the deny while
    the server is frozen, which proves that it had been sent.
    """
    delays = []

    def deny() -> None:
        proxies.process.freeze()
        start = time.monotonic()
        write_intentions(mesh, "*", "deny")
        wait_until_asleep([server])
        delays.append((time.monotonic() - start) * 1e3)
        server.freeze()
        proxies.process.thaw()

    for _ in range(DENIES):
        proxies.time_decision(CALLER, "*", False, deny)
        server.thaw()
        proxies.time_decision(CALLER, "*", True, partial(write_intentions, mesh, "*", "allow"))
    return {"wildcard_deny_sent_p50_ms": median(delays), "wildcard_deny_sent_max_ms": max(delays)}


def restart(mesh: Secured, server: Process, proxies: Proxies) -> Figures:
    """Kills the server and starts it again. A proxy is current once it holds a deny from the new one."""
    figures = Figures()

    def start_and_deny() -> None:
        start = time.monotonic()
        mesh.spawn(mesh.server_command(), ALL_CORES)
        mesh.wait_for(lambda: write_intentions(mesh, "*", "deny"), 60)
        figures["restart_first_write_s"] = time.monotonic() - start

    mesh.kill(server)
    mesh.api.close()
    delays = proxies.time_decision(CALLER, "*", False, start_and_deny)
    proxies.check_current()
    restarted, resume = mesh.processes[-1], traffic(mesh.http_port)
    return figures | {
        "restart_current_s": delays.last,
        "restart_server_cpu_s": restarted.cpu_seconds(),
        "restart_load_cpu_s": delays.cpu,
        "restart_sent_mib": resume.sent / MIB,
        "restart_received_mib": resume.received / MIB,
        "restart_peak_mib": restarted.mib("VmHWM"),
    }
