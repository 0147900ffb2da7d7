//! Tests that the page leads from a symptom to its cause, and does not mislead on the way.

use meshpact::PeeringState;
use serde_json::{Value, json};

use super::{HEADING, MARKUP, Shop, browser::*};
use crate::{api::Api, support::*};

/// Waits until the visible text of the first element that matches `selector` contains `fragment`.
async fn wait_for_text(browser: &Browser, selector: &str, fragment: &str) {
    let text = format!("(all({})[0]?.innerText ?? '')", json!(selector));
    let found = format!("{text}.includes({}) || {text}", json!(fragment));
    browser.until(&found, true).await;
}

/// Registers `api` with a sidecar. Their checks are `app` and `proxy`.
async fn register_api(api: &Api) {
    let check = |id| json!({"CheckID": id, "Name": id, "TTL": "1h", "Status": "passing"});
    api.register(json!({
        "Name": "api",
        "Port": 8080,
        "Check": check("app"),
        "Connect": {"SidecarService": {"Port": free_port(), "Check": check("proxy")}},
    }))
    .await;
}

/// Reports 40 requests from `web` to `destination`, of which 10 count as `problem`.
async fn report_problems(api: &Api, destination: &str, problem: &str) {
    let edges = json!([{
        "Observer": "source",
        "Source": {"Name": "web"},
        "Destination": {"Name": destination},
        "Requests": 40,
        problem: 10,
    }]);
    api.request("POST", "meshpact/traffic", edges).await.json();
}

