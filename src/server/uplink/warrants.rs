//! What tokens may do. The servers are asked each time; while they are away, their last word holds.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Memory, Uplink, memory::rights_call};
use crate::{
    base::{
        clock,
        error::{Result, error},
        secret::Secret,
    },
    server::acl::{Rights, Warrant},
};

const MAX_KNOWN: usize = 4096;
/// A token that had gone unused for this long when the servers left may well have been deleted.
const MAX_DISUSE: Duration = Duration::from_secs(3600);

/// By the digest of the token, which is empty for none, and with when it was last confirmed.
pub(super) struct Warrants(Mutex<HashMap<String, (Warrant, Option<Instant>)>>);

impl Warrants {
    pub(super) fn new(default: Option<Warrant>) -> Self {
        Self(Mutex::new(default.map(|warrant| (String::new(), (warrant, None))).into_iter().collect()))
    }

    /// Without ACLs, any token is as good as none.
    fn last(&self, digest: &str, away_for: Duration) -> Option<Warrant> {
        let known = self.0.lock();
        let is_recent = |(_, confirmed): &&(Warrant, Option<Instant>)| {
            digest.is_empty() || confirmed.is_some_and(|at| at.elapsed() < away_for + MAX_DISUSE)
        };
        let without_acls = known.get("").filter(|(warrant, _)| warrant.is_unlimited());
        known.get(digest).filter(is_recent).or(without_acls).map(|(warrant, _)| warrant.clone())
    }

    /// Returns what it replaces.
    fn set(&self, digest: String, warrant: Option<Warrant>) -> Option<Warrant> {
        let mut known = self.0.lock();
        let is_limited = !warrant.as_ref().is_some_and(Warrant::is_unlimited);
        let old = known.remove(&digest);
        // The cluster may have turned ACLs on since.
        known.retain(|_, (other, _)| !(is_limited && other.is_unlimited()));
        if known.len() >= MAX_KNOWN {
            let oldest =
                known.iter().filter(|it| !it.0.is_empty()).min_by_key(|(_, (_, confirmed))| *confirmed);
            oldest.map(|(digest, _)| digest.clone()).and_then(|digest| known.remove(&digest));
        }
        known.extend(warrant.map(|warrant| (digest, (warrant, Some(Instant::now())))));
        old.map(|(warrant, _)| warrant)
    }
}

impl Uplink {
    /// The servers are not asked again about a token that they confirmed within `max_age`.
    pub(in crate::server) async fn rights(
        &self,
        token: Option<&Secret>,
        max_age: Duration,
    ) -> Result<Rights> {
        let digest = token.map(|token| token.digest().expose().to_owned()).unwrap_or_default();
        let confirmed = self.warrants.0.lock().get(&digest).and_then(|(_, confirmed)| *confirmed);
        let is_fresh = confirmed.is_some_and(|confirmed| confirmed.elapsed() < max_age);
        let last =
            || self.warrants.last(&digest, self.away_since().get().map(clock::since).unwrap_or_default());
        if let Some(last) = last().filter(|_| is_fresh || self.is_away()) {
            return last.rights();
        }
        let answer = self.ask(rights_call(token)).await.and_then(|reply| reply.decode::<Warrant>());
        if let Err(error) = &answer
            && error.is_transient()
        {
            self.note_absence();
            let unknown = || {
                error!(
                    Unavailable,
                    "this agent has not seen the token lately, and no server answers: {error}"
                )
            };
            return last().ok_or_else(unknown)?.rights();
        }
        let warrant = answer.clone().ok();
        if self.warrants.set(digest, warrant.clone()) != warrant
            && token.is_none()
            && let Err(error) = Memory::store_default(&self.catalog.replica, &warrant).await
        {
            tracing::warn!(%error, "cannot store the default token's rights");
        }
        answer?.rights()
    }
}
