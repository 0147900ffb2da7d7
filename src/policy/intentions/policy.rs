//! [`Policy`]: the intentions of one destination, compiled into hash tables.

use std::{fmt, sync::Arc};

use foldhash::HashMap;
use http::{Method, Request};

use super::{
    decision::{Decision, Reason},
    normalize::{Refusal, normalize_with},
    permission::{CompiledPermission, path::PathReading},
    readings,
};
use crate::model::{
    Action, ConfigEntry, ConfigKey, ConfigKind, Namespace, Partition, PeerName, Scope, ServiceKey,
    ServiceName,
    config::{http_match::RequestHead, intentions::IntentionSource, mesh::Normalization},
    name::Pattern,
};

/// The intentions that apply to one destination service, compiled so that a decision takes a few
/// hash lookups and no allocation.
///
/// Only the highest-precedence intention whose source matches the caller is used. If no intention
/// matches, the default action applies.
///
/// ```
/// use meshpact::{model::{Action, ServiceKey, policy::ServiceIntentions}, parts::Policy};
///
/// let entry = ServiceIntentions::new("db").allow("api").build()?;
/// let policy = Policy::new(&ServiceKey::new("db".parse()?), Action::Deny, [&entry]);
/// let decision = policy.decide(&ServiceKey::new("api".parse()?));
/// assert_eq!(decision.to_string(), "allowed by the intention api => db (precedence 9)");
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone)]
pub struct Policy {
    /// The entries that apply to the destination, highest precedence first: the entry for its exact
    /// name, then for `namespace/*`, then for `*/*`. Any of the three may be missing.
    entries_by_precedence: Arc<[Arc<CompiledEntry>]>,
    default: Action,
    normalization: Normalization,
}

/// One `service-intentions` entry, indexed by caller.
struct CompiledEntry {
    entry: ConfigEntry,
    /// The sameness groups that the entry was compiled with, kept to detect when it must be
    /// recompiled.
    groups: Vec<ConfigEntry>,
    sources: Vec<Arc<IntentionSource>>,
    /// The compiled permissions of each source, in the same order as `sources`.
    permissions: Vec<Box<[CompiledPermission]>>,
    partitions: HashMap<Partition, SourcesByNamespace>,
    peers: HashMap<PeerName, SourcesByNamespace>,
}

/// The rules for callers from one partition or one peer.
#[derive(Default)]
struct SourcesByNamespace {
    namespaces: HashMap<Namespace, SourcesByName>,
    /// The rule for the source `*/*`.
    wildcard: Option<SourceRule>,
}

/// The rules for callers from one namespace.
#[derive(Default)]
struct SourcesByName {
    exact: HashMap<ServiceName, SourceRule>,
    /// The rule for the source `namespace/*`.
    wildcard: Option<SourceRule>,
}

/// The part of an intention that a decision needs.
///
/// The struct is kept small on purpose, so that a rule and its hash table key fit in half a cache
/// line. A decision does not have to read the full `IntentionSource`.
struct SourceRule {
    /// The intention's action, or `None` if the intention has L7 permissions instead.
    action: Option<Action>,
    /// The index into [`CompiledEntry::sources`] and [`CompiledEntry::permissions`].
    source_index: u32,
}

