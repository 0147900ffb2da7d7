"""The figures on which meshpact is compared with its peers, and its ratio to the best of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median

from .rounds import Samples, Series

# Each of these maps the peers in a row of the table to the contenders that stand for them.
PEERS = {"Envoy": "envoy", "HAProxy": "haproxy", "ztunnel": "ztunnel", "Consul": "consul"}
HTTP2_PEERS = {"Envoy": "envoy-h2", "HAProxy": "haproxy-h2"}


@dataclass
class Row:
    """The figure is a cost, so lower is better."""

    title: str
    figure: str
    unit: str
    peers: Mapping[str, str]


def http_rows(title: str, figure: str, unit: str) -> list[Row]:
    """Returns a row for each protocol that the peers can speak between their proxies."""
    return [
        Row(f"{title} (all over HTTP/2)", figure, unit, HTTP2_PEERS),
        Row(f"{title} (meshpact over HTTP/2, peers over HTTP/1.1)", figure, unit, PEERS),
    ]


ROWS = [
    Row("TCP, CPU per request", "tcp/cpu_us", "µs", PEERS),
    Row("TCP, added latency, p50", "tcp-latency/added_p50_us", "µs", PEERS),
    Row("TCP, added latency, p99", "tcp-latency/added_p99_us", "µs", PEERS),
    *http_rows("HTTP, CPU per request", "http/cpu_us", "µs"),
    *http_rows("HTTP, added latency, p50", "http-latency/added_p50_us", "µs"),
    *http_rows("HTTP, added latency, p99", "http-latency/added_p99_us", "µs"),
    Row("Bulk, CPU per GB", "bulk/cpu_s_per_gb", "s", PEERS),
    Row("New connection, CPU", "connections/cpu_us", "µs", PEERS),
    Row("Idle connection, memory", "memory/connection_kib", "KiB", PEERS),
    Row("First connection to an endpoint, CPU", "endpoints/cpu_us", "µs", PEERS),
    Row("Only connection to an endpoint, memory", "endpoints/connection_kib", "KiB", PEERS),
    Row("Idle sidecar, resident", "memory/idle_mib", "MiB", PEERS),
    Row("Server, CPU per registration", "server/register_cpu_us", "µs", PEERS),
    Row("Server, CPU per health query of 100 instances", "server/health_cpu_us", "µs", PEERS),
    Row("Server, CPU per DNS query of 100 instances", "server/dns_cpu_us", "µs", PEERS),
    Row("Server, CPU per KV get", "server/kv_cpu_us", "µs", PEERS),
    Row("Server, wake-up of a blocking query", "server/wake_ms", "ms", PEERS),
    Row("Server with 10,000 instances, resident", "server/resident_mib", "MiB", PEERS),
]


@dataclass
class Comparison:
    row: Row
    ours: Series
    theirs: dict[str, Series]

    @property
    def best_peer(self) -> str:
        """The peer with the lowest median."""
        return min(self.theirs, key=lambda peer: median(self.theirs[peer].values()))

    @property
    def ratios(self) -> list[float]:
        """meshpact's figure divided by the best peer's, for each round in which both have one.

        An added latency is a difference, which noise can make zero or negative. Such a round has no ratio.
        """
        best = self.theirs[self.best_peer]
        pairs = ((self.ours[number], best[number]) for number in self.ours if number in best)
        return [ours / theirs for ours, theirs in pairs if ours > 0 and theirs > 0]


def compare(samples: Samples) -> Iterator[Comparison]:
    """Leaves out the rows that have not been measured for both meshpact and a peer."""
    for row in ROWS:
        measured = samples.get(row.figure, {})
        theirs = {peer: measured[name] for peer, name in row.peers.items() if name in measured}
        if "meshpact" in measured and theirs:
            yield Comparison(row, measured["meshpact"], theirs)
