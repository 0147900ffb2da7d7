//! Decides how long the first calls to an upstream wait for it to be discovered, and explains why a
//! service was not found.
//!
//! A call waits only while there is a reason to expect endpoints, so that a mistyped name fails
//! quickly.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::CompiledUpstream;
use crate::{
    dataplane::{
        http::pool::Pool,
        routing::{
            diagnose::{PeeringCondition, PeeringSummary, explain_missing_service},
            table::RouteTable,
        },
    },
    model::{
        ServiceKey,
        peering::status::{Peering, PeeringState},
    },
    runtime::{
        clock,
        error::{Error, ErrorKind, Result, error},
        watch::Watch,
    },
};

/// How long a call waits for a service of this cluster that has no instance at all, in case its
/// registration is still on its way from a server.
const LOCAL_GRACE_PERIOD: Duration = Duration::from_millis(200);
/// How long a call waits for a service that its peer does not list, in case the export is still on
/// its way from that peer.
const IMPORT_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How long a call may wait for the status of the peerings.
const PEERING_STATUS_TIMEOUT: Duration = Duration::from_secs(1);

/// How much a route table knows of what a call needs.
pub(super) enum Discovery {
    Complete,
    /// The service is known, but has no usable endpoint yet.
    Incomplete,
    /// The call is routed to the service with this key, and nothing is known about that service.
    UnknownName(ServiceKey),
}

impl CompiledUpstream {
    /// Applies `read` to the table, and again after each change, until `progress` says that the
    /// result is complete or there is no reason to wait any longer. Returns the last result.
    pub(super) async fn read_when_discovered<T>(
        &self,
        read: impl Fn(&RouteTable<Pool>) -> T,
        progress: impl Fn(&T) -> Discovery,
    ) -> Result<T> {
        let first_used = *self.first_used.get_or_init(Instant::now);
        let mut value = self.table().read(&read).await?;
        if matches!(progress(&value), Discovery::Complete) {
            return Ok(value);
        }
        // The table's own handle never marks a change as seen, and a clone inherits that state. So
        // no change since the read above can be missed.
        let mut changes = self.table().progress.clone();
        // The grace period starts again whenever the peer is found to be still sending the service.
        let mut grace_start = first_used;
        let discovery_deadline = first_used + self.discovery_timeout;
        while Instant::now() < discovery_deadline {
            let deadline = match progress(&value) {
                Discovery::Complete => break,
                Discovery::Incomplete => discovery_deadline,
                Discovery::UnknownName(service) => {
                    if Box::pin(self.is_import_expected(&service)).await {
                        grace_start = Instant::now();
                    }
                    discovery_deadline.min(grace_start + grace_period(&service))
                }
            };
            if Instant::now() >= deadline {
                break;
            }
            _ = Box::pin(tokio::time::timeout_at(deadline, changes.changed())).await;
            value = self.table().read(&read).await?;
        }
        Ok(value)
    }

    /// Returns a more specific error than the route table's `error`, if the peering status explains
    /// it.
    pub(super) async fn diagnose(&self, service: &ServiceKey, error: &Error) -> Option<Error> {
        if error.kind() != ErrorKind::NotFound || service.partition != self.local_partition {
            return None;
        }
        let peerings = match self.current_peerings().await {
            Ok(peerings) => peerings,
            // On Consul, a peer's roots come from this list too, so the denial may be the cause.
            Err(denial) if denial.kind() == ErrorKind::Denied && service.peer.is_some() => {
                return Some(error!(
                    NotFound,
                    "{error}; the peerings cannot be read: {denial}"
                ));
            }
            Err(_) => return None,
        };
        explain_missing_service(service, &peerings.iter().map(summarize).collect::<Vec<_>>())
    }

    /// Returns whether `service` belongs to a peer that is still connecting, or that has announced
    /// the service but has not sent its instances yet.
    async fn is_import_expected(&self, service: &ServiceKey) -> bool {
        let Some(peer) = &service.peer else {
            return false;
        };
        let peerings = self.current_peerings().await.unwrap_or_default();
        peerings.iter().map(summarize).any(|peering| {
            *peer == peering.name
                && (matches!(peering.state, PeeringCondition::NeverConnected)
                    || peering.exports_service(service))
        })
    }

    /// Returns the status of the peerings. The route table does not watch that status, because the
    /// status changes with every heartbeat.
    async fn current_peerings(&self) -> Result<Arc<Vec<Peering>>> {
        let list = || async {
            let listing = self.peerings.list(self.local_partition.clone());
            clock::with_timeout(PEERING_STATUS_TIMEOUT, "listing peerings", listing).await
        };
        let status = self.peering_status.get_or_init(list).await;
        status.as_ref().map(Watch::get).map_err(Clone::clone)
    }
}

fn grace_period(service: &ServiceKey) -> Duration {
    match service.peer {
        Some(_) => IMPORT_GRACE_PERIOD,
        None => LOCAL_GRACE_PERIOD,
    }
}

fn summarize(peering: &Peering) -> PeeringSummary<'_> {
    let state = match peering.state {
        PeeringState::Pending | PeeringState::Establishing => PeeringCondition::NeverConnected,
        PeeringState::Active => PeeringCondition::Up,
        PeeringState::Failing => PeeringCondition::Down,
        PeeringState::Deleting | PeeringState::Terminated => PeeringCondition::Deleted,
    };
    PeeringSummary {
        name: peering.name.as_str(),
        state,
        exports: &peering.imported_services,
    }
}
