//! Tests of which resources the cluster sends to a peer, and when. The exact bytes are checked in
//! `vectors`.
//!
//! A service's real sidecars are never exported. The cluster instead sends
//! `<service>-sidecar-proxy` with one synthetic proxy for each of its mesh gateways.

use meshpact::{
    Consumer, Target,
    model::{Check, Health, Instance, Proxy, ServiceKind},
};

use crate::raw::*;

const SERVICE_LIST_ID: &str = "exported-service-list";

/// Skips to the next update of the service `id`, and returns its instances.
async fn next_instances(far: &mut Call, id: &str) -> Vec<pb::Instance> {
    far.next_resource::<pb::ExportedService>(id).await.instances
}

fn proxy_for_web() -> Instance {
    let mut proxy = local_instance("web-sidecar-proxy", 21000);
    proxy.service.kind = ServiceKind::ConnectProxy;
    proxy.service.proxy = Some(Box::new(Proxy::new("web".parse().unwrap())));
    proxy
}

#[tokio::test]
async fn the_list_is_sorted_and_comes_before_services_that_may_be_empty() {
    for role in ROLES {
        let (east, mut far) = peered(role).await;
        export_to_far(&east, "web").await;
        export_to_far(&east, "api").await;
        east.exports()
            .add("secret", Consumer::peer("other"))
            .await
            .unwrap();
        far.round_trip().await;
        far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
        assert_eq!(
            far.next_response().await,
            upsert(
                SERVICE_LIST_URL,
                SERVICE_LIST_ID,
                encode_service_list(&["api", "web"])
            )
        );
        let mut sent = Vec::new();
        for _ in 0..4 {
            let response = far.next_response().await;
            assert_eq!(response.resource.unwrap().value, "");
            sent.push(response.resource_id);
        }
        sent.sort();
        assert_eq!(
            sent,
            ["api", "api-sidecar-proxy", "web", "web-sidecar-proxy"]
        );
        assert_eq!(
            *wait_for_peering(&east, |_| true).await.exported_services,
            ["api", "web"]
        );
    }
}

#[tokio::test]
async fn a_wildcard_leaves_out_proxies_gateways_consul_and_imports() {
    let east = builder().gateway("127.0.0.1:0").start().await.unwrap();
    for instance in [
        local_instance("web", 80),
        local_instance("consul", 8300),
        local_instance("odd-sidecar-proxy", 81),
        proxy_for_web(),
    ] {
        east.catalog().register(instance).await.unwrap();
    }
    let mut other = peer_with(&east, "other", Role::Acceptor, &Identity::random()).await;
    other
        .expect_ack(
            SERVICE_URL,
            "theirs",
            encode_service([wire_instance("theirs", "1")]),
        )
        .await;
    export_to_far(&east, "*").await;
    let mut far = peer_with(&east, "far", Role::Acceptor, &Identity::random()).await;
    far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
    assert_eq!(
        far.next_response().await,
        upsert(
            SERVICE_LIST_URL,
            SERVICE_LIST_ID,
            encode_service_list(&["web"])
        )
    );
    let mut proxies = next_instances(&mut far, "web-sidecar-proxy").await;
    let ports: Vec<_> = proxies
        .iter_mut()
        .map(|instance| service_mut(instance).port)
        .collect();
    assert_eq!(ports, [i32::from(east.gateway_addr().unwrap().port())]);
}

#[tokio::test]
async fn a_change_that_a_peer_cannot_see_is_not_sent() {
    let (east, mut far) = peered(Role::Dialer).await;
    let web = east
        .catalog()
        .register(local_instance("web", 80).with_health(Health::Passing))
        .await
        .unwrap();
    export_to_far(&east, "web").await;
    far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
    for _ in 0..3 {
        far.next_response().await;
    }
    let mut check = Check::for_service(&web.id, Health::Passing);
    check.output = "200 OK".into();
    east.catalog().set_check(&web, check).await.unwrap();
    east.exports()
        .add("api", Consumer::peer("other"))
        .await
        .unwrap();
    far.round_trip().await;
    far.round_trip().await;

    east.catalog()
        .set_health(&web, Health::Critical)
        .await
        .unwrap();
    assert_eq!(
        next_instances(&mut far, "web").await[0].checks[0].status,
        "critical"
    );
    far.subscribe(&[BUNDLE_URL]);
    assert_eq!(far.next_response().await.nonce, "00000005");
}

#[tokio::test]
async fn checks_collapse_into_the_worst() {
    let (east, mut far) = peered(Role::Acceptor).await;
    let web = east
        .catalog()
        .register(local_instance("web", 80))
        .await
        .unwrap();
    export_to_far(&east, "web").await;
    far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
    assert_eq!(next_instances(&mut far, "web").await[0].checks, []);
    for (id, health, expected) in [
        ("b", Health::Passing, "passing"),
        ("c", Health::Warning, "warning"),
        ("a", Health::Critical, "critical"),
    ] {
        let mut check = Check::default();
        check.id = id.into();
        check.status = health;
        east.catalog().set_check(&web, check).await.unwrap();
        let checks = next_instances(&mut far, "web").await.remove(0).checks;
        let sent: Vec<_> = checks
            .iter()
            .map(|check| (&*check.id, &*check.status))
            .collect();
        assert_eq!(sent, [("web-192.0.2.1-80:overall-check", expected)]);
    }
}

