//! Tests of HTTP proxying, mostly through two sidecars with a peer's gateway between them.

use std::time::Duration;

use axum::{Router, extract::Request as ServerRequest};
use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode};
use http_body::Frame;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use meshpact::{Body, Cluster, Source, Target};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::harness::*;

/// The route from the sidecar of west's `web`, through east's gateway, to the sidecar of east's
/// `api`.
struct ProxyChain {
    east: Cluster,
    web: TestSidecar,
    /// The cluster `west` and the sidecar of `api`, which stop when they are dropped.
    _keep_alive: (Cluster, TestSidecar),
}

/// Starts a [`ProxyChain`] that ends at `service`, with `protocol` as east's default protocol.
async fn start_chain(protocol: &str, service: Router) -> ProxyChain {
    let (east, west) = peered_clusters().await;
    configure(&east, [default_protocol_entry(protocol)]).await;
    let api = TestSidecar::inbound(&east, "api", serve_plain_http(service).await).await;
    export_and_allow(&east, "api", "west").await;
    wait_for_value(
        workload(&west, "probe")
            .await
            .resolve(Target::peer("east", "api"))
            .await,
        |endpoints| !endpoints.is_empty(),
    )
    .await;
    let web = TestSidecar::outbound(
        &west,
        "web",
        json!({"DestinationName": "api", "DestinationPeer": "east"}),
    )
    .await;
    ProxyChain {
        east,
        web,
        _keep_alive: (west, api),
    }
}

#[tokio::test]
async fn the_application_gets_http1_without_hop_by_hop_headers_and_learns_the_real_caller() {
    let chain = start_chain("http", echo_head()).await;
    let headers = "connection: x-hop, keep-alive\r\nx-hop: 1\r\nkeep-alive: 5\r\nproxy-authorization: secret\r\n\
                   te: gzip\r\nupgrade: h2c\r\nx-kept: 1\r\nx-forwarded-client-cert: URI=forged\r\n\
                   x_forwarded_client-cert: URI=forged\r\n";
    let (status, received_head) = raw_get(chain.web.dial().await, "/a/../b?c", headers).await;
    let mut lines: Vec<_> = received_head.lines().collect();
    lines.sort();
    assert_eq!(
        (status, &lines[..2], &lines[3..]),
        (
            200,
            &["HTTP/1.1 /b?c", "host: test"][..],
            &["x-kept: 1"][..]
        )
    );
    assert!(
        lines[2].starts_with("x-forwarded-client-cert: By=spiffe://")
            && lines[2].ends_with("/dc/west/svc/web")
    );

    configure(
        &chain.east,
        [json!({"Kind": "mesh", "HTTP": {"SanitizeXForwardedClientCert": true}})],
    )
    .await;
    assert!(
        !raw_get_body(chain.web.dial().await, "/", headers)
            .await
            .contains("client-cert")
    );
}

#[tokio::test]
async fn an_http2_client_reaches_an_http1_application_with_its_cookies_joined() {
    let chain = start_chain("http", echo_head()).await;
    let request = Request::get("http://shop/")
        .header("cookie", "a=1")
        .header("cookie", "b=2")
        .body(Body::empty());
    let response = http2_handshake(chain.web.dial().await)
        .await
        .send_request(request.unwrap())
        .await
        .unwrap();
    let received_head =
        String::from_utf8(response.collect().await.unwrap().to_bytes().into()).unwrap();
    assert!(
        ["HTTP/1.1 /\n", "cookie: a=1; b=2\n", "host: shop\n"]
            .iter()
            .all(|line| received_head.contains(line)),
        "{received_head}"
    );
}

#[tokio::test]
async fn grpc_streams_both_ways_and_carries_trailers() {
    let chain = start_chain("grpc", echo_body()).await;
    let (sender, body) = channel_body();
    let request = Request::post("http://api/Echo")
        .header("content-type", "application/grpc")
        .header("te", "trailers");
    let mut connection = http2_handshake(chain.web.dial().await).await;
    let mut response_body = with_timeout(connection.send_request(request.body(body).unwrap()))
        .await
        .unwrap()
        .into_body();
    for word in ["one", "two"] {
        sender.send(Frame::data(Bytes::from(word))).await.unwrap();
        assert_eq!(
            with_timeout(response_body.frame())
                .await
                .unwrap()
                .unwrap()
                .into_data()
                .unwrap(),
            word
        );
    }
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), "5".parse().unwrap())]);
    sender
        .send(Frame::trailers(trailers.clone()))
        .await
        .unwrap();
    assert_eq!(
        with_timeout(response_body.frame())
            .await
            .unwrap()
            .unwrap()
            .into_trailers()
            .unwrap(),
        trailers
    );

    chain
        .east
        .intentions()
        .deny(Source::peer("west", "*"), "api")
        .await
        .unwrap();
    let request = Request::post("http://api/Echo")
        .header("content-type", "application/grpc+proto")
        .body(Body::empty());
    let denied = connection.send_request(request.unwrap()).await.unwrap();
    assert_eq!(
        (denied.status(), denied.headers()["grpc-status"].as_bytes()),
        (StatusCode::OK, &b"7"[..])
    );
}

