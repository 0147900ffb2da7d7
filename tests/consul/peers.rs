//! Tests calls to and from peers, whose trust bundles come from Consul's list of peerings.

use std::net::SocketAddr;

use meshpact::{Remote, Target};
use serde_json::{Value, json};

use crate::{agent::*, ca::Ca, support::*};

/// The role of the agent's cluster in a peering.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    Acceptor,
    Dialer,
}

/// Returns Consul's record of an active peering with the cluster of `peer`, named after its
/// datacenter. Only a dialer's record has the server name, which came with the token.
pub async fn peering(peer: &Ca, role: Role, create_index: u64) -> Value {
    let mut record = json!({
        "Name": peer.datacenter,
        "State": "ACTIVE",
        "PeerCAPems": [peer.root_pem().await],
        "Remote": {"Partition": "", "Datacenter": peer.datacenter},
        "CreateIndex": create_index,
    });
    if let Role::Dialer = role {
        record["PeerServerName"] =
            format!("server.{}.peering.{}", peer.datacenter, peer.domain).into();
    }
    record
}

/// Starts the echo service `db` in the cluster of `peer`, and lists it as imported.
pub async fn import_db(agent: &Agent, peer: &Ca) {
    let name = &peer.datacenter;
    let mut item = sidecar_item("db", peer.serve_echo("db").await);
    item["Service"]["PeerName"] = json!(name);
    item["Service"]["Connect"]["PeerMeta"] = json!({
        "SNI": [format!("db.default.default.dc1.external.{}", peer.domain)],
        "SpiffeID": [peer.spiffe_id("db")],
        "Protocol": "tcp",
    });
    agent.set(&format!("health/connect/db?peer={name}"), json!([item]));
}

/// Exports `service`, and nothing else, to `peers`.
fn export(agent: &Agent, service: &str, peers: &[&str]) {
    let consumers = Vec::from_iter(peers.iter().map(|peer| json!({"Peer": peer})));
    let services = json!([{"Name": service, "Consumers": consumers}]);
    agent.set_entry(json!({"Kind": "exported-services", "Name": "default", "Services": services}));
}

/// Starts the echo service `api` on the agent, and exports it to `peers`.
async fn exported_api(agent: &Agent, remote: &Remote, peers: &[&str]) -> SocketAddr {
    export(agent, "api", peers);
    echo_service(remote, "api").await
}

/// Returns the name and the trust domain of each trusted peer.
async fn trusted_peers(remote: &Remote) -> Vec<String> {
    let bundles = remote.peerings().bundles().await.unwrap().get();
    let names = bundles
        .iter()
        .map(|it| format!("{} {}", it.peer, it.bundle.trust_domain()));
    names.collect()
}

#[tokio::test]
async fn calls_pass_both_ways_in_either_role() {
    for role in [Role::Acceptor, Role::Dialer] {
        let agent = Agent::start().await;
        let far = Ca::new("far");
        agent.set("peerings", json!([peering(&far, role, 1).await]));
        import_db(&agent, &far).await;
        let remote = agent.remote().await;
        let api = exported_api(&agent, &remote, &["far"]).await;

        assert_eq!(trusted_peers(&remote).await, ["far far.consul"], "{role:?}");
        let web = workload(&remote, "web").await;
        assert!(can_call(&web, Target::peer("far", "db")).await, "{role:?}");
        assert!(far.call("web", api).await.is_some(), "{role:?}");
    }
}

#[tokio::test]
async fn a_peers_new_root_replaces_its_old_one() {
    let agent = Agent::start().await;
    let old = Ca::new("far");
    let new = Ca::new("far");
    agent.set("peerings", json!([peering(&old, Role::Acceptor, 1).await]));
    let remote = agent.remote().await;
    let api = exported_api(&agent, &remote, &["far"]).await;
    assert!(new.call("web", api).await.is_none());

    agent.set("peerings", json!([peering(&new, Role::Acceptor, 1).await]));
    eventually(async || new.call("web", api).await.is_some()).await;
    assert!(old.call("web", api).await.is_none());
}

