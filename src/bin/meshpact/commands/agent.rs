//! `meshpact agent`: runs the agent of a machine that is not a server.

use std::{path::PathBuf, sync::Arc};

use clap::Args;
use meshpact::{Error, ErrorKind, Remote, RemoteBuilder, Result, Server, parts::RedbStore};
use tokio::sync::Notify;

use crate::{
    client::ClientFlags,
    limits::Role,
    node_files::{NodeFiles, Settings},
    node_flags::NodeFlags,
    running_node::{DRAIN_TIMEOUT, PidFile, serve_until_stopped},
    signals::{Hangups, StopSignal, StopSignals},
    startup::retry_while_unavailable,
    systemd,
};

#[derive(Args)]
pub struct AgentArgs {
    /// The addresses of the servers' HTTP APIs, separated by commas. --token-file, --partition,
    /// --ca-file and --client-cert apply to the connections to these servers
    #[arg(long, value_name = "URL", required_unless_present = "config")]
    server: Option<String>,
    /// Store this node's registrations, and a cached copy of the catalog, in this directory
    #[arg(long, value_name = "DIR", required_unless_present = "config")]
    data_dir: Option<PathBuf>,
    /// This node's name, which must be unique. It is stored in the data directory, so only the
    /// first start needs it
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    #[command(flatten)]
    pub node_flags: NodeFlags,
}

pub async fn run(args: AgentArgs, client: &ClientFlags) -> Result<()> {
    let mut signals = StopSignals::listen()?;
    let mut hangups = Hangups::listen()?;
    let flags = &args.node_flags;
    let settings = &flags.files.settings;
    flags.files.log_unused(&NodeFiles::default());
    if settings.is_on("server") {
        return Err(settings.refuse("server", "is true; start this node with `meshpact server`"));
    }
    if let Some(datacenter) = settings.text("datacenter") {
        settings.refuse_federation(datacenter)?;
    }
    let servers = args.servers(client)?;
    let servers = servers.limits(flags.limits.resolve(Role::Agent)?);
    let api = flags.api_listener(client)?;
    let store = RedbStore::open(args.data_dir()?)?;
    let _pid_file = PidFile::create(settings)?;

    let has_left = Arc::new(Notify::new());
    let start_as = async |name: Option<&str>| {
        let has_left = has_left.clone();
        let builder = Server::agent(servers.clone(), store.clone());
        let mut builder = flags
            .apply(builder, &api, Role::Agent)?
            .on_leave(move || has_left.notify_one());
        if let Some(name) = name {
            builder = builder.node_name(name);
        }
        if let Some(datacenter) = settings.text("datacenter") {
            builder = builder.require_datacenter(datacenter);
        }
        if settings.has_acls() {
            builder = builder.acl();
        }
        builder.bind(&api.address).await
    };
    let start = async || match start_as(args.node.as_deref().or(settings.text("node_name"))).await {
        // Files that were written for Consul count on its default, which is the machine's name.
        Err(error) if error.setting() == Some("node_name") && !settings.is_empty() => {
            start_as(host_name().as_deref()).await
        }
        outcome => outcome,
    };
    let Some(agent) = retry_while_unavailable("the server", &mut signals, start).await? else {
        // A stop signal arrived before the agent had started.
        return Ok(());
    };
    let dns = agent.dns_addr().map(tracing::field::display);
    tracing::info!(http = %agent.local_addr(), dns, "the agent is ready");

    let signal = tokio::select! {
        signal = serve_until_stopped(&agent, &mut hangups, &mut signals) => Some(signal),
        () = has_left.notified() => None,
    };
    systemd::notify_stopping();
    let stopping = async {
        if signal.is_none_or(|signal| leaves_at(signal, settings)) {
            tracing::info!("leaving the cluster");
            agent.shutdown(DRAIN_TIMEOUT).await;
        } else {
            tracing::info!("stopping; the node stays in the cluster");
            agent.stop_for_restart(DRAIN_TIMEOUT).await;
        }
    };
    signals.run_until_stopped(stopping).await;
    Ok(())
}

/// Returns whether the files ask the agent to leave the cluster when it gets `signal`.
fn leaves_at(signal: StopSignal, settings: &Settings) -> bool {
    match signal {
        StopSignal::Terminate => settings.is_on("leave_on_terminate"),
        StopSignal::Interrupt => settings.flag("skip_leave_on_interrupt") == Some(false),
    }
}

#[cfg(unix)]
fn host_name() -> Option<String> {
    Some(rustix::system::uname().nodename().to_str().ok()?.into())
}

#[cfg(not(unix))]
fn host_name() -> Option<String> {
    std::env::var("COMPUTERNAME").ok()
}

impl AgentArgs {
    fn data_dir(&self) -> Result<PathBuf> {
        let from_files = self.node_flags.files.settings.text("data_dir");
        let directory = self.data_dir.clone().or(from_files.map(PathBuf::from));
        directory.ok_or_else(|| missing("--data-dir", "data_dir"))
    }

    /// Returns the settings of the connections to the servers. What Consul's files say about the RPC
    /// to its servers applies to them.
    fn servers(&self, client: &ClientFlags) -> Result<RemoteBuilder> {
        let settings = &self.node_flags.files.settings;
        let tls_path = |key| settings.tls_path("internal_rpc", key);
        let verifies_name = settings.is_on(&tls_path("verify_server_hostname"));
        let requires_tls = verifies_name || settings.is_on(&tls_path("verify_outgoing"));
        let mut addresses = match &self.server {
            Some(addresses) => addresses.clone(),
            None => settings.server_addresses(requires_tls)?.join(","),
        };
        if addresses.is_empty() {
            return Err(missing("--server", "retry_join"));
        }
        if requires_tls {
            addresses = with_https(&addresses)?;
        }

        let mut builder = Remote::builder().env();
        if requires_tls || addresses.contains("https://") {
            if let Some(file) = settings.text(&tls_path("ca_file")) {
                builder = builder.ca_file(file);
            }
            let certificate = settings.text(&tls_path("cert_file"));
            if let Some((certificate, key)) = certificate.zip(settings.text(&tls_path("key_file")))
            {
                builder = builder.client_certificate(certificate, key);
            }
        }
        if verifies_name {
            let datacenter = settings.text("datacenter").unwrap_or("dc1");
            builder = builder.tls_server_name(&format!("server.{datacenter}.consul"));
        }
        if let Some(token) = settings.agent_token() {
            builder = builder.token(token);
        }
        if let Some(partition) = settings.text("partition") {
            builder = builder.partition(partition);
        }
        Ok(client.apply(builder).address(addresses))
    }
}

/// Gives each of the comma-separated `addresses` the scheme `https`, and fails if one has another.
fn with_https(addresses: &str) -> Result<String> {
    let convert = |address: &str| match address.trim().split_once("://") {
        None => Ok(format!("https://{}", address.trim())),
        Some(("https", _)) => Ok(address.into()),
        Some(_) => {
            let cause = "the files require TLS to the servers; write their addresses with https://";
            Err(Error::new(ErrorKind::Invalid, cause))
        }
    };
    let converted: Result<Vec<_>> = addresses.split(',').map(convert).collect();
    Ok(converted?.join(","))
}

fn missing(flag: &str, key: &str) -> Error {
    let cause = format_args!("an agent needs {flag}, or {key} in its files");
    Error::new(ErrorKind::Invalid, cause)
}
