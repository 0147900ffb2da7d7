"""What meshpact sets out to reach, and how far it gets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from .bad_instance import FAULTS
from .noisy_peer import NOISES
from .rounds import Samples

BEST = "the best other"


@dataclass
class Goal:
    title: str
    figure: str
    unit: str
    # A ratio to `rival`, or without one in `unit`. Rates must be at least this, and all else at most.
    bound: float
    rival: str | None = None
    rivals_figure: str | None = None


@dataclass
class Standing:
    goal: Goal
    ours: list[float]
    rival: str | None
    theirs: list[float]

    @property
    def value(self) -> float:
        # A goal of zero, such as no failures, must hold in every round.
        ours = median(self.ours) if self.goal.bound else max(self.ours)
        theirs = median(self.theirs) if self.theirs else 1
        if not theirs:
            return math.inf if ours else 1
        return ours / theirs

    @property
    def is_rate(self) -> bool:
        return self.goal.unit == "/s"

    @property
    def is_met(self) -> bool:
        return self.value >= self.goal.bound if self.is_rate else self.value <= self.goal.bound


GOALS = [
    Goal("In-process call, CPU added", "in-process/added_us", "µs", 0.10, "envoy", "http/cpu_us"),
    Goal("tcp, CPU per request", "tcp/cpu_us", "µs", 0.90, BEST),
    Goal("http, CPU per request", "http/cpu_us", "µs", 1.0, "haproxy-h2"),
    Goal("http, CPU per request", "http/cpu_us", "µs", 0.25, "envoy"),
    Goal("tcp, added latency, p50", "tcp-latency/added_p50_us", "µs", 1.0, BEST),
    Goal("tcp, added latency, p99", "tcp-latency/added_p99_us", "µs", 1.0, BEST),
    Goal("http, added latency, p50", "http-latency/added_p50_us", "µs", 1.0, BEST),
    Goal("http, added latency, p99", "http-latency/added_p99_us", "µs", 1.0, BEST),
    Goal("Bulk, CPU per GB", "bulk/cpu_s_per_gb", "s", 1.0, "envoy"),
    Goal("New connection, CPU", "connections/cpu_us", "µs", 0.75, "envoy"),
    Goal("Idle connection, memory", "memory/connection_kib", "KiB", 0.45, "envoy"),
    Goal("Idle sidecar, resident", "memory/idle_mib", "MiB", 1.0, "haproxy"),
    Goal("Health query, 100 instances", "server/health_per_s", "/s", 10, "consul"),
    Goal("DNS query, 100 instances", "server/dns_per_s", "/s", 5, "consul"),
    Goal("KV get", "server/kv_per_s", "/s", 3, "consul"),
    Goal("Server with 10,000 instances, resident", "server/resident_mib", "MiB", 0.33, "consul"),
    Goal("Wake-up of a blocking query", "server/wake_ms", "ms", 0.5, "consul"),
    Goal("Decision among 100,000 intentions", "decisions/all_callers_ns", "ns", 200),
    Goal("Health change seen in a peer, p99", "peer/p99_ms", "ms", 20),
    Goal("Hub, all peers in step", "hub/in_step_s", "s", 10),
    Goal("Hub, peak resident", "hub/peak_mib", "MiB", 512),
    Goal("Hub, slowest change to all importers", "hub/change_max_ms", "ms", 100),
    Goal("Write at ten times the size, worst kind", "server-writes/worst_ratio", "×", 2),
    Goal("Fleet, slowest deny to a service's proxies", "fleet/deny_max_ms", "ms", 100),
    Goal("Fleet, slowest deny to all proxies", "fleet/wildcard_deny_max_ms", "ms", 100),
    Goal("Fleet, all current after a restart", "fleet/restart_current_s", "s", 10),
    *(
        Goal(f"One {fault} instance, {title}", f"{fault}-instance/{figure}", unit, 1.0, "envoy")
        for fault in FAULTS
        for title, figure, unit in (("errors", "error_pct", "%"), ("p99", "p99_ms", "ms"))
    ),
    *(
        Goal(f"Beside a {noise} peer, {title}", f"{noise}-peer/{figure}", unit, bound)
        for noise in NOISES
        for title, figure, unit, bound in (("p99", "p99_ratio", "×", 2), ("failed", "failures", "calls", 0))
    ),
    Goal("Stalled readers, memory added to the gateway", "stalling-peer/gateway_added_mib", "MiB", 64),
    Goal("Stalled readers, memory added to the sidecar", "stalling-peer/sidecar_added_mib", "MiB", 64),
]


def standings(samples: Samples) -> Iterator[Standing]:
    """For the goals whose figures have been measured."""
    for goal in GOALS:
        ours = samples.get(goal.figure, {}).get("meshpact")
        everyone = samples.get(goal.rivals_figure or goal.figure, {})
        others = {name: values for name, values in everyone.items() if name != "meshpact"}
        rival = goal.rival
        if rival == BEST:
            rival = min(others, key=lambda name: median(others[name]), default=BEST)
        if ours and (rival is None or rival in others):
            yield Standing(goal, ours, rival, others[rival] if rival else [])
