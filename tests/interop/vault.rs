//! Tests of a server whose certificates a real Vault signs.

use std::{
    fs,
    io::Read,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use meshpact::{
    Cluster,
    ErrorKind::{Denied, Invalid},
    Mesh, Remote, Target,
    parts::{ExternalCa, TrustBundle, VaultCa},
};
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    api::{connect_remote, send_request},
    host::MESHPACT,
    process::{Process, command, installed_path, run},
    support::*,
};

const ROOT_TOKEN: &str = "root";

/// A Vault with TLS, and with an intermediate CA at the mount `mesh-pki`.
struct Vault {
    process: Process,
    url: String,
    directory: TempDir,
}

impl Vault {
    async fn start() -> Self {
        let directory = TempDir::new().unwrap();
        let address = format!("127.0.0.1:{}", free_port());
        let mut server = command(installed_path("MESHPACT_VAULT"));
        server.args([
            "server",
            "-dev-tls",
            "-dev-no-store-token",
            "-dev-root-token-id",
            ROOT_TOKEN,
        ]);
        server
            .args(["-dev-listen-address", &address, "-dev-tls-cert-dir"])
            .arg(directory.path());
        server.env(
            "VAULT_CLUSTER_ADDR",
            format!("https://127.0.0.1:{}", free_port()),
        );
        let mut vault = Self {
            process: Process::spawn(server),
            url: format!("https://{address}"),
            directory,
        };
        eventually(async || {
            vault.process.assert_running();
            vault.process.log().contains("Development mode should NOT")
        })
        .await;
        vault.shell(
            "vault secrets enable -path=root -max-lease-ttl=87600h pki
             vault write root/root/generate/internal common_name=Root ou=Security,Platform ttl=87600h
             vault secrets enable -path=mesh-pki -max-lease-ttl=8760h pki
             vault write -field=csr mesh-pki/intermediate/generate/internal common_name=Mesh key_type=ec >csr
             vault write -field=certificate root/root/sign-intermediate csr=@csr format=pem_bundle ttl=8760h >pem
             vault write mesh-pki/intermediate/set-signed certificate=@pem",
        )
        .await;
        // The role, the policy and the token are those of the manual.
        let manual = include_str!("../../docs/identity.md");
        let (_, rest) = manual.split_once("```sh\nvault write").unwrap();
        let (script, _) = rest.split_once("```").unwrap();
        vault.shell(&format!("vault write{script}")).await;
        vault
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Runs `script` as Vault's administrator.
    async fn shell(&self, script: &str) -> String {
        let mut shell = command("sh");
        let program = installed_path("MESHPACT_VAULT");
        let script = format!("vault() {{ '{}' \"$@\"; }}\n{script}", program.display());
        shell.args(["-ec", &script]).current_dir(&self.directory);
        shell
            .env("VAULT_ADDR", &self.url)
            .env("VAULT_TOKEN", ROOT_TOKEN);
        shell.env("VAULT_CACERT", self.path("vault-ca.pem"));
        run(shell).await.unwrap()
    }

    fn flags(&self) -> String {
        format!(
            "--vault-addr {} --vault-pki-path mesh-pki --vault-token-file {} --vault-ca-file {}",
            self.url,
            self.path("vault-token").display(),
            self.path("vault-ca.pem").display()
        )
    }

    fn ca(&self, token: &str) -> VaultCa {
        let builder = VaultCa::builder(&self.url, "mesh-pki").token(token);
        builder.ca_file(self.path("vault-ca.pem")).build().unwrap()
    }

    async fn is_signing_root_of(&self, mesh: &Mesh) -> bool {
        let root = self
            .shell("vault read -field=certificate root/cert/ca")
            .await;
        let root = TrustBundle::from_pem("any".parse().unwrap(), &[root]).unwrap();
        mesh.identity().roots().await.unwrap().get().roots()[0] == root.roots()[0]
    }
}

/// A `meshpact server` that keeps its addresses and its data directory across restarts.
struct Server {
    process: Option<Process>,
    http: std::net::SocketAddr,
    flags: String,
    _directory: TempDir,
}

impl Server {
    async fn start(flags: &str) -> Self {
        let directory = TempDir::new().unwrap();
        let http = ([127, 0, 0, 1], free_port()).into();
        let mut server = Self {
            process: None,
            http,
            flags: format!(
                "server --datacenter east --trust-domain east.example --data-dir {}/data \
                 --http-addr {http} --grpc-addr 127.0.0.1:{} --dns-addr 127.0.0.1:0",
                directory.path().display(),
                free_port()
            ),
            _directory: directory,
        };
        server.restart(flags).await;
        server
    }

