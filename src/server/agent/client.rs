//! An agent's tie to the servers. It keeps its node alive and mirrored there, learns what tokens may do, and
//! holds a view of the catalog for when they are away.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{state::AgentState, sync::SyncProgress, token_cache::TokenCache, view::CatalogCache};
use crate::{
    cluster::catalog::stored::StoredCatalog,
    model::{Node, metrics::Encoder},
    remote::{Remote, call::ApiRequest, client::Client, reply::ApiResponse},
    runtime::{
        clock,
        error::Result,
        lifecycle::Lifecycle,
        watch::{Publisher, Watch},
    },
    server::node::auth::node_tokens::NodeTokens,
};

/// For a question that someone is waiting on, before the next server is tried.
pub(super) const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(1500);

pub(crate) struct ServerLink {
    pub(crate) remote: Remote,
    pub(crate) view: CatalogCache,
    /// This node alone.
    pub(crate) catalog: Arc<StoredCatalog>,
    pub(crate) node: Arc<Node>,
    pub(crate) port: u16,
    pub(crate) agent_id: String,
    away_since: Publisher<Option<SystemTime>>,
    pub(crate) progress: Publisher<SyncProgress>,
    pub(crate) warrants: TokenCache,
    pub(crate) node_tokens: Publisher<NodeTokens>,
    /// Held while a change of `node_tokens`, or of their rights, is stored.
    pub(crate) storing_tokens: tokio::sync::Mutex<()>,
}

impl ServerLink {
    pub(crate) async fn open(
        remote: Remote,
        memory: AgentState,
        catalog: &Arc<StoredCatalog>,
        (node, port): (&Arc<Node>, u16),
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            view: CatalogCache::load(&catalog.replica, remote.partition_name()).await?,
            warrants: TokenCache::new(&memory),
            node_tokens: Publisher::new(memory.tokens),
            storing_tokens: Default::default(),
            remote,
            catalog: catalog.clone(),
            node: node.clone(),
            port,
            agent_id: memory.id,
            away_since: Publisher::new(None),
            progress: Publisher::new(SyncProgress::default()),
        }))
    }

    pub(crate) async fn start(self: &Arc<Self>, lifecycle: &Lifecycle) {
        lifecycle.spawn(self.clone().keep_mirroring(lifecycle.clone()));
        lifecycle.spawn(self.clone().follow_catalog());
        self.flush().await;
    }

    pub(crate) fn client(&self) -> &Client {
        self.remote.client()
    }

    /// `None` while some server answers that is in touch with the store.
    pub(super) fn away_since(&self) -> Watch<Option<SystemTime>> {
        self.away_since.watch()
    }

    /// How old its view may be, while the servers are away.
    pub(crate) fn view_age(&self) -> Option<Duration> {
        let away = (*self.away_since().get())?;
        Some(clock::since(
            self.view
                .confirmed()
                .map_or(away, |confirmed| confirmed.min(away)),
        ))
    }

    /// The next heartbeat that is answered ends it.
    pub(super) fn note_absence(&self) {
        self.away_since.update(|since| {
            since.is_none().then(|| {
                tracing::warn!("no server answers; going on from the last view");
                Some(clock::now())
            })
        });
    }

    pub(crate) fn measure(&self, out: &mut Encoder) {
        let (away, progress) = (self.view_age(), self.progress.watch().get());
        out.gauge(
            "servers_reachable",
            "Whether this agent can reach a server.",
        )
        .is(away.is_none());
        out.view_age(away);
        out.gauge(
            "store_writable",
            "Whether the store takes this agent's writes.",
        )
        .is(self.catalog.replica.write_failure().get().is_none());
        out.gauge(
            "node_mirrored",
            "Whether the servers took this node's last change.",
        )
        .is(progress.fingerprint.is_some());
        out.gauge(
            "services_refused",
            "This node's services that the servers will not list.",
        )
        .is(progress.refused.len());
    }

    pub(crate) fn is_away(&self) -> bool {
        self.away_since().get().is_some()
    }

    pub(crate) fn note_presence(&self) {
        self.away_since.update(|since| {
            since
                .inspect(|_| tracing::info!("the servers answer again"))
                .map(|_| None)
        });
    }

    /// For a call that may be made twice. Gives each server a short time.
    pub(crate) async fn ask(&self, call: ApiRequest) -> Result<ApiResponse> {
        let (call, mut attempts) = (call.timeout(ATTEMPT_TIMEOUT), self.client().server_count());
        loop {
            attempts -= 1;
            match self.client().send(&call).await {
                Ok(reply) if !reply.status.is_server_error() => return Ok(reply),
                outcome if attempts == 0 => return outcome?.ok(),
                Ok(reply) => self.client().move_on(reply.turn),
                Err(_) => {}
            }
        }
    }
}
