//! Tests of requests from a peer, mainly those for which the exporting cluster's gateway terminates
//! TLS and forwards HTTP: how the original caller is identified, and what that caller may access.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use http::Request;
use http_body::Frame;
use http_body_util::BodyExt;
use meshpact::{
    Body, Cluster, Consumer, Gateway, Source, Target, Workload,
    parts::{BoxFuture, Dns},
};
use serde_json::json;

use crate::harness::*;

const DENIED_BODY: &str = "RBAC: access denied";

fn api() -> Target {
    Target::peer("east", "api")
}

/// Peers `east` with a new cluster `west`, and exports the HTTP service `api` to it. Returns
/// `(east, west)`.
async fn export_http_api_to_west(east: Cluster) -> (Cluster, Cluster) {
    let west = cluster("west").await;
    peer(&east, &west).await;
    configure(&east, [default_protocol_entry("http")]).await;
    east.exports()
        .add("api", Consumer::peer("west"))
        .await
        .unwrap();
    (east, west)
}

#[tokio::test]
async fn a_denied_path_is_denied_in_every_spelling_and_on_every_route() {
    for behind_a_sidecar in [false, true] {
        let (east, west) = export_http_api_to_west(cluster("east").await).await;
        let permissions = json!([
            {"Action": "deny", "HTTP": {"PathPrefix": "/admin"}},
            {"Action": "allow", "HTTP": {"PathPrefix": "/"}},
        ]);
        let sources = json!([
            {"Name": "web", "Permissions": permissions},
            {"Name": "web", "Peer": "west", "Permissions": permissions},
        ]);
        configure(
            &east,
            [entry_json(
                "service-intentions",
                "api",
                json!({"Sources": sources}),
            )],
        )
        .await;
        let _sidecar = if behind_a_sidecar {
            Some(
                TestSidecar::inbound(&east, "api", serve_plain_http(responding_with("in")).await)
                    .await,
            )
        } else {
            serve_label(&east, "api", "in").await;
            None
        };
        for (cluster, target) in [(&east, "api".into()), (&west, api())] {
            let web = workload(cluster, "web").await;
            for path in ["/admin", "//admin", "/x/../admin", "/%61dmin", "/books"] {
                let expected = if path == "/books" {
                    (200, "in".into())
                } else {
                    (403, DENIED_BODY.into())
                };
                assert_eq!(get(&web, &target, path).await, expected, "{path}");
                assert_eq!(
                    raw_get(web.connect(&target).await.unwrap(), path, "").await,
                    expected,
                    "{path}"
                );
            }
        }
    }
}

