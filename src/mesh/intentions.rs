//! Intentions, for everyday use.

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

/// Says who may call whom. From [`Mesh::intentions`].
///
/// These calls edit `service-intentions` entries. For rules about HTTP requests, write such an entry
/// with [`Mesh::config`]. Access that is withdrawn ends the open connections that it covered.
#[derive(Clone, Debug)]
pub struct IntentionsHandle(pub(crate) Mesh);

/// The answer of [`IntentionsHandle::check`]. Its `Display` names the rule.
#[derive(Clone, Debug)]
pub struct Verdict {
    allowed: bool,
    reason: String,
}

impl IntentionsHandle {
    /// Lets `source` call `destination`. Either name may be `*`.
    ///
    /// Fails with a `Conflict` if the pair has `Permissions`, which this would widen to every request.
    pub async fn allow(
        &self,
        source: impl Into<Source>,
        destination: impl Into<Target>,
    ) -> Result<()> {
        self.set(&source.into(), &destination.into(), Some(Action::Allow))
            .await
            .map(drop)
    }

    /// Forbids `source` to call `destination`. Either name may be `*`. It replaces any `Permissions`.
    pub async fn deny(
        &self,
        source: impl Into<Source>,
        destination: impl Into<Target>,
    ) -> Result<()> {
        self.set(&source.into(), &destination.into(), Some(Action::Deny))
            .await
            .map(drop)
    }

    /// Removes the intention for exactly this pair, which leaves it to a wildcard or the default.
    /// Returns whether there was one.
    pub async fn remove(
        &self,
        source: impl Into<Source>,
        destination: impl Into<Target>,
    ) -> Result<bool> {
        self.set(&source.into(), &destination.into(), None).await
    }

    /// Whether the intentions let `source` open a connection to `destination`.
    pub async fn check(
        &self,
        source: impl Into<Source>,
        destination: impl Into<Target>,
    ) -> Result<Verdict> {
        let source = source.into();
        let destination = destination.into();
        source.check_mesh()?;
        destination.check_mesh()?;
        let caller = source.0.key(&self.0.partition).at("Source")?;
        let policy = self.policy(destination).await?.get();
        let decision = policy.decide(&caller);
        Ok(Verdict {
            allowed: decision.is_allowed(),
            reason: decision.to_string(),
        })
    }

    /// The compiled intentions of `destination`, now and as they change.
    pub async fn policy(&self, destination: impl Into<Target>) -> Result<Watch<Policy>> {
        self.0
            .parts
            .intentions
            .policy(self.0.local_key(&destination.into())?)
            .await
    }

    /// Returns whether the pair had an intention before.
    async fn set(
        &self,
        source: &Source,
        destination: &Target,
        action: Option<Action>,
    ) -> Result<bool> {
        source.check_mesh()?;
        destination.check_mesh()?;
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
            // The old one, if any, so that its description and labels stay.
            let mut source = position.map_or_else(
                || new_source.clone(),
                |index| Arc::unwrap_or_clone(body.sources.remove(index)),
            );
            ensure!(
                action != Some(Action::Allow) || source.permissions.is_empty(),
                Conflict,
                "{key} gives {} Permissions, which allow would widen to every request; edit that entry, or remove the intention first",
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
    /// Whether the call may go ahead.
    pub fn is_allowed(&self) -> bool {
        self.allowed
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}
