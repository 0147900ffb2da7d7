//! Tests that replay bytes recorded from an independent implementation of the protocol (see
//! `tests/data/peer/README.md`). They catch mistakes that would go unnoticed between two clusters
//! that both run this library.

use std::{collections::BTreeMap, time::Duration};

use meshpact::{Cluster, PeeringState, Query, model::Instance, parts::Authority};
use serde_json::{Value, json};

use crate::raw::*;

const FAR_DOMAIN: &str = "11111111-1111-4111-8111-111111111111.consul";
const EAST_DOMAIN: &str = "22222222-2222-4222-8222-222222222222.consul";
const TYPES: [&str; 4] = [
    "ExportedService",
    "ExportedServiceList",
    "PeeringTrustBundle",
    "PeeringServerAddresses",
];

fn data_file(name: &str) -> Vec<u8> {
    std::fs::read(format!(
        "{}/tests/data/peer/{name}",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

/// Returns the recorded message `name`.
fn vector(name: &str) -> Vec<u8> {
    data_file(&format!("{name}.bin"))
}

/// Adds meshpact's own fields, `accepts_patches` and `supports_tunnels`, to the end of a recorded
/// subscription.
fn with_meshpact_fields(mut subscription: Vec<u8>) -> Vec<u8> {
    let fields = [0xc0, 0x3e, 0x01, 0xc8, 0x3e, 0x01];
    // The subscription is the only field of its message. Its length, which is one byte here, may grow to two.
    let mut request = subscription.split_off(2);
    request.extend(fields);
    subscription.truncate(1);
    prost::encoding::encode_varint(request.len() as u64, &mut subscription);
    [subscription, request].concat()
}

/// Rewrites the recorded status `maintenance` of `web-3`, which meshpact exports as `critical`. The
/// lengths of the check and of the instance around it shrink by the same three bytes.
fn with_maintenance_as_critical(service: &[u8]) -> Vec<u8> {
    let service = replaced(service, b"\x0bmaintenance", b"\x08critical");
    let service = replaced(&service, b"\x1a\x47\x0a\x06", b"\x1a\x44\x0a\x06");
    replaced(&service, b"\x0a\x7e\x0a\x19", b"\x0a\x7b\x0a\x19")
}

fn token_text() -> String {
    String::from_utf8(data_file("far/token.txt")).unwrap()
}

/// Returns `bytes` with the first occurrence of `old` replaced by `new`.
fn replaced(bytes: &[u8], old: impl AsRef<[u8]>, new: impl AsRef<[u8]>) -> Vec<u8> {
    let old = old.as_ref();
    let new = new.as_ref();
    let position = bytes
        .windows(old.len())
        .position(|window| window == old)
        .unwrap();
    [&bytes[..position], new, &bytes[position + old.len()..]].concat()
}

/// Replays the acceptor `far` against a new cluster, up to and including the cluster's
/// subscriptions. The clock is paused, so the cluster never dials the recorded addresses.
async fn replayed_acceptor() -> (Clock, Cluster, Call) {
    let clock = Clock::pause();
    let authority = Authority::builder("east")
        .trust_domain(EAST_DOMAIN)
        .build()
        .unwrap();
    let east = builder().identity(authority).start().await.unwrap();
    let mut acceptor = Acceptor::start(&Identity::new(FAR_DOMAIN)).await;
    let mut token = token_json(&token_text());
    token["CA"] = json!([acceptor.identity.root]);
    token["ServerAddresses"] = json!([acceptor.address]);
    establish_in_background(&east, "far", parse_token(&token).unwrap());

    let mut exchange = acceptor.call("ExchangeSecret").await;
    assert_eq!(
        exchange.next_bytes().await.unwrap(),
        vector("east/exchange")
    );
    exchange.outgoing().send(&vector("far/exchange"));
    exchange.finish(Code::Ok, "");
    let mut far = acceptor.call("StreamResources").await;
    assert_eq!(far.next_bytes().await.unwrap(), vector("expected/open"));
    for kind in TYPES {
        assert_eq!(
            far.next_bytes().await.unwrap(),
            with_meshpact_fields(vector(&format!("east/subscribe-{kind}")))
        );
    }
    (clock, east, far)
}

async fn imported_json(east: &Cluster, query: Query) -> Value {
    json!(*east.catalog().instances(query).await.unwrap().get())
}

fn overall_check(id: &str, status: &str, notes: &str) -> Value {
    json!([{
        "CheckID": format!("{id}:overall-check"), "Name": "overall-check", "Status": status,
        "Notes": notes, "Output": "", "ServiceID": id,
    }])
}

#[tokio::test]
async fn our_token_has_the_same_json_keys_as_the_recorded_token_which_we_can_parse() {
    let recorded_token = token_json(&token_text());
    let parsed = token_text().parse::<meshpact::Token>().unwrap();
    assert!(format!("{parsed:?}").contains(&format!("server.far-dc.peering.{FAR_DOMAIN}")));
    let our_token = Dialer::with_new_token(&cluster().await, "far").await.token;
    let shape = |token: &Value| -> Vec<_> {
        token
            .as_object()
            .unwrap()
            .iter()
            .map(|(key, value)| (key.clone(), std::mem::discriminant(value)))
            .collect()
    };
    assert_eq!(shape(&our_token), shape(&recorded_token));
    assert_eq!(
        our_token["Remote"],
        json!({"Partition": "", "Datacenter": "east"})
    );
}

#[tokio::test]
async fn every_field_of_an_import_arrives() {
    let (_clock, east, mut far) = replayed_acceptor().await;
    far.outgoing().send(&vector("far/web-sidecar-proxy"));
    assert_eq!(far.next_request().await.error, None);
    for (name, kind) in ["web", "exported-service-list", "roots", "server-addrs"]
        .into_iter()
        .zip(TYPES)
    {
        far.outgoing().send(&vector(&format!("far/{name}")));
        assert_eq!(
            far.next_bytes().await.unwrap(),
            vector(&format!("east/ack-{kind}")),
            "{name}"
        );
    }

    let web = imported_json(&east, Query::new(imported_target("web"))).await;
    let first = json!({
        "Node": {
            "ID": "aaaaaaaa-aaaa-4aaa-8aaa-aaaaaaaaaaaa",
            "Node": "node-1",
            "Address": "192.0.2.1",
            "Datacenter": "far-dc",
            "TaggedAddresses": {"lan": "192.0.2.1", "wan": "198.51.100.1"},
            "Meta": {"consul-network-segment": "", "rack": "r7"},
        },
        "Service": {
            "ID": "web-1",
            "Service": "web",
            "Tags": ["v1", "blue"],
            "Address": "192.0.2.11",
            "Port": 8080,
            "TaggedAddresses": {"wan": {"Address": "198.51.100.11", "Port": 18080}},
            "Meta": {"owner": "zoë"},
            "Weights": {"Passing": 7, "Warning": 3},
            "EnableTagOverride": true,
            "Connect": {},
            "PeerName": "far",
        },
        "Checks": overall_check("web-1", "warning", ""),
    });
    assert_eq!(web[0], first);
    assert_eq!(
        (&web[1]["Service"]["SocketPath"], &web[1]["Checks"]),
        (&json!("/run/web.sock"), &json!([]))
    );
    assert_eq!(
        web[2]["Checks"],
        overall_check("web-3", "critical", "maintenance")
    );

    let proxies = imported_json(&east, Query::new(imported_target("web")).mesh()).await;
    let proxy = json!({
        "Kind": "connect-proxy",
        "ID": "web-sidecar-proxy-instance-0",
        "Service": "web-sidecar-proxy",
        "Tags": [],
        "Meta": {},
        "Address": "192.0.2.19",
        "Port": 8443,
        "Weights": {"Passing": 5, "Warning": 2},
        "TaggedAddresses": {"wan": {"Address": "198.51.100.19", "Port": 443}},
        "EnableTagOverride": false,
        "Proxy": {"DestinationServiceName": "web", "DestinationServiceID": "web-instance-0"},
        "PeerName": "far",
        "Connect": {
            "PeerMeta": {
                "SNI": [format!("web.default.default.east.external.{FAR_DOMAIN}")],
                "SpiffeID": [
                    format!("spiffe://{FAR_DOMAIN}/ns/default/dc/far-dc/svc/web"),
                    format!("spiffe://{FAR_DOMAIN}/gateway/mesh/dc/far-dc"),
                ],
                "Protocol": "tcp",
            },
        },
    });
    assert_eq!(proxies[0]["Service"], proxy);

    let token = token_json(&token_text());
    let peering = wait_for_peering(&east, |_| true).await;
    assert_eq!(json!(peering.addresses), token["ServerAddresses"]);
    assert_eq!(*peering.imported_services, ["web"]);
    let bundles = east.peerings().bundles().await.unwrap().get();
    assert_eq!(bundles[0].bundle.trust_domain().as_str(), FAR_DOMAIN);
    assert_eq!(json!(bundles[0].bundle.to_pem()), token["CA"]);
}

#[tokio::test]
async fn our_exports_match_the_expected_bytes_and_recorded_replies_are_understood() {
    let (_clock, east, mut far) = replayed_acceptor().await;
    let catalog: BTreeMap<String, Vec<Instance>> =
        serde_json::from_slice(&data_file("catalog.json")).unwrap();
    for instance in catalog.into_values().flatten() {
        east.catalog().register(instance).await.unwrap();
    }
    export_to_far(&east, "web").await;
    far.round_trip().await;
    for kind in &TYPES[..3] {
        far.outgoing().send(&with_meshpact_fields(vector(&format!(
            "far/subscribe-{kind}"
        ))));
    }
    let root = east
        .identity()
        .roots()
        .await
        .unwrap()
        .get()
        .to_pem()
        .remove(0);
    let mut prefixed_root = Vec::new();
    prost::encode_length_delimiter(root.len(), &mut prefixed_root).unwrap();
    prefixed_root.extend(root.bytes());
    let mut nonces = BTreeMap::new();
    while nonces.len() < 4 {
        let response = far.next_response().await;
        let mut expected = vector(&format!("expected/{}", response.resource_id));
        if response.resource_id == "roots" {
            expected = replaced(&expected, b"\x04ROOT", &prefixed_root);
        }
        if response.resource_id == "web" {
            expected = with_maintenance_as_critical(&expected);
        }
        assert_eq!(
            response.resource.unwrap().value,
            bytes::Bytes::from(expected),
            "{}",
            response.resource_id
        );
        nonces.insert(response.resource_id, response.nonce);
    }

    far.outgoing().send(&replaced(
        &vector("far/ack-ExportedService"),
        "00000003",
        &nonces["web"],
    ));
    far.outgoing().send(&replaced(
        &vector("far/nack-ExportedService"),
        "00000001",
        &nonces["web-sidecar-proxy"],
    ));
    let problems = wait_for_peering(&east, |peering| !peering.problems.is_empty())
        .await
        .problems;
    assert_eq!(
        json!(*problems),
        json!({"web-sidecar-proxy": "refused by the peer: \"refused on purpose\""})
    );
}

#[tokio::test]
async fn heartbeats_and_terminated_match_the_recorded_bytes() {
    let (clock, east, mut far) = replayed_acceptor().await;
    far.outgoing().send(&vector("far/heartbeat"));
    wait_for_peering(&east, |peering| peering.last_heartbeat.is_some()).await;
    clock.advance(Duration::from_millis(15_002)).await;
    assert_eq!(far.next_bytes().await.unwrap(), vector("far/heartbeat"));
    far.outgoing().send(&vector("far/terminated"));
    wait_for_state(&east, PeeringState::Terminated).await;
}

#[tokio::test]
async fn a_recorded_dialer_is_admitted() {
    let east = cluster().await;
    let recorded = token_json(&token_text());
    let dialer = Dialer::with_new_token(&east, "far").await;
    let with_our_id = |name| {
        replaced(
            &vector(name),
            recorded["PeerID"].as_str().unwrap(),
            &dialer.peer_id,
        )
    };
    let recorded_secret = recorded["EstablishmentSecret"].as_str().unwrap();
    let request = replaced(
        &with_our_id("east/exchange"),
        recorded_secret,
        &dialer.establishment_secret,
    );
    let reply = dialer
        .call("ExchangeSecret", |outgoing| outgoing.send(&request))
        .await
        .next_bytes()
        .await
        .unwrap();
    let recorded_reply = vector("far/exchange");
    assert_eq!(reply[..2], recorded_reply[..2]);

    let first = replaced(
        &with_our_id("east/open"),
        &recorded_reply[2..38],
        &reply[2..],
    );
    let mut far = dialer
        .call("StreamResources", |outgoing| outgoing.send(&first))
        .await;
    for kind in &TYPES[..3] {
        assert_eq!(
            far.next_bytes().await.unwrap(),
            with_meshpact_fields(vector(&format!("far/subscribe-{kind}")))
        );
    }
    assert_eq!(
        wait_for_state(&east, PeeringState::Active)
            .await
            .remote_datacenter,
        "east"
    );

    far.outgoing()
        .send(&with_our_id("east/subscribe-PeeringServerAddresses"));
    let sent: pb::ServerAddresses = far.next_resource("server-addrs").await;
    assert_eq!(json!(sent.addresses), dialer.token["ServerAddresses"]);
}
