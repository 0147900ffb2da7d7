//! Tests that a listener on a `Remote` is in the catalog once, with its latest health, whatever
//! happens to the servers.

use std::{net::SocketAddr, time::Duration};

use meshpact::{
    Cluster, ErrorKind, Mesh, Readiness, Remote, Server, Watch,
    model::{Check, Health, Instance},
    parts::{MemoryStore, Store},
};

use crate::support::*;

/// A server with its cluster.
struct Node {
    cluster: Cluster,
    server: Server,
}

impl Node {
    async fn start(store: impl Store, name: &str) -> Self {
        let cluster = Cluster::builder("east").store(store).start().await.unwrap();
        let server = Server::builder(&cluster).node_name(name);
        let server = server.bind("127.0.0.1:0").await.unwrap();
        Self { cluster, server }
    }

    fn address(&self) -> SocketAddr {
        self.server.local_addr()
    }

    async fn stop(self) {
        self.server.shutdown(Duration::ZERO).await;
        self.cluster.shutdown(Duration::ZERO).await;
    }
}

/// Starts the servers `a` and `b` of one cluster, with a link to each.
async fn two_servers() -> ([Node; 2], [Link; 2]) {
    let store = MemoryStore::new();
    let a = Node::start(SharedStore::new(&store), "a").await;
    let b = Node::start(SharedStore::new(&store), "b").await;
    let links = [
        Link::start(a.address()).await,
        Link::start(b.address()).await,
    ];
    ([a, b], links)
}

async fn connect(links: &[Link]) -> Remote {
    let addresses = Vec::from_iter(links.iter().map(|link| link.address().to_string()));
    let builder = Remote::builder().address(addresses.join(","));
    with_timeout(builder.connect()).await.unwrap()
}

/// Waits until the copies of `api` are exactly on these nodes, with this health.
async fn wait_for_copies(mesh: &Mesh, expected: &[(&str, Health)]) {
    wait_for_value(mesh.catalog().instances("api").await, |instances| {
        let copies = instances
            .iter()
            .map(|instance| (instance.node.name.as_str(), instance.health()));
        copies.eq(expected.iter().copied())
    })
    .await;
}

/// Returns a watch that turns true, and stays true, if any instance of `api` is ever passing.
async fn ever_passing(mesh: &Mesh) -> Watch<bool> {
    let mut was_passing = false;
    let instances = mesh.catalog().instances("api").await.unwrap();
    instances.map(move |instances| {
        was_passing |= instances.iter().any(|it| it.health() == Health::Passing);
        was_passing
    })
}

fn check(id: &str, service_id: &str, status: Health) -> Check {
    let mut check = Check::for_service(service_id, status);
    check.id = id.into();
    check
}

/// Returns an instance of `api` with `checks`.
fn api_with(checks: &[(&str, Health)]) -> Instance {
    let mut api = Instance::new("api", "127.0.0.1:1").unwrap().native();
    for (id, status) in checks {
        api.checks.push(check(id, &api.service.id, *status));
    }
    api
}

#[tokio::test]
async fn a_health_status_that_could_not_be_sent_is_stored_when_the_server_returns() {
    let node = Node::start(MemoryStore::new(), "a").await;
    let links = [Link::start(node.address()).await];
    let remote = connect(&links).await;
    let api = listener(&remote, "api").await;
    for health in [Health::Critical, Health::Passing] {
        links[0].cut();
        let outcome = remote.catalog().set_health(api.instance(), health).await;
        assert!(outcome.is_err());
        links[0].forward_to(node.address());
        wait_for_copies(&node.cluster, &[("a", health)]).await;
    }
}

#[tokio::test]
async fn a_server_that_lost_its_state_never_lists_a_failing_listener_as_passing() {
    let node = Node::start(MemoryStore::new(), "a").await;
    let links = [Link::start(node.address()).await];
    let remote = connect(&links).await;
    let api = listener(&remote, "api").await;
    links[0].cut();
    node.stop().await;
    let catalog = remote.catalog();
    let outcome = catalog.set_health(api.instance(), Health::Critical).await;
    assert!(outcome.is_err());

    let node = Node::start(MemoryStore::new(), "a").await;
    let was_passing = ever_passing(&node.cluster).await;
    links[0].forward_to(node.address());
    wait_for_copies(&node.cluster, &[("a", Health::Critical)]).await;
    assert!(!*was_passing.get());
}

