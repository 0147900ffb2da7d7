"""A server whose tables all have a given size, with a fixed set of watchers, and every kind of write to it.

The writes change the first record of each table, which is the one that the watchers follow.
"""

import contextlib
import threading
from functools import partial
from http.client import HTTPConnection
from typing import Any

from .processes import FAILURES, HOST, LOAD_CORE, MEASURED_CORE, BenchError
from .scenarios import Proxies, Proxy
from .secured import Secured, mesh_instance
from .write_meter import Cycle, status

PROXIES = 10
PROXIED_SERVICES = 5
INSTANCES_PER_SERVICE = 2
# The number of exported services that have a resolver, and take their protocol from `proxy-defaults`.
INHERITING_SERVICES = 10
# The agent's node has one service for this many in the catalog.
SERVICES_PER_AGENT_SERVICE = 10
BLOCKING_QUERIES = (
    "kv/key-0",
    "health/service/svc-0",
    "health/service/local-0",
    "config/service-resolver/svc-0",
)


def service_entries(number: int, version: int) -> dict[str, dict[str, object]]:
    """The fields of a service's config entries, by kind. Consecutive versions differ."""
    flip = version % 2
    return {
        "service-defaults": {"Protocol": "http", "MaxInboundConnections": 1000 + flip},
        "service-resolver": {
            "ConnectTimeout": f"{3 + flip}s",
            "Subsets": {"v1": {"Filter": "v1 in Service.Tags"}},
        },
        "service-splitter": {"Splits": [{"Weight": 90 - flip}, {"Weight": 10 + flip, "ServiceSubset": "v1"}]},
        "service-router": {
            "Routes": [
                {"Match": {"HTTP": {"PathPrefix": f"/{flip}"}}, "Destination": {"ServiceSubset": "v1"}}
            ]
        },
        "service-intentions": {
            "Sources": [
                {"Name": "caller", "Action": ("allow", "deny")[flip]},
                {"Name": "web", "SamenessGroup": f"group-{number}", "Action": "allow"},
            ]
        },
    }


def partition_entries(version: int) -> dict[tuple[str, str], dict[str, object]]:
    """The fields of the entries that a partition has only one of, by kind and name."""
    flip = version % 2
    network = {"Name": "private", "CIDRs": [f"{HOST}/32", f"127.2.{flip}.0/24"], "Trusted": True}
    return {
        ("proxy-defaults", "global"): {"MeshGateway": {"Mode": ("remote", "local")[flip]}},
        ("mesh", "mesh"): {"TLS": {"Incoming": {"TLSMinVersion": f"TLSv1_{2 + flip}"}}},
        ("gateway-networks", "default"): {"metadata": {"v": 1}, "Networks": [network]},
    }


