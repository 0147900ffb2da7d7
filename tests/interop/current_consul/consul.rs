//! A Consul server that keeps its state in memory, and listens only on loopback ports.

use std::{
    env, fs,
    io::{self, Write},
    net::SocketAddr,
    path::PathBuf,
    process::Command,
    thread,
};

use meshpact::{Cluster, Mesh, Remote};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    api::{Reply, json_string, send_request, try_send_request},
    process::{Process, command, installed_path},
    support::{PemFiles, eventually, free_port, wait_for_value, with_timeout},
};

pub const PATH_VARIABLE: &str = "MESHPACT_CURRENT_CONSUL";
/// The token of every request that sets a test up. Consul ignores it unless ACLs are enabled.
pub const MANAGEMENT_TOKEN: &str = "0b8f6a52-41c7-4d0e-8a39-6d6573687061";

/// The only server of a datacenter, which is also the agent of the datacenter's services.
pub struct Consul {
    pub datacenter: &'static str,
    pub http: SocketAddr,
    /// The address from which Envoy gets its configuration.
    pub xds: SocketAddr,
    directory: TempDir,
    _process: Process,
}

/// Returns whether the test must be skipped for lack of a Consul, and if so reports that.
pub fn is_skipped() -> bool {
    let is_unset = env::var_os(PATH_VARIABLE).is_none_or(|path| path.is_empty());
    if is_unset {
        let test = thread::current().name().unwrap_or("a test").to_owned();
        let notice = format!("skipped {test}: set {PATH_VARIABLE} to Consul 1.14 or later\n");
        // The test harness would capture the output of `eprintln!`, and hide it.
        io::stderr().write_all(notice.as_bytes()).unwrap();
    }
    is_unset
}

