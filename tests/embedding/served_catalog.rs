//! A `Server` serves a host's own parts to other processes.

mod displacement;
mod inventories;
mod refusals;

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use meshpact::{
    Cluster, ClusterBuilder, Consumer, ErrorKind, Remote, Result, Server, Target, Watch,
    model::{Action, ConfigEntry, Health, Instance, Node, Partition, Scope, ServiceKey},
    parts::{
        Authority, BoxFuture, Catalog, ExportSet, Exports, Identity, Instances, Intentions,
        MemoryStore, Policy, Publisher,
    },
};
use serde_json::{Value, json};
use tokio::net::UdpSocket;

use crate::support::*;

/// A read-only catalog of the instances in a list.
struct ListCatalog(Watch<Vec<Instance>>);

impl Catalog for ListCatalog {
    fn services(&self, _: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        let names = |all: &Vec<Instance>| all.iter().map(|one| one.service.key()).collect();
        Box::pin(async move { Ok(self.0.map(names)) })
    }

    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        let instances = move |all: &Vec<Instance>| {
            let matching = all.iter().filter(|one| one.service.key() == service);
            matching.cloned().map(Arc::new).collect()
        };
        Box::pin(async move { Ok(self.0.map(instances)) })
    }
}

/// Intentions that are the same for every destination.
struct OnePolicy(Watch<Policy>);

impl Intentions for OnePolicy {
    fn policy(&self, _: ServiceKey) -> BoxFuture<'_, Result<Watch<Policy>>> {
        Box::pin(async { Ok(self.0.clone()) })
    }
}

/// A wrapper that lists only the instances that have the tag `public`.
struct PublicOnly(Arc<dyn Catalog>);

impl Catalog for PublicOnly {
    fn services(&self, scope: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        self.0.services(scope)
    }

    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        let public = |all: &Instances| {
            let tagged = all.iter().filter(|one| one.service.tags == ["public"]);
            tagged.cloned().collect()
        };
        Box::pin(async move { Ok(self.0.instances(service).await?.map(public)) })
    }
}

struct HostExports(Watch<ExportSet>);

impl Exports for HostExports {
    fn exports(&self, _: Partition) -> BoxFuture<'_, Result<Watch<ExportSet>>> {
        Box::pin(async { Ok(self.0.clone()) })
    }
}

/// A cluster with a server, and a client of that server.
struct Served {
    cluster: Cluster,
    server: Server,
    remote: Remote,
}

impl Served {
    async fn start(builder: ClusterBuilder) -> Self {
        let cluster = builder.start().await.unwrap();
        let server = Server::builder(&cluster).dns_port("127.0.0.1:0");
        let server = server.bind("127.0.0.1:0").await.unwrap();
        let remote = connect(&server).await;
        Self {
            cluster,
            server,
            remote,
        }
    }

    /// Serves a cluster that allows every call, and whose catalog is the returned list.
    async fn with_catalog(instances: Vec<Instance>) -> (Self, Publisher<Vec<Instance>>) {
        let list = Publisher::new(instances);
        let builder = cluster_builder("east")
            .default_policy(Action::Allow)
            .catalog(ListCatalog(list.watch()));
        (Self::start(builder).await, list)
    }

    async fn get(&self, path: &str) -> Value {
        read(&self.server, path).await.1
    }
}

async fn connect(server: &Server) -> Remote {
    let builder = Remote::builder().address(server.local_addr());
    builder.connect().await.unwrap()
}

fn http() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

fn url(server: &Server, path: &str) -> String {
    format!("http://{}/v1/{path}", server.local_addr())
}

/// Returns the index of a successful response, or 0 if it has none, and its body.
async fn read(server: &Server, path: &str) -> (u64, Value) {
    let response = with_timeout(http().get(url(server, path)).send())
        .await
        .unwrap();
    let index = response.headers().get("x-consul-index");
    let index = index.map_or(0, |index| index.to_str().unwrap().parse().unwrap());
    let status = response.status();
    let body = response.text().await.unwrap();
    assert!(status.is_success(), "{path}: {status} {body}");
    (index, serde_json::from_str(&body).unwrap())
}

/// Bootstraps ACLs, and gives the anonymous token a policy with `rules`.
async fn allow_anonymous(server: &Server, rules: &str) {
    let root = connect(server).await.acl().bootstrap().await.unwrap();
    for (path, body) in [
        ("acl/policy", json!({"Name": "anonymous", "Rules": rules})),
        (
            "acl/token/00000000-0000-0000-0000-000000000002",
            json!({"Policies": [{"Name": "anonymous"}]}),
        ),
    ] {
        let request = http().put(url(server, path)).body(body.to_string());
        let response = request.bearer_auth(root.secret().unwrap()).send().await;
        response.unwrap().error_for_status().unwrap();
    }
}

