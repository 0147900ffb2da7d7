//! `meshpact why`: diagnoses why one service cannot reach another.

use clap::Args;
use meshpact::{Diagnosis, Error, ErrorKind, Mesh, Result};

use crate::{
    client::ClientFlags,
    hints::with_hint,
    output::{self, Format},
    service_name::ServicePair,
};

const NO_SERVER_HINT: &str = "`why` needs the servers' data. If this is an agent that has lost its \
                              servers, fix that first, or ask a server with --http-addr. Running \
                              proxies keep using the data that they have";
const NO_IDENTITY_HINT: &str = "--call takes a certificate of the source, for which the token needs \
                                service:write on the source. Without --call, `why` only reads";

#[derive(Args)]
pub struct WhyArgs {
    #[command(flatten)]
    pair: ServicePair,
    /// The peer that one of the two services is in. The command works out which service that is; to
    /// choose it yourself, write NAME@PEER instead
    #[arg(long, value_name = "NAME")]
    peer: Option<String>,
    /// Also connect from this machine with the identity of SOURCE, which reveals a firewall. No data
    /// is sent. With ACLs, the token needs service:write on SOURCE
    #[arg(long)]
    call: bool,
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
    let result = match &args.peer {
        Some(peer) => remote.why_across(peer, source, destination).await,
        None => remote.why(source, destination).await,
    };
    let mut diagnosis = result.map_err(|error| match error.kind() {
        ErrorKind::Unavailable | ErrorKind::TimedOut => with_hint(&error, NO_SERVER_HINT),
        _ => error,
    })?;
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
    if args.call {
        diagnosis = make_call(&remote, diagnosis).await?;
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

/// Adds the outcome of a real connection to `diagnosis`.
async fn make_call(mesh: &Mesh, diagnosis: Diagnosis) -> Result<Diagnosis> {
    if diagnosis.broken().is_some() {
        output::note("--call: no connection is made while a step is broken");
    }
    let result = mesh.check_call(diagnosis).await;
    result.map_err(|error| match error.kind() {
        ErrorKind::Denied => with_hint(&error, NO_IDENTITY_HINT),
        _ => error,
    })
}
