//! The default [`Identity`] of a cluster: an authority whose state is kept in the store, under the
//! key `authority`. It signs with a key in that state, or else through an external CA.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rustls_pki_types::CertificateDer;
use tokio::sync::watch;

use super::{
    external::SupervisedCa,
    request::check_id,
    rotation::{CaState, RootAck},
    signing::{LEAF_TTL, SigningCa},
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
    model::{Datacenter, IdMapping, TrustDomain, metrics::Encoder},
    parts::{
        external_ca::ExternalCa,
        identity::{CertificateRequest, Identity, IssuedCertificate, Rotation},
    },
    runtime::{
        BoxFuture,
        backoff::Backoff,
        clock,
        error::{Error, ErrorKind, Result, ResultExt, ensure, error},
        lifecycle::Lifecycle,
        log, ready,
        watch::{Batch, Publisher, Watch},
    },
    tls::bundle::{TrustBundle, root_id},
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
    pub(crate) external: Option<SupervisedCa>,
}

/// What the host program has said about the cluster's authority.
#[derive(Default)]
pub(crate) struct CaSettings {
    pub(crate) trust_domain: Option<String>,
    pub(crate) id_mapping: Option<IdMapping>,
    pub(crate) external: Option<Arc<dyn ExternalCa>>,
}

/// The stored state, and what is parsed from it.
struct ActiveAuthority {
    state: CaState,
    /// The CA that signs, or `None` if that is an external CA.
    signer: Option<SigningCa>,
    bridges: Vec<CertificateDer<'static>>,
    roots: TrustBundle,
    issuing_roots: TrustBundle,
    /// The modify index of the record.
    index: u64,
}

impl StoredAuthority {
    /// Loads the authority from the store, and creates it first if the store has none. Unless `settings`
    /// name a trust domain, a new authority gets a random one.
    ///
    /// An external CA that is misconfigured fails the start. One that is only away does not, unless the
    /// cluster is new: the servers must be able to restart, and to record a deny, during its outage.
    pub(crate) async fn open(
        replica: &Arc<Replica>,
        datacenter: &Datacenter,
        settings: CaSettings,
    ) -> Result<Arc<Self>> {
        let trust_domain = settings
            .trust_domain
            .as_deref()
            .map(str::parse::<TrustDomain>);
        let trust_domain = trust_domain.transpose().at("trust_domain")?;
        let external = settings
            .external
            .map(|ca| SupervisedCa::new(ca, datacenter));
        let stored = replica.write(|writer| writer.get::<CaState>(KEY)).await?;
        let state = match stored {
            Some(state) => state,
            None => {
                let trust_domain = trust_domain.clone().unwrap_or_else(TrustDomain::random);
                let id_mapping = settings.id_mapping.clone().unwrap_or_default();
                let root = match &external {
                    Some(ca) => Some(ca.fetch_chain().await.context("the external CA")?.1),
                    None => None,
                };
                let state = CaState::new(datacenter, trust_domain, id_mapping, root.as_ref())?;
                // A store that other servers share would keep a trust domain that the CA refuses.
                if let Some(ca) = &external {
                    ca.check(&state.roots()?, false).await?;
                }
                create_unless_present(replica, &state).await?
            }
        };
        // The index 0 is a placeholder, until `attach` below applies the stored record.
        let current = ActiveAuthority::new(state, 0, datacenter)?;
        let stored_domain = current.roots.trust_domain();
        ensure!(
            trust_domain.is_none_or(|wanted| wanted == *stored_domain),
            Conflict.at("trust_domain"),
            "the store's cluster has the trust domain {stored_domain}, which cannot be changed"
        );
        let stored_mapping = current.roots.id_mapping();
        ensure!(
            settings
                .id_mapping
                .is_none_or(|wanted| wanted == *stored_mapping),
            Conflict.at("id_mapping"),
            "the store's cluster has the ID mapping {stored_mapping}, which cannot be changed"
        );
        match &external {
            Some(ca) => match ca.check(&current.roots, false).await {
                Err(error) if !error.is_transient() => return Err(error),
                _ => {}
            },
            None if current.state.needs_external_ca() => return Err(no_external_ca()),
            None => {}
        }
        let authority = Arc::new(Self {
            replica: replica.clone(),
            current: Publisher::new(current),
            external,
        });
        replica.attach(authority.clone())?;
        Ok(authority)
    }

    /// Fails if a server of `datacenter` could not start with the authority in `replica`.
    pub(crate) fn validate(
        replica: &Replica,
        datacenter: &Datacenter,
        has_external_ca: bool,
    ) -> Result<()> {
        let Some(record) = replica.record(KEY) else {
            return Ok(());
        };
        let authority = ActiveAuthority::new(record.json()?, 0, datacenter)?;
        if authority.state.needs_external_ca() && !has_external_ca {
            return Err(no_external_ca());
        }
        Ok(())
    }

    /// Returns whether the root that signs belongs to an external CA.
    pub(crate) fn signs_externally(&self) -> bool {
        self.current.watch().get().signer.is_none()
    }

    /// Writes the metrics of the external CA, if there is one.
    pub(crate) fn measure(&self, out: &mut Encoder) {
        let current = self.current.watch().get();
        if let Some(ca) = &self.external {
            // Until the cluster has moved to the CA, its root need not be trusted.
            ca.measure(current.signer.is_none().then_some(&current.roots), out);
        }
    }

