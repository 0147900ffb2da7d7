//! `meshpact peering`: creates, lists and deletes peerings with other clusters.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use clap::{Args, Subcommand};
use meshpact::{
    Error, ErrorKind, EstablishRequest, Peering, PeeringState, Remote, Result, Token, TokenRequest,
    model::Period,
};

use crate::{
    client::ClientFlags,
    hints::with_hint,
    input::read_at_most,
    output::{self, Format, comma_separated},
};

#[derive(Subcommand)]
pub enum Command {
    /// Print a single-use token with which another cluster can peer with this cluster
    #[command(alias = "generate-token")]
    Token {
        /// The name by which this cluster will know the peer
        name: String,
        /// An address for the peer to dial, instead of this cluster's advertised address
        #[arg(long, value_name = "HOST:PORT")]
        external_address: Vec<String>,
        /// Make the token expire if it is not used within this time, such as 1h
        #[arg(long, value_name = "DURATION")]
        expires_in: Option<Period>,
        #[command(flatten)]
        peer: PeerFlags,
    },
    /// Peer with the cluster that issued a token
    Establish {
        /// The name by which this cluster will know the peer
        name: String,
        /// The file with the token
        #[arg(value_name = "TOKEN_FILE")]
        file: PathBuf,
        #[command(flatten)]
        peer: PeerFlags,
    },
    /// List the peerings
    List(Format),
    /// Show one peering
    Read {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// End a peering, and remove the services that were imported through it
    Delete { name: String },
}

#[derive(Args)]
pub struct PeerFlags {
    /// The peer is Consul Enterprise, so services outside the default namespace may be sent to it
    #[arg(long)]
    peer_has_namespaces: bool,
}

impl PeerFlags {
    fn meta(&self) -> BTreeMap<String, String> {
        let pair = ("namespaces".into(), "true".into());
        BTreeMap::from_iter(self.peer_has_namespaces.then_some(pair))
    }
}

pub async fn run(command: Command, client: &ClientFlags) -> Result<()> {
    match command {
        Command::Token {
            name,
            external_address,
            expires_in,
            peer,
        } => {
            let mut request = TokenRequest::new(&name);
            for address in &external_address {
                request = request.external_address(address);
            }
            request.expires_in = expires_in.map(Into::into);
            request.meta = peer.meta();
            output::make_stdout_private();
            let peerings = client.connect().await?.peerings();
            output::line(peerings.generate_token(request).await?.expose())
        }
        Command::Establish { name, file, peer } => establish(&name, &file, &peer, client).await,
        Command::List(format) => list(format, client).await,
        Command::Read { name, format } => {
            let peering = get_peering(&client.connect().await?, &name).await?;
            if format.json {
                output::json(&peering)
            } else {
                print_details(&peering)
            }
        }
        Command::Delete { name } => {
            let remote = client.connect().await?;
            // Look the peering up first, so that a mistyped name is reported.
            get_peering(&remote, &name).await?;
            remote.peerings().delete(&name).await?;
            output::line(format_args!("deleted {name}"))
        }
    }
}

async fn establish(
    name: &str,
    token_file: &Path,
    peer: &PeerFlags,
    client: &ClientFlags,
) -> Result<()> {
    let token = read_token(token_file)?;
    let remote = client.connect().await?;
    let mut request = EstablishRequest::new(name.parse()?, token);
    request.meta = peer.meta();
    let result = remote.peerings().establish_with(request).await;
    result.map_err(|error| match error.kind() {
        ErrorKind::Unavailable => with_hint(
            &error,
            "this server must be able to reach the token's address, which is the other server's \
             --advertise or --grpc-addr, or its gateway's --wan-address or --address. If one cluster \
             is behind a NAT, generate the token in the other",
        ),
        _ => error,
    })?;
    let state = get_peering(&remote, name).await?.state;
    output::line(format_args!("{name}: {state}"))
}

async fn list(format: Format, client: &ClientFlags) -> Result<()> {
    let peerings = client.connect().await?.peerings().list().await?.get();
    if format.json {
        return output::json(&peerings);
    }
    let rows = peerings.iter().map(|peering| {
        [
            peering.name.to_string(),
            peering.state.to_string(),
            peering.imported_services.len().to_string(),
            peering.exported_services.len().to_string(),
            data_age(peering),
            current_problem(peering).unwrap_or_default(),
        ]
    });
    output::listing(
        ["NAME", "STATE", "IMPORTS", "EXPORTS", "DATA AGE", "PROBLEM"],
        rows.collect(),
        "No peerings. Start one with `meshpact peering token NAME`.",
    )
}

/// Fetches the peering called `name`, and fails if there is none.
async fn get_peering(remote: &Remote, name: &str) -> Result<Peering> {
    Option::clone(&remote.peerings().get(name).await?.get()).ok_or_else(|| {
        let not_found = Error::new(
            ErrorKind::NotFound,
            format_args!("there is no peering {name}"),
        );
        with_hint(&not_found, "see `meshpact peering list`")
    })
}

fn read_token(path: &Path) -> Result<Token> {
    // Read one byte too many, so that `Token::from_bytes` can reject a file that is too large.
    let bytes = read_at_most(path, Token::MAX_BYTES + 1).map_err(|cause| {
        let message = if path.to_str().is_some_and(looks_like_token) {
            // The user passed the token instead of a file name. Don't echo the secret into a log.
            "give the name of a file that holds the token, or - for standard input".into()
        } else {
            format!("{}: {cause}", path.display())
        };
        Error::new(ErrorKind::Invalid, message)
    })?;
    Token::from_bytes(&bytes)
}

/// Returns whether `argument` is probably a peering token. A token is long, and is a JSON object in
/// base64, which starts with `eyJ`.
fn looks_like_token(argument: &str) -> bool {
    argument.trim_matches('"').starts_with("eyJ") || argument.len() > 512
}

fn print_details(peering: &Peering) -> Result<()> {
    let mut fields = vec![
        ("Name", peering.name.to_string()),
        ("State", peering.state.to_string()),
        ("Datacenter", peering.remote_datacenter.clone()),
        ("Dials", comma_separated(&peering.addresses)),
        ("Imports", comma_separated(&*peering.imported_services)),
        ("Exports", comma_separated(&*peering.exported_services)),
        ("Data age", data_age(peering)),
        ("Last error", peering.last_error.clone().unwrap_or_default()),
    ];
    for tunnel in &peering.tunnels {
        fields.push(("Tunnel", tunnel.to_string()));
    }
    for (subject, problem) in peering.problems.iter() {
        fields.push(("Problem", format!("{subject}: {problem}")));
    }
    output::table(
        fields
            .into_iter()
            .map(|(label, value)| [label.into(), value]),
    )
}

/// Formats the time since the last message from the peer, in seconds. Returns an empty string if no
/// message has arrived.
fn data_age(peering: &Peering) -> String {
    peering
        .data_age()
        .map(|age| format!("{}s", age.as_secs()))
        .unwrap_or_default()
}

/// Returns what is wrong with the peering now. `last_error` counts only while the peering is
/// failing, because it remains set after the peering has recovered.
fn current_problem(peering: &Peering) -> Option<String> {
    if peering.state == PeeringState::Failing {
        return peering.last_error.clone();
    }
    let (subject, problem) = peering.problems.iter().next()?;
    Some(format!("{subject}: {problem}"))
}