#[tokio::test]
async fn a_peering_that_has_ended_is_not_trusted_although_its_roots_remain() {
    for (field, value) in [
        ("State", "TERMINATED"),
        ("State", "DELETING"),
        ("DeletedAt", "2024-01-02T03:04:05Z"),
    ] {
        let agent = Agent::start().await;
        let far = Ca::new("far");
        let mut record = peering(&far, Role::Dialer, 1).await;
        agent.set("peerings", json!([record]));
        let remote = agent.remote().await;
        let api = exported_api(&agent, &remote, &["far"]).await;
        let mut connection = far.call("web", api).await.unwrap();

        record[field] = value.into();
        agent.set("peerings", json!([record]));
        assert_closes_promptly(&mut connection).await;
        assert!(far.call("web", api).await.is_none(), "{field}: {value}");
    }
}

#[tokio::test]
async fn a_withdrawn_export_closes_the_peers_connections() {
    let agent = Agent::start().await;
    let far = Ca::new("far");
    agent.set("peerings", json!([peering(&far, Role::Dialer, 1).await]));
    let remote = agent.remote().await;
    let api = exported_api(&agent, &remote, &["far"]).await;
    let mut connection = far.call("web", api).await.unwrap();

    export(&agent, "other", &["far"]);
    assert_closes_promptly(&mut connection).await;
    assert!(far.call("web", api).await.is_none());
}

#[tokio::test]
async fn a_peer_cannot_claim_the_local_trust_domain() {
    for role in [Role::Acceptor, Role::Dialer] {
        let agent = Agent::start().await;
        let impostor = Ca::with_domain("dc1", &agent.ca.domain);
        let mut record = peering(&impostor, role, 1).await;
        record["Name"] = "impostor".into();
        agent.set("peerings", json!([record]));
        let remote = agent.remote().await;
        let api = exported_api(&agent, &remote, &["impostor"]).await;

        assert_eq!(trusted_peers(&remote).await, [""; 0], "{role:?}");
        assert!(impostor.call("web", api).await.is_none(), "{role:?}");
        assert!(agent.ca.call("web", api).await.is_some(), "{role:?}");
    }
}

#[tokio::test]
async fn a_peer_cannot_claim_the_trust_domain_of_another_peer() {
    // The impostor's peering has the index 2. A domain from a token outranks an older peering.
    for (role, create_index) in [(Role::Acceptor, 1), (Role::Dialer, 3)] {
        let agent = Agent::start().await;
        let far = Ca::new("far");
        let impostor = Ca::with_domain("impostor", &far.domain);
        let records = [
            peering(&impostor, Role::Acceptor, 2).await,
            peering(&far, role, create_index).await,
        ];
        agent.set("peerings", json!(records));
        let remote = agent.remote().await;
        let api = exported_api(&agent, &remote, &["far", "impostor"]).await;

        assert_eq!(trusted_peers(&remote).await, ["far far.consul"], "{role:?}");
        assert!(impostor.call("web", api).await.is_none(), "{role:?}");
        assert!(far.call("web", api).await.is_some(), "{role:?}");
    }
}

#[tokio::test]
async fn an_older_peer_cannot_take_over_a_trust_domain_that_is_in_use() {
    let agent = Agent::start().await;
    let far = Ca::new("far");
    let far_record = peering(&far, Role::Acceptor, 2).await;
    let older_record = peering(&Ca::new("older"), Role::Acceptor, 1).await;
    agent.set("peerings", json!([far_record, older_record]));
    let remote = agent.remote().await;
    let bundles = remote.peerings().bundles().await;
    assert_eq!(bundles.as_ref().unwrap().get().len(), 2);

    let impostor = Ca::with_domain("older", &far.domain);
    let older_record = peering(&impostor, Role::Acceptor, 1).await;
    agent.set("peerings", json!([far_record, older_record]));
    let remaining = wait_for_value(bundles, |bundles| bundles.len() < 2).await;
    let names = Vec::from_iter(remaining.iter().map(|it| it.peer.as_str()));
    assert_eq!(names, ["far"]);
}

#[tokio::test]
async fn a_service_without_instances_fails_over_to_a_peer() {
    let agent = Agent::start().await;
    let far = Ca::new("far");
    agent.set("peerings", json!([peering(&far, Role::Dialer, 1).await]));
    import_db(&agent, &far).await;
    let failover = json!({"*": {"Targets": [{"Peer": "far"}]}});
    agent.set_entry(json!({"Kind": "service-resolver", "Name": "db", "Failover": failover}));
    let web = workload(&*agent.remote().await, "web").await;

    let stream = with_timeout(web.connect("db")).await.unwrap();
    assert_eq!(stream.server_id().to_string(), far.spiffe_id("db"));
}
