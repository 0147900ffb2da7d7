"""The kernel's counters for the open connections to a port."""

import re
from typing import NamedTuple

from .processes import HOST, run


class Traffic(NamedTuple):
    """The bytes are those of the open connections since they were opened, as the listener sees them."""

    connections: int
    sent: int
    received: int


def traffic(port: int) -> Traffic:
    listing = run(["ss", "-HOtin", "state", "established", "src", f"{HOST}:{port}"], 60)

    def total(counter: str) -> int:
        return sum(map(int, re.findall(rf"\b{counter}:(\d+)", listing)))

    return Traffic(len(listing.splitlines()), total("bytes_acked"), total("bytes_received"))


def addresses_in_use(port: int) -> set[str]:
    """Returns the local addresses at which a listener on `port` has an open connection."""
    listing = run(["ss", "-HOtn", "state", "established", "sport", f":{port}"], 60)
    # The columns are the two queues, the local address and the remote address.
    return {line.split()[2] for line in listing.splitlines()}
