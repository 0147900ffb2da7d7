"""Builds catalog entries, converts them for export, and checks that Consul could store them."""

import re
import uuid

from .codec import UNKNOWN_FIELDS
from .protocol import NACK_INTERNAL, UUID_RE, Code, FatalError, Nack


def instance(service, service_id, node, address="127.0.0.1", port=8080, checks=("passing",), **fields):
    """Returns a catalog entry as it is before export. `checks` holds statuses or (check ID, status)
    pairs, and `fields` are extra NodeService fields.
    """
    pairs = [check if isinstance(check, tuple) else (f"check-{i}", check) for i, check in enumerate(checks)]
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
    """Returns an entry as Consul exports it, with its checks merged into one overall check."""
    node = dict(node, Datacenter=node.get("Datacenter") or datacenter, RaftIndex=None, _extra=UNKNOWN_FIELDS)
    tagged = {k: v for k, v in (service.get("TaggedAddresses") or {}).items() if k != "consul-virtual"}
    service = dict(service, TaggedAddresses=tagged, RaftIndex=None, EnterpriseMeta={}, _extra=UNKNOWN_FIELDS)
    overall = []
    if checks:
        statuses = {
            "maintenance"
            if re.match(r"_node_maintenance\Z|_service_maintenance:", check["CheckID"])
            else check["Status"]
            for check in checks
        }
        status = next((s for s in ("maintenance", "critical", "warning") if s in statuses), "passing")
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
    """Raises if Consul would refuse to store the imported `entries`, or would panic on them."""
    for entry in entries:
        if not (
            entry["Node"]
            and entry["Node"]["Node"]
            and entry["Service"]
            and entry["Service"]["ID"]
            and all(check["CheckID"] for check in entry["Checks"])
        ):
            raise FatalError(Code.INTERNAL, "entry lacks a node name, service ID or check ID (Consul panics)")
    services_on_nodes = {(entry["Node"]["Node"].lower(), entry["Service"]["ID"]) for entry in entries}
    for entry in entries:
        node, meta = entry["Node"], entry["Service"]["Meta"]
        if node["ID"] and not UUID_RE.match(node["ID"]):
            raise Nack(NACK_INTERNAL, f"node ID {node['ID']!r} is not a UUID")
        if len(meta) > 64 or any(
            not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", k) or k.startswith("consul-") or len(v.encode()) > 512
            for k, v in meta.items()
        ):
            raise Nack(NACK_INTERNAL, "service Meta breaks the catalog's rules")
        for check in entry["Checks"]:
            if check["Node"].lower() != node["Node"].lower():
                raise Nack(NACK_INTERNAL, f"check {check['CheckID']!r} names another node")
            if check["ServiceID"] and (node["Node"].lower(), check["ServiceID"]) not in services_on_nodes:
                raise Nack(NACK_INTERNAL, f"check {check['CheckID']!r} names a missing service")
