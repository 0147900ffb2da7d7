"""HAProxy. Version 2.6 cannot read URI SANs, so it matches the client's CN and the server's DNS name."""

from collections.abc import Sequence

from .contender import Contender
from .processes import HOST, Command


class HAProxy(Contender):
    name = "haproxy"
    tls = "ssl ssl-min-ver TLSv1.3 ciphersuites TLS_AES_128_GCM_SHA256 no-tls-tickets"
    tls += " verify required ca-file ca.pem"

    def command(self, side: str, bind: str, rule: str, servers: Sequence[str]) -> Command:
        server_lines = "\n".join(f"server next-{number} {it}" for number, it in enumerate(servers))
        config = f"""
            global
                nbthread 1
                maxconn 4096
                tune.bufsize 65536
                tune.ssl.cachesize 0
            defaults
                mode {self.mode}
                timeout connect 10s
                timeout client 600s
                timeout server 600s
                {"http-reuse always" if self.mode == "http" else ""}
            listen {side}
                bind {bind}
                balance roundrobin
                {rule}
                {server_lines}\n"""
        return ["haproxy", "-db", "-f", self.write(f"haproxy-{side}.cfg", config)]

    def inbound_command(self) -> Command:
        deny = "http-request deny" if self.mode == "http" else "tcp-request session reject"
        bind = f"{self.listen_host}:{self.mesh_port} {self.tls} crt server.pem curves X25519:P-256"
        return self.command(
            "in", bind, deny + " unless { ssl_c_s_dn(cn) -m str client }", [f"{HOST}:{self.backend_port}"]
        )

    def outbound_command(self) -> Command:
        server = f"{self.mesh_port} {self.tls} crt {self.identity}.pem verifyhost server no-ssl-reuse"
        return self.command("out", f"{HOST}:{self.port}", "", [f"{it}:{server}" for it in self.endpoints])


class HAProxyH2(HAProxy):
    """HTTP/2 between the proxies; the application still speaks HTTP/1.1."""

    name = "haproxy-h2"
    modes = ("http",)
    tls = HAProxy.tls + " alpn h2"
