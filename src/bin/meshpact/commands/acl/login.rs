//! The subcommands of `meshpact acl` that manage auth methods and binding rules, and that log in and
//! out.

use std::path::PathBuf;

use clap::Subcommand;
use meshpact::{
    Error, ErrorKind, Result,
    acl::{AclHandle, AuthMethod, BindingRule},
    model::Period,
};

use super::{CommonCommand, MAX_FILE_BYTES, print_new_token, run_common_command};
use crate::{
    input::read_text,
    output::{self, Format},
};

#[derive(Subcommand)]
pub enum Command {
    /// Manage auth methods, which say whose JWTs can be exchanged for tokens
    #[command(subcommand)]
    AuthMethod(MethodCommand),
    /// Manage binding rules, which say which permissions a login gets
    #[command(subcommand)]
    BindingRule(RuleCommand),
    /// Exchange a JWT for a token, and print its secret
    Login {
        /// The name of the auth method
        method: String,
        /// The file with the JWT
        file: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Delete the token that this command authenticates with, which must come from a login
    Logout,
}

#[derive(Subcommand)]
pub enum MethodCommand {
    /// Create an auth method, or replace its settings
    Write {
        name: String,
        /// A JSON file with the settings of the type, such as JWKSURL
        file: PathBuf,
        #[arg(long = "type", value_name = "TYPE", value_parser = ["jwt", "kubernetes"])]
        kind: String,
        /// How long a token from a login lasts [default: unchanged, or 24h]
        #[arg(long, value_name = "DURATION")]
        max_token_ttl: Option<Period>,
        #[arg(long, value_name = "TEXT")]
        description: Option<String>,
    },
    /// List the auth methods
    List(Format),
    /// Print one auth method as JSON
    Read { name: String },
    /// Delete an auth method, its binding rules, and the tokens from its logins
    Delete { name: String },
}

#[derive(Subcommand)]
pub enum RuleCommand {
    /// Create a binding rule, and print its ID
    Create {
        /// The name of the auth method
        method: String,
        /// What the rule grants: a service identity, a node identity or a role
        #[arg(value_parser = ["service", "node", "role"])]
        bind_type: String,
        /// The name of that service, node or role. It can hold claims, as in '${serviceaccount.name}'
        bind_name: String,
        /// Apply the rule only to the logins whose claims match, as in 'serviceaccount.namespace == shop'
        #[arg(long, value_name = "FILTER")]
        selector: Option<String>,
        #[arg(long, value_name = "TEXT")]
        description: Option<String>,
    },
    #[command(flatten)]
    Common(CommonCommand),
}

pub async fn run(acl: &AclHandle, command: Command) -> Result<()> {
    match command {
        Command::AuthMethod(command) => run_method_command(acl, command).await,
        Command::BindingRule(command) => run_rule_command(acl, command).await,
        Command::Login {
            method,
            file,
            format,
        } => {
            // Every JWT starts like this. An error about the file would print the JWT.
            if file.to_string_lossy().starts_with("eyJ") {
                let cause =
                    "give the file that holds the JWT, or - for standard input, not the JWT itself";
                return Err(Error::new(ErrorKind::Invalid, cause));
            }
            let token = acl
                .login(&method, &read_text(&file, MAX_FILE_BYTES)?)
                .await?;
            print_new_token(&token, &format)
        }
        Command::Logout => {
            acl.logout().await?;
            output::line("logged out")
        }
    }
}

async fn run_method_command(acl: &AclHandle, command: MethodCommand) -> Result<()> {
    let existing = async |name: &str| {
        let not_found = || {
            Error::new(
                ErrorKind::NotFound,
                format_args!("there is no auth method {name:?}"),
            )
        };
        acl.auth_method(name).await?.ok_or_else(not_found)
    };
    match command {
        MethodCommand::Write {
            name,
            file,
            kind,
            max_token_ttl,
            description,
        } => {
            let config =
                serde_json::from_str(&read_text(&file, MAX_FILE_BYTES)?).map_err(|cause| {
                    Error::new(
                        ErrorKind::Invalid,
                        format_args!("{}: is not JSON: {cause}", file.display()),
                    )
                })?;
            let mut method = acl.auth_method(&name).await?.unwrap_or_default();
            method.name = name;
            method.kind = kind;
            method.config = config;
            method.max_token_ttl = max_token_ttl.or(method.max_token_ttl);
            method.description = description.unwrap_or(method.description);
            acl.write_auth_method(&method).await?;
            output::line(format_args!("wrote the auth method {}", method.name))
        }
        MethodCommand::List(Format { json: true }) => output::json(&acl.auth_methods().await?),
        MethodCommand::List(_) => {
            let to_row = |method: AuthMethod| [method.name, method.kind, method.description];
            let rows = acl.auth_methods().await?.into_iter().map(to_row);
            output::listing(
                ["NAME", "TYPE", "DESCRIPTION"],
                rows.collect(),
                "There are none.",
            )
        }
        MethodCommand::Read { name } => {
            output::make_stdout_private();
            output::json(&existing(&name).await?)
        }
        MethodCommand::Delete { name } => {
            acl.delete_auth_method(&existing(&name).await?.name).await?;
            output::line(format_args!("deleted {name}"))
        }
    }
}

async fn run_rule_command(acl: &AclHandle, command: RuleCommand) -> Result<()> {
    match command {
        RuleCommand::Create {
            method,
            bind_type,
            bind_name,
            selector,
            description,
        } => {
            let mut rule = BindingRule::default();
            rule.auth_method = method;
            rule.bind_type = bind_type;
            rule.bind_name = bind_name;
            rule.selector = selector.unwrap_or_default();
            rule.description = description.unwrap_or_default();
            output::line(acl.write(&rule).await?.id)
        }
        RuleCommand::Common(command) => {
            let headings = ["ID", "METHOD", "TYPE", "NAME", "SELECTOR"];
            let to_row = |rule: BindingRule| {
                [
                    rule.id,
                    rule.auth_method,
                    rule.bind_type,
                    rule.bind_name,
                    rule.selector,
                ]
            };
            run_common_command(acl, command, headings, to_row).await
        }
    }
}