pub fn loopback(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

impl Consul {
    /// Starts a server without ACLs, which allows the calls that no intention covers.
    pub async fn start(datacenter: &'static str) -> Self {
        Self::with_settings(datacenter, json!({})).await
    }

    /// Starts a server whose ACLs, and so also its intentions, deny by default.
    pub async fn with_acls(datacenter: &'static str) -> Self {
        let tokens = json!({"initial_management": MANAGEMENT_TOKEN, "agent": MANAGEMENT_TOKEN});
        let acl = json!({"enabled": true, "default_policy": "deny", "tokens": tokens});
        Self::with_settings(datacenter, json!({"acl": acl})).await
    }

    /// Starts a server that also serves its API over HTTPS, on `port`.
    pub async fn with_https(datacenter: &'static str, port: u16, files: &PemFiles) -> Self {
        let tls = json!({"https": {"cert_file": files.certificate, "key_file": files.key}});
        Self::with_settings(datacenter, json!({"tls": tls, "ports": {"https": port}})).await
    }

    async fn with_settings(datacenter: &'static str, mut settings: Value) -> Self {
        let http = loopback(free_port());
        let xds = loopback(free_port());
        settings["disable_update_check"] = true.into();
        let ports = &mut settings["ports"];
        ports["http"] = http.port().into();
        ports["grpc"] = xds.port().into();
        for name in ["grpc_tls", "server", "serf_lan"] {
            ports[name] = free_port().into();
        }
        for name in ["dns", "serf_wan"] {
            ports[name] = (-1).into();
        }
        let directory = TempDir::new().unwrap();
        let file = directory.path().join("agent.json");
        fs::write(&file, settings.to_string()).unwrap();
        let mut agent =
            consul_command("agent -dev -bind 127.0.0.1 -client 127.0.0.1 -log-level warn");
        agent.args([
            "-node",
            datacenter,
            "-datacenter",
            datacenter,
            "-config-file",
        ]);
        agent.arg(file);
        let mut process = Process::spawn(agent);

        // The server lists itself in the catalog once it is the leader and its CA is ready.
        eventually(async || {
            process.assert_running();
            let headers = [("x-consul-token", MANAGEMENT_TOKEN)];
            let listing =
                try_send_request(http, "GET", "catalog/services", &headers, String::new());
            listing
                .await
                .is_ok_and(|it| it.status == 200 && it.text.contains("consul"))
        })
        .await;
        Self {
            datacenter,
            http,
            xds,
            directory,
            _process: process,
        }
    }

    /// Returns Consul's CLI with `args`, pointed at this server.
    pub fn cli(&self, args: &str) -> Command {
        let mut cli = consul_command(args);
        cli.env("CONSUL_HTTP_ADDR", self.http.to_string());
        cli.env("CONSUL_HTTP_TOKEN", MANAGEMENT_TOKEN);
        cli
    }

    /// Writes a file that lasts as long as the server, and returns its path.
    pub fn write_file(&self, name: &str, text: &str) -> PathBuf {
        let path = self.directory.path().join(name);
        fs::write(&path, text).unwrap();
        path
    }

    pub async fn remote(&self) -> Remote {
        self.remote_with_token(MANAGEMENT_TOKEN).await
    }

    pub async fn remote_with_token(&self, token: &str) -> Remote {
        let builder = Remote::builder().address(self.http).token(token);
        with_timeout(builder.connect()).await.unwrap()
    }

    /// Sends a request to `path`, which is relative to `/v1/`.
    pub async fn request(&self, method: &str, path: &str, body: Value) -> Reply {
        let headers = [("x-consul-token", MANAGEMENT_TOKEN)];
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        send_request(self.http, method, path, &headers, body).await
    }

    pub async fn get(&self, path: &str) -> Value {
        self.request("GET", path, Value::Null).await.json()
    }

    pub async fn put(&self, path: &str, body: Value) -> Value {
        self.request("PUT", path, body).await.json()
    }

    /// Writes the config entry of `kind` and `name`, with `fields`.
    pub async fn configure(&self, kind: &str, name: &str, mut fields: Value) {
        fields["Kind"] = kind.into();
        fields["Name"] = name.into();
        self.put("config", fields).await;
    }

    /// Exports `services`, and nothing else, to `peer`.
    pub async fn export(&self, services: &[&str], peer: &str) {
        let export = |name| json!({"Name": name, "Consumers": [{"Peer": peer}]});
        let services = Vec::from_iter(services.iter().map(export));
        self.configure(
            "exported-services",
            "default",
            json!({"Services": services}),
        )
        .await;
    }

    /// Peers with `dialer`, which may be another Consul. Each side names the other after its
    /// datacenter.
    pub async fn accept_peer(&self, dialer: &Mesh) {
        let request = json!({"PeerName": dialer.datacenter().as_str()});
        let mut token = None;
        // A new server cannot issue a token until it has a certificate for its peering port.
        eventually(async || {
            let reply = self.request("POST", "peering/token", request.clone()).await;
            token = (reply.status == 200).then(|| json_string(&reply.json()["PeeringToken"]));
            token.is_some()
        })
        .await;
        let token = token.unwrap().parse().unwrap();
        let peerings = dialer.peerings();
        // The dialer's first attempts can fail for the same reason.
        eventually(async || peerings.establish(self.datacenter, &token).await.is_ok()).await;
        self.wait_for_roots(dialer).await;
    }

    /// Peers with `acceptor`, using a token that `acceptor` issues.
    pub async fn dial_peer(&self, acceptor: &Cluster) {
        let token = acceptor.peerings().generate_token(self.datacenter).await;
        let name = acceptor.datacenter().as_str();
        let request = json!({"PeerName": name, "PeeringToken": token.unwrap().expose()});
        self.request("POST", "peering/establish", request)
            .await
            .json();
        self.wait_for_roots(acceptor).await;
    }

    /// Waits until this server and `peer` have each other's roots.
    async fn wait_for_roots(&self, peer: &Mesh) {
        wait_for_value(peer.peerings().bundles().await, |bundles| {
            !bundles.is_empty()
        })
        .await;
        let path = format!("peering/{}", peer.datacenter());
        eventually(async || {
            let peering = self.get(&path).await;
            peering["State"] == "ACTIVE" && peering["PeerCAPems"][0].is_string()
        })
        .await;
    }
}

fn consul_command(args: &str) -> Command {
    let mut consul = command(installed_path(PATH_VARIABLE));
    consul.args(args.split(' ')).env("CHECKPOINT_DISABLE", "1");
    consul
}
