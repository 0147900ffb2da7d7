//! Derives the peers' trust bundles from Consul's list of peerings.
//!
//! The list has each peer's current roots, but not its trust domain. For a peering that this cluster
//! dials, the domain is part of the server name in the token. Otherwise the roots name it.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{
    model::{
        HostPort, Partition, TrustDomain,
        peering::status::{Peering, PeeringState},
        sni,
    },
    parts::identity::Identity,
    remote::{RemoteBackend, peerings, request::ApiRequest, response::ApiResponse},
    runtime::{
        error::{Result, ResultExt, ensure, error},
        log,
        watch::Watch,
    },
    tls::{
        bundle::{PeerBundle, TrustBundle},
        certificate::ParsedCertificate,
        pem,
    },
};

/// What the bundles depend on, apart from the peerings.
struct LocalCluster {
    trust_domain: TrustDomain,
    /// Whether the leader advertises a loopback address, so that the whole cluster is on this machine.
    is_on_loopback: bool,
}

impl RemoteBackend {
    /// Watches the bundles. There are none if Consul has no peering, or the token may not list peerings.
    pub(in crate::remote) async fn consul_bundles(
        &self,
        partition: &Partition,
    ) -> Result<Watch<Vec<PeerBundle>>> {
        let local = self.local_cluster().await?;
        let has_warned = AtomicBool::new(false);
        let parse = move |response: ApiResponse| {
            if response.lacks_permission() && !has_warned.swap(true, Relaxed) {
                tracing::warn!(
                    "calls to and from peers will fail, because the ACL token lacks peering:read"
                );
            }
            if response.lacks_permission() || response.lacks_peering() {
                return Ok(Vec::new());
            }
            Ok(bundles(peerings::read_list(response)?, &local))
        };
        let request = ApiRequest::get("/v1/peerings").partition(partition);
        self.watch(request.for_access_control(), parse).await
    }

    async fn local_cluster(&self) -> Result<LocalCluster> {
        let request = ApiRequest::get("/v1/status/leader");
        let leader: String = self.0.client.read(&request).await?.decode()?;
        let roots = self.roots().await?;
        Ok(LocalCluster {
            trust_domain: roots.get().trust_domain().clone(),
            is_on_loopback: leader.parse().is_ok_and(|it: HostPort| it.is_loopback()),
        })
    }
}

/// Returns the bundle of each live peering, unless another cluster already has its identities.
fn bundles(mut peerings: Vec<Peering>, local: &LocalCluster) -> Vec<PeerBundle> {
    // Consul keeps the roots of a peering that has ended.
    peerings.retain(|peering| {
        !matches!(
            peering.state,
            PeeringState::Deleting | PeeringState::Terminated
        ) && !peering.details.roots.is_empty()
    });
    // A peer can change its roots at any time, but not the token that an operator was given.
    peerings.sort_by_key(|it| (token_domain(it).is_none(), it.details.create_index));
    let mut claimed = HashSet::new();
    let mut claim = |peering: &Peering| {
        let bundle = bundle(peering, local)?;
        let domain = bundle.bundle.trust_domain();
        ensure!(
            *domain != local.trust_domain
                && claimed.insert((domain.clone(), bundle.exported_partition.clone())),
            Untrusted,
            "its trust domain {domain} belongs to this cluster or to another peer"
        );
        Ok(bundle)
    };
    let trusted = peerings.iter().filter_map(|peering| {
        claim(peering)
            .inspect_err(
                |error| log::limited!(warn, %error, "not trusting the peer {}", peering.name),
            )
            .ok()
    });
    trusted.collect()
}

fn bundle(peering: &Peering, local: &LocalCluster) -> Result<PeerBundle> {
    let roots = &peering.details.roots;
    let domain = token_domain(peering).or_else(|| roots.iter().find_map(|pem| root_domain(pem)));
    let domain =
        domain.ok_or_else(|| error!(Unsupported, "none of its roots has a spiffe:// name"))?;
    Ok(PeerBundle {
        peer: peering.name.clone(),
        bundle: TrustBundle::from_pem(domain, roots)?,
        exported_partition: Partition::or_default(&peering.details.remote_partition)
            .at("Remote.Partition")?,
        over_loopback: local.is_on_loopback && peering.addresses.iter().all(HostPort::is_loopback),
    })
}

fn token_domain(peering: &Peering) -> Option<TrustDomain> {
    sni::peering_trust_domain(&peering.details.server_name)
}

fn root_domain(pem: &str) -> Option<TrustDomain> {
    let certificates = pem::certificates_from_pem(pem).ok()?;
    let root = ParsedCertificate::new(certificates.first()?).ok()?;
    let mut uris = root.uris();
    uris.find_map(|uri| uri.strip_prefix("spiffe://")?.parse().ok())
}
