//! A host program's tower layers in a sidecar and in a gateway.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use http::{Request, Response};
use meshpact::{
    Body, Caller, Cluster, ErrorKind, Gateway, GatewayBuilder, HttpService, Mesh, ProxyService,
    Sidecar, SidecarBuilder, Source, Target, Watch, Workload,
    model::{
        Upstream,
        policy::{Permission, ServiceIntentions},
    },
};
use tokio::net::TcpStream;
use tower::{
    BoxError, Layer, ServiceExt,
    layer::layer_fn,
    service_fn,
    util::{MapRequestLayer, MapResponseLayer},
};

use crate::{own_proxy::fixtures::*, support::*};

/// Shorthand for the layers that a proxy accepts.
trait ProxyLayer: Layer<ProxyService, Service: HttpService + Sync> {}

impl<L: Layer<ProxyService, Service: HttpService + Sync>> ProxyLayer for L {}

/// Returns a layer that appends the result of `describe` to each request's `x-layers` header.
fn stamp(
    describe: impl Fn(&Request<Body>) -> String + Clone + Send + Sync + 'static,
) -> impl ProxyLayer {
    MapRequestLayer::new(move |mut request: Request<Body>| {
        let value = describe(&request).parse().unwrap();
        request.headers_mut().append("x-layers", value);
        request
    })
}

/// Returns a layer that stamps each request with its number. Each use of the layer counts from 1.
fn counter() -> impl ProxyLayer {
    layer_fn(|inner: ProxyService| {
        let count = Arc::new(AtomicUsize::new(1));
        stamp(move |_| count.fetch_add(1, Relaxed).to_string()).layer(inner)
    })
}

/// Returns a layer that adds `x-layered` to each response.
fn mark_responses() -> impl ProxyLayer {
    MapResponseLayer::new(|mut response: Response<Body>| {
        response.headers_mut().insert("x-layered", 1.into());
        response
    })
}

