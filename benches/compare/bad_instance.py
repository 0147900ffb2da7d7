"""What callers see when one of a service's three instances goes bad.

load -> outbound proxy -> mTLS -> 3 x (inbound proxy -> application)
"""

import contextlib
import random
from http.client import HTTPConnection

from .contender import Contender, Setting
from .faulty_app import SLOW_SECONDS
from .load import request_once
from .open_loop import CALLS_PER_SECOND, PATIENCE_SECONDS, OpenLoop
from .processes import HOST, LOAD_CORE, BenchError, Figures, free_port, python_module
from .replicas import MAX_EJECTION_PERCENT, ROUTE_TIMEOUT_SECONDS, ReplicatedEnvoy, ReplicatedMeshpact

FAULTS = ("slow", "hung", "failing", "alternating")
INSTANCES = 3
WARM_UP_SECONDS = 3


def method(setting: Setting) -> str:
    return f"""Bad instance: an open loop sends {CALLS_PER_SECOND} GET requests a second to {INSTANCES}
        instances. After {WARM_UP_SECONDS} healthy seconds, one instance goes bad for the
        {setting.fault_seconds} s that are measured. It answers {SLOW_SECONDS * 1e3:.0f} ms late (slow), never
        answers (hung), or answers 500 to a random half of its calls (failing) or to every second call
        (alternating). No health check notices. Latency counts from when a call was due, and includes failed
        calls. A caller gives up after {PATIENCE_SECONDS:g} s, which counts as an error of that latency. A
        share is the calls that reached the bad instance, as a percentage of the calls sent. The proxies share
        one core, and the load and the applications another. meshpact has its default settings. Envoy has its
        default round robin, no retries, a route timeout of {ROUTE_TIMEOUT_SECONDS} s so that it sees hung
        calls fail, and outlier detection with max_ejection_percent {MAX_EJECTION_PERCENT} and otherwise its
        defaults: 5 consecutive 5xx eject an instance for 30 s, and success rates count only with 5 or more
        instances."""


def set_fault(port: int, fault: str) -> int:
    """Returns how many calls the application on that port has received so far."""
    with contextlib.closing(HTTPConnection(HOST, port, timeout=5)) as connection:
        connection.request("PUT", f"/fault/{fault}")
        return int(connection.getresponse().read())


def start_application(contender: Contender) -> int:
    port = free_port()
    contender.spawn(python_module("faulty_app", port), LOAD_CORE)
    contender.wait_for(lambda: set_fault(port, "none"))
    return port


def measure(contender: ReplicatedMeshpact | ReplicatedEnvoy, fault: str) -> Figures:
    ports = [start_application(contender) for _ in range(INSTANCES)]
    contender.start_replicas(ports)

    def check_all_are_called() -> None:
        request_once(contender.port)
        if not all(set_fault(port, "none") for port in ports):
            raise BenchError("an instance has not received any call")

    contender.wait_for(check_all_are_called)
    # The choice is random, so that a balancer's preference for the first or last instance cannot help it.
    bad, load = random.choice(ports), contender.enter_context(OpenLoop(contender.port))
    calls_at_start = set_fault(bad, "none")
    healthy = load.run(WARM_UP_SECONDS)
    if healthy.failures:
        raise BenchError(f"{healthy.failures} calls failed while every instance was healthy")
    calls_at_fault = set_fault(bad, fault)
    faulty = load.run(contender.setting.fault_seconds)
    calls_at_end = set_fault(bad, "none")
    contender.check_alive()
    return {
        "error_pct": 100 * faulty.failures / len(faulty.latencies),
        "p99_ms": faulty.percentile_ms(99),
        "share_pct": 100 * (calls_at_end - calls_at_fault) / len(faulty.latencies),
        "healthy_p99_ms": healthy.percentile_ms(99),
        "healthy_share_pct": 100 * (calls_at_fault - calls_at_start) / len(healthy.latencies),
    }
