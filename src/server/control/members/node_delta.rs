//! Applies the changes that an agent has made to its services since it last synchronised.
//!
//! This is only the fast path. Whenever a delta fails, the agent sends its whole state, and
//! `node_sync` deals with refused services, returning nodes and a store that refuses writes.

use super::{Members, node_sync::MAX_SERVICES, service_writer::ServiceWriter};
use crate::{
    model::Partition,
    runtime::{
        error::{Quoted, Result, ensure, error},
        secret::Secret,
    },
    server::node::{
        auth::authorizer::Authorizer,
        protocol::{NodeDelta, SyncResponse},
    },
};

impl Members {
    /// Applies `delta` to the node `name`, under the same permissions as
    /// [`sync_node`](Self::sync_node). Fails with `Conflict` unless the catalog has the state to which
    /// the delta applies.
    pub(crate) async fn apply_delta(
        &self,
        partition: &Partition,
        name: &str,
        delta: NodeDelta,
        authorizer: &Authorizer,
        resolve_token: impl Fn(Option<&Secret>) -> Result<Authorizer>,
    ) -> Result<SyncResponse> {
        let out_of_date = || error!(Conflict, "the node {} needs its whole state", Quoted(name));
        let member = self.table.member(partition, name).filter(|member| {
            member.agent_id.as_ref() == Some(&delta.agent_id) && member.failed_since.is_none()
        });
        let member = member.ok_or_else(out_of_date)?;
        let stored = self.catalog.node(partition, name);
        let (fingerprint, instance_count) = self.fingerprint_and_size(&member);
        let is_current =
            fingerprint == delta.base && !self.catalog.has_unstored_failures(partition, name);
        let node = stored
            .get()
            .filter(|_| is_current)
            .ok_or_else(out_of_date)?;
        ensure!(
            instance_count + delta.changed.len() <= MAX_SERVICES,
            Conflict,
            "the node may have over {MAX_SERVICES} services, and needs its whole state"
        );
        self.record_contact(&member);
        let services = ServiceWriter {
            members: self,
            member: &member,
            node: &node,
            authorizer,
            resolve_token,
        };
        for registered in &delta.changed {
            services.put(registered).await?;
        }
        let removed = delta
            .removed
            .iter()
            .filter_map(|(namespace, id)| stored.instance(namespace, id));
        services
            .delete(removed.map(|instance| instance.key()).collect())
            .await?;
        Ok(SyncResponse {
            fingerprint: self.fingerprint(&member),
            ..SyncResponse::default()
        })
    }
}
