//! The public handle for intentions.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use super::Mesh;
use crate::{
    model::{
        Action, ConfigEntry, ConfigKey, ConfigKind,
        config::{EntryBody, intentions::IntentionSource},
        target::{Source, Target},
    },
    policy::intentions::policy::Policy,
    runtime::{
        error::{Result, ResultExt, ensure},
        watch::Watch,
    },
};

/// Controls which services may call which. Returned by [`Mesh::intentions`].
///
/// These methods edit `service-intentions` entries. For rules that match on HTTP requests, write
/// a [`ServiceIntentions`](crate::model::policy::ServiceIntentions) with [`Mesh::config`].
/// Withdrawing access closes the open connections that relied on that access.
#[derive(Clone, Debug)]
pub struct IntentionsHandle(pub(crate) Mesh);

/// The result of [`IntentionsHandle::check`]. Its `Display` output names the rule that decided.
#[derive(Clone, Debug)]
pub struct Verdict {
    allowed: bool,
    reason: String,
}

impl IntentionsHandle {
    /// Allows `source` to call `destination`. Either name may be `*`.
    ///
    /// # Errors
    ///
    /// - `Invalid` if a name is malformed, or if `destination` is in a peer or another partition.
    /// - `Conflict` if the pair already has an intention with `Permissions`. This method would
    ///   discard those permissions, and so allow the requests that they deny.
    /// - The errors of [`ConfigHandle::apply`](crate::ConfigHandle::apply).
    pub async fn allow(
        &self,
        source: impl Into<Source>,
        destination: impl Into<Target>,
    ) -> Result<()> {
        self.set(&source.into(), &destination.into(), Some(Action::Allow))
            .await
            .map(drop)
    }

    /// Denies calls from `source` to `destination`, and replaces any `Permissions` that the pair
    /// has. Either name may be `*`.
    ///
    /// # Errors
    ///
    /// - `Invalid` if a name is malformed, or if `destination` is in a peer or another partition.
    /// - The errors of [`ConfigHandle::apply`](crate::ConfigHandle::apply).
    pub async fn deny(
        &self,
        source: impl Into<Source>,
        destination: impl Into<Target>,
    ) -> Result<()> {
        self.set(&source.into(), &destination.into(), Some(Action::Deny))
            .await
            .map(drop)
    }

    /// Removes the intention for exactly this pair, so that a wildcard intention or the default
    /// policy applies. Returns whether the intention existed.
    ///
    /// # Errors
    ///
    /// - `Invalid` if a name is malformed, or if `destination` is in a peer or another partition.
    /// - The errors of [`ConfigHandle::apply`](crate::ConfigHandle::apply).
    pub async fn remove(
        &self,
        source: impl Into<Source>,
        destination: impl Into<Target>,
    ) -> Result<bool> {
        self.set(&source.into(), &destination.into(), None).await
    }

    /// Checks whether the intentions allow `source` to open a connection to `destination`.
    ///
    /// # Errors
    ///
    /// - `Invalid` if a name is malformed or `*`, or if `destination` is not a local service.
    /// - `Unavailable` or `TimedOut` if the control plane cannot be reached.
    /// - `Denied` if the control plane refuses the ACL token.
    pub async fn check(
        &self,
        source: impl Into<Source>,
        destination: impl Into<Target>,
    ) -> Result<Verdict> {
        let source = source.into();
        let destination = destination.into();
        source.check_mesh_name()?;
        destination.check_mesh_name()?;
        let caller = source.0.key(&self.0.partition).at("Source")?;
        let policy = self.policy(destination).await?.get();
        let decision = policy.decide(&caller);
        Ok(Verdict {
            allowed: decision.is_allowed(),
            reason: decision.to_string(),
        })
    }

    /// Watches the compiled intentions of `destination`.
    ///
    /// # Errors
    ///
    /// - `Invalid` if `destination` is malformed or `*`, or is not a local service.
    /// - `Unavailable` or `TimedOut` if the control plane cannot be reached.
    /// - `Denied` if the control plane refuses the ACL token.
    pub async fn policy(&self, destination: impl Into<Target>) -> Result<Watch<Policy>> {
        self.0
            .parts
            .intentions
            .policy(self.0.local_key(&destination.into())?)
            .await
    }

    /// Sets the action for a pair, or removes the pair's intention if `action` is `None`. Returns
    /// whether the pair had an intention before.
    async fn set(
        &self,
        source: &Source,
        destination: &Target,
        action: Option<Action>,
    ) -> Result<bool> {
        source.check_mesh_name()?;
        destination.check_mesh_name()?;
        self.0.check_same_partition(destination)?;
        let Source(source) = source;
        ensure!(
            destination.peer.is_none(),
            Invalid.at("Peer"),
            "intentions for a peer's service are set in that peer"
        );
        let key = ConfigKey::new(ConfigKind::ServiceIntentions, &destination.name)?
            .in_partition(&self.0.partition);
        let key = key.in_namespace(destination.namespace.as_deref().unwrap_or("default"))?;
        let mut new_source = IntentionSource::new(source.name.parse().at("Source.Name")?);
        new_source.peer = source
            .peer
            .as_deref()
            .map(str::parse)
            .transpose()
            .at("Source.Peer")?;
        new_source.partition = source
            .partition
            .as_deref()
            .map(str::parse)
            .transpose()
            .at("Source.Partition")?;
        // A source in the entry's own partition is stored without a partition.
        new_source
            .partition
            .take_if(|partition| *partition == key.partition);
        let namespace = source
            .namespace
            .as_deref()
            .map(str::parse)
            .transpose()
            .at("Source.Namespace")?
            .unwrap_or_default();
        new_source.set_namespace(namespace, &key);
        let existed = AtomicBool::new(false);
        let edit = |entry: Option<&ConfigEntry>| {
            let mut body = entry
                .and_then(ConfigEntry::as_intentions)
                .cloned()
                .unwrap_or_default();
            let position = body
                .sources
                .iter()
                .position(|existing| existing.identity(&key) == new_source.identity(&key));
            existed.store(position.is_some(), Ordering::Relaxed);
            // Reuse the existing source, if there is one, to keep its description and metadata.
            let mut source = position.map_or_else(
                || new_source.clone(),
                |index| Arc::unwrap_or_clone(body.sources.remove(index)),
            );
            ensure!(
                action != Some(Action::Allow) || source.permissions.is_empty(),
                Conflict,
                "{key} has Permissions for {}, and `allow` would replace them with access for \
                 every request; edit that entry, or remove the intention first",
                source.name
            );
            source.action = action;
            source.permissions = Vec::new();
            if action.is_some() {
                body.sources.push(Arc::new(source));
            }
            Ok((!body.sources.is_empty()).then_some(EntryBody::Intentions(body)))
        };
        self.0.config().edit(key.clone(), edit).await?;
        Ok(existed.into_inner())
    }
}

impl Verdict {
    /// Returns whether the connection is allowed.
    pub fn is_allowed(&self) -> bool {
        self.allowed
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}
