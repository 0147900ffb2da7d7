//! A `Server` stops serving the policy of a part that is marked as refused.

use meshpact::{
    Peering,
    model::ConfigKind,
    parts::{CertificateRequest, Config, IssuedCertificate, PeerBundle, Peerings, TrustBundle},
};

use super::*;

/// A part with fixed values, whose watches are refused whenever `backend` is.
struct Refusable {
    backend: Watch<()>,
    authority: Authority,
}

impl Refusable {
    fn new(backend: &Publisher<()>) -> Self {
        Self {
            backend: backend.watch(),
            authority: Authority::builder("east").build().unwrap(),
        }
    }

    fn empty<T: Default + PartialEq + Send + Sync + 'static>(
        &self,
    ) -> BoxFuture<'_, Result<Watch<T>>> {
        Box::pin(async { Ok(self.backend.map(|()| T::default())) })
    }
}

impl Intentions for Refusable {
    fn policy(&self, _: ServiceKey) -> BoxFuture<'_, Result<Watch<Policy>>> {
        Box::pin(async { Ok(self.backend.map(|()| policy(Action::Allow, &[]))) })
    }
}

impl Exports for Refusable {
    fn exports(&self, _: Partition) -> BoxFuture<'_, Result<Watch<ExportSet>>> {
        self.empty()
    }
}

impl Config for Refusable {
    fn entries(
        &self,
        _: ConfigKind,
        _: Partition,
    ) -> BoxFuture<'_, Result<Watch<Vec<ConfigEntry>>>> {
        self.empty()
    }
}

impl Peerings for Refusable {
    fn list(&self, _: Partition) -> BoxFuture<'_, Result<Watch<Vec<Peering>>>> {
        self.empty()
    }

    fn bundles(&self, _: Partition) -> BoxFuture<'_, Result<Watch<Vec<PeerBundle>>>> {
        self.empty()
    }
}

impl Identity for Refusable {
    fn roots(&self) -> BoxFuture<'_, Result<Watch<TrustBundle>>> {
        Box::pin(async {
            let roots = self.authority.roots().await?;
            Ok(roots.combine(&self.backend, |roots, ()| roots.clone()))
        })
    }

    fn issue(&self, request: CertificateRequest) -> BoxFuture<'_, Result<IssuedCertificate>> {
        self.authority.issue(request)
    }
}

const MATCH: &str = "connect/intentions/match?by=destination&name=db";
const CHECK: &str = "connect/intentions/check?source=web&destination=db";

async fn status(server: &Server, path: &str) -> u16 {
    let response = with_timeout(http().get(url(server, path)).send()).await;
    response.unwrap().status().as_u16()
}

/// Asserts that each of `paths` gets 403 while the part that `install` sets is refused, and only then.
async fn assert_withheld(install: fn(ClusterBuilder, Refusable) -> ClusterBuilder, paths: &[&str]) {
    let backend = Publisher::new(());
    let served = Served::start(install(Cluster::builder("east"), Refusable::new(&backend))).await;
    let server = &served.server;
    for path in paths {
        backend.mark_stale();
        assert_eq!(status(server, path).await, 200, "{path}");
        backend.mark_refused();
        assert_eq!(status(server, path).await, 403, "{path}");
        assert_eq!(status(server, "config/service-router").await, 200);
        backend.publish(());
        assert_eq!(status(server, path).await, 200, "{path}");
    }
}

#[tokio::test]
async fn each_refused_part_is_withheld() {
    assert_withheld(ClusterBuilder::intentions, &[MATCH, CHECK]).await;
    assert_withheld(
        ClusterBuilder::exports,
        &["config/exported-services", "exported-services"],
    )
    .await;
    assert_withheld(
        ClusterBuilder::identity,
        &["connect/ca/roots", "agent/connect/ca/roots"],
    )
    .await;
    assert_withheld(ClusterBuilder::peerings, &["meshpact/bundles"]).await;
    let from_config = [
        MATCH,
        CHECK,
        "connect/intentions",
        "config/service-intentions",
        "config/exported-services",
        "config/sameness-group",
        "config/gateway-networks",
        "config/mesh",
    ];
    assert_withheld(ClusterBuilder::config, &from_config).await;
}

#[tokio::test]
async fn a_refusal_and_its_end_reach_a_remotes_watch() {
    let backend = Publisher::new(());
    let served = Served::start(Cluster::builder("east").intentions(Refusable::new(&backend))).await;
    let policy = served.remote.intentions().policy("db").await.unwrap();

    backend.mark_refused();
    wait_for_value(Ok(policy.refused()), |is_refused| *is_refused).await;
    backend.publish(());
    wait_for_value(Ok(policy.refused()), |is_refused| !is_refused).await;
}
