//! Starting, asking and stopping processes.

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

/// An address that something else is listening on.
pub fn taken_address() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub fn program(arguments: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.env_clear().args(arguments.split_whitespace());
    command
}

#[derive(Debug)]
pub struct CommandOutput {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    #[track_caller]
    pub fn success_stdout(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub fn fails_with(self, fragment: &str) {
        assert!(
            self.code == Some(1) && self.stderr.contains(fragment),
            "wanted {fragment:?}: {self:?}"
        );
    }
}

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
    let output = soon(output).await.unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    CommandOutput {
        code: output.status.code(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

/// Killed when dropped.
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

    pub async fn start(command: Command) -> Self {
        let mut process = Self::spawn(command);
        process.wait_for_log(" is ready").await;
        process
    }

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

/// A durable server, which can be started again as it was.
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

    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = Process::start(program(&self.arguments)).await;
    }

    pub fn temp_dir(&self) -> &Path {
        self.directory.path()
    }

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

    /// Registers `name` at `port` with a sidecar on `mesh`, and with `upstreams` as HCL objects.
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

/// `east`, which issued the token, and `west`.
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

pub async fn echoes_at(address: SocketAddr) -> bool {
    match TcpStream::connect(address).await {
        Ok(mut socket) => echoes(&mut socket).await,
        Err(_) => false,
    }
}

/// The whole answer to a `GET`, head and body.
pub async fn http_get(address: SocketAddr, path: &str) -> String {
    let mut socket = TcpStream::connect(address).await.unwrap();
    let mut response = String::new();
    socket
        .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
        .await
        .unwrap();
    soon(socket.read_to_string(&mut response)).await.unwrap();
    response
}
