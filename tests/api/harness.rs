//! An in-process server or agent to test, and a plain HTTP client for its API.
//!
//! The `interop` and `program` test targets include this file too.

use std::net::SocketAddr;

use http::{HeaderMap, Request};
use hyper_util::rt::TokioIo;
use meshpact::{
    Body, Cluster, ClusterBuilder, Remote, RemoteBuilder, Server,
    parts::{MemoryStore, Store},
};
use serde_json::{Value, json};
use tokio::net::{TcpSocket, TcpStream};

use crate::support::*;

/// A running server or agent. For an agent, `cluster` is the cluster of the agent's servers.
pub struct Api {
    pub cluster: Cluster,
    pub server: Server,
    /// The secret of the management token, which requests send by default. It is empty if the
    /// server has no ACLs.
    pub admin_token: String,
}

/// An HTTP response whose body has been read.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Api {
    /// Starts a server without ACLs, in a new cluster that has a mesh gateway.
    pub async fn start(datacenter: &str) -> Self {
        Self::from_builder(cluster_builder(datacenter)).await
    }

    /// Starts the cluster that `cluster_builder` describes, and a server without ACLs for it.
    pub async fn from_builder(builder: ClusterBuilder) -> Self {
        let cluster = builder.peering_port("127.0.0.1:0").start().await.unwrap();
        let server = Server::builder(&cluster)
            .dns_port("127.0.0.1:0")
            .bind("127.0.0.1:0")
            .await
            .unwrap();
        Self {
            server,
            cluster,
            admin_token: String::new(),
        }
    }

    /// Starts a server of the datacenter `east` on `store`, with the node name `node`.
    pub async fn start_on_store(store: impl Store, node: &str) -> Self {
        let cluster = Cluster::builder("east").store(store).start().await.unwrap();
        let server = Server::builder(&cluster)
            .node_name(node)
            .dns_port("127.0.0.1:0");
        Self {
            server: server.bind("127.0.0.1:0").await.unwrap(),
            cluster,
            admin_token: String::new(),
        }
    }

    /// Starts an agent of this server's cluster. The agent connects to the servers with `servers`.
    pub async fn start_agent(
        &self,
        servers: RemoteBuilder,
        store: &MemoryStore,
        node: &str,
    ) -> Self {
        let agent = Server::agent(servers, store.clone())
            .node_name(node)
            .dns_port("127.0.0.1:0");
        let server = with_timeout(agent.bind("127.0.0.1:0")).await.unwrap();
        Self {
            cluster: self.cluster.clone(),
            server,
            admin_token: self.admin_token.clone(),
        }
    }

    /// Returns a client builder that points at this server.
    pub fn remote_builder(&self) -> RemoteBuilder {
        Remote::builder().address(self.address())
    }

    /// Returns whether the catalog lists a passing instance of `service`.
    pub async fn is_passing(&self, service: &str) -> bool {
        self.get_json(&format!("health/service/{service}?passing"))
            .await
            != json!([])
    }

    /// Starts a server with ACLs enabled, and bootstraps its management token.
    pub async fn start_with_acls(builder: ClusterBuilder) -> Self {
        let cluster = builder.peering_port("127.0.0.1:0").start().await.unwrap();
        let server = Server::builder(&cluster)
            .acl()
            .dns_port("127.0.0.1:0")
            .bind("127.0.0.1:0")
            .await
            .unwrap();
        let api = Self {
            server,
            cluster,
            admin_token: String::new(),
        };
        Self {
            admin_token: json_string(&api.put("acl/bootstrap", Value::Null).await["SecretID"]),
            ..api
        }
    }

    /// Creates a token with one new policy for each element of `rules`, and returns its secret.
    pub async fn create_token_with_rules(&self, partition: &str, rules: &[&str]) -> String {
        let mut policies = Vec::new();
        for rules in rules {
            let policy = json!({"Name": format!("p{}", fastrand::u64(..)), "Rules": rules});
            let created = self
                .put(&format!("acl/policy?partition={partition}"), policy)
                .await;
            policies.push(json!({"ID": created["ID"]}));
        }
        self.create_token(partition, json!({"Policies": policies}))
            .await
    }

    /// Creates the token that the JSON `create_token_with_rules` describes, and returns its secret.
    pub async fn create_token(&self, partition: &str, token: Value) -> String {
        json_string(
            &self
                .put(&format!("acl/token?partition={partition}"), token)
                .await["SecretID"],
        )
    }

    /// Connects a client that uses `create_token_with_rules` in `partition`.
    pub async fn remote_with_token(&self, token: &str, partition: &str) -> Remote {
        with_timeout(
            Remote::builder()
                .address(self.address())
                .token(token)
                .partition(partition)
                .connect(),
        )
        .await
        .unwrap()
    }

    /// Sends a request with `create_token_with_rules` to `path`, which is relative to `/v1/`.
    ///
    /// A `body` that is a JSON string is sent as raw text, `Null` as an empty body, and any other
    /// value as JSON.
    pub async fn request_with_token(
        &self,
        token: &str,
        method: &str,
        path: &str,
        body: Value,
    ) -> Reply {
        let body = match body {
            Value::Null => String::new(),
            Value::String(text) => text,
            other => other.to_string(),
        };
        send_request(
            self.address(),
            method,
            path,
            &[("x-consul-token", token)],
            body,
        )
        .await
    }

    pub fn address(&self) -> SocketAddr {
        self.server.local_addr()
    }

    /// Connects a client that has no token.
    pub async fn remote(&self) -> Remote {
        connect_remote(self.address()).await
    }

    /// Sends a request with the management token to `path`, which is relative to `/v1/`.
    pub async fn request(&self, method: &str, path: &str, body: Value) -> Reply {
        self.request_with_token(&self.admin_token, method, path, body)
            .await
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.request("GET", path, Value::Null).await
    }

    /// Sends a GET, asserts that it succeeds, and returns the response's JSON.
    pub async fn get_json(&self, path: &str) -> Value {
        self.get(path).await.json()
    }

    /// Sends a PUT, asserts that it succeeds, and returns the response's JSON.
    pub async fn put(&self, path: &str, body: Value) -> Value {
        self.request("PUT", path, body).await.json()
    }

    /// Registers a service on this server's or agent's own node.
    pub async fn register(&self, service: Value) {
        self.put("agent/service/register", service).await;
    }

    /// Returns the status of the check `id` on this server's or agent's own node.
    pub async fn check_status(&self, id: &str) -> Value {
        self.get_json("agent/checks").await[id]["Status"].take()
    }

    pub async fn wait_for_check_status(&self, id: &str, status: &str) {
        eventually(async || self.check_status(id).await == status).await;
    }

    /// Reads the list at `path`, and returns an array of each item's value at the JSON `pointer`.
    pub async fn list_field(&self, path: &str, pointer: &str) -> Value {
        let list = self.get_json(path).await;
        list.as_array()
            .unwrap()
            .iter()
            .map(|item| json!(item.pointer(pointer)))
            .collect()
    }
}

