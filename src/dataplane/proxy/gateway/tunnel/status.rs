//! Collects the state of one gateway's tunnels, for its catalog entry and its metrics.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{
    dataplane::workload::caller::SocketEnds,
    model::{HostPort, PeerName, ServiceAddress, metrics::Encoder, tunnel::TunnelReport},
};

/// The open tunnels of a gateway, and the reasons why others cannot be opened.
#[derive(Default)]
pub(crate) struct TunnelStatus {
    state: Mutex<StatusState>,
    changed: Notify,
}

#[derive(Default)]
struct StatusState {
    /// What there is to report about each peer, from the oldest to the newest.
    entries: BTreeMap<(PeerName, u64), Entry>,
    last_id: u64,
    failures: u64,
}

pub(super) enum Entry {
    /// This gateway has a tunnel open to this address.
    Dialed(HostPort),
    /// The peer has opened a tunnel, whose connection has these ends.
    Accepted(SocketEnds),
    /// A tunnel cannot be opened, for this reason.
    Failing(String),
}

/// Keeps an [`Entry`] in the status until it is dropped.
pub(super) struct EntryGuard {
    status: Arc<TunnelStatus>,
    key: (PeerName, u64),
}

impl TunnelStatus {
    pub(super) fn add(self: &Arc<Self>, peer: &PeerName, entry: Entry) -> EntryGuard {
        let state = &mut *self.state.lock();
        state.last_id += 1;
        let key = (peer.clone(), state.last_id);
        state.entries.insert(key.clone(), entry);
        self.changed.notify_one();
        EntryGuard {
            status: self.clone(),
            key,
        }
    }

    /// Counts a tunnel that has broken, or an attempt to open one that has failed.
    pub(super) fn count_failure(&self) {
        self.state.lock().failures += 1;
    }

    /// Resolves if the status has changed since this method last resolved. Only one task may call it.
    pub(crate) async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Returns what the gateway's catalog entry should say. Of the tunnels that a peer has opened, only the
    /// oldest is listed, so that no peer can inflate the entry.
    pub(crate) fn report(&self) -> TunnelReport {
        let mut report = TunnelReport::default();
        for ((peer, _), entry) in &self.state.lock().entries {
            match entry {
                Entry::Dialed(address) => {
                    let listed = report.open.entry(peer.clone()).or_default();
                    if !listed.contains(&address.into()) {
                        listed.push(address.into());
                    }
                }
                Entry::Accepted(ends) => {
                    // The source port is left out, so that replacing a tunnel changes nothing here.
                    let source = ServiceAddress {
                        address: ends.remote.ip().to_canonical().to_string(),
                        port: 0,
                    };
                    report.open.entry(peer.clone()).or_insert(vec![source]);
                    let local = SocketAddr::new(ends.local.ip().to_canonical(), ends.local.port());
                    report.arrival = report
                        .arrival
                        .or_else(|| HostPort::from_bound_address(local));
                }
                // The choice does not depend on the entries' order, which changes with every attempt.
                Entry::Failing(error) => {
                    if report.errors.get(peer).is_none_or(|other| error < other) {
                        report.errors.insert(peer.clone(), error.clone());
                    }
                }
            }
        }
        report
    }

    pub(crate) fn encode_metrics(&self, out: &mut Encoder) {
        let state = self.state.lock();
        let mut open = BTreeMap::<_, usize>::new();
        for ((peer, _), entry) in &state.entries {
            *open.entry(peer.as_str()).or_default() +=
                usize::from(!matches!(entry, Entry::Failing(_)));
        }
        for (peer, count) in open {
            out.gauge(
                "gateway_tunnels",
                "The tunnels with the peer that take calls.",
            )
            .labeled_sample(&[("peer", peer)], count);
        }
        out.counter(
            "gateway_tunnel_failures_total",
            "The tunnels that have broken, and the failed attempts to open one.",
        )
        .sample(state.failures);
    }
}

impl Drop for EntryGuard {
    fn drop(&mut self) {
        self.status.state.lock().entries.remove(&self.key);
        self.status.changed.notify_one();
    }
}
