//! Tests that heartbeats tell an idle link from one that has gone silent. The clock is simulated, so
//! the load on the machine does not affect the times.

use std::time::Duration;

use meshpact::Workload;

use crate::{
    api::{Api, connect_remote},
    support::*,
    tap::Tap,
};

/// Starts `db` as a client that reaches `server` through `tap`, and `web` inside the cluster. Returns
/// them in that order, once `web` can call `db`.
async fn start_db_and_web(server: &Api, tap: &Tap) -> (Workload, Workload) {
    let intentions = server.cluster.intentions();
    intentions.allow("web", "db").await.unwrap();
    let db = workload(&*connect_remote(tap.address()).await, "db").await;
    serve_echo(db.listen("127.0.0.1:0").await.unwrap());
    let web = workload(&server.cluster, "web").await;
    eventually(async || can_call(&web, "db").await).await;
    (db, web)
}

/// Advances the clock in small steps, so that no step skips a heartbeat.
async fn pass_seconds(clock: &Clock, seconds: u32) {
    for _ in 0..seconds * 10 {
        clock.advance(Duration::from_millis(100)).await;
    }
}

#[tokio::test]
async fn an_idle_feed_stays_open_and_current() {
    let server = Api::start("east").await;
    let tap = Tap::start(server.address()).await;
    let client = connect_remote(tap.address()).await;
    let services = client.catalog().services().await.unwrap();
    let accepted = tap.accepted();
    let clock = Clock::pause();
    // This is longer than either end waits for the other.
    for _ in 0..70 {
        pass_seconds(&clock, 1).await;
        assert_eq!(services.stale_for(), None);
    }
    assert_eq!(tap.accepted(), accepted);
}

#[tokio::test]
async fn a_silent_link_shows_as_stale_within_five_seconds() {
    let server = Api::start("east").await;
    let tap = Tap::start(server.address()).await;
    let (db, web) = start_db_and_web(&server, &tap).await;
    let clock = Clock::pause();
    assert_eq!(db.stale_for(), None);
    tap.link.stall();
    server.cluster.intentions().deny("web", "db").await.unwrap();
    pass_seconds(&clock, 5).await;
    // The age counts from the last message, and not from when the client noticed.
    let age = db.stale_for();
    assert!(age >= Some(Duration::from_secs(4)), "{age:?}");
    assert!(can_call(&web, "db").await);

    tap.link.forward_to(server.address());
    let recovered = eventually(async || db.stale_for().is_none());
    clock.run(Duration::from_millis(10), recovered).await;
    assert!(!can_call(&web, "db").await);
}

#[tokio::test]
async fn a_deny_arrives_although_every_open_connection_has_gone_silent() {
    let server = Api::start("east").await;
    let tap = Tap::start(server.address()).await;
    let (_db, web) = start_db_and_web(&server, &tap).await;
    let clock = Clock::pause();
    tap.silence_open_connections();
    server.cluster.intentions().deny("web", "db").await.unwrap();
    pass_seconds(&clock, 1).await;
    assert!(can_call(&web, "db").await, "the link is not silent");
    pass_seconds(&clock, 6).await;
    // The call must fail because of the deny, and not because `db` has missed its heartbeats.
    assert!(server.is_passing("db").await);
    assert!(!can_call(&web, "db").await);
}
