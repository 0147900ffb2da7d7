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
                handover::ResentKeys,
                import_table::ImportTable,
                record::{PeeringKey, PeeringRecord, PeeringStage},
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
    pub(crate) context: Arc<PeeringContext>,
    pub(crate) key: PeeringKey,
    pub(crate) id: String,
    pub(crate) epoch: u64,
    /// Whether the store has refused an import that was acknowledged to the peer all the same.
    has_unstored_imports: Arc<AtomicBool>,
}

/// Whether the fault is our store's, and not the peer's.
pub(super) fn is_local_failure(error: &Error) -> bool {
    error.is_transient() || error.kind() == ErrorKind::Internal
}

impl Importer {
    pub(crate) fn new(
        context: &Arc<PeeringContext>,
        key: &PeeringKey,
        record: &PeeringRecord,
    ) -> Self {
        Self {
            context: context.clone(),
            key: key.clone(),
            id: record.id.clone(),
            epoch: record.epoch,
            has_unstored_imports: Arc::default(),
        }
    }

    pub(super) fn may_write(&self, record: &PeeringRecord) -> bool {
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
        let mut backoff = Backoff::NEARBY;
        while let Err(error) = self.write(end).await
            && error.kind() != ErrorKind::Conflict
        {
            tracing::warn!(
                peer = %self.key.name,
                %error,
                "cannot record that the peer has ended the peering"
            );
            backoff.wait().await;
        }
    }

    /// Drops the roots and imports that the holder of an earlier token left, if any. What the new holder
    /// has sent stays, since it would not be sent again.
    pub(crate) async fn drop_inherited_state(&self) -> Result<()> {
        let Some(resent_keys) = self.active_handover() else {
            return Ok(());
        };
        let mut resent_keys = resent_keys.lock().await;
        if self.active_handover().is_none() {
            return Ok(());
        }
        let kept = &*resent_keys.for_epoch(self.epoch);
        let list_key = self.key.store_key("list");
        if !kept.is_empty() {
            self.remove_imports_except(kept).await?;
        }
        self.write(|writer, record| {
            record.bundle = None;
            if kept.is_empty() {
                writer.clear(&self.key.import_prefix());
            }
            if kept.contains(&list_key) {
                Ok(())
            } else {
                writer.delete(&list_key)
            }
        })
        .await?;
        *resent_keys = ResentKeys::default();
        Ok(())
    }

    /// Records that the peer was heard from just now, so that the data's age survives a restart.
    pub(super) async fn store_last_contact(&self) -> Result<()> {
        self.write(|writer, _| writer.put(&self.key.store_key("contact"), &clock::now()))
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
            .context
            .table
            .read(&self.key, |row| row.imported_names.clone())
            .unwrap_or_default();
        listed
            .iter()
            .any(|listed| listed.eq_ignore_ascii_case(&name))
    }

