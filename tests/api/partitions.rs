//! Tests admin partitions, as selected by `?partition=`, by a header or by a request's body.

use meshpact::{Consumer, Source, Target};
use serde_json::{Value, json};

use crate::{harness::*, support::*};

#[tokio::test]
async fn every_family_of_routes_keeps_partitions_apart() {
    let api = Api::start("east").await;
    let service = |name| {
        json!({
            "Name": name,
            "Port": 80,
            "Connect": {"SidecarService": {"Checks": [{"TTL": "1h"}]}},
        })
    };
    api.register(service("home")).await;
    api.put("agent/service/register?partition=retail", service("shop"))
        .await;
    api.put(
        "catalog/register",
        json!({
            "Node": "till",
            "Address": "10.0.0.1",
            "Partition": "retail",
            "Service": {"Service": "pay"},
        }),
    )
    .await;
    api.put(
        "config?partition=retail",
        json!({"Kind": "service-defaults", "Name": "shop", "Protocol": "http"}),
    )
    .await;
    api.put(
        "connect/intentions/exact?partition=retail&source=default/default/home&destination=shop",
        json!({"Action": "allow"}),
    )
    .await;
    api.request(
        "POST",
        "peering/token",
        json!({"PeerName": "west", "Partition": "retail"}),
    )
    .await
    .json();

    for (path, fragment) in [
        ("agent/services", "shop"),
        ("agent/checks", "shop"),
        ("catalog/services", "pay"),
        ("catalog/nodes", "till"),
        ("health/service/shop", "shop"),
        ("health/connect/shop", "shop"),
        ("config/service-defaults", "shop"),
        ("connect/intentions", "shop"),
        ("agent/connect/ca/leaf/shop", "/ap/retail/"),
        ("peerings", "west"),
    ] {
        assert!(!api.get(path).await.text.contains(fragment), "{path}");
        api.get(&format!("{path}?partition=retail"))
            .await
            .assert_status_and_body(200, fragment);
        send_request(
            api.address(),
            "GET",
            path,
            &[("x-consul-partition", "retail")],
            String::new(),
        )
        .await
        .assert_status_and_body(200, fragment);
    }
    for (source, allowed) in [("default/default/home", true), ("home", false)] {
        let path =
            format!("connect/intentions/check?partition=retail&source={source}&destination=shop");
        assert_eq!(api.get_json(&path).await["Allowed"], allowed);
    }
    let port = async |path| api.get_json(path).await["Port"].take();
    let ports = [
        port("agent/service/home-sidecar-proxy").await,
        port("agent/service/shop-sidecar-proxy?partition=retail").await,
    ];
    assert_eq!(
        ports,
        [21000, 21001].map(Value::from),
        "one machine has one set of ports"
    );
    api.request(
        "PUT",
        "config?partition=retail",
        json!({"Kind": "mesh", "Partition": "finance"}),
    )
    .await
    .assert_status_and_body(400, "differs");
}

#[tokio::test]
async fn remote_workloads_call_across_partitions_and_follow_a_resolver() {
    let api = Api::start("east").await;
    let default_partition = api.remote().await;
    let retail = default_partition.partition("retail").unwrap();
    retail
        .exports()
        .add("db", Consumer::partition("default"))
        .await
        .unwrap();
    retail
        .intentions()
        .allow(Source::from("web").partition("default"), "db")
        .await
        .unwrap();
    let listener = listener(&retail, "db").await;
    let key = listener.instance().clone();
    serve_echo(listener);
    assert_eq!(
        api.get_json("exported-services?partition=retail").await[0]["Consumers"],
        json!({"Partitions": ["default"]})
    );
    configure(
        &default_partition,
        [json!({
            "Kind": "service-resolver",
            "Name": "stock",
            "Redirect": {"Service": "db", "Partition": "retail"},
        })],
    )
    .await;
    let web = workload(&default_partition, "web").await;
    assert!(can_call(&web, "stock").await);
    assert!(
        !can_call(
            &workload(&default_partition, "jobs").await,
            Target::from("db").partition("retail")
        )
        .await
    );

    retail.catalog().deregister(&key).await.unwrap();
    wait_for_value(web.resolve("stock").await, Vec::is_empty).await;
}
