//! Tests of how the cluster validates and stores the resources that a peer sends.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use meshpact::{
    Error, ErrorKind, PeeringState, Result, Target,
    model::Health,
    parts::{BoxFuture, Commit, MemoryStore, Outcome, Snapshot, Store, Transaction},
};

use crate::raw::*;

#[tokio::test]
async fn an_imported_service_replaces_all_its_instances_and_leaves_local_ones_alone() {
    for role in ROLES {
        let (east, mut far) = peered(role).await;
        east.catalog()
            .register(local_instance("web", 80))
            .await
            .unwrap();
        for sent in [&["a", "b"][..], &["b", "c"], &[]] {
            far.expect_ack(
                SERVICE_URL,
                "web",
                encode_service(sent.iter().map(|id| wire_instance("web", id))),
            )
            .await;
            assert_eq!(instance_ids(&east, imported_target("web")).await, sent);
            assert_eq!(
                instance_ids(&east, "web".into()).await,
                ["web-192.0.2.1-80"]
            );
        }
    }
}

#[tokio::test]
async fn the_service_list_deletes_services_that_it_omits_and_creates_none() {
    let (east, mut far) = peered(Role::Dialer).await;
    far.expect_ack(
        SERVICE_URL,
        "web-sidecar-proxy",
        encode_service([synthetic_proxy("192.0.2.1", "a", "a")]),
    )
    .await;
    // Import more services than a single store transaction can delete.
    for name in (0..300)
        .map(|number| format!("old-{number}"))
        .chain(["web".into()])
    {
        far.expect_ack(
            SERVICE_URL,
            &name,
            encode_service([wire_instance(&name, "1")]),
        )
        .await;
    }
    far.expect_ack(
        SERVICE_LIST_URL,
        "",
        encode_service_list(&["absent", "web"]),
    )
    .await;
    let names = east.catalog().imported_services("far").await.unwrap().get();
    assert_eq!(
        names.iter().map(ToString::to_string).collect::<Vec<_>>(),
        ["web@far"]
    );
    assert_eq!(
        instance_ids(&east, imported_target("web-sidecar-proxy"))
            .await
            .len(),
        1
    );
    assert_eq!(
        *wait_for_peering(&east, |_| true).await.imported_services,
        ["absent", "web"]
    );

    far.expect_ack(SERVICE_LIST_URL, "", Vec::new()).await;
    assert!(instance_ids(&east, imported_target("web")).await.is_empty());
    assert!(
        instance_ids(&east, imported_target("web-sidecar-proxy"))
            .await
            .is_empty()
    );
}

#[tokio::test]
async fn bare_and_qualified_names_reach_the_same_service() {
    let (east, mut far) = peered(Role::Acceptor).await;
    far.expect_ack(
        SERVICE_URL,
        "web",
        encode_service([wire_instance("web", "bare")]),
    )
    .await;
    far.expect_ack(
        SERVICE_URL,
        "default/default/web",
        encode_service([wire_instance("web", "qualified")]),
    )
    .await;
    far.expect_ack(
        SERVICE_URL,
        "retail/shop/web",
        encode_service([wire_instance("web", "shop")]),
    )
    .await;
    assert_eq!(
        instance_ids(&east, imported_target("web")).await,
        ["qualified"]
    );
    far.expect_ack(
        SERVICE_LIST_URL,
        "",
        encode_service_list(&["retail/shop/web"]),
    )
    .await;
    assert!(instance_ids(&east, imported_target("web")).await.is_empty());
    assert_eq!(
        instance_ids(&east, imported_target("web").namespace("shop")).await,
        ["shop"]
    );
}

#[tokio::test]
async fn maintenance_and_unknown_statuses_are_unhealthy() {
    let (east, mut far) = peered(Role::Acceptor).await;
    for status in ["maintenance", "", "fine"] {
        let mut instance = wire_instance("web", "1");
        instance.checks[0].status = status.into();
        far.expect_ack(SERVICE_URL, "web", encode_service([instance]))
            .await;
        assert_eq!(
            east.catalog()
                .instances(imported_target("web"))
                .await
                .unwrap()
                .get()[0]
                .health(),
            Health::Critical
        );
    }
}