/// Returns a layer that does what the request's path says.
fn obedient() -> impl ProxyLayer {
    async fn obey(
        inner: ProxyService,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, BoxError> {
        match request.uri().path() {
            "/respond" => return Ok(Response::builder().status(429).body("slow down".into())?),
            "/fail" => return Err("a secret cause".into()),
            "/panic" => panic!("the layer was told to panic"),
            "/drop-extensions" => request.extensions_mut().clear(),
            _ => {}
        }
        Ok(inner.oneshot(request).await?)
    }
    layer_fn(|inner: ProxyService| service_fn(move |request| obey(inner.clone(), request)))
}

fn caller(request: &Request<Body>) -> String {
    request.extensions().get::<Caller>().unwrap().to_string()
}

fn target(request: &Request<Body>) -> String {
    request.extensions().get::<Target>().unwrap().name().into()
}

/// Returns the `x-layers` header that reached the application.
async fn stamps(response: Response<Body>) -> String {
    let received = Received::from_response(response).await;
    received.header("x-layers").unwrap_or_default().into()
}

/// Sends `request` to `target` over a new connection.
async fn call(
    caller: &Workload,
    target: impl Into<Target>,
    request: Request<Body>,
) -> Response<Body> {
    exchange(with_timeout(caller.connect(target)).await.unwrap(), request).await
}

/// Starts the test application, and registers a sidecar for it as `service`.
async fn inbound_sidecar(mesh: &Mesh, service: &str) -> SidecarBuilder {
    let application = serve_plain_http(application()).await;
    let instance = sidecar_instance(service, |proxy| {
        proxy.local_service_port = application.port()
    });
    let registration = Watch::fixed(Some(instance.service.clone()));
    mesh.catalog().register(instance).await.unwrap();
    Sidecar::builder(mesh, registration)
}

/// Returns a sidecar for `web`, and the local address of its upstream, `api`.
fn outbound_sidecar(mesh: &Mesh) -> (SidecarBuilder, SocketAddr) {
    let port = free_port();
    let upstream = Upstream::new("api".parse().unwrap(), port);
    let instance = sidecar_instance("web", |proxy| proxy.upstreams.push(upstream));
    let builder = Sidecar::builder(mesh, Watch::fixed(Some(instance.service)));
    (builder, ([127, 0, 0, 1], port).into())
}

/// The test application as `api` in `east`, exported to `west` through a gateway with layers.
struct Exported {
    east: Cluster,
    /// The service `web` in `west`.
    web: Workload,
    api: Target,
    _west: Cluster,
    _gateway: Gateway,
}

async fn exported(add_layers: impl FnOnce(GatewayBuilder) -> GatewayBuilder) -> Exported {
    let east = http_cluster().await;
    let west = cluster("west").await;
    let gateway = add_layers(Gateway::builder(&east))
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    peer(&east, &west).await;
    http_service(&east, "api", application()).await;
    export_and_allow(&east, "api", "west").await;
    wait_for_imports(&west, "east", &["api"]).await;
    Exported {
        east,
        web: workload(&west, "web").await,
        api: Target::peer("east", "api"),
        _west: west,
        _gateway: gateway,
    }
}

/// Asserts what becomes of the requests that `send` passes through an [`obedient`] layer.
async fn assert_layer_outcomes(send: impl AsyncFn(Request<Body>) -> Response<Body>) {
    for (path, status, text) in [
        ("/respond", 429, "slow down"),
        ("/fail", 500, ""),
        ("/panic", 500, ""),
        (
            "/drop-extensions",
            500,
            "a layer of the proxy dropped the request's extensions",
        ),
    ] {
        let response = send(request(path, &[])).await;
        assert_eq!(
            status_and_text(response).await,
            (status, text.into()),
            "{path}"
        );
    }
    let response = send(request("/fail", &[("content-type", "application/grpc")])).await;
    assert_eq!(response.headers()["grpc-status"], "13");
    assert_eq!(send(request("/", &[])).await.status(), 200);
}

#[tokio::test]
async fn a_sidecars_layers_see_the_target_and_the_caller_and_the_last_added_runs_first() {
    let mesh = http_cluster().await;
    let api = inbound_sidecar(&mesh, "api")
        .await
        .inbound_layer(stamp(|_| "inner".into()))
        .inbound_layer(stamp(|request| format!("from {}", caller(request))))
        .outbound_layer(stamp(|_| "the wrong direction".into()));
    let _api = api.start().await.unwrap();
    let (web, upstream) = outbound_sidecar(&mesh);
    let web = web
        .outbound_layer(stamp(|_| "inner".into()))
        .outbound_layer(stamp(|request| format!("to {}", target(request))))
        .inbound_layer(stamp(|_| "the wrong direction".into()));
    declare_http(&mesh, "web").await;
    let _web = web.start().await.unwrap();

    let response = send_to(upstream, request("/", &[])).await;
    assert_eq!(stamps(response).await, "to api | inner | from web | inner");
}

#[tokio::test]
async fn a_gateways_layers_see_the_target_and_the_caller_and_the_last_added_runs_first() {
    let setup = exported(|gateway| {
        gateway
            .inbound_layer(stamp(target))
            .inbound_layer(stamp(caller))
    })
    .await;
    let response = call(&setup.web, &setup.api, request("/", &[])).await;
    assert_eq!(stamps(response).await, "web@west | api");
}

#[tokio::test]
async fn the_connections_of_a_sidecar_share_a_layers_state() {
    let mesh = http_cluster().await;
    let api = inbound_sidecar(&mesh, "api").await.inbound_layer(counter());
    let _api = api.start().await.unwrap();
    let (web, upstream) = outbound_sidecar(&mesh);
    let _web = web.outbound_layer(counter()).start().await.unwrap();

    assert_eq!(
        stamps(send_to(upstream, request("/", &[])).await).await,
        "1 | 1"
    );
    let embedded = workload(&mesh, "web").await;
    assert_eq!(
        stamps(call(&embedded, "api", request("/", &[])).await).await,
        "2"
    );
    assert_eq!(
        stamps(send_to(upstream, request("/", &[])).await).await,
        "2 | 3"
    );
}

#[tokio::test]
async fn the_connections_of_a_gateway_share_a_layers_state() {
    let setup = exported(|gateway| gateway.inbound_layer(counter())).await;
    for number in ["1", "2"] {
        let response = call(&setup.web, &setup.api, request("/", &[])).await;
        assert_eq!(stamps(response).await, number);
    }
}

#[tokio::test]
async fn a_denied_request_never_reaches_a_sidecars_inbound_layer() {
    let mesh = http_cluster().await;
    let public = Permission::allow().path_prefix("/public/");
    let intentions = ServiceIntentions::new("api").permissions("web", [public]);
    mesh.config().write(intentions).await.unwrap();
    let api = inbound_sidecar(&mesh, "api")
        .await
        .inbound_layer(stamp(|request| request.uri().path().into()))
        .inbound_layer(counter());
    let _api = api.start().await.unwrap();
    let web = workload(&mesh, "web").await;

    assert_eq!(
        get(&workload(&mesh, "jobs").await, "api", "/public/a")
            .await
            .0,
        403
    );
    assert_eq!(get(&web, "api", "/public/../admin").await.0, 403);
    // This is the first request that the layers see, and they see the path that was authorized.
    let response = call(&web, "api", request("/admin/../public/a", &[])).await;
    assert_eq!(stamps(response).await, "1 | /public/a");
}

#[tokio::test]
async fn the_service_checks_its_intentions_after_a_gateways_layer() {
    let setup = exported(|gateway| gateway.inbound_layer(mark_responses())).await;
    let intentions = setup.east.intentions();
    intentions
        .deny(Source::peer("west", "web"), "api")
        .await
        .unwrap();

    let response = call(&setup.web, &setup.api, request("/", &[])).await;
    assert_eq!(response.status(), 403);
    assert!(response.headers().contains_key("x-layered"));
}

#[tokio::test]
async fn an_inbound_layer_may_respond_fail_panic_or_drop_the_extensions() {
    let mesh = http_cluster().await;
    let api = inbound_sidecar(&mesh, "api")
        .await
        .inbound_layer(obedient());
    let _api = api.start().await.unwrap();
    let web = workload(&mesh, "web").await;
    assert_layer_outcomes(async |request| call(&web, "api", request).await).await;
}

#[tokio::test]
async fn an_outbound_layer_may_respond_fail_panic_or_drop_the_extensions() {
    let mesh = http_cluster().await;
    http_service(&mesh, "api", application()).await;
    let (web, upstream) = outbound_sidecar(&mesh);
    let _web = web.outbound_layer(obedient()).start().await.unwrap();
    assert_layer_outcomes(async |request| send_to(upstream, request).await).await;
}

#[tokio::test]
async fn a_gateways_layer_may_respond_fail_panic_or_drop_the_extensions() {
    let setup = exported(|gateway| gateway.inbound_layer(obedient())).await;
    assert_layer_outcomes(async |request| call(&setup.web, &setup.api, request).await).await;
}

#[tokio::test]
async fn a_client_cannot_remove_the_header_that_a_layer_adds() {
    let removing = || request("/", &[("connection", "x-layers"), ("x-layers", "forged")]);
    let mesh = http_cluster().await;
    let api = inbound_sidecar(&mesh, "api")
        .await
        .inbound_layer(stamp(caller));
    let _api = api.start().await.unwrap();
    let (web, upstream) = outbound_sidecar(&mesh);
    let _web = web.outbound_layer(stamp(target)).start().await.unwrap();
    let setup = exported(|gateway| gateway.inbound_layer(stamp(caller))).await;

    let inbound = call(&workload(&mesh, "web").await, "api", removing()).await;
    assert_eq!(stamps(inbound).await, "web");
    let outbound = send_to(upstream, removing()).await;
    assert_eq!(stamps(outbound).await, "api | web");
    let through_gateway = call(&setup.web, &setup.api, removing()).await;
    assert_eq!(stamps(through_gateway).await, "web@west");
}

#[tokio::test]
async fn a_websocket_passes_through_layers() {
    let mesh = http_cluster().await;
    let api = inbound_sidecar(&mesh, "api")
        .await
        .inbound_layer(mark_responses());
    let _api = api.start().await.unwrap();
    let (web, upstream) = outbound_sidecar(&mesh);
    let _web = web.outbound_layer(obedient()).start().await.unwrap();
    let headers = assert_websocket_echoes(TcpStream::connect(upstream).await.unwrap()).await;
    assert!(headers.contains_key("x-layered"));

    let setup = exported(|gateway| gateway.inbound_layer(mark_responses())).await;
    let stream = with_timeout(setup.web.connect(&setup.api)).await.unwrap();
    assert!(
        assert_websocket_echoes(stream)
            .await
            .contains_key("x-layered")
    );
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn axums_middleware_works_as_a_layer() {
    async fn add_stamp(
        mut request: axum::extract::Request,
        next: axum::middleware::Next,
    ) -> axum::response::Response {
        request
            .headers_mut()
            .insert("x-layers", "axum".parse().unwrap());
        next.run(request).await
    }
    let layer = meshpact::AxumLayer::new(axum::middleware::from_fn(add_stamp));
    let mesh = http_cluster().await;
    let api = inbound_sidecar(&mesh, "api").await.inbound_layer(layer);
    let _api = api.start().await.unwrap();

    let response = call(&workload(&mesh, "web").await, "api", request("/", &[])).await;
    assert_eq!(stamps(response).await, "axum");
}

#[tokio::test]
async fn a_tcp_service_cannot_have_an_inbound_layer() {
    let mesh = http_cluster().await;
    let db = inbound_sidecar(&mesh, "db").await.inbound_layer(counter());
    assert_error(
        db.start().await,
        ErrorKind::Invalid,
        "the protocol of db is tcp",
    );
}

#[tokio::test]
async fn a_later_change_to_tcp_does_not_bypass_an_inbound_layer() {
    let mesh = Cluster::builder("east").start().await.unwrap();
    configure(&mesh, [default_protocol_entry("http")]).await;
    mesh.intentions().allow("web", "*").await.unwrap();
    let api = inbound_sidecar(&mesh, "api")
        .await
        .inbound_layer(stamp(caller));
    let _api = api.start().await.unwrap();
    let _bare = inbound_sidecar(&mesh, "bare").await.start().await.unwrap();
    let web = workload(&mesh, "web").await;

    // A sidecar without layers shows when the change has taken effect: it starts to relay bytes, and
    // so stops adding its header.
    configure(&mesh, [default_protocol_entry("tcp")]).await;
    eventually(async || {
        let received = Received::from_response(call(&web, "bare", request("/", &[])).await).await;
        received.header("x-forwarded-client-cert").is_none()
    })
    .await;
    assert_eq!(
        stamps(call(&web, "api", request("/", &[])).await).await,
        "web"
    );
}

#[tokio::test]
async fn an_outbound_layer_sees_the_path_that_the_destination_serves() {
    let mesh = http_cluster().await;
    http_service(&mesh, "api", application()).await;
    let (sidecar, upstream) = outbound_sidecar(&mesh);
    let sidecar = sidecar.outbound_layer(stamp(|request| request.uri().path().into()));
    let _sidecar = sidecar.start().await.unwrap();

    let response = send_to(upstream, request("/public/../admin", &[])).await;
    assert_eq!(stamps(response).await, "/admin");
}
