//! Tests of admin partitions, which share their cluster's servers and CA roots but nothing else.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use meshpact::{
    Cluster, Consumer, ErrorKind, Gateway, Mesh, Source, Target,
    model::{Action, ConfigKey, ConfigKind},
};
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::harness::*;

async fn partition_with_gateway(cluster: &Cluster, name: &str) -> (Mesh, Gateway) {
    let mesh = cluster.partition(name).unwrap();
    let gateway = Gateway::builder(&mesh).bind("127.0.0.1:0").await.unwrap();
    (mesh, gateway)
}

#[tokio::test]
async fn each_partition_has_its_own_catalog_entries_and_peerings() {
    let east = cluster("east").await;
    let retail = east.partition("retail").unwrap();
    retail.catalog().register(instance("db", 1)).await.unwrap();
    east.catalog().register(instance("db", 2)).await.unwrap();
    wait_for_ports(&retail, "db", &[1]).await;
    wait_for_ports(&east, "db", &[2]).await;

    retail.intentions().allow("web", "db").await.unwrap();
    retail.peerings().generate_token("west").await.unwrap();
    assert!(
        retail
            .intentions()
            .check("web", "db")
            .await
            .unwrap()
            .is_allowed()
    );
    assert!(
        !east
            .intentions()
            .check("web", "db")
            .await
            .unwrap()
            .is_allowed()
    );
    assert!(east.peerings().list().await.unwrap().get().is_empty());

    let key = ConfigKey::new(ConfigKind::ServiceIntentions, "db").unwrap();
    east.config().delete(key.clone()).await.unwrap();
    assert!(retail.config().get(key).await.unwrap().get().is_some());
    for other in ["default", "finance"] {
        let foreign_entry = json!({"Kind": "mesh", "Partition": other});
        assert_error(
            try_configure(&retail, [foreign_entry]).await,
            ErrorKind::Invalid,
            &format!(
                "belongs to the partition {other}, and cannot be written through the partition retail"
            ),
        );
    }
    assert_error(
        retail
            .workload(Target::from("db").partition("finance"))
            .await,
        ErrorKind::Invalid,
        "Mesh::partition",
    );
}

#[tokio::test]
async fn another_partition_needs_an_export_despite_default_allow_and_an_unexport_disconnects_it() {
    let limits = limits(|limits| limits.connect_timeout = Duration::from_secs(2));
    let east = cluster_builder("east")
        .default_policy(Action::Allow)
        .limits(limits)
        .start()
        .await
        .unwrap();
    let retail = east.partition("retail").unwrap();
    let address = echo_service(&retail, "db").await;
    let web = workload(&east, "web").await;
    let db = Target::from("db").partition("retail");
    assert_error(
        web.connect(&db).await,
        ErrorKind::NotFound,
        "the partition retail does not export db to the partition default",
    );

    retail
        .exports()
        .add("db", Consumer::partition("default"))
        .await
        .unwrap();
    let mut stream = web.connect(&db).await.unwrap();
    let endpoints = web.resolve(&db).await.unwrap().get();
    assert!(echoes(&mut stream).await && stream.server_id().partition() == "retail");
    assert!(
        !can_call(
            &workload(&east.partition("finance").unwrap(), "web").await,
            &db
        )
        .await
    );

    assert!(
        retail
            .exports()
            .remove("db", Consumer::partition("default"))
            .await
            .unwrap()
    );
    assert_closes_promptly(&mut stream).await;
    let direct = web
        .connect_over(TcpStream::connect(address).await.unwrap(), &endpoints[0])
        .await;
    assert!(
        !echoes(&mut direct.unwrap()).await,
        "the service itself refuses"
    );
}

#[tokio::test]
async fn another_partition_is_reached_in_each_gateway_mode_and_needs_its_own_intention() {
    let east = cluster("east").await;
    let (retail, gateway) = partition_with_gateway(&east, "retail").await;
    let address = http_service(&retail, "api", request_info_router()).await;
    let subsets = json!({"DefaultSubset": "all", "Subsets": {"all": {}}});
    configure(
        &retail,
        [default_protocol_entry("http"), resolver("api", subsets)],
    )
    .await;
    retail
        .exports()
        .add("api", Consumer::partition("default"))
        .await
        .unwrap();
    retail.intentions().allow("*", "api").await.unwrap();
    let web = workload(&east, "web").await;
    let api = Target::from("api").partition("retail");
    assert_eq!(get_status(&web, &api, "/").await, 403);

    retail
        .intentions()
        .allow(Source::from("web").partition("default"), "api")
        .await
        .unwrap();
    for (mode, first_hop) in [
        ("remote", gateway.local_addr()),
        ("local", east.gateway_addr().unwrap()),
        ("none", address),
    ] {
        configure(
            &east,
            [json!({"Kind": "proxy-defaults", "MeshGateway": {"Mode": mode}})],
        )
        .await;
        assert_eq!(
            get(&web, &api, "/").await,
            (200, "web HTTP/2.0 /".into()),
            "{mode}"
        );
        assert_eq!(
            web.resolve(&api).await.unwrap().get()[0].address().port(),
            first_hop.port(),
            "{mode}"
        );
    }
}

