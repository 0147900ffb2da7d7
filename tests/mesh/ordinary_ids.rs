//! Tests of SPIFFE IDs that do not have Consul's form.

use axum::{Extension, Router};
use meshpact::{
    Caller, Cluster, Consumer,
    ErrorKind::{Conflict, Invalid, TooLarge},
    Source, Target,
    model::{IdMapping, SpiffeId},
    parts::{Authority, MemoryStore},
};

use crate::support::*;

const MAPPING: &str = "/ns/{namespace}/sa/{service}, /legacy/7=billing";

async fn cluster_with(name: &str, mapping: &str) -> Cluster {
    let builder = cluster_builder(name).trust_domain(&format!("{name}.test"));
    builder
        .id_mapping(mapping.parse().unwrap())
        .start()
        .await
        .unwrap()
}

/// Starts a cluster whose certificates `ca` signs, so that a test can forge others.
async fn cluster_under(ca: &TestCa, name: &str) -> Cluster {
    let authority = Authority::builder(name)
        .existing(&ca.chain, &ca.key)
        .trust_domain(&format!("{name}.test"))
        .id_mapping(MAPPING.parse().unwrap());
    cluster_builder(name)
        .identity(authority.build().unwrap())
        .start()
        .await
        .unwrap()
}

#[tokio::test]
async fn clusters_with_different_mappings_call_each_other_under_intentions() {
    let east = cluster_with("east", MAPPING).await;
    let west = cluster_with("west", "/apps/{service}").await;
    let north = cluster_with("north", "consul").await;
    peer(&east, &west).await;
    peer(&north, &east).await;
    let http = serde_json::json!({"Kind": "service-defaults", "Name": "api", "Protocol": "http"});
    configure(&east, [http]).await;
    let describe = async |Extension(caller): Extension<Caller>| {
        let id = caller.id();
        format!("{caller} {id} {}", id.service().unwrap())
    };
    http_service(&east, "api", Router::new().fallback(describe)).await;
    echo_service(&east, "billing").await;

    for (cluster, described) in [
        (&east, "web spiffe://east.test/ns/default/sa/web web"),
        (&west, "web@west spiffe://west.test/apps/web web"),
        (
            &north,
            "web@north spiffe://north.test/ns/default/dc/north/svc/web web",
        ),
    ] {
        let name = cluster.datacenter().as_str();
        let is_local = name == "east";
        let target = |service| {
            if is_local {
                Target::from(service)
            } else {
                Target::peer("east", service)
            }
        };
        for service in ["api", "billing"] {
            let mut source = Source::from("web");
            if !is_local {
                east.exports()
                    .add(service, Consumer::peer(name))
                    .await
                    .unwrap();
                source = Source::peer(name, "web");
            }
            east.intentions().allow(source, service).await.unwrap();
        }
        let web = workload(cluster, "web").await;
        eventually(async || can_call(&web, target("billing")).await).await;
        let stream = web.connect(target("billing")).await.unwrap();
        assert_eq!(
            *stream.server_id(),
            "spiffe://east.test/legacy/7".parse().unwrap()
        );
        // A peer's HTTP call ends at the gateway, which names the caller in a header.
        assert_eq!(get(&web, target("api"), "/").await, (200, described.into()));

        let other = workload(cluster, "other").await;
        assert!(!can_call(&other, target("billing")).await);
        assert_eq!(get(&other, target("api"), "/").await.0, 403);
    }
}

#[tokio::test]
async fn a_service_has_one_id_and_no_other_spelling_is_trusted() {
    let ca = TestCa::root();
    let east = cluster_under(&ca, "east").await;
    east.intentions().allow("*", "db").await.unwrap();
    let db = echo_service(&east, "db").await;
    let accepts = async |path: &str| {
        let id = format!("spiffe://{path}");
        accepts_client(db, "db", Some(ca.sign(&params_with_uris(&[&id])))).await
    };
    assert!(accepts("east.test/ns/default/sa/web").await && accepts("east.test/legacy/7").await);
    for path in [
        "east.test/ns/default/dc/east/svc/web",
        "east.test/ns/Default/sa/web",
        "east.test/ns/default/sa/Web",
        "east.test/ns/default/sa/%77eb",
        "east.test/ns/default/sa/web/",
        "east.test/ns/default/sa/web/pod/1",
        "east.test/ns/default/sa/x/../web",
        "east.test/NS/default/sa/web",
        "east.test/ns/default/user/web",
        "east.test/ap/default/ns/default/sa/web",
        "EAST.test/ns/default/sa/web",
        "east.test/ns/default/sa/billing",
        "east.test/spire/agent/join_token/1",
    ] {
        assert!(!accepts(path).await, "{path}");
    }
}

