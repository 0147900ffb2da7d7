//! A Consul agent or a meshpact server, and both command lines pointed at it.

use std::{env, ffi::OsStr, fs, path::PathBuf, process::Command};

use meshpact::{Remote, RemoteBuilder};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};

use crate::{
    process::{Process, command, run},
    support::{echo, echoes, eventually, free_port},
};

pub const MESHPACT: &str = env!("CARGO_BIN_EXE_meshpact");
const MASTER_TOKEN: &str = "5c1f0d0e-7a57-4b0b-9d5e-6d6573687061";

pub struct Host {
    process: Process,
    address: String,
    token: Option<&'static str>,
    directory: TempDir,
}

/// A plain echo service that is registered with a sidecar, which offers one upstream.
pub struct App {
    pub file: String,
    pub upstream_port: u16,
}

impl Host {
    pub async fn consul_agent() -> Self {
        Self::agent("", None).await
    }

    /// Its command lines hold the master token.
    pub async fn consul_agent_with_acls(default_policy: &str) -> Self {
        let tokens = format!(r#"tokens {{ master = "{MASTER_TOKEN}", agent = "{MASTER_TOKEN}" }}"#);
        let acl = format!(r#"acl {{ enabled = true, default_policy = "{default_policy}", {tokens} }}"#);
        Self::agent(&acl, Some(MASTER_TOKEN)).await
    }

    async fn agent(settings: &str, token: Option<&'static str>) -> Self {
        let [http, server, serf] = [(); 3].map(|()| free_port());
        let off = "serf_wan = -1, dns = -1, grpc = -1, https = -1";
        let ports = format!("ports {{ http = {http}, server = {server}, serf_lan = {serf}, {off} }}");
        let mut agent = command(consul());
        agent.args("agent -dev -node agent -bind 127.0.0.1 -client 127.0.0.1 -log-level info".split(' '));
        agent.arg("-hcl").arg(format!("disable_update_check = true\n{ports}\n{settings}"));
        Self::start(agent, http, token).await
    }

    /// It denies by default.
    pub async fn meshpact_server() -> Self {
        let (http, mut server) = (free_port(), command(MESHPACT));
        server.args("server --dev --default-intention-policy deny --grpc-addr 127.0.0.1:0".split(' '));
        server.arg(format!("--http-addr=127.0.0.1:{http}"));
        Self::start(server, http, None).await
    }

    async fn start(server: Command, port: u16, token: Option<&'static str>) -> Self {
        let (process, address) = (Process::spawn(server), format!("127.0.0.1:{port}"));
        let mut host = Self { process, address, token, directory: TempDir::new().unwrap() };
        // Consul answers before it has a certificate authority, and lists itself once it has one.
        eventually(async || {
            host.process.assert_running();
            TcpStream::connect(&host.address).await.is_ok()
                && host.try_consul("catalog services").await.is_ok_and(|said| said == "consul")
        })
        .await;
        host
    }

    /// Without a token.
    pub fn builder(&self) -> RemoteBuilder {
        Remote::builder().address(&self.address)
    }

    pub async fn remote(&self) -> Remote {
        self.builder().connect().await.unwrap()
    }

    /// Writes a file into the directory in which commands run.
    pub fn file(&self, name: &str, text: &str) -> PathBuf {
        let path = self.directory.path().join(name);
        fs::write(&path, text).unwrap();
        path
    }

    pub async fn consul(&self, args: &str) -> String {
        self.try_consul(args).await.unwrap_or_else(|error| panic!("consul {args}: {error}"))
    }

    pub async fn try_consul(&self, args: &str) -> Result<String, String> {
        run(self.client(consul(), args)).await
    }

    pub async fn meshpact(&self, args: &str) -> String {
        self.try_meshpact(args).await.unwrap_or_else(|error| panic!("meshpact {args}: {error}"))
    }

    pub async fn try_meshpact(&self, args: &str) -> Result<String, String> {
        run(self.client(MESHPACT, args)).await
    }

    pub fn consul_proxy(&self, service: &str) -> Process {
        Process::spawn(self.client(consul(), &format!("connect proxy -sidecar-for {service}")))
    }

    pub fn meshpact_sidecar(&self, service: &str) -> Process {
        Process::spawn(self.client(MESHPACT, &format!("sidecar --threads 1 --sidecar-for {service}")))
    }

    /// Starts the service and writes its definition, which is left for the test to register.
    pub async fn app(&self, name: &str, upstream: &str) -> App {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, sidecar_port, upstream_port) =
            (listener.local_addr().unwrap().port(), free_port(), free_port());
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
        self.file(&file, &definition);
        App { file, upstream_port }
    }

    fn client(&self, program: impl AsRef<OsStr>, args: &str) -> Command {
        let mut client = command(program);
        client.args(args.split(' ')).current_dir(&self.directory).env("CONSUL_HTTP_ADDR", &self.address);
        client.envs(self.token.map(|token| ("CONSUL_HTTP_TOKEN", token)));
        client
    }
}

impl App {
    /// A connection to its upstream, if that echoes.
    pub async fn try_call(&self) -> Option<TcpStream> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.upstream_port)).await.ok()?;
        echoes(&mut stream).await.then_some(stream)
    }

    /// Waits until its upstream echoes.
    pub async fn call(&self) -> TcpStream {
        let mut stream = None;
        eventually(async || {
            stream = self.try_call().await;
            stream.is_some()
        })
        .await;
        stream.unwrap()
    }
}

fn consul() -> PathBuf {
    env::var_os("MESHPACT_CONSUL").expect("MESHPACT_CONSUL is not set; run scripts/interop").into()
}
