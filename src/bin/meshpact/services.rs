//! `meshpact services`.

use std::collections::BTreeSet;

use futures_util::{StreamExt, TryStreamExt};
use meshpact::{
    Error, ErrorKind, Query, Remote, Result,
    model::{Health, ServiceKey},
    parts::Instances,
};
use serde::Serialize;

use crate::{
    args,
    client::{Client, advise},
    output, read_files,
};

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Summary {
    name: String,
    namespace: String,
    #[serde(rename = "IDs")]
    ids: Vec<String>,
    instances: usize,
    healthy: usize,
    /// Healthy proxies, native instances or gateways through which it can be called.
    mesh_endpoints: usize,
    tags: BTreeSet<String>,
}

pub async fn run(command: args::Services, client: &Client) -> Result<()> {
    match command {
        args::Services::Register { files } => {
            let (services, remote) = (read_files(&files)?.services()?, client.connect().await?);
            for service in &services {
                remote.register_service(service).await?;
                output::line(format_args!("registered {}", service.id()))?;
            }
            Ok(())
        }
        args::Services::Deregister { id } => {
            client.connect().await?.deregister_service(&id).await?;
            output::line(format_args!("deregistered {id}"))
        }
        args::Services::List { peer, format } => {
            let remote = client.connect().await?;
            let keys = match &peer {
                Some(peer) if remote.peerings().get(peer).await?.get().is_none() => {
                    let missing = Error::new(
                        ErrorKind::NotFound,
                        format_args!("there is no peering {peer}"),
                    );
                    return Err(advise(&missing, "see `meshpact peering list`"));
                }
                Some(peer) => remote.catalog().imported_services(peer).await?.get(),
                None => remote.catalog().services().await?.get(),
            };
            let summaries: Vec<_> = futures_util::stream::iter(&*keys)
                .map(|key| summarize(&remote, key))
                .buffered(8)
                .try_collect()
                .await?;
            if format.json {
                return output::json(&summaries);
            }
            let row = |it: Summary| {
                let name = if it.namespace == "default" {
                    it.name
                } else {
                    format!("{}/{}", it.namespace, it.name)
                };
                [
                    name,
                    format!("{}/{}", it.healthy, it.instances),
                    it.mesh_endpoints.to_string(),
                    output::joined(it.tags),
                    first_few(&it.ids),
                ]
            };
            let if_empty = "No services, or none that this token may read. A peer's appear once it exports them and they have instances.";
            output::listing(
                ["NAME", "HEALTHY", "MESH ENDPOINTS", "TAGS", "IDS"],
                summaries.into_iter().map(row).collect(),
                if_empty,
            )
        }
    }
}

async fn summarize(remote: &Remote, key: &ServiceKey) -> Result<Summary> {
    let healthy = |instances: &Instances| {
        instances
            .iter()
            .filter(|instance| instance.health() != Health::Critical)
            .count()
    };
    let instances = remote.catalog().instances(key).await?.get();
    Ok(Summary {
        name: key.name.to_string(),
        namespace: key.namespace.to_string(),
        ids: instances
            .iter()
            .map(|instance| instance.service.id.clone())
            .collect(),
        instances: instances.len(),
        healthy: healthy(&instances),
        mesh_endpoints: healthy(
            &remote
                .catalog()
                .instances(Query::new(key).mesh())
                .await?
                .get(),
        ),
        tags: instances
            .iter()
            .flat_map(|instance| instance.service.tags.clone())
            .collect(),
    })
}

fn first_few(ids: &[String]) -> String {
    output::joined(
        ids.iter()
            .map(String::as_str)
            .take(3)
            .chain((ids.len() > 3).then_some("…")),
    )
}
