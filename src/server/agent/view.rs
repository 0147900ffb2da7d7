//! An agent's last view of the catalog: all of its partition, fetched at a pace that suits its size, and
//! under that the services that were looked up since. So it is never older than what the agent has said.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use http::StatusCode;
use parking_lot::Mutex;
use serde::Deserialize;

use super::{client::ServerLink, token_cache::TokenHolder};
use crate::{
    cluster::store::{replica::Replica, writer::Writer},
    consul_api::headers::{HASH_HEADER, INDEX_HEADER},
    model::{Instance, Node, Partition, ServiceKey, instance::Instances},
    remote::call::ApiRequest,
    runtime::{
        clock,
        error::{Result, error},
    },
    server::node::protocol::CatalogSnapshot,
};

const KEY: &str = "agent/view";
const TIME_KEY: &str = "agent/view-time";
const WAIT: Duration = Duration::from_secs(30);
/// What following the whole catalog may cost each agent, on average.
const BYTES_PER_SECOND: f64 = 20_000.0;
const MIN_PAUSE: Duration = Duration::from_millis(250);
const MAX_LOOKED_UP: usize = 4096;

pub(crate) struct CatalogCache {
    partition: Partition,
    state: Mutex<CacheState>,
}

/// A folded key, and whether it is those that accept mTLS for it that are meant.
type Question = (ServiceKey, bool);

#[derive(Default)]
struct CacheState {
    whole: Option<Arc<CatalogSnapshot>>,
    /// When a server last said that `whole` was current.
    confirmed: Option<SystemTime>,
    by_service: HashMap<Question, Instances>,
    /// Each with its index.
    looked_up: HashMap<Question, (Instances, u64)>,
}

impl CatalogCache {
    pub(super) async fn load(replica: &Replica, partition: &Partition) -> Result<Self> {
        let view = Self {
            partition: partition.clone(),
            state: Mutex::default(),
        };
        replica
            .write(|writer| writer.get(KEY))
            .await?
            .into_iter()
            .for_each(|whole| view.replace(whole));
        view.state.lock().confirmed = replica.write(|writer| writer.get(TIME_KEY)).await?;
        Ok(view)
    }

    pub(super) fn confirmed(&self) -> Option<SystemTime> {
        self.state.lock().confirmed
    }

    pub(crate) fn whole(&self, partition: &Partition) -> Result<Arc<CatalogSnapshot>> {
        let whole = self
            .state
            .lock()
            .whole
            .clone()
            .filter(|_| *partition == self.partition);
        whole.ok_or_else(|| {
            error!(
                Unavailable,
                "no server answers, and this agent has no view of that"
            )
        })
    }

    /// With the index as of which it is known.
    pub(super) fn last_known(&self, service: &ServiceKey, mesh: bool) -> Result<(Instances, u64)> {
        let (whole, question) = (self.whole(&service.partition), (service.folded(), mesh));
        let state = self.state.lock();
        match state.looked_up.get(&question) {
            Some(newer) => Ok(newer.clone()),
            None => Ok((
                state.by_service.get(&question).cloned().unwrap_or_default(),
                whole?.index,
            )),
        }
    }

    fn replace(&self, whole: CatalogSnapshot) {
        let mut by_service = HashMap::<_, Instances>::new();
        for instance in &whole.instances {
            let key = instance.service.key();
            let behind = match key.peer {
                Some(_) => key.name.sidecar_of().map(|name| key.sibling(name)),
                None => instance.mesh_service(),
            };
            for question in [(key.folded(), false)]
                .into_iter()
                .chain(behind.map(|key| (key.folded(), true)))
            {
                by_service
                    .entry(question)
                    .or_default()
                    .push(instance.clone());
            }
        }
        let state = &mut *self.state.lock();
        // An index that goes back is another cluster's, or a store that has been rewound.
        let is_continued = state
            .whole
            .as_ref()
            .is_none_or(|old| old.index <= whole.index);
        state.looked_up.retain(|(key, _), (_, index)| {
            is_continued && (*index > whole.index || key.partition != self.partition)
        });
        (state.whole, state.by_service) = (Some(Arc::new(whole)), by_service);
    }

    fn is_behind(&self, service: &ServiceKey, mesh: bool, index: u64) -> bool {
        !self
            .last_known(service, mesh)
            .is_ok_and(|(_, known)| known >= index)
    }

