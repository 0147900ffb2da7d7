//! Tests that withdrawing access closes the affected connections, and no others.

use std::{convert::Infallible, io, time::Duration};

use axum::{Router, body::Bytes, routing::get as on_get};
use futures_util::StreamExt;
use http_body_util::BodyExt;
use meshpact::{
    Cluster, Consumer, InboundStream, Listener, OutboundStream, Source, Target, Watch, Workload,
    model::Instance,
    parts::{
        Authority, BoxFuture, CertificateRequest, ConfigChange, Identity, IssuedCertificate,
        Publisher, TrustBundle,
    },
};
use serde_json::json;
use tokio::{net::TcpListener, sync::mpsc};

use crate::support::*;

/// The two ends of one mesh connection.
struct ConnectionPair {
    outbound: OutboundStream,
    inbound: InboundStream,
}

/// Connects `caller` to `listener`. Nothing polls the returned streams, so the library has to close
/// them on its own when access is withdrawn.
async fn connect_pair(
    caller: &Workload,
    target: Target,
    listener: &mut Listener,
) -> ConnectionPair {
    let (outbound, inbound) =
        with_timeout(async { tokio::join!(caller.connect(target), listener.accept()) }).await;
    ConnectionPair {
        outbound: outbound.unwrap(),
        inbound: inbound.unwrap(),
    }
}

async fn still_works(mut pair: ConnectionPair) -> bool {
    tokio::spawn(echo(pair.inbound));
    echoes(&mut pair.outbound).await
}

#[tokio::test]
async fn a_new_deny_closes_that_callers_connections_and_names_the_rule() {
    let east = cluster("east").await;
    east.intentions().allow("*", "db").await.unwrap();
    let mut db = listener(&east, "db").await;
    let mut web = connect_pair(&workload(&east, "web").await, "db".into(), &mut db).await;
    let jobs = connect_pair(&workload(&east, "jobs").await, "db".into(), &mut db).await;

    east.intentions().deny("web", "db").await.unwrap();
    let closed = assert_closes_promptly(&mut web.outbound).await.unwrap();
    assert_eq!(closed.kind(), io::ErrorKind::ConnectionReset);
    assert_eq!(
        closed.to_string(),
        "db closed the connection abruptly; its intentions may deny the call"
    );
    let reason = assert_closes_promptly(&mut web.inbound).await.unwrap();
    assert_eq!(reason.kind(), io::ErrorKind::PermissionDenied);
    assert_eq!(
        reason.to_string(),
        "web is denied by the intention web => db (precedence 9)"
    );
    assert!(still_works(jobs).await);
}

#[tokio::test]
async fn a_new_deny_closes_pooled_http_connections() {
    for version in [http::Version::HTTP_11, http::Version::HTTP_2] {
        let east = cluster("east").await;
        east.intentions().allow("*", "db").await.unwrap();
        let db = workload(&east, "db").await;
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        east.catalog()
            .register(
                Instance::new("db", socket.local_addr().unwrap())
                    .unwrap()
                    .native(),
            )
            .await
            .unwrap();
        let (ended_sender, mut ended) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            for number in 0.. {
                let db = db.clone();
                let ended_sender = ended_sender.clone();
                let io = socket.accept().await.unwrap().0;
                tokio::spawn(async move {
                    ended_sender.send((number, db.serve_http(io, request_info_router()).await))
                });
            }
        });
        let web = workload(&east, "web").await;
        let jobs = workload(&east, "jobs").await;
        let request_status = async |caller| {
            send(
                caller,
                "db",
                http::Request::builder()
                    .version(version)
                    .body("".into())
                    .unwrap(),
            )
            .await
            .0
        };
        assert_eq!(
            (request_status(&web).await, request_status(&jobs).await),
            (200, 200)
        );

        east.intentions().deny("web", "db").await.unwrap();
        let (number, outcome) = tokio::time::timeout(Duration::from_secs(1), ended.recv())
            .await
            .unwrap()
            .unwrap();
        assert_eq!(number, 0, "web's connection");
        assert!(
            outcome
                .unwrap_err()
                .to_string()
                .contains("denied by the intention web => db")
        );
        assert_eq!(request_status(&jobs).await, 200);
        assert!(ended.is_empty());
    }
}

#[tokio::test]
async fn a_new_request_rule_ends_the_responses_that_it_denies() {
    let east = cluster("east").await;
    east.intentions().allow("web", "api").await.unwrap();
    let (tick, _) = tokio::sync::broadcast::channel::<Bytes>(4);
    let ticks = tick.clone();
    let endless = async move || {
        let next = async |mut ticks: tokio::sync::broadcast::Receiver<Bytes>| {
            Some((ticks.recv().await.ok()?, ticks))
        };
        axum::body::Body::from_stream(
            futures_util::stream::unfold(ticks.subscribe(), next).map(Ok::<_, Infallible>),
        )
    };
    http_service(&east, "api", Router::new().route("/{any}", on_get(endless))).await;
    let client = workload(&east, "web").await.http_client();
    let mut secret = client.get("api", "/secret").await.unwrap();
    let mut public = client.get("api", "/public").await.unwrap();

    let permissions = json!([{"Action": "allow", "HTTP": {"PathExact": "/public"}}]);
    let entries = [
        json!({"Kind": "service-defaults", "Name": "api", "Protocol": "http"}),
        json!({
            "Kind": "service-intentions",
            "Name": "api",
            "Sources": [{"Name": "web", "Permissions": permissions}],
        }),
    ];
    east.config()
        .apply(entries.map(entry_from_json).map(ConfigChange::put))
        .await
        .unwrap();
    tick.send("tick".into()).unwrap();
    assert!(
        tokio::time::timeout(Duration::from_secs(1), secret.frame())
            .await
            .unwrap()
            .unwrap()
            .is_err()
    );
    assert_eq!(
        with_timeout(public.frame())
            .await
            .unwrap()
            .unwrap()
            .into_data()
            .unwrap(),
        "tick"
    );
}

