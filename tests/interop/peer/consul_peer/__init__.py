"""A minimal, strict implementation of Consul's cluster peering protocol, to test against.

    acceptor = Acceptor();  token = acceptor.token()      # serves gRPC over TLS on 127.0.0.1
    dialer = Dialer(token); dialer.connect()              # ExchangeSecret, Open, subscribe
    acceptor.export("web", [instance("web", "web-1", "node-1")], mesh=True)
    dialer.wait(lambda: dialer.services.get("web"))

Messages are plain dicts keyed by field name. `peer.violations` lists everything the other side did
that Consul would NACK, disconnect for, or crash on. Only loopback addresses are ever dialed.

This package has not been tested against a real Consul. It needs grpcio and cryptography.
"""

import os

# grpcio reads this when it is first imported.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

from .acceptor import Acceptor
from .catalog import instance
from .codec import decode, encode, message_of
from .dialer import Dialer
from .stream import Stream
from .tls import CA

__all__ = ["CA", "Acceptor", "Dialer", "Stream", "decode", "encode", "instance", "message_of"]
