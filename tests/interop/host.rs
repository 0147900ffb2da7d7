//! Starts a Consul agent or a meshpact server, and runs the `consul` and `meshpact` CLIs against
//! it.

use std::{ffi::OsStr, fs, net::SocketAddr, path::PathBuf, process::Command};

use meshpact::{Remote, RemoteBuilder};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};

use crate::{
    api::{Reply, send_request},
    process::{Process, command, installed_path, run},
    support::{echo, echoes, eventually, free_port},
};

pub const MESHPACT: &str = env!("CARGO_BIN_EXE_meshpact");
const MASTER_TOKEN: &str = "5c1f0d0e-7a57-4b0b-9d5e-6d6573687061";

/// A running Consul agent or meshpact server, with a working directory for the commands that tests
/// run against it.
pub struct Host {
    process: Process,
    address: SocketAddr,
    dns: u16,
    token: Option<String>,
    directory: TempDir,
}

/// A plain TCP echo service whose definition includes a sidecar with one upstream.
pub struct EchoApp {
    /// The name of the file that holds the service definition.
    pub file: String,
    pub upstream_port: u16,
}

/// Where the CLIs get their ACL token from.
enum TokenSource {
    None,
    Master,
    Bootstrap,
}

impl Host {
    pub async fn consul_agent() -> Self {
        Self::agent("", TokenSource::None).await
    }

