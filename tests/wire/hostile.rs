//! Tests of a peer that claims trust domains, identities or addresses that are not its own. The
//! tests only inspect the addresses that are imported, and never dial them.

use meshpact::{Cluster, TokenRequest};

use crate::raw::*;

async fn trusted_domains(east: &Cluster) -> Vec<String> {
    east.peerings()
        .bundles()
        .await
        .unwrap()
        .get()
        .iter()
        .map(|peer| peer.bundle.trust_domain().to_string())
        .collect()
}

async fn own_domain(east: &Cluster) -> String {
    east.identity()
        .roots()
        .await
        .unwrap()
        .get()
        .trust_domain()
        .to_string()
}

/// Returns whether importing `instance` produces an endpoint. A valid instance is sent along with
/// it, so that the first endpoint to appear shows that the import has been processed.
async fn yields_endpoint(
    east: &Cluster,
    far: &mut Call,
    domain: &str,
    instance: pb::Instance,
) -> bool {
    let endpoints = east
        .workload("client")
        .await
        .unwrap()
        .resolve(imported_target("web"))
        .await
        .unwrap();
    far.expect_ack(SERVICE_URL, "web-sidecar-proxy", Vec::new())
        .await;
    until(endpoints.clone(), Vec::is_empty).await;
    let mut valid = synthetic_proxy("192.0.2.200", domain, domain);
    service_mut(&mut valid).id = "sound".into();
    valid.checks.clear();
    far.expect_ack(
        SERVICE_URL,
        "web-sidecar-proxy",
        encode_service([instance, valid]),
    )
    .await;
    until(endpoints, |endpoints| !endpoints.is_empty())
        .await
        .len()
        == 2
}

#[tokio::test]
async fn a_bundle_may_claim_neither_our_domain_nor_another_peerings() {
    for role in ROLES {
        let east = cluster().await;
        let honest = Identity::random();
        let liar = Identity::random();
        let mut other = peer_with(&east, "other", role, &honest).await;
        other.expect_ack(BUNDLE_URL, "roots", honest.bundle()).await;
        let mut far = peer_with(&east, "far", role, &liar).await;
        let our_domain = own_domain(&east).await;
        for domain in [&our_domain, &honest.domain] {
            for spelling in [domain.clone(), domain.to_uppercase(), format!("{domain}.")] {
                for partition in ["", "default"] {
                    far.expect_nack(
                        BUNDLE_URL,
                        "roots",
                        liar.bundle_claiming(&spelling, partition),
                        "TrustDomain",
                    )
                    .await;
                }
            }
        }
        far.expect_nack(
            BUNDLE_URL,
            "roots",
            liar.bundle_claiming(&our_domain, "retail"),
            "TrustDomain",
        )
        .await;
        assert_eq!(trusted_domains(&east).await, [honest.domain]);
        far.expect_ack(BUNDLE_URL, "roots", liar.bundle()).await;
    }
}

#[tokio::test]
async fn a_peer_cannot_map_another_peers_ids_to_a_partition_of_its_own() {
    let with_mapping = |mut bundle: Vec<u8>, mapping: &str| {
        prost::encoding::string::encode(1000, &mapping.into(), &mut bundle);
        bundle
    };
    let east = cluster().await;
    let honest = Identity::random();
    let liar = Identity::random();
    let [mut other, mut far] = [
        peer_with(&east, "other", ROLES[0], &honest).await,
        peer_with(&east, "far", ROLES[0], &liar).await,
    ];
    let bundle = with_mapping(honest.bundle(), "/ns/{namespace}/sa/{service}");
    other.expect_ack(BUNDLE_URL, "roots", bundle).await;

    let claim = liar.bundle_claiming(&honest.domain, "own");
    let claim = with_mapping(claim, "/ns/shop/sa/web=own/shop/web");
    far.expect_nack(BUNDLE_URL, "roots", claim, "not this peering's to claim")
        .await;
    let malformed = with_mapping(liar.bundle(), "/{service}/{service}");
    far.expect_nack(BUNDLE_URL, "roots", malformed, "IDMapping")
        .await;
    assert_eq!(trusted_domains(&east).await, [honest.domain]);
}

