//! `meshpact acl`. The doc comments on its arguments are its help.

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

use clap::{Args, Subcommand};
use meshpact::{
    Error, ErrorKind, Result,
    acl::{AclHandle, Link, Policy, Record, Role, ServiceIdentity, Token},
    model::Period,
};

use crate::{
    args::Format,
    client::{Client, advise},
    output::{self, joined},
    read_text,
};

const MAX_FILE_BYTES: usize = 512 << 10;

#[derive(Subcommand)]
pub enum Command {
    /// Print the secret of the first token, which may do everything. This works once
    Bootstrap(Format),
    /// Named sets of rules
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Named sets of policies and service identities
    #[command(subcommand)]
    Role(RoleCommand),
    /// Secrets, and what their bearers may do
    #[command(subcommand)]
    Token(TokenCommand),
    /// Set the token of requests that show none, at this one server or agent
    DefaultToken {
        /// The file with its secret. An empty one unsets it
        #[arg(value_name = "TOKEN_FILE")]
        file: PathBuf,
    },
    /// Set the token of DNS queries, at this one server or agent. Without one, DNS uses the default token
    DnsToken {
        /// The file with its secret. An empty one unsets it
        #[arg(value_name = "TOKEN_FILE")]
        file: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Create a policy, or replace its rules
    Write {
        name: String,
        /// A file of rules in HCL or JSON, such as key_prefix "app/" { policy = "read" }
        file: PathBuf,
        #[arg(long, value_name = "TEXT")]
        description: Option<String>,
    },
    #[command(flatten)]
    Common(Common),
}

#[derive(Subcommand)]
pub enum RoleCommand {
    /// Create a role, or replace all that it grants if any policy or service is given
    Write {
        name: String,
        #[command(flatten)]
        grants: Grants,
    },
    #[command(flatten)]
    Common(Common),
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Create a token, and print its secret
    Create {
        #[command(flatten)]
        grants: TokenGrants,
        /// Let it lapse, such as after 8h
        #[arg(long, value_name = "DURATION")]
        expires_in: Option<Period>,
        #[command(flatten)]
        format: Format,
    },
    /// Replace all that a token grants, if any policy, role or service is given
    Update {
        /// Its accessor ID, or `anonymous`
        id: String,
        #[command(flatten)]
        grants: TokenGrants,
    },
    /// Print the token that is in use, as JSON
    #[command(name = "self")]
    Own {
        #[command(flatten)]
        _format: Format,
    },
    #[command(flatten)]
    Common(Common),
}

#[derive(Subcommand)]
pub enum Common {
    /// List them
    List(Format),
    /// Print one as JSON
    Read {
        /// Its name or ID; for a token, its accessor ID
        id: String,
        #[command(flatten)]
        _format: Format,
    },
    /// Delete one. What it granted ends at once
    Delete {
        /// Its name or ID; for a token, its accessor ID
        id: String,
    },
}

#[derive(Args)]
pub struct Grants {
    /// A policy whose rules it has
    #[arg(long, value_name = "NAME")]
    policy: Vec<String>,
    /// A service that it may run as, with its sidecar
    #[arg(long, value_name = "SERVICE")]
    service_identity: Vec<String>,
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
}

#[derive(Args)]
pub struct TokenGrants {
    #[command(flatten)]
    grants: Grants,
    /// A role whose rules it has
    #[arg(long, value_name = "NAME")]
    role: Vec<String>,
}

pub async fn run(command: Command, client: &Client) -> Result<()> {
    let acl = client.connect().await?.acl();
    match command {
        Command::Bootstrap(format) => {
            let token = acl.bootstrap().await.map_err(|error| match error.kind() {
                ErrorKind::Denied => advise(
                    &error,
                    "if the token is lost, restart the server with --acl-reset INDEX",
                ),
                _ => error,
            });
            print_new(&token?, &format)
        }
        Command::DefaultToken { file } => {
            set_node_token("default", &file, async |secret| {
                acl.set_default_token(secret).await
            })
            .await
        }
        Command::DnsToken { file } => {
            set_node_token("DNS", &file, async |secret| acl.set_dns_token(secret).await).await
        }
        Command::Policy(PolicyCommand::Write {
            name,
            file,
            description,
        }) => {
            let mut policy: Policy = or_new(acl.read(&name).await)?;
            (policy.name, policy.rules) = (name, read_text(&file, MAX_FILE_BYTES)?);
            if policy.rules.trim().is_empty() {
                // More likely a command before it has failed than that every rule is to go.
                return Err(Error::new(
                    ErrorKind::Invalid,
                    "the file is empty; for a policy without rules, write {}",
                ));
            }
            policy.description = description.unwrap_or(policy.description);
            output::line(format_args!(
                "wrote the policy {}",
                acl.write(&policy).await?.name
            ))
        }
        Command::Role(RoleCommand::Write { name, grants }) => {
            let mut role: Role = or_new(acl.read(&name).await)?;
            role.name = name;
            if grants.are_given() {
                (role.policies, role.service_identities) =
                    (all(&grants.policy), all(&grants.service_identity));
            }
            role.description = grants.description.unwrap_or(role.description);
            output::line(format_args!(
                "wrote the role {}",
                acl.write(&role).await?.name
            ))
        }
        Command::Token(TokenCommand::Create {
            grants,
            expires_in,
            format,
        }) => {
            let mut token = grants.given_to(Token::default());
            token.expires_in = expires_in;
            print_new(&acl.write(&token).await?, &format)
        }
        Command::Token(TokenCommand::Update { id, grants }) => {
            let token = acl
                .write(&grants.given_to(acl.read(full_id(&id)).await?))
                .await?;
            output::line(format_args!("updated the token {}", token.accessor_id))
        }
        Command::Token(TokenCommand::Own { .. }) => {
            output::make_private();
            output::json(&acl.own_token().await?)
        }
        Command::Policy(PolicyCommand::Common(command)) => {
            let row = |it: Policy| [it.name, it.id, it.description];
            common(&acl, command, ["NAME", "ID", "DESCRIPTION"], row).await
        }
        Command::Role(RoleCommand::Common(command)) => {
            let row = |it: Role| {
                [
                    it.name,
                    names(&it.policies),
                    services(&it.service_identities),
                    it.description,
                ]
            };
            common(
                &acl,
                command,
                ["NAME", "POLICIES", "SERVICES", "DESCRIPTION"],
                row,
            )
            .await
        }
        Command::Token(TokenCommand::Common(command)) => {
            if matches!(command, Common::Read { .. }) {
                output::make_private();
            }
            let row = |it: Token| {
                let left = it
                    .expires_at()
                    .and_then(|end| end.duration_since(SystemTime::now()).ok());
                [
                    it.accessor_id,
                    names(&it.policies),
                    names(&it.roles),
                    services(&it.service_identities),
                    left.map(|left| format!("in {}m", left.as_secs() / 60))
                        .unwrap_or_default(),
                    it.description,
                ]
            };
            common(
                &acl,
                command,
                [
                    "ACCESSOR",
                    "POLICIES",
                    "ROLES",
                    "SERVICES",
                    "EXPIRES",
                    "DESCRIPTION",
                ],
                row,
            )
            .await
        }
    }
}

async fn set_node_token(
    kind: &str,
    file: &Path,
    set: impl AsyncFnOnce(&str) -> Result<()>,
) -> Result<()> {
    let text = read_text(file, MAX_FILE_BYTES)?;
    let secret = text.trim().trim_matches('"');
    set(secret).await?;
    let verb = if secret.is_empty() { "unset" } else { "set" };
    output::line(format_args!("{verb} the {kind} token of this node"))
}

async fn common<T: Record, const N: usize>(
    acl: &AclHandle,
    command: Common,
    headings: [&str; N],
    row: impl Fn(T) -> [String; N],
) -> Result<()> {
    match command {
        Common::List(Format { json: true }) => output::json(&acl.list::<T>().await?),
        Common::List(_) => output::listing(
            headings,
            acl.list().await?.into_iter().map(row).collect(),
            "There are none.",
        ),
        Common::Read { id, .. } => output::json(&acl.read::<T>(full_id(&id)).await?),
        Common::Delete { id } => {
            acl.delete(&acl.read::<T>(full_id(&id)).await?).await?;
            output::line(format_args!("deleted {id}"))
        }
    }
}

impl Grants {
    fn are_given(&self) -> bool {
        !self.policy.is_empty() || !self.service_identity.is_empty()
    }
}

impl TokenGrants {
    fn given_to(self, mut token: Token) -> Token {
        if self.grants.are_given() || !self.role.is_empty() {
            (token.policies, token.roles) = (all(&self.grants.policy), all(&self.role));
            token.service_identities = all(&self.grants.service_identity);
        }
        token.description = self.grants.description.unwrap_or(token.description);
        token
    }
}

/// The secret alone goes to standard output, so that `>` makes a token file.
fn print_new(token: &Token, format: &Format) -> Result<()> {
    output::make_private();
    if format.json {
        return output::json(token);
    }
    output::note(format_args!(
        "Made the token with the accessor ID {}. Its secret is on standard output.",
        token.accessor_id
    ));
    output::line(token.secret().unwrap_or_default())
}

fn or_new<T: Default>(found: Result<T>) -> Result<T> {
    found.or_else(|error| {
        if error.kind() == ErrorKind::NotFound {
            Ok(T::default())
        } else {
            Err(error)
        }
    })
}

fn full_id(id: &str) -> &str {
    if id == "anonymous" {
        "00000000-0000-0000-0000-000000000002"
    } else {
        id
    }
}

fn all<'a, T: From<&'a str>>(names: &'a [String]) -> Vec<T> {
    names.iter().map(|name| name.as_str().into()).collect()
}

fn names(links: &[Link]) -> String {
    joined(links.iter().map(|link| &link.name))
}

fn services(identities: &[ServiceIdentity]) -> String {
    joined(identities.iter().map(|identity| &identity.service_name))
}
