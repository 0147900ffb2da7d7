//! Tests the web UI in a real browser. `browser` drives Chromium. `causes` covers the explanations
//! of problems, `navigation` covers links and small screens, and `pictures` takes screenshots of
//! larger graphs.

mod browser;
mod causes;
mod navigation;
mod pictures;

use meshpact::{Cluster, Consumer, Source, Target, Workload};
use serde_json::{Value, json};

use self::browser::*;
use crate::{api::Api, support::*};

/// A service name that would run a script if the page treated it as HTML.
const MARKUP: &str = "<img src=x onerror=alert(1)><b>&amp;";
// JavaScript expressions for the layout, the pan and zoom, and the title of the details panel.
const POSITIONS: &str =
    "all('.node:not(.unplaced), .box').map((it) => it.getAttribute('transform')).join()";
const VIEW: &str = "all('#scene')[0].getAttribute('transform')";
const HEADING: &str = "all('#panel:not([hidden]) h2')[0]?.textContent ?? null";

/// Two peered clusters with some recorded traffic. The page under test is served by `west`.
struct Shop {
    west: Api,
    east: Cluster,
    link: Link,
    web: Workload,
}

fn namespaced(namespace: &str, name: &str) -> Target {
    Target::from(name).namespace(namespace)
}

impl Shop {
    /// Sets up the traffic: `shop/web` calls `shop/api`, `data/db` and east's `api`, and east's
    /// `bot` is denied.
    async fn start() -> Self {
        let west = Api::start("west").await;
        let east = cluster("east").await;
        let link = peer_over_link(&east, &west.cluster).await;
        let local = &west.cluster;
        for (cluster, service) in [
            (local, namespaced("shop", "api")),
            (local, namespaced("data", "db")),
            (&east, "api".into()),
        ] {
            configure(cluster, [default_protocol_entry("http")]).await;
            let listener = cluster
                .workload(&service)
                .await
                .unwrap()
                .listen("127.0.0.1:0")
                .await
                .unwrap();
            tokio::spawn(listener.serve_http(error_status_router()));
            local
                .intentions()
                .allow(Source::from("web").namespace("shop"), service)
                .await
                .unwrap();
        }
        east.catalog().register(instance(MARKUP, 1)).await.unwrap();
        east.exports()
            .add("*", Consumer::peer("west"))
            .await
            .unwrap();
        east.intentions()
            .allow(Source::peer("west", "web").namespace("shop"), "api")
            .await
            .unwrap();
        local
            .exports()
            .add(namespaced("shop", "api"), Consumer::peer("east"))
            .await
            .unwrap();
        let web = local.workload(namespaced("shop", "web")).await.unwrap();
        get_repeatedly(&web, namespaced("shop", "api"), ("/", 200), 17).await;
        get_repeatedly(&web, namespaced("data", "db"), ("/", 200), 8).await;
        get_repeatedly(&web, namespaced("data", "db"), ("/broken", 500), 3).await;
        get_repeatedly(&web, Target::peer("east", "api"), ("/", 200), 5).await;
        get_repeatedly(
            &workload(&east, "bot").await,
            Target::peer("west", "api").namespace("shop"),
            ("/", 403),
            2,
        )
        .await;
        eventually(async || {
            west.get_json("meshpact/graph").await["Edges"]
                .as_array()
                .unwrap()
                .len()
                == 4
        })
        .await;
        Self {
            west,
            east,
            link,
            web,
        }
    }

    async fn open_page(&self) -> Browser {
        let browser = Browser::open(self.west.address(), "?window=1h").await;
        browser.until("all('#edges .edge').length", 4).await;
        browser
    }
}

