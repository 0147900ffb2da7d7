//! A differential test: sends generated requests to an application directly, through a pair of
//! sidecars, and through a peer's gateway as well. Both the application and the client must see the
//! same each time, except for the differences that docs/http.md lists.
//!
//! `generator` makes the exchanges, and `wire` parses what arrives. `MESHPACT_SEEDS` sets the range
//! of seeds, as in `MESHPACT_SEEDS=0..100000`.

mod generator;
mod wire;

use std::{
    collections::HashMap,
    net::SocketAddr,
    ops::Range,
    sync::{Arc, Mutex},
};

use meshpact::Target;
use serde_json::json;
use tokio::{
    io::{AsyncWriteExt, BufReader},
    net::TcpStream,
};

use self::{
    generator::Exchange,
    wire::{Message, read_request, read_response},
};
use crate::harness::*;

/// The headers that belong to one connection, and so may differ.
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
    "x-named-by-connection",
];

/// The request that the application last received for each seed.
type Received = Arc<Mutex<HashMap<u64, Message>>>;

/// What the two ends saw of one exchange.
struct Observed {
    request: Option<Message>,
    response: Option<Message>,
}

fn seeds() -> Range<u64> {
    let range = std::env::var("MESHPACT_SEEDS").unwrap_or("0..600".into());
    let (start, end) = range.split_once("..").unwrap();
    start.parse().unwrap()..end.parse().unwrap()
}

/// Starts an application that sends the response which belongs to each request's seed.
async fn scripted_application(received: Received) -> SocketAddr {
    application(move |mut connection, _| {
        let received = received.clone();
        async move {
            while let Some(request) = read_request(&mut connection).await {
                let seed = request.value("x-seed").unwrap().parse().unwrap();
                received.lock().unwrap().insert(seed, request);
                let exchange = Exchange::generate(seed);
                let written = connection.write_all(&exchange.response).await;
                if written.is_err() || exchange.application_closes {
                    return;
                }
            }
        }
    })
    .await
}

async fn observe(socket: TcpStream, seed: u64, received: &Received) -> Observed {
    let exchange = Exchange::generate(seed);
    socket.set_nodelay(true).unwrap();
    let mut connection = BufReader::new(socket);
    for piece in exchange.request.chunks(exchange.write_size) {
        _ = connection.write_all(piece).await;
    }
    if exchange.client_half_closes {
        _ = connection.shutdown().await;
    }
    let response = with_timeout(read_response(&mut connection, exchange.method == "HEAD")).await;
    Observed {
        request: received.lock().unwrap().remove(&seed),
        response,
    }
}

/// Returns the parts of a request that a proxy must not change. `direct` is what the application saw
/// without a proxy.
fn comparable_request(request: &Message, direct: &Message) -> Message {
    let mut request = request.without(&HOP_BY_HOP);
    request = request.without(&["content-length", "x-forwarded-client-cert"]);
    if direct.value("host").is_none_or(str::is_empty) {
        request = request.without(&["host"]);
    }
    request.join_values("cookie", "; ");
    let [method, target, _version] = request.start_line.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{request:?}");
    };
    let mut normalized = http::Request::get(target).body(()).unwrap();
    meshpact::normalize(&mut normalized).unwrap();
    let target = normalized.uri().path_and_query().unwrap();
    request.start_line = format!("{method} {target}");
    request
}

/// Returns the parts of a response that a proxy must not change. `direct` is what the client saw
/// without a proxy.
fn comparable_response(response: &Message, direct: &Message, exchange: &Exchange) -> Message {
    let mut response = response.without(&HOP_BY_HOP);
    if exchange.method != "HEAD" || direct.start_line.contains(" 204") {
        response = response.without(&["content-length"]);
    }
    response.tidy_length();
    if direct.value("date").is_none() {
        response = response.without(&["date"]);
    }
    // An HTTP/1.0 client cannot be sent a chunked body.
    if exchange.is_http_10 {
        response.trailers.clear();
    }
    if response.trailers.is_empty() {
        response = response.without(&["trailer"]);
    }
    if !direct.start_line.is_ascii() {
        response.start_line.truncate("HTTP/1.1 200".len());
    }
    response.start_line = response.start_line["HTTP/1.1 ".len()..].trim_end().into();
    response
}

/// Describes how `proxied` differs from `direct`, unless the difference is a documented one.
fn difference(seed: u64, direct: &Observed, proxied: &Observed) -> Option<String> {
    let exchange = Exchange::generate(seed);
    let direct_request = direct.request.as_ref().unwrap();
    let direct_response = direct.response.as_ref().unwrap();
    let Some(response) = &proxied.response else {
        return Some("no response".into());
    };
    let cause = response.value("x-meshpact-error");
    if cause.is_some() || exchange.refusal.is_some() {
        let expected = exchange.refusal;
        return (cause != expected).then(|| format!("refused for {cause:?}, not {expected:?}"));
    }
    let Some(request) = &proxied.request else {
        return Some(format!(
            "no request arrived, and the response is {response:?}"
        ));
    };
    let requests = [direct_request, request].map(|seen| comparable_request(seen, direct_request));
    let responses = [direct_response, response]
        .map(|seen| comparable_response(seen, direct_response, &exchange));
    [requests, responses]
        .iter()
        .find_map(|[direct, proxied]| direct.first_difference(proxied))
}

#[tokio::test]
async fn generated_exchanges_are_the_same_with_and_without_proxies() {
    let received = Received::default();
    let app_address = scripted_application(received.clone()).await;
    let (east, west) = peered_clusters().await;
    configure(&east, [default_protocol_entry("http")]).await;
    let _api = TestSidecar::inbound(&east, "api", app_address).await;
    east.intentions().allow("web", "api").await.unwrap();
    export_and_allow(&east, "api", "west").await;
    let probe = workload(&west, "web").await;
    let imported = probe.resolve(Target::peer("east", "api")).await;
    wait_for_value(imported, |endpoints| !endpoints.is_empty()).await;
    let local = TestSidecar::outbound(&east, "web", json!({"DestinationName": "api"})).await;
    let upstream = json!({"DestinationName": "api", "DestinationPeer": "east"});
    let remote = TestSidecar::outbound(&west, "web", upstream).await;

    let mut differences = Vec::new();
    for seed in seeds() {
        let socket = TcpStream::connect(app_address).await.unwrap();
        let direct = observe(socket, seed, &received).await;
        for (route, sidecar) in [("sidecars", &local), ("gateway", &remote)] {
            let proxied = observe(sidecar.dial().await, seed, &received).await;
            if let Some(difference) = difference(seed, &direct, &proxied) {
                let request = &direct.request.as_ref().unwrap().start_line;
                let response = &direct.response.as_ref().unwrap().start_line;
                differences.push(format!(
                    "seed {seed}, {route}, {request:.60} -> {response}: {difference:.300}"
                ));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
