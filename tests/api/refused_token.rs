//! Tests a workload whose ACL token is deleted. The workload can no longer learn of changes to its
//! intentions, so it must stop admitting callers.

use std::{fs, time::Instant};

use meshpact::Sidecar;
use serde_json::{Value, json};

use crate::{harness::*, support::*};

#[tokio::test]
async fn a_workload_and_a_sidecar_turn_unready_admit_nobody_and_recover_with_a_new_token() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    let identities =
        json!({"ServiceIdentities": [{"ServiceName": "db"}, {"ServiceName": "cache"}]});
    let token = api.put("acl/token", identities.clone()).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json_string(&token["SecretID"])).unwrap();
    let remote = api
        .remote_builder()
        .token_file(file.path())
        .connect()
        .await
        .unwrap();

    let db = workload(&remote, "db").await;
    serve_echo(db.listen("127.0.0.1:0").await.unwrap());
    let sidecar = json!({"Port": free_port(), "Check": {"TTL": "1h", "Status": "passing"}});
    api.register(json!({
        "Name": "cache",
        "Port": serve_plain_echo().await,
        "Connect": {"SidecarService": sidecar},
    }))
    .await;
    let cache = Sidecar::start(&remote, remote.sidecar_for("cache").await.unwrap())
        .await
        .unwrap();
    let services = [("db", db.readiness()), ("cache", cache.readiness())];
    let web = workload(&api.cluster, "web").await;
    let mut connections = Vec::new();
    for (name, readiness) in &services {
        api.cluster.intentions().allow("web", *name).await.unwrap();
        eventually(async || *readiness.get() && can_call(&web, *name).await).await;
        connections.push(web.connect(*name).await.unwrap());
    }

    let deleted_at = Instant::now();
    api.request(
        "DELETE",
        &format!("acl/token/{}", json_string(&token["AccessorID"])),
        Value::Null,
    )
    .await
    .json();
    for (_, readiness) in &services {
        wait_for_value(Ok(readiness.clone()), |is_ready| !is_ready).await;
    }
    assert!(
        deleted_at.elapsed().as_secs() < 8,
        "turning unready took as long as closing"
    );
    for ((name, _), connection) in services.iter().zip(&mut connections) {
        eventually(async || !echoes(connection).await).await;
        assert!(!can_call(&web, *name).await);
    }
    assert!(deleted_at.elapsed().as_secs() < 30);

    fs::write(&file, api.create_token("default", identities).await).unwrap();
    for (name, readiness) in &services {
        eventually(async || *readiness.get() && can_call(&web, *name).await).await;
    }
}
