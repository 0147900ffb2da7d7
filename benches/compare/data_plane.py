"""Workloads for a pair of proxies. Each takes a contender that has not been started."""

import json
import time
from collections.abc import Sequence

from .contender import Contender, Setting
from .load import CONNECTIONS, connect, exchange, ping_pong, request_once, wrk_command, wrk_result
from .processes import (
    FAILURES,
    HOST,
    LOAD_CORE,
    BenchError,
    Command,
    CpuMeter,
    Figures,
    Process,
    free_port,
    run,
)

IDLE_CONNECTIONS = 2000
WARM_UP_SECONDS = 0.5


def method(setting: Setting) -> str:
    return f"""Data plane: each proxy has one thread, and a pair shares one core. A CPU figure is the sum for
        the pair over {setting.seconds} s. wrk has opened its connections and run for {WARM_UP_SECONDS} s
        before that time begins. The contenders whose names end in -h2 speak HTTP/2 between the proxies, as
        meshpact does, and the others HTTP/1.1. The load and the backend always speak HTTP/1.1."""


def refusal(contender: Contender) -> Figures:
    """Shows that the rule is in force: a valid certificate with another name gets no answer."""
    for mode in contender.modes:
        # Otherwise a chain that is simply broken would pass.
        with type(contender)(contender.setting) as chain:
            chain.serve(mode)
        with type(contender)(contender.setting) as chain:
            chain.start_proxies(mode, chain.start_nginx(), identity="stranger")
            chain.wait_for(lambda: connect(chain.port, host=chain.host).close())
            for _ in range(5):
                time.sleep(0.1)
                try:
                    request_once(chain.port, chain.host)
                except FAILURES:
                    continue
                raise BenchError(f"{mode} mode let in an identity that the rule does not allow")
            chain.check_alive()
    return {"modes": len(contender.modes)}


def requests(contender: Contender, mode: str, options: Sequence[str] = ()) -> Figures:
    contender.serve(mode)
    per_second, costs = under_load(contender, contender.port, contender.proxies, options=options)
    return {"per_s": per_second, "cpu_us": sum(costs)}


def under_load(
    contender: Contender,
    port: int,
    processes: Sequence[Process],
    connections: int = CONNECTIONS,
    options: Sequence[str] = (),
) -> tuple[float, list[float]]:
    """Returns the requests per second to `port`, and the microseconds that each process spends on one.

    Measures in the middle of one run of wrk, so that opening its first connections is left out.
    """
    # The benchmark interrupts wrk long before the hour is over.
    command = wrk_command(port, 3600, connections=connections, options=options, host=contender.host)
    load = contender.spawn(command, LOAD_CORE)
    time.sleep(WARM_UP_SECONDS)
    before = contender.requests_received()
    meters, start = [CpuMeter([it]) for it in processes], time.perf_counter()
    time.sleep(contender.setting.seconds)
    # The request for the count has not come through the proxies.
    count = contender.requests_received() - before - 1
    cpu_seconds, seconds = [it.seconds() for it in meters], time.perf_counter() - start
    wrk_result(load.interrupt())
    contender.processes.remove(load)
    if not count:
        raise BenchError("no request has reached the backend")
    return count / seconds, [it * 1e6 / count for it in cpu_seconds]


def latency(contender: Contender, mode: str) -> Figures:
    """All on one core, since waking an idle virtual CPU would swamp the proxies' cost."""
    contender.serve(mode)
    for proxy in contender.proxies:
        proxy.move_to(LOAD_CORE)
    ping_pong(contender.port, 0.2, contender.host)
    through, direct = (
        ping_pong(contender.port, contender.setting.seconds / 2, contender.host),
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
        command: Command = ["iperf3", "-c", contender.host, "-p", contender.port, "-J", *amount]
        report = json.loads(run(command, seconds + 15))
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
    time.sleep(0.5)
    resident, anonymous = contender.proxies_mib("VmRSS"), contender.proxies_mib("RssAnon")
    for _ in range(IDLE_CONNECTIONS):
        exchange(contender.enter_context(connect(contender.port, host=contender.host)))
    time.sleep(1)
    growth = contender.proxies_mib("RssAnon") - anonymous
    return {"idle_mib": resident / 2, "connection_kib": growth * 1024 / IDLE_CONNECTIONS}
