//! Tests that common user mistakes produce an error or a warning that says how to fix them.

use std::{fs, sync::Arc, time::Duration};

use meshpact::{
    Body, Cluster, Consumer,
    ErrorKind::{Conflict, Invalid, NotFound, Unavailable, Unsupported},
    Files, Result, Source, Target, Watch,
    model::{Check, ConfigEntry, ConfigKind, Instance, InstanceKey, Scope, ServiceKey},
    parts::{BoxFuture, Catalog, ConfigChange, Instances, Registry},
};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::Semaphore};

use crate::support::*;

fn intentions(source: Value) -> Value {
    json!({"Kind": "service-intentions", "Name": "db", "Sources": [source]})
}

fn source_denying(prefix: &str) -> Value {
    json!({
        "Name": "web",
        "Description": "no secrets",
        "LegacyMeta": {"team": "data"},
        "Permissions": [{"Action": "deny", "HTTP": {"PathPrefix": prefix}}],
    })
}

fn db_http_defaults() -> ConfigEntry {
    entry_from_json(json!({"Kind": "service-defaults", "Name": "db", "Protocol": "http"}))
}

#[tokio::test]
async fn a_path_must_start_with_a_slash() {
    let east = cluster("east").await;
    east.intentions().allow("web", "db").await.unwrap();
    http_service(&east, "db", request_info_router()).await;
    let web = workload(&east, "web").await;
    for path in ["users", "users:80", "*"] {
        assert_error(
            web.http_client().get("db", path).await,
            Invalid,
            "must start with /",
        );
        let request = http::Request::post(path).body(Body::empty()).unwrap();
        assert_error(
            web.http_client().request("db", request).await,
            Invalid,
            "must start with /",
        );
    }
    assert_eq!(
        get(&web, "db", "http://db/users").await,
        (200, "web HTTP/1.1 /users".into())
    );
    let options = http::Request::options("*").body(Body::empty()).unwrap();
    with_timeout(web.http_client().request("db", options))
        .await
        .unwrap();
}

