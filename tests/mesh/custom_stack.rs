//! Tests the low-level API for proxies that bring their own HTTP or TLS stack.

use meshpact::{Cluster, ErrorKind, parts::ConfigChange};
use serde_json::json;
use tokio::io::duplex;

use crate::support::*;

/// Starts a cluster in which `web` may send only `GET` requests to `api`. The one endpoint of `api`
/// is never dialled, because the tests connect over in-memory pipes.
async fn cluster_allowing_only_get() -> Cluster {
    let east = cluster("east").await;
    let sources = json!([
        {"Name": "web", "Permissions": [{"Action": "allow", "HTTP": {"Methods": ["GET"]}}]},
    ]);
    let entries = [
        json!({"Kind": "service-defaults", "Name": "api", "Protocol": "http"}),
        json!({"Kind": "service-intentions", "Name": "api", "Sources": sources}),
    ];
    east.config()
        .apply(entries.map(entry_from_json).map(ConfigChange::put))
        .await
        .unwrap();
    east.catalog()
        .register(instance("api", 1).native())
        .await
        .unwrap();
    east
}

#[tokio::test]
async fn requests_are_authorised_without_waiting_and_their_permits_can_be_awaited() {
    let east = cluster_allowing_only_get().await;
    let api = workload(&east, "api").await;
    let web = workload(&east, "web").await;
    let endpoint = web.resolve("api").await.unwrap().get()[0].clone();
    let (client_io, server_io) = duplex(4096);
    assert_error(
        tokio::join!(
            web.connect_over(client_io, &endpoint),
            api.accept(server_io)
        )
        .1,
        ErrorKind::Denied,
        "admits only HTTP requests",
    );
    let (client_io, server_io) = duplex(4096);
    let (_outbound, inbound) = tokio::try_join!(
        web.connect_over(client_io, &endpoint),
        api.accept_for_requests(server_io)
    )
    .unwrap();
    let caller = inbound.caller();

    assert_error(
        api.authorize(caller),
        ErrorKind::Denied,
        "admits only HTTP requests",
    );
    let refusal = api
        .authorize_request(caller, &mut http::Request::post("/").body(()).unwrap())
        .unwrap_err();
    assert!(
        refusal
            .error()
            .to_string()
            .contains("no permission of the intention web => api")
    );
    assert_eq!(refusal.to_response::<String>().status(), 403);
    let mut request = http::Request::get("/a/../b").body(()).unwrap();
    let permit = api.authorize_request(caller, &mut request).unwrap();
    assert_eq!((request.uri().path(), permit.revocation()), ("/b", None));

    let endless =
        futures_util::stream::pending::<meshpact::Result<http_body::Frame<bytes::Bytes>>>();
    let response_body = meshpact::Body::wrap(http_body_util::StreamBody::new(endless))
        .until_revoked(permit.clone());
    east.intentions().deny(caller.key(), "api").await.unwrap();
    assert_error(
        with_timeout(response_body.bytes(1)).await,
        ErrorKind::Denied,
        "web => api",
    );
    assert_eq!(
        inbound.permit().revocation().unwrap().kind(),
        ErrorKind::Denied
    );
    assert_eq!(
        with_timeout(permit.revoked()).await.to_string(),
        "web is denied by the intention web => api (precedence 9)"
    );
}

#[cfg(feature = "rustls_0_23")]
#[tokio::test]
async fn rustls_configs_made_once_follow_renewals_and_intentions() {
    use std::{sync::Arc, time::Duration};

    use meshpact::rustls_0_23::{caller, client_config, server_config_for_requests};
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    let clock = Clock::pause();
    let east = cluster_allowing_only_get().await;
    let api = workload(&east, "api").await;
    let web = workload(&east, "web").await;
    let (config, name) = client_config(&web, &web.resolve("api").await.unwrap().get()[0]).unwrap();
    let connector = TlsConnector::from(Arc::new(config));
    let acceptor = TlsAcceptor::from(Arc::new(server_config_for_requests(&api).unwrap()));
    let handshake = async || {
        let (client_io, server_io) = duplex(4096);
        let (_client, server) = tokio::join!(
            connector.connect(name.clone(), client_io),
            acceptor.accept(server_io)
        );
        server.map(|server| caller(&api, server.get_ref().1).unwrap().to_string())
    };

    for _ in 0..100 {
        clock.advance(Duration::from_secs(3600)).await;
    }
    assert_eq!(handshake().await.unwrap(), "web");
    east.intentions().deny("web", "api").await.unwrap();
    assert!(handshake().await.is_err());
}

