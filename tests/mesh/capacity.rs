//! Tests how listeners handle bad addresses, the connection limit and finished connections.

use std::time::Duration;

use meshpact::{Cluster, ErrorKind, Gateway, Target};
use tokio::io::AsyncReadExt;

use crate::support::*;

#[tokio::test]
async fn listening_reports_an_address_in_use_and_a_malformed_address() {
    let east = cluster("east").await;
    let db = workload(&east, "db").await;
    let taken = east.gateway_addr().unwrap();
    assert_error(
        db.listen(taken).await,
        ErrorKind::Conflict,
        &taken.to_string(),
    );
    for malformed in ["8080", "127.0.0.1", "127.0.0.1:http"] {
        assert_error(db.listen(malformed).await, ErrorKind::Invalid, "host:port");
    }
}

#[tokio::test]
async fn a_workload_and_a_gateway_each_close_connections_beyond_the_limit() {
    let east = cluster_builder("east")
        .limits(limits(|limits| limits.max_connections = 1))
        .start()
        .await
        .unwrap();
    let west = cluster("west").await;
    peer(&east, &west).await;
    for service in ["db", "cache", "queue"] {
        echo_service(&east, service).await;
        export_and_allow(&east, service, "west").await;
    }
    east.intentions().allow("web", "queue").await.unwrap();
    let local_caller = workload(&east, "web").await;
    let peer_caller = workload(&west, "web").await;
    let through_gateway = (
        &peer_caller,
        Target::peer("east", "db"),
        Target::peer("east", "cache"),
    );
    for (caller, first, second) in [
        (&local_caller, "queue".into(), "queue".into()),
        through_gateway,
    ] {
        let mut open = caller.connect(&first).await.unwrap();
        assert!(echoes(&mut open).await);
        assert!(!can_call(caller, &second).await && echoes(&mut open).await);
        drop(open);
        eventually(async || can_call(caller, &second).await).await;
    }
}

#[tokio::test]
async fn a_connection_beyond_the_limit_is_counted() {
    let east = cluster_builder("east")
        .limits(limits(|limits| limits.max_connections = 1))
        .start()
        .await
        .unwrap();
    east.intentions().allow("web", "db").await.unwrap();
    let db = workload(&east, "db").await;
    let web = workload(&east, "web").await;
    let mut listener = db.listen("127.0.0.1:0").await.unwrap();
    let _open = tokio::try_join!(web.connect("db"), listener.accept()).unwrap();
    assert_eq!(
        metric_value(db.metrics(), "meshpact_connections_shed_total"),
        0.0
    );
    let target = Target::from("db");
    tokio::select! {
        succeeded = can_call(&web, &target) => assert!(!succeeded),
        _ = listener.accept() => panic!("a second connection was accepted"),
    }
    assert_eq!(
        metric_value(db.metrics(), "meshpact_connections_shed_total"),
        1.0
    );
}

#[tokio::test]
async fn a_gateway_does_not_wait_for_a_caller_whose_service_has_closed() {
    let east = Cluster::builder("east").start().await.unwrap();
    let west = cluster("west").await;
    let gateway = Gateway::builder(&east).bind("127.0.0.1:0").await.unwrap();
    peer(&east, &west).await;
    let mut db = listener(&east, "db").await;
    let web = workload(&west, "web").await;
    export_and_allow(&east, "db", "west").await;
    let (mut lingering, served) =
        tokio::try_join!(web.connect(Target::peer("east", "db")), db.accept()).unwrap();
    drop(served);
    assert_eq!(with_timeout(lingering.read(&mut [0])).await.unwrap(), 0);

    let shutdown = gateway.shutdown(Duration::from_secs(3600));
    assert!(
        tokio::time::timeout(Duration::from_secs(20), shutdown)
            .await
            .is_ok()
    );
}
