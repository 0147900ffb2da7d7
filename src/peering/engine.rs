//! The built-in [`Peerings`]: what its parts share, and the operations that an operator asks for.

use std::{sync::Arc, time::Duration};

use tokio::sync::oneshot;

use super::{
    EstablishRequest, Peering, PeeringWriter, Peerings, Token, TokenRequest, dialer,
    exporter::Feeds,
    gateways::StreamRoute,
    import_table::ImportTable,
    record::{Contact, Invitation, PeeringKey, PeeringRecord, Role, Slots, Stage},
    supervisor::supervise,
    table::PeeringTable,
    token::{Content, Remote},
    wire::encode,
};
use crate::{
    base::{
        BoxFuture, clock,
        error::{Result, ResultExt, each, ensure, error},
        lifecycle::{Lifecycle, SHUT_DOWN},
        limits::Limits,
        ready,
        secret::Secret,
        watch::{Publisher, Watch},
    },
    catalog::Catalog,
    config::Config,
    exports::Exports,
    identity::{Audience, PeerBundle, TrustBundle, Uptake, certificate},
    model::{Datacenter, HostPort, Partition, PeerName, TrustDomain, instance::check_meta, sni},
    net::Dialer,
    store::{Servers, Writer},
};

/// How long `establish` waits for the first exchange of roots, so that a call made next succeeds.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(3);

/// What peering needs of the cluster that it runs in.
pub(crate) struct Local {
    pub(crate) datacenter: Datacenter,
    /// Where peers reach the servers' peering ports.
    pub(crate) addresses: Watch<Vec<HostPort>>,
    /// Where this machine does, if that listens on every interface.
    pub(crate) loopback: Option<HostPort>,
    pub(crate) dialer: Dialer,
    pub(crate) roots: Watch<TrustBundle>,
    pub(crate) catalog: Arc<dyn Catalog>,
    pub(crate) config: Arc<dyn Config>,
    pub(crate) exports: Arc<dyn Exports>,
    pub(crate) limits: Limits,
    pub(crate) import_expiry: Option<Duration>,
}

pub(crate) struct Engine {
    pub(super) local: Local,
    pub(super) servers: Arc<Servers>,
    pub(super) table: Arc<PeeringTable>,
    pub(super) imports: Arc<ImportTable>,
    pub(super) feeds: Feeds,
    pub(super) exchanging: Publisher<Vec<(PeeringKey, StreamRoute)>>,
    pub(super) lifecycle: Lifecycle,
}

/// What a token and a claim on a trust domain can clash with.
pub(super) enum Claimant {
    ThisPartition,
    Peering(PeerName),
}

pub(crate) struct StoredPeerings(pub(crate) Arc<Engine>);

impl Engine {
    pub(crate) fn start(
        local: Local,
        servers: Arc<Servers>,
        table: Arc<PeeringTable>,
        imports: Arc<ImportTable>,
        lifecycle: &Lifecycle,
    ) -> Arc<Self> {
        let engine = Arc::new(Self {
            local,
            servers,
            table,
            imports,
            feeds: Feeds::default(),
            exchanging: Publisher::new(Vec::new()),
            lifecycle: lifecycle.clone(),
        });
        let supervised = engine.clone();
        engine.servers.lead(lifecycle, move |term| supervise(supervised.clone(), term));
        engine
    }

    /// Who, other than `claimer`, already answers for these identities.
    pub(super) fn claimant(
        &self,
        trust_domain: &TrustDomain,
        partition: &Partition,
        claimer: &PeeringKey,
    ) -> Option<Claimant> {
        if self.local.roots.get().trust_domain() == trust_domain && *partition == claimer.partition {
            return Some(Claimant::ThisPartition);
        }
        let holds = |peer: &PeerBundle| {
            peer.bundle.trust_domain() == trust_domain && peer.exported_partition == *partition
        };
        let other = self.table.find(|key, row| {
            key != claimer && key.partition == claimer.partition && row.bundle.as_ref().is_some_and(holds)
        });
        other.map(|key| Claimant::Peering(key.name))
    }

    /// Whether the other end of `record` is this very cluster's `partition`, and not someone who says so.
    pub(super) fn is_with_own(&self, record: &PeeringRecord, partition: &Partition) -> bool {
        match &record.role {
            // `establish` has seen to it that only our own roots could vouch for that name.
            Role::Dialer(contact) => self.is_own_name(&contact.server_name),
            Role::Acceptor(slots) => {
                let opened_it = |contact: &Contact| {
                    self.is_own_name(&contact.server_name) && slots.is_active(&contact.secret)
                };
                self.table
                    .find(|key, row| {
                        key.partition == *partition && row.record.contact().is_some_and(opened_it)
                    })
                    .is_some()
            }
        }
    }

