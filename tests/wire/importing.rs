//! What becomes of the resources that a peer sends.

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
async fn a_service_replaces_all_its_instances_and_no_local_one() {
    for role in ROLES {
        let (east, mut far) = peered(role).await;
        east.catalog().register(local("web", 80)).await.unwrap();
        for sent in [&["a", "b"][..], &["b", "c"], &[]] {
            far.accepts(
                SERVICE,
                "web",
                service(sent.iter().map(|id| entry("web", id))),
            )
            .await;
            assert_eq!(ids(&east, imported("web")).await, sent);
            assert_eq!(ids(&east, "web".into()).await, ["web-192.0.2.1-80"]);
        }
    }
}

#[tokio::test]
async fn the_list_deletes_what_it_does_not_name_and_creates_nothing() {
    let (east, mut far) = peered(Role::Dials).await;
    far.accepts(
        SERVICE,
        "web-sidecar-proxy",
        service([stand_in("192.0.2.1", "a", "a")]),
    )
    .await;
    // More than one store transaction can delete.
    for name in (0..300)
        .map(|number| format!("old-{number}"))
        .chain(["web".into()])
    {
        far.accepts(SERVICE, &name, service([entry(&name, "1")]))
            .await;
    }
    far.accepts(LIST, "", list(&["absent", "web"])).await;
    let names = east.catalog().imported_services("far").await.unwrap().get();
    assert_eq!(
        names.iter().map(ToString::to_string).collect::<Vec<_>>(),
        ["web@far"]
    );
    assert_eq!(ids(&east, imported("web-sidecar-proxy")).await.len(), 1);
    assert_eq!(
        *status(&east, |_| true).await.imported_services,
        ["absent", "web"]
    );

    far.accepts(LIST, "", Vec::new()).await;
    assert!(ids(&east, imported("web")).await.is_empty());
    assert!(ids(&east, imported("web-sidecar-proxy")).await.is_empty());
}

#[tokio::test]
async fn bare_and_qualified_names_reach_the_same_service() {
    let (east, mut far) = peered(Role::Accepts).await;
    far.accepts(SERVICE, "web", service([entry("web", "bare")]))
        .await;
    far.accepts(
        SERVICE,
        "default/default/web",
        service([entry("web", "qualified")]),
    )
    .await;
    far.accepts(SERVICE, "retail/shop/web", service([entry("web", "shop")]))
        .await;
    assert_eq!(ids(&east, imported("web")).await, ["qualified"]);
    far.accepts(LIST, "", list(&["retail/shop/web"])).await;
    assert!(ids(&east, imported("web")).await.is_empty());
    assert_eq!(
        ids(&east, imported("web").namespace("shop")).await,
        ["shop"]
    );
}

#[tokio::test]
async fn maintenance_and_unknown_statuses_are_unhealthy() {
    let (east, mut far) = peered(Role::Accepts).await;
    for status in ["maintenance", "", "fine"] {
        let mut instance = entry("web", "1");
        instance.checks[0].status = status.into();
        far.accepts(SERVICE, "web", service([instance])).await;
        assert_eq!(
            east.catalog()
                .instances(imported("web"))
                .await
                .unwrap()
                .get()[0]
                .health(),
            Health::Critical
        );
    }
}

#[tokio::test]
async fn a_malformed_entry_is_refused_by_field_and_changes_nothing() {
    type Spoil = fn(&mut pb::Instance);
    let faults: [(&str, Spoil); 16] = [
        ("Node", |it| it.node = None),
        ("Service", |it| it.service = None),
        ("Node.Node", |it| {
            it.checks.clear();
            it.node.as_mut().unwrap().name.clear();
        }),
        ("Node.ID", |it| it.node.as_mut().unwrap().id = "7".into()),
        ("Service.ID", |it| service_of(it).id.clear()),
        ("Service.ID", |it| *it = entry("web", "good")),
        ("Service.Service", |it| {
            service_of(it).name = "billing".into()
        }),
        ("Service.Kind", |it| {
            service_of(it).kind = "mesh-gateway".into()
        }),
        ("Service.Port", |it| service_of(it).port = 65_536),
        ("Service.Meta", |it| {
            service_of(it).meta = [("consul-x".into(), String::new())].into()
        }),
        ("Service.Meta", |it| {
            service_of(it).meta = [("a b".into(), String::new())].into()
        }),
        ("Service.Meta", |it| {
            service_of(it).meta = [("a".into(), "x".repeat(513))].into()
        }),
        ("Service.Meta", |it| {
            service_of(it).meta = (0..65).map(|n| (n.to_string(), String::new())).collect()
        }),
        ("Checks[0].CheckID", |it| it.checks[0].id.clear()),
        ("Checks[0].Node", |it| it.checks[0].node = "other".into()),
        ("Checks[0].ServiceID", |it| {
            it.checks[0].service_id = "other".into()
        }),
    ];
    for role in ROLES {
        let (east, mut far) = peered(role).await;
        let mut other = peer_with(&east, "other", role, &Identity::random()).await;
        other
            .accepts(SERVICE, "web", service([entry("web", "other")]))
            .await;
        far.accepts(SERVICE, "web", service([entry("web", "old")]))
            .await;
        for (field, spoil) in faults {
            let mut bad = entry("web", "bad");
            spoil(&mut bad);
            far.refuses(
                SERVICE,
                "web",
                service([entry("web", "good"), bad]),
                &format!("Nodes[1].{field}:"),
            )
            .await;
            assert_eq!(ids(&east, imported("web")).await, ["old"]);
        }
        let mut proxy = stand_in("192.0.2.1", "a", "a");
        service_of(&mut proxy).connect = None;
        far.refuses(
            SERVICE,
            "web-sidecar-proxy",
            service([proxy]),
            "Service.Connect.PeerMeta:",
        )
        .await;
        for name in ["", "../other/default/web", "a/b/c/web"] {
            far.refuses(SERVICE, name, Vec::new(), "ResourceID:").await;
        }
        far.refuses(LIST, "", [list(&["api"]), vec![10, 9]].concat(), "decode")
            .await;
        assert_eq!(ids(&east, imported("web")).await, ["old"]);
        assert_eq!(ids(&east, Target::peer("other", "web")).await, ["other"]);
        other.round_trip().await;
    }
}

