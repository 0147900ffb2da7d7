//! Tests that ordinary SPIFFE IDs work through a server and through an agent.

use meshpact::{ErrorKind::Denied, Target, model::IdMapping, parts::MemoryStore};
use serde_json::json;

use crate::{harness::Api, support::*};

async fn server() -> Api {
    let builder = cluster_builder("east").trust_domain("east.test");
    Api::start_with_acls(builder.id_mapping(IdMapping::kubernetes())).await
}

#[tokio::test]
async fn a_client_learns_its_own_mapping_and_its_peers_from_a_server_or_an_agent() {
    let east = server().await;
    let west = cluster_builder("west").id_mapping("/apps/{service}".parse().unwrap());
    let west = west.start().await.unwrap();
    peer(&east.cluster, &west).await;
    export_and_allow(&west, "db", "east").await;
    echo_service(&west, "db").await;
    let servers = east.remote_builder().token(&east.admin_token);
    let agent = east
        .start_agent(servers, &MemoryStore::new(), "agent")
        .await;
    let token = json!({"ServiceIdentities": [{"ServiceName": "web"}]});
    let token = east.create_token("default", token).await;
    for node in [&east, &agent] {
        let remote = node.remote_with_token(&token, "default").await;
        let web = workload(&remote, "web").await;
        assert_eq!(web.id().to_string(), "spiffe://east.test/ns/default/sa/web");
        eventually(async || can_call(&web, Target::peer("west", "db")).await).await;
        assert_error(remote.workload("db").await, Denied, "db");
    }
    let leaf = east.get_json("agent/connect/ca/leaf/web").await;
    assert_eq!(leaf["ServiceURI"], "spiffe://east.test/ns/default/sa/web");
    assert_eq!(leaf["Service"], "web");
}

#[tokio::test]
async fn a_token_gets_a_certificate_only_for_the_ordinary_id_of_its_own_service() {
    let api = server().await;
    let rules = [r#"service "web" { policy = "write" }  mesh = "write""#];
    let token = api.create_token_with_rules("default", &rules).await;
    for (path, status) in [
        ("/ns/default/sa/web", 200),
        ("/ns/default/sa/db", 403),
        ("/ns/shop/sa/web", 403),
        ("/ns/default/dc/east/svc/web", 403),
        ("/spire/server", 403),
    ] {
        let id = format!("spiffe://east.test{path}");
        let csr = params_with_uris(&[&id]).serialize_request(&rcgen::KeyPair::generate().unwrap());
        let body = json!({"URI": id, "CSR": csr.unwrap().pem().unwrap()});
        let reply = api
            .request_with_token(&token, "POST", "meshpact/sign", body)
            .await;
        assert_eq!(reply.status, status, "{path}: {}", reply.text);
    }
}

#[tokio::test]
async fn the_authorize_route_reads_an_ordinary_id_through_the_mapping() {
    let api = server().await;
    api.cluster.intentions().allow("web", "db").await.unwrap();
    for (path, is_authorized) in [
        ("/ns/default/sa/web", true),
        ("/ns/default/sa/other", false),
        ("/ns/default/dc/east/svc/web", false),
    ] {
        let body = json!({"Target": "db", "ClientCertURI": format!("spiffe://east.test{path}")});
        let reply = api.request("POST", "agent/connect/authorize", body).await;
        assert_eq!(reply.json()["Authorized"], is_authorized, "{path}");
    }
}

#[cfg(all(feature = "spiffe", unix))]
#[tokio::test]
async fn a_server_never_passes_on_a_key_from_its_workload_api() {
    use crate::support::workload_api::{FakeWorkloadApi, Svid};

    let ca = TestCa::root();
    let paths = ["/agent/server/dc/east", "/ns/default/sa/web"];
    let workload_api =
        FakeWorkloadApi::start(paths.map(|path| Svid::new(path, &ca, &[&ca])).into());
    let identity = meshpact::parts::WorkloadApi::builder(&workload_api.address)
        .connect()
        .await;
    let api =
        Api::from_builder(meshpact::Cluster::builder("east").identity(identity.unwrap())).await;
    workload(&api.cluster, "web").await;
    let reply = api.get("agent/connect/ca/leaf/web").await;
    assert!(
        reply.status != 200 && reply.text.contains("issues no certificates"),
        "{reply:?}"
    );
    let error = api.remote().await.workload("web").await.unwrap_err();
    assert!(
        error.to_string().contains("issues no certificates"),
        "{error}"
    );
}
