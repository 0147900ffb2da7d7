//! The peerings in memory: what is stored about each, and what its stream is doing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::SystemTime,
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    activity::Activity,
    import_table::ImportTable,
    record::{PeeringKey, PeeringRecord, PeeringStage},
    renewed::Renewed,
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
    },
    runtime::{
        error::Result,
        watch::{Batch, Freshness, Topics, Watch},
    },
    tls::bundle::PeerBundle,
};

pub(crate) struct PeeringTable {
    state: Mutex<PeeringTableState>,
    imports: Arc<ImportTable>,
    freshness: Arc<Freshness>,
    /// Whether there are several servers.
    is_shared: bool,
    news: watch::Sender<()>,
}

#[derive(Default)]
struct PeeringTableState {
    rows: PeeringRows,
    records: Topics<PeeringKey, Option<Arc<PeeringRecord>>>,
    ids: Topics<(), BTreeSet<(PeeringKey, String)>>,
    bundles: Topics<Partition, Vec<PeerBundle>>,
    statuses: Topics<Partition, Vec<Peering>>,
}

#[derive(Default)]
struct PeeringRows(BTreeMap<PeeringKey, PeeringRow>);

pub(crate) struct PeeringRow {
    pub(crate) record: Arc<PeeringRecord>,
    pub(crate) bundle: Option<PeerBundle>,
    particulars: Arc<PeeringDetails>,
    pub(crate) imported: Arc<[String]>,
    /// As this server has seen it.
    pub(crate) activity: Activity,
    /// As the leader has stored it, if there are several servers.
    pub(crate) shared: Option<Activity>,
    /// Held by the one stream that the peering may have.
    pub(crate) seat: Arc<tokio::sync::Mutex<()>>,
    pub(crate) renewed: Arc<tokio::sync::Mutex<Renewed>>,
    import_freshness: Arc<Freshness>,
}

enum Part {
    Record(Option<(Arc<PeeringRecord>, Option<PeerBundle>, Arc<PeeringDetails>)>),
    List(Option<Arc<[String]>>),
    Contact(Option<SystemTime>),
    Activity(Option<Activity>),
}

impl PeeringTable {
    pub(crate) fn new(
        imports: &Arc<ImportTable>,
        freshness: &Arc<Freshness>,
        is_shared: bool,
    ) -> Arc<Self> {
        imports.read_through(freshness);
        Arc::new(Self {
            state: Mutex::default(),
            imports: imports.clone(),
            freshness: freshness.clone(),
            is_shared,
            news: watch::Sender::new(()),
        })
    }

    /// Changes whenever anything about any peering does.
    pub(crate) fn news(&self) -> watch::Receiver<()> {
        self.news.subscribe()
    }

    /// Carries on from what the last leader stored.
    pub(crate) fn take_over(&self) {
        for row in self.state.lock().rows.0.values_mut() {
            if let Some(shared) = &row.shared {
                let last_receive = shared.last_receive.or(row.activity.last_receive);
                row.activity = Activity {
                    last_receive,
                    ..shared.clone()
                };
                row.activity.disconnect();
            }
        }
    }

