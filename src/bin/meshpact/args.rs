//! The command line. The doc comments are its help.

use std::{num::NonZeroUsize, path::PathBuf};

use clap::{ArgGroup, Args, CommandFactory, Parser, Subcommand, ValueEnum};
use meshpact::model::{ConfigKind, Period};

use crate::{client::Client, limits::Role};

/// A service mesh whose clusters peer by exchanging one token.
#[derive(Parser)]
#[command(
    name = "meshpact",
    version,
    after_help = "Logs go to standard error, and RUST_LOG filters them. A command's FILE argument may be - for standard input."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub client: Client,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a cluster: its catalog, certificate authority, peering port, HTTP API and DNS
    Server(Box<Server>),
    /// Run the agent of a machine that is not a server: its registrations, checks, API and DNS
    Agent(Box<Agent>),
    /// Run the proxy of one registered service
    Sidecar(Sidecar),
    /// Run the gateway through which peers reach exported services
    Gateway(Gateway),
    /// Connect this cluster with others
    #[command(subcommand)]
    Peering(Peering),
    /// Plan, write and read config entries: intentions, exports, routing and networks
    #[command(subcommand)]
    Config(Config),
    /// Register and list services
    #[command(subcommand)]
    Services(Services),
    /// Read and write the key-value store
    #[command(subcommand)]
    Kv(crate::kv::Command),
    /// Manage who may use the API: policies, roles and tokens
    #[command(subcommand)]
    Acl(crate::acl::Command),
    /// Save or restore the whole cluster
    #[command(subcommand)]
    Snapshot(crate::snapshot::Command),
    /// Rotate, renew and list the cluster's roots
    #[command(subcommand)]
    Ca(crate::ca::Command),
    /// Say who may call whom, or test intentions without a server
    #[command(subcommand)]
    Intention(crate::access::Intention),
    /// Say which peers and partitions get which services
    #[command(subcommand)]
    Exports(crate::access::Exports),
    /// Find out why one service cannot call another, and what would mend it
    ///
    /// It walks the path as far as this cluster can know it, and exits with 1 at the first step that is broken.
    Why(crate::access::Why),
    /// Run three peered clusters with traffic, and print the address of their web page
    Demo {
        /// Make each call once, check what comes of it, and exit
        #[arg(long)]
        once: bool,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
#[command(group = ArgGroup::new("storage").required(true).args(["dev", "data_dir", "etcd"]))]
pub struct Server {
    /// Keep everything in memory and, without --acl, allow calls that no intention denies
    #[arg(long)]
    pub dev: bool,
    /// Keep the cluster, its keys included, in this directory
    #[arg(long, value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    #[command(flatten)]
    pub etcd: Etcd,
    /// The cluster's name for itself
    #[arg(long, value_name = "NAME", default_value = "dc1")]
    pub datacenter: String,
    /// The node that registered services are on [default: DATACENTER-server; with --etcd, that and its address]
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Where to listen for peers
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8503")]
    pub grpc_addr: String,
    /// Deny every request that its token does not allow. `acl bootstrap` makes the first token
    #[arg(long)]
    pub acl: bool,
    /// Let every local user do everything and read every key, even if the cluster has ACLs
    #[arg(long, conflicts_with = "acl")]
    pub insecure_without_acl: bool,
    /// Allow one more `acl bootstrap`, given the index that a refused one names
    #[arg(long, value_name = "INDEX", requires = "acl")]
    pub acl_reset: Option<u64>,
    /// What happens to a call that no intention covers [default: deny, or allow with --dev and no --acl]
    #[arg(long, value_name = "POLICY")]
    pub default_intention_policy: Option<Policy>,
    /// A file or directory of config entries and service definitions to start with. Those that exist
    /// already are left as they are, and an entry that has been removed stays removed
    #[arg(long, value_name = "PATH")]
    pub config: Vec<PathBuf>,
    #[command(flatten)]
    pub front: Front,
}

#[derive(Args)]
#[group(skip)]
pub struct Etcd {
    /// Keep the cluster in etcd, which it shares with the other servers; several URLs may be given with commas
    #[arg(long, value_name = "URL")]
    pub etcd: Option<String>,
    /// What the cluster's keys in etcd start with [default: meshpact/]
    #[arg(long, value_name = "PREFIX", requires = "etcd")]
    pub etcd_prefix: Option<String>,
    /// PEM roots that vouch for etcd's certificates
    #[arg(long, value_name = "FILE", requires = "etcd")]
    pub etcd_ca_file: Option<PathBuf>,
    /// A PEM certificate to show etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    pub etcd_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    pub etcd_key: Option<PathBuf>,
    /// The user to sign in to etcd as
    #[arg(long, value_name = "NAME", requires_all = ["etcd", "etcd_password_file"])]
    pub etcd_user: Option<String>,
    /// A file with that user's password
    #[arg(long, value_name = "FILE", requires = "etcd_user")]
    pub etcd_password_file: Option<PathBuf>,
    /// Leave the compaction of etcd's history to etcd or its operator. Without any, etcd fills up
    #[arg(long, requires = "etcd")]
    pub etcd_no_compaction: bool,
}

#[derive(Args)]
pub struct Agent {
    /// The servers' HTTP APIs, with commas. --token-file, --partition, --ca-file and --client-cert apply to them
    #[arg(long, value_name = "URL")]
    pub server: String,
    /// Keep this node's registrations, and the last view of the catalog, in this directory
    #[arg(long, value_name = "DIR")]
    pub data_dir: PathBuf,
    /// This node's name, which no other may have. The data directory remembers it
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// A file or directory of service definitions to start with. Those that exist already are left as they are
    #[arg(long, value_name = "PATH")]
    pub config: Vec<PathBuf>,
    #[command(flatten)]
    pub front: Front,
}

#[derive(Args)]
pub struct Front {
    /// Where to serve DNS, over UDP and TCP [default: 127.0.0.1:8600, if that is free]
    #[arg(long, value_name = "ADDRESS")]
    pub dns_addr: Option<String>,
    /// The name or IP address by which others reach this machine [default: the one that a server listens on, or
    /// that an agent reaches the servers from]
    #[arg(long, value_name = "HOST")]
    pub advertise: Option<String>,
    /// Serve the API over HTTPS with this PEM certificate
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Require a client certificate under these PEM roots
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_client_ca: Option<PathBuf>,
    /// A further name by which clients call the API
    #[arg(long, value_name = "HOST")]
    pub allow_host: Vec<String>,
    /// Serve the API beyond loopback without TLS, or without ACLs or client certificates, exposing the cluster to
    /// anyone on the network
    #[arg(long)]
    pub insecure_allow_remote: bool,
    #[command(flatten)]
    pub settings: crate::limits::Settings,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Policy {
    Allow,
    Deny,
}

#[derive(Args)]
pub struct Sidecar {
    /// The ID of the service, which must be registered with a sidecar
    #[arg(long, value_name = "ID")]
    pub sidecar_for: String,
    /// Worker threads [default: one for each core]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    #[command(flatten)]
    pub proxy: Proxy,
}

#[derive(Args)]
pub struct Gateway {
    /// Where to listen
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8443")]
    pub address: String,
    /// What peers are told to dial, if that differs
    #[arg(long, value_name = "HOST:PORT")]
    pub wan_address: Option<String>,
    /// Its ID in the catalog [default: made from its address]
    #[arg(long)]
    pub id: Option<String>,
    #[command(flatten)]
    pub proxy: Proxy,
}

#[derive(Args)]
pub struct Proxy {
    /// Where to serve /ready and /metrics
    #[arg(long, value_name = "ADDRESS")]
    pub admin_addr: Option<String>,
    /// Append a line of JSON to this file for each connection and request; - means standard output
    #[arg(long, value_name = "FILE")]
    pub access_log: Option<PathBuf>,
    /// How long open connections get after SIGTERM. A second signal cuts that short
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    pub drain_timeout: Period,
    #[command(flatten)]
    pub settings: crate::limits::Settings,
}

#[derive(Subcommand)]
pub enum Peering {
    /// Print a token that one other cluster can use once
    #[command(alias = "generate-token")]
    Token {
        /// This cluster's name for the other one
        name: String,
        /// An address for the other cluster to dial, instead of the advertised one
        #[arg(long, value_name = "HOST:PORT")]
        external_address: Vec<String>,
        /// Let the token lapse if it is not used in time, such as 1h
        #[arg(long, value_name = "DURATION")]
        expires_in: Option<Period>,
    },
    /// Peer with the cluster that issued a token
    Establish {
        /// This cluster's name for the other one
        name: String,
        /// The file with the token
        #[arg(value_name = "TOKEN_FILE")]
        file: PathBuf,
    },
    /// List the peerings
    List(Format),
    /// Show one peering
    Read {
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// End a peering, and drop what it imported
    Delete { name: String },
}

#[derive(Subcommand)]
pub enum Config {
    /// Write the entries in HCL or JSON files or directories
    ///
    /// A meshpact server takes all of them or none. A Consul agent takes them one by one, once all are
    /// found valid here.
    Write {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Show what writing those files would change, and write nothing
    ///
    /// It lists the gateways' listeners, the services that peers get, the callers that have access, and
    /// where calls go. In a caller's or a service's name, * stands for any that no intention names.
    Plan {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Print one entry as JSON
    Read {
        #[command(flatten)]
        entry: Entry,
        #[command(flatten)]
        _format: Format,
    },
    /// List the entries of one kind
    List {
        /// Such as service-intentions, exported-services or service-defaults
        kind: ConfigKind,
        #[command(flatten)]
        format: Format,
    },
    /// Delete one entry
    Delete(Entry),
}

#[derive(Args)]
pub struct Entry {
    /// Such as service-intentions, exported-services or service-defaults
    pub kind: ConfigKind,
    /// The entry's name, or NAMESPACE/NAME
    pub name: String,
}

#[derive(Subcommand)]
pub enum Services {
    /// Register the services in HCL or JSON files or directories, once all of them are found valid
    Register {
        /// Such as: service { name = "api"  port = 8080  connect { sidecar_service {} } }
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Remove a service and its sidecar
    Deregister { id: String },
    /// List the services with their health
    List {
        /// Those imported from this peer
        #[arg(long, value_name = "NAME")]
        peer: Option<String>,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Args)]
pub struct Format {
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

impl Cli {
    /// As `parse`, but Consul's `-http-addr` must not pass for `-h` and succeed.
    pub fn read() -> Self {
        let words = std::env::args_os()
            .skip(1)
            .map(|word| word.to_string_lossy().into_owned());
        let mut flags = words
            .take_while(|word| word != "--")
            .filter_map(|word| Some(word.strip_prefix('-')?.to_owned()));
        if let Some(flag) =
            flags.find(|flag| flag.len() > 1 && flag.starts_with(char::is_alphabetic))
        {
            let name = flag.split('=').next().unwrap_or_default();
            let message = format!(
                "flags take two dashes here, as in --{name}, and some of Consul's are arguments; see --help"
            );
            Self::command()
                .error(clap::error::ErrorKind::UnknownArgument, message)
                .exit();
        }
        let cli = Self::parse();
        let checked = match &cli.command {
            Command::Server(it) => it.front.settings.check(Role::Server),
            Command::Agent(it) => it.front.settings.check(Role::Agent),
            Command::Sidecar(Sidecar { proxy, .. }) | Command::Gateway(Gateway { proxy, .. }) => {
                proxy.settings.check(Role::Proxy)
            }
            _ => Ok(()),
        };
        checked.unwrap_or_else(|error| {
            Self::command()
                .error(clap::error::ErrorKind::InvalidValue, error)
                .exit()
        });
        cli
    }
}
