//! Clients that write new keys and read them back, and the keys that they were told are stored.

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
    api::remote_at,
    etcd::scene::{Daemon, attempt},
};

const PATIENCE: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Writes {
    begun: AtomicUsize,
    /// Each key is its own value.
    acknowledged: Mutex<Vec<String>>,
}

pub enum Way {
    Http(SocketAddr),
    Remote(Remote),
}

impl Writes {
    pub fn client(self: &Arc<Self>, way: Way) -> impl Client + use<> {
        (self.clone(), way)
    }

    pub async fn assert_kept_by(&self, server: &Daemon) {
        let stored = remote_at(server.http)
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

impl Client for (Arc<Writes>, Way) {
    async fn step(&mut self) -> Result<bool, String> {
        let (writes, way) = &*self;
        let key = format!("written/{}", writes.begun.fetch_add(1, Ordering::Relaxed));
        way.put(&key).await?;
        writes.acknowledged.lock().unwrap().push(key.clone());
        assert_eq!(
            way.get(&key).await?.as_ref(),
            Some(&key),
            "a read has missed an acknowledged write"
        );
        Ok(true)
    }
}

impl Way {
    async fn put(&self, key: &str) -> Result<(), String> {
        match self {
            Self::Http(address) => {
                assert_eq!(
                    attempt(*address, "PUT", &format!("kv/{key}"), key, PATIENCE)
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
                .map_err(|it| it.to_string()),
        }
    }

    async fn get(&self, key: &str) -> Result<Option<String>, String> {
        match self {
            Self::Http(address) => {
                match attempt(*address, "GET", &format!("kv/{key}?raw"), "", PATIENCE).await {
                    Err(error) if error.starts_with("404") => Ok(None),
                    outcome => outcome.map(|reply| Some(reply.text)),
                }
            }
            Self::Remote(remote) => {
                let entry = remote.kv().get(key).await.map_err(|it| it.to_string())?;
                Ok(entry.map(|entry| String::from_utf8_lossy(entry.value()).into()))
            }
        }
    }
}