    /// Starts the tasks that watch the external CA on every server, and that rotate the root on the leader.
    pub(crate) fn start_tasks(
        self: Arc<Self>,
        election: &Arc<Election>,
        subscribers: Option<Arc<dyn RootSubscribers>>,
        lifecycle: &Lifecycle,
    ) {
        let authority = self.clone();
        let own_election = election.clone();
        lifecycle.spawn(async move {
            if let Some(ca) = &authority.external {
                tokio::join!(
                    ca.keep_checking(authority.watch_roots()),
                    ca.keep_announcing(&own_election)
                );
            }
        });
        let leader_election = election.clone();
        election.spawn_while_leader(lifecycle, move |_| {
            let authority = self.clone();
            let election = leader_election.clone();
            let subscribers = subscribers.clone();
            async move {
                tokio::join!(
                    authority.run_rotations(&election, subscribers),
                    authority.follow_external_root(&election)
                );
            }
        });
    }

    /// Returns when the authority in `replica` stops trusting each of its old roots, by root ID.
    pub(crate) fn trust_ends(replica: &Replica) -> Result<BTreeMap<String, SystemTime>> {
        match replica.record(KEY) {
            Some(record) => record.json::<CaState>()?.trust_ends(),
            None => Ok(BTreeMap::new()),
        }
    }

    fn watch_roots(&self) -> Watch<TrustBundle> {
        self.current.watch().map(|current| current.roots.clone())
    }

    /// Starts a rotation whenever the external CA has another root than the one that signs. Runs on the
    /// leader.
    ///
    /// Every running server must have tested the CA and found that same root. The rotation deletes the
    /// stored key, and one server with outdated files must not bring back a root that has been retired.
    async fn follow_external_root(&self, election: &Election) {
        let Some(ca) = &self.external else { return };
        let mut wanted_root = ca
            .status()
            .combine(&election.server_list(), |status, list| {
                let root = status.working_root()?;
                let id = Some(root_id(root));
                let mut servers = list.members.values();
                servers
                    .all(|server| server.external_root == id)
                    .then(|| root.clone())
            });
        if !self.signs_externally() {
            tracing::info!(
                "the cluster moves to the external CA as soon as that works for every server"
            );
        }
        let mut current = self.current.watch();
        let mut backoff = Backoff::NEARBY;
        loop {
            let root = wanted_root.wait_for(|_| true).await;
            let begin = |writer: &mut Writer<'_>| {
                let (Some(root), Some(mut state)) = (&*root, writer.get::<CaState>(KEY)?) else {
                    return Ok(false);
                };
                let has_begun = state.begin_external(root, clock::now())?;
                if has_begun {
                    writer.put(KEY, &state)?;
                }
                Ok(has_begun)
            };
            match election.write(begin).await {
                Ok(true) => tracing::info!("moving to the root of the external CA"),
                Ok(false) => {}
                Err(error) => {
                    log::limited!(warn, %error, "cannot move to the root of the external CA");
                    backoff.wait().await;
                    continue;
                }
            }
            backoff.reset();
            tokio::select! {
                _ = wanted_root.changed() => {}
                _ = current.changed() => {}
            }
        }
    }

    /// Advances each rotation as peers acknowledge the new root and as time passes. Runs on the
    /// leader, and never returns.
    async fn run_rotations(
        &self,
        election: &Election,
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
                let roots = state.roots()?;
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

/// Stores `state` unless another server has just stored its own, and returns whichever is stored.
async fn create_unless_present(replica: &Replica, state: &CaState) -> Result<CaState> {
    let create = |writer: &mut Writer<'_>| match writer.get::<CaState>(KEY)? {
        Some(stored) => Ok(stored),
        None => writer.put(KEY, state).map(|()| state.clone()),
    };
    replica.write(create).await
}

fn no_external_ca() -> Error {
    error!(
        Conflict,
        "the cluster's certificates come from an external CA, and this server has no settings for it"
    )
    .resolved_by("external_ca")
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
        Ok(Self {
            signer: state.signing_ca()?,
            bridges: state.bridges()?,
            roots: state.roots()?,
            issuing_roots: state.issuing_roots()?,
            state,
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
        ready(Ok(self.watch_roots()))
    }

    fn issue(&self, request: CertificateRequest) -> BoxFuture<'_, Result<IssuedCertificate>> {
        Box::pin(async move {
            let current = self.current.watch().get();
            check_id(&request.id, &current.state.datacenter, &current.roots)?;
            let mut chain = match (&current.signer, &self.external) {
                (Some(ca), _) => ca.sign_leaf(&request, LEAF_TTL)?,
                (None, Some(ca)) => ca.sign(request, &current.issuing_roots).await?,
                // Another server can sign, so the client should try again.
                (None, None) => return Err(no_external_ca().with_kind(ErrorKind::Unavailable)),
            };
            chain.extend_from_slice(&current.bridges);
            Ok(IssuedCertificate::new(chain))
        })
    }

    fn rotate(&self, rotation: Rotation) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            if let Some(ca) = &self.external
                && rotation == Rotation::RetireOld
                && self.signs_externally()
            {
                ca.check_workloads_could_renew()?;
            }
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
