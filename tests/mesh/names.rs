//! Tests the parsing, validation and display of names and SPIFFE IDs.

use meshpact::{
    ErrorKind,
    model::{Partition, PeerName, ServiceName, SpiffeId},
};

use crate::support::*;

#[test]
fn every_form_of_spiffe_id_round_trips() {
    for path in [
        "/ns/default/dc/dc1/svc/Web.v1_a",
        "/ap/stores/ns/shop/dc/dc1/svc/web",
        "/ns/default/dc/dc1/svc/a%20b",
        "/gateway/mesh/dc/dc1",
        "/ap/stores/gateway/mesh/dc/dc1",
        "/agent/server/dc/dc1",
        "/agent/client/dc/dc1/id/node-1",
    ] {
        let id = format!("spiffe://td.consul{path}");
        assert_eq!(id.parse::<SpiffeId>().unwrap().to_string(), id);
    }
    let mixed_case: SpiffeId = "spiffe://TD.consul/ap/Default/ns/default/dc/dc1/svc/Web"
        .parse()
        .unwrap();
    assert_eq!(
        mixed_case.to_string(),
        "spiffe://td.consul/ns/default/dc/dc1/svc/Web"
    );
}

#[test]
fn a_malformed_or_oversized_spiffe_id_is_rejected() {
    for rest in [
        "td",
        "/ns/default/dc/dc1/svc/web",
        "user@td/ns/default/dc/dc1/svc/web",
        "td:443/ns/default/dc/dc1/svc/web",
        "td/ns/default/dc/dc1/svc/",
        "td/ns//dc/dc1/svc/web",
        "td/ns/default/dc/dc1/svc/web/",
        "td/ns/default/dc/dc1/svc/web?x",
        "td/ns/default/dc/dc1/svc/..",
        "td/ns/default/dc/dc1/svc/a%2Fb",
        "td/ns/default/dc/dc1/svc/a%0Ab",
        "td/ns/default%2Fdc%2Fdc1%2Fsvc%2Fweb",
        "td/ap/stores/agent/server/dc/dc1",
    ] {
        assert_error(
            format!("spiffe://{rest}").parse::<SpiffeId>(),
            ErrorKind::Invalid,
            "SPIFFE ID",
        );
    }
    assert_error(
        format!("spiffe://{}", "a".repeat(3000)).parse::<SpiffeId>(),
        ErrorKind::TooLarge,
        "2048",
    );
    let agent = |length| {
        format!("spiffe://td/agent/client/dc/dc1/id/{}", "{".repeat(length)).parse::<SpiffeId>()
    };
    assert_eq!(agent(255).unwrap().to_string().parse(), agent(255));
    assert_error(agent(700), ErrorKind::TooLarge, "over 255 bytes");
}

#[tokio::test]
async fn names_are_checked_and_a_bad_one_cannot_forge_a_log_line() {
    for name in [
        "",
        "a/b",
        "*",
        "a*",
        "..",
        " a",
        "a\nINFO forged",
        &"a".repeat(256),
    ] {
        assert!(
            !assert_error(
                name.parse::<ServiceName>(),
                ErrorKind::Invalid,
                "service name"
            )
            .to_string()
            .contains('\n')
        );
    }
    for name in ["West", "-a", "a-", "a.b", "a_b", &"a".repeat(64)] {
        assert_error(name.parse::<PeerName>(), ErrorKind::Invalid, "peer name");
    }
    assert_eq!("Stores".parse::<Partition>().unwrap(), "stores");

    let east = cluster("east").await;
    for name in ["my db", "a..b", "a-.b", "é"] {
        name.parse::<ServiceName>().unwrap();
        assert_error(
            east.workload(name).await,
            ErrorKind::Invalid,
            "cannot be a mesh service's name",
        );
    }
}

#[test]
fn a_target_displays_in_the_command_line_syntax() {
    use meshpact::Target;

    let targets = [
        Target::peer("east", "db").namespace("shop"),
        Target::from("db").partition("retail"),
        "a\nb".into(),
    ];
    assert_eq!(
        targets.map(|target| target.to_string()),
        ["shop/db@east", "retail/default/db", "a\\nb"]
    );
}
