//! Tests the builders and views in `model::policy`. `kinds` compares each builder with its JSON,
//! `removals` tests the methods that remove something, and this file covers errors, and reading and
//! writing through a mesh.

mod kinds;
mod removals;

use std::time::Duration;

use futures_util::future::try_join_all;
use http::Method;
use meshpact::{
    Consumer, EffectSign, ErrorKind, Source, Target,
    model::{Action, ConfigEntry, ConfigKind, Protocol, policy::*},
    parts::ConfigChange,
};
use serde_json::json;

use crate::support::{assert_error, cluster, entry_from_json, instance};

fn in_shop(service: &str) -> Target {
    Target::from(service).namespace("shop")
}

#[test]
fn an_error_names_the_entry_and_the_field() {
    let permit = |permission| {
        ServiceIntentions::new("api")
            .permissions("web", [permission])
            .build()
    };
    let route = |route| {
        ServiceRouter::new("api")
            .route(Route::new())
            .route(route)
            .build()
    };
    let export = |service: Target, peer| {
        ExportedServices::new()
            .export(service, [Consumer::peer(peer)])
            .build()
    };
    let no_filter = Subset::new().filter("");
    let cases = [
        (ServiceDefaults::new("a/b").build(), "Name"),
        (ServiceDefaults::new("").build(), "Name"),
        (
            ServiceDefaults::new(Target::peer("west", "api")).build(),
            "Peer",
        ),
        (ProxyDefaults::new().partition("a b").build(), "Partition"),
        (ServiceIntentions::new("api").build(), "Sources"),
        (
            ServiceIntentions::new("api").allow("web@west").build(),
            "Sources[0].Name",
        ),
        (
            ServiceIntentions::new("api")
                .allow(Source::peer("", "web"))
                .deny("jobs")
                .build(),
            "Sources[0].Peer",
        ),
        (
            permit(Permission::allow()),
            "Sources[0].Permissions[0].HTTP",
        ),
        (
            permit(Permission::allow().path_regex("(")),
            "Sources[0].Permissions[0].HTTP.PathRegex",
        ),
        (
            permit(Permission::allow().path_prefix("/").methods([])),
            "Sources[0].Permissions[0].HTTP.Methods",
        ),
        (
            route(Route::new().header(HeaderMatch::present("a b"))),
            "Routes[1].Match.HTTP.Header[0].Name",
        ),
        (
            route(Route::new().idle_timeout(Duration::from_nanos(15))),
            "Routes[1].Destination.IdleTimeout",
        ),
        (
            route(Route::new().request_timeout(Duration::MAX)),
            "Routes[1].Destination.RequestTimeout",
        ),
        (
            ServiceSplitter::new("api")
                .split(Split::new(f64::NAN))
                .build(),
            "Splits[0].Weight",
        ),
        (
            ServiceSplitter::new("api").split(Split::new(90)).build(),
            "Splits",
        ),
        (
            ServiceResolver::new("api").default_subset("v1").build(),
            "DefaultSubset",
        ),
        (
            ServiceResolver::new("api").subset("v1", no_filter).build(),
            "Subsets.v1.Filter",
        ),
        (
            export("api".into(), "West"),
            "Services[0].Consumers[0].Peer",
        ),
        (
            export(Target::peer("north", "api"), "west"),
            "Services[0].Peer",
        ),
        (
            SamenessGroup::new("all").member(Member::peer("")).build(),
            "Members[0].Peer",
        ),
        (
            GatewayNetworks::new()
                .network(Network::new("lan").cidrs(["10.0.0.1/8"]))
                .build(),
            "Networks[0].CIDRs[0]",
        ),
        (
            MeshConfig::new()
                .incoming_tls_max_version(TlsVersion::V1_1)
                .build(),
            "TLS.Incoming.TLSMaxVersion",
        ),
    ];
    for (result, field) in cases {
        let error = assert_error(result, ErrorKind::Invalid, field);
        assert_eq!(error.field(), Some(field));
    }
    assert_eq!(
        permit(Permission::deny().path_prefix("admin"))
            .unwrap_err()
            .to_string(),
        "service-intentions api: Sources[0].Permissions[0].HTTP.PathPrefix: must start with /"
    );
}

#[test]
fn a_timeout_in_milliseconds_is_rounded_up_and_bounded() {
    let defaults = |timeout| ServiceDefaults::new("api").local_connect_timeout(timeout);
    let short = defaults(Duration::from_micros(1));
    assert_eq!(
        short.get_local_connect_timeout(),
        Some(Duration::from_millis(1))
    );
    assert_eq!(defaults(Duration::ZERO).get_local_connect_timeout(), None);
    assert_error(
        defaults(Duration::MAX).build(),
        ErrorKind::TooLarge,
        "LocalConnectTimeoutMs",
    );
}

