//! Stores what one stream receives.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use bytes::Bytes;

use crate::{
    cluster::{
        peering::{
            context::{PeeringContext, clear_imports},
            protocol::{
                session::Import,
                wire::{ResourceType, decode},
            },
            state::{
                import_table::ImportTable,
                record::{PeeringKey, PeeringRecord, PeeringStage},
                renewed::Renewed,
            },
        },
        store::{record::Record, writer::Writer},
    },
    model::{Partition, ServiceKey},
    runtime::{
        backoff::Backoff,
        clock,
        error::{Error, ErrorKind, Result, ResultExt, ensure, error},
    },
    tls::bundle::TrustBundle,
};

/// One stream's right to write for a peering. It lapses when the peering ends or changes hands.
#[derive(Clone)]
pub(crate) struct Importer {
    pub(crate) engine: Arc<PeeringContext>,
    pub(crate) key: PeeringKey,
    pub(crate) id: String,
    pub(crate) epoch: u64,
    /// Whether the store has refused an import that was acknowledged to the peer all the same.
    has_unstored: Arc<AtomicBool>,
}

/// Whether the fault is our store's, and not the peer's.
pub(super) fn is_ours(error: &Error) -> bool {
    error.is_transient() || error.kind() == ErrorKind::Internal
}

impl Importer {
    pub(crate) fn new(
        engine: &Arc<PeeringContext>,
        key: &PeeringKey,
        record: &PeeringRecord,
    ) -> Self {
        Self {
            engine: engine.clone(),
            key: key.clone(),
            id: record.id.clone(),
            epoch: record.epoch,
            has_unstored: Arc::default(),
        }
    }

    pub(super) fn speaks_for(&self, record: &PeeringRecord) -> bool {
        record.id == self.id && record.epoch == self.epoch && record.stage == PeeringStage::Live
    }

    pub(crate) async fn store(&self, import: &Import) -> Result<()> {
        let payload = import.payload.clone();
        match import.id.kind {
            ResourceType::Service => self.store_service(&import.id.name, payload).await,
            ResourceType::List => self.store_list(payload).await,
            ResourceType::Bundle => self.store_bundle(payload).await,
            ResourceType::Addresses => {
                let addresses = decode::addresses(payload)?;
                self.write(|_, record| record.set_addresses(&addresses))
                    .await
            }
        }
    }

