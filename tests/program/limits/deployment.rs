//! A server, a gateway and a sidecar that run with little memory and few file descriptors, and a
//! valid request for each of their ports.

use std::{
    net::SocketAddr,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use axum::Router;
use meshpact::{Cluster, Remote, Target};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
};

use crate::{harness::*, support::*};

const MEMORY_KIB: usize = 256 << 10;
pub const MAX_FILE_DESCRIPTORS: usize = 256;
/// A DNS query for `api.service.consul`, with the two-byte length prefix that TCP needs.
pub const DNS_QUERY: &[u8] =
    b"\0\x24id\0\0\0\x01\0\0\0\0\0\0\x03api\x07service\x06consul\0\0\x01\0\x01";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Port {
    Api,
    Dns,
    Peering,
    Gateway,
    Inbound,
    Admin,
    /// The sidecar's listener for an upstream. Unlike the other ports it is not meant for untrusted
    /// clients: it treats every client as the sidecar's own application.
    Upstream,
}

pub const PORTS: [Port; 7] = [
    Port::Api,
    Port::Dns,
    Port::Peering,
    Port::Gateway,
    Port::Inbound,
    Port::Admin,
    Port::Upstream,
];

/// The cluster `east`, run as three processes, and its peer `west`, run in this process.
pub struct Deployment {
    addresses: [SocketAddr; PORTS.len()],
    pub east: Remote,
    pub west: Cluster,
    /// The server, the gateway and the sidecar, in that order.
    processes: [Process; 3],
    /// Makes the peering name unique for each check of the peering port.
    next_peer_number: AtomicUsize,
}

/// Returns a command that runs `meshpact` with limited memory and file descriptors.
fn command_with_ulimits(arguments: String) -> Command {
    let mut command = Command::new("/bin/sh");
    let script = format!(
        r#"ulimit -d {MEMORY_KIB} && ulimit -n {MAX_FILE_DESCRIPTORS} && exec "$0" {arguments}"#
    );
    // Limit the worker threads, whose stacks would use up the memory on a machine with many cores.
    command
        .env_clear()
        .env("TOKIO_WORKER_THREADS", "2")
        .args(["-c", &script, PROGRAM]);
    command
}

impl Deployment {
    /// Starts a deployment whose timeouts never fire during a test, so that any connection that it
    /// closes must have been refused or evicted.
    pub async fn with_long_timeouts() -> Self {
        Self::start("--limit handshake_timeout=1h --limit idle_timeout=1h").await
    }

    pub async fn start(flags: &str) -> Self {
        rlimit::increase_nofile_limit(8000).unwrap();
        let addresses = PORTS.map(|_| free_address());
        let [api, dns, peering, gateway, inbound, admin, upstream] = addresses;
        let run = async |command: String| {
            Process::start(command_with_ulimits(format!(
                "{command} --http-addr {api} {flags}"
            )))
            .await
        };
        let server = run(format!(
            "server --dev --datacenter east --grpc-addr {peering} --dns-addr {dns} \
             --limit max_import_bytes=16MiB"
        ))
        .await;
        let east = Remote::builder().address(api).connect().await.unwrap();
        let west = cluster("west").await;
        configure(&east, [default_protocol_entry("http")]).await;
        let service = format!(
            r#"service {{ name = "api"  address = "127.0.0.1"  port = {}  connect {{ sidecar_service {{ port = {}
               proxy {{ upstreams {{ destination_name = "api"  local_bind_port = {} }} }} }} }} }}"#,
            serve_plain_http(Router::new().fallback(async || "fine"))
                .await
                .port(),
            inbound.port(),
            upstream.port(),
        );
        run_to_end(
            program(&format!("services register - --http-addr {api}")),
            service,
        )
        .await
        .success_stdout();
        let (gateway, sidecar) = tokio::join!(
            run(format!(
                "gateway --address {gateway} --limit half_close_timeout=1h"
            )),
            run(format!("sidecar --sidecar-for api --admin-addr {admin}"))
        );
        export_and_allow(&east, "api", "west").await;
        west.peerings()
            .establish(
                "east",
                &east.peerings().generate_token("west").await.unwrap(),
            )
            .await
            .unwrap();
        let web = workload(&west, "web").await;
        let target = Target::peer("east", "api");
        eventually(async || {
            web.http_client()
                .get(&target, "/")
                .await
                .is_ok_and(|response| response.status() == 200)
        })
        .await;
        eventually(async || http_get(upstream, "/").await.ends_with("fine")).await;
        Self {
            addresses,
            east,
            west,
            processes: [server, gateway, sidecar],
            next_peer_number: 0.into(),
        }
    }

    pub fn address(&self, port: Port) -> SocketAddr {
        self.addresses[port as usize]
    }

    pub fn sidecar(&mut self) -> &mut Process {
        &mut self.processes[2]
    }

    pub async fn dial(&self, port: Port) -> TcpStream {
        loop {
            match with_timeout(TcpStream::connect(self.address(port))).await {
                // A full upstream port resets new connections, and the reset can arrive before
                // `connect` returns.
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => {}
                connected => return connected.unwrap(),
            }
        }
    }

    /// Returns the TLS server name that takes a handshake furthest on every TLS port.
    pub async fn server_name(&self) -> String {
        format!(
            "api.default.default.west.external.{}",
            self.east
                .identity()
                .roots()
                .await
                .unwrap()
                .get()
                .trust_domain()
        )
    }

    /// Asserts that each of `ports` serves a valid request, on a new connection and without
    /// retries.
    pub async fn assert_serves(&self, ports: &[Port]) {
        let expected = (200, "fine".to_owned());
        for port in ports.iter().copied() {
            let assert_responds = async |path, fragment| {
                let response = http_get(self.address(port), path).await;
                assert!(
                    response.contains(fragment),
                    "{port:?} answered {response:?}"
                );
            };
            match port {
                Port::Api => assert_responds("/v1/catalog/services", r#""api""#).await,
                Port::Admin => assert_responds("/ready", " 200 ").await,
                Port::Upstream => assert_responds("/", "fine").await,
                Port::Dns => self.assert_dns_resolves().await,
                Port::Inbound => assert_eq!(
                    get(&workload(&self.east, "web").await, "api", "/").await,
                    expected
                ),
                Port::Gateway => assert_eq!(
                    get(
                        &workload(&self.west, "web").await,
                        Target::peer("east", "api"),
                        "/"
                    )
                    .await,
                    expected
                ),
                Port::Peering => {
                    let name = format!("guest-{}", self.next_peer_number.fetch_add(1, Relaxed));
                    let token = self
                        .east
                        .peerings()
                        .generate_token(name.as_str())
                        .await
                        .unwrap();
                    with_timeout(
                        crate::raw::Dialer::with_token(&token, self.address(port))
                            .exchange_secret(),
                    )
                    .await
                    .unwrap();
                }
            }
        }
    }

    async fn assert_dns_resolves(&self) {
        let mut tcp = self.dial(Port::Dns).await;
        let udp = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        tcp.write_all(DNS_QUERY).await.unwrap();
        let mut response = vec![0; with_timeout(tcp.read_u16()).await.unwrap().into()];
        tcp.read_exact(&mut response).await.unwrap();
        assert!(response.ends_with(&[127, 0, 0, 1]));
        response.fill(0);
        udp.send_to(&DNS_QUERY[2..], self.address(Port::Dns))
            .await
            .unwrap();
        with_timeout(udp.recv(&mut response)).await.unwrap();
        assert!(response.ends_with(&[127, 0, 0, 1]));
    }
}
