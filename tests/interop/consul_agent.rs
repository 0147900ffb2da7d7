//! Runs our workloads and the `meshpact` program against a real Consul agent.

use meshpact::{ErrorKind, Query, Source, Target, model::Health};
use serde_json::{Value, json};

use crate::{
    host::{Host, output_field},
    support::{
        assert_closes_promptly, assert_error, can_call, echoes, eventually, serve_echo,
        wait_for_value, with_timeout,
    },
};

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn a_workload_calls_and_is_called_by_consuls_proxy() {
    let host = Host::consul_agent().await;
    let db = host.start_app("db", "api").await;
    host.consul(&format!("services register {}", db.file)).await;
    let _proxy = host.consul_proxy("db");
    let remote = host.remote().await;
    let api = remote.workload("api").await.unwrap();
    serve_echo(api.listen("127.0.0.1:0").await.unwrap());

    // With ACLs disabled, Consul allows any connection that no intention matches.
    eventually(async || can_call(&api, "db").await).await;
    let mut connection = db.connect_upstream().await;

    host.consul("intention create -deny db api").await;
    assert_closes_promptly(&mut connection).await;
    assert!(db.try_connect_upstream().await.is_none());
    assert!(can_call(&api, "db").await);

    host.consul("intention create -deny api db").await;
    eventually(async || !can_call(&api, "db").await).await;
    host.consul("intention delete db api").await;
    db.connect_upstream().await;
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn an_exact_intention_outranks_a_wildcard() {
    let host = Host::consul_agent().await;
    host.consul("intention create -deny * *").await;
    host.consul("intention create -allow web api").await;
    let remote = host.remote().await;
    serve_echo(
        remote
            .workload("api")
            .await
            .unwrap()
            .listen("127.0.0.1:0")
            .await
            .unwrap(),
    );
    let web = remote.workload("web").await.unwrap();
    let other = remote.workload("other").await.unwrap();
    eventually(async || can_call(&web, "api").await).await;
    assert!(!can_call(&other, "api").await);

    host.consul("intention delete * *").await;
    eventually(async || can_call(&other, "api").await).await;
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn listening_registers_and_dropping_deregisters() {
    let host = Host::consul_agent().await;
    let remote = host.remote().await;
    let api = remote.workload("api").await.unwrap();
    let listener = api.listen("127.0.0.1:0").await.unwrap();
    let found = wait_for_value(
        remote.catalog().instances(Query::new("api").mesh()).await,
        |instances| {
            instances
                .iter()
                .any(|instance| instance.health() == Health::Passing)
        },
    )
    .await;
    let service = &found[0].service;
    assert_eq!(
        format!("{}:{}", service.address, service.port),
        listener.local_addr().to_string()
    );
    assert!(service.connect.native);
    assert_eq!(host.consul("catalog services").await, "api\nconsul");

    drop(listener);
    eventually(async || host.consul("catalog services").await == "consul").await;
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn with_acls_the_default_denies() {
    let host = Host::consul_agent_with_acls("deny").await;
    let mut workloads = Vec::new();
    for name in ["api", "web"] {
        // A service identity is the least privilege that Consul requires of a Connect-native
        // service.
        let create = format!("acl token create -service-identity {name}");
        let created = host.consul(&create).await;
        let file = host.write_file(name, &format!("{}\n", output_field(&created, "SecretID")));
        let remote = host
            .remote_builder()
            .token_file(file)
            .connect()
            .await
            .unwrap();
        assert_error(
            with_timeout(remote.workload("db")).await,
            ErrorKind::Denied,
            "Permission denied",
        );
        workloads.push(remote.workload(name).await.unwrap());
    }
    let [api, web] = &workloads[..] else {
        unreachable!()
    };
    serve_echo(api.listen("127.0.0.1:0").await.unwrap());

    // A completed handshake shows that `api` was discovered. So the failure below is a denial by
    // `api`, and not a failure to find it.
    eventually(async || web.connect("api").await.is_ok()).await;
    assert!(!can_call(web, "api").await);

    host.consul("intention create -allow web api").await;
    eventually(async || can_call(web, "api").await).await;
    let mut connection = web.connect("api").await.unwrap();
    assert!(echoes(&mut connection).await);
    host.consul("intention delete web api").await;
    assert_closes_promptly(&mut connection).await;
    assert!(!can_call(web, "api").await);

    // A token for a single service must still see intentions with a wildcard destination.
    host.consul("intention create -allow web *").await;
    eventually(async || can_call(web, "api").await).await;
    let mut connection = web.connect("api").await.unwrap();
    assert!(echoes(&mut connection).await);
    host.consul("intention create -replace -deny web *").await;
    assert_closes_promptly(&mut connection).await;
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn with_acls_the_default_can_allow() {
    let host = Host::consul_agent_with_acls("allow").await;
    let remote = host.remote().await;
    serve_echo(
        remote
            .workload("api")
            .await
            .unwrap()
            .listen("127.0.0.1:0")
            .await
            .unwrap(),
    );
    let web = remote.workload("web").await.unwrap();
    eventually(async || can_call(&web, "api").await).await;
    host.consul("intention create -deny * api").await;
    eventually(async || !can_call(&web, "api").await).await;
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn a_bad_or_missing_token_is_denied() {
    let host = Host::consul_agent_with_acls("deny").await;
    let file = host.write_file("token", "00000000-1111-2222-3333-444444444444");
    for (builder, message) in [
        (host.remote_builder().token_file(file), "ACL not found"),
        (host.remote_builder(), "Permission denied"),
    ] {
        let start = async { builder.connect().await?.workload("api").await };
        assert_error(with_timeout(start).await, ErrorKind::Denied, message);
    }
    let error = host
        .try_meshpact("services list --token-file token")
        .await
        .unwrap_err();
    assert!(
        error.contains("ACL not found") && !error.contains("4444"),
        "{error}"
    );
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn our_program_registers_lists_and_runs_a_sidecar() {
    let host = Host::consul_agent().await;
    let web = host.start_app("web", "db").await;
    let db = host.start_app("db", "web").await;
    assert_eq!(
        host.meshpact("services register web.hcl db.hcl").await,
        "registered web\nregistered db"
    );
    let _proxies = (host.meshpact_sidecar("web"), host.consul_proxy("db"));
    let mut outbound = web.connect_upstream().await;
    let mut inbound = db.connect_upstream().await;

    let listed: Value = serde_json::from_str(&host.meshpact("services list --json").await).unwrap();
    let row = |name, endpoints, tags: &[&str]| {
        json!({
            "Name": name, "Namespace": "default", "Instances": 1, "Healthy": 1,
            "MeshEndpoints": endpoints, "Tags": tags, "IDs": [name],
        })
    };
    assert_eq!(
        listed,
        json!([
            row("consul", 0, &[]),
            row("db", 1, &["v1"]),
            row("web", 1, &["v1"])
        ])
    );

    host.consul("intention create -deny db web").await;
    assert_closes_promptly(&mut inbound).await;
    assert!(db.try_connect_upstream().await.is_none());

    // Register `web` again with other ports. The running sidecar must move to them.
    let moved = host.start_app("web", "db").await;
    host.meshpact("services register web.hcl").await;
    moved.connect_upstream().await;
    assert!(echoes(&mut outbound).await);

    host.meshpact("services deregister web").await;
    eventually(async || host.consul("catalog services").await == "consul\ndb\ndb-sidecar-proxy")
        .await;
}

#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn our_program_writes_config_entries() {
    let host = Host::consul_agent().await;
    host.write_file(
        "api.hcl",
        "kind = \"service-defaults\"\nname = \"api\"\nprotocol = \"http\"",
    );
    host.meshpact("config write api.hcl").await;
    let read = host
        .consul("config read -kind service-defaults -name api")
        .await;
    assert_eq!(
        serde_json::from_str::<Value>(&read).unwrap()["Protocol"],
        "http"
    );
    let read = host.meshpact("config read service-defaults api").await;
    assert_eq!(
        serde_json::from_str::<Value>(&read).unwrap()["Protocol"],
        "http"
    );
    host.meshpact("config delete service-defaults api").await;
    assert_eq!(host.consul("config list -kind service-defaults").await, "");

    // This version of Consul has no `service-intentions` config entries. The write must fail,
    // rather than appear to succeed.
    let remote = host.remote().await;
    let written = remote.intentions().allow(Source::from("web"), "api").await;
    assert_error(written, ErrorKind::Unsupported, "consul intention create");
}

/// This version of Consul ignores `?peer=`, and returns its local service of the same name.
#[tokio::test]
#[ignore = "needs Consul; run scripts/interop"]
async fn a_peers_service_never_resolves_to_the_local_service_of_that_name() {
    let host = Host::consul_agent().await;
    let remote = host.remote().await;
    serve_echo(
        remote
            .workload("db")
            .await
            .unwrap()
            .listen("127.0.0.1:0")
            .await
            .unwrap(),
    );
    let web = remote.workload("web").await.unwrap();
    eventually(async || can_call(&web, "db").await).await;

    let peer_db = || Target::peer("x", "db");
    assert!(with_timeout(web.connect(peer_db())).await.is_err());
    for query in [Query::new(peer_db()), Query::new(peer_db()).mesh()] {
        assert!(
            remote
                .catalog()
                .instances(query)
                .await
                .unwrap()
                .get()
                .is_empty()
        );
    }
    assert!(
        remote
            .catalog()
            .imported_services("x")
            .await
            .unwrap()
            .get()
            .is_empty()
    );
}
