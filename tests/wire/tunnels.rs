//! Tests of what the peering stream says about tunnels, to peers that support them and to peers that do not.

use meshpact::{Cluster, Query, model::Health};

use crate::raw::*;

fn subscribe_with_tunnels(far: &Call, urls: &[&str]) {
    for url in urls {
        far.send(Payload::Request(pb::Request {
            accepts_patches: true,
            supports_tunnels: true,
            ..subscription(url)
        }));
    }
}

/// Starts `east` with a dial-out gateway, and with a mesh service `web` that is exported to `far`.
async fn dial_out_exporter(role: Role) -> (Cluster, Call) {
    let east = builder().dial_out().start().await.unwrap();
    east.catalog()
        .register(local_instance("web", 80).native())
        .await
        .unwrap();
    export_to_far(&east, "web").await;
    let far = peer_with(&east, "far", role, &Identity::random()).await;
    (east, far)
}

#[tokio::test]
async fn a_peer_without_tunnels_is_asked_for_nothing_new_and_the_status_says_so() {
    for role in ROLES {
        let (east, mut far) = dial_out_exporter(role).await;
        far.subscribe(&[SERVICE_URL]);
        // This fails if a subscription arrives first.
        let sidecars: pb::ExportedService = far.next_resource("web-sidecar-proxy").await;
        assert_eq!(sidecars.instances, []);
        far.round_trip().await;
        let peering = wait_for_peering(&east, |it| !it.problems.is_empty()).await;
        assert!(peering.problems["gateway for web"].contains("the peer does not support tunnels"));
    }
}

#[tokio::test]
async fn a_peer_with_tunnels_is_asked_for_its_gateways_and_is_sent_no_address() {
    for role in ROLES {
        let (east, mut far) = dial_out_exporter(role).await;
        subscribe_with_tunnels(&far, &[SERVICE_URL]);
        assert_eq!(far.next_request().await.resource_url, GATEWAYS_URL);
        let mut sidecars: pb::ExportedService = far.next_resource("web-sidecar-proxy").await;
        let [sidecar] = &mut sidecars.instances[..] else {
            panic!("{sidecars:?}");
        };
        assert_eq!(sidecar.node.as_ref().unwrap().address, "");
        let service = service_mut(sidecar);
        assert_eq!(
            (
                &*service.address,
                service.port,
                service.tagged_addresses.len()
            ),
            ("", 0, 0)
        );
        assert!(
            service
                .connect
                .take()
                .unwrap()
                .peer_meta
                .unwrap()
                .via_tunnel
        );

        // The peer has sent no roots, so the gateway dials none of these addresses.
        let too_many = encode_addresses(&["192.0.2.1:443"; 33]);
        far.expect_nack(GATEWAYS_URL, "gateway-addrs", too_many, "more than 32")
            .await;
        far.expect_ack(
            GATEWAYS_URL,
            "gateway-addrs",
            encode_addresses(&["192.0.2.1:443"]),
        )
        .await;
        wait_for_peering(&east, |it| it.gateway_addresses.len() == 1).await;
        // Another cluster, which has no tunnels, takes the peering over.
        if role == Role::Acceptor {
            let far = peer_with(&east, "far", role, &Identity::random()).await;
            far.subscribe(&[SERVICE_URL]);
            wait_for_peering(&east, |it| it.gateway_addresses.is_empty()).await;
        }
    }
}

#[tokio::test]
async fn a_peer_cannot_use_the_tunnel_flag_to_choose_an_address_or_to_look_healthy() {
    let east = cluster().await;
    let identity = Identity::random();
    let mut far = peer_with(&east, "far", Role::Acceptor, &identity).await;
    far.expect_ack(BUNDLE_URL, "roots", identity.bundle()).await;
    let flagged = (0..3).map(|number| {
        let mut sidecar = synthetic_proxy("192.0.2.7", &identity.domain, &identity.domain);
        sidecar.checks.clear();
        let service = service_mut(&mut sidecar);
        service.id = format!("sidecar-{number}");
        let wan = pb::ServiceAddress {
            address: "192.0.2.7".into(),
            port: 80,
        };
        service.tagged_addresses.insert("wan".into(), wan);
        service
            .connect
            .as_mut()
            .unwrap()
            .peer_meta
            .as_mut()
            .unwrap()
            .via_tunnel = true;
        sidecar
    });
    far.expect_ack(SERVICE_URL, "web-sidecar-proxy", encode_service(flagged))
        .await;

    let query = Query::new(imported_target("web")).mesh();
    let sidecars = east.catalog().instances(query).await.unwrap().get();
    assert_eq!(
        Vec::from_iter(sidecars.iter().map(|it| it.health())),
        [Health::Critical]
    );
    assert!(
        !serde_json::to_string(&sidecars)
            .unwrap()
            .contains("192.0.2.")
    );
    let client = east.workload("client").await.unwrap();
    assert_eq!(
        *client.resolve(imported_target("web")).await.unwrap().get(),
        []
    );
}
