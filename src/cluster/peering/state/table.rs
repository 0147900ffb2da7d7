//! The in-memory index of the peerings: the stored state of each, and the status of its stream.
//!
//! The status of a stream is called its *activity*. Only the leader runs streams, so in a cluster
//! with several servers the leader writes each activity to the store for the others to read.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::{
    activity::Activity,
    handover::ResentKeys,
    import_table::ImportTable,
    record::{PeeringKey, PeeringRecord, PeeringStage},
    tunnels::{PartitionTunnels, PeerTunnels},
};
use crate::{
    cluster::store::{
        record::Record,
        replica::{Table, Update},
    },
    model::{
        Partition,
        peering::{
            json::PeeringDetails,
            status::{Peering, PeeringState},
        },
        tunnel::TUNNEL_PROBLEM,
    },
    runtime::{
        error::Result,
        watch::{Batch, Freshness, Topics, Watch},
    },
    tls::bundle::PeerBundle,
};

/// The pause between two notifications about heartbeats, for every 100 peerings.
const HEARTBEAT_PAUSE_PER_100_PEERINGS: Duration = Duration::from_millis(100);

/// All of the cluster's peerings. The store's replica keeps this table current through
/// [`Table::apply`].
pub(crate) struct PeeringTable {
    state: Mutex<PeeringTableState>,
    imports: Arc<ImportTable>,
    /// Records whether this server's replica of the store is stale.
    freshness: Arc<Freshness>,
    /// Whether several servers share the store.
    is_shared_store: bool,
    /// Signals every change to a peering's stored state, and every change to its activity except
    /// routine updates of the timestamps.
    changes: watch::Sender<()>,
}

/// The rows, and the watches that are derived from them.
#[derive(Default)]
struct PeeringTableState {
    rows: PeeringRows,
    records: Topics<PeeringKey, Option<Arc<PeeringRecord>>>,
    ids: Topics<(), BTreeSet<(PeeringKey, String)>>,
    bundles: Topics<Partition, Vec<PeerBundle>>,
    statuses: Topics<Partition, Vec<Peering>>,
    /// When a heartbeat has last been the reason to notify watchers.
    heartbeat_notified_at: Option<Instant>,
}

/// What the statuses of the peerings are made from.
#[derive(Default)]
struct PeeringRows {
    by_key: BTreeMap<PeeringKey, PeeringRow>,
    tunnels: BTreeMap<Partition, Arc<PartitionTunnels>>,
}

/// One peering's stored state, and the in-memory state of its stream on this server.
pub(crate) struct PeeringRow {
    pub(crate) record: Arc<PeeringRecord>,
    /// The parsed form of the record's trust bundle.
    pub(crate) bundle: Option<PeerBundle>,
    details: Arc<PeeringDetails>,
    /// The names in the peer's latest service list.
    pub(crate) imported_names: Arc<[String]>,
    /// The stream's status as this server has observed it.
    pub(crate) activity: Activity,
    /// The stream's status as the leader has stored it, or `None` if this is the only server.
    pub(crate) stored_activity: Option<Activity>,
    /// The lock that the peering's stream holds for as long as it runs, so that there is at most
    /// one stream.
    pub(crate) stream_lock: Arc<tokio::sync::Mutex<()>>,
    /// Tells the stream that the peer has dialed again, which suggests that the stream is dead.
    pub(crate) redialed: Arc<tokio::sync::Notify>,
    /// The store keys that a dialer with a new token has written so far. See the `handover` module.
    pub(crate) resent_keys: Arc<tokio::sync::Mutex<ResentKeys>>,
    /// Marks the imported services as stale while the peer is disconnected.
    import_freshness: Arc<Freshness>,
}

/// A change to one of a peering's store keys. `None` means that the key was deleted.
enum PeeringUpdate {
    Record(Option<ParsedRecord>),
    List(Option<Arc<[String]>>),
    LastContact(Option<SystemTime>),
    Activity(Option<Activity>),
}

