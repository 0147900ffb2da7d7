//! `meshpact server`: runs a cluster, and serves its HTTP API and DNS.

use std::path::PathBuf;

use clap::{ArgGroup, Args, ValueEnum};
use meshpact::{
    Cluster, ClusterBuilder, Error, ErrorKind, Result, Server, ServerBuilder,
    model::{Action, HostPort},
    parts::{EtcdBuilder, RedbStore},
};

use crate::{
    ca_flags::CaFlags,
    client::ClientFlags,
    etcd_flags::EtcdFlags,
    limits::Role,
    node_files::{NodeFiles, Settings},
    node_flags::{ApiListener, NodeFlags},
    peer_proxy::PeerProxyFlag,
    running_node::{DRAIN_TIMEOUT, PidFile, serve_until_stopped},
    signals::{Hangups, StopSignals},
    startup::retry_while_unavailable,
    systemd,
};

const DEFAULT_DATACENTER: &str = "dc1";
const DEFAULT_PEERING_PORT: u16 = 8503;

#[derive(Args)]
#[command(
    group = ArgGroup::new("storage").args(["dev", "data_dir", "etcd"]),
    group = ArgGroup::new("storage_or_files")
        .required(true)
        .multiple(true)
        .args(["dev", "data_dir", "etcd", "config"]),
)]
pub struct ServerArgs {
    /// Keep all state in memory. Without --acl, also allow traffic that no intention denies
    #[arg(long)]
    dev: bool,
    /// Store the cluster's state, including its private keys, in this directory
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    etcd_flags: EtcdFlags,
    /// The name of this cluster [default: dc1]
    #[arg(long, value_name = "NAME")]
    datacenter: Option<String>,
    /// The name of this server's node, to which the services registered here belong [default:
    /// DATACENTER-server; with --etcd, the server's address is appended]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Where to listen for peers [default: 127.0.0.1:8503]
    #[arg(long, value_name = "ADDRESS")]
    grpc_addr: Option<String>,
    #[command(flatten)]
    peer_proxy: PeerProxyFlag,
    /// Turn on ACLs: deny every API request that its token does not allow. `acl bootstrap` creates
    /// the first token
    #[arg(long)]
    acl: bool,
    /// Let every local user do everything and read every key, even if the cluster has ACLs
    #[arg(long, conflicts_with = "acl")]
    insecure_without_acl: bool,
    /// Allow one more `acl bootstrap`. INDEX is the number in the error of a refused bootstrap
    #[arg(long, value_name = "INDEX", conflicts_with = "insecure_without_acl")]
    acl_reset: Option<u64>,
    /// What happens to traffic that no intention matches [default: deny, or allow with --dev and no
    /// --acl]
    #[arg(long, value_name = "POLICY")]
    default_intention_policy: Option<DefaultPolicy>,
    #[command(flatten)]
    pub node_flags: NodeFlags,
    #[command(flatten)]
    ca_flags: CaFlags,
}

/// Where the cluster's state is kept.
enum Storage {
    Memory,
    Directory(PathBuf),
    Etcd(Box<EtcdBuilder>),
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
    let mut hangups = Hangups::listen()?;
    args.node_flags.files.log_unused(&NodeFiles::default());
    let storage = args.storage()?;
    let api = args.node_flags.api_listener(client)?;
    args.check_settings(&storage, &api)?;
    let default_action = args.default_action()?;
    let with_ca = async || {
        args.ca_flags
            .apply(args.cluster_builder()?, args.settings())
            .await
    };
    let Some(builder) = retry_while_unavailable("the CA", &mut signals, with_ca).await? else {
        return Ok(());
    };
    let builder = builder.default_policy(default_action);
    let builder = match &storage {
        Storage::Memory => builder,
        Storage::Directory(directory) => builder.store(RedbStore::open(directory)?),
        Storage::Etcd(etcd) => {
            let connect = async || EtcdBuilder::clone(etcd).connect().await;
            match retry_while_unavailable("etcd", &mut signals, connect).await? {
                Some(store) => builder.store(store),
                // A stop signal arrived before etcd had answered.
                None => return Ok(()),
            }
        }
    };
    let _pid_file = PidFile::create(args.settings())?;
    let cluster = builder.start().await?;