    fn is_own_name(&self, server_name: &str) -> bool {
        sni::peering_trust_domain(server_name).as_ref() == Some(self.local.roots.get().trust_domain())
    }

    async fn generate_token(&self, key: &PeeringKey, request: &TokenRequest) -> Result<Token> {
        check_meta(&request.meta).at("Meta")?;
        let manual: Vec<HostPort> =
            each("ServerExternalAddresses", &request.external_addresses, |address| address.parse())?;
        let (announced, are_gateways) = &*self.addresses_for(key).await?.get();
        let dialed = if manual.is_empty() { announced } else { &manual };
        ensure!(
            !dialed.is_empty() || !are_gateways,
            Conflict,
            "the mesh entry sets PeerThroughMeshGateways, and no healthy gateway is there for this peer; start one first"
        );
        ensure!(
            !dialed.is_empty(),
            Invalid.at("ServerExternalAddresses"),
            "is required, because this cluster advertises no address for its peering port"
        );
        let (roots, secret) = (self.local.roots.get(), Secret::random());
        let invitation = Invitation {
            digest: secret.digest(),
            expires: request.expires_in.and_then(|ttl| clock::now().checked_add(ttl)),
            over_loopback: dialed.iter().all(HostPort::is_loopback),
        };
        let stored = key.stored("record");
        let plan = |writer: &mut Writer<'_>| {
            let old = writer.get::<PeeringRecord>(&stored)?;
            old.iter().try_for_each(|old| old.check_reusable(false))?;
            // A peering that the other side has ended starts afresh, under a new ID.
            let live = old.filter(|old| old.stage == Stage::Live);
            let mut record =
                live.unwrap_or_else(|| PeeringRecord::new(Role::Acceptor(Slots::default()), &request.meta));
            record.slots().into_iter().for_each(|slots| slots.invite(invitation.clone()));
            writer.put(&stored, &record)?;
            Token::new(Content {
                roots: roots.to_pem(),
                manual_server_addresses: manual.clone(),
                server_addresses: announced.clone(),
                server_name: sni::peering(&self.local.datacenter, roots.trust_domain()),
                peer_id: record.id,
                establishment_secret: secret.clone(),
                remote: Remote {
                    partition: encode::partition_name(&key.partition),
                    datacenter: self.local.datacenter.to_string(),
                },
            })
        };
        self.servers.replica.write(plan).await
    }

    /// Stores nothing until the exchange has succeeded, so that a bad token cannot harm a good peering.
    async fn establish(&self, key: &PeeringKey, request: &EstablishRequest) -> Result<()> {
        check_meta(&request.meta).at("Meta")?;
        let (mut contact, remote) = (Contact::from_token(&request.token), &request.token.content.remote);
        // What can be refused is refused now, before the token is spent.
        self.table.read(key, |row| row.record.check_reusable(true)).transpose()?;
        let partition = Partition::or_default(&remote.partition).at("Remote.Partition")?;
        match sni::peering_trust_domain(&contact.server_name)
            .and_then(|domain| self.claimant(&domain, &partition, key))
        {
            Some(Claimant::ThisPartition) => {
                return Err(error!(Invalid, "the token is this cluster's own; use it on the other one")
                    .at("ServerName"));
            }
            Some(Claimant::Peering(name)) => {
                return Err(error!(
                    Conflict,
                    "the token's cluster is already peered with this one, as {name}"
                ));
            }
            None => {}
        }
        if self.is_own_name(&contact.server_name) {
            let (own, given) =
                (self.local.roots.get(), each("CA", &contact.roots, |pem| certificate::from_pem(pem))?);
            let genuine = given.concat().iter().all(|root| own.roots().contains(root));
            ensure!(genuine, Untrusted.at("CA"), "the token names this cluster, but holds another's roots");
        }
        self.table.read(key, |row| row.record.check_same_cluster(&contact)).transpose()?;
        self.keep_roots_of_name_holder(key, &mut contact)?;
        let _relayed = self.begin_exchange(key, &contact);
        let (secret, over_loopback) = dialer::exchange(self, &key.partition, &contact).await?;
        contact.secret = secret;
        let stored = key.stored("record");
        let plan = |writer: &mut Writer<'_>| {
            let old = writer.get::<PeeringRecord>(&stored)?;
            let mut record =
                old.unwrap_or_else(|| PeeringRecord::new(Role::Dialer(contact.clone()), &request.meta));
            record.check_reusable(true)?;
            record.check_same_cluster(&contact)?;
            if !record.reestablish(contact.clone()) {
                clear_imports(writer, key)?;
            }
            if !request.meta.is_empty() {
                record.meta.clone_from(&request.meta);
            }
            record.remote = Remote::sanitized(&remote.partition, &remote.datacenter);
            record.over_loopback = over_loopback;
            writer.put(&stored, &record)
        };
        self.servers.replica.write(plan).await?;
        let settled = |peering: &Peering| peering.name == key.name && peering.roots_exchanged;
        let mut statuses = self.table.watch_statuses(&key.partition);
        _ = tokio::time::timeout(SETTLE_TIMEOUT, statuses.wait_for(|all| all.iter().any(settled))).await;
        Ok(())
    }

    /// A gateway routes peering streams by their TLS server name. If another peering dials the token's name already,
    /// the token must lead to that same cluster, so only the roots that both hold may vouch for it.
    fn keep_roots_of_name_holder(&self, key: &PeeringKey, contact: &mut Contact) -> Result<()> {
        let holders = self.table.collect_all(|other, row| {
            let is_other =
                other != key && other.partition == key.partition && row.record.stage == Stage::Live;
            let theirs = row.record.contact().filter(|it| is_other && it.has_name(&contact.server_name))?;
            Some((other.name.clone(), theirs.roots.clone()))
        });
        for (holder, roots) in holders {
            let known = each("CA", &roots, |pem| certificate::from_pem(pem))?.concat();
            let is_known = |pem: &String| {
                certificate::from_pem(pem).is_ok_and(|all| all.iter().all(|root| known.contains(root)))
            };
            contact.roots.retain(is_known);
            ensure!(
                !contact.roots.is_empty(),
                Untrusted.at("CA"),
                "the token names the cluster that is peered as {holder}, but holds another's roots"
            );
        }
        Ok(())
    }

    /// Access ends with the first write. The supervisor then tells the peer and removes the record.
    async fn delete(&self, key: &PeeringKey) -> Result<()> {
        let stored = key.stored("record");
        let plan = |writer: &mut Writer<'_>| {
            let Some(mut record) = writer.get::<PeeringRecord>(&stored)? else { return Ok(None) };
            record.end(Stage::Deleting);
            clear_imports(writer, key)?;
            writer.put(&stored, &record).map(|()| Some(record.id))
        };
        let Some(id) = self.servers.replica.write(plan).await? else { return Ok(()) };
        let mut record = self.table.watch_record(key);
        let gone = record.wait_for(|record| record.as_ref().is_none_or(|record| record.id != id));
        _ = tokio::time::timeout(2 * SETTLE_TIMEOUT, gone).await;
        Ok(())
    }
}

