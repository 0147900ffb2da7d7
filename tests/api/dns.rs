//! Tests the DNS interface to the catalog.

use hickory_proto::{
    op::{Edns, Message, Query, ResponseCode},
    rr::{
        Name, Record,
        RecordType::{self, A, AAAA, SOA, SRV, TXT},
    },
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
};

use crate::{harness::*, support::*};

fn build_query(name: &str, record_type: RecordType) -> Message {
    let mut message = Message::query();
    message.add_query(Query::query(
        Name::from_ascii(format!("{name}.")).unwrap(),
        record_type,
    ));
    message
}

/// Sends all of `packets` from one socket, and returns the first response.
async fn send_over_udp(api: &Api, packets: &[&[u8]]) -> Vec<u8> {
    let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let mut response = vec![0; 65535];
    for packet in packets {
        socket
            .send_to(packet, api.server.dns_addr().unwrap())
            .await
            .unwrap();
    }
    let length = with_timeout(socket.recv(&mut response)).await.unwrap();
    response[..length].into()
}

pub async fn query_over_tcp(api: &Api, name: &str, record_type: RecordType) -> Message {
    let mut stream = TcpStream::connect(api.server.dns_addr().unwrap())
        .await
        .unwrap();
    let query = build_query(name, record_type).to_vec().unwrap();
    stream
        .write_all(&[&(query.len() as u16).to_be_bytes(), &query[..]].concat())
        .await
        .unwrap();
    let mut response = vec![0; with_timeout(stream.read_u16()).await.unwrap().into()];
    stream.read_exact(&mut response).await.unwrap();
    Message::from_vec(&response).unwrap()
}

/// Returns the data of each record as text, sorted.
pub fn record_data(records: &[Record]) -> Vec<String> {
    let mut values: Vec<_> = records
        .iter()
        .map(|record| record.data.to_string())
        .collect();
    values.sort();
    values
}

/// Registers `service` on `node`, with one check in `status`.
async fn register_instance(api: &Api, node: &str, address: &str, service: Value, status: &str) {
    let check = json!({
        "Name": format!("c-{}", service["ID"]),
        "ServiceID": service["ID"],
        "Status": status,
    });
    let body = json!({
        "Node": node,
        "Address": address,
        "NodeMeta": {"rack": "7"},
        "Service": service,
        "Check": check,
    });
    api.put("catalog/register", body).await;
}

/// Starts a server whose catalog has the instances that the lookup tests expect.
async fn start_seeded() -> Api {
    let api = Api::start("east").await;
    let db = |id: &str, address: &str| {
        json!({
            "Service": "db",
            "ID": id,
            "Address": address,
            "Port": 5432,
            "Tags": [id],
            "Weights": {"Passing": 9, "Warning": 2},
        })
    };
    register_instance(&api, "n1", "10.0.0.1", db("primary", ""), "passing").await;
    register_instance(&api, "n1", "10.0.0.1", db("v1.2", "10.0.0.2"), "warning").await;
    register_instance(&api, "n1", "10.0.0.1", db("down", "10.0.0.3"), "critical").await;
    register_instance(&api, "n1", "10.0.0.1", db("six", "2001:db8::1"), "passing").await;
    for (name, address) in [
        ("alias", "primary.db.service.consul"),
        ("outside", "db.example.org"),
        ("loop", "loop.service.consul"),
    ] {
        register_instance(
            &api,
            "n1",
            "10.0.0.1",
            json!({"Service": name, "ID": name, "Address": address}),
            "passing",
        )
        .await;
    }
    let stock = json!({
        "Service": "stock",
        "ID": "s",
        "Port": 1,
        "Partition": "retail",
        "Namespace": "team",
        "Connect": {"Native": true},
    });
    register_instance(&api, "n2", "10.0.0.9", stock, "passing").await;
    api
}

#[tokio::test]
async fn names_resolve_to_the_instances_that_are_not_critical() {
    let api = start_seeded().await;
    let primary = &["1 9 5432 n1.node.east.consul."];
    for (name, record_type, expected) in [
        ("db.service.consul", A, &["10.0.0.1", "10.0.0.2"][..]),
        ("db.service.east.consul", AAAA, &["2001:db8::1"]),
        ("PRIMARY.Db.Service.east.dc.CONSUL", A, &["10.0.0.1"]),
        (
            "v1.2.db.service.consul",
            SRV,
            &["1 2 5432 0a000002.addr.east.consul."],
        ),
        ("_db._primary.consul", SRV, primary),
        ("_db._primary.service.east.consul", SRV, primary),
        ("_db._tcp.east.consul", A, &["10.0.0.1", "10.0.0.2"]),
        ("n1.node.consul", TXT, &["rack=7"]),
        (
            "alias.service.consul",
            A,
            &["10.0.0.1", "primary.db.service.consul."],
        ),
        ("outside.service.consul", A, &["db.example.org."]),
        (
            "stock.service.team.ns.retail.ap.consul",
            SRV,
            &["1 1 1 n2.node.retail.ap.east.dc.consul."],
        ),
        ("stock.connect.team.ns.retail.ap.consul", A, &["10.0.0.9"]),
    ] {
        let response = query_over_tcp(&api, name, record_type).await;
        assert_eq!(record_data(&response.answers), expected, "{name}");
        assert!(response.metadata.authoritative && response.answers[0].ttl == 0);
        assert_eq!(response.answers[0].name.to_ascii(), format!("{name}."));
    }
    for name in [
        "db.service.consul",
        "stock.service.team.ns.retail.ap.consul",
    ] {
        let response = query_over_tcp(&api, name, SRV).await;
        assert_eq!(response.answers.len(), response.additionals.len());
        for glue in response.additionals {
            let direct_response = query_over_tcp(
                &api,
                glue.name.to_ascii().trim_end_matches('.'),
                glue.record_type(),
            )
            .await;
            assert_eq!(direct_response.answers, [glue]);
        }
    }
    assert!(
        query_over_tcp(&api, "loop.service.consul", A)
            .await
            .answers
            .len()
            <= 4
    );
}

