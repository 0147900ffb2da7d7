//! Clients that write new keys and read them back, and the check that every acknowledged write is
//! still stored.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use meshpact::Remote;

use super::load::Client;
use crate::{
    api::connect_remote,
    etcd::deployment::{Daemon, try_request},
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Writes {
    next_key: AtomicUsize,
    /// The keys whose writes were acknowledged. The value of each key is the key itself.
    acknowledged: Mutex<Vec<String>>,
}

/// How a client reaches the KV store.
pub enum Transport {
    Http(SocketAddr),
    Remote(Remote),
}

impl Writes {
    pub fn client(self: &Arc<Self>, transport: Transport) -> impl Client + use<> {
        Writer {
            writes: self.clone(),
            transport,
        }
    }

    pub async fn assert_stored_on(&self, server: &Daemon) {
        let stored = connect_remote(server.http)
            .await
            .kv()
            .list("written/")
            .await
            .unwrap();
        let stored = BTreeMap::from_iter(stored.iter().map(|entry| (entry.key(), entry.value())));
        let mut lost = self.acknowledged.lock().unwrap().clone();
        lost.retain(|key| stored.get(key.as_str()) != Some(&key.as_bytes()));
        assert!(lost.is_empty(), "{} has lost {lost:?}", server.name);
    }
}

struct Writer {
    writes: Arc<Writes>,
    transport: Transport,
}

impl Client for Writer {
    async fn step(&mut self) -> Result<bool, String> {
        let Self { writes, transport } = &*self;
        let key = format!(
            "written/{}",
            writes.next_key.fetch_add(1, Ordering::Relaxed)
        );
        transport.put(&key).await?;
        writes.acknowledged.lock().unwrap().push(key.clone());
        assert_eq!(
            transport.get(&key).await?.as_ref(),
            Some(&key),
            "a read has missed an acknowledged write"
        );
        Ok(true)
    }
}

impl Transport {
    async fn put(&self, key: &str) -> Result<(), String> {
        match self {
            Self::Http(address) => {
                assert_eq!(
                    try_request(*address, "PUT", &format!("kv/{key}"), key, REQUEST_TIMEOUT)
                        .await?
                        .json(),
                    true
                );
                Ok(())
            }
            Self::Remote(remote) => remote
                .kv()
                .put(key, key.to_owned())
                .await
                .map_err(|error| error.to_string()),
        }
    }

    async fn get(&self, key: &str) -> Result<Option<String>, String> {
        match self {
            Self::Http(address) => {
                match try_request(
                    *address,
                    "GET",
                    &format!("kv/{key}?raw"),
                    "",
                    REQUEST_TIMEOUT,
                )
                .await
                {
                    Err(error) if error.starts_with("404") => Ok(None),
                    outcome => outcome.map(|reply| Some(reply.text)),
                }
            }
            Self::Remote(remote) => {
                let entry = remote
                    .kv()
                    .get(key)
                    .await
                    .map_err(|error| error.to_string())?;
                Ok(entry.map(|entry| String::from_utf8_lossy(entry.value()).into()))
            }
        }
    }
}
