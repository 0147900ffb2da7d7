"""Contenders whose outbound proxy balances over several instances, each behind its own inbound proxy."""

from collections.abc import Sequence

from .envoy import Envoy, Json
from .load import connect
from .meshes import Meshpact, upstream
from .processes import LOAD_CORE, free_port

# Envoy's default of 10% is too low to eject one instance of three.
MAX_EJECTION_PERCENT = 50
# Envoy does not hold a call that the caller cancels against the instance. Its own timeout must therefore
# come before the caller gives up, or it would never eject a hung instance.
ROUTE_TIMEOUT_SECONDS = 0.9


class ReplicatedMeshpact(Meshpact):
    """meshpact with its default balancing, ejection and retries."""

    def start_replicas(self, backend_ports: Sequence[int]) -> None:
        self.mode, self.port = "http", free_port()
        self.start_server(LOAD_CORE)
        self.configure()
        for port in backend_ports:
            self.backend_port, instance = port, f"server-{port}"
            self.register("server", free_port(), [], instance)
            self.spawn(self.sidecar_command(instance))
        self.register("client", free_port(), [upstream(self.port)])
        self.spawn(self.sidecar_command("client"))


class ReplicatedEnvoy(Envoy):
    """Envoy with outlier detection in the outbound proxy."""

    mesh_cluster: Json = {"outlier_detection": {"max_ejection_percent": MAX_EJECTION_PERCENT}}
    mesh_route: Json = {"timeout": f"{ROUTE_TIMEOUT_SECONDS}s"}

    def start_replicas(self, backend_ports: Sequence[int]) -> None:
        self.mode, self.identity, self.port = "http", "client", free_port()
        mesh_ports = [free_port() for _ in backend_ports]
        for mesh_port, backend_port in zip(mesh_ports, backend_ports, strict=True):
            self.mesh_port, self.backend_port = mesh_port, backend_port
            self.spawn(self.inbound_command())
            # An instance that is called before its proxy listens would be ejected before the run begins.
            self.wait_for(lambda: connect(self.mesh_port).close())
        self.spawn(self.balancing_command(mesh_ports))
