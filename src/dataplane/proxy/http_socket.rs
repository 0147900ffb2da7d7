//! A Unix socket through which an HTTP client from another crate, such as reqwest, reaches the mesh.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use tokio::net::UnixListener;

use super::{
    forwarder::{Forwarder, NextHop},
    layers::ProxyService,
};
use crate::{
    dataplane::workload::{WeakWorkload, Workload},
    runtime::{
        accept,
        activity::Activity,
        error::{Result, error},
        lifecycle::Phase,
    },
};

/// A directory that only this process's user can enter. It is deleted when this value is dropped.
struct PrivateDirectory(PathBuf);

impl Workload {
    /// Opens a Unix socket that sends HTTP requests into the mesh as this workload, and returns its
    /// path. Each request goes to the service that its [host name](crate::Target::from_host) names.
    ///
    /// This lets existing code keep its HTTP client, with that client's timeouts, redirects and
    /// middleware. No port is opened. The socket is in a new directory that only this process's
    /// user can enter, under the system's temporary directory. A failure in the mesh arrives as a
    /// 503 or a 504 with the reason in its body, as it would from a sidecar.
    ///
    /// A redirect to another service in the mesh is replaced by a 502. Otherwise the client would
    /// follow it, and any service that you call could make you call another as this workload.
    ///
    /// **Keep the workload for as long as you use the socket.** The socket is removed when the
    /// workload has been shut down, or has been dropped and the socket's connections have closed.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let mesh = meshpact::Cluster::builder("east").start().await?;
    /// # mesh.intentions().allow("web", "api").await?;
    /// # let router = axum::Router::new().fallback(async || "hello");
    /// # tokio::spawn(mesh.workload("api").await?.listen("127.0.0.1:0").await?.serve_http(router));
    /// let web = mesh.workload("web").await?;
    /// let client = reqwest::Client::builder().unix_socket(web.http_socket()?).build()?;
    /// assert_eq!(client.get("http://api/").send().await?.text().await?, "hello");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails with `Unavailable` if the workload has stopped, and with `Internal` if the socket cannot
    /// be created.
    pub fn http_socket(&self) -> Result<PathBuf> {
        self.lifecycle()
            .phase()
            .get()
            .ensure_before(Phase::Stopped)?;
        let parent = std::env::temp_dir();
        let failed =
            |cause: io::Error| error!(Internal, "cannot create a socket in {parent:?}: {cause}");
        let directory = PrivateDirectory::create(&parent).map_err(failed)?;
        let path = directory.0.join("http");
        let listener = UnixListener::bind(&path).map_err(failed)?;
        // The workload owns this task, so the task must not keep the workload running.
        let workload = self.downgrade();
        self.lifecycle().spawn(async move {
            let _directory = directory;
            serve(&listener, &workload).await;
        });
        Ok(path)
    }
}

/// Serves each connection to `listener`, until the workload has been dropped.
async fn serve(listener: &UnixListener, workload: &WeakWorkload) {
    loop {
        let socket = match listener.accept().await {
            Ok((socket, _)) => socket,
            Err(error) => {
                accept::pause_after_error(&error).await;
                continue;
            }
        };
        let Some(workload) = workload.upgrade() else {
            return;
        };
        let lifecycle = workload.lifecycle().clone();
        let stopped = Box::pin(lifecycle.reached(Phase::Stopped));
        let forwarder = Forwarder::new(workload.clone(), NextHop::NamedByHost, ProxyService::BARE);
        // The task is not spawned on the lifecycle, which would cancel it when the workload stops.
        // At that moment, the task may still be sending a response to its client.
        tokio::spawn(async move {
            _ = workload
                .serve_plaintext(socket, forwarder, stopped, Activity::default())
                .await;
        });
    }
}

impl PrivateDirectory {
    /// Creates a directory with a random name in `parent`.
    fn create(parent: &Path) -> io::Result<Self> {
        // The name is short because the path of a Unix socket may have only about 100 bytes.
        let (random, _) = uuid::Uuid::new_v4().as_u64_pair();
        let path = parent.join(format!("meshpact-{random:016x}"));
        DirBuilder::new().mode(0o700).create(&path)?;
        Ok(Self(path))
    }
}

impl Drop for PrivateDirectory {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}
