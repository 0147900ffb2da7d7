"""Workloads for a pair of proxies. Each takes a contender that has not been started."""

import json
import time
from collections.abc import Sequence

from .contender import Contender
from .load import connect, exchange, ping_pong, request_once, wrk
from .processes import FAILURES, HOST, LOAD_CORE, BenchError, CpuMeter, Figures, free_port, run

IDLE_CONNECTIONS = 2000


def refusal(contender: Contender) -> Figures:
    """Shows that the rule is in force: a valid certificate with another name gets no answer."""
    for mode in contender.modes:
        with type(contender)(contender.setting) as chain:
            chain.start_proxies(mode, chain.start_nginx(), identity="stranger")
            chain.wait_for(lambda: connect(chain.port).close())
            chain.wait_for(lambda: connect(chain.mesh_port).close())
            for _ in range(5):
                time.sleep(0.1)
                try:
                    request_once(chain.port)
                except FAILURES:
                    continue
                raise BenchError(f"{mode} mode let in an identity that the rule does not allow")
    return {"modes": len(contender.modes)}


def requests(contender: Contender, mode: str, options: Sequence[str] = ()) -> Figures:
    contender.serve(mode)
    wrk(contender.port, 1, options=options)
    meter = CpuMeter(contender.proxies)
    count, seconds = wrk(contender.port, contender.setting.seconds, options=options)
    return {"per_s": count / seconds, "cpu_us": meter.seconds() * 1e6 / count}


def latency(contender: Contender, mode: str) -> Figures:
    """All on one core, since waking an idle virtual CPU would swamp the proxies' cost."""
    contender.serve(mode)
    for proxy in contender.proxies:
        proxy.move_to(LOAD_CORE)
    ping_pong(contender.port, 0.2)
    through, direct = (
        ping_pong(contender.port, contender.setting.seconds / 2),
        ping_pong(contender.backend_port, 0.3),
    )
    return {"added_p50_us": through[0] - direct[0], "added_p99_us": through[1] - direct[1]}


def bulk(contender: Contender) -> Figures:
    backend_port, seconds = free_port(), contender.setting.seconds
    contender.spawn(["iperf3", "-s", "-B", HOST, "-p", backend_port, "-i", 0], LOAD_CORE)
    contender.start_proxies("tcp", backend_port)

    def send(*amount: str) -> Figures:
        # The server listens anew after each test.
        time.sleep(0.2)
        report = json.loads(run(["iperf3", "-c", HOST, "-p", contender.port, "-J", *amount], seconds + 15))
        if "error" in report:
            raise BenchError(f"iperf3: {report['error']}")
        return dict(report["end"]["sum_received"])

    contender.wait_for(lambda: send("-n", "32M"))
    meter = CpuMeter(contender.proxies)
    got = send("-t", str(seconds))
    return {"gbit_per_s": got["bits_per_second"] / 1e9, "cpu_s_per_gb": meter.seconds() * 1e9 / got["bytes"]}


def memory(contender: Contender) -> Figures:
    """When idle, the mean of the two proxies. For a connection that has carried one request, their sum."""
    contender.serve("tcp")

    def total(field: str) -> float:
        return sum(proxy.mib(field) for proxy in contender.proxies)

    time.sleep(0.5)
    resident, anonymous = total("VmRSS"), total("RssAnon")
    for _ in range(IDLE_CONNECTIONS):
        exchange(contender.enter_context(connect(contender.port)))
    time.sleep(1)
    growth = total("RssAnon") - anonymous
    return {"idle_mib": resident / 2, "connection_kib": growth * 1024 / IDLE_CONNECTIONS}
