//! A server's [`FeedSource`]: opens each topic on the cluster's parts, and says who may subscribe to it.
//!
//! A topic shows the same data as the corresponding HTTP route, under the same rules. `catalog` and
//! `peerings` build the two topics that combine several collections.

mod catalog;
mod peerings;

use std::sync::Arc;

use super::{
    ServerApi, certificates, config, host_policy, intentions::expand_sameness_groups,
    refusal::refusal,
};
use crate::{
    consul_api::json::Intention,
    feed::topic::{DEFAULT_ACTION, IntentionReach, LISTABLE, Topic},
    mesh::configured::with_used_groups,
    model::{Action, ConfigKey, ConfigKind, Namespace, Partition, Scope, ServiceKey, ServiceName},
    policy::intentions::policy::intention_keys_for,
    runtime::{
        BoxFuture,
        error::{Error, Result},
        persistent_map::Projection,
        secret::Secret,
        watch::Watch,
    },
    server::{
        control::role::{ControlPlane, services_exported_to_guest},
        node::{
            api::feed::{
                ChannelKey, FeedSource, OpenRequest,
                content::{self, Content, SharedItem, Subject, Viewer, each_of},
                hub::Origin,
            },
            api::{Api, index::Moment},
            auth::{
                authorizer::AclObject,
                resolved_token::ResolvedToken,
                rules::{Level::Read, Resource},
            },
        },
    },
};

pub(crate) struct ServerFeed(pub(crate) Arc<ControlPlane>);

impl FeedSource for ServerFeed {
    fn read_consistent(&self, api: &Api, read: &mut dyn FnMut(u64)) {
        let index = |store_index| api.index_source.index_at(Moment::now(store_index));
        let replica = &api.catalog.replica;
        replica.read_consistent(|store_index| read(index(store_index)));
    }

    fn catch_up(&self) -> BoxFuture<'_, Result<bool>> {
        Box::pin(async { self.0.cluster.stored.replica.sync().await.map(|()| true) })
    }

    fn interrupted(&self) -> BoxFuture<'_, Error> {
        Box::pin(self.0.cluster.stored.replica.wait_until_cut_off())
    }

    fn default_token(&self) -> Option<Secret> {
        None
    }

    fn viewer<'a>(
        &'a self,
        api: &'a Api,
        token: Option<&'a Secret>,
        partition: &'a Partition,
    ) -> BoxFuture<'a, Result<Watch<Result<Viewer>>>> {
        Box::pin(async move {
            let viewer = self.watch_token(token);
            let Ok(current) = &*viewer.get() else {
                return Ok(viewer);
            };
            // Whether the token is a guest can change with its rules, but its own partition cannot.
            let Some(home) = current.authorizer.foreign_partition(partition) else {
                return Ok(viewer);
            };
            let api = api.in_partition(partition);
            let exported = services_exported_to_guest(&api, home).await?;
            let groups = api.mesh.config().list(ConfigKind::SamenessGroup).await?;
            let partition = partition.clone();
            Ok(Watch::derive(
                (viewer, exported, groups),
                move |(viewer, exported, groups)| {
                    let mut viewer = Result::clone(&viewer)?;
                    if viewer.authorizer.guest_partition(&partition).is_some() {
                        viewer.authorizer = viewer.authorizer.with_exported_services(exported);
                        viewer.groups = Vec::clone(&groups);
                    }
                    Ok(viewer)
                },
            ))
        })
    }

    fn authorize(&self, topic: &Topic, Viewer { authorizer, .. }: &Viewer) -> Result<()> {
        match topic {
            // Intentions are refused rather than filtered, because a proxy that missed a deny would let
            // the caller in.
            Topic::Intentions(destination, _) => {
                let key = ConfigKey::for_service(ConfigKind::ServiceIntentions, destination);
                authorizer.require(Read, AclObject::config_entry(&key))
            }
            Topic::Entry(key) if key.kind() == ConfigKind::ServiceIntentions => {
                authorizer.require_entry_read(key)
            }
            Topic::Bundles(partition) => authorizer.require_bundles_read(partition),
            Topic::Peerings(partition) | Topic::StreamRoutes(partition) => {
                authorizer.require(Read, Resource::Peering.in_partition(partition))
            }
            // Opening the catalog of a host program is costly, so it takes some permission.
            Topic::Catalog(partition)
                if !authorizer.can_see_any_of(&Scope::new(partition.clone(), None)) =>
            {
                authorizer.require_any(Read, Resource::Service.in_partition(partition))
            }
            _ => Ok(()),
        }
    }

    fn channel<'a>(&'a self, api: &'a Api, topic: &'a Topic) -> BoxFuture<'a, ChannelKey> {
        Box::pin(async move {
            let mut topic = topic.clone();
            match &mut topic {
                Topic::Intentions(..) if self.0.cluster.customized.intentions => {}
                // The wildcard entries are the same for every destination that they cover.
                Topic::Intentions(destination, reach) if *reach != IntentionReach::Service => {
                    destination.name = ServiceName::placeholder("any");
                    if *reach == IntentionReach::Partition {
                        destination.namespace = Namespace::default();
                    }
                }
                // Listing the peerings brings their timestamps up to date, which a message does not.
                Topic::Peerings(partition) => {
                    _ = api.mesh.peerings_part().list(partition.clone()).await;
                }
                _ => {}
            }
            ChannelKey {
                is_per_token: topic == Topic::Permissions,
                topic,
            }
        })
    }

    fn open<'a>(&'a self, request: OpenRequest<'a>) -> BoxFuture<'a, Result<Origin<Content>>> {
        Box::pin(async move {
            let partition = request.topic.partition().unwrap_or(request.api.partition());
            let api = ServerApi {
                api: request.api.in_partition(partition),
                server: self.0.clone(),
            };
            self.open_topic(&api, request.topic.clone(), request.token)
                .await
        })
    }
}