impl Reply {
    /// Asserts that the status is 200, and parses the body. An empty body is returned as `Null`.
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        if self.text.is_empty() {
            Value::Null
        } else {
            serde_json::from_str(&self.text).unwrap()
        }
    }

    /// Returns the `X-Consul-Index` header.
    #[track_caller]
    pub fn index(&self) -> u64 {
        self.headers["x-consul-index"]
            .to_str()
            .unwrap()
            .parse()
            .unwrap()
    }

    /// Asserts that the response has `status`, and that its body contains `fragment`.
    #[track_caller]
    pub fn assert_status_and_body(&self, status: u16, fragment: &str) {
        assert!(
            self.status == status && self.text.contains(fragment),
            "wanted {status} {fragment:?}: {self:?}"
        );
    }
}

/// Sends one request over a new connection to `path`, which is relative to `/v1/`. Panics if no
/// response arrives.
pub async fn send_request(
    address: SocketAddr,
    method: &str,
    path: &str,
    headers: &[(&'static str, &str)],
    body: String,
) -> Reply {
    with_timeout(try_send_request(address, method, path, headers, body))
        .await
        .unwrap()
}

/// Sends one request to a server that may be down. There is no timeout, so this waits for as long
/// as a frozen server stays frozen.
pub async fn try_send_request(
    address: SocketAddr,
    method: &str,
    path: &str,
    headers: &[(&'static str, &str)],
    body: String,
) -> Result<Reply, Box<dyn std::error::Error + Send + Sync>> {
    let request = Request::builder().method(method).uri(format!("/v1/{path}"));
    let mut request = request
        .header("host", address.to_string())
        .body(Body::from(body))
        .unwrap();
    for (name, value) in headers {
        request.headers_mut().insert(*name, value.parse().unwrap());
    }
    let socket = TokioIo::new(TcpStream::connect(address).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = http_body_util::BodyExt::collect(body).await?.to_bytes();
    let text = String::from_utf8_lossy(&body).into();
    Ok(Reply {
        status: head.status.as_u16(),
        headers: head.headers,
        text,
    })
}

/// Connects a client that has no token to a comma-separated list of addresses.
pub async fn connect_remote(addresses: impl std::fmt::Display) -> Remote {
    with_timeout(Remote::builder().address(addresses).connect())
        .await
        .unwrap()
}

/// Reserves a port that refuses connections until `listen` is called on the returned socket.
pub fn closed_port() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

/// Returns the contents of a JSON string. Panics on any other value.
#[track_caller]
pub fn json_string(value: &Value) -> String {
    value.as_str().unwrap().into()
}
