//! The inbound half of a sidecar, which passes connections and requests from the mesh to the local
//! application.

use std::{sync::Arc, time::Duration};

use tokio::net::TcpStream;

use super::{app_status::AppStatus, config::SidecarConfig};
use futures_util::future::try_join_all;

use crate::{
    dataplane::{
        proxy::{
            forwarder::{Forwarder, LocalApp, NextHop},
            layers::ProxyService,
            relay::relay,
        },
        workload::{
            Workload,
            inbound::{AuthenticatedConnection, Serves},
            listener::Listener,
            local_app::{AppTimeouts, LocalAppClient},
            stream::InboundStream,
            upstream::SWEEP_INTERVAL,
        },
    },
    mesh::{Mesh, dialer::Dialer},
    model::{
        ConfigEntry, ConfigKey, ConfigKind, HostPort, Protocol, ServiceKey, address::DialPolicy,
        config::proxy_settings::InboundSettings,
    },
    parts::connector::Socket,
    policy::config_snapshot::{ConfigReader, ConfigSnapshot},
    runtime::{
        error::{Result, ensure, error},
        log,
        reset::Reset,
        watch::Watch,
    },
};

/// Serves a sidecar's mesh port. If the local application speaks HTTP, the proxy forwards each
/// request to it. Otherwise the proxy relays the connection's bytes.
#[derive(Clone)]
pub(super) struct InboundProxy {
    settings: Watch<AppSettings>,
    forwarder: Forwarder,
    /// Whether the host program has inbound layers, in which case every connection is served as
    /// HTTP.
    has_layers: bool,
    dialer: Dialer,
    app_status: Arc<AppStatus>,
}

/// How to reach the application, from the registration and the config entries.
#[derive(PartialEq)]
struct AppSettings {
    address: Option<HostPort>,
    protocol: Protocol,
    /// The timeouts and limits from the registration, or else from the config entries.
    inbound: InboundSettings,
    /// Whether the `mesh` entry says not to send `x-forwarded-client-cert` to the application.
    omits_xfcc: bool,
}

impl InboundProxy {
    pub(super) async fn new(
        mesh: &Mesh,
        workload: &Workload,
        config: &Watch<SidecarConfig>,
        layers: ProxyService,
    ) -> Result<Self> {
        let service = workload.service().clone();
        let defaults = [
            ConfigKey::for_service(ConfigKind::ServiceDefaults, &service),
            ConfigKey::singleton(ConfigKind::ProxyDefaults, &service.partition)?,
        ];
        let defaults = try_join_all(defaults.map(|key| mesh.config_part().entry(key))).await?;
        let entries = Watch::derive(defaults, |defaults| {
            let existing = defaults.into_iter().filter_map(Arc::unwrap_or_clone);
            existing.collect::<ConfigSnapshot>()
        });
        let mesh_entry = mesh
            .config_part()
            .entry(ConfigKey::mesh(mesh.partition_name())?)
            .await?;
        let omits_xfcc = mesh_entry.map(|entry| {
            entry
                .as_ref()
                .and_then(ConfigEntry::as_mesh)
                .is_some_and(|mesh| mesh.omits_client_cert_header())
        });
        let settings = Watch::derive(
            (config.clone(), entries, omits_xfcc),
            move |(config, entries, omits_xfcc)| AppSettings {
                address: config.local_service.clone(),
                protocol: config
                    .protocol
                    .unwrap_or_else(|| entries.protocol(&service)),
                inbound: config.inbound.or(configured_settings(&entries, &service)),
                omits_xfcc: *omits_xfcc,
            },
        );
        workload.override_inbound_limits(settings.map(|settings| settings.inbound));
        let has_layers = !layers.is_empty();
        ensure!(
            !has_layers || settings.get().protocol.is_http_like(),
            Invalid.at("inbound_layer"),
            "a layer needs HTTP requests, but the protocol of {} is tcp; set its protocol in \
             service-defaults",
            workload.service()
        );
        let app_workload = workload.clone();
        let app = Watch::derive_always(settings.clone(), move |settings| {
            let client = LocalAppClient::new(
                &app_workload,
                settings.address.clone()?,
                settings.protocol,
                settings.timeouts(),
            );
            Some(LocalApp {
                client,
                sends_xfcc: !settings.omits_xfcc,
            })
        });
        let forwarder = Forwarder::new(workload.clone(), NextHop::Application(app), layers);
        Ok(Self {
            settings,
            forwarder,
            has_layers,
            dialer: mesh.dialer().clone(),
            app_status: Arc::default(),
        })
    }