#[tokio::test]
async fn negative_responses_have_distinct_codes_and_are_never_cacheable() {
    let api = start_seeded().await;
    for (name, code) in [
        ("primary.db.service.consul", ResponseCode::NoError),
        ("down.db.service.consul", ResponseCode::NXDomain),
        ("_db._udp.consul", ResponseCode::NXDomain),
        ("stock.service.consul", ResponseCode::NXDomain),
        ("zz.addr.consul", ResponseCode::NXDomain),
        ("db.service.west.consul", ResponseCode::ServFail),
        ("example.org", ResponseCode::Refused),
    ] {
        let response = query_over_tcp(&api, name, AAAA).await;
        assert_eq!(
            (response.metadata.response_code, response.answers.len()),
            (code, 0),
            "{name}"
        );
        let expects_soa = matches!(code, ResponseCode::NoError | ResponseCode::NXDomain);
        let is_zero_ttl_soa = |record: &Record| {
            record.record_type() == SOA
                && record.ttl == 0
                && record.data.to_string().ends_with(" 0")
        };
        assert_eq!(
            response.authorities.iter().any(is_zero_ttl_soa),
            expects_soa,
            "{name}"
        );
    }
}

#[tokio::test]
async fn a_response_has_as_many_records_as_fit_the_transport() {
    let api = Api::start("east").await;
    for n in 0..200 {
        api.register(
            json!({"Name": "db", "ID": format!("db{n}"), "Address": format!("10.0.0.{n}")}),
        )
        .await;
    }
    assert_eq!(
        query_over_tcp(&api, "db.service.consul", SRV)
            .await
            .answers
            .len(),
        200
    );
    let mut leading_answers = std::collections::HashSet::new();
    for (edns_payload, min_answers, max_answers) in [
        (None, 3, 3),
        (Some(512), 3, 3),
        (Some(1232), 10, 25),
        (Some(65535), 40, 100),
    ] {
        let mut query = build_query("db.service.consul", SRV);
        query.edns =
            edns_payload.map(|edns_payload| Edns::new().set_max_payload(edns_payload).clone());
        let bytes = send_over_udp(&api, &[&query.to_vec().unwrap()]).await;
        let response = Message::from_vec(&bytes).unwrap();
        assert!(
            (min_answers..=max_answers).contains(&response.answers.len()),
            "{} in {edns_payload:?}",
            response.answers.len()
        );
        assert!(
            bytes.len() <= edns_payload.unwrap_or(512).min(4096).into()
                && !response.metadata.truncation
        );
        assert_eq!(
            (response.additionals.len(), response.edns.is_some()),
            (response.answers.len(), edns_payload.is_some())
        );
        leading_answers.insert(record_data(&response.answers[..3]));
    }
    // The order of the records varies between responses.
    assert!(leading_answers.len() > 1);
}

#[tokio::test]
async fn malformed_packets_get_no_response_larger_than_themselves() {
    let api = Api::start("east").await;
    let query = build_query("consul", SOA).to_vec().unwrap();
    let valid_response = send_over_udp(&api, &[&query]).await;
    // The server ignores the first three packets. Only the truncated query gets a response.
    let format_error = send_over_udp(&api, &[b"", b"short", &valid_response, &query[..14]]).await;
    assert_eq!(
        (
            format_error.len(),
            Message::from_vec(&format_error)
                .unwrap()
                .metadata
                .response_code
        ),
        (12, ResponseCode::FormErr)
    );
    let mut unknown_edns_version = build_query("consul", SOA);
    unknown_edns_version.set_edns(Edns::new().set_version(1).clone());
    let refusal =
        Message::from_vec(&send_over_udp(&api, &[&unknown_edns_version.to_vec().unwrap()]).await)
            .unwrap();
    // Response code 16 is BADVERS.
    assert_eq!(u16::from(refusal.metadata.response_code), 16);
}

#[tokio::test]
async fn dns_uses_the_default_token_for_local_and_imported_services() {
    let east = Api::start("east").await;
    let west = Api::start_with_acls(cluster_builder("west")).await;
    peer(&east.cluster, &west.cluster).await;
    export_and_allow(&east.cluster, "db", "west").await;
    east.register(json!({"Name": "db", "Address": "10.0.0.1", "Port": 1, "Tags": ["primary"]}))
        .await;
    west.register(json!({"Name": "db", "Address": "10.0.0.2"}))
        .await;
    wait_for_imports(&west.cluster, "east", &["db"]).await;
    let names = [
        "db.service.consul",
        "primary.db.service.east.peer.consul",
        "west-server.node.consul",
    ];
    for name in names {
        assert_eq!(
            query_over_tcp(&west, name, A).await.metadata.response_code,
            ResponseCode::NXDomain,
            "{name}"
        );
    }
    let token = west
        .create_token_with_rules(
            "default",
            &[r#"service_prefix "" { policy = "read" }  node_prefix "" { policy = "read" }"#],
        )
        .await;
    west.put("agent/token/default", json!({"Token": token}))
        .await;
    for (name, address) in names.into_iter().zip(["10.0.0.2", "10.0.0.1", "127.0.0.1"]) {
        eventually(async || {
            record_data(&query_over_tcp(&west, name, A).await.answers) == [address]
        })
        .await;
    }
    assert_eq!(
        record_data(
            &query_over_tcp(&west, "_db._tcp.service.east.peer.consul", SRV)
                .await
                .answers
        ),
        ["1 1 1 0a000001.addr.consul."]
    );
}