#[test]
fn a_view_of_another_kind_is_refused() {
    let entry = MeshConfig::new().build().unwrap();
    assert_error(
        ServiceRouter::try_from(&entry),
        ErrorKind::Invalid,
        "expected service-router, found mesh",
    );
}

#[test]
fn allow_does_not_replace_permissions() {
    let limited =
        ServiceIntentions::new("api").permissions("web", [Permission::allow().path_exact("/")]);
    assert_error(
        limited.clone().allow("web").build(),
        ErrorKind::Conflict,
        "has Permissions",
    );
    let replaced = limited.intention(Intention::allow("web")).build();
    assert_eq!(replaced, ServiceIntentions::new("api").allow("web").build());
}

#[test]
fn changing_a_view_keeps_the_fields_that_have_no_accessor() {
    let defaults = |protocol| {
        entry_from_json(json!({
            "Kind": "service-defaults", "Name": "api", "Protocol": protocol, "Meta": {"note": ""},
            "MaxInboundConnections": 7, "MutualTLSMode": "strict",
            "UpstreamConfig": {"Overrides": [{"Name": "db", "Limits": {"MaxConnections": 3}}]},
        }))
    };
    let view = ServiceDefaults::try_from(&defaults("tcp").with_indexes(4, 5)).unwrap();
    let db = view.get_upstream_overrides().remove(0);
    let changed = view.protocol(Protocol::Grpc).upstream_override(db);
    assert_eq!(changed.build(), Ok(defaults("grpc")));

    let proxy = |config| entry_from_json(json!({"Kind": "proxy-defaults", "Config": config}));
    let view = ProxyDefaults::try_from(&proxy(json!({"protocol": "HTTP", "stats": 1}))).unwrap();
    assert_eq!(view.get_protocol(), Some(Protocol::Http));
    assert_eq!(view.protocol(None).build(), Ok(proxy(json!({"stats": 1}))));

    let intentions = |action| {
        entry_from_json(
            json!({"Kind": "service-intentions", "Name": "api", "Sources": [
                {"Name": "web", "Action": action, "Description": "why", "LegacyMeta": {"by": "ops"}},
            ]}),
        )
    };
    let view = ServiceIntentions::try_from(&intentions("allow")).unwrap();
    assert_eq!(view.deny("web").build(), Ok(intentions("deny")));
}

#[test]
fn a_failover_view_covers_each_form_in_a_file() {
    let entry = entry_from_json(json!({
        "Kind": "service-resolver", "Name": "api", "Subsets": {"v1": {}},
        "Failover": {
            "*": {"Service": "backup"},
            "v1": {"Namespace": "shop", "Targets": [{"Peer": "west"}]},
        },
    }));
    let view = ServiceResolver::try_from(&entry).unwrap();
    let failover = view.get_failover();
    assert_eq!(failover["*"][0].get_service(), Some("backup"));
    assert_eq!(failover["v1"][0].get_namespace(), Some("shop"));
    let emptied = view
        .remove_failover("*")
        .remove_failover("v1")
        .remove_subset("v1");
    assert_eq!(emptied.build(), ServiceResolver::new("api").build());
}

#[tokio::test]
async fn a_source_means_the_same_as_in_the_intentions_handle() {
    let mesh = cluster("east").await;
    let built = ServiceIntentions::new(in_shop("api"))
        .allow("web")
        .deny(Source::from("web").namespace("shop"));
    mesh.intentions()
        .allow("web", in_shop("api"))
        .await
        .unwrap();
    mesh.intentions()
        .deny(Source::from("web").namespace("shop"), in_shop("api"))
        .await
        .unwrap();
    let stored = mesh
        .config()
        .read::<ServiceIntentions>(in_shop("api"))
        .await;
    let stored = stored.unwrap().unwrap();
    let action = |source: Source| stored.get_intention(source).unwrap().get_action();
    assert_eq!(action("web".into()), Some(Action::Allow));
    assert_eq!(
        action(Source::from("web").namespace("shop")),
        Some(Action::Deny)
    );
    assert_eq!(stored.build().unwrap(), built.build().unwrap());
}