    /// Serves `listener` until the workload shuts down.
    pub(super) async fn serve(self, listener: Listener) {
        let this = Arc::new(self);
        tokio::select! {
            () = this.accept(listener) => {}
            () = this.sweep() => {}
        }
    }

    /// Periodically closes idle connections to the application. Never returns.
    async fn sweep(&self) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            if let NextHop::Application(app) = &*self.forwarder.next_hop
                && let Some(app) = &*app.get()
            {
                app.client.close_idle_connections();
            }
        }
    }

    async fn accept(self: &Arc<Self>, mut listener: Listener) {
        let handshake = |socket| self.clone().handshake(socket);
        let takes_calls = || self.serves() == Serves::Streams && !self.app_status.is_down();
        while let Ok(connection) = listener.next_authenticated(handshake, takes_calls).await {
            if connection.is_http {
                listener.spawn_http(connection, self.forwarder.clone());
            } else if let Some(stream) = listener.admit(connection) {
                let relaying = self.clone().relay(stream);
                self.forwarder.workload.lifecycle().spawn(relaying);
            }
        }
    }

    fn serves(&self) -> Serves {
        if self.has_layers || self.settings.peek().protocol.is_http_like() {
            Serves::Http
        } else {
            Serves::Streams
        }
    }

    async fn handshake(self: Arc<Self>, socket: TcpStream) -> Result<AuthenticatedConnection> {
        let serves = self.serves();
        if serves == Serves::Streams {
            self.app_status.ensure_up(|| self.dial_app()).await?;
        }
        let workload = self.forwarder.workload.clone();
        workload.authenticate_socket(socket, serves).await
    }

    /// Connects to the application, and relays `stream` to it.
    async fn relay(self: Arc<Self>, mut stream: InboundStream) {
        // If the application cannot be reached, the caller must see an abort and not a stream that
        // ends cleanly with no data.
        stream.set_reset_on_drop(true);
        match Box::pin(self.dial_app()).await {
            Ok(mut app_socket) => {
                _ = relay(
                    &mut stream,
                    &mut app_socket,
                    self.forwarder.workload.limits(),
                )
                .await
            }
            Err(error) => {
                self.app_status.mark_down();
                log::limited!(warn, %error, "the local service is not answering");
                stream.fail(&error);
            }
        }
    }

    async fn dial_app(&self) -> Result<Box<dyn Socket>> {
        let settings = self.settings.get();
        let default_timeout = self.forwarder.workload.limits().connect_timeout;
        let timeout = settings.timeouts().connect.unwrap_or(default_timeout);
        let address = settings.address.as_ref();
        let address = address
            .ok_or_else(|| error!(Unavailable, "the service has no local port to connect to"))?;
        self.dialer.dial(address, DialPolicy::Local, timeout).await
    }
}

impl AppSettings {
    fn timeouts(&self) -> AppTimeouts {
        let non_zero = |timeout: Option<Duration>| timeout.filter(|timeout| !timeout.is_zero());
        AppTimeouts {
            connect: non_zero(self.inbound.connect_timeout),
            request: non_zero(self.inbound.request_timeout),
            idle: non_zero(self.inbound.idle_timeout),
        }
    }
}

/// Returns the settings from the `service-defaults` of `service`, or else from `proxy-defaults`.
fn configured_settings(entries: &ConfigSnapshot, service: &ServiceKey) -> InboundSettings {
    let proxy_defaults = entries.singleton(ConfigKind::ProxyDefaults, &service.partition);
    let proxy_defaults = proxy_defaults
        .as_ref()
        .and_then(ConfigEntry::as_proxy_defaults);
    let fallback = proxy_defaults.map(|defaults| InboundSettings::read(&defaults.config));
    let entry = entries.entry(&ConfigKey::for_service(
        ConfigKind::ServiceDefaults,
        service,
    ));
    let own = entry
        .as_ref()
        .and_then(ConfigEntry::as_defaults)
        .map(|defaults| {
            let non_zero = |number: u32| Some(number).filter(|number| *number > 0);
            let timeout =
                |millis| non_zero(millis).map(|millis| Duration::from_millis(millis.into()));
            InboundSettings {
                connect_timeout: timeout(defaults.local_connect_timeout_ms),
                request_timeout: timeout(defaults.local_request_timeout_ms),
                max_connections: non_zero(defaults.max_inbound_connections),
                ..InboundSettings::default()
            }
        });
    own.unwrap_or_default().or(fallback.unwrap_or_default())
}
