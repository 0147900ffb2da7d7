//! Implements [`Config`] and [`ConfigWriter`] over the config entry endpoints.

use std::sync::{Arc, Once};

use http::Method;

use super::{
    RemoteBackend, consul::entries, feed::decode, request::ApiRequest, response::ApiResponse,
};
use crate::{
    consul_api::json::{ConfigChangeJson, EntryName},
    feed::{
        items::{Item, Items},
        topic::Topic,
    },
    mesh::monitored::ACCESS_CONTROL_KINDS,
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Datacenter, Partition, ServiceKey,
        config::change::ConfigChange, document::Document,
    },
    parts::config::{Config, ConfigWriter},
    policy::config_snapshot::EntryMap,
    runtime::{
        BoxFuture,
        error::{Result, ResultExt, ensure},
        watch::{ByKey, Watch},
    },
};

impl Config for RemoteBackend {
    fn entries(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> BoxFuture<'_, Result<Watch<Vec<ConfigEntry>>>> {
        Box::pin(async move {
            let entries = self.entry_map(kind, partition).await?;
            Ok(entries.map(|entries| entries.values().cloned().collect()))
        })
    }

    fn entry_map(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> BoxFuture<'_, Result<Watch<EntryMap>>> {
        Box::pin(async move { Ok(self.watch_kind(kind, partition).await?.watch_all()) })
    }

    fn entry(&self, key: ConfigKey) -> BoxFuture<'_, Result<Watch<Option<ConfigEntry>>>> {
        Box::pin(async move {
            let kind = key.kind();
            let partition = key.partition.clone();
            let is_intentions = kind == ConfigKind::ServiceIntentions;
            // A process that watches the whole kind needs no further subscription, and so can read any
            // such entry during an outage.
            if is_intentions || !self.holds(&Topic::Entries(kind, partition.clone())) {
                let datacenter = self.0.datacenter.clone();
                let decode = move |items: &Items| {
                    let item = items.values().next();
                    item.map(|item| decode_entry(kind, item, &datacenter))
                        .transpose()
                };
                if let Some(watch) = self.follow(Topic::Entry(key.clone()), decode).await? {
                    return Ok(watch);
                }
            }
            let listed = self.watch_kind(kind, partition).await?.watch(key.clone());
            // Consul's community edition rejects a request that names a namespace.
            let can_exist = self.0.is_meshpact || key.namespace() == "default";
            if !is_intentions || !can_exist {
                return Ok(listed);
            }
            // The list leaves out an entry that the token may not read. Taking that for a deletion
            // would drop the entry's deny rules, so the entry counts as deleted only once its own
            // route, `/v1/config/<kind>/<name>`, returns 404. Other changes still come from the
            // list, so that a write of several entries is never seen half applied.
            let own_route = self.watch_intentions_entry(&key).await?;
            let mut last = Option::clone(&own_route.get());
            Ok(listed.combine(&own_route, move |listed, on_own_route| {
                if listed.is_some() || on_own_route.is_none() {
                    last.clone_from(listed);
                }
                last.clone()
            }))
        })
    }

    fn routed_from(
        &self,
        service: ServiceKey,
    ) -> BoxFuture<'_, Result<Option<Watch<Vec<ServiceKey>>>>> {
        let mut decode = decode::services(service.scope());
        let list = move |items: &_| Ok(decode(items)?.keys().cloned().collect());
        Box::pin(self.follow(Topic::RoutedFrom(service), list))
    }

    fn partitions(&self) -> BoxFuture<'_, Result<Option<Watch<Vec<Partition>>>>> {
        Box::pin(async {
            if !self.0.is_meshpact {
                return Ok(None);
            }
            let partitions = match self.follow(Topic::Partitions, decode::partitions).await? {
                Some(watch) => watch,
                None => {
                    let request = ApiRequest::get("/v1/meshpact/partitions");
                    self.watch(request, ApiResponse::read).await?
                }
            };
            // The value is `None` if the server's `Config` cannot list partitions.
            Ok(partitions
                .get()
                .is_some()
                .then(|| partitions.map(|list| list.clone().unwrap_or_default())))
        })
    }

    fn writer(&self) -> Option<&dyn ConfigWriter> {
        Some(self)
    }
}

impl ConfigWriter for RemoteBackend {
    fn write(&self, mut changes: Vec<ConfigChange>) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            if self.0.is_meshpact {
                let changes: Vec<ConfigChangeJson> =
                    changes.into_iter().map(ConfigChangeJson::from).collect();
                return self
                    .write(ApiRequest::new(Method::POST, "/v1/meshpact/config").json(&changes)?)
                    .await
                    .map(drop);
            }
            // Consul accepts only one change in each request, so the changes must be ordered by
            // kind. An entry is written before the entries that depend on it, and deleted after
            // them.
            changes.sort_by_key(|change| {
                let rank = ConfigKind::ALL
                    .iter()
                    .position(|kind| *kind == change.key.kind())
                    .unwrap_or_default();
                if change.entry.is_some() {
                    rank
                } else {
                    usize::MAX - rank
                }
            });
            for (written, change) in changes.iter().enumerate() {
                let mut outcome = self.write_one(change).await.context(&change.key);
                if written > 0 {
                    outcome = outcome.context(format_args!(
                        "failed after {written} changes had been applied"
                    ));
                }
                outcome?;
            }
            Ok(())
        })
    }
}

