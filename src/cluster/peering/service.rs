//! The built-in implementation of [`Peerings`]: generating a token, and establishing, listing and
//! deleting peerings.
//!
//! This file also implements [`RootSubscribers`], which reports to the CA whether the peers have
//! acknowledged its roots, and [`PeeringStreamRoutes`], which gives the mesh gateways their routes
//! for peering streams.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::sync::oneshot;

use super::{
    context::{LocalParts, PeeringContext, clear_imports},
    protocol::wire::encode,
    state::{
        feeds::ServiceFeeds,
        import_table::ImportTable,
        record::{
            AcceptorSecrets, DialerConfig, IssuedSecret, PeeringKey, PeeringRecord, PeeringRole,
            PeeringStage,
        },
        table::PeeringTable,
    },
    supervisor::supervise,
    transport::dialer,
    trust_domains::SHARED_DOMAIN_REMEDY,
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
        peering_streams::{PeeringStreamRoutes, StreamRoute},
        peering_token::{Token, TokenJson},
        peerings::{EstablishRequest, PeeringWriter, Peerings, TokenRequest},
    },
    runtime::{
        BoxFuture, clock,
        error::{Error, Result, ResultExt, ensure, try_map_items},
        lifecycle::Lifecycle,
        ready,
        secret::Secret,
        watch::{Publisher, Watch},
        weak_cache::WeakCache,
    },
    tls::{
        bundle::{PeerBundle, TrustBundle},
        pem,
    },
};

/// How long `establish` waits for the two clusters to exchange their roots, so that a request sent
/// right after `establish` returns can succeed.
const ROOT_EXCHANGE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long `delete` waits for the leader to notify the peer and remove the record.
const DELETION_TIMEOUT: Duration = Duration::from_secs(6);

/// The peerings that are kept in the cluster's store.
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
                .context(format_args!(
                    "cannot generate a token for the peering {}",
                    key.name
                ))
        })
    }

    fn establish(
        &self,
        partition: Partition,
        request: EstablishRequest,
    ) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let context = self.0.clone();
            let (result_sender, result_receiver) = oneshot::channel();
            // Run in a task of its own. The acceptor exchanges the token's secret, only once, for
            // the secret that opens peering streams. If the caller cancelled this future after that
            // exchange, the stream secret would be lost for good.
            self.0.lifecycle.spawn(async move {
                let key = PeeringKey {
                    partition,
                    name: request.peer.clone(),
                };
                let result = context.establish(&key, &request).await;
                _ = result_sender.send(
                    result.context(format_args!("cannot establish the peering {}", key.name)),
                );
            });
            result_receiver
                .await
                .unwrap_or_else(|_| Err(Error::shutdown()))
        })
    }

    fn delete(&self, partition: Partition, name: PeerName) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { self.0.delete(&PeeringKey { partition, name }).await })
    }
}

impl PeeringContext {
    /// Creates the context. Whenever this server is the leader, [`supervise`] runs each peering's
    /// background tasks, which dial the peer and finish a deletion.
    pub(crate) fn start(
        local: LocalParts,
        election: Arc<Election>,
        table: Arc<PeeringTable>,
        imports: Arc<ImportTable>,
        lifecycle: &Lifecycle,
    ) -> Arc<Self> {
        let context = Arc::new(Self {
            local,
            election,
            table,
            imports,
            feeds: ServiceFeeds::default(),
            gateways: WeakCache::default(),
            pending_routes: Publisher::new(Vec::new()),
            redial_requests: tokio::sync::watch::Sender::new(()),
            lifecycle: lifecycle.clone(),
        });
        let leader_context = context.clone();
        context.election.spawn_while_leader(lifecycle, move |term| {
            supervise(leader_context.clone(), term)
        });
        context
    }

