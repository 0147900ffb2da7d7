//! Tests `why` against a server's registrations and health checks, and the route through which the
//! web page gets a diagnosis.

use meshpact::{Diagnosis, ErrorKind, Finding, Mesh, Source, Step, Target, model::Instance};
use serde_json::{Value, json};

use crate::{harness::*, support::*};

/// Registers `name` under the ID `id`, with a sidecar whose check `<id>-proxy` is passing.
async fn register_with_sidecar(api: &Api, name: &str, id: &str, port: u16, upstreams: &[&str]) {
    let upstream = |name| json!({"DestinationName": name, "LocalBindPort": free_port()});
    let checks = json!([
        {"CheckID": format!("{id}-proxy"), "Name": "proxy", "TTL": "1h", "Status": "passing"},
        {"Name": format!("Connect Sidecar Aliasing {id}"), "AliasService": id},
    ]);
    api.register(json!({
        "Name": name,
        "ID": id,
        "Port": port,
        "Check": {"CheckID": format!("{id}-app"), "Name": "app", "TTL": "1h", "Status": "passing"},
        "Connect": {"SidecarService": {
            "Port": free_port(),
            "Checks": checks,
            "Proxy": {"Upstreams": Value::from_iter(upstreams.iter().map(upstream))},
        }},
    }))
    .await;
    eventually(async || api.is_passing(&format!("{name}-sidecar-proxy")).await).await;
}

async fn fail_check(api: &Api, id: &str, output: &str) {
    let update = json!({"Status": "critical", "Output": output});
    api.put(&format!("agent/check/update/{id}"), update).await;
    api.wait_for_check_status(id, "critical").await;
}

/// Registers `web` and `api` with sidecars, and lets `web` call `api`.
async fn register_web_and_api(api: &Api) {
    register_with_sidecar(api, "web", "web", 1, &["api"]).await;
    register_with_sidecar(api, "api", "api", 2, &[]).await;
    api.cluster.intentions().allow("web", "api").await.unwrap();
}

fn last_step(diagnosis: &Diagnosis) -> Step {
    diagnosis.steps().last().unwrap().clone()
}

/// Waits until the diagnosis of `web` to `api` ends with the step `name` and `finding`.
async fn wait_for_last_step(mesh: &Mesh, name: &str, finding: Finding) -> Step {
    let current = async || last_step(&mesh.why("web", "api").await.unwrap());
    eventually(async || {
        let step = current().await;
        step.name == name && step.finding == finding
    })
    .await;
    current().await
}

async fn get_why(api: &Api, token: &str, source: &str, destination: &str) -> Reply {
    let path = format!("meshpact/why?source={source}&destination={destination}");
    api.request_with_token(token, "GET", &path, Value::Null)
        .await
}

#[tokio::test]
async fn a_callers_dead_sidecar_breaks_the_call() {
    let api = Api::start("east").await;
    let remote = api.remote().await;
    register_web_and_api(&api).await;
    register_with_sidecar(&api, "web", "web-2", 3, &["api"]).await;
    wait_for_last_step(&remote, "caller", Finding::Ok).await;

    fail_check(&api, "web-2-proxy", "connection refused").await;
    let step = wait_for_last_step(&remote, "caller", Finding::Unknown).await;
    assert!(step.text.contains("1 of 2 sidecars down"), "{step:?}");
    assert_eq!(
        step.remedies[0].command,
        "meshpact sidecar --sidecar-for web-2"
    );

    fail_check(&api, "web-proxy", "connection refused").await;
    let step = wait_for_last_step(&remote, "caller", Finding::Broken).await;
    assert!(step.text.contains("connection refused"), "{step:?}");
}

#[tokio::test]
async fn a_caller_that_is_unhealthy_itself_can_still_call() {
    let api = Api::start("east").await;
    register_web_and_api(&api).await;
    fail_check(&api, "web-app", "warming up").await;
    eventually(async || !api.is_passing("web-sidecar-proxy").await).await;
    for mesh in [&*api.cluster, &*api.remote().await] {
        let step = last_step(&mesh.why("web", "api").await.unwrap());
        assert_eq!((&*step.name, step.finding), ("caller", Finding::Ok));
    }
}

#[tokio::test]
async fn a_destination_without_a_port_breaks_the_call() {
    let api = Api::start("east").await;
    register_with_sidecar(&api, "api", "api", 0, &[]).await;
    let step = wait_for_last_step(&*api.remote().await, "instances", Finding::Broken).await;
    assert!(step.text.contains("has no port to forward"), "{step:?}");

    register_with_sidecar(&api, "api", "api-2", 1, &[]).await;
    let finding = async || api.cluster.why("web", "api").await.unwrap().steps()[0].finding;
    eventually(async || finding().await == Finding::Unknown).await;
}

