//! Tests of workloads and sidecars that get their identities from a real SPIRE.
//!
//! `scripts/interop` cannot install SPIRE. The tests run only if `MESHPACT_SPIRE_DIR` has the directory of
//! `spire-server` and `spire-agent`, and otherwise report that they were skipped.

use std::{env, fs, net::SocketAddr, path::PathBuf, time::Duration};

use meshpact::{
    Cluster, Mesh, Target, Workload,
    parts::{TrustBundle, WorkloadApi},
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    api::{connect_remote, send_request},
    host::MESHPACT,
    process::{Process, command, run},
    support::*,
};

const AGENT_ID: &str = "spiffe://corp.example/agent";

/// A SPIRE server and one agent.
struct Spire {
    programs: PathBuf,
    processes: Vec<Process>,
    directory: TempDir,
}

impl Spire {
    /// Starts SPIRE, which gives this user an identity for each of `paths`.
    async fn start(paths: &[&str]) -> Option<Self> {
        let Some(programs) = env::var_os("MESHPACT_SPIRE_DIR") else {
            eprintln!("skipped: MESHPACT_SPIRE_DIR is not set");
            return None;
        };
        let mut spire = Self {
            programs: programs.into(),
            processes: Vec::new(),
            directory: TempDir::new().unwrap(),
        };
        let root = spire.directory.path().display().to_string();
        let port = free_port();
        let server = format!(
            r#"server {{
                 bind_address = "127.0.0.1"  bind_port = {port}  socket_path = "{root}/server.sock"
                 trust_domain = "corp.example"  data_dir = "{root}/server"
                 experimental {{ cache_reload_interval = "500ms" }}
               }}
               plugins {{
                 DataStore "sql" {{ plugin_data {{ database_type = "sqlite3"  connection_string = "{root}/db" }} }}
                 KeyManager "memory" {{ plugin_data {{}} }}
                 NodeAttestor "join_token" {{ plugin_data {{}} }}
               }}"#
        );
        spire.launch("spire-server", &server);
        eventually(async || spire.try_server("healthcheck").await.is_ok()).await;
        let token = spire
            .server(&format!("token generate -spiffeID {AGENT_ID}"))
            .await;
        let token = token.trim_start_matches("Token: ");
        fs::write(
            format!("{root}/bundle.pem"),
            spire.server("bundle show").await,
        )
        .unwrap();
        for path in paths {
            spire.register(path).await;
        }
        let agent = format!(
            r#"agent {{
                 server_address = "127.0.0.1"  server_port = {port}  socket_path = "{root}/agent.sock"
                 trust_domain = "corp.example"  data_dir = "{root}/agent"  join_token = "{token}"
                 trust_bundle_path = "{root}/bundle.pem"
                 experimental {{ sync_interval = "500ms" }}
               }}
               plugins {{
                 KeyManager "memory" {{ plugin_data {{}} }}
                 NodeAttestor "join_token" {{ plugin_data {{}} }}
                 WorkloadAttestor "unix" {{ plugin_data {{}} }}
               }}"#
        );
        spire.launch("spire-agent", &agent);
        // The agent may learn of the entries one by one.
        let fetch_all = async || {
            let mut fetch = command(spire.programs.join("spire-agent"));
            fetch.args(["api", "fetch", "-socketPath", &format!("{root}/agent.sock")]);
            let listing = run(fetch).await.unwrap_or_default();
            paths.iter().all(|path| listing.contains(path))
        };
        eventually(fetch_all).await;
        Some(spire)
    }

    fn launch(&mut self, program: &str, config: &str) {
        let file = self.directory.path().join(format!("{program}.conf"));
        fs::write(&file, config).unwrap();
        let mut launch = command(self.programs.join(program));
        launch.args(["run", "-config"]).arg(file);
        self.processes.push(Process::spawn(launch));
    }

    async fn register(&self, path: &str) {
        let user = fs::metadata(&self.directory).map(|it| std::os::unix::fs::MetadataExt::uid(&it));
        let mut flags = format!(
            "entry create -parentID {AGENT_ID} -spiffeID spiffe://corp.example{path} -entryID={} \
             -selector unix:uid:{} -x509SVIDTTL 20",
            path.replace('/', "-"),
            user.unwrap()
        );
        if path.starts_with("/agent/server") {
            flags += " -dns server.east.peering.corp.example";
        }
        self.server(&flags).await;
    }

    async fn try_server(&self, arguments: &str) -> Result<String, String> {
        let mut cli = command(self.programs.join("spire-server"));
        cli.args(arguments.split_whitespace());
        cli.arg("-socketPath")
            .arg(self.directory.path().join("server.sock"));
        run(cli).await
    }

    async fn server(&self, arguments: &str) -> String {
        self.try_server(arguments).await.unwrap()
    }

    fn address(&self) -> String {
        format!("unix://{}/agent.sock", self.directory.path().display())
    }

    async fn connect(&self) -> meshpact::Result<WorkloadApi> {
        WorkloadApi::builder(&self.address()).connect().await
    }
}

fn expiry_of(workload: &Workload) -> String {
    let metrics = workload.metrics().to_string();
    let line = metrics
        .lines()
        .find(|line| line.starts_with("meshpact_certificate_expiry"));
    line.unwrap().into()
}

