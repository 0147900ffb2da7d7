//! Helpers that start the cluster `east`, peer it with the scripted peer `far`, and inspect the
//! cluster's resulting state.

use meshpact::{Cluster, ClusterBuilder, Consumer, Peering, PeeringState, Target, model::Instance};

use super::*;

/// The role of the real cluster in a peering. The scripted peer takes the other role.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Acceptor,
    Dialer,
}

pub const ROLES: [Role; 2] = [Role::Acceptor, Role::Dialer];

pub fn builder() -> ClusterBuilder {
    Cluster::builder("east").peering_port("127.0.0.1:0")
}

pub async fn cluster() -> Cluster {
    builder().start().await.unwrap()
}

pub async fn peered(role: Role) -> (Cluster, Call) {
    let east = cluster().await;
    let far = peer_with(&east, "far", role, &Identity::random()).await;
    (east, far)
}

/// Peers `east` with a scripted peer called `name`, and returns the open stream. The cluster has
/// sent its subscriptions, but the scripted peer has not subscribed to anything.
pub async fn peer_with(
    east: &Cluster,
    name: &'static str,
    role: Role,
    identity: &Identity,
) -> Call {
    match role {
        Role::Acceptor => {
            let dialer = Dialer::with_new_token(east, name).await;
            dialer
                .open(&dialer.exchange_secret().await.unwrap())
                .await
                .unwrap()
        }
        Role::Dialer => {
            let mut acceptor = Acceptor::start(identity).await;
            acceptor.establish(east, name, &acceptor.token()).await;
            acceptor.accept_stream().await
        }
    }
}

/// Waits until the peering `far` meets `condition`, and returns it.
pub async fn wait_for_peering(east: &Cluster, condition: impl Fn(&Peering) -> bool) -> Peering {
    let watch = east.peerings().get("far").await.unwrap();
    Option::clone(&*until(watch, |peering| peering.as_ref().is_some_and(&condition)).await).unwrap()
}

pub async fn wait_for_state(east: &Cluster, state: PeeringState) -> Peering {
    wait_for_peering(east, |peering| peering.state == state).await
}

/// Returns the IDs of the instances of `target` in the catalog.
pub async fn instance_ids(east: &Cluster, target: Target) -> Vec<String> {
    east.catalog()
        .instances(target)
        .await
        .unwrap()
        .get()
        .iter()
        .map(|instance| instance.service.id.clone())
        .collect()
}

pub fn imported_target(service: &str) -> Target {
    Target::peer("far", service)
}

pub fn local_instance(service: &str, port: u16) -> Instance {
    Instance::new(service, format!("192.0.2.1:{port}")).unwrap()
}

pub async fn export_to_far(east: &Cluster, service: impl Into<Target>) {
    east.exports()
        .add(service, Consumer::peer("far"))
        .await
        .unwrap();
}
