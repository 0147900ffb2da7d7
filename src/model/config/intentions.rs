//! The `service-intentions` config entry, which lists the callers that may or may not reach a
//! destination service.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    fmt,
    sync::Arc,
};

use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::{Opaque, http_match::HttpMatch, is_set, key::ConfigKey, refuse_if};
use crate::{
    model::{
        instance::check_meta,
        is_default,
        name::{Namespace, Partition, Pattern, PeerName, ServiceName, check_wildcards},
    },
    runtime::error::{Result, ResultExt, ensure, try_map_items},
};

/// The decision of an intention or of the default policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Action {
    /// Allows the connection or request.
    Allow,
    /// Denies the connection or request.
    #[default]
    Deny,
}

/// The body of a `service-intentions` entry. The entry's key names the destination.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct ServiceIntentions {
    /// The sources in evaluation order, highest precedence first.
    pub(crate) sources: Vec<Arc<IntentionSource>>,
    #[serde(rename = "JWT", skip_serializing)]
    jwt: Opaque,
}

/// One intention: a set of callers, with either an `action` for all of their traffic or
/// `permissions` that are checked for each HTTP request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct IntentionSource {
    pub(crate) name: Pattern<ServiceName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) namespace: Option<Pattern<Namespace>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) partition: Option<Partition>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) peer: Option<PeerName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) sameness_group: Option<ServiceName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) action: Option<Action>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) permissions: Vec<Permission>,
    /// The precedence, from 1 to 9. `normalize` computes it, and overwrites any value in the input.
    #[serde(default)]
    pub(crate) precedence: u8,
    #[serde(rename = "Type", default)]
    source_type: SourceType,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) description: String,
    /// The intention's ID, if it was created through Consul's legacy API, which addresses
    /// intentions individually.
    #[serde(rename = "LegacyID", default, skip_serializing_if = "is_default")]
    pub(crate) legacy_id: String,
    /// The intention's metadata, if it was created through the legacy API.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) legacy_meta: BTreeMap<String, String>,
    /// Consul's timestamps of such an intention. They are accepted so that its dumps load, but not kept.
    #[serde(default, skip_serializing)]
    legacy_create_time: IgnoredAny,
    #[serde(default, skip_serializing)]
    legacy_update_time: IgnoredAny,
}

/// The `Type` of a source. The only value is `consul`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum SourceType {
    #[default]
    Consul,
}

/// An L7 rule, which applies `action` to the requests that match `http`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Permission {
    pub(crate) action: Action,
    #[serde(rename = "HTTP")]
    pub(crate) http: HttpMatch,
    #[serde(rename = "JWT", default, skip_serializing)]
    jwt: Opaque,
}

/// Identifies the callers that a source covers, as (sameness group, peer, partition, namespace,
/// name). The identity is unique within an entry, and orders sources that have equal precedence.
pub(crate) type SourceIdentity = (
    Option<ServiceName>,
    Option<PeerName>,
    Partition,
    Pattern<Namespace>,
    Pattern<ServiceName>,
);

impl ServiceIntentions {
    pub(crate) fn new(sources: Vec<Arc<IntentionSource>>) -> Self {
        Self {
            sources,
            jwt: Opaque::Null,
        }
    }

    /// Returns whether any source has L7 permissions.
    pub(crate) fn has_permissions(&self) -> bool {
        self.sources
            .iter()
            .any(|source| !source.permissions.is_empty())
    }

    /// Refuses permissions whose path can never match, unless the `stored` version of the entry
    /// already has them. Without that exception, one such stored permission would block every edit
    /// of the entry, such as adding a deny rule.
    pub(crate) fn check_new_permissions(&self, stored: Option<&Self>) -> Result<()> {
        let is_stored = |permission| {
            stored.is_some_and(|stored| {
                stored
                    .sources
                    .iter()
                    .any(|source| source.permissions.contains(permission))
            })
        };
        for source in &self.sources {
            let result =
                try_map_items(
                    "Permissions",
                    &source.permissions,
                    |permission| match permission.http.check_path_can_match() {
                        Err(_) if is_stored(permission) => Ok(()),
                        outcome => outcome.at("HTTP"),
                    },
                );
            result.context(format_args!("the source {}", source.name))?;
        }
        Ok(())
    }

    /// Returns warnings about permissions that are valid but unlikely to do what their author
    /// intended.
    pub(super) fn warnings(&self) -> Vec<String> {
        let permissions = self.sources.iter().flat_map(|source| &source.permissions);
        permissions
            .filter_map(|permission| permission.http.warning())
            .collect()
    }

