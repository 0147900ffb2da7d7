//! Tests that a config plan (a dry run of a write) refuses whatever the write would refuse, and
//! warns when a change would interrupt traffic.

use meshpact::{
    Cluster, Consumer, ErrorKind, Gateway, Mesh, Target, model::ConfigEntry, parts::ConfigChange,
};
use serde_json::{Value, json};

use crate::harness::*;

/// Plans `change`, and asserts that exactly one line of the plan starts with `prefix` if
/// `is_expected`, and that no line does otherwise.
async fn assert_plan_line(mesh: &Mesh, change: Value, prefix: &str, is_expected: bool) {
    let plan = mesh
        .config()
        .plan([ConfigChange::put(entry_from_json(change))])
        .await
        .unwrap()
        .to_string();
    assert_eq!(
        plan.lines().filter(|line| line.starts_with(prefix)).count(),
        usize::from(is_expected),
        "{prefix}\n{plan}"
    );
}

/// Returns a `gateway-networks` entry with one network, which the peer `west` is to use.
fn single_network(cidr: &str, trusted: bool) -> Value {
    gateway_networks(
        json!([{"Name": "only", "CIDRs": [cidr], "Trusted": trusted, "Peers": ["west"]}]),
    )
}

#[tokio::test]
async fn a_plan_checks_other_partitions_that_redirect_into_the_changed_one() {
    let east = cluster("east").await;
    configure(&east, [resolver("api", json!({"Subsets": {"v1": {}}}))]).await;
    let redirect =
        json!({"Redirect": {"Service": "api", "Partition": "default", "ServiceSubset": "v1"}});
    configure(
        &east.partition("retail").unwrap(),
        [resolver("alias", redirect)],
    )
    .await;
    let change = || {
        [ConfigChange::put(entry_from_json(resolver(
            "api",
            json!({"ConnectTimeout": "1s"}),
        )))]
    };
    let message = "api has no subset v1, which service-resolver retail/default/alias needs";
    assert_error(
        east.config().plan(change()).await,
        ErrorKind::Invalid,
        message,
    );
    assert_error(
        east.config().apply(change()).await,
        ErrorKind::Invalid,
        message,
    );
}

#[tokio::test]
async fn a_wildcard_export_is_lost_when_its_service_is_redirected_to_a_peer() {
    let (east, west) = peered_clusters().await;
    for service in ["shop", "other"] {
        echo_service(&east, service).await;
    }
    export_and_allow(&east, "*", "west").await;
    east.exports()
        .add("*", Consumer::partition("retail"))
        .await
        .unwrap();
    wait_for_imports(&west, "east", &["other", "shop"]).await;
    let redirect_to_peer = resolver(
        "shop",
        json!({"Redirect": {"Service": "shop", "Peer": "north"}}),
    );
    assert_plan_line(
        &east,
        redirect_to_peer.clone(),
        "- the peer west loses the service shop",
        true,
    )
    .await;
    assert_plan_line(
        &east,
        redirect_to_peer.clone(),
        "- *@west loses access to shop",
        true,
    )
    .await;
    assert_plan_line(
        &east,
        redirect_to_peer.clone(),
        "- the partition retail loses",
        false,
    )
    .await;
    configure(&east, [redirect_to_peer]).await;
    wait_for_value(
        workload(&west, "web")
            .await
            .resolve(Target::peer("east", "shop"))
            .await,
        Vec::is_empty,
    )
    .await;
}

#[tokio::test]
async fn a_plan_warns_of_a_peer_without_a_gateway_and_of_a_name_without_a_peering() {
    let (east, _west) = peered_clusters().await;
    assert_plan_line(
        &east,
        single_network("2001:db8::/32", false),
        "! the peer west is told to dial no gateway",
        true,
    )
    .await;
    // `wets` is a deliberate typo. `%` marks where a name is qualified outside the default
    // partition.
    for (mut change, name) in [
        (
            gateway_networks(json!([{"Name": "n", "CIDRs": ["2001:db8::/32"], "Peers": ["wets"]}])),
            "gateway-networks %default",
        ),
        (
            entry_json(
                "sameness-group",
                "g",
                json!({"Members": [{"Peer": "wets"}]}),
            ),
            "sameness-group %g",
        ),
    ] {
        let warning = format!("! {name}: there is no peering called wets yet");
        assert_plan_line(&east, change.clone(), &warning.replace('%', ""), true).await;
        change["Partition"] = "retail".into();
        assert_plan_line(
            &east,
            change,
            &warning.replace('%', "retail/default/"),
            true,
        )
        .await;
    }
}

