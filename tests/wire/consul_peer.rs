//! Tests the parts of a stream in which a Consul peer differs from a meshpact peer. The scripted
//! peer counts as Consul unless its subscriptions set `accepts_patches`.

use meshpact::{
    Cluster, Consumer, Target, TokenRequest,
    model::{Check, Health},
};
use serde_json::json;

use crate::raw::*;

const SHOP_CART: &str = "default/shop/cart";

/// Registers and exports a service `cart` in both the namespaces `default` and `shop`.
async fn export_both_carts(east: &Cluster) {
    for namespace in ["default", "shop"] {
        let mut cart = local_instance("cart", 80);
        cart.service.namespace = namespace.parse().unwrap();
        east.catalog().register(cart).await.unwrap();
        export_to_far(east, Target::from("cart").namespace(namespace)).await;
    }
}

async fn next_service_list(far: &mut Call) -> Vec<String> {
    let list: pb::ExportedServiceList = far.next_resource("exported-service-list").await;
    list.services
}

async fn next_service(far: &mut Call, id: &str) -> pb::Instance {
    let mut service: pb::ExportedService = far.next_resource(id).await;
    service.instances.remove(0)
}

/// Asserts that the peer is sent the `cart` of the namespace `shop`, and that this is no problem.
async fn assert_gets_shop_cart(east: &Cluster, far: &mut Call) {
    assert_eq!(next_service_list(far).await, ["cart", SHOP_CART]);
    let service = next_service(far, SHOP_CART).await.service.unwrap();
    assert_eq!(service.tenancy.unwrap().namespace, "shop");
    let peering = wait_for_peering(east, |it| it.exported_services.len() == 2).await;
    assert!(peering.problems.is_empty(), "{:?}", peering.problems);
}

#[tokio::test]
async fn consul_gets_no_service_outside_the_default_namespace() {
    for role in ROLES {
        let (east, mut far) = peered(role).await;
        export_both_carts(&east).await;
        far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
        assert_eq!(next_service_list(&mut far).await, ["cart"]);
        let peering = wait_for_peering(&east, |it| !it.problems.is_empty()).await;
        assert_eq!(Vec::from_iter(peering.problems.keys()), [SHOP_CART]);
        assert!(peering.problems[SHOP_CART].contains("namespaces=true"));
        assert_eq!(*peering.exported_services, ["cart"]);

        // Collect everything that is sent before a service that is exported later.
        export_to_far(&east, "later").await;
        let mut sent = Vec::new();
        while !sent.iter().any(|id| id == "later") {
            sent.push(far.next_response().await.resource_id);
        }
        assert!(!sent.iter().any(|id| id.contains("shop")), "{sent:?}");

        let shop_cart = Target::from("cart").namespace("shop");
        let consumer = Consumer::peer("far");
        east.exports().remove(shop_cart, consumer).await.unwrap();
        wait_for_peering(&east, |it| it.problems.is_empty()).await;
    }
}

#[tokio::test]
async fn consul_gets_every_namespace_if_the_peerings_meta_says_so() {
    let east = cluster().await;
    export_both_carts(&east).await;
    let mut request = TokenRequest::new("far");
    request.meta.insert("namespaces".into(), "true".into());
    let dialer = Dialer::with_new_token(&east, request).await;
    let secret = dialer.exchange_secret().await.unwrap();
    let mut far = dialer.open(&secret).await.unwrap();
    far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
    assert_gets_shop_cart(&east, &mut far).await;
}

#[tokio::test]
async fn a_meshpact_peer_gets_every_namespace() {
    for role in ROLES {
        let (east, mut far) = peered(role).await;
        export_both_carts(&east).await;
        for url in [SERVICE_URL, SERVICE_LIST_URL] {
            far.send(Payload::Request(pb::Request {
                accepts_patches: true,
                ..subscription(url)
            }));
        }
        assert_gets_shop_cart(&east, &mut far).await;
    }
}