    /// The peer has deleted the peering. The record stays until an operator deletes it too.
    ///
    /// The peer says so only once, so this tries until the store has it.
    pub(crate) async fn terminate(&self) {
        let end = |writer: &mut Writer<'_>, record: &mut PeeringRecord| {
            record.end(PeeringStage::Terminated);
            clear_imports(writer, &self.key)
        };
        let mut failures = 0;
        while let Some(error) = self
            .write(end)
            .await
            .err()
            .filter(|error| error.kind() != ErrorKind::Conflict)
        {
            tracing::warn!(peer = %self.key.name, %error, "cannot record that the peer has ended the peering");
            failures += 1;
            tokio::time::sleep(Backoff::NEARBY.delay_after(failures)).await;
        }
    }

    /// Drops the roots and imports that the holder of an earlier token left, if any. What the new holder
    /// has sent stays, since it would not be sent again.
    pub(crate) async fn disinherit(&self) -> Result<()> {
        let Some(renewed) = self.renewed() else {
            return Ok(());
        };
        let mut renewed = renewed.lock().await;
        if self.renewed().is_none() {
            return Ok(());
        }
        let (kept, list) = (&*renewed.of(self.epoch), self.key.stored("list"));
        if !kept.is_empty() {
            self.remove_imports_except(kept).await?;
        }
        self.write(|writer, record| {
            record.bundle = None;
            if kept.is_empty() {
                writer.clear(&self.key.import_prefix());
            }
            if kept.contains(&list) {
                Ok(())
            } else {
                writer.delete(&list)
            }
        })
        .await?;
        *renewed = Renewed::default();
        Ok(())
    }

    /// Records that the peer was heard from just now, so that the data's age survives a restart.
    pub(super) async fn note_contact(&self) -> Result<()> {
        self.write(|writer, _| writer.put(&self.key.stored("contact"), &clock::now()))
            .await
    }

    /// Whether the peer's latest list covers the resource `name`.
    pub(super) fn is_listed(&self, name: &str) -> bool {
        let Ok(service) = decode::service_key(&self.key.scope(), name) else {
            return false;
        };
        let name = service
            .name
            .sidecar_of()
            .map_or(service.clone(), |owner| service.sibling(owner))
            .qualified_name();
        let listed = self
            .engine
            .table
            .read(&self.key, |row| row.imported.clone())
            .unwrap_or_default();
        listed
            .iter()
            .any(|listed| listed.eq_ignore_ascii_case(&name))
    }

    async fn store_service(&self, name: &str, payload: Bytes) -> Result<()> {
        let service = decode::service_key(&self.key.scope(), name).at("ResourceID")?;
        // A slice would keep the whole receive buffer alive in the store, beyond what the limit counts.
        let payload = Bytes::copy_from_slice(&payload);
        let checked = self.engine.imports.check(
            &service,
            payload.clone(),
            self.engine.local.limits.max_import_bytes,
        )?;
        let is_empty = checked.is_empty;
        let key = ImportTable::record_key(&self.key, &service);
        let new = (!is_empty).then(|| payload.clone());
        let written = self
            .renewing(&key, self.write(|writer, _| writer.set(&key, new.clone())))
            .await;
        let imports = &*self.engine.imports;
        let replica = &self.engine.servers.replica;
        if !self.was_stored(written)? {
            replica.apply_unstored(imports, &key, |stored| {
                Some(Record {
                    payload: new?,
                    ..stored
                })
            })
        } else if !imports.shows(&service, &payload) {
            // The store held this already, while an unstored version was shown in its place.
            replica.reapply(imports, &key)
        } else {
            Ok(())
        }
    }

    /// `false` if the store refuses writes. The stream then goes on, and its imports are shown from memory, so that
    /// an instance which the peer reports as failed does not stay passing.
    fn was_stored(&self, outcome: Result<()>) -> Result<bool> {
        let was_stored = outcome.is_ok();
        self.engine.servers.replica.unless_read_only(outcome)?;
        self.has_unstored.fetch_or(!was_stored, Ordering::Relaxed);
        Ok(was_stored)
    }

    /// Resolves when the store could take the imports that it has refused. A new stream has the peer send them again.
    pub(super) async fn needs_resync(&self) {
        if !self.has_unstored.load(Ordering::Relaxed) {
            std::future::pending::<()>().await;
        }
        self.engine
            .servers
            .replica
            .write_failure()
            .wait_for(Option::is_none)
            .await;
    }

    /// Deletes whatever is not listed. That is how we learn of what was unexported while we were away.
    async fn store_list(&self, payload: Bytes) -> Result<()> {
        let listed = decode::list(&self.key.scope(), payload)?;
        let with_sidecars = listed
            .iter()
            .flat_map(|service| [service.clone(), service.sibling(service.name.sidecar())]);
        let kept: HashSet<String> = with_sidecars
            .map(|service| ImportTable::record_key(&self.key, &service))
            .collect();
        let names: Vec<String> = listed.iter().map(ServiceKey::qualified_name).collect();
        let key = self.key.stored("list");
        if !self.was_stored(self.remove_imports_except(&kept).await)? {
            let replica = &self.engine.servers.replica;
            for key in replica
                .write(|writer| Ok(self.imports_except(writer, &kept)))
                .await?
            {
                replica.apply_unstored(&*self.engine.imports, &key, |_| None)?;
            }
        }
        self.was_stored(
            self.renewing(&key, self.write(|writer, _| writer.put(&key, &names)))
                .await,
        )
        .map(drop)
    }

    fn imports_except(&self, writer: &Writer<'_>, kept: &HashSet<String>) -> Vec<Arc<str>> {
        let prefix = self.key.import_prefix();
        writer
            .scan(&prefix)
            .map(|(key, _)| key)
            .filter(|key| !kept.contains(&***key))
            .cloned()
            .collect()
    }

    async fn remove_imports_except(&self, kept: &HashSet<String>) -> Result<()> {
        let others = self.write(|writer, _| Ok(self.imports_except(writer, kept)));
        for part in others.await?.chunks(Writer::MAX_RECORDS) {
            self.write(|writer, _| part.iter().try_for_each(|key| writer.delete(key)))
                .await?;
        }
        Ok(())
    }

    /// `None` unless a predecessor's roots are still in force. Its lock orders this stream's writes and
    /// [`disinherit`](Self::disinherit).
    fn renewed(&self) -> Option<Arc<tokio::sync::Mutex<Renewed>>> {
        self.engine.table.read(&self.key, |row| {
            (self.speaks_for(&row.record) && row.record.inherited_bundle().is_some())
                .then(|| row.renewed.clone())
        })?
    }

    /// Runs `write`, and remembers that `key` is not a predecessor's.
    async fn renewing(&self, key: &str, write: impl Future<Output = Result<()>>) -> Result<()> {
        let Some(renewed) = self.renewed() else {
            return write.await;
        };
        let mut renewed = renewed.lock().await;
        write
            .await
            .inspect(|()| _ = renewed.of(self.epoch).insert(key.into()))
    }

    async fn store_bundle(&self, payload: Bytes) -> Result<()> {
        let stored = async {
            let (bundle, partition) = decode::bundle(payload)?;
            let is_newcomer = self.engine.table.read(&self.key, |row| {
                let inherited = row.record.inherited_bundle();
                inherited.is_some_and(|old| {
                    (&old.trust_domain, &old.partition) != (bundle.trust_domain(), &partition)
                })
            });
            if is_newcomer == Some(true) {
                self.disinherit().await?;
            }
            let Some(renewed) = self.renewed() else {
                return self.set_bundle(&bundle, &partition).await;
            };
            let mut renewed = renewed.lock().await;
            self.set_bundle(&bundle, &partition)
                .await
                .inspect(|()| *renewed = Renewed::default())
        };
        match stored.await {
            Err(refusal) if !is_ours(&refusal) => self.disinherit().await.and(Err(refusal)),
            outcome => outcome,
        }
    }

    async fn set_bundle(&self, bundle: &TrustBundle, partition: &Partition) -> Result<()> {
        self.write(|writer, record| {
            record.set_bundle(bundle, partition)?;
            writer.exclusive("trust-domains");
            // Without the other peering's name, because this goes back to the peer.
            let claims_ours = bundle.trust_domain() == self.engine.local.roots.get().trust_domain();
            let taken = self
                .engine
                .claimant(bundle.trust_domain(), partition, &self.key)
                .is_some()
                || (claims_ours && !self.engine.is_with_own(record, partition));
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
    async fn write<T>(
        &self,
        change: impl Fn(&mut Writer<'_>, &mut PeeringRecord) -> Result<T>,
    ) -> Result<T> {
        let key = self.key.stored("record");
        let plan = |writer: &mut Writer<'_>| {
            let record = writer
                .get::<PeeringRecord>(&key)?
                .filter(|record| self.speaks_for(record));
            let mut record =
                record.ok_or_else(|| error!(Conflict, "the peering has ended or changed hands"))?;
            let value = change(writer, &mut record)?;
            writer.put(&key, &record).map(|()| value)
        };
        self.engine.servers.write(plan).await
    }
}
