//! The in-memory index of the stored keys and sessions.
//!
//! ```text
//! kv/entry/<partition>/<namespace>/<key>    flags:u64 lock_index:u64 length:u8 session value
//! kv/session/<partition>/<namespace>/<id>   the session, as JSON
//! kv/renewal/<id>                           empty; rewritten by each renewal of the session
//! ```
//!
//! A *record key* is one of these full keys, and a *user key* is the `<key>` that a client sees.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use bytes::{Buf, BufMut, Bytes};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{liveness::SessionLiveness, sessions::Session};
use crate::{
    cluster::store::{
        record::Record,
        replica::{Table, Update},
    },
    model::{Namespace, Partition},
    runtime::{
        error::{Result, ensure, error},
        watch::{Batch, Topics, Watch},
    },
    server::node::running_clock::RunningClock,
};

pub(super) const SESSION_PREFIX: &str = "kv/session/";
pub(super) const RENEWAL_PREFIX: &str = "kv/renewal/";
/// The limit on a session's lock delay, which is the time for which its keys cannot be locked after
/// the session has ended. A longer lock delay is shortened to this limit.
const MAX_LOCK_DELAY: Duration = Duration::from_secs(60);

/// A partition and a namespace. Each scope has its own keys and sessions.
#[derive(Clone)]
pub(crate) struct KvScope {
    pub(crate) partition: Partition,
    pub(crate) namespace: Namespace,
}

/// The value of a key, with its metadata.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct KvRecord {
    pub(crate) value: Bytes,
    pub(crate) flags: u64,
    /// How many times the key has been locked since the last write that neither acquired nor
    /// released its lock.
    pub(crate) lock_index: u64,
    /// The ID of the session that holds the key's lock. Empty if the key is not locked.
    pub(crate) session: String,
    pub(crate) create_index: u64,
    pub(crate) modify_index: u64,
}

/// The keys and sessions, kept up to date by the replica.
pub(crate) struct KvTable {
    state: Mutex<KvState>,
    pub(super) liveness: Arc<SessionLiveness>,
}

/// The contents of the [`KvTable`]. All keys are record keys unless a field says otherwise.
#[derive(Default)]
struct KvState {
    entries: BTreeMap<Arc<str>, KvRecord>,
    sessions: BTreeMap<Arc<str>, Arc<Session>>,
    /// The keys that each session has locked, by session ID.
    locked_keys: HashMap<String, BTreeSet<Arc<str>>>,
    /// When each key whose session has ended can be locked again. The wait until then is the *lock
    /// delay*, which every server times on its own clock.
    lock_delay_ends: HashMap<Arc<str>, Instant>,
    /// A counter that increases with every update. The watchers receive its value.
    version: u64,
    key_watchers: Topics<Arc<str>, u64>,
    prefix_watchers: Topics<String, u64>,
    /// The lengths of the prefixes that have been watched. An update looks for watchers only at
    /// these lengths of its key, rather than at every length.
    watched_prefix_lengths: BTreeSet<usize>,
}

impl KvScope {
    /// Returns the record key for the user key `key`.
    pub(super) fn entry_key(&self, key: &str) -> String {
        format!("kv/entry/{}/{}/{key}", self.partition, self.namespace)
    }

    /// Returns the record key of the session `id`.
    pub(super) fn session_key(&self, id: &str) -> String {
        format!("{SESSION_PREFIX}{}/{}/{id}", self.partition, self.namespace)
    }
}

/// Returns the user key at the end of a record key.
pub(super) fn user_key(record_key: &str) -> &str {
    record_key.splitn(5, '/').last().unwrap_or_default()
}

impl KvRecord {
    /// Encodes the entry in the binary format that the module comment shows. The store keeps the
    /// create and modify indexes itself.
    pub(super) fn encode(&self) -> Bytes {
        let mut payload = Vec::with_capacity(17 + self.session.len() + self.value.len());
        payload.put_u64(self.flags);
        payload.put_u64(self.lock_index);
        // The length fits in a byte: only a stored session can hold a lock, and its ID is a UUID.
        payload.put_u8(self.session.len() as u8);
        payload.put_slice(self.session.as_bytes());
        payload.put_slice(&self.value);
        payload.into()
    }

