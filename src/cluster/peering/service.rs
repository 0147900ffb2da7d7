//! The built-in [`Peerings`]: the operations that an operator asks for.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::sync::oneshot;

use super::{
    context::{Claimant, LocalParts, PeeringContext, clear_imports},
    protocol::wire::encode,
    state::{
        feeds::ServiceFeeds,
        import_table::ImportTable,
        record::{
            AcceptorSecrets, DialerConfig, Invitation, PeeringKey, PeeringRecord, PeeringRole,
            PeeringStage,
        },
        table::PeeringTable,
    },
    supervisor::supervise,
    transport::dialer,
};
use crate::{
    cluster::{
        ca::{rotation::RootAck, stored::RootSubscribers},
        election::Election,
        store::writer::Writer,
    },
    model::{
        HostPort, Partition, PeerName,
        instance::check_meta,
        peering::{remote::RemoteCluster, status::Peering},
        sni,
    },
    parts::{
        peering_streams::{StreamRoute, Streams},
        peering_token::{Token, TokenJson},
        peerings::{EstablishRequest, PeeringWriter, Peerings, TokenRequest},
    },
    runtime::{
        BoxFuture, clock,
        error::{Error, Result, ResultExt, each, ensure, error},
        lifecycle::Lifecycle,
        ready,
        secret::Secret,
        watch::{Publisher, Watch},
    },
    tls::{
        bundle::{PeerBundle, TrustBundle},
        pem,
    },
};

/// How long `establish` waits for the first exchange of roots, so that a call made next succeeds.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct StoredPeerings(pub(crate) Arc<PeeringContext>);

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
    fn generate_token(
        &self,
        partition: Partition,
        request: TokenRequest,
    ) -> BoxFuture<'_, Result<Token>> {
        Box::pin(async move {
            let key = PeeringKey {
                partition,
                name: request.peer.parse().at("PeerName")?,
            };
            self.0
                .generate_token(&key, &request)
                .await
                .context(format_args!("no token for the peering {}", key.name))
        })
    }

    fn establish(
        &self,
        partition: Partition,
        request: EstablishRequest,
    ) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let (engine, (done, outcome)) = (self.0.clone(), oneshot::channel());
            // In a task, because a caller who stops waiting must not lose the secret that a token bought.
            self.0.lifecycle.spawn(async move {
                let key = PeeringKey {
                    partition,
                    name: request.peer.clone(),
                };
                let established = engine.establish(&key, &request).await;
                _ = done.send(
                    established.context(format_args!("cannot establish the peering {}", key.name)),
                );
            });
            outcome.await.unwrap_or_else(|_| Err(Error::shutdown()))
        })
    }

    fn delete(&self, partition: Partition, name: PeerName) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { self.0.delete(&PeeringKey { partition, name }).await })
    }
}

impl PeeringContext {
    pub(crate) fn start(
        local: LocalParts,
        servers: Arc<Election>,
        table: Arc<PeeringTable>,
        imports: Arc<ImportTable>,
        lifecycle: &Lifecycle,
    ) -> Arc<Self> {
        let engine = Arc::new(Self {
            local,
            servers,
            table,
            imports,
            feeds: ServiceFeeds::default(),
            exchanging: Publisher::new(Vec::new()),
            lifecycle: lifecycle.clone(),
        });
        let supervised = engine.clone();
        engine
            .servers
            .lead(lifecycle, move |term| supervise(supervised.clone(), term));
        engine
    }