    /// Creates or reuses an acceptor's record, and returns a token for it. The new token replaces
    /// any earlier token that has not been used.
    async fn generate_token(&self, key: &PeeringKey, request: &TokenRequest) -> Result<Token> {
        check_meta(&request.meta).at("Meta")?;
        let manual_addresses: Vec<HostPort> = try_map_items(
            "ServerExternalAddresses",
            &request.external_addresses,
            |address| address.parse(),
        )?;
        let advertised = self.watch_advertised_addresses(key).await?.get();
        let dial_addresses = if manual_addresses.is_empty() {
            &advertised.addresses
        } else {
            &manual_addresses
        };
        ensure!(
            !dial_addresses.is_empty() || !advertised.are_gateways,
            Conflict,
            "the mesh entry sets PeerThroughMeshGateways, and no healthy gateway is available for \
             this peer; start one that does not dial out"
        );
        ensure!(
            !dial_addresses.is_empty(),
            Invalid.at("ServerExternalAddresses"),
            "is required, because this cluster advertises no address for its peering port"
        );
        let roots = self.local.roots.get();
        let secret = Secret::random();
        let issued_secret = IssuedSecret {
            digest: secret.digest(),
            expires: request
                .expires_in
                .and_then(|ttl| clock::now().checked_add(ttl)),
            over_loopback: dial_addresses.iter().all(HostPort::is_loopback),
        };
        let record_key = key.store_key("record");
        let transaction = |writer: &mut Writer<'_>| {
            let old = writer.get::<PeeringRecord>(&record_key)?;
            if let Some(old) = &old {
                old.check_reusable_as_acceptor()?;
            }
            // If the peer has terminated the old peering, start a new peering with a new ID.
            let live_record = old.filter(|old| old.stage == PeeringStage::Live);
            let mut record = live_record.unwrap_or_else(|| {
                PeeringRecord::new(
                    PeeringRole::Acceptor(AcceptorSecrets::default()),
                    &request.meta,
                )
            });
            if let Some(secrets) = record.acceptor_secrets_mut() {
                secrets.set_establishment_secret(issued_secret.clone());
            }
            writer.put(&record_key, &record)?;
            Token::new(TokenJson {
                roots: roots.to_pem(),
                manual_server_addresses: manual_addresses.clone(),
                server_addresses: advertised.addresses.clone(),
                server_name: sni::peering_server_name(&self.local.datacenter, roots.trust_domain()),
                peer_id: record.id,
                establishment_secret: secret.clone(),
                remote: RemoteCluster {
                    partition: encode::partition_name(&key.partition),
                    datacenter: self.local.datacenter.to_string(),
                },
            })
        };
        self.election.replica.write(transaction).await
    }

    /// Exchanges the token's secret with the acceptor, and stores the peering with this cluster as
    /// the dialer.
    ///
    /// Nothing is stored until the exchange has succeeded, so that a bad token cannot damage a
    /// working peering of the same name.
    async fn establish(&self, key: &PeeringKey, request: &EstablishRequest) -> Result<()> {
        check_meta(&request.meta).at("Meta")?;
        let mut config = DialerConfig::from_token(&request.token);
        let remote = &request.token.content.remote;
        // Run every possible check before the exchange, because the exchange uses up the token.
        self.table
            .read(key, |row| row.record.check_reusable_as_dialer())
            .transpose()?;
        self.check_trust_domain_is_free(key, &config, remote)?;
        // When two of our own partitions peer with each other, the token has our own server name.
        // Any cluster could claim that name, so such a token must contain only our roots.
        if self.is_own_server_name(&config.server_name) {
            let own_roots = self.local.roots.get();
            let token_roots =
                try_map_items("CA", &config.roots, |pem| pem::certificates_from_pem(pem))?.concat();
            let are_own_roots = token_roots
                .iter()
                .all(|root| own_roots.roots().contains(root));
            ensure!(
                are_own_roots,
                Untrusted.at("CA"),
                "the token has this cluster's trust domain, but holds another's roots; \
                 {SHARED_DOMAIN_REMEDY}"
            );
        }
        self.table
            .read(key, |row| row.record.check_same_cluster(&config))
            .transpose()?;
        self.restrict_roots_for_shared_name(key, &mut config)?;
        // The exchange may go through our own gateways, which have no stored record to route it by.
        // This guard gives them a temporary route to the acceptor.
        let _pending_route = self.add_pending_route(key, &config);
        let exchanged = dialer::exchange_secret(self, &key.partition, &config).await?;
        config.secret = exchanged.stream_secret;
        let record_key = key.store_key("record");
        let transaction = |writer: &mut Writer<'_>| {
            let old = writer.get::<PeeringRecord>(&record_key)?;
            let mut record = old.unwrap_or_else(|| {
                PeeringRecord::new(PeeringRole::Dialer(config.clone()), &request.meta)
            });
            record.check_reusable_as_dialer()?;
            record.check_same_cluster(&config)?;
            let continues_same_peering = record.reestablish(config.clone());
            if !continues_same_peering {
                clear_imports(writer, key)?;
            }
            if !request.meta.is_empty() {
                record.meta.clone_from(&request.meta);
            }
            record.remote = RemoteCluster::sanitized(&remote.partition, &remote.datacenter);
            record.over_loopback = exchanged.over_loopback;
            writer.put(&record_key, &record)
        };
        self.election.replica.write(transaction).await?;
        let has_exchanged_roots =
            |peering: &Peering| peering.name == key.name && peering.roots_exchanged;
        let mut statuses = self.table.watch_statuses(&key.partition);
        _ = tokio::time::timeout(
            ROOT_EXCHANGE_TIMEOUT,
            statuses.wait_for(|peerings| peerings.iter().any(has_exchanged_roots)),
        )
        .await;
        Ok(())
    }

    /// Reduces `config.roots` to the roots that are also trusted by every other live peering that
    /// dials the same TLS server name. Fails if no root is left.
    ///
    /// A gateway routes peering streams by server name. If another peering already dials the
    /// token's server name, the token must therefore lead to that same cluster.
    fn restrict_roots_for_shared_name(
        &self,
        key: &PeeringKey,
        config: &mut DialerConfig,
    ) -> Result<()> {
        let other_dialers = self.table.filter_map_rows(|other, row| {
            let is_other = other != key
                && other.partition == key.partition
                && row.record.stage == PeeringStage::Live;
            let other_config = row.record.dialer_config().filter(|other_config| {
                is_other && other_config.has_server_name(&config.server_name)
            })?;
            Some((other.name.clone(), other_config.roots.clone()))
        });
        for (owner, roots) in other_dialers {
            let owner_roots =
                try_map_items("CA", &roots, |pem| pem::certificates_from_pem(pem))?.concat();
            let is_owner_root = |pem: &String| {
                pem::certificates_from_pem(pem)
                    .is_ok_and(|roots| roots.iter().all(|root| owner_roots.contains(root)))
            };
            config.roots.retain(is_owner_root);
            ensure!(
                !config.roots.is_empty(),
                Untrusted.at("CA"),
                "the token names the cluster that is peered as {owner}, but holds another's roots; \
                 {SHARED_DOMAIN_REMEDY}"
            );
        }
        Ok(())
    }

    /// Marks the peering for deletion and deletes its roots and imports, which ends the peer's
    /// access at once. The supervisor's task then waits for the stream to notify the peer, and
    /// removes the record.
    async fn delete(&self, key: &PeeringKey) -> Result<()> {
        let record_key = key.store_key("record");
        let transaction = |writer: &mut Writer<'_>| {
            let Some(mut record) = writer.get::<PeeringRecord>(&record_key)? else {
                return Ok(None);
            };
            record.end(PeeringStage::Deleting);
            clear_imports(writer, key)?;
            writer.put(&record_key, &record).map(|()| Some(record.id))
        };
        let Some(id) = self.election.replica.write(transaction).await? else {
            return Ok(());
        };
        let mut record = self.table.watch_record(key);
        let removal =
            record.wait_for(|record| record.as_ref().is_none_or(|record| record.id != id));
        _ = tokio::time::timeout(DELETION_TIMEOUT, removal).await;
        Ok(())
    }
}