#[cfg(feature = "rustls_0_23")]
#[tokio::test]
async fn both_ends_of_a_rustls_connection_get_a_permit() {
    use std::{sync::Arc, time::Duration};

    use meshpact::rustls_0_23::{
        caller, client_config, client_permit, server_config_for_requests,
        server_permit_for_requests,
    };
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    let east = cluster_allowing_only_get().await;
    let api = workload(&east, "api").await;
    let web = workload(&east, "web").await;
    let endpoint = web.resolve("api").await.unwrap().get()[0].clone();
    let (config, name) = client_config(&web, &endpoint).unwrap();
    let (client_io, server_io) = duplex(4096);
    let (client, server) = tokio::try_join!(
        TlsConnector::from(Arc::new(config)).connect(name, client_io),
        TlsAcceptor::from(Arc::new(server_config_for_requests(&api).unwrap())).accept(server_io)
    )
    .unwrap();
    let inbound =
        server_permit_for_requests(&api, &caller(&api, server.get_ref().1).unwrap()).unwrap();
    let outbound = client_permit(&web, &endpoint, client.get_ref().1).unwrap();
    assert_error(
        client_permit(&web, &endpoint, server.get_ref().1),
        ErrorKind::Untrusted,
        "but the server is",
    );

    east.intentions().deny("web", "api").await.unwrap();
    assert!(inbound.revocation().is_some() && outbound.revocation().is_none());
    web.shutdown(Duration::ZERO).await;
    assert!(outbound.revocation().is_some());
}

#[cfg(feature = "rustls_0_23")]
#[tokio::test]
async fn a_handshake_needs_no_hello_retry_whether_or_not_the_server_is_post_quantum() {
    use std::sync::Arc;

    use meshpact::rustls_0_23::{client_config, server_config_for_requests};
    use rustls::{HandshakeKind, NamedGroup, ServerConfig, crypto::aws_lc_rs};
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    let east = cluster_allowing_only_get().await;
    let api = workload(&east, "api").await;
    let web = workload(&east, "web").await;
    let (client, name) = client_config(&web, &web.resolve("api").await.unwrap().get()[0]).unwrap();
    let mesh_config = server_config_for_requests(&api).unwrap();
    let mut provider = aws_lc_rs::default_provider();
    provider.kx_groups = vec![aws_lc_rs::kx_group::X25519];
    let x25519_only =
        ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    let x25519_only = x25519_only
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(mesh_config.cert_resolver.clone());

    for (server, group) in [
        (mesh_config, NamedGroup::X25519MLKEM768),
        (x25519_only, NamedGroup::X25519),
    ] {
        let (client_io, server_io) = duplex(8192);
        let connecting =
            TlsConnector::from(Arc::new(client.clone())).connect(name.clone(), client_io);
        let (stream, _) = tokio::try_join!(
            connecting,
            TlsAcceptor::from(Arc::new(server)).accept(server_io)
        )
        .unwrap();
        let session = stream.get_ref().1;
        assert_eq!(session.handshake_kind(), Some(HandshakeKind::Full));
        assert_eq!(
            session.negotiated_key_exchange_group().unwrap().name(),
            group
        );
    }
}

#[tokio::test]
async fn a_host_managed_socket_is_in_the_catalog_while_its_registration_is_held() {
    let east = cluster("east").await;
    let api = workload(&east, "api").await;
    assert_error(
        api.register(instance("db", 1).native()).await,
        ErrorKind::Invalid,
        "nor a proxy of api",
    );
    let registration = api.register(instance("api", 1).native()).await.unwrap();
    assert_eq!(
        east.catalog().instances("api").await.unwrap().get()[0].key(),
        *registration.instance()
    );
    drop(registration);
    wait_for_ports(&east, "api", &[]).await;
}