class WatchedCluster(Secured):
    def start(self, size: int) -> None:
        self.size = size
        self.server = self.start_server(MEASURED_CORE)
        self.peers = [self.start_peer(name) for name in ("by-name", "by-wildcard")]
        self.agent = self.start_agent()
        self.fill()
        self.write_exports(size, 0)
        self.start_gateway()
        self.start_proxies_with_role()
        self.wake_ups = dict.fromkeys(BLOCKING_QUERIES, 0)
        for path in BLOCKING_QUERIES:
            threading.Thread(target=self.keep_querying, args=[path], daemon=True).start()
        for peer in self.peers:
            self.wait_for_import(peer, f"svc-{size - 1}", INSTANCES_PER_SERVICE)

    def fill(self) -> None:
        for (kind, name), fields in partition_entries(0).items():
            self.configure_entry(kind, name, **fields)
        self.policies: list[str] = []
        self.roles: list[str] = []
        for number in range(self.size):
            self.write_group(number, 0)
            for kind, fields in service_entries(number, 0).items():
                self.configure_entry(kind, f"svc-{number}", **fields)
            for node in range(number, number + INSTANCES_PER_SERVICE):
                self.put("catalog/register", mesh_instance(f"svc-{number}", node))
            self.put(f"kv/key-{number}?acquire={self.create_session()}", "x" * 98)
            self.policies.append(self.put("acl/policy", self.policy(number, 0))["ID"])
            self.roles.append(self.put("acl/role", self.role(number, 0))["ID"])
            self.put("acl/token", {"Roles": [{"ID": self.roles[number]}]})
        for number in range(INHERITING_SERVICES):
            self.configure_entry("service-resolver", f"inheriting-{number}")
        for number in range(self.size // SERVICES_PER_AGENT_SERVICE):
            self.configure_entry("service-defaults", f"local-{number}", Protocol="tcp")
            service = {"Name": f"local-{number}", "Address": HOST, "Port": 20000, "Connect": {"Native": True}}
            check = {"CheckID": f"local-{number}", "TTL": "1h", "Status": "passing"}
            self.agent.call("PUT", "/v1/agent/service/register", service | {"Check": check})

    def start_proxies_with_role(self) -> None:
        """Every proxy calls `svc-0` and `local-0`, and its token has the first role."""
        plans = []
        for number in range(PROXIES):
            service = f"svc-{number % PROXIED_SERVICES}"
            token = {"ServiceIdentities": [{"ServiceName": service}], "Roles": [{"ID": self.roles[0]}]}
            self.proxy_token: dict[str, Any] = token | self.put("acl/token", token)
            upstreams = ["svc-0", "local-0", f"svc-{number + 1}"]
            plans.append(Proxy(service=service, token=self.proxy_token["SecretID"], upstreams=upstreams))
        self.embedded = Proxies(self, LOAD_CORE, plans)

    def keep_querying(self, path: str) -> None:
        """Repeats a blocking query until the server ends. `check_watchers` notices an earlier end."""
        index = "0"
        connection = HTTPConnection(HOST, self.http_port)
        with contextlib.suppress(*FAILURES), contextlib.closing(connection):
            while True:
                connection.request("GET", f"/v1/{path}?index={index}", headers=self.headers)
                response = connection.getresponse()
                response.read()
                if response.status != 200:
                    return
                index = response.headers["X-Consul-Index"]
                self.wake_ups[path] += 1

    def check_watchers(self) -> None:
        """Fails unless the blocking queries, the proxies and the peers all still follow the server."""
        before = dict(self.wake_ups)
        deny = partial(self.write_service_entry, "service-intentions", 0)
        self.embedded.time_decision("caller", "svc-0", False, deny)
        self.write_service_entry("service-resolver", 0)
        self.put("kv/key-0", "last")
        self.agent.call("PUT", "/v1/agent/check/fail/local-0")
        self.put("catalog/register", mesh_instance("svc-0", 0, "critical"))
        for peer in self.peers:
            self.wait_for_import(peer, "svc-0", INSTANCES_PER_SERVICE - 1)

        def check_woken() -> None:
            if asleep := [path for path, count in self.wake_ups.items() if count == before[path]]:
                raise BenchError(f"these blocking queries have not returned: {asleep}")

        self.wait_for(check_woken)

    def policy(self, number: int, version: int) -> dict[str, object]:
        rules = f'key_prefix "app-{number}/{version % 2}" {{ policy = "read" }}'
        return {"Name": f"policy-{number}", "Rules": rules}

    def role(self, number: int, version: int) -> dict[str, object]:
        policies = [{"ID": it} for it in self.policies[number : number + 1 + version % 2]]
        return {"Name": f"role-{number}", "Policies": policies}

    def create_session(self) -> str:
        return str(self.put("session/create", {"TTL": "1h"})["ID"])

    def write_group(self, number: int, version: int) -> None:
        """A peer can be in only one group, so only the first group has a peer that exists."""
        members = [{"Peer": f"peer-{number}" if number else ("by-name", "by-wildcard")[version % 2]}]
        self.configure_entry("sameness-group", f"group-{number}", Members=members)

    def write_service_entry(self, kind: str, turn: int) -> None:
        self.configure_entry(kind, "svc-0", **service_entries(0, turn + 1)[kind])

    def write_partition_entry(self, key: tuple[str, str], turn: int) -> None:
        self.configure_entry(key[0], key[1], **partition_entries(turn + 1)[key])

    def write_default_protocol(self, turn: int) -> None:
        """Changes the one field of `proxy-defaults` that can make other entries invalid."""
        key = ("proxy-defaults", "global")
        config = {} if turn % 2 else {"protocol": "http"}
        self.configure_entry(key[0], key[1], **partition_entries(0)[key], Config=config)

    def write_exports(self, names: int, version: int) -> None:
        """Exports all services to one peer, and `names` of them to the other. Odd versions omit the last."""
        by_name = [
            {"Name": f"svc-{it}", "Consumers": [{"Peer": "by-name"}]} for it in range(names - version % 2)
        ]
        wildcard = {"Name": "*", "Consumers": [{"Peer": "by-wildcard"}]}
        self.configure_entry("exported-services", "default", Services=[*by_name, wildcard])

    def cycles(self) -> list[Cycle]:
        """Every kind of write but that of the exports. An even number of turns changes nothing."""
        entries: Cycle = {
            **{kind: partial(self.write_service_entry, kind) for kind in service_entries(0, 0)},
            **{key[0]: partial(self.write_partition_entry, key) for key in partition_entries(0)},
            "default-protocol": self.write_default_protocol,
            "sameness-group": lambda turn: self.write_group(0, turn + 1),
        }
        return [
            *({kind.replace("-", "_"): write} for kind, write in entries.items()),
            *self.catalog_cycles(),
            *self.kv_cycles(),
            *self.acl_cycles(),
        ]

    def catalog_cycles(self) -> list[Cycle]:
        def register(service: str, node: int, state: str = "passing") -> None:
            self.put("catalog/register", mesh_instance(service, node, state))

        def deregister(service: str, node: int) -> None:
            self.put("catalog/deregister", {"Node": f"node-{node}", "ServiceID": service})

        def report_to_agent(turn: int) -> None:
            self.agent.call("PUT", "/v1/agent/check/update/local-0", {"Status": status(turn)})

        return [
            {
                "register_name": lambda turn: register(f"new-{turn}", 0),
                "deregister_name": lambda turn: deregister(f"new-{turn}", 0),
            },
            {
                "register_instance": lambda _: register("svc-0", INSTANCES_PER_SERVICE),
                "deregister_instance": lambda _: deregister("svc-0", INSTANCES_PER_SERVICE),
            },
            {"catalog_health": lambda turn: register("svc-0", 0, status(turn))},
            {"agent_health": report_to_agent},
        ]

    def kv_cycles(self) -> list[Cycle]:
        sessions: list[str] = []
        return [
            {"kv_put": lambda turn: self.put("kv/key-0", f"{turn:098}")},
            {
                "kv_create": lambda turn: self.put(f"kv/new-{turn}", "x" * 98),
                "kv_delete": lambda turn: self.call("DELETE", f"/v1/kv/new-{turn}"),
            },
            {
                "session_create": lambda _: sessions.append(self.create_session()),
                "session_renew": lambda _: self.put(f"session/renew/{sessions[-1]}"),
                "session_destroy": lambda _: self.put(f"session/destroy/{sessions.pop()}"),
            },
        ]

    def acl_cycles(self) -> list[Cycle]:
        def create_and_delete(kind: str, id_field: str, body: dict[str, object]) -> Cycle:
            ids: list[str] = []
            return {
                f"{kind}_create": lambda _: ids.append(self.put(f"acl/{kind}", body)[id_field]),
                f"{kind}_delete": lambda _: self.call("DELETE", f"/v1/acl/{kind}/{ids.pop()}"),
            }

        def update_token(turn: int) -> None:
            roles = [{"ID": it} for it in self.roles[: 2 - turn % 2]]
            token = {"ServiceIdentities": self.proxy_token["ServiceIdentities"], "Roles": roles}
            self.put(f"acl/token/{self.proxy_token['AccessorID']}", token)

        return [
            create_and_delete("token", "AccessorID", {"Roles": [{"ID": self.roles[1]}]}),
            {"token_update": update_token},
            create_and_delete("policy", "ID", self.policy(self.size, 0)),
            {
                "policy_update": lambda turn: self.put(
                    f"acl/policy/{self.policies[0]}", self.policy(0, turn + 1)
                )
            },
            create_and_delete("role", "ID", self.role(1, 0) | {"Name": "new"}),
            {"role_update": lambda turn: self.put(f"acl/role/{self.roles[0]}", self.role(0, turn + 1))},
        ]