pub(super) fn clear_imports(writer: &mut Writer<'_>, key: &PeeringKey) -> Result<()> {
    writer.clear(&key.import_prefix());
    writer.delete(&key.stored("list"))
}

impl Audience for Engine {
    fn uptake(&self, roots: &TrustBundle) -> Uptake {
        let behind = self.table.collect_all(|key, row| {
            let has_them = row.activity.roots_acknowledged
                && row.activity.roots_sent == encode::bundle(roots, &key.partition).bytes;
            (row.record.stage == Stage::Live && !has_them).then_some(row.bundle.is_some())
        });
        match behind.into_iter().max() {
            Some(true) => Uptake::PeersBehind,
            Some(false) => Uptake::TokensBehind,
            None => Uptake::Everyone,
        }
    }

    fn news(&self) -> tokio::sync::watch::Receiver<()> {
        self.table.news()
    }
}

impl Peerings for StoredPeerings {
    fn list(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<Peering>>>> {
        ready(Ok(self.0.table.watch_statuses(&partition)))
    }

    fn bundles(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<PeerBundle>>>> {
        ready(Ok(self.0.table.watch_bundles(&partition)))
    }

    fn writer(&self) -> Option<&dyn PeeringWriter> {
        Some(self)
    }
}

impl PeeringWriter for StoredPeerings {
    fn generate_token(&self, partition: Partition, request: TokenRequest) -> BoxFuture<'_, Result<Token>> {
        Box::pin(async move {
            let key = PeeringKey { partition, name: request.peer.parse().at("PeerName")? };
            self.0
                .generate_token(&key, &request)
                .await
                .context(format_args!("no token for the peering {}", key.name))
        })
    }

    fn establish(&self, partition: Partition, request: EstablishRequest) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let (engine, (done, outcome)) = (self.0.clone(), oneshot::channel());
            // In a task, because a caller who stops waiting must not lose the secret that a token bought.
            self.0.lifecycle.spawn(async move {
                let key = PeeringKey { partition, name: request.peer.clone() };
                let established = engine.establish(&key, &request).await;
                _ = done.send(established.context(format_args!("cannot establish the peering {}", key.name)));
            });
            outcome.await.unwrap_or_else(|_| Err(error!(Unavailable, "{SHUT_DOWN}")))
        })
    }

    fn delete(&self, partition: Partition, name: PeerName) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { self.0.delete(&PeeringKey { partition, name }).await })
    }
}