    async fn generate_token(&self, key: &PeeringKey, request: &TokenRequest) -> Result<Token> {
        check_meta(&request.meta).at("Meta")?;
        let manual: Vec<HostPort> = each(
            "ServerExternalAddresses",
            &request.external_addresses,
            |address| address.parse(),
        )?;
        let (announced, are_gateways) = &*self.addresses_for(key).await?.get();
        let dialed = if manual.is_empty() {
            announced
        } else {
            &manual
        };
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
            expires: request
                .expires_in
                .and_then(|ttl| clock::now().checked_add(ttl)),
            over_loopback: dialed.iter().all(HostPort::is_loopback),
        };
        let stored = key.stored("record");
        let plan = |writer: &mut Writer<'_>| {
            let old = writer.get::<PeeringRecord>(&stored)?;
            old.iter().try_for_each(|old| old.check_reusable(false))?;
            // A peering that the other side has ended starts afresh, under a new ID.
            let live = old.filter(|old| old.stage == PeeringStage::Live);
            let mut record = live.unwrap_or_else(|| {
                PeeringRecord::new(
                    PeeringRole::Acceptor(AcceptorSecrets::default()),
                    &request.meta,
                )
            });
            record
                .slots()
                .into_iter()
                .for_each(|slots| slots.invite(invitation.clone()));
            writer.put(&stored, &record)?;
            Token::new(TokenJson {
                roots: roots.to_pem(),
                manual_server_addresses: manual.clone(),
                server_addresses: announced.clone(),
                server_name: sni::peering(&self.local.datacenter, roots.trust_domain()),
                peer_id: record.id,
                establishment_secret: secret.clone(),
                remote: RemoteCluster {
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
        let (mut contact, remote) = (
            DialerConfig::from_token(&request.token),
            &request.token.content.remote,
        );
        // What can be refused is refused now, before the token is spent.
        self.table
            .read(key, |row| row.record.check_reusable(true))
            .transpose()?;
        let partition = Partition::or_default(&remote.partition).at("Remote.Partition")?;
        match sni::peering_trust_domain(&contact.server_name)
            .and_then(|domain| self.claimant(&domain, &partition, key))
        {
            Some(Claimant::ThisPartition) => {
                return Err(error!(
                    Invalid,
                    "the token is this cluster's own; use it on the other one"
                )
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
            let (own, given) = (
                self.local.roots.get(),
                each("CA", &contact.roots, |pem| pem::from_pem(pem))?,
            );
            let genuine = given.concat().iter().all(|root| own.roots().contains(root));
            ensure!(
                genuine,
                Untrusted.at("CA"),
                "the token names this cluster, but holds another's roots"
            );
        }
        self.table
            .read(key, |row| row.record.check_same_cluster(&contact))
            .transpose()?;
        self.keep_roots_of_name_holder(key, &mut contact)?;
        let _relayed = self.begin_exchange(key, &contact);
        let (secret, over_loopback) = dialer::exchange(self, &key.partition, &contact).await?;
        contact.secret = secret;
        let stored = key.stored("record");
        let plan = |writer: &mut Writer<'_>| {
            let old = writer.get::<PeeringRecord>(&stored)?;
            let mut record = old.unwrap_or_else(|| {
                PeeringRecord::new(PeeringRole::Dialer(contact.clone()), &request.meta)
            });
            record.check_reusable(true)?;
            record.check_same_cluster(&contact)?;
            if !record.reestablish(contact.clone()) {
                clear_imports(writer, key)?;
            }
            if !request.meta.is_empty() {
                record.meta.clone_from(&request.meta);
            }
            record.remote = RemoteCluster::sanitized(&remote.partition, &remote.datacenter);
            record.over_loopback = over_loopback;
            writer.put(&stored, &record)
        };
        self.servers.replica.write(plan).await?;
        let settled = |peering: &Peering| peering.name == key.name && peering.roots_exchanged;
        let mut statuses = self.table.watch_statuses(&key.partition);
        _ = tokio::time::timeout(
            SETTLE_TIMEOUT,
            statuses.wait_for(|all| all.iter().any(settled)),
        )
        .await;
        Ok(())
    }

    /// A gateway routes peering streams by their TLS server name. If another peering dials the token's name already,
    /// the token must lead to that same cluster, so only the roots that both hold may vouch for it.
    fn keep_roots_of_name_holder(
        &self,
        key: &PeeringKey,
        contact: &mut DialerConfig,
    ) -> Result<()> {
        let holders = self.table.collect_all(|other, row| {
            let is_other = other != key
                && other.partition == key.partition
                && row.record.stage == PeeringStage::Live;
            let theirs = row
                .record
                .contact()
                .filter(|it| is_other && it.has_name(&contact.server_name))?;
            Some((other.name.clone(), theirs.roots.clone()))
        });
        for (holder, roots) in holders {
            let known = each("CA", &roots, |pem| pem::from_pem(pem))?.concat();
            let is_known = |pem: &String| {
                pem::from_pem(pem).is_ok_and(|all| all.iter().all(|root| known.contains(root)))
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
            let Some(mut record) = writer.get::<PeeringRecord>(&stored)? else {
                return Ok(None);
            };
            record.end(PeeringStage::Deleting);
            clear_imports(writer, key)?;
            writer.put(&stored, &record).map(|()| Some(record.id))
        };
        let Some(id) = self.servers.replica.write(plan).await? else {
            return Ok(());
        };
        let mut record = self.table.watch_record(key);
        let gone = record.wait_for(|record| record.as_ref().is_none_or(|record| record.id != id));
        _ = tokio::time::timeout(2 * SETTLE_TIMEOUT, gone).await;
        Ok(())
    }
}

impl RootSubscribers for PeeringContext {
    fn uptake(&self, roots: &TrustBundle) -> RootAck {
        let behind = self.table.collect_all(|key, row| {
            let has_them = row.activity.roots_acknowledged
                && row.activity.roots_sent == encode::bundle(roots, &key.partition).bytes;
            (row.record.stage == PeeringStage::Live && !has_them).then_some(row.bundle.is_some())
        });
        match behind.into_iter().max() {
            Some(true) => RootAck::PeersBehind,
            Some(false) => RootAck::TokensBehind,
            None => RootAck::Everyone,
        }
    }

    fn news(&self) -> tokio::sync::watch::Receiver<()> {
        self.table.news()
    }
}

impl Streams for StoredPeerings {
    fn routes(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<StreamRoute>>>> {
        Box::pin(async move {
            let PeeringContext {
                local,
                table,
                exchanging,
                ..
            } = &*self.0;
            let (datacenter, loopback) = (local.datacenter.clone(), local.loopback.clone());
            let own = local
                .roots
                .combine(&local.addresses, move |roots, addresses| StreamRoute {
                    server_name: sni::peering(&datacenter, roots.trust_domain()),
                    addresses: if addresses.is_empty() {
                        Vec::from_iter(loopback.clone())
                    } else {
                        addresses.clone()
                    },
                    is_own: true,
                    over_loopback: false,
                });
            let (enabled, exchanging) =
                (self.0.uses_gateways(&partition).await?, exchanging.watch());
            // The statuses change whenever a peering's record does.
            let inputs = (own, enabled, exchanging, table.watch_statuses(&partition));
            let table = table.clone();
            Ok(Watch::derive(
                inputs,
                move |(own, enabled, exchanging, _)| {
                    if !*enabled {
                        return Vec::new();
                    }
                    let mut stored = table.collect_all(|key, row| {
                        let is_dialed = key.partition == partition
                            && row.record.stage != PeeringStage::Terminated;
                        let contact = row.record.contact().filter(|_| is_dialed)?;
                        let route = StreamRoute::to(contact, row.record.over_loopback)?;
                        let seniority =
                            (row.record.stage != PeeringStage::Live, row.create_index());
                        Some((seniority, key.clone(), route))
                    });
                    stored.sort_by_key(|(seniority, ..)| *seniority);
                    let stored = stored.into_iter().map(|(_, key, route)| (key, route));

                    let pending = exchanging
                        .iter()
                        .filter(|(key, _)| key.partition == partition)
                        .cloned();
                    let mut routes = vec![StreamRoute::clone(&own)];
                    routes.extend(of_first_holders(stored.chain(pending)));
                    routes
                },
            ))
        })
    }
}

/// Gives each TLS server name to the first peering that claims it. A peer chooses the name in its token, and could
/// otherwise divert another peer's streams to its own addresses by repeating that peer's name.
fn of_first_holders(
    claims: impl Iterator<Item = (PeeringKey, StreamRoute)>,
) -> impl Iterator<Item = StreamRoute> {
    let mut holders = HashMap::new();
    claims.filter_map(move |(key, route)| {
        let holder = holders
            .entry(route.server_name.to_ascii_lowercase())
            .or_insert_with(|| key.clone());
        (*holder == key).then_some(route)
    })
}
