//! Implements `Catalog` on top of the application's own inventory, and exports those services to a
//! peer. Nothing has to be registered with the mesh.

use std::{collections::BTreeMap, sync::Arc};

use meshpact::{
    Cluster, Consumer, Result, Target, Watch,
    model::{Instance, Scope, ServiceKey},
    parts::{BoxFuture, Catalog, Instances, Publisher},
};

/// The application's existing record of its services: a list of addresses for each name.
type Inventory = BTreeMap<&'static str, Vec<&'static str>>;

/// Presents the inventory as a catalog. A read-only catalog needs only the two methods below.
struct InventoryCatalog(Watch<Inventory>);

impl Catalog for InventoryCatalog {
    fn services(&self, _: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        let names = |inventory: &Inventory| {
            inventory
                .keys()
                .flat_map(|name| name.parse())
                .map(ServiceKey::new)
                .collect()
        };
        Box::pin(async move { Ok(self.0.map(names)) })
    }

    fn instances(&self, service: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        let instances = move |inventory: &Inventory| {
            let name = service.name.as_str();
            let addresses = inventory.get(name).into_iter().flatten();
            addresses
                .flat_map(|address| Instance::new(name, address))
                .map(Into::into)
                .collect()
        };
        Box::pin(async move { Ok(self.0.map(instances)) })
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let inventory = Publisher::new(Inventory::from([("db", vec!["10.0.0.7:5432"])]));
    let east = Cluster::builder("east")
        .catalog(InventoryCatalog(inventory.watch()))
        .start()
        .await?;
    let west = Cluster::builder("west").start().await?;
    west.peerings()
        .establish("east", &east.peerings().generate_token("west").await?)
        .await?;
    east.exports().add("*", Consumer::peer("west")).await?;

    let mut db = west.catalog().instances(Target::peer("east", "db")).await?;
    print_addresses(&db.wait_for(|instances| instances.len() == 1).await)?;

    // A change to the inventory reaches the peer by itself.
    inventory.publish(Inventory::from([(
        "db",
        vec!["10.0.0.7:5432", "10.0.0.8:5432"],
    )]));
    print_addresses(&db.wait_for(|instances| instances.len() == 2).await)
}

fn print_addresses(instances: &[Arc<Instance>]) -> Result<()> {
    let addresses: Result<Vec<_>> = instances
        .iter()
        .map(|instance| Ok(instance.address()?.to_string()))
        .collect();
    println!("west sees east's db at {}", addresses?.join(", "));
    Ok(())
}
