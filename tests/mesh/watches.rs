//! Tests how changes propagate through watches, and when a watch reports that it is stale.

use std::time::Duration;

use meshpact::{
    Target, Watch,
    parts::{ConfigChange, ExportSet, Publisher},
};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_panic_in_a_hosts_closure_makes_only_that_watch_stale() {
    let east = cluster("east").await;
    let db = east.catalog().instances("db").await.unwrap();
    let panicking = db.map(|instances| {
        if instances.len() == 1 {
            panic!("on purpose")
        } else {
            instances.len()
        }
    });

    with_timeout(east.catalog().register(instance("db", 1)))
        .await
        .unwrap();
    assert!(*panicking.get() == 0 && panicking.stale_for().is_some());
    assert!(db.get().len() == 1 && db.stale_for().is_none());
    with_timeout(east.catalog().register(instance("db", 2)))
        .await
        .unwrap();
    assert_eq!((*panicking.get(), panicking.stale_for()), (2, None));
}

#[tokio::test]
async fn a_watch_is_stale_once_its_publisher_is_gone() {
    let publisher = Publisher::new(1);
    let watch = publisher.watch();
    drop(publisher);
    assert!(watch.stale_for().is_some() && Watch::fixed(1).stale_for().is_none());

    let east = cluster("east").await;
    let local = east.catalog().instances("db").await.unwrap();
    let imported = east
        .catalog()
        .instances(Target::peer("west", "db"))
        .await
        .unwrap();
    east.shutdown(Duration::ZERO).await;
    assert!(local.stale_for().is_some() && imported.stale_for().is_some());
}

#[test]
fn a_value_is_computed_once_and_after_all_of_its_inputs() {
    let source = Publisher::new(0);
    let one_hop = source.watch().map(|n| *n);
    let two_hops = source.watch().map(|n| *n).map(|n| *n);
    let mut seen = Vec::new();
    let history = one_hop.combine(&two_hops, move |one_hop, two_hops| {
        seen.push((*one_hop, *two_hops));
        seen.clone()
    });
    source.publish(1);
    assert_eq!(*history.get(), [(0, 0), (1, 1)]);
}

#[tokio::test]
async fn an_export_is_never_seen_without_the_deny_that_was_written_with_it() {
    let east = cluster("east").await;
    let services = json!([{"Name": "api", "Consumers": [{"Peer": "west"}]}]);
    let sources = json!([{"Name": "web", "Peer": "west", "Action": "deny"}]);
    let export = entry_from_json(
        json!({"Kind": "exported-services", "Name": "default", "Services": services}),
    );
    let deny =
        entry_from_json(json!({"Kind": "service-intentions", "Name": "api", "Sources": sources}));
    let exported = east
        .exports()
        .watch()
        .await
        .unwrap()
        .map(|set| *set != ExportSet::default());
    let denied = east
        .config()
        .get(deny.key().clone())
        .await
        .unwrap()
        .map(Option::is_some);
    let mut seen = Vec::new();
    let history = exported.combine(&denied, move |exported, denied| {
        seen.push((*exported, *denied));
        seen.clone()
    });

    east.config()
        .apply([export, deny].map(ConfigChange::put))
        .await
        .unwrap();
    assert_eq!(*history.get(), [(false, false), (true, true)]);
}

#[test]
fn a_function_that_publishes_to_its_own_source_fails_and_does_not_deadlock() {
    let source = std::sync::Arc::new(meshpact::parts::Publisher::new(0));
    let weak = std::sync::Arc::downgrade(&source);
    let doubled = source.watch().map(move |number| {
        if *number == 1 {
            weak.upgrade().unwrap().publish(100);
        }
        number * 2
    });
    source.publish(1);
    assert_eq!(
        (
            *source.watch().get(),
            *doubled.get(),
            doubled.stale_for().is_some()
        ),
        (1, 0, true)
    );
    source.publish(2);
    assert_eq!((*doubled.get(), doubled.stale_for()), (4, None));
}

#[test]
fn a_function_that_publishes_to_another_of_its_sources_changes_nothing() {
    let changed = Publisher::new(0);
    let other = std::sync::Arc::new(Publisher::new(0));
    let weak = std::sync::Arc::downgrade(&other);
    let other_copy = other.watch().map(|number| *number);
    let sum = changed.watch().combine(&other_copy, move |changed, other| {
        if *changed == 1 {
            weak.upgrade().unwrap().publish(100);
        }
        changed + other
    });
    changed.publish(1);
    assert_eq!((*other.watch().get(), *other_copy.get()), (0, 0));
    assert!(sum.stale_for().is_some());
    changed.publish(2);
    other.publish(3);
    assert_eq!((*sum.get(), sum.stale_for()), (5, None));
}

#[test]
fn a_function_may_publish_to_an_unrelated_source() {
    let source = Publisher::new(0);
    let unrelated = Publisher::new(0);
    let copy = unrelated.watch().map(|number| *number);
    let _forwarding = source.watch().map(move |number| unrelated.publish(*number));
    source.publish(1);
    assert_eq!(*copy.get(), 1);
}
