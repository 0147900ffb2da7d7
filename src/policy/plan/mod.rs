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
    json_diff::field_changes, peering::status::Peering,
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
/// Methods such as [`service`](Self::service) and [`peer`](Self::peer) return the things that the
/// sentence names, or `None` if the effect has no such subject.
///
/// An effect serializes as an object with the fields `Kind`, `Sign` and `Text`, plus a field such
/// as `Service` or `Peer` for each thing that the sentence names. The effect of a changed entry
/// also has [`Fields`](Self::fields).
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Effect {
    kind: &'static str,
    sign: EffectSign,
    /// The things that `text` names, by JSON field name, so that tools need not parse the sentence.
    #[serde(flatten)]
    subjects: BTreeMap<&'static str, String>,
    text: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    fields: Vec<String>,
}

/// The symbol that starts an effect's line, and says what sort of change the effect is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum EffectSign {
    /// `+`: something is created, or gains access or an address.
    #[serde(rename = "+")]
    Gain,
    /// `-`: something is deleted, or loses access or an address.
    #[serde(rename = "-")]
    Loss,
    /// `~`: something changes.
    #[serde(rename = "~")]
    Change,
    /// `=`: something stays as it is.
    #[serde(rename = "=")]
    Same,
    /// `!`: the change is allowed, but may not do what its author intends.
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
        (old, new) if old == new => (EffectSign::Same, "stays as it is"),
        (None, _) => (EffectSign::Gain, "is created"),
        (_, None) => (EffectSign::Loss, "is deleted"),
        _ => (EffectSign::Change, "is changed"),
    };
    let mut effect = Effect::new("entry", sign, format!("{key} {outcome}"));
    if sign == EffectSign::Change {
        let changes = field_changes(before.entry(key).as_ref(), entry.as_ref());
        effect.fields = changes.iter().map(ToString::to_string).collect();
    }
    effect.with_subject("Entry", key)
}

impl Effect {
    fn new(kind: &'static str, sign: EffectSign, text: String) -> Self {
        Self {
            kind,
            sign,
            subjects: BTreeMap::new(),
            text,
            fields: Vec::new(),
        }
    }

    fn warning(text: String) -> Self {
        Self::new("warning", EffectSign::Warning, text)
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

    /// Returns what sort of change the effect is.
    pub fn sign(&self) -> EffectSign {
        self.sign
    }

    /// Returns the sentence that describes the effect, without the sign.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Returns the config entry that the effect is about, such as `service-router api`.
    pub fn entry(&self) -> Option<&str> {
        self.subject("Entry")
    }

    /// Returns a line for each field of a changed entry that differs, such as
    /// `~ Sources[web].Action: "allow" -> "deny"`. Other effects have no fields.
    pub fn fields(&self) -> &[String] {
        &self.fields
    }

    /// Returns the service that is exported, called or routed.
    pub fn service(&self) -> Option<&str> {
        self.subject("Service")
    }

    /// Returns the caller that gains or loses access, such as `web@west`.
    pub fn caller(&self) -> Option<&str> {
        self.subject("Caller")
    }

    /// Returns the peer whose imports, addresses or peering stream the effect is about.
    pub fn peer(&self) -> Option<&str> {
        self.subject("Peer")
    }

    /// Returns the partition that gains or loses an exported service.
    pub fn partition(&self) -> Option<&str> {
        self.subject("Partition")
    }

    /// Returns the ID of the gateway that the effect is about.
    pub fn gateway(&self) -> Option<&str> {
        self.subject("Gateway")
    }

    /// Returns the network that the effect is about. Networks are defined in the `gateway-networks`
    /// config entry.
    pub fn network(&self) -> Option<&str> {
        self.subject("Network")
    }

    /// Returns the address of the gateway's listener, or the addresses that the peer is told to
    /// dial.
    pub fn addresses(&self) -> Vec<&str> {
        let addresses = self.subject("Address").or(self.subject("Addresses"));
        addresses
            .unwrap_or_default()
            .split_terminator(',')
            .collect()
    }

    /// Returns how many gateways the network has, if the network is short of gateways.
    pub fn actual_gateways(&self) -> Option<usize> {
        self.subject("Has")?.parse().ok()
    }

    /// Returns how many gateways the network should have, if the network is short of gateways.
    pub fn wanted_gateways(&self) -> Option<usize> {
        self.subject("Wants")?.parse().ok()
    }

    fn subject(&self, field: &str) -> Option<&str> {
        self.subjects.get(field).map(String::as_str)
    }
}

impl EffectSign {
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
