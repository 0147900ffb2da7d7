//! Tests keyed publishers, batches, refusals and streams.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use futures_util::{FutureExt, StreamExt};
use meshpact::parts::{KeyedPublisher, PublishBatch, Publisher};

#[test]
fn a_change_recomputes_only_the_watches_of_its_key() {
    let ports = KeyedPublisher::<&str, u16>::default();
    ports.publish("db", 5432);
    let computations = Arc::new(AtomicUsize::new(0));
    let counter = computations.clone();
    let db = ports.watch("db").map(move |port| {
        counter.fetch_add(1, SeqCst);
        *port
    });
    let cache = ports.watch("cache");
    assert_eq!((*db.get(), *cache.get()), (5432, 0));

    ports.publish("cache", 6379);
    ports.publish("db", 5432);
    assert_eq!((*cache.get(), computations.load(SeqCst)), (6379, 1));

    ports.remove("db");
    assert_eq!((*db.get(), ports.keys()), (0, vec!["cache"]));
}

#[test]
fn staleness_and_refusals_reach_derived_watches_until_the_source_recovers() {
    let ports = KeyedPublisher::<&str, u16>::default();
    let offset = Publisher::new(1);
    let sum = ports.watch("db").combine(&offset.watch(), |a, b| a + b);
    let refused = sum.refused();
    let state = || (sum.stale_for().is_some(), *refused.get());
    assert_eq!(state(), (false, false));

    ports.mark_stale();
    assert_eq!(state(), (true, false));
    ports.mark_refused();
    offset.mark_refused();
    ports.mark_fresh();
    assert_eq!(state(), (true, true));
    PublishBatch::run(|batch| batch.publish(&offset, 1));
    assert_eq!(state(), (false, false));
    drop(ports);
    assert_eq!(state(), (true, false));
}

#[test]
fn concurrent_batches_are_never_seen_half_applied_and_lose_no_update() {
    let plain = Publisher::new(0_i32);
    let keyed = KeyedPublisher::<&str, i32>::default();
    let sums = Arc::new(Mutex::new(Vec::new()));
    let recorded = sums.clone();
    let _sum = plain.watch().combine(&keyed.watch("key"), move |a, b| {
        recorded.lock().unwrap().push(a + b);
    });
    // The two threads name the publishers in opposite orders.
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..2000 {
                PublishBatch::run(|batch| {
                    batch.update(&plain, |n| n + 1);
                    batch.update_key(&keyed, "key", |n| n - 1);
                });
            }
        });
        for _ in 0..2000 {
            PublishBatch::run(|batch| {
                batch.update_key(&keyed, "key", |n| n - 1);
                batch.update(&plain, |n| n + 1);
            });
        }
    });
    assert_eq!(*plain.watch().get(), 4000);
    assert_eq!(*keyed.watch("key").get(), -4000);
    assert_eq!(*sums.lock().unwrap(), [0; 4001]);
}

#[test]
fn a_batch_locks_and_changes_nothing_until_its_changes_have_been_collected() {
    let number = Publisher::new(0);
    PublishBatch::run(|batch| {
        batch.update(&number, |n| n * 10);
        batch.update(&number, |n| n + 1);
        PublishBatch::run(|inner| inner.publish(&number, 4));
        assert_eq!(*number.watch().get(), 4);
    });
    assert_eq!(*number.watch().get(), 41);
}

#[test]
fn a_batch_from_inside_a_derived_watch_makes_the_watch_stale_instead_of_deadlocking() {
    let keyed = Arc::new(KeyedPublisher::<u8, u8>::default());
    let publisher = Arc::downgrade(&keyed);
    let derived = keyed.watch(0).map(move |value| {
        if *value == 1 {
            publisher.upgrade().unwrap().publish(1, 1);
        }
        *value
    });
    keyed.publish(0, 1);
    assert!(derived.stale_for().is_some());
    keyed.publish(0, 2);
    assert_eq!((*derived.get(), derived.stale_for()), (2, None));
}

#[test]
fn a_stream_yields_the_current_value_and_then_the_latest_change() {
    let publisher = Publisher::new(1);
    let mut values = publisher.watch().into_stream();
    let mut next = || values.next().now_or_never().map(|value| *value.unwrap());
    assert_eq!([next(), next()], [Some(1), None]);
    publisher.publish(2);
    publisher.publish(3);
    assert_eq!([next(), next()], [Some(3), None]);
}
