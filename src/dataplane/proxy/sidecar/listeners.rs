//! Opens and closes a sidecar's ports as its registration changes.

use std::collections::HashMap;

use tokio::{net::TcpListener, task::JoinSet};

use super::{
    config::{Port, SidecarConfig},
    inbound::InboundProxy,
    upstream,
};
use crate::{
    dataplane::{proxy::layers::ProxyService, workload::Workload},
    mesh::refusals::TokenStatus,
    model::{HostPort, Instance, Node, Service},
    runtime::{
        accept,
        backoff::Backoff,
        error::{Result, ensure},
        lifecycle::Lifecycle,
        watch::{Publisher, Watch},
    },
};

/// The sidecar's open listeners. Each listener reads the current configuration for every
/// connection, so a listener has to be closed only when its address changes.
pub(super) struct SidecarListeners {
    pub(super) workload: Workload,
    pub(super) config: Publisher<SidecarConfig>,
    pub(super) token_status: Watch<TokenStatus>,
    pub(super) inbound: InboundProxy,
    pub(super) outbound_layers: ProxyService,
    /// The lifecycle of the HTTP connections from the application to the upstream ports.
    pub(super) app_connections: Lifecycle,
    /// Sockets that were bound before the sidecar started. Each is used the first time that its
    /// address is needed.
    pub(super) bound_sockets: HashMap<HostPort, TcpListener>,
    /// The accept task of each open listener.
    pub(super) accept_tasks: HashMap<ListenerKey, JoinSet<()>>,
}

/// Identifies a listener. A port that changes between inbound and upstream gets a new listener.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct ListenerKey {
    address: HostPort,
    is_inbound: bool,
}

impl SidecarListeners {
    /// Reconciles the listeners whenever the registration or the status of the ACL token changes,
    /// and retries while a port cannot be bound. Publishes to `all_bound` whether every port is
    /// open. That value is also false while the inbound port is closed because the control plane
    /// refuses the token. Never returns.
    pub(super) async fn run(
        &mut self,
        mut registration: Watch<Option<Service>>,
        all_bound: &Publisher<bool>,
    ) {
        let mut is_reconciled = true;
        let mut backoff = Backoff::NEARBY;
        loop {
            tokio::select! {
                new_registration = registration.changed() => {
                    if let Err(error) = self.update_config(&new_registration) {
                        tracing::warn!(%error, "going on with the earlier registration");
                    }
                }
                _ = self.token_status.changed() => {}
                () = backoff.wait(), if !is_reconciled => {}
            }
            is_reconciled = self
                .reconcile()
                .await
                .inspect_err(|error| tracing::warn!(%error, "a port is not open"))
                .is_ok();
            if is_reconciled {
                backoff.reset();
            }
            all_bound.publish(is_reconciled && self.accept_tasks.keys().any(|key| key.is_inbound));
        }
    }

    /// Publishes the configuration of a changed registration. Fails if it is invalid or is for
    /// another service.
    fn update_config(&self, registration: &Option<Service>) -> Result<()> {
        let config = SidecarConfig::from_registration(registration)?;
        let current = self.config.watch().get();
        ensure!(
            config.service == current.service,
            Conflict,
            "the registration is now for {}; restart the sidecar to change its identity",
            config.service
        );
        if config.locality != current.locality {
            self.workload.set_locality(config.locality.clone());
        }
        self.config.publish(config);
        let workload = self.workload.clone();
        let config = self.config.watch().get();
        self.workload
            .lifecycle()
            .spawn(async move { upstream::declare_all(&workload, &config).await });
        Ok(())
    }

    /// Opens and closes listeners to match the configuration. If some ports cannot be bound, opens
    /// the remaining ports and returns one of the errors.
    pub(super) async fn reconcile(&mut self) -> Result<()> {
        let config = self.config.watch().get();
        // Once the control plane has refused the ACL token for `refusals::GRACE_PERIOD`, the
        // sidecar rejects every caller, so it closes its inbound port. The closed port fails the
        // sidecar's TCP health check, and callers move to other instances.
        let admits_callers = self.token_status.get().ensure_not_locked_out().is_ok();
        let ports = config.ports.iter().map(|(address, port)| ListenerKey {
            address: address.clone(),
            is_inbound: *port == Port::Inbound,
        });
        let desired_keys: Vec<_> = ports
            .filter(|key| admits_callers || !key.is_inbound)
            .collect();
        // Close the old listeners first, and wait for them, because a new listener may need the
        // same port.
        for (_, mut task) in self
            .accept_tasks
            .extract_if(|key, _| !desired_keys.contains(key))
            .collect::<Vec<_>>()
        {
            task.shutdown().await;
        }
        let mut outcome = Ok(());
        for key in desired_keys {
            if !self.accept_tasks.contains_key(&key) {
                match self.listen(&key).await {
                    Ok(task) => _ = self.accept_tasks.insert(key, task),
                    Err(error) => outcome = Err(error),
                }
            }
        }
        outcome
    }

    /// Binds a port, and returns the task that serves it. Dropping the task closes the port.
    async fn listen(&mut self, key: &ListenerKey) -> Result<JoinSet<()>> {
        let address = &key.address;
        let socket = match self.bound_sockets.remove(address) {
            Some(socket) => socket,
            None => accept::bind((address.host(), address.port())).await?.0,
        };
        let workload = self.workload.clone();
        let config = self.config.watch();
        let mut task = JoinSet::new();
        if key.is_inbound {
            // Every listener needs an instance key. The sidecar is registered elsewhere, so this
            // key is only a placeholder.
            let instance = Instance::on_node(
                Node::default(),
                Service::new(config.get().service.name.clone()),
            )
            .key();
            task.spawn(
                self.inbound
                    .clone()
                    .serve(workload.listen_unregistered(socket, instance)?),
            );
        } else {
            task.spawn(upstream::serve(
                socket,
                address.clone(),
                workload,
                self.outbound_layers.clone(),
                self.app_connections.clone(),
                config,
            ));
        }
        let purpose = if key.is_inbound {
            "the mesh"
        } else {
            "an upstream"
        };
        tracing::info!(%address, "listening for {purpose}");
        Ok(task)
    }
}
