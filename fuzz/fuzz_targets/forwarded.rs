//! Fuzzes `x-forwarded-client-cert`, the header in which a gateway names the original caller. The
//! header must only be trusted if it names exactly one caller, and that caller belongs to a peer.
#![no_main]

use std::sync::LazyLock;

use meshpact::{
    Caller, Cluster, Consumer, Source, Target, Workload,
    model::{ConfigEntry, Instance},
    parts::Authority,
};
use tokio::{
    net::TcpListener,
    runtime::{Builder, Runtime},
};

const HEADER: &str = "x-forwarded-client-cert";

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_all().build().unwrap());
static FIXTURE: LazyLock<(Workload, Caller)> =
    LazyLock::new(|| RUNTIME.block_on(api_and_gateway_caller()).unwrap());

async fn cluster(name: &str) -> meshpact::Result<Cluster> {
    let authority = Authority::builder(name)
        .trust_domain(&format!("{name}.test"))
        .build()?;
    Cluster::builder(name)
        .identity(authority)
        .gateway("127.0.0.1:0")
        .start()
        .await
}

/// Returns the workload `api`, and the caller that it sees on a connection from its cluster's
/// gateway.
async fn api_and_gateway_caller() -> Result<(Workload, Caller), Box<dyn std::error::Error>> {
    let east = cluster("east").await?;
    let west = cluster("west").await?;
    let socket = TcpListener::bind("127.0.0.1:0").await?;
    west.peerings()
        .establish("east", &east.peerings().generate_token("west").await?)
        .await?;
    east.config()
        .write(ConfigEntry::from_json(
            r#"{"Kind": "proxy-defaults", "Config": {"protocol": "http"}}"#,
        )?)
        .await?;
    east.catalog()
        .register(Instance::new("api", socket.local_addr()?)?.native())
        .await?;
    east.exports().add("api", Consumer::peer("west")).await?;
    east.intentions()
        .allow(Source::peer("west", "*"), "api")
        .await?;
    east.intentions().allow("*", "api").await?;
    east.peerings()
        .bundles()
        .await?
        .wait_for(|bundles| !bundles.is_empty())
        .await;
    let api = east.workload("api").await?;
    let web = west.workload("web").await?;
    tokio::spawn(async move {
        web.http_client()
            .get(Target::peer("east", "api"), "/")
            .await
    });
    let gateway = api
        .accept_for_requests(socket.accept().await?.0)
        .await?
        .caller()
        .clone();
    Ok((api, gateway))
}

libfuzzer_sys::fuzz_target!(|lines: &str| {
    let request = lines
        .lines()
        .fold(http::Request::get("/"), |request, line| {
            request.header(HEADER, line)
        });
    let (Ok(mut request), (api, gateway)) = (request.body(()), &*FIXTURE) else {
        return;
    };
    if api.authorize_request(gateway, &mut request).is_ok() {
        let caller: &Caller = request.extensions().get().unwrap();
        assert!(
            caller.peer().is_some_and(|peer| *peer == "west")
                && *caller.id().trust_domain() == "west.test"
        );
        assert_eq!(
            format!(";{lines}")
                .replace(',', ";")
                .matches(";URI=")
                .count(),
            1
        );
    }
    assert!(!request.headers().contains_key(HEADER));
});
