//! Pins the public API of `meshpact::parts`.

use std::{
    net::IpAddr,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use meshpact::{model::*, parts::*, *};
use rustls_pki_types::{CertificateDer, CertificateSigningRequestDer, PrivateKeyDer};

use super::{Shared, implements, spawnable};

implements!([Shared + Clone + Store] MemoryStore, RedbStore, EtcdStore);
implements!([Shared + Clone + Identity] Authority);
implements!([Shared + Clone + PartialEq] ExportSet, TrustBundle, PeerBundle, Policy, Entry, Expiry, Outcome);
implements!([Shared + Clone] ConfigChange, CertificateRequest, EtcdBuilder, Transaction, Condition, Operation, Snapshot, Commit);
implements!([Shared] AuthorityBuilder, IssuedCertificate, Publisher<u8>);
implements!([Default] ExportSet, MemoryStore, Transaction);
implements!([Shared + Copy + std::fmt::Display] Decision<'static>);

/// A host application's implementation of every part. It implements only the required methods, so
/// adding a method without a default to any of the traits fails to compile.
struct Host;

fn refuse<T>() -> BoxFuture<'static, Result<T>> {
    Box::pin(async { Err(Error::new(ErrorKind::Unsupported, "not here")) })
}

impl Catalog for Host {
    fn services(&self, _: Scope) -> BoxFuture<'_, Result<Watch<Vec<ServiceKey>>>> {
        refuse()
    }

    fn instances(&self, _: ServiceKey) -> BoxFuture<'_, Result<Watch<Instances>>> {
        refuse()
    }
}

impl Registry for Host {
    fn register(&self, _: Instance) -> BoxFuture<'_, Result<()>> {
        refuse()
    }

    fn deregister(&self, _: InstanceKey) -> BoxFuture<'_, Result<()>> {
        refuse()
    }

    fn set_check(&self, _: InstanceKey, _: Check) -> BoxFuture<'_, Result<()>> {
        refuse()
    }
}

impl Config for Host {
    fn entries(
        &self,
        _: ConfigKind,
        _: Partition,
    ) -> BoxFuture<'_, Result<Watch<Vec<ConfigEntry>>>> {
        refuse()
    }
}

impl ConfigWriter for Host {
    fn write(&self, _: Vec<ConfigChange>) -> BoxFuture<'_, Result<()>> {
        refuse()
    }
}

impl Exports for Host {
    fn exports(&self, _: Partition) -> BoxFuture<'_, Result<Watch<ExportSet>>> {
        refuse()
    }
}

impl Intentions for Host {
    fn policy(&self, _: ServiceKey) -> BoxFuture<'_, Result<Watch<Policy>>> {
        refuse()
    }
}

impl Identity for Host {
    fn roots(&self) -> BoxFuture<'_, Result<Watch<TrustBundle>>> {
        refuse()
    }

    fn issue(&self, _: CertificateRequest) -> BoxFuture<'_, Result<IssuedCertificate>> {
        refuse()
    }
}

impl Peerings for Host {
    fn list(&self, _: Partition) -> BoxFuture<'_, Result<Watch<Vec<Peering>>>> {
        refuse()
    }

    fn bundles(&self, _: Partition) -> BoxFuture<'_, Result<Watch<Vec<PeerBundle>>>> {
        refuse()
    }
}

impl PeeringWriter for Host {
    fn generate_token(&self, _: Partition, _: TokenRequest) -> BoxFuture<'_, Result<Token>> {
        refuse()
    }

    fn establish(&self, _: Partition, _: EstablishRequest) -> BoxFuture<'_, Result<()>> {
        refuse()
    }

    fn delete(&self, _: Partition, _: PeerName) -> BoxFuture<'_, Result<()>> {
        refuse()
    }
}

impl Dns for Host {
    fn look_up(&self, _: String) -> BoxFuture<'_, Result<Vec<IpAddr>>> {
        refuse()
    }
}

impl Store for Host {
    fn is_shared(&self) -> bool {
        false
    }

    fn snapshot(&self) -> BoxFuture<'_, Result<Snapshot>> {
        refuse()
    }

    fn commit(&self, _: Transaction) -> BoxFuture<'_, Result<Outcome>> {
        refuse()
    }

    fn changes(&self, _: u64) -> BoxFuture<'_, Result<Option<Vec<Commit>>>> {
        refuse()
    }

    fn grant_lease(&self, _: Duration) -> BoxFuture<'_, Result<u64>> {
        refuse()
    }

    fn renew_lease(&self, _: u64) -> BoxFuture<'_, Result<()>> {
        refuse()
    }

    fn revoke_lease(&self, _: u64) -> BoxFuture<'_, Result<()>> {
        refuse()
    }
}

fn replacing(it: ClusterBuilder) -> ClusterBuilder {
    it.store(Host)
        .catalog(Host)
        .config(Host)
        .identity(Host)
        .intentions(Host)
        .exports(Host)
        .peerings(Host)
        .dns(Host)
}

