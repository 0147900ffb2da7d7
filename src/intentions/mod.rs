//! Who may call whom: the [`Intentions`] trait, and intentions compiled for look-up.

mod cases;
mod decision;
mod normalize;
mod path;
mod permission;
pub(crate) mod policy;
mod readings;

use std::sync::Arc;

pub(crate) use self::normalize::remove_nominated;
pub use self::{cases::IntentionCase, decision::Decision, normalize::Refusal, policy::Policy};
use crate::{
    base::{
        BoxFuture,
        error::Result,
        watch::{Input, Watch},
    },
    config::Config,
    model::{Action, ConfigEntry, ConfigKey, ConfigKind, ServiceKey},
};

/// Where intentions come from.
pub trait Intentions: Send + Sync + 'static {
    /// Everything that decides who may call `destination`. Make it with [`Policy::new`].
    fn policy(&self, destination: ServiceKey) -> BoxFuture<'_, Result<Watch<Policy>>>;
}

/// Intentions read from config entries.
pub(crate) struct ConfiguredIntentions {
    pub(crate) config: Arc<dyn Config>,
    pub(crate) default: Action,
}

impl Intentions for ConfiguredIntentions {
    fn policy(&self, destination: ServiceKey) -> BoxFuture<'_, Result<Watch<Policy>>> {
        Box::pin(async move {
            let partition = &destination.partition;
            let groups = self.config.entries(ConfigKind::SamenessGroup, partition.clone()).await?;
            let mut entries = vec![self.config.entry(ConfigKey::mesh(partition)?).await?];
            for key in policy::covering_keys(&destination) {
                entries.push(self.config.entry(key).await?);
            }
            let held = (groups.clone(), entries.clone());
            let inputs: Vec<&dyn Input> =
                entries.iter().map(|entry| entry as _).chain([&groups as _]).collect();
            let mut policy = Policy::new(&destination, self.default, []);
            // One step from the entries, so that a write of several is never seen half done.
            Ok(Watch::derive(&inputs, move || {
                let (groups, entries) = &held;
                let present = entries.iter().filter_map(|entry| Option::<ConfigEntry>::clone(&entry.get()));
                policy = policy.recompiled(
                    &destination,
                    &present.chain(groups.get().iter().cloned()).collect::<Vec<_>>(),
                );
                policy.clone()
            }))
        })
    }
}
