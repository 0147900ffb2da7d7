//! Helpers that start `meshpact` processes, run commands against them and stop them.

use std::{
    fs,
    io::Write,
    net::{SocketAddr, TcpListener},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
};

use meshpact::Remote;
use tempfile::{NamedTempFile, TempDir};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::*;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_meshpact");

pub fn free_address() -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], free_port()))
}

/// Returns a listener and its address, which stays in use until the listener is dropped.
pub fn taken_address() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Returns a command that runs `meshpact` with an empty environment. `arguments` is split at
/// whitespace.
pub fn program(arguments: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.env_clear().args(arguments.split_whitespace());
    command
}

/// The exit code and output of a command that has finished.
#[derive(Debug)]
pub struct CommandOutput {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// Asserts that the command succeeded, and returns its standard output.
    #[track_caller]
    pub fn success_stdout(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    /// Asserts that the command exited with the code 1 and wrote `fragment` to standard error.
    #[track_caller]
    pub fn fails_with(self, fragment: &str) {
        assert!(
            self.code == Some(1) && self.stderr.contains(fragment),
            "wanted {fragment:?}: {self:?}"
        );
    }
}

/// Runs `command` with `input` on its standard input, and waits for it to exit.
pub async fn run_to_end(mut command: Command, input: impl Into<Vec<u8>>) -> CommandOutput {
    let input = input.into();
    let output = tokio::task::spawn_blocking(move || {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        _ = child.stdin.take().unwrap().write_all(&input);
        child.wait_with_output().unwrap()
    });
    let output = with_timeout(output).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    CommandOutput {
        code: output.status.code(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

/// A background process whose standard error goes to a log file. Dropping it kills the process, and
/// prints the log if the test is failing.
pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(mut command: Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        Self {
            child: command
                .stdin(Stdio::null())
                .stderr(log.reopen().unwrap())
                .spawn()
                .unwrap(),
            log,
        }
    }

    /// Spawns `command`, and waits until the process logs that it is ready.
    pub async fn start(command: Command) -> Self {
        let mut process = Self::spawn(command);
        process.wait_for_log(" is ready").await;
        process
    }

    /// Waits until the log contains `fragment`, and fails the test if the process exits first.
    pub async fn wait_for_log(&mut self, fragment: &str) {
        eventually(async || {
            let exited = self.child.try_wait().unwrap();
            let log = fs::read_to_string(self.log.path()).unwrap();
            assert!(
                log.contains(fragment) || exited.is_none(),
                "the process exited without logging {fragment:?}:\n{log}"
            );
            log.contains(fragment)
        })
        .await;
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    /// Returns the resident memory that is not backed by a file, in MiB.
    #[cfg(target_os = "linux")]
    pub fn anonymous_mib(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let (_, rest) = status.split_once("RssAnon:").unwrap();
        let kib: usize = rest.split_whitespace().next().unwrap().parse().unwrap();
        kib >> 10
    }

    pub fn terminate(&self) {
        self.signal("TERM");
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(
            Command::new("sh")
                .arg("-c")
                .arg(kill)
                .status()
                .unwrap()
                .success()
        );
    }

    pub fn kill(&mut self) {
        _ = self.child.kill();
        self.child.wait().unwrap();
    }

    pub async fn wait_for_exit(&mut self) -> ExitStatus {
        eventually(async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!(
                "{}",
                fs::read_to_string(self.log.path()).unwrap_or_default()
            );
        }
    }
}

/// A `meshpact server` process with a data directory, which can be restarted with the same state
/// and arguments.
pub struct Server {
    pub process: Process,
    pub http: SocketAddr,
    pub arguments: String,
    directory: TempDir,
}

impl Server {
    pub async fn start(datacenter: &str) -> Self {
        Self::with_flags(datacenter, "").await
    }

    pub async fn with_flags(datacenter: &str, flags: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let http = free_address();
        let data = directory.path().join("data");
        let arguments = format!(
            "server --datacenter {datacenter} --data-dir {} --http-addr {http} \
             --grpc-addr {} --dns-addr 127.0.0.1:0 {flags}",
            data.display(),
            free_address()
        );
        Self {
            process: Process::start(program(&arguments)).await,
            http,
            arguments,
            directory,
        }
    }

    /// Kills the server with `SIGKILL`, as in a crash, and starts it again.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = Process::start(program(&self.arguments)).await;
    }

    /// Returns a directory for the test's files. The server's state is in its subdirectory `data`.
    pub fn temp_dir(&self) -> &Path {
        self.directory.path()
    }

    /// Returns a `meshpact` command that talks to this server.
    pub fn command(&self, arguments: &str) -> Command {
        program(&format!("{arguments} --http-addr {}", self.http))
    }

    pub async fn run(&self, arguments: &str) -> CommandOutput {
        self.run_with_stdin(arguments, "").await
    }

    pub async fn run_with_stdin(
        &self,
        arguments: &str,
        input: impl Into<Vec<u8>>,
    ) -> CommandOutput {
        run_to_end(self.command(arguments), input).await
    }

    pub async fn remote(&self) -> Remote {
        Remote::builder()
            .address(self.http)
            .connect()
            .await
            .unwrap()
    }

    /// Registers the service `name` on `port`, with a sidecar on the port of `sidecar_address`.
    /// `upstreams` is a comma-separated list of HCL objects.
    pub async fn register(
        &self,
        name: &str,
        port: u16,
        sidecar_address: SocketAddr,
        upstreams: &str,
    ) {
        let sidecar = format!(
            "port = {}  proxy {{ upstreams = [{upstreams}] }}",
            sidecar_address.port()
        );
        let service = format!(r#"name = "{name}"  address = "127.0.0.1"  port = {port}"#);
        self.run_with_stdin(
            "services register -",
            format!("service {{ {service}  connect {{ sidecar_service {{ {sidecar} }} }} }}"),
        )
        .await
        .success_stdout();
    }

    /// Replaces the intentions of `destination` with one source, whose fields `source` gives in
    /// HCL.
    pub async fn write_intention(&self, destination: &str, source: &str) {
        let entry = format!(
            r#"Kind = "service-intentions"  Name = "{destination}"  Sources {{ {source} }}"#
        );
        self.run_with_stdin("config write -", entry)
            .await
            .success_stdout();
    }

    pub async fn export_all_to(&self, peer: &str) {
        let services = format!(r#"Services {{ Name = "*"  Consumers {{ Peer = "{peer}" }} }}"#);
        self.run_with_stdin(
            "config write -",
            format!(r#"Kind = "exported-services"  Name = "default"  {services}"#),
        )
        .await
        .success_stdout();
    }
}

/// Starts and peers two servers. Returns `east`, which issued the token, and `west`.
pub async fn peered_servers() -> (Server, Server) {
    let (east, west) = tokio::join!(Server::start("east"), Server::start("west"));
    west.run_with_stdin(
        "peering establish east -",
        east.run("peering token west").await.success_stdout(),
    )
    .await
    .success_stdout();
    (east, west)
}

/// Returns whether a new connection to `address` reaches an echo service.
pub async fn echoes_at(address: SocketAddr) -> bool {
    match TcpStream::connect(address).await {
        Ok(mut socket) => echoes(&mut socket).await,
        Err(_) => false,
    }
}

/// Sends a `GET` request, and returns the whole response as text, including its head.
pub async fn http_get(address: SocketAddr, path: &str) -> String {
    let mut socket = TcpStream::connect(address).await.unwrap();
    let mut response = String::new();
    socket
        .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
        .await
        .unwrap();
    with_timeout(socket.read_to_string(&mut response))
        .await
        .unwrap();
    response
}