#[tokio::test]
async fn a_dead_application_is_reported_with_its_own_check_and_output() {
    let api = Api::start("east").await;
    register_web_and_api(&api).await;
    fail_check(&api, "api-app", "disk full\u{1b}[2J").await;
    let step = wait_for_last_step(&*api.remote().await, "instances", Finding::Broken).await;
    assert!(
        step.text
            .contains(r#""api" fails the check "api-app": "disk full\u{1b}[2J""#),
        "{step:?}"
    );
}

#[tokio::test]
async fn a_missing_sidecar_may_be_due_to_acls() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    // This is what the catalog holds after the servers have refused the sidecars of an agent.
    for name in ["web", "api"] {
        api.register(json!({"Name": name, "Port": 1})).await;
    }
    let step = wait_for_last_step(&api.cluster, "instances", Finding::Broken).await;
    let permission = |name| format!("service:write on \"{name}-sidecar-proxy\"");
    assert!(step.text.contains(&permission("api")), "{step:?}");

    echo_service(&api.cluster, "api").await;
    api.cluster.intentions().allow("web", "api").await.unwrap();
    let step = wait_for_last_step(&api.cluster, "caller", Finding::Unknown).await;
    assert!(step.text.contains(&permission("web")), "{step:?}");
}

#[tokio::test]
async fn allowing_a_caller_is_advised_only_if_it_exists() {
    let api = Api::start("east").await;
    register_web_and_api(&api).await;
    let commands = async |source| {
        let diagnosis = get_why(&api, "", source, "api").await.json();
        let remedies = diagnosis["Steps"][1]["Remedies"].as_array().unwrap();
        Vec::from_iter(remedies.iter().map(|it| json_string(&it["Command"])))
    };
    assert_eq!(
        commands("wbe").await,
        ["meshpact why web api", "meshpact services list"]
    );
    let text = api.cluster.why("wbe", "api").await.unwrap().to_string();
    assert!(
        text.contains("Did you mean web?") && !text.contains("allow"),
        "{text}"
    );
    for source in ["batch", "cron"] {
        assert_eq!(commands(source).await, ["meshpact services list"]);
    }

    api.register(json!({"Name": "batch"})).await;
    assert_eq!(
        commands("batch").await,
        ["meshpact intention allow batch api"]
    );
    report_traffic(&api, "cron", "api").await;
    assert_eq!(
        commands("cron").await,
        ["meshpact intention allow cron api"]
    );
}

async fn report_traffic(api: &Api, source: &str, destination: &str) {
    let edges = json!([{
        "Observer": "source",
        "Source": {"Name": source},
        "Destination": {"Name": destination},
        "Requests": 1,
    }]);
    api.request("POST", "meshpact/traffic", edges).await.json();
}

#[tokio::test]
async fn an_edge_is_diagnosed_from_the_service_that_its_source_requested() {
    let api = Api::start("east").await;
    register_with_sidecar(&api, "web", "web", 1, &["db", "shop"]).await;
    register_with_sidecar(&api, "api", "api", 2, &[]).await;
    let redirect =
        json!({"Kind": "service-resolver", "Name": "shop", "Redirect": {"Service": "api"}});
    configure(&api.cluster, [redirect]).await;
    api.cluster.intentions().allow("web", "api").await.unwrap();
    report_traffic(&api, "web", "api").await;

    let diagnosis = get_why(&api, "", "web", "api").await.json();
    assert_eq!(diagnosis["Destination"], "shop");
    assert!(!diagnosis.to_string().contains("broken"), "{diagnosis}");
}

