//! Keeps a gateway listening on the machine's addresses in each network of the `gateway-networks`
//! entry, and keeps its catalog registration in step with those listeners and with its tunnels.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use tokio::task::JoinSet;

use super::{dispatcher::Dispatcher, tunnel::status::TunnelStatus};
use crate::{
    mesh::{Mesh, registration::Registration},
    model::{
        ConfigEntry, Instance,
        gateway::GatewayAddresses,
        health::upsert,
        tunnel::{TunnelReport, dials_out},
    },
    parts::catalog::Catalog,
    runtime::{accept, error::Result, lifecycle::Lifecycle, log, watch::Watch},
};

/// How often the machine's addresses are read again. A failed bind or registration is also tried
/// again at each scan.
const RESCAN_INTERVAL: Duration = Duration::from_secs(5);
/// The pause after a registration, for each peer whose tunnels it lists. A registration is written whole,
/// so this bounds what the comings and goings of many peers cost the servers.
const PAUSE_PER_LISTED_PEER: Duration = Duration::from_millis(1);
/// The least such pause, which bounds what a single peer can cost them.
const MIN_PAUSE: Duration = Duration::from_millis(100);
/// The most addresses of this machine that one scan considers.
const MAX_HOST_ADDRESSES: usize = 256;

/// A gateway's additional listeners, and its registration in the catalog.
pub(super) struct GatewayListeners {
    pub(super) mesh: Mesh,
    pub(super) catalog: Arc<dyn Catalog>,
    pub(super) lifecycle: Lifecycle,
    pub(super) dispatcher: Arc<Dispatcher>,
    /// The partition's `gateway-networks` entry, if it has one.
    pub(super) networks: Watch<Option<ConfigEntry>>,
    /// The gateway's catalog entry, before the listeners are recorded in it.
    pub(super) instance: Instance,
    /// The address of the main listener. The additional listeners use the same port.
    pub(super) bind_address: SocketAddr,
    /// The accept task of each additional address, or `None` if the address could not be bound.
    pub(super) listeners: BTreeMap<IpAddr, Option<JoinSet<()>>>,
    pub(super) tunnel_status: Arc<TunnelStatus>,
    pub(super) registration: Option<CurrentRegistration>,
}

/// The gateway's registration in the catalog, and what it says.
pub(super) struct CurrentRegistration {
    addresses: GatewayAddresses,
    tunnels: TunnelReport,
    _registration: Registration,
}

impl GatewayListeners {
    /// Reconciles whenever the networks or the tunnels change, and at every [`RESCAN_INTERVAL`]. Never
    /// returns.
    pub(super) async fn run(mut self) {
        loop {
            let have_tunnels_changed = tokio::select! {
                () = self.tunnel_status.changed() => true,
                _ = tokio::time::timeout(RESCAN_INTERVAL, self.networks.changed()) => false,
            };
            if let Err(error) = self.reconcile().await {
                log::limited!(warn, %error, "cannot register the gateway in the catalog");
            }
            if have_tunnels_changed && let Some(current) = &self.registration {
                let pause = PAUSE_PER_LISTED_PEER * current.tunnels.open.len() as u32;
                tokio::time::sleep(pause.max(MIN_PAUSE)).await;
            }
        }
    }

    /// Opens and closes listeners to match the networks, and registers the gateway again if the
    /// result has changed. A listener that is still needed is left running.
    pub(super) async fn reconcile(&mut self) -> Result<()> {
        let mut addresses = GatewayAddresses {
            bound: self.bind_address,
            host: host_addresses(),
            listening: BTreeSet::new(),
            dials_out: dials_out(&self.instance),
        };
        let desired_addresses = addresses.desired_listeners(
            Option::as_ref(&self.networks.get()).and_then(ConfigEntry::as_networks),
        );
        for (address, task) in self
            .listeners
            .extract_if(.., |address, _| !desired_addresses.contains(address))
            .collect::<Vec<_>>()
        {
            if let Some(mut task) = task {
                task.shutdown().await;
                tracing::info!(%address, "the gateway has stopped listening on a network");
            }
        }
        for address in desired_addresses {
            if addresses.is_served_by_bound_socket(address) || self.listen(address).await {
                addresses.listening.insert(address);
            }
        }
        let tunnels = self.tunnel_status.report();
        let is_current =
            |it: &CurrentRegistration| it.addresses == addresses && it.tunnels == tunnels;
        if !self.registration.as_ref().is_some_and(is_current) {
            let mut instance = self.instance.clone();
            if self.registration.is_some() {
                self.keep_stored_checks(&mut instance).await?;
            }
            addresses.write_to(&mut instance);
            tunnels.write_to(&mut instance);
            let registration =
                Registration::new(&self.mesh, &self.catalog, &self.lifecycle, instance, None)
                    .await?;
            self.registration = Some(CurrentRegistration {
                addresses,
                tunnels,
                _registration: registration,
            });
        }
        Ok(())
    }

    /// Gives `instance` the checks that it has in the catalog, so that registering it again does not undo
    /// the health that the host program has set. Checks that an agent runs are left to that agent.
    async fn keep_stored_checks(&self, instance: &mut Instance) -> Result<()> {
        let key = instance.key();
        let gateways = self
            .catalog
            .gateways(key.scope.partition.clone())
            .await?
            .get();
        let stored = gateways.iter().filter(|stored| stored.key() == key);
        for check in stored.flat_map(|stored| stored.service_checks()) {
            if check.definition.is_none() {
                upsert(&mut instance.checks, check);
            }
        }
        Ok(())
    }

    /// Starts listening on `ip` unless a listener is running there, and returns whether one is
    /// running now. Only the first failure to bind an address is logged.
    async fn listen(&mut self, ip: IpAddr) -> bool {
        let address = SocketAddr::new(ip, self.bind_address.port());
        // `was_open` is `None` on the first attempt, and `Some(false)` after a failed bind.
        let was_open = self.listeners.get(&ip).map(Option::is_some);
        if was_open == Some(true) {
            return true;
        }
        let task = accept::bind(address).await.map(|(listener, _)| {
            tracing::info!(%address, "the gateway is listening on a network");
            // `false` means that this is not the main listener.
            JoinSet::from_iter([self.dispatcher.clone().serve(listener, false)])
        });
        if let (Err(error), None) = (&task, was_open) {
            tracing::warn!(%error, "the gateway cannot listen on a network, and will keep trying");
        }
        let is_open = task.is_ok();
        self.listeners.insert(ip, task.ok());
        is_open
    }
}

/// Returns this machine's IP addresses, except the link-local ones.
fn host_addresses() -> BTreeSet<IpAddr> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let usable = interfaces
        .iter()
        .filter(|interface| !interface.is_link_local());
    usable
        .map(if_addrs::Interface::ip)
        .take(MAX_HOST_ADDRESSES)
        .collect()
}
