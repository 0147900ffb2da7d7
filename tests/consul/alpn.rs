//! Tests which protocols are offered to Consul's proxies in the TLS handshake.

use rustls::server::Acceptor;
use serde_json::json;
use tokio::net::TcpListener;
use tokio_rustls::LazyConfigAcceptor;

use crate::{agent::Agent, support::*};

/// A gateway that inherits the protocol `http` from `proxy-defaults` selects `http/1.1` whenever
/// that is offered, and then cannot parse HTTP/2.
#[tokio::test]
async fn http1_is_not_offered_to_a_service_that_speaks_http2() {
    for protocol in ["grpc", "http2"] {
        let agent = Agent::start().await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        agent.set_instance("api", listener.local_addr().unwrap());
        agent.set_entry(json!({"Kind": "service-defaults", "Name": "api", "Protocol": protocol}));
        let client = workload(&*agent.remote().await, "web").await.http_client();
        tokio::spawn(async move { client.get("api", "/").await.is_ok() });

        let (socket, _) = with_timeout(listener.accept()).await.unwrap();
        let handshake = LazyConfigAcceptor::new(Acceptor::default(), socket);
        let handshake = with_timeout(handshake).await.unwrap();
        let hello = handshake.client_hello();
        let offered = hello.alpn().unwrap().map(String::from_utf8_lossy);
        let standard = Vec::from_iter(offered.filter(|name| !name.starts_with("meshpact")));
        assert_eq!(standard, ["h2"], "{protocol}");
    }
}