    fn note(&self, service: &ServiceKey, mesh: bool, instances: Instances, index: u64) {
        if self.is_behind(service, mesh, index) {
            let looked_up = &mut self.state.lock().looked_up;
            if looked_up.len() >= MAX_LOOKED_UP {
                looked_up.retain(|_, (instances, _)| !instances.is_empty() && fastrand::bool());
            }
            looked_up.insert((service.folded(), mesh), (instances, index));
        }
    }
}

impl ServerLink {
    /// From the servers if they answer, and else as last known.
    pub(crate) async fn look_up(&self, service: &ServiceKey, mesh: bool) -> Result<Instances> {
        if !self.is_away() {
            match self.fetch(service, mesh).await {
                Err(error) if error.is_transient() => self.note_absence(),
                outcome => return outcome,
            }
        }
        Ok(self.view.last_known(service, mesh)?.0)
    }

    /// [`look_up`](Self::look_up) for a node.
    pub(crate) async fn look_up_node(
        &self,
        partition: &Partition,
        name: &str,
    ) -> Result<Option<Arc<Node>>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Found {
            node: Arc<Node>,
        }
        if !self.is_away() {
            match self
                .ask(
                    ApiRequest::get("/v1/catalog/node")
                        .segment(name)
                        .partition(partition),
                )
                .await
            {
                Err(error) if error.is_transient() => self.note_absence(),
                reply => return Ok(reply?.decode::<Option<Found>>()?.map(|found| found.node)),
            }
        }
        Ok(self
            .view
            .whole(partition)?
            .nodes
            .iter()
            .find(|it| it.name.eq_ignore_ascii_case(name))
            .cloned())
    }

    /// Called before an answer with this `index` is passed on.
    pub(super) async fn catch_up(&self, service: &ServiceKey, mesh: bool, index: u64) {
        if self.view.is_behind(service, mesh, index) && !self.is_away() {
            _ = self.fetch(service, mesh).await;
        }
    }

    async fn fetch(&self, service: &ServiceKey, mesh: bool) -> Result<Instances> {
        let call = ApiRequest::get(if mesh {
            "/v1/health/connect"
        } else {
            "/v1/health/service"
        })
        .about(service);
        let reply = self.ask(call).await?;
        let index = reply
            .header(INDEX_HEADER)
            .and_then(|index| index.parse().ok())
            .unwrap_or(0);
        let instances: Instances = reply
            .read::<Vec<Instance>>()?
            .into_iter()
            .map(Arc::new)
            .collect();
        self.view.note(service, mesh, instances.clone(), index);
        Ok(instances)
    }

    /// Never returns.
    pub(super) async fn follow_catalog(self: Arc<Self>) {
        let mut version = String::new();
        loop {
            self.away_since().wait_for(Option::is_none).await;
            // The view is of no use without the rights to show it with.
            for subject in [TokenHolder::Default, TokenHolder::Dns] {
                _ = self.rights(subject, WAIT).await;
            }
            let moved_on = self.client().moved_on();
            let size = tokio::select! {
                fetched = self.fetch_whole(&mut version) => fetched.inspect_err(|error| tracing::debug!(%error, "no view")),
                () = moved_on => Ok(0),
            };
            let pause = size.map_or(4 * MIN_PAUSE, |size| {
                Duration::from_secs_f64(size as f64 / BYTES_PER_SECOND)
            });
            tokio::time::sleep(pause.max(MIN_PAUSE)).await;
        }
    }

    /// Returns how many bytes that took.
    async fn fetch_whole(&self, version: &mut String) -> Result<usize> {
        let call = ApiRequest::get("/v1/meshpact/view")
            .partition(&self.view.partition)
            .param("hash", &version);
        let call = call
            .param("wait", format_args!("{}s", WAIT.as_secs()))
            .timeout(3 * WAIT);
        let (reply, now) = (self.client().send(&call).await?, clock::now());
        if reply.status == StatusCode::NOT_MODIFIED {
            self.view.state.lock().confirmed = Some(now);
            return Ok(0);
        }
        let (next, bytes): (String, Bytes) = (
            reply.header(HASH_HEADER).unwrap_or_default().into(),
            reply.body.clone(),
        );
        self.view.replace(reply.decode()?);
        (*version, self.view.state.lock().confirmed) = (next, Some(now));
        let store = |writer: &mut Writer<'_>| {
            writer
                .set(KEY, Some(bytes.clone()))
                .and(writer.put(TIME_KEY, &now))
        };
        if let Err(error) = self.catalog.replica.write(store).await {
            tracing::warn!(%error, "cannot store the view of the catalog");
        }
        Ok(bytes.len())
    }
}