    let starting = async {
        let builder = args.server_builder(&cluster, &storage, &api).await?;
        builder.bind(&api.address).await
    };
    let server = match starting.await {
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
        default_policy = %default_action,
        "the server of {} is ready",
        cluster.datacenter()
    );

    serve_until_stopped(&server, &mut hangups, &mut signals).await;
    systemd::notify_stopping();
    tracing::info!("stopping");
    cluster.shutdown(DRAIN_TIMEOUT).await;
    Ok(())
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
    fn settings(&self) -> &Settings {
        &self.node_flags.files.settings
    }

    fn datacenter(&self) -> Option<&str> {
        let from_files = self.settings().text("datacenter");
        self.datacenter.as_deref().or(from_files)
    }

    fn has_acls(&self) -> bool {
        self.acl || (self.settings().has_acls() && !self.insecure_without_acl)
    }

    fn storage(&self) -> Result<Storage> {
        if self.dev {
            return Ok(Storage::Memory);
        }
        if let Some(directory) = &self.data_dir {
            return Ok(Storage::Directory(directory.clone()));
        }
        // Consul's files always have a `data_dir`, which a server on etcd does not need.
        if let Some(etcd) = self.etcd_flags.or_settings(self.settings())?.builder() {
            return Ok(Storage::Etcd(Box::new(etcd)));
        }
        let directory = self.settings().text("data_dir");
        directory
            .map(|path| Storage::Directory(path.into()))
            .ok_or_else(|| {
                let cause = "a server needs --dev, --data-dir or --etcd, or else data_dir or \
                         etcd.endpoints in its files";
                Error::new(ErrorKind::Invalid, cause)
            })
    }

