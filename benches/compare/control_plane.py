"""A server alone on its core, with services of 100 instances on 1,000 nodes."""

import itertools
import json
import statistics
import time
from collections.abc import Callable

from .load import dns_queries, wrk
from .meshes import Mesh
from .processes import MEASURED_CORE, BenchError, CpuMeter, Figures


def instance(service: str, node: int, status: str = "passing") -> dict[str, object]:
    """Its address is only data: nothing connects to it."""
    return {
        "Node": f"node-{node}",
        "Address": f"127.1.{node // 250}.{node % 250 + 1}",
        "Service": {"ID": service, "Service": service, "Port": 20000, "Tags": ["v1"]},
        "Check": {"CheckID": f"service:{service}", "Name": "up", "ServiceID": service, "Status": status},
    }


def wake_up_ms(mesh: Mesh, service: str) -> float:
    """The median time from sending a check's new status to holding a blocked query's whole answer."""
    path, watcher, delays = f"/v1/health/service/{service}", mesh.open_api(), []
    for status in ("critical", "passing") * 15:
        index = mesh.call("GET", path)[1]["X-Consul-Index"]
        watcher.request("GET", f"{path}?index={index}&wait=10s")
        time.sleep(0.02)
        start = time.perf_counter()
        mesh.api.request("PUT", "/v1/catalog/register", json.dumps(instance(service, 0, status)).encode())
        answer = watcher.getresponse().read()
        delays.append((time.perf_counter() - start) * 1e3)
        mesh.api.getresponse().read()
        if (b'"critical"' in answer) != (status == "critical"):
            raise BenchError("a blocking query returned without the change")
    return statistics.median(delays)


def queries(mesh: Mesh, instances: int) -> Figures:
    server, seconds, figures = mesh.start_server(MEASURED_CORE), mesh.setting.seconds, Figures()

    def measure(name: str, load: Callable[[], tuple[float, float]]) -> None:
        meter = CpuMeter([server])
        count, elapsed = load()
        figures.update({f"{name}_per_s": count / elapsed, f"{name}_cpu_us": meter.seconds() * 1e6 / count})

    def fill() -> tuple[float, float]:
        start = time.perf_counter()
        for number in range(instances):
            mesh.call("PUT", "/v1/catalog/register", instance(f"svc-{number // 100}", number % 1000))
        return instances, time.perf_counter() - start

    measure("register", fill)
    time.sleep(1)
    figures["resident_mib"] = server.mib("VmRSS")
    # 100 bytes, with its quotes.
    mesh.call("PUT", "/v1/kv/bench", "x" * 98)
    health = "/v1/health/service/svc-0?passing"
    if len(json.loads(mesh.call("GET", health)[0])) != 100:
        raise BenchError("the health query does not list 100 instances")
    figures["wake_ms"] = wake_up_ms(mesh, "svc-0")
    measure("kv", lambda: wrk(mesh.http_port, seconds, "/v1/kv/bench"))
    measure("dns", lambda: dns_queries(mesh.dns_port, "svc-0", seconds / 2))
    measure("health", lambda: wrk(mesh.http_port, seconds, health))
    return figures


def one_node(mesh: Mesh) -> Figures:
    """What a registration costs through the agent routes, with 10,000 and then 100,000 on the node."""
    server, numbers, figures = mesh.start_server(MEASURED_CORE), itertools.count(), Figures()

    def register(count: int) -> None:
        for number in itertools.islice(numbers, count):
            service = {"ID": f"instance-{number}", "Name": f"svc-{number // 100}", "Port": 20000}
            check = {"TTL": "1h", "Status": "passing"}
            mesh.call("PUT", "/v1/agent/service/register", service | {"Check": check})

    for name, more in (("10k", 10_000), ("100k", 85_000)):
        register(more)
        meter = CpuMeter([server])
        register(5000)
        figures[f"register_at_{name}_cpu_us"] = meter.seconds() * 1e6 / 5000
    return figures
