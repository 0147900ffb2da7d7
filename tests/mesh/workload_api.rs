//! Tests of identities from a SPIFFE Workload API. `tests/interop/spire.rs` uses a real one.

use meshpact::{
    Cluster,
    ErrorKind::{Denied, Invalid, Unavailable},
    Workload,
    parts::WorkloadApi,
};
use tonic::Code;

use crate::{
    rotation::roots,
    support::{
        workload_api::{FakeWorkloadApi, Svid},
        *,
    },
};

fn svids(services: &[&str], issuer: &TestCa, roots: &[&TestCa]) -> Vec<Svid> {
    let svid = |name| Svid::new(&format!("/ns/default/sa/{name}"), issuer, roots);
    services.iter().map(svid).collect()
}

/// Starts a cluster on `api`, in which the returned workload `web` may call the echo service `db`.
async fn start(api: &FakeWorkloadApi) -> (Cluster, Workload) {
    let identity = WorkloadApi::builder(&api.address).connect().await.unwrap();
    let builder = Cluster::builder("east").identity(identity);
    let cluster = builder.without_peering_port().start().await.unwrap();
    cluster.intentions().allow("web", "db").await.unwrap();
    echo_service(&cluster, "db").await;
    let web = workload(&cluster, "web").await;
    assert!(can_call(&web, "db").await);
    (cluster, web)
}

#[tokio::test]
async fn workloads_have_only_the_identities_that_the_api_gives_the_process() {
    let ca = TestCa::root();
    let api = FakeWorkloadApi::start(svids(&["web", "db", "batch"], &ca, &[&ca]));
    let (cluster, web) = start(&api).await;
    assert_eq!(
        web.id().to_string(),
        "spiffe://corp.example/ns/default/sa/web"
    );
    assert!(!can_call(&workload(&cluster, "batch").await, "db").await);
    assert_error(
        cluster.workload("admin").await,
        Denied,
        "only other IDs, such as spiffe://",
    );
}

#[tokio::test]
async fn pushed_certificates_and_roots_are_used_at_once() {
    let [old, new] = [TestCa::root(), TestCa::root()];
    let api = FakeWorkloadApi::start(svids(&["web", "db"], &old, &[&old]));
    let (cluster, web) = start(&api).await;
    let mut open = web.connect("db").await.unwrap();

    let next = svids(&["web", "db"], &new, &[&old, &new]);
    let both = [new.certificate(), old.certificate()];
    api.push(next.clone());
    wait_for_value(cluster.identity().roots().await, |it| it.roots() == both).await;
    assert!(can_call(&web, "db").await && echoes(&mut open).await);

    // These certificates last for centuries, so only the push can have replaced them. A call that was
    // opened after that outlives the old root.
    let mut newer = web.connect("db").await.unwrap();
    let without_old = |svid| Svid {
        bundle: new.certificate().to_vec(),
        ..svid
    };
    api.push(next.into_iter().map(without_old).collect());
    assert_closes_promptly(&mut open).await;
    assert_eq!(roots(&cluster).await.roots(), [new.certificate()]);
    assert!(echoes(&mut newer).await && can_call(&web, "db").await);
}

#[tokio::test]
async fn a_withdrawn_identity_is_not_used_until_it_is_given_back() {
    let ca = TestCa::root();
    let both = svids(&["web", "db"], &ca, &[&ca]);
    let api = FakeWorkloadApi::start(both.clone());
    let (_cluster, web) = start(&api).await;
    let withdrawals: [&dyn Fn(); 2] = [&|| api.push(both[1..].to_vec()), &|| {
        api.fail_with(Code::PermissionDenied)
    }];
    for withdraw in withdrawals {
        withdraw();
        wait_for_value(Ok(web.readiness()), |is_ready| !is_ready).await;
        assert!(!can_call(&web, "db").await);
        api.push(both.clone());
        wait_for_value(Ok(web.readiness()), |is_ready| *is_ready).await;
        eventually(async || can_call(&web, "db").await).await;
    }
}

#[tokio::test]
async fn calls_go_on_while_the_api_is_away_or_sends_nonsense() {
    let ca = TestCa::root();
    let good = svids(&["web", "db"], &ca, &[&ca]);
    let mut swapped = good.clone();
    swapped[0].key = good[1].key.clone();
    let api = FakeWorkloadApi::start(good.clone());
    let (_cluster, web) = start(&api).await;
    let faults: [&dyn Fn(); 2] = [&|| api.fail_with(Code::Unavailable), &|| {
        api.push(swapped.clone())
    }];
    for fault in faults {
        fault();
        eventually(async || web.stale_for().is_some()).await;
        assert!(*web.readiness().get() && can_call(&web, "db").await);
        api.push(good.clone());
        eventually(async || web.stale_for().is_none()).await;
    }
}

#[tokio::test]
async fn a_bad_address_or_answer_is_refused_with_its_cause() {
    let connect = async |address: &str| WorkloadApi::builder(address).connect().await;
    for address in [
        "",
        "unix://relative",
        "http://127.0.0.1:1",
        "tcp://localhost:1",
    ] {
        assert_error(connect(address).await, Invalid, "is not the address");
    }
    assert_error(connect("tcp://192.0.2.1:1").await, Invalid, "loopback");

    let ca = TestCa::root();
    let good = Svid::new("/web", &ca, &[&ca]);
    let api = FakeWorkloadApi::start(Vec::new());
    assert_error(
        connect(&format!("{}.none", api.address)).await,
        Unavailable,
        "api.sock.none",
    );
    assert_error(connect(&api.address).await, Denied, "no identity");
    for (svid, cause) in [
        (
            Svid {
                chain: b"junk".into(),
                ..good.clone()
            },
            "DER certificates",
        ),
        (
            Svid {
                chain: ca.certificate().to_vec(),
                ..good.clone()
            },
            "may sign others",
        ),
        (
            Svid {
                key: Vec::new(),
                ..good.clone()
            },
            "PKCS #8",
        ),
        (
            Svid {
                bundle: Vec::new(),
                ..good.clone()
            },
            "at least one root",
        ),
    ] {
        api.push(vec![svid]);
        assert_error(connect(&api.address).await, Invalid, cause);
    }
}
