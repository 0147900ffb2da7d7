//! Tests the `testing` feature, and the errors for clusters that share a trust domain.

use std::time::Duration;

use meshpact::{
    Cluster, ErrorKind, PeeringState, Target, Token,
    model::Action,
    parts::Authority,
    testing::{TestMesh, caller},
};
use tokio::io::AsyncReadExt;

use crate::support::*;

#[test]
fn a_test_caller_has_the_name_that_it_was_given() {
    let remote = caller("shop/web@west");
    assert_eq!(remote.name().as_str(), "web");
    assert_eq!(remote.peer().unwrap().as_str(), "west");
    assert_eq!(
        remote.id().to_string(),
        "spiffe://west.test/ns/shop/dc/west/svc/web"
    );
    for name in ["web", "web@west", "shop/web@west", "retail/shop/web"] {
        assert_eq!(caller(name).to_string(), name);
    }
    assert!(caller("web").peer().is_none() && !caller("mesh-gateway").is_gateway());
}

#[test]
#[should_panic(expected = "cannot make a caller")]
fn a_malformed_caller_name_panics() {
    caller("web@");
}

#[tokio::test]
async fn no_workload_authorizes_a_test_caller() {
    let mesh = TestMesh::start_with(["east", "west"], |_, builder| {
        builder.default_policy(Action::Allow)
    });
    let mesh = mesh.await.unwrap();
    let api = workload(mesh.cluster("east"), "api").await;
    for name in ["web", "web@west", "mesh-gateway"] {
        let error = api.authorize(&caller(name)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Untrusted, "{error}");
        let mut request = http::Request::get("/").body(()).unwrap();
        let refusal = api.authorize_request(&caller(name), &mut request);
        assert_eq!(refusal.unwrap_err().error().kind(), ErrorKind::Untrusted);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_cut_closes_one_link_in_both_directions() {
    let mesh = TestMesh::start(["east", "west", "north"]).await.unwrap();
    let routes = [
        ("east", "west"),
        ("west", "east"),
        ("north", "east"),
        ("east", "east"),
    ];
    echo_service(mesh.cluster("east"), "api").await;
    echo_service(mesh.cluster("west"), "api").await;
    let mut calls = Vec::new();
    for (from, to) in routes {
        mesh.allow(&format!("web@{from}"), &format!("api@{to}"))
            .await
            .unwrap();
        let web = workload(mesh.cluster(from), "web").await;
        let target = if from == to {
            Target::from("api")
        } else {
            Target::peer(to, "api")
        };
        let mut stream = web.connect(&target).await.unwrap();
        assert!(echoes(&mut stream).await);
        calls.push((web, target, stream));
    }

    mesh.cut("west", "east").await.unwrap();
    let (cut, intact) = calls.split_at_mut(2);
    for (web, target, stream) in cut {
        assert!(with_timeout(stream.read(&mut [0])).await.is_err());
        let outcome = web.connect(&*target).await;
        assert_error(outcome, ErrorKind::Unavailable, "the test has cut the link");
    }
    for (web, target, stream) in intact {
        assert!(echoes(stream).await && can_call(web, &*target).await);
    }

    mesh.heal("east", "west").await.unwrap();
    for (web, target, _) in &calls {
        assert!(can_call(web, target).await, "{target}");
    }
}

#[tokio::test]
async fn http_calls_and_replication_resume_after_every_heal() {
    let mesh = TestMesh::start(["east", "west"]).await.unwrap();
    let east = mesh.cluster("east");
    let west = mesh.cluster("west");
    http_service(east, "api", request_info_router()).await;
    mesh.allow("web@west", "api@east").await.unwrap();
    let client = workload(west, "web").await.http_client();
    let target = Target::peer("east", "api");
    // With the dialer's backoff, these rounds would take more than two minutes.
    with_timeout(async {
        for _ in 0..25 {
            assert_eq!(client.get(&target, "/").await.unwrap().status(), 200);
            mesh.cut("east", "west").await.unwrap();
            assert!(client.get(&target, "/").await.is_err());
            mesh.heal("east", "west").await.unwrap();
        }
    })
    .await;

    mesh.cut("east", "west").await.unwrap();
    for (cluster, peer) in [(east, "west"), (west, "east")] {
        let peering = peering_status(cluster, peer).await;
        assert_eq!(peering.state, PeeringState::Failing);
    }
    echo_service(east, "db").await;
    export_and_allow(east, "db", "west").await;
    assert_eq!(imported_service_names(west, "east").await, ["api"]);
    mesh.heal("east", "west").await.unwrap();
    wait_for_imports(west, "east", &["api", "db"]).await;
}

#[tokio::test]
async fn mistakes_in_a_test_are_named() {
    let twice = TestMesh::start(["east", "east"]).await;
    assert_error(twice, ErrorKind::Conflict, "named twice");
    let mesh = TestMesh::start(["east"]).await.unwrap();
    let unknown = mesh.cut("east", "wset").await;
    assert_error(unknown, ErrorKind::NotFound, "wset");
    let same = mesh.heal("east", "east").await;
    assert_error(same, ErrorKind::Invalid, "no link to itself");
    let unqualified = mesh.allow("web", "api@east").await;
    assert_error(unqualified, ErrorKind::Invalid, "service@cluster");

    // A single cluster waits for no socket, so the clock can skip to the time-out.
    tokio::time::pause();
    let started = tokio::time::Instant::now();
    let absent = mesh.allow("web@east", "api@east").await;
    assert_error(absent, ErrorKind::Unavailable, "must be listening");
    assert!(started.elapsed() >= Duration::from_secs(30));
}

/// Starts a cluster with its own CA, in the trust domain `example.org`.
async fn cluster_in_shared_domain(name: &str) -> Cluster {
    let authority = Authority::builder(name).trust_domain("example.org");
    let builder = Cluster::builder(name).identity(authority.build().unwrap());
    builder.start().await.unwrap()
}

async fn token_of(cluster: &Cluster) -> Token {
    cluster.peerings().generate_token("other").await.unwrap()
}

#[tokio::test]
async fn a_shared_trust_domain_is_not_mistaken_for_the_clusters_own_token() {
    let east = cluster_in_shared_domain("east").await;
    for name in ["west", "east"] {
        let token = token_of(&cluster_in_shared_domain(name).await).await;
        assert_error(
            east.peerings().establish("west", &token).await,
            ErrorKind::Conflict,
            "another cluster that also has the trust domain example.org; each cluster needs its own",
        );
    }
    let own = token_of(&east).await;
    assert_error(
        east.peerings().establish("west", &own).await,
        ErrorKind::Invalid,
        "this cluster's own; use it on the other cluster",
    );
    east.peerings().delete("other").await.unwrap();
    assert_error(
        east.peerings().establish("west", &own).await,
        ErrorKind::Invalid,
        "this cluster's own",
    );
}

#[tokio::test]
async fn a_shared_trust_domain_is_not_mistaken_for_an_existing_peer() {
    let hub = cluster("hub").await;
    let east = cluster_in_shared_domain("east").await;
    peer(&east, &hub).await;
    let west = token_of(&cluster_in_shared_domain("west").await).await;
    assert_error(
        hub.peerings().establish("west", &west).await,
        ErrorKind::Conflict,
        "the trust domain example.org of the peer east, but another cluster",
    );
    assert_error(
        hub.peerings()
            .establish("again", &token_of(&east).await)
            .await,
        ErrorKind::Conflict,
        "already peered with this one, as east",
    );
}
