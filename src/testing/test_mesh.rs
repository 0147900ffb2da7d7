//! [`TestMesh`], which runs peered clusters inside a test.

use std::{fmt, time::Duration};

use super::network::Network;
use crate::{
    cluster::{Cluster, builder::ClusterBuilder},
    model::{
        Partition, PeerName,
        peering::status::{Peering, PeeringState},
        target::{Consumer, Source, Target},
    },
    runtime::error::{Quoted, Result, ResultExt, ensure, error},
};

/// How long a method waits for a change to take effect. Only a mistake in the test should reach
/// this limit, even on a loaded machine.
const WAIT_TIMEOUT: Duration = Duration::from_secs(30);

/// Several clusters in this process, each with a gateway, and each peered with all the others.
///
/// The clusters use real mTLS on free loopback ports, and keep their state in memory. Each knows
/// its peers by their cluster names. They stop when this value and their workloads are dropped.
///
/// ```
/// use axum::{Router, routing::get};
/// use meshpact::{Target, testing::TestMesh};
///
/// # #[tokio::main] async fn main() -> meshpact::Result<()> {
/// let mesh = TestMesh::start(["east", "west"]).await?;
/// let api = mesh.cluster("east").workload("api").await?;
/// let router = Router::new().route("/", get(async || "hello"));
/// tokio::spawn(api.listen("127.0.0.1:0").await?.serve_http(router));
/// mesh.allow("web@west", "api@east").await?;
///
/// let client = mesh.cluster("west").workload("web").await?.http_client();
/// let target = Target::peer("east", "api");
/// assert!(client.get(&target, "/").await.is_ok());
/// mesh.cut("east", "west").await?;
/// assert!(client.get(&target, "/").await.is_err());
/// mesh.heal("east", "west").await?;
/// assert!(client.get(&target, "/").await.is_ok());
/// # Ok(()) }
/// ```
pub struct TestMesh {
    /// Of any two clusters, the earlier is the peering's acceptor and the later is its dialer.
    clusters: Vec<Cluster>,
    network: Network,
}

impl TestMesh {
    /// Starts a cluster for each of `names`, peers every pair, and waits until the peerings are
    /// active. Nothing is exported or allowed.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if a name cannot be a peer's name, with `Conflict` if a name is given
    /// twice, and with `Unavailable` if a peering is not active within 30 s.
    pub async fn start(names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        Self::start_with(names, |_, builder| builder).await
    }

    /// Like [`start`](Self::start), but lets `configure` change each cluster's settings. Its first
    /// argument is the cluster's name. Leave the peering and gateway addresses as they are, because
    /// `cut` uses them to recognise the connections between two clusters. Calling
    /// `ClusterBuilder::connector` has no effect, because `TestMesh` installs its own connector.
    ///
    /// # Errors
    ///
    /// Fails as [`start`](Self::start) and [`ClusterBuilder::start`] do.
    pub async fn start_with(
        names: impl IntoIterator<Item = impl AsRef<str>>,
        mut configure: impl FnMut(&str, ClusterBuilder) -> ClusterBuilder,
    ) -> Result<Self> {
        let mut mesh = Self {
            clusters: Vec::new(),
            network: Network::default(),
        };
        for name in names {
            let name = name.as_ref();
            name.parse::<PeerName>()?;
            ensure!(
                mesh.position(name).is_err(),
                Conflict,
                "the cluster {name} is named twice"
            );
            let position = mesh.clusters.len();
            let cluster = configure(name, Cluster::builder(name).gateway("127.0.0.1:0"))
                .connector(mesh.network.connector(position))
                .start()
                .await
                .context(format_args!("cannot start the cluster {name}"))?;
            let addresses = [cluster.peering_addr(), cluster.gateway_addr()];
            mesh.network
                .attach(position, addresses.into_iter().flatten());
            for acceptor in &mesh.clusters {
                let token = acceptor.peerings().generate_token(name).await?;
                let peerings = cluster.peerings();
                peerings.establish(name_of(acceptor), &token).await?;
                wait_for_peering(acceptor, &cluster, "become active", is_usable).await?;
            }
            mesh.clusters.push(cluster);
        }
        Ok(mesh)
    }

    /// Returns the cluster called `name`.
    ///
    /// # Panics
    ///
    /// Panics if there is no such cluster.
    #[track_caller]
    #[expect(clippy::panic, reason = "an unknown name is a mistake in the test")]
    pub fn cluster(&self, name: &str) -> &Cluster {
        match self.position(name) {
            Ok(position) => &self.clusters[position],
            Err(error) => panic!("{error}"),
        }
    }

