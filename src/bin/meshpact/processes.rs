//! The commands that run until they are told to stop.

use std::time::Duration;

use meshpact::{
    Admin, Cluster, Error, ErrorKind, Gateway, Limits, Metrics, Result, Server, ServerBuilder,
    Sidecar, Watch,
    model::{Action, HostPort},
    parts::{EtcdBuilder, EtcdStore, RedbStore},
};

use crate::{
    args::{self, Policy},
    client::Client,
    limits::Role,
    read_files,
};

const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn server(args: args::Server, client: &Client) -> Result<()> {
    if client.has_credentials() {
        return Err(Error::new(
            ErrorKind::Invalid,
            "a server takes --tls-cert, --tls-key and --tls-client-ca, not a client's flags",
        ));
    }
    let (mut signals, files) = (Signals::listen()?, read_files(&args.config)?);
    let policy = match (args.default_intention_policy, args.dev && !args.acl) {
        (Some(Policy::Allow), _) | (None, true) => Action::Allow,
        _ => Action::Deny,
    };
    let mut cluster = Cluster::builder(&args.datacenter)
        .peering_port(&args.grpc_addr)
        .default_policy(policy)
        .limits(args.front.settings.limits(Role::Server)?);
    if let Some(host) = &args.front.advertise {
        let invalid = |flag, error| Error::new(ErrorKind::Invalid, format_args!("{flag}: {error}"));
        let port = args
            .grpc_addr
            .parse::<HostPort>()
            .map_err(|error| invalid("--grpc-addr", error))?
            .port();
        cluster = cluster.advertise(
            HostPort::new(host, port)
                .map_err(|error| invalid("--advertise takes a host without a port", error))?,
        );
    }
    if let Some(directory) = &args.data_dir {
        cluster = cluster.store(RedbStore::open(directory)?);
    }
    if let Some(endpoints) = &args.etcd.etcd {
        let connect = async || etcd(endpoints, &args.etcd).connect().await;
        let Some(store) = signals
            .unless_stopped(once_reachable("etcd", connect))
            .await
        else {
            return Ok(());
        };
        cluster = cluster.store(store?);
    }
    let cluster = cluster.start().await?;

    let mut server = with_front(Server::builder(&cluster).load(files), &args.front);
    let node = match args.etcd.etcd {
        Some(_) => args.node,
        None => Some(node_name(&cluster, args.node.as_deref()).await?),
    };
    server = node
        .iter()
        .fold(server, |server, name| server.node_name(name));
    if args.acl {
        server = args
            .acl_reset
            .into_iter()
            .fold(server.acl(), ServerBuilder::acl_reset);
    } else if args.insecure_without_acl {
        server = server.insecure_without_acl();
    }
    let server = match server.bind(client.listen_address()).await {
        Ok(server) => server,
        Err(error) => {
            // It may be the leader already.
            cluster.abort_start(DRAIN_TIMEOUT).await;
            return Err(error);
        }
    };
    let dns = server.dns_addr().map(tracing::field::display);
    let peering = cluster
        .peering_addr()
        .map(|address| address.to_string())
        .unwrap_or_default();
    tracing::info!(http = %server.local_addr(), grpc = %peering, dns, default_policy = %policy, "the server of {} is ready", args.datacenter);

    signals.next().await;
    tracing::info!("stopping");
    cluster.shutdown(DRAIN_TIMEOUT).await;
    Ok(())
}

pub async fn agent(args: args::Agent, client: &Client) -> Result<()> {
    let (mut signals, store) = (Signals::listen()?, RedbStore::open(&args.data_dir)?);
    let (files, limits) = (
        read_files(&args.config)?,
        args.front.settings.limits(Role::Agent)?,
    );
    let start = async || {
        let servers = client
            .builder()
            .address(&args.server)
            .limits(limits.clone());
        let agent = Server::agent(servers, store.clone()).load(files.clone());
        let agent = args
            .node
            .iter()
            .fold(with_front(agent, &args.front), |agent, name| {
                agent.node_name(name)
            });
        agent.bind(client.listen_address()).await
    };
    let Some(agent) = signals
        .unless_stopped(once_reachable("the server", start))
        .await
        .transpose()?
    else {
        return Ok(());
    };
    let dns = agent.dns_addr().map(tracing::field::display);
    tracing::info!(http = %agent.local_addr(), dns, "the agent is ready");
    signals.next().await;
    tracing::info!("leaving");
    signals.unless_stopped(agent.shutdown(DRAIN_TIMEOUT)).await;
    Ok(())
}

