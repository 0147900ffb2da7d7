//! Tests of a shop whose only way out is an HTTP `CONNECT` proxy.

use meshpact::{ErrorKind, HttpProxy, TokenRequest};

use super::*;

async fn shop_behind(url: &str) -> Cluster {
    let builder = Cluster::builder("shop").dial_out();
    builder
        .peer_proxy(url.parse().unwrap())
        .start()
        .await
        .unwrap()
}

/// Starts a hub whose only public address is that of its gateway, which has `host` as its name.
async fn hub_named(host: &str) -> (Cluster, String) {
    let port = free_port();
    let address = format!("{host}:{port}");
    let builder = Cluster::builder("hub").gateway(format!("127.0.0.1:{port}"));
    let hub = builder.gateway_wan_address(&address).start().await.unwrap();
    configure(&hub, [peer_through_gateways(true)]).await;
    (hub, address)
}

#[tokio::test]
async fn the_stream_the_tunnel_and_calls_all_use_one_port_and_a_name_that_only_the_proxy_resolves()
{
    let proxy = ConnectProxy::start().await;
    let (hub, address) = hub_named("hub.invalid").await;
    let Peered { hub, shop, billing } = Peered::new(hub, shop_behind(&proxy.url()).await).await;
    wait_for_entrances(&hub, "till", 1).await;
    assert!(can_call(&billing, till()).await);
    echo_service(&hub, "prices").await;
    export_and_allow(&hub, "prices", "shop").await;
    assert!(
        can_call(
            &workload(&shop, "scanner").await,
            Target::peer("hub", "prices")
        )
        .await
    );
    // These are the token's exchange, the stream, the tunnel and the shop's call.
    assert_eq!(proxy.targets(), [&*address; 4]);
}

#[tokio::test]
async fn a_refusal_names_the_proxy_and_its_status_but_not_the_password() {
    let proxy = ConnectProxy::start().await;
    let (hub, address) = hub_named("hub.invalid").await;
    let shop = shop_behind(&format!("http://shop:wrong@{}", proxy.address)).await;
    let token = hub.peerings().generate_token("shop").await.unwrap();
    let cause = format!(
        "cannot reach {address} through the proxy {}: it has responded with 407",
        proxy.address
    );
    let error = assert_error(
        shop.peerings().establish("hub", &token).await,
        ErrorKind::Unavailable,
        &cause,
    );
    assert!(!format!("{error:?}").contains("wrong"));
}

#[tokio::test]
async fn a_distant_peer_cannot_send_a_tunnel_to_the_proxys_own_loopback() {
    let proxy = ConnectProxy::start().await;
    let hub = Cluster::builder("hub").start().await.unwrap();
    let shop = shop_behind(&proxy.url()).await;
    let peering_port = format!("hub.invalid:{}", hub.peering_addr().unwrap().port());
    let request = TokenRequest::new("shop").external_address(&peering_port);
    let token = hub.peerings().generate_token(request).await.unwrap();
    shop.peerings().establish("hub", &token).await.unwrap();
    for host in [
        "127.0.0.1",
        "LocalHost.",
        "db.localhost",
        "127.1",
        "0x7f000001",
        "2130706433",
    ] {
        let address = format!("{host}:{}", free_port());
        let _gateway = Gateway::builder(&hub)
            .wan_address(&address)
            .bind("127.0.0.1:0")
            .await
            .unwrap();
        let is_refusal =
            |problem: &String| problem.contains(&address) && problem.contains("may not direct us");
        peering_status_when(&shop, "hub", |it| {
            it.problems.get("tunnel").is_some_and(is_refusal)
        })
        .await;
    }
    assert!(proxy.targets().iter().all(|target| *target == peering_port));
}

#[test]
fn a_proxys_url_is_read_as_users_write_it_and_its_password_is_never_shown() {
    for (url, address) in [
        ("proxy:3128", "proxy:3128"),
        ("http://proxy", "proxy:80"),
        (" HTTP://proxy:3128/\r\n", "proxy:3128"),
        ("http://me:s3@cr/et@[::1]:3128", "[::1]:3128"),
    ] {
        let proxy: HttpProxy = url.parse().unwrap();
        assert_eq!(proxy.to_string(), address);
        assert!(!format!("{proxy:?}").contains("s3"));
    }
    for url in [
        "",
        "proxy",
        "http://me:s3cret@",
        "http://me:s3cret",
        "http://proxy:3128/s3cret",
        "https://me:s3cret@proxy:443",
        "socks5://proxy:1080",
    ] {
        let error = url.parse::<HttpProxy>().unwrap_err().to_string();
        assert!(
            error.contains("http://") && !error.contains("s3cret"),
            "{error}"
        );
    }
}
