//! Merges the rules of one token, and finds the access level that they give to a name. Access is
//! denied where no rule applies.

use std::collections::BTreeMap;

use super::rules::{AclRule, Level, Resource, RuleTarget, Selector};
use crate::{model::Partition, runtime::secret::Secret};

/// All the rules of one token, with at most one rule for each target.
#[derive(Default)]
pub(crate) struct Grants {
    /// Sorted by target, and therefore grouped by resource.
    pub(crate) rules: Vec<AclRule>,
    pub(super) token_partition: Partition,
    /// A hash that is equal for tokens with the same partition and the same rules.
    pub(super) fingerprint: String,
}

/// A resource type in one partition and namespace. The namespace `*` means all namespaces.
/// `decide` then uses only the rules that apply to every namespace, whereas `allows_any` accepts a
/// rule in any namespace.
#[derive(Clone, Copy)]
pub(crate) struct ResourceScope<'a> {
    pub(crate) resource: Resource,
    pub(crate) partition: &'a str,
    pub(super) namespace: &'a str,
}

impl Grants {
    /// Merges `rules`. Where two rules have the same target, `deny` overrides `write`, and `write`
    /// overrides `read`.
    pub(crate) fn new(
        token_partition: &Partition,
        rules: impl IntoIterator<Item = AclRule>,
    ) -> Self {
        let mut merged = BTreeMap::<RuleTarget, Level>::new();
        for (mut target, level) in rules {
            // A token of a non-default partition is confined to that partition, whichever policies
            // it links to. That includes the built-in management policy.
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

    /// Returns whether the rules give the `required` level on `name`, or `None` if no rule covers
    /// `name`.
    pub(super) fn decide(
        &self,
        scope: ResourceScope<'_>,
        name: &str,
        required: Level,
    ) -> Option<bool> {
        let allows_exact_case = self
            .level(scope, |selector| selector.covers(name))?
            .grants(required);
        // The catalog treats `DB` and `db` as the same name, so a rule that denies one must deny
        // the other. Certificates treat them as different names, so a rule that allows one must not
        // allow the other. Access therefore requires both a case-sensitive and a case-insensitive
        // match to allow it. KV keys are always case-sensitive.
        let allows_ignoring_case = || {
            self.level(scope, |selector| selector.covers_ignoring_case(name))
                .is_some_and(|level| level.grants(required))
        };
        Some(allows_exact_case && (scope.resource == Resource::Key || allows_ignoring_case()))
    }

    /// Returns whether the rules give the `required` level on every name that starts with `prefix`.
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

    /// Returns whether the rules give the `required` level on at least one name in `scope`.
    pub(crate) fn allows_any(&self, scope: ResourceScope<'_>, required: Level) -> bool {
        self.rules_in(scope)
            .filter(|(_, level)| level.grants(required))
            .any(|(target, _)| {
                let namespace = if scope.namespace == "*" {
                    &target.namespace.text
                } else {
                    scope.namespace
                };
                // A more specific rule for the same name may override this rule.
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

    /// Returns whether any rule grants write access.
    pub(super) fn writes_anything(&self) -> bool {
        self.rules.iter().any(|(_, level)| *level == Level::Write)
    }

    /// Returns the rules that apply in `scope`. For the namespace `*`, returns the rules of every
    /// namespace.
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

    /// Returns the level of the most specific rule in `scope` whose name selector passes
    /// `matches_name`. Specificity is compared by partition, then by namespace, then by name.
    fn level(
        &self,
        scope: ResourceScope<'_>,
        matches_name: impl Fn(&Selector) -> bool,
    ) -> Option<Level> {
        let matching_rules = self.rules_in(scope).filter(|(target, _)| {
            target.namespace.covers(scope.namespace) && matches_name(&target.name)
        });
        let ranked = matching_rules.map(|(target, level)| {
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
