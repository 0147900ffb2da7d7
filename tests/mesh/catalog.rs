//! Tests registering instances in the catalog and querying them.

use std::sync::Arc;

use meshpact::{
    ErrorKind, Query, Target,
    model::{Check, Health, Instance, Node, Proxy, ServiceKind},
};
use serde_json::json;

use crate::support::*;

/// Returns an instance of `db` with `change` applied.
fn db_instance_with(change: impl FnOnce(&mut Instance)) -> Instance {
    let mut instance = instance("db", 1);
    change(&mut instance);
    instance
}

#[tokio::test]
async fn instances_are_found_by_name_tag_and_health() {
    let east = cluster("east").await;
    let catalog = east.catalog();
    catalog
        .register(instance("db", 1).with_tag("primary").with_tag("v2"))
        .await
        .unwrap();
    catalog
        .register(
            instance("db", 2)
                .with_tag("v2")
                .with_health(Health::Warning),
        )
        .await
        .unwrap();
    let third = catalog
        .register(
            instance("db", 3)
                .with_tag("v2")
                .with_health(Health::Critical),
        )
        .await
        .unwrap();
    let ports = async |query: Query| {
        catalog
            .instances(query)
            .await
            .unwrap()
            .get()
            .iter()
            .map(|instance| instance.service.port)
            .collect::<Vec<_>>()
    };

    assert_eq!(ports("DB".into()).await, [1, 2, 3]);
    assert_eq!(ports(Query::new("db").tag("V2").tag("primary")).await, [1]);
    assert_eq!(ports(Query::new("db").healthy()).await, [1, 2]);
    assert!(
        ports(Target::from("db").namespace("other").into())
            .await
            .is_empty()
    );

    catalog.set_health(&third, Health::Passing).await.unwrap();
    assert_eq!(ports(Query::new("db").healthy()).await, [1, 2, 3]);
    let mut node_down = Check::default();
    node_down.id = "node-up".into();
    catalog.set_check(&third, node_down).await.unwrap();
    assert!(
        ports(Query::new("db").healthy()).await.is_empty(),
        "a node's check counts for all on it"
    );
}

#[tokio::test]
async fn a_watch_sees_only_its_own_service_and_only_the_latest_of_many_changes() {
    let east = cluster("east").await;
    let mut db = east.catalog().instances("db").await.unwrap();
    for port in 1..=3 {
        east.catalog().register(instance("db", port)).await.unwrap();
    }
    let seen = with_timeout(db.changed()).await;
    assert_eq!(seen.len(), 3);

    east.catalog().register(instance("cache", 9)).await.unwrap();
    east.catalog().register(instance("db", 3)).await.unwrap();
    assert!(
        Arc::ptr_eq(&seen, &db.get())
            && futures_util::FutureExt::now_or_never(db.changed()).is_none()
    );
}

#[tokio::test]
async fn a_proxy_is_a_mesh_instance_of_its_destination_and_not_a_service() {
    let east = cluster("east").await;
    let mut proxy = instance("db-sidecar-proxy", 21000);
    proxy.service.kind = ServiceKind::ConnectProxy;
    proxy.service.proxy = Some(Proxy::new("db".parse().unwrap()).into());
    for instance in [proxy, instance("db", 1), instance("db", 2).native()] {
        east.catalog().register(instance).await.unwrap();
    }
    let mesh = east
        .catalog()
        .instances(Query::new("db").mesh())
        .await
        .unwrap()
        .get();
    assert_eq!(
        mesh.iter()
            .map(|instance| instance.service.port)
            .collect::<Vec<_>>(),
        [2, 21000]
    );
    assert_eq!(east.catalog().services().await.unwrap().get().len(), 1);
}

