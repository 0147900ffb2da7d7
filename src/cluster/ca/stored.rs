//! The default [`Identity`] of a cluster: an authority whose state is kept in the store, under the
//! key `authority`.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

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
    model::{Datacenter, TrustDomain},
    parts::identity::{CertificateRequest, Identity, IssuedCertificate, Rotation},
    runtime::{
        BoxFuture,
        backoff::Backoff,
        clock,
        error::{Result, ensure, error},
        ready,
        watch::{Batch, Publisher, Watch},
    },
    tls::bundle::TrustBundle,
};

const KEY: &str = "authority";
/// How long a request to rotate waits for the new root to start signing.
const ROTATION_TIMEOUT: Duration = Duration::from_secs(30);
/// How often the leader checks whether old roots and bridges can be dropped. A *bridge* is a new
/// root that is cross-signed by the previous root. See the `rotation` module.
const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);

/// The parties that must receive a new root before it starts signing. The peering module implements
/// this trait for the cluster's peers.
pub(crate) trait RootSubscribers: Send + Sync {
    /// Returns how widely `roots` has been acknowledged.
    fn root_ack(&self, roots: &TrustBundle) -> RootAck;
    /// Returns a receiver that is notified whenever the result of `root_ack` may have changed.
    fn ack_changes(&self) -> watch::Receiver<()>;
}

/// The authority in the store. Every server signs with this authority, and applies its rotations as
/// the stored record changes.
pub(crate) struct StoredAuthority {
    replica: Arc<Replica>,
    current: Publisher<ActiveAuthority>,
}

/// The stored state, with the signer and the trust bundle that are built from it.
struct ActiveAuthority {
    state: CaState,
    signer: Authority,
    roots: TrustBundle,
    /// The modify index of the record.
    index: u64,
}

impl StoredAuthority {
    /// Loads the authority from the store, and creates it first if the store has none. Without a
    /// `trust_domain`, a new authority gets a random one.
    pub(crate) async fn open(
        replica: &Arc<Replica>,
        datacenter: &Datacenter,
        trust_domain: Option<TrustDomain>,
    ) -> Result<Arc<Self>> {
        let load_or_create = |writer: &mut Writer<'_>| {
            if let Some(state) = writer.get::<CaState>(KEY)? {
                return Ok(state);
            }
            let trust_domain = trust_domain.clone().unwrap_or_else(TrustDomain::random);
            let state = CaState::new(datacenter, &trust_domain)?;
            writer.put(KEY, &state)?;
            Ok(state)
        };
        let state = replica.write(load_or_create).await?;
        // The index 0 is a placeholder, until `attach` below applies the stored record.
        let current = ActiveAuthority::new(state, 0, datacenter)?;
        let stored_domain = current.roots.trust_domain();
        ensure!(
            trust_domain.is_none_or(|wanted| wanted == *stored_domain),
            Conflict.at("trust_domain"),
            "the store's cluster has the trust domain {stored_domain}, which cannot be changed"
        );
        let authority = Arc::new(Self {
            replica: replica.clone(),
            current: Publisher::new(current),
        });
        replica.attach(authority.clone())?;
        Ok(authority)
    }

    /// Returns when the authority in `replica` stops trusting each of its old roots, by root ID.
    pub(crate) fn trust_ends(replica: &Replica) -> Result<BTreeMap<String, SystemTime>> {
        match replica.record(KEY) {
            Some(record) => record.json::<CaState>()?.trust_ends(),
            None => Ok(BTreeMap::new()),
        }
    }

    /// Advances each rotation as peers acknowledge the new root and as time passes. Runs on the
    /// leader, and never returns.
    pub(crate) async fn run_rotations(
        self: Arc<Self>,
        election: Arc<Election>,
        subscribers: Option<Arc<dyn RootSubscribers>>,
    ) {
        let mut current = self.current.watch();
        let never_changes = watch::Sender::new(());
        let mut backoff = Backoff::NEARBY;
        loop {
            let rotating_authority = current
                .wait_for(|authority| !authority.state.is_settled())
                .await;
            let mut ack_changes = subscribers.as_ref().map_or_else(
                || never_changes.subscribe(),
                |subscribers| subscribers.ack_changes(),
            );
            let step = |writer: &mut Writer<'_>| {
                let Some(mut state) = writer.get::<CaState>(KEY)? else {
                    return Ok(());
                };
                let (_, roots) = state.authority_and_roots()?;
                let ack = subscribers
                    .as_ref()
                    .map_or(RootAck::Everyone, |subscribers| {
                        subscribers.root_ack(&roots)
                    });
                if state.advance(ack, clock::now())? {
                    writer.put(KEY, &state)?;
                }
                Ok(())
            };
            if let Err(error) = election.write(step).await {
                tracing::warn!(%error, "cannot advance the rotation of the root");
                backoff.wait().await;
                continue;
            }
            backoff.reset();
            let deadline = rotating_authority.state.activation_deadline();
            tokio::select! {
                _ = current.changed() => {}
                _ = ack_changes.changed(), if deadline.is_some() => {}
                () = clock::sleep_until(deadline.unwrap_or(clock::now() + CLEANUP_INTERVAL)) => {}
            }
        }
    }
}

impl ActiveAuthority {
    /// Builds the signer from `state`. Fails if the state belongs to another datacenter.
    fn new(state: CaState, index: u64, datacenter: &Datacenter) -> Result<Self> {
        let owner = &state.datacenter;
        ensure!(
            owner == datacenter,
            Conflict.resolved_by("datacenter"),
            "the store belongs to the datacenter {owner}, not to {datacenter}"
        );
        let (signer, roots) = state.authority_and_roots()?;
        Ok(Self {
            state,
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
        let datacenter = self.current.watch().get().state.datacenter.clone();
        let parse = |record: &Record| {
            ActiveAuthority::new(record.json()?, record.modify_index, &datacenter)
        };
        for update in updates.iter().filter(|update| *update.key == *KEY) {
            if let Some(current) = update.parse(parse)? {
                self.current.publish_in(current, batch);
            }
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
                let state = writer.get::<CaState>(KEY)?;
                let mut state =
                    state.ok_or_else(|| error!(Internal, "the store holds no authority"))?;
                state.begin(rotation, clock::now())?;
                writer.put(KEY, &state)
            };
            self.replica.write(begin).await?;
            let mut current = self.current.watch();
            // There is an activation deadline only while a new root is waiting to start signing.
            let signing =
                current.wait_for(|authority| authority.state.activation_deadline().is_none());
            tokio::time::timeout(ROTATION_TIMEOUT, signing)
                .await
                .map(drop)
                .map_err(|_| {
                    error!(
                        TimedOut,
                        "the new root is in the trust bundle, and will sign once the servers have a leader"
                    )
                })
        })
    }
}
