//! The inbound half of a sidecar, which passes connections and requests from the mesh to the local
//! application.

use std::time::Duration;

use super::config::SidecarConfig;
use crate::{
    dataplane::{
        proxy::{
            forwarder::{Forwarder, LocalApp, NextHop},
            layers::ProxyService,
            relay::relay,
        },
        workload::{
            Workload,
            listener::Listener,
            local_app::{AppTimeouts, LocalAppClient},
            stream::InboundStream,
            upstream::SWEEP_INTERVAL,
        },
    },
    mesh::{Mesh, dialer::Dialer},
    model::{ConfigEntry, ConfigKey, ConfigKind, HostPort, Protocol, address::DialPolicy},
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
    settings: Watch<InboundSettings>,
    forwarder: Forwarder,
    /// Whether the host program has inbound layers, in which case every connection is served as
    /// HTTP.
    has_layers: bool,
    dialer: Dialer,
}

/// How to reach the application, from the registration and the config entries.
#[derive(PartialEq)]
struct InboundSettings {
    address: Option<HostPort>,
    protocol: Protocol,
    timeouts: AppTimeouts,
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
        let entries = ConfigSnapshot::watch(&**mesh.config_part(), mesh.partition_name()).await?;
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
            move |(config, entries, omits_xfcc)| {
                let defaults = entries.entry(&ConfigKey::for_service(
                    ConfigKind::ServiceDefaults,
                    &service,
                ));
                let defaults = defaults.as_ref().and_then(ConfigEntry::as_defaults);
                let timeout = |registered: Option<Duration>, default_ms: Option<u32>| {
                    registered
                        .or(default_ms.map(|ms| Duration::from_millis(ms.into())))
                        .filter(|timeout| !timeout.is_zero())
                };
                InboundSettings {
                    address: config.local_service.clone(),
                    protocol: config
                        .protocol
                        .unwrap_or_else(|| entries.protocol(&service)),
                    timeouts: AppTimeouts {
                        connect: timeout(
                            config.connect_timeout,
                            defaults.map(|defaults| defaults.local_connect_timeout_ms),
                        ),
                        request: timeout(
                            config.request_timeout,
                            defaults.map(|defaults| defaults.local_request_timeout_ms),
                        ),
                        idle: timeout(config.idle_timeout, None),
                    },
                    omits_xfcc: *omits_xfcc,
                }
            },
        );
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
                settings.timeouts,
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
        })
    }

    /// Serves `listener` until the workload shuts down.
    pub(super) async fn serve(self, listener: Listener) {
        tokio::select! {
            () = self.accept(listener) => {}
            () = self.sweep() => {}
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

    async fn accept(&self, mut listener: Listener) {
        while let Ok(connection) = listener
            .next_authenticated(|| self.has_layers || self.settings.peek().protocol.is_http_like())
            .await
        {
            if connection.is_http {
                listener.spawn_http(connection, self.forwarder.clone());
            } else if let Some(stream) = listener.admit(connection) {
                self.relay(stream);
            }
        }
    }

    /// Spawns a task that connects to the application and relays `stream` to it.
    fn relay(&self, mut stream: InboundStream) {
        let workload = self.forwarder.workload.clone();
        let settings = self.settings.get();
        let dialer = self.dialer.clone();
        // If the application cannot be reached, the caller must see an abort and not a stream that
        // ends cleanly with no data.
        stream.set_reset_on_drop(true);
        self.forwarder.workload.lifecycle().spawn(async move {
            let timeout = settings
                .timeouts
                .connect
                .unwrap_or(workload.limits().connect_timeout);
            let dial_result = match &settings.address {
                Some(address) => Box::pin(dialer.dial(address, DialPolicy::Local, timeout)).await,
                None => Err(error!(
                    Unavailable,
                    "the service has no local port to connect to"
                )),
            };
            match dial_result {
                Ok(mut app_socket) => {
                    _ = relay(&mut stream, &mut app_socket, workload.limits()).await
                }
                Err(error) => {
                    log::limited!(warn, %error, "the local service is not answering");
                    stream.fail(&error);
                }
            }
        });
    }
}
