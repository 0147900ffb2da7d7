//! A peer that claims what is not its own. Imported addresses are only looked at, never dialed.

use meshpact::{Cluster, TokenRequest};

use crate::raw::*;

async fn trusted_domains(east: &Cluster) -> Vec<String> {
    east.peerings()
        .bundles()
        .await
        .unwrap()
        .get()
        .iter()
        .map(|it| it.bundle.trust_domain().to_string())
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

/// Whether `entry` yields an endpoint. A sound entry goes with it, to show when the import has been compiled.
async fn yields_endpoint(
    east: &Cluster,
    far: &mut Call,
    domain: &str,
    entry: pb::Instance,
) -> bool {
    let endpoints = east
        .workload("client")
        .await
        .unwrap()
        .resolve(imported("web"))
        .await
        .unwrap();
    far.accepts(SERVICE, "web-sidecar-proxy", Vec::new()).await;
    until(endpoints.clone(), Vec::is_empty).await;
    let mut sound = stand_in("192.0.2.200", domain, domain);
    service_of(&mut sound).id = "sound".into();
    sound.checks.clear();
    far.accepts(SERVICE, "web-sidecar-proxy", service([entry, sound]))
        .await;
    until(endpoints, |all| !all.is_empty()).await.len() == 2
}

#[tokio::test]
async fn a_bundle_may_claim_neither_our_domain_nor_another_peerings() {
    for role in ROLES {
        let (east, honest, liar) = (cluster().await, Identity::random(), Identity::random());
        let mut other = peer_with(&east, "other", role, &honest).await;
        other.accepts(BUNDLE, "roots", honest.bundle()).await;
        let mut far = peer_with(&east, "far", role, &liar).await;
        let ours = own_domain(&east).await;
        for domain in [&ours, &honest.domain] {
            for spelling in [domain.clone(), domain.to_uppercase(), format!("{domain}.")] {
                for partition in ["", "default"] {
                    far.refuses(
                        BUNDLE,
                        "roots",
                        liar.bundle_claiming(&spelling, partition),
                        "TrustDomain",
                    )
                    .await;
                }
            }
        }
        far.refuses(
            BUNDLE,
            "roots",
            liar.bundle_claiming(&ours, "retail"),
            "TrustDomain",
        )
        .await;
        assert_eq!(trusted_domains(&east).await, [honest.domain]);
        far.accepts(BUNDLE, "roots", liar.bundle()).await;
    }
}

#[tokio::test]
async fn the_first_bundle_pins_domain_and_partition_but_not_roots() {
    for role in ROLES {
        let (east, first) = (cluster().await, Identity::random());
        let mut far = peer_with(&east, "far", role, &first).await;
        far.accepts(BUNDLE, "roots", first.bundle()).await;
        far.refuses(BUNDLE, "roots", Identity::random().bundle(), "new token")
            .await;
        far.refuses(
            BUNDLE,
            "roots",
            first.bundle_claiming(&first.domain, "retail"),
            "new token",
        )
        .await;
        let rotated = Identity::new(&first.domain);
        far.accepts(
            BUNDLE,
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
    let (east, first, second) = (cluster().await, Identity::random(), Identity::random());
    let dialer = Dialer::invited(&east, "far").await;
    let old = dialer.exchange().await.unwrap();
    let mut far = dialer.open(&old).await.unwrap();
    far.accepts(BUNDLE, "roots", first.bundle()).await;
    far.half_close();
    far.ending().await;

    let new = Dialer::invited(&east, "far")
        .await
        .exchange()
        .await
        .unwrap();
    let mut far = dialer.open(&old).await.unwrap();
    far.refuses(BUNDLE, "roots", second.bundle(), "new token")
        .await;
    let mut far = dialer.open(&new).await.unwrap();
    far.accepts(BUNDLE, "roots", second.bundle()).await;
    far.refuses(BUNDLE, "roots", first.bundle(), "new token")
        .await;
    assert_eq!(trusted_domains(&east).await, [second.domain]);
}

#[tokio::test]
async fn names_and_identities_outside_the_peerings_domain_yield_no_endpoint() {
    let ((east, mut far), identity) = (peered(Role::Accepts).await, Identity::random());
    far.accepts(BUNDLE, "roots", identity.bundle()).await;
    let (theirs, ours) = (&identity.domain, own_domain(&east).await);
    assert!(
        yields_endpoint(
            &east,
            &mut far,
            theirs,
            stand_in("192.0.2.1", theirs, theirs)
        )
        .await
    );
    for foreign in [
        ours.clone(),
        format!("{theirs}.{ours}"),
        format!("x{theirs}"),
        format!("{theirs}/ap/retail"),
    ] {
        for entry in [
            stand_in("192.0.2.1", &foreign, theirs),
            stand_in("192.0.2.1", theirs, &foreign),
        ] {
            assert!(
                !yields_endpoint(&east, &mut far, theirs, entry).await,
                "{foreign}"
            );
        }
    }
}

#[tokio::test]
async fn link_local_addresses_and_socket_paths_yield_no_endpoint() {
    let ((east, mut far), identity) = (peered(Role::Accepts).await, Identity::random());
    far.accepts(BUNDLE, "roots", identity.bundle()).await;
    let domain = &identity.domain;
    // They are only resolved here, and never dialed.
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
        let mut by_tag = stand_in("192.0.2.1", domain, domain);
        let wan = pb::ServiceAddress {
            address: address.into(),
            port: 443,
        };
        service_of(&mut by_tag)
            .tagged_addresses
            .insert("wan".into(), wan);
        let mut by_node = stand_in("", domain, domain);
        by_node.node.as_mut().unwrap().address = address.into();
        for entry in [stand_in(address, domain, domain), by_tag, by_node] {
            assert!(
                !yields_endpoint(&east, &mut far, domain, entry).await,
                "{address}"
            );
        }
    }
    let mut socket = stand_in("", domain, domain);
    (
        service_of(&mut socket).socket_path,
        service_of(&mut socket).port,
    ) = ("/run/web.sock".into(), 0);
    assert!(!yields_endpoint(&east, &mut far, domain, socket).await);
}

#[tokio::test]
async fn loopback_yields_an_endpoint_only_if_the_peering_runs_over_loopback() {
    let elsewhere = TokenRequest::new("far").external_address("192.0.2.1:8503");
    for (request, allowed) in [(TokenRequest::new("far"), true), (elsewhere, false)] {
        let (east, identity) = (cluster().await, Identity::random());
        let dialer = Dialer::invited(&east, request).await;
        let mut far = dialer
            .open(&dialer.exchange().await.unwrap())
            .await
            .unwrap();
        far.accepts(BUNDLE, "roots", identity.bundle()).await;
        for address in ["127.0.0.1", "::1", "::ffff:127.0.0.1"] {
            let entry = stand_in(address, &identity.domain, &identity.domain);
            assert_eq!(
                yields_endpoint(&east, &mut far, &identity.domain, entry).await,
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

    let (east, identity) = (
        builder().dns(LinkLocal).start().await.unwrap(),
        Identity::random(),
    );
    let mut far = peer_with(&east, "far", Role::Accepts, &identity).await;
    far.accepts(BUNDLE, "roots", identity.bundle()).await;
    far.accepts(
        SERVICE,
        "web-sidecar-proxy",
        service([stand_in("far.test", &identity.domain, &identity.domain)]),
    )
    .await;
    let endpoints = east
        .workload("client")
        .await
        .unwrap()
        .resolve(imported("web"))
        .await
        .unwrap();
    let refusal = until(endpoints, |all| !all.is_empty()).await[0]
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
    let _stream = far.stream().await;

    // It has a certificate for the same name under a root of its own, and may list the genuine root too.
    let impostor = Acceptor::start(&Identity::new(&first.domain)).await;
    let mut token = impostor.token();
    token["Remote"] = serde_json::json!({"Partition": "other", "Datacenter": "far-dc"});
    let refusal = east
        .peerings()
        .establish("impostor", &parse_token(&token).unwrap())
        .await;
    crate::support::refused(refusal, meshpact::ErrorKind::Untrusted, "peered as far");
    assert_eq!(impostor.connections(), 0);

    token["CA"] = serde_json::json!([first.root, impostor.identity.root]);
    soon(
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