#[tokio::test]
async fn the_first_bundle_pins_domain_and_partition_but_not_roots() {
    for role in ROLES {
        let east = cluster().await;
        let first = Identity::random();
        let mut far = peer_with(&east, "far", role, &first).await;
        far.expect_ack(BUNDLE_URL, "roots", first.bundle()).await;
        far.expect_nack(
            BUNDLE_URL,
            "roots",
            Identity::random().bundle(),
            "new token",
        )
        .await;
        far.expect_nack(
            BUNDLE_URL,
            "roots",
            first.bundle_claiming(&first.domain, "retail"),
            "new token",
        )
        .await;
        let rotated = Identity::new(&first.domain);
        far.expect_ack(
            BUNDLE_URL,
            "roots",
            rotated.bundle_claiming(&first.domain, "default"),
        )
        .await;
        assert_eq!(
            east.peerings().bundles().await.unwrap().get()[0]
                .bundle
                .to_pem(),
            [rotated.root]
        );
    }
}

#[tokio::test]
async fn only_the_use_of_a_new_token_lifts_the_pin_and_only_once() {
    let east = cluster().await;
    let first = Identity::random();
    let second = Identity::random();
    let dialer = Dialer::with_new_token(&east, "far").await;
    let old = dialer.exchange_secret().await.unwrap();
    let mut far = dialer.open(&old).await.unwrap();
    far.expect_ack(BUNDLE_URL, "roots", first.bundle()).await;
    far.half_close();
    far.final_status().await;

    let new = Dialer::with_new_token(&east, "far")
        .await
        .exchange_secret()
        .await
        .unwrap();
    let mut far = dialer.open(&old).await.unwrap();
    far.expect_nack(BUNDLE_URL, "roots", second.bundle(), "new token")
        .await;
    let mut far = dialer.open(&new).await.unwrap();
    far.expect_ack(BUNDLE_URL, "roots", second.bundle()).await;
    far.expect_nack(BUNDLE_URL, "roots", first.bundle(), "new token")
        .await;
    assert_eq!(trusted_domains(&east).await, [second.domain]);
}

#[tokio::test]
async fn names_and_identities_outside_the_peerings_domain_yield_no_endpoint() {
    let (east, mut far) = peered(Role::Acceptor).await;
    let identity = Identity::random();
    far.expect_ack(BUNDLE_URL, "roots", identity.bundle()).await;
    let peer_domain = &identity.domain;
    let our_domain = own_domain(&east).await;
    assert!(
        yields_endpoint(
            &east,
            &mut far,
            peer_domain,
            synthetic_proxy("192.0.2.1", peer_domain, peer_domain)
        )
        .await
    );
    for foreign in [
        our_domain.clone(),
        format!("{peer_domain}.{our_domain}"),
        format!("x{peer_domain}"),
        format!("{peer_domain}/ap/retail"),
    ] {
        for instance in [
            synthetic_proxy("192.0.2.1", &foreign, peer_domain),
            synthetic_proxy("192.0.2.1", peer_domain, &foreign),
        ] {
            assert!(
                !yields_endpoint(&east, &mut far, peer_domain, instance).await,
                "{foreign}"
            );
        }
    }
}

#[tokio::test]
async fn link_local_addresses_and_socket_paths_yield_no_endpoint() {
    let (east, mut far) = peered(Role::Acceptor).await;
    let identity = Identity::random();
    far.expect_ack(BUNDLE_URL, "roots", identity.bundle()).await;
    let domain = &identity.domain;
    // Addresses of cloud metadata services. The test only resolves them, and never dials them.
    let metadata = ["100.100.100.200", "168.63.129.16", "fd00:ec2::254"];
    for address in [
        "169.254.7.7",
        "fe80::7",
        "::ffff:169.254.7.7",
        "0.0.0.0",
        "::",
        "224.0.0.7",
    ]
    .into_iter()
    .chain(metadata)
    {
        let mut by_tag = synthetic_proxy("192.0.2.1", domain, domain);
        let wan = pb::ServiceAddress {
            address: address.into(),
            port: 443,
        };
        service_mut(&mut by_tag)
            .tagged_addresses
            .insert("wan".into(), wan);
        let mut by_node = synthetic_proxy("", domain, domain);
        by_node.node.as_mut().unwrap().address = address.into();
        for instance in [synthetic_proxy(address, domain, domain), by_tag, by_node] {
            assert!(
                !yields_endpoint(&east, &mut far, domain, instance).await,
                "{address}"
            );
        }
    }
    let mut socket = synthetic_proxy("", domain, domain);
    service_mut(&mut socket).socket_path = "/run/web.sock".into();
    service_mut(&mut socket).port = 0;
    assert!(!yields_endpoint(&east, &mut far, domain, socket).await);
}

