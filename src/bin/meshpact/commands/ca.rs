//! `meshpact ca`: rotates, retires and lists the cluster's root certificates.

use clap::Subcommand;
use meshpact::{PeeringState, Remote, Result, Rotation};
use serde_json::json;
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::{
    client::ClientFlags,
    output::{self, Format},
};

#[derive(Subcommand)]
pub enum Command {
    /// Replace the root certificate and its key, without interrupting traffic or needing a restart
    ///
    /// Peers receive the new root before it signs anything. A peer that is disconnected also
    /// accepts the new root, because the old root cross-signs it. The old root stays trusted for
    /// six days.
    Rotate {
        /// Keep the key, and renew the root for ten years
        #[arg(long)]
        same_key: bool,
    },
    /// Stop trusting the old roots now, for example after a key was stolen. Connections that were
    /// authenticated under those roots are closed
    Retire,
    /// List the root certificates and their expiry times
    List(Format),
}

pub async fn run(command: Command, client: &ClientFlags) -> Result<()> {
    match command {
        Command::List(format) => list_roots(&client.connect().await?, format).await,
        Command::Rotate { same_key: true } => rotate(Rotation::SameKey, client).await,
        Command::Rotate { same_key: false } => rotate(Rotation::NewKey, client).await,
        Command::Retire => rotate(Rotation::RetireOld, client).await,
    }
}

/// Performs `rotation`, notes each peer that is disconnected, and prints the resulting roots.
async fn rotate(rotation: Rotation, client: &ClientFlags) -> Result<()> {
    let remote = client.connect_to_whole_cluster().await?;
    remote.identity().rotate(rotation).await?;
    // Ignore a failure to list the peerings, because the ACL token may lack the permission to read
    // peerings.
    if let Ok(peerings) = remote.peerings().list().await {
        for peering in peerings.get().iter() {
            if matches!(
                peering.state,
                PeeringState::Failing | PeeringState::Establishing
            ) {
                output::note(format_args!(
                    "The peer {} is disconnected, and will get these roots when it reconnects.",
                    peering.name
                ));
            }
        }
    }
    list_roots(&remote, Format { json: false }).await
}

async fn list_roots(remote: &Remote, format: Format) -> Result<()> {
    let bundle = remote.identity().roots().await?.get();
    let roots = bundle.expiries().enumerate().map(|(index, expiry)| {
        // The first root is the active one, which signs new certificates.
        let is_active = index == 0;
        let not_after = OffsetDateTime::from(expiry.at).format(&Rfc3339);
        (expiry.name, is_active, not_after.unwrap_or_default())
    });
    if format.json {
        let objects = roots.map(|(id, is_active, not_after)| {
            json!({"ID": id, "Active": is_active, "NotAfter": not_after})
        });
        return output::json(&objects.collect::<Vec<_>>());
    }
    let rows = roots.map(|(id, is_active, not_after)| {
        let usage = if is_active { "signs" } else { "trusted" };
        [id, usage.into(), not_after]
    });
    // The last argument is the note for an empty list. A cluster always has a root, so it is blank.
    output::listing(["ROOT", "USE", "EXPIRES"], rows.collect(), "")
}