fn with_front(mut server: ServerBuilder, args: &args::Front) -> ServerBuilder {
    server = args
        .allow_host
        .iter()
        .fold(server, |server, host| server.allow_host(host));
    server = args
        .advertise
        .iter()
        .fold(server, |server, host| server.node_address(host));
    let pair = args.tls_cert.iter().zip(&args.tls_key);
    server = pair.fold(server, |server, (certificate, key)| {
        server.tls(certificate, key)
    });
    server = args
        .tls_client_ca
        .iter()
        .fold(server, ServerBuilder::client_ca);
    server = args
        .dns_addr
        .clone()
        .or_else(usual_dns_address)
        .into_iter()
        .fold(server, ServerBuilder::dns_port);
    if args.insecure_allow_remote {
        server.insecure_allow_remote()
    } else {
        server
    }
}

fn etcd(endpoints: &str, args: &args::Etcd) -> EtcdBuilder {
    let mut etcd = args
        .etcd_prefix
        .iter()
        .fold(EtcdStore::builder(endpoints), |etcd, prefix| {
            etcd.prefix(prefix)
        });
    if args.etcd_no_compaction {
        etcd = etcd.without_compaction();
    }
    etcd = args.etcd_ca_file.iter().fold(etcd, EtcdBuilder::ca_file);
    let pair = args.etcd_cert.iter().zip(&args.etcd_key);
    etcd = pair.fold(etcd, |etcd, (certificate, key)| {
        etcd.client_certificate(certificate, key)
    });
    args.etcd_user
        .iter()
        .zip(&args.etcd_password_file)
        .fold(etcd, |etcd, (name, file)| etcd.user(name, file))
}

/// A second server on one machine should not fail over a port that nobody asked for.
fn usual_dns_address() -> Option<String> {
    const USUAL: &str = "127.0.0.1:8600";
    let free = std::net::UdpSocket::bind(USUAL).and_then(|_| std::net::TcpListener::bind(USUAL));
    free.inspect_err(|cause| tracing::warn!("serving no DNS: {USUAL}: {cause}; give --dns-addr"))
        .ok()
        .map(|_| USUAL.into())
}

/// The services in a data directory are on the node that it began with. Under another name nothing would
/// run their checks.
async fn node_name(cluster: &Cluster, given: Option<&str>) -> Result<String> {
    let servers = cluster.catalog().instances("consul").await?.get();
    let stored: Vec<&str> = servers
        .iter()
        .map(|server| server.node.name.as_str())
        .collect();
    let usual = format!("{}-server", cluster.datacenter());
    let wanted = given.unwrap_or(&usual);
    match stored.first() {
        Some(first) if !stored.iter().any(|name| name.eq_ignore_ascii_case(wanted)) => {
            match given {
                None => Ok((*first).into()),
                Some(_) => Err(Error::new(
                    ErrorKind::Conflict,
                    format_args!("--node: the data directory belongs to the node {first:?}"),
                )),
            }
        }
        _ => Ok(wanted.into()),
    }
}

pub async fn sidecar(args: args::Sidecar, client: &Client) -> Result<()> {
    let (mut signals, limits) = (Signals::listen()?, args.proxy.settings.limits(Role::Proxy)?);
    let start = async || {
        let remote = client.builder().limits(limits.clone()).connect().await?;
        let registration = remote.sidecar_for(&args.sidecar_for).await?;
        Ok((remote, registration))
    };
    let Some((remote, registration)) = signals
        .unless_stopped(once_reachable("the server", start))
        .await
        .transpose()?
    else {
        return Ok(());
    };
    let sidecar = Sidecar::start(&remote, registration).await?;
    let name = format!("the sidecar of {}", args.sidecar_for);
    serve(
        &name,
        (&args.proxy, &limits),
        (sidecar.readiness(), sidecar.metrics()),
        &mut signals,
        |deadline| sidecar.shutdown(deadline),
    )
    .await
}