fn methods_with_defaults(service: ServiceKey, instance: Instance, key: ConfigKey) {
    spawnable(async move {
        let (catalog, config, peerings, store): (
            &dyn Catalog,
            &dyn Config,
            &dyn Peerings,
            &dyn Store,
        ) = (&Host, &Host, &Host, &Host);
        let _: (&dyn Exports, &dyn Intentions, &dyn Dns) = (&Host, &Host, &Host);
        let _: [Watch<Instances>; 2] = [
            catalog.mesh_instances(service).await?,
            catalog.gateways(Partition::default()).await?,
        ];
        let _: (Watch<Option<ConfigEntry>>, Option<Watch<Vec<Partition>>>) =
            (config.entry(key).await?, config.partitions().await?);
        let _: (
            Option<&dyn Registry>,
            Option<&dyn ConfigWriter>,
            Option<&dyn PeeringWriter>,
        ) = (catalog.registry(), config.writer(), peerings.writer());
        let _: (bool, Vec<Expiry>) = (store.is_shared(), store.certificate_expiries());
        let _: bool = store.is_durable();
        Host.register_listener(instance).await?;
        Host.rotate(Rotation::NewKey).await
    });
}

fn publishing() {
    spawnable(async {
        let it: Publisher<u8> = Publisher::new(0);
        let _: (Watch<u8>, [(); 3]) = (
            it.watch(),
            [it.publish(1), it.mark_stale(), it.unwatched().await],
        );
        Ok(())
    });
}

fn policy(service: ServiceKey, peer: PeerName, entry: ConfigEntry) -> Result<()> {
    let _: bool = ExportSet::default()
        .with("db", Consumer::peer("west"))?
        .covers(&service, &peer);
    let it: Policy = Policy::new(&service, Action::Deny, [&entry]);
    let _: Result<Decision<'_>, Refusal> = it.decide_request(&service, &mut http::Request::new(()));
    let _: (bool, Option<&ConfigKey>, Action) = (
        it.decide(&service).is_allowed(),
        it.decide(&service).entry(),
        it.default_action(),
    );
    let [it, _]: [ConfigChange; 2] = [
        ConfigChange::delete(entry.key().clone()).if_index(1u64),
        ConfigChange::put(entry),
    ];
    let _: (ConfigKey, Option<ConfigEntry>, Option<u64>) = (it.key, it.entry, it.if_index);
    Ok(())
}

fn identity(
    id: SpiffeId,
    peer: PeerName,
    chain: Vec<CertificateDer<'static>>,
    csr: CertificateSigningRequestDer<'static>,
    key: PrivateKeyDer<'static>,
) -> Result<()> {
    let it: AuthorityBuilder = Authority::builder("east")
        .existing("chain", "key")
        .trust_domain("a")
        .leaf_ttl(Duration::ZERO);
    let (_, domain): (Authority, _) = (it.build()?, id.trust_domain());
    let [it, _]: [TrustBundle; 2] = [
        TrustBundle::new(domain.clone(), chain.clone())?,
        TrustBundle::from_pem(domain.clone(), &["pem"])?,
    ];
    let _: (&TrustDomain, &[CertificateDer<'static>], Vec<String>) =
        (it.trust_domain(), it.roots(), it.to_pem());
    let [expiry, _]: [Expiry; 2] = [
        it.expiries().next().unwrap(),
        Expiry::new("name", SystemTime::now()),
    ];
    let _: (String, SystemTime) = (expiry.name, expiry.at);
    let it: PeerBundle = PeerBundle::new(peer, it);
    let _: (PeerName, TrustBundle, Partition, bool) =
        (it.peer, it.bundle, it.exported_partition, it.over_loopback);
    let it: CertificateRequest = CertificateRequest::new(id, csr);
    let _: (SpiffeId, CertificateSigningRequestDer<'static>) = (it.id, it.csr);
    let _: &[CertificateDer<'static>] = IssuedCertificate::new(chain).with_key(key).chain();
    Ok(())
}

fn stores() {
    spawnable(async {
        let it: EtcdBuilder = EtcdStore::builder("url")
            .prefix("a")
            .ca_file("a")
            .client_certificate("a", "b")
            .without_compaction()
            .user("a", "file");
        let _: (EtcdStore, RedbStore, MemoryStore) = (
            it.connect().await?,
            RedbStore::open("path")?,
            MemoryStore::new(),
        );
        let it: Transaction = Transaction::default()
            .when("a", 1u64)
            .put("a", "b", Some(1u64))
            .delete("a")
            .delete_prefix("a");
        let _: ((), &Vec<Condition>, [usize; 2]) = (
            it.check()?,
            &it.conditions,
            [Transaction::MAX_OPERATIONS, Transaction::MAX_BYTES],
        );
        let _: Option<(&Bytes, u64)> = match &it.conditions[0] {
            Condition::WrittenAt { key, revision, .. } => Some((key, *revision)),
            _ => None,
        };
        let _: Option<(&Bytes, Option<&Bytes>, Option<u64>)> = match &it.operations[0] {
            Operation::Put {
                key, value, lease, ..
            } => Some((key, Some(value), *lease)),
            Operation::Delete { key, .. } | Operation::DeletePrefix { prefix: key, .. } => {
                Some((key, None, None))
            }
            _ => None,
        };
        let (outcome, entry) = (
            Outcome::new(true, 1u64),
            Entry::new(Bytes::new(), Bytes::new(), 1u64),
        );
        let (snapshot, commit) = (
            Snapshot::new(1u64, vec![entry.clone()]),
            Commit::new(1u64, vec![entry.clone()], vec![Bytes::new()]),
        );
        let _: [u64; 4] = [
            outcome.revision,
            entry.revision,
            snapshot.revision,
            commit.revision,
        ];
        let _: (bool, [Bytes; 2], [Vec<Entry>; 2], Vec<Bytes>) = (
            outcome.committed,
            [entry.key, entry.value],
            [snapshot.entries, commit.written],
            commit.deleted,
        );
        Ok(())
    });
}