#[tokio::test]
async fn moving_an_allow_to_another_entry_in_one_write_closes_nothing() {
    let east = cluster("east").await;
    let allow = |destination| {
        entry_from_json(json!({
            "Kind": "service-intentions",
            "Name": destination,
            "Sources": [{"Name": "web", "Action": "allow"}],
        }))
    };
    east.config().write(allow("*")).await.unwrap();
    let open = connect_pair(
        &workload(&east, "web").await,
        "db".into(),
        &mut listener(&east, "db").await,
    )
    .await;

    for (from, to) in [("*", "db"), ("db", "*")] {
        east.config()
            .apply([
                ConfigChange::delete(allow(from).key().clone()),
                ConfigChange::put(allow(to)),
            ])
            .await
            .unwrap();
    }
    assert!(still_works(open).await);
}

#[tokio::test]
async fn an_unexport_a_deny_or_a_deleted_peering_closes_a_peers_connections() {
    type Withdrawal = fn(Cluster, Cluster) -> BoxFuture<'static, meshpact::Result<()>>;
    let withdrawals: [Withdrawal; 4] = [
        |east, _| {
            Box::pin(async move {
                east.exports()
                    .remove("db", Consumer::peer("west"))
                    .await
                    .map(drop)
            })
        },
        |east, _| {
            Box::pin(async move {
                east.intentions()
                    .deny(Source::peer("west", "web"), "db")
                    .await
            })
        },
        |east, _| Box::pin(async move { east.peerings().delete("west").await }),
        |_, west| Box::pin(async move { west.peerings().delete("east").await }),
    ];
    for withdraw in withdrawals {
        let (east, west) = peered_clusters().await;
        let north = cluster("north").await;
        peer(&east, &north).await;
        let mut db = listener(&east, "db").await;
        export_and_allow(&east, "db", "west").await;
        export_and_allow(&east, "db", "north").await;
        let mut revoked = connect_pair(
            &workload(&west, "web").await,
            Target::peer("east", "db"),
            &mut db,
        )
        .await;
        let bystander = connect_pair(
            &workload(&north, "web").await,
            Target::peer("east", "db"),
            &mut db,
        )
        .await;

        withdraw(east.clone(), west.clone()).await.unwrap();
        assert!(
            assert_closes_promptly(&mut revoked.outbound)
                .await
                .is_some()
                && assert_closes_promptly(&mut revoked.inbound).await.is_some()
        );
        assert!(still_works(bystander).await);
    }
}

/// An identity provider that signs with the authority whose root is first in `roots`.
struct RotatingIdentity {
    roots: Watch<TrustBundle>,
    authorities: [Authority; 2],
}

impl Identity for RotatingIdentity {
    fn roots(&self) -> BoxFuture<'_, meshpact::Result<Watch<TrustBundle>>> {
        Box::pin(async { Ok(self.roots.clone()) })
    }

    fn issue(
        &self,
        request: CertificateRequest,
    ) -> BoxFuture<'_, meshpact::Result<IssuedCertificate>> {
        Box::pin(async {
            let first_signs =
                self.authorities[0].roots().await?.get().roots()[0] == self.roots.get().roots()[0];
            self.authorities[usize::from(!first_signs)]
                .issue(request)
                .await
        })
    }
}

#[tokio::test]
async fn a_withdrawn_root_closes_the_connections_that_chain_to_it() {
    let clock = Clock::pause();
    let old = TestCa::root();
    let new = TestCa::root();
    let bundle = |cas: &[&TestCa]| {
        TrustBundle::from_pem(
            "west.test".parse().unwrap(),
            &cas.iter().map(|ca| &ca.chain).collect::<Vec<_>>(),
        )
        .unwrap()
    };
    let roots = Publisher::new(bundle(&[&old]));
    let identity = RotatingIdentity {
        roots: roots.watch(),
        authorities: [old.authority("west"), new.authority("west")],
    };
    let east = cluster("east").await;
    let west = cluster_builder("west")
        .identity(identity)
        .start()
        .await
        .unwrap();
    peer(&east, &west).await;
    let mut db = listener(&east, "db").await;
    let web = workload(&west, "web").await;
    export_and_allow(&east, "db", "west").await;
    let mut old_root_connection = connect_pair(&web, Target::peer("east", "db"), &mut db).await;

    roots.publish(bundle(&[&new, &old]));
    wait_for_value(east.peerings().bundles().await, |bundles| {
        bundles[0].bundle.roots().len() == 2
    })
    .await;
    // Every workload gets a new certificate within 30 s of a change of the signing root.
    for _ in 0..2 {
        let last_heartbeat = peering_status(&east, "west").await.last_heartbeat;
        clock.advance(Duration::from_secs(16)).await;
        peering_status_when(&east, "west", |peering| {
            peering.last_heartbeat != last_heartbeat
        })
        .await;
    }
    let new_root_connection = connect_pair(&web, Target::peer("east", "db"), &mut db).await;

    roots.publish(bundle(&[&new]));
    let reason = with_timeout(assert_closes_promptly(&mut old_root_connection.inbound))
        .await
        .unwrap();
    assert!(
        reason.to_string().contains("no root of west.test vouches"),
        "{reason}"
    );
    assert!(still_works(new_root_connection).await);
}
