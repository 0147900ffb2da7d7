//! The setup that the Envoy tests share: two peered clusters, in which `east` exports `api` and
//! services in `west` call it.

use std::any::Any;

use meshpact::{
    Cluster, Consumer, Query, Sidecar, Target, Watch,
    model::{Health, Instance, Protocol, Proxy, Service, ServiceKind, Upstream},
};
use serde_json::json;

use super::{application::Application, client::Client, consul::ControlPlane};
use crate::support::{entry_from_json, free_port, listener, peer, wait_for_value, workload};

/// The only service that may call `api`.
pub const ALLOWED: &str = "web";
/// A service that may not call `api`. Its name starts with [`ALLOWED`], to catch prefix matching.
pub const DENIED: &str = "web-guest";

/// Returns the path that the intentions deny even to [`ALLOWED`].
pub fn forbidden_path(protocol: Protocol) -> Option<&'static str> {
    match protocol {
        Protocol::Tcp => None,
        Protocol::Grpc => Some("/interop.Echo/Admin"),
        _ => Some("/admin"),
    }
}

pub fn api() -> Target {
    Target::peer("east", "api")
}

/// How a service is attached to the mesh.
#[derive(Clone, Copy, PartialEq)]
pub enum Attachment {
    Embedded,
    OurSidecar,
    EnvoySidecar,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Gateway {
    Ours,
    Envoy,
}

pub struct Fixture {
    pub east: Cluster,
    pub west: Cluster,
    pub application: Application,
    /// The imported catalog entry through which `west` reaches `api`.
    pub imported: Service,
    _proxies: Vec<Box<dyn Any>>,
}

impl Fixture {
    pub async fn new(protocol: Protocol, gateway: Gateway, service: Attachment) -> Self {
        Self::with_west(
            Cluster::builder("west").start().await.unwrap(),
            protocol,
            gateway,
            service,
        )
        .await
    }

    pub async fn with_west(
        west: Cluster,
        protocol: Protocol,
        gateway: Gateway,
        service: Attachment,
    ) -> Self {
        let east = Cluster::builder("east");
        let east = if gateway == Gateway::Ours {
            east.gateway("127.0.0.1:0")
        } else {
            east
        };
        let east = east.start().await.unwrap();
        let application = Application::default();
        peer(&east, &west).await;
        write_policy(&east, protocol).await;

        let (port, sidecar) = start_api(&east, &application, protocol, service).await;
        let mut proxies = Vec::from_iter(sidecar);
        if gateway == Gateway::Envoy {
            let envoy = ControlPlane::new(&east).await.gateway(protocol, port).await;
            let mut instance = loopback_instance("mesh-gateway", envoy.port);
            instance.service.kind = ServiceKind::MeshGateway;
            east.catalog().register(instance).await.unwrap();
            proxies.push(Box::new(envoy));
        }

        east.exports()
            .add("api", Consumer::peer("west"))
            .await
            .unwrap();
        let imported = wait_for_value(
            west.catalog().instances(Query::new(api()).mesh()).await,
            |instances| instances.len() == 1,
        );
        let imported = imported.await[0].service.clone();
        Self {
            east,
            west,
            application,
            imported,
            _proxies: proxies,
        }
    }

    /// Starts the service `name` in `west`, with `api` as its upstream.
    pub async fn client(&self, name: &str, attachment: Attachment) -> Client {
        match attachment {
            Attachment::Embedded => Client::Embedded(workload(&self.west, name).await),
            Attachment::OurSidecar => {
                let port = free_port();
                let mut upstream = Upstream::new("api".parse().unwrap(), port);
                upstream.destination_peer = Some("east".parse().unwrap());
                let instance =
                    sidecar_instance(name, free_port(), |proxy| proxy.upstreams.push(upstream));
                Client::Proxied {
                    port,
                    _sidecar: start_sidecar(&self.west, &instance).await,
                }
            }
            Attachment::EnvoySidecar => {
                let envoy = ControlPlane::new(&self.west)
                    .await
                    .outbound_sidecar(name, &self.imported)
                    .await;
                Client::Proxied {
                    port: envoy.port,
                    _sidecar: Box::new(envoy),
                }
            }
        }
    }
}

async fn write_policy(east: &Cluster, protocol: Protocol) {
    let mut source = json!({"Name": ALLOWED, "Peer": "west"});
    match forbidden_path(protocol) {
        None => source["Action"] = "allow".into(),
        Some(path) => {
            source["Permissions"] = json!([
                {"Action": "deny", "HTTP": {"PathPrefix": path}},
                {"Action": "allow", "HTTP": {"PathPrefix": "/"}},
            ]);
        }
    }
    for json in [
        json!({"Kind": "service-defaults", "Name": "api", "Protocol": protocol}),
        json!({"Kind": "service-intentions", "Name": "api", "Sources": [source]}),
    ] {
        east.config().write(entry_from_json(json)).await.unwrap();
    }
}

/// Starts `api`. Returns the port on which it accepts mTLS, and its sidecar if it has one.
async fn start_api(
    east: &Cluster,
    application: &Application,
    protocol: Protocol,
    attachment: Attachment,
) -> (u16, Option<Box<dyn Any>>) {
    if attachment == Attachment::Embedded {
        let listener = listener(east, "api").await;
        let port = listener.local_addr().port();
        match protocol {
            Protocol::Tcp => application.serve_streams(listener),
            _ => _ = tokio::spawn(listener.serve_http(application.router())),
        }
        return (port, None);
    }
    let local_port = application.listen().await;
    let registration =
        |port| sidecar_instance("api", port, |proxy| proxy.local_service_port = local_port);
    let (port, sidecar): (_, Box<dyn Any>) = if attachment == Attachment::EnvoySidecar {
        let envoy = ControlPlane::new(east)
            .await
            .inbound_sidecar(protocol, local_port)
            .await;
        (envoy.port, Box::new(envoy))
    } else {
        let port = free_port();
        (port, start_sidecar(east, &registration(port)).await)
    };
    for instance in [loopback_instance("api", local_port), registration(port)] {
        east.catalog().register(instance).await.unwrap();
    }
    (port, Some(sidecar))
}

async fn start_sidecar(cluster: &Cluster, instance: &Instance) -> Box<Sidecar> {
    Box::new(
        Sidecar::start(cluster, Watch::fixed(Some(instance.service.clone())))
            .await
            .unwrap(),
    )
}

fn sidecar_instance(service: &str, port: u16, customize: impl FnOnce(&mut Proxy)) -> Instance {
    let mut proxy = Proxy::new(service.parse().unwrap());
    proxy
        .config
        .insert("bind_address".into(), "127.0.0.1".into());
    customize(&mut proxy);
    let mut instance = loopback_instance(&format!("{service}-sidecar-proxy"), port);
    instance.service.kind = ServiceKind::ConnectProxy;
    instance.service.proxy = Some(proxy.into());
    instance
}

fn loopback_instance(service: &str, port: u16) -> Instance {
    Instance::new(service, format!("127.0.0.1:{port}"))
        .unwrap()
        .with_health(Health::Passing)
}
