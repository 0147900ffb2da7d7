//! Tests that a client never sees one write of several config entries half applied.

use std::sync::Arc;

use meshpact::{
    Mesh, Watch,
    model::{ConfigEntry, ConfigKey, ConfigKind, ServiceKey},
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{api::Api, harness::*, support::*};

const SERVICES: [&str; 4] = ["a", "b", "c", "d"];
const KINDS: [ConfigKind; 2] = [ConfigKind::ServiceDefaults, ConfigKind::ServiceResolver];
const WRITES: u64 = 30;

/// Returns the entries of one write. Each shows `version`, and together they need several messages.
fn entries(version: u64) -> Vec<Value> {
    let padding = (0..20).map(|key| (format!("padding{key}"), "x".repeat(400)));
    let mut meta = Value::from_iter(padding);
    meta["version"] = version.to_string().into();
    let mut entries = Vec::new();
    for name in SERVICES {
        for kind in KINDS {
            entries.push(json!({"Kind": kind.to_string(), "Name": name, "Meta": meta}));
        }
    }
    for (destination, caller) in [("db", "direct"), ("*", "wildcard")] {
        let sources = json!([{"Name": format!("{caller}-{version}"), "Action": "allow"}]);
        entries
            .push(json!({"Kind": "service-intentions", "Name": destination, "Sources": sources}));
    }
    entries
}

fn version_of(entry: &Option<ConfigEntry>) -> u64 {
    let entry = serde_json::to_value(entry).unwrap();
    entry["Meta"]["version"].as_str().unwrap().parse().unwrap()
}

/// Watches the version of each entry that [`entries`] returns.
async fn watch_versions(client: &Mesh) -> Watch<Vec<u64>> {
    let policy = client.intentions().policy("db").await.unwrap();
    let mut versions = policy.map(|policy| {
        let allowed_version = |caller| {
            let key = |version| ServiceKey::new(format!("{caller}-{version}").parse().unwrap());
            (0..=WRITES).find(|version| policy.decide(&key(*version)).is_allowed())
        };
        Vec::from(["direct", "wildcard"].map(|caller| allowed_version(caller).unwrap_or(u64::MAX)))
    });
    for name in SERVICES {
        for kind in KINDS {
            let key = ConfigKey::new(kind, name).unwrap();
            let entry = client.config().get(key).await.unwrap();
            versions = versions.combine(&entry, |versions, entry| {
                [&versions[..], &[version_of(entry)]].concat()
            });
        }
    }
    versions
}

async fn assert_writes_are_whole(server: &Api, node: &Api) {
    configure(&server.cluster, entries(0)).await;
    let client = node.remote().await;
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = seen.clone();
    let lowest = watch_versions(&client).await.map(move |versions| {
        record.lock().push(versions.clone());
        *versions.iter().min().unwrap()
    });
    for version in 1..=WRITES {
        configure(&server.cluster, entries(version)).await;
        // Wait after only some of the writes, so that the others overlap.
        if version % 3 == 0 {
            wait_for_value(Ok(lowest.clone()), |lowest| *lowest == version).await;
        }
    }
    for versions in seen.lock().iter() {
        assert!(versions.iter().all(|it| *it == versions[0]), "{versions:?}");
    }
}

#[tokio::test]
async fn a_write_of_several_entries_reaches_a_client_whole() {
    let server = Api::start("east").await;
    assert_writes_are_whole(&server, &server).await;
}

#[tokio::test]
async fn a_write_of_several_entries_passes_through_an_agent_whole() {
    let server = Api::start("east").await;
    let agent = TappedAgent::start(&server).await;
    assert_writes_are_whole(&server, &agent.api).await;
}
