//! Helpers for running external programs, in the background or to completion.

use std::{
    env,
    ffi::OsStr,
    fs,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
};

use tempfile::NamedTempFile;

use crate::support::{eventually, with_timeout};

/// A program that runs in the background. Dropping this kills the program, and prints its log if
/// the test is failing.
pub struct Process {
    child: Child,
    name: String,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(mut command: Command) -> Self {
        let name = format!("{command:?}");
        let log = NamedTempFile::new().unwrap();
        let sink = || log.as_file().try_clone().unwrap();
        let child = command.stdout(sink()).stderr(sink()).spawn();
        Self {
            child: child.unwrap_or_else(|error| panic!("{name}: {error}")),
            name,
            log,
        }
    }

    pub fn assert_running(&mut self) {
        assert_eq!(
            self.child.try_wait().unwrap(),
            None,
            "{} has exited",
            self.name
        );
    }

    /// Returns everything that the program has written to stdout and stderr so far.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub async fn terminate(&mut self) {
        self.signal("TERM").await;
    }

    /// Freezes the program with SIGSTOP. The kernel still accepts connections on its behalf.
    #[cfg(unix)]
    pub async fn pause(&mut self) {
        self.signal("STOP").await;
    }

    #[cfg(unix)]
    pub async fn resume(&mut self) {
        self.signal("CONT").await;
    }

    async fn signal(&mut self, name: &str) {
        self.assert_running();
        let mut kill = command("sh");
        kill.arg("-c")
            .arg(format!("kill -{name} {}", self.child.id()));
        run(kill).await.unwrap();
    }

    pub fn kill(&mut self) {
        _ = (self.child.kill(), self.child.wait());
    }

    /// Waits for the program to exit.
    pub async fn exit(&mut self) -> ExitStatus {
        eventually(async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            eprintln!("--- {}\n{}", self.name, self.log());
        }
    }
}

/// Returns the path that `scripts/interop` has put in the environment variable `variable`.
pub fn installed_path(variable: &str) -> PathBuf {
    env::var_os(variable)
        .unwrap_or_else(|| panic!("{variable} is not set; run scripts/interop"))
        .into()
}

/// Returns a command for `program` without the developer's Consul, etcd, Vault and proxy variables, which
/// could point the program at the wrong server or through a proxy.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if ["CONSUL_", "ETCD", "VAULT_"]
            .iter()
            .any(|it| upper.starts_with(it))
            || upper.ends_with("_PROXY")
        {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::null());
    command
}

/// Runs `command` to completion. Returns its stdout if it succeeds, and its stdout followed by its
/// stderr if it fails.
pub async fn run(command: Command) -> Result<String, String> {
    let output = with_timeout(
        tokio::process::Command::from(command)
            .kill_on_drop(true)
            .output(),
    )
    .await
    .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() {
        Ok(stdout.trim().into())
    } else {
        Err((stdout + &stderr).trim().into())
    }
}
