//! The built-in [`Identity`]: an authority that lives in the store, at `authority`.

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;

use super::{
    authority::Authority,
    rotation::{CaState, RootAck},
};
use crate::{
    cluster::{
        election::Election,
        store::{
            record::Record,
            replica::{Replica, Table, Update},
            writer::Writer,
        },
    },
    model::Datacenter,
    parts::identity::{CertificateRequest, Identity, IssuedCertificate, Rotation},
    runtime::{
        BoxFuture, clock,
        error::{Result, ensure, error},
        ready,
        watch::{Batch, Publisher, Watch},
    },
    tls::bundle::TrustBundle,
};

const KEY: &str = "authority";
const ROTATION_TIMEOUT: Duration = Duration::from_secs(30);
const TIDY_INTERVAL: Duration = Duration::from_secs(60);

/// Those who must learn of a new root.
pub(crate) trait RootSubscribers: Send + Sync {
    fn uptake(&self, roots: &TrustBundle) -> RootAck;
    /// Changes whenever the uptake may have.
    fn news(&self) -> watch::Receiver<()>;
}

pub(crate) struct StoredAuthority {
    replica: Arc<Replica>,
    current: Publisher<ActiveAuthority>,
}

struct ActiveAuthority {
    lineage: CaState,
    signer: Authority,
    roots: TrustBundle,
    /// That of its record.
    index: u64,
}

impl StoredAuthority {
    /// The authority kept in the store, made there if there is none.
    pub(crate) async fn open(replica: &Arc<Replica>, datacenter: &Datacenter) -> Result<Arc<Self>> {
        let lineage = replica.write(|writer| match writer.get::<CaState>(KEY)? {
            Some(lineage) => Ok(lineage),
            None => CaState::new(datacenter).and_then(|new| writer.put(KEY, &new).map(|()| new)),
        });
        let current = ActiveAuthority::of(lineage.await?, 0, datacenter)?;
        let authority = Arc::new(Self {
            replica: replica.clone(),
            current: Publisher::new(current),
        });
        replica.attach(authority.clone())?;
        Ok(authority)
    }

    /// The leader's part in a rotation. Never returns.
    pub(crate) async fn tend(
        self: Arc<Self>,
        servers: Arc<Election>,
        audience: Option<Arc<dyn RootSubscribers>>,
    ) {
        let (mut current, idle) = (self.current.watch(), watch::Sender::new(()));
        loop {
            let held = current.wait_for(|it| !it.lineage.is_settled()).await;
            let mut news = audience
                .as_ref()
                .map_or_else(|| idle.subscribe(), |audience| audience.news());
            let step = |writer: &mut Writer<'_>| {
                let Some(mut lineage) = writer.get::<CaState>(KEY)? else {
                    return Ok(());
                };
                let roots = lineage.open()?.1;
                let uptake = audience
                    .as_ref()
                    .map_or(RootAck::Everyone, |audience| audience.uptake(&roots));
                if lineage.advance(uptake, clock::now())? {
                    writer.put(KEY, &lineage)
                } else {
                    Ok(())
                }
            };
            if let Err(error) = servers.write(step).await {
                tracing::warn!(%error, "cannot go on with the rotation of the root");
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
            let signs_by = held.lineage.signs_by();
            tokio::select! {
                _ = current.changed() => {}
                _ = news.changed(), if signs_by.is_some() => {}
                () = clock::sleep_until(signs_by.unwrap_or(clock::now() + TIDY_INTERVAL)) => {}
            }
        }
    }
}

impl ActiveAuthority {
    fn of(lineage: CaState, index: u64, datacenter: &Datacenter) -> Result<Self> {
        let owner = &lineage.datacenter;
        ensure!(
            owner == datacenter,
            Conflict.resolved_by("datacenter"),
            "the store belongs to the datacenter {owner}, not to {datacenter}"
        );
        let (signer, roots) = lineage.open()?;
        Ok(Self {
            lineage,
            signer,
            roots,
            index,
        })
    }
}

impl PartialEq for ActiveAuthority {
    fn eq(&self, other: &Self) -> bool {
        self.index == other.index && self.roots == other.roots
    }
}

impl Table for StoredAuthority {
    fn prefix(&self) -> &'static str {
        KEY
    }

    fn apply(&self, updates: &[&Update], batch: &mut Batch) -> Result<()> {
        let datacenter = self.current.watch().get().lineage.datacenter.clone();
        let parse =
            |record: &Record| ActiveAuthority::of(record.json()?, record.modify_index, &datacenter);
        for update in updates.iter().filter(|update| *update.key == *KEY) {
            update
                .parse(parse)?
                .into_iter()
                .for_each(|current| self.current.publish_in(current, batch));
        }
        Ok(())
    }
}

impl Identity for StoredAuthority {
    fn roots(&self) -> BoxFuture<'_, Result<Watch<TrustBundle>>> {
        ready(Ok(self
            .current
            .watch()
            .map(|current| current.roots.clone())))
    }

    fn issue(&self, request: CertificateRequest) -> BoxFuture<'_, Result<IssuedCertificate>> {
        ready(
            self.current
                .watch()
                .get()
                .signer
                .sign(&request)
                .map(IssuedCertificate::new),
        )
    }

    fn rotate(&self, rotation: Rotation) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let begin = |writer: &mut Writer<'_>| {
                let lineage = writer.get::<CaState>(KEY)?;
                let mut lineage =
                    lineage.ok_or_else(|| error!(Internal, "the store holds no authority"))?;
                lineage.begin(rotation, clock::now())?;
                writer.put(KEY, &lineage)
            };
            self.replica.write(begin).await?;
            let mut current = self.current.watch();
            let signing = current.wait_for(|it| it.lineage.signs_by().is_none());
            tokio::time::timeout(ROTATION_TIMEOUT, signing)
                .await
                .map(drop)
                .map_err(|_| {
                    error!(
                        TimedOut,
                        "the new root is listed, and will sign once the servers have a leader"
                    )
                })
        })
    }
}