#[tokio::test]
async fn several_kinds_are_written_together_or_not_at_all() {
    let mesh = cluster("east").await;
    let config = mesh.config();
    let intentions = ServiceIntentions::new("api")
        .permissions("web", [Permission::allow().methods([Method::GET])]);
    let speaking = |protocol: Protocol| ServiceDefaults::new("api").protocol(protocol);

    let refused = config
        .write((intentions.clone(), speaking(Protocol::Tcp)))
        .await;
    assert_error(refused, ErrorKind::Invalid, "L7 permissions");
    assert!(
        config
            .read::<ServiceDefaults>("api")
            .await
            .unwrap()
            .is_none()
    );

    let entry: ConfigEntry = MeshConfig::new().build().unwrap();
    let others = ["db", "cache"].map(|name| ServiceIntentions::new(name).allow("api"));
    config
        .write((intentions, speaking(Protocol::Http), entry, others))
        .await
        .unwrap();
    let stored = config
        .read::<ServiceDefaults>("api")
        .await
        .unwrap()
        .unwrap();
    assert_eq!(stored.get_protocol(), Some(Protocol::Http));
    let listed = config.list(ConfigKind::ServiceIntentions).await.unwrap();
    assert_eq!(listed.get().len(), 3);
    let verdict = mesh.intentions().check("api", "db").await.unwrap();
    assert!(verdict.is_allowed());
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_updates_all_take_effect() {
    let mesh = cluster("east").await;
    let updates = (0..8).map(|number| {
        let config = mesh.config();
        tokio::spawn(async move {
            let allow = |db: ServiceIntentions| db.allow(format!("caller-{number}"));
            config
                .update(ServiceIntentions::new("db"), allow)
                .await
                .unwrap();
        })
    });
    try_join_all(updates).await.unwrap();
    let stored = mesh.config().read::<ServiceIntentions>("db").await;
    assert_eq!(stored.unwrap().unwrap().get_intentions().len(), 8);
}

#[tokio::test]
async fn an_update_that_cannot_succeed_says_why() {
    let mesh = cluster("east").await;
    let config = mesh.config();
    let renamed = config.update(ServiceDefaults::new("api"), |_| ServiceDefaults::new("db"));
    assert_error(
        renamed.await,
        ErrorKind::Invalid,
        "returned service-defaults db",
    );

    mesh.catalog()
        .register(instance("v1.web", 80))
        .await
        .unwrap();
    let colliding = config.update(ServiceResolver::new("web"), |web| {
        web.subset("v1", Subset::new())
    });
    assert_error(
        colliding.await,
        ErrorKind::Conflict,
        "would share a TLS server name",
    );
}

#[tokio::test]
async fn a_builder_goes_into_the_writers_partition_and_a_view_stays_in_its_own() {
    let mesh = cluster("east").await;
    let retail = mesh.partition("retail").unwrap().config();
    let export =
        |exports: ExportedServices| exports.export("api", [Consumer::partition("default")]);
    retail
        .update(ExportedServices::new(), export)
        .await
        .unwrap();
    retail
        .update(ExportedServices::new(), export)
        .await
        .unwrap();
    let stored = retail
        .read::<ExportedServices>("retail")
        .await
        .unwrap()
        .unwrap();
    assert_eq!(stored.get_partition(), Some("retail"));
    assert_eq!(stored.get_exports().len(), 2);

    mesh.config()
        .write(ServiceDefaults::new("api"))
        .await
        .unwrap();
    let view = mesh.config().read::<ServiceDefaults>("api").await;
    let moved = retail.write(view.unwrap().unwrap()).await;
    assert_error(
        moved,
        ErrorKind::Invalid,
        "belongs to the partition default",
    );
}

#[tokio::test]
async fn a_plans_effects_have_getters() {
    let mesh = cluster("east").await;
    let network = Network::new("lan").cidrs(["10.0.0.0/8"]).gateways(2);
    let changes = ConfigChange::put_all((
        ServiceIntentions::new("db").allow("api"),
        GatewayNetworks::new().network(network),
    ));
    let plan = mesh.config().plan(changes.unwrap()).await.unwrap();
    let effect = |kind| {
        plan.effects()
            .iter()
            .find(|effect| effect.kind() == kind)
            .unwrap()
    };
    assert_eq!(effect("entry").entry(), Some("service-intentions db"));
    let access = effect("access");
    assert_eq!(access.sign(), EffectSign::Gain);
    assert_eq!(access.text(), "api gains access to db");
    assert_eq!(
        [access.caller(), access.service(), access.peer()],
        [Some("api"), Some("db"), None]
    );
    assert!(access.addresses().is_empty());
    let shortage = effect("network");
    assert_eq!(shortage.network(), Some("lan"));
    assert_eq!(
        [shortage.actual_gateways(), shortage.wanted_gateways()],
        [Some(0), Some(2)]
    );
}
