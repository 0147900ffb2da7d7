//! Validates and stores the resources that one peering stream receives.
//!
//! Several methods deal with a *handover*: the time between a dialer connecting with a new token
//! and its trust bundle arriving, during which the previous dialer's roots and imports are still in
//! force. The `state::handover` module explains why.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use bytes::Bytes;

use super::service_list::ServiceList;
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
    model::{HostPort, Partition},
    runtime::{
        backoff::Backoff,
        clock,
        error::{Error, ErrorKind, Result, ResultExt, ensure, error},
        log,
    },
    tls::bundle::TrustBundle,
};

/// Writes to the store on behalf of one stream. Its writes fail once the peering has ended, or has
/// moved to a new epoch because a new token was used.
#[derive(Clone)]
pub(crate) struct Importer {
    pub(crate) context: Arc<PeeringContext>,
    pub(crate) key: PeeringKey,
    /// The ID of the peering's record when the importer was created.
    pub(crate) id: String,
    /// The epoch of the peering's record when the importer was created.
    pub(crate) epoch: u64,
    /// Whether we have acknowledged an import to the peer although the store refused to write it.
    has_memory_only_imports: Arc<AtomicBool>,
}

/// Returns whether `error` was caused by this cluster, typically by its store, rather than by what
/// the peer sent.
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
            has_memory_only_imports: Arc::default(),
        }
    }

    /// Returns whether `record` is still the live peering, in the same epoch, that this importer
    /// was created for.
    pub(super) fn may_write(&self, record: &PeeringRecord) -> bool {
        record.id == self.id && record.epoch == self.epoch && record.stage == PeeringStage::Live
    }

    /// Validates one received resource and writes it to the store.
    pub(super) async fn store(&self, import: &Import, list: &mut ServiceList) -> Result<()> {
        let payload = import.payload.clone();
        match import.id.kind {
            ResourceType::Service => self.store_service(&import.id.name, payload, list).await,
            ResourceType::List => self.store_list(payload, list).await,
            ResourceType::Bundle => self.store_bundle(payload).await,
            ResourceType::Addresses => {
                let addresses = decode::addresses(payload)?;
                self.write(|_, record| record.set_addresses(&addresses))
                    .await
            }
            ResourceType::Gateways => {
                self.store_gateway_addresses(decode::gateway_addresses(payload)?)
                    .await
            }
        }
    }

    /// Stores the addresses at which the peer's gateways accept tunnels. A gateway checks each address
    /// against the dial policy when it dials.
    pub(super) async fn store_gateway_addresses(&self, addresses: Vec<HostPort>) -> Result<()> {
        let write = self.write(|_, record| {
            record.gateway_addresses.clone_from(&addresses);
            Ok(())
        });
        self.check_stored(write.await).map(drop)
    }

    /// Records that the peer has deleted the peering. The record stays until an operator deletes it
    /// here too.
    ///
    /// The peer sends `Terminated` only once, so this retries until the write succeeds or the
    /// peering has changed.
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

    /// Ends a handover, if one is in progress, by deleting the previous dialer's roots and imports.
    /// Whatever the new dialer has already sent is kept, because the dialer will not send it again.
    pub(crate) async fn drop_inherited_state(&self) -> Result<()> {
        let Some(resent_keys) = self.active_handover() else {
            return Ok(());
        };
        let mut resent_keys = resent_keys.lock().await;
        // The handover may have ended while we waited for the lock.
        if self.active_handover().is_none() {
            return Ok(());
        }
        let kept_keys = &*resent_keys.for_epoch(self.epoch);
        let list_key = self.key.store_key("list");
        if !kept_keys.is_empty() {
            self.remove_imports(&self.import_keys(|key| !kept_keys.contains(key)).await?)
                .await?;
        }
        self.write(|writer, record| {
            record.bundle = None;
            if kept_keys.is_empty() {
                writer.delete_prefix(&self.key.import_prefix());
            }
            if kept_keys.contains(&list_key) {
                Ok(())
            } else {
                writer.delete(&list_key)
            }
        })
        .await?;
        *resent_keys = ResentKeys::default();
        Ok(())
    }

    /// Stores the current time as the last contact with the peer, so that the age of the imports is
    /// still known after a restart.
    pub(super) async fn store_last_contact(&self) -> Result<()> {
        self.write(|writer, _| writer.put(&self.key.store_key("contact"), &clock::now()))
            .await
    }

    /// Returns whether the peer's latest service list names the resource `name`. A sidecar resource
    /// counts as listed if its service is listed.
    pub(super) fn is_listed(&self, name: &str) -> bool {
        let Ok(service) = self.key.scope().parse_qualified_name(name) else {
            return false;
        };
        let name = service
            .name
            .strip_sidecar_suffix()
            .map_or(service.clone(), |owner| service.with_name(owner))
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

    /// Returns the payload that the peer last sent for the service resource `name`.
    pub(super) fn service_payload(&self, name: &str) -> Option<Bytes> {
        let service = self.key.scope().parse_qualified_name(name).ok()?;
        self.context.imports.payload(&service)
    }

    /// Stores the instances of one service, or deletes the service if it has none.
    async fn store_service(
        &self,
        name: &str,
        payload: Bytes,
        list: &mut ServiceList,
    ) -> Result<()> {
        let service = self
            .key
            .scope()
            .parse_qualified_name(name)
            .at("ResourceID")?;
        let validated = self.context.imports.validate(
            &service,
            payload.clone(),
            self.context.local.limits.max_import_bytes,
        )?;
        let is_empty = validated.is_empty;
        let key = ImportTable::record_key(&self.key, &service);
        if !is_empty {
            list.note_stored(&key);
        }
        let new_payload = (!is_empty).then(|| payload.clone());
        let write_outcome = self
            .track_resent(
                &key,
                self.write(|writer, _| writer.set(&key, new_payload.clone())),
            )
            .await;
        let imports = &*self.context.imports;
        let replica = &self.context.election.replica;
        if !self.check_stored(write_outcome)? {
            // The store is read-only, so serve the new version from memory. This has no effect on a
            // service that has never been stored.
            replica.apply_unstored(imports, &key, |stored| {
                Some(Record {
                    payload: new_payload?,
                    ..stored
                })
            })
        } else if !validated.is_applied() && imports.payload(&service).as_ref() != Some(&payload) {
            // The write changed nothing because the store already held this payload, but the table
            // is still serving a version from when the store was read-only.
            replica.reapply(imports, &key)
        } else {
            Ok(())
        }
    }

    /// Returns whether a write with this `outcome` reached the store. `Ok(false)` means that the
    /// store is refusing all writes, and the stream is then marked as needing a resync. Any other
    /// error is returned unchanged.
    ///
    /// The stream continues while the store is read-only, and its imports are served from memory.
    /// Otherwise an instance that the peer reports as failed would stay passing.
    fn check_stored(&self, outcome: Result<()>) -> Result<bool> {
        let was_stored = outcome.is_ok();
        self.context.election.replica.ignore_if_read_only(outcome)?;
        if !was_stored {
            self.has_memory_only_imports.store(true, Ordering::Relaxed);
        }
        Ok(was_stored)
    }

    /// Waits until the store accepts writes again after it has refused one of this stream's
    /// imports. Never returns if no import has been refused. When this method returns, the caller
    /// ends the stream, so that the peer sends everything again on the next stream.
    pub(super) async fn wait_until_resync_needed(&self) {
        if !self.has_memory_only_imports.load(Ordering::Relaxed) {
            std::future::pending::<()>().await;
        }
        self.context
            .election
            .replica
            .write_failure()
            .wait_for(Option::is_none)
            .await;
    }

    /// Stores the peer's service list, and deletes every import that the list does not name. This
    /// also removes the services that the peer stopped exporting while no stream was connected.
    async fn store_list(&self, payload: Bytes, list: &mut ServiceList) -> Result<()> {
        list.update(payload)?;
        let mut unlisted = match list.take_suspects() {
            Some(suspects) => suspects.into_iter().collect(),
            None => self.import_keys(|key| !list.lists_key(key)).await?,
        };
        unlisted.retain(|key| !list.lists_key(key));
        if !self.check_stored(self.remove_imports(&unlisted).await)? {
            // The store is read-only, so hide the unlisted services in memory.
            for key in unlisted {
                let replica = &self.context.election.replica;
                replica.apply_unstored(&*self.context.imports, &key, |_| None)?;
            }
        }
        let key = self.key.store_key("list");
        let names = list.qualified_names();
        let write = self.write(|writer, _| writer.put(&key, &names));
        self.check_stored(self.track_resent(&key, write).await)?;
        Ok(())
    }

    /// Returns those store keys of this peering's imports that satisfy `predicate`.
    async fn import_keys(&self, predicate: impl Fn(&str) -> bool + Sync) -> Result<Vec<String>> {
        let prefix = self.key.import_prefix();
        // This only scans the replica, so it also works on a read-only store.
        let scan = |writer: &mut Writer<'_>| {
            let keys = writer.scan(&prefix).map(|(key, _)| &**key);
            Ok(keys.filter(|key| predicate(key)).map(Into::into).collect())
        };
        self.context.election.replica.write(scan).await
    }

    /// Deletes the imports at `keys`, in as many transactions as needed.
    async fn remove_imports(&self, keys: &[String]) -> Result<()> {
        for chunk in keys.chunks(Writer::MAX_RECORDS) {
            self.write(|writer, _| chunk.iter().try_for_each(|key| writer.delete(key)))
                .await?;
        }
        Ok(())
    }

    /// Returns the store keys of the resources that the new dialer has sent so far, or `None` if no
    /// handover is in progress. The mutex keeps this stream's writes from interleaving with
    /// [`drop_inherited_state`](Self::drop_inherited_state).
    fn active_handover(&self) -> Option<Arc<tokio::sync::Mutex<ResentKeys>>> {
        self.context.table.read(&self.key, |row| {
            (self.may_write(&row.record) && row.record.inherited_bundle().is_some())
                .then(|| row.resent_keys.clone())
        })?
    }

    /// Runs `write`. During a handover, also records that `key` now holds the new dialer's data.
    async fn track_resent(&self, key: &str, write: impl Future<Output = Result<()>>) -> Result<()> {
        let Some(resent_keys) = self.active_handover() else {
            return write.await;
        };
        let mut resent_keys = resent_keys.lock().await;
        write.await?;
        resent_keys.for_epoch(self.epoch).insert(key.into());
        Ok(())
    }

    /// Stores the peer's trust bundle, which ends any handover. The previous dialer's state is
    /// deleted if the bundle names a different trust domain or partition, or if the bundle is
    /// rejected.
    async fn store_bundle(&self, payload: Bytes) -> Result<()> {
        let attempt = async {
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
        match attempt.await {
            Err(error) if !is_local_failure(&error) => {
                self.drop_inherited_state().await.and(Err(error))
            }
            outcome => outcome,
        }
    }

    /// Writes the bundle to the peering's record, unless this cluster or another peer already owns
    /// the identities that the bundle claims.
    async fn set_bundle(&self, bundle: &TrustBundle, partition: &Partition) -> Result<()> {
        self.write(|writer, record| {
            record.set_bundle(bundle, partition)?;
            // Make concurrent bundle writes conflict, so that two peerings cannot both pass the
            // check below for the same identities.
            writer.exclusive("trust-domains");
            let claims_own_domain =
                bundle.trust_domain() == self.context.local.roots.get().trust_domain();
            let has_other_mapping = self.context.has_conflicting_mapping(bundle, &self.key);
            if has_other_mapping {
                log::limited!(
                    warn,
                    peer = %self.key.name,
                    "another peering has this peer's trust domain, with another ID mapping; if the peer \
                     has changed its mapping, delete all but one of its peerings and peer them again"
                );
            }
            let is_taken = self
                .context
                .identity_owner(bundle.trust_domain(), partition, &self.key)
                .is_some()
                || has_other_mapping
                || (claims_own_domain
                    && !self.context.is_peered_with_own_partition(record, partition));
            // The error goes back to the peer, so it must not name the other peering.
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

    /// Runs `change` on the peering's record in a transaction. Fails with `Conflict` if this
    /// importer may no longer write.
    async fn write<T: Send>(
        &self,
        change: impl Fn(&mut Writer<'_>, &mut PeeringRecord) -> Result<T> + Sync,
    ) -> Result<T> {
        let key = self.key.store_key("record");
        let transaction = |writer: &mut Writer<'_>| {
            let record = writer
                .get::<PeeringRecord>(&key)?
                .filter(|record| self.may_write(record));
            let mut record = record.ok_or_else(|| {
                error!(Conflict, "the peering has ended or is using a newer token")
            })?;
            let value = change(writer, &mut record)?;
            writer.put(&key, &record).map(|()| value)
        };
        self.context.election.write(transaction).await
    }
}
