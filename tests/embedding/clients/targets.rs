//! A target as text, and as the host name in a URI.

use meshpact::{ErrorKind, Target};

use crate::support::assert_error;

fn api() -> Target {
    Target::from("api")
}

#[test]
fn a_target_is_parsed_from_the_text_that_it_displays() {
    for (text, target) in [
        ("api", api()),
        ("api.v2", Target::from("api.v2")),
        ("api@east", Target::peer("east", "api")),
        ("shop/api", api().namespace("shop")),
        (
            "shop/api@east",
            Target::peer("east", "api").namespace("shop"),
        ),
        (
            "retail/shop/api",
            api().namespace("shop").partition("retail"),
        ),
        (
            "retail/default/api",
            api().namespace("default").partition("retail"),
        ),
    ] {
        assert_eq!(text.parse::<Target>().unwrap(), target);
        assert_eq!(target.to_string(), text);
    }
}

#[test]
fn a_partition_without_a_namespace_is_not_read_back_as_a_namespace() {
    let parsed: Target = api().partition("retail").to_string().parse().unwrap();
    assert_eq!(parsed.partition_name(), Some("retail"));
    assert_eq!(parsed.namespace_name(), Some("default"));
}

#[test]
fn the_getters_return_only_the_names_that_are_set() {
    let names = |target: &Target| {
        [
            target.partition_name(),
            target.namespace_name(),
            Some(target.name()),
            target.peer_name(),
        ]
        .map(|name| name.unwrap_or("-"))
        .join(" ")
    };
    assert_eq!(names(&api()), "- - api -");
    assert_eq!(names(&"shop/api@east".parse().unwrap()), "- shop api east");
    assert_eq!(
        names(&"retail/shop/api".parse().unwrap()),
        "retail shop api -"
    );
}

#[test]
fn malformed_text_is_refused_with_an_error_that_quotes_it() {
    for text in [
        "",
        "*",
        "*@east",
        "*/api",
        "@",
        "@east",
        "api@",
        "api@east@west",
        "api@east/shop",
        "/api",
        "shop/",
        "retail//api",
        "/shop/api",
        "a/b/c/d",
        " api",
        "api:80",
        "http://api",
        "caf\u{e9}",
    ] {
        let parsed = text.parse::<Target>();
        assert!(parsed.is_err(), "{text:?} gave {parsed:?}");
        assert_error(parsed, ErrorKind::Invalid, &format!("{text:?}"));
    }
    assert_error(
        "a".repeat(100_000).parse::<Target>(),
        ErrorKind::Invalid,
        "aaa",
    );
}

#[test]
fn a_host_name_follows_consuls_dns_names() {
    let imported = Target::peer("east", "api");
    for (host, target) in [
        ("api", api()),
        ("API.", api()),
        ("api.service.consul", api()),
        ("api.virtual.consul.", api()),
        ("api.east.peer", imported.clone()),
        ("api.service.east.peer.consul", imported.clone()),
        ("api.shop.ns.east.peer", imported.namespace("shop")),
        ("api.shop.ns", api().namespace("shop")),
        ("api.retail.ap", api().partition("retail")),
        (
            "api.virtual.shop.ns.retail.ap.consul",
            api().namespace("shop").partition("retail"),
        ),
        ("api.v2.east.peer", Target::peer("east", "api.v2")),
        // A service may be named like one of the suffixes.
        ("consul", Target::from("consul")),
        ("peer.service.consul", Target::from("peer")),
    ] {
        assert_eq!(Target::from_host(host).unwrap(), target, "{host}");
    }
}

#[test]
fn a_malformed_host_name_is_refused_with_an_error_that_quotes_it() {
    for host in [
        "",
        ".",
        "*",
        ".consul",
        ".east.peer",
        "api..peer",
        "api..ns",
        "api.*.ns",
        "api@east",
        "shop/api",
        "api:80",
        "[::1]",
    ] {
        let parsed = Target::from_host(host);
        assert!(parsed.is_err(), "{host:?} gave {parsed:?}");
        assert_error(parsed, ErrorKind::Invalid, &format!("{host:?}"));
    }
}