    /// Lets `source` call `destination`, and waits until the source's cluster has a healthy
    /// endpoint for it. Both are written as `[namespace/]service@cluster`.
    ///
    /// This writes an intention, and exports the destination if the two clusters differ. Open the
    /// destination's listener first. No call is made to the destination.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if a name is malformed or lacks its cluster, with `NotFound` if there
    /// is no such cluster, and with `Unavailable` if there is no healthy endpoint within 30 s.
    pub async fn allow(&self, source: &str, destination: &str) -> Result<()> {
        let (importer, local_source) = self.locate(source)?;
        let (exporter, local_destination) = self.locate(destination)?;
        let (caller, upstream) = if name_of(importer) == name_of(exporter) {
            (local_source.clone(), local_destination.clone())
        } else {
            let consumer = Consumer::peer(name_of(importer));
            exporter.exports().add(&local_destination, consumer).await?;
            (source.parse()?, destination.parse()?)
        };
        let workload = importer.workload(local_source).await?;
        let caller = Source::from(&caller.key(&Partition::default())?);
        exporter
            .intentions()
            .allow(caller, local_destination)
            .await?;
        let mut endpoints = workload.resolve(upstream).await?;
        let resolving = endpoints.wait_for(|endpoints| !endpoints.is_empty());
        let outcome = tokio::time::timeout(WAIT_TIMEOUT, resolving).await;
        outcome.map(drop).map_err(|_| {
            error!(
                Unavailable,
                "{source} has no healthy endpoint for {destination}; the destination must be \
                 listening and ready, and the link must not be cut"
            )
        })
    }

    /// Cuts the link between two clusters, and waits until both see that their peering is down.
    ///
    /// The peering stream and all open connections between the two are closed, in both directions,
    /// and new connections fail at once. Other links are not affected.
    ///
    /// # Errors
    ///
    /// Fails with `NotFound` if there is no such cluster, with `Invalid` if the two are the same,
    /// and with `Unavailable` if the peering is still active after 30 s.
    pub async fn cut(&self, a: &str, b: &str) -> Result<()> {
        let (a, b) = self.link(a, b)?;
        self.network.cut(a, b);
        let is_down = |peering: &Peering| peering.state != PeeringState::Active;
        wait_for_peering(&self.clusters[a], &self.clusters[b], "go down", is_down).await
    }

    /// Restores the link between two clusters, and waits until their peering is active again. The
    /// dialer reconnects at once, however long the link was cut.
    ///
    /// Changes that were made during the cut reach the other cluster shortly afterwards.
    ///
    /// # Errors
    ///
    /// Fails with `NotFound` if there is no such cluster, with `Invalid` if the two are the same,
    /// and with `Unavailable` if the peering is not active within 30 s.
    pub async fn heal(&self, a: &str, b: &str) -> Result<()> {
        let (a, b) = self.link(a, b)?;
        self.network.heal(a, b);
        self.clusters[a.max(b)].redial_peers();
        wait_for_peering(&self.clusters[a], &self.clusters[b], "recover", is_usable).await
    }

    fn position(&self, name: &str) -> Result<usize> {
        let mut names = self.clusters.iter().map(name_of);
        names
            .position(|other| other == name)
            .ok_or_else(|| error!(NotFound, "the test mesh has no cluster {}", Quoted(name)))
    }

    /// Returns the positions of the two ends of a link.
    fn link(&self, a: &str, b: &str) -> Result<(usize, usize)> {
        let ends = (self.position(a)?, self.position(b)?);
        ensure!(a != b, Invalid, "the cluster {a} has no link to itself");
        Ok(ends)
    }

    /// Splits `service@cluster` into the cluster, and the service as that cluster names it.
    fn locate(&self, name: &str) -> Result<(&Cluster, Target)> {
        let (service, cluster) = name.rsplit_once('@').ok_or_else(|| {
            error!(
                Invalid,
                "{} must be written as service@cluster",
                Quoted(name)
            )
        })?;
        Ok((&self.clusters[self.position(cluster)?], service.parse()?))
    }
}

impl fmt::Debug for TestMesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestMesh")
            .field("clusters", &self.clusters)
            .finish_non_exhaustive()
    }
}

fn name_of(cluster: &Cluster) -> &str {
    cluster.datacenter().as_str()
}

/// Returns whether the stream is up, and each side has the roots that it needs to verify the other.
fn is_usable(peering: &Peering) -> bool {
    peering.state == PeeringState::Active && peering.roots_exchanged
}

/// Waits until the peering meets `condition` in both clusters. `change` completes the error's
/// sentence "the peering did not …".
async fn wait_for_peering(
    a: &Cluster,
    b: &Cluster,
    change: &str,
    condition: fn(&Peering) -> bool,
) -> Result<()> {
    for (local, peer) in [(a, name_of(b)), (b, name_of(a))] {
        let mut status = local.peerings().get(peer).await?;
        let changing = status.wait_for(|peering| peering.as_ref().is_some_and(condition));
        if tokio::time::timeout(WAIT_TIMEOUT, changing).await.is_err() {
            let state = match &*status.get() {
                Some(Peering {
                    last_error: Some(error),
                    ..
                }) => format!("its last error is: {error}"),
                Some(peering) => format!("it is {}", peering.state),
                None => "it has been deleted".into(),
            };
            return Err(error!(
                Unavailable,
                "the peering of {} with {peer} did not {change}; {state}",
                name_of(local)
            ));
        }
    }
    Ok(())
}
