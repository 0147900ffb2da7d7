//! `meshpact server`: runs a cluster, and serves its HTTP API and DNS.

use std::path::PathBuf;

use clap::{ArgGroup, Args, ValueEnum};
use meshpact::{
    Cluster, Error, ErrorKind, Result, Server,
    model::{Action, HostPort},
    parts::{EtcdBuilder, EtcdStore, RedbStore},
};

use crate::{
    client::ClientFlags,
    input::read_files,
    limits::Role,
    listener_flags::{DRAIN_TIMEOUT, ListenerFlags},
    signals::StopSignals,
    startup::retry_while_unavailable,
};

#[derive(Args)]
#[command(group = ArgGroup::new("storage").required(true).args(["dev", "data_dir", "etcd"]))]
pub struct ServerArgs {
    /// Keep all state in memory. Without --acl, also allow traffic that no intention denies
    #[arg(long)]
    dev: bool,
    /// Store the cluster's state, including its private keys, in this directory
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    etcd_flags: EtcdFlags,
    /// The name of this cluster
    #[arg(long, value_name = "NAME", default_value = "dc1")]
    datacenter: String,
    /// The name of this server's node, to which the services registered here belong [default:
    /// DATACENTER-server; with --etcd, the server's address is appended]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Where to listen for peers
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8503")]
    grpc_addr: String,
    /// Turn on ACLs: deny every API request that its token does not allow. `acl bootstrap` creates
    /// the first token
    #[arg(long)]
    acl: bool,
    /// Let every local user do everything and read every key, even if the cluster has ACLs
    #[arg(long, conflicts_with = "acl")]
    insecure_without_acl: bool,
    /// Allow one more `acl bootstrap`. INDEX is the number in the error of a refused bootstrap
    #[arg(long, value_name = "INDEX", requires = "acl")]
    acl_reset: Option<u64>,
    /// What happens to traffic that no intention matches [default: deny, or allow with --dev and no
    /// --acl]
    #[arg(long, value_name = "POLICY")]
    default_intention_policy: Option<DefaultPolicy>,
    /// A file or directory of config entries and service definitions to load at startup. Entries
    /// and services that already exist are not overwritten, and a deleted entry is not restored
    #[arg(long, value_name = "PATH")]
    config: Vec<PathBuf>,
    #[command(flatten)]
    pub listeners: ListenerFlags,
}