#[tokio::test]
async fn a_malformed_instance_is_refused_with_its_field_named_and_changes_nothing() {
    type Corrupt = fn(&mut pb::Instance);
    let faults: [(&str, Corrupt); 16] = [
        ("Node", |instance| instance.node = None),
        ("Service", |instance| instance.service = None),
        ("Node.Node", |instance| {
            instance.checks.clear();
            instance.node.as_mut().unwrap().name.clear();
        }),
        ("Node.ID", |instance| {
            instance.node.as_mut().unwrap().id = "7".into()
        }),
        ("Service.ID", |instance| service_mut(instance).id.clear()),
        ("Service.ID", |instance| {
            *instance = wire_instance("web", "good")
        }),
        ("Service.Service", |instance| {
            service_mut(instance).name = "billing".into()
        }),
        ("Service.Kind", |instance| {
            service_mut(instance).kind = "mesh-gateway".into()
        }),
        ("Service.Port", |instance| {
            service_mut(instance).port = 65_536
        }),
        ("Service.Meta", |instance| {
            service_mut(instance).meta = [("consul-x".into(), String::new())].into()
        }),
        ("Service.Meta", |instance| {
            service_mut(instance).meta = [("a b".into(), String::new())].into()
        }),
        ("Service.Meta", |instance| {
            service_mut(instance).meta = [("a".into(), "x".repeat(513))].into()
        }),
        ("Service.Meta", |instance| {
            service_mut(instance).meta = (0..65).map(|n| (n.to_string(), String::new())).collect()
        }),
        ("Checks[0].CheckID", |instance| {
            instance.checks[0].id.clear()
        }),
        ("Checks[0].Node", |instance| {
            instance.checks[0].node = "other".into()
        }),
        ("Checks[0].ServiceID", |instance| {
            instance.checks[0].service_id = "other".into()
        }),
    ];
    for role in ROLES {
        let (east, mut far) = peered(role).await;
        let mut other = peer_with(&east, "other", role, &Identity::random()).await;
        other
            .expect_ack(
                SERVICE_URL,
                "web",
                encode_service([wire_instance("web", "other")]),
            )
            .await;
        far.expect_ack(
            SERVICE_URL,
            "web",
            encode_service([wire_instance("web", "old")]),
        )
        .await;
        for (field, corrupt) in faults {
            let mut bad = wire_instance("web", "bad");
            corrupt(&mut bad);
            far.expect_nack(
                SERVICE_URL,
                "web",
                encode_service([wire_instance("web", "good"), bad]),
                &format!("Nodes[1].{field}:"),
            )
            .await;
            assert_eq!(instance_ids(&east, imported_target("web")).await, ["old"]);
        }
        let mut proxy = synthetic_proxy("192.0.2.1", "a", "a");
        service_mut(&mut proxy).connect = None;
        far.expect_nack(
            SERVICE_URL,
            "web-sidecar-proxy",
            encode_service([proxy]),
            "Service.Connect.PeerMeta:",
        )
        .await;
        for name in ["", "../other/default/web", "a/b/c/web"] {
            far.expect_nack(SERVICE_URL, name, Vec::new(), "ResourceID:")
                .await;
        }
        far.expect_nack(
            SERVICE_LIST_URL,
            "",
            [encode_service_list(&["api"]), vec![10, 9]].concat(),
            "decode",
        )
        .await;
        assert_eq!(instance_ids(&east, imported_target("web")).await, ["old"]);
        assert_eq!(
            instance_ids(&east, Target::peer("other", "web")).await,
            ["other"]
        );
        other.round_trip().await;
    }
}

