//! Tests the builders' methods that remove something.

use meshpact::{ErrorKind, Source, model::policy::*};

use crate::support::{assert_error, cluster};

#[tokio::test]
async fn a_malformed_source_is_refused_and_changes_nothing() {
    let config = cluster("east").await.config();
    let db = || ServiceIntentions::new("db");
    let stored = db().deny("web").allow(Source::peer("west", "web"));
    config.write(stored).await.unwrap();
    for (source, message) in [
        (Source::from("web@west"), "Source::peer"),
        (Source::from(""), "Name"),
        (Source::peer("", "web"), "Peer"),
        (Source::peer("we st", "web"), "Peer"),
        (
            Source::peer("west", "web").partition("retail"),
            "at most one",
        ),
        (Source::from("web").namespace("a/b"), "Namespace"),
    ] {
        let removed = config.update(db(), |db| db.remove(&source)).await;
        assert_error(removed, ErrorKind::Invalid, message);
    }
    let allowed = config.update(db(), |db| db.allow(Source::peer("", "web")));
    assert_error(allowed.await, ErrorKind::Invalid, "Peer");

    config.update(db(), |db| db.remove("jobs")).await.unwrap();
    let stored = config.read::<ServiceIntentions>("db").await.unwrap();
    assert_eq!(stored.unwrap().get_intentions().len(), 2);
}

#[tokio::test]
async fn removing_the_last_source_deletes_the_entry() {
    let config = cluster("east").await.config();
    let db = || ServiceIntentions::new("db");
    for source in [
        Source::from("web"),
        Source::from("web").partition("default"),
    ] {
        config.write(db().allow("web")).await.unwrap();
        // The second removal finds no entry.
        for _ in 0..2 {
            config.update(db(), |db| db.remove(&source)).await.unwrap();
            let stored = config.read::<ServiceIntentions>("db").await.unwrap();
            assert!(stored.is_none(), "{stored:?}");
        }
    }
}

#[test]
fn a_malformed_key_is_refused_but_an_absent_one_is_not() {
    let web = || ServiceResolver::new("web");
    for (resolver, field) in [
        (web().remove_subset("V 1"), "Subsets"),
        (web().remove_failover(""), "Failover"),
        (web().remove_meta("a b"), "Meta"),
    ] {
        assert_error(resolver.build(), ErrorKind::Invalid, field);
    }
    let unchanged = web()
        .remove_subset("v1")
        .remove_failover("*")
        .remove_meta("owner");
    assert_eq!(unchanged.build().unwrap(), web().build().unwrap());
}
