//! The clusters and the links between them, kept beside the model.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use meshpact::{
    Cluster, Consumer, ErrorKind, PeeringState, Query, Rotation, Target, TokenRequest, Watch,
    model::{Health, Instance},
    parts::MemoryStore,
};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::{
    Flaw,
    model::{Model, Registered},
    step::{SERVICES, Step},
    support::{Clock, Link, builder, instance},
    time,
};

const NAMES: [&str; 4] = ["c0", "c1", "c2", "c3"];
/// A peer that has been away for more than this many new keys needs a new token.
const MAX_NEW_KEYS: usize = 4;

pub struct World {
    members: Vec<Member>,
    pairs: Vec<Pair>,
    model: Arc<Mutex<Model>>,
    rotations: JoinSet<()>,
    last_port: u16,
    flaw: Option<Flaw>,
    _clock: Clock,
}

struct Member {
    cluster: Cluster,
    store: MemoryStore,
    new_keys: usize,
    /// They show the model every value that an import takes.
    _witnesses: Vec<Watch<()>>,
}

struct Pair {
    acceptor: usize,
    dialer: usize,
    link: Link,
    is_up: bool,
    is_peered: bool,
}

impl World {
    pub async fn new(random: &mut fastrand::Rng, flaw: Option<Flaw>) -> Self {
        let (members, pairs, model, rotations) = Default::default();
        let mut world = Self {
            members,
            pairs,
            model,
            rotations,
            last_port: 0,
            flaw,
            _clock: Clock::stop(),
        };
        for at in 0..random.choice([2, 3, 3, 3, 4]).unwrap() {
            world
                .members
                .push(Member::start(at, MemoryStore::new(), &world.model).await);
            for other in 0..at {
                let (acceptor, dialer) = if random.bool() {
                    (at, other)
                } else {
                    (other, at)
                };
                let link = Link::to(world.cluster(acceptor).peering_addr().unwrap()).await;
                world.pairs.push(Pair {
                    acceptor,
                    dialer,
                    link,
                    is_up: true,
                    is_peered: false,
                });
                world.establish(world.pairs.len() - 1).await;
            }
        }
        world
    }

    pub fn size(&self) -> usize {
        self.members.len()
    }

    pub async fn take(&mut self, step: Step) {
        time::finish(self.apply(step)).await;
        self.assert_no_breach();
    }

    /// Ends every fault, and waits until each cluster holds exactly what the others export to it.
    pub async fn mend_and_compare(&mut self) {
        time::finish(std::mem::take(&mut self.rotations).join_all()).await;
        for pair in 0..self.pairs.len() {
            if self.pairs[pair].is_peered {
                self.mend(pair)
            } else {
                self.establish(pair).await
            }
        }
        time::until(async || {
            self.assert_no_breach();
            for Pair {
                acceptor, dialer, ..
            } in &self.pairs
            {
                self.compare(*acceptor, *dialer).await?;
                self.compare(*dialer, *acceptor).await?;
            }
            Ok(())
        })
        .await;
    }

