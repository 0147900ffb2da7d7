"""The replication stream, in either role."""

import queue
import threading
import time

import grpc

from .codec import UNKNOWN_FIELDS, DecodeError, decode, encode, message_of
from .protocol import (
    ADDRESSES,
    BUNDLE,
    KNOWN_URLS,
    LIST,
    NACK_INTERNAL,
    SERVICE,
    SIDECAR,
    Code,
    FatalError,
    Nack,
)
from .relay import spawn


class Stream:
    """One StreamResources call.

    received       [(monotonic time, kind, body)] for every message, in order
    subscriptions  the other side's subscription Requests, by URL, in order
    replies        the other side's ACKs and NACKs, by nonce
    sent           the ResourceURL of each Response sent, by nonce
    ended, code    whether the stream has ended, and with which gRPC status
    """

    def __init__(self, peer):
        self.peer = peer
        self.started = time.monotonic()
        self.received = []
        self.subscriptions = {}
        self.replies = {}
        self.sent = {}
        self.open = None
        self.ended = False
        self.code = None
        self.details = ""
        self.trailers = {}
        self.admitted = False
        self.draining = False
        self._out = queue.Queue()
        self._last_sent = {}
        self._nonce = 0
        self._done = threading.Event()
        self._cancel = lambda: None
        self._last_heartbeat = self.started

    def bodies(self, kind):
        return [body for _, k, body in self.received if k == kind]

    def send(self, message):
        """Send any ReplicationMessage (a dict), or raw bytes."""
        self._out.put(message if isinstance(message, bytes) else encode("ReplicationMessage", message))

    def subscribe(self, *urls):
        for url in urls:
            self.send({"request": {"ResourceURL": url, "PeerID": self.peer._subscriber_id}})

    def respond(self, url, resource_id, payload, **override):
        """Send a Response and return its nonce. `payload` is a dict or raw bytes; `override` replaces
        Response fields (Nonce, Resource, operation), which is how malformed ones are made."""
        with self.peer.changed:
            self._nonce += 1
            value = payload if isinstance(payload, bytes) else encode(message_of(url), payload)
            response = {
                "Nonce": f"{self._nonce:08x}",
                "ResourceURL": url,
                "ResourceID": resource_id,
                "Resource": {"type_url": url, "value": value},
                "operation": 1,
                "_extra": UNKNOWN_FIELDS,
                **override,
            }
            self.sent[response["Nonce"]] = url
            self.send({"response": response})
            return response["Nonce"]

    def reply_to(self, nonce, timeout=5):
        self.peer.wait(lambda: nonce in self.replies or self.ended, timeout)
        return self.replies.get(nonce)

    def heartbeat(self):
        self.send({"heartbeat": {}})

    def end(self, code=Code.CANCELLED, details="closed by the test"):
        with self.peer.changed:
            if self.ended:
                return
            self.ended, self.code, self.details = True, code, details
            self._done.set()
            self._out.put(None)
            self.peer.changed.notify_all()
        self._cancel()

    def _begin(self, subscribe=True):
        self.admitted = True
        if subscribe:
            self.subscribe(*(KNOWN_URLS if self.peer.dials else KNOWN_URLS[:3]))
        spawn(self._heartbeat_loop)

    def _heartbeat_loop(self):
        while not self._done.wait(self.peer.heartbeat_interval):
            if time.monotonic() - self._last_heartbeat > self.peer.heartbeat_timeout:
                self.end(Code.UNKNOWN, "no heartbeat in time")
            elif not self.draining:
                self.heartbeat()

    def _drain(self):
        self.draining = True
        if self.peer.dials:
            self._out.put(None)  # half-close

    def _read(self, incoming):
        peer = self.peer
        try:
            for raw in incoming:
                with peer.changed:
                    if self.ended:
                        return
                    try:
                        self._handle(raw)
                    except FatalError as e:
                        if self.admitted:
                            peer.violations.append(f"stream closed: {e}")
                        self.end(e.code, str(e))
                        return
                    finally:
                        peer.changed.notify_all()
        except grpc.RpcError as e:
            if isinstance(e, grpc.Call):
                self.trailers = dict(e.trailing_metadata() or ())
                self.end(e.code(), e.details())
            else:
                self.end(Code.CANCELLED, "the dialer went away")
        else:
            self.end(*((Code.OK, "") if self.draining else (Code.UNKNOWN, "ended without Terminated")))

    def _handle(self, raw):
        try:
            message = decode("ReplicationMessage", raw)
        except DecodeError as e:
            raise FatalError(Code.INTERNAL, f"undecodable message: {e}") from None
        kind, body = next(((k, v) for k, v in message.items() if v is not None), ("nothing", None))
        self.received.append((time.monotonic(), kind, body))
        if not self.admitted:
            self.peer._admit(self, kind, body)
        elif self.draining:
            pass
        elif kind == "request":
            self._on_request(body)
        elif kind == "response":
            self._on_response(body)
        elif kind == "heartbeat":
            self._last_heartbeat = time.monotonic()
        elif kind == "terminated":
            self.peer._end_peering("TERMINATED")
            self._drain()

    def _on_request(self, request):
        url = request["ResourceURL"]
        if url not in KNOWN_URLS:
            raise FatalError(Code.INVALID_ARGUMENT, f"Request names unknown type {url!r}")
        if url in self.subscriptions:
            if request["ResponseNonce"] or request["Error"] is not None:
                self.replies[request["ResponseNonce"]] = request
            return
        if self.peer.dials and request["PeerID"] not in ("", self.peer._subscriber_id):
            raise FatalError(Code.INVALID_ARGUMENT, "subscription carries a foreign PeerID")
        if request["ResponseNonce"] or request["Error"] is not None:
            raise FatalError(Code.INVALID_ARGUMENT, f"first Request for {url} has a nonce or an error")
        self.subscriptions[url] = request
        self._sync()

    def _on_response(self, response):
        reply = {"ResourceURL": response["ResourceURL"], "ResponseNonce": response["Nonce"]}
        try:
            self.peer._import(response)
            if self.peer.nack_next:
                self.peer.nack_next -= 1
                reply["Error"] = {"code": NACK_INTERNAL, "message": "refused on purpose"}
        except Nack as e:
            self.peer.violations.append(f"NACKed {response['ResourceID']!r}: {e}")
            reply["Error"] = {"code": e.code, "message": str(e)}
        self.send({"request": reply})

    def _sync(self):
        """Sends every resource that has changed since this stream last sent it, in Consul's order."""
        if self.ended or self.draining:
            return
        peer = self.peer
        wanted = {}
        if SERVICE in self.subscriptions:  # This subscription also triggers the service list.
            proxies = {n + SIDECAR: peer._proxy_entries(n) for n, e in peer.exports.items() if e["mesh"]}
            for url, resource_id in self._last_sent:
                if url == SERVICE and resource_id.endswith(SIDECAR) and resource_id not in peer.exports:
                    proxies.setdefault(resource_id, [])
            wanted.update(
                {(SERVICE, resource_id): {"Nodes": nodes} for resource_id, nodes in proxies.items()}
            )
            wanted[LIST, "exported-service-list"] = {"Services": sorted(peer.exports)}
            wanted.update(
                {(SERVICE, n): {"Nodes": peer._plain_entries(n)} for n in peer.exports if n not in proxies}
            )
        if BUNDLE in self.subscriptions:
            wanted[BUNDLE, "roots"] = {"TrustDomain": peer.ca.trust_domain, "RootPEMs": peer.roots}
        if ADDRESSES in self.subscriptions and peer.advertised:
            wanted[ADDRESSES, "server-addrs"] = {"Addresses": peer.advertised}
        current = {key: encode(message_of(key[0]), value) for key, value in wanted.items()}
        for (url, resource_id), payload in current.items():
            if self._last_sent.get((url, resource_id)) != payload:
                self.respond(url, resource_id, payload)
        self._last_sent = current
