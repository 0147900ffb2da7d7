//! Agents, tokens and instances for the tests of the feed.

use std::{net::SocketAddr, sync::Arc};

use meshpact::{
    Mesh, Remote, Watch,
    model::{Instance, InstanceKey},
    parts::MemoryStore,
};
use serde_json::{Value, json};

use crate::{
    api::{Api, json_string},
    raw::RawFeed,
    support::*,
    tap::Tap,
};

pub const READS_SERVICES: &str = r#"service_prefix "" { policy = "read" }"#;

pub type Instances = Vec<Arc<Instance>>;

/// An agent on the node `n1`, which reaches its server through a tap.
pub struct TappedAgent {
    pub api: Api,
    pub tap: Tap,
    /// The agent's own ACL token, or empty if the server has no ACLs.
    pub token: String,
}

impl TappedAgent {
    /// Starts an agent that may read every service.
    pub async fn start(server: &Api) -> Self {
        Self::with_rules(server, READS_SERVICES).await
    }

    /// Starts an agent that may read every node. If `server` has ACLs, `rules` say what else it may do.
    pub async fn with_rules(server: &Api, rules: &str) -> Self {
        const NODES: &str = r#"node "n1" { policy = "write" }  node_prefix "" { policy = "read" }"#;
        let tap = Tap::start(server.address()).await;
        let mut servers = Remote::builder().address(tap.address());
        let mut token = String::new();
        if !server.admin_token.is_empty() {
            token = server
                .create_token_with_rules("default", &[NODES, rules])
                .await;
            servers = servers.token(&token);
        }
        let api = server.start_agent(servers, &MemoryStore::new(), "n1").await;
        let agent = Self { api, tap, token };
        agent.catch_up().await;
        // The requests with which the agent starts are of no interest to a test.
        agent.tap.take_sent();
        agent
    }

    /// Waits until the agent has received every write that is complete by now.
    pub async fn catch_up(&self) {
        let mut feed = RawFeed::connect(self.api.address(), &self.api.admin_token).await;
        feed.catch_up().await;
    }

    /// Cuts the agent off from its server, and waits until the agent has noticed.
    pub async fn cut_off(&self) {
        self.tap.link.cut();
        eventually(async || gauge(&self.api, "meshpact_servers_reachable") == 0).await;
    }
}

/// An ACL token with a policy of its own, which may read every node and some services.
pub struct Reader {
    pub secret: String,
    policy: Value,
}

impl Reader {
    pub async fn create(server: &Api, services: &[&str]) -> Self {
        Self::with_fields(server, services, json!({})).await
    }

    /// Creates a token that also has the fields of `token`.
    pub async fn with_fields(server: &Api, services: &[&str], mut token: Value) -> Self {
        let name = format!("p{}", fastrand::u64(..));
        let policy = json!({"Name": name, "Rules": read_rules(services)});
        let policy = server.put("acl/policy", policy).await;
        token["Policies"] = json!([{"ID": policy["ID"]}]);
        Self {
            secret: server.create_token("default", token).await,
            policy,
        }
    }

    /// Changes the token's policy so that it may read exactly `services`.
    pub async fn set_services(&self, server: &Api, services: &[&str]) {
        let path = format!("acl/policy/{}", json_string(&self.policy["ID"]));
        let policy = json!({"Name": self.policy["Name"], "Rules": read_rules(services)});
        server.put(&path, policy).await;
    }
}

fn read_rules(services: &[&str]) -> String {
    let rule = |name| format!("service \"{name}\" {{ policy = \"read\" }}\n");
    let services: String = services.iter().map(rule).collect();
    services + r#"node_prefix "" { policy = "read" }"#
}

/// Creates a token with the service identity `service`, and returns its secret.
pub async fn service_token(server: &Api, service: &str) -> String {
    let token = json!({"ServiceIdentities": [{"ServiceName": service}]});
    server.create_token("default", token).await
}

pub async fn delete_token(server: &Api, secret: &str) {
    let reply = server.request_with_token(secret, "GET", "acl/token/self", Value::Null);
    let accessor = json_string(&reply.await.json()["AccessorID"]);
    let path = format!("acl/token/{accessor}");
    server.request("DELETE", &path, Value::Null).await.json();
}

/// Connects a client that gives up at the first failure.
pub async fn try_connect(address: SocketAddr, token: &str) -> meshpact::Result<Remote> {
    let builder = Remote::builder().address(address).token(token).retries(0);
    with_timeout(builder.connect()).await
}

pub fn gauge(node: &Api, name: &str) -> usize {
    metric_value(node.server.metrics(), name) as usize
}

/// Returns an instance on a loopback port. No test dials it.
pub fn loopback_instance(service: &str, port: u16) -> Instance {
    Instance::new(service, format!("127.0.0.1:{port}")).unwrap()
}

pub async fn register(mesh: &Mesh, service: &str, port: u16) -> InstanceKey {
    let instance = loopback_instance(service, port);
    mesh.catalog().register(instance).await.unwrap()
}

/// Registers `count` instances on the ports from 1 up.
pub async fn register_many(mesh: &Mesh, service: &str, count: u16) -> Vec<InstanceKey> {
    let mut keys = Vec::new();
    for port in 1..=count {
        keys.push(register(mesh, service, port).await);
    }
    keys
}

pub async fn watch_instances(mesh: &Mesh, service: &str) -> Watch<Instances> {
    with_timeout(mesh.catalog().instances(service))
        .await
        .unwrap()
}

/// Returns the ports of `instances` in ascending order.
pub fn ports(instances: &Instances) -> Vec<u16> {
    let mut ports: Vec<_> = instances.iter().map(|it| it.service.port).collect();
    ports.sort_unstable();
    ports
}

/// Waits until an open watch has exactly the instances on `expected`.
#[track_caller]
pub fn until_ports(watch: &Watch<Instances>, expected: &[u16]) -> impl Future<Output = Instances> {
    wait_for_value(Ok(watch.clone()), move |found| ports(found) == expected)
}
