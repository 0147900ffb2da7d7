//! [`Remote`]: the backend that implements the traits in [`parts`](crate::parts) over Consul's HTTP
//! API. The other end can be a meshpact server or a Consul agent.
//!
//! - [`builder`] holds the settings and connects.
//! - [`client`] sends an [`ApiRequest`] to one of the servers, and returns an [`ApiResponse`].
//!   [`login`] gets the client's token in exchange for a JWT, and renews it.
//! - [`feed`] is the stream from a meshpact server, and [`follow`] turns its topics into watches.
//!   [`poll`] does the same with blocking queries, within the [`query_budget`].
//! - [`consul`] adapts what only a Consul can hold, and finds out what it does not report directly.
//! - [`catalog`], [`registry`], [`config`], [`identity`], [`intentions`], [`peerings`] and
//!   [`traffic`] implement the traits.
//! - [`acl`], [`kv`], [`operator`] and [`snapshots`] are handles for the APIs that a server has but an in-process
//!   `Cluster` lacks.

pub mod acl;
pub(crate) mod builder;
mod catalog;
pub(crate) mod client;
mod config;
mod consul;
pub(crate) mod feed;
mod follow;
mod identity;
mod intentions;
pub(crate) mod kv;
mod login;
pub(crate) mod nodes;
pub(crate) mod operator;
mod peerings;
mod poll;
mod query_budget;
mod registry;
pub(crate) mod request;
pub(crate) mod response;
pub(crate) mod snapshots;
mod traffic;

use std::{
    fmt,
    ops::Deref,
    sync::{Arc, atomic::AtomicBool},
};

use self::{
    builder::RemoteBuilder,
    client::Client,
    feed::{Feed, decode},
    follow::FollowedTopics,
    kv::KvHandle,
    nodes::NodesHandle,
    operator::OperatorHandle,
    poll::SharedQueries,
    query_budget::QueryBudget,
    registry::{Heartbeats, Tenancy},
    request::ApiRequest,
    response::ApiResponse,
    snapshots::SnapshotsHandle,
};
use crate::{
    consul_api::json,
    feed::topic::Topic,
    mesh::Mesh,
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Datacenter, Namespace, Partition, Service,
        ServiceDefinition, ServiceKey,
    },
    policy::intentions::policy::Policy,
    runtime::{
        error::{ErrorKind, Quoted, Result, ResultExt, ensure, error},
        lifecycle::Lifecycle,
        watch::{ByKey, Watch},
        weak_cache::WeakCache,
    },
};

/// A mesh whose control plane is a meshpact server or a Consul agent. Like a
/// [`Cluster`](crate::Cluster), it dereferences to a [`Mesh`]. Clones are cheap.
///
/// Watches are updated through one stream from a meshpact server, and through blocking queries
/// from Consul. While the server is unreachable they keep their
/// last value, and intentions are evaluated in this process, so traffic keeps flowing. If the
/// server refuses the ACL token, however, the workloads become
/// [unready](crate::Workload::readiness), and after 10 s they reject all callers.
///
/// To replace or wrap some of its parts, use [`Mesh::to_builder`].
///
/// ```no_run
/// # async fn run(router: axum::Router) -> meshpact::Result<()> {
/// let mesh = meshpact::Remote::from_env().await?;
/// let api = mesh.workload("api").await?;
/// tokio::spawn(api.listen("127.0.0.1:0").await?.serve_http(router));
/// let db = api.connect("db").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Remote {
    mesh: Mesh,
    backend: RemoteBackend,
    /// The TLS files of the HTTP client, kept so that their expiry can be reported.
    pub(crate) tls_files: crate::tls::client_files::ClientTls,
}

/// Implements every trait in [`parts`](crate::parts) that a [`Remote`] needs.
#[derive(Clone)]
struct RemoteBackend(Arc<RemoteInner>);

struct RemoteInner {
    client: Arc<Client>,
    /// Whether the server is meshpact rather than Consul, and so has the routes under
    /// `/v1/meshpact/`.
    is_meshpact: bool,
    /// Whether something else, such as a controller, lists this process's listeners.
    is_catalog_read_only: bool,
    /// Whether Consul's default intention policy was `allow` when it was last probed.
    default_allows: AtomicBool,
    topics: FollowedTopics,
    /// The policies that are being watched through the feed, by destination.
    policies: WeakCache<ServiceKey, Watch<Policy>>,
    /// The kinds of config entry that are being watched as a whole.
    entry_maps: WeakCache<(ConfigKind, Partition), ByKey<ConfigKey, ConfigEntry>>,
    datacenter: Datacenter,
    budget: QueryBudget,
    queries: SharedQueries,
    heartbeats: Heartbeats,
    lifecycle: Lifecycle,
}

