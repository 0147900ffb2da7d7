//! `meshpact services`: registers, deregisters and lists services.

use std::{collections::BTreeSet, path::PathBuf};

use clap::Subcommand;
use futures_util::{StreamExt, TryStreamExt};
use meshpact::{
    Error, ErrorKind, Query, Remote, Result,
    model::{Health, ServiceKey},
    parts::Instances,
};
use serde::Serialize;

use crate::{
    client::ClientFlags,
    hints::with_hint,
    input::read_files,
    output::{self, Format, comma_separated},
};

/// How many services `list` looks up at the same time.
const MAX_CONCURRENT_LOOKUPS: usize = 8;
/// How many instance IDs the table shows for each service.
const MAX_LISTED_IDS: usize = 3;

#[derive(Subcommand)]
pub enum Command {
    /// Register the services in HCL or JSON files or directories. All of the files are validated
    /// before any service is registered
    Register {
        /// Service definitions, such as:
        /// service { name = "api"  port = 8080  connect { sidecar_service {} } }
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Remove a service and its sidecar
    Deregister { id: String },
    /// List the services with their health
    List {
        /// List the services that are imported from this peer, instead of the local services
        #[arg(long, value_name = "NAME")]
        peer: Option<String>,
        #[command(flatten)]
        format: Format,
    },
}

/// One service in the output of `services list`.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ServiceSummary {
    name: String,
    namespace: String,
    #[serde(rename = "IDs")]
    ids: Vec<String>,
    instances: usize,
    /// The number of instances whose health is not critical.
    healthy: usize,
    /// The number of healthy proxies, native instances or gateways that accept mesh traffic for the
    /// service.
    mesh_endpoints: usize,
    tags: BTreeSet<String>,
}

pub async fn run(command: Command, client: &ClientFlags) -> Result<()> {
    match command {
        Command::Register { files } => {
            let services = read_files(&files)?.services()?;
            let remote = client.connect().await?;
            for service in &services {
                remote.register_service(service).await?;
                output::line(format_args!("registered {}", service.id()))?;
            }
            Ok(())
        }
        Command::Deregister { id } => {
            client.connect().await?.deregister_service(&id).await?;
            output::line(format_args!("deregistered {id}"))
        }
        Command::List { peer, format } => list(peer.as_deref(), format, client).await,
    }
}

async fn list(peer: Option<&str>, format: Format, client: &ClientFlags) -> Result<()> {
    let remote = client.connect().await?;
    let keys = match peer {
        Some(peer) if remote.peerings().get(peer).await?.get().is_none() => {
            let not_found = Error::new(
                ErrorKind::NotFound,
                format_args!("there is no peering {peer}"),
            );
            return Err(with_hint(&not_found, "see `meshpact peering list`"));
        }
        Some(peer) => remote.catalog().imported_services(peer).await?.get(),
        None => remote.catalog().services().await?.get(),
    };
    let summaries: Vec<_> = futures_util::stream::iter(&*keys)
        .map(|key| ServiceSummary::fetch(&remote, key))
        .buffered(MAX_CONCURRENT_LOOKUPS)
        .try_collect()
        .await?;
    if format.json {
        return output::json(&summaries);
    }
    output::listing(
        ["NAME", "HEALTHY", "MESH ENDPOINTS", "TAGS", "IDS"],
        summaries
            .into_iter()
            .map(ServiceSummary::into_row)
            .collect(),
        "No services, or none that this token may read. \
         A peer's services appear once the peer exports them and they have instances.",
    )
}

impl ServiceSummary {
    async fn fetch(remote: &Remote, key: &ServiceKey) -> Result<Self> {
        let catalog = remote.catalog();
        let instances = catalog.instances(key).await?.get();
        let mesh_endpoints = catalog.instances(Query::new(key).mesh()).await?.get();
        let services = || instances.iter().map(|instance| &instance.service);
        Ok(Self {
            name: key.name.to_string(),
            namespace: key.namespace.to_string(),
            ids: services().map(|service| service.id.clone()).collect(),
            instances: instances.len(),
            healthy: count_healthy(&instances),
            mesh_endpoints: count_healthy(&mesh_endpoints),
            tags: services()
                .flat_map(|service| service.tags.clone())
                .collect(),
        })
    }

    fn into_row(self) -> [String; 5] {
        let name = if self.namespace == "default" {
            self.name
        } else {
            format!("{}/{}", self.namespace, self.name)
        };
        let mut ids = self.ids;
        if ids.len() > MAX_LISTED_IDS {
            ids.truncate(MAX_LISTED_IDS);
            ids.push("…".into());
        }
        [
            name,
            format!("{}/{}", self.healthy, self.instances),
            self.mesh_endpoints.to_string(),
            comma_separated(self.tags),
            comma_separated(ids),
        ]
    }
}

fn count_healthy(instances: &Instances) -> usize {
    instances
        .iter()
        .filter(|instance| instance.health() != Health::Critical)
        .count()
}
