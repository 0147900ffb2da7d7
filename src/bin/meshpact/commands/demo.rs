//! `meshpact demo`: runs an example shop in three peered clusters, with requests that succeed, fail
//! and are denied.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    task::{Context, Poll},
    time::Duration,
};

use clap::Args;
use futures_util::future::join_all;
use http::{Request, Response, StatusCode};
use meshpact::{
    Body, Cluster, Consumer, Error, ErrorKind, HttpClient, Result, Server, Source, Target,
    model::{Protocol, policy::ProxyDefaults},
    parts::BoxFuture,
};

use crate::{client::ClientFlags, output, signals::StopSignals};

const ANY_PORT: &str = "127.0.0.1:0";
/// The names of the clusters. The first cluster is peered with each of the other two.
const CLUSTERS: [&str; 3] = ["west", "east", "north"];
/// The path for which [`DemoApp`] responds with an error.
const FAILING_PATH: &str = "/broken";

#[derive(Args)]
pub struct DemoArgs {
    /// Send one request between each pair of services, check the responses, and exit
    #[arg(long)]
    once: bool,
}

/// Identifies one of the demo's services.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Service {
    cluster: &'static str,
    namespace: &'static str,
    name: &'static str,
}

const WEB: Service = Service::new("west", "shop", "web");
const API: Service = Service::new("west", "shop", "api");
const CART: Service = Service::new("west", "shop", "cart");
const SEARCH: Service = Service::new("west", "catalog", "search");
const STOCK: Service = Service::new("west", "catalog", "stock");
const PAYMENTS: Service = Service::new("east", "billing", "payments");
const INVOICES: Service = Service::new("east", "billing", "invoices");
const LEDGER: Service = Service::new("east", "billing", "ledger");
const SPARE_STOCK: Service = Service::new("east", "catalog", "stock");
const REPORTS: Service = Service::new("north", "analytics", "reports");
const CRAWLER: Service = Service::new("north", "analytics", "crawler");

/// What is meant to happen to the requests from one service to another.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Succeeds,
    /// Every fourth request fails, starting with the first.
    SometimesFails,
    Denied,
}

/// The source, the destination, the requests per second and the outcome of each flow of traffic.
const TRAFFIC: [(Service, Service, f64, Outcome); 11] = [
    (WEB, API, 24.0, Outcome::Succeeds),
    (WEB, CART, 8.0, Outcome::Succeeds),
    (API, SEARCH, 12.0, Outcome::Succeeds),
    (API, STOCK, 9.0, Outcome::Succeeds),
    (API, SPARE_STOCK, 2.0, Outcome::Succeeds),
    (CART, PAYMENTS, 4.0, Outcome::SometimesFails),
    (CART, INVOICES, 1.5, Outcome::Succeeds),
    (REPORTS, API, 3.0, Outcome::Succeeds),
    (CRAWLER, API, 1.0, Outcome::Denied),
    // These two flows stay within east and within north, so west's web page does not show them.
    (PAYMENTS, LEDGER, 4.0, Outcome::Succeeds),
    (CRAWLER, REPORTS, 1.0, Outcome::Succeeds),
];

/// Sends the requests of one row of [`TRAFFIC`].
struct Flow {
    client: HttpClient,
    target: Target,
    name: String,
    requests_per_second: f64,
    outcome: Outcome,
}

/// The application behind every service. It responds after a few milliseconds, with an error if the
/// path is [`FAILING_PATH`].
#[derive(Clone)]
struct DemoApp;

pub async fn run(args: DemoArgs, client: &ClientFlags) -> Result<()> {
    let mut signals = StopSignals::listen()?;
    let clusters = start_peered_clusters().await?;
    let flows = start_services(&clusters).await?;
    let addresses = [
        client.http_addr.as_deref().unwrap_or(ANY_PORT),
        ANY_PORT,
        ANY_PORT,
    ];
    let mut servers = Vec::new();
    for (name, address) in CLUSTERS.iter().zip(addresses) {
        servers.push(Server::builder(&clusters[name]).bind(address).await?);
    }
    for flow in &flows {
        let description = flow.check().await?;
        if args.once {
            output::line(format_args!("ok {}: {description}", flow.name))?;
        }
    }
    if args.once {
        return Ok(());
    }
    let [west, east, north] = [0, 1, 2].map(|index| servers[index].local_addr());
    output::line(format_args!("http://{west}/ui/"))?;
    output::note(format_args!(
        "That is the page of west. The pages of its peers are at \
         http://{east}/ui/ and http://{north}/ui/\n\
         Try: meshpact --http-addr {west} why analytics/crawler@north shop/api\n\
         Press Ctrl-C to stop the demo."
    ));
    signals
        .run_until_stopped(join_all(flows.iter().map(Flow::send_forever)))
        .await;
    Ok(())
}

