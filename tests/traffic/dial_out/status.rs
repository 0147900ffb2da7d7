//! Tests of what the peering's status, `why` and the metrics say about tunnels.

use meshpact::{Diagnosis, Finding, Source};

use super::*;

/// Returns the finding and the text of the step `gateway`, as the hub and the shop each diagnose it.
async fn gateway_steps(Peered { hub, shop, .. }: &Peered) -> [(Finding, String); 2] {
    let step = |diagnosis: Diagnosis| {
        let step = diagnosis.steps().iter().find(|step| step.name == "gateway");
        let step = step.unwrap_or_else(|| panic!("{diagnosis}"));
        (step.finding, step.text.clone())
    };
    [
        step(hub.why("billing", till()).await.unwrap()),
        step(
            shop.why(Source::peer("hub", "billing"), "till")
                .await
                .unwrap(),
        ),
    ]
}

async fn wait_for_problem(cluster: &Cluster, peer: &str, text: &str) {
    let has_text = |problem: &String| problem.contains(text);
    peering_status_when(cluster, peer, |it| {
        it.problems.get("tunnel").is_some_and(has_text)
    })
    .await;
}

#[tokio::test]
async fn both_sides_show_an_open_tunnel() {
    let peered = Peered::start().await;
    let address = peered.hub.gateway_addr().unwrap();
    let expected = [
        (
            &peered.hub,
            "shop",
            "mesh-gateway from 127.0.0.1".to_owned(),
        ),
        (&peered.shop, "hub", format!("mesh-gateway to {address}")),
    ];
    for (cluster, peer, tunnel) in &expected {
        let status = peering_status_when(cluster, peer, |it| !it.tunnels.is_empty()).await;
        assert_eq!(
            Vec::from_iter(status.tunnels.iter().map(ToString::to_string)),
            [&**tunnel]
        );
        assert!(status.problems.is_empty(), "{status:?}");
        let series = format!(r#"meshpact_peering_tunnels{{partition="default",peer="{peer}"}}"#);
        assert_eq!(metric_value(cluster.metrics(), &series), 1.0);
    }
    for ((finding, text), (_, _, tunnel)) in gateway_steps(&peered).await.iter().zip(&expected) {
        assert!(*finding == Finding::Ok && text.ends_with(tunnel), "{text}");
    }
}

#[tokio::test]
async fn both_sides_say_why_there_is_no_tunnel() {
    let peered = Peered::without_gateways().await;
    let Peered { hub, shop, .. } = &peered;
    let shop_gateway = dial_out_gateway(shop).await;
    let assert_causes = async |at_shop: &str| {
        let at_hub = "has no tunnel open to a healthy gateway of this cluster";
        wait_for_problem(hub, "shop", at_hub).await;
        wait_for_problem(shop, "hub", at_shop).await;
        for ((finding, text), cause) in gateway_steps(&peered).await.iter().zip([at_hub, at_shop]) {
            assert!(
                *finding == Finding::Broken && text.contains(cause),
                "{text}"
            );
        }
    };
    assert_causes("the peer has no healthy gateway that accepts tunnels").await;

    let closed = format!("127.0.0.1:{}", free_port());
    let unreachable = Gateway::builder(hub)
        .wan_address(&closed)
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    assert_causes(&format!("cannot open a tunnel: cannot reach {closed}")).await;
    let tunnels = r#"meshpact_gateway_tunnels{peer="hub"}"#;
    assert_eq!(metric_value(shop_gateway.metrics(), tunnels), 0.0);
    assert!(
        metric_value(
            shop_gateway.metrics(),
            "meshpact_gateway_tunnel_failures_total"
        ) >= 1.0
    );

    drop(unreachable);
    let _hub_gateway = listening_gateway(hub).await;
    for (cluster, peer) in [(hub, "shop"), (shop, "hub")] {
        peering_status_when(cluster, peer, |it| {
            it.problems.is_empty() && it.tunnels.len() == 1
        })
        .await;
    }
    assert_eq!(metric_value(shop_gateway.metrics(), tunnels), 1.0);
}

#[tokio::test]
async fn a_shop_whose_gateway_has_stopped_is_told_to_start_one_that_dials_out() {
    let Peered { hub, shop, .. } = &Peered::without_gateways().await;
    let _hub_gateway = listening_gateway(hub).await;
    let shop_gateway = dial_out_gateway(shop).await;
    peering_status_when(shop, "hub", |it| !it.tunnels.is_empty()).await;
    shop_gateway.shutdown(std::time::Duration::ZERO).await;
    peering_status_when(shop, "hub", |it| it.tunnels.is_empty()).await;

    let diagnosis = shop.why(Source::peer("hub", "billing"), "till").await;
    let diagnosis = diagnosis.unwrap().to_string();
    assert!(diagnosis.contains("gateway --dial-out"), "{diagnosis}");
    let series = r#"meshpact_peering_tunnels{partition="default",peer="hub"}"#;
    assert_eq!(metric_value(shop.metrics(), series), 0.0);
}