/// Collects log output in memory. Clones share the buffer.
#[derive(Clone, Default)]
struct LogBuffer(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for LogBuffer {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn policy_handlers_and_logs_see_the_real_caller_and_not_the_gateway() {
    let log = LogBuffer::default();
    let sink = log.clone();
    // Install the subscriber globally. A thread-local subscriber can miss a log line that another
    // thread has reached first.
    tracing_subscriber::fmt()
        .with_writer(move || sink.clone())
        .init();
    let (east, west) = export_http_api_to_west(cluster("east").await).await;
    let north = cluster("north").await;
    peer(&east, &north).await;
    east.exports()
        .add("api", Consumer::peer("north"))
        .await
        .unwrap();
    http_service(&east, "api", request_info_router()).await;
    east.intentions()
        .allow(Source::peer("west", "web"), "api")
        .await
        .unwrap();
    // This wildcard matches local services only. The gateway is not one of them, so the wildcard
    // admits no caller that comes through the gateway.
    east.intentions().allow("*", "api").await.unwrap();

    assert_eq!(
        get(&workload(&west, "web").await, api(), "/").await,
        (200, "web@west HTTP/2.0 /".into())
    );
    for (cluster, service, logged) in [
        (&west, "night-jobs", "night-jobs@west"),
        (&north, "web", "web@north"),
    ] {
        // Repeat until the denial is logged: the log line is rate-limited across the process, and
        // other tests cause denials too.
        eventually(async || {
            assert_eq!(
                get(&workload(cluster, service).await, api(), "/").await,
                (403, DENIED_BODY.into())
            );
            String::from_utf8_lossy(&log.0.lock().unwrap())
                .contains(&format!("{logged} is denied by the default policy"))
        })
        .await;
    }
}

#[tokio::test]
async fn a_forged_client_cert_header_grants_no_access() {
    let ca = TestCa::root();
    let (east, west) = export_http_api_to_west(ca.cluster("east").await).await;
    let north = cluster("north").await;
    peer(&east, &north).await;
    let address = http_service(&east, "api", request_info_router()).await;
    east.intentions()
        .allow(Source::peer("west", "web"), "api")
        .await
        .unwrap();
    let web = workload(&west, "web").await;
    let gateway_id = "spiffe://east.test/gateway/mesh/dc/east";
    let header_naming_web = format!(
        "x-forwarded-client-cert: By={gateway_id};URI={}\r\n",
        web.id()
    );

    for (cluster, target) in [(&east, "api".into()), (&west, api())] {
        let jobs = workload(cluster, "jobs")
            .await
            .connect(target)
            .await
            .unwrap();
        assert_eq!(raw_get_status(jobs, "/", &header_naming_web).await, 403);
    }
    let header_naming_admin = header_naming_web.replace("svc/web", "svc/admin");
    assert_eq!(
        raw_get_body(web.connect(api()).await.unwrap(), "/", &header_naming_admin).await,
        "web@west HTTP/2.0 /"
    );

    // Connect with the gateway's own identity. Even then, the header is trusted only if it names
    // exactly one caller, from a peer to which the service is exported.
    let get_as = async |id: &str, headers: &str| {
        let config = insecure_client_config(
            Some(ca.sign(&params_with_uris(&[id]))),
            rustls::ALL_VERSIONS,
        );
        raw_get(
            tls_connect(address, "api", config).await.unwrap(),
            "/",
            headers,
        )
        .await
    };
    let (_, body) = get_as(gateway_id, &header_naming_web).await;
    assert_eq!(body, "web@west HTTP/1.1 /");
    east.intentions().allow("web", "api").await.unwrap();
    east.intentions()
        .allow(Source::peer("north", "web"), "api")
        .await
        .unwrap();
    let web_id = web.id().to_string();
    let jobs_id = workload(&west, "jobs").await.id().to_string();
    let local_id = test_spiffe_id("east", "web");
    let unexported_id = workload(&north, "web").await.id().to_string();
    for forged in [
        format!("By={gateway_id};URI={jobs_id};DNS=x;URI={web_id}"),
        format!("By={gateway_id};Subject=\"a;URI={web_id};\";URI={jobs_id}"),
        format!("By={gateway_id};URI={web_id},By=x;URI={jobs_id}"),
        format!("By={gateway_id};URI={web_id}\r\nx-forwarded-client-cert: URI={jobs_id}"),
        format!("By={gateway_id};URI={local_id}"),
        format!("By={gateway_id};URI={unexported_id}"),
        format!("By={gateway_id};URI={gateway_id}"),
        format!("By={gateway_id}"),
    ] {
        let header = format!("x-forwarded-client-cert: {forged}\r\n");
        let (status, _) = get_as(gateway_id, &header).await;
        assert_eq!(status, 403, "{forged}");
    }
    let (status, _) = get_as(gateway_id, "").await;
    assert_eq!(status, 403);

    // The gateway of another partition is not trusted to name a caller.
    east.exports()
        .add("*", Consumer::partition("retail"))
        .await
        .unwrap();
    let retail_gateway_cert = Some(ca.sign(&params_with_uris(&[
        "spiffe://east.test/ap/retail/gateway/mesh/dc/east",
    ])));
    let mut stream = tls_connect(
        address,
        "api",
        insecure_client_config(retail_gateway_cert, rustls::ALL_VERSIONS),
    )
    .await
    .unwrap();
    assert_closes_promptly(&mut stream).await;
    // A gateway's identity is not admitted to a TCP service either.
    east.intentions().allow("*", "db").await.unwrap();
    assert!(
        !accepts_client(
            echo_service(&east, "db").await,
            "db",
            Some(ca.sign(&params_with_uris(&[gateway_id])))
        )
        .await
    );
}

#[tokio::test]
async fn one_peer_cannot_use_the_name_that_is_exported_to_another() {
    let north_ca = TestCa::root();
    let (east, _west) = export_http_api_to_west(TestCa::root().cluster("east").await).await;
    let north = north_ca.cluster("north").await;
    peer(&east, &north).await;
    http_service(&east, "api", request_info_router()).await;
    export_and_allow(&east, "api", "north").await;
    let dial = async |consumer: &str| {
        let config = insecure_client_config(
            Some(north_ca.sign(&params_with_uris(&[&test_spiffe_id("north", "web")]))),
            rustls::ALL_VERSIONS,
        );
        let name = format!("api.default.default.{consumer}.external.east.test");
        tls_connect(east.gateway_addr().unwrap(), &name, config)
            .await
            .unwrap()
    };
    assert_eq!(raw_get_status(dial("north").await, "/", "").await, 200);
    assert_closes_promptly(&mut dial("west").await).await;
}

/// An open request to east's `api`, which echoes the request body as it arrives.
struct StreamingRequest {
    request_body: tokio::sync::mpsc::Sender<Frame<Bytes>>,
    response_body: Body,
}

impl StreamingRequest {
    async fn open(caller: &Workload) -> Self {
        let (sender, body) = channel_body();
        let response = with_timeout(
            caller
                .http_client()
                .request(api(), Request::post("/").body(body).unwrap()),
        )
        .await;
        Self {
            request_body: sender,
            response_body: response.unwrap().into_body(),
        }
    }

    /// Sends one more frame, and returns whether a frame comes back.
    async fn still_echoes(&mut self) -> bool {
        _ = self
            .request_body
            .send(Frame::data(Bytes::from("ping")))
            .await;
        with_timeout(self.response_body.frame())
            .await
            .is_some_and(|frame| frame.is_ok())
    }
}

#[tokio::test]
async fn a_deny_ends_only_that_callers_requests_and_an_unexport_ends_the_rest() {
    let (east, west) = export_http_api_to_west(cluster("east").await).await;
    http_service(&east, "api", echo_body()).await;
    export_and_allow(&east, "api", "west").await;
    let mut web = StreamingRequest::open(&workload(&west, "web").await).await;
    let mut jobs = StreamingRequest::open(&workload(&west, "jobs").await).await;
    assert!(web.still_echoes().await && jobs.still_echoes().await);

    east.intentions()
        .deny(Source::peer("west", "web"), "api")
        .await
        .unwrap();
    assert!(
        with_timeout(web.response_body.frame())
            .await
            .unwrap()
            .is_err(),
        "the denied request must end even though it is idle"
    );
    assert!(jobs.still_echoes().await);

    east.exports()
        .remove("api", Consumer::peer("west"))
        .await
        .unwrap();
    assert!(!jobs.still_echoes().await);
}

#[tokio::test]
async fn the_gateway_runs_the_exported_chain_and_each_target_checks_its_own_intentions() {
    let (east, west) = export_http_api_to_west(cluster("east").await).await;
    for name in ["blue", "green", "admin"] {
        serve_label(&east, name, name).await;
    }
    let routes =
        json!([{"Match": {"HTTP": {"PathPrefix": "/admin"}}, "Destination": {"Service": "admin"}}]);
    let splits = json!([{"Weight": 75, "Service": "blue"}, {"Weight": 25, "Service": "green"}]);
    configure(&east, [router("api", routes), splitter("api", splits)]).await;
    for name in ["blue", "green"] {
        east.intentions()
            .allow(Source::peer("west", "web"), name)
            .await
            .unwrap();
    }
    let web = workload(&west, "web").await;
    assert_eq!(
        count_responses(&web, api(), 8).await,
        counts([("blue", 6), ("green", 2)])
    );
    assert_eq!(get_status(&web, api(), "/admin").await, 403);
    assert_eq!(
        *peering_status(&west, "east").await.imported_services,
        ["api"]
    );
}

#[tokio::test]
async fn an_exported_tcp_name_can_redirect_to_another_service() {
    let (east, west) = peered_clusters().await;
    echo_service(&east, "db-2").await;
    configure(
        &east,
        [resolver("db", json!({"Redirect": {"Service": "db-2"}}))],
    )
    .await;
    east.exports()
        .add("db", Consumer::peer("west"))
        .await
        .unwrap();
    east.intentions()
        .allow(Source::peer("west", "web"), "db-2")
        .await
        .unwrap();
    let mut stream = workload(&west, "web")
        .await
        .connect(Target::peer("east", "db"))
        .await
        .unwrap();
    assert!(stream.server_id().service().unwrap() == "db-2" && echoes(&mut stream).await);
}

#[tokio::test]
async fn a_wildcard_does_not_export_a_name_that_redirects_to_a_peer() {
    let (east, west) = peered_clusters().await;
    let north = cluster("north").await;
    peer(&east, &north).await;
    echo_service(&east, "own").await;
    let redirects = [
        ("theirs", json!({"Service": "db", "Peer": "north"})),
        ("alias", json!({"Service": "own"})),
    ];
    configure(
        &east,
        redirects.map(|(name, to)| resolver(name, json!({"Redirect": to}))),
    )
    .await;
    export_and_allow(&east, "*", "west").await;
    peering_status_when(&west, "east", |peering| {
        *peering.imported_services == ["alias", "own"]
    })
    .await;
    assert!(can_call(&workload(&west, "web").await, Target::peer("east", "alias")).await);
}

/// A DNS resolver whose records the test can change. Clones share the records.
#[derive(Clone, Default)]
struct FakeDns(Arc<Mutex<HashMap<&'static str, IpAddr>>>);

impl Dns for FakeDns {
    fn look_up(&self, host: String) -> BoxFuture<'_, meshpact::Result<Vec<IpAddr>>> {
        Box::pin(async move {
            let address = self.0.lock().unwrap().get(host.as_str()).copied();
            Ok(address.into_iter().collect())
        })
    }
}

#[tokio::test]
async fn gateways_with_dns_names_are_all_used_after_a_restart_and_followed_when_they_move() {
    let dns = FakeDns::default();
    let store = meshpact::parts::MemoryStore::new();
    let east = Cluster::builder("east").start().await.unwrap();
    echo_service(&east, "db").await;
    export_and_allow(&east, "db", "west").await;
    let port = free_port();
    let start_gateway = async |name, ip: [u8; 4]| {
        dns.0.lock().unwrap().insert(name, ip.into());
        Gateway::builder(&east)
            .wan_address(format!("{name}:{port}"))
            .bind((IpAddr::from(ip), port))
            .await
            .unwrap()
    };
    let first = start_gateway("one.east.test", [127, 0, 0, 1]).await;
    let second = start_gateway("two.east.test", [127, 0, 0, 2]).await;
    let start_west = async || {
        Cluster::builder("west")
            .store(store.clone())
            .dns(dns.clone())
            .start()
            .await
            .unwrap()
    };
    let west_before_restart = start_west().await;
    let db = Target::peer("east", "db");
    peer(&east, &west_before_restart).await;
    wait_for_value(
        workload(&west_before_restart, "web")
            .await
            .resolve(&db)
            .await,
        |endpoints| endpoints.len() == 2,
    )
    .await;
    west_before_restart.shutdown(Default::default()).await;

    let web = workload(&*start_west().await, "web").await;
    let mut one = web.connect(&db).await.unwrap();
    let mut other = web.connect(&db).await.unwrap();
    let endpoints = web.resolve(&db).await.unwrap().get();
    assert!(echoes(&mut one).await && echoes(&mut other).await);
    second.shutdown(Default::default()).await;
    assert!(
        echoes(&mut one).await != echoes(&mut other).await,
        "the two connections must use different gateways"
    );

    let _moved = start_gateway("two.east.test", [127, 0, 0, 3]).await;
    assert_eq!(
        endpoints[1].socket_addrs().await.unwrap(),
        [([127, 0, 0, 3], port).into()]
    );
    first.shutdown(Default::default()).await;
    eventually(async || can_call(&web, &db).await).await;
}
