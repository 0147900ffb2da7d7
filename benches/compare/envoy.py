"""Envoy, tuned as its benchmarking FAQ says: no stats, request IDs or circuit breaking."""

import json
from collections.abc import Sequence
from typing import Any

from .certificates import spiffe
from .contender import Contender
from .processes import HOST, Command

Json = dict[str, Any]


def typed(name: str, kind: str, **fields: object) -> Json:
    return {"name": name, "typed_config": {"@type": f"type.googleapis.com/envoy.extensions.{kind}", **fields}}


def address(port: int, host: str = HOST) -> Json:
    return {"socket_address": {"address": host, "port_value": port}}


def tls(context: str, identity: str, expected: Json, **fields: object) -> Json:
    pem = {"filename": f"{identity}.pem"}
    versions = dict.fromkeys(("tls_minimum_protocol_version", "tls_maximum_protocol_version"), "TLSv1_3")
    common = {
        "tls_params": {**versions, "ecdh_curves": ["X25519", "P-256"]},
        "tls_certificates": [{"certificate_chain": pem, "private_key": pem}],
        "validation_context": {
            "trusted_ca": {"filename": "ca.pem"},
            "match_typed_subject_alt_names": [{"san_type": "URI", "matcher": expected}],
        },
    }
    return typed("tls", f"transport_sockets.tls.v3.{context}", common_tls_context=common, **fields)


class Envoy(Contender):
    name = "envoy"
    # These hold further settings for the outbound proxy's cluster and route.
    mesh_cluster: Json = {}
    mesh_route: Json = {}

    def filters(self, rules: Json | None, action: Json) -> list[Json]:
        if self.mode == "tcp":
            rbac = typed("rbac", "filters.network.rbac.v3.RBAC", stat_prefix="rbac", rules=rules)
            proxy = typed("tcp", "filters.network.tcp_proxy.v3.TcpProxy", stat_prefix="tcp", cluster="next")
            return [rbac, proxy] if rules else [proxy]
        rbac = typed("rbac", "filters.http.rbac.v3.RBAC", rules=rules)
        router = typed("router", "filters.http.router.v3.Router", dynamic_stats=False)
        route = {"match": {"prefix": "/"}, "route": {"cluster": "next", **action}}
        manager = typed(
            "http",
            "filters.network.http_connection_manager.v3.HttpConnectionManager",
            stat_prefix="http",
            generate_request_id=False,
            http_filters=[rbac, router] if rules else [router],
            route_config={"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        )
        return [manager]

    def command(
        self, side: str, listen: Json, targets: Sequence[Json], chain: Json, cluster: Json
    ) -> Command:
        limits = dict.fromkeys(("max_connections", "max_pending_requests", "max_requests"), 1_000_000)
        endpoints = [{"lb_endpoints": [{"endpoint": {"address": it}} for it in targets]}]
        cluster = cluster | {
            "name": "next",
            "connect_timeout": "10s",
            "circuit_breakers": {"thresholds": [limits]},
            "load_assignment": {"cluster_name": "next", "endpoints": endpoints},
        }
        resources = {
            "listeners": [{"address": listen, "filter_chains": [chain]}],
            "clusters": [cluster],
        }
        config = {"stats_config": {"stats_matcher": {"reject_all": True}}, "static_resources": resources}
        flags = "--concurrency 1 --disable-hot-restart --log-level error -c".split()
        return [
            self.setting.programs["envoy"],
            *flags,
            self.write(f"envoy-{side}.json", json.dumps(config)),
        ]

    def inbound_command(self) -> Command:
        client = {"authenticated": {"principal_name": {"exact": spiffe("client")}}}
        rules = {
            "action": "ALLOW",
            "policies": {"it": {"permissions": [{"any": True}], "principals": [client]}},
        }
        socket = tls(
            "DownstreamTlsContext",
            "server",
            {"prefix": spiffe("")},
            require_client_certificate=True,
            disable_stateless_session_resumption=True,
            disable_stateful_session_resumption=True,
        )
        chain = {"filters": self.filters(rules, {}), "transport_socket": socket}
        listen = address(self.mesh_port, self.listen_host)
        return self.command(f"in-{self.mesh_port}", listen, [address(self.backend_port)], chain, {})

    def outbound_command(self) -> Command:
        return self.balancing_command([self.mesh_port])

    def balancing_command(self, mesh_ports: Sequence[int]) -> Command:
        socket = tls("UpstreamTlsContext", self.identity, {"exact": spiffe("server")}, max_session_keys=0)
        cluster = {"transport_socket": socket, **self.mesh_cluster}
        targets = [address(port, host) for port in mesh_ports for host in self.endpoints]
        chain = {"filters": self.filters(None, self.mesh_route)}
        return self.command("out", address(self.port), targets, chain, cluster)


class EnvoyH2(Envoy):
    """HTTP/2 between the proxies; the application still speaks HTTP/1.1."""

    name = "envoy-h2"
    modes = ("http",)
    kind = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"
    options = {"@type": f"type.googleapis.com/{kind}", "explicit_http_config": {"http2_protocol_options": {}}}
    mesh_cluster = {"typed_extension_protocol_options": {kind: options}}
