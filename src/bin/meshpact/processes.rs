//! The commands that run until they are told to stop.

use std::time::Duration;

use meshpact::{
    Admin, Cluster, Error, ErrorKind, Gateway, Result, Server, ServerBuilder, Sidecar, Watch,
    model::{Action, HostPort},
    parts::RedbStore,
};

use crate::{
    args::{self, Client, Policy},
    read_files,
};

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
    let mut cluster = Cluster::builder(&args.datacenter).peering_port(&args.grpc_addr).default_policy(policy);
    if let Some(host) = &args.advertise {
        let invalid = |flag, error| Error::new(ErrorKind::Invalid, format_args!("{flag}: {error}"));
        let port = args.grpc_addr.parse::<HostPort>().map_err(|error| invalid("--grpc-addr", error))?.port();
        cluster = cluster.advertise(
            HostPort::new(host, port)
                .map_err(|error| invalid("--advertise takes a host without a port", error))?,
        );
    }
    if let Some(directory) = &args.data_dir {
        cluster = cluster.store(RedbStore::open(directory)?);
    }
    let cluster = cluster.start().await?;

    let mut server = args
        .allow_host
        .iter()
        .fold(Server::builder(&cluster).load(files), |server, host| server.allow_host(host));
    server = server.node_name(&node_name(&cluster, args.node.as_deref()).await?);
    server = args.advertise.iter().fold(server, |server, host| server.node_address(host));
    server = args
        .tls_cert
        .iter()
        .zip(&args.tls_key)
        .fold(server, |server, (certificate, key)| server.tls(certificate, key));
    server = args.tls_client_ca.iter().fold(server, ServerBuilder::client_ca);
    if args.insecure_allow_remote {
        server = server.insecure_allow_remote();
    }
    if args.acl {
        server = args.acl_reset.into_iter().fold(server.acl(), ServerBuilder::acl_reset);
    } else if args.insecure_without_acl {
        server = server.insecure_without_acl();
    }
    server = args.dns_addr.clone().or_else(usual_dns_address).into_iter().fold(server, ServerBuilder::dns);
    let server = server.bind(client.http_addr.as_deref().unwrap_or("127.0.0.1:8500")).await?;
    let dns = server.dns_addr().map(tracing::field::display);
    let peering = cluster.peering_addr().map(|address| address.to_string()).unwrap_or_default();
    tracing::info!(http = %server.local_addr(), grpc = %peering, dns, default_policy = %policy, "the server of {} is ready", args.datacenter);

    signals.next().await;
    tracing::info!("stopping");
    cluster.shutdown(Duration::from_secs(5)).await;
    Ok(())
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
    let stored: Vec<&str> = servers.iter().map(|server| server.node.name.as_str()).collect();
    let usual = format!("{}-server", cluster.datacenter());
    let wanted = given.unwrap_or(&usual);
    match stored.first() {
        Some(first) if !stored.iter().any(|name| name.eq_ignore_ascii_case(wanted)) => match given {
            None => Ok((*first).into()),
            Some(_) => Err(Error::new(
                ErrorKind::Conflict,
                format_args!("--node: the data directory belongs to the node {first:?}"),
            )),
        },
        _ => Ok(wanted.into()),
    }
}

pub async fn sidecar(args: args::Sidecar, client: &Client) -> Result<()> {
    let mut signals = Signals::listen()?;
    let start = async || {
        let remote = client.builder().connect().await?;
        let registration = remote.sidecar_for(&args.sidecar_for).await?;
        Ok((remote, registration))
    };
    let Some((remote, registration)) = signals.unless_stopped(once_reachable(start)).await.transpose()?
    else {
        return Ok(());
    };
    let sidecar = Sidecar::start(&remote, registration).await?;
    let name = format!("the sidecar of {}", args.sidecar_for);
    serve(&name, &args.proxy, sidecar.readiness(), &mut signals, |deadline| sidecar.shutdown(deadline)).await
}

pub async fn gateway(args: args::Gateway, client: &Client) -> Result<()> {
    let mut signals = Signals::listen()?;
    let Some(remote) = signals
        .unless_stopped(once_reachable(async || client.builder().connect().await))
        .await
        .transpose()?
    else {
        return Ok(());
    };
    let gateway = args
        .wan_address
        .iter()
        .fold(Gateway::builder(&remote), |gateway, address| gateway.wan_address(address));
    let gateway = args.id.iter().fold(gateway, |gateway, id| gateway.id(id)).bind(&args.address).await?;
    let name = format!("the gateway on {}", gateway.local_addr());
    serve(&name, &args.proxy, gateway.readiness(), &mut signals, |deadline| gateway.shutdown(deadline)).await
}

/// Serves the admin port until a signal comes and the proxy has drained.
async fn serve<F: Future<Output = ()>>(
    name: &str,
    args: &args::Proxy,
    readiness: Watch<bool>,
    signals: &mut Signals,
    shutdown: impl Fn(Duration) -> F,
) -> Result<()> {
    let admin = match &args.admin_addr {
        Some(address) => Admin::bind(address, readiness).await.map(Some),
        None => Ok(None),
    };
    if let Ok(admin) = &admin {
        let admin = admin.as_ref().map(|admin| tracing::field::display(admin.local_addr()));
        tracing::info!(admin, "{name} is ready");
        signals.next().await;
        tracing::info!("draining for up to {}", args.drain_timeout);
    }
    // Also after a failure, so that a gateway leaves no registration behind.
    signals.unless_stopped(shutdown(args.drain_timeout.into())).await;
    admin.map(drop)
}

/// A proxy is often started together with its server, or while that restarts.
async fn once_reachable<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let mut failures = 0_u32;
    loop {
        match attempt().await {
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                failures += 1;
                if failures.is_power_of_two() {
                    tracing::warn!(%error, "waiting for the server");
                }
                tokio::time::sleep(Duration::from_millis(100) * failures.min(20)).await;
            }
            outcome => return outcome,
        }
    }
}

/// The requests to stop.
struct Signals {
    #[cfg(unix)]
    streams: [tokio::signal::unix::Signal; 2],
}

impl Signals {
    #[cfg(unix)]
    fn listen() -> Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};

        const SIGXFSZ: i32 = 25;
        let listen = |kind| {
            signal(kind).map_err(|cause| {
                Error::new(ErrorKind::Internal, format_args!("cannot catch signals: {cause}"))
            })
        };
        // Caught and never read: a write past the file size limit then fails instead of killing us.
        drop(listen(SignalKind::from_raw(SIGXFSZ))?);
        Ok(Self { streams: [listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?] })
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
    fn listen() -> Result<Self> {
        Ok(Self {})
    }

    #[cfg(not(unix))]
    async fn next(&mut self) {
        _ = tokio::signal::ctrl_c().await;
    }

    async fn unless_stopped<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            value = work => Some(value),
            () = self.next() => None,
        }
    }
}
