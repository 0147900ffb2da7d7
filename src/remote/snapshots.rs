//! Saves and restores snapshots of the whole cluster.

use std::{convert::Infallible, fmt, sync::Arc, time::Duration};

use futures_util::stream;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};

use super::{Remote, request::ApiRequest, response::ApiResponse};
use crate::{
    consul_api::archive::Archive,
    dataplane::http::body::Body,
    runtime::{
        blocking::run_blocking,
        clock,
        error::{Result, ensure, error},
    },
};

const SNAPSHOT_PATH: &str = "/v1/snapshot";
const UPLOAD_CHUNK_BYTES: usize = 256 << 10;
/// How long a download may go without receiving any data.
const DOWNLOAD_IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const RESTORE_TIMEOUT: Duration = Duration::from_secs(1800);

/// Saves and restores snapshots of the whole cluster, including its private keys and tokens.
/// Returned by [`Remote::snapshots`].
///
/// ```no_run
/// # async fn run(remote: meshpact::Remote) -> meshpact::Result<()> {
/// let snapshots = remote.snapshots().on_progress(|so_far| eprintln!("{} bytes", so_far.bytes));
/// let archive = snapshots.save().await?;
/// snapshots.restore(&archive).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SnapshotsHandle {
    remote: Remote,
    allows_stale: bool,
    report_progress: Arc<dyn Fn(Progress) + Send + Sync>,
}

/// The progress of a snapshot's upload or download.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The number of bytes that have been sent or received so far.
    pub bytes: u64,
    /// The size of the snapshot, if it is known.
    pub total_bytes: Option<u64>,
}

impl SnapshotsHandle {
    pub(crate) fn new(remote: Remote) -> Self {
        Self {
            remote,
            allows_stale: false,
            report_progress: Arc::new(drop),
        }
    }

    /// Lets [`save`](Self::save) succeed even if the server cannot reach its store. The snapshot
    /// then has the last state that the server saw.
    #[must_use]
    pub fn allow_stale(self) -> Self {
        Self {
            allows_stale: true,
            ..self
        }
    }

    /// Calls `report_progress` after each chunk that is sent or received.
    #[must_use]
    pub fn on_progress(self, report_progress: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self {
            report_progress: Arc::new(report_progress),
            ..self
        }
    }

    /// Atomically replaces the cluster's whole state with the contents of `archive`.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if the token may not restore snapshots, with `Invalid` or `Conflict` if
    /// the server cannot use the archive, and with `Unavailable` if no server can be reached. After
    /// `TimedOut`, the change may have been made.
    pub async fn restore(&self, archive: &Archive) -> Result<()> {
        let backend = &self.remote.backend.0;
        let body = || {
            let bytes = archive.bytes();
            let report_progress = self.report_progress.clone();
            let chunks = (0..bytes.len())
                .step_by(UPLOAD_CHUNK_BYTES)
                .map(move |start| {
                    let end = bytes.len().min(start + UPLOAD_CHUNK_BYTES);
                    report_progress(Progress {
                        bytes: end as u64,
                        total_bytes: Some(bytes.len() as u64),
                    });
                    Ok::<_, Infallible>(Frame::data(bytes.slice(start..end)))
                });
            Body::wrap(StreamBody::new(stream::iter(chunks)))
        };
        // A server that rejects an upload closes the connection while the client is still sending,
        // and its error message would be lost. So first send the request with an empty body. A 400
        // or 500 means only that the empty body is not a snapshot, but any other error, such as a
        // 403, applies to the real upload too.
        let preflight = backend.client.send(&ApiRequest::put(SNAPSHOT_PATH)).await?;
        if !matches!(preflight.status.as_u16(), 400 | 500) {
            preflight.error_for_status()?;
        }
        let response = backend
            .client
            .stream(
                &ApiRequest::put(SNAPSHOT_PATH).timeout(RESTORE_TIMEOUT),
                body,
            )
            .await;
        self.remote.backend.note_write();
        // The second argument identifies the server that responded. Nothing here uses it, so it is
        // 0, as it is in `save`.
        ApiResponse::collect(response?, 0)
            .await?
            .error_for_status()
            .map(drop)
    }

    /// Downloads a consistent snapshot, and verifies its checksums.
    ///
    /// # Errors
    ///
    /// Fails with `Denied` if the token may not save snapshots, with `TooLarge` if the snapshot is
    /// over 1 GiB, with `Invalid` if it is damaged, and with `Unavailable` if no server responds or
    /// the download is interrupted.
    pub async fn save(&self) -> Result<Archive> {
        let request = ApiRequest::get(SNAPSHOT_PATH).timeout(DOWNLOAD_IDLE_TIMEOUT);
        let request = if self.allows_stale {
            request.param("stale", true)
        } else {
            request
        };
        let response = self
            .remote
            .backend
            .0
            .client
            .stream(&request, Body::empty)
            .await?;
        if !response.status().is_success() {
            ApiResponse::collect(response, 0)
                .await?
                .error_for_status()?;
            return Err(error!(Internal, "the server gave no snapshot"));
        }
        let mut body = response.into_body();
        let mut bytes = Vec::new();
        let total_bytes = body.size_hint().exact();
        let download_error = |cause| error!(Unavailable, "the download was interrupted: {cause}");
        while let Some(frame) = clock::with_timeout(DOWNLOAD_IDLE_TIMEOUT, "the download", async {
            body.frame().await.transpose().map_err(download_error)
        })
        .await?
        {
            bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
            ensure!(
                bytes.len() <= Archive::MAX_BYTES,
                TooLarge,
                "the snapshot is over 1 GiB"
            );
            (self.report_progress)(Progress {
                bytes: bytes.len() as u64,
                total_bytes,
            });
        }
        run_blocking(move || Archive::from_bytes(bytes)).await
    }
}

impl fmt::Debug for SnapshotsHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SnapshotsHandle")
            .field(&self.remote)
            .finish_non_exhaustive()
    }
}
