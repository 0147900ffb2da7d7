//! A cluster's metrics about its store, servers, peerings and certificates, and the daily warning
//! about certificates that expire soon.

use std::{sync::Arc, time::Duration};

use super::ClusterInner;
use crate::{
    model::{metrics::Encoder, peering::status::PeeringState},
    runtime::{clock, expiry::Expiry},
    tls::{
        credential::Credential,
        expiry_metrics::{CertificateKind, ExpiringCertificate, warn_daily},
    },
};

impl ClusterInner {
    /// Writes the current value of each metric to `out`.
    pub(crate) fn measure(&self, out: &mut Encoder) {
        let server_list = self.election.server_list().get();
        let cut_off = self.stored.replica.cut_off().get();
        let cut_off_for = Option::as_ref(&cut_off).map(|cut_off| clock::since(cut_off.since));
        out.gauge(
            "store_reachable",
            "Whether this server can reach the store's quorum.",
        )
        .sample(cut_off_for.is_none());
        out.gauge(
            "store_writable",
            "Whether the store takes this server's writes.",
        )
        .sample(cut_off_for.is_none() && self.stored.replica.write_failure().get().is_none());
        out.gauge(
            "store_stale_seconds",
            "How long this server has been cut off from the store.",
        )
        .sample(cut_off_for.unwrap_or(Duration::ZERO));
        out.gauge(
            "store_index",
            "The index that this server has caught up with.",
        )
        .sample(self.stored.replica.index());
        out.gauge(
            "store_format",
            "The newest format of record that every server reads.",
        )
        .sample(u64::from(server_list.common_format()));
        out.gauge("leader", "Whether this server is the leader.")
            .sample(self.election.term().is_some());
        out.gauge(
            "servers",
            "The servers that are running, as last seen by this server.",
        )
        .sample(server_list.members.len());
        for (partition, peering) in self.stored.peerings.all_statuses() {
            let labels = [
                ("partition", partition.as_str()),
                ("peer", peering.name.as_str()),
            ];
            out.gauge("peering_active", "Whether the peering's stream is up.")
                .labeled_sample(&labels, peering.state == PeeringState::Active);
            out.gauge(
                "peering_tunnels",
                "The open tunnels that the peering's status lists.",
            )
            .labeled_sample(&labels, peering.tunnels.len());
            if let Some(age) = peering.data_age() {
                out.gauge(
                    "peering_data_age_seconds",
                    "How long ago the peer was last heard from.",
                )
                .labeled_sample(&labels, age);
            }
        }
        if let Some(authority) = &self.authority {
            authority.measure(out);
        }
        for certificate in self.certificate_expiries() {
            certificate.encode_metrics(out);
        }
    }

    /// Returns the expiry of every certificate that the cluster depends on: its roots and
    /// intermediates, its peers' bundles, the peering port's certificate and the store's TLS files.
    fn certificate_expiries(&self) -> Vec<ExpiringCertificate> {
        let roots = self.roots.get();
        let own_roots = roots.expiries().enumerate().map(|(position, expiry)| {
            // The root that signs comes first.
            let kind = if position == 0 {
                CertificateKind::Root
            } else {
                CertificateKind::OtherRoot
            };
            ExpiringCertificate::new(kind, expiry)
        });
        let intermediates = self
            .external_ca()
            .into_iter()
            .flat_map(|ca| ca.intermediate_expiries())
            .map(|expiry| ExpiringCertificate::new(CertificateKind::Intermediate, expiry));
        let peer_bundles = self.stored.peerings.all_bundles().into_iter().filter_map(
            |(partition, peer_bundle)| {
                let name = format!("{partition}/{}", peer_bundle.peer);
                let expiry = Expiry::new(name, peer_bundle.bundle.last_expiry()?);
                Some(ExpiringCertificate::new(
                    CertificateKind::PeerBundle,
                    expiry,
                ))
            },
        );
        let peering_port_leaf = self
            .peering_port
            .iter()
            .filter_map(|port| Option::as_ref(&port.credential.get()).map(Credential::expiry));
        let store_tls_files = self
            .stored
            .replica
            .store
            .certificate_expiries()
            .into_iter()
            .map(ExpiringCertificate::file);
        own_roots
            .chain(intermediates)
            .chain(peer_bundles)
            .chain(peering_port_leaf)
            .chain(store_tls_files)
            .collect()
    }
}

/// Logs a daily warning for each certificate that expires soon. Never returns.
pub(super) async fn log_expiry_warnings(cluster: Arc<ClusterInner>) {
    warn_daily(|| cluster.certificate_expiries()).await;
}