/// Starts the [`CLUSTERS`], each with a gateway, and peers them. Returns the clusters by name.
async fn start_peered_clusters() -> Result<BTreeMap<&'static str, Cluster>> {
    let mut clusters = BTreeMap::<_, Cluster>::new();
    for name in CLUSTERS {
        let cluster = Cluster::builder(name).gateway(ANY_PORT).start().await?;
        let http_by_default = ProxyDefaults::new().protocol(Protocol::Http);
        cluster.config().write(http_by_default).await?;
        if let Some(first_cluster) = clusters.get(CLUSTERS[0]) {
            let token = first_cluster.peerings().generate_token(name).await?;
            cluster.peerings().establish(CLUSTERS[0], &token).await?;
        }
        clusters.insert(name, cluster);
    }
    Ok(clusters)
}

/// Starts every service, writes the exports and intentions that [`TRAFFIC`] needs, and returns its
/// flows.
async fn start_services(clusters: &BTreeMap<&str, Cluster>) -> Result<Vec<Flow>> {
    let services: BTreeSet<Service> = TRAFFIC
        .iter()
        .flat_map(|&(from, to, ..)| [from, to])
        .collect();
    let mut clients = BTreeMap::new();
    for service in services {
        let workload = clusters[service.cluster]
            .workload(service.local_target())
            .await?;
        tokio::spawn(workload.listen(ANY_PORT).await?.serve_http(DemoApp));
        clients.insert(service, workload.http_client());
    }
    let mut flows = Vec::new();
    for (from, to, requests_per_second, outcome) in TRAFFIC {
        let destination_cluster = &clusters[to.cluster];
        let mut source = Source::from(from.name);
        let mut target = Target::from(to.name);
        if from.cluster != to.cluster {
            source = Source::peer(from.cluster, from.name);
            target = Target::peer(to.cluster, to.name);
            let exports = destination_cluster.exports();
            exports
                .add(to.local_target(), Consumer::peer(from.cluster))
                .await?;
        }
        let source = source.namespace(from.namespace);
        let intentions = destination_cluster.intentions();
        if outcome == Outcome::Denied {
            intentions.deny(source, to.local_target()).await?;
        } else {
            intentions.allow(source, to.local_target()).await?;
        }
        flows.push(Flow {
            client: clients[&from].clone(),
            target: target.namespace(to.namespace),
            name: format!(
                "{}@{} -> {}@{}",
                from.name, from.cluster, to.name, to.cluster
            ),
            requests_per_second,
            outcome,
        });
    }
    Ok(flows)
}

impl Service {
    const fn new(cluster: &'static str, namespace: &'static str, name: &'static str) -> Self {
        Self {
            cluster,
            namespace,
            name,
        }
    }

    /// Returns the name of the service within its own cluster.
    fn local_target(self) -> Target {
        Target::from(self.name).namespace(self.namespace)
    }
}

impl Flow {
    /// Sends one request, and returns the response's status. In a flow that sometimes fails,
    /// `sequence_number` decides whether this request goes to [`FAILING_PATH`].
    async fn send(&self, sequence_number: u64) -> Result<StatusCode> {
        let should_fail =
            self.outcome == Outcome::SometimesFails && sequence_number.is_multiple_of(4);
        let path = if should_fail { FAILING_PATH } else { "/" };
        let (head, body) = self.client.get(&self.target, path).await?.into_parts();
        body.bytes(1 << 20).await?;
        Ok(head.status)
    }

    /// Sends the first request, and fails unless it has the intended outcome. Returns a description
    /// of that outcome.
    async fn check(&self) -> Result<&'static str> {
        let failure = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Internal, format_args!("{}: {cause}", self.name))
        };
        let status = self.send(0).await.map_err(|error| failure(&error))?;
        match (self.outcome, status) {
            (Outcome::Succeeds, StatusCode::OK) => Ok("answered"),
            (Outcome::SometimesFails, StatusCode::INTERNAL_SERVER_ERROR) => Ok("failed on purpose"),
            (Outcome::Denied, StatusCode::FORBIDDEN) => Ok("denied, as its intention says"),
            _ => Err(failure(&format_args!("got the unexpected status {status}"))),
        }
    }

    async fn send_forever(&self) {
        let period = Duration::from_secs_f64(1.0 / self.requests_per_second);
        let mut ticks = tokio::time::interval(period);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
        for sequence_number in 1.. {
            ticks.tick().await;
            // The result is ignored here, because the graph on the web page shows it.
            _ = self.send(sequence_number).await;
        }
    }
}

impl tower_service::Service<Request<Body>> for DemoApp {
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
            if request.uri().path() == FAILING_PATH {
                *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
            }
            Ok(response)
        })
    }
}
