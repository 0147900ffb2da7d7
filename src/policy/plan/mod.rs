//! What a change of config entries would do.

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

/// What writing some config entries would change. From [`ConfigHandle::plan`](crate::ConfigHandle::plan).
///
/// It displays as one line for each effect, and serializes as a list of them.
#[derive(Clone, Debug, Serialize)]
pub struct Plan(Vec<Effect>);

/// One thing that a [`Plan`] foresees. It displays as a sentence after `+`, `-`, `~`, `=` or `!`.
///
/// It serializes as an object with its `Kind`, that `Sign` and `Text`, and the names in the sentence.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Effect {
    kind: &'static str,
    sign: Sign,
    #[serde(flatten)]
    subjects: BTreeMap<&'static str, String>,
    text: String,
}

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

/// What entries take effect on, in one partition.
pub(crate) struct PlanInputs {
    pub(crate) partition: Partition,
    pub(crate) services: Arc<Vec<ServiceKey>>,
    pub(crate) gateways: Arc<Instances>,
    pub(crate) peerings: Arc<Vec<Peering>>,
    pub(crate) default: Action,
}

impl Plan {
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

    /// The entries first, then what follows from them.
    pub fn effects(&self) -> &[Effect] {
        &self.0
    }
}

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

    fn with_subject(mut self, field: &'static str, name: impl fmt::Display) -> Self {
        self.subjects.insert(field, name.to_string());
        self
    }

    /// What it is about: `entry`, `listener`, `network`, `address`, `stream`, `export`, `access`, `route` or
    /// `warning`. More may be added.
    pub fn kind(&self) -> &str {
        self.kind
    }
}

impl Sign {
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