    pub(super) fn decode(record: &Record) -> Result<Self> {
        let mut value = record.payload.clone();
        let truncated_error = |_| error!(Internal, "the record is cut short");
        let flags = value.try_get_u64().map_err(truncated_error)?;
        let lock_index = value.try_get_u64().map_err(truncated_error)?;
        let length = value.try_get_u8().map_err(truncated_error)?.into();
        ensure!(length <= value.len(), Internal, "the record is cut short");
        let session = String::from_utf8_lossy(&value.split_to(length)).into();
        let Record {
            create_index,
            modify_index,
            ..
        } = *record;
        Ok(Self {
            value,
            flags,
            lock_index,
            session,
            create_index,
            modify_index,
        })
    }
}

impl KvTable {
    pub(crate) fn new(clock: &RunningClock) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            liveness: Arc::new(SessionLiveness::new(clock)),
        })
    }

    pub(crate) fn entry(&self, scope: &KvScope, key: &str) -> Option<KvRecord> {
        self.state
            .lock()
            .entries
            .get(scope.entry_key(key).as_str())
            .cloned()
    }

    /// Returns the entries under `prefix` with their user keys, sorted by key.
    pub(crate) fn entries(&self, scope: &KvScope, prefix: &str) -> Vec<(String, KvRecord)> {
        let state = self.state.lock();
        let prefix = scope.entry_key(prefix);
        entries_with_prefix(&state.entries, &prefix)
            .map(|(key, entry)| (user_key(key).into(), entry.clone()))
            .collect()
    }

    /// Returns the session `id`, unless it has ended.
    pub(crate) fn session(&self, scope: &KvScope, id: &str) -> Option<Arc<Session>> {
        self.state
            .lock()
            .sessions
            .get(scope.session_key(id).as_str())
            .filter(|session| !session.ended)
            .cloned()
    }

    /// Returns the sessions in `scope` that have not ended.
    pub(crate) fn sessions(&self, scope: &KvScope) -> Vec<Arc<Session>> {
        entries_with_prefix(&self.state.lock().sessions, &scope.session_key(""))
            .map(|(_, session)| session.clone())
            .filter(|session| !session.ended)
            .collect()
    }

    /// Watches a version number that increases whenever `key` changes.
    pub(crate) fn watch_entry(&self, scope: &KvScope, key: &str) -> Watch<u64> {
        let KvState {
            version,
            key_watchers,
            ..
        } = &mut *self.state.lock();
        key_watchers.watch(scope.entry_key(key).into(), &Arc::default(), || *version)
    }

    /// Watches a version number that increases whenever a key under `prefix` changes.
    pub(crate) fn watch_entries(&self, scope: &KvScope, prefix: &str) -> Watch<u64> {
        self.watch_prefix(scope.entry_key(prefix))
    }

    /// Watches a version number that increases whenever a session in any scope changes.
    pub(crate) fn watch_sessions(&self) -> Watch<u64> {
        self.watch_prefix(SESSION_PREFIX.into())
    }

    /// Returns whether the record key `key` cannot be locked yet, because the session that held it
    /// has ended recently.
    pub(super) fn is_in_lock_delay(&self, key: &str) -> bool {
        self.state
            .lock()
            .lock_delay_ends
            .get(key)
            .is_some_and(|end| Instant::now() < *end)
    }

    /// Returns the record keys of up to `limit` keys that the session has locked.
    pub(super) fn keys_locked_by(&self, session: &str, limit: usize) -> Vec<Arc<str>> {
        self.state
            .lock()
            .locked_keys
            .get(session)
            .into_iter()
            .flatten()
            .take(limit)
            .cloned()
            .collect()
    }

    fn watch_prefix(&self, prefix: String) -> Watch<u64> {
        let KvState {
            version,
            prefix_watchers,
            watched_prefix_lengths,
            ..
        } = &mut *self.state.lock();
        watched_prefix_lengths.insert(prefix.len());
        prefix_watchers.watch(prefix, &Arc::default(), || *version)
    }
}

