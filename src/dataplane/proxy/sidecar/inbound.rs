//! From the mesh to the application.

use std::time::Duration;

use super::SidecarConfig;
use crate::{
    dataplane::{
        proxy::{
            forward::{Forwarder, LocalApp, NextHop},
            relay::relay,
        },
        workload::{
            Workload, listener::Listener, local_app::LocalAppClient, stream::InboundStream,
            upstream::SWEEP_INTERVAL,
        },
    },
    mesh::{Mesh, dialer::Dialer},
    model::{ConfigEntry, ConfigKey, ConfigKind, HostPort, Protocol, address::Reach},
    policy::config_snapshot::{ConfigReader, ConfigSnapshot},
    runtime::{
        error::{Result, error},
        log,
        reset::Reset,
        watch::Watch,
    },
};

#[derive(Clone)]
pub(super) struct InboundProxy {
    settings: Watch<InboundSettings>,
    forwarder: Forwarder,
    dialer: Dialer,
}

#[derive(PartialEq)]
struct InboundSettings {
    address: Option<HostPort>,
    protocol: Protocol,
    connect_timeout: Option<Duration>,
    request_timeout: Option<Duration>,
    hides_callers: bool,
}

impl InboundProxy {
    pub(super) async fn new(
        mesh: &Mesh,
        workload: &Workload,
        plan: &Watch<SidecarConfig>,
    ) -> Result<Self> {
        let service = workload.service().clone();
        let rules = ConfigSnapshot::watch(&**mesh.config_part(), mesh.partition_name()).await?;
        let hides = mesh
            .config_part()
            .entry(ConfigKey::mesh(mesh.partition_name())?)
            .await?;
        let hides = hides.map(|entry| {
            entry
                .as_ref()
                .and_then(ConfigEntry::as_mesh)
                .is_some_and(|it| it.hides_callers())
        });
        let settings = Watch::derive(
            (plan.clone(), rules, hides),
            move |(plan, rules, hides_callers)| {
                let defaults = rules.entry(&ConfigKey::for_service(
                    ConfigKind::ServiceDefaults,
                    &service,
                ));
                let defaults = defaults.as_ref().and_then(ConfigEntry::as_defaults);
                let timeout = |milliseconds: u32| {
                    (milliseconds > 0).then(|| Duration::from_millis(milliseconds.into()))
                };
                InboundSettings {
                    address: plan.local_service.clone(),
                    protocol: plan.protocol.unwrap_or_else(|| rules.protocol(&service)),
                    connect_timeout: defaults.and_then(|it| timeout(it.local_connect_timeout_ms)),
                    request_timeout: defaults.and_then(|it| timeout(it.local_request_timeout_ms)),
                    hides_callers: *hides_callers,
                }
            },
        );
        let owner = workload.clone();
        let behind = Watch::compile(settings.clone(), move |settings| {
            let timeouts = [settings.connect_timeout, settings.request_timeout];
            let application = LocalAppClient::new(
                &owner,
                settings.address.clone()?,
                settings.protocol,
                timeouts,
            );
            Some(LocalApp {
                application,
                learns_callers: !settings.hides_callers,
            })
        });
        let forwarder = Forwarder::new(workload.clone(), NextHop::Application(behind));
        Ok(Self {
            settings,
            forwarder,
            dialer: mesh.dialer().clone(),
        })
    }

    pub(super) async fn serve(self, listener: Listener) {
        tokio::select! {
            () = self.accept(listener) => {}
            () = self.sweep() => {}
        }
    }

    async fn sweep(&self) {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            if let NextHop::Application(behind) = &*self.forwarder.next
                && let Some(behind) = &*behind.get()
            {
                behind.application.close_old_connections();
            }
        }
    }

    async fn accept(&self, mut listener: Listener) {
        while let Ok(connection) = listener
            .next(|| self.settings.peek().protocol.is_http_like())
            .await
        {
            if connection.for_http {
                listener.spawn_http(connection, self.forwarder.clone());
            } else if let Some(stream) = listener.admit(connection) {
                self.relay(stream);
            }
        }
    }

    fn relay(&self, mut stream: InboundStream) {
        let (workload, settings, dialer) = (
            self.forwarder.workload.clone(),
            self.settings.get(),
            self.dialer.clone(),
        );
        stream.set_reset_on_drop(true);
        self.forwarder.workload.lifecycle().spawn(async move {
            let timeout = settings
                .connect_timeout
                .unwrap_or(workload.limits().connect_timeout);
            let dialed = match &settings.address {
                Some(address) => Box::pin(dialer.dial(address, Reach::Local, timeout)).await,
                None => Err(error!(
                    Unavailable,
                    "it has no port to pass a connection on to"
                )),
            };
            match dialed {
                Ok(mut local) => _ = relay(&mut stream, &mut local, workload.limits()).await,
                Err(error) => {
                    log::limited!(warn, %error, "the local service is not answering");
                    stream.fail(&error);
                }
            }
        });
    }
}