#[tokio::test]
async fn maintenance_is_exported_as_critical() {
    let (east, mut far) = peered(Role::Acceptor).await;
    let web = local_instance("web", 80).with_health(Health::Passing);
    let web = east.catalog().register(web).await.unwrap();
    export_to_far(&east, "web").await;
    far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
    assert_eq!(
        next_service(&mut far, "web").await.checks[0].status,
        "passing"
    );

    let mut maintenance = Check::for_service(&web.id, Health::Critical);
    maintenance.id = format!("_service_maintenance:{}", web.id);
    east.catalog().set_check(&web, maintenance).await.unwrap();
    assert_eq!(
        next_service(&mut far, "web").await.checks[0].status,
        "critical"
    );
}

#[tokio::test]
async fn an_import_with_named_ports_gets_the_default_one_as_its_port() {
    let (east, mut far) = peered(Role::Acceptor).await;
    for (port, default_name, expected) in [(0, "http", 8080), (0, "", 9090), (80, "http", 80)] {
        let mut instance = wire_instance("web", "1");
        let service = service_mut(&mut instance);
        service.port = port;
        service.ports =
            Vec::from(
                [("admin", 9090), ("http", 8080)].map(|(name, port)| pb::ServicePort {
                    name: name.into(),
                    port,
                    is_default: name == default_name,
                }),
            );
        far.expect_ack(SERVICE_URL, "web", encode_service([instance]))
            .await;
        let imported = east.catalog().instances(imported_target("web")).await;
        let service = json!(imported.unwrap().get()[0].service);
        assert_eq!(service["Port"], expected);
        assert_eq!(
            service["Ports"][0],
            json!({"Name": "admin", "Port": 9090, "Default": false})
        );
    }
}

#[tokio::test]
async fn named_ports_are_exported() {
    let (east, mut far) = peered(Role::Acceptor).await;
    let mut web = local_instance("web", 80);
    let mut service = json!(web.service);
    service["Ports"] = json!([{"Name": "http", "Port": 80, "Default": true}]);
    web.service = serde_json::from_value(service).unwrap();
    east.catalog().register(web).await.unwrap();
    export_to_far(&east, "web").await;
    far.subscribe(&[SERVICE_URL, SERVICE_LIST_URL]);
    let expected = pb::ServicePort {
        name: "http".into(),
        port: 80,
        is_default: true,
    };
    assert_eq!(
        next_service(&mut far, "web").await.service.unwrap().ports,
        [expected]
    );
}

#[tokio::test]
async fn announced_addresses_are_listed_beside_the_manual_ones() {
    let east = cluster().await;
    let identity = Identity::random();
    let mut manual = Acceptor::start(&identity).await;
    let announced = Acceptor::start(&identity).await;
    let mut token = manual.token();
    token["ManualServerAddresses"] = json!([manual.address]);
    manual.establish(&east, "far", &token).await;
    let mut far = manual.accept_stream().await;
    far.expect_ack(ADDRESSES_URL, "", encode_addresses(&[&announced.address]))
        .await;

    let peering = wait_for_peering(&east, |peering| {
        json!(peering)["PeerServerAddresses"] == json!([announced.address])
    })
    .await;
    assert_eq!(
        json!(peering)["ManualServerAddresses"],
        json!([manual.address])
    );
    assert_eq!(json!(peering.addresses), json!([manual.address]));
}

#[tokio::test]
async fn a_name_with_a_slash_is_refused_for_that_reason_and_is_not_listed() {
    let (east, mut far) = peered(Role::Acceptor).await;
    far.expect_ack(SERVICE_LIST_URL, "", encode_service_list(&["a/b", "web"]))
        .await;
    let payload = encode_service([wire_instance("a/b", "1")]);
    far.expect_nack(SERVICE_URL, "a/b", payload, "may not contain /")
        .await;
    let peering = wait_for_peering(&east, |it| !it.imported_services.is_empty()).await;
    assert_eq!(*peering.imported_services, ["web"]);
}