impl ServerFeed {
    /// Watches the permissions of `token`, or for `None` of this server's default token.
    fn watch_token(&self, token: Option<&Secret>) -> Watch<Result<Viewer>> {
        let server = self.0.clone();
        let token = token.cloned();
        self.watch_acls(token.as_ref()).map(move |_| {
            let default = || server.acls.as_ref()?.node_tokens().default;
            let (authorizer, expires) =
                server.resolve_token(token.clone().or_else(default).as_ref())?;
            Ok(Viewer {
                authorizer,
                expires,
                groups: Vec::new(),
            })
        })
    }

    fn watch_acls(&self, token: Option<&Secret>) -> Watch<u64> {
        let acls = self.0.acls.as_ref();
        acls.map_or_else(|| Watch::fixed(0), |acls| acls.watch(token))
    }

    async fn open_topic(
        &self,
        api: &ServerApi,
        topic: Topic,
        token: Option<&Secret>,
    ) -> Result<Origin<Content>> {
        let mesh = &api.mesh;
        let catalog = mesh.catalog_part();
        let controls_access = topic.controls_access();
        Ok(match topic {
            Topic::Instances(service) => content::instances(catalog.instances(service).await?),
            Topic::MeshInstances(service) => {
                content::instances(catalog.mesh_instances(service).await?)
            }
            Topic::Services(scope) => {
                let mut items = Projection::default();
                Origin::new(catalog.service_set(scope).await?, move |services| {
                    items.update(services, |service, ()| {
                        Ok(Some(SharedItem::service(service)))
                    })
                })
            }
            Topic::Catalog(_) => catalog::open(api).await?,
            Topic::NodeService(partition, namespace, id) => {
                content::node_service(api, &partition, &namespace, &id)
            }
            Topic::Entries(kind, _) => {
                let mut items = Projection::default();
                origin(
                    controls_access,
                    config::watch_entry_map(api, kind).await?,
                    move |entries| {
                        items.update(entries, |_, entry| Ok(Some(SharedItem::entry(entry))))
                    },
                )
            }
            Topic::Entry(key) => origin(
                controls_access,
                config::watch_entry(api, key).await?,
                |entry| Ok(entry.iter().map(SharedItem::entry).collect()),
            ),
            Topic::RoutedFrom(service) => Origin::new(
                mesh.effective_exports().routed_from(&service).await?,
                each_of(|service| Some(SharedItem::service(service))),
            ),
            Topic::Partitions => match mesh.config_part().partitions().await? {
                Some(partitions) => Origin::new(partitions, |partitions| {
                    let item = |partition: &Partition| {
                        Ok((
                            partition.as_str().into(),
                            Subject::Partition(partition.clone()).into(),
                        ))
                    };
                    partitions
                        .iter()
                        .map(item)
                        .chain([SharedItem::open(LISTABLE, &true)])
                        .collect()
                }),
                None => Origin::new(Watch::fixed(()), |_| Ok(Content::default())),
            },
            Topic::Intentions(destination, reach) if self.0.cluster.customized.intentions => {
                host_intentions(api, destination, reach).await?
            }
            Topic::Intentions(destination, reach) => intentions(api, &destination, reach).await?,
            Topic::Roots => origin(true, mesh.identity().roots().await?, |roots| {
                content::whole(&certificates::roots_json(roots)?)
            }),
            Topic::Bundles(_) => {
                let item = |peer: &_| {
                    let bundle = certificates::bundle_json(peer);
                    SharedItem::open(bundle.peer_name.as_str(), &bundle).ok()
                };
                origin(true, mesh.peerings().bundles().await?, each_of(item))
            }
            Topic::Peerings(_) => peerings::open(mesh.peerings().list().await?),
            Topic::StreamRoutes(partition) => {
                let routes = match mesh.streams_part() {
                    Some(streams) => streams.routes(partition).await?,
                    None => Watch::fixed(Vec::new()),
                };
                Origin::new(routes, content::whole)
            }
            Topic::Permissions => Origin::new(self.watch_token(token), |viewer| {
                let viewer = Result::clone(viewer)?;
                content::whole(&ResolvedToken::new(&viewer.authorizer, viewer.expires))
            }),
            Topic::DnsPermissions => {
                let server = self.0.clone();
                let permissions = self.watch_acls(None).map(move |_| {
                    let token = server
                        .acls
                        .as_ref()
                        .and_then(|acls| acls.cluster_dns_token());
                    let (authorizer, expires) = server.resolve_token(token.as_ref())?;
                    Ok(ResolvedToken::new(&authorizer, expires))
                });
                Origin::new(permissions, |token| {
                    content::whole(&Result::<_>::clone(token)?)
                })
            }
        })
    }
}

