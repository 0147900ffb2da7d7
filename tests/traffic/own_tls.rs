//! The gateway at a service that accepts connections by itself.

use meshpact::{Target, Workload};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::*;

/// Runs `accept` as east's `api`, on the connection that its gateway makes for a peer's request.
async fn from_the_gateway<T>(accept: impl AsyncFnOnce(Workload, TcpStream) -> T) -> T {
    let (east, west) = peered().await;
    configure(&east, [speaking("http")]).await;
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let instance = meshpact::model::Instance::new("api", socket.local_addr().unwrap()).unwrap();
    east.catalog().register(instance.native()).await.unwrap();
    share(&east, "api", "west").await;
    let (api, web, target) = (
        workload(&east, "api").await,
        workload(&west, "web").await,
        Target::peer("east", "api"),
    );
    until(web.resolve(&target).await, |all| !all.is_empty()).await;
    tokio::spawn(async move { web.http_client().get(target, "/").await });
    soon(accept(api, soon(socket.accept()).await.unwrap().0)).await
}

#[tokio::test]
async fn a_caller_says_whether_it_is_the_gateway() {
    let caller = from_the_gateway(async |api, stream| {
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
        let admitted = from_the_gateway(async |api, stream| {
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
