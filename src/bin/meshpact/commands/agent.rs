//! `meshpact agent`: runs the agent of a machine that is not a server.

use std::path::PathBuf;

use clap::Args;
use meshpact::{Result, Server, parts::RedbStore};

use crate::{
    client::ClientFlags,
    input::read_files,
    limits::Role,
    listener_flags::{DRAIN_TIMEOUT, ListenerFlags},
    signals::StopSignals,
    startup::retry_while_unavailable,
};

#[derive(Args)]
pub struct AgentArgs {
    /// The addresses of the servers' HTTP APIs, separated by commas. --token-file, --partition,
    /// --ca-file and --client-cert apply to the connections to these servers
    #[arg(long, value_name = "URL")]
    server: String,
    /// Store this node's registrations, and a cached copy of the catalog, in this directory
    #[arg(long, value_name = "DIR")]
    data_dir: PathBuf,
    /// This node's name, which must be unique. It is stored in the data directory, so only the
    /// first start needs it
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// A file or directory of service definitions to load at startup. Services that already exist
    /// are not overwritten
    #[arg(long, value_name = "PATH")]
    config: Vec<PathBuf>,
    #[command(flatten)]
    pub listeners: ListenerFlags,
}

pub async fn run(args: AgentArgs, client: &ClientFlags) -> Result<()> {
    let mut signals = StopSignals::listen()?;
    let store = RedbStore::open(&args.data_dir)?;
    let files = read_files(&args.config)?;
    let limits = args.listeners.limits.resolve(Role::Agent)?;
    let start = async || {
        let servers = client
            .builder()
            .address(&args.server)
            .limits(limits.clone());
        let mut builder = Server::agent(servers, store.clone()).load(files.clone());
        builder = args.listeners.apply(builder);
        if let Some(name) = &args.node {
            builder = builder.node_name(name);
        }
        builder.bind(client.listen_address()).await
    };
    let Some(agent) = retry_while_unavailable("the server", &mut signals, start).await? else {
        // A stop signal arrived before the agent had started.
        return Ok(());
    };
    let dns = agent.dns_addr().map(tracing::field::display);
    tracing::info!(http = %agent.local_addr(), dns, "the agent is ready");

    signals.recv().await;
    tracing::info!("leaving the cluster");
    signals
        .run_until_stopped(agent.shutdown(DRAIN_TIMEOUT))
        .await;
    Ok(())
}
