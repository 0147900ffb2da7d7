//! Tests that a server's state survives a crash, a full disk and an upgrade from an older storage
//! format.

use std::{
    collections::BTreeSet,
    fs,
    process::Command,
    sync::{Arc, Mutex},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use meshpact::{
    Cluster, ErrorKind, Mesh, PeeringState, Source, Target,
    model::{ConfigEntry, ConfigKind, Health},
    parts::{ConfigChange, RedbStore},
};
use serde_json::{Value, json};

use crate::{harness::*, support::*};

/// Returns a `service-defaults` entry with about `padding` bytes of metadata.
fn service_defaults(name: &str, padding: usize) -> ConfigEntry {
    let meta: Value = (0..padding / 512)
        .map(|key| (format!("k{key}"), "x".repeat(512)))
        .collect();
    entry_from_json(json!({"Kind": "service-defaults", "Name": name, "Meta": meta}))
}

async fn stored_names(mesh: &Mesh) -> BTreeSet<String> {
    mesh.config()
        .list(ConfigKind::ServiceDefaults)
        .await
        .unwrap()
        .get()
        .iter()
        .map(|entry| entry.key().name().into())
        .collect()
}

#[tokio::test]
async fn kill_9_loses_no_acknowledged_write_ca_root_or_peering() {
    let (east, west) = peered_servers().await;
    let mut servers = [east, west];
    let acknowledged = [(); 2].map(|()| Arc::new(Mutex::new(BTreeSet::new())));
    let roots = async |server: &Server| {
        server
            .remote()
            .await
            .identity()
            .roots()
            .await
            .unwrap()
            .get()
    };
    let roots_before = [roots(&servers[0]).await, roots(&servers[1]).await];

    for round in 0..20 {
        let server = &mut servers[round % 2];
        let acknowledged = &acknowledged[round % 2];
        let remote = server.remote().await;
        let kill_threshold = acknowledged.lock().unwrap().len() + fastrand::usize(10..80);
        let writers = (0..8).map(|writer| {
            let remote = remote.clone();
            let acknowledged = acknowledged.clone();
            tokio::spawn(async move {
                for number in 0.. {
                    // Even-numbered writers store two entries in one write, so neither may survive
                    // a crash without the other. The other writers register an instance.
                    let pair = ["a", "b"].map(|half| format!("{half}-{round}-{writer}-{number}"));
                    let written = match writer % 2 {
                        0 => {
                            remote
                                .config()
                                .apply(
                                    pair.iter()
                                        .map(|name| ConfigChange::put(service_defaults(name, 0))),
                                )
                                .await
                        }
                        _ => remote
                            .catalog()
                            .register(instance(&pair[0], 1))
                            .await
                            .map(drop),
                    };
                    match written {
                        Ok(()) => acknowledged.lock().unwrap().insert(pair[0].clone()),
                        Err(error) => {
                            return assert!(
                                matches!(
                                    error.kind(),
                                    ErrorKind::Unavailable | ErrorKind::TimedOut
                                ),
                                "{error}"
                            );
                        }
                    };
                }
            })
        });
        let writers = futures_util::future::try_join_all(writers);
        eventually(async || acknowledged.lock().unwrap().len() >= kill_threshold).await;
        server.process.kill();
        with_timeout(writers).await.unwrap();
        server.restart().await;

        let remote = server.remote().await;
        let mut found = stored_names(&remote).await;
        assert!(found.iter().all(|name| {
            ["a", "b"]
                .iter()
                .all(|half| found.contains(&format!("{half}{}", &name[1..])))
        }));
        found.extend(
            remote
                .catalog()
                .services()
                .await
                .unwrap()
                .get()
                .iter()
                .map(|key| key.name.to_string()),
        );
        assert_eq!(
            acknowledged.lock().unwrap().difference(&found).next(),
            None,
            "lost in round {round}"
        );
        assert_eq!(roots(server).await, roots_before[round % 2]);
    }

    let [east, west] = &servers;
    east.run_with_stdin(
        "services register -",
        r#"service { name = "last"  port = 7 }"#,
    )
    .await
    .success_stdout();
    east.export_all_to("west").await;
    wait_for_ports(&*west.remote().await, Target::peer("east", "last"), &[7]).await;
}

#[tokio::test]
async fn a_full_disk_fails_writes_and_loses_nothing() {
    let mut server = Server::start("east").await;
    server.process.kill();
    // A file size limit makes writes fail as they do on a full disk, and needs no dedicated file
    // system.
    let mut limited = Command::new("sh");
    limited.arg("-c").arg(format!(
        "ulimit -f 8192 && exec {PROGRAM} {}",
        server.arguments
    ));
    server.process = Process::start(limited).await;

    let remote = server.remote().await;
    let mut acknowledged = BTreeSet::new();
    let error = loop {
        let name = format!("s{}", acknowledged.len());
        match remote
            .config()
            .write(service_defaults(&name, 32 << 10))
            .await
        {
            Ok(()) => assert!(acknowledged.insert(name) && acknowledged.len() < 1000),
            Err(error) => break error,
        }
    };
    assert!(
        error.kind() == ErrorKind::Unavailable && error.to_string().contains("File too large"),
        "{error}"
    );
    assert!(!acknowledged.is_empty());
    assert_eq!(stored_names(&remote).await, acknowledged);

    server.restart().await;
    assert_eq!(stored_names(&*server.remote().await).await, acknowledged);
    server
        .remote()
        .await
        .config()
        .write(service_defaults("more", 32 << 10))
        .await
        .unwrap();
}

/// Unpacks the data directory saved in `tests/data/<name>`, whose README describes its contents.
/// Returns the fixture's path and the unpacked copy.
fn unpack_fixture(name: &str) -> (std::path::PathBuf, tempfile::TempDir) {
    let fixture = std::path::Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/data")
        .join(name);
    let directory = tempfile::tempdir().unwrap();
    for name in ["acknowledged", "format"] {
        fs::copy(fixture.join(name), directory.path().join(name)).unwrap();
    }
    let mut packed =
        flate2::read::GzDecoder::new(fs::File::open(fixture.join("store.redb.gz")).unwrap());
    std::io::copy(
        &mut packed,
        &mut fs::File::create(directory.path().join("store.redb")).unwrap(),
    )
    .unwrap();
    (fixture, directory)
}

#[tokio::test]
async fn the_acls_keys_and_sessions_of_format_1_are_read_intact() {
    let (_, directory) = unpack_fixture("format-1-acl");
    // Use a fresh CA, because the root stored in the fixture will eventually expire.
    let east = cluster_builder("east").identity(TestCa::root().authority("east"));
    let east = east
        .store(RedbStore::open(directory.path()).unwrap())
        .start()
        .await
        .unwrap();
    let server = meshpact::Server::builder(&east)
        .acl()
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    let admin = "token=11111111-1111-4111-8111-111111111111";
    for (path, expected) in [
        (
            format!("kv/app/lock?{admin}"),
            r#""LockIndex":1,"Key":"app/lock","Flags":7,"Value":"aGVsZA==","Session":"1cf4e3c9-"#,
        ),
        (
            format!("kv/app/lock?{admin}"),
            r#""CreateIndex":10,"ModifyIndex":10"#,
        ),
        // The fixture's cluster-wide default token applies to DNS, but grants nothing in the HTTP
        // API.
        ("meshpact/rights?dns".into(), r#""app/""#),
        ("kv/app/lock".into(), "Permission denied"),
        (format!("agent/checks?{admin}"), r#""Notes":"disk""#),
        (
            format!("session/list?{admin}"),
            r#""Behavior":"delete","TTL":"24h""#,
        ),
        (
            format!("kv/a?raw&partition=retail&ns=team&{admin}"),
            "\r\nfar",
        ),
    ] {
        let response = http_get(server.local_addr(), &format!("/v1/{path}")).await;
        assert!(response.contains(expected), "{path}: {response}");
    }
}

#[tokio::test]
async fn a_data_directory_of_format_1_is_read_intact() {
    let (fixture, directory) = unpack_fixture("format-1");
    let east = Cluster::builder("east")
        .store(RedbStore::open(directory.path()).unwrap())
        .start()
        .await
        .unwrap();

    let token: Value =
        serde_json::from_slice(&fs::read(fixture.join("token.json")).unwrap()).unwrap();
    assert_eq!(
        json!(east.identity().roots().await.unwrap().get().to_pem()),
        token["CA"]
    );
    assert!(
        east.intentions()
            .check(Source::peer("west", "web"), "db")
            .await
            .unwrap()
            .is_allowed()
    );
    assert!(
        east.intentions()
            .check("api", "http")
            .await
            .unwrap()
            .to_string()
            .contains("admits only HTTP requests")
    );
    for kind in [
        ConfigKind::ExportedServices,
        ConfigKind::Mesh,
        ConfigKind::SamenessGroup,
        ConfigKind::ServiceDefaults,
    ] {
        assert_eq!(
            east.config().list(kind).await.unwrap().get().len(),
            1,
            "{kind}"
        );
    }
    let first =
        async |service: Target| east.catalog().instances(service).await.unwrap().get()[0].clone();
    let db = first("db".into()).await;
    let sidecar = first("db-sidecar-proxy".into()).await;
    assert_eq!(
        (db.service.port, db.health(), &db.service.tags),
        (5432, Health::Warning, &vec!["primary".into()])
    );
    assert_eq!(
        sidecar.service.proxy.as_ref().unwrap().upstreams[0].destination_name,
        "cache"
    );
    assert_eq!(first("large".into()).await.service.tags[0].len(), 1_200_000);
    assert_eq!(
        first(Target::peer("west", "cache")).await.service.port,
        6379
    );

    let states = east
        .peerings()
        .list()
        .await
        .unwrap()
        .get()
        .iter()
        .map(|peering| (peering.name.to_string(), peering.state))
        .collect::<Vec<_>>();
    let expected = [
        ("north", PeeringState::Pending),
        ("south", PeeringState::Terminated),
        ("west", PeeringState::Failing),
    ];
    assert_eq!(states, expected.map(|(name, state)| (name.into(), state)));
    assert_eq!(
        east.peerings().bundles().await.unwrap().get()[0].peer,
        "west"
    );
    // The fixture's unused token still works once it points to this cluster's current address.
    let mut token = token;
    token["ServerAddresses"] = json!([east.peering_addr().unwrap()]);
    cluster("north")
        .await
        .peerings()
        .establish("east", &STANDARD.encode(token.to_string()).parse().unwrap())
        .await
        .unwrap();
}
