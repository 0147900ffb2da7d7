//! Runs embedded services on the agent of the Consul `near`. Its peer is the Consul `far`, whose
//! services have Envoy sidecars. Each datacenter has Envoy as its mesh gateway.

mod pb {
    include!("../../../examples/grpc/generated.rs");
}

use axum::{Router, extract::Request};
use meshpact::{Caller, Readiness, Target};
use serde_json::json;
use tonic::{Response, Status, Streaming, service::Routes, transport::Endpoint};

use self::pb::{
    Greeting,
    greeter_client::GreeterClient,
    greeter_server::{Greeter, GreeterServer},
};
use super::{
    consul::{Consul, is_skipped},
    envoy::Envoy,
};
use crate::{api::try_send_request, support::*};

struct PeeredConsuls {
    near: Consul,
    far: Consul,
    _gateways: [Envoy; 2],
}

struct GreeterApp;

impl PeeredConsuls {
    /// Starts the datacenters, each of which exports its service `api` to the other. The default
    /// protocol, which the gateways inherit, is `http`.
    async fn start(api_protocol: &str) -> Self {
        let (near, far) = tokio::join!(Consul::start("near"), Consul::start("far"));
        near.accept_peer(&*far.remote().await).await;
        for (consul, peer) in [(&near, "far"), (&far, "near")] {
            consul
                .configure(
                    "proxy-defaults",
                    "global",
                    json!({"Config": {"protocol": "http"}}),
                )
                .await;
            consul
                .configure("service-defaults", "api", json!({"Protocol": api_protocol}))
                .await;
            consul.export(&["api"], peer).await;
        }
        let gateways = tokio::join!(Envoy::gateway(&near), Envoy::gateway(&far));
        Self {
            near,
            far,
            _gateways: gateways.into(),
        }
    }

    /// Runs the application at `port` as `api` in `far`, with the `api` of `near` as its upstream.
    async fn start_far_api(&self, port: u16) -> Envoy {
        Envoy::sidecar(&self.far, "api", port, "api", "near").await
    }
}

/// Greets the caller by name. An application behind Envoy does not know its caller.
fn greeting_for(caller: Option<&Caller>) -> String {
    caller.map_or("hello".into(), |caller| format!("hello, {caller}"))
}

fn http_app() -> Router {
    Router::new().fallback(async |request: Request| greeting_for(request.extensions().get()))
}

#[tonic::async_trait]
impl Greeter for GreeterApp {
    type ChatStream = Streaming<Greeting>;

    async fn greet(&self, request: tonic::Request<Greeting>) -> Result<Response<Greeting>, Status> {
        let text = greeting_for(request.extensions().get());
        Ok(Response::new(Greeting { text }))
    }

    async fn chat(
        &self,
        request: tonic::Request<Streaming<Greeting>>,
    ) -> Result<Response<Self::ChatStream>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}

#[tokio::test]
#[ignore = "needs Consul 1.14 or later and Envoy; run scripts/interop"]
async fn an_axum_service_calls_and_is_called_by_envoy_in_a_peer() {
    if is_skipped() {
        return;
    }
    let consuls = PeeredConsuls::start("http").await;
    let api = workload(&*consuls.near.remote().await, "api").await;
    tokio::spawn(
        api.listen("127.0.0.1:0")
            .await
            .unwrap()
            .serve_http(http_app()),
    );
    let envoy = consuls
        .start_far_api(serve_plain_http(http_app()).await.port())
        .await;

    let far_api = Target::peer("far", "api");
    let client = api.http_client();
    eventually(async || {
        client
            .get(&far_api, "/")
            .await
            .is_ok_and(|it| it.status() == 200)
    })
    .await;
    assert_eq!(get(&api, &far_api, "/").await, (200, "hello".into()));

    let call = || try_send_request(envoy.upstream(), "GET", "", &[], String::new());
    eventually(async || call().await.is_ok_and(|reply| reply.status == 200)).await;
    assert_eq!(call().await.unwrap().text, "hello, api@far");

    let sources = json!({"Sources": [{"Name": "api", "Peer": "far", "Action": "deny"}]});
    consuls
        .near
        .configure("service-intentions", "api", sources)
        .await;
    eventually(async || call().await.unwrap().status == 403).await;
}

#[tokio::test]
#[ignore = "needs Consul 1.14 or later and Envoy; run scripts/interop"]
async fn a_tonic_service_calls_and_is_called_by_envoy_in_a_peer() {
    if is_skipped() {
        return;
    }
    let consuls = PeeredConsuls::start("grpc").await;
    let api = workload(&*consuls.near.remote().await, "api").await;
    let listener = api.listen("127.0.0.1:0").await.unwrap();
    tokio::spawn(listener.serve_http(GreeterServer::new(GreeterApp)));
    let far_app = Routes::new(GreeterServer::new(GreeterApp)).into_axum_router();
    let envoy = consuls
        .start_far_api(serve_plain_http(far_app).await.port())
        .await;

    let mut client = GreeterClient::new(api.http_client().channel(Target::peer("far", "api")));
    eventually(async || client.greet(Greeting::default()).await.is_ok()).await;
    let reply = client.greet(Greeting::default()).await.unwrap();
    assert_eq!(reply.into_inner().text, "hello");

    let upstream = Endpoint::from_shared(format!("http://{}", envoy.upstream())).unwrap();
    let mut client = GreeterClient::new(upstream.connect_lazy());
    eventually(async || client.greet(Greeting::default()).await.is_ok()).await;
    let reply = client.greet(Greeting::default()).await.unwrap();
    assert_eq!(reply.into_inner().text, "hello, api@far");
}

#[tokio::test]
#[ignore = "needs Consul 1.14 or later and Envoy; run scripts/interop"]
async fn calls_fail_over_to_a_peer_through_the_local_gateway_and_come_back() {
    if is_skipped() {
        return;
    }
    let consuls = PeeredConsuls::start("http").await;
    let near = &consuls.near;
    let defaults = json!({"Config": {"protocol": "http"}, "MeshGateway": {"Mode": "local"}});
    near.configure("proxy-defaults", "global", defaults).await;
    let failover = json!({"Failover": {"*": {"Targets": [{"Peer": "far"}]}}});
    // Consul does not export a service that fails over to a peer.
    near.export(&["other"], "far").await;
    near.configure("service-resolver", "api", failover).await;
    let _envoy = consuls
        .start_far_api(serve_plain_http(http_app()).await.port())
        .await;
    let remote = near.remote().await;
    let client = workload(&remote, "web").await.http_client();
    let responds_with = async |expected: &str| match client.get("api", "/").await {
        Ok(response) => response
            .into_body()
            .bytes(1024)
            .await
            .is_ok_and(|body| body == expected),
        Err(_) => false,
    };

    let ready = Readiness::new(true);
    let api = workload(&remote, "api").await;
    let listener = api.listener().readiness(&ready).bind("127.0.0.1:0").await;
    tokio::spawn(listener.unwrap().serve_http(http_app()));
    for (is_ready, expected) in [(true, "hello, web"), (false, "hello"), (true, "hello, web")] {
        ready.set(is_ready);
        eventually(async || responds_with(expected).await).await;
    }
}
