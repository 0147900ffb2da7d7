//! Requests that the exporter's gateway ends and passes on: who the caller is, and what it may do.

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

const DENIED: &str = "RBAC: access denied";

fn api() -> Target {
    Target::peer("east", "api")
}

async fn exporting_http(east: Cluster) -> (Cluster, Cluster) {
    let west = cluster("west").await;
    peer(&east, &west).await;
    configure(&east, [speaking("http")]).await;
    east.exports()
        .add("api", Consumer::peer("west"))
        .await
        .unwrap();
    (east, west)
}

#[tokio::test]
async fn a_denied_path_stays_denied_in_process_and_at_a_sidecar_directly_and_through_the_gateway() {
    for behind_a_sidecar in [false, true] {
        let (east, west) = exporting_http(cluster("east").await).await;
        let permissions = json!([{"Action": "deny", "HTTP": {"PathPrefix": "/admin"}}, {"Action": "allow", "HTTP": {"PathPrefix": "/"}}]);
        let sources = json!([{"Name": "web", "Permissions": permissions}, {"Name": "web", "Peer": "west", "Permissions": permissions}]);
        configure(
            &east,
            [about(
                "service-intentions",
                "api",
                json!({"Sources": sources}),
            )],
        )
        .await;
        let _sidecar = match behind_a_sidecar {
            true => Some(Proxied::inbound(&east, "api", application(saying("in")).await).await),
            false => Some(labelled(&east, "api", "in").await).and(None),
        };
        for (cluster, target) in [(&east, "api".into()), (&west, api())] {
            let web = workload(cluster, "web").await;
            for path in ["/admin", "//admin", "/x/../admin", "/%61dmin", "/books"] {
                let wanted = if path == "/books" {
                    (200, "in".into())
                } else {
                    (403, DENIED.into())
                };
                assert_eq!(get(&web, &target, path).await, wanted, "{path}");
                assert_eq!(
                    raw_get(web.connect(&target).await.unwrap(), path, "").await,
                    wanted,
                    "{path}"
                );
            }
        }
    }
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn policy_handlers_and_logs_see_the_real_caller_and_not_the_gateway() {
    let log = Log::default();
    let sink = log.clone();
    // For the whole process, since one for a thread can miss what another thread has logged first.
    tracing_subscriber::fmt()
        .with_writer(move || sink.clone())
        .init();
    let ((east, west), north) = (
        exporting_http(cluster("east").await).await,
        cluster("north").await,
    );
    peer(&east, &north).await;
    east.exports()
        .add("api", Consumer::peer("north"))
        .await
        .unwrap();
    http_service(&east, "api", mirror()).await;
    east.intentions()
        .allow(Source::peer("west", "web"), "api")
        .await
        .unwrap();
    // The gateway is no local service, so this lets nobody in through it.
    east.intentions().allow("*", "api").await.unwrap();

    assert_eq!(
        get(&workload(&west, "web").await, api(), "/").await,
        (200, "web@west HTTP/2.0 /".into())
    );
    for (cluster, service, logged) in [
        (&west, "night-jobs", "night-jobs@west"),
        (&north, "web", "web@north"),
    ] {
        // The line is rate-limited for the whole process, and other tests are denied too.
        eventually(async || {
            assert_eq!(
                get(&workload(cluster, service).await, api(), "/").await,
                (403, DENIED.into())
            );
            String::from_utf8_lossy(&log.0.lock().unwrap())
                .contains(&format!("{logged} is denied by the default policy"))
        })
        .await;
    }
}

#[tokio::test]
async fn a_forged_header_gains_nothing() {
    let ca = TestCa::root();
    let ((east, west), north) = (
        exporting_http(ca.cluster("east").await).await,
        cluster("north").await,
    );
    peer(&east, &north).await;
    let address = http_service(&east, "api", mirror()).await;
    east.intentions()
        .allow(Source::peer("west", "web"), "api")
        .await
        .unwrap();
    let (web, gateway) = (
        workload(&west, "web").await,
        "spiffe://east.test/gateway/mesh/dc/east",
    );
    let naming_web = format!("x-forwarded-client-cert: By={gateway};URI={}\r\n", web.id());

    for (cluster, target) in [(&east, "api".into()), (&west, api())] {
        let jobs = workload(cluster, "jobs")
            .await
            .connect(target)
            .await
            .unwrap();
        assert_eq!(raw_get(jobs, "/", &naming_web).await.0, 403);
    }
    let claiming_admin = naming_web.replace("svc/web", "svc/admin");
    assert_eq!(
        raw_get(web.connect(api()).await.unwrap(), "/", &claiming_admin)
            .await
            .1,
        "web@west HTTP/2.0 /"
    );

    // Even the gateway is believed only about one caller, of a peer that gets this service.
    let ask = async |id: &str, headers: &str| {
        let config = gullible(Some(ca.sign(&naming(&[id]))), rustls::ALL_VERSIONS);
        raw_get(
            tls_connect(address, "api", config).await.unwrap(),
            "/",
            headers,
        )
        .await
    };
    assert_eq!(ask(gateway, &naming_web).await.1, "web@west HTTP/1.1 /");
    east.intentions().allow("web", "api").await.unwrap();
    east.intentions()
        .allow(Source::peer("north", "web"), "api")
        .await
        .unwrap();
    let (web, jobs) = (
        web.id().to_string(),
        workload(&west, "jobs").await.id().to_string(),
    );
    let (local, unexported) = (
        id_in("east", "web"),
        workload(&north, "web").await.id().to_string(),
    );
    for forged in [
        format!("By={gateway};URI={jobs};DNS=x;URI={web}"),
        format!("By={gateway};Subject=\"a;URI={web};\";URI={jobs}"),
        format!("By={gateway};URI={web},By=x;URI={jobs}"),
        format!("By={gateway};URI={web}\r\nx-forwarded-client-cert: URI={jobs}"),
        format!("By={gateway};URI={local}"),
        format!("By={gateway};URI={unexported}"),
        format!("By={gateway};URI={gateway}"),
        format!("By={gateway}"),
    ] {
        assert_eq!(
            ask(gateway, &format!("x-forwarded-client-cert: {forged}\r\n"))
                .await
                .0,
            403,
            "{forged}"
        );
    }
    assert_eq!(ask(gateway, "").await.0, 403);

    // No other partition's gateway is, and none gets a connection for bytes.
    east.exports()
        .add("*", Consumer::partition("retail"))
        .await
        .unwrap();
    let theirs = Some(ca.sign(&naming(&[
        "spiffe://east.test/ap/retail/gateway/mesh/dc/east",
    ])));
    let mut stream = tls_connect(address, "api", gullible(theirs, rustls::ALL_VERSIONS))
        .await
        .unwrap();
    closes_promptly(&mut stream).await;
    east.intentions().allow("*", "db").await.unwrap();
    assert!(
        !is_served(
            echo_service(&east, "db").await,
            "db",
            Some(ca.sign(&naming(&[gateway])))
        )
        .await
    );
}

#[tokio::test]
async fn one_peer_cannot_use_the_name_that_is_exported_to_another() {
    let (theirs, east) = (
        TestCa::root(),
        exporting_http(TestCa::root().cluster("east").await).await,
    );
    let (east, _west, north) = (east.0, east.1, theirs.cluster("north").await);
    peer(&east, &north).await;
    http_service(&east, "api", mirror()).await;
    share(&east, "api", "north").await;
    let dial = async |consumer: &str| {
        let config = gullible(
            Some(theirs.sign(&naming(&[&id_in("north", "web")]))),
            rustls::ALL_VERSIONS,
        );
        let name = format!("api.default.default.{consumer}.external.east.test");
        tls_connect(east.gateway_addr().unwrap(), &name, config)
            .await
            .unwrap()
    };
    assert_eq!(raw_get(dial("north").await, "/", "").await.0, 200);
    closes_promptly(&mut dial("west").await).await;
}

struct Conversation(tokio::sync::mpsc::Sender<Frame<Bytes>>, Body);

impl Conversation {
    async fn open(caller: &Workload) -> Self {
        let (sender, body) = piped();
        let response = soon(
            caller
                .http_client()
                .request(api(), Request::post("/").body(body).unwrap()),
        )
        .await;
        Self(sender, response.unwrap().into_body())
    }

    async fn goes_on(&mut self) -> bool {
        _ = self.0.send(Frame::data(Bytes::from("ping"))).await;
        soon(self.1.frame())
            .await
            .is_some_and(|frame| frame.is_ok())
    }
}

#[tokio::test]
async fn a_deny_ends_one_callers_requests_on_the_gateways_connection_and_an_unexport_ends_the_rest()
{
    let (east, west) = exporting_http(cluster("east").await).await;
    http_service(&east, "api", echoing()).await;
    share(&east, "api", "west").await;
    let mut web = Conversation::open(&workload(&west, "web").await).await;
    let mut jobs = Conversation::open(&workload(&west, "jobs").await).await;
    assert!(web.goes_on().await && jobs.goes_on().await);

    east.intentions()
        .deny(Source::peer("west", "web"), "api")
        .await
        .unwrap();
    assert!(
        soon(web.1.frame()).await.unwrap().is_err(),
        "it ends although nothing more is sent"
    );
    assert!(jobs.goes_on().await);

    east.exports()
        .remove("api", Consumer::peer("west"))
        .await
        .unwrap();
    assert!(!jobs.goes_on().await);
}

#[tokio::test]
async fn the_gateway_runs_the_exported_chain_and_its_targets_decide_for_themselves() {
    let (east, west) = exporting_http(cluster("east").await).await;
    for name in ["blue", "green", "admin"] {
        labelled(&east, name, name).await;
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
        tally(&web, api(), 8).await,
        counts([("blue", 6), ("green", 2)])
    );
    assert_eq!(get(&web, api(), "/admin").await.0, 403);
    assert_eq!(*status(&west, "east").await.imported_services, ["api"]);
}

#[tokio::test]
async fn an_exported_tcp_name_can_redirect_to_another_service() {
    let (east, west) = peered().await;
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
    let ((east, west), north) = (peered().await, cluster("north").await);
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
    share(&east, "*", "west").await;
    status_when(&west, "east", |it| {
        *it.imported_services == ["alias", "own"]
    })
    .await;
    assert!(can_call(&workload(&west, "web").await, Target::peer("east", "alias")).await);
}

#[derive(Clone, Default)]
struct Zone(Arc<Mutex<HashMap<&'static str, IpAddr>>>);

impl Dns for Zone {
    fn look_up(&self, host: String) -> BoxFuture<'_, meshpact::Result<Vec<IpAddr>>> {
        Box::pin(async move {
            Ok(Vec::from_iter(
                self.0.lock().unwrap().get(host.as_str()).copied(),
            ))
        })
    }
}

#[tokio::test]
async fn gateways_known_by_name_are_both_used_after_a_restart_and_followed_when_one_moves() {
    let (zone, store) = (Zone::default(), meshpact::parts::MemoryStore::new());
    let east = Cluster::builder("east").start().await.unwrap();
    echo_service(&east, "db").await;
    share(&east, "db", "west").await;
    let port = free_port();
    let start = async |name, ip: [u8; 4]| {
        zone.0.lock().unwrap().insert(name, ip.into());
        Gateway::builder(&east)
            .wan_address(format!("{name}:{port}"))
            .bind((IpAddr::from(ip), port))
            .await
            .unwrap()
    };
    let (first, second) = (
        start("one.east.test", [127, 0, 0, 1]).await,
        start("two.east.test", [127, 0, 0, 2]).await,
    );
    let west = async || {
        Cluster::builder("west")
            .store(store.clone())
            .dns(zone.clone())
            .start()
            .await
            .unwrap()
    };
    let (before, db) = (west().await, Target::peer("east", "db"));
    peer(&east, &before).await;
    until(workload(&before, "web").await.resolve(&db).await, |all| {
        all.len() == 2
    })
    .await;
    before.shutdown(Default::default()).await;

    let web = workload(&*west().await, "web").await;
    let (mut one, mut other) = (
        web.connect(&db).await.unwrap(),
        web.connect(&db).await.unwrap(),
    );
    let endpoints = web.resolve(&db).await.unwrap().get();
    assert!(echoes(&mut one).await && echoes(&mut other).await);
    second.shutdown(Default::default()).await;
    assert!(
        echoes(&mut one).await != echoes(&mut other).await,
        "each went through another gateway"
    );

    let _moved = start("two.east.test", [127, 0, 0, 3]).await;
    assert_eq!(
        endpoints[1].socket_addrs().await.unwrap(),
        [([127, 0, 0, 3], port).into()]
    );
    first.shutdown(Default::default()).await;
    eventually(async || can_call(&web, &db).await).await;
}
