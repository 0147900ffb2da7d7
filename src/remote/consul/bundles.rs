//! Derives the peers' trust bundles from Consul's list of peerings.
//!
//! The list has each peer's current roots, but not its trust domain. For a peering that this cluster
//! dials, the domain is part of the server name in the token. Otherwise the roots name it.

use std::{collections::HashSet, fmt::Display, time::Duration};

use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};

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
        watch::{Publisher, Watch},
    },
    tls::{
        bundle::{PeerBundle, TrustBundle},
        certificate, pem,
    },
};

const PERMISSION_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a token that may not list the peerings is checked again.
const PERMISSION_RECHECK_INTERVAL: Duration = Duration::from_secs(30);

/// What the bundles depend on, apart from the peerings.
struct LocalCluster {
    trust_domain: TrustDomain,
    /// Whether the leader advertises a loopback address, so that the whole cluster is on this machine.
    is_on_loopback: bool,
}

impl RemoteBackend {
    /// Watches the bundles. There are none if Consul has no peering, or while the token may not list
    /// peerings, which a service identity alone may not.
    pub(in crate::remote) async fn consul_bundles(
        &self,
        partition: Partition,
    ) -> Result<Watch<Vec<PeerBundle>>> {
        let Err(denial) = self.require_peering_read(&partition).await else {
            return self.watch_bundles(&partition).await;
        };
        log::limited!(warn, "{denial}");
        let publisher = Publisher::new(Vec::new());
        let watch = publisher.watch();
        let backend = self.clone();
        self.0.lifecycle.spawn(async move {
            tokio::select! {
                () = publisher.unwatched() => {}
                () = backend.publish_once_permitted(&partition, &publisher) => {}
            }
        });
        Ok(watch)
    }

    /// Fails if Consul says that the token may not list the peerings. An agent answers this question at
    /// once, whereas it takes seconds of internal retries to refuse the list itself.
    pub(in crate::remote) async fn require_peering_read(
        &self,
        partition: &Partition,
    ) -> Result<()> {
        let mut question = json!({"Resource": "peering", "Access": "read"});
        if !partition.is_default() {
            question["Partition"] = json!(partition);
        }
        let request =
            ApiRequest::new(Method::POST, "/v1/internal/acl/authorize").json(&[question])?;
        // Without ACLs, or on a Consul without peering, the request fails. The list then speaks for itself.
        let answer = self
            .0
            .client
            .send(&request.timeout(PERMISSION_TIMEOUT))
            .await;
        let answer = answer.and_then(ApiResponse::decode::<Value>);
        ensure!(
            !answer.is_ok_and(|answer| answer[0]["Allow"] == false),
            Denied,
            "calls to and from peers need the permission peering:read, which the ACL token lacks"
        );
        Ok(())
    }

    /// Waits until the token may list the peerings, and then follows the bundles. Never returns.
    async fn publish_once_permitted(&self, partition: &Partition, to: &Publisher<Vec<PeerBundle>>) {
        let mut bundles = loop {
            tokio::time::sleep(PERMISSION_RECHECK_INTERVAL).await;
            // A request that is refused makes the client read its token file again. This one is not.
            self.0.client.reload_token();
            if self.require_peering_read(partition).await.is_ok()
                && let Ok(bundles) = self.watch_bundles(partition).await
            {
                break bundles;
            }
        };
        loop {
            to.publish(Vec::clone(&bundles.get()));
            bundles.changed().await;
        }
    }

    async fn watch_bundles(&self, partition: &Partition) -> Result<Watch<Vec<PeerBundle>>> {
        let local = self.local_cluster().await?;
        let trusted = Mutex::new(Vec::new());
        let parse = move |response: ApiResponse| {
            if response.lacks_permission() {
                log::limited!(
                    warn,
                    "no peer is trusted, because the ACL token lacks peering:read"
                );
            }
            let peerings = if response.lacks_permission() || response.lacks_peering() {
                Vec::new()
            } else {
                peerings::read_list(response)?
            };
            let mut trusted = trusted.lock();
            *trusted = bundles(peerings, &local, &trusted);
            Ok(trusted.clone())
        };
        let request = ApiRequest::get("/v1/peerings").partition(partition);
        // Consul may still list a peering as active in the answer that its termination wakes.
        let wait = self.intentions_wait();
        let parse = move |response| std::future::ready(parse(response));
        self.watch_with_wait(request.for_access_control(), wait, parse)
            .await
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

/// Returns the bundle of each live peering, unless another cluster already has its identities. `before`
/// is the previous result.
fn bundles(peerings: Vec<Peering>, local: &LocalCluster, before: &[PeerBundle]) -> Vec<PeerBundle> {
    let distrust = |peering: &Peering, error: &dyn Display| {
        log::limited!(warn, %error, "not trusting the peer {}", peering.name);
    };
    // Consul keeps the roots of a peering that has ended.
    let live = peerings.iter().filter(|peering| {
        !matches!(
            peering.state,
            PeeringState::Deleting | PeeringState::Terminated
        ) && !peering.details.roots.is_empty()
    });
    let claims = live.filter_map(|peering| {
        let claim = bundle(peering, local).inspect_err(|error| distrust(peering, error));
        Some((peering, claim.ok()?))
    });
    // A peer can change its roots at any time. That must not displace a peer that holds the domain, or
    // one for which an operator was given a token with the domain.
    let held: HashSet<_> = before
        .iter()
        .map(|it| (&it.peer, it.bundle.trust_domain()))
        .collect();
    let mut claims = Vec::from_iter(claims);
    claims.sort_by_key(|(peering, claim)| {
        let is_new = !held.contains(&(&claim.peer, claim.bundle.trust_domain()));
        (
            is_new,
            token_domain(peering).is_none(),
            peering.details.create_index,
        )
    });
    let mut taken = HashSet::new();
    claims.retain(|(peering, claim)| {
        let domain = claim.bundle.trust_domain();
        let is_free = *domain != local.trust_domain
            && taken.insert((domain.clone(), claim.exported_partition.clone()));
        if !is_free {
            distrust(
                peering,
                &format!("{domain} belongs to this cluster or to another peer"),
            );
        }
        is_free
    });
    claims.sort_by_key(|(peering, _)| &peering.name);
    claims.into_iter().map(|(_, claim)| claim).collect()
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

fn root_domain(root: &str) -> Option<TrustDomain> {
    certificate::trust_domain_in(&pem::certificates_from_pem(root).ok()?)
}
