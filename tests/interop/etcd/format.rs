//! Checks that this version can read the records that an earlier release wrote to etcd.

use base64::{Engine, prelude::BASE64_STANDARD};
use meshpact::{
    Cluster, PeeringState, Server, Source, Target,
    parts::{Store, Transaction},
};
use serde_json::Value;

use super::members::Etcd;
use crate::{api::send_request, support::*};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd; run scripts/interop"]
async fn all_records_in_format_1_can_be_read() {
    let etcd = Etcd::start(1).await;
    let store = etcd.store().await;
    let dump = include_str!("../../data/format-1-etcd/records.json");
    let mut keys = Vec::new();
    for record in serde_json::from_str::<Vec<Value>>(dump).unwrap() {
        let key = record["key"].as_str().unwrap();
        let value = BASE64_STANDARD.decode(record["value"].as_str().unwrap());
        let relative_key = key.strip_prefix("meshpact/").unwrap().to_owned();
        store
            .commit(Transaction::default().put(relative_key, value.unwrap(), None))
            .await
            .unwrap();
        keys.push(key.to_owned());
    }
    let listed = etcd
        .etcdctl(&["get", "--prefix", "--keys-only", "meshpact/"])
        .await;
    assert!(
        keys.iter()
            .all(|key| listed.lines().any(|line| line == key)),
        "{listed}"
    );

    // Use a fresh CA, because the root in the recorded data will expire one day.
    let east = Cluster::builder("east")
        .identity(TestCa::root().authority("east"))
        .store(store)
        .start()
        .await
        .unwrap();
    assert!(
        east.intentions()
            .check(Source::peer("west", "web"), "db")
            .await
            .unwrap()
            .is_allowed()
    );
    wait_for_ports(&east, "db", &[5432]).await;
    wait_for_ports(&east, Target::peer("west", "cache"), &[6379]).await;
    assert_eq!(
        wait_for_peering_state(&east, "west", PeeringState::Failing)
            .await
            .remote_datacenter,
        "west"
    );
    assert_eq!(
        peering_status(&east, "north").await.state,
        PeeringState::Pending
    );
    assert_eq!(
        east.peerings().bundles().await.unwrap().get()[0].peer,
        "west"
    );

    let server = Server::builder(&east)
        .acl()
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    let admin = [("x-consul-token", "11111111-1111-4111-8111-111111111111")];
    let read = async |headers| {
        send_request(
            server.local_addr(),
            "GET",
            "kv/app/color?raw",
            headers,
            String::new(),
        )
        .await
    };
    read(&admin).await.assert_status_and_body(200, "red");
    read(&[])
        .await
        .assert_status_and_body(403, "Permission denied");
}
