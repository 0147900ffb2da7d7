//! Looks after a server or an agent between its start and its stop.

use std::{fs, path::PathBuf, time::Duration};

use meshpact::{Result, Server};

use crate::{
    node_files::Settings,
    signals::{Hangups, StopSignal, StopSignals},
    systemd,
};

/// How long a server or an agent gives open requests to finish when it stops.
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// Reloads `node` at each SIGHUP, until a signal asks the process to stop.
pub async fn serve_until_stopped(
    node: &Server,
    hangups: &mut Hangups,
    signals: &mut StopSignals,
) -> StopSignal {
    systemd::notify_ready();
    let reloading = async {
        loop {
            hangups.recv().await;
            // The node logs the outcome.
            _ = node.reload().await;
        }
    };
    tokio::select! {
        signal = signals.recv() => signal,
        never = reloading => never,
    }
}

/// The file that `pid_file` names. It is removed when this value is dropped.
pub struct PidFile(PathBuf);

impl PidFile {
    pub fn create(settings: &Settings) -> Result<Option<Self>> {
        let Some(path) = settings.text("pid_file") else {
            return Ok(None);
        };
        fs::write(path, std::process::id().to_string()).map_err(|cause| {
            settings.refuse("pid_file", format_args!("cannot write it: {cause}"))
        })?;
        Ok(Some(Self(path.into())))
    }
}

impl Drop for PidFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}
