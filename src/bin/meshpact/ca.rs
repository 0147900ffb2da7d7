//! `meshpact ca`.

use clap::Subcommand;
use meshpact::{PeeringState, Remote, Result, Rotation};
use serde_json::json;
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::{args::Format, client::Client, output};

#[derive(Subcommand)]
pub enum Command {
    /// Replace the root with one on a new key. No call fails, and nothing needs a restart
    ///
    /// Peers are sent the new root before it signs anything. One that is away accepts it all the same, because
    /// the old root cross-signs it. The old root stays trusted for six days.
    Rotate {
        /// Keep the key, and renew the root for ten years
        #[arg(long)]
        same_key: bool,
    },
    /// Stop trusting earlier roots now, as after the theft of a key. Connections made under them close
    Retire,
    /// List the roots, and when each expires
    List(Format),
}

pub async fn run(command: Command, client: &Client) -> Result<()> {
    let rotation = match command {
        Command::List(format) => return list(&client.connect().await?, format.json).await,
        Command::Rotate { same_key: true } => Rotation::SameKey,
        Command::Rotate { same_key: false } => Rotation::NewKey,
        Command::Retire => Rotation::RetireOld,
    };
    let remote = client.connect_to_whole_cluster().await?;
    remote.identity().rotate(rotation).await?;
    // The token may not be one that reads peerings.
    let peerings = remote
        .peerings()
        .list()
        .await
        .map(|all| all.get())
        .unwrap_or_default();
    for away in peerings
        .iter()
        .filter(|it| matches!(it.state, PeeringState::Failing | PeeringState::Establishing))
    {
        output::note(format_args!(
            "The peer {} is away, and gets these roots when it returns.",
            away.name
        ));
    }
    list(&remote, false).await
}

async fn list(remote: &Remote, as_json: bool) -> Result<()> {
    let bundle = remote.identity().roots().await?.get();
    let roots = bundle.expiries().enumerate().map(|(place, root)| {
        (
            root.name,
            place == 0,
            OffsetDateTime::from(root.at)
                .format(&Rfc3339)
                .unwrap_or_default(),
        )
    });
    if as_json {
        let item = |(id, signs, expiry)| json!({"ID": id, "Active": signs, "NotAfter": expiry});
        return output::json(&Vec::from_iter(roots.map(item)));
    }
    let row = |(id, signs, expiry)| [id, if signs { "signs" } else { "trusted" }.into(), expiry];
    output::listing(["ROOT", "USE", "EXPIRES"], roots.map(row).collect(), "")
}
