//! `meshpact intention`, `exports` and `why`: who may call whom, and why not.

use std::{path::PathBuf, str::FromStr};

use clap::{Args, Subcommand};
use meshpact::{Consumer, Error, ErrorKind, Result, Source, Target};

use crate::{args::Format, client::Client, config, grants, output};

#[derive(Subcommand)]
pub enum Intention {
    /// Let one service call another. Either name may be *
    Allow(Pair),
    /// Forbid it, and close its open connections
    Deny(Pair),
    /// Remove the intention for exactly this pair
    Remove(Pair),
    /// List the intentions, each destination's in order of precedence
    List(Format),
    /// Decide the cases in a file, and fail if any is not as expected
    Test { file: PathBuf },
}

#[derive(Subcommand)]
pub enum Exports {
    /// Export a service, and leave the other exports as they are
    Add(Export),
    /// Take that back, and close the connections that it covered
    Remove(Export),
    /// List what is exported, and to whom
    List(Format),
}

#[derive(Args)]
pub struct Pair {
    /// The caller, as [[PARTITION/]NAMESPACE/]NAME, or [NAMESPACE/]NAME@PEER
    source: Name,
    /// The service that it calls, likewise
    destination: Name,
}

#[derive(Args)]
pub struct Export {
    /// [NAMESPACE/]NAME, or * for all
    service: Name,
    /// The peer that gets it
    #[arg(long, value_name = "NAME", required_unless_present = "to_partition")]
    peer: Option<String>,
    /// Or the partition of this cluster
    #[arg(long, value_name = "NAME", conflicts_with = "peer")]
    to_partition: Option<String>,
}

#[derive(Args)]
pub struct Why {
    #[command(flatten)]
    pair: Pair,
    /// This cluster's name for the other one, whichever end lives there. To say which, write NAME@PEER instead
    #[arg(long, value_name = "NAME")]
    peer: Option<String>,
    #[command(flatten)]
    format: Format,
}

/// A service as the program prints it.
#[derive(Clone)]
struct Name {
    typed: String,
    partition: Option<String>,
    namespace: Option<String>,
    name: String,
    peer: Option<String>,
}

pub async fn intention(command: Intention, client: &Client) -> Result<()> {
    let intentions = async || client.connect().await.map(|remote| remote.intentions());
    match command {
        Intention::Test { file } => config::test_intentions(file),
        Intention::List(format) => grants::intentions(format, client).await,
        Intention::Allow(Pair {
            source,
            destination,
        }) => {
            intentions()
                .await?
                .allow(source.clone(), destination.clone())
                .await?;
            output::line(format_args!(
                "allowed {} => {}",
                source.typed, destination.typed
            ))
        }
        Intention::Deny(Pair {
            source,
            destination,
        }) => {
            intentions()
                .await?
                .deny(source.clone(), destination.clone())
                .await?;
            output::line(format_args!(
                "denied {} => {}",
                source.typed, destination.typed
            ))
        }
        Intention::Remove(pair) => removed(
            intentions()
                .await?
                .remove(pair.source, pair.destination)
                .await?,
            "intention",
        ),
    }
}

pub async fn exports(command: Exports, client: &Client) -> Result<()> {
    let exports = async || client.connect().await.map(|remote| remote.exports());
    let consumer = |export: &Export| match &export.peer {
        Some(peer) => Consumer::peer(peer),
        None => Consumer::partition(export.to_partition.as_deref().unwrap_or_default()),
    };
    match command {
        Exports::List(format) => grants::exports(format, client).await,
        Exports::Add(it) => {
            exports()
                .await?
                .add(it.service.clone(), consumer(&it))
                .await?;
            output::line("exported")
        }
        Exports::Remove(it) => removed(
            exports()
                .await?
                .remove(it.service.clone(), consumer(&it))
                .await?,
            "export",
        ),
    }
}

pub async fn why(
    Why {
        pair: Pair {
            source,
            destination,
        },
        peer,
        format,
    }: Why,
    client: &Client,
) -> Result<()> {
    let remote = client.connect().await?;
    let is_a_guess = peer.is_some() && source.peer.is_none() && destination.peer.is_none();
    let diagnosis = match &peer {
        Some(peer) => remote.why_across(peer, source, destination).await?,
        None => remote.why(source, destination).await?,
    };
    if is_a_guess {
        let theirs = if diagnosis.source().peer.is_some() {
            "caller"
        } else {
            "destination"
        };
        tracing::info!("taking the {theirs} to live in the peer; to choose, write NAME@PEER");
    }
    if format.json {
        output::json(&diagnosis)
    } else {
        output::line(&diagnosis)
    }?;
    let failure = |name| {
        Error::new(
            ErrorKind::Unavailable,
            format_args!("the {name} step is broken"),
        )
    };
    diagnosis
        .broken()
        .map_or(Ok(()), |step| Err(failure(&step.name)))
}

fn removed(was_there: bool, what: &str) -> Result<()> {
    match was_there {
        true => output::line("removed"),
        false => Err(Error::new(
            ErrorKind::NotFound,
            format_args!("there is no such {what}"),
        )),
    }
}

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (path, peer) = text
            .rsplit_once('@')
            .map_or((text, None), |(path, peer)| (path, Some(peer.into())));
        let mut parts = path.rsplit('/').map(String::from);
        let (name, namespace, partition) =
            (parts.next().unwrap_or_default(), parts.next(), parts.next());
        match parts.next() {
            None => Ok(Self {
                typed: text.into(),
                partition,
                namespace,
                name,
                peer,
            }),
            Some(_) => Err("it has more parts than PARTITION/NAMESPACE/NAME"),
        }
    }
}

macro_rules! from_name {
    ($($end:ident),+) => {$(
        impl From<Name> for $end {
            fn from(Name { partition, namespace, name, peer, .. }: Name) -> Self {
                let end = peer.map_or_else(|| name.as_str().into(), |peer| Self::peer(&peer, &name));
                let end = namespace.iter().fold(end, |end, namespace| end.namespace(namespace));
                partition.iter().fold(end, |end, partition| end.partition(partition))
            }
        }
    )+};
}

from_name!(Source, Target);
