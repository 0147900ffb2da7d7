//! `meshpact exports`: exports services to peers and to other partitions, and lists the exports.

use clap::{Args, Subcommand};
use meshpact::{
    Consumer, Error, ErrorKind, Result,
    model::{ConfigKind, policy::ExportedServices},
};

use crate::{
    client::ClientFlags,
    entry_listing::{print_json, short_name, views},
    output::{self, Format, comma_separated},
    service_name::QualifiedName,
    typos,
};

#[derive(Subcommand)]
pub enum Command {
    /// Export a service, and leave the other exports as they are
    Add(ExportArgs),
    /// Stop exporting a service, and close the connections that depended on the export
    Remove(ExportArgs),
    /// List the exported services and their consumers
    List(Format),
}

#[derive(Args)]
pub struct ExportArgs {
    /// The service, as [NAMESPACE/]NAME, or * for all services
    service: QualifiedName,
    /// The peer that the service is exported to
    #[arg(long, value_name = "NAME", required_unless_present = "to_partition")]
    peer: Option<String>,
    /// The partition of this cluster that the service is exported to, instead of a peer
    #[arg(long, value_name = "NAME", conflicts_with = "peer")]
    to_partition: Option<String>,
}

impl ExportArgs {
    fn consumer(&self) -> Consumer {
        match &self.peer {
            Some(peer) => Consumer::peer(peer),
            None => Consumer::partition(self.to_partition.as_deref().unwrap_or_default()),
        }
    }
}

pub async fn run(command: Command, client: &ClientFlags) -> Result<()> {
    match command {
        Command::Add(args) => {
            let remote = client.connect().await?;
            typos::check_services(&remote, args.service.local_name()).await;
            let exports = remote.exports();
            exports.add(args.service.clone(), args.consumer()).await?;
            output::line("exported")
        }
        Command::Remove(args) => {
            let exports = client.connect().await?.exports();
            let existed = exports
                .remove(args.service.clone(), args.consumer())
                .await?;
            if !existed {
                return Err(Error::new(ErrorKind::NotFound, "there is no such export"));
            }
            output::line("removed")
        }
        Command::List(format) => list(format, client).await,
    }
}

/// Prints one row for each service of each `exported-services` entry.
async fn list(format: Format, client: &ClientFlags) -> Result<()> {
    let config = client.connect().await?.config();
    let entries = config.list(ConfigKind::ExportedServices).await?.get();
    if format.json {
        return print_json(&entries);
    }
    let rows = views::<ExportedServices>(&entries)
        .flat_map(|entry| entry.get_exports())
        .map(|export| {
            let service = short_name(export.get_namespace(), export.get_name());
            let consumers = export.get_consumers();
            [
                service,
                comma_separated(consumers.iter().filter_map(consumer_name)),
            ]
        });
    output::listing(
        ["SERVICE", "TO"],
        rows.collect(),
        "No exports, or none that this token may read. \
         Add one with `meshpact exports add SERVICE --peer NAME`.",
    )
}

/// Returns the kind and the name of a consumer, such as `peer west`.
fn consumer_name(consumer: &Consumer) -> Option<String> {
    let kinds = [
        ("peer", consumer.peer_name()),
        ("partition", consumer.partition_name()),
        ("sameness group", consumer.sameness_group_name()),
    ];
    kinds
        .into_iter()
        .find_map(|(kind, name)| Some(format!("{kind} {}", name?)))
}
