//! Tests the `?filter=` parameter on each kind of listing.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use crate::harness::*;

fn with_filter(route: &str, filter: &str) -> String {
    format!(
        "{route}?filter={}",
        utf8_percent_encode(filter, NON_ALPHANUMERIC)
    )
}

#[tokio::test]
async fn each_listing_is_filtered_by_its_own_fields() {
    let api = Api::start("east").await;
    for (id, version) in [("wanted", "2"), ("other", "1")] {
        let check = json!({"TTL": "1h", "Notes": version});
        api.register(
            json!({"Name": "db", "ID": id, "Tags": [id], "Meta": {"v": version}, "Check": check}),
        )
        .await;
        api.put(
            "catalog/register",
            json!({"Node": id, "Address": "127.0.0.2", "NodeMeta": {"v": version}}),
        )
        .await;
    }
    for (route, filter) in [
        ("agent/services", "Meta.v == 2"),
        ("agent/checks", "ServiceID matches `^want`"),
        ("catalog/nodes", "Meta.v == 2"),
        ("catalog/node/east-server", "wanted in Tags"),
        (
            "catalog/services",
            "ServiceName == db and ServiceMeta.v != 1",
        ),
        (
            "catalog/service/db",
            "ServiceTags contains wanted and NodeMeta is empty",
        ),
        (
            "health/service/db",
            r#"Service.Meta.v == "2" and Checks.Type == ttl"#,
        ),
        ("health/checks/db", "Notes == 2"),
        ("health/node/east-server", "not (other in ServiceTags)"),
        ("health/state/any", "Notes == 2 or Node == nowhere"),
    ] {
        assert!(api.get(route).await.text.contains("other"), "{route}");
        let text = api.get_json(&with_filter(route, filter)).await.to_string();
        assert!(
            text.contains("wanted") && !text.contains("other"),
            "{route}: {text}"
        );
    }
}

#[tokio::test]
async fn a_filter_that_cannot_be_honoured_is_refused() {
    let api = Api::start("east").await;
    api.get(&with_filter("catalog/nodes", "Service.ID == a"))
        .await
        .assert_status_and_body(400, "no field");
    api.get(&with_filter("connect/intentions", "SourceName == a"))
        .await
        .assert_status_and_body(400, "not supported here");
    api.get(&(with_filter("catalog/nodes", "Node == a") + "&filter=b"))
        .await
        .assert_status_and_body(400, "not supported here");
    api.get(&with_filter("agent/services", &"(".repeat(40)))
        .await
        .assert_status_and_body(413, "32 deep");
}

#[tokio::test]
async fn the_regular_expressions_of_a_filter_share_one_complexity_limit() {
    let api = Api::start("east").await;
    let clause = r"Node matches `\w{8}`";
    api.get_json(&with_filter("catalog/nodes", clause)).await;
    api.get(&with_filter("catalog/nodes", &[clause; 16].join(" or ")))
        .await
        .assert_status_and_body(400, "too complex");
}