impl Policy {
    /// Compiles the policy for `destination`. `default` is the action for callers that no intention
    /// matches.
    ///
    /// From `entries`, the policy uses the `service-intentions` entries that apply to the
    /// destination, and the `sameness-group` and `mesh` entries of its partition. Other entries are
    /// ignored.
    pub fn new<'a>(
        destination: &ServiceKey,
        default: Action,
        entries: impl IntoIterator<Item = &'a ConfigEntry>,
    ) -> Self {
        let empty = Self {
            entries_by_precedence: Arc::default(),
            default,
            normalization: Normalization::default(),
        };
        empty.recompiled(
            destination,
            &entries.into_iter().cloned().collect::<Vec<_>>(),
        )
    }

    /// Returns the `service-intentions` entries of the policy, highest precedence first, each with
    /// the sameness groups that it was compiled with.
    pub(crate) fn compiled_from(&self) -> impl Iterator<Item = (&ConfigEntry, &[ConfigEntry])> {
        self.entries_by_precedence
            .iter()
            .map(|compiled| (&compiled.entry, compiled.groups.as_slice()))
    }

    /// Decides whether `caller` may open a connection whose requests will not be inspected. An
    /// intention with L7 permissions denies such a connection.
    pub fn decide(&self, caller: &ServiceKey) -> Decision<'_> {
        self.decide_connection(self.rule_for(caller))
    }

    /// Normalises `request` in place, then decides whether `caller` may send it. Forward the
    /// normalised request, not the original, so that the application sees what was authorised.
    ///
    /// # Errors
    ///
    /// Returns a [`Refusal`] if the request must be rejected regardless of the caller, for example
    /// because it is malformed.
    pub fn decide_request<B>(
        &self,
        caller: &ServiceKey,
        request: &mut Request<B>,
    ) -> Result<Decision<'_>, Refusal> {
        self.normalize(request)?;
        Ok(self.decide_normalized(
            caller,
            RequestHead {
                method: request.method(),
                uri: request.uri(),
                headers: request.headers(),
            },
        ))
    }

    /// Normalises `request` in place, as configured in the `mesh` entry.
    pub(crate) fn normalize<B>(&self, request: &mut Request<B>) -> Result<(), Refusal> {
        normalize_with(self.normalization, request)
    }

    /// Decides whether `caller` may send a request that has already been normalised.
    ///
    /// The request is allowed only if all of its [readings] are allowed. A reading is a method and
    /// a path that an application server could interpret the request as having. A path that has too
    /// many readings to check is denied as ambiguous.
    pub(crate) fn decide_normalized(
        &self,
        caller: &ServiceKey,
        request: RequestHead<'_>,
    ) -> Decision<'_> {
        let matched = self.rule_for(caller);
        let connection_decision = self.decide_connection(matched);
        let (Reason::NeedsRequest(key, source), Some((compiled, rule))) =
            (connection_decision.reason, matched)
        else {
            return connection_decision;
        };
        let permissions = &compiled.permissions[rule.source_index as usize];
        let sent = request.uri.path();
        // `decoded` is `None` for the literal reading, which takes the path exactly as it is sent.
        let decide_reading = |method: &Method, decoded: Option<&str>| {
            let path = PathReading { sent, decoded };
            match permissions
                .iter()
                .position(|permission| permission.matches(request, method, path))
            {
                Some(index) => Decision::new(
                    permissions[index].action,
                    Reason::Permission(key, source, index),
                ),
                None => Decision::new(self.default, Reason::NoMatchingPermission(key, source)),
            }
        };
        let literal_decision = decide_reading(request.method, None);
        if !literal_decision.is_allowed() {
            return literal_decision;
        }
        let Some(paths) = readings::paths(sent) else {
            return Decision::new(Action::Deny, Reason::AmbiguousPath(key, source));
        };
        let overrides = readings::method_overrides(request);
        let first_denial = |decoded: Option<&str>| {
            let methods = [request.method]
                .into_iter()
                .chain(overrides.iter().copied());
            methods
                .map(|method| decide_reading(method, decoded))
                .find(|decision| !decision.is_allowed())
        };
        let override_denial = if overrides.is_empty() {
            None
        } else {
            first_denial(None)
        };
        override_denial
            .or_else(|| paths.into_iter().find_map(|path| first_denial(Some(&path))))
            .unwrap_or(literal_decision)
    }

    /// Returns the highest-precedence rule that matches `caller`, with the entry that contains it.
    fn rule_for(&self, caller: &ServiceKey) -> Option<(&CompiledEntry, &SourceRule)> {
        self.entries_by_precedence
            .iter()
            .find_map(|compiled| Some((&**compiled, compiled.rule_for(caller)?)))
    }

    /// Converts the result of [`rule_for`](Self::rule_for) into a decision about a whole
    /// connection.
    fn decide_connection<'a>(
        &self,
        matched: Option<(&'a CompiledEntry, &SourceRule)>,
    ) -> Decision<'a> {
        let Some((compiled, rule)) = matched else {
            return Decision::new(self.default, Reason::Default);
        };
        let key = compiled.entry.key();
        let source = &compiled.sources[rule.source_index as usize];
        match rule.action {
            Some(action) => Decision::new(action, Reason::Intention(key, source)),
            None => Decision::new(Action::Deny, Reason::NeedsRequest(key, source)),
        }
    }

    /// Returns the action for callers that no intention matches.
    pub fn default_action(&self) -> Action {
        self.default
    }

    pub(crate) fn with_normalization(&self, normalization: Normalization) -> Self {
        Self {
            normalization,
            ..self.clone()
        }
    }

    #[cfg(feature = "remote")]
    pub(crate) fn with_default(&self, default: Action) -> Self {
        Self {
            default,
            ..self.clone()
        }
    }

    /// Compiles a policy from `entries` with this policy's default action, reusing the compiled
    /// entries that have not changed.
    pub(crate) fn recompiled(&self, destination: &ServiceKey, entries: &[ConfigEntry]) -> Self {
        let partition_entries = || {
            entries
                .iter()
                .filter(|entry| entry.key().partition == destination.partition)
        };
        let groups: Vec<ConfigEntry> = partition_entries()
            .filter(|entry| entry.as_group().is_some())
            .cloned()
            .collect();
        let applicable_entries = intention_keys_for(destination)
            .into_iter()
            .filter_map(|key| partition_entries().rfind(|entry| *entry.key() == key));
        let entries_by_precedence = applicable_entries.map(|entry| {
            match self
                .entries_by_precedence
                .iter()
                .find(|compiled| compiled.entry == *entry && compiled.groups == groups)
            {
                Some(unchanged) => unchanged.clone(),
                None => Arc::new(CompiledEntry::compile(entry, &groups)),
            }
        });
        let normalization = partition_entries()
            .find_map(ConfigEntry::as_mesh)
            .map(|mesh| mesh.normalization())
            .unwrap_or_default();
        Self {
            entries_by_precedence: entries_by_precedence.collect(),
            default: self.default,
            normalization,
        }
    }
}