#[tokio::test]
async fn an_unexport_empties_the_synthetic_proxy_and_then_shortens_the_list() {
    for role in ROLES {
        let east = builder().gateway("127.0.0.1:0").start().await.unwrap();
        east.catalog()
            .register(local_instance("web", 80).native())
            .await
            .unwrap();
        export_to_far(&east, "web").await;
        let mut far = peer_with(&east, "far", role, &Identity::random()).await;
        far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
        // The second round shows that a service is sent again after the list has removed it.
        for _ in 0..2 {
            for _ in 0..3 {
                assert_ne!(far.next_response().await.resource.unwrap().value, "");
            }
            east.exports()
                .remove("web", Consumer::peer("far"))
                .await
                .unwrap();
            for id in ["web-sidecar-proxy", SERVICE_LIST_ID] {
                let response = far.next_response().await;
                assert_eq!(
                    (
                        &*response.resource_id,
                        response.resource.unwrap().value.len()
                    ),
                    (id, 0)
                );
            }
            far.round_trip().await;
            assert_eq!(far.responses, []);
            export_to_far(&east, "web").await;
        }
    }
}

#[tokio::test]
async fn synthetic_proxies_follow_the_gateways_and_their_health() {
    let (east, mut far) = peered(Role::Acceptor).await;
    east.catalog()
        .register(proxy_for_web().with_health(Health::Critical))
        .await
        .unwrap();
    export_to_far(&east, "web").await;
    far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
    assert_eq!(next_instances(&mut far, "web-sidecar-proxy").await, []);
    let mut expected = Vec::new();
    for (number, health) in [(0, Health::Passing), (1, Health::Warning)] {
        let mut gateway = local_instance("gateway", 8443 + number).with_health(health);
        gateway.service.kind = ServiceKind::MeshGateway;
        east.catalog().register(gateway).await.unwrap();
        expected.push((
            format!("web-sidecar-proxy-instance-{number}"),
            health.to_string(),
        ));
        let sent = next_instances(&mut far, "web-sidecar-proxy")
            .await
            .into_iter();
        let sent: Vec<_> = sent
            .map(|instance| {
                (
                    instance.service.unwrap().id,
                    instance.checks[0].status.clone(),
                )
            })
            .collect();
        assert_eq!(sent, expected);
    }
}

#[tokio::test]
async fn a_name_outside_the_default_namespace_is_qualified() {
    let (east, mut far) = peered(Role::Acceptor).await;
    let mut web = local_instance("web", 80);
    web.service.namespace = "shop".parse().unwrap();
    east.catalog().register(web).await.unwrap();
    export_to_far(&east, Target::from("web").namespace("shop")).await;
    // Only a meshpact peer, which offers to accept patches, is sent other namespaces by default.
    for url in [SERVICE_URL, SERVICE_LIST_URL] {
        far.send(Payload::Request(pb::Request {
            accepts_patches: true,
            ..subscription(url)
        }));
    }
    let sent = next_instances(&mut far, "default/shop/web")
        .await
        .remove(0)
        .service
        .unwrap();
    assert_eq!(
        (&*sent.name, &*sent.tenancy.unwrap().namespace),
        ("web", "shop")
    );
}

#[tokio::test]
async fn every_stream_starts_from_scratch() {
    let east = cluster().await;
    east.catalog()
        .register(local_instance("web", 80))
        .await
        .unwrap();
    export_to_far(&east, "web").await;
    let dialer = Dialer::with_new_token(&east, "far").await;
    let secret = dialer.exchange_secret().await.unwrap();
    for _ in 0..2 {
        let mut far = dialer.open(&secret).await.unwrap();
        far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
        assert_eq!(
            far.next_response().await,
            upsert(
                SERVICE_LIST_URL,
                SERVICE_LIST_ID,
                encode_service_list(&["web"])
            )
        );
        assert_eq!(next_instances(&mut far, "web").await.len(), 1);
        far.half_close();
        assert_eq!(far.final_status().await, Code::Unknown);
    }
}

#[tokio::test]
async fn consul_and_proxy_names_are_not_exported_even_by_name() {
    let (east, mut far) = peered(Role::Acceptor).await;
    for name in ["consul", "web-sidecar-proxy", "web"] {
        east.catalog()
            .register(local_instance(name, 80))
            .await
            .unwrap();
        let added = east.exports().add(name, Consumer::peer("far")).await;
        assert!(added.is_ok() || name != "web");
    }
    far.round_trip().await;
    far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
    assert_eq!(
        far.next_response().await,
        upsert(
            SERVICE_LIST_URL,
            SERVICE_LIST_ID,
            encode_service_list(&["web"])
        )
    );
    assert_eq!(next_instances(&mut far, "web-sidecar-proxy").await, []);
}