#[tokio::test]
async fn a_root_vouches_only_for_the_ordinary_ids_of_its_own_trust_domain() {
    let [east_ca, west_ca] = [TestCa::root(), TestCa::root()];
    let east = cluster_under(&east_ca, "east").await;
    let west = cluster_under(&west_ca, "west").await;
    peer(&east, &west).await;
    export_and_allow(&east, "db", "west").await;
    east.intentions().allow("*", "db").await.unwrap();
    let db = echo_service(&east, "db").await;
    for (ca, domain, is_accepted) in [
        (&east_ca, "east", true),
        (&west_ca, "west", true),
        (&west_ca, "east", false),
        (&east_ca, "west", false),
        (&west_ca, "north", false),
    ] {
        let id = format!("spiffe://{domain}.test/ns/default/sa/web");
        let identity = ca.sign(&params_with_uris(&[&id]));
        assert_eq!(
            accepts_client(db, "db", Some(identity)).await,
            is_accepted,
            "{id}"
        );
    }
}

#[tokio::test]
async fn a_service_that_would_share_its_id_gets_none() {
    let east = cluster_with("east", "/{service}, /web=frontend").await;
    for (target, cause) in [
        (Target::from("db").namespace("shop"), "no rule covers it"),
        (
            Target::from("web"),
            "gives its path /web to another service",
        ),
        (Target::from("Db"), "lower case"),
    ] {
        assert_error(east.workload(target).await, Invalid, cause);
    }
    assert_error(
        east.partition("retail").unwrap().workload("db").await,
        Invalid,
        "no rule",
    );

    let west = cluster_with("west", "/{namespace}/{service}/dc/west").await;
    let gateway = Target::from("mesh").namespace("gateway");
    assert_error(west.workload(gateway).await, Invalid, "reserved");
}

#[tokio::test]
async fn partitions_keep_their_services_apart_under_a_template() {
    let east = cluster_with("east", "/{partition}/{namespace}/{service}").await;
    let retail = east.partition("retail").unwrap();
    retail
        .exports()
        .add("db", Consumer::partition("default"))
        .await
        .unwrap();
    retail.intentions().allow("web", "db").await.unwrap();
    echo_service(&retail, "db").await;
    let db = Target::from("db").partition("retail");
    let namesake = workload(&east, "web").await;
    assert!(can_call(&workload(&retail, "web").await, "db").await);
    assert!(!can_call(&namesake, &db).await);
    let source = Source::from("web").partition("default");
    retail.intentions().allow(source, "db").await.unwrap();
    assert!(can_call(&namesake, &db).await);
}

#[tokio::test]
async fn the_mapping_is_stored_with_the_cluster_and_with_its_peerings() {
    let store = MemoryStore::new();
    let builder = || Cluster::builder("east").store(store.clone());
    let east = builder()
        .id_mapping(MAPPING.parse().unwrap())
        .start()
        .await
        .unwrap();
    let west = cluster_with("west", "/apps/{service}").await;
    peer(&east, &west).await;
    west.shutdown(Default::default()).await;
    east.shutdown(Default::default()).await;

    let other = builder().id_mapping(IdMapping::kubernetes()).start().await;
    assert_error(
        other,
        Conflict,
        "/legacy/7=billing, which cannot be changed",
    );
    let east = builder().start().await.unwrap();
    assert!(
        workload(&east, "billing")
            .await
            .id()
            .to_string()
            .ends_with("/legacy/7")
    );
    let bundles = east.peerings().bundles().await.unwrap().get();
    assert_eq!(
        bundles[0].bundle.id_mapping().to_string(),
        "/apps/{service}"
    );
}

#[test]
fn an_ambiguous_or_malformed_mapping_is_refused_with_its_cause() {
    for (text, cause) in [
        ("", "no rule"),
        ("spiffe://corp.example/{service}", "without spiffe://"),
        ("/ns/{namespace}", "{service} once"),
        ("/{service}/{service}", "{service} once"),
        ("/{namespace}-x/{service}", "whole segment"),
        ("/{pod}/{service}", "only placeholders"),
        ("/a/{service}, /b/{service}", "two IDs"),
        ("/a=web, /a=db", "has this path"),
        ("/a=web, /b=default/web", "has this service"),
        ("/a=Web", "lower case"),
        ("/a=a/b/c/d", "partition"),
        ("/a//{service}", "empty"),
        ("/a b/{service}", "only letters"),
        ("/ns/{namespace}/dc/east/svc/{service}", "reserved"),
        ("/agent/server/dc/east=web", "reserved"),
    ] {
        assert_error(text.parse::<IdMapping>(), Invalid, cause);
    }
    assert_error("/a".repeat(40_000).parse::<IdMapping>(), TooLarge, "64 KiB");
    let parsed: SpiffeId = "spiffe://corp.example/ns/shop/sa/web".parse().unwrap();
    assert_eq!(parsed.service(), None);
}
