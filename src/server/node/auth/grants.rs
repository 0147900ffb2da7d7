//! A token's rules, merged, and the level that they give on any name. What no rule covers is denied.

use std::collections::BTreeMap;

use super::rules::{AclRule, Level, Resource, RuleTarget, Selector};
use crate::{model::Partition, runtime::secret::Secret};

#[derive(Default)]
pub(crate) struct Grants {
    /// In order, and so grouped by resource.
    pub(crate) rules: Vec<AclRule>,
    pub(super) home: Partition,
    /// The same for tokens that may do the same.
    pub(super) fingerprint: String,
}

/// A resource in one partition and namespace. A namespace of `*` is covered only by a rule for all.
#[derive(Clone, Copy)]
pub(crate) struct Area<'a> {
    pub(crate) resource: Resource,
    pub(crate) partition: &'a str,
    pub(super) namespace: &'a str,
}

impl Grants {
    pub(crate) fn new(home: &Partition, rules: impl IntoIterator<Item = AclRule>) -> Self {
        let mut merged = BTreeMap::<RuleTarget, Level>::new();
        for (mut subject, level) in rules {
            // Whatever it links, the built-in policy included, a partition's token stays inside it.
            if !home.is_default() {
                subject.partition = Selector::exactly(home.as_str());
            }
            merged
                .entry(subject)
                .and_modify(|other| *other = level.max(*other))
                .or_insert(level);
        }
        let fingerprint = Secret::new(format!("{home} {merged:?}"))
            .digest()
            .expose()
            .into();
        Self {
            rules: merged.into_iter().collect(),
            home: home.clone(),
            fingerprint,
        }
    }

    /// `None` if no rule covers `name`.
    pub(super) fn decide(&self, area: Area<'_>, name: &str, wanted: Level) -> Option<bool> {
        let as_written = self.level(area, |rule| rule.covers(name))?.grants(wanted);
        // The catalog takes `DB` for `db`, so a deny of one must hold for the other. A certificate does not,
        // so an allow must not.
        let in_any_case = || {
            self.level(area, |rule| rule.covers_in_any_case(name))
                .is_some_and(|it| it.grants(wanted))
        };
        Some(as_written && (area.resource == Resource::Key || in_any_case()))
    }

    /// Whether every name that starts with `prefix` is granted.
    pub(crate) fn all(&self, area: Area<'_>, prefix: &str, wanted: Level) -> bool {
        let above = self.level(area, |rule| !rule.exact && rule.covers(prefix));
        let mut beneath = self
            .reaching(area)
            .filter(|(it, _)| it.name.text.starts_with(prefix));
        above.is_some_and(|level| level.grants(wanted))
            && beneath.all(|(_, level)| level.grants(wanted))
    }

    /// Whether some name is granted.
    pub(crate) fn any(&self, area: Area<'_>, wanted: Level) -> bool {
        self.reaching(area)
            .filter(|(_, level)| level.grants(wanted))
            .any(|(subject, _)| {
                let namespace = if area.namespace == "*" {
                    &subject.namespace.text
                } else {
                    area.namespace
                };
                let own = self.level(Area { namespace, ..area }, |rule| *rule == subject.name);
                own.is_some_and(|level| level.grants(wanted))
            })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub(super) fn writes_anything(&self) -> bool {
        self.rules.iter().any(|(_, level)| *level == Level::Write)
    }

    /// The rules that bear on `area`, which for a namespace of `*` are those of every namespace.
    fn reaching(&self, area: Area<'_>) -> impl Iterator<Item = &AclRule> {
        let first = self
            .rules
            .partition_point(|(it, _)| it.resource < area.resource);
        let own = self.rules[first..]
            .iter()
            .take_while(move |(it, _)| it.resource == area.resource);
        own.filter(move |(it, _)| {
            it.partition.covers(area.partition)
                && (area.namespace == "*" || it.namespace.covers(area.namespace))
        })
    }

    fn level(&self, area: Area<'_>, applies: impl Fn(&Selector) -> bool) -> Option<Level> {
        let found = self
            .reaching(area)
            .filter(|(it, _)| it.namespace.covers(area.namespace) && applies(&it.name));
        let ranked = found.map(|(it, level)| {
            (
                it.partition.rank(),
                it.namespace.rank(),
                it.name.rank(),
                *level,
            )
        });
        ranked.max().map(|(.., level)| level)
    }
}