    /// Starts a Consul agent with ACLs enabled. The CLIs use the master token.
    pub async fn consul_agent_with_acls(default_policy: &str) -> Self {
        let tokens = format!(r#"tokens {{ master = "{MASTER_TOKEN}", agent = "{MASTER_TOKEN}" }}"#);
        let acl =
            format!(r#"acl {{ enabled = true, default_policy = "{default_policy}", {tokens} }}"#);
        Self::agent(&acl, TokenSource::Master).await
    }

    async fn agent(settings: &str, token: TokenSource) -> Self {
        let [http, dns, server, serf] = [(); 4].map(|()| free_port());
        let enabled_ports =
            format!("http = {http}, dns = {dns}, server = {server}, serf_lan = {serf}");
        let ports = format!("ports {{ {enabled_ports}, serf_wan = -1, grpc = -1, https = -1 }}");
        let mut agent = command(consul());
        agent.args(
            "agent -dev -node agent -bind 127.0.0.1 -client 127.0.0.1 -log-level info".split(' '),
        );
        agent
            .arg("-hcl")
            .arg(format!("disable_update_check = true\n{ports}\n{settings}"));
        Self::start(agent, http, dns, token).await
    }

    /// Starts a meshpact server whose default intention policy is deny.
    pub async fn meshpact_server() -> Self {
        Self::meshpact_server_in("dc1").await
    }

    pub async fn meshpact_server_in(datacenter: &str) -> Self {
        Self::server(&format!("--datacenter {datacenter}"), TokenSource::None).await
    }

    pub async fn meshpact_server_with_acls() -> Self {
        Self::server("--acl", TokenSource::Bootstrap).await
    }

    async fn server(settings: &str, token: TokenSource) -> Self {
        let http = free_port();
        let dns = free_port();
        let mut server = command(MESHPACT);
        server.args(
            "server --dev --default-intention-policy deny --grpc-addr 127.0.0.1:0".split(' '),
        );
        server.args([
            format!("--http-addr=127.0.0.1:{http}"),
            format!("--dns-addr=127.0.0.1:{dns}"),
        ]);
        server.arg("--node=agent").args(settings.split(' '));
        Self::start(server, http, dns, token).await
    }

    /// Starts Consul and our server, and returns them in that order. Running a test on Consul first
    /// shows that its expectations are right.
    pub async fn both() -> [Self; 2] {
        tokio::join!(Self::consul_agent(), Self::meshpact_server()).into()
    }

    /// Like [`Self::both`], but with ACLs that deny by default. The CLIs use the token that
    /// `consul acl bootstrap` printed.
    pub async fn both_with_acls() -> [Self; 2] {
        let acl = r#"acl { enabled = true, default_policy = "deny" }"#;
        tokio::join!(
            Self::agent(acl, TokenSource::Bootstrap),
            Self::meshpact_server_with_acls()
        )
        .into()
    }

    async fn start(server: Command, http: u16, dns: u16, token: TokenSource) -> Self {
        let process = Process::spawn(server);
        let address = SocketAddr::from(([127, 0, 0, 1], http));
        let master = matches!(token, TokenSource::Master).then(|| MASTER_TOKEN.into());
        let mut host = Self {
            process,
            address,
            dns,
            token: master,
            directory: TempDir::new().unwrap(),
        };
        // Consul serves requests before its CA is ready. It lists itself in the catalog only
        // afterwards, so wait for that.
        eventually(async || {
            host.process.assert_running();
            if TcpStream::connect(host.address).await.is_err() {
                return false;
            }
            if matches!(token, TokenSource::Bootstrap) && host.token.is_none() {
                let output = host.try_consul("acl bootstrap").await;
                host.token = output
                    .ok()
                    .map(|output| output_field(&output, "SecretID").into());
            }
            host.try_consul("catalog services")
                .await
                .is_ok_and(|output| output == "consul")
        })
        .await;
        host
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Returns the management token of a host that has ACLs.
    pub fn token(&self) -> &str {
        self.token.as_deref().unwrap()
    }

    /// Sends an HTTP request without a token. `path` is relative to `/v1/`.
    pub async fn request(&self, method: &str, path: &str, body: impl ToString) -> Reply {
        send_request(self.address, method, path, &[], body.to_string()).await
    }

    pub async fn dig(&self, args: &str) -> String {
        let mut dig = command("dig");
        dig.args(["-r", "@127.0.0.1", "-p", &self.dns.to_string()])
            .args(args.split(' '));
        run(dig)
            .await
            .unwrap_or_else(|error| panic!("dig {args}: {error}"))
    }

    /// Returns a builder for a `Remote` that connects to this host without a token.
    pub fn remote_builder(&self) -> RemoteBuilder {
        Remote::builder().address(self.address)
    }

    pub async fn remote(&self) -> Remote {
        self.remote_builder().connect().await.unwrap()
    }

    /// Returns the path of `name` in the directory in which commands run.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Writes a file in the directory in which commands run, and returns its path.
    pub fn write_file(&self, name: &str, text: &str) -> PathBuf {
        let path = self.path(name);
        fs::write(&path, text).unwrap();
        path
    }

    pub async fn consul(&self, args: &str) -> String {
        self.try_consul(args)
            .await
            .unwrap_or_else(|error| panic!("consul {args}: {error}"))
    }

    pub async fn try_consul(&self, args: &str) -> Result<String, String> {
        run(self.client(consul(), args)).await
    }

    pub async fn meshpact(&self, args: &str) -> String {
        self.try_meshpact(args)
            .await
            .unwrap_or_else(|error| panic!("meshpact {args}: {error}"))
    }

    pub async fn try_meshpact(&self, args: &str) -> Result<String, String> {
        run(self.client(MESHPACT, args)).await
    }

    pub fn spawn_consul(&self, args: &str) -> Process {
        Process::spawn(self.client(consul(), args))
    }

    pub fn consul_proxy(&self, service: &str) -> Process {
        self.spawn_consul(&format!("connect proxy -sidecar-for {service}"))
    }

    pub fn meshpact_sidecar(&self, service: &str) -> Process {
        Process::spawn(self.client(
            MESHPACT,
            &format!("sidecar --threads 1 --sidecar-for {service}"),
        ))
    }

    /// Starts an echo service and writes its definition to `NAME.hcl`. The test has to register it.
    pub async fn start_app(&self, name: &str, upstream: &str) -> EchoApp {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let sidecar_port = free_port();
        let upstream_port = free_port();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(echo(stream));
            }
        });
        let definition = format!(
            r#"service {{
              name    = "{name}"
              address = "127.0.0.1"
              port    = {port}
              tags    = ["v1"]
              connect {{
                sidecar_service {{
                  address = "127.0.0.1"
                  port    = {sidecar_port}
                  check {{
                    name     = "listening"
                    tcp      = "127.0.0.1:{sidecar_port}"
                    interval = "1s"
                  }}
                  proxy {{
                    local_service_address = "127.0.0.1"
                    config {{ bind_address = "127.0.0.1" }}
                    upstreams {{
                      destination_name   = "{upstream}"
                      local_bind_address = "127.0.0.1"
                      local_bind_port    = {upstream_port}
                    }}
                  }}
                }}
              }}
            }}"#
        );
        let file = format!("{name}.hcl");
        self.write_file(&file, &definition);
        EchoApp {
            file,
            upstream_port,
        }
    }

    /// Returns a command for `program`, with the environment variables that point a Consul client
    /// at this host.
    pub fn client(&self, program: impl AsRef<OsStr>, args: &str) -> Command {
        let mut client = command(program);
        client.args(args.split(' ')).current_dir(&self.directory);
        client.env("CONSUL_HTTP_ADDR", self.address.to_string());
        client.envs(
            self.token
                .as_ref()
                .map(|token| ("CONSUL_HTTP_TOKEN", token)),
        );
        client
    }
}

impl EchoApp {
    /// Connects to the sidecar's upstream port. Returns the connection if the upstream echoes.
    pub async fn try_connect_upstream(&self) -> Option<TcpStream> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.upstream_port))
            .await
            .ok()?;
        echoes(&mut stream).await.then_some(stream)
    }

    /// Retries until the upstream echoes, and returns that connection.
    pub async fn connect_upstream(&self) -> TcpStream {
        let mut stream = None;
        eventually(async || {
            stream = self.try_connect_upstream().await;
            stream.is_some()
        })
        .await;
        stream.unwrap()
    }
}

/// Returns the value from the `name: value` line in the output of a Consul command.
#[track_caller]
pub fn output_field<'a>(output: &'a str, name: &str) -> &'a str {
    let value = output.lines().find_map(|line| line.strip_prefix(name));
    value
        .unwrap_or_else(|| panic!("no {name} in {output}"))
        .trim_start_matches(':')
        .trim()
}

fn consul() -> PathBuf {
    installed_path("MESHPACT_CONSUL")
}
