//! The `meshpact` program. This file parses the command line and dispatches to a subcommand.
//!
//! Each subcommand has a file in `commands/` with its flags and its handler. The other modules are
//! the pieces that subcommands share. The real work is done by the library, through its public API.
//!
//! Throughout the program, the doc comments on clap's fields and variants are the `--help` text.

mod client;
mod commands;
mod entry_listing;
mod hints;
mod input;
mod limits;
mod listener_flags;
mod logging;
mod output;
mod proxy_flags;
mod runtime;
mod service_name;
mod signals;
mod startup;

use std::{num::NonZeroUsize, path::Path, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};
use meshpact::Result;

use self::{
    client::ClientFlags,
    commands::{
        acl, agent, ca, config, demo, exports, gateway, intention, kv, peering, server, services,
        sidecar, snapshot, why,
    },
    limits::Role,
};

/// The program uses mimalloc for its speed, because a proxied request makes dozens of small
/// allocations.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A service mesh whose clusters peer by exchanging one token.
#[derive(Parser)]
#[command(
    name = "meshpact",
    version,
    after_help = "Logs go to standard error, and RUST_LOG filters them. \
                  A command's FILE argument may be - for standard input."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    client: ClientFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Run a cluster: its catalog, certificate authority, peering port, HTTP API and DNS
    Server(Box<server::ServerArgs>),
    /// Run the agent of a machine that is not a server: its registrations, checks, API and DNS
    Agent(Box<agent::AgentArgs>),
    /// Run the proxy of one registered service
    Sidecar(sidecar::SidecarArgs),
    /// Run the gateway through which peers reach exported services
    Gateway(gateway::GatewayArgs),
    /// Connect this cluster with other clusters
    #[command(subcommand)]
    Peering(peering::Command),
    /// Plan, write and read config entries: intentions, exports, routing and networks
    #[command(subcommand)]
    Config(config::Command),
    /// Register and list services
    #[command(subcommand)]
    Services(services::Command),
    /// Read and write the key-value store
    #[command(subcommand)]
    Kv(kv::Command),
    /// Manage who may use the API: policies, roles and tokens
    #[command(subcommand)]
    Acl(acl::Command),
    /// Save or restore the whole cluster
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Rotate, renew and list the cluster's root certificates
    #[command(subcommand)]
    Ca(ca::Command),
    /// Allow or deny traffic between services, or test intentions without a server
    #[command(subcommand)]
    Intention(intention::Command),
    /// Export services to peers and to other partitions
    #[command(subcommand)]
    Exports(exports::Command),
    /// Find out why one service cannot reach another, and how to fix that
    ///
    /// Checks each step of the path that this cluster can see, and exits with status 1 at the first
    /// step that is broken.
    Why(why::WhyArgs),
    /// Run three peered clusters with traffic, and print the address of their web page
    Demo(demo::DemoArgs),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    match run(Cli::parse_or_exit()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::error(&error);
            ExitCode::FAILURE
        }
    }
}

fn run(Cli { command, client }: Cli) -> Result<()> {
    let _log_guard = logging::init(command.default_log_level(), command.access_log())?;
    runtime::block_on(command.worker_threads(), dispatch(command, &client))
}

async fn dispatch(command: Command, client: &ClientFlags) -> Result<()> {
    match command {
        Command::Server(args) => server::run(*args, client).await,
        Command::Agent(args) => agent::run(*args, client).await,
        Command::Sidecar(args) => sidecar::run(args, client).await,
        Command::Gateway(args) => gateway::run(args, client).await,
        Command::Peering(command) => peering::run(command, client).await,
        Command::Config(command) => config::run(command, client).await,
        Command::Services(command) => services::run(command, client).await,
        Command::Kv(command) => kv::run(command, client).await,
        Command::Acl(command) => acl::run(command, client).await,
        Command::Snapshot(command) => snapshot::run(command, client).await,
        Command::Ca(command) => ca::run(command, client).await,
        Command::Intention(command) => intention::run(command, client).await,
        Command::Exports(command) => exports::run(command, client).await,
        Command::Why(args) => why::run(args, client).await,
        Command::Demo(args) => demo::run(args, client).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "meshpact", &mut script);
            output::line(String::from_utf8_lossy(&script))
        }
    }
}

impl Cli {
    /// Parses the command line, and exits with a usage error if it is invalid.
    fn parse_or_exit() -> Self {
        use clap::error::ErrorKind::{InvalidValue, UnknownArgument};

        // clap would read Consul's `-http-addr` as `-h`, print the help and exit with success.
        if let Some(name) = find_single_dash_flag() {
            let message = format!(
                "flags take two dashes here, as in --{name}, and some of Consul's flags are \
                 positional arguments; see --help"
            );
            Self::command().error(UnknownArgument, message).exit();
        }
        let cli = Self::parse();
        if let Err(error) = cli.command.validate_limits() {
            Self::command().error(InvalidValue, error).exit();
        }
        cli
    }
}

/// Returns the name of the first long flag that is written with one dash, as Consul's flags are.
fn find_single_dash_flag() -> Option<String> {
    std::env::args_os()
        .skip(1)
        .take_while(|argument| argument != "--")
        .find_map(|argument| {
            let argument = argument.to_string_lossy();
            let flag = argument.strip_prefix('-')?;
            let name = flag.split_once('=').map_or(flag, |(name, _)| name);
            (flag.len() > 1 && flag.starts_with(char::is_alphabetic)).then(|| name.to_owned())
        })
}

impl Command {
    /// Checks the `--limit` flags of the subcommands that have them.
    fn validate_limits(&self) -> Result<()> {
        match self {
            Self::Server(args) => args.listeners.limits.validate(Role::Server),
            Self::Agent(args) => args.listeners.limits.validate(Role::Agent),
            Self::Sidecar(args) => args.proxy.limits.validate(Role::Proxy),
            Self::Gateway(args) => args.proxy.limits.validate(Role::Proxy),
            _ => Ok(()),
        }
    }

    fn default_log_level(&self) -> &'static str {
        match self {
            Self::Server(_) | Self::Agent(_) | Self::Sidecar(_) | Self::Gateway(_) => "info",
            _ => "warn",
        }
    }

    /// Returns the path given with `--access-log`, which only the proxies accept.
    fn access_log(&self) -> Option<&Path> {
        match self {
            Self::Sidecar(args) => args.proxy.access_log.as_deref(),
            Self::Gateway(args) => args.proxy.access_log.as_deref(),
            _ => None,
        }
    }

    /// Returns the number of worker threads, or `None` for one thread per core.
    fn worker_threads(&self) -> Option<usize> {
        match self {
            Self::Server(_) | Self::Agent(_) | Self::Gateway(_) => None,
            Self::Sidecar(args) => args.threads.map(NonZeroUsize::get),
            _ => Some(1),
        }
    }
}