#[tokio::test]
async fn http1_bodies_and_trailers_survive_an_http2_hop() {
    let service = Router::new()
        .fallback(async |request: ServerRequest| ([("trailer", "x-sum")], request.into_body()));
    let chain = start_chain("http", service).await;
    for method in ["POST", "GET"] {
        let request = format!(
            "{method} / HTTP/1.1\r\nhost: a\r\nte: trailers\r\ntrailer: x-sum\r\ntransfer-encoding: chunked\r\n\
             connection: close\r\n\r\n5\r\nhello\r\n0\r\nx-sum: 42\r\n\r\n"
        );
        assert_eq!(
            raw_http(chain.web.dial().await, &request).await,
            (200, "5\r\nhello\r\n0\r\nx-sum: 42\r\n\r\n".into())
        );
    }
}

/// Requests an upgrade to `protocol`, and returns the response head and the connection.
async fn upgrade(chain: &ProxyChain, protocol: &str) -> (String, TcpStream) {
    let mut socket = chain.web.dial().await;
    let mut head = Vec::new();
    let request =
        format!("GET / HTTP/1.1\r\nhost: a\r\nconnection: Upgrade\r\nupgrade: {protocol}\r\n\r\n");
    socket.write_all(request.as_bytes()).await.unwrap();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(with_timeout(socket.read_u8()).await.unwrap());
    }
    (String::from_utf8(head).unwrap(), socket)
}

#[tokio::test]
async fn a_websocket_is_carried_until_it_is_denied_and_no_other_upgrade_is() {
    let switching = Router::new().fallback(async |request: ServerRequest| {
        let Some(protocol) = request.headers().get("upgrade").cloned() else {
            return Err(StatusCode::UPGRADE_REQUIRED);
        };
        tokio::spawn(async {
            echo(TokioIo::new(hyper::upgrade::on(request).await.unwrap())).await
        });
        Ok((
            StatusCode::SWITCHING_PROTOCOLS,
            [
                ("upgrade", protocol),
                ("connection", "upgrade".parse().unwrap()),
            ],
        ))
    });
    let chain = start_chain("http", switching).await;
    assert!(upgrade(&chain, "h2c").await.0.starts_with("HTTP/1.1 426"));
    let connect = "CONNECT a:1 HTTP/1.1\r\nconnection: close\r\n\r\n";
    let (status, _) = raw_http(chain.web.dial().await, connect).await;
    assert_eq!(status, 405);

    let (head, mut socket) = upgrade(&chain, "WebSocket").await;
    assert!(
        head.starts_with("HTTP/1.1 101") && head.contains("upgrade: websocket"),
        "{head}"
    );
    // As a request this would be refused for its ambiguous framing, but after the upgrade it is
    // opaque data.
    let data = b"POST / HTTP/1.1\r\ncontent-length: 1\r\ntransfer-encoding: chunked\r\n\r\n";
    let mut echoed = [0; 66];
    socket.write_all(data).await.unwrap();
    with_timeout(socket.read_exact(&mut echoed)).await.unwrap();
    assert_eq!(echoed, *data);

    chain
        .east
        .intentions()
        .deny(Source::peer("west", "*"), "api")
        .await
        .unwrap();
    assert_closes_promptly(&mut socket).await;
}

