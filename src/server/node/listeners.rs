//! Binds the sockets of the HTTP API and of DNS, and starts serving them.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::Router;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::{
    api::{Api, NodeContext},
    browser_guard::BrowserGuard,
    builder::ServerSettings,
    dns,
    dns::{response::Responder, source::DnsSource},
    http_listener::HttpListener,
    metrics::{ResponseCounts, encode_checks},
    server::Server,
};
use crate::{
    mesh::Mesh,
    model::Health,
    runtime::{
        accept,
        capacity::ShedCounter,
        error::{Result, ResultExt, ensure, error},
        lifecycle::StopOnDrop,
    },
    server::ui,
    tls::{
        client_files::ClientTls,
        expiry_metrics::{ExpiringCertificate, warn_daily},
        server_files::ServerTls,
    },
};

const MAX_DNS_TTL: Duration = Duration::from_secs(24 * 3600);

/// A node's sockets, which are bound but not yet accepting requests.
pub(crate) struct Listeners {
    socket: TcpListener,
    pub(crate) address: SocketAddr,
    /// The socket on which an API with TLS is also served without it.
    plain_socket: Option<TcpListener>,
    dns: Option<dns::Sockets>,
    /// The worst health with which DNS still lists an instance.
    dns_worst_health: Health,
    /// The TTL of DNS records, in seconds.
    dns_ttl: u32,
    tls: Option<TlsAcceptor>,
    /// The files of the HTTP API's certificate, whose expiry is monitored.
    pub(crate) server_tls: Option<ServerTls>,
    /// The files of the certificate that an agent presents to its servers. Its expiry is monitored
    /// too.
    pub(crate) client_tls: Option<ClientTls>,
    /// The guard of a socket that asks for no client certificates.
    pub(crate) browser_guard: BrowserGuard,
    requires_client_certs: bool,
}

impl Listeners {
    /// Binds the HTTP API to one of `addresses`, and binds DNS if `settings` has an address for it.
    /// Fails if an API without authentication or TLS would be reachable beyond loopback, unless
    /// `settings` allow that.
    pub(crate) async fn bind(
        settings: &ServerSettings,
        addresses: &[SocketAddr],
        node_address: &str,
        has_acls: bool,
    ) -> Result<Self> {
        let ttl = settings.dns_ttl;
        ensure!(
            ttl.subsec_nanos() == 0 && ttl <= MAX_DNS_TTL,
            Invalid.at("dns_ttl"),
            "must be a whole number of seconds, and at most one day"
        );
        let dns_ttl = ttl.as_secs() as u32;
        let server_tls = settings.tls.open()?;
        let requires_client_certs = settings.tls.client_roots.is_some();
        let tls = server_tls
            .as_ref()
            .map(ServerTls::config)
            .transpose()?
            .map(|config| Arc::new(config).into());
        // Check before binding, so that an unprotected port is never open, even briefly.
        if let Some(address) = beyond_loopback(addresses).filter(|_| !settings.allow_remote) {
            ensure!(
                requires_client_certs || has_acls,
                Denied.resolved_by("insecure_allow_remote"),
                "anyone who could reach the HTTP API on {address} would control the \
                 cluster; listen on loopback, turn on ACLs and TLS, or require client certificates"
            );
            ensure!(
                tls.is_some(),
                Denied.resolved_by("tls"),
                "the HTTP API on {address} would send ACL tokens and private keys in the clear; \
                 listen on loopback, or serve HTTPS"
            );
        }
        let (socket, address) = accept::bind(addresses).await.context("the HTTP API")?;
        let plain_socket = match &settings.plain_http {
            Some(address) => Some(bind_plain_http(address, settings.allow_remote).await?),
            None => None,
        };
        let dns = match &settings.dns {
            Some(address) => Some(dns::Sockets::bind(address).await.context("DNS")?),
            None => None,
        };
        let allowed_hosts = [settings.allowed_hosts.as_slice(), &[node_address.into()]].concat();
        Ok(Self {
            socket,
            address,
            plain_socket,
            dns,
            dns_worst_health: if settings.dns_only_passing {
                Health::Passing
            } else {
                Health::Warning
            },
            dns_ttl,
            tls,
            server_tls,
            client_tls: None,
            browser_guard: BrowserGuard {
                allowed_hosts,
                checks_host: true,
                identifies_users: !settings.allow_remote,
            },
            requires_client_certs,
        })
    }

