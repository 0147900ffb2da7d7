//! The controller. Every replica serves the webhook and watches the cluster, and the one that holds the lease
//! (`election`) writes to the meshpact servers:
//!
//! - `instances` copies the endpoints to the catalog, and `entries` the resources to config entries.
//! - `acceptor` and `dialer` carry out the resources for peering, which `peerings` drives.
//! - `logins` sets up the ACLs with which pods log in.
//! - `status` reports on each resource.
//!
//! The controller marks what it writes with the cluster's name, and changes nothing that lacks the mark.

mod acceptor;
mod dialer;
mod election;
mod entries;
mod instances;
mod logins;
mod peerings;
mod status;

use std::{path::PathBuf, time::Duration};

use kube::Client;
use meshpact::{Remote, Result, parts::Lifecycle, shutdown_signal};

use self::{election::Election, peerings::PeeringResources};
use super::{inject::Injector, keep_trying, webhook::Webhook};
use crate::{KubernetesCatalog, config::Resources, error::invalid};

/// The key in the metadata of an entry or a peering, whose value is the name of the cluster that owns it.
const OWNER: &str = "kubernetes-cluster";
/// How often everything is compared with the servers, which may have been restored from a backup.
const RESYNC_INTERVAL: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(super) struct Args {
    /// The name of this Kubernetes cluster. It names the node of the endpoints and the auth method, and marks
    /// what the controller owns
    #[arg(long, value_name = "NAME", default_value = "kubernetes")]
    cluster_name: String,
    /// The region of the endpoints' localities
    #[arg(long, value_name = "NAME", default_value = "")]
    region: String,
    /// The admin namespace, which holds the lease and the resources that apply to the whole mesh
    #[arg(long, value_name = "NAME")]
    namespace: String,
    /// This replica's name in the lease
    #[arg(long, value_name = "NAME")]
    pod_name: String,
    /// The addresses of the servers' HTTP API, separated by commas
    #[arg(long, value_name = "ADDRESSES")]
    servers: String,
    /// PEM root certificates to verify the servers with
    #[arg(long, value_name = "FILE")]
    ca_file: PathBuf,
    /// A file with a management token for the servers
    #[arg(long, value_name = "FILE")]
    token_file: PathBuf,
    /// The directory with the token and the ca.crt with which the servers review the tokens of pods
    #[arg(long, value_name = "DIR")]
    reviewer_dir: PathBuf,
    /// The service account, in the admin namespace, that may run a gateway
    #[arg(long, value_name = "NAME")]
    gateway_account: String,
    /// Where to serve the webhook
    #[arg(long, value_name = "ADDRESS")]
    webhook_addr: String,
    /// The webhook's PEM certificate
    #[arg(long, value_name = "FILE")]
    tls_cert: PathBuf,
    /// The private key for --tls-cert
    #[arg(long, value_name = "FILE")]
    tls_key: PathBuf,
    /// The fields that the injected containers have in common, such as image and resources, in JSON
    #[arg(long, value_name = "JSON")]
    sidecar_container: String,
}

/// What the leader's tasks work with.
struct Controller {
    args: Args,
    client: Client,
    /// The address of the API server.
    cluster_url: String,
    remote: Remote,
}

pub(super) async fn run(args: Args) -> Result<()> {
    let stop = shutdown_signal()?;
    let injector = Injector {
        container: serde_json::from_str(&args.sidecar_container)
            .map_err(|cause| invalid(format_args!("--sidecar-container: {cause}")))?,
        servers: args.servers.clone(),
        ca: read(&args.ca_file)?,
        auth_method: args.cluster_name.clone(),
    };
    let webhook = Webhook::bind(&args.webhook_addr, &args.tls_cert, &args.tls_key).await?;
    let config = kube::Config::infer().await.map_err(invalid)?;
    let cluster_url = config.cluster_url.to_string();
    let client = Client::try_from(config).map_err(invalid)?;
    let election = Election::new(&client, &args.namespace, &args.pod_name);
    let outcome = tokio::select! {
        () = stop => Ok(()),
        () = webhook.serve(injector) => Ok(()),
        outcome = control(args, client, cluster_url, &election) => outcome,
    };
    election.resign().await;
    outcome
}

/// Watches the cluster, and writes to the servers whenever this replica leads. Returns only with an error.
async fn control(
    args: Args,
    client: Client,
    cluster_url: String,
    election: &Election,
) -> Result<()> {
    let connect = async || servers(&args, &args.servers).await;
    let remote = keep_trying("the meshpact servers", connect).await?;
    let watch = async || {
        let (lifecycle, stop_on_drop) = Lifecycle::new(None);
        let catalog = KubernetesCatalog::builder(client.clone()).node_name(&args.cluster_name);
        let sources = tokio::try_join!(
            catalog.region(&args.region).watch(),
            Resources::watch(&client, &args.namespace, &lifecycle),
            PeeringResources::watch(&client, &lifecycle),
        )?;
        Ok((sources, stop_on_drop))
    };
    let ((catalog, resources, peerings), _tasks) = keep_trying("the API server", watch).await?;
    let controller = Controller {
        args,
        client,
        cluster_url,
        remote,
    };
    tracing::info!("the controller is ready");
    loop {
        let lead = async {
            tokio::join!(
                controller.sync_logins(),
                controller.sync_instances(&catalog),
                controller.sync_entries(resources.clone()),
                controller.sync_peerings(peerings.clone()),
            );
        };
        election.while_leading(lead).await;
    }
}

async fn servers(args: &Args, addresses: &str) -> Result<Remote> {
    let builder = Remote::builder().address(addresses).ca_file(&args.ca_file);
    builder.token_file(&args.token_file).connect().await
}

fn read(path: &std::path::Path) -> Result<String> {
    std::fs::read_to_string(path)
        .map_err(|cause| invalid(format_args!("{}: {cause}", path.display())))
}
