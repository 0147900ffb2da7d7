"""The accepting side of a peering, which issues the token and serves gRPC."""

import ssl
import uuid
from concurrent import futures

import grpc

from .codec import UNKNOWN_FIELDS, DecodeError, decode, encode
from .peer import Peer
from .protocol import GRPC_SERVICE, MIB, NACK_INTERNAL, URL_PREFIX, UUID_RE, Code, FatalError, Nack
from .relay import Relay, spawn
from .stream import Stream
from .tokens import encode_token


class Acceptor(Peer):
    """Serves one peering on a free port of 127.0.0.1.

    `alpn=False` selects no ALPN protocol, as older Consul servers do. `cert_name` and `cert_ca`
    make it serve a certificate that does not match the token. Setting `follower = n` refuses the
    next n streams, as a server that is not the leader does.

    `sni` records the server name of each handshake, and `exchanges` each ExchangeSecret request.
    """

    def __init__(self, alpn=True, cert_name=None, cert_ca=None, **options):
        super().__init__(**options)
        self.peer_id = str(uuid.uuid4())
        self.follower = 0
        self.sni = []
        self.exchanges = []
        self.establishment_secret = self.pending_secret = self.active_secret = ""
        self._server = grpc.server(
            futures.ThreadPoolExecutor(16),
            [
                grpc.method_handlers_generic_handler(
                    GRPC_SERVICE,
                    {
                        "ExchangeSecret": grpc.unary_unary_rpc_method_handler(self._exchange),
                        "StreamResources": grpc.stream_stream_rpc_method_handler(self._serve_stream),
                    },
                )
            ],
            options=[
                ("grpc.max_receive_message_length", 50 * MIB),
                ("grpc.so_reuseport", 0),
                ("grpc.http2.min_ping_interval_without_data_ms", 15000),
            ],
        )
        self._port = self._server.add_insecure_port("127.0.0.1:0")
        self._server.start()
        self._tls = (cert_ca or self.ca).server_context(cert_name or self.server_name, self.datacenter)
        self._tls.sni_callback = self._on_hello
        if alpn:
            self._tls.set_alpn_protocols(["h2"])
        self._listeners = {}
        self.address = self.listen()
        self.advertised = [self.address]

    def listen(self):
        """Open one more TLS port (another server of this cluster) and return its address."""
        relay = Relay(("127.0.0.1", self._port), serve_tls=self._tls)
        self._listeners[relay.address] = relay
        return relay.address

    def stop_listening(self, address):
        self._listeners.pop(address).close()

    def cut(self):
        """Aborts every TCP connection without a clean shutdown."""
        for relay in self._listeners.values():
            relay.cut()

    def close(self):
        for address in list(self._listeners):
            self.stop_listening(address)
        super().close()
        self._server.stop(0)

    def token(self, **override):
        """Issue a token with a new establishment secret; `override` replaces its fields."""
        with self.changed:
            self.establishment_secret = str(uuid.uuid4())
            return encode_token(
                {
                    "CA": self.roots,
                    "ManualServerAddresses": None,
                    "ServerAddresses": self.advertised,
                    "ServerName": self.server_name,
                    "PeerID": self.peer_id,
                    "EstablishmentSecret": self.establishment_secret,
                    "Remote": {"Partition": "", "Datacenter": self.datacenter, "Locality": None},
                    **override,
                }
            )

    def _on_hello(self, _socket, name, _context):
        self.sni.append(name)
        if name != self.server_name:
            self.violations.append(f"SNI {name!r} is not the token's ServerName")
            return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
        return None

    def _end_peering(self, state):
        super()._end_peering(state)
        if state == "DELETING":
            self.establishment_secret = self.pending_secret = self.active_secret = ""

    def _import_addresses(self, addresses):
        if addresses:
            raise Nack(NACK_INTERNAL, "addresses would turn the acceptor into a dialer")

    def _exchange(self, raw, context):
        try:
            request = decode("ExchangeSecretRequest", raw)
        except DecodeError:
            context.abort(Code.INTERNAL, "undecodable request")
        with self.changed:
            self.exchanges.append(request)
            self.changed.notify_all()
            if not UUID_RE.match(request["PeerID"]):
                context.abort(Code.INTERNAL, "PeerID is not a UUID")
            if (
                request["PeerID"].lower() != self.peer_id
                or self._state == "DELETING"
                or request["EstablishmentSecret"] != self.establishment_secret
            ):
                context.abort(Code.PERMISSION_DENIED, "establishment secret refused")
            if not self.establishment_secret:
                context.abort(Code.INTERNAL, "no establishment secret is outstanding")
            self.establishment_secret, self.pending_secret = "", str(uuid.uuid4())
            return encode(
                "ExchangeSecretResponse", {"StreamSecret": self.pending_secret, "_extra": UNKNOWN_FIELDS}
            )

    def _serve_stream(self, incoming, context):
        stream = Stream(self)
        with self.changed:
            self.streams.append(stream)
            if self.follower:
                self.follower -= 1
                stream.end(Code.FAILED_PRECONDITION, "this server is not the leader")
                # Like Consul's, this hint is an address that does not serve peering over TLS.
                hint = encode("LeaderAddress", {"address": f"127.0.0.1:{self._port}"})
                context.set_trailing_metadata(
                    [
                        (
                            "grpc-status-details-bin",
                            encode(
                                "Status",
                                {
                                    "code": 9,
                                    "message": stream.details,
                                    "details": [
                                        {"type_url": URL_PREFIX + "peerstream.LeaderAddress", "value": hint}
                                    ],
                                },
                            ),
                        )
                    ]
                )
        if not stream.ended:
            context.add_callback(lambda: stream.end(Code.CANCELLED, "the dialer went away"))
            spawn(stream._read, incoming)
        yield from iter(stream._out.get, None)
        if stream.code != Code.OK:
            context.abort(stream.code, stream.details)

    def _admit(self, stream, kind, body):
        """Validates the first message of a stream, and starts the stream if it is a valid Open."""
        if kind != "open" or not body["PeerID"]:
            raise FatalError(Code.INVALID_ARGUMENT, "the first message must be an Open with a PeerID")
        stream.open = body
        secret = body["StreamSecretID"]
        if not UUID_RE.match(body["PeerID"]):
            raise FatalError(Code.INTERNAL, "PeerID is not a UUID")
        if body["PeerID"].lower() != self.peer_id:
            raise FatalError(Code.INVALID_ARGUMENT, "no such peering")
        if self._state != "PENDING":
            if self._state == "DELETING":
                stream.send({"terminated": {}})
            raise FatalError(Code.ABORTED, "the peering is gone")
        if not secret or secret not in (self.active_secret, self.pending_secret):
            raise FatalError(Code.PERMISSION_DENIED, "stream secret refused")
        if secret == self.pending_secret:
            self.active_secret, self.pending_secret = secret, ""
        if self.stream:
            raise FatalError(Code.UNKNOWN, "a stream is already connected")
        stream._begin()