    async fn apply(&mut self, step: Step) {
        let model = self.model.clone();
        match step {
            Step::Register { at, service } => {
                self.last_port += 1;
                let registered = Registered {
                    owner: at,
                    service,
                    health: Health::Passing,
                };
                model
                    .lock()
                    .change(|model| _ = model.instances.insert(self.last_port, registered));
                self.cluster(at)
                    .catalog()
                    .register(instance(service, self.last_port).native())
                    .await
                    .unwrap();
            }
            Step::Deregister { at, nth } => {
                let Some((port, service)) = model.lock().nth_of(at, nth) else {
                    return;
                };
                model.lock().instances.remove(&port);
                if self.flaw != Some(Flaw::IgnoresDeregistrations) {
                    self.cluster(at)
                        .catalog()
                        .deregister(&instance(service, port).key())
                        .await
                        .unwrap();
                }
            }
            Step::SetHealth { at, nth, health } => {
                let Some((port, service)) = model.lock().nth_of(at, nth) else {
                    return;
                };
                model
                    .lock()
                    .instances
                    .entry(port)
                    .and_modify(|it| it.health = health);
                self.cluster(at)
                    .catalog()
                    .set_health(&instance(service, port).key(), health)
                    .await
                    .unwrap();
            }
            Step::Export { at, to, service } => {
                model
                    .lock()
                    .change(|model| _ = model.exports.insert((at, to, service)));
                let leaks = self.flaw == Some(Flaw::ExportsToEveryPeer);
                for peer in (0..self.size()).filter(|peer| leaks || *peer == to) {
                    self.cluster(at)
                        .exports()
                        .add(service, Consumer::peer(NAMES[peer]))
                        .await
                        .unwrap();
                }
            }
            Step::Unexport { at, to, service } => {
                // The removal of a name that a wildcard still covers is refused.
                let is_covered = service != "*" && model.lock().exports.contains(&(at, to, "*"));
                let was_exported = !is_covered && model.lock().exports.remove(&(at, to, service));
                if was_exported {
                    assert!(
                        self.cluster(at)
                            .exports()
                            .remove(service, Consumer::peer(NAMES[to]))
                            .await
                            .unwrap()
                    );
                }
            }
            Step::Cut(one, other) => self.break_link(self.pair(one, other), Link::cut),
            Step::Stall(one, other) => self.break_link(self.pair(one, other), Link::stall),
            Step::Mend(one, other) => self.mend(self.pair(one, other)),
            Step::Establish(one, other) => self.establish(self.pair(one, other)).await,
            Step::DeletePeering { at, with } => {
                let (pair, cluster) = (self.pair(at, with), self.cluster(at).clone());
                self.pairs[pair].is_peered = false;
                cluster.peerings().delete(NAMES[with]).await.unwrap();
                assert_eq!(
                    *cluster
                        .catalog()
                        .imported_services(NAMES[with])
                        .await
                        .unwrap()
                        .get(),
                    []
                );
            }
            Step::Restart(at) => self.restart(at).await,
            Step::Rotate(at, rotation) => self.rotate(at, rotation),
            Step::Wait { seconds } => time::pass(Duration::from_secs(seconds)).await,
        }
    }

    fn cluster(&self, at: usize) -> &Cluster {
        &self.members[at].cluster
    }

    fn pair(&self, one: usize, other: usize) -> usize {
        self.pairs
            .iter()
            .position(|it| [(one, other), (other, one)].contains(&(it.acceptor, it.dialer)))
            .unwrap()
    }

    fn break_link(&mut self, pair: usize, fault: fn(&Link)) {
        self.pairs[pair].is_up = false;
        fault(&self.pairs[pair].link);
    }

    fn mend(&mut self, pair: usize) {
        let Pair {
            acceptor,
            link,
            is_up,
            ..
        } = &mut self.pairs[pair];
        if !std::mem::replace(is_up, true) {
            link.lead_to(self.members[*acceptor].cluster.peering_addr().unwrap());
        }
    }

    async fn establish(&mut self, pair: usize) {
        self.mend(pair);
        let Pair {
            acceptor,
            dialer,
            link,
            ..
        } = &self.pairs[pair];
        let request = TokenRequest::new(NAMES[*dialer]).external_address(link.address());
        let attempt = async || {
            let token = self
                .cluster(*acceptor)
                .peerings()
                .generate_token(request.clone())
                .await?;
            self.cluster(*dialer)
                .peerings()
                .establish(NAMES[*acceptor], &token)
                .await
        };
        // Time runs far ahead of a kernel that is busy, so an exchange can time out.
        while let Err(error) = time::finish(attempt()).await {
            assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
        }
        self.pairs[pair].is_peered = true;
    }

    async fn restart(&mut self, at: usize) {
        // Cut first, since another test may get the port.
        let served =
            Vec::from_iter((0..self.pairs.len()).filter(|pair| self.pairs[*pair].acceptor == at));
        let were_up = Vec::from_iter(
            served
                .iter()
                .copied()
                .filter(|pair| self.pairs[*pair].is_up),
        );
        served
            .into_iter()
            .for_each(|pair| self.break_link(pair, Link::cut));
        self.cluster(at).shutdown(Duration::ZERO).await;
        let Member {
            store, new_keys, ..
        } = &self.members[at];
        self.members[at] = Member {
            new_keys: *new_keys,
            ..Member::start(at, store.clone(), &self.model).await
        };
        were_up.into_iter().for_each(|pair| self.mend(pair));
    }