#[tokio::test]
async fn ambiguous_framing_is_a_400_at_a_sidecar_a_gateway_and_a_workload() {
    let east = permissive_http_cluster("east").await;
    let west = permissive_http_cluster("west").await;
    peer(&east, &west).await;
    http_service(
        &east,
        "api",
        Router::new().fallback(async |body: String| body.len().to_string()),
    )
    .await;
    export_and_allow(&east, "api", "west").await;
    let sidecar = TestSidecar::outbound(&east, "web", json!({"DestinationName": "api"})).await;
    let local_caller = workload(&east, "web").await;
    let peer_caller = workload(&west, "web").await;
    let send_via_each_proxy = async |request: &str| {
        let direct = raw_http(local_caller.connect("api").await.unwrap(), request).await;
        let gateway = raw_http(
            peer_caller
                .connect(Target::peer("east", "api"))
                .await
                .unwrap(),
            request,
        )
        .await;
        [
            direct,
            gateway,
            raw_http(sidecar.dial().await, request).await,
        ]
    };
    // Two valid requests whose 49-byte bodies look like ambiguous headers. Both must be served,
    // with that length as the response body.
    let decoy = "content-length: 1\r\ntransfer-encoding: chunked\r\n\r\n";
    let valid_requests = format!(
        "POST / HTTP/1.1\r\nhost: a\r\ncontent-length: {0}\r\n\r\n{decoy}\
         POST / HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n{0:x};x=y\r\n{decoy}\r\n0\r\n\r\n",
        decoy.len()
    );
    for framing in [
        "content-length: 5\r\ntransfer-encoding: chunked",
        "Transfer-Encoding: chunked\r\nContent-Length: 5",
        "content-length: 5\r\ncontent-length: 6",
        "content-length: +5",
        "transfer-encoding: gzip, chunked",
        "transfer-encoding: chunked\r\ntransfer-encoding: chunked",
        "transfer-encoding: identity",
        "transfer-encoding : chunked",
        "content-length: 5\r\nx: y\r\n transfer-encoding: chunked",
    ] {
        let request = format!("POST / HTTP/1.1\r\nhost: a\r\n{framing}\r\n\r\n0\r\n\r\n");
        assert_eq!(
            send_via_each_proxy(&request)
                .await
                .map(|(status, _)| status),
            [400; 3],
            "{framing}"
        );
        for (status, rest) in send_via_each_proxy(&format!("{valid_requests}{request}")).await {
            assert!(
                status == 200
                    && rest.contains("49HTTP/1.1 200 OK")
                    && rest.contains("49HTTP/1.1 400"),
                "{framing}: {rest}"
            );
        }
    }
}

#[tokio::test]
async fn a_header_named_in_connection_is_removed_before_intentions_are_checked() {
    let east = cluster("east").await;
    let permissions = json!([{
        "Action": "allow",
        "HTTP": {"Header": [{"Name": "x-read-only", "Present": true}]},
    }]);
    let sources = json!({"Sources": [{"Name": "web", "Permissions": permissions}]});
    configure(
        &east,
        [
            default_protocol_entry("http"),
            entry_json("service-intentions", "api", sources),
        ],
    )
    .await;
    let _api = TestSidecar::inbound(&east, "api", serve_plain_http(echo_head()).await).await;
    let web = workload(&east, "web").await;
    for (headers, status) in [
        ("x-read-only: 1\r\n", 200),
        ("x-read-only: 1\r\nconnection: x-read-only\r\n", 403),
    ] {
        assert_eq!(
            raw_get_status(web.connect("api").await.unwrap(), "/", headers).await,
            status
        );
    }
}

#[tokio::test]
async fn a_failure_is_explained_to_our_own_application_only() {
    let east = permissive_http_cluster("east").await;
    let api = TestSidecar::inbound(&east, "api", ([127, 0, 0, 1], free_port()).into()).await;
    let web = TestSidecar::outbound(&east, "web", json!({"DestinationName": "api"})).await;
    let direct = workload(&east, "jobs").await.connect("api").await.unwrap();
    assert_eq!(
        raw_get(direct, "/", "").await,
        (
            503,
            "the service's sidecar cannot reach its application".into()
        )
    );
    let (status, text) = raw_get(web.dial().await, "/", "").await;
    assert!(
        status == 503 && text.ends_with("cannot reach its application"),
        "{text}"
    );

    api.sidecar.shutdown(Default::default()).await;
    let (status, text) = raw_get(web.dial().await, "/", "").await;
    assert!(
        status == 503 && text.starts_with("cannot connect to api: cannot reach 127.0.0.1:"),
        "{text}"
    );
}

#[tokio::test]
async fn http_falls_back_to_http1_with_a_proxy_that_only_passes_bytes_on() {
    let east = permissive_http_cluster("east").await;
    let mut listener = listener(&east, "api").await;
    let app_address = serve_plain_http(echo_head()).await;
    tokio::spawn(async move {
        while let Ok(stream) = listener.accept().await {
            tokio::spawn(async move {
                meshpact::relay(
                    stream,
                    TcpStream::connect(app_address).await?,
                    &Default::default(),
                )
                .await
            });
        }
    });
    let web = workload(&east, "web").await;
    let calls = futures_util::future::join_all((0..8).map(|_| get(&web, "api", "/"))).await;
    assert!(
        calls
            .iter()
            .all(|(_, received_head)| received_head.starts_with("HTTP/1.1 /")),
        "{calls:?}"
    );
}

