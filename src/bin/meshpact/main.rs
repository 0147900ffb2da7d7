//! The `meshpact` program. This file parses the command line and dispatches to a subcommand.
//!
//! Each subcommand has a file in `commands/` with its flags and its handler. The other modules are
//! the pieces that subcommands share. The real work is done by the library, through its public API.
//!
//! Throughout the program, the doc comments on clap's fields and variants are the `--help` text.

mod ca_flags;
mod client;
mod commands;
mod entry_listing;
mod etcd_flags;
mod hints;
mod input;
mod limits;
mod logging;
mod node_files;
mod node_flags;
mod output;
mod peer_proxy;
mod proxy_flags;
mod running_node;
mod runtime;
mod service_name;
mod signals;
mod startup;
mod systemd;
mod typos;

use std::{num::NonZeroUsize, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};
use meshpact::Result;

use self::{
    client::ClientFlags,
    commands::{
        acl, agent, ca, config, demo, exports, gateway, intention, kv, node, peering, server,
        services, sidecar, snapshot, tls, why,
    },
    limits::Role,
    logging::{EventLog, LogFormat, LogSettings},
    node_flags::NodeFlags,
    proxy_flags::ProxyFlags,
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
    /// The format of the log on standard error [default: text]
    #[arg(long, global = true, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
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
    #[command(flatten)]
    Node(node::Command),
    /// Make a CA and certificates for the HTTP API
    #[command(subcommand)]
    Tls(tls::Command),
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
        Ok(code) => code,
        Err(error) => {
            output::error(&error);
            ExitCode::FAILURE
        }
    }
}

fn run(mut cli: Cli) -> Result<ExitCode> {
    // A node's files can set up its log, so they are read first.
    match &mut cli.command {
        Command::Server(args) => args.node_flags.read_files(Role::Server)?,
        Command::Agent(args) => args.node_flags.read_files(Role::Agent)?,
        _ => {}
    }
    let _log_guard = logging::init(&cli.log_settings()?)?;
    let worker_threads = cli.command.worker_threads();
    runtime::block_on(worker_threads, dispatch(cli.command, &cli.client))
}

async fn dispatch(command: Command, client: &ClientFlags) -> Result<ExitCode> {
    let outcome = match command {
        Command::Server(args) => server::run(*args, client).await,
        Command::Agent(args) => agent::run(*args, client).await,
        Command::Sidecar(args) => sidecar::run(args, client).await,
        Command::Gateway(args) => gateway::run(args, client).await,
        Command::Peering(command) => peering::run(command, client).await,
        // This is the only command that succeeds with more than one exit code.
        Command::Config(command) => return config::run(command, client).await,
        Command::Services(command) => services::run(command, client).await,
        Command::Kv(command) => kv::run(command, client).await,
        Command::Acl(command) => acl::run(command, client).await,
        Command::Snapshot(command) => snapshot::run(command, client).await,
        Command::Ca(command) => ca::run(command, client).await,
        Command::Intention(command) => intention::run(command, client).await,
        Command::Exports(command) => exports::run(command, client).await,
        Command::Node(command) => node::run(command, client).await,
        Command::Tls(command) => tls::run(command),
        Command::Why(args) => why::run(args, client).await,
        Command::Demo(args) => demo::run(args, client).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "meshpact", &mut script);
            output::line(String::from_utf8_lossy(&script))
        }
    };
    outcome.map(|()| ExitCode::SUCCESS)
}

impl Cli {
    fn log_settings(&self) -> Result<LogSettings> {
        let mut settings = LogSettings {
            default_filter: "warn",
            format: LogFormat::Text,
            event_log: None,
        };
        if let Some(proxy) = self.command.proxy_flags() {
            settings.default_filter = "info";
            settings.event_log = proxy.access_log.clone().map(EventLog::Access);
        }
        if let Some(node) = self.command.node_flags() {
            settings.default_filter = node.files.settings.log_filter()?;
            settings.event_log = node.audit_log().map(EventLog::Audit);
            if node.files.settings.is_on("log_json") {
                settings.format = LogFormat::Json;
            }
        }
        settings.format = self.log_format.unwrap_or(settings.format);
        Ok(settings)
    }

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
            Self::Server(args) => args.node_flags.limits.validate(Role::Server),
            Self::Agent(args) => args.node_flags.limits.validate(Role::Agent),
            Self::Sidecar(args) => args.proxy.limits.validate(Role::Proxy),
            Self::Gateway(args) => args.proxy.limits.validate(Role::Proxy),
            _ => Ok(()),
        }
    }

    fn node_flags(&self) -> Option<&NodeFlags> {
        match self {
            Self::Server(args) => Some(&args.node_flags),
            Self::Agent(args) => Some(&args.node_flags),
            _ => None,
        }
    }

    fn proxy_flags(&self) -> Option<&ProxyFlags> {
        match self {
            Self::Sidecar(args) => Some(&args.proxy),
            Self::Gateway(args) => Some(&args.proxy),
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