#[tokio::test]
async fn a_bad_registration_names_its_field_and_changes_nothing() {
    let east = cluster("east").await;
    let cases = [
        (
            db_instance_with(|instance| instance.service.id.clear()),
            "Service.ID",
        ),
        (
            db_instance_with(|instance| instance.service.address = "0.0.0.0".into()),
            "Service.Address",
        ),
        (
            db_instance_with(|instance| instance.service.peer = Some("west".parse().unwrap())),
            "Service.PeerName",
        ),
        (
            db_instance_with(|instance| instance.service.kind = ServiceKind::ConnectProxy),
            "Service.Proxy.DestinationServiceName",
        ),
        (
            db_instance_with(|instance| {
                _ = instance
                    .service
                    .meta
                    .insert("consul-x".into(), String::new())
            }),
            "Service.Meta",
        ),
        (
            db_instance_with(|instance| instance.service.weights.passing = 0),
            "Service.Weights.Passing",
        ),
        (
            db_instance_with(|instance| Arc::make_mut(&mut instance.node).id = "1".into()),
            "Node.ID",
        ),
        (
            db_instance_with(|instance| {
                instance
                    .checks
                    .push(Check::for_service("other", Health::Passing))
            }),
            "Checks[0].ServiceID",
        ),
        (instance("my db", 1).native(), "Service.Service"),
    ];
    for (instance, field) in cases {
        assert_eq!(
            assert_error(
                east.catalog().register(instance).await,
                ErrorKind::Invalid,
                field
            )
            .field(),
            Some(field)
        );
    }
    assert_eq!(*east.catalog().services().await.unwrap().get(), []);
    assert_error(
        east.catalog()
            .set_health(&instance("db", 1).key(), Health::Passing)
            .await,
        ErrorKind::NotFound,
        "db-10.0.0.1-1",
    );
}

#[tokio::test]
async fn names_that_differ_only_in_case_and_nodes_that_share_an_id_are_refused() {
    let east = cluster("east").await;
    let catalog = east.catalog();
    let (upper, lower) = tokio::join!(
        catalog.register(instance("Web", 1)),
        catalog.register(instance("web", 2))
    );
    assert_error(
        lower,
        ErrorKind::Conflict,
        r#""web" differs only in case from the registered "Web""#,
    );
    catalog.deregister(&upper.unwrap()).await.unwrap();
    catalog.register(instance("web", 2)).await.unwrap();

    let instance_on_node = |name| {
        let mut node = Node::new(name, "10.0.0.1");
        node.id = uuid::Uuid::nil().to_string();
        db_instance_with(|instance| instance.node = node.into())
    };
    catalog.register(instance_on_node("one")).await.unwrap();
    assert_error(
        catalog.register(instance_on_node("two")).await,
        ErrorKind::Conflict,
        r#"the node "one" already has this ID"#,
    );
}

#[tokio::test]
async fn a_crafted_id_cannot_overwrite_another_instance() {
    let east = cluster("east").await;
    for (node, id) in [
        ("a", "b/service/default/c"),
        ("a/service/default/b", "c"),
        ("a", "b%2Fservice%2Fdefault%2Fc"),
    ] {
        let instance = db_instance_with(|instance| {
            instance.node = Node::new(node, "10.0.0.1").into();
            instance.service.id = id.into();
        });
        east.catalog().register(instance).await.unwrap();
    }
    assert_eq!(east.catalog().instances("db").await.unwrap().get().len(), 3);
}

#[test]
fn an_instance_round_trips_in_the_json_format_of_consuls_health_api() {
    let item = json!({
        "Node": {
            "ID": "",
            "Node": "n1",
            "Address": "10.0.0.1",
            "Datacenter": "dc1",
            "TaggedAddresses": {"wan": "192.0.2.1"},
            "Meta": {},
        },
        "Service": {
            "Kind": "connect-proxy",
            "ID": "p",
            "Service": "db-sidecar-proxy",
            "Tags": ["a"],
            "Address": "",
            "Port": 21000,
            "Meta": {},
            "Weights": {"Passing": 2, "Warning": 1},
            "EnableTagOverride": false,
            "Connect": {},
            "Proxy": {"DestinationServiceName": "db", "DestinationServiceID": "db-1"},
            "PeerName": "east",
        },
        "Checks": [{
            "CheckID": "c",
            "Name": "c",
            "Status": "warning",
            "Notes": "",
            "Output": "",
            "ServiceID": "p",
        }],
    });
    let instance: Instance = serde_json::from_value(item.clone()).unwrap();
    assert_eq!(
        (instance.address().unwrap().to_string(), instance.health()),
        ("10.0.0.1:21000".into(), Health::Warning)
    );
    assert_eq!(serde_json::to_value(instance).unwrap(), item);
}
