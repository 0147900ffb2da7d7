//! `meshpact demo`: a shop in three clusters, with calls that work, fail and are denied.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::future::join_all;
use http::{Request, Response, StatusCode};
use meshpact::{
    Body, Cluster, Consumer, Error, ErrorKind, HttpClient, Result, Server, Source, Target,
    model::ConfigEntry, parts::BoxFuture,
};

use crate::{client::Client, output, processes::Signals};

const ANY_PORT: &str = "127.0.0.1:0";
/// The first is peered with the others.
const CLUSTERS: [&str; 3] = ["west", "east", "north"];

/// A cluster, a namespace and a name.
type Service = (&'static str, &'static str, &'static str);

const WEB: Service = ("west", "shop", "web");
const API: Service = ("west", "shop", "api");
const CART: Service = ("west", "shop", "cart");
const SEARCH: Service = ("west", "catalog", "search");
const STOCK: Service = ("west", "catalog", "stock");
const PAYMENTS: Service = ("east", "billing", "payments");
const INVOICES: Service = ("east", "billing", "invoices");
const LEDGER: Service = ("east", "billing", "ledger");
const SPARE_STOCK: Service = ("east", "catalog", "stock");
const REPORTS: Service = ("north", "analytics", "reports");
const CRAWLER: Service = ("north", "analytics", "crawler");

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Works,
    /// Every fourth call, beginning with the first.
    Fails,
    Denied,
}

/// Who calls whom, and how many times a second.
const CALLS: [(Service, Service, f64, Fate); 11] = [
    (WEB, API, 24.0, Fate::Works),
    (WEB, CART, 8.0, Fate::Works),
    (API, SEARCH, 12.0, Fate::Works),
    (API, STOCK, 9.0, Fate::Works),
    (API, SPARE_STOCK, 2.0, Fate::Works),
    (CART, PAYMENTS, 4.0, Fate::Fails),
    (CART, INVOICES, 1.5, Fate::Works),
    (REPORTS, API, 3.0, Fate::Works),
    (CRAWLER, API, 1.0, Fate::Denied),
    // West's page shows neither of these.
    (PAYMENTS, LEDGER, 4.0, Fate::Works),
    (CRAWLER, REPORTS, 1.0, Fate::Works),
];

struct Call {
    client: HttpClient,
    target: Target,
    name: String,
    rate: f64,
    fate: Fate,
}

/// Answers after a few milliseconds, with an error if the path asks for one.
#[derive(Clone)]
struct Application;

pub async fn run(once: bool, client: &Client) -> Result<()> {
    let mut signals = Signals::listen()?;
    let clusters = peered_clusters().await?;
    let calls = start_services(&clusters).await?;
    let addresses = [
        client.http_addr.as_deref().unwrap_or(ANY_PORT),
        ANY_PORT,
        ANY_PORT,
    ];
    let mut servers = Vec::new();
    for (name, address) in CLUSTERS.iter().zip(addresses) {
        servers.push(Server::builder(&clusters[name]).bind(address).await?);
    }
    for call in &calls {
        let outcome = call.check().await?;
        if once {
            output::line(format_args!("ok {}: {outcome}", call.name))?;
        }
    }
    if once {
        return Ok(());
    }
    output::line(format_args!("http://{}/ui/", servers[0].local_addr()))?;
    let [west, east, north] = [0, 1, 2].map(|number| servers[number].local_addr());
    output::note(format_args!(
        "That is the page of west. Its peers see their own traffic: http://{east}/ui/ and http://{north}/ui/\n\
         Try: meshpact --http-addr {west} why analytics/crawler@north shop/api\n\
         Ctrl-C stops it."
    ));
    signals
        .unless_stopped(join_all(calls.iter().map(Call::repeat)))
        .await;
    Ok(())
}