/// A peering's record, with the values that are derived from it.
struct ParsedRecord {
    record: Arc<PeeringRecord>,
    bundle: Option<PeerBundle>,
    details: Arc<PeeringDetails>,
}

impl PeeringTable {
    pub(crate) fn new(
        imports: &Arc<ImportTable>,
        freshness: &Arc<Freshness>,
        is_shared_store: bool,
    ) -> Arc<Self> {
        imports.set_store_freshness(freshness);
        Arc::new(Self {
            state: Mutex::default(),
            imports: imports.clone(),
            freshness: freshness.clone(),
            is_shared_store,
            changes: watch::Sender::new(()),
        })
    }

    /// Returns a receiver that is notified when any peering's stored state or activity changes.
    pub(crate) fn subscribe(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Initialises each peering's activity from what the previous leader stored, with the stream
    /// marked as disconnected. A server calls this when it becomes the leader.
    pub(crate) fn adopt_stored_activity(&self) {
        for row in self.state.lock().rows.by_key.values_mut() {
            if let Some(stored_activity) = &row.stored_activity {
                let last_receive = stored_activity.last_receive.or(row.activity.last_receive);
                row.activity = Activity {
                    last_receive,
                    ..stored_activity.clone()
                };
                row.activity.disconnect();
            }
        }
    }

    pub(crate) fn watch_record(&self, key: &PeeringKey) -> Watch<Option<Arc<PeeringRecord>>> {
        let PeeringTableState { rows, records, .. } = &mut *self.state.lock();
        records.watch(key.clone(), &self.freshness, || rows.record(key))
    }

    /// Watches the key and ID of every peering.
    pub(crate) fn watch_ids(&self) -> Watch<BTreeSet<(PeeringKey, String)>> {
        let PeeringTableState { rows, ids, .. } = &mut *self.state.lock();
        ids.watch((), &self.freshness, || rows.ids())
    }

    pub(crate) fn watch_bundles(&self, partition: &Partition) -> Watch<Vec<PeerBundle>> {
        let PeeringTableState { rows, bundles, .. } = &mut *self.state.lock();
        bundles.watch(partition.clone(), &self.freshness, || {
            rows.bundles(partition)
        })
    }

    pub(crate) fn watch_statuses(&self, partition: &Partition) -> Watch<Vec<Peering>> {
        let mut batch = Batch::default();
        let PeeringTableState { rows, statuses, .. } = &mut *self.state.lock();
        // Most messages on a peering stream update the activity's timestamps without notifying
        // watchers, so the cached statuses may be out of date.
        statuses.refresh(partition, &mut batch, || rows.statuses(partition));
        statuses.watch(partition.clone(), &self.freshness, || {
            rows.statuses(partition)
        })
    }

    /// Runs `read` on the row of `key` under the table's lock. Returns `None` if there is no such
    /// peering.
    pub(crate) fn read<T>(
        &self,
        key: &PeeringKey,
        read: impl FnOnce(&PeeringRow) -> T,
    ) -> Option<T> {
        self.state.lock().rows.by_key.get(key).map(read)
    }

    /// Returns the key of the first peering that satisfies `predicate`.
    pub(crate) fn find(
        &self,
        predicate: impl Fn(&PeeringKey, &PeeringRow) -> bool,
    ) -> Option<PeeringKey> {
        self.state
            .lock()
            .rows
            .by_key
            .iter()
            .find(|(key, row)| predicate(key, row))
            .map(|(key, _)| key.clone())
    }

    /// Runs `read` on every row under the table's lock, and collects the results that are `Some`.
    pub(crate) fn filter_map_rows<T>(
        &self,
        read: impl Fn(&PeeringKey, &PeeringRow) -> Option<T>,
    ) -> Vec<T> {
        self.state
            .lock()
            .rows
            .by_key
            .iter()
            .filter_map(|(key, row)| read(key, row))
            .collect()
    }

    /// Returns the status of every peering in every partition.
    pub(crate) fn all_statuses(&self) -> Vec<(Partition, Peering)> {
        let rows = &self.state.lock().rows;
        let all = rows.by_key.iter();
        all.map(|(key, row)| (key.partition.clone(), rows.status(key, row)))
            .collect()
    }

    /// Shows `tunnels` in the statuses of the peerings of `partition`.
    pub(crate) fn set_tunnels(&self, partition: &Partition, tunnels: Arc<PartitionTunnels>) {
        let mut batch = Batch::default();
        let PeeringTableState { rows, statuses, .. } = &mut *self.state.lock();
        if tunnels.is_empty() {
            rows.tunnels.remove(partition);
        } else {
            rows.tunnels.insert(partition.clone(), tunnels);
        }
        statuses.refresh(partition, &mut batch, || rows.statuses(partition));
    }

    /// Returns the trust bundle of every peer in every partition.
    pub(crate) fn all_bundles(&self) -> Vec<(Partition, PeerBundle)> {
        self.filter_map_rows(|key, row| Some((key.partition.clone(), row.bundle.clone()?)))
    }

    /// Changes the activity of the peering `id`, and notifies watchers. Does nothing if `key` now
    /// belongs to a peering with another ID.
    pub(crate) fn update_activity(
        &self,
        key: &PeeringKey,
        id: &str,
        change: impl FnOnce(&mut Activity),
    ) {
        self.update_activity_and_notify_if(key, id, |activity| {
            change(activity);
            true
        });
    }

    /// Returns whether a heartbeat that arrives `now` should notify watchers. If every heartbeat did, an
    /// idle server's work would grow with the square of the number of peerings. The time of a heartbeat
    /// that does not notify is shown with the next notification.
    pub(crate) fn admit_heartbeat_notification(&self, now: Instant) -> bool {
        let mut state = self.state.lock();
        let pause = HEARTBEAT_PAUSE_PER_100_PEERINGS * (state.rows.by_key.len() / 100) as u32;
        let last = state.heartbeat_notified_at;
        let is_due = last.is_none_or(|last| now.saturating_duration_since(last) >= pause);
        if is_due {
            state.heartbeat_notified_at = Some(now);
        }
        is_due
    }

    /// Like [`update_activity`](Self::update_activity), but notifies watchers only if `change`
    /// returns `true`. Notifying takes time in proportion to the number of peerings, which is too
    /// expensive to do for every message.
    pub(crate) fn update_activity_and_notify_if(
        &self,
        key: &PeeringKey,
        id: &str,
        change: impl FnOnce(&mut Activity) -> bool,
    ) {
        let mut batch = Batch::default();
        let PeeringTableState { rows, statuses, .. } = &mut *self.state.lock();
        if let Some(row) = rows.by_key.get_mut(key).filter(|row| row.record.id == id)
            && change(&mut row.activity)
        {
            self.changes.send_replace(());
            // With several servers, the statuses show the stored activity. `apply` refreshes them
            // once the leader has stored this change.
            if !self.is_shared_store {
                row.update_freshness();
                statuses.refresh(&key.partition, &mut batch, || rows.statuses(&key.partition));
            }
        }
    }
}

impl Table for PeeringTable {
    fn prefix(&self) -> &'static str {
        "peering/"
    }

