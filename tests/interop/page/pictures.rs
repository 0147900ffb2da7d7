//! Renders the page with 10 and with 200 services. The screenshots are saved in `target/tmp` for a
//! person to review.

use std::net::SocketAddr;

use meshpact::{Cluster, Consumer, Source, Target, model::Action};

use super::browser::{Browser, ENTER};
use crate::{
    api::Api,
    host::MESHPACT,
    process::{Process, command},
    support::*,
};

/// A JavaScript expression for the on-screen size of a service's name in pixels.
pub const NAME_SIZE: &str = "13 * all('#scene')[0].transform.baseVal[1].matrix.a";
const TEAMS: [&str; 10] = [
    "shop", "cart", "search", "billing", "accounts", "media", "shipping", "support", "ads",
    "platform",
];
const ROLES: [&str; 20] = [
    "web", "api", "admin", "auth", "rules", "feed", "worker", "sync", "mailer", "export", "index",
    "queue", "rank", "audit", "cron", "cache", "store", "files", "events", "db",
];

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn the_demo_is_readable() {
    let address = SocketAddr::from(([127, 0, 0, 1], free_port()));
    let mut demo = command(MESHPACT);
    demo.args(["demo", "--http-addr", &address.to_string()]);
    let demo = Process::spawn(demo);
    eventually(async || demo.log().contains(&format!("http://{address}/ui/\n"))).await;
    let browser = Browser::open(address, "?boxes=clusters,namespaces").await;
    browser
        .until("[all('.node').length, all('#edges .edge').length]", [10, 9])
        .await;
    browser
        .until(
            "[all('.label.failing').length, all('.label.denied').length]",
            [1, 1],
        )
        .await;
    assert!(browser.eval(NAME_SIZE).await.as_f64() > Some(10.0));
    browser.screenshot("10-services").await;
    browser.click("#theme").await;
    browser.click("#namespaces").await;
    browser.until("all('.box').length", 3).await;
    browser.click(".label.failing").await;
    browser.until("all('#intention').length", 1).await;
    browser.screenshot("10-services-dark").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run scripts/interop"]
async fn two_hundred_services_are_readable() {
    let allow_all = |name| cluster_builder(name).default_policy(Action::Allow);
    let west = Api::from_builder(allow_all("west")).await;
    let east = allow_all("east").start().await;
    let north = allow_all("north").start().await;
    let clusters = [west.cluster.clone(), east.unwrap(), north.unwrap()];
    let edge_count = generate_traffic(&clusters).await;
    eventually(async || {
        west.get_json("meshpact/graph").await["Edges"]
            .as_array()
            .unwrap()
            .len()
            == edge_count
    })
    .await;

    let browser = Browser::open(west.address(), "?window=1h&boxes=clusters,namespaces").await;
    browser.resize(1920, 1200).await;
    browser
        .until(
            "[all('.node').length, all('#edges .edge').length]",
            [200, edge_count],
        )
        .await;
    browser.until(&format!("{NAME_SIZE} > 9"), true).await;
    browser.screenshot("200-services").await;
    browser.press(&format!("/billing-api{ENTER}")).await;
    browser.until("all('.label.lit').length > 0", true).await;
    browser.screenshot("200-services-selected").await;
    for toggle in ["#close", "#theme", "#clusters", "#namespaces"] {
        browser.click(toggle).await;
    }
    browser.until("all('.box').length", 0).await;
    browser.screenshot("200-services-dark").await;
}

/// Starts a service for every role of every team, and sends requests between seeded random pairs.
/// The last two teams run in the peers. Returns the number of pairs, which is the number of edges
/// in the graph.
async fn generate_traffic(clusters: &[Cluster; 3]) -> usize {
    let everything = Target::from("*").namespace("*");
    for cluster in clusters {
        configure(cluster, [default_protocol_entry("http")]).await;
    }
    for other in &clusters[1..] {
        peer(&clusters[0], other).await;
        other
            .exports()
            .add(&everything, Consumer::peer("west"))
            .await
            .unwrap();
    }
    let name = |(team, role): (usize, usize)| format!("{}-{}", TEAMS[team], ROLES[role]);
    let cluster_of = |team: usize| &clusters[team.saturating_sub(7)];
    let mut workloads = Vec::new();
    for service @ (team, _) in
        (0..TEAMS.len()).flat_map(|team| (0..ROLES.len()).map(move |role| (team, role)))
    {
        let workload = cluster_of(team)
            .workload(Target::from(&name(service)).namespace(TEAMS[team]))
            .await
            .unwrap();
        tokio::spawn(
            workload
                .listen("127.0.0.1:0")
                .await
                .unwrap()
                .serve_http(error_status_router()),
        );
        workloads.push(workload);
    }
    let mut random = fastrand::Rng::with_seed(7);
    let mut pairs = std::collections::BTreeSet::new();
    for team in 0..8 {
        pairs.extend((1..ROLES.len()).map(|role| {
            (
                (team, random.usize(role.saturating_sub(7)..role)),
                (team, role),
            )
        }));
        pairs.extend((0..7).map(|_| {
            (
                (team, random.usize(..10)),
                (random.usize(team + 1..TEAMS.len()), random.usize(1..6)),
            )
        }));
    }
    for (from, to) in pairs.iter().copied() {
        let (from_team, from_role) = from;
        let (to_team, _) = to;
        let target = match to_team {
            8.. => Target::peer(cluster_of(to_team).datacenter().as_str(), &name(to)),
            _ => Target::from(&name(to)),
        };
        let target = target.namespace(TEAMS[to_team]);
        let roll = random.u8(..50);
        let request = match roll {
            0 if to_team < 8 => {
                let source = Source::from(name(from).as_str()).namespace(TEAMS[from_team]);
                clusters[0]
                    .intentions()
                    .deny(source, &target)
                    .await
                    .unwrap();
                ("/", 403)
            }
            1 => ("/broken", 500),
            _ => ("/", 200),
        };
        get_repeatedly(
            &workloads[from_team * ROLES.len() + from_role],
            target,
            request,
            random.usize(1..5),
        )
        .await;
    }
    pairs.len()
}
