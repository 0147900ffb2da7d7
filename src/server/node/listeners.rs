//! Binds the sockets of the HTTP API and of DNS, and starts serving them.

use std::{net::SocketAddr, sync::Arc};

use axum::Router;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::{
    api::{Api, NodeContext},
    browser_guard::BrowserGuard,
    dns,
    dns::{response::Responder, source::DnsSource},
    http_listener,
    server::{Server, ServerSettings},
};
use crate::{
    mesh::Mesh,
    runtime::{
        accept,
        capacity::ShedCounter,
        error::{Result, ResultExt, ensure},
        lifecycle::StopOnDrop,
    },
    server::ui,
    tls::{
        client_files::ClientTls,
        expiry_metrics::{ExpiringCertificate, warn_daily},
        server_files::ServerTls,
    },
};

/// The sockets, bound and not yet served.
pub(crate) struct Listeners {
    socket: TcpListener,
    pub(crate) address: SocketAddr,
    dns: Option<dns::Sockets>,
    tls: Option<TlsAcceptor>,
    /// Those of the API, and at an agent those with which it reaches the servers.
    pub(crate) files: (Option<ServerTls>, Option<ClientTls>),
    pub(crate) guard: BrowserGuard,
}

impl Listeners {
    pub(crate) async fn bind(
        settings: &ServerSettings,
        addresses: &[SocketAddr],
        host: &str,
        has_acls: bool,
    ) -> Result<Self> {
        let (files, authenticates) = (settings.tls.open()?, settings.tls.client_roots.is_some());
        let tls = files
            .as_ref()
            .map(ServerTls::config)
            .transpose()?
            .map(|config| Arc::new(config).into());
        // Before binding, so that the port is never open at all.
        let exposed = addresses
            .iter()
            .find(|address| !address.ip().to_canonical().is_loopback());
        if let Some(address) = exposed.filter(|_| !settings.allow_remote) {
            ensure!(
                authenticates || has_acls,
                Denied.resolved_by("insecure_allow_remote"),
                "anyone who could reach the HTTP API on {address} would control the cluster; listen on \
                 loopback, turn on ACLs and TLS, or require client certificates"
            );
            ensure!(
                tls.is_some(),
                Denied.resolved_by("tls"),
                "the HTTP API on {address} would send ACL tokens and private keys in the clear; listen on loopback, \
                 or serve HTTPS"
            );
        }
        let (socket, address) = accept::bind(addresses).await.context("the HTTP API")?;
        let dns = match &settings.dns {
            Some(address) => Some(dns::Sockets::bind(address).await.context("DNS")?),
            None => None,
        };
        let allowed_hosts = [settings.allowed_hosts.as_slice(), &[host.into()]].concat();
        Ok(Self {
            socket,
            address,
            dns,
            tls,
            files: (files, None),
            guard: BrowserGuard {
                allowed_hosts,
                checks_host: !authenticates,
                identifies_users: !authenticates && !settings.allow_remote,
            },
        })
    }

    pub(crate) fn serve(
        self,
        mesh: &Mesh,
        mut host: NodeContext,
        source: Arc<dyn DnsSource>,
        routes: impl FnOnce(&Api) -> Router,
        owner: StopOnDrop,
    ) -> Server {
        let Self {
            socket,
            address,
            dns,
            tls,
            files: (served, shown),
            guard,
        } = self;
        let (limits, lifecycle, dns_address) = (
            mesh.limits(),
            host.lifecycle.clone(),
            dns.as_ref().map(|it| it.address),
        );
        let shed = ShedCounter::default();
        if let Some(dns) = dns {
            dns.serve(
                Responder {
                    source,
                    own_node: host.agents.node.clone(),
                },
                limits,
                &shed,
                &lifecycle,
            );
        }
        let files = move || {
            let all = served
                .iter()
                .flat_map(ServerTls::expiries)
                .chain(shown.iter().flat_map(ClientTls::expiries));
            Vec::from_iter(all.map(ExpiringCertificate::file))
        };
        lifecycle.spawn(warn_daily(files.clone()));
        let measured = shed.clone();
        host.metrics = host.metrics.and(move |out| {
            files().iter().for_each(|file| file.measure(out));
            out.shed(&measured);
        });
        let (metrics, lingers) = (host.metrics.clone(), host.catalog.replica.store.is_shared());
        http_listener::serve(
            socket,
            tls,
            Arc::new(guard),
            ui::page().merge(routes(&Api::new(mesh, host))),
            (limits, &shed, lingers),
            &lifecycle,
        );
        Server {
            address,
            dns_address,
            lifecycle,
            metrics,
            _held: (owner, mesh.clone()),
        }
    }
}
