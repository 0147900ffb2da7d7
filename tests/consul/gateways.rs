//! Tests how Consul's mesh gateways are found, and what meshpact's own gateway asks of Consul.

use meshpact::{Gateway, Target};
use serde_json::json;

use crate::{
    agent::*,
    ca::Ca,
    peers::{Role, import_db, peering},
    support::*,
};

#[tokio::test]
async fn local_mode_goes_through_a_gateway_of_any_name() {
    let agent = Agent::start().await;
    let far = Ca::new("far");
    agent.set("peerings", json!([peering(&far, Role::Dialer, 1).await]));
    import_db(&agent, &far).await;
    agent.set_entry(
        json!({"Kind": "proxy-defaults", "Name": "global", "MeshGateway": {"Mode": "local"}}),
    );
    // A gateway relays the TLS session, so its caller sees the certificate of the service.
    let gateway = far.serve_echo("db").await;
    agent.set("catalog/services", json!({"edge": []}));
    agent.set(
        "health/service/edge",
        json!([health_item("mesh-gateway", "edge", gateway)]),
    );
    let web = workload(&*agent.remote().await, "web").await;

    let db = Target::peer("far", "db");
    assert!(can_call(&web, &db).await);
    let endpoints = web.resolve(&db).await.unwrap().get();
    let addresses = Vec::from_iter(endpoints.iter().map(|it| it.address().to_string()));
    assert_eq!(addresses, [gateway.to_string()]);
    assert_eq!(agent.requests("gateway-networks"), [""; 0]);
}

#[tokio::test]
async fn a_gateway_does_not_ask_for_a_kind_of_entry_that_consul_lacks() {
    let agent = Agent::start().await;
    let remote = agent.remote().await;
    let binding = Gateway::builder(&remote).bind("127.0.0.1:0");
    let gateway = with_timeout(binding).await.unwrap();
    wait_for_value(Ok(gateway.readiness()), |is_ready| *is_ready).await;

    assert_ne!(agent.requests("config/exported-services"), [""; 0]);
    assert_eq!(agent.requests("gateway-networks"), [""; 0]);
}