    /// Starts serving DNS and the HTTP API. `routes` builds the router of a server or of an agent.
    pub(crate) fn serve(
        self,
        mesh: &Mesh,
        mut node: NodeContext,
        dns_source: Arc<dyn DnsSource>,
        routes: impl FnOnce(&Api) -> Router,
        stop_on_drop: StopOnDrop,
    ) -> Server {
        let Self {
            socket,
            address,
            plain_socket,
            dns,
            dns_worst_health,
            dns_ttl,
            tls,
            server_tls,
            client_tls,
            browser_guard: guard,
            requires_client_certs,
        } = self;
        let limits = mesh.limits();
        let lifecycle = node.lifecycle.clone();
        let dns_address = dns.as_ref().map(|sockets| sockets.address);
        let shed = ShedCounter::default();
        let counts = Arc::new(ResponseCounts::default());
        if let Some(dns) = dns {
            let responder = Responder {
                source: dns_source,
                ttl: dns_ttl,
                worst_health: dns_worst_health,
                counts: counts.clone(),
                own_node: node.registries.node.clone(),
            };
            dns.serve(responder, limits, &shed, &lifecycle);
        }

        let certificates = move || -> Vec<_> {
            server_tls
                .iter()
                .flat_map(ServerTls::expiries)
                .chain(client_tls.iter().flat_map(ClientTls::expiries))
                .map(ExpiringCertificate::file)
                .collect()
        };
        lifecycle.spawn(warn_daily(certificates.clone()));
        let shed_for_metrics = shed.clone();
        let hub = node.feed.hub.clone();
        let counts_for_metrics = counts.clone();
        let registries = node.registries.clone();
        node.metrics = node.metrics.with_collector(move |out| {
            for certificate in certificates() {
                certificate.encode_metrics(out);
            }
            out.connections_shed(&shed_for_metrics);
            hub.encode_metrics(out);
            counts_for_metrics.encode_metrics(out);
            encode_checks(&registries, out);
            out.build_info();
        });
        let metrics = node.metrics.clone();

        let loader = node.loader.clone();
        let lingers_on_drain = node.catalog.replica.store.is_shared();
        let router = ui::page_routes().merge(routes(&Api::new(mesh, node)));
        let serve = |socket, tls, guard| {
            let listener = HttpListener {
                socket,
                tls,
                guard,
                lingers_on_drain,
                router: router.clone(),
                counts: counts.clone(),
            };
            listener.serve(limits, &shed, &lifecycle);
        };
        if let Some(socket) = plain_socket {
            serve(socket, None, guard.clone());
        }
        let guard = BrowserGuard {
            checks_host: !requires_client_certs,
            identifies_users: guard.identifies_users && !requires_client_certs,
            ..guard
        };
        serve(socket, tls, guard);
        Server {
            address,
            dns_address,
            lifecycle,
            metrics,
            loader,
            _stop_on_drop: stop_on_drop,
            _mesh: mesh.clone(),
        }
    }
}

fn beyond_loopback(addresses: &[SocketAddr]) -> Option<&SocketAddr> {
    let is_loopback = |address: &SocketAddr| address.ip().to_canonical().is_loopback();
    addresses.iter().find(|address| !is_loopback(address))
}

async fn bind_plain_http(address: &str, allow_remote: bool) -> Result<TcpListener> {
    let addresses = tokio::net::lookup_host(address).await.map(Vec::from_iter);
    let addresses = addresses.map_err(|cause| {
        error!(
            Invalid,
            "the address for plain HTTP must be host:port: {cause}"
        )
    })?;
    ensure!(
        allow_remote || beyond_loopback(&addresses).is_none(),
        Denied.resolved_by("insecure_allow_remote"),
        "plain HTTP on {address} would send ACL tokens and private keys in the clear; serve it on \
         loopback, or not at all"
    );
    let (socket, _) = accept::bind(&*addresses).await.context("plain HTTP")?;
    Ok(socket)
}
