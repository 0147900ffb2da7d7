"""The dialing side of a peering, which redeems a token."""

import threading
import time

import grpc

from .codec import UNKNOWN_FIELDS, decode, encode
from .peer import Peer
from .protocol import GRPC_SERVICE, MIB, NACK_INTERNAL, Code, Nack
from .relay import Relay, spawn
from .stream import Stream
from .tls import client_context
from .tokens import TokenError, parse_token, require_loopback, split_address


class Dialer(Peer):
    """Dials the peer that issued `token`.

    With `relay_tls`, Python's ssl module does the TLS handshake. Like Consul 1.14's dialer, and
    unlike grpcio, it accepts a server that selects no ALPN protocol.
    """

    dials = True

    def __init__(self, token, relay_tls=False, **options):
        super().__init__(**options)
        self.token = parse_token(token)
        if self.token["ServerName"] == self.server_name:
            raise TokenError("the token is from this very cluster")
        self._subscriber_id = self.token["PeerID"]
        self.secret = ""
        self._relay_tls = relay_tls
        self._relays = []
        self._closed = threading.Event()
        self._attempt = 0

    def close(self):
        self._closed.set()
        super().close()
        for relay in self._relays:
            relay.close()

    def _import_addresses(self, addresses):
        if not addresses and not self.token["ManualServerAddresses"]:
            raise Nack(NACK_INTERNAL, "an empty address list would turn the dialer into an acceptor")
        self.addresses = addresses

    def _channel(self, attempt):
        addresses = self.token["ManualServerAddresses"] or self.addresses or self.token["ServerAddresses"]
        address = addresses[attempt % len(addresses)]
        name = self.token["ServerName"]
        require_loopback(split_address(address)[0])
        roots = self.bundle["RootPEMs"] if self.bundle else self.token["CA"]
        options = [
            ("grpc.max_send_message_length", 8 * MIB),
            ("grpc.max_receive_message_length", 8 * MIB),
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            ("grpc.keepalive_time_ms", 30000),
            ("grpc.keepalive_timeout_ms", 10000),
        ]
        if not roots:
            return grpc.insecure_channel(address, options)
        if self._relay_tls:
            relay = Relay(split_address(address), dial_tls=client_context(roots), server_name=name)
            self._relays.append(relay)
            return grpc.insecure_channel(relay.address, options + [("grpc.default_authority", name)])
        return grpc.secure_channel(
            address,
            grpc.ssl_channel_credentials("\n".join(roots).encode()),
            options + [("grpc.ssl_target_name_override", name)],
        )

    def exchange(self, secret=None, peer_id=None, retry_for=3):
        """Call ExchangeSecret; keep and return the stream secret. Raises grpc.RpcError."""
        request = encode(
            "ExchangeSecretRequest",
            {
                "PeerID": self.token["PeerID"] if peer_id is None else peer_id,
                "EstablishmentSecret": self.token["EstablishmentSecret"] if secret is None else secret,
            },
        )
        deadline = time.monotonic() + retry_for
        attempt = 0
        while True:
            try:
                with self._channel(attempt) as channel:
                    raw = channel.unary_unary(f"/{GRPC_SERVICE}/ExchangeSecret")(request, timeout=3)
                break
            except grpc.RpcError as e:
                if e.code() == Code.PERMISSION_DENIED or time.monotonic() >= deadline:
                    raise
            attempt += 1
            time.sleep(0.15)
        self.secret = decode("ExchangeSecretResponse", raw)["StreamSecret"]
        self._state = "ESTABLISHING"
        return self.secret

    def open(self, secret=None, peer_id=None, subscribe=True, first=None):
        """Start one stream on a new connection. `first` is sent in place of the Open message."""
        stream = Stream(self)
        channel = self._channel(self._attempt)
        self._attempt += 1
        stream.send(
            first
            or {
                "open": {
                    "PeerID": self.token["PeerID"] if peer_id is None else peer_id,
                    "StreamSecretID": self.secret if secret is None else secret,
                    "Remote": {"Datacenter": self.datacenter, "Locality": {"Region": "far", "Zone": "far-a"}},
                    "_extra": UNKNOWN_FIELDS,
                }
            }
        )
        call = channel.stream_stream(f"/{GRPC_SERVICE}/StreamResources")(iter(stream._out.get, None))
        stream._cancel = call.cancel
        with self.changed:
            self.streams.append(stream)
            stream._begin(subscribe)

        def read():
            stream._read(call)
            channel.close()

        spawn(read)
        return stream

    def connect(self):
        self.exchange()
        return self.open()

    def keep_dialing(self):
        """Hold a stream open in the background, with Consul's back-off."""

        def loop():
            failures = 0
            while not self._closed.is_set() and self._state == "ESTABLISHING":
                stream = self.open()
                stream._done.wait()
                failures += 1
                if stream.code == Code.FAILED_PRECONDITION:
                    pause = min(0.008 * 2 ** min(max(failures - 5, 0), 10), 8.192)
                else:
                    pause = 8.192 if stream.code == Code.RESOURCE_EXHAUSTED else 2 ** min(failures, 6)
                self._closed.wait(pause)

        spawn(loop)
