//! Tests that the page keeps what matters in sight: in a shared link, beside the panel and the
//! hint, and on a phone.

use serde_json::json;

use super::{HEADING, Shop, VIEW, browser::*, pictures::NAME_SIZE};
use crate::{api::Api, support::*};

const DB: &str = "#canvas [data-select='home/default/data/db'] > rect";

/// Returns a JavaScript expression for the center of the element, in the window's coordinates.
fn center_of(selector: &str) -> String {
    format!(
        "all({}).map((it) => it.getBoundingClientRect())
            .map((it) => [it.x + it.width / 2, it.y + it.height / 2].map(Math.round))[0]",
        json!(selector)
    )
}

/// Returns a JavaScript expression for whether both sides of a node are in the window, and uncovered.
fn is_in_sight(selector: &str) -> String {
    format!(
        "all({}).map((it) => {{
            const {{ left, right, top, bottom }} = it.getBoundingClientRect();
            const sides = [left + 3, right - 3].map((x) => document.elementFromPoint(x, (top + bottom) / 2));
            return sides.every((side) => it.parentNode.contains(side));
        }})[0] ?? false",
        json!(selector)
    )
}

async fn position(browser: &Browser, selector: &str) -> [u32; 2] {
    serde_json::from_value(browser.eval(&center_of(selector)).await).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn the_address_holds_the_selection_the_search_and_the_view() {
    let shop = Shop::start().await;
    let browser = shop.open_page().await;
    browser.press(&format!("/db{ENTER}")).await;
    browser.click("#zoom-out").await;
    browser.drag([300, 120], [340, 170]).await;
    browser.press("/ d").await;
    let saved = "['select', 'search'].map((it) => new URLSearchParams(location.search).get(it))";
    browser.until(saved, ["home/default/data/db", "db d"]).await;
    let [x, y] = position(&browser, DB).await;

    let query = browser.eval("location.search").await;
    let colleague = Browser::open(shop.west.address(), query.as_str().unwrap()).await;
    colleague.until(HEADING, "db").await;
    colleague.until("all('#search')[0].value", "db d").await;
    let [shared_x, shared_y] = position(&colleague, DB).await;
    // The address has rounded coordinates.
    assert!(shared_x.abs_diff(x) <= 2 && shared_y.abs_diff(y) <= 2);

    colleague.click("#close").await;
    colleague.click("#fit").await;
    colleague
        .until("location.search", "?window=1h&search=db+d")
        .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn opening_the_panel_keeps_the_clicked_service_in_sight() {
    let shop = Shop::start().await;
    let browser = shop.open_page().await;
    // Move the service to where the panel is going to open.
    let [x, y] = position(&browser, DB).await;
    browser.drag([x, y], [1500, y]).await;
    browser.until("all('.dragging').length", 0).await;
    browser.click(DB).await;
    browser.until(HEADING, "db").await;
    browser.until(&is_in_sight(DB), true).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn the_hint_about_traffic_covers_no_service_and_can_be_closed() {
    let api = Api::start("west").await;
    for number in 0..30 {
        api.register(json!({"Name": format!("service-{number}")}))
            .await;
    }
    let browser = Browser::open(api.address(), "").await;
    browser.until("all('.node').length", 30).await;
    let is_above_graph = "all('#empty:not([hidden])')[0].getBoundingClientRect().bottom
        <= all('#canvas')[0].getBoundingClientRect().top";
    assert_eq!(browser.eval(is_above_graph).await, true);
    browser.screenshot("no-traffic").await;

    browser.click("#dismiss").await;
    echo_service(&api.cluster, "newcomer").await;
    let state = "[all('.node').length, all('#empty')[0].hidden]";
    browser.until(state, json!([31, true])).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn a_phone_shows_readable_names_and_zooms_with_a_pinch() {
    let shop = Shop::start().await;
    let browser = shop.open_page().await;
    browser.resize(390, 800).await;
    let is_readable = format!("innerWidth === 390 && {NAME_SIZE} > 11 && {NAME_SIZE} < 12");
    browser.until(&is_readable, true).await;
    browser.screenshot("phone").await;

    let name_size = async || browser.eval(NAME_SIZE).await.as_f64().unwrap();
    let before = name_size().await;
    browser.pinch([195, 400], 40, 80).await;
    let zoom = name_size().await / before;
    assert!((1.9..2.1).contains(&zoom), "{zoom}");
    let pinched = browser.eval(VIEW).await;
    browser.click("#fit").await;
    assert!(browser.eval(VIEW).await != pinched && name_size().await < before);

    browser.click(DB).await;
    browser.until(HEADING, "db").await;
    browser.until(&is_in_sight(DB), true).await;
    let fits = "all('#panel h2')[0].getBoundingClientRect().bottom < innerHeight
        && document.documentElement.scrollWidth <= innerWidth";
    assert_eq!(browser.eval(fits).await, true);
    browser.screenshot("phone-panel").await;
}
