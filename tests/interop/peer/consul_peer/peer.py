"""The state that both roles share: what a peer exports, and what it has imported."""

import copy
import threading

from .catalog import check_storable, for_export
from .codec import DecodeError, decode, message_of
from .protocol import BUNDLE, KNOWN_URLS, LIST, NACK_INTERNAL, NACK_INVALID, SERVICE, SIDECAR, Nack
from .tls import CA


class Peer:
    """The base class of `Acceptor` and `Dialer`. `name` is this side's name for the other cluster.

    Imported data is in `services` ({name: [CheckServiceNode]}), `service_list`, `bundle` and
    `addresses`. Setting `nack_next = n` NACKs the next n valid Responses, but still imports them.
    """

    dials = False
    _subscriber_id = ""

    def __init__(
        self, name="other", datacenter="far-dc", ca=None, heartbeat_interval=15, heartbeat_timeout=120
    ):
        self.name = name
        self.datacenter = datacenter
        self.ca = ca or CA()
        self.server_name = f"server.{datacenter}.peering.{self.ca.trust_domain}"
        self.heartbeat_interval = heartbeat_interval
        self.heartbeat_timeout = heartbeat_timeout
        self.changed = threading.Condition()
        self.exports = {}
        self.gateways = []
        self.roots = [self.ca.root_pem]
        self.advertised = []
        self.services = {}
        self.service_list = None
        self.bundle = None
        self.addresses = None
        self.streams = []
        self.violations = []
        self.nack_next = 0
        self._state = "PENDING"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for stream in list(self.streams):
            stream.end()

    @property
    def stream(self):
        """The newest admitted stream that is still open, or None."""
        return next((s for s in reversed(self.streams) if s.admitted and not s.ended), None)

    @property
    def state(self):
        if self._state in ("DELETING", "TERMINATED"):
            return self._state
        return (
            "ACTIVE" if self.stream else "FAILING" if any(s.admitted for s in self.streams) else self._state
        )

    def wait(self, condition, timeout=5):
        """Return condition()'s first true value, or its last one after `timeout` seconds."""
        with self.changed:
            return self.changed.wait_for(condition, timeout)

    def publish(self, **values):
        """Set any of exports, gateways, roots, advertised, and send what changed."""
        with self.changed:
            for key, value in values.items():
                assert key in ("exports", "gateways", "roots", "advertised"), key
                setattr(self, key, copy.deepcopy(value))
            if self.stream:
                self.stream._sync()

    def export(self, name, instances, mesh=False, protocol="tcp"):
        self.publish(
            exports={**self.exports, name: {"instances": instances, "mesh": mesh, "protocol": protocol}}
        )

    def unexport(self, name):
        self.publish(exports={k: v for k, v in self.exports.items() if k != name})

    def terminate(self):
        """Delete the peering on this side, sending Terminated if connected."""
        with self.changed:
            self._end_peering("DELETING")
            if self.stream and not self.stream.draining:
                self.stream.send({"terminated": {}})
                self.stream._drain()

    def _end_peering(self, state):
        self._state = state
        self.services, self.service_list, self.bundle = {}, None, None

    def _plain_entries(self, name):
        """Returns the exported instances of `name`, leaving out proxies and gateways."""
        return [
            for_export(
                entry["Node"],
                dict(entry["Service"], Proxy=None, Connect=None),
                entry["Checks"],
                self.datacenter,
            )
            for entry in self.exports[name]["instances"]
            if not entry["Service"].get("Kind") and not entry["Service"]["Service"].endswith(SIDECAR)
        ]

    def peer_meta(self, name):
        trust_domain = self.ca.trust_domain
        datacenter = self.datacenter
        return {
            "SNI": [f"{name}.default.default.{self.name}.external.{trust_domain}"],
            "SpiffeID": [
                f"spiffe://{trust_domain}/ns/default/dc/{datacenter}/svc/{name}",
                f"spiffe://{trust_domain}/gateway/mesh/dc/{datacenter}",
            ],
            "Protocol": self.exports[name]["protocol"],
        }

    def _proxy_entries(self, name):
        """Returns the synthetic sidecar proxy entries for `name`, one for each mesh gateway."""
        return [
            for_export(
                gateway["Node"],
                {
                    **{
                        k: gateway["Service"].get(k)
                        for k in ("Address", "Port", "TaggedAddresses", "Weights")
                    },
                    "Kind": "connect-proxy",
                    "Service": name + SIDECAR,
                    "ID": f"{name}{SIDECAR}-instance-{i}",
                    "Proxy": {"DestinationServiceName": name, "DestinationServiceID": f"{name}-instance-{i}"},
                    "Connect": {"PeerMeta": self.peer_meta(name)},
                },
                gateway["Checks"],
                self.datacenter,
            )
            for i, gateway in enumerate(self.gateways)
        ]

    def _import(self, response):
        """Applies a Response, or raises `Nack` if Consul would reject it."""
        url, resource = response["ResourceURL"], response["Resource"]
        for is_invalid, reason in (
            (url not in KNOWN_URLS, "unknown type"),
            (not response["Nonce"], "no nonce"),
            (response["operation"] != 1, "not an upsert"),
            (resource is None, "no resource"),
        ):
            if is_invalid:
                raise Nack(NACK_INVALID, reason)
        if resource["type_url"] != url:
            raise Nack(NACK_INTERNAL, "Any type differs from ResourceURL")
        try:
            value = response["decoded"] = decode(message_of(url), resource["value"])
        except DecodeError as e:
            raise Nack(NACK_INTERNAL, f"payload does not decode: {e}") from None
        if url == SERVICE:
            self._import_service(response["ResourceID"], value["Nodes"])
        elif url == LIST:
            self.service_list = value["Services"]
            keep = {n + suffix for n in self.service_list for suffix in ("", SIDECAR)}
            self.services = {n: v for n, v in self.services.items() if n in keep}
        elif url == BUNDLE:
            if not value["RootPEMs"]:
                self.violations.append("bundle without roots (Consul would redial in plaintext)")
            self.bundle = value
        else:
            self._import_addresses(value["Addresses"])

    def _import_service(self, name, entries):
        check_storable(entries)
        node_names_by_id = {
            entry["Node"]["ID"]: entry["Node"]["Node"]
            for n, v in self.services.items()
            if n != name
            for entry in v
        }
        for entry in entries:
            node, service = entry["Node"], entry["Service"]
            if service["Service"] != name:
                self.violations.append(f"{name!r} holds an instance of {service['Service']!r}")
            if service["Kind"] == "connect-proxy" and not (service["Connect"] or {}).get("PeerMeta"):
                self.violations.append(f"{name!r} has a proxy without PeerMeta (Consul would crash)")
            if (
                node["ID"]
                and node_names_by_id.setdefault(node["ID"], node["Node"]).lower() != node["Node"].lower()
            ):
                self.violations.append(f"two nodes share the ID {node['ID']}")
        self.services = {n: v for n, v in {**self.services, name: entries}.items() if v}