    /// It goes on beside the steps that follow.
    fn rotate(&mut self, at: usize, rotation: Rotation) {
        let member = &mut self.members[at];
        member.new_keys += usize::from(rotation == Rotation::NewKey);
        let cluster = Some(member.cluster.clone()).filter(|_| member.new_keys <= MAX_NEW_KEYS);
        self.rotations.spawn(async move {
            let Some(cluster) = cluster else { return };
            if let Err(error) = cluster.identity().rotate(rotation).await {
                // Another is under way, or the cluster has stopped.
                assert!(
                    [
                        ErrorKind::Conflict,
                        ErrorKind::Unavailable,
                        ErrorKind::TimedOut
                    ]
                    .contains(&error.kind()),
                    "{error}"
                );
            }
        });
    }

    fn assert_no_breach(&self) {
        let breaches = self.model.lock().breaches.join("; ");
        assert!(breaches.is_empty(), "{breaches}");
    }

    async fn compare(&self, owner: usize, peer: usize) -> Result<(), String> {
        let (exporter, importer) = (self.cluster(owner), self.cluster(peer));
        let status = importer.peerings().get(NAMES[owner]).await.unwrap().get();
        if Option::as_ref(&status).is_none_or(|it| it.state != PeeringState::Active) {
            return Err(format!("{peer} is not in touch with {owner}: {status:?}"));
        }
        let roots = exporter.identity().roots().await.unwrap().get();
        let bundles = importer.peerings().bundles().await.unwrap().get();
        if !bundles
            .iter()
            .any(|it| it.peer == NAMES[owner] && it.bundle == *roots)
        {
            return Err(format!("{peer} lacks the roots of {owner}"));
        }
        for service in SERVICES {
            let (export, query) = (
                (owner, peer, service),
                Query::new(Target::peer(NAMES[owner], service)),
            );
            let held = async |query: Query| {
                ports(&importer.catalog().instances(query).await.unwrap().get())
            };
            let (instances, routes) = (held(query.clone()).await, held(query.mesh()).await);
            let (wanted, is_exported) = {
                let model = self.model.lock();
                (model.exported(export), model.is_exported(export))
            };
            if instances != wanted {
                return Err(format!(
                    "of {owner}'s {service}, {peer} should hold {wanted:?} and holds {instances:?}"
                ));
            }
            let gateway = exporter.gateway_addr().unwrap().port();
            let is_routed = routes.keys().eq([&gateway]);
            if !(is_routed && is_exported || routes.is_empty() && wanted.is_empty()) {
                return Err(format!(
                    "{peer} reaches {owner}'s {service} by {routes:?}, and the gateway is on {gateway}"
                ));
            }
        }
        Ok(())
    }
}

impl Member {
    async fn start(at: usize, store: MemoryStore, model: &Arc<Mutex<Model>>) -> Self {
        let (cluster, mut witnesses) = (
            builder(NAMES[at])
                .store(store.clone())
                .start()
                .await
                .unwrap(),
            Vec::new(),
        );
        for owner in (0..NAMES.len()).filter(|owner| *owner != at) {
            let (names, seen) = (
                cluster
                    .catalog()
                    .imported_services(NAMES[owner])
                    .await
                    .unwrap(),
                model.clone(),
            );
            witnesses.push(names.map(move |all| {
                all.iter()
                    .for_each(|it| seen.lock().saw_name(owner, at, it.name.as_str()))
            }));
            for service in SERVICES {
                let (all, seen) = (
                    cluster
                        .catalog()
                        .instances(Target::peer(NAMES[owner], service))
                        .await,
                    model.clone(),
                );
                witnesses.push(all.unwrap().map(move |all| {
                    all.iter().for_each(|it| {
                        seen.lock()
                            .saw_instance((owner, at, service), it.service.port)
                    });
                }));
            }
        }
        Self {
            cluster,
            store,
            new_keys: 0,
            _witnesses: witnesses,
        }
    }
}

fn ports(instances: &[Arc<Instance>]) -> BTreeMap<u16, Health> {
    instances
        .iter()
        .map(|it| (it.service.port, it.health()))
        .collect()
}