async fn open_edge(api: &Api, destination: &str) -> Browser {
    let edge = format!("home/default/default/web*home/default/default/{destination}");
    Browser::open(api.address(), &format!("?window=1h&select={edge}")).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn a_service_with_a_dead_sidecar_is_marked_and_its_panel_shows_the_checks() {
    let api = Api::start("west").await;
    register_api(&api).await;
    let browser = Browser::open(api.address(), "").await;
    browser.until("all('.node.healthy').length", 1).await;
    browser.click(".node").await;
    wait_for_text(&browser, "#instances", ":8080").await;
    wait_for_text(&browser, "#sidecars", "passing").await;

    let failure = json!({"Status": "critical", "Output": MARKUP});
    api.put("agent/check/update/proxy", failure).await;
    browser.until("all('.node.denied').length", 1).await;
    wait_for_text(&browser, "#health", "0 of 1 sidecars healthy").await;
    wait_for_text(&browser, "#sidecars .check.denied pre", MARKUP).await;
    browser.click("#instances summary").await;
    wait_for_text(&browser, "#instances", "app").await;
    browser.screenshot("dead-sidecar").await;
    assert_eq!(browser.errors().await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn a_failing_edge_shows_its_share_its_cause_and_the_remedy() {
    let api = Api::start("west").await;
    register_api(&api).await;
    api.cluster.intentions().allow("web", "api").await.unwrap();
    report_problems(&api, "api", "Errors").await;
    let browser = open_edge(&api, "api").await;
    wait_for_text(&browser, "#share", "25% failed (10 of 40 calls)").await;
    wait_for_text(&browser, "#cause pre", "meshpact why web api --call").await;

    let failure = json!({"Status": "critical", "Output": "connection refused"});
    api.put("agent/check/update/proxy", failure).await;
    wait_for_text(&browser, "#cause", "connection refused").await;
    wait_for_text(&browser, "#cause pre", "sidecar --sidecar-for api").await;
    browser.screenshot("failing-edge").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn a_denied_edge_shows_the_rules_that_decide_it_and_the_remedy() {
    let api = Api::start("west").await;
    register_api(&api).await;
    report_problems(&api, "api", "Denials").await;
    let browser = open_edge(&api, "api").await;
    wait_for_text(&browser, "#share", "25% denied").await;
    wait_for_text(&browser, "#cause pre", "meshpact intention allow web api").await;

    let permissions = json!([
        {"Action": "deny", "HTTP": {"PathExact": "/v1/admin"}},
        {"Action": "allow", "HTTP": {
            "PathPrefix": "/v1",
            "Methods": ["GET", "PUT"],
            "Header": [{"Name": "x-role", "Exact": "ops"}],
        }},
    ]);
    let intentions = json!({
        "Kind": "service-intentions",
        "Name": "api",
        "Sources": [{"Name": "web", "Permissions": permissions}],
    });
    configure(&api.cluster, [default_protocol_entry("http"), intentions]).await;
    let rules = [
        "deny /v1/admin",
        "allow GET or PUT /v1*, header x-role exact ops",
        "deny any other request",
    ];
    browser
        .until("all('#rules li').map((it) => it.textContent)", rules)
        .await;
    browser.screenshot("denied-edge").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn an_edge_to_a_missing_service_is_not_explained_as_denied() {
    let api = Api::start("west").await;
    report_problems(&api, "ghost", "Errors").await;
    let browser = open_edge(&api, "ghost").await;
    wait_for_text(&browser, "#cause", "ghost has no instance").await;
    wait_for_text(&browser, "#intention", "No intention is checked").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn a_hung_server_is_noticed_long_before_the_request_times_out() {
    let shop = Shop::start().await;
    let link = Link::start(shop.west.address()).await;
    let browser = Browser::open(link.address(), "?window=1h").await;
    browser.until("all('#edges .edge').length", 4).await;
    let is_greyed_out = "getComputedStyle(all('#scene')[0]).filter !== 'none'";
    link.stall();
    wait_for_text(&browser, "#notice", "still waiting").await;
    assert_eq!(browser.eval(is_greyed_out).await, true);
    link.forward_to(shop.west.address());
    browser.until(is_greyed_out, false).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn a_token_that_lacks_rights_is_told_so_and_can_be_kept_or_dropped() {
    let api = Api::start_with_acls(cluster_builder("west")).await;
    register_api(&api).await;
    report_problems(&api, "api", "Errors").await;
    let rules = r#"service_prefix "" { policy = "read" }"#;
    let token = api.create_token_with_rules("default", &[rules]).await;
    let browser = Browser::open(api.address(), "?window=1h&select=home/default/default/api").await;
    let open_dialogs = "all('dialog[open]').length";
    browser.until(open_dialogs, 1).await;
    browser.press(&format!("{token}{ENTER}")).await;
    wait_for_text(&browser, "#health", "hidden from this token").await;
    wait_for_text(&browser, "#details", "lacks node:read").await;
    wait_for_text(&browser, "#cluster-list", "lacks peering:read").await;
    let text = browser.eval("document.body.textContent").await.to_string();
    assert!(!text.contains("No peers") && !text.contains("No instance"));
    browser.click(".label.failing").await;
    wait_for_text(&browser, "#cause", "lacks node:read").await;

    browser.click("#sign-in").await;
    browser.press("half a token").await;
    browser.screenshot("token-dialog").await;
    browser.click("#cancel").await;
    let state = format!(
        "[{open_dialogs}, all('.node').length, all('#token')[0].value, Object.values(sessionStorage)]"
    );
    browser.until(&state, json!([0, 2, "", [token]])).await;
    browser.click("#sign-in").await;
    browser.click("#sign-out").await;
    browser.until(&state, json!([1, 0, "", []])).await;
    browser.until(HEADING, Value::Null).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn a_peers_error_comes_with_a_time_and_goes_when_the_peer_recovers() {
    let west = Api::start("west").await;
    let east = cluster("east").await;
    let link = peer_over_link(&east, &west.cluster).await;
    echo_service(&east, "api").await;
    export_and_allow(&east, "api", "west").await;
    wait_for_imports(&west.cluster, "east", &["api"]).await;
    let browser = Browser::open(west.address(), "").await;
    link.cut();
    wait_for_text(&browser, "#cluster-list", "Last error").await;
    wait_for_text(&browser, "#cluster-list", "Last heard from").await;

    link.forward_to(east.peering_addr().unwrap());
    let peering = wait_for_peering_state(&west.cluster, "east", PeeringState::Active).await;
    assert!(peering.last_error.is_some());
    let has_error = "all('#cluster-list')[0].textContent.includes('error')";
    browser.until(has_error, false).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn a_wrong_partition_is_pointed_out() {
    let api = Api::start("west").await;
    echo_service(&api.cluster.partition("retail").unwrap(), "stock").await;
    let browser = Browser::open(api.address(), "?partition=retial").await;
    wait_for_text(&browser, "#unknown-partition:not([hidden])", "retial").await;
    let links = "all('#partitions a').map((it) => it.textContent)";
    browser.until(links, ["default", "retail"]).await;
    assert_eq!(browser.eval("all('#empty')[0].hidden").await, true);
    browser.screenshot("wrong-partition").await;
    browser.click("#partitions li:last-child a").await;
    wait_for_text(&browser, "#home", "retail").await;
    let state = "[all('.node').length, all('#unknown-partition')[0].hidden]";
    browser.until(state, json!([1, true])).await;

    browser.eval("location.search = '?partition=a+b'").await;
    wait_for_text(&browser, "#notice", "The server refuses this address").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn a_peer_shows_its_tunnel_and_then_the_lack_of_one() {
    let hub = Api::start("hub").await;
    let shop = meshpact::Cluster::builder("shop").start().await.unwrap();
    peer(&hub.cluster, &shop).await;
    echo_service(&shop, "till").await;
    export_and_allow(&shop, "till", "hub").await;
    let gateway = meshpact::Gateway::builder(&shop)
        .dial_out()
        .bind("127.0.0.1:0");
    let _gateway = gateway.await.unwrap();
    let browser = Browser::open(hub.address(), "").await;
    wait_for_text(&browser, "body", "1 tunnel").await;
    browser.click("li details:last-of-type summary").await;
    wait_for_text(&browser, "body", "mesh-gateway from 127.0.0.1").await;

    shop.shutdown(std::time::Duration::ZERO).await;
    browser
        .until("document.body.innerText.includes('1 tunnel')", false)
        .await;
    assert_eq!(browser.errors().await, [""; 0]);
}
