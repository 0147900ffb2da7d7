//! Saving and restoring the whole cluster.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::stream;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};

use super::{Archive, Call, Remote, Reply};
use crate::{
    base::{
        clock,
        error::{Result, ensure, error},
    },
    workload::Body,
};

const PATH: &str = "/v1/snapshot";
const PIECE_BYTES: usize = 256 << 10;
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
const RESTORE_TIMEOUT: Duration = Duration::from_secs(1800);

impl Remote {
    /// A consistent snapshot of the cluster, verified. `progress` is told the bytes so far, and in all if known.
    ///
    /// ```no_run
    /// # async fn run(mesh: meshpact::Remote) -> Result<(), Box<dyn std::error::Error>> {
    /// let archive = mesh.save_snapshot(|_, _| {}).await?;
    /// mesh.restore_snapshot(&archive, |_, _| {}).await?;
    /// # Ok(()) }
    /// ```
    pub async fn save_snapshot(&self, progress: impl Fn(u64, Option<u64>)) -> Result<Archive> {
        self.download(Call::get(PATH), progress).await
    }

    /// [`save_snapshot`](Self::save_snapshot) of what a server last knew, even if it is cut off from its store.
    pub async fn save_stale_snapshot(&self, progress: impl Fn(u64, Option<u64>)) -> Result<Archive> {
        self.download(Call::get(PATH).param("stale", true), progress).await
    }

    /// Replaces everything in the cluster, in one step. `progress` is told the bytes sent so far, and in all.
    pub async fn restore_snapshot(
        &self,
        archive: &Archive,
        progress: impl Fn(u64, Option<u64>) + Send + Sync + 'static,
    ) -> Result<()> {
        let progress = Arc::new(progress);
        let body = || {
            let (bytes, progress) = (archive.bytes(), progress.clone());
            let pieces = (0..bytes.len()).step_by(PIECE_BYTES).map(move |start| {
                let end = bytes.len().min(start + PIECE_BYTES);
                progress(end as u64, Some(bytes.len() as u64));
                Ok::<_, Infallible>(Frame::data(bytes.slice(start..end)))
            });
            Body::wrap(StreamBody::new(stream::iter(pieces)))
        };
        // A server that refuses an upload closes the connection, and its reason would be lost.
        let trial = self.api.0.client.send(&Call::put(PATH)).await?;
        if !matches!(trial.status.as_u16(), 400 | 500) {
            trial.ok()?;
        }
        let response = self.api.0.client.stream(&Call::put(PATH).timeout(RESTORE_TIMEOUT), body).await;
        self.api.0.polls.forget();
        Reply::of(response?, 0).await?.ok().map(drop)
    }

    async fn download(&self, call: Call, progress: impl Fn(u64, Option<u64>)) -> Result<Archive> {
        let response = self.api.0.client.stream(&call.timeout(SILENCE_TIMEOUT), Body::empty).await?;
        if !response.status().is_success() {
            Reply::of(response, 0).await?.ok()?;
            return Err(error!(Internal, "the server gave no snapshot"));
        }
        let (mut body, mut bytes) = (response.into_body(), Vec::new());
        let total = body.size_hint().exact();
        let broken = |cause| error!(Unavailable, "the download broke off: {cause}");
        while let Some(frame) = clock::within(SILENCE_TIMEOUT, "the download", async {
            body.frame().await.transpose().map_err(broken)
        })
        .await?
        {
            bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
            ensure!(bytes.len() <= Archive::MAX_BYTES, TooLarge, "the snapshot is over 1 GiB");
            progress(bytes.len() as u64, total);
        }
        off_thread(move || Archive::from_bytes(bytes)).await
    }
}

/// For work that takes seconds on a large cluster.
pub(crate) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| error!(Internal, "{cause}"))?
}