    fn apply(&self, updates: &[&Update], batch: &mut Batch) -> Result<()> {
        let mut parsed_updates = updates
            .iter()
            .map(|update| PeeringUpdate::parse(update))
            .collect::<Result<Vec<_>>>()?;
        // Apply records first, because they create the rows that the other updates change.
        parsed_updates.sort_by_key(|(_, update)| !matches!(update, PeeringUpdate::Record(_)));
        let PeeringTableState {
            rows,
            records,
            ids,
            bundles,
            statuses,
            ..
        } = &mut *self.state.lock();
        let mut changed_partitions = BTreeSet::new();
        let mut changed_records = BTreeSet::new();
        for (key, update) in parsed_updates {
            if matches!(update, PeeringUpdate::Record(_)) {
                changed_records.insert(key.partition.clone());
            }
            match (update, rows.by_key.get_mut(&key)) {
                (PeeringUpdate::Record(None), _) => {
                    if let Some(row) = rows.by_key.remove(&key) {
                        row.import_freshness.set_stale_since(None);
                    }
                }
                (PeeringUpdate::Record(Some(parsed)), Some(row))
                    if row.record.id == parsed.record.id =>
                {
                    // A new epoch means a new token, to which an earlier failure does not apply.
                    if row.record.epoch != parsed.record.epoch {
                        row.activity.failed = false;
                    }
                    row.record = parsed.record;
                    row.bundle = parsed.bundle;
                    row.details = parsed.details;
                }
                (PeeringUpdate::Record(Some(parsed)), _) => {
                    let row = PeeringRow {
                        record: parsed.record,
                        bundle: parsed.bundle,
                        details: parsed.details,
                        imported_names: Arc::default(),
                        activity: Activity::default(),
                        stored_activity: self.is_shared_store.then(Activity::default),
                        stream_lock: Arc::default(),
                        redialed: Arc::default(),
                        resent_keys: Arc::default(),
                        import_freshness: self.imports.freshness(&key.scope()),
                    };
                    rows.by_key.insert(key.clone(), row);
                }
                (PeeringUpdate::List(names), Some(row)) => {
                    row.imported_names = names.unwrap_or_default()
                }
                (PeeringUpdate::LastContact(time), Some(row)) => {
                    row.activity.last_receive = row.activity.last_receive.or(time)
                }
                (PeeringUpdate::Activity(stored), Some(row)) => {
                    row.stored_activity = self.is_shared_store.then(|| stored.unwrap_or_default())
                }
                (_, None) => {}
            }
            if let Some(row) = rows.by_key.get(&key) {
                row.update_freshness();
            }
            records.refresh(&key, batch, || rows.record(&key));
            changed_partitions.insert(key.partition);
        }
        self.changes.send_replace(());
        for partition in changed_records {
            ids.refresh(&(), batch, || rows.ids());
            bundles.refresh(&partition, batch, || rows.bundles(&partition));
        }
        for partition in changed_partitions {
            statuses.refresh(&partition, batch, || rows.statuses(&partition));
        }
        Ok(())
    }
}

