//! The intentions of one destination, as hash tables.

use std::{fmt, sync::Arc};

use foldhash::HashMap;
use http::{Method, Request};

use super::{
    decision::{Decision, Reason},
    normalize::{Refusal, normalize},
    permission::{CompiledPermission, path::PathReading},
    readings,
};
use crate::model::{
    Action, ConfigEntry, ConfigKey, ConfigKind, Namespace, Partition, PeerName, Scope, ServiceKey,
    ServiceName,
    config::{http_match::RequestHead, intentions::IntentionSource, mesh::Normalization},
    name::Pattern,
};

/// Who may call one service, compiled so that a decision takes a few hash look-ups and no allocation.
///
/// The source of the highest precedence that covers the caller decides alone. If there is none, the
/// default does.
///
/// ```
/// use meshpact::{model::{Action, ConfigEntry, ServiceKey}, parts::Policy};
///
/// let entry = ConfigEntry::from_json(
///     r#"{"Kind": "service-intentions", "Name": "db", "Sources": [{"Name": "api", "Action": "allow"}]}"#,
/// )?;
/// let policy = Policy::new(&ServiceKey::new("db".parse()?), Action::Deny, [&entry]);
/// let decision = policy.decide(&ServiceKey::new("api".parse()?));
/// assert_eq!(decision.to_string(), "allowed by the intention api => db (precedence 9)");
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone)]
pub struct Policy {
    /// For the exact name, `namespace/*` and `*/*`, in that order, which is also that of precedence.
    entries_by_precedence: Arc<[Arc<CompiledEntry>]>,
    default: Action,
    normalization: Normalization,
}

/// One compiled entry.
struct CompiledEntry {
    entry: ConfigEntry,
    groups: Vec<ConfigEntry>,
    sources: Vec<Arc<IntentionSource>>,
    /// The permissions of each of `sources`.
    permissions: Vec<Box<[CompiledPermission]>>,
    partitions: HashMap<Partition, SourcesByNamespace>,
    peers: HashMap<PeerName, SourcesByNamespace>,
}

/// The rules for the callers of one partition or peer.
#[derive(Default)]
struct SourcesByNamespace {
    namespaces: HashMap<Namespace, SourcesByName>,
    wildcard: Option<SourceRule>,
}

#[derive(Default)]
struct SourcesByName {
    exact: HashMap<ServiceName, SourceRule>,
    wildcard: Option<SourceRule>,
}

/// With its name it takes half a cache line, and a decision reads no other.
struct SourceRule {
    /// `None` if it depends on the request.
    action: Option<Action>,
    /// Its place in [`CompiledEntry::sources`].
    source_index: u32,
}

impl Policy {
    /// Compiles the `service-intentions` among `entries` that cover `destination`, with the
    /// `sameness-group` and `mesh` entries of its partition. Other entries are passed over.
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

    /// Decides on a connection whose requests will not be seen. An intention with permissions denies it.
    pub fn decide(&self, caller: &ServiceKey) -> Decision<'_> {
        self.decide_connection(self.rule_for(caller))
    }

    /// Normalises `request` in place, and decides on it. Pass on the request as it is afterwards.
    ///
    /// Fails if the request is to be turned away whoever sends it.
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

    pub(crate) fn normalize<B>(&self, request: &mut Request<B>) -> Result<(), Refusal> {
        normalize(self.normalization, request)
    }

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
        let as_sent = decide_reading(request.method, None);
        if !as_sent.is_allowed() {
            return as_sent;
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
            .unwrap_or(as_sent)
    }

    fn rule_for(&self, caller: &ServiceKey) -> Option<(&CompiledEntry, &SourceRule)> {
        self.entries_by_precedence
            .iter()
            .find_map(|compiled| Some((&**compiled, compiled.rule_for(caller)?)))
    }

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

    /// What applies to a caller that no intention covers.
    pub fn default_action(&self) -> Action {
        self.default
    }

    pub(crate) fn with_normalization(&self, normalization: Normalization) -> Self {
        Self {
            normalization,
            ..self.clone()
        }
    }

    /// The policy for `entries`, which shares with this one whatever has not changed.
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
        let covering = covering_keys(destination)
            .into_iter()
            .filter_map(|key| partition_entries().rfind(|entry| *entry.key() == key));
        let entries_by_precedence = covering.map(|entry| {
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
        // Sources are in decision order, so the first to claim a place keeps it.
        for (source_index, source) in (0..).zip(&compiled.sources) {
            for Scope { partition, peer } in origins(source, key, groups) {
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

/// The partitions and peers whose callers `source` covers.
pub(crate) fn origins(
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

/// The keys of the entries that can cover `destination`, by falling precedence.
pub(crate) fn covering_keys(destination: &ServiceKey) -> [ConfigKey; 3] {
    let exact = ConfigKey::for_service(ConfigKind::ServiceIntentions, destination);
    let mut namespace = exact.clone();
    namespace.name = Pattern::Any;
    let mut all = namespace.clone();
    all.namespace = Pattern::Any;
    [exact, namespace, all]
}

impl PartialEq for Policy {
    fn eq(&self, other: &Self) -> bool {
        let inputs = |policy: &'_ Self| {
            policy
                .entries_by_precedence
                .iter()
                .map(|compiled| (compiled.entry.clone(), compiled.groups.clone()))
                .collect::<Vec<_>>()
        };
        self.default == other.default
            && self.normalization == other.normalization
            && inputs(self) == inputs(other)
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