/// Waits until the row `title` of the details panel holds `cells`.
async fn wait_for_row(browser: &Browser, title: &str, cells: &[&str]) {
    let row = format!("all('#panel tr').find((row) => row.cells[0].textContent === '{title}')");
    browser
        .until(
            &format!("[...{row}?.cells ?? []].slice(1).map((cell) => cell.textContent)"),
            cells,
        )
        .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn grouping_toggles_work_and_the_panel_shows_request_counts() {
    let shop = Shop::start().await;
    let browser = shop.open_page().await;
    let boxes = "[all('.box.cluster').length, all('.box.namespace').length]";
    browser.until(boxes, [2, 0]).await;
    for (toggle, counts) in [
        ("#clusters", [0, 0]),
        ("#namespaces", [0, 3]),
        ("#clusters", [2, 3]),
    ] {
        browser.click(toggle).await;
        browser.until(boxes, counts).await;
    }
    // The cells of a row count inbound, outbound and internal traffic, in that order.
    let selections = [
        (
            "home",
            "★ west",
            &[
                ("Requests", &["2", "5", "28"][..]),
                ("Errors", &["0", "0", "3"]),
                ("Denied", &["2", "0", "0"]),
            ][..],
        ),
        (
            "home/default/shop",
            "shop",
            &[
                ("Requests", &["2", "16", "17"]),
                ("Errors", &["0", "3", "0"]),
            ],
        ),
        (
            "peer:east",
            "east",
            &[("Requests", &["5", "2"]), ("Denied", &["0", "2"])],
        ),
        (
            "home/default/data/db",
            "db",
            &[("Requests", &["11", "0"]), ("Errors", &["3", "0"])],
        ),
        (
            "peer:east/default/default/bot*home/default/shop/api",
            "bot → api",
            &[("Denied", &["2"])],
        ),
    ];
    for (id, heading, rows) in selections {
        browser
            .click(&format!("#canvas [data-select='{id}'] > text"))
            .await;
        browser.until(HEADING, heading).await;
        for (title, cells) in rows {
            wait_for_row(&browser, title, cells).await;
        }
    }
    browser
        .until(
            "all('#intention')[0].textContent",
            "Denied by the default policy.",
        )
        .await;
    let remedy = "meshpact intention allow bot@east shop/api";
    browser
        .until("all('#cause pre').map((it) => it.textContent)", [remedy])
        .await;
    let edge_styles =
        "all('#edges .line').map(getComputedStyle).map((it) => it.strokeDasharray + it.markerEnd)";
    browser
        .until(&format!("new Set({edge_styles}).size"), 3)
        .await;
    let home_labels =
        "[document.title, all('#home')[0].textContent, all('#cluster-list button')[0].textContent]";
    browser
        .until(home_labels, ["★ west – meshpact", "★ west", "★ westhome"])
        .await;
    assert_eq!(browser.errors().await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn a_peers_markup_is_escaped_and_no_external_resource_is_loaded() {
    let shop = Shop::start().await;
    let browser = shop.open_page().await;
    browser
        .until(
            "all('.node title').filter((it) => it.textContent.startsWith('<img')).length",
            1,
        )
        .await;
    browser.press(&format!("/<img{ENTER}")).await;
    browser.until(HEADING, MARKUP).await;
    browser
        .until(
            &format!("all('#cluster-list details li').some((it) => it.textContent === '{MARKUP}')"),
            true,
        )
        .await;
    assert_eq!(browser.eval("all('img[src=x], b').length").await, 0);
    let external_resources = "performance.getEntriesByType('resource').filter((it) => !it.name.startsWith(location.origin)).length";
    assert_eq!(
        (
            browser.eval(external_resources).await,
            browser.errors().await
        ),
        (json!(0), vec![])
    );

    // The page's Content Security Policy would also block an unsafe assignment in our own code.
    let unsafe_assignment = "(() => { try { document.body.innerHTML = '<b>'; } catch (error) { return error.name; } })()";
    assert_eq!(browser.eval(unsafe_assignment).await, "TypeError");
    assert!(!browser.errors().await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn live_updates_keep_the_layout_and_mark_a_failing_peer() {
    let shop = Shop::start().await;
    let browser = shop.open_page().await;
    browser
        .click("#canvas [data-select='home/default/shop/web'] > text")
        .await;
    wait_for_row(&browser, "Requests", &["0", "33"]).await;
    let fitted = browser.eval(VIEW).await;
    browser.drag([300, 120], [360, 150]).await;
    let positions = browser.eval(POSITIONS).await;
    let view = browser.eval(VIEW).await;
    assert!(view != fitted && browser.eval(HEADING).await == "web");

    get_repeatedly(&shop.web, namespaced("shop", "api"), ("/", 200), 4).await;
    get_repeatedly(
        &workload(&shop.west.cluster, "newcomer").await,
        namespaced("data", "db"),
        ("/", 403),
        1,
    )
    .await;
    shop.link.cut();
    wait_for_row(&browser, "Requests", &["0", "37"]).await;
    browser
        .until(
            "[all('.node.unplaced').length, all('#edges .edge').length]",
            [1, 5],
        )
        .await;
    browser
        .until(
            "all('.box.down text').map((it) => it.textContent)",
            ["east ✕ failing"],
        )
        .await;
    assert_eq!(
        (browser.eval(POSITIONS).await, browser.eval(VIEW).await),
        (positions, view)
    );
    assert!(
        browser
            .eval("all('#cluster-list')[0].textContent")
            .await
            .as_str()
            .unwrap()
            .contains("Last error")
    );
    browser.screenshot("peer-down").await;
    browser.click("#rearrange").await;
    browser.until("all('.node.unplaced').length", 0).await;

    drop(shop.east);
    shop.west.server.shutdown(std::time::Duration::ZERO).await;
    browser
        .until(
            "all('#notice')[0].textContent.startsWith('No answer from the server, so these')",
            true,
        )
        .await;
    assert_eq!(browser.eval("all('#edges .edge').length").await, 5);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn the_keyboard_reaches_nodes_edges_the_view_and_the_theme() {
    let shop = Shop::start().await;
    let browser = shop.open_page().await;
    let focus = "document.activeElement.dataset.select ?? document.activeElement.id";
    let tab_to = async |id: &str| {
        for _ in 0..40 {
            if browser.eval(focus).await == id {
                return;
            }
            browser.press(TAB).await;
        }
        panic!("the tab key does not reach {id}");
    };
    let background = "getComputedStyle(document.body).backgroundColor";
    let light = browser.eval(background).await;
    tab_to("theme").await;
    browser.press(ENTER).await;
    assert_ne!(browser.eval(background).await, light);

    tab_to("canvas").await;
    let mut views = vec![browser.eval(VIEW).await];
    for key in [RIGHT, "+", "0"] {
        browser.press(key).await;
        views.push(browser.eval(VIEW).await);
    }
    assert!(
        views[0] != views[1] && views[1] != views[2] && views[3] == views[0],
        "{views:?}"
    );
    tab_to("home/default/data/db").await;
    browser.press(ENTER).await;
    tab_to("home/default/shop/web*home/default/data/db").await;
    browser.press(ENTER).await;
    browser.until(HEADING, "web → db").await;
    let rule = "Allowed by the intention shop/web => data/db (precedence 9).";
    assert_eq!(browser.eval("all('#intention')[0].textContent").await, rule);
    browser.press(ESCAPE).await;
    browser.until(HEADING, Value::Null).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn the_page_asks_for_a_token_and_explains_an_empty_graph() {
    let api = Api::start_with_acls(cluster_builder("east")).await;
    let browser = Browser::open(api.address(), "").await;
    let open_dialogs = "all('dialog[open]').length";
    browser.until(open_dialogs, 1).await;
    browser.press(&format!("wrong{ENTER}")).await;
    browser
        .until(
            "all('dialog[open] #token-problem')[0]?.textContent.includes('ACL not found') ?? false",
            true,
        )
        .await;
    let token = api
        .create_token_with_rules(
            "default",
            &[r#"service_prefix "shown" { policy = "read" }"#],
        )
        .await;
    browser.press(&format!("{token}{ENTER}")).await;
    browser
        .until(
            "all('#empty:not([hidden])')[0]?.textContent.includes('meshpact demo') ?? false",
            true,
        )
        .await;
    browser.screenshot("empty").await;

    for name in ["hidden", "shown"] {
        api.register(json!({"Name": name})).await;
    }
    browser
        .until("all('.node .name').map((it) => it.textContent)", ["shown"])
        .await;
    assert!(
        !browser
            .eval("location.href + document.cookie")
            .await
            .to_string()
            .contains(&token)
    );
    let accessor = api
        .request_with_token(&token, "GET", "acl/token/self", Value::Null)
        .await
        .json()["AccessorID"]
        .take();
    api.request(
        "DELETE",
        &format!("acl/token/{}", accessor.as_str().unwrap()),
        Value::Null,
    )
    .await
    .json();
    browser
        .until(&format!("[{open_dialogs}, all('.node').length]"), [1, 0])
        .await;
}
