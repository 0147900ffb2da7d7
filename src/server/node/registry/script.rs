//! Runs the program of a script check.
//!
//! The commands come only from the node's own files, and are held only in memory. The stored check
//! just says that it is a script check.

use std::{collections::HashMap, process::Stdio, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::{Child, Command},
};

use super::{LocalRegistry, probe::CheckResult};
use crate::{
    model::{Health, Partition, check::MAX_OUTPUT_BYTES},
    runtime::{
        clock,
        error::{Quoted, Result, error},
    },
};

/// The time limit for a script whose check sets none. This is Consul's default.
pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// The program and the arguments of each script check, by the check's partition and ID.
pub(super) type Scripts = HashMap<(Partition, String), Vec<String>>;

/// A running script. Dropping this value kills the script, and the processes that it has started.
struct RunningScript(Child);

impl LocalRegistry {
    /// Runs the script of the check `id` once. As in Consul and Nagios, the exit code 0 is passing,
    /// 1 is a warning, and anything else is critical.
    pub(super) async fn run_script(&self, id: &str, timeout: Duration) -> Result<CheckResult> {
        // A node starts its stored checks before it loads its files.
        let scripts = self.scripts.clone().wait_for(Option::is_some).await;
        let key = (self.partition.clone(), id.to_owned());
        let command = Option::as_ref(&scripts).and_then(|scripts| scripts.get(&key)?.split_first());
        let (program, arguments) =
            command.ok_or_else(|| error!(NotFound, "this node's files define no such script"))?;
        let script = RunningScript::start(program, arguments)
            .map_err(|cause| error!(Invalid, "cannot run {}: {cause}", Quoted(program)))?;
        clock::with_timeout(timeout, "the script", script.finish()).await
    }
}

impl RunningScript {
    fn start(program: &str, arguments: &[String]) -> std::io::Result<Self> {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        // The script leads a process group of its own, which can be killed as a whole.
        #[cfg(unix)]
        command.process_group(0);
        command.spawn().map(Self)
    }

    async fn finish(mut self) -> Result<CheckResult> {
        let (stdout, stderr) = tokio::join!(
            read_start_of(self.0.stdout.take()),
            read_start_of(self.0.stderr.take())
        );
        let status = self.0.wait().await;
        let status = status.map_err(|cause| error!(Internal, "lost the script: {cause}"))?;
        let health = match status.code() {
            Some(0) => Health::Passing,
            Some(1) => Health::Warning,
            _ => Health::Critical,
        };
        let mut output = String::from_utf8_lossy(&[stdout, stderr].concat()).into_owned();
        if output.is_empty() && health != Health::Passing {
            output = format!("the script ended with {status}");
        }
        Ok((health, output))
    }
}

#[cfg(unix)]
impl Drop for RunningScript {
    fn drop(&mut self) {
        use rustix::process::{Pid, Signal, kill_process_group};

        // A script that has been waited for has no ID, since another process may have it by now.
        if let Some(group) = self
            .0
            .id()
            .and_then(|id| Pid::from_raw(id.try_into().ok()?))
        {
            _ = kill_process_group(group, Signal::KILL);
        }
    }
}

/// Reads `pipe` to its end, so that the script is never blocked, and returns the first bytes.
async fn read_start_of(pipe: Option<impl AsyncRead + Unpin>) -> Vec<u8> {
    let mut start = Vec::new();
    if let Some(mut pipe) = pipe {
        let mut limited = (&mut pipe).take(MAX_OUTPUT_BYTES as u64);
        _ = limited.read_to_end(&mut start).await;
        _ = tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await;
    }
    start
}
