//! Tests of a service that accepts TLS connections itself, rather than through a `Listener`, when
//! its client is the cluster's gateway.

use meshpact::{Target, Workload};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::*;

/// Sends a request from west to east's `api`, and calls `accept` with the `api` workload and the
/// TCP connection that east's gateway opens to forward that request.
async fn accept_gateway_connection<T>(accept: impl AsyncFnOnce(Workload, TcpStream) -> T) -> T {
    let (east, west) = peered_clusters().await;
    configure(&east, [default_protocol_entry("http")]).await;
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let instance = meshpact::model::Instance::new("api", socket.local_addr().unwrap()).unwrap();
    east.catalog().register(instance.native()).await.unwrap();
    export_and_allow(&east, "api", "west").await;
    let api = workload(&east, "api").await;
    let web = workload(&west, "web").await;
    let target = Target::peer("east", "api");
    wait_for_value(web.resolve(&target).await, |endpoints| {
        !endpoints.is_empty()
    })
    .await;
    tokio::spawn(async move { web.http_client().get(target, "/").await });
    let (stream, _) = with_timeout(socket.accept()).await.unwrap();
    with_timeout(accept(api, stream)).await
}

#[tokio::test]
async fn a_caller_says_whether_it_is_the_gateway() {
    let caller = accept_gateway_connection(async |api, stream| {
        api.accept_for_requests(stream)
            .await
            .unwrap()
            .caller()
            .clone()
    });
    assert!(caller.await.is_gateway());
}

#[cfg(feature = "rustls_0_23")]
#[tokio::test]
async fn only_the_rustls_config_for_requests_admits_the_gateway() {
    use meshpact::rustls_0_23::{server_config, server_config_for_requests};

    for for_requests in [false, true] {
        let admitted = accept_gateway_connection(async |api, stream| {
            let config = if for_requests {
                server_config_for_requests(&api)
            } else {
                server_config(&api)
            };
            tokio_rustls::TlsAcceptor::from(std::sync::Arc::new(config.unwrap()))
                .accept(stream)
                .await
                .is_ok()
        });
        assert_eq!(admitted.await, for_requests);
    }
}