    async fn restart(&mut self, flags: &str) {
        self.process = None;
        let mut server = command(MESHPACT);
        server.args(format!("{} {flags}", self.flags).split_whitespace());
        let process = self.process.insert(Process::spawn(server));
        eventually(async || {
            process.assert_running();
            process.log().contains(" is ready")
        })
        .await;
    }

    async fn metric(&self, name: &str) -> f64 {
        let reply = send_request(
            self.http,
            "GET",
            "agent/metrics?format=prometheus",
            &[],
            Default::default(),
        )
        .await;
        metric_value(reply.text, name)
    }

    async fn snapshot_holds_a_key(&self) -> bool {
        let directory = TempDir::new().unwrap();
        let file = directory.path().join("snapshot");
        let mut save = command(MESHPACT);
        save.args(["snapshot", "save", "--http-addr", &self.http.to_string()])
            .arg(&file);
        run(save).await.unwrap();
        let mut archive = Vec::new();
        flate2::read::GzDecoder::new(fs::File::open(file).unwrap())
            .read_to_end(&mut archive)
            .unwrap();
        let archive = String::from_utf8_lossy(&archive);
        assert!(archive.contains("BEGIN CERTIFICATE"));
        archive.contains("PRIVATE KEY")
    }
}

/// Calls that go both ways between two clusters, and within each, until they are stopped.
struct Traffic {
    rounds: Arc<AtomicUsize>,
    task: tokio::task::JoinHandle<()>,
    _gateway: meshpact::Gateway,
}

impl Traffic {
    /// Peers the clusters and starts the calls.
    async fn start(east: &Remote, west: &Cluster) -> Self {
        let gateway = meshpact::Gateway::builder(east)
            .bind("127.0.0.1:0")
            .await
            .unwrap();
        let token = east.peerings().generate_token("west").await.unwrap();
        west.peerings().establish("east", &token).await.unwrap();
        let mut calls = Vec::new();
        for (local, remote) in [(&**east, &**west), (west, east)] {
            export_and_allow(remote, "db", local.datacenter().as_str()).await;
            remote.intentions().allow("web", "db").await.unwrap();
            echo_service(remote, "db").await;
            calls.push((
                workload(local, "web").await,
                Target::peer(remote.datacenter().as_str(), "db"),
            ));
            calls.push((workload(remote, "web").await, "db".into()));
        }
        for (caller, target) in &calls {
            eventually(async || can_call(caller, target).await).await;
        }
        let rounds = Arc::new(AtomicUsize::new(0));
        let counter = rounds.clone();
        let task = tokio::spawn(async move {
            // The pace is too slow for calls to share a connection, so each has a handshake of its own.
            let mut pace = tokio::time::interval(std::time::Duration::from_millis(150));
            loop {
                pace.tick().await;
                for (caller, target) in &calls {
                    assert!(can_call(caller, target).await, "{caller:?} to {target:?}");
                }
                counter.fetch_add(1, SeqCst);
            }
        });
        Self {
            rounds,
            task,
            _gateway: gateway,
        }
    }