    async fn store_service(&self, name: &str, payload: Bytes) -> Result<()> {
        let service = decode::service_key(&self.key.scope(), name).at("ResourceID")?;
        // A slice would keep the whole receive buffer alive in the store, beyond what the limit counts.
        let payload = Bytes::copy_from_slice(&payload);
        let validated = self.context.imports.validate(
            &service,
            payload.clone(),
            self.context.local.limits.max_import_bytes,
        )?;
        let is_empty = validated.is_empty;
        let key = ImportTable::record_key(&self.key, &service);
        let new_payload = (!is_empty).then(|| payload.clone());
        let written = self
            .track_resent(
                &key,
                self.write(|writer, _| writer.set(&key, new_payload.clone())),
            )
            .await;
        let imports = &*self.context.imports;
        let replica = &self.context.election.replica;
        if !self.was_stored(written)? {
            replica.apply_unstored(imports, &key, |stored| {
                Some(Record {
                    payload: new_payload?,
                    ..stored
                })
            })
        } else if !imports.has_payload(&service, &payload) {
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
        self.context.election.replica.unless_read_only(outcome)?;
        if !was_stored {
            self.has_unstored_imports.store(true, Ordering::Relaxed);
        }
        Ok(was_stored)
    }

    /// Resolves when the store could take the imports that it has refused. A new stream has the peer send them again.
    pub(super) async fn wait_until_resync_needed(&self) {
        if !self.has_unstored_imports.load(Ordering::Relaxed) {
            std::future::pending::<()>().await;
        }
        self.context
            .election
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
        let key = self.key.store_key("list");
        if !self.was_stored(self.remove_imports_except(&kept).await)? {
            let replica = &self.context.election.replica;
            let unlisted = replica
                .write(|writer| Ok(self.import_keys_except(writer, &kept)))
                .await?;
            for key in unlisted {
                replica.apply_unstored(&*self.context.imports, &key, |_| None)?;
            }
        }
        let write = self.write(|writer, _| writer.put(&key, &names));
        self.was_stored(self.track_resent(&key, write).await)?;
        Ok(())
    }

    fn import_keys_except(&self, writer: &Writer<'_>, kept: &HashSet<String>) -> Vec<Arc<str>> {
        let prefix = self.key.import_prefix();
        writer
            .scan(&prefix)
            .map(|(key, _)| key)
            .filter(|key| !kept.contains(&***key))
            .cloned()
            .collect()
    }

    async fn remove_imports_except(&self, kept: &HashSet<String>) -> Result<()> {
        let unwanted = self.write(|writer, _| Ok(self.import_keys_except(writer, kept)));
        for chunk in unwanted.await?.chunks(Writer::MAX_RECORDS) {
            self.write(|writer, _| chunk.iter().try_for_each(|key| writer.delete(key)))
                .await?;
        }
        Ok(())
    }

    /// `None` unless a predecessor's roots are still in force. Its lock orders this stream's writes and
    /// [`disinherit`](Self::disinherit).
    fn active_handover(&self) -> Option<Arc<tokio::sync::Mutex<ResentKeys>>> {
        self.context.table.read(&self.key, |row| {
            (self.may_write(&row.record) && row.record.inherited_bundle().is_some())
                .then(|| row.resent_keys.clone())
        })?
    }

    /// Runs `write`, and remembers that `key` is not a predecessor's.
    async fn track_resent(&self, key: &str, write: impl Future<Output = Result<()>>) -> Result<()> {
        let Some(resent_keys) = self.active_handover() else {
            return write.await;
        };
        let mut resent_keys = resent_keys.lock().await;
        write.await?;
        resent_keys.for_epoch(self.epoch).insert(key.into());
        Ok(())
    }

    async fn store_bundle(&self, payload: Bytes) -> Result<()> {
        let stored = async {
            let (bundle, partition) = decode::bundle(payload)?;
            let is_different_cluster = self.context.table.read(&self.key, |row| {
                let inherited = row.record.inherited_bundle();
                inherited.is_some_and(|old| {
                    (&old.trust_domain, &old.partition) != (bundle.trust_domain(), &partition)
                })
            });
            if is_different_cluster == Some(true) {
                self.drop_inherited_state().await?;
            }
            let Some(resent_keys) = self.active_handover() else {
                return self.set_bundle(&bundle, &partition).await;
            };
            let mut resent_keys = resent_keys.lock().await;
            self.set_bundle(&bundle, &partition).await?;
            *resent_keys = ResentKeys::default();
            Ok(())
        };
        match stored.await {
            Err(error) if !is_local_failure(&error) => {
                self.drop_inherited_state().await.and(Err(error))
            }
            outcome => outcome,
        }
    }

    async fn set_bundle(&self, bundle: &TrustBundle, partition: &Partition) -> Result<()> {
        self.write(|writer, record| {
            record.set_bundle(bundle, partition)?;
            writer.exclusive("trust-domains");
            // Without the other peering's name, because this goes back to the peer.
            let claims_own_domain =
                bundle.trust_domain() == self.context.local.roots.get().trust_domain();
            let is_taken = self
                .context
                .identity_owner(bundle.trust_domain(), partition, &self.key)
                .is_some()
                || (claims_own_domain
                    && !self.context.is_peered_with_own_partition(record, partition));
            ensure!(
                !is_taken,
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
        let key = self.key.store_key("record");
        let transaction = |writer: &mut Writer<'_>| {
            let record = writer
                .get::<PeeringRecord>(&key)?
                .filter(|record| self.may_write(record));
            let mut record =
                record.ok_or_else(|| error!(Conflict, "the peering has ended or changed hands"))?;
            let value = change(writer, &mut record)?;
            writer.put(&key, &record).map(|()| value)
        };
        self.context.election.write(transaction).await
    }
}