#[tokio::test]
async fn loopback_yields_an_endpoint_only_if_the_peering_runs_over_loopback() {
    let elsewhere = TokenRequest::new("far").external_address("192.0.2.1:8503");
    for (request, allowed) in [(TokenRequest::new("far"), true), (elsewhere, false)] {
        let east = cluster().await;
        let identity = Identity::random();
        let dialer = Dialer::with_new_token(&east, request).await;
        let mut far = dialer
            .open(&dialer.exchange_secret().await.unwrap())
            .await
            .unwrap();
        far.expect_ack(BUNDLE_URL, "roots", identity.bundle()).await;
        for address in ["127.0.0.1", "::1", "::ffff:127.0.0.1"] {
            let instance = synthetic_proxy(address, &identity.domain, &identity.domain);
            assert_eq!(
                yields_endpoint(&east, &mut far, &identity.domain, instance).await,
                allowed,
                "{address}"
            );
        }
    }
}

#[tokio::test]
async fn a_host_name_is_checked_once_it_is_resolved() {
    struct LinkLocal;

    impl meshpact::parts::Dns for LinkLocal {
        fn look_up(
            &self,
            _: String,
        ) -> meshpact::parts::BoxFuture<'_, meshpact::Result<Vec<std::net::IpAddr>>> {
            Box::pin(async { Ok(vec![[169, 254, 7, 7].into()]) })
        }
    }

    let east = builder().dns(LinkLocal).start().await.unwrap();
    let identity = Identity::random();
    let mut far = peer_with(&east, "far", Role::Acceptor, &identity).await;
    far.expect_ack(BUNDLE_URL, "roots", identity.bundle()).await;
    far.expect_ack(
        SERVICE_URL,
        "web-sidecar-proxy",
        encode_service([synthetic_proxy(
            "far.test",
            &identity.domain,
            &identity.domain,
        )]),
    )
    .await;
    let endpoints = east
        .workload("client")
        .await
        .unwrap()
        .resolve(imported_target("web"))
        .await
        .unwrap();
    let refusal = until(endpoints, |endpoints| !endpoints.is_empty()).await[0]
        .socket_addrs()
        .await
        .unwrap_err();
    assert!(refusal.to_string().contains("special-purpose"), "{refusal}");
}

#[tokio::test]
async fn a_second_token_cannot_take_the_server_name_of_the_first() {
    let east = cluster().await;
    let first = Identity::random();
    let mut far = Acceptor::start(&first).await;
    far.establish(&east, "far", &far.token()).await;
    let _stream = far.accept_stream().await;

    // The impostor has a certificate for the same server name, signed by its own root.
    let impostor = Acceptor::start(&Identity::new(&first.domain)).await;
    let mut token = impostor.token();
    token["Remote"] = serde_json::json!({"Partition": "other", "Datacenter": "far-dc"});
    let refusal = east
        .peerings()
        .establish("impostor", &parse_token(&token).unwrap())
        .await;
    crate::support::assert_error(refusal, meshpact::ErrorKind::Untrusted, "peered as far");
    assert_eq!(impostor.connections(), 0);

    // Listing the genuine root beside its own does not help the impostor.
    token["CA"] = serde_json::json!([first.root, impostor.identity.root]);
    with_timeout(
        east.peerings()
            .establish("impostor", &parse_token(&token).unwrap()),
    )
    .await
    .unwrap_err();
    assert!(
        east.peerings()
            .get("impostor")
            .await
            .unwrap()
            .get()
            .is_none()
    );
}