impl PeeringUpdate {
    fn parse(update: &Update) -> Result<(PeeringKey, Self)> {
        let (key, part) = PeeringKey::parse(&update.key)?;
        let part = match part {
            "record" => Self::Record(update.parse(|stored| {
                let record: PeeringRecord = stored.json()?;
                let bundle = record.peer_bundle(&key.name)?;
                let config = record.dialer_config();
                let roots = record.bundle.as_ref().map(|bundle| &bundle.roots);
                let details = PeeringDetails {
                    peer_id: config
                        .map(|config| config.peer_id.clone())
                        .unwrap_or_default(),
                    server_name: config
                        .map(|config| config.server_name.clone())
                        .unwrap_or_default(),
                    roots: roots
                        .or(config.map(|config| &config.roots))
                        .cloned()
                        .unwrap_or_default(),
                    unused_addresses: config
                        .map(|config| config.unused_addresses.clone())
                        .unwrap_or_default(),
                    remote_partition: record.remote.partition.clone(),
                    create_index: stored.create_index,
                    modify_index: stored.modify_index,
                };
                Ok(ParsedRecord {
                    record: Arc::new(record),
                    bundle,
                    details: Arc::new(details),
                })
            })?),
            "list" => Self::List(update.parse(Record::json)?),
            "activity" => Self::Activity(update.parse(Record::json)?),
            _ => Self::LastContact(update.parse(Record::json)?),
        };
        Ok((key, part))
    }
}

impl PeeringRows {
    fn record(&self, key: &PeeringKey) -> Option<Arc<PeeringRecord>> {
        self.by_key.get(key).map(|row| row.record.clone())
    }

