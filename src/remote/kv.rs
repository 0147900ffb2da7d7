//! The key-value store of a meshpact server or a Consul agent.

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::Method;
use serde::Deserialize;

use super::{Remote, request::ApiRequest, response::ApiResponse};
use crate::{
    consul_api::headers::INDEX_HEADER,
    runtime::{
        error::{Quoted, Result, ensure, error},
        watch::Watch,
    },
};

const KV_PATH: &str = "/v1/kv";

/// Reads and writes the keys of one partition. Returned by [`Remote::kv`].
///
/// Reading a key that does not exist returns `None`. Using a key for which the token has no
/// permission fails with `Denied`. If no server can be reached within the [configured
/// retries](crate::RemoteBuilder::retries), a read fails with `Unavailable`.
///
/// ```no_run
/// # async fn run() -> meshpact::Result<()> {
/// let remote = meshpact::Remote::builder().env().retries(5).connect().await?;
/// if let Some(entry) = remote.kv().get("app/config.yaml").await? {
///     println!("{} bytes at revision {}", entry.value().len(), entry.revision());
/// }
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct KvHandle(pub(super) Remote);

/// A key and its value. The `Debug` output omits the value.
#[derive(Clone, PartialEq, Eq)]
pub struct KvEntry {
    key: String,
    value: Bytes,
    revision: u64,
}

impl KvHandle {
    /// Returns the entry at `key`.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the key is empty, with `Denied` if the token may not read the key,
    /// and with `Unavailable` if no server responds.
    pub async fn get(&self, key: &str) -> Result<Option<KvEntry>> {
        Ok(parse_entries(
            self.0
                .backend
                .0
                .client
                .read(&self.get_request(key)?)
                .await?,
        )?
        .pop())
    }

    /// Watches the entry at `key`. If the server becomes unreachable or starts to refuse the token,
    /// the watch keeps its last value and becomes [stale](Watch::stale_for). Call
    /// [`get`](Self::get) to obtain the error that makes the watch stale.
    ///
    /// # Errors
    ///
    /// Fails as [`get`](Self::get) does if the first value cannot be read.
    pub async fn watch(&self, key: &str) -> Result<Watch<Option<KvEntry>>> {
        self.0
            .backend
            .watch(self.get_request(key)?, |response| {
                Ok(parse_entries(response)?.pop())
            })
            .await
    }

    /// Returns the entries under `prefix` that the token may read, sorted by key.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if the server refuses the token, and with `Unavailable` if no server
    /// responds.
    pub async fn list(&self, prefix: &str) -> Result<Vec<KvEntry>> {
        parse_entries(
            self.0
                .backend
                .0
                .client
                .read(
                    &self
                        .for_key(ApiRequest::get(KV_PATH), prefix)
                        .param("recurse", ""),
                )
                .await?,
        )
    }

    /// Sets `key` to `value`. If the key already has that value, its revision does not change.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the key is empty, with `TooLarge` if the key or the value exceeds
    /// the server's limit, with `Denied` if the token may not write the key, and with `Unavailable`
    /// if no server can be reached. After `TimedOut`, the change may have been made.
    pub async fn put(&self, key: &str, value: impl Into<Bytes>) -> Result<()> {
        self.0
            .backend
            .write(
                self.for_key(ApiRequest::put(KV_PATH), key)
                    .body(value.into()),
            )
            .await
            .map(drop)
    }

    /// Sets `key` to `value` only if the key's revision is still `revision`. A revision of 0 means
    /// that the key must not exist.
    ///
    /// # Errors
    ///
    /// Fails with `Conflict` if the key has another revision, and otherwise as [`put`](Self::put)
    /// does.
    pub async fn put_if(&self, key: &str, revision: u64, value: impl Into<Bytes>) -> Result<()> {
        let request = self
            .for_key(ApiRequest::put(KV_PATH), key)
            .param("cas", revision)
            .body(value.into());
        let written: bool = self.0.backend.write(request).await?.read()?;
        ensure!(
            written,
            Conflict,
            "{} is not at revision {revision}",
            Quoted(key)
        );
        Ok(())
    }

    /// Deletes `key`, if it exists.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the key is empty, with `Denied` if the token may not write the key,
    /// and with `Unavailable` if no server can be reached. After `TimedOut`, the change may have
    /// been made.
    pub async fn delete(&self, key: &str) -> Result<()> {
        self.0
            .backend
            .write(self.for_key(ApiRequest::new(Method::DELETE, KV_PATH), key))
            .await
            .map(drop)
    }

    /// Deletes every key that starts with `prefix`.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` unless the token may write every key under the prefix, and with
    /// `Unavailable` if no server can be reached. After `TimedOut`, the change may have been made.
    pub async fn delete_prefix(&self, prefix: &str) -> Result<()> {
        self.0
            .backend
            .write(
                self.for_key(ApiRequest::new(Method::DELETE, KV_PATH), prefix)
                    .param("recurse", ""),
            )
            .await
            .map(drop)
    }

    fn get_request(&self, key: &str) -> Result<ApiRequest> {
        ensure!(!key.is_empty(), Invalid, "the key is empty");
        Ok(self.for_key(ApiRequest::get(KV_PATH), key))
    }

    /// Appends `key` to the path of `request`, and adds this handle's partition.
    fn for_key(&self, request: ApiRequest, key: &str) -> ApiRequest {
        request.segment(key).partition(self.0.partition_name())
    }
}

/// Returns the entries in a response from the key-value store. The store's 404 gives an empty list.
fn parse_entries(response: ApiResponse) -> Result<Vec<KvEntry>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Item {
        key: String,
        #[serde(default)]
        value: String,
        modify_index: u64,
    }
    // The key-value store's own 404 has an index header. A 404 without that header comes from
    // something else, such as a reverse proxy, and does not show that the key is absent.
    let has_index = response.header(INDEX_HEADER).is_some();
    let Some(response) = response.optional()? else {
        ensure!(
            has_index,
            Unavailable,
            "got a 404 that did not come from the key-value store"
        );
        return Ok(Vec::new());
    };
    let entry = |item: Item| {
        let value = BASE64_STANDARD
            .decode(item.value)
            .map_err(|_| error!(Invalid, "the value in the server's response is not base64"))?;
        Ok(KvEntry {
            key: item.key,
            value: value.into(),
            revision: item.modify_index,
        })
    };
    response
        .read::<Vec<Item>>()?
        .into_iter()
        .map(entry)
        .collect()
}

impl KvEntry {
    /// Returns the full key, including any prefix that it was listed by.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Returns the value, which may be empty.
    pub fn value(&self) -> &[u8] {
        &self.value
    }

    /// Returns Consul's `ModifyIndex`, which increases whenever the entry changes, and only then.
    pub fn revision(&self) -> u64 {
        self.revision
    }
}

impl std::fmt::Debug for KvEntry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KvEntry")
            .field("key", &self.key)
            .field("revision", &self.revision)
            .finish_non_exhaustive()
    }
}
