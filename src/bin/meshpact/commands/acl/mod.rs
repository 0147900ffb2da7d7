//! `meshpact acl`: manages ACL policies, roles and tokens. `login` has the subcommands for logins.

mod login;

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

use clap::{Args, Subcommand};
use meshpact::{
    Error, ErrorKind, Result,
    acl::{AclHandle, Link, NodeIdentity, Policy, Record, Role, ServiceIdentity, Token},
    model::Period,
};

use crate::{
    client::ClientFlags,
    hints::with_hint,
    input::read_text,
    output::{self, Format, comma_separated},
};

/// The largest file of policy rules, or token file, that is read.
const MAX_FILE_BYTES: usize = 512 << 10;
/// The fixed accessor ID of the anonymous token, which is the same as in Consul.
const ANONYMOUS_ACCESSOR_ID: &str = "00000000-0000-0000-0000-000000000002";

#[derive(Subcommand)]
pub enum Command {
    /// Create the first token, which may do everything, and print its secret. This works only once
    Bootstrap(Format),
    /// Manage policies, which are named sets of rules
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Manage roles, which are named sets of policies and identities
    #[command(subcommand)]
    Role(RoleCommand),
    /// Manage tokens, which are secrets that grant permissions
    #[command(subcommand)]
    Token(TokenCommand),
    #[command(flatten)]
    Login(login::Command),
    /// Set the token that is used for requests without a token, on this server or agent only
    DefaultToken {
        /// The file with the token's secret. An empty file unsets the token
        #[arg(value_name = "TOKEN_FILE")]
        file: PathBuf,
    },
    /// Set the token that is used for DNS queries, on this server or agent only. If it is unset,
    /// DNS uses the default token
    DnsToken {
        /// The file with the token's secret. An empty file unsets the token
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
    Common(CommonCommand),
}

#[derive(Subcommand)]
pub enum RoleCommand {
    /// Create or update a role. If any policy or identity is given, these flags replace all of the
    /// role's policies and identities
    Write {
        name: String,
        #[command(flatten)]
        grants: GrantFlags,
    },
    #[command(flatten)]
    Common(CommonCommand),
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Create a token, and print its secret
    Create {
        #[command(flatten)]
        grants: TokenGrantFlags,
        /// Make the token expire after this time, such as 8h
        #[arg(long, value_name = "DURATION")]
        expires_in: Option<Period>,
        #[command(flatten)]
        format: Format,
    },
    /// Update a token. If any policy, role or identity is given, these flags replace all of the
    /// token's policies, roles and identities
    Update {
        /// The token's accessor ID, or `anonymous`
        id: String,
        #[command(flatten)]
        grants: TokenGrantFlags,
    },
    /// Print the token that this command authenticates with, as JSON
    #[command(name = "self")]
    ReadSelf {
        // `--json` is accepted for consistency, although the output is always JSON.
        #[command(flatten)]
        _format: Format,
    },
    #[command(flatten)]
    Common(CommonCommand),
}

// The subcommands that policies, roles, tokens and binding rules have in common.
#[derive(Subcommand)]
pub enum CommonCommand {
    /// List all records of this kind
    List(Format),
    /// Print one record as JSON
    Read {
        /// The name or ID of a policy or role, the ID of a binding rule, or a token's accessor ID
        id: String,
        // `--json` is accepted for consistency, although the output is always JSON.
        #[command(flatten)]
        _format: Format,
    },
    /// Delete one record. The permissions that it granted are revoked at once
    Delete {
        /// The name or ID of a policy or role, the ID of a binding rule, or a token's accessor ID
        id: String,
    },
}

#[derive(Args)]
pub struct GrantFlags {
    /// A policy to attach; may be repeated
    #[arg(long, value_name = "NAME")]
    policy: Vec<String>,
    /// Grant the permissions that this service and its sidecar need; may be repeated
    #[arg(long, value_name = "SERVICE")]
    service_identity: Vec<String>,
    /// Grant the permissions that this node's agent needs; may be repeated
    #[arg(long, value_name = "NODE[:DATACENTER]")]
    node_identity: Vec<String>,
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
}

#[derive(Args)]
pub struct TokenGrantFlags {
    #[command(flatten)]
    grants: GrantFlags,
    /// A role to attach; may be repeated
    #[arg(long, value_name = "NAME")]
    role: Vec<String>,
}

pub async fn run(command: Command, client: &ClientFlags) -> Result<()> {
    let remote = client.connect().await?;
    let acl = remote.acl();
    let datacenter = remote.datacenter().as_str();
    match command {
        Command::Bootstrap(format) => {
            let token = acl.bootstrap().await.map_err(|error| match error.kind() {
                ErrorKind::Denied => with_hint(
                    &error,
                    "if the token is lost, restart the server with --acl-reset INDEX",
                ),
                _ => error,
            })?;
            print_new_token(&token, &format)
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
        Command::Login(command) => login::run(&acl, command).await,
        Command::Policy(command) => run_policy_command(&acl, command).await,
        Command::Role(command) => run_role_command(&acl, command, datacenter).await,
        Command::Token(command) => run_token_command(&acl, command, datacenter).await,
    }
}

async fn run_policy_command(acl: &AclHandle, command: PolicyCommand) -> Result<()> {
    match command {
        PolicyCommand::Write {
            name,
            file,
            description,
        } => {
            let mut policy: Policy = default_if_not_found(acl.read(&name).await)?;
            policy.name = name;
            policy.rules = read_text(&file, MAX_FILE_BYTES)?;
            if policy.rules.trim().is_empty() {
                // Empty input more likely comes from a failed command earlier in a pipeline than
                // from a wish to delete every rule.
                return Err(Error::new(
                    ErrorKind::Invalid,
                    "the file is empty; for a policy without rules, write {}",
                ));
            }
            policy.description = description.unwrap_or(policy.description);
            let policy = acl.write(&policy).await?;
            output::line(format_args!("wrote the policy {}", policy.name))
        }
        PolicyCommand::Common(command) => {
            let to_row = |policy: Policy| [policy.name, policy.id, policy.description];
            run_common_command(acl, command, ["NAME", "ID", "DESCRIPTION"], to_row).await
        }
    }
}

async fn run_role_command(acl: &AclHandle, command: RoleCommand, datacenter: &str) -> Result<()> {
    match command {
        RoleCommand::Write { name, grants } => {
            let mut role: Role = default_if_not_found(acl.read(&name).await)?;
            role.name = name;
            if grants.grants_anything() {
                role.policies = from_names(&grants.policy);
                role.service_identities = from_names(&grants.service_identity);
                role.node_identities = grants.node_identities(datacenter);
            }
            role.description = grants.description.unwrap_or(role.description);
            let role = acl.write(&role).await?;
            output::line(format_args!("wrote the role {}", role.name))
        }
        RoleCommand::Common(command) => {
            let headings = ["NAME", "POLICIES", "SERVICES", "NODES", "DESCRIPTION"];
            let to_row = |role: Role| {
                [
                    role.name,
                    link_names(&role.policies),
                    service_names(&role.service_identities),
                    node_names(&role.node_identities),
                    role.description,
                ]
            };
            run_common_command(acl, command, headings, to_row).await
        }
    }
}

async fn run_token_command(acl: &AclHandle, command: TokenCommand, datacenter: &str) -> Result<()> {
    match command {
        TokenCommand::Create {
            grants,
            expires_in,
            format,
        } => {
            let mut token = grants.apply_to(Token::default(), datacenter);
            token.expires_in = expires_in;
            print_new_token(&acl.write(&token).await?, &format)
        }
        TokenCommand::Update { id, grants } => {
            let token = grants.apply_to(acl.read(resolve_id(&id)).await?, datacenter);
            let token = acl.write(&token).await?;
            output::line(format_args!("updated the token {}", token.accessor_id))
        }
        TokenCommand::ReadSelf { .. } => {
            output::make_stdout_private();
            output::json(&acl.own_token().await?)
        }
        TokenCommand::Common(mut command) => {
            if matches!(command, CommonCommand::Read { .. }) {
                output::make_stdout_private();
            }
            let headings = [
                "ACCESSOR",
                "POLICIES",
                "ROLES",
                "SERVICES",
                "NODES",
                "EXPIRES",
                "DESCRIPTION",
            ];
            if let CommonCommand::Read { id, .. } | CommonCommand::Delete { id } = &mut command {
                *id = resolve_id(id).into();
            }
            run_common_command(acl, command, headings, token_row).await
        }
    }
}

fn token_row(token: Token) -> [String; 7] {
    let expires_in = token
        .expires_at()
        .and_then(|expiry| expiry.duration_since(SystemTime::now()).ok())
        .map(|remaining| format!("in {}m", remaining.as_secs() / 60));
    [
        token.accessor_id,
        link_names(&token.policies),
        link_names(&token.roles),
        service_names(&token.service_identities),
        node_names(&token.node_identities),
        expires_in.unwrap_or_default(),
        token.description,
    ]
}

/// Lists, reads or deletes records of the type `T`. `headings` and `to_row` define the table that
/// `list` prints.
async fn run_common_command<T: Record, const N: usize>(
    acl: &AclHandle,
    command: CommonCommand,
    headings: [&str; N],
    to_row: impl Fn(T) -> [String; N],
) -> Result<()> {
    match command {
        CommonCommand::List(Format { json: true }) => output::json(&acl.list::<T>().await?),
        CommonCommand::List(_) => {
            let rows = acl.list().await?.into_iter().map(to_row);
            output::listing(headings, rows.collect(), "There are none.")
        }
        CommonCommand::Read { id, .. } => output::json(&acl.read::<T>(&id).await?),
        CommonCommand::Delete { id } => {
            let record = acl.read::<T>(&id).await?;
            acl.delete(&record).await?;
            output::line(format_args!("deleted {id}"))
        }
    }
}

/// Reads a secret from `file`, and passes it to `set`. `kind` names the token in the output.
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

impl GrantFlags {
    fn grants_anything(&self) -> bool {
        !self.policy.is_empty()
            || !self.service_identity.is_empty()
            || !self.node_identity.is_empty()
    }

    /// Returns the node identities. One that names no datacenter is for `own_datacenter`.
    fn node_identities(&self, own_datacenter: &str) -> Vec<NodeIdentity> {
        let parse = |text: &String| {
            let (node, datacenter) = text.split_once(':').unwrap_or((text, own_datacenter));
            NodeIdentity::new(node, datacenter)
        };
        self.node_identity.iter().map(parse).collect()
    }
}

impl TokenGrantFlags {
    /// Returns `token` with these flags applied. If any policy, role or identity is given, the
    /// flags replace all of the token's lists.
    fn apply_to(self, mut token: Token, datacenter: &str) -> Token {
        if self.grants.grants_anything() || !self.role.is_empty() {
            token.policies = from_names(&self.grants.policy);
            token.roles = from_names(&self.role);
            token.service_identities = from_names(&self.grants.service_identity);
            token.node_identities = self.grants.node_identities(datacenter);
        }
        token.description = self.grants.description.unwrap_or(token.description);
        token
    }
}

/// Prints a token that has just been created. Without `--json`, only the secret goes to standard
/// output, so that redirecting the output creates a token file.
fn print_new_token(token: &Token, format: &Format) -> Result<()> {
    output::make_stdout_private();
    if format.json {
        return output::json(token);
    }
    output::note(format_args!(
        "Created the token with the accessor ID {}. Its secret is on standard output.",
        token.accessor_id
    ));
    output::line(token.secret().unwrap_or_default())
}

fn default_if_not_found<T: Default>(result: Result<T>) -> Result<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(T::default()),
        result => result,
    }
}

/// Expands the alias `anonymous` to the accessor ID of the anonymous token.
fn resolve_id(id: &str) -> &str {
    if id == "anonymous" {
        ANONYMOUS_ACCESSOR_ID
    } else {
        id
    }
}

/// Converts names from the command line into links (references to policies or roles), or into
/// service identities.
fn from_names<'a, T: From<&'a str>>(names: &'a [String]) -> Vec<T> {
    names.iter().map(|name| name.as_str().into()).collect()
}

fn link_names(links: &[Link]) -> String {
    comma_separated(links.iter().map(|link| &link.name))
}

fn service_names(identities: &[ServiceIdentity]) -> String {
    comma_separated(identities.iter().map(|identity| &identity.service_name))
}

fn node_names(identities: &[NodeIdentity]) -> String {
    comma_separated(identities.iter().map(|identity| &identity.node_name))
}