pub async fn gateway(args: args::Gateway, client: &Client) -> Result<()> {
    let (mut signals, limits) = (Signals::listen()?, args.proxy.settings.limits(Role::Proxy)?);
    let Some(remote) = signals
        .unless_stopped(once_reachable("the server", async || {
            client.builder().limits(limits.clone()).connect().await
        }))
        .await
        .transpose()?
    else {
        return Ok(());
    };
    let gateway = args
        .wan_address
        .iter()
        .fold(Gateway::builder(&remote), |gateway, address| {
            gateway.wan_address(address)
        });
    let gateway = args
        .id
        .iter()
        .fold(gateway, |gateway, id| gateway.id(id))
        .bind(&args.address)
        .await?;
    let name = format!("the gateway on {}", gateway.local_addr());
    serve(
        &name,
        (&args.proxy, &limits),
        (gateway.readiness(), gateway.metrics()),
        &mut signals,
        |deadline| gateway.shutdown(deadline),
    )
    .await
}

/// Serves the admin port until a signal comes and the proxy has drained.
async fn serve<F: Future<Output = ()>>(
    name: &str,
    (args, limits): (&args::Proxy, &Limits),
    (readiness, metrics): (Watch<bool>, Metrics),
    signals: &mut Signals,
    shutdown: impl Fn(Duration) -> F,
) -> Result<()> {
    let admin = match &args.admin_addr {
        Some(address) => Admin::bind(address, readiness, metrics, limits)
            .await
            .map(Some),
        None => Ok(None),
    };
    if let Ok(admin) = &admin {
        let admin = admin
            .as_ref()
            .map(|admin| tracing::field::display(admin.local_addr()));
        tracing::info!(admin, "{name} is ready");
        signals.next().await;
        tracing::info!("draining for up to {}", args.drain_timeout);
    }
    // Also after a failure, so that a gateway leaves no registration behind.
    signals
        .unless_stopped(shutdown(args.drain_timeout.into()))
        .await;
    admin.map(drop)
}

/// A process is often started together with what it needs, or while that restarts.
async fn once_reachable<T>(what: &str, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let mut failures = 0_u32;
    loop {
        match attempt().await {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                failures += 1;
                if failures.is_power_of_two() {
                    tracing::warn!(%error, hint = crate::client::tls_advice(&error), "waiting for {what}");
                }
                tokio::time::sleep(Duration::from_millis(100) * failures.min(20)).await;
            }
            outcome => return outcome,
        }
    }
}

/// The requests to stop.
pub struct Signals {
    #[cfg(unix)]
    streams: [tokio::signal::unix::Signal; 2],
}

impl Signals {
    #[cfg(unix)]
    pub fn listen() -> Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};

        const SIGXFSZ: i32 = 25;
        let listen = |kind| {
            signal(kind).map_err(|cause| {
                Error::new(
                    ErrorKind::Internal,
                    format_args!("cannot catch signals: {cause}"),
                )
            })
        };
        // Caught and never read: a write past the file size limit then fails instead of killing us.
        drop(listen(SignalKind::from_raw(SIGXFSZ))?);
        Ok(Self {
            streams: [
                listen(SignalKind::terminate())?,
                listen(SignalKind::interrupt())?,
            ],
        })
    }

    #[cfg(unix)]
    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.streams;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }

    #[cfg(not(unix))]
    pub fn listen() -> Result<Self> {
        Ok(Self {})
    }

    #[cfg(not(unix))]
    async fn next(&mut self) {
        _ = tokio::signal::ctrl_c().await;
    }

    pub async fn unless_stopped<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            value = work => Some(value),
            () = self.next() => None,
        }
    }
}
