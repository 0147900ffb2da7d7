//! The catalog that the scenarios share: services of 100 instances each, on 1,000 nodes.

use futures_util::future::try_join_all;
use meshpact::model::{Health, Instance, Node, Service};

use crate::{Outcome, registrar::Registrar};

pub const INSTANCES_PER_SERVICE: usize = 100;
const NODES: usize = 1000;
/// How many connections register instances in parallel.
const REGISTRARS: usize = 32;

/// Builds instance `number` of `service`. Nothing ever connects to its address.
pub fn instance(service: usize, number: usize) -> Outcome<Instance> {
    let node = (service * INSTANCES_PER_SERVICE + number) % NODES;
    let node = Node::new(
        &format!("node-{node}"),
        &format!("127.1.{}.{}", node / 250, node % 250 + 1),
    );
    let mut service = Service::new(format!("svc-{service}").parse()?);
    service.port = 20_000;
    Ok(Instance::on_node(node, service)
        .with_tag("v1")
        .with_health(Health::Passing))
}

/// Builds every instance of the first `services` services.
pub fn instances(services: usize) -> impl Iterator<Item = Outcome<Instance>> {
    (0..services)
        .flat_map(|service| (0..INSTANCES_PER_SERVICE).map(move |number| instance(service, number)))
}

/// Registers every instance of the first `services` services, through registrars from `connect`.
pub async fn fill(services: usize, connect: impl AsyncFn() -> Outcome<Registrar>) -> Outcome<()> {
    let register_share = async |first| {
        let mut registrar = connect().await?;
        for index in (first..services * INSTANCES_PER_SERVICE).step_by(REGISTRARS) {
            let instance = instance(index / INSTANCES_PER_SERVICE, index % INSTANCES_PER_SERVICE)?;
            registrar.put(instance).await?;
        }
        Outcome::Ok(())
    };
    try_join_all((0..REGISTRARS).map(register_share)).await?;
    Ok(())
}
