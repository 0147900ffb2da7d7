//! `meshpact peering`.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use meshpact::{Error, ErrorKind, Peering, PeeringState, Remote, Result, Token, TokenRequest};

use crate::{
    args,
    client::{Client, advise},
    output::{self, joined},
};

pub async fn run(command: args::Peering, client: &Client) -> Result<()> {
    match command {
        args::Peering::Token {
            name,
            external_address,
            expires_in,
        } => {
            let mut request = external_address
                .iter()
                .fold(TokenRequest::new(&name), TokenRequest::external_address);
            request.expires_in = expires_in.map(Into::into);
            output::make_private();
            output::line(
                client
                    .connect()
                    .await?
                    .peerings()
                    .generate_token(request)
                    .await?
                    .expose(),
            )
        }
        args::Peering::Establish { name, file } => {
            let (token, remote) = (read_token(&file)?, client.connect().await?);
            remote.peerings().establish(&name, &token).await.map_err(|error| match error.kind() {
                ErrorKind::Unavailable => advise(
                    &error,
                    "the other server's --grpc-addr must be reachable from this one; see its --advertise",
                ),
                _ => error,
            })?;
            output::line(format_args!(
                "{name}: {}",
                find(&remote, &name).await?.state
            ))
        }
        args::Peering::List(format) => {
            let peerings = client.connect().await?.peerings().list().await?.get();
            if format.json {
                return output::json(&peerings);
            }
            let row = |it: &Peering| {
                let (imports, exports) = (
                    it.imported_services.len().to_string(),
                    it.exported_services.len().to_string(),
                );
                [
                    it.name.to_string(),
                    it.state.to_string(),
                    imports,
                    exports,
                    age(it),
                    trouble(it),
                ]
            };
            let headings = ["NAME", "STATE", "IMPORTS", "EXPORTS", "DATA AGE", "PROBLEM"];
            output::listing(
                headings,
                peerings.iter().map(row).collect(),
                "No peerings. Start one with `meshpact peering token NAME`.",
            )
        }
        args::Peering::Read { name, format } => {
            let peering = find(&client.connect().await?, &name).await?;
            if format.json {
                output::json(&peering)
            } else {
                describe(&peering)
            }
        }
        args::Peering::Delete { name } => {
            let remote = client.connect().await?;
            find(&remote, &name).await?;
            remote.peerings().delete(&name).await?;
            output::line(format_args!("deleted {name}"))
        }
    }
}

async fn find(remote: &Remote, name: &str) -> Result<Peering> {
    let missing = || {
        advise(
            &Error::new(
                ErrorKind::NotFound,
                format_args!("there is no peering {name}"),
            ),
            "see `meshpact peering list`",
        )
    };
    Option::clone(&remote.peerings().get(name).await?.get()).ok_or_else(missing)
}

fn read_token(path: &Path) -> Result<Token> {
    let mut bytes = Vec::new();
    let mut read = |input: &mut dyn Read| {
        input
            .take(Token::MAX_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
    };
    let outcome = if path.as_os_str() == "-" {
        read(&mut io::stdin())
    } else {
        File::open(path).and_then(|mut file| read(&mut file))
    };
    outcome.map_err(|cause| {
        match path
            .to_str()
            .is_some_and(|text| text.trim_matches('"').starts_with("eyJ") || text.len() > 512)
        {
            // That was the token itself, and must not be echoed into a log.
            true => Error::new(
                ErrorKind::Invalid,
                "give the name of a file that holds the token, or - for standard input",
            ),
            false => Error::new(
                ErrorKind::Invalid,
                format_args!("{}: {cause}", path.display()),
            ),
        }
    })?;
    Token::from_bytes(&bytes)
}

fn describe(peering: &Peering) -> Result<()> {
    let fields = [
        ("Name", peering.name.to_string()),
        ("State", peering.state.to_string()),
        ("Datacenter", peering.remote_datacenter.clone()),
        ("Dials", joined(&peering.addresses)),
        ("Imports", joined(&*peering.imported_services)),
        ("Exports", joined(&*peering.exported_services)),
        ("Data age", age(peering)),
        ("Last error", peering.last_error.clone().unwrap_or_default()),
    ];
    let problems = peering
        .problems
        .iter()
        .map(|(name, problem)| ("Problem", format!("{name}: {problem}")));
    output::table(
        fields
            .into_iter()
            .chain(problems)
            .map(|(name, value)| [name.into(), value]),
    )
}

fn age(peering: &Peering) -> String {
    peering
        .data_age()
        .map(|age| format!("{}s", age.as_secs()))
        .unwrap_or_default()
}

/// What is wrong now, as opposed to what once was.
fn trouble(peering: &Peering) -> String {
    match peering.state {
        PeeringState::Failing => peering.last_error.clone().unwrap_or_default(),
        _ => peering
            .problems
            .iter()
            .next()
            .map(|(name, problem)| format!("{name}: {problem}"))
            .unwrap_or_default(),
    }
}
