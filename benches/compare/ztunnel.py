"""Istio's ztunnel in dedicated mode, with its fake CA and a local configuration.

The binary must have been built with its `testing` feature, which provides the fake CA.

ztunnel listens on fixed ports of every address, and normally gets its traffic from iptables. Connection
tracking would be a cost that no other contender pays, so the benchmark does without redirection:

- The load dials a service's virtual IP on ztunnel's outbound port. That address is local, and ztunnel takes
  it as the destination of a connection that has not been redirected.
- The outbound proxy listens on IPv6 only and the inbound proxy on IPv4 only, so both fit in one namespace.
  The hop from the load to the outbound proxy is therefore IPv6, and the other two hops are IPv4.
"""

import json

from .contender import Contender
from .network import IPV6_PREFIX
from .processes import Command, free_port

OUTBOUND_PORT, HBONE_PORT = 15001, 15008
NAMESPACE = "bench"
TRUST_DOMAIN = "cluster.local"


def virtual_ip(number: int) -> str:
    return f"{IPV6_PREFIX}{number + 1:x}"


def workload(name: str, account: str, address: str, services: str) -> str:
    return f"""{{uid: {name}, name: {name}, namespace: {NAMESPACE}, serviceAccount: {account},
        trustDomain: {TRUST_DOMAIN}, protocol: HBONE, workloadIps: ["{address}"], services: {services}}}"""


class Ztunnel(Contender):
    name = "ztunnel"
    modes = ("tcp",)
    host = virtual_ip(0)

    def choose_ports(self) -> tuple[int, int]:
        return OUTBOUND_PORT, HBONE_PORT

    def host_for(self, turn: int) -> str:
        """ztunnel picks among a service's endpoints at random, so each endpoint has a service of its own."""
        return virtual_ip(turn % len(self.endpoints))

    def prepare(self) -> None:
        # This is YAML, because JSON cannot have numbers as keys.
        ports = f"{{{OUTBOUND_PORT}: {self.backend_port}}}"
        workloads, services = [workload(self.identity, self.identity, "::1", "{}")], []
        for number, address in enumerate(self.endpoints):
            name = f"server-{number}"
            workloads.append(workload(name, "server", address, f"{{{NAMESPACE}/{name}.mesh: {ports}}}"))
            services.append(
                f"""{{name: {name}, namespace: {NAMESPACE}, hostname: {name}.mesh,
                    vips: ["/{virtual_ip(number)}"], ports: {ports}}}"""
            )
        client = f"{TRUST_DOMAIN}/ns/{NAMESPACE}/sa/client"
        policy = f"""{{name: only-client, namespace: {NAMESPACE}, scope: Namespace, action: Allow,
            dryRun: false, rules: [[[{{principals: [!Exact {client}]}}]]]}}"""
        lists = {"workloads": workloads, "services": services, "policies": [policy]}
        text = "".join(f"{name}: [{', '.join(items)}]\n" for name, items in lists.items())
        self.config = self.write("ztunnel.yaml", text)

    def command(self, name: str, account: str, is_inbound: bool) -> Command:
        proxy_config = {"proxyAdminPort": free_port(), "statsPort": free_port(), "proxyMetadata": {}}
        variables = {
            "PROXY_MODE": "dedicated",
            "PROXY_WORKLOAD_INFO": f"{NAMESPACE}/{name}/{account}",
            "ZTUNNEL_WORKER_THREADS": 1,
            "FAKE_CA": "true",
            "XDS_ADDRESS": "",
            "LOCAL_XDS_PATH": self.config,
            # The access log is at the level "info".
            "RUST_LOG": "error",
            "ISTIO_META_DNS_CAPTURE": "false",
            "PROXY_CONFIG": json.dumps(proxy_config),
            "IPV6_ENABLED": "false" if is_inbound else "true",
            # No other contender takes on the caller's address when it connects to the backend.
            "ENABLE_ORIG_SRC": "false",
        }
        assignments = (f"{name}={value}" for name, value in variables.items())
        return ["env", "-i", *assignments, self.setting.programs["ztunnel"]]

    def inbound_command(self) -> Command:
        return self.command("server-0", "server", is_inbound=True)

    def outbound_command(self) -> Command:
        return self.command(self.identity, self.identity, is_inbound=False)
