//! The traits over Consul's HTTP API, whether a meshpact server or a Consul agent answers it.

pub mod acl;
pub(crate) mod builder;
pub(crate) mod call;
mod catalog;
pub(crate) mod client;
mod config;
mod identity;
mod intentions;
pub(crate) mod kv;
mod peerings;
mod poll;
mod registry;
pub(crate) mod reply;
pub(crate) mod snapshots;
mod traffic;

use std::{
    fmt,
    ops::Deref,
    sync::{Arc, atomic::AtomicBool},
};

use self::{
    builder::RemoteBuilder,
    call::ApiRequest,
    client::Client,
    kv::KvHandle,
    poll::SharedQueries,
    registry::{Heartbeats, Tenancy},
    reply::ApiResponse,
    snapshots::SnapshotsHandle,
};
use crate::{
    consul_api::json,
    mesh::{Mesh, refusals::Refusals},
    model::{Namespace, Service, ServiceDefinition},
    runtime::{
        error::{ErrorKind, Quoted, Result, ResultExt, ensure, error},
        lifecycle::Lifecycle,
        watch::Watch,
    },
};

/// A mesh that runs elsewhere: on a meshpact server, or on a Consul agent. It dereferences to the
/// [`Mesh`] through which it is used, as a [`Cluster`](crate::Cluster) does.
///
/// Reads follow the server by blocking queries. While it is away they keep their last value, and
/// intentions are decided here, so traffic goes on. If the server refuses the token instead, its workloads turn
/// [unready](crate::Workload::readiness), and 10 s later admit nobody. Clones are cheap.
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
    pub(crate) tls_files: crate::tls::client_files::ClientTls,
}

/// What implements the traits.
#[derive(Clone)]
struct RemoteBackend(Arc<RemoteInner>);

struct RemoteInner {
    client: Client,
    /// Whether the server has the routes under `/v1/meshpact/`.
    is_meshpact: bool,
    /// What Consul last showed of its default intention policy.
    default_allows: AtomicBool,
    queries: SharedQueries,
    heartbeats: Heartbeats,
    refusals: Refusals,
    lifecycle: Lifecycle,
}

impl Remote {
    /// Settings, which start from `127.0.0.1:8500` and read no environment.
    pub fn builder() -> RemoteBuilder {
        RemoteBuilder::default()
    }

    /// Connects as [`RemoteBuilder::env`] says.
    pub async fn from_env() -> Result<Self> {
        Self::builder().env().connect().await
    }

    /// The key-value store.
    pub fn kv(&self) -> KvHandle {
        KvHandle(self.clone())
    }

    /// Backups of the whole cluster.
    pub fn snapshots(&self) -> SnapshotsHandle {
        SnapshotsHandle::new(self.clone())
    }

    /// The policies, roles and tokens.
    pub fn acl(&self) -> acl::AclHandle {
        acl::AclHandle(self.clone())
    }

    /// Registers a service with the agent, which then runs its checks. Checks that an earlier
    /// registration had and this one lacks are removed.
    pub async fn register_service(&self, service: &ServiceDefinition) -> Result<()> {
        self.backend
            .register_definition(&service.clone().or_in_partition(self.partition_name()))
            .await
    }

    /// Removes a service of the default namespace from the agent, with its sidecar. Fails if there is none.
    pub async fn deregister_service(&self, id: &str) -> Result<()> {
        check_registered(&self.agent_services().await?, id)?;
        let tenancy = Tenancy {
            partition: self.partition_name().clone(),
            namespace: Namespace::default(),
        };
        self.backend.deregister_id(&tenancy, id).await
    }

    /// The registration of the proxy for the service `id`, now and as it changes. An address that the
    /// registration leaves out is filled in with the agent's.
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
        let agent_address = self
            .node_address_of(proxy)
            .await
            .context("the proxy is registered without an address, so it needs the agent's");
        let request = ApiRequest::get("/v1/agent/service")
            .segment(&proxy.id)
            .namespace(&proxy.namespace)
            .partition(self.partition_name());
        self.backend
            .watch(request, move |response| {
                let mut service = response
                    .optional()?
                    .map(|response| response.read::<Service>())
                    .transpose()?;
                if let Some(service) = service
                    .as_mut()
                    .filter(|service| service.address.is_empty())
                {
                    service.address = agent_address.clone()?;
                }
                Ok(service)
            })
            .await
    }

    pub(crate) fn client(&self) -> &Client {
        &self.backend.0.client
    }

    /// A service's own token may not ask the agent about itself, but can find the service in the catalog.
    async fn node_address_of(&self, service: &Service) -> Result<String> {
        let denied = match self.backend.agent_address().await {
            Err(error) if error.kind() == ErrorKind::Denied => error,
            outcome => return outcome,
        };
        let instances = self.catalog_part().instances(service.key()).await?.get();
        let mut same_id = instances
            .iter()
            .filter(|instance| instance.service.id == service.id);
        same_id
            .next()
            .filter(|_| same_id.next().is_none())
            .map(|instance| instance.node.address.clone())
            .ok_or(denied)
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
            .filter_map(json::read_or_skip)
            .collect())
    }
}

impl RemoteBackend {
    async fn agent_address(&self) -> Result<String> {
        let agent = self
            .0
            .client
            .read(&ApiRequest::get("/v1/agent/self"))
            .await?
            .document()?;
        let address = agent
            .get("Member")
            .and_then(|member| json::read_or_skip(member.get("Addr")?));
        address.ok_or_else(|| error!(Invalid, "the agent does not say"))
    }

    /// [`send_write`](Self::send_write) that fails unless the answer is a success.
    async fn write(&self, request: ApiRequest) -> Result<ApiResponse> {
        self.send_write(request).await?.ok()
    }

    /// Sends a write. Watches opened after it start from a fresh read, so that they show it.
    async fn send_write(&self, request: ApiRequest) -> Result<ApiResponse> {
        let response = self.0.client.send(&request).await;
        self.0.queries.stop_sharing();
        response
    }
}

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