    /// Validates the sources, computes their precedence, and sorts them into evaluation order.
    pub(super) fn normalize(&mut self, key: &ConfigKey) -> Result<()> {
        refuse_if(is_set(&self.jwt), "JWT", "checking JSON web tokens")?;
        ensure!(
            !self.sources.is_empty(),
            Invalid.at("Sources"),
            "at least one is required"
        );
        let mut seen = HashSet::with_capacity(self.sources.len());
        try_map_items("Sources", &mut self.sources, |source| {
            source.validate(key)?;
            ensure!(
                seen.insert(source.identity(key)),
                Invalid,
                "covers the same callers as an earlier source"
            );
            // Precedence runs from 1 to 9. The factor of 3 ranks intentions by how specific their
            // destination is first, and by how specific their source is second.
            let precedence = 1
                + 3 * exactness(&key.namespace, &key.name)
                + exactness(&source.namespace_in(key), &source.name);
            if source.precedence != precedence {
                Arc::make_mut(source).precedence = precedence;
            }
            Ok(())
        })?;
        self.sources
            .sort_by_cached_key(|source| (Reverse(source.precedence), source.identity(key)));
        Ok(())
    }
}

impl IntentionSource {
    /// Creates a source for local callers named `name`. The source is not valid until it is given
    /// an action or permissions.
    pub(crate) fn new(name: Pattern<ServiceName>) -> Self {
        Self {
            name,
            namespace: None,
            partition: None,
            peer: None,
            sameness_group: None,
            action: None,
            permissions: Vec::new(),
            precedence: 0,
            source_type: SourceType::Consul,
            description: String::new(),
            legacy_id: String::new(),
            legacy_meta: BTreeMap::new(),
            legacy_create_time: IgnoredAny,
            legacy_update_time: IgnoredAny,
        }
    }

    /// Returns the callers' effective namespace in the entry with `key`.
    ///
    /// If the source omits its namespace, a local source inherits the destination's namespace,
    /// unless that is `*`. In every other case the namespace is `default`.
    pub(crate) fn namespace_in(&self, key: &ConfigKey) -> Pattern<Namespace> {
        let inherits =
            self.peer.is_none() && self.sameness_group.is_none() && !key.namespace.is_any();
        match &self.namespace {
            Some(namespace) => namespace.clone(),
            None if inherits => key.namespace.clone(),
            None => Pattern::default(),
        }
    }

    /// Sets the callers' namespace. The field is left unset if the source would default to the same
    /// namespace in the entry with `key`.
    pub(crate) fn set_namespace(&mut self, namespace: Pattern<Namespace>, key: &ConfigKey) {
        self.namespace = None;
        self.namespace = (self.namespace_in(key) != namespace).then_some(namespace);
    }

    /// Returns the source's identity in the entry with `key`, with the defaults filled in.
    pub(crate) fn identity(&self, key: &ConfigKey) -> SourceIdentity {
        let partition = self.partition.as_ref().unwrap_or(&key.partition).clone();
        let group = self.sameness_group.as_ref().map(ServiceName::lowercased);
        (
            group,
            self.peer.clone(),
            partition,
            self.namespace_in(key),
            self.name.clone(),
        )
    }

    fn validate(&self, key: &ConfigKey) -> Result<()> {
        check_wildcards(&self.namespace_in(key), &self.name)?;
        ensure!(
            self.name
                .exact()
                .is_none_or(|name| !name.as_str().contains('@')),
            Invalid.at("Name"),
            "no caller has @ in its name; give the service as Name and its cluster as Peer"
        );
        let origins = [
            self.partition.is_some(),
            self.peer.is_some(),
            self.sameness_group.is_some(),
        ];
        let origin_count = origins.into_iter().filter(|present| *present).count();
        ensure!(
            origin_count <= 1,
            Invalid,
            "at most one of Partition, Peer and SamenessGroup may be given"
        );
        let has_permissions = !self.permissions.is_empty();
        ensure!(
            self.action.is_some() != has_permissions,
            Invalid.at("Action"),
            "exactly one of Action and Permissions is required"
        );
        ensure!(
            !has_permissions || !key.name.is_any(),
            Invalid.at("Permissions"),
            "are not allowed when the destination is *"
        );
        ensure!(
            self.description.len() <= 512,
            TooLarge.at("Description"),
            "is over 512 bytes"
        );
        check_meta(&self.legacy_meta).at("LegacyMeta")?;
        try_map_items("Permissions", &self.permissions, |permission| {
            refuse_if(is_set(&permission.jwt), "JWT", "checking JSON web tokens")?;
            ensure!(
                !is_default(&permission.http),
                Invalid.at("HTTP"),
                "at least one criterion is required"
            );
            let matches_query = !permission.http.query_param.is_empty();
            ensure!(
                !matches_query,
                Invalid.at("HTTP.QueryParam"),
                "is for routes; an intention cannot look at the query"
            );
            permission.http.validate().at("HTTP")
        })?;
        Ok(())
    }
}

/// Scores how specific a namespace and name are: 2 for exact/exact, 1 for exact/`*`, and 0 for
/// `*`/`*`.
fn exactness(namespace: &Pattern<Namespace>, name: &Pattern<ServiceName>) -> u8 {
    u8::from(!namespace.is_any()) + u8::from(!name.is_any())
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
