//! Drives the resources `PeeringAcceptor` and `PeeringDialer`, and deletes a peering whose resource is gone.
//!
//! These resources count only in the admin namespace. A peer's name is what every namespace's intentions
//! trust, and the controller then needs no access to the Secrets of other namespaces.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, ResourceExt, api::DynamicObject};
use meshpact::{Error, ErrorKind, Peering, PeeringState, Result, parts::Lifecycle};
use serde::Deserialize;

use super::{Controller, OWNER, acceptor::MissingSince, dialer::Attempts, status::Condition};
use crate::{
    collection::{Collection, Source, any_changed, api_resource},
    config::resource::{API_VERSION, Header},
    error::{from_kube, invalid},
};

const ACCEPTOR: &str = "PeeringAcceptor";
const PEERING_KINDS: [(&str, &str); 2] = [
    (ACCEPTOR, "peeringacceptors"),
    ("PeeringDialer", "peeringdialers"),
];
/// The annotation whose increase asks for a new token.
pub(super) const VERSION: &str = "consul.hashicorp.com/peering-version";
/// How often the Secrets and the peerings' states are looked at.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) struct PeeringResources(Vec<Collection<PeeringResource>>);

#[derive(PartialEq)]
pub(super) struct PeeringResource {
    pub(super) header: Header,
    pub(super) secret: Result<SecretRef>,
    /// The value of the annotation [`VERSION`].
    pub(super) version: Result<u64>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SecretRef {
    pub(super) name: String,
    pub(super) key: String,
    backend: Option<String>,
}

impl PeeringResources {
    pub(super) async fn watch(client: &Client, lifecycle: &Lifecycle) -> Result<Self> {
        let watches = PEERING_KINDS.map(|(kind, plural)| {
            let source = Source::new(client, &api_resource(API_VERSION, kind, plural), None);
            source.watch(PeeringResource::extract, lifecycle)
        });
        futures_util::future::try_join_all(watches).await.map(Self)
    }
}

impl PeeringResource {
    fn extract(object: DynamicObject, _: Option<&Self>) -> Option<Self> {
        let types = object.types.as_ref()?;
        let (kind, plural) = PEERING_KINDS
            .into_iter()
            .find(|(kind, _)| *kind == types.kind)?;
        let secret = SecretRef::deserialize(&object.data["spec"]["peer"]["secret"])
            .map_err(|cause| invalid(format_args!("spec.peer.secret: {cause}")))
            .and_then(|secret| match secret.backend.as_deref() {
                None | Some("kubernetes") => Ok(secret),
                Some(_) => Err(invalid("spec.peer.secret.backend: must be kubernetes")),
            });
        let version = object
            .annotations()
            .get(VERSION)
            .map_or(Ok(0), |text| text.parse());
        Some(Self {
            header: Header::new(api_resource(API_VERSION, kind, plural), &object),
            secret,
            version: version.map_err(|_| {
                invalid(format_args!(
                    "the annotation {VERSION} must be a whole number"
                ))
            }),
        })
    }
}

impl Controller {
    /// Never returns.
    pub(super) async fn sync_peerings(&self, mut resources: PeeringResources) {
        let mut attempts = Attempts::default();
        let mut missing_since = MissingSince::default();
        loop {
            let mut current = Vec::new();
            let mut is_complete = true;
            for collection in &mut resources.0 {
                let snapshot = collection.borrow_and_update();
                current.extend(snapshot.objects.values().cloned());
                is_complete &= snapshot.failure.is_none();
            }
            if is_complete
                && let Err(error) = self
                    .reconcile_peerings(&current, &mut attempts, &mut missing_since)
                    .await
            {
                tracing::debug!(%error, "cannot update the peerings");
            }
            _ = tokio::time::timeout(POLL_INTERVAL, any_changed(&mut resources.0)).await;
        }
    }

    async fn reconcile_peerings(
        &self,
        resources: &[Arc<PeeringResource>],
        attempts: &mut Attempts,
        missing_since: &mut MissingSince,
    ) -> Result<()> {
        let watch = self.remote.peerings().list().await?;
        if watch.stale_for().is_some() {
            return Err(Error::new(ErrorKind::Unavailable, "the servers are away"));
        }
        let peerings = watch.get();
        let counts = |it: &&Arc<PeeringResource>| it.header.namespace == self.args.namespace;
        for peering in peerings
            .iter()
            .filter(|it| self.owns_peering(it) && it.state != PeeringState::Deleting)
        {
            if !resources
                .iter()
                .filter(counts)
                .any(|it| peering.name == it.header.name.as_str())
            {
                tracing::info!(
                    "deleting the peering {}, whose resource is gone",
                    peering.name
                );
                self.remote.peerings().delete(peering.name.as_str()).await?;
            }
        }
        let exists = |name: &String| resources.iter().any(|it| it.header.name == *name);
        attempts.retain(|name, _| exists(name));
        missing_since.retain(|name, _| exists(name));
        for resource in resources {
            let name = resource.header.name.as_str();
            let peering = peerings.iter().find(|peering| peering.name == name);
            let namesakes = resources
                .iter()
                .filter(counts)
                .filter(|it| it.header.name == name);
            let outcome = if !counts(&resource) {
                let cause = format_args!(
                    "it applies to the whole mesh; move it to the namespace {}",
                    self.args.namespace
                );
                Err(Error::new(ErrorKind::Denied, cause))
            } else if namesakes.count() > 1 {
                Err(Error::new(
                    ErrorKind::Conflict,
                    "a PeeringAcceptor and a PeeringDialer have this name",
                ))
            } else if peering.is_some_and(|peering| !self.owns_peering(peering)) {
                let cause = format_args!(
                    "the peering {name} was not made by this controller; delete it, or this resource"
                );
                Err(Error::new(ErrorKind::Conflict, cause))
            } else if resource.header.api.kind == ACCEPTOR {
                self.accept(resource, peering, missing_since).await
            } else {
                self.dial(resource, peering, attempts).await
            };
            self.report(
                &resource.header,
                &outcome.unwrap_or_else(|error| (&error).into()),
            )
            .await;
        }
        Ok(())
    }

    fn owns_peering(&self, peering: &Peering) -> bool {
        peering.meta.get(OWNER) == Some(&self.args.cluster_name)
    }

    pub(super) fn peering_meta(&self) -> BTreeMap<String, String> {
        [(OWNER.into(), self.args.cluster_name.clone())].into()
    }

    pub(super) fn secrets(&self) -> Api<Secret> {
        Api::namespaced(self.client.clone(), &self.args.namespace)
    }

    pub(super) async fn read_secret(&self, name: &str) -> Result<Option<Secret>> {
        let secret = self.secrets().get_opt(name).await;
        secret.map_err(|error| from_kube(format_args!("read the Secret {name}"), &error))
    }
}

/// Describes a peering whose token has been used.
pub(super) fn condition_of(peering: &Peering) -> Condition {
    match peering.state {
        PeeringState::Active => Condition::synced("Active", ""),
        PeeringState::Terminated => {
            Condition::not_synced("Terminated", "the peer has deleted the peering")
        }
        _ => Condition::not_synced(
            "NotConnected",
            peering.last_error.clone().unwrap_or_default(),
        ),
    }
}