#[tokio::test]
async fn an_upstream_whose_import_was_removed_still_gets_an_http_error() {
    let ProxyChain {
        east,
        web,
        _keep_alive: (west, _api),
    } = start_chain("http", responding_with("ok")).await;
    assert_eq!(raw_get_status(web.dial().await, "/", "").await, 200);
    east.exports()
        .remove("api", meshpact::Consumer::peer("west"))
        .await
        .unwrap();
    wait_for_value(
        workload(&west, "probe")
            .await
            .resolve(Target::peer("east", "api"))
            .await,
        Vec::is_empty,
    )
    .await;
    let clock = Clock::pause();
    for idle_steps in [0, 25] {
        for _ in 0..idle_steps {
            clock.advance(Duration::from_secs(31)).await;
        }
        let (status, text) = clock
            .run(
                Duration::from_millis(100),
                raw_get(web.dial().await, "/", ""),
            )
            .await;
        assert!(status == 503 && text.starts_with("api@east is "), "{text}");
    }
}

#[tokio::test]
async fn an_upstream_that_was_never_imported_gets_an_error_in_its_configured_protocol() {
    let (_east, west) = peered_clusters().await;
    let upstream = json!({
        "DestinationName": "api",
        "DestinationPeer": "east",
        "Config": {"protocol": "http"},
    });
    let web = TestSidecar::outbound(&west, "web", upstream).await;
    let clock = Clock::pause();
    let stream = web.dial().await;
    let (status, text) = clock
        .run(Duration::from_millis(100), raw_get(stream, "/", ""))
        .await;
    assert!(
        status == 503 && text.contains("east does not export it"),
        "{text}"
    );
}

#[tokio::test]
async fn an_idle_connection_to_the_application_is_closed() {
    let clock = Clock::pause();
    let east = permissive_http_cluster("east").await;
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let _api = TestSidecar::inbound(&east, "api", socket.local_addr().unwrap()).await;
    let web = workload(&east, "web").await;
    let (_, mut idle) = tokio::join!(get(&web, "api", "/"), async {
        let (mut stream, _) = socket.accept().await.unwrap();
        assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
        stream
            .write_all(b"HTTP/1.1 204 No Content\r\n\r\n")
            .await
            .unwrap();
        stream
    });
    assert_eq!(
        clock
            .run(Duration::from_secs(5), idle.read(&mut [0]))
            .await
            .unwrap(),
        0
    );
}

#[tokio::test]
async fn a_drain_delivers_the_whole_last_response_to_an_application_that_reads_slowly() {
    const LENGTH: usize = 8 << 20;
    let east = cluster("east").await;
    configure(&east, [default_protocol_entry("http")]).await;
    east.intentions().allow("web", "api").await.unwrap();
    http_service(
        &east,
        "api",
        Router::new().fallback(async || vec![b'x'; LENGTH]),
    )
    .await;
    let web = TestSidecar::outbound(&east, "web", json!({"DestinationName": "api"})).await;
    let mut socket = web.dial().await;
    let mut buffer = [0; 1024];
    socket
        .write_all(b"GET / HTTP/1.1\r\nhost: api\r\n\r\n")
        .await
        .unwrap();
    socket.read_u8().await.unwrap();
    let reading = async {
        let mut received = 0;
        while let Ok(read @ 1..) = socket.read(&mut buffer).await {
            received += read;
            tokio::task::yield_now().await;
        }
        received
    };
    let (received, ()) =
        with_timeout(async { tokio::join!(reading, web.sidecar.shutdown(Duration::MAX)) }).await;
    assert!(received > LENGTH, "{received}");
}

#[tokio::test]
async fn an_embedded_sidecar_listens_on_the_address_of_its_instance() {
    use meshpact::{
        Sidecar, Watch,
        model::{Instance, Proxy, ServiceKind},
    };
    use tokio::net::TcpStream;

    let east = cluster("east").await;
    let port = free_port();
    let mut service = Instance::new("db-sidecar-proxy", format!("127.0.0.2:{port}"))
        .unwrap()
        .service;
    service.kind = ServiceKind::ConnectProxy;
    service.proxy = Some(Box::new(Proxy::new("db".parse().unwrap())));
    service.proxy.as_mut().unwrap().local_service_port = serve_plain_echo().await;
    let _sidecar = Sidecar::start(&east, Watch::fixed(Some(service)))
        .await
        .unwrap();
    assert!(TcpStream::connect(("127.0.0.2", port)).await.is_ok());
    assert!(TcpStream::connect(("127.0.0.1", port)).await.is_err());
}
