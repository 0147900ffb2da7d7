//! Tracks which sessions may have to end, so that no write has to look at all of them.
//!
//! A session is a *suspect* from a change to it or to its node until its checks have been looked at.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use parking_lot::Mutex;

use super::sessions::Session;
use crate::{
    cluster::{
        catalog::records,
        store::replica::{Table, Update},
    },
    runtime::{error::Result, watch::Batch},
    server::node::running_clock::{RunningClock, Uptime},
};

/// The sessions, indexed by node and by the time at which they expire. All keys are record keys. As a
/// [`Table`], it follows the catalog.
pub(super) struct SessionLiveness {
    state: Mutex<LivenessState>,
    pub(super) clock: RunningClock,
}

#[derive(Default)]
struct LivenessState {
    sessions: HashMap<Arc<str>, TrackedSession>,
    keys_by_id: HashMap<String, Arc<str>>,
    by_node: HashMap<String, HashSet<Arc<str>>>,
    deadlines: BTreeSet<(Uptime, Arc<str>)>,
    /// Each suspect, with the value of `suspicions` at which it last became one.
    suspects: BTreeMap<Arc<str>, u64>,
    suspicions: u64,
}

struct TrackedSession {
    session: Arc<Session>,
    /// When the TTL expires, or `None` if the session has none or has ended.
    deadline: Option<Uptime>,
}

/// A session whose checks have to be looked at.
pub(super) struct Suspect {
    pub(super) key: Arc<str>,
    pub(super) session: Arc<Session>,
    suspicion: u64,
}

impl SessionLiveness {
    pub(super) fn new(clock: &RunningClock) -> Self {
        Self {
            state: Mutex::default(),
            clock: clock.clone(),
        }
    }

    /// Adds, replaces or removes a session.
    pub(super) fn set_session(&self, key: &Arc<str>, session: Option<Arc<Session>>) {
        let state = &mut *self.state.lock();
        state.remove(key);
        let Some(session) = session else { return };
        state.keys_by_id.insert(session.id.clone(), key.clone());
        let on_node = state.by_node.entry(records::node_segment(&session.node));
        on_node.or_default().insert(key.clone());
        let tracked = TrackedSession {
            session,
            deadline: None,
        };
        state.sessions.insert(key.clone(), tracked);
        state.restart_ttl(key, self.clock.now());
        state.suspect(vec![key.clone()]);
    }

    pub(super) fn renew(&self, id: &str) {
        let state = &mut *self.state.lock();
        if let Some(key) = state.keys_by_id.get(id).cloned() {
            state.restart_ttl(&key, self.clock.now());
        }
    }

    /// Gives every session its full TTL again, and makes every session a suspect.
    pub(super) fn restart(&self) {
        let state = &mut *self.state.lock();
        let keys: Vec<_> = state.sessions.keys().cloned().collect();
        let now = self.clock.now();
        for key in &keys {
            state.restart_ttl(key, now);
        }
        state.suspect(keys);
    }

    /// Returns the suspects. Each stays one until it is [cleared](Self::clear), so that a caller also
    /// waits for the sessions that another caller is ending.
    pub(super) fn suspects(&self) -> Vec<Suspect> {
        let state = self.state.lock();
        let suspects = state.suspects.iter().filter_map(|(key, suspicion)| {
            Some(Suspect {
                key: key.clone(),
                session: state.sessions.get(key)?.session.clone(),
                suspicion: *suspicion,
            })
        });
        suspects.collect()
    }

    /// Clears `suspect`, unless it has come under suspicion again.
    pub(super) fn clear(&self, suspect: &Suspect) {
        let suspects = &mut self.state.lock().suspects;
        if suspects.get(&suspect.key) == Some(&suspect.suspicion) {
            suspects.remove(&suspect.key);
        }
    }

    /// Returns the sessions whose TTL has expired.
    pub(super) fn expired(&self) -> Vec<Arc<str>> {
        let now = self.clock.now();
        let state = self.state.lock();
        let deadlines = state.deadlines.iter();
        let expired = deadlines.take_while(|(deadline, _)| *deadline <= now);
        expired.map(|(_, key)| key.clone()).collect()
    }

    pub(super) fn has_expired(&self, key: &str) -> bool {
        let deadline = self
            .state
            .lock()
            .sessions
            .get(key)
            .and_then(|it| it.deadline);
        deadline.is_some_and(|deadline| deadline <= self.clock.now())
    }

    pub(super) fn next_deadline(&self) -> Option<Uptime> {
        Some(self.state.lock().deadlines.first()?.0)
    }
}

impl Table for SessionLiveness {
    fn prefix(&self) -> &'static str {
        records::PREFIX
    }

    fn apply(&self, updates: &[&Update], _: &mut Batch) -> Result<()> {
        let state = &mut *self.state.lock();
        let nodes = updates
            .iter()
            .filter_map(|update| records::node_segment_of(&update.key));
        let keys = HashSet::<_>::from_iter(nodes)
            .into_iter()
            .filter_map(|node| state.by_node.get(node));
        let keys = keys.flatten().cloned().collect();
        state.suspect(keys);
        Ok(())
    }
}

impl LivenessState {
    fn remove(&mut self, key: &Arc<str>) {
        let Some(TrackedSession { session, deadline }) = self.sessions.remove(key) else {
            return;
        };
        self.keys_by_id.remove(&session.id);
        self.suspects.remove(key);
        if let Some(deadline) = deadline {
            self.deadlines.remove(&(deadline, key.clone()));
        }
        let node = records::node_segment(&session.node);
        if let Some(keys) = self.by_node.get_mut(&node)
            && keys.remove(key)
            && keys.is_empty()
        {
            self.by_node.remove(&node);
        }
    }

    fn restart_ttl(&mut self, key: &Arc<str>, now: Uptime) {
        let Some(TrackedSession { session, deadline }) = self.sessions.get_mut(key) else {
            return;
        };
        if let Some(old) = deadline.take() {
            self.deadlines.remove(&(old, key.clone()));
        }
        if let Some(timeout) = session.expiry_timeout().filter(|_| !session.ended) {
            *deadline = Some(now + timeout);
            self.deadlines.insert((now + timeout, key.clone()));
        }
    }

    fn suspect(&mut self, keys: Vec<Arc<str>>) {
        self.suspicions += 1;
        let suspects = keys.into_iter().map(|key| (key, self.suspicions));
        self.suspects.extend(suspects);
    }
}
