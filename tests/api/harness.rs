//! A server to test, and a plain HTTP client for it.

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

pub struct Api {
    pub cluster: Cluster,
    pub server: Server,
    /// What requests show, if the server has ACLs. It may do everything.
    pub admin: String,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Api {
    pub async fn start(datacenter: &str) -> Self {
        Self::of(builder(datacenter)).await
    }

    pub async fn of(builder: ClusterBuilder) -> Self {
        let cluster = builder.peering_port("127.0.0.1:0").start().await.unwrap();
        let server = Server::builder(&cluster)
            .dns_port("127.0.0.1:0")
            .bind("127.0.0.1:0")
            .await
            .unwrap();
        Self {
            server,
            cluster,
            admin: String::new(),
        }
    }

    /// A server of `east` on `store`, as the node `node`.
    pub async fn on_store(store: impl Store, node: &str) -> Self {
        let cluster = Cluster::builder("east").store(store).start().await.unwrap();
        let server = Server::builder(&cluster)
            .node_name(node)
            .dns_port("127.0.0.1:0");
        Self {
            server: server.bind("127.0.0.1:0").await.unwrap(),
            cluster,
            admin: String::new(),
        }
    }

    /// An agent of this server's cluster, which reaches it as `servers` says.
    pub async fn start_agent(
        &self,
        servers: RemoteBuilder,
        store: &MemoryStore,
        node: &str,
    ) -> Self {
        let agent = Server::agent(servers, store.clone())
            .node_name(node)
            .dns_port("127.0.0.1:0");
        let server = soon(agent.bind("127.0.0.1:0")).await.unwrap();
        Self {
            cluster: self.cluster.clone(),
            server,
            admin: self.admin.clone(),
        }
    }

    pub fn as_server(&self) -> RemoteBuilder {
        Remote::builder().address(self.address())
    }

    /// Whether the catalog lists a passing instance of `service`.
    pub async fn is_passing(&self, service: &str) -> bool {
        self.read(&format!("health/service/{service}?passing"))
            .await
            != json!([])
    }

    /// With ACLs, bootstrapped.
    pub async fn guarded(builder: ClusterBuilder) -> Self {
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
            admin: String::new(),
        };
        Self {
            admin: text(&api.put("acl/bootstrap", Value::Null).await["SecretID"]),
            ..api
        }
    }

    /// The secret of a new token with one policy for each of `rules`.
    pub async fn token(&self, partition: &str, rules: &[&str]) -> String {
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

    pub async fn create_token(&self, partition: &str, token: Value) -> String {
        text(
            &self
                .put(&format!("acl/token?partition={partition}"), token)
                .await["SecretID"],
        )
    }

    pub async fn remote_with_token(&self, token: &str, partition: &str) -> Remote {
        soon(
            Remote::builder()
                .address(self.address())
                .token(token)
                .partition(partition)
                .connect(),
        )
        .await
        .unwrap()
    }

    /// Text is sent as it is, and anything else as JSON.
    pub async fn call_as(&self, token: &str, method: &str, path: &str, body: Value) -> Reply {
        let body = match body {
            Value::Null => String::new(),
            Value::String(text) => text,
            other => other.to_string(),
        };
        exchange(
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

    pub async fn remote(&self) -> Remote {
        remote_at(self.address()).await
    }

    /// `path` is under `/v1/`.
    pub async fn call(&self, method: &str, path: &str, body: Value) -> Reply {
        self.call_as(&self.admin, method, path, body).await
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.call("GET", path, Value::Null).await
    }

    pub async fn read(&self, path: &str) -> Value {
        self.get(path).await.json()
    }

    /// Must succeed.
    pub async fn put(&self, path: &str, body: Value) -> Value {
        self.call("PUT", path, body).await.json()
    }

    pub async fn register(&self, service: Value) {
        self.put("agent/service/register", service).await;
    }

    pub async fn check(&self, id: &str) -> Value {
        self.read("agent/checks").await[id]["Status"].take()
    }

    pub async fn wait_for_check_status(&self, id: &str, status: &str) {
        eventually(async || self.check(id).await == status).await;
    }

    /// The value at `pointer` in each item of a list.
    pub async fn list_field(&self, path: &str, pointer: &str) -> Value {
        let list = self.read(path).await;
        list.as_array()
            .unwrap()
            .iter()
            .map(|item| json!(item.pointer(pointer)))
            .collect()
    }
}

impl Reply {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        if self.text.is_empty() {
            Value::Null
        } else {
            serde_json::from_str(&self.text).unwrap()
        }
    }

    #[track_caller]
    pub fn index(&self) -> u64 {
        self.headers["x-consul-index"]
            .to_str()
            .unwrap()
            .parse()
            .unwrap()
    }

    #[track_caller]
    pub fn is(&self, status: u16, fragment: &str) {
        assert!(
            self.status == status && self.text.contains(fragment),
            "wanted {status} {fragment:?}: {self:?}"
        );
    }
}

pub async fn exchange(
    address: SocketAddr,
    method: &str,
    path: &str,
    headers: &[(&'static str, &str)],
    body: String,
) -> Reply {
    soon(try_exchange(address, method, path, headers, body))
        .await
        .unwrap()
}

/// For a server that may be down. It waits for as long as one that is frozen.
pub async fn try_exchange(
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

pub async fn remote_at(addresses: impl std::fmt::Display) -> Remote {
    soon(Remote::builder().address(addresses).connect())
        .await
        .unwrap()
}

/// A port that is ours, and refuses connections until the socket listens.
pub fn closed_port() -> (TcpSocket, SocketAddr) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

#[track_caller]
pub fn text(value: &Value) -> String {
    value.as_str().unwrap().into()
}