#[tokio::test]
async fn a_durable_server_that_restarts_under_another_name_lists_the_listener_once() {
    let store = MemoryStore::new();
    let node = Node::start(store.clone(), "old").await;
    let links = [Link::start(node.address()).await];
    let remote = connect(&links).await;
    let ready = Readiness::new(true);
    let api = workload(&remote, "api").await.listener().readiness(&ready);
    let _api = api.bind("127.0.0.1:0").await.unwrap();
    links[0].cut();
    node.stop().await;
    ready.set(false);

    let node = Node::start(store, "new").await;
    links[0].forward_to(node.address());
    wait_for_copies(&node.cluster, &[("new", Health::Critical)]).await;
}

#[tokio::test]
async fn a_listener_moves_with_each_failover_and_leaves_no_copy() {
    let ([a, b], links) = two_servers().await;
    let remote = connect(&links).await;
    let ready = Readiness::new(true);
    let api = workload(&remote, "api").await.listener().readiness(&ready);
    let api = api.bind("127.0.0.1:0").await.unwrap();
    wait_for_copies(&b.cluster, &[("a", Health::Passing)]).await;

    links[0].cut();
    ready.set(false);
    wait_for_copies(&b.cluster, &[("b", Health::Critical)]).await;

    links[0].forward_to(a.address());
    links[1].cut();
    ready.set(true);
    wait_for_copies(&b.cluster, &[("a", Health::Passing)]).await;

    // The listener closes while the server that holds it is unreachable.
    links[1].forward_to(b.address());
    links[0].cut();
    drop(api);
    wait_for_copies(&b.cluster, &[]).await;
}

#[tokio::test]
async fn a_failover_spares_the_same_id_of_another_process() {
    let store = MemoryStore::new();
    let mut nodes = Vec::new();
    let mut links = Vec::new();
    for name in ["a", "b", "c"] {
        let node = Node::start(SharedStore::new(&store), name).await;
        links.push(Link::start(node.address()).await);
        nodes.push(node);
    }
    let remote = connect(&links[..2]).await;
    let ours = workload(&remote, "api").await;
    let theirs = workload(&*connect(&links[2..]).await, "api").await;
    let registration = ours.register(api_with(&[])).await.unwrap();
    let _theirs = theirs.register(api_with(&[])).await.unwrap();

    links[0].cut();
    let catalog = remote.catalog();
    let stored = catalog.set_health(registration.instance(), Health::Critical);
    // The first attempt may be lost on a connection that the cut has closed.
    _ = stored.await;
    let mesh = &nodes[1].cluster;
    wait_for_copies(mesh, &[("b", Health::Critical), ("c", Health::Passing)]).await;
    registration.deregister().await;
    wait_for_copies(mesh, &[("c", Health::Passing)]).await;
}

#[tokio::test]
async fn two_addresses_of_one_server_keep_the_listener_listed() {
    let node = Node::start(MemoryStore::new(), "a").await;
    let links = [
        Link::start(node.address()).await,
        Link::start(node.address()).await,
    ];
    let remote = connect(&links).await;
    let api = listener(&remote, "api").await;
    let mut was_absent = false;
    let instances = node.cluster.catalog().instances("api").await.unwrap();
    let was_absent = instances.map(move |instances| {
        was_absent |= instances.is_empty();
        was_absent
    });

    links[0].cut();
    let catalog = remote.catalog();
    let stored = catalog.set_health(api.instance(), Health::Critical).await;
    stored.unwrap();
    // Wait until the listener has looked for its old copy through the first address.
    let attempts = links[0].accepted();
    links[0].forward_to(node.address());
    eventually(async || links[0].accepted() > attempts).await;
    for health in [Health::Passing, Health::Warning] {
        catalog.set_health(api.instance(), health).await.unwrap();
        wait_for_copies(&node.cluster, &[("a", health)]).await;
    }
    assert!(!*was_absent.get());
}

