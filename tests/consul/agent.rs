//! A fake Consul agent, which serves the JSON that a test gives it over HTTP/1.1.
//!
//! It has these traits of Consul 1.16: all config entries and intentions share one index, a
//! blocking query wakes only when its own result changes, and a health query with an index is
//! answered from a streamed view. It accepts every write, and applies none.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{Query, State},
    response::{IntoResponse, Response},
};
use http::{Method, StatusCode, Uri};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use meshpact::Remote;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch};

use crate::{ca::Ca, support::with_timeout};

/// How long Consul retries a request for peerings internally, before it reports a missing permission.
pub const PEERING_DENIAL_DELAY: Duration = Duration::from_secs(7);

/// An agent of the datacenter `dc1`, whose default intention policy is allow.
///
/// A *route* is a path relative to `/v1/`. The route of a peer's service ends in `?peer=<name>`.
pub struct Agent {
    pub ca: Ca,
    pub address: SocketAddr,
    pub connections: Connections,
    data: watch::Sender<Data>,
    denies_peering_read: AtomicBool,
    /// Each request so far, as `<method> <path and query>`.
    requests: Mutex<Vec<String>>,
}

/// Counts the agent's open connections.
#[derive(Default)]
pub struct Connections {
    open: AtomicUsize,
    peak: AtomicUsize,
}

#[derive(Default)]
struct Data {
    routes: HashMap<String, Reply>,
    /// The config entries, by their route.
    entries: BTreeMap<String, Value>,
    last_index: u64,
    config_index: u64,
}

#[derive(Clone)]
struct Reply {
    status: StatusCode,
    body: Value,
    index: u64,
}

type Params = HashMap<String, String>;

impl Agent {
    pub async fn start() -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let agent = Arc::new(Self {
            ca: Ca::new("dc1"),
            address: listener.local_addr().unwrap(),
            connections: Connections::default(),
            data: watch::Sender::new(Data {
                config_index: 1,
                ..Data::default()
            }),
            denies_peering_read: AtomicBool::new(false),
            requests: Mutex::default(),
        });
        let root = json!({"RootCert": agent.ca.root_pem().await, "Active": true});
        let roots = json!({"TrustDomain": agent.ca.domain, "Roots": [root]});
        agent.set("agent/connect/ca/roots", roots);
        agent.set("agent/self", json!({"Member": {"Addr": "127.0.0.1"}}));
        agent.set("catalog/datacenters", json!(["dc1"]));
        agent.set("catalog/services", json!({}));
        agent.set("connect/intentions/check", json!({"Allowed": true}));
        agent.set("peerings", json!([]));
        agent.set("status/leader", json!(agent.address));
        tokio::spawn(agent.clone().serve(listener));
        agent
    }

    pub async fn remote(&self) -> Remote {
        let connecting = Remote::builder().address(self.address).connect();
        with_timeout(connecting).await.unwrap()
    }

    /// Makes `route` respond with `body`, at a new index.
    pub fn set(&self, route: &str, body: Value) {
        self.store(route, body, None);
    }

    /// Makes `route` respond with `body`, at the lowest index.
    pub fn set_at_first_index(&self, route: &str, body: Value) {
        self.store(route, body, Some(1));
    }

    /// Makes the agent treat every token as one that lacks `peering:read`.
    pub fn deny_peering_read(&self) {
        self.denies_peering_read.store(true, SeqCst);
    }

    /// Stores a config entry without validating it.
    pub fn set_entry(&self, mut entry: Value) {
        let kind = entry["Kind"].as_str().unwrap();
        let route = format!("config/{kind}/{}", entry["Name"].as_str().unwrap_or(kind));
        self.data.send_modify(|data| {
            data.last_index += 1;
            data.config_index = data.last_index;
            entry["ModifyIndex"] = data.last_index.into();
            data.entries.insert(route, entry);
        });
    }

    /// Lists a sidecar at `address` as the only mesh instance of `service`.
    pub fn set_instance(&self, service: &str, address: SocketAddr) {
        let instances = json!([sidecar_item(service, address)]);
        self.set(&format!("health/connect/{service}"), instances);
    }

    /// Starts an echo service that does not use the agent, and lists it.
    pub async fn add_echo_service(&self, service: &str) {
        self.set_instance(service, self.ca.serve_echo(service).await);
    }

    /// Returns the requests so far that contain `text`.
    pub fn requests(&self, text: &str) -> Vec<String> {
        let mut requests = self.requests.lock().clone();
        requests.retain(|request| request.contains(text));
        requests
    }

    fn store(&self, route: &str, body: Value, index: Option<u64>) {
        self.data.send_modify(|data| {
            data.last_index += 1;
            let reply = Reply {
                status: StatusCode::OK,
                body,
                index: index.unwrap_or(data.last_index),
            };
            data.routes.insert(route.into(), reply);
        });
    }

    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let router = Router::new().fallback(respond).with_state(self.clone());
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            let service = TowerToHyperService::new(router.clone());
            let agent = self.clone();
            tokio::spawn(async move {
                let Connections { open, peak } = &agent.connections;
                peak.fetch_max(open.fetch_add(1, SeqCst) + 1, SeqCst);
                let server = http1::Builder::new();
                _ = server.serve_connection(TokioIo::new(socket), service).await;
                open.fetch_sub(1, SeqCst);
            });
        }
    }

    /// Reads `route`. If the query's index is current, first waits for the result to change.
    async fn query(&self, route: &str, params: &Params) -> Reply {
        let mut data = self.data.subscribe();
        let first = data.borrow().read(route, params);
        if params.get("index") == Some(&first.index.to_string()) {
            let wait = params["wait"].strip_suffix("ms").unwrap().parse().unwrap();
            let change = data.wait_for(|data| data.read(route, params).body != first.body);
            _ = tokio::time::timeout(Duration::from_millis(wait), change).await;
        }
        self.data.borrow().read(route, params)
    }
}