#[tokio::test]
async fn the_route_reveals_only_what_the_token_may_read() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    register_web_and_api(&api).await;
    register_with_sidecar(&api, "secret", "secret", 3, &[]).await;
    api.cluster.peerings().generate_token("west").await.unwrap();
    fail_check(&api, "api-app", "the output").await;
    eventually(async || !api.is_passing("api-sidecar-proxy").await).await;
    let redirect =
        json!({"Kind": "service-resolver", "Name": "api-old", "Redirect": {"Service": "secret"}});
    configure(&api.cluster, [redirect]).await;

    let web = r#"service_prefix "web" { policy = "read" }"#;
    let apis = r#"service_prefix "api" { policy = "read" }"#;
    let nodes = r#"node_prefix "" { policy = "read" }"#;
    let services = r#"service_prefix "" { policy = "read" }"#;
    let no_sidecar = r#"service "api" { policy = "read" }"#;
    let no_intentions = r#"service_prefix "api" { policy = "read"  intentions = "deny" }"#;
    for (rules, destination, missing) in [
        (&[web, nodes][..], "api", r#"service:read on "api""#),
        (&[apis, nodes], "api", r#"service:read on "web""#),
        (&[web, apis], "api", "node:read"),
        (&[web, no_sidecar, nodes], "api", "api-sidecar-proxy"),
        (&[web, no_intentions, nodes], "api", "intentions:read"),
        (&[web, apis, nodes], "api-old", "service:read"),
        (&[services, nodes], "api@west", "peering:read"),
    ] {
        let token = api.create_token_with_rules("default", rules).await;
        let reply = get_why(&api, &token, "web", destination).await;
        reply.assert_status_and_body(403, missing);
        assert!(!reply.text.contains("the output"), "{reply:?}");
    }

    let token = api
        .create_token_with_rules("default", &[web, apis, nodes])
        .await;
    get_why(&api, &token, "web", "api")
        .await
        .assert_status_and_body(200, "the output");
    // A suggestion for a mistyped name must not name a hidden service.
    let typo = r#"service_prefix "secrets" { policy = "read" }"#;
    let token = api
        .create_token_with_rules("default", &[web, typo, nodes])
        .await;
    let suggests = async |token| {
        let reply = get_why(&api, token, "secrets", "web").await;
        reply.json().to_string().contains("Did you mean secret?")
    };
    assert!(suggests(&api.admin_token).await && !suggests(&token).await);
    get_why(&api, &token, "web", "*")
        .await
        .assert_status_and_body(400, "one service");
    get_why(&api, &api.admin_token, "web", "")
        .await
        .assert_status_and_body(400, "destination");
}

#[tokio::test]
async fn the_route_diagnoses_calls_to_and_from_a_peer() {
    let east = Api::start_with_acls(cluster_builder("east")).await;
    let west = cluster("west").await;
    peer(&east.cluster, &west).await;
    echo_service(&east.cluster, "api").await;
    let token = &east.admin_token;
    for (source, destination, remedy) in [
        ("web@west", "api", "exports add api --peer west"),
        ("api", "db@west", "exports add db --peer east"),
    ] {
        get_why(&east, token, source, destination)
            .await
            .assert_status_and_body(200, remedy);
    }
    let rules = r#"service_prefix "" { policy = "read" }  node_prefix "" { policy = "read" }
        peering = "read""#;
    let token = east.create_token_with_rules("default", &[rules]).await;
    get_why(&east, &token, "api", "db@west")
        .await
        .assert_status_and_body(403, "mesh:read");
    let rules = [rules, r#"mesh = "read""#];
    let token = east.create_token_with_rules("default", &rules).await;
    get_why(&east, &token, "web@west", "api")
        .await
        .assert_status_and_body(200, "exports add api --peer west");
}

/// Serves `api` behind a link, which is the address that the catalog gives to callers.
async fn serve_behind_link(mesh: &Mesh) -> Link {
    let listener = listener(mesh, "api").await;
    mesh.catalog()
        .deregister(listener.instance())
        .await
        .unwrap();
    let link = Link::start(serve_echo(listener)).await;
    let instance = Instance::new("api", link.address()).unwrap().native();
    mesh.catalog().register(instance).await.unwrap();
    mesh.intentions().allow("web", "api").await.unwrap();
    link
}

#[tokio::test]
async fn only_a_real_call_opens_a_connection_and_finds_a_firewall() {
    let api = Api::start("east").await;
    let link = serve_behind_link(&api.cluster).await;
    let remote = api.remote().await;
    get_why(&api, "", "web", "api").await.json();
    let diagnosis = remote.why("web", "api").await.unwrap();
    assert_eq!(link.accepted(), 0);

    let step = last_step(&remote.check_call(diagnosis.clone()).await.unwrap());
    assert_eq!((&*step.name, step.finding), ("call", Finding::Ok));
    assert!(link.accepted() > 0);

    link.cut();
    let blocked = remote.check_call(diagnosis).await.unwrap();
    let text = &blocked.broken().unwrap().text;
    assert!(
        text.contains(&link.address().to_string()) && text.contains("firewall"),
        "{blocked}"
    );
}

#[tokio::test]
async fn a_real_call_finds_a_dead_application_that_has_no_check() {
    let east = cluster("east").await;
    let (_reserved, application) = closed_port();
    let _sidecar = TestSidecar::inbound(&east, "api", application).await;
    east.intentions().allow("web", "api").await.unwrap();
    let diagnosis = east.why("web", "api").await.unwrap();
    assert!(diagnosis.broken().is_none(), "{diagnosis}");
    let diagnosis = east.check_call(diagnosis).await.unwrap();
    assert_eq!(diagnosis.broken().unwrap().name, "call");
}

#[tokio::test]
async fn a_real_call_crosses_a_peering_but_cannot_start_in_a_peer() {
    let (east, west) = peered_clusters().await;
    echo_service(&east, "api").await;
    export_and_allow(&east, "api", "west").await;
    let target = Target::peer("east", "api");
    let web = workload(&west, "web").await;
    eventually(async || can_call(&web, &target).await).await;
    let call = async || {
        let diagnosis = west.why("web", &target).await.unwrap();
        last_step(&west.check_call(diagnosis).await.unwrap())
    };
    eventually(async || call().await.name == "call").await;
    assert_eq!(call().await.finding, Finding::Ok);

    // Only the call can reveal what the peer's intentions decide.
    let caller = Source::peer("west", "web");
    east.intentions().deny(&caller, "api").await.unwrap();
    let step = call().await;
    assert!(
        step.finding == Finding::Broken && step.text.contains("intentions"),
        "{step:?}"
    );

    let diagnosis = east.why(&caller, "api").await.unwrap();
    assert_error(
        east.check_call(diagnosis).await,
        ErrorKind::Invalid,
        "only the peer's cluster",
    );
}