/// Returns an instance of `service` on the node `node`.
fn pod(service: &str, node: &str, port: u16) -> Instance {
    Instance::on_node(Node::new(node, "10.0.0.9"), instance(service, port).service)
}

/// Returns whether the DNS server at `address` has an A record of `name` with the address `ip`.
async fn resolves_to(address: SocketAddr, name: &str, ip: [u8; 4]) -> bool {
    let mut query = vec![0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.split('.') {
        query.push(label.len().try_into().unwrap());
        query.extend(label.bytes());
    }
    query.extend([0, 0, 1, 0, 1]);
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    socket.send_to(&query, address).await.unwrap();
    let mut response = [0; 512];
    let length = with_timeout(socket.recv(&mut response)).await.unwrap();
    response[..length].ends_with(&ip)
}

/// Compiles a policy for the service `db` from `entries`.
fn policy(default: Action, entries: &[ConfigEntry]) -> Policy {
    Policy::new(&ServiceKey::new("db".parse().unwrap()), default, entries)
}

fn intention(source: &str, action: &str) -> ConfigEntry {
    entry_from_json(json!({
        "Kind": "service-intentions", "Name": "db", "Sources": [{"Name": source, "Action": action}],
    }))
}

#[tokio::test]
async fn a_remote_workload_calls_a_service_of_the_hosts_catalog() {
    let (served, list) = Served::with_catalog(Vec::new()).await;
    let address = echo_service(&served.cluster, "db").await;
    list.publish(vec![Instance::new("db", address).unwrap().native()]);

    assert!(can_call(&workload(&served.remote, "web").await, "db").await);
    list.publish(Vec::new());
    wait_for_ports(&served.remote, "db", &[]).await;
}

#[tokio::test]
async fn a_remote_listener_is_listed_beside_the_hosts_instances() {
    let (served, _list) = Served::with_catalog(vec![instance("api", 80)]).await;
    let port = echo_service(&served.remote, "api").await.port();

    wait_for_ports(&served.cluster, "api", &[80, port]).await;
    wait_for_ports(&served.remote, "api", &[80, port]).await;
    assert!(can_call(&workload(&served.cluster, "web").await, "api").await);
}

#[tokio::test]
async fn the_catalog_routes_list_the_hosts_services_and_nodes() {
    let db = pod("db", "n1", 5432).with_tag("primary");
    let replica = pod("db", "n2", 5433).with_health(Health::Critical);
    let (served, _list) = Served::with_catalog(vec![db, replica]).await;

    let services = served.get("catalog/services").await;
    assert_eq!(services["db"], json!(["primary"]));
    assert!(services["consul"].is_array() && services["mesh-gateway"].is_array());
    for (path, field, expected) in [
        ("catalog/service/db?tag=primary", "/0/Node", "n1"),
        ("health/service/db?passing", "/0/Node/Node", "n1"),
        (
            "health/service/db?filter=Service.Port==5433",
            "/0/Node/Node",
            "n2",
        ),
        ("catalog/nodes?filter=Node==n2", "/0/Address", "10.0.0.9"),
        ("health/state/critical", "/0/Node", "n2"),
        ("health/node/n2", "/0/ServiceName", "db"),
    ] {
        let listed = served.get(path).await;
        assert_eq!(listed.as_array().unwrap().len(), 1, "{path}: {listed}");
        assert_eq!(listed.pointer(field).unwrap(), expected, "{path}");
    }
    let node = served.get("catalog/node/N1").await;
    assert_eq!(node["Services"]["db-10.0.0.1-5432"]["Port"], 5432);
    assert!(
        served
            .get("meshpact/graph")
            .await
            .to_string()
            .contains("\"db\"")
    );
}

#[tokio::test]
async fn a_change_to_the_hosts_catalog_wakes_blocking_queries() {
    let (served, list) = Served::with_catalog(Vec::new()).await;
    let steps = [
        ("catalog/services", "new-service"),
        ("catalog/services", "new-tag"),
        ("catalog/node/n1", "newer-tag"),
        ("health/service/new-service", "newest-tag"),
    ];
    for (path, tag) in steps {
        let (index, _) = read(&served.server, path).await;
        let blocking = format!("{path}?index={index}");
        let change = async {
            // The blocking query is sent first, and is waiting by the time that this one returns.
            served.get("status/leader").await;
            list.publish(vec![pod("new-service", "n1", 80).with_tag(tag)]);
        };
        let ((new_index, body), ()) = tokio::join!(read(&served.server, &blocking), change);
        assert!(
            new_index > index && body.to_string().contains(tag),
            "{path}: {body}"
        );
    }
}

#[tokio::test]
async fn an_index_from_one_server_does_not_hide_a_change_on_another() {
    let (served, list) = Served::with_catalog(Vec::new()).await;
    let mut index = 0;
    for port in 1..50 {
        list.publish(vec![instance("db", port)]);
        (index, _) = read(&served.server, "health/service/db").await;
    }
    served.server.shutdown(Duration::ZERO).await;
    let server = Server::builder(&served.cluster).bind("127.0.0.1:0").await;
    list.publish(vec![instance("db", 5432)]);

    let (_, body) = read(
        &server.unwrap(),
        &format!("health/service/db?index={index}"),
    )
    .await;
    assert_eq!(body[0]["Service"]["Port"], 5432);
}

#[tokio::test]
async fn a_key_keeps_its_own_index() {
    let (served, _list) = Served::with_catalog(Vec::new()).await;
    let key = url(&served.server, "kv/lock");
    let missing = http().get(&key).send().await.unwrap();
    let index = missing.headers()["x-consul-index"].to_str().unwrap();
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    assert!(index.parse::<u64>().unwrap() < now.as_secs());
    http().put(&key).body("held").send().await.unwrap();

    let (index, entries) = read(&served.server, &format!("kv/lock?index={index}")).await;
    assert_eq!(entries[0]["ModifyIndex"], index);
}

#[tokio::test]
async fn a_wrapper_decides_which_registrations_are_listed() {
    let served = Served::start(Cluster::builder("east").wrap_catalog(PublicOnly)).await;
    for instance in [instance("db", 1), instance("api", 2).with_tag("public")] {
        served.remote.catalog().register(instance).await.unwrap();
    }

    assert_eq!(
        served.get("catalog/services").await,
        json!({"api": ["public"]})
    );
    assert_eq!(served.get("health/service/db").await, json!([]));
}

#[tokio::test]
async fn a_remote_workload_gets_its_certificate_from_the_hosts_identity() {
    let authority = Authority::builder("east").build().unwrap();
    let roots = authority.roots().await.unwrap().get();
    let builder = Cluster::builder("east").default_policy(Action::Allow);
    let served = Served::start(builder.identity(authority)).await;
    echo_service(&served.remote, "db").await;

    assert_eq!(served.remote.identity().roots().await.unwrap().get(), roots);
    assert!(can_call(&workload(&served.cluster, "web").await, "db").await);
}

#[tokio::test]
async fn wrapped_exports_cannot_be_edited_through_the_server() {
    let served = Served::start(Cluster::builder("east").wrap_exports(|exports| exports)).await;
    let outcome = served
        .remote
        .exports()
        .add("db", Consumer::peer("west"))
        .await;

    assert_error(outcome, ErrorKind::Invalid, "only the host can change it");
}

#[tokio::test]
async fn dns_answers_for_the_hosts_services_and_nodes() {
    let (served, _list) = Served::with_catalog(vec![pod("db", "n1", 5432)]).await;
    let dns = served.server.dns_addr().unwrap();

    assert!(resolves_to(dns, "db.service.consul", [10, 0, 0, 1]).await);
    assert!(resolves_to(dns, "n1.node.consul", [10, 0, 0, 9]).await);
}

#[tokio::test]
async fn an_agent_serves_the_hosts_services_even_while_the_server_is_away() {
    let (served, list) = Served::with_catalog(Vec::new()).await;
    let servers = Remote::builder().address(served.server.local_addr());
    let agent = Server::agent(servers, MemoryStore::new());
    let agent = agent.node_name("agent").bind("127.0.0.1:0").await.unwrap();
    let remote = connect(&agent).await;
    echo_service(&remote, "api").await;
    let web = workload(&served.cluster, "web").await;
    eventually(async || can_call(&web, "api").await).await;

    list.publish(vec![pod("db", "n1", 5432)]);
    wait_for_ports(&remote, "db", &[5432]).await;
    assert!(
        served
            .get("meshpact/view")
            .await
            .to_string()
            .contains("db-10.0.0.1-5432")
    );
    served.server.shutdown(Duration::ZERO).await;
    let (_, cached) = read(&agent, "health/service/db?stale").await;
    assert_eq!(cached[0]["Service"]["Port"], 5432);
}

#[tokio::test]
async fn acls_filter_the_hosts_services() {
    let list = Publisher::new(vec![pod("db", "n1", 1), pod("vault", "n2", 2)]);
    let cluster = Cluster::builder("east").catalog(ListCatalog(list.watch()));
    let cluster = cluster.start().await.unwrap();
    let server = Server::builder(&cluster)
        .acl()
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    let rules = r#"service "db" { policy = "read" } node_prefix "" { policy = "read" }"#;
    allow_anonymous(&server, rules).await;

    assert_eq!(read(&server, "catalog/services").await.1, json!({"db": []}));
    assert_eq!(read(&server, "health/service/vault").await.1, json!([]));
    assert_eq!(
        read(&server, "catalog/node/n2").await.1["Services"],
        json!({})
    );
    assert!(
        !read(&server, "meshpact/view")
            .await
            .1
            .to_string()
            .contains("vault")
    );
}

#[tokio::test]
async fn only_a_registered_instance_can_be_deregistered() {
    let (served, _list) = Served::with_catalog(vec![pod("db", "n1", 5432)]).await;
    let put = async |path, body: Value| {
        let request = http().put(url(&served.server, path)).body(body.to_string());
        let response = request.send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    };
    let registration = json!({"Node": "n1", "Address": "10.0.0.9", "Service": {"Service": "api"}});
    assert_eq!(put("catalog/register", registration).await.0, 200);
    assert!(served.get("catalog/services").await["api"].is_array());

    for body in [
        json!({"Node": "n1"}),
        json!({"Node": "n1", "ServiceID": "db-10.0.0.1-5432"}),
    ] {
        let (status, message) = put("catalog/deregister", body).await;
        assert!(
            status == 400 && message.contains("host's own `Catalog`"),
            "{message}"
        );
    }
    let removal = json!({"Node": "n1", "ServiceID": "api"});
    assert_eq!(put("catalog/deregister", removal).await.0, 200);
    assert!(served.get("catalog/services").await["api"].is_null());
}

#[tokio::test]
async fn a_remote_workload_obeys_the_hosts_intentions() {
    let rules = Publisher::new(policy(Action::Allow, &[intention("guest", "deny")]));
    let served = Served::start(Cluster::builder("east").intentions(OnePolicy(rules.watch()))).await;
    // The policy was compiled for `db`, but the host returns it for `api` too.
    echo_service(&served.remote, "api").await;
    let web = workload(&served.cluster, "web").await;
    let guest = workload(&served.cluster, "guest").await;
    assert!(can_call(&web, "api").await);
    assert!(!can_call(&guest, "api").await);

    // Only the default action changes.
    rules.publish(policy(Action::Deny, &[intention("guest", "deny")]));
    eventually(async || !can_call(&web, "api").await).await;

    rules.publish(policy(Action::Deny, &[intention("guest", "allow")]));
    eventually(async || can_call(&guest, "api").await).await;
    assert!(!can_call(&web, "api").await);
}

#[tokio::test]
async fn a_policy_that_cannot_be_served_whole_is_refused() {
    let strict = entry_from_json(json!({
        "Kind": "mesh", "HTTP": {"Incoming": {"RequestNormalization": {"MergeSlashes": true}}},
    }));
    let rules = Watch::fixed(policy(Action::Allow, std::slice::from_ref(&strict)));
    let served = Served::start(Cluster::builder("east").intentions(OnePolicy(rules))).await;

    let refused = served.remote.intentions().policy("db").await;
    assert_error(refused, ErrorKind::Denied, "request normalization");
    served.cluster.config().write(strict).await.unwrap();
    let served_policy = served.remote.intentions().policy("db").await.unwrap();
    assert_eq!(served_policy.get().default_action(), Action::Allow);
}

#[tokio::test]
async fn a_remote_workload_obeys_the_hosts_exports() {
    let exports = Publisher::new(
        ExportSet::default()
            .with("*", Consumer::peer("west"))
            .unwrap(),
    );
    let builder = cluster_builder("east").default_policy(Action::Allow);
    let east = Served::start(builder.exports(HostExports(exports.watch()))).await;
    let west = cluster("west").await;
    peer(&east.cluster, &west).await;
    echo_service(&east.remote, "db").await;
    let web = workload(&west, "web").await;
    eventually(async || can_call(&web, Target::peer("east", "db")).await).await;

    exports.publish(
        ExportSet::default()
            .with("api", Consumer::peer("west"))
            .unwrap(),
    );
    let covers = |exports: &ExportSet, name: &str| {
        exports.covers(
            &ServiceKey::new(name.parse().unwrap()),
            &"west".parse().unwrap(),
        )
    };
    wait_for_value(east.remote.exports().watch().await, |exports| {
        covers(exports, "api") && !covers(exports, "db")
    })
    .await;
}