/// Makes a new call every 150 ms until `condition` holds, and asserts that each succeeds.
async fn call_until(caller: &Workload, target: &Target, mut condition: impl FnMut() -> bool) {
    let mut pace = tokio::time::interval(Duration::from_millis(150));
    eventually(async || {
        pace.tick().await;
        assert!(can_call(caller, target).await);
        condition()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs SPIRE; set MESHPACT_SPIRE_DIR and run scripts/interop"]
async fn two_workloads_call_each_other_under_intentions_through_a_rotation_of_spires_root() {
    let Some(spire) = Spire::start(&["/ns/shop/sa/web", "/ns/shop/sa/db"]).await else {
        return;
    };
    let builder = Cluster::builder("east").identity(spire.connect().await.unwrap());
    let east = builder.without_peering_port().start().await.unwrap();
    // The second workload has a connection of its own to the API, as another process would.
    let other: Mesh = east
        .to_builder()
        .identity(spire.connect().await.unwrap())
        .build()
        .unwrap();
    let [web_name, db_name] = ["web", "db"].map(|name| Target::from(name).namespace("shop"));
    let web = east.workload(&web_name).await.unwrap();
    let db = other.workload(&db_name).await.unwrap();
    assert_eq!(web.id().to_string(), "spiffe://corp.example/ns/shop/sa/web");
    for workload in [&web, &db] {
        serve_echo(workload.listen("127.0.0.1:0").await.unwrap());
    }
    assert!(!can_call(&web, &db_name).await);
    let source = meshpact::Source::from("web").namespace("shop");
    east.intentions().allow(source, &db_name).await.unwrap();
    assert!(can_call(&web, &db_name).await && !can_call(&db, &web_name).await);

    let roots = east.identity().roots().await.unwrap();
    let old_root = roots.get().roots()[0].clone();
    let prepared = spire
        .server("localauthority x509 prepare -output json")
        .await;
    let prepared: Value = serde_json::from_str(&prepared).unwrap();
    call_until(&web, &db_name, || roots.get().roots().len() == 2).await;
    let id = prepared["prepared_authority"]["authority_id"]
        .as_str()
        .unwrap();
    spire
        .server(&format!("localauthority x509 activate -authorityID {id}"))
        .await;
    let is_new = |roots: &TrustBundle| roots.roots()[0] != old_root;
    call_until(&web, &db_name, || is_new(&roots.get())).await;
    let before = [&web, &db].map(expiry_of);
    call_until(&web, &db_name, || {
        expiry_of(&web) != before[0] && expiry_of(&db) != before[1]
    })
    .await;

    spire.server("entry delete -entryID=-ns-shop-sa-web").await;
    wait_for_value(Ok(web.readiness()), |is_ready| !is_ready).await;
    assert!(!can_call(&web, &db_name).await && *db.readiness().get());
}

#[tokio::test]
#[ignore = "needs SPIRE; set MESHPACT_SPIRE_DIR and run scripts/interop"]
async fn a_server_a_gateway_and_a_sidecar_on_spire_serve_a_peer() {
    let paths = [
        "/ns/default/sa/db",
        "/agent/server/dc/east",
        "/gateway/mesh/dc/east",
    ];
    let Some(spire) = Spire::start(&paths).await else {
        return;
    };
    let http = SocketAddr::from(([127, 0, 0, 1], free_port()));
    let start = async |arguments: &str| {
        let mut program = command(MESHPACT);
        program.args(arguments.split_whitespace());
        program.args([
            "--http-addr",
            &http.to_string(),
            "--workload-api",
            &spire.address(),
        ]);
        let mut process = Process::spawn(program);
        eventually(async || {
            process.assert_running();
            process.log().contains(" is ready")
        })
        .await;
        process
    };
    let _server = start(
        "server --dev --default-intention-policy deny --datacenter east --grpc-addr 127.0.0.1:0 \
         --dns-addr 127.0.0.1:0",
    )
    .await;
    let east = connect_remote(http).await;
    let sidecar_port = free_port();
    let db = json!({
        "Name": "db",
        "Address": "127.0.0.1",
        "Port": serve_plain_echo().await,
        "Connect": {"SidecarService": {"Port": sidecar_port}},
    });
    let registered = send_request(http, "PUT", "agent/service/register", &[], db.to_string()).await;
    assert_eq!(registered.status, 200, "{}", registered.text);
    let _sidecar = start("sidecar --sidecar-for db").await;
    let _gateway = start(&format!("gateway --address 127.0.0.1:{}", free_port())).await;

    let west = cluster("west").await;
    let token = east.peerings().generate_token("west").await.unwrap();
    west.peerings().establish("east", &token).await.unwrap();
    export_and_allow(&east, "db", "west").await;
    let web = workload(&west, "web").await;
    eventually(async || can_call(&web, Target::peer("east", "db")).await).await;
    let stream = web.connect(Target::peer("east", "db")).await.unwrap();
    assert_eq!(
        stream.server_id().to_string(),
        "spiffe://corp.example/ns/default/sa/db"
    );
    let without_api = east.workload("web").await.unwrap_err();
    let leaf = send_request(http, "GET", "agent/connect/ca/leaf/db", &[], String::new()).await;
    assert!(
        leaf.status != 200 && leaf.text.contains("issues no certificates"),
        "{}",
        leaf.text
    );
    assert!(
        without_api.to_string().contains("Workload API"),
        "{without_api}"
    );
}
