//! Refuses a peering token whose trust domain is already in use, and works out why it is in use.
//!
//! The token may really be from this cluster or from an existing peer. It may also be from another
//! cluster that has been given the same trust domain, which calls for a different remedy.

use super::{
    context::{IdentityOwner, PeeringContext},
    state::record::{DialerConfig, PeeringKey},
};
use crate::{
    model::{Partition, TrustDomain, peering::remote::RemoteCluster, sni},
    runtime::error::{Error, Result, ResultExt, error},
    tls::{bundle::TrustBundle, pem},
};

/// The end of every error about a trust domain that two clusters share.
pub(super) const SHARED_DOMAIN_REMEDY: &str =
    "each cluster needs its own trust domain, because it could otherwise pass for the other";

impl PeeringContext {
    /// Fails if a token names the same trust domain and partition as the local partition, or as
    /// another of its peers. The two would then have the same SPIFFE IDs. `config` and `remote`
    /// come from the token, which is being used for the peering `key`.
    pub(super) fn check_trust_domain_is_free(
        &self,
        key: &PeeringKey,
        config: &DialerConfig,
        remote: &RemoteCluster,
    ) -> Result<()> {
        let partition = Partition::or_default(&remote.partition).at("Remote.Partition")?;
        let Some(domain) = sni::peering_trust_domain(&config.server_name) else {
            return Ok(());
        };
        match self.identity_owner(&domain, &partition, key) {
            None => Ok(()),
            Some(IdentityOwner::ThisPartition) => {
                Err(self.own_domain_error(config, &domain).at("ServerName"))
            }
            Some(IdentityOwner::Peering(name)) => {
                let owner = PeeringKey {
                    partition: key.partition.clone(),
                    name,
                };
                Err(self.peer_domain_error(config, &domain, &owner))
            }
        }
    }

    fn own_domain_error(&self, config: &DialerConfig, domain: &TrustDomain) -> Error {
        let issuing_peering = self.table.find(|_, row| row.record.id == config.peer_id);
        if issuing_peering.is_some() {
            return error!(
                Invalid,
                "the token is this cluster's own; use it on the other cluster"
            );
        }
        let datacenter = self.local.datacenter.as_str();
        if resembles(config, domain, datacenter, &self.local.roots.get()) {
            return error!(
                Invalid,
                "the token is this cluster's own, for a peering that has been deleted, or is from \
                 a cluster with the same name, CA and trust domain; {SHARED_DOMAIN_REMEDY}"
            );
        }
        error!(
            Conflict,
            "the token is from another cluster that also has the trust domain {domain}; \
             {SHARED_DOMAIN_REMEDY}"
        )
    }

    fn peer_domain_error(
        &self,
        config: &DialerConfig,
        domain: &TrustDomain,
        owner: &PeeringKey,
    ) -> Error {
        let is_same_cluster = self.table.read(owner, |row| {
            let datacenter = &row.record.remote.datacenter;
            row.bundle
                .as_ref()
                .is_some_and(|peer| resembles(config, domain, datacenter, &peer.bundle))
        });
        let name = &owner.name;
        if is_same_cluster == Some(true) {
            error!(
                Conflict,
                "the token's cluster is already peered with this one, as {name}"
            )
        } else {
            error!(
                Conflict,
                "the token has the trust domain {domain} of the peer {name}, but another cluster \
                 name or other roots; {SHARED_DOMAIN_REMEDY}"
            )
        }
    }
}

/// Returns whether a token names the cluster `datacenter`, and has one of that cluster's `roots`.
/// An empty `datacenter` is unknown, and matches any name.
fn resembles(
    config: &DialerConfig,
    domain: &TrustDomain,
    datacenter: &str,
    roots: &TrustBundle,
) -> bool {
    let has_same_name = datacenter.parse().ok().is_none_or(|datacenter| {
        config.has_server_name(&sni::peering_server_name(&datacenter, domain))
    });
    let mut token_roots = config
        .roots
        .iter()
        .flat_map(|root| pem::certificates_from_pem(root).unwrap_or_default());
    has_same_name && token_roots.any(|root| roots.roots().contains(&root))
}