impl CompiledEntry {
    fn compile(entry: &ConfigEntry, groups: &[ConfigEntry]) -> Self {
        let sources = entry
            .as_intentions()
            .map(|body| body.sources.clone())
            .unwrap_or_default();
        let permissions = sources.iter().map(|source| {
            source
                .permissions
                .iter()
                .map(CompiledPermission::new)
                .collect()
        });
        let mut compiled = Self {
            entry: entry.clone(),
            groups: groups.to_vec(),
            permissions: permissions.collect(),
            sources,
            partitions: HashMap::default(),
            peers: HashMap::default(),
        };
        let key = entry.key();
        // Sources are sorted in order of precedence, so when two sources cover the same callers,
        // the rule of the first source is kept.
        for (source_index, source) in (0..).zip(&compiled.sources) {
            for Scope { partition, peer } in source_scopes(source, key, groups) {
                let by_namespace = match peer {
                    Some(peer) => compiled.peers.entry(peer).or_default(),
                    None => compiled.partitions.entry(partition).or_default(),
                };
                let rule = SourceRule {
                    action: source.action,
                    source_index,
                };
                match (source.namespace_in(key), &source.name) {
                    (Pattern::Any, _) => by_namespace.wildcard.get_or_insert(rule),
                    (Pattern::Exact(namespace), Pattern::Any) => by_namespace
                        .namespaces
                        .entry(namespace)
                        .or_default()
                        .wildcard
                        .get_or_insert(rule),
                    (Pattern::Exact(namespace), Pattern::Exact(name)) => by_namespace
                        .namespaces
                        .entry(namespace)
                        .or_default()
                        .exact
                        .entry(name.clone())
                        .or_insert(rule),
                };
            }
        }
        compiled
    }

    /// Returns the most specific rule that matches `caller`.
    fn rule_for(&self, caller: &ServiceKey) -> Option<&SourceRule> {
        let by_namespace = match &caller.peer {
            Some(peer) => self.peers.get(peer)?,
            None => self.partitions.get(&caller.partition)?,
        };
        let by_name = by_namespace.namespaces.get(&caller.namespace);
        by_name
            .and_then(|by_name| {
                by_name
                    .exact
                    .get(&caller.name)
                    .or(by_name.wildcard.as_ref())
            })
            .or(by_namespace.wildcard.as_ref())
    }
}

/// Returns the partitions and peers whose callers `source` matches, expanding a sameness group to
/// its members. `key` is the key of the entry that contains the source.
pub(crate) fn source_scopes(
    source: &IntentionSource,
    key: &ConfigKey,
    groups: &[ConfigEntry],
) -> Vec<Scope> {
    let Some(name) = &source.sameness_group else {
        return vec![Scope::new(
            source.partition.as_ref().unwrap_or(&key.partition).clone(),
            source.peer.clone(),
        )];
    };
    let group = groups
        .iter()
        .find(|group| group.key().name().eq_ignore_ascii_case(name.as_str()));
    group
        .and_then(ConfigEntry::as_group)
        .into_iter()
        .flat_map(|group| group.members(&key.partition))
        .collect()
}

/// Returns the keys of the `service-intentions` entries that can apply to `destination`, highest
/// precedence first.
pub(crate) fn intention_keys_for(destination: &ServiceKey) -> [ConfigKey; 3] {
    let exact = ConfigKey::for_service(ConfigKind::ServiceIntentions, destination);
    let mut namespace = exact.clone();
    namespace.name = Pattern::Any;
    let mut all = namespace.clone();
    all.namespace = Pattern::Any;
    [exact, namespace, all]
}

impl PartialEq for Policy {
    fn eq(&self, other: &Self) -> bool {
        self.default == other.default
            && self.normalization == other.normalization
            && self.compiled_from().eq(other.compiled_from())
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries: Vec<_> = self
            .entries_by_precedence
            .iter()
            .map(|compiled| compiled.entry.key().to_string())
            .collect();
        f.debug_struct("Policy")
            .field("entries", &entries)
            .field("default", &self.default)
            .finish_non_exhaustive()
    }
}
