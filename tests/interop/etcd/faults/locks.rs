//! Clients that contend for one lock, and the checks that it never had two holders.
//!
//! A holder reads a counter and writes it back incremented. The write is guarded only by the
//! holder's session, and not by the counter's index. So two simultaneous holders, or a stale read,
//! would write some number twice.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use super::load::Client;
use crate::{
    api::{Reply, json_string},
    etcd::deployment::{Daemon, try_request},
};

/// Short enough that a whole turn with the lock takes less than the session's TTL, so a holder must
/// never lose the lock.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const SESSION_TTL: &str = "15s";

pub struct Lock {
    /// The HTTP addresses of every server and agent.
    addresses: Vec<SocketAddr>,
    holds: Mutex<Vec<Hold>>,
}

/// A period during which one client certainly held the lock.
#[derive(Debug)]
struct Hold {
    /// When the client learned that it had acquired the lock.
    from: Instant,
    /// A time just before the client asked to release the lock.
    until: Instant,
    /// The value that the client wrote to the counter, if the write was acknowledged.
    count: Option<u64>,
}

struct Contender {
    lock: Arc<Lock>,
    daemon_address: SocketAddr,
    session: Option<String>,
}

impl Lock {
    pub async fn new(daemons: &[&Daemon]) -> Arc<Self> {
        daemons[0].put("kv/counter", 0).await;
        Arc::new(Self {
            addresses: daemons.iter().map(|daemon| daemon.http).collect(),
            holds: Mutex::default(),
        })
    }

    pub fn client(self: &Arc<Self>, daemon_address: SocketAddr) -> impl Client + use<> {
        Contender {
            lock: self.clone(),
            daemon_address,
            session: None,
        }
    }

    pub async fn assert_never_shared(&self, server: &Daemon) {
        let last: u64 = server.value("counter").await.unwrap().parse().unwrap();
        let mut holds = self.holds.lock().unwrap();
        holds.sort_by_key(|hold| hold.from);
        for pair in holds.windows(2) {
            assert!(
                pair[0].until < pair[1].from,
                "two clients held the lock at once: {pair:?}"
            );
        }
        let counts: Vec<_> = holds.iter().filter_map(|hold| hold.count).collect();
        for pair in counts.windows(2) {
            assert!(
                pair[0] < pair[1],
                "a holder did not see its predecessor's write: {pair:?}"
            );
        }
        // The counter can exceed the acknowledged writes only by writes that got no response.
        assert!(
            (counts.len()..=holds.len()).contains(&(last as usize)),
            "the counter is at {last}"
        );
    }
}

impl Client for Contender {
    async fn step(&mut self) -> Result<bool, String> {
        let session = match self.session.take() {
            Some(session) => session,
            None => {
                let settings = json!({"TTL": SESSION_TTL, "LockDelay": "0s", "Checks": []});
                json_string(
                    &self
                        .request("PUT", "session/create", settings)
                        .await?
                        .json()["ID"],
                )
            }
        };
        let outcome = self.take_turn(&session).await;
        match outcome {
            Ok(_) => self.session = Some(session),
            // A request that got no response may still arrive later. Destroy the session, so that
            // such a request fails.
            Err(_) => self.destroy_session(&session).await,
        }
        outcome
    }
}

impl Contender {
    /// Tries to acquire the lock, increment the counter and release the lock. Returns false if the
    /// lock was not acquired.
    async fn take_turn(&self, session: &str) -> Result<bool, String> {
        self.request("PUT", &format!("session/renew/{session}"), "")
            .await?;
        if self
            .request("PUT", &format!("kv/lock?acquire={session}"), "")
            .await?
            .json()
            == false
        {
            return Ok(false);
        }
        let from = Instant::now();
        let count = self.increment_counter(session).await;
        self.lock.holds.lock().unwrap().push(Hold {
            from,
            until: Instant::now(),
            count: count.clone().ok(),
        });
        count.inspect_err(|error| {
            assert!(
                !error.starts_with("409"),
                "a holder has lost the lock: {error}"
            )
        })?;
        let released = self
            .request("PUT", &format!("kv/lock?release={session}"), "")
            .await?
            .json();
        assert_eq!(released, true, "a holder has lost the lock");
        Ok(true)
    }

    async fn increment_counter(&self, session: &str) -> Result<u64, String> {
        let next = self
            .request("GET", "kv/counter?raw", "")
            .await?
            .text
            .parse::<u64>()
            .unwrap()
            + 1;
        let value = BASE64_STANDARD.encode(next.to_string());
        let operations = json!([
            {"KV": {"Verb": "check-session", "Key": "lock", "Session": session}},
            {"KV": {"Verb": "set", "Key": "counter", "Value": value}},
        ]);
        self.request("PUT", "txn", operations).await.map(|_| next)
    }

    /// Destroys `session` through the other servers and the agent, retrying until one succeeds.
    async fn destroy_session(&self, session: &str) {
        let path = format!("session/destroy/{session}");
        for address in self
            .lock
            .addresses
            .iter()
            .cycle()
            .filter(|address| **address != self.daemon_address)
        {
            if try_request(*address, "PUT", &path, "", REQUEST_TIMEOUT)
                .await
                .is_ok()
            {
                return;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    async fn request(
        &self,
        method: &str,
        path: &str,
        body: impl ToString,
    ) -> Result<Reply, String> {
        try_request(self.daemon_address, method, path, body, REQUEST_TIMEOUT).await
    }
}
