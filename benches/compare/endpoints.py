"""One connection to each of many endpoints, which is the case where multiplexing helps least.

    load -> outbound proxy -> mTLS to 127.1.0.1, 127.1.0.2, ... -> one inbound proxy -> backend

The inbound proxy and the backend listen on every address, so this runs only in a network namespace.
"""

import time

from .contender import Contender
from .load import connect, exchange
from .processes import BenchError, CpuMeter, Figures
from .sockets import addresses_in_use

# Some of these are spare, since the attempts that wait for the proxies to start also use up endpoints.
ADDRESSES = [f"127.1.{number // 250}.{number % 250 + 1}" for number in range(1050)]
# A proxy frees megabytes after it has loaded this many endpoints. Its first connections fit into that memory,
# so measuring them would understate what a connection needs.
WARM_UP_CONNECTIONS = 500
CONNECTIONS = 500


def measure(contender: Contender) -> Figures:
    """Both figures are for one connection, which carries one request and then stays open."""
    contender.endpoints = ADDRESSES
    contender.serve("tcp")

    def open_connections(turns: range) -> None:
        for turn in turns:
            exchange(contender.enter_context(connect(contender.port, host=contender.host_for(turn))))

    open_connections(range(WARM_UP_CONNECTIONS))
    time.sleep(0.5)
    addresses, anonymous = addresses_in_use(contender.mesh_port), contender.proxies_mib("RssAnon")
    meter = CpuMeter(contender.proxies)
    open_connections(range(WARM_UP_CONNECTIONS, WARM_UP_CONNECTIONS + CONNECTIONS))
    cpu_seconds = meter.seconds()
    time.sleep(1)
    growth = contender.proxies_mib("RssAnon") - anonymous
    if (reached := len(addresses_in_use(contender.mesh_port) - addresses)) != CONNECTIONS:
        raise BenchError(f"{CONNECTIONS} connections have reached {reached} new endpoints")
    return {"cpu_us": cpu_seconds * 1e6 / CONNECTIONS, "connection_kib": growth * 1024 / CONNECTIONS}