impl Remote {
    /// Returns a builder with the default settings: the address is `127.0.0.1:8500`, and no
    /// environment variable is read.
    pub fn builder() -> RemoteBuilder {
        RemoteBuilder::default()
    }

    /// Connects with the settings in the environment variables that [`RemoteBuilder::env`] lists.
    ///
    /// # Errors
    ///
    /// Fails as [`RemoteBuilder::connect`] does.
    pub async fn from_env() -> Result<Self> {
        Self::builder().env().connect().await
    }

    /// Returns the handle for the key-value store.
    pub fn kv(&self) -> KvHandle {
        KvHandle(self.clone())
    }

    /// Returns the handle that saves and restores snapshots of the whole cluster.
    pub fn snapshots(&self) -> SnapshotsHandle {
        SnapshotsHandle::new(self.clone())
    }

    /// Returns the handle for the cluster's members, and for the server or agent that this `Remote`
    /// is connected to.
    pub fn operator(&self) -> OperatorHandle {
        OperatorHandle(self.clone())
    }

    /// Returns the handle that registers instances on nodes that run no agent.
    pub fn nodes(&self) -> NodesHandle {
        NodesHandle(self.clone())
    }

    /// Returns the handle for ACL policies, roles and tokens.
    pub fn acl(&self) -> acl::AclHandle {
        acl::AclHandle(self.clone())
    }

    /// Registers a service with the agent or server that this `Remote` is connected to, which then
    /// runs the service's checks. Checks that an earlier registration had and this one lacks are
    /// removed.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the agent rejects the definition, `Denied` if the ACL token lacks
    /// the permission, and `Unavailable` or `TimedOut` if no server responds.
    pub async fn register_service(&self, service: &ServiceDefinition) -> Result<()> {
        self.backend
            .register_definition(
                &service
                    .clone()
                    .with_default_partition(self.partition_name()),
            )
            .await
    }

    /// Deregisters a service in the default namespace, and its sidecar, from the agent.
    ///
    /// # Errors
    ///
    /// Fails with `NotFound` if the agent has no service with this ID, `Denied` if the ACL token
    /// lacks the permission, and `Unavailable` or `TimedOut` if no server responds.
    pub async fn deregister_service(&self, id: &str) -> Result<()> {
        check_registered(&self.agent_services().await?, id)?;
        let tenancy = Tenancy {
            partition: self.partition_name().clone(),
            namespace: Namespace::default(),
        };
        self.backend.deregister_id(&tenancy, id).await
    }

    /// Watches the registration of the sidecar proxy for the service with this `id`. If the
    /// registration has no address, the agent's address is filled in.
    ///
    /// # Errors
    ///
    /// Fails with `NotFound` if the service is not registered or has no sidecar, `Conflict` if it
    /// has several, `Denied` if the ACL token lacks the permission, and `Unavailable` or `TimedOut`
    /// if no server responds.
    pub async fn sidecar_for(&self, id: &str) -> Result<Watch<Option<Service>>> {
        let services = self.agent_services().await?;
        let mut proxies = services.iter().filter(|service| {
            service
                .proxy
                .as_ref()
                .is_some_and(|proxy| proxy.destination_service_id == id)
        });
        let Some(proxy) = proxies.next() else {
            check_registered(&services, id)?;
            return Err(error!(
                NotFound,
                "the service {} has no sidecar; register it with connect {{ sidecar_service {{}} }}",
                Quoted(id)
            ));
        };
        ensure!(
            proxies.next().is_none(),
            Conflict,
            "more than one proxy is registered for {}",
            Quoted(id)
        );
        // A failure here is reported only if the registration turns out to have no address.
        let agent_address = self
            .node_address_of(proxy)
            .await
            .context("the proxy is registered without an address, so it needs the agent's");
        let with_address = move |mut service: Option<Service>| {
            if let Some(service) = service.as_mut().filter(|it| it.address.is_empty()) {
                service.address = agent_address.clone()?;
            }
            Ok(service)
        };
        let partition = self.partition_name();
        let topic =
            Topic::NodeService(partition.clone(), proxy.namespace.clone(), proxy.id.clone());
        let complete = with_address.clone();
        let decode = move |items: &_| complete(decode::optional(items)?);
        if let Some(watch) = self.backend.follow(topic, decode).await? {
            return Ok(watch);
        }
        let request = ApiRequest::get("/v1/agent/service")
            .segment(&proxy.id)
            .namespace(&proxy.namespace)
            .partition(partition);
        let datacenter = self.datacenter().clone();
        let parse = move |response: ApiResponse| {
            let read =
                |found: ApiResponse| consul::services::read_sidecar(found.document()?, &datacenter);
            with_address(response.optional()?.map(read).transpose()?)
        };
        self.backend.watch(request, parse).await
    }