async fn peered_clusters() -> Result<BTreeMap<&'static str, Cluster>> {
    let mut clusters = BTreeMap::<_, Cluster>::new();
    for name in CLUSTERS {
        let cluster = Cluster::builder(name).gateway(ANY_PORT).start().await?;
        let speaks_http =
            r#"{"Kind": "proxy-defaults", "Name": "global", "Config": {"protocol": "http"}}"#;
        cluster
            .config()
            .write(ConfigEntry::from_json(speaks_http)?)
            .await?;
        if let Some(home) = clusters.get(CLUSTERS[0]) {
            cluster
                .peerings()
                .establish(CLUSTERS[0], &home.peerings().generate_token(name).await?)
                .await?;
        }
        clusters.insert(name, cluster);
    }
    Ok(clusters)
}

async fn start_services(clusters: &BTreeMap<&str, Cluster>) -> Result<Vec<Call>> {
    let local = |(_, namespace, name): Service| Target::from(name).namespace(namespace);
    let mut clients = BTreeMap::new();
    for service in BTreeSet::from_iter(CALLS.iter().flat_map(|(from, to, ..)| [*from, *to])) {
        let workload = clusters[service.0].workload(local(service)).await?;
        tokio::spawn(workload.listen(ANY_PORT).await?.serve_http(Application));
        clients.insert(service, workload.http_client());
    }
    let mut calls = Vec::new();
    for (from, to, rate, fate) in CALLS {
        let (mut source, mut target, theirs) =
            (Source::from(from.2), Target::from(to.2), &clusters[to.0]);
        if from.0 != to.0 {
            (source, target) = (Source::peer(from.0, from.2), Target::peer(to.0, to.2));
            theirs
                .exports()
                .add(local(to), Consumer::peer(from.0))
                .await?;
        }
        match fate {
            Fate::Denied => {
                theirs
                    .intentions()
                    .deny(source.namespace(from.1), local(to))
                    .await?
            }
            Fate::Works | Fate::Fails => {
                theirs
                    .intentions()
                    .allow(source.namespace(from.1), local(to))
                    .await?
            }
        }
        let name = format!("{}@{} -> {}@{}", from.2, from.0, to.2, to.0);
        calls.push(Call {
            client: clients[&from].clone(),
            target: target.namespace(to.1),
            name,
            rate,
            fate,
        });
    }
    Ok(calls)
}

impl Call {
    async fn make(&self, number: u64) -> Result<StatusCode> {
        let path = if self.fate == Fate::Fails && number.is_multiple_of(4) {
            "/broken"
        } else {
            "/"
        };
        let (head, body) = self.client.get(&self.target, path).await?.into_parts();
        body.bytes(1 << 20).await.map(|_| head.status)
    }

    async fn check(&self) -> Result<&'static str> {
        let failure = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Internal, format_args!("{}: {cause}", self.name))
        };
        match (
            self.fate,
            self.make(0).await.map_err(|error| failure(&error))?,
        ) {
            (Fate::Works, StatusCode::OK) => Ok("answered"),
            (Fate::Fails, StatusCode::INTERNAL_SERVER_ERROR) => Ok("failed, as it is made to"),
            (Fate::Denied, StatusCode::FORBIDDEN) => Ok("denied, as its intention says"),
            (_, status) => Err(failure(&format_args!("was answered with {status}"))),
        }
    }

    async fn repeat(&self) {
        let mut ticks = tokio::time::interval(Duration::from_secs_f64(1.0 / self.rate));
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        for number in 1.. {
            ticks.tick().await;
            // The graph shows what comes of it.
            _ = self.make(number).await;
        }
    }
}

impl tower_service::Service<Request<Body>> for Application {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        Box::pin(async move {
            tokio::time::sleep(Duration::from_millis(fastrand::u64(1..20))).await;
            let mut response = Response::new(Body::from("x".repeat(fastrand::usize(..4000))));
            if request.uri().path() == "/broken" {
                *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
            }
            Ok(response)
        })
    }
}
