//! `meshpact why`: diagnoses why one service cannot reach another.

use clap::Args;
use meshpact::{Error, ErrorKind, Result};

use crate::{
    client::ClientFlags,
    output::{self, Format},
    service_name::ServicePair,
};

#[derive(Args)]
pub struct WhyArgs {
    #[command(flatten)]
    pair: ServicePair,
    /// The peer that one of the two services is in. The command works out which service that is; to
    /// choose it yourself, write NAME@PEER instead
    #[arg(long, value_name = "NAME")]
    peer: Option<String>,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: WhyArgs, client: &ClientFlags) -> Result<()> {
    let ServicePair {
        source,
        destination,
    } = args.pair;
    let remote = client.connect().await?;
    let is_direction_guessed =
        args.peer.is_some() && source.peer.is_none() && destination.peer.is_none();
    let diagnosis = match &args.peer {
        Some(peer) => remote.why_across(peer, source, destination).await?,
        None => remote.why(source, destination).await?,
    };
    if is_direction_guessed {
        let end_in_peer = if diagnosis.source().peer.is_some() {
            "caller"
        } else {
            "destination"
        };
        tracing::warn!(
            "assuming that the {end_in_peer} is in the peer; to choose, write NAME@PEER"
        );
    }
    if args.format.json {
        output::json(&diagnosis)?;
    } else {
        output::line(&diagnosis)?;
    }
    match diagnosis.broken() {
        Some(step) => Err(Error::new(
            ErrorKind::Unavailable,
            format_args!("the {} step is broken", step.name),
        )),
        None => Ok(()),
    }
}