#[tokio::test]
async fn an_invalid_mesh_service_name_is_rejected_at_once() {
    let _clock = Clock::pause();
    let east = cluster("east").await;
    let rules = east.intentions();
    let web = workload(&east, "web").await;
    for (name, message) in [
        ("web@west", r#"Source::peer("west", "web")"#),
        ("web:80", "mesh service's name"),
    ] {
        assert_error(rules.allow(name, "db").await, Invalid, message);
        assert_error(rules.deny(name, "db").await, Invalid, message);
        assert_error(rules.remove(name, "db").await, Invalid, message);
        assert_error(rules.check(name, "db").await, Invalid, message);
    }
    for (name, message) in [
        ("db@east", r#"Target::peer("east", "db")"#),
        ("db:5432", "mesh service's name"),
    ] {
        assert_error(rules.deny("web", name).await, Invalid, message);
        assert_error(rules.check("web", name).await, Invalid, message);
        assert_error(with_timeout(web.connect(name)).await, Invalid, message);
        assert_error(web.resolve(name).await, Invalid, message);
        assert_error(
            with_timeout(web.http_client().get(name, "/")).await,
            Invalid,
            message,
        );
    }
    let written = intentions(json!({"Name": "web@west", "Action": "deny"})).to_string();
    assert_eq!(
        assert_error(ConfigEntry::from_json(written), Invalid, "as Peer").field(),
        Some("Sources[0].Name")
    );
}

#[tokio::test]
async fn allow_does_not_overwrite_permissions_and_keeps_the_description() {
    let east = cluster("east").await;
    let rules = entry_from_json(intentions(source_denying("/secret")));
    east.config()
        .apply([db_http_defaults(), rules.clone()].map(ConfigChange::put))
        .await
        .unwrap();
    let stored = east.config().get(rules.key().clone()).await.unwrap();
    let source = || serde_json::to_value(&*stored.get()).unwrap()["Sources"][0].take();
    assert_error(
        east.intentions().allow("web", "db").await,
        Conflict,
        "remove the intention first",
    );
    assert!(source()["Permissions"].is_array());

    east.intentions().deny("web", "db").await.unwrap();
    east.intentions().allow("web", "db").await.unwrap();
    let expected = json!({
        "Name": "web",
        "Action": "allow",
        "Precedence": 9,
        "Type": "consul",
        "Description": "no secrets",
        "LegacyMeta": {"team": "data"},
    });
    assert_eq!(source(), expected);
}

#[tokio::test]
async fn remove_reports_whether_anything_was_removed() {
    let east = cluster("east").await;
    export_and_allow(&east, "db", "west").await;
    for (peer, existed) in [("wets", false), ("west", true), ("west", false)] {
        assert_eq!(
            east.exports().remove("db", Consumer::peer(peer)).await,
            Ok(existed)
        );
        assert_eq!(
            east.intentions()
                .remove(Source::peer(peer, "*"), "db")
                .await,
            Ok(existed)
        );
    }
}

#[tokio::test]
async fn a_not_found_error_explains_why_the_service_is_missing() {
    let clock = Clock::pause();
    let east = cluster("east").await;
    let west = cluster("west").await;
    clock
        .run(Duration::from_millis(1), peer(&east, &west))
        .await;
    west.peerings().generate_token("north").await.unwrap();
    east.catalog()
        .register(instance("plain", 80))
        .await
        .unwrap();
    export_and_allow(&east, "plain", "west").await;
    let listed = peering_status_when(&west, "east", |east| east.imported_services.len() == 1);
    clock.run(Duration::from_millis(10), listed).await;
    let web = west.workload("web").await.unwrap();
    for (target, message) in [
        (
            Target::peer("est", "db"),
            "no such peering (this cluster has east, north)",
        ),
        (
            Target::peer("north", "db"),
            "the peering with north has not connected yet",
        ),
        (
            Target::peer("east", "db"),
            "east does not export it to this cluster",
        ),
        (
            Target::peer("east", "plain"),
            "east has no mesh instance of it, or no gateway",
        ),
        ("plain".into(), r#"Target::peer("east", "plain")"#),
        ("db".into(), "db has no instance in the mesh"),
    ] {
        assert_error(
            clock
                .run(Duration::from_millis(250), web.connect(target))
                .await,
            NotFound,
            message,
        );
    }
}

#[tokio::test]
async fn a_failed_handshake_names_the_service_and_the_address() {
    let east = cluster("east").await;
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move { while socket.accept().await.is_ok() {} });
    east.catalog()
        .register(Instance::new("db", address).unwrap().native())
        .await
        .unwrap();
    let web = workload(&east, "web").await;
    let message = format!("cannot connect to db: {address}");
    assert_error(with_timeout(web.connect("db")).await, Unavailable, &message);
    assert_error(
        with_timeout(web.http_client().get("db", "/")).await,
        Unavailable,
        &message,
    );
}

#[tokio::test]
async fn the_largest_limits_mean_no_limit() {
    let unlimited = limits(|limits| {
        limits.connect_timeout = Duration::MAX;
        limits.handshake_timeout = Duration::MAX;
        limits.half_close_timeout = Duration::MAX;
        limits.max_handshakes = usize::MAX;
        limits.max_import_bytes = usize::MAX;
        limits.idle_timeout = Duration::MAX;
        limits.response_timeout = Duration::MAX;
        limits.max_connections = usize::MAX;
        limits.max_edges = usize::MAX;
        limits.max_upstreams = usize::MAX;
    });
    let east = cluster_builder("east")
        .limits(unlimited.clone())
        .start()
        .await
        .unwrap();
    let west = cluster_builder("west")
        .limits(unlimited)
        .start()
        .await
        .unwrap();
    peer(&east, &west).await;
    export_and_allow(&east, "db", "west").await;
    echo_service(&east, "db").await;
    assert!(can_call(&workload(&west, "web").await, Target::peer("east", "db")).await);
    export_and_allow(&east, "api", "west").await;
    http_service(&east, "api", request_info_router()).await;
    assert_eq!(
        get(
            &workload(&west, "web").await,
            Target::peer("east", "api"),
            "/"
        )
        .await
        .0,
        200
    );
}

#[tokio::test]
async fn a_gateway_wan_address_without_a_gateway_is_rejected() {
    let without_gateway = Cluster::builder("east")
        .gateway_wan_address("127.0.0.1:8443")
        .start()
        .await;
    assert_error(
        without_gateway,
        Invalid,
        "gateway_wan_address: there is no gateway",
    );
}

#[test]
fn a_star_in_a_literal_path_is_warned_about() {
    assert!(
        entry_from_json(intentions(source_denying("/v1/secret/")))
            .warnings()
            .is_empty()
    );
    let warnings = entry_from_json(intentions(source_denying("/v1/secret/*"))).warnings();
    assert!(
        warnings[0].contains(r#"PathPrefix "/v1/secret/*" matches only a literal *"#),
        "{warnings:?}"
    );
}

#[tokio::test]
async fn likely_typos_log_warnings_and_a_clean_shutdown_does_not() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(Arc::new(log.reopen().unwrap()));
    let _logging = tracing::subscriber::set_default(subscriber.finish());
    // Keep a second subscriber alive. With only one, tracing caches whether a callsite is enabled
    // from whichever thread reaches it first, so another test could disable our messages.
    let _second_subscriber = tracing::Dispatch::new(tracing_subscriber::fmt().finish());
    let east = cluster("east").await;
    let logged = || fs::read_to_string(log.path()).unwrap();
    east.peerings().generate_token("west").await.unwrap();
    let _db = listener(&east, "db").await;
    export_and_allow(&east, "db", "west").await;
    assert_eq!(logged(), "");

    export_and_allow(&east, "DB", "wets").await;
    for message in [
        "exported-services default: there is no peering called wets",
        "service-intentions db: there is no peering called wets",
        "exporting DB does not export db",
    ] {
        assert!(logged().contains(message), "{}", logged());
    }
    east.shutdown(Duration::ZERO).await;
    assert!(!logged().contains("still in the catalog"));
}

#[tokio::test]
async fn a_cross_entry_validation_error_names_the_file() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("a.hcl"), r#"Kind = "mesh""#).unwrap();
    fs::write(
        directory.path().join("db.json"),
        format!("[\n{}]", intentions(source_denying("/"))),
    )
    .unwrap();
    let loaded = cluster("east").await.config().load(directory.path()).await;
    assert_error(
        loaded,
        Invalid,
        "db.json:2: service-intentions db: Permissions",
    );
}

#[test]
fn multi_entry_files_yaml_and_unsupported_kinds_get_specific_errors() {
    let read = |name: &str, text: &str| {
        let mut files = Files::default();
        files.read(name, text.as_bytes())?;
        files.config_entries()
    };
    let two_entries = "Kind = \"mesh\"\n\nKind = \"service-defaults\"\nName = \"db\"";
    assert_error(
        read("two.hcl", two_entries),
        Invalid,
        "two.hcl:3: Kind: is given more than once; write one entry per file",
    );
    for (name, text) in [("a", "# b\nKind: mesh"), ("a", "---\na: b")] {
        assert_error(read(name, text), Invalid, "looks like YAML");
    }
    let not_a_resource = read("a.yml", "Kind: \"mesh\"\nTLS:\n  - a");
    assert_error(not_a_resource, Invalid, "must be a Kubernetes resource");
    for kind in ["api-gateway", "ingress-gateway", "terminating-gateway"] {
        assert_error(
            read("a", &format!("Kind = {kind:?}")),
            Unsupported,
            &format!("{kind} entries are not supported"),
        );
        assert_error(kind.parse::<ConfigKind>(), Unsupported, kind);
    }
}

/// A host-supplied catalog in which each deregistration waits for a semaphore permit and consumes
/// it.
struct SlowRegistry(Arc<Semaphore>);

impl Catalog for SlowRegistry {
    fn services(&self, _: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        Box::pin(async { Ok(Watch::fixed(Vec::new())) })
    }

    fn instances(&self, _: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        Box::pin(async { Ok(Watch::fixed(Vec::new())) })
    }

    fn registry(&self) -> Option<&dyn Registry> {
        Some(self)
    }
}

impl Registry for SlowRegistry {
    fn register(&self, _: Instance) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    fn deregister(&self, _: InstanceKey) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            self.0.acquire().await.unwrap().forget();
            Ok(())
        })
    }

    fn set_check(&self, _: InstanceKey, _: Check) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }
}

#[tokio::test]
async fn listeners_deregister_from_a_hosts_registry_even_after_the_cluster_has_stopped() {
    let permits = Arc::new(Semaphore::new(0));
    let east = Cluster::builder("east")
        .catalog(SlowRegistry(permits.clone()))
        .start()
        .await
        .unwrap();
    // The second listener's deregistration queues behind the first until the cluster has stopped.
    let _listeners = (listener(&east, "db").await, listener(&east, "api").await);
    with_timeout(east.shutdown(Duration::ZERO)).await;
    permits.add_permits(2);
    eventually(async || permits.available_permits() == 0).await;
}
