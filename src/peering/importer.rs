//! Stores what one stream receives.

use std::{collections::HashSet, sync::Arc};

use bytes::Bytes;

use super::{
    engine::{Engine, clear_imports},
    import_table::ImportTable,
    record::{PeeringKey, PeeringRecord, Stage},
    session::Import,
    wire::{ResourceType, decode},
};
use crate::{
    base::{
        clock,
        error::{Result, ResultExt, ensure, error},
    },
    model::ServiceKey,
    store::Writer,
};

/// One stream's right to write for a peering. It lapses when the peering ends or changes hands.
#[derive(Clone)]
pub(super) struct Importer {
    pub(super) engine: Arc<Engine>,
    pub(super) key: PeeringKey,
    pub(super) id: String,
    pub(super) epoch: u64,
}

impl Importer {
    pub(super) fn new(engine: &Arc<Engine>, key: &PeeringKey, record: &PeeringRecord) -> Self {
        Self { engine: engine.clone(), key: key.clone(), id: record.id.clone(), epoch: record.epoch }
    }

    pub(super) fn speaks_for(&self, record: &PeeringRecord) -> bool {
        record.id == self.id && record.epoch == self.epoch && record.stage == Stage::Live
    }

    pub(super) async fn store(&self, import: &Import) -> Result<()> {
        let payload = import.payload.clone();
        match import.id.kind {
            ResourceType::Service => self.store_service(&import.id.name, payload).await,
            ResourceType::List => self.store_list(payload).await,
            ResourceType::Bundle => self.store_bundle(payload).await,
            ResourceType::Addresses => {
                let addresses = decode::addresses(payload)?;
                self.write(|_, record| record.set_addresses(&addresses)).await
            }
        }
    }

    /// The peer has deleted the peering. The record stays until an operator deletes it too.
    pub(super) async fn terminate(&self) -> Result<()> {
        self.write(|writer, record| {
            record.end(Stage::Terminated);
            clear_imports(writer, &self.key)
        })
        .await
    }

    /// Records that the peer was heard from just now, so that the data's age survives a restart.
    pub(super) async fn note_contact(&self) -> Result<()> {
        self.write(|writer, _| writer.put(&self.key.stored("contact"), &clock::now())).await
    }

    /// Whether the peer's latest list covers the resource `name`.
    pub(super) fn is_listed(&self, name: &str) -> bool {
        let Ok(service) = decode::service_key(&self.key.scope(), name) else { return false };
        let name = service
            .name
            .sidecar_of()
            .map_or(service.clone(), |owner| service.sibling(owner))
            .qualified_name();
        let listed = self.engine.table.read(&self.key, |row| row.imported.clone()).unwrap_or_default();
        listed.iter().any(|listed| listed.eq_ignore_ascii_case(&name))
    }

    async fn store_service(&self, name: &str, payload: Bytes) -> Result<()> {
        let service = decode::service_key(&self.key.scope(), name).at("ResourceID")?;
        let (count, weight) = self.engine.imports.usage_without(&service);
        let room = self.engine.local.limits.max_import_bytes.saturating_sub(weight);
        let is_empty = decode::instances(&service, payload.clone(), room)?.0.is_empty();
        ensure!(
            is_empty || count < 2 * decode::MAX_SERVICES,
            TooLarge,
            "this peer exports too many services"
        );
        // A slice would keep the whole receive buffer alive in the store, beyond what the limit counts.
        let payload = Bytes::copy_from_slice(&payload);
        let key = ImportTable::record_key(&self.key, &service);
        self.write(|writer, _| writer.set(&key, (!is_empty).then(|| payload.clone()))).await
    }

    /// Deletes whatever is not listed. That is how we learn of what was unexported while we were away.
    async fn store_list(&self, payload: Bytes) -> Result<()> {
        let listed = decode::list(&self.key.scope(), payload)?;
        let with_sidecars =
            listed.iter().flat_map(|service| [service.clone(), service.sibling(service.name.sidecar())]);
        let kept: HashSet<String> =
            with_sidecars.map(|service| ImportTable::record_key(&self.key, &service)).collect();
        let names: Vec<String> = listed.iter().map(ServiceKey::qualified_name).collect();
        let prefix = self.key.import_prefix();
        let remove_some = |writer: &mut Writer<'_>, _: &mut PeeringRecord| {
            let unlisted = writer.scan(&prefix).map(|(key, _)| key).filter(|key| !kept.contains(&***key));
            let unlisted: Vec<_> = unlisted.take(Writer::MAX_RECORDS - 1).collect();
            unlisted.iter().try_for_each(|key| writer.delete(key))?;
            writer.put(&self.key.stored("list"), &names).map(|()| unlisted.len() == Writer::MAX_RECORDS - 1)
        };
        while self.write(remove_some).await? {}
        Ok(())
    }

    async fn store_bundle(&self, payload: Bytes) -> Result<()> {
        let (bundle, partition) = decode::bundle(payload)?;
        self.write(|writer, record| {
            record.set_bundle(&bundle, &partition)?;
            writer.exclusive("trust-domains");
            // Without the other peering's name, because this goes back to the peer.
            let taken = self.engine.claimant(bundle.trust_domain(), &partition, &self.key).is_some();
            ensure!(
                !taken,
                Untrusted.at("TrustDomain"),
                "{} is not this peering's to claim",
                bundle.trust_domain()
            );
            Ok(())
        })
        .await
    }

    /// Runs `change` on the peering's record, if this stream still speaks for it.
    async fn write<T>(&self, change: impl Fn(&mut Writer<'_>, &mut PeeringRecord) -> Result<T>) -> Result<T> {
        let key = self.key.stored("record");
        let plan = |writer: &mut Writer<'_>| {
            let record = writer.get::<PeeringRecord>(&key)?.filter(|record| self.speaks_for(record));
            let mut record =
                record.ok_or_else(|| error!(Conflict, "the peering has ended or changed hands"))?;
            let value = change(writer, &mut record)?;
            writer.put(&key, &record).map(|()| value)
        };
        self.engine.replica.write(plan).await
    }
}
