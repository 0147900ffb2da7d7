//! Saving and restoring the whole cluster.

use std::{convert::Infallible, fmt, sync::Arc, time::Duration};

use futures_util::stream;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};

use super::{Remote, call::ApiRequest, reply::ApiResponse};
use crate::{
    consul_api::archive::Archive,
    dataplane::http::body::Body,
    runtime::{
        blocking::off_thread,
        clock,
        error::{Result, ensure, error},
    },
};

const PATH: &str = "/v1/snapshot";
const PIECE_BYTES: usize = 256 << 10;
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);
const RESTORE_TIMEOUT: Duration = Duration::from_secs(1800);

/// Saves and restores the whole cluster, its private keys and tokens included.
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
    report: Arc<dyn Fn(Progress) + Send + Sync>,
}

/// How far a snapshot has travelled.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// What has been sent or received.
    pub bytes: u64,
    /// Out of how many, if that is known.
    pub total_bytes: Option<u64>,
}

impl SnapshotsHandle {
    pub(crate) fn new(remote: Remote) -> Self {
        Self {
            remote,
            allows_stale: false,
            report: Arc::new(drop),
        }
    }

    /// Lets [`save`](Self::save) take what a server last knew, even if it is cut off from its store.
    #[must_use]
    pub fn allow_stale(self) -> Self {
        Self {
            allows_stale: true,
            ..self
        }
    }

    /// Calls `report` for each piece that is sent or received.
    #[must_use]
    pub fn on_progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self {
            report: Arc::new(report),
            ..self
        }
    }

    /// Replaces everything in the cluster, in one step.
    pub async fn restore(&self, archive: &Archive) -> Result<()> {
        let api = &self.remote.api.0;
        let body = || {
            let (bytes, report) = (archive.bytes(), self.report.clone());
            let pieces = (0..bytes.len()).step_by(PIECE_BYTES).map(move |start| {
                let end = bytes.len().min(start + PIECE_BYTES);
                report(Progress {
                    bytes: end as u64,
                    total_bytes: Some(bytes.len() as u64),
                });
                Ok::<_, Infallible>(Frame::data(bytes.slice(start..end)))
            });
            Body::wrap(StreamBody::new(stream::iter(pieces)))
        };
        // A server that refuses an upload closes the connection, and its reason would be lost.
        let trial = api.client.send(&ApiRequest::put(PATH)).await?;
        if !matches!(trial.status.as_u16(), 400 | 500) {
            trial.ok()?;
        }
        let response = api
            .client
            .stream(&ApiRequest::put(PATH).timeout(RESTORE_TIMEOUT), body)
            .await;
        api.polls.forget();
        ApiResponse::of(response?, 0).await?.ok().map(drop)
    }

    /// A consistent snapshot, verified.
    pub async fn save(&self) -> Result<Archive> {
        let call = ApiRequest::get(PATH).timeout(SILENCE_TIMEOUT);
        let call = if self.allows_stale {
            call.param("stale", true)
        } else {
            call
        };
        let response = self.remote.api.0.client.stream(&call, Body::empty).await?;
        if !response.status().is_success() {
            ApiResponse::of(response, 0).await?.ok()?;
            return Err(error!(Internal, "the server gave no snapshot"));
        }
        let (mut body, mut bytes) = (response.into_body(), Vec::new());
        let total_bytes = body.size_hint().exact();
        let broken = |cause| error!(Unavailable, "the download broke off: {cause}");
        while let Some(frame) = clock::within(SILENCE_TIMEOUT, "the download", async {
            body.frame().await.transpose().map_err(broken)
        })
        .await?
        {
            bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
            ensure!(
                bytes.len() <= Archive::MAX_BYTES,
                TooLarge,
                "the snapshot is over 1 GiB"
            );
            (self.report)(Progress {
                bytes: bytes.len() as u64,
                total_bytes,
            });
        }
        off_thread(move || Archive::from_bytes(bytes)).await
    }
}

impl fmt::Debug for SnapshotsHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SnapshotsHandle")
            .field(&self.remote)
            .finish_non_exhaustive()
    }
}