#[tokio::test]
async fn a_refusal_is_reported_until_the_service_is_mended_or_unexported() {
    let (east, mut far) = peered(Role::Accepts).await;
    for name in [
        "mended",
        "kept",
        "kept-sidecar-proxy",
        "dropped",
        "dropped-sidecar-proxy",
    ] {
        far.refuses(SERVICE, name, service([pb::Instance::default()]), "Node")
            .await;
    }
    far.accepts(SERVICE, "mended", Vec::new()).await;
    far.accepts(LIST, "", list(&["mended", "default/default/kept"]))
        .await;
    let problems = status(&east, |_| true).await.problems;
    assert_eq!(
        problems.keys().collect::<Vec<_>>(),
        [r#"import "kept""#, r#"import "kept-sidecar-proxy""#]
    );
}

#[tokio::test]
async fn a_malformed_bundle_leaves_the_roots_as_they_were() {
    let ((east, mut far), identity) = (peered(Role::Accepts).await, Identity::random());
    far.accepts(BUNDLE, "roots", identity.bundle()).await;
    for root_pems in [vec![], vec![identity.root.clone(), "junk".into()]] {
        let bundle = pb::TrustBundle {
            trust_domain: identity.domain.clone(),
            root_pems,
            ..Default::default()
        };
        far.refuses(BUNDLE, "roots", bundle.encode_to_vec(), "RootPEMs")
            .await;
    }
    far.refuses(
        BUNDLE,
        "roots",
        identity.bundle_claiming("", ""),
        "TrustDomain",
    )
    .await;
    far.refuses(
        BUNDLE,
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
    let (_east, mut far) = peered(Role::Accepts).await;
    far.refuses(ADDRESSES, "", addresses(&["127.0.0.1:1"]), "Addresses")
        .await;

    let (east, mut far) = peered(Role::Dials).await;
    let before = status(&east, |_| true).await.addresses;
    far.refuses(ADDRESSES, "", Vec::new(), "Addresses").await;
    far.refuses(ADDRESSES, "", addresses(&["127.0.0.1"]), "Addresses[0]")
        .await;
    assert_eq!(status(&east, |_| true).await.addresses, before);
}

#[tokio::test]
async fn after_a_store_outage_the_stream_ends_so_that_the_peer_sends_again() {
    let down = Arc::new(AtomicBool::new(false));
    let east = builder()
        .store(FailingStore(MemoryStore::new(), down.clone()))
        .start()
        .await
        .unwrap();
    let mut far = peer_with(&east, "far", Role::Accepts, &Identity::random()).await;
    down.store(true, Ordering::Relaxed);
    far.accepts(SERVICE, "web", service([entry("web", "1")]))
        .await;
    down.store(false, Ordering::Relaxed);
    assert_eq!(far.next().await, Err(Code::Unavailable));
    reaches(&east, PeeringState::Failing).await;
}

struct FailingStore(MemoryStore, Arc<AtomicBool>);

impl Store for FailingStore {
    fn is_shared(&self) -> bool {
        false
    }

    fn commit(&self, transaction: Transaction) -> BoxFuture<'_, Result<Outcome>> {
        match self.1.load(Ordering::Relaxed) {
            true => {
                Box::pin(async { Err(Error::new(ErrorKind::Unavailable, "the store is down")) })
            }
            false => self.0.commit(transaction),
        }
    }

    fn snapshot(&self) -> BoxFuture<'_, Result<Snapshot>> {
        self.0.snapshot()
    }

    fn changes(&self, revision: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>> {
        self.0.changes(revision)
    }

    fn grant_lease(&self, ttl: Duration) -> BoxFuture<'_, Result<u64>> {
        self.0.grant_lease(ttl)
    }

    fn renew_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.0.renew_lease(lease)
    }

    fn revoke_lease(&self, lease: u64) -> BoxFuture<'_, Result<()>> {
        self.0.revoke_lease(lease)
    }
}
