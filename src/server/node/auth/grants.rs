//! A token's rules, merged, and the level that they give on any name. What no rule covers is denied.

use std::collections::BTreeMap;

use super::rules::{AclRule, Level, Resource, RuleTarget, Selector};
use crate::{model::Partition, runtime::secret::Secret};

#[derive(Default)]
pub(crate) struct Grants {
    /// In order, and so grouped by resource.
    pub(crate) rules: Vec<AclRule>,
    pub(super) token_partition: Partition,
    /// The same for tokens that may do the same.
    pub(super) fingerprint: String,
}

/// A resource in one partition and namespace. A namespace of `*` is covered only by a rule for all.
#[derive(Clone, Copy)]
pub(crate) struct ResourceScope<'a> {
    pub(crate) resource: Resource,
    pub(crate) partition: &'a str,
    pub(super) namespace: &'a str,
}

impl Grants {
    pub(crate) fn new(
        token_partition: &Partition,
        rules: impl IntoIterator<Item = AclRule>,
    ) -> Self {
        let mut merged = BTreeMap::<RuleTarget, Level>::new();
        for (mut target, level) in rules {
            // Whatever it links, the built-in policy included, a partition's token stays inside it.
            if !token_partition.is_default() {
                target.partition = Selector::exactly(token_partition.as_str());
            }
            merged
                .entry(target)
                .and_modify(|existing| *existing = level.max(*existing))
                .or_insert(level);
        }
        let fingerprint = Secret::new(format!("{token_partition} {merged:?}"))
            .digest()
            .expose()
            .into();
        Self {
            rules: merged.into_iter().collect(),
            token_partition: token_partition.clone(),
            fingerprint,
        }
    }

    /// `None` if no rule covers `name`.
    pub(super) fn decide(
        &self,
        scope: ResourceScope<'_>,
        name: &str,
        required: Level,
    ) -> Option<bool> {
        let allows_exact_case = self
            .level(scope, |selector| selector.covers(name))?
            .grants(required);
        // The catalog takes `DB` for `db`, so a deny of one must hold for the other. A certificate does not,
        // so an allow must not.
        let allows_ignoring_case = || {
            self.level(scope, |selector| selector.covers_ignoring_case(name))
                .is_some_and(|level| level.grants(required))
        };
        Some(allows_exact_case && (scope.resource == Resource::Key || allows_ignoring_case()))
    }

    /// Whether every name that starts with `prefix` is granted.
    pub(crate) fn allows_all_under(
        &self,
        scope: ResourceScope<'_>,
        prefix: &str,
        required: Level,
    ) -> bool {
        let prefix_level = self.level(scope, |selector| !selector.exact && selector.covers(prefix));
        let mut narrower_rules = self
            .rules_in(scope)
            .filter(|(target, _)| target.name.text.starts_with(prefix));
        prefix_level.is_some_and(|level| level.grants(required))
            && narrower_rules.all(|(_, level)| level.grants(required))
    }

    /// Whether some name is granted.
    pub(crate) fn allows_any(&self, scope: ResourceScope<'_>, required: Level) -> bool {
        self.rules_in(scope)
            .filter(|(_, level)| level.grants(required))
            .any(|(target, _)| {
                let namespace = if scope.namespace == "*" {
                    &target.namespace.text
                } else {
                    scope.namespace
                };
                let effective_level = self
                    .level(ResourceScope { namespace, ..scope }, |selector| {
                        *selector == target.name
                    });
                effective_level.is_some_and(|level| level.grants(required))
            })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rules.is_empty()
    }

    pub(super) fn writes_anything(&self) -> bool {
        self.rules.iter().any(|(_, level)| *level == Level::Write)
    }

    /// The rules that bear on `scope`, which for a namespace of `*` are those of every namespace.
    fn rules_in(&self, scope: ResourceScope<'_>) -> impl Iterator<Item = &AclRule> {
        let first = self
            .rules
            .partition_point(|(target, _)| target.resource < scope.resource);
        let for_resource = self.rules[first..]
            .iter()
            .take_while(move |(target, _)| target.resource == scope.resource);
        for_resource.filter(move |(target, _)| {
            target.partition.covers(scope.partition)
                && (scope.namespace == "*" || target.namespace.covers(scope.namespace))
        })
    }

    fn level(
        &self,
        scope: ResourceScope<'_>,
        matches_name: impl Fn(&Selector) -> bool,
    ) -> Option<Level> {
        let found = self.rules_in(scope).filter(|(target, _)| {
            target.namespace.covers(scope.namespace) && matches_name(&target.name)
        });
        let ranked = found.map(|(target, level)| {
            (
                target.partition.rank(),
                target.namespace.rank(),
                target.name.rank(),
                *level,
            )
        });
        ranked.max().map(|(.., level)| level)
    }
}
