"""Catalog entries: how they are exported, and which ones Consul can store."""

import re
import uuid

from .codec import FUTURE
from .protocol import NACK_INTERNAL, UUID_RE, Code, Fatal, Refused


def instance(service, service_id, node, address="127.0.0.1", port=8080, checks=("passing",), **fields):
    """A catalog entry, as it is before export. `checks` holds statuses or (check ID, status) pairs;
    `fields` are further NodeService fields."""
    pairs = [c if isinstance(c, tuple) else (f"check-{i}", c) for i, c in enumerate(checks)]
    return {
        "Node": {
            "ID": str(uuid.uuid5(uuid.NAMESPACE_DNS, node)),
            "Node": node,
            "Address": address,
            "TaggedAddresses": {"lan": address, "wan": address},
            "Meta": {"consul-network-segment": "", "consul-version": "1.16.0"},
        },
        "Service": {
            "ID": service_id,
            "Service": service,
            "Address": address,
            "Port": port,
            "Weights": {"Passing": 1, "Warning": 1},
            **fields,
        },
        "Checks": [{"CheckID": check_id, "Status": status} for check_id, status in pairs],
    }


def for_export(node, service, checks, datacenter):
    node = dict(node, Datacenter=node.get("Datacenter") or datacenter, RaftIndex=None, _extra=FUTURE)
    tagged = {k: v for k, v in (service.get("TaggedAddresses") or {}).items() if k != "consul-virtual"}
    service = dict(service, TaggedAddresses=tagged, RaftIndex=None, EnterpriseMeta={}, _extra=FUTURE)
    overall = []
    if checks:
        seen = {
            "maintenance"
            if re.match(r"_node_maintenance\Z|_service_maintenance:", c["CheckID"])
            else c["Status"]
            for c in checks
        }
        status = next((s for s in ("maintenance", "critical", "warning") if s in seen), "passing")
        overall = [
            {
                "Node": node["Node"],
                "CheckID": service["ID"] + ":overall-check",
                "Name": "overall-check",
                "Status": status,
                "ServiceID": service["ID"],
                "ServiceName": service["Service"],
                "EnterpriseMeta": {},
            }
        ]
    return {"Node": node, "Service": service, "Checks": overall}


def check_storable(entries):
    for e in entries:
        if not (
            e["Node"]
            and e["Node"]["Node"]
            and e["Service"]
            and e["Service"]["ID"]
            and all(c["CheckID"] for c in e["Checks"])
        ):
            raise Fatal(Code.INTERNAL, "entry lacks a node name, service ID or check ID (Consul panics)")
    on_node = {(e["Node"]["Node"].lower(), e["Service"]["ID"]) for e in entries}
    for e in entries:
        node, meta = e["Node"], e["Service"]["Meta"]
        if node["ID"] and not UUID_RE.match(node["ID"]):
            raise Refused(NACK_INTERNAL, f"node ID {node['ID']!r} is not a UUID")
        if len(meta) > 64 or any(
            not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", k) or k.startswith("consul-") or len(v.encode()) > 512
            for k, v in meta.items()
        ):
            raise Refused(NACK_INTERNAL, "service Meta breaks the catalog's rules")
        for c in e["Checks"]:
            if c["Node"].lower() != node["Node"].lower():
                raise Refused(NACK_INTERNAL, f"check {c['CheckID']!r} names another node")
            if c["ServiceID"] and (node["Node"].lower(), c["ServiceID"]) not in on_node:
                raise Refused(NACK_INTERNAL, f"check {c['CheckID']!r} names a missing service")