impl RootSubscribers for PeeringContext {
    fn root_ack(&self, roots: &TrustBundle) -> RootAck {
        // Collect one `bool` for each live peering that has not acknowledged `roots`: whether we
        // have the peer's trust bundle. A peer that has sent no bundle has not connected yet, so
        // the old roots are only in the token that was issued for it.
        let has_connected_per_lagging_peer = self.table.filter_map_rows(|key, row| {
            let has_acknowledged = row.activity.roots_acknowledged
                && row.activity.roots_sent == encode::bundle(roots, &key.partition).bytes;
            let is_lagging = row.record.stage == PeeringStage::Live && !has_acknowledged;
            is_lagging.then_some(row.bundle.is_some())
        });
        if has_connected_per_lagging_peer.is_empty() {
            RootAck::Everyone
        } else if has_connected_per_lagging_peer.contains(&true) {
            RootAck::PeersBehind
        } else {
            RootAck::UnusedTokensHoldOldRoots
        }
    }

    fn ack_changes(&self) -> tokio::sync::watch::Receiver<()> {
        self.table.subscribe()
    }
}

impl PeeringStreamRoutes for StoredPeerings {
    /// Watches the routes for peering streams: first the route to this cluster's own peering ports,
    /// then the routes to the acceptors that `partition` dials. The list is empty unless the
    /// partition peers through mesh gateways.
    fn routes(&self, partition: Partition) -> BoxFuture<'_, Result<Watch<Vec<StreamRoute>>>> {
        Box::pin(async move {
            let PeeringContext {
                local,
                table,
                pending_routes,
                ..
            } = &*self.0;
            let datacenter = local.datacenter.clone();
            let loopback_address = local.loopback_address.clone();
            let own_route = local
                .roots
                .combine(&local.addresses, move |roots, addresses| StreamRoute {
                    server_name: sni::peering_server_name(&datacenter, roots.trust_domain()),
                    addresses: if addresses.is_empty() {
                        loopback_address.iter().cloned().collect()
                    } else {
                        addresses.clone()
                    },
                    is_own: true,
                    over_loopback: false,
                });
            let uses_gateways = self.0.watch_peering_uses_gateways(&partition).await?;
            let pending_routes = pending_routes.watch();
            // The statuses are an input only as a trigger: they change whenever a peering's record
            // changes.
            let inputs = (
                own_route,
                uses_gateways,
                pending_routes,
                table.watch_statuses(&partition),
            );
            let table = table.clone();
            Ok(Watch::derive(
                inputs,
                move |(own_route, uses_gateways, pending_routes, _)| {
                    if !*uses_gateways {
                        return Vec::new();
                    }
                    let mut stored_routes = table.filter_map_rows(|key, row| {
                        let is_dialed = key.partition == partition
                            && row.record.stage != PeeringStage::Terminated;
                        let config = row.record.dialer_config().filter(|_| is_dialed)?;
                        let route = StreamRoute::to_acceptor(config, row.record.over_loopback)?;
                        // Live peerings come before those being deleted, and older before newer.
                        let precedence =
                            (row.record.stage != PeeringStage::Live, row.create_index());
                        Some((precedence, key.clone(), route))
                    });
                    stored_routes.sort_by_key(|(precedence, ..)| *precedence);
                    let stored_routes = stored_routes
                        .into_iter()
                        .map(|(_, key, route)| (key, route));

                    let partition_pending_routes = pending_routes
                        .iter()
                        .filter(|(key, _)| key.partition == partition)
                        .cloned();
                    let mut routes = vec![StreamRoute::clone(&own_route)];
                    routes.extend(keep_first_owner_per_name(
                        stored_routes.chain(partition_pending_routes),
                    ));
                    routes
                },
            ))
        })
    }
}

/// Gives each TLS server name to the first peering that claims it, and drops other peerings' routes
/// for that name.
///
/// A peer chooses the server name in its token. By repeating another peer's name, it could
/// otherwise divert that peer's streams to its own addresses.
fn keep_first_owner_per_name(
    claims: impl Iterator<Item = (PeeringKey, StreamRoute)>,
) -> impl Iterator<Item = StreamRoute> {
    let mut owners = HashMap::new();
    claims.filter_map(move |(key, route)| {
        let owner = owners
            .entry(route.server_name.to_ascii_lowercase())
            .or_insert_with(|| key.clone());
        (*owner == key).then_some(route)
    })
}