#[tokio::test]
async fn two_partitions_of_one_cluster_peer_and_call_each_other() {
    let east = cluster("east").await;
    let (retail, _retail_gateway) = partition_with_gateway(&east, "retail").await;
    let (finance, _finance_gateway) = partition_with_gateway(&east, "finance").await;
    let token = retail.peerings().generate_token("money").await.unwrap();
    assert_error(
        retail.peerings().establish("me", &token).await,
        ErrorKind::Invalid,
        "own",
    );
    finance.peerings().establish("shops", &token).await.unwrap();

    configure(&retail, [default_protocol_entry("http")]).await;
    http_service(&retail, "api", request_info_router()).await;
    echo_service(&finance, "ledger").await;
    for (exporter, service, consumer) in [(&retail, "api", "money"), (&finance, "ledger", "shops")]
    {
        exporter
            .exports()
            .add(service, Consumer::peer(consumer))
            .await
            .unwrap();
        exporter
            .intentions()
            .allow(Source::peer(consumer, "web"), service)
            .await
            .unwrap();
    }
    let api = Target::peer("shops", "api");
    let ledger = Target::peer("money", "ledger");
    assert_eq!(
        get_body(&workload(&finance, "web").await, &api, "/").await,
        "retail/default/web@money HTTP/2.0 /"
    );
    assert_eq!(
        get_status(&workload(&finance, "jobs").await, &api, "/").await,
        403
    );
    let mut stream = workload(&retail, "web")
        .await
        .connect(&ledger)
        .await
        .unwrap();
    assert!(echoes(&mut stream).await);
    assert!(!can_call(&workload(&retail, "jobs").await, &ledger).await);

    retail.peerings().delete("money").await.unwrap();
    assert_closes_promptly(&mut stream).await;
}

#[tokio::test]
async fn two_partitions_each_peer_with_the_same_other_cluster() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let mut partitions = Vec::new();
    for name in ["retail", "finance"] {
        let (mesh, gateway) = partition_with_gateway(&east, name).await;
        west.peerings()
            .establish(name, &mesh.peerings().generate_token("west").await.unwrap())
            .await
            .unwrap();
        configure(&mesh, [default_protocol_entry("http")]).await;
        serve_label(&mesh, "api", name).await;
        mesh.exports()
            .add("api", Consumer::peer("west"))
            .await
            .unwrap();
        mesh.intentions()
            .allow(Source::peer("west", "web"), "api")
            .await
            .unwrap();
        partitions.push((mesh, gateway));
    }
    echo_service(&west, "db").await;
    export_and_allow(&west, "db", "retail").await;
    west.exports()
        .add("db", Consumer::peer("finance"))
        .await
        .unwrap();
    for ((mesh, _), (name, is_allowed)) in partitions
        .iter()
        .zip([("retail", true), ("finance", false)])
    {
        assert_eq!(
            get_body(
                &workload(&west, "web").await,
                Target::peer(name, "api"),
                "/"
            )
            .await,
            name
        );
        assert_eq!(
            can_call(&workload(mesh, "web").await, Target::peer("west", "db")).await,
            is_allowed
        );
    }
}

#[tokio::test]
async fn a_token_from_a_cluster_with_our_name_cannot_pass_for_one_of_our_partitions() {
    let east = TestCa::root().cluster("east").await;
    let impostor = TestCa::root().cluster("east").await;
    let token = impostor
        .partition("retail")
        .unwrap()
        .peerings()
        .generate_token("x")
        .await
        .unwrap();
    let content: Value =
        serde_json::from_slice(&BASE64_STANDARD.decode(token.expose()).unwrap()).unwrap();
    assert_eq!(content["ServerName"], "server.east.peering.east.test");
    assert_error(
        east.peerings().establish("retail", &token).await,
        ErrorKind::Untrusted,
        "holds another's roots",
    );
}
