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