#[tokio::test]
async fn a_refusal_is_reported_until_the_service_is_fixed_or_unexported() {
    let (east, mut far) = peered(Role::Acceptor).await;
    for name in [
        "mended",
        "kept",
        "kept-sidecar-proxy",
        "dropped",
        "dropped-sidecar-proxy",
    ] {
        far.expect_nack(
            SERVICE_URL,
            name,
            encode_service([pb::Instance::default()]),
            "Node",
        )
        .await;
    }
    far.expect_ack(SERVICE_URL, "mended", Vec::new()).await;
    far.expect_ack(
        SERVICE_LIST_URL,
        "",
        encode_service_list(&["mended", "default/default/kept"]),
    )
    .await;
    let problems = wait_for_peering(&east, |_| true).await.problems;
    assert_eq!(
        problems.keys().collect::<Vec<_>>(),
        [r#"import "kept""#, r#"import "kept-sidecar-proxy""#]
    );
}

#[tokio::test]
async fn a_malformed_bundle_leaves_the_roots_as_they_were() {
    let (east, mut far) = peered(Role::Acceptor).await;
    let identity = Identity::random();
    far.expect_ack(BUNDLE_URL, "roots", identity.bundle()).await;
    for root_pems in [vec![], vec![identity.root.clone(), "junk".into()]] {
        let bundle = pb::TrustBundle {
            trust_domain: identity.domain.clone(),
            root_pems,
            ..Default::default()
        };
        far.expect_nack(BUNDLE_URL, "roots", bundle.encode_to_vec(), "RootPEMs")
            .await;
    }
    far.expect_nack(
        BUNDLE_URL,
        "roots",
        identity.bundle_claiming("", ""),
        "TrustDomain",
    )
    .await;
    far.expect_nack(
        BUNDLE_URL,
        "roots",
        identity.bundle_claiming(&identity.domain, "a/b"),
        "ExportedPartition",
    )
    .await;
    assert_eq!(
        east.peerings().bundles().await.unwrap().get()[0]
            .bundle
            .to_pem(),
        [identity.root]
    );
}

#[tokio::test]
async fn addresses_cannot_change_a_peerings_role() {
    let (_east, mut far) = peered(Role::Acceptor).await;
    far.expect_nack(
        ADDRESSES_URL,
        "",
        encode_addresses(&["127.0.0.1:1"]),
        "Addresses",
    )
    .await;

    let (east, mut far) = peered(Role::Dialer).await;
    let before = wait_for_peering(&east, |_| true).await.addresses;
    far.expect_nack(ADDRESSES_URL, "", Vec::new(), "Addresses")
        .await;
    far.expect_nack(
        ADDRESSES_URL,
        "",
        encode_addresses(&["127.0.0.1"]),
        "Addresses[0]",
    )
    .await;
    assert_eq!(wait_for_peering(&east, |_| true).await.addresses, before);
}

#[tokio::test]
async fn after_a_store_outage_the_stream_ends_so_that_the_peer_sends_again() {
    let down = Arc::new(AtomicBool::new(false));
    let east = builder()
        .store(FailingStore {
            inner: MemoryStore::new(),
            is_down: down.clone(),
        })
        .start()
        .await
        .unwrap();
    let mut far = peer_with(&east, "far", Role::Acceptor, &Identity::random()).await;
    down.store(true, Ordering::Relaxed);
    far.expect_ack(
        SERVICE_URL,
        "web",
        encode_service([wire_instance("web", "1")]),
    )
    .await;
    down.store(false, Ordering::Relaxed);
    assert_eq!(far.next().await, Err(Code::Unavailable));
    wait_for_state(&east, PeeringState::Failing).await;
}

/// A store whose commits fail while `is_down` is set.
struct FailingStore {
    inner: MemoryStore,
    is_down: Arc<AtomicBool>,
}

impl Store for FailingStore {
    fn is_shared(&self) -> bool {
        false
    }

    fn commit(&self, transaction: Transaction) -> BoxFuture<'_, Result<Outcome>> {
        if self.is_down.load(Ordering::Relaxed) {
            Box::pin(async { Err(Error::new(ErrorKind::Unavailable, "the store is down")) })
        } else {
            self.inner.commit(transaction)
        }
    }

    fn snapshot(&self) -> BoxFuture<'_, Result<Snapshot>> {
        self.inner.snapshot()
    }

    fn changes(&self, revision: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>> {
        self.inner.changes(revision)
    }

    fn grant_lease(&self, ttl: Duration) -> BoxFuture<'_, Result<u64>> {
        self.inner.grant_lease(ttl)
    }

    fn renew_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.inner.renew_lease(lease)
    }

    fn revoke_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.inner.revoke_lease(lease)
    }
}