    async fn assert_no_call_has_failed(&self) {
        let rounds = self.rounds.load(SeqCst);
        eventually(async || {
            assert!(!self.task.is_finished(), "a call failed");
            self.rounds.load(SeqCst) > rounds + 1
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs Vault; run scripts/interop"]
async fn a_server_on_vault_issues_certificates_and_peers_and_its_snapshot_holds_no_key() {
    let mut vault = Vault::start().await;
    let flags = format!(
        "{} --id-mapping /ns/{{namespace}}/sa/{{service}}",
        vault.flags()
    );
    let server = Server::start(&flags).await;
    let east = connect_remote(server.http).await;
    let west = cluster("west").await;
    let traffic = Traffic::start(&east, &west).await;
    assert!(vault.is_signing_root_of(&east).await && !server.snapshot_holds_a_key().await);
    assert_eq!(server.metric("meshpact_ca_available").await, 1.0);

    vault.shell("vault operator seal").await;
    assert!(east.workload("new").await.is_err());
    eventually(async || server.metric("meshpact_ca_available").await == 0.0).await;
    traffic.assert_no_call_has_failed().await;

    let log = vault.process.log();
    let key = log
        .split_once("Unseal Key: ")
        .unwrap()
        .1
        .lines()
        .next()
        .unwrap();
    vault.shell(&format!("vault operator unseal '{key}'")).await;
    eventually(async || server.metric("meshpact_ca_available").await == 1.0).await;
    workload(&east, "new").await;
    vault.process.assert_running();
    let token = fs::read_to_string(vault.path("vault-token")).unwrap();
    assert!(!server.process.unwrap().log().contains(token.trim()));
}

#[tokio::test]
#[ignore = "needs Vault; run scripts/interop"]
async fn a_running_peered_server_moves_to_vault_with_no_failed_call() {
    let vault = Vault::start().await;
    let mut server = Server::start("").await;
    let east = connect_remote(server.http).await;
    let west = cluster("west").await;
    let traffic = Traffic::start(&east, &west).await;
    assert!(server.snapshot_holds_a_key().await);

    server.restart(&vault.flags()).await;
    eventually(async || vault.is_signing_root_of(&east).await).await;
    assert!(!server.snapshot_holds_a_key().await);
    // The old root can be retired only after every workload has had the time to replace its certificate.
    let mut pace = tokio::time::interval(std::time::Duration::from_secs(1));
    eventually(async || {
        pace.tick().await;
        east.identity()
            .rotate(meshpact::Rotation::RetireOld)
            .await
            .is_ok()
    })
    .await;
    wait_for_value(west.peerings().bundles().await, |it| {
        it[0].bundle.roots().len() == 1
    })
    .await;
    traffic.assert_no_call_has_failed().await;
}

#[tokio::test]
#[ignore = "needs Vault; run scripts/interop"]
async fn a_token_is_renewed_and_a_wrong_setting_fails_the_start_with_its_cause() {
    let vault = Vault::start().await;
    let token = vault
        .shell("vault token create -field=token -policy=meshpact -period=6s")
        .await;
    let ca = vault.ca(&token);
    eventually(async || {
        ca.chain().await.unwrap();
        let status = vault
            .shell(&format!("vault token lookup -format=json {token}"))
            .await;
        serde_json::from_str::<Value>(&status).unwrap()["data"]["last_renewal"].is_string()
    })
    .await;

    let start = async |ca, domain| {
        Cluster::builder("east")
            .trust_domain(domain)
            .external_ca(ca)
            .start()
            .await
    };
    assert_error(
        start(vault.ca("revoked"), "east.example").await,
        Denied,
        "permission denied",
    );
    assert_error(
        start(vault.ca(ROOT_TOKEN), "other.example").await,
        Invalid,
        "not allowed by this role",
    );
    let plaintext = VaultCa::builder("http://vault.corp.example:8200", "pki")
        .token("t")
        .build();
    assert_error(plaintext, Invalid, "must be https://");
}