    pub(crate) fn feed(&self) -> &Arc<Feed> {
        &self.backend.0.topics.feed
    }

    pub(crate) fn client(&self) -> &Client {
        &self.backend.0.client
    }

    /// Returns the address of the node on which `service` is registered.
    ///
    /// If the token may not ask the agent, this method looks in the catalog instead, which works if
    /// exactly one instance has the service's ID.
    async fn node_address_of(&self, service: &Service) -> Result<String> {
        let denied_error = match self.backend.agent_address(self.partition_name()).await {
            Err(error) if error.kind() == ErrorKind::Denied => error,
            outcome => return outcome,
        };
        let instances = self.catalog_part().instances(service.key()).await?.get();
        let mut instances_with_id = instances
            .iter()
            .filter(|instance| instance.service.id == service.id);
        instances_with_id
            .next()
            .filter(|_| instances_with_id.next().is_none())
            .map(|instance| instance.node.address.clone())
            .ok_or(denied_error)
    }

    async fn agent_services(&self) -> Result<Vec<Service>> {
        let request = ApiRequest::get("/v1/agent/services").partition(self.partition_name());
        Ok(self
            .backend
            .0
            .client
            .read(&request)
            .await?
            .document()?
            .values()
            .filter_map(consul::services::read_service)
            .collect())
    }
}

impl RemoteBackend {
    async fn agent_address(&self, partition: &Partition) -> Result<String> {
        // A service identity may use this route, but may not read `/v1/agent/self`. Consul and
        // earlier releases lack the route.
        let request = ApiRequest::get("/v1/meshpact/address").partition(partition);
        if self.0.is_meshpact
            && let Ok(address) = self.0.client.read(&request).await?.decode()
        {
            return Ok(address);
        }
        let agent = self
            .0
            .client
            .read(&ApiRequest::get("/v1/agent/self"))
            .await?
            .document()?;
        let address = agent
            .get("Member")
            .and_then(|member| json::read_or_skip(member.get("Addr")?));
        address.ok_or_else(|| error!(Invalid, "the agent does not report its address"))
    }

    /// Like [`send_write`](Self::send_write), but fails unless the response has a success status.
    async fn write(&self, request: ApiRequest) -> Result<ApiResponse> {
        self.send_write(request).await?.error_for_status()
    }

    /// Sends a write. The first value of a watch that is opened afterwards reflects the write.
    async fn send_write(&self, request: ApiRequest) -> Result<ApiResponse> {
        let response = self.0.client.send(&request).await;
        self.note_write();
        response
    }

    fn note_write(&self) {
        self.0.queries.stop_sharing(|_| true);
        self.0.topics.feed.note_write();
        self.0.entry_maps.clear();
        self.0.policies.clear();
    }

    /// Like [`note_write`](Self::note_write), for a write that can change only the catalog.
    fn note_catalog_write(&self) {
        let unaffected = [
            "/v1/config/",
            "/v1/connect/",
            "/v1/agent/connect/",
            "/v1/peerings",
        ];
        let is_affected = |url: &str| !unaffected.iter().any(|prefix| url.starts_with(prefix));
        self.0.queries.stop_sharing(is_affected);
        self.0.topics.feed.note_write();
    }
}

/// Fails with `NotFound` unless one of `services` has the ID `id`. If `id` is a service's name
/// instead, the error gives that service's ID.
fn check_registered(services: &[Service], id: &str) -> Result<()> {
    if services.iter().any(|service| service.id == id) {
        return Ok(());
    }
    let hint = match services.iter().find(|service| service.name == id) {
        Some(service) => format!(
            "the service of that name has the ID {}",
            Quoted(&service.id)
        ),
        None => "it is not registered, or not for this token and partition".into(),
    };
    Err(error!(
        NotFound,
        "the agent has no service with the ID {}; {hint}",
        Quoted(id)
    ))
}

impl Deref for Remote {
    type Target = Mesh;

    fn deref(&self) -> &Mesh {
        &self.mesh
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote")
            .field("datacenter", self.datacenter())
            .finish_non_exhaustive()
    }
}
