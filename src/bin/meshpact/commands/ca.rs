//! `meshpact ca`: rotates, retires and lists the cluster's root certificates.

use clap::Subcommand;
use meshpact::{PeeringState, Remote, Result, Rotation};
use serde::Serialize;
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
    /// List the root certificates, when each expires, and when the trust in an old root ends
    List(Format),
}

/// One root in the output of `ca list`.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct ListedRoot {
    #[serde(rename = "ID")]
    id: String,
    active: bool,
    not_after: String,
    /// When the cluster drops this root, if a rotation has replaced it.
    trusted_until: Option<String>,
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
    let trust_ends = remote.operator().trust_ends().await?;
    let timestamp = |time| {
        let whole_seconds = OffsetDateTime::from(time).replace_nanosecond(0).ok()?;
        whole_seconds.format(&Rfc3339).ok()
    };
    let roots = bundle
        .expiries()
        .enumerate()
        .map(|(index, expiry)| ListedRoot {
            // The first root is the active one, which signs new certificates.
            active: index == 0,
            not_after: timestamp(expiry.at).unwrap_or_default(),
            trusted_until: trust_ends.get(&expiry.name).copied().and_then(timestamp),
            id: expiry.name,
        });
    if format.json {
        return output::json(&roots.collect::<Vec<_>>());
    }
    let rows = roots.map(|root| {
        let usage = if root.active { "signs" } else { "trusted" };
        let trusted_until = root.trusted_until.unwrap_or_default();
        [root.id, usage.into(), root.not_after, trusted_until]
    });
    // The last argument is the note for an empty list. A cluster always has a root, so it is blank.
    output::listing(["ROOT", "USE", "EXPIRES", "TRUST ENDS"], rows.collect(), "")
}
