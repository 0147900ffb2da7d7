//! Predicts the effects of a config change without applying it.
//!
//! Each submodule compares the entries before and after the change, which it receives as
//! `[before, after]`, and reports one kind of effect:
//!
//! - `gateways`: gateway listeners, and the gateway addresses advertised to peers.
//! - `streams`: the path that peering streams take.
//! - `access`: exports and intentions.
//! - `routes`: discovery chains.

mod access;
mod gateways;
mod routes;
mod streams;

use std::{collections::BTreeMap, fmt, sync::Arc};

use serde::Serialize;

use super::config_snapshot::{ConfigReader, ConfigSnapshot};
use crate::model::{
    Action, ConfigEntry, Partition, ServiceKey, config::change::ConfigChange, instance::Instances,
    peering::status::Peering,
};

/// The predicted effects of writing some config entries. Returned by
/// [`ConfigHandle::plan`](crate::ConfigHandle::plan).
///
/// A plan displays as one line per effect, and serializes as a list of effects.
#[derive(Clone, Debug, Serialize)]
pub struct Plan(Vec<Effect>);

/// One predicted effect in a [`Plan`].
///
/// An effect displays as a sign followed by a sentence. The sign is `+` for a gain, `-` for a loss,
/// `~` for a change, `=` for no change or `!` for a warning.
///
/// It serializes as an object with the fields `Kind`, `Sign` and `Text`, plus a field such as
/// `Service` or `Peer` for each thing that the sentence names.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Effect {
    kind: &'static str,
    sign: Sign,
    /// The things that `text` names, by JSON field name, so that tools need not parse the sentence.
    #[serde(flatten)]
    subjects: BTreeMap<&'static str, String>,
    text: String,
}

/// The symbol that starts an effect's line, and says what sort of change the effect is.
#[derive(Clone, Copy, Debug, Serialize)]
enum Sign {
    #[serde(rename = "+")]
    Gain,
    #[serde(rename = "-")]
    Loss,
    #[serde(rename = "~")]
    Change,
    #[serde(rename = "=")]
    Same,
    #[serde(rename = "!")]
    Warning,
}

/// The current state of one partition that a plan depends on, apart from the config entries.
pub(crate) struct PlanInputs {
    pub(crate) partition: Partition,
    pub(crate) services: Arc<Vec<ServiceKey>>,
    pub(crate) gateways: Arc<Instances>,
    pub(crate) peerings: Arc<Vec<Peering>>,
    /// The action for calls that no intention matches.
    pub(crate) default_action: Action,
}

impl Plan {
    /// Computes the effects of applying `changes` to `before` in each of `partitions`, and appends
    /// `warnings` to them.
    pub(crate) fn new(
        before: &ConfigSnapshot,
        changes: &[ConfigChange],
        partitions: &[PlanInputs],
        warnings: Vec<String>,
    ) -> Self {
        let unchanged = before
            .entries()
            .filter(|entry| changes.iter().all(|change| change.key != *entry.key()));
        let after = unchanged
            .chain(changes.iter().filter_map(|change| change.entry.as_ref()))
            .cloned()
            .collect();
        let mut effects: Vec<_> = changes
            .iter()
            .map(|change| entry_effect(before, change))
            .collect();
        for inputs in partitions {
            effects.extend(gateways::effects([before, &after], inputs));
            effects.extend(streams::effects([before, &after], inputs));
            effects.extend(access::effects([before, &after], inputs));
            effects.extend(routes::effects([before, &after], inputs));
        }
        effects.extend(warnings.into_iter().map(Effect::warning));
        Self(effects)
    }

    /// Returns the effects. The list starts with an effect for each entry that is written or
    /// deleted, and continues with the consequences of those changes.
    pub fn effects(&self) -> &[Effect] {
        &self.0
    }
}

/// Describes what a change does to the entry itself.
fn entry_effect(before: &ConfigSnapshot, ConfigChange { key, entry, .. }: &ConfigChange) -> Effect {
    let without_indexes = |entry: &ConfigEntry| entry.clone().with_indexes(0, 0);
    let (sign, outcome) = match (
        before.entry(key).as_ref().map(without_indexes),
        entry.as_ref().map(without_indexes),
    ) {
        (old, new) if old == new => (Sign::Same, "stays as it is"),
        (None, _) => (Sign::Gain, "is created"),
        (_, None) => (Sign::Loss, "is deleted"),
        _ => (Sign::Change, "is changed"),
    };
    Effect::new("entry", sign, format!("{key} {outcome}")).with_subject("Entry", key)
}

impl Effect {
    fn new(kind: &'static str, sign: Sign, text: String) -> Self {
        Self {
            kind,
            sign,
            subjects: BTreeMap::new(),
            text,
        }
    }

    fn warning(text: String) -> Self {
        Self::new("warning", Sign::Warning, text)
    }

    /// Adds `name` to the serialized effect, under the JSON key `field`.
    fn with_subject(mut self, field: &'static str, name: impl fmt::Display) -> Self {
        self.subjects.insert(field, name.to_string());
        self
    }

    /// Returns the category of the effect: `entry`, `listener`, `network`, `address`, `stream`,
    /// `export`, `access`, `route` or `warning`. More categories may be added.
    pub fn kind(&self) -> &str {
        self.kind
    }
}

impl Sign {
    /// Returns the sign and the verb that describe a gain or a loss.
    fn gain_or_loss(gained: bool) -> (Self, &'static str) {
        if gained {
            (Self::Gain, "gains")
        } else {
            (Self::Loss, "loses")
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|effect| writeln!(f, "{effect}"))
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sign.serialize(&mut *f)?;
        write!(f, " {}", self.text)
    }
}
