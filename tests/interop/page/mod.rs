//! The web page, in a real browser.

mod browser;
mod pictures;

use meshpact::{Cluster, Consumer, Source, Target, Workload};
use serde_json::{Value, json};

use self::browser::*;
use crate::{api::Api, support::*};

const MARKUP: &str = "<img src=x onerror=alert(1)><b>&amp;";
const PLACES: &str =
    "all('.node:not(.unplaced), .box').map((it) => it.getAttribute('transform')).join()";
const VIEW: &str = "all('#scene')[0].getAttribute('transform')";
const HEADING: &str = "all('#panel:not([hidden]) h2')[0]?.textContent ?? null";

struct Shop {
    west: Api,
    east: Cluster,
    link: Link,
    web: Workload,
}

fn at(namespace: &str, name: &str) -> Target {
    Target::from(name).namespace(namespace)
}

impl Shop {
    /// `shop/web` has called `shop/api`, `data/db` and east's `api`. East's `bot` has been denied.
    async fn open() -> Self {
        let (west, east) = (Api::start("west").await, cluster("east").await);
        let (link, home) = (peer_over_link(&east, &west.cluster).await, &west.cluster);
        for (cluster, service) in [
            (home, at("shop", "api")),
            (home, at("data", "db")),
            (&east, "api".into()),
        ] {
            configure(cluster, [speaking("http")]).await;
            let listener = cluster
                .workload(&service)
                .await
                .unwrap()
                .listen("127.0.0.1:0")
                .await
                .unwrap();
            tokio::spawn(listener.serve_http(fallible()));
            home.intentions()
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
        home.exports()
            .add(at("shop", "api"), Consumer::peer("east"))
            .await
            .unwrap();
        let web = home.workload(at("shop", "web")).await.unwrap();
        call_often(&web, at("shop", "api"), ("/", 200), 17).await;
        call_often(&web, at("data", "db"), ("/", 200), 8).await;
        call_often(&web, at("data", "db"), ("/broken", 500), 3).await;
        call_often(&web, Target::peer("east", "api"), ("/", 200), 5).await;
        call_often(
            &workload(&east, "bot").await,
            Target::peer("west", "api").namespace("shop"),
            ("/", 403),
            2,
        )
        .await;
        eventually(async || {
            west.read("meshpact/graph").await["Edges"]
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

    async fn page(&self) -> Browser {
        let browser = Browser::open(self.west.address(), "?window=1h").await;
        browser.until("all('#edges .edge').length", 4).await;
        browser
    }
}

/// Waits for the cells of the panel's row `title`.
async fn row_becomes(browser: &Browser, title: &str, cells: &[&str]) {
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
async fn boxes_switch_and_the_panel_shows_the_requests_that_were_sent() {
    let shop = Shop::open().await;
    let (browser, boxes) = (
        shop.page().await,
        "[all('.box.cluster').length, all('.box.namespace').length]",
    );
    browser.until(boxes, [2, 0]).await;
    for (switch, counts) in [
        ("#clusters", [0, 0]),
        ("#namespaces", [0, 3]),
        ("#clusters", [2, 3]),
    ] {
        browser.click(switch).await;
        browser.until(boxes, counts).await;
    }
    // In, out and within.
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
            row_becomes(&browser, title, cells).await;
        }
    }
    browser
        .until(
            "all('#intention')[0].textContent",
            "Denied by the default policy.",
        )
        .await;
    let looks =
        "all('#edges .line').map(getComputedStyle).map((it) => it.strokeDasharray + it.markerEnd)";
    browser.until(&format!("new Set({looks}).size"), 3).await;
    let stars =
        "[document.title, all('#home')[0].textContent, all('#cluster-list button')[0].textContent]";
    browser
        .until(stars, ["★ west – meshpact", "★ west", "★ westhome"])
        .await;
    assert_eq!(browser.errors().await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn a_peers_markup_stays_text_and_nothing_comes_from_elsewhere() {
    let shop = Shop::open().await;
    let browser = shop.page().await;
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
    assert_eq!(browser.value("all('img[src=x], b').length").await, 0);
    let foreign = "performance.getEntriesByType('resource').filter((it) => !it.name.startsWith(location.origin)).length";
    assert_eq!(
        (browser.value(foreign).await, browser.errors().await),
        (json!(0), vec![])
    );

    // The policy would stop a mistake of ours too.
    let mistake = "(() => { try { document.body.innerHTML = '<b>'; } catch (error) { return error.name; } })()";
    assert_eq!(browser.value(mistake).await, "TypeError");
    assert!(!browser.errors().await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn live_updates_move_nothing_and_a_peer_that_is_down_is_marked() {
    let shop = Shop::open().await;
    let browser = shop.page().await;
    browser
        .click("#canvas [data-select='home/default/shop/web'] > text")
        .await;
    row_becomes(&browser, "Requests", &["0", "33"]).await;
    let fitted = browser.value(VIEW).await;
    browser.drag([300, 120], [360, 150]).await;
    let (places, view) = (browser.value(PLACES).await, browser.value(VIEW).await);
    assert!(view != fitted && browser.value(HEADING).await == "web");

    call_often(&shop.web, at("shop", "api"), ("/", 200), 4).await;
    call_often(
        &workload(&shop.west.cluster, "newcomer").await,
        at("data", "db"),
        ("/", 403),
        1,
    )
    .await;
    shop.link.cut();
    row_becomes(&browser, "Requests", &["0", "37"]).await;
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
        (browser.value(PLACES).await, browser.value(VIEW).await),
        (places, view)
    );
    assert!(
        browser
            .value("all('#cluster-list')[0].textContent")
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
    assert_eq!(browser.value("all('#edges .edge').length").await, 5);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn the_keyboard_reaches_nodes_edges_the_view_and_the_theme() {
    let shop = Shop::open().await;
    let (browser, focus) = (
        shop.page().await,
        "document.activeElement.dataset.select ?? document.activeElement.id",
    );
    let tab_to = async |id: &str| {
        for _ in 0..40 {
            if browser.value(focus).await == id {
                return;
            }
            browser.press(TAB).await;
        }
        panic!("the tab key does not reach {id}");
    };
    let paper = "getComputedStyle(document.body).backgroundColor";
    let light = browser.value(paper).await;
    tab_to("theme").await;
    browser.press(ENTER).await;
    assert_ne!(browser.value(paper).await, light);

    tab_to("canvas").await;
    let mut views = vec![browser.value(VIEW).await];
    for key in [RIGHT, "+", "0"] {
        browser.press(key).await;
        views.push(browser.value(VIEW).await);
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
    assert_eq!(
        browser.value("all('#intention')[0].textContent").await,
        rule
    );
    browser.press(ESCAPE).await;
    browser.until(HEADING, Value::Null).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn it_asks_for_a_token_and_says_what_to_do_when_empty() {
    let api = Api::guarded(builder("east")).await;
    let (browser, asks) = (
        Browser::open(api.address(), "").await,
        "all('dialog[open]').length",
    );
    browser.until(asks, 1).await;
    browser.press(&format!("wrong{ENTER}")).await;
    browser
        .until(
            "all('dialog[open] #token-problem')[0]?.textContent.includes('ACL not found') ?? false",
            true,
        )
        .await;
    let token = api
        .token(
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
            .value("location.href + document.cookie")
            .await
            .to_string()
            .contains(&token)
    );
    let accessor = api
        .call_as(&token, "GET", "acl/token/self", Value::Null)
        .await
        .json()["AccessorID"]
        .take();
    api.call(
        "DELETE",
        &format!("acl/token/{}", accessor.as_str().unwrap()),
        Value::Null,
    )
    .await
    .json();
    browser
        .until(&format!("[{asks}, all('.node').length]"), [1, 0])
        .await;
}