#[derive(Args)]
#[group(skip)]
struct EtcdFlags {
    /// Store the cluster's state in etcd, shared with the other servers. Separate several URLs with
    /// commas
    #[arg(long, value_name = "URL")]
    etcd: Option<String>,
    /// The prefix of the cluster's keys in etcd [default: meshpact/]
    #[arg(long, value_name = "PREFIX", requires = "etcd")]
    etcd_prefix: Option<String>,
    /// PEM root certificates to verify etcd's certificates with
    #[arg(long, value_name = "FILE", requires = "etcd")]
    etcd_ca_file: Option<PathBuf>,
    /// A PEM client certificate to present to etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    etcd_cert: Option<PathBuf>,
    /// The private key for --etcd-cert
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// The user name with which to authenticate to etcd
    #[arg(long, value_name = "NAME", requires_all = ["etcd", "etcd_password_file"])]
    etcd_user: Option<String>,
    /// A file with the password for --etcd-user
    #[arg(long, value_name = "FILE", requires = "etcd_user")]
    etcd_password_file: Option<PathBuf>,
    /// Do not compact etcd's history. etcd or its operator must then compact it, or etcd fills up
    #[arg(long, requires = "etcd")]
    etcd_no_compaction: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum DefaultPolicy {
    Allow,
    Deny,
}

pub async fn run(args: ServerArgs, client: &ClientFlags) -> Result<()> {
    if client.has_client_only_flags() {
        return Err(Error::new(
            ErrorKind::Invalid,
            "a server takes --tls-cert, --tls-key and --tls-client-ca, not a client's flags",
        ));
    }
    let mut signals = StopSignals::listen()?;
    let files = read_files(&args.config)?;
    let Some(cluster) = start_cluster(&args, &mut signals).await? else {
        return Ok(());
    };

    let mut builder = args.listeners.apply(Server::builder(&cluster).load(files));
    if args.etcd_flags.etcd.is_none() {
        builder =
            builder.node_name(&single_server_node_name(&cluster, args.node.as_deref()).await?);
    } else if let Some(name) = &args.node {
        builder = builder.node_name(name);
    }
    if args.acl {
        builder = builder.acl();
        if let Some(index) = args.acl_reset {
            builder = builder.acl_reset(index);
        }
    } else if args.insecure_without_acl {
        builder = builder.insecure_without_acl();
    }
    let server = match builder.bind(client.listen_address()).await {
        Ok(server) => server,
        Err(error) => {
            // This server may already be the leader, so the cluster must be stopped cleanly.
            cluster.abort_start(DRAIN_TIMEOUT).await;
            return Err(error);
        }
    };
    let peering_address = cluster.peering_addr().map(|address| address.to_string());
    tracing::info!(
        http = %server.local_addr(),
        grpc = %peering_address.unwrap_or_default(),
        dns = server.dns_addr().map(tracing::field::display),
        default_policy = %args.default_action(),
        "the server of {} is ready",
        args.datacenter
    );

    signals.recv().await;
    tracing::info!("stopping");
    cluster.shutdown(DRAIN_TIMEOUT).await;
    Ok(())
}

/// Opens the store and starts the cluster. Returns `None` if the process is asked to stop while it
/// waits for etcd.
async fn start_cluster(args: &ServerArgs, signals: &mut StopSignals) -> Result<Option<Cluster>> {
    let mut builder = Cluster::builder(&args.datacenter)
        .peering_port(&args.grpc_addr)
        .default_policy(args.default_action())
        .limits(args.listeners.limits.resolve(Role::Server)?);
    if let Some(host) = &args.listeners.advertise {
        builder = builder.advertise(advertised_peering_address(host, &args.grpc_addr)?);
    }
    if let Some(directory) = &args.data_dir {
        builder = builder.store(RedbStore::open(directory)?);
    }
    if let Some(endpoints) = &args.etcd_flags.etcd {
        let connect = async || args.etcd_flags.builder(endpoints).connect().await;
        let Some(store) = retry_while_unavailable("etcd", signals, connect).await? else {
            return Ok(None);
        };
        builder = builder.store(store);
    }
    builder.start().await.map(Some)
}

/// Combines the host from `--advertise` with the port from `--grpc-addr`.
fn advertised_peering_address(host: &str, grpc_addr: &str) -> Result<HostPort> {
    let invalid = |flag, error| Error::new(ErrorKind::Invalid, format_args!("{flag}: {error}"));
    let listen_address: HostPort = grpc_addr
        .parse()
        .map_err(|error| invalid("--grpc-addr", error))?;
    HostPort::new(host, listen_address.port())
        .map_err(|error| invalid("--advertise takes a host without a port", error))
}

/// Chooses the node name of a server that does not share its store with other servers.
///
/// The server must keep the name with which its data directory was created. The stored services
/// belong to that node, so under a different name nothing would run their health checks.
async fn single_server_node_name(cluster: &Cluster, requested: Option<&str>) -> Result<String> {
    // Each server registers itself as an instance of the service `consul`.
    let servers = cluster.catalog().instances("consul").await?.get();
    let default_name = format!("{}-server", cluster.datacenter());
    let name = requested.unwrap_or(&default_name);
    let is_stored = servers
        .iter()
        .any(|server| server.node.name.eq_ignore_ascii_case(name));
    let stored_name = match servers.first() {
        Some(server) if !is_stored => server.node.name.as_str(),
        _ => return Ok(name.into()),
    };
    if requested.is_some() {
        return Err(Error::new(
            ErrorKind::Conflict,
            format_args!("--node: the data directory belongs to the node {stored_name:?}"),
        ));
    }
    Ok(stored_name.into())
}

impl ServerArgs {
    /// Returns the action for traffic that no intention matches.
    fn default_action(&self) -> Action {
        match self.default_intention_policy {
            Some(DefaultPolicy::Allow) => Action::Allow,
            None if self.dev && !self.acl => Action::Allow,
            Some(DefaultPolicy::Deny) | None => Action::Deny,
        }
    }
}

impl EtcdFlags {
    fn builder(&self, endpoints: &str) -> EtcdBuilder {
        let mut builder = EtcdStore::builder(endpoints);
        if let Some(prefix) = &self.etcd_prefix {
            builder = builder.prefix(prefix);
        }
        if self.etcd_no_compaction {
            builder = builder.without_compaction();
        }
        if let Some(file) = &self.etcd_ca_file {
            builder = builder.ca_file(file);
        }
        if let (Some(certificate), Some(key)) = (&self.etcd_cert, &self.etcd_key) {
            builder = builder.client_certificate(certificate, key);
        }
        if let (Some(name), Some(password_file)) = (&self.etcd_user, &self.etcd_password_file) {
            builder = builder.user(name, password_file);
        }
        builder
    }
}