impl RemoteBackend {
    /// Watches all entries of `kind`, in a form in which single entries can be watched too.
    async fn watch_kind(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> Result<Arc<ByKey<ConfigKey, ConfigEntry>>> {
        let datacenter = self.0.datacenter.clone();
        let decode = decode::map(move |_, item| {
            let entry = decode_entry(kind, item, &datacenter)?;
            Ok(Some((entry.key().clone(), entry)))
        });
        let followed = self.follow(Topic::Entries(kind, partition.clone()), decode);
        let list = (kind, partition.clone());
        let entries = match (followed.await?, self.0.entry_maps.get(&list)) {
            (_, Some(shared)) => return Ok(shared),
            (Some(entries), None) => entries,
            (None, None) => {
                let entries = self.poll_kind(kind, &partition).await?;
                entries.to_map(|entry| (entry.key().clone(), entry.clone()))
            }
        };
        Ok(self
            .0
            .entry_maps
            .get_or_create(list, || ByKey::new(entries)))
    }

    async fn poll_kind(
        &self,
        kind: ConfigKind,
        partition: &Partition,
    ) -> Result<Watch<Vec<ConfigEntry>>> {
        if kind == ConfigKind::GatewayNetworks && !self.0.is_meshpact {
            return Ok(Watch::fixed(Vec::new()));
        }
        let mut request = ApiRequest::get("/v1/config")
            .segment(&kind.to_string())
            .partition(partition);
        if self.0.is_meshpact {
            request = request.param("ns", "*");
        }
        if ACCESS_CONTROL_KINDS.contains(&kind) {
            request = request.for_access_control();
        }
        let datacenter = self.0.datacenter.clone();
        let warning = Once::new();
        let parse = move |response: ApiResponse| {
            if response.is_unknown_kind() {
                return Ok(Vec::new());
            }
            if response.is_filtered() {
                warning.call_once(|| warn_of_filtered_entries(kind));
            }
            let document = response.document()?;
            let read = |entry: &Document| entries::read_or_skip(kind, entry.clone(), &datacenter);
            Ok(document.items().iter().filter_map(read).collect())
        };
        self.watch(request, parse).await
    }

    /// Watches a `service-intentions` entry on its own route. Unlike the list, that route responds
    /// with 403 if the token may not read the entry, whether or not the entry exists.
    async fn watch_intentions_entry(&self, key: &ConfigKey) -> Result<Watch<Option<ConfigEntry>>> {
        let request = entry_request(ApiRequest::get("/v1/config"), key)
            .partition(&key.partition)
            .for_access_control();
        let datacenter = self.0.datacenter.clone();
        let parse = move |response: ApiResponse| {
            if response.is_unknown_kind() {
                return Ok(None);
            }
            let read = |found: ApiResponse| {
                entries::read(
                    ConfigKind::ServiceIntentions,
                    found.document()?,
                    &datacenter,
                )
            };
            response.optional()?.map(read).transpose()
        };
        self.watch_with_wait(request, self.intentions_wait(), move |response| {
            std::future::ready(parse(response))
        })
        .await
    }

    /// Sends one change to Consul.
    async fn write_one(&self, change: &ConfigChange) -> Result<()> {
        let ConfigChange {
            key,
            entry,
            if_index,
        } = change;
        let request = match entry {
            Some(entry) => ApiRequest::put("/v1/config").json(entry)?,
            None => entry_request(ApiRequest::new(Method::DELETE, "/v1/config"), key),
        };
        let mut request = request.partition(&key.partition);
        if let Some(index) = if_index {
            request = request.param("cas", index);
        }
        let response = self.send_write(request).await?;
        let advice = match key.kind() {
            ConfigKind::ServiceIntentions => {
                "; use `consul intention create`, or Consul 1.9 or later"
            }
            _ => "",
        };
        ensure!(
            !response.is_unknown_kind(),
            Unsupported,
            "this version of Consul does not support that kind of entry{advice}"
        );
        let response = response.error_for_status()?;
        // Consul responds to a failed compare-and-swap with a success status and the body `false`.
        ensure!(
            response.text().trim() != "false",
            Conflict,
            "it has been changed meanwhile"
        );
        Ok(())
    }
}

impl From<ConfigChange> for ConfigChangeJson {
    fn from(change: ConfigChange) -> Self {
        let ConfigChange {
            key,
            entry,
            if_index,
        } = change;
        let name = EntryName {
            kind: key.kind(),
            name: key.name().into(),
            namespace: key.namespace,
            partition: key.partition,
        };
        Self {
            delete: entry.is_none().then_some(name),
            write: entry,
            if_index,
        }
    }
}

/// Adds the kind, name and namespace of `key` to `request`.
fn entry_request(request: ApiRequest, key: &ConfigKey) -> ApiRequest {
    let request = request.segment(&key.kind().to_string()).segment(key.name());
    if key.namespace() == "default" {
        request
    } else {
        request.param("ns", key.namespace())
    }
}

fn decode_entry(kind: ConfigKind, item: &Item, datacenter: &Datacenter) -> Result<ConfigEntry> {
    entries::read(
        kind,
        Document::from_json(item.json().as_bytes())?,
        datacenter,
    )
}

/// Warns that Consul has left entries of `kind` out of a list, and names the permission that they need.
fn warn_of_filtered_entries(kind: ConfigKind) {
    match kind {
        ConfigKind::ExportedServices => tracing::warn!(
            "no caller from a peer will be accepted, because the ACL token lacks mesh:read"
        ),
        ConfigKind::SamenessGroup => {
            tracing::warn!("sameness groups have no effect, because the ACL token lacks mesh:read")
        }
        // A workload reads its own intentions from another route, which refuses instead of filtering.
        ConfigKind::ServiceIntentions => {}
        _ => tracing::warn!(
            "some {kind} entries have no effect, because the ACL token lacks service:read on their \
             services"
        ),
    }
}
