//! Tests of what a config plan (a dry run of a write) reports about exports, access and routes, and
//! that applying the change has exactly those effects.

use meshpact::{Cluster, ErrorKind, Source, Target, parts::ConfigChange};
use serde_json::{Value, json};

use crate::harness::*;

/// Plans and applies `entries`, and asserts that a second plan finds nothing left to change.
/// Returns the first plan's effects, apart from those that describe the entries themselves.
async fn plan_and_apply(cluster: &Cluster, entries: &[Value]) -> Vec<String> {
    let changes = || {
        entries
            .iter()
            .cloned()
            .map(entry_from_json)
            .map(ConfigChange::put)
    };
    let plan = cluster.config().plan(changes()).await.unwrap();
    cluster.config().apply(changes()).await.unwrap();
    let second_plan = cluster.config().plan(changes()).await.unwrap();
    assert!(
        second_plan
            .effects()
            .iter()
            .all(|effect| effect.to_string().ends_with("stays as it is")),
        "{second_plan}"
    );
    plan.effects()
        .iter()
        .filter(|effect| effect.kind() != "entry")
        .map(ToString::to_string)
        .collect()
}

fn export_to_west(name: &str) -> Value {
    entry_json(
        "exported-services",
        "default",
        json!({"Services": [{"Name": name, "Consumers": [{"Peer": "west"}]}]}),
    )
}

fn intentions_for(name: &str, sources: Value) -> Value {
    entry_json("service-intentions", name, json!({"Sources": sources}))
}

#[tokio::test]
async fn a_peers_caller_gains_access_only_with_both_an_export_and_an_intention() {
    let (east, west) = peered_clusters().await;
    for service in ["db", "cache"] {
        echo_service(&east, service).await;
    }
    let web = workload(&west, "web").await;
    let db = Target::peer("east", "db");
    let sources = json!([
        {"Name": "web", "Peer": "west", "Action": "allow"},
        {"Name": "jobs", "Action": "allow"},
    ]);
    assert_eq!(
        plan_and_apply(&east, &[intentions_for("db", sources)]).await,
        ["+ jobs gains access to db"]
    );

    assert_eq!(
        plan_and_apply(&east, &[export_to_west("*")]).await,
        [
            "+ the peer west gains the service cache",
            "+ the peer west gains the service db",
            "+ web@west gains access to db"
        ]
    );
    wait_for_imports(&west, "east", &["cache", "db"]).await;
    assert!(can_call(&web, &db).await);

    assert_eq!(
        plan_and_apply(&east, &[export_to_west("cache")]).await,
        [
            "- the peer west loses the service db",
            "- web@west loses access to db"
        ]
    );
    wait_for_imports(&west, "east", &["cache"]).await;
    assert!(!can_call(&web, &db).await);
}

#[tokio::test]
async fn wildcards_precedence_and_permissions_show_in_what_changes() {
    let east = cluster("east").await;
    configure(
        &east,
        [
            default_protocol_entry("http"),
            intentions_for("db", json!([{"Name": "web", "Action": "deny"}])),
        ],
    )
    .await;
    assert_eq!(
        plan_and_apply(
            &east,
            &[intentions_for(
                "*",
                json!([{"Name": "*", "Action": "allow"}])
            )]
        )
        .await,
        ["+ * gains access to *", "+ * gains access to db"]
    );
    assert!(
        !east
            .intentions()
            .check("web", "db")
            .await
            .unwrap()
            .is_allowed()
    );

    let allow_get = json!([{"Action": "allow", "HTTP": {"Methods": ["GET"]}}]);
    let sources = json!([
        {"Name": "web", "Permissions": allow_get},
        {"Name": "jobs", "Permissions": allow_get},
    ]);
    assert_eq!(
        plan_and_apply(&east, &[intentions_for("db", sources)]).await,
        [
            "- jobs keeps access to db for some requests only",
            "+ web gains access to db, for some requests"
        ]
    );
    assert!(
        east.intentions()
            .check(Source::from("other"), "db")
            .await
            .unwrap()
            .is_allowed()
    );
}

#[tokio::test]
async fn a_plan_describes_routes_serializes_and_refuses_what_a_write_would() {
    let east = permissive_http_cluster("east").await;
    let west = cluster("west").await;
    peer(&east, &west).await;
    let entries = [
        router(
            "api",
            json!([{"Match": {"HTTP": {"PathPrefix": "/v2"}}, "Destination": {"Service": "next"}}]),
        ),
        splitter(
            "api",
            json!([{"Weight": 90}, {"Weight": 10, "Service": "next"}]),
        ),
        resolver(
            "next",
            json!({"Failover": {"*": {"Targets": [{"Peer": "west"}]}}}),
        ),
    ];
    let next = "to next, failing over to next@west";
    assert_eq!(
        plan_and_apply(&east, &entries).await,
        [
            format!(
                "~ calls to api go as http by Routes[0] {next}; otherwise 90% to api and 10% {next}"
            ),
            format!("~ calls to next go as http {next}"),
        ]
    );
    let plan = async |json| {
        east.config()
            .plan([ConfigChange::put(entry_from_json(json))])
            .await
    };
    assert_error(
        plan(default_protocol_entry("tcp")).await,
        ErrorKind::Invalid,
        "api has a service-router",
    );
    assert_eq!(
        serde_json::to_value(plan(export_to_west("api")).await.unwrap()).unwrap()[1],
        json!({
            "Kind": "export",
            "Sign": "+",
            "Peer": "west",
            "Service": "api",
            "Text": "the peer west gains the service api",
        })
    );
}

#[tokio::test]
async fn a_plan_shows_a_name_with_underscores_as_it_is() {
    let east = cluster("east").await;
    let entry = meshpact::model::ConfigEntry::from_json(
        r#"{"Kind": "service-intentions", "Name": "db", "Sources": [{"Name": "my_other_api", "Action": "allow"}]}"#,
    );
    let change = meshpact::parts::ConfigChange::put(entry.unwrap());
    let plan = east.config().plan([change]).await.unwrap().to_string();
    assert!(plan.contains("+ my_other_api gains access to db"), "{plan}");
}