    pub(crate) fn watch_record(&self, key: &PeeringKey) -> Watch<Option<Arc<PeeringRecord>>> {
        let PeeringTableState { rows, records, .. } = &mut *self.state.lock();
        records.watch(key.clone(), &self.freshness, || rows.record(key))
    }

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
        // Times may have moved since the other watchers were last told.
        statuses.refresh(partition, &mut batch, || rows.statuses(partition));
        statuses.watch(partition.clone(), &self.freshness, || {
            rows.statuses(partition)
        })
    }

    pub(crate) fn read<T>(
        &self,
        key: &PeeringKey,
        read: impl FnOnce(&PeeringRow) -> T,
    ) -> Option<T> {
        self.state.lock().rows.0.get(key).map(read)
    }

    pub(crate) fn find(
        &self,
        wanted: impl Fn(&PeeringKey, &PeeringRow) -> bool,
    ) -> Option<PeeringKey> {
        self.state
            .lock()
            .rows
            .0
            .iter()
            .find(|(key, row)| wanted(key, row))
            .map(|(key, _)| key.clone())
    }

    pub(crate) fn collect_all<T>(
        &self,
        read: impl Fn(&PeeringKey, &PeeringRow) -> Option<T>,
    ) -> Vec<T> {
        self.state
            .lock()
            .rows
            .0
            .iter()
            .filter_map(|(key, row)| read(key, row))
            .collect()
    }

    pub(crate) fn everywhere(&self) -> Vec<(Partition, Peering)> {
        self.collect_all(|key, row| Some((key.partition.clone(), row.status(key))))
    }

    pub(crate) fn bundles_everywhere(&self) -> Vec<(Partition, PeerBundle)> {
        self.collect_all(|key, row| Some((key.partition.clone(), row.bundle.clone()?)))
    }

    /// Changes the activity of the peering `id`, unless another has taken its name.
    pub(crate) fn note(&self, key: &PeeringKey, id: &str, change: impl FnOnce(&mut Activity)) {
        self.note_routine(key, id, |activity| {
            change(activity);
            true
        });
    }

    /// [`note`](Self::note) for what comes with every message. Telling the watchers costs in proportion to the
    /// peers, so that is done only if `change` says that it is news.
    pub(crate) fn note_routine(
        &self,
        key: &PeeringKey,
        id: &str,
        change: impl FnOnce(&mut Activity) -> bool,
    ) {
        let mut batch = Batch::default();
        let PeeringTableState { rows, statuses, .. } = &mut *self.state.lock();
        if let Some(row) = rows.0.get_mut(key).filter(|row| row.record.id == id)
            && change(&mut row.activity)
        {
            self.news.send_replace(());
            if !self.is_shared {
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
        let mut parts = updates
            .iter()
            .map(|update| Part::parse(update))
            .collect::<Result<Vec<_>>>()?;
        parts.sort_by_key(|(_, part)| !matches!(part, Part::Record(_)));
        let PeeringTableState {
            rows,
            records,
            ids,
            bundles,
            statuses,
        } = &mut *self.state.lock();
        let mut partitions = BTreeSet::new();
        for (key, part) in parts {
            match (part, rows.0.get_mut(&key)) {
                (Part::Record(None), _) => {
                    rows.0
                        .remove(&key)
                        .inspect(|row| row.import_freshness.set(None));
                }
                (Part::Record(Some((record, bundle, particulars))), Some(row))
                    if row.record.id == record.id =>
                {
                    row.activity.failed &= row.record.epoch == record.epoch;
                    (row.record, row.bundle, row.particulars) = (record, bundle, particulars);
                }
                (Part::Record(Some((record, bundle, particulars))), _) => {
                    let import_freshness = self.imports.freshness(&key.scope());
                    let (imported, activity, seat, renewed) = Default::default();
                    rows.0.insert(
                        key.clone(),
                        PeeringRow {
                            record,
                            bundle,
                            particulars,
                            imported,
                            activity,
                            shared: self.is_shared.then(Activity::default),
                            seat,
                            renewed,
                            import_freshness,
                        },
                    );
                }
                (Part::List(names), Some(row)) => row.imported = names.unwrap_or_default(),
                (Part::Contact(time), Some(row)) => {
                    row.activity.last_receive = row.activity.last_receive.or(time)
                }
                (Part::Activity(stored), Some(row)) => {
                    row.shared = self.is_shared.then(|| stored.unwrap_or_default())
                }
                (_, None) => {}
            }
            rows.0.get(&key).inspect(|row| row.update_freshness());
            records.refresh(&key, batch, || rows.record(&key));
            partitions.insert(key.partition);
        }
        self.news.send_replace(());
        ids.refresh(&(), batch, || rows.ids());
        for partition in partitions {
            bundles.refresh(&partition, batch, || rows.bundles(&partition));
            statuses.refresh(&partition, batch, || rows.statuses(&partition));
        }
        Ok(())
    }
}

impl Part {
    fn parse(update: &Update) -> Result<(PeeringKey, Self)> {
        let (key, part) = PeeringKey::parse(&update.key)?;
        let part = match part {
            "record" => Self::Record(update.parse(|stored| {
                let record: PeeringRecord = stored.json()?;
                let bundle = record.peer_bundle(&key.name)?;
                let (contact, roots) = (
                    record.contact(),
                    record.bundle.as_ref().map(|bundle| &bundle.roots),
                );
                let particulars = PeeringDetails {
                    peer_id: contact
                        .map(|contact| contact.peer_id.clone())
                        .unwrap_or_default(),
                    server_name: contact
                        .map(|contact| contact.server_name.clone())
                        .unwrap_or_default(),
                    roots: roots
                        .or(contact.map(|contact| &contact.roots))
                        .cloned()
                        .unwrap_or_default(),
                    remote_partition: record.remote.partition.clone(),
                    create_index: stored.create_index,
                    modify_index: stored.modify_index,
                };
                Ok((Arc::new(record), bundle, Arc::new(particulars)))
            })?),
            "list" => Self::List(update.parse(Record::json)?),
            "activity" => Self::Activity(update.parse(Record::json)?),
            _ => Self::Contact(update.parse(Record::json)?),
        };
        Ok((key, part))
    }
}

impl PeeringRows {
    fn record(&self, key: &PeeringKey) -> Option<Arc<PeeringRecord>> {
        self.0.get(key).map(|row| row.record.clone())
    }

    fn ids(&self) -> BTreeSet<(PeeringKey, String)> {
        self.0
            .iter()
            .map(|(key, row)| (key.clone(), row.record.id.clone()))
            .collect()
    }

    fn bundles(&self, partition: &Partition) -> Vec<PeerBundle> {
        self.0
            .iter()
            .filter(|(key, _)| key.partition == *partition)
            .filter_map(|(_, row)| row.bundle.clone())
            .collect()
    }

    fn statuses(&self, partition: &Partition) -> Vec<Peering> {
        self.0
            .iter()
            .filter(|(key, _)| key.partition == *partition)
            .map(|(key, row)| row.status(key))
            .collect()
    }
}

impl PeeringRow {
    pub(crate) fn create_index(&self) -> u64 {
        self.particulars.create_index
    }

    fn shown(&self) -> &Activity {
        self.shared.as_ref().unwrap_or(&self.activity)
    }

    fn update_freshness(&self) {
        let out_of_touch = !self.shown().connected && self.record.stage == PeeringStage::Live;
        self.import_freshness
            .set(self.shown().last_receive.filter(|_| out_of_touch));
    }

    fn status(&self, key: &PeeringKey) -> Peering {
        let (record, activity) = (&self.record, self.shown().clone());
        let state = match record.stage {
            PeeringStage::Deleting => PeeringState::Deleting,
            PeeringStage::Terminated => PeeringState::Terminated,
            PeeringStage::Live if activity.connected => PeeringState::Active,
            // An acceptor that has restarted has lost its stream as surely as one that saw it break.
            PeeringStage::Live if activity.failed || record.has_been_opened() => {
                PeeringState::Failing
            }
            PeeringStage::Live if record.contact().is_some() => PeeringState::Establishing,
            PeeringStage::Live => PeeringState::Pending,
        };
        Peering {
            name: key.name.clone(),
            id: record.id.clone(),
            state,
            meta: record.meta.clone(),
            remote_datacenter: record.remote.datacenter.clone(),
            addresses: record
                .contact()
                .map(|contact| contact.addresses.clone())
                .unwrap_or_default(),
            imported_services: self.imported.clone(),
            exported_services: if record.stage == PeeringStage::Live {
                activity.exported
            } else {
                Arc::default()
            },
            problems: activity.problems,
            last_error: activity.last_error.or_else(|| {
                let silent = state == PeeringState::Failing;
                silent.then(|| "the peer has not connected since this server began to lead".into())
            }),
            last_receive: activity.last_receive,
            last_heartbeat: activity.last_heartbeat,
            last_send: activity.last_send,
            particulars: self.particulars.clone(),
            roots_exchanged: activity.roots_acknowledged && self.bundle.is_some(),
        }
    }
}