impl Table for KvTable {
    fn prefix(&self) -> &'static str {
        "kv/"
    }

    fn apply(&self, updates: &[&Update], batch: &mut Batch) -> Result<()> {
        let mut entries = Vec::new();
        let mut sessions = Vec::new();
        let mut renewed_ids = Vec::new();
        for update in updates {
            match update.key.strip_prefix(RENEWAL_PREFIX) {
                Some(id) => renewed_ids.push(id),
                None if update.key.starts_with(SESSION_PREFIX) => {
                    sessions.push((&update.key, update.parse(Session::decode)?.map(Arc::new)))
                }
                None => entries.push((&update.key, update.parse(KvRecord::decode)?)),
            }
        }
        for (key, session) in &sessions {
            self.liveness.set_session(key, session.clone());
        }
        for id in renewed_ids {
            self.liveness.renew(id);
        }
        let state = &mut *self.state.lock();
        for (key, session) in sessions {
            state.set_session(key, session);
        }
        for (key, entry) in entries {
            state.set_entry(key, entry);
        }
        state.version += 1;
        for Update { key, .. } in updates {
            state.key_watchers.refresh(key, batch, || state.version);
            let prefixes = state
                .watched_prefix_lengths
                .range(..=key.len())
                .filter_map(|length| key.get(..*length));
            for prefix in prefixes {
                state
                    .prefix_watchers
                    .refresh(&prefix.into(), batch, || state.version);
            }
        }
        Ok(())
    }
}

impl KvState {
    /// Adds, replaces or removes a session, and starts the lock delay if the session has ended.
    ///
    /// This must be called before the entries of the same write are applied, while an ending
    /// session is still listed as holding its keys.
    fn set_session(&mut self, key: &Arc<str>, session: Option<Arc<Session>>) {
        let now = Instant::now();
        let has_ended = session.as_ref().is_none_or(|new| new.ended);
        if let Some(old) = self.sessions.remove(key)
            && has_ended
        {
            let end = now + Duration::from_nanos(old.lock_delay).min(MAX_LOCK_DELAY);
            // Remove past delays only when the map would otherwise grow, to amortise the cost.
            if self.lock_delay_ends.len() == self.lock_delay_ends.capacity() {
                self.lock_delay_ends.retain(|_, end| now < *end);
                self.lock_delay_ends.reserve(self.lock_delay_ends.len());
            }
            self.lock_delay_ends.extend(
                self.locked_keys
                    .get(&old.id)
                    .into_iter()
                    .flatten()
                    .map(|key| (key.clone(), end)),
            );
        }
        if let Some(session) = session {
            self.sessions.insert(key.clone(), session);
        }
    }

    /// Adds, replaces or removes an entry, and keeps `locked_keys` up to date.
    fn set_entry(&mut self, key: &Arc<str>, entry: Option<KvRecord>) {
        if let Some(old) = self.entries.remove(key)
            && let Some(keys) = self.locked_keys.get_mut(&old.session)
            && keys.remove(key)
            && keys.is_empty()
        {
            self.locked_keys.remove(&old.session);
        }
        let Some(entry) = entry else { return };
        if !entry.session.is_empty() {
            self.locked_keys
                .entry(entry.session.clone())
                .or_default()
                .insert(key.clone());
        }
        self.entries.insert(key.clone(), entry);
    }
}

fn entries_with_prefix<'a, T>(
    map: &'a BTreeMap<Arc<str>, T>,
    prefix: &str,
) -> impl Iterator<Item = (&'a Arc<str>, &'a T)> {
    let from_prefix = map.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
    from_prefix.take_while(move |(key, _)| key.starts_with(prefix))
}