    /// Refuses the settings that would mean something else here than they do in Consul.
    fn check_settings(&self, storage: &Storage, api: &ApiListener) -> Result<()> {
        let settings = self.settings();
        if settings.flag("server") == Some(false) && !self.dev {
            return Err(
                settings.refuse("server", "is false; start this node with `meshpact agent`")
            );
        }
        if settings
            .text("partition")
            .is_some_and(|name| name != "default")
        {
            return Err(settings.refuse("partition", "a server serves every partition; remove it"));
        }
        if let Some(datacenter) = self.datacenter() {
            settings.refuse_federation(datacenter)?;
        } else if settings.refuse_federation(DEFAULT_DATACENTER).is_err() {
            // The files of a primary datacenter often leave its name to a flag.
            tracing::warn!(
                "the files name a primary datacenter but not this one, so this is the separate \
                 cluster {DEFAULT_DATACENTER}; to choose its name, set datacenter"
            );
        }

        let expected_servers = settings.number("bootstrap_expect").unwrap_or(0);
        let may_be_alone = self.dev || expected_servers == 1 || settings.is_on("bootstrap");
        let joins_others = |path: &&str| settings.list(path).next().is_some() && !may_be_alone;
        let sign_of_others =
            (expected_servers > 1)
                .then_some("bootstrap_expect")
                .or(["retry_join", "start_join"].into_iter().find(joins_others));
        if let Some(path) = sign_of_others.filter(|_| !matches!(storage, Storage::Etcd(_))) {
            let cause = "several servers share their state through etcd, and without it each would \
                         be a cluster of its own; set etcd.endpoints";
            return Err(settings.refuse(path, cause));
        }

        for key in [
            "verify_incoming",
            "verify_outgoing",
            "verify_server_hostname",
        ] {
            let path = settings.tls_path("internal_rpc", key);
            if settings.is_on(&path) && !api.has_tls() {
                let cause = "agents reach a server through its HTTP API, which would have no TLS; \
                             set ports.https";
                return Err(settings.refuse(&path, cause));
            }
        }
        let verifies_agents = settings.tls_path("internal_rpc", "verify_incoming");
        if settings.is_on(&verifies_agents) && !api.requires_client_certs() {
            if !self.has_acls() {
                let cause = "agents reach a server through its HTTP API, which would let anyone in; \
                             set tls.https.verify_incoming, or turn on ACLs";
                return Err(settings.refuse(&verifies_agents, cause));
            }
            tracing::warn!(
                "{verifies_agents} has no effect: agents join through the HTTP API, with their ACL \
                 tokens; to require certificates too, set tls.https.verify_incoming"
            );
        }

        if self.acl_reset.is_some() && !self.has_acls() {
            return Err(Error::new(ErrorKind::Invalid, "--acl-reset needs --acl"));
        }
        match settings.text("acl.default_policy") {
            Some(policy) if policy != "deny" && self.has_acls() => {
                let cause =
                    "must be deny; to open part of the API, give the anonymous token a policy";
                Err(settings.refuse("acl.default_policy", cause))
            }
            None if settings.has_acls() => {
                tracing::warn!(
                    "ACLs deny by default here, whereas Consul's default_policy is allow"
                );
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Returns the action for traffic that no intention matches.
    fn default_action(&self) -> Result<Action> {
        const KEY: &str = "default_intention_policy";

        let from_files = self.settings().text(KEY).map(|text| {
            DefaultPolicy::from_str(text, true)
                .map_err(|_| self.settings().refuse(KEY, "must be allow or deny"))
        });
        Ok(
            match self.default_intention_policy.or(from_files.transpose()?) {
                Some(DefaultPolicy::Allow) => Action::Allow,
                None if self.dev && !self.has_acls() => Action::Allow,
                Some(DefaultPolicy::Deny) | None => Action::Deny,
            },
        )
    }

    /// Returns the address on which to listen for peers, or `None` if the files turn that off.
    fn peering_address(&self) -> Result<Option<String>> {
        let settings = self.settings();
        if self.grpc_addr.is_some() || settings.flag("peering.enabled") == Some(false) {
            return Ok(self.grpc_addr.clone());
        }
        let port = settings.port("grpc_tls")?.or(DEFAULT_PEERING_PORT);
        port.map(|port| settings.listen_address("grpc_tls", port))
            .transpose()
    }

    fn cluster_builder(&self) -> Result<ClusterBuilder> {
        let mut builder = Cluster::builder(self.datacenter().unwrap_or(DEFAULT_DATACENTER))
            .limits(self.node_flags.limits.resolve(Role::Server)?);
        if let Some(proxy) = self.peer_proxy.parse()? {
            builder = builder.peer_proxy(proxy);
        }
        let Some(address) = self.peering_address()? else {
            return Ok(builder.without_peering_port());
        };
        if let Some(host) = self.node_flags.advertised_host()? {
            builder = builder.advertise(advertised_peering_address(&host, &address)?);
        }
        Ok(builder.peering_port(address))
    }

    async fn server_builder(
        &self,
        cluster: &Cluster,
        storage: &Storage,
        api: &ApiListener,
    ) -> Result<ServerBuilder> {
        let settings = self.settings();
        let mut builder = self
            .node_flags
            .apply(Server::builder(cluster), api, Role::Server)?;
        let name = self.node.as_deref().or(settings.text("node_name"));
        if !matches!(storage, Storage::Etcd(_)) {
            builder = builder.node_name(&single_server_node_name(cluster, name).await?);
        } else if let Some(name) = name {
            builder = builder.node_name(name);
        }
        if self.insecure_without_acl {
            return Ok(builder.insecure_without_acl());
        }
        if self.has_acls() {
            builder = builder.acl();
            if let Some(index) = self.acl_reset {
                builder = builder.acl_reset(index);
            }
            if let Some(secret) = settings.text("acl.tokens.initial_management") {
                builder = builder.initial_management_token(secret);
            }
        }
        Ok(builder)
    }
}