/// Returns an origin that, if it `controls_access`, fails while the backend of `watch` refuses this
/// server.
fn origin<V: Send + Sync + 'static>(
    controls_access: bool,
    watch: Watch<V>,
    convert: impl FnMut(&Arc<V>) -> Result<Content> + Send + 'static,
) -> Origin<Content> {
    if controls_access {
        Origin::unless_refused(watch, refusal, convert)
    } else {
        Origin::new(watch, convert)
    }
}

/// Opens the intentions in the one entry that applies to `destination` with this `reach`.
async fn intentions(
    api: &Api,
    destination: &ServiceKey,
    reach: IntentionReach,
) -> Result<Origin<Content>> {
    let [service, namespace, partition] = intention_keys_for(destination);
    let key = match reach {
        IntentionReach::Service => service,
        IntentionReach::Namespace => namespace,
        IntentionReach::Partition => partition,
    };
    let entry = api.mesh.config().get(key).await?;
    let groups = api.mesh.config_part();
    let groups = groups.entry_map(ConfigKind::SamenessGroup, api.partition().clone());
    let inputs = with_used_groups(&entry, &groups.await?);
    let default = api.mesh.default_policy();
    Ok(origin(true, inputs, move |inputs| {
        let (entry, groups) = &**inputs;
        let intentions = entry
            .iter()
            .flat_map(|entry| expand_sameness_groups(entry, groups));
        intention_items(intentions.collect(), default)
    }))
}

/// Opens the intentions of a host program's own part. That part gives a destination's policy as a
/// whole, so the topic with the narrowest reach carries all of it.
async fn host_intentions(
    api: &Api,
    destination: ServiceKey,
    reach: IntentionReach,
) -> Result<Origin<Content>> {
    if reach != IntentionReach::Service {
        return Ok(Origin::new(Watch::fixed(()), |_| Ok(Content::default())));
    }
    let policy = api
        .mesh
        .intentions_part()
        .policy(destination.clone())
        .await?;
    let mesh_entry = api
        .mesh
        .config()
        .get(ConfigKey::mesh(api.partition())?)
        .await?;
    let inputs = policy.combine(&mesh_entry, |policy, entry| {
        (policy.clone(), entry.is_some())
    });
    Ok(origin(true, inputs, move |inputs| {
        let (policy, has_mesh_entry) = &**inputs;
        if !has_mesh_entry && host_policy::has_own_normalization(policy) {
            return Err(host_policy::unservable_normalization(&destination));
        }
        intention_items(
            host_policy::intentions_of(policy, &destination),
            policy.default_action(),
        )
    }))
}

/// Makes an item of each intention. If sameness groups give several intentions the same source and
/// destination, the first one counts.
fn intention_items(intentions: Vec<Intention>, default: Action) -> Result<Content> {
    let item = |mut intention: Intention| {
        // These change with every write of the entry, and do not affect access.
        intention.create_index = 0;
        intention.modify_index = 0;
        let key = serde_json::json!([
            intention.destination_namespace,
            intention.destination_name,
            intention.source_peer,
            intention.source_partition,
            intention.source_namespace,
            intention.source_name,
        ]);
        SharedItem::open(key.to_string(), &intention)
    };
    let items = intentions.into_iter().rev().map(item);
    items
        .chain([SharedItem::open(DEFAULT_ACTION, &default)])
        .collect()
}
