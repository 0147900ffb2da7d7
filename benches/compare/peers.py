"""Three peered clusters, of which east exports an HTTP service to west and north.

    north's load -> sidecar --+
                              +-> east's gateway -> sidecar -> nginx
    west's load --> sidecar --+

East's gateway, sidecar and nginx have the measured core to themselves. All else runs on the other core.

In a real cluster, a gateway has its own machine. Two cores allow only a stand-in for that: the other two run
under a real-time policy, so the gateway never keeps them waiting, and a queue forms only in front of it. With
equal priorities, Linux makes a call wait for the other processes' time slices at each of its five hops.
"""

import json
import os

from .load import BODY, request_once
from .meshes import Meshpact, upstream
from .processes import HOST, LOAD_CORE, MEASURED_CORE, free_port, most_urgent_policy

HUGE_BYTES = 1 << 30
SLOW_SECONDS = 0.1


class East(Meshpact):
    """The exporting cluster. Leaving `with` ends its peers too."""

    datacenter = "east"

    def start_clusters(self) -> None:
        policy = os.SCHED_OTHER if self.setting.has_equal_priorities else most_urgent_policy()
        self.start_application(policy)
        self.start_server(LOAD_CORE)
        self.register("server", free_port(), [])
        self.sidecar = self.spawn(self.sidecar_command("server"), policy=policy)
        flags = f"gateway --http-addr {HOST}:{self.http_port} --address {HOST}:{free_port()}"
        self.gateway = self.spawn([self.setting.programs["meshpact"], *flags.split()])
        # West stands for another team's machines, so it must get only the CPU time that north leaves unused.
        # SCHED_IDLE alone does not ensure that: Linux still lets west delay an ordinary process by some
        # milliseconds now and then, which shows in a p99. It never delays a real-time process.
        self.north = self.start_peer("north", most_urgent_policy())
        self.west = self.start_peer("west", os.SCHED_IDLE)
        self.export_to("north", "west")
        for peer in (self.north, self.west):
            peer.wait_for_first_answer()

    def start_application(self, policy: int) -> None:
        """Starts nginx, whose echo module lets a request take time without taking CPU."""
        with self.write("huge", "").open("wb") as sparse_file:
            sparse_file.truncate(HUGE_BYTES)
        delay = f"echo_sleep {self.setting.service_ms / 1000};" if self.setting.service_ms else ""
        locations = f"""
            location = / {{ {delay} echo_exec @answer; }}
            location = /slow {{ echo_sleep {SLOW_SECONDS}; echo_exec @answer; }}
            location = /huge {{ root .; sendfile on; }}
            location @answer {{ return 200 "{BODY.decode()}"; }}"""
        self.backend_port = self.start_nginx(locations, ["ngx_http_echo_module"], MEASURED_CORE, policy)

    def start_peer(self, name: str, policy: int) -> "Peer":
        peer = self.enter_context(Peer(self.setting))
        token = json.loads(self.call("POST", "/v1/peering/token", {"PeerName": name})[0])["PeeringToken"]
        peer.start_cluster(name, token, policy)
        return peer

    def export_to(self, *peers: str) -> None:
        sources = [{"Name": "client", "Peer": peer, "Action": "allow"} for peer in peers]
        service = {"Name": "server", "Consumers": [{"Peer": peer} for peer in peers]}
        for entry in (
            {"Kind": "service-defaults", "Name": "server", "Protocol": "http"},
            {"Kind": "service-intentions", "Name": "server", "Sources": sources},
            {"Kind": "exported-services", "Name": "default", "Services": [service]},
        ):
            self.call("PUT", "/v1/config", entry)


class Peer(Meshpact):
    """An importing cluster, whose sidecar leads from `port` to east's service."""

    def start_cluster(self, name: str, token: str, policy: int) -> None:
        self.datacenter, self.port, self.backend_port = name, free_port(), free_port()
        self.start_server(LOAD_CORE)
        self.call("POST", "/v1/peering/establish", {"PeerName": East.datacenter, "PeeringToken": token})
        self.register("client", free_port(), [upstream(self.port) | {"DestinationPeer": East.datacenter}])
        self.spawn(self.sidecar_command("client"), LOAD_CORE, policy)

    def wait_for_first_answer(self) -> None:
        self.wait_for(lambda: request_once(self.port))