    fn ids(&self) -> BTreeSet<(PeeringKey, String)> {
        self.by_key
            .iter()
            .map(|(key, row)| (key.clone(), row.record.id.clone()))
            .collect()
    }

    fn bundles(&self, partition: &Partition) -> Vec<PeerBundle> {
        self.by_key
            .iter()
            .filter(|(key, _)| key.partition == *partition)
            .filter_map(|(_, row)| row.bundle.clone())
            .collect()
    }

    fn statuses(&self, partition: &Partition) -> Vec<Peering> {
        self.by_key
            .iter()
            .filter(|(key, _)| key.partition == *partition)
            .map(|(key, row)| self.status(key, row))
            .collect()
    }

    fn status(&self, key: &PeeringKey, row: &PeeringRow) -> Peering {
        let tunnels = self.tunnels.get(&key.partition);
        let tunnels = tunnels.and_then(|tunnels| tunnels.get(&key.name));
        row.status(key, tunnels.unwrap_or(&PeerTunnels::default()))
    }
}

impl PeeringRow {
    /// Returns the store index at which the peering's record was created.
    pub(crate) fn create_index(&self) -> u64 {
        self.details.create_index
    }

    /// Returns the activity to show in the status. The stored copy is preferred, so that all
    /// servers report the same status.
    fn reported_activity(&self) -> &Activity {
        self.stored_activity.as_ref().unwrap_or(&self.activity)
    }

    /// Marks the imports as stale or as current. They are stale if the stream is disconnected and
    /// the peering is neither terminated nor being deleted. They then count as stale from the time
    /// of the last received message.
    fn update_freshness(&self) {
        let is_disconnected =
            !self.reported_activity().connected && self.record.stage == PeeringStage::Live;
        self.import_freshness.set_stale_since(
            self.reported_activity()
                .last_receive
                .filter(|_| is_disconnected),
        );
    }

    fn status(&self, key: &PeeringKey, tunnels: &PeerTunnels) -> Peering {
        let record = &self.record;
        let mut activity = self.reported_activity().clone();
        if let Some(problem) = tunnels.problem(record, &activity) {
            Arc::make_mut(&mut activity.problems).insert(TUNNEL_PROBLEM.into(), problem);
        }
        let state = match record.stage {
            PeeringStage::Deleting => PeeringState::Deleting,
            PeeringStage::Terminated => PeeringState::Terminated,
            PeeringStage::Live if activity.connected => PeeringState::Active,
            // After a restart an acceptor has no recorded failure, but if it ever had a stream then
            // it has lost that stream, so the peering is failing.
            PeeringStage::Live if activity.failed || record.has_been_opened() => {
                PeeringState::Failing
            }
            PeeringStage::Live if record.dialer_config().is_some() => PeeringState::Establishing,
            PeeringStage::Live => PeeringState::Pending,
        };
        Peering {
            name: key.name.clone(),
            id: record.id.clone(),
            state,
            meta: record.meta.clone(),
            remote_datacenter: record.remote.datacenter.clone(),
            addresses: record
                .dialer_config()
                .map(|config| config.addresses.clone())
                .unwrap_or_default(),
            gateway_addresses: record.gateway_addresses.clone(),
            tunnels: tunnels.open.clone(),
            imported_services: self.imported_names.clone(),
            exported_services: if record.stage == PeeringStage::Live {
                activity.exported
            } else {
                Arc::default()
            },
            problems: activity.problems,
            last_error: activity.last_error.or_else(|| {
                let is_failing = state == PeeringState::Failing;
                is_failing.then(|| {
                    "the peer has not connected since this server became the leader".into()
                })
            }),
            last_receive: activity.last_receive,
            last_heartbeat: activity.last_heartbeat,
            last_send: activity.last_send,
            details: self.details.clone(),
            roots_exchanged: activity.roots_acknowledged && self.bundle.is_some(),
        }
    }
}
