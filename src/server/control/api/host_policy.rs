//! Presents a host program's own `Intentions` and `Exports` in the forms that a `Remote` reads.
//!
//! A `Remote` evaluates policy itself, from the intentions that match a destination and from the
//! `exported-services` entry. If the host has replaced or wrapped one of those parts, the stored
//! entries are not what the cluster enforces. The server then derives the intentions, or the
//! `exported-services` entry, from that part's values instead.

use std::collections::BTreeMap;

use http::HeaderValue;

use super::{
    intentions::{sorted_by_precedence, to_intention},
    refusal,
};
use crate::{
    consul_api::{headers::DEFAULT_POLICY_HEADER, json::Intention},
    model::{
        Action, ConfigEntry, ConfigKey, Partition, Scope, ServiceKey,
        config::{
            EntryBody,
            exports::{ExportConsumer, ExportedService, ExportedServices, is_exportable},
            mesh::Normalization,
        },
        name::Pattern,
    },
    policy::{
        exports::set::ExportSet,
        intentions::policy::{Policy, source_scopes},
    },
    runtime::{
        error::{Error, Result, error},
        watch::Watch,
    },
    server::node::api::{
        Api,
        blocking::with_index_headers,
        reply::{RenderedResponse, Reply, ResponseVersion},
        request::Params,
    },
};

/// The `version` that marks a response whose default action is `allow`.
///
/// The default action is sent in a header, so a change to it leaves the body the same. Recording
/// the action in `version` makes that change wake a blocking query. It also ensures that the header
/// and the body come from the same policy.
const ALLOWS_BY_DEFAULT: ResponseVersion = ResponseVersion::ChangeCounter(1);

/// Runs a blocking query for the intentions of `destinations`, which are keyed by the names in the
/// request. The response's default action is `allow` only if the policy of every destination allows
/// by default.
pub(super) async fn matching_intentions(
    api: &Api,
    params: &Params,
    destinations: BTreeMap<String, ServiceKey>,
) -> Reply {
    let services: Vec<_> = destinations.values().cloned().collect();
    let open = async {
        let mut policies = Vec::new();
        for service in services {
            policies.push(api.mesh.intentions_part().policy(service).await?);
        }
        let mesh_key = ConfigKey::mesh(api.partition())?;
        let mesh_entry = api.mesh.config_part().entry(mesh_key).await?;
        Ok(Watch::derive(
            (policies, mesh_entry),
            |(policies, mesh_entry)| (policies, mesh_entry.is_some()),
        ))
    };
    let (response, index) =
        refusal::wait_for_index(api, params, open, move |(policies, has_mesh_entry)| {
            let mut matches = BTreeMap::new();
            let mut allows_by_default = true;
            for ((name, destination), policy) in destinations.iter().zip(policies) {
                if !*has_mesh_entry && has_own_normalization(policy) {
                    return unservable_normalization(destination).into();
                }
                allows_by_default &= policy.default_action() == Action::Allow;
                matches.insert(name, intentions_of(policy, destination));
            }
            let mut response = RenderedResponse::json(&matches);
            if allows_by_default {
                response.version = ALLOWS_BY_DEFAULT;
            }
            response
        })
        .await?;
    let default_action = if response.version == ALLOWS_BY_DEFAULT {
        "allow"
    } else {
        "deny"
    };
    let mut response = with_index_headers(response, index);
    let default_action = HeaderValue::from_static(default_action);
    response
        .headers_mut()
        .insert(DEFAULT_POLICY_HEADER, default_action);
    Ok(response)
}

/// Watches an `exported-services` entry that is built from the `Exports` part's value for the
/// request's partition. The watch's value is `None` while nothing is exported.
pub(super) async fn watch_exports_entry(api: &Api) -> Result<Watch<Option<ConfigEntry>>> {
    let partition = api.partition().clone();
    let exports = api.mesh.exports_part().exports(partition.clone()).await?;
    Ok(exports.map(move |exports| {
        // If the entry cannot be built, serve no exports. An error response would leave each
        // `Remote` with its last exports, which may grant more than the host now does.
        exports_entry(exports, &partition).unwrap_or_else(|error| {
            tracing::error!(%error, "cannot serve the host's exports, so serving none");
            None
        })
    }))
}

/// Lists the intentions of `policy` in the order of evaluation, with sameness groups expanded.
///
/// The cluster enforces whichever policy the host returns for `destination`, even one that was
/// compiled for another service. Each intention is therefore readdressed to `destination`.
pub(super) fn intentions_of(policy: &Policy, destination: &ServiceKey) -> Vec<Intention> {
    let mut intentions = Vec::new();
    for (entry, groups) in policy.compiled_from() {
        let key = entry.key();
        let namespace = readdress(&key.namespace, &destination.namespace);
        let name = readdress(&key.name, &destination.name);
        for source in entry.as_intentions().iter().flat_map(|body| &body.sources) {
            for Scope { partition, peer } in source_scopes(source, key, groups) {
                let is_other_partition = peer.is_none() && partition != destination.partition;
                intentions.push(Intention {
                    source_partition: is_other_partition.then_some(partition),
                    source_peer: peer,
                    source_sameness_group: None,
                    destination_namespace: namespace.clone(),
                    destination_name: Some(name.clone()),
                    ..to_intention(entry, source)
                });
            }
        }
    }
    sorted_by_precedence(intentions.into_iter())
}

/// Returns `name` as a pattern, unless `pattern` is the wildcard.
fn readdress<T: Clone>(pattern: &Pattern<T>, name: &T) -> Pattern<T> {
    match pattern {
        Pattern::Any => Pattern::Any,
        Pattern::Exact(_) => Pattern::Exact(name.clone()),
    }
}

pub(super) fn has_own_normalization(policy: &Policy) -> bool {
    *policy != policy.with_normalization(Normalization::default())
}

/// Refuses to serve a policy whose request normalization a `Remote` has no way to learn. The status
/// is 403, because that makes the `Remote` stop admitting callers instead of keeping its last
/// policy.
pub(super) fn unservable_normalization(destination: &ServiceKey) -> Error {
    error!(
        Denied,
        "the host's `Intentions` sets request normalization for {destination}, which other \
         processes read only from the cluster's `Config`; write the mesh entry there"
    )
}

fn exports_entry(exports: &ExportSet, partition: &Partition) -> Result<Option<ConfigEntry>> {
    let mut consumers_by_pattern = BTreeMap::<_, Vec<_>>::new();
    for audience in exports.audiences(partition) {
        let consumer = ExportConsumer {
            peer: audience.peer.clone(),
            partition: audience.peer.is_none().then(|| audience.partition.clone()),
            sameness_group: None,
        };
        for pattern in exports.patterns_exported_to(&audience) {
            let consumers = consumers_by_pattern.entry(pattern.clone()).or_default();
            consumers.push(consumer.clone());
        }
    }
    // An `ExportSet` ignores a name that cannot be exported, but an entry must not contain one.
    let services: Vec<_> = consumers_by_pattern
        .into_iter()
        .filter(|((_, name), _)| name.exact().is_none_or(is_exportable))
        .map(|((namespace, name), consumers)| ExportedService {
            name,
            namespace,
            consumers,
        })
        .collect();
    if services.is_empty() {
        return Ok(None);
    }
    let body = EntryBody::Exports(ExportedServices { services });
    ConfigEntry::new(ConfigKey::exports(partition)?, BTreeMap::new(), body).map(Some)
}