#[tokio::test]
async fn an_agent_that_the_listener_has_left_does_not_bring_its_copy_back() {
    let node = Node::start(MemoryStore::new(), "server").await;
    let mut agents = Vec::new();
    let mut links = Vec::new();
    for name in ["a", "b"] {
        let servers = Remote::builder().address(node.address());
        let agent = Server::agent(servers, MemoryStore::new()).node_name(name);
        let agent = with_timeout(agent.bind("127.0.0.1:0")).await.unwrap();
        links.push(Link::start(agent.local_addr()).await);
        agents.push(agent);
    }
    let remote = connect(&links).await;
    let api = listener(&remote, "api").await;
    wait_for_copies(&node.cluster, &[("a", Health::Passing)]).await;
    links[0].cut();
    let catalog = remote.catalog();
    let stored = catalog.set_health(api.instance(), Health::Critical).await;
    stored.unwrap();

    links[0].forward_to(agents[0].local_addr());
    let url = format!("http://{}/v1/agent/services", agents[0].local_addr());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    eventually(async || {
        let services = client.get(&url).send().await.unwrap().text().await.unwrap();
        services.trim() == "{}"
    })
    .await;
    wait_for_copies(&node.cluster, &[("b", Health::Critical)]).await;
}

#[tokio::test]
async fn a_failing_check_that_the_server_refuses_makes_the_listener_critical() {
    let node = Node::start(MemoryStore::new(), "a").await;
    let links = [Link::start(node.address()).await];
    let remote = connect(&links).await;
    let catalog = remote.catalog();
    let mut db = Instance::new("db", "127.0.0.1:1").unwrap();
    db.checks
        .push(check("disk", &db.service.id, Health::Passing));
    catalog.register(db).await.unwrap();
    let api = listener(&remote, "api").await;
    let key = api.instance();

    for health in [Health::Critical, Health::Passing] {
        let outcome = catalog.set_check(key, check("disk", &key.id, health)).await;
        assert_error(outcome, ErrorKind::Conflict, "belongs to another service");
        let db = node.cluster.catalog().instances("db").await.unwrap().get();
        assert_eq!(db[0].health(), Health::Passing);
        if health == Health::Critical {
            let api = node.cluster.catalog().instances("api").await.unwrap().get();
            assert_eq!(api[0].health(), Health::Critical);
        }
    }
    wait_for_copies(&node.cluster, &[("a", Health::Passing)]).await;
}

#[tokio::test]
async fn an_instance_with_a_critical_check_is_never_passing() {
    use Health::{Critical, Passing};

    let node = Node::start(MemoryStore::new(), "a").await;
    let links = [Link::start(node.address()).await];
    let remote = connect(&links).await;
    let was_passing = ever_passing(&node.cluster).await;
    for mesh in [&*node.cluster, &*remote] {
        let api = workload(mesh, "api").await.listener();
        let api = api.readiness(&Readiness::new(false)).bind("127.0.0.1:0");
        drop(api.await.unwrap());
    }
    // Each registration replaces the previous one, whose only critical check recovers or goes.
    for checks in [
        &[("x", Critical), ("y", Passing)][..],
        &[("x", Passing), ("y", Critical)],
        &[("x", Critical)],
    ] {
        remote.catalog().register(api_with(checks)).await.unwrap();
    }
    wait_for_copies(&node.cluster, &[("a", Critical)]).await;
    assert!(!*was_passing.get());
}

#[tokio::test]
async fn a_listener_that_could_not_register_does_not_appear_later() {
    let node = Node::start(MemoryStore::new(), "a").await;
    let links = [Link::start(node.address()).await];
    let remote = connect(&links).await;
    let api = workload(&remote, "api").await;
    links[0].cut();
    assert!(api.register(api_with(&[])).await.is_err());
    let was_passing = ever_passing(&node.cluster).await;
    links[0].forward_to(node.address());

    let unready = api_with(&[("x", Health::Critical)]);
    let registration = api.register(unready).await.unwrap();
    wait_for_copies(&node.cluster, &[("a", Health::Critical)]).await;
    registration.deregister().await;
    wait_for_copies(&node.cluster, &[]).await;
    assert!(!*was_passing.get());
}
