//! The locality of a service or a node travels wherever its tags and metadata do.

use meshpact::{
    Cluster, ErrorKind, Files, Mesh, Remote, Server, Target,
    model::{Instance, Locality, Node},
    parts::MemoryStore,
};
use serde_json::{Value, json};

use crate::support::*;

fn zone(name: &str) -> Locality {
    Locality::new("eu-west-1", name)
}

/// Returns an instance of `db` in the zone `a`, on a node in the zone `b`.
fn located_instance() -> Instance {
    let mut node = Node::new("n1", "10.0.0.1");
    node.locality = Some(zone("b"));
    Instance::on_node(node, instance("db", 5432).service).with_locality(zone("a"))
}

/// Waits for an instance of `service`, and returns the localities of its service and its node.
async fn localities(mesh: &Mesh, service: impl Into<Target>) -> [Option<Locality>; 2] {
    let watch = mesh.catalog().instances(service.into()).await;
    let instances = wait_for_value(watch, |instances| !instances.is_empty()).await;
    [
        instances[0].service.locality.clone(),
        instances[0].node.locality.clone(),
    ]
}

async fn serve(cluster: &Cluster) -> Server {
    Server::builder(cluster).bind("127.0.0.1:0").await.unwrap()
}

/// Sends a request that must succeed, and returns the response's JSON, or `null` if it is empty.
async fn call(server: &Server, method: http::Method, path: &str, body: Option<Value>) -> Value {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let request = client.request(method, format!("http://{}/v1/{path}", server.local_addr()));
    let body = body.map(|body| body.to_string()).unwrap_or_default();
    let response = with_timeout(request.body(body).send()).await.unwrap();
    let text = response.error_for_status().unwrap().text().await.unwrap();
    serde_json::from_str(&text).unwrap_or_default()
}

#[tokio::test]
async fn the_catalog_api_has_consuls_locality_fields() {
    let cluster = Cluster::builder("east").start().await.unwrap();
    let server = serve(&cluster).await;
    let in_zone = |zone| json!({"Region": "eu-west-1", "Zone": zone});
    let registration = json!({
        "Node": "n1", "Address": "10.0.0.1", "Locality": in_zone("b"),
        "Service": {"Service": "db", "Locality": in_zone("a")},
    });
    call(
        &server,
        http::Method::PUT,
        "catalog/register",
        Some(registration),
    )
    .await;

    for (path, field, zone) in [
        ("health/service/db", "/0/Service/Locality", "a"),
        ("health/service/db", "/0/Node/Locality", "b"),
        ("catalog/service/db", "/0/ServiceLocality", "a"),
        ("catalog/node/n1", "/Node/Locality", "b"),
        ("catalog/node/n1", "/Services/db/Locality", "a"),
    ] {
        let body = call(&server, http::Method::GET, path, None).await;
        assert_eq!(body.pointer(field), Some(&in_zone(zone)), "{path}");
    }
}

#[tokio::test]
async fn an_agent_syncs_the_locality_and_a_sidecar_inherits_it() {
    let cluster = Cluster::builder("east").start().await.unwrap();
    let server = serve(&cluster).await;
    let definition = r#"service {
        name = "db"
        port = 5432
        locality { region = "eu-west-1"  zone = "a" }
        connect { sidecar_service { check { ttl = "1m" } } }
    }"#;
    let mut files = Files::default();
    files.read("db.hcl", definition.as_bytes()).unwrap();
    let servers = Remote::builder().address(server.local_addr());
    let agent = Server::agent(servers, MemoryStore::new())
        .node_name("n1")
        .load(files);
    let agent = agent.bind("127.0.0.1:0").await.unwrap();

    for service in ["db", "db-sidecar-proxy"] {
        assert_eq!(localities(&cluster, service).await, [Some(zone("a")), None]);
    }
    let service = call(&agent, http::Method::GET, "agent/service/db", None).await;
    assert_eq!(service["Locality"]["Zone"], "a");
}

#[tokio::test]
async fn a_remote_registration_keeps_the_locality_of_its_node() {
    let cluster = Cluster::builder("east").start().await.unwrap();
    let server = serve(&cluster).await;
    let remote = Remote::builder().address(server.local_addr());
    let remote = remote.connect().await.unwrap();
    let mut instance = located_instance();
    instance.service.locality = None;
    remote.catalog().register(instance).await.unwrap();

    assert_eq!(localities(&remote, "db").await, [Some(zone("b")), None]);
}

#[tokio::test]
async fn a_peer_imports_the_locality() {
    let (east, west) = peered_clusters().await;
    east.catalog().register(located_instance()).await.unwrap();
    export_and_allow(&east, "db", "west").await;

    let imported = localities(&west, Target::peer("east", "db")).await;
    assert_eq!(imported, [Some(zone("a")), Some(zone("b"))]);
}

#[tokio::test]
async fn the_locality_survives_a_restart() {
    let store = MemoryStore::new();
    let start = async || {
        Cluster::builder("east")
            .store(store.clone())
            .start()
            .await
            .unwrap()
    };
    let first = start().await;
    first.catalog().register(located_instance()).await.unwrap();
    first.shutdown(std::time::Duration::ZERO).await;

    let restored = localities(&*start().await, "db").await;
    assert_eq!(restored, [Some(zone("a")), Some(zone("b"))]);
}

#[tokio::test]
async fn an_oversized_locality_is_refused() {
    let cluster = Cluster::builder("east").start().await.unwrap();
    let oversized = instance("db", 5432).with_locality(zone(&"a".repeat(513)));

    let outcome = cluster.catalog().register(oversized).await;
    assert_error(outcome, ErrorKind::TooLarge, "Locality.Zone");
}