impl Connections {
    /// Returns the most connections that have been open at once.
    pub fn peak(&self) -> usize {
        self.peak.load(SeqCst)
    }
}

impl Data {
    fn read(&self, route: &str, params: &Params) -> Reply {
        if let Some(reply) = self.routes.get(route) {
            return reply.clone();
        }
        let (body, index) = match route.split('/').collect::<Vec<_>>()[..] {
            ["health", ..] => (Some(json!([])), 1),
            ["config", kind] => (
                Some(self.entries_of(kind).cloned().collect()),
                self.config_index,
            ),
            ["config", ..] => (self.entries.get(route).cloned(), self.config_index),
            ["connect", "intentions", "match"] => {
                (Some(self.intentions(&params["name"])), self.config_index)
            }
            _ => (None, 1),
        };
        Reply {
            status: body
                .as_ref()
                .map_or(StatusCode::NOT_FOUND, |_| StatusCode::OK),
            body: body.unwrap_or_default(),
            index,
        }
    }

    fn entries_of(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.entries.values().filter(move |it| it["Kind"] == kind)
    }

    fn intentions(&self, destination: &str) -> Value {
        let mut intentions = Vec::new();
        let entries = self.entries_of("service-intentions");
        for entry in entries.filter(|entry| entry["Name"] == destination) {
            for source in entry["Sources"].as_array().unwrap() {
                intentions.push(json!({
                    "SourceName": source["Name"],
                    "SourcePeer": source["Peer"],
                    "DestinationName": destination,
                    "Action": source["Action"],
                    "Permissions": source["Permissions"],
                    "JWT": entry["JWT"],
                }));
            }
        }
        json!({destination: intentions})
    }
}

async fn respond(
    State(agent): State<Arc<Agent>>,
    method: Method,
    uri: Uri,
    Query(params): Query<Params>,
    body: String,
) -> Response {
    agent.requests.lock().push(format!("{method} {uri}"));
    let denies_peering_read = agent.denies_peering_read.load(SeqCst);
    if uri.path() == "/v1/peerings" && denies_peering_read {
        tokio::time::sleep(PEERING_DENIAL_DELAY).await;
        let denial = "Permission denied: token with AccessorID '1' lacks permission 'peering:read'";
        return (StatusCode::FORBIDDEN, denial).into_response();
    }
    if uri.path() == "/v1/internal/acl/authorize" {
        let mut questions: Vec<Value> = serde_json::from_str(&body).unwrap();
        for question in &mut questions {
            question["Allow"] = json!(question["Resource"] != "peering" || !denies_peering_read);
        }
        return Json(questions).into_response();
    }
    if method != Method::GET {
        return Json(true).into_response();
    }
    let mut route = uri.path().strip_prefix("/v1/").unwrap().to_owned();
    if let Some(service) = route.strip_prefix("agent/connect/ca/leaf/") {
        return Json(agent.ca.leaf_json(service).await).into_response();
    }
    if let Some(peer) = params.get("peer") {
        route = format!("{route}?peer={peer}");
    }
    let reply = agent.query(&route, &params).await;
    if !reply.status.is_success() {
        return reply.status.into_response();
    }
    let is_streamed = route.starts_with("health/") && params.contains_key("index");
    let backend = if is_streamed {
        "streaming"
    } else {
        "blocking-query"
    };
    let headers = [
        ("x-consul-index", reply.index.to_string()),
        ("x-consul-knownleader", (!is_streamed).to_string()),
        ("x-consul-query-backend", backend.into()),
    ];
    (headers, Json(reply.body)).into_response()
}

/// Returns a passing item of a health listing: the service `name` of `kind`, at `address`.
pub fn health_item(kind: &str, name: &str, address: SocketAddr) -> Value {
    json!({
        "Node": {"Node": "node", "Address": address.ip()},
        "Service": {
            "Kind": kind,
            "ID": format!("{name}-{}", address.port()),
            "Service": name,
            "Address": address.ip(),
            "Port": address.port(),
            "Proxy": {"Mode": "", "MeshGateway": {}, "Expose": {}},
            "Connect": {},
        },
        "Checks": [{"CheckID": "serfHealth", "Status": "passing"}],
    })
}

/// Returns the [`health_item`] of a sidecar for `service`.
pub fn sidecar_item(service: &str, address: SocketAddr) -> Value {
    let name = format!("{service}-sidecar-proxy");
    let mut item = health_item("connect-proxy", &name, address);
    item["Service"]["Proxy"]["DestinationServiceName"] = service.into();
    item
}