#[tokio::test]
async fn a_plan_warns_of_mode_local_without_a_gateway_to_leave_through() {
    let east = Cluster::builder("east").start().await.unwrap();
    let local = json!({"MeshGateway": {"Mode": "local"}});
    let proxy_defaults = entry_json("proxy-defaults", "global", local.clone());
    let service_defaults = entry_json(
        "service-defaults",
        "web",
        json!({"UpstreamConfig": {"Defaults": local}}),
    );
    let warning = "! proxy-defaults global sets the gateway mode local, but no gateway";
    assert_plan_line(
        &east,
        proxy_defaults.clone(),
        &format!("{warning} is running"),
        true,
    )
    .await;
    assert_plan_line(
        &east,
        service_defaults,
        "! service-defaults web sets the gateway mode local",
        true,
    )
    .await;

    let _gateway = Gateway::builder(&east).bind("127.0.0.1:0").await.unwrap();
    assert_plan_line(&east, proxy_defaults.clone(), "!", false).await;
    configure(&east, [proxy_defaults]).await;
    for trusted in [false, true] {
        let warning = format!("{warning} listens on a trusted network");
        assert_plan_line(
            &east,
            single_network("127.0.0.1/32", trusted),
            &warning,
            !trusted,
        )
        .await;
    }
}

#[tokio::test]
async fn a_plan_warns_of_a_wan_address_that_leads_to_a_trusted_listener() {
    let east = Cluster::builder("east").start().await.unwrap();
    let _gateway = Gateway::builder(&east)
        .id("edge")
        .wan_address("127.0.0.9:8443")
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    let warning = "! the gateway edge has the WAN address 127.0.0.9:8443 for its trusted listener";
    for (cidr, trusted, warns) in [
        ("127.0.0.1/32", true, true),
        ("127.0.0.1/32", false, false),
        ("127.0.0.2/32", true, false),
    ] {
        assert_plan_line(&east, single_network(cidr, trusted), warning, warns).await;
    }
}

#[tokio::test]
async fn a_plan_warns_of_a_resolver_that_ends_the_default_failover() {
    let east = cluster("east").await;
    let group =
        json!({"DefaultForFailover": true, "IncludeLocal": true, "Members": [{"Peer": "west"}]});
    configure(&east, [entry_json("sameness-group", "all", group)]).await;
    for (fields, warns) in [
        (json!({"ConnectTimeout": "1s"}), true),
        (json!({"Failover": {"*": {"SamenessGroup": "all"}}}), false),
        (json!({"Redirect": {"Service": "next"}}), false),
    ] {
        assert_plan_line(
            &east,
            resolver("api", fields),
            "! calls to api no longer fail over to api@west",
            warns,
        )
        .await;
    }
}

#[tokio::test]
async fn a_plan_reports_changes_to_the_route_of_peering_streams_and_the_peers_affected() {
    let bare = Cluster::builder("bare").start().await.unwrap();
    assert_plan_line(
        &bare,
        peer_through_gateways(true),
        "! no gateway is running, so no peering token",
        true,
    )
    .await;

    let (east, west) = peered_clusters().await;
    let warning = "! the peer west hears where its peering stream moves to only over that stream";
    assert_plan_line(
        &east,
        peer_through_gateways(true),
        "~ peering streams go through the gateways",
        true,
    )
    .await;
    assert_plan_line(&east, peer_through_gateways(true), "!", false).await;
    assert_plan_line(&east, single_network("127.0.0.7/32", false), warning, false).await;
    for cluster in [&east, &west] {
        configure(cluster, [peer_through_gateways(true)]).await;
    }
    assert_plan_line(&east, single_network("127.0.0.7/32", false), warning, true).await;
    assert_plan_line(&east, single_network("127.0.0.1/32", false), warning, false).await;
    assert_plan_line(
        &east,
        single_network("2001:db8::/32", false),
        "! the peer west is left with no address",
        true,
    )
    .await;
    assert_plan_line(
        &east,
        peer_through_gateways(false),
        "~ peering streams go straight to the servers",
        true,
    )
    .await;
    assert_plan_line(&east, peer_through_gateways(false), warning, true).await;
    assert_plan_line(&west, peer_through_gateways(false), "!", false).await;
}

#[test]
fn exports_named_after_a_partition_without_setting_it_are_refused_with_a_hint() {
    let exports = entry_json("exported-services", "retail", json!({"Services": []}));
    assert_error(
        ConfigEntry::from_json(exports.to_string()),
        ErrorKind::Invalid,
        r#"set Partition = "retail""#,
    );
}
