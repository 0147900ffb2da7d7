//! The [`ControlPlane`]: the state of a server, and how a server authorises requests.

use std::{
    collections::BTreeSet,
    future::pending,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{
    acl::Acls,
    inventory::{Inventories, Inventory},
    kv::Kv,
    members::Members,
    seed::Seeder,
};
use crate::{
    cluster::ClusterInner,
    consul_api::acl::Token,
    model::{ConfigEntry, Partition, Scope, ServiceKey},
    runtime::{BoxFuture, clock, error::Result, ready, secret::Secret, watch::Watch},
    server::{
        node::{
            api::{
                Api,
                bearer::Bearer,
                gate::{PendingRequest, RequestContext},
                reply::Reply,
                role::NodeRole,
            },
            auth::{authorizer::Authorizer, node_tokens::TokenUse},
        },
        ui::layout::Layouts,
    },
};

/// The state that a server has and an agent does not.
pub(crate) struct ControlPlane {
    pub(crate) cluster: Arc<ClusterInner>,
    pub(crate) members: Arc<Members>,
    pub(crate) kv: Arc<Kv>,
    pub(super) seeder: Seeder,
    /// The listings of a catalog that the host program has replaced or wrapped. `None` if the
    /// store's tables hold the whole catalog.
    pub(super) inventories: Option<Arc<Inventories>>,
    /// `None` if ACLs are off.
    pub(crate) acls: Option<Arc<Acls>>,
    /// Whether the server was explicitly configured to enforce ACLs or to ignore them.
    pub(super) has_acl_setting: bool,
    /// Whether only root and the user that the server runs as may fetch private keys or change who
    /// has access. This restriction replaces ACLs on a server that has a durable store and no ACLs.
    pub(super) is_owner_only: bool,
    /// Computes the layouts of the service graph for the web UI.
    pub(crate) layouts: Layouts,
}

impl ControlPlane {
    /// Returns whether the store's tables may lack something that `authorizer` may see in `scope`.
    pub(super) fn needs_inventory(&self, scope: &Scope, authorizer: &Authorizer) -> bool {
        self.inventories.is_some() && authorizer.can_see_any_of(scope)
    }

    /// Returns the inventory of `scope`, or `None` if the store's tables hold all that `authorizer`
    /// may see there. An inventory keeps watching every service after the request has ended, so
    /// none is opened for a token that may see nothing in `scope`.
    pub(super) async fn inventory(
        &self,
        scope: Scope,
        authorizer: &Authorizer,
    ) -> Result<Option<Arc<Inventory>>> {
        match &self.inventories {
            Some(inventories) if authorizer.can_see_any_of(&scope) => {
                inventories.get(scope).await.map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Returns the secret that a request acts with: the secret that was sent with the request, or
    /// else this server's current default token. `None` means the anonymous token.
    pub(crate) fn effective_secret(&self, bearer: &Bearer) -> Option<Secret> {
        bearer
            .sent_secret()
            .or_else(|| self.acls.as_ref()?.node_tokens().default)
    }

    /// Handles a read, and restarts it whenever the token's permissions change or the token
    /// expires. A blocking query is therefore never answered with permissions that it has lost.
    async fn read_with_current_permissions(&self, acls: &Acls, request: &PendingRequest) -> Reply {
        let RequestContext {
            api,
            bearer,
            params,
            ..
        } = &request.context;
        loop {
            let mut changes = acls.watch(bearer.sent_secret().as_ref());
            let (authorizer, expiry) = acls
                .resolve_token(self.effective_secret(bearer).as_ref())
                .map_err(|error| bearer.explain_unknown_token(error))?;
            let mut exported_services = match authorizer.guest_partition(api.partition()) {
                Some(home) => Some(services_exported_to_guest(api, home).await?),
                None => None,
            };
            let fingerprint = authorizer.fingerprint();
            let authorizer = match &exported_services {
                Some(exported_services) => {
                    authorizer.with_exported_services(exported_services.get())
                }
                None => authorizer,
            };
            let mut api = Api {
                authorizer,
                ..api.clone()
            };
            // `viewer` identifies one client across requests, so that a change in the client's
            // permissions can be detected. It is derived from the client's token. All requests that
            // arrive at one server or agent without a token count as one viewer, whichever default
            // token that node has.
            let viewer = bearer
                .client_secret
                .as_ref()
                .map_or_else(|| Secret::new(params.node.clone()), Secret::digest);
            api.permissions_since = api.permissions_unchanged_since(format!(
                "{} {}",
                api.partition(),
                viewer.digest().expose()
            ));
            let permissions_changed = async {
                loop {
                    changes.changed().await;
                    let current = acls.resolve_token(self.effective_secret(bearer).as_ref());
                    if !current.is_ok_and(|(authorizer, _)| authorizer.fingerprint() == fingerprint)
                    {
                        break;
                    }
                }
            };
            tokio::select! {
                biased;
                () = permissions_changed => {}
                () = wait_if_some(exported_services.as_mut().map(Watch::changed)) => {}
                () = wait_if_some(expiry.map(clock::sleep_until)) => {}
                response = request.handle(api) => return response,
            }
        }
    }

    /// Returns the permissions of the token `secret` and the time at which the token expires.
    /// A `secret` of `None` means the anonymous token.
    pub(crate) fn resolve_token(
        &self,
        secret: Option<&Secret>,
    ) -> Result<(Authorizer, Option<SystemTime>)> {
        match &self.acls {
            Some(acls) => acls.resolve_token(secret),
            None if self.is_owner_only => Ok((Authorizer::OWNER_ONLY, None)),
            None => Ok((Authorizer::ALLOW_ALL, None)),
        }
    }
}

impl NodeRole for ControlPlane {
    fn is_server(&self) -> bool {
        true
    }

    fn is_leader(&self) -> bool {
        self.cluster.election.term().is_some()
    }

    fn stale_for(&self) -> Option<Duration> {
        Option::as_ref(&self.cluster.stored.replica.cut_off().get())
            .map(|cut_off| clock::since(cut_off.since))
    }

    /// Returns the default partition, because a server's metrics and settings concern every
    /// partition.
    fn home_partition(&self) -> Partition {
        Partition::default()
    }

    fn authorizer_for<'a>(
        &'a self,
        bearer: &'a Bearer,
        is_open_route: bool,
    ) -> BoxFuture<'a, Result<Authorizer>> {
        Box::pin(async move {
            if is_open_route && self.acls.is_some() {
                return Ok(Authorizer::deny_all());
            }
            // An unknown token may have been created through another server a moment ago, so catch
            // up with the store before refusing it.
            if self
                .resolve_token(self.effective_secret(bearer).as_ref())
                .is_err()
            {
                _ = self.cluster.stored.replica.sync().await;
            }
            let (authorizer, _) = self.resolve_token(self.effective_secret(bearer).as_ref())?;
            Ok(authorizer)
        })
    }

    fn read<'a>(&'a self, request: &'a PendingRequest) -> BoxFuture<'a, Reply> {
        match &self.acls {
            // A route without a rule needs no token, so it has no permissions to lose.
            Some(acls) if request.rule.is_some() => {
                Box::pin(self.read_with_current_permissions(acls, request))
            }
            _ => Box::pin(request.handle(request.context.api.clone())),
        }
    }

    fn write<'a>(&'a self, request: &'a PendingRequest) -> BoxFuture<'a, Reply> {
        Box::pin(async move {
            // Resolve the token again: it may have lost permissions while the body was being read.
            let authorizer = request.current_authorizer().await?;
            let catalog_version = self.cluster.stored.catalog.table.watch_change_count();
            let version_before = catalog_version.get();
            let response = request
                .handle(Api {
                    authorizer,
                    ..request.context.api.clone()
                })
                .await?;
            // A catalog change can invalidate sessions. Their locks must be released before the
            // change is acknowledged.
            if catalog_version.get() != version_before {
                _ = self.kv.end_failed_sessions().await;
            }
            Ok(response)
        })
    }

    fn token_of<'a>(&'a self, bearer: &'a Bearer) -> BoxFuture<'a, Option<Token>> {
        let secret = self.effective_secret(bearer);
        let find = |acls: &Acls| Some(acls.self_token(secret.as_ref()).ok()?.record);
        ready(self.acls.as_deref().and_then(find))
    }

    fn check_token_exists<'a>(&'a self, secret: &'a Secret) -> BoxFuture<'a, Result<()>> {
        ready(self.resolve_token(Some(secret)).map(drop))
    }

    fn store_node_token(
        &self,
        token_use: TokenUse,
        secret: Option<Secret>,
    ) -> BoxFuture<'_, Result<()>> {
        match &self.acls {
            Some(acls) => Box::pin(acls.set_node_token(token_use, secret)),
            // Without ACLs, no request needs a token.
            None => ready(Ok(())),
        }
    }

    fn seed_entries<'a>(&'a self, entries: &'a [ConfigEntry]) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.seeder.seed_again(entries))
    }
}

/// Waits for `event`, or forever if `event` is `None`.
pub(crate) async fn wait_if_some(event: Option<impl Future>) {
    match event {
        Some(event) => _ = event.await,
        None => pending().await,
    }
}

/// Watches the lowercased services that the request's partition exports to the partition `home`. A
/// *guest*, which is a workload's token from `home`, may see them.
pub(crate) async fn services_exported_to_guest(
    api: &Api,
    home: &Partition,
) -> Result<Watch<BTreeSet<ServiceKey>>> {
    let exports = api.mesh.effective_exports();
    let services = exports
        .services(api.partition(), Scope::new(home.clone(), None))
        .await?;
    Ok(services.map(|services| services.keys().map(ServiceKey::lowercased).collect()))
}
