//! The simulated clusters and their links. Each step is applied both to them and to the model.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use meshpact::{
    Cluster, Consumer, ErrorKind, PeeringState, Query, Rotation, Target, TokenRequest, Watch,
    model::{Health, Instance},
    parts::MemoryStore,
};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::{
    InjectedBug,
    model::{Export, Model, ModelInstance},
    step::{SERVICES, Step},
    support::{Clock, Link, cluster_builder, instance},
    time, tunnels,
};

const NAMES: [&str; 4] = ["c0", "c1", "c2", "c3"];
/// The most key rotations that a cluster makes. A peer that misses more would need a new token.
const MAX_NEW_KEYS: usize = 4;

pub struct World {
    members: Vec<Member>,
    pairs: Vec<Pair>,
    model: Arc<Mutex<Model>>,
    rotations: JoinSet<()>,
    last_port: u16,
    bug: Option<InjectedBug>,
    _clock: Clock,
}

/// One cluster, with the state that survives its restarts.
struct Member {
    cluster: Cluster,
    store: MemoryStore,
    /// The link through which peers reach the cluster's gateway, or `None` if the gateway dials out.
    gateway_link: Option<Link>,
    /// How many `Rotation::NewKey` steps have been drawn for this cluster.
    new_keys: usize,
    /// Watches that check every value of every import against the model.
    _import_checkers: Vec<Watch<()>>,
}

/// Two clusters, by index, and the link that carries their peering.
struct Pair {
    acceptor: usize,
    dialer: usize,
    link: Link,
    is_up: bool,
    is_peered: bool,
}

impl World {
    pub async fn new(random: &mut fastrand::Rng, bug: Option<InjectedBug>) -> Self {
        let mut world = Self {
            members: Vec::new(),
            pairs: Vec::new(),
            model: Arc::default(),
            rotations: JoinSet::new(),
            last_port: 0,
            bug,
            _clock: Clock::pause(),
        };
        for index in 0..random.choice([2, 3, 3, 3, 4]).unwrap() {
            let dials_out = random.u8(..3) == 0;
            let member = Member::start(index, MemoryStore::new(), dials_out, &world.model).await;
            world.members.push(member);
            for earlier in 0..index {
                let (acceptor, dialer) = if random.bool() {
                    (index, earlier)
                } else {
                    (earlier, index)
                };
                let link = Link::start(world.cluster(acceptor).peering_addr().unwrap()).await;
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

    pub fn cluster_count(&self) -> usize {
        self.members.len()
    }

    pub async fn run_step(&mut self, step: Step) {
        time::run_to_completion(self.apply(step)).await;
        self.assert_no_violation();
    }

    /// Repairs every link and peering, and then waits until each cluster has imported exactly what
    /// the others export to it.
    pub async fn heal_and_verify(&mut self) {
        time::run_to_completion(std::mem::take(&mut self.rotations).join_all()).await;
        for pair in 0..self.pairs.len() {
            if self.pairs[pair].is_peered {
                self.heal_link(pair)
            } else {
                self.establish(pair).await
            }
        }
        if self.bug != Some(InjectedBug::LeavesTunnelsCut) {
            self.members.iter().for_each(Member::heal_gateway_link);
        }
        time::retry(async || {
            self.assert_no_violation();
            for Pair {
                acceptor, dialer, ..
            } in &self.pairs
            {
                self.compare_with_model(*acceptor, *dialer).await?;
                self.compare_with_model(*dialer, *acceptor).await?;
            }
            Ok(())
        })
        .await;
        let directions = self
            .pairs
            .iter()
            .flat_map(|it| [(it.acceptor, it.dialer), (it.dialer, it.acceptor)]);
        for (owner, peer) in directions.filter(|(owner, peer)| self.has_tunnel(*owner, *peer)) {
            // A wildcard exports the new service to further peers.
            for other in 0..self.cluster_count() {
                let export = Export::new(owner, other, tunnels::PROBE);
                self.model
                    .lock()
                    .change(|model| _ = model.exports.insert(export));
            }
            tunnels::call_through(self.cluster(owner), self.cluster(peer)).await;
        }
        self.assert_no_violation();
    }

    /// Returns whether `owner` dials out, and `peer` has a gateway that it can dial.
    fn has_tunnel(&self, owner: usize, peer: usize) -> bool {
        self.members[owner].gateway_link.is_none() && self.members[peer].gateway_link.is_some()
    }

    async fn apply(&mut self, step: Step) {
        let model = self.model.clone();
        match step {
            Step::Register {
                cluster: index,
                service,
            } => {
                self.last_port += 1;
                let registered = ModelInstance {
                    owner: index,
                    service,
                    health: Health::Passing,
                };
                model
                    .lock()
                    .change(|model| _ = model.instances.insert(self.last_port, registered));
                self.cluster(index)
                    .catalog()
                    .register(instance(service, self.last_port).native())
                    .await
                    .unwrap();
            }
            Step::Deregister {
                cluster: index,
                nth,
            } => {
                let Some((port, service)) = model.lock().nth_instance(index, nth) else {
                    return;
                };
                model.lock().instances.remove(&port);
                if self.bug != Some(InjectedBug::IgnoresDeregistrations) {
                    self.cluster(index)
                        .catalog()
                        .deregister(&instance(service, port).key())
                        .await
                        .unwrap();
                }
            }
            Step::SetHealth {
                cluster: index,
                nth,
                health,
            } => {
                let Some((port, service)) = model.lock().nth_instance(index, nth) else {
                    return;
                };
                model
                    .lock()
                    .instances
                    .entry(port)
                    .and_modify(|instance| instance.health = health);
                self.cluster(index)
                    .catalog()
                    .set_health(&instance(service, port).key(), health)
                    .await
                    .unwrap();
            }
            Step::Export {
                cluster: index,
                peer: to,
                service,
            } => {
                model
                    .lock()
                    .change(|model| _ = model.exports.insert(Export::new(index, to, service)));
                let leaks = self.bug == Some(InjectedBug::ExportsToEveryPeer);
                for peer in (0..self.cluster_count()).filter(|peer| leaks || *peer == to) {
                    self.cluster(index)
                        .exports()
                        .add(service, Consumer::peer(NAMES[peer]))
                        .await
                        .unwrap();
                }
            }
            Step::Unexport {
                cluster: index,
                peer: to,
                service,
            } => {
                // A cluster refuses to unexport a service that a wildcard still covers, so skip
                // that case.
                let is_covered =
                    service != "*" && model.lock().exports.contains(&Export::new(index, to, "*"));
                let was_exported = !is_covered
                    && model
                        .lock()
                        .exports
                        .remove(&Export::new(index, to, service));
                if was_exported {
                    assert!(
                        self.cluster(index)
                            .exports()
                            .remove(service, Consumer::peer(NAMES[to]))
                            .await
                            .unwrap()
                    );
                }
            }
            Step::Cut(first, second) => self.break_link(self.pair_index(first, second), Link::cut),
            Step::Stall(first, second) => {
                self.break_link(self.pair_index(first, second), Link::stall)
            }
            Step::Heal(first, second) => self.heal_link(self.pair_index(first, second)),
            Step::CutTunnels(index) => {
                if let Some(link) = &self.members[index].gateway_link {
                    link.cut();
                }
            }
            Step::ForgetTunnels(index) => {
                if let Some(link) = &self.members[index].gateway_link {
                    link.stall_open_connections();
                }
            }
            Step::Establish(first, second) => self.establish(self.pair_index(first, second)).await,
            Step::DeletePeering {
                cluster: index,
                peer: to,
            } => {
                let pair = self.pair_index(index, to);
                let cluster = self.cluster(index).clone();
                self.pairs[pair].is_peered = false;
                cluster.peerings().delete(NAMES[to]).await.unwrap();
                assert_eq!(
                    *cluster
                        .catalog()
                        .imported_services(NAMES[to])
                        .await
                        .unwrap()
                        .get(),
                    []
                );
            }
            Step::Restart(index) => self.restart(index).await,
            Step::Rotate(index, rotation) => self.rotate(index, rotation),
            Step::Wait { seconds } => time::advance_by(Duration::from_secs(seconds)).await,
        }
    }

    fn cluster(&self, index: usize) -> &Cluster {
        &self.members[index].cluster
    }

    fn pair_index(&self, first: usize, second: usize) -> usize {
        self.pairs
            .iter()
            .position(|pair| {
                [(first, second), (second, first)].contains(&(pair.acceptor, pair.dialer))
            })
            .unwrap()
    }

    fn break_link(&mut self, pair: usize, fault: fn(&Link)) {
        self.pairs[pair].is_up = false;
        fault(&self.pairs[pair].link);
    }

    fn heal_link(&mut self, pair: usize) {
        let Pair {
            acceptor,
            link,
            is_up,
            ..
        } = &mut self.pairs[pair];
        if !std::mem::replace(is_up, true) {
            link.forward_to(self.members[*acceptor].cluster.peering_addr().unwrap());
        }
    }

    async fn establish(&mut self, pair: usize) {
        self.heal_link(pair);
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
        // On a busy machine, simulated time can run far ahead of the real sockets, so the secret
        // exchange may time out. Retry if it does.
        while let Err(error) = time::run_to_completion(attempt()).await {
            assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
        }
        self.pairs[pair].is_peered = true;
    }

    async fn restart(&mut self, index: usize) {
        // Cut the links before the shutdown frees the peering port, because another test may bind
        // that port.
        let accepted_pairs: Vec<_> = (0..self.pairs.len())
            .filter(|pair| self.pairs[*pair].acceptor == index)
            .collect();
        let were_up: Vec<_> = accepted_pairs
            .iter()
            .copied()
            .filter(|pair| self.pairs[*pair].is_up)
            .collect();
        for pair in accepted_pairs {
            self.break_link(pair, Link::cut);
        }
        let dials_out = self.members[index].gateway_link.take().is_none();
        self.cluster(index).shutdown(Duration::ZERO).await;
        let Member {
            store, new_keys, ..
        } = &self.members[index];
        self.members[index] = Member {
            new_keys: *new_keys,
            ..Member::start(index, store.clone(), dials_out, &self.model).await
        };
        for pair in were_up {
            self.heal_link(pair);
        }
    }

    /// Starts a root rotation, which runs concurrently with the following steps.
    fn rotate(&mut self, index: usize, rotation: Rotation) {
        let member = &mut self.members[index];
        member.new_keys += usize::from(rotation == Rotation::NewKey);
        let cluster = Some(member.cluster.clone()).filter(|_| member.new_keys <= MAX_NEW_KEYS);
        self.rotations.spawn(async move {
            let Some(cluster) = cluster else { return };
            if let Err(error) = cluster.identity().rotate(rotation).await {
                // A rotation may fail only because another is in progress or the cluster has
                // stopped.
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

    fn assert_no_violation(&self) {
        let violations = self.model.lock().violations.join("; ");
        assert!(violations.is_empty(), "{violations}");
    }

    /// Returns an error unless `peer` has an active peering with `owner`, has its roots, and has
    /// imported the instances and routes that the model expects.
    async fn compare_with_model(&self, owner: usize, peer: usize) -> Result<(), String> {
        let exporter = self.cluster(owner);
        let importer = self.cluster(peer);
        let status = importer.peerings().get(NAMES[owner]).await.unwrap().get();
        if Option::as_ref(&status).is_none_or(|peering| peering.state != PeeringState::Active) {
            return Err(format!("{peer} is not in touch with {owner}: {status:?}"));
        }
        let roots = exporter.identity().roots().await.unwrap().get();
        let bundles = importer.peerings().bundles().await.unwrap().get();
        if !bundles
            .iter()
            .any(|bundle| bundle.peer == NAMES[owner] && bundle.bundle == *roots)
        {
            return Err(format!("{peer} lacks the roots of {owner}"));
        }
        tunnels::check_status(exporter, importer, self.has_tunnel(owner, peer)).await?;
        let gateway = match &self.members[owner].gateway_link {
            Some(_) => (exporter.gateway_addr().unwrap().port(), Health::Passing),
            None if self.has_tunnel(owner, peer) => {
                (importer.gateway_addr().unwrap().port(), Health::Passing)
            }
            None => (0, Health::Critical),
        };
        for service in SERVICES {
            let export = Export::new(owner, peer, service);
            let query = Query::new(Target::peer(NAMES[owner], service));
            let imported_ports = async |query: Query| {
                ports(&importer.catalog().instances(query).await.unwrap().get())
            };
            let instances = imported_ports(query.clone()).await;
            let routes = imported_ports(query.mesh()).await;
            let (expected, is_exported) = {
                let model = self.model.lock();
                (model.exported_instances(export), model.is_exported(export))
            };
            if instances != expected {
                return Err(format!(
                    "of {owner}'s {service}, {peer} should hold {expected:?} and holds {instances:?}"
                ));
            }
            let is_routed = routes == BTreeMap::from([gateway]);
            if !(is_routed && is_exported || routes.is_empty() && expected.is_empty()) {
                return Err(format!(
                    "{peer} reaches {owner}'s {service} by {routes:?}, and not by {gateway:?}"
                ));
            }
        }
        Ok(())
    }
}

impl Member {
    /// Starts a cluster. Unless it `dials_out`, its gateway has a new address after each start.
    async fn start(
        index: usize,
        store: MemoryStore,
        dials_out: bool,
        model: &Arc<Mutex<Model>>,
    ) -> Self {
        let builder = cluster_builder(NAMES[index]).store(store.clone());
        let gateway_link = OptionFuture::from((!dials_out).then(Link::unconnected)).await;
        let builder = match &gateway_link {
            Some(link) => builder.gateway_wan_address(link.address()),
            None => builder.dial_out(),
        };
        let cluster = builder.start().await.unwrap();
        let mut import_checkers = Vec::new();
        for owner in (0..NAMES.len()).filter(|owner| *owner != index) {
            let names = cluster
                .catalog()
                .imported_services(NAMES[owner])
                .await
                .unwrap();
            let checker_model = model.clone();
            import_checkers.push(names.map(move |keys| {
                for key in keys {
                    checker_model
                        .lock()
                        .check_imported_name(owner, index, key.name.as_str());
                }
            }));
            for service in SERVICES {
                let imported = cluster
                    .catalog()
                    .instances(Target::peer(NAMES[owner], service))
                    .await;
                let checker_model = model.clone();
                import_checkers.push(imported.unwrap().map(move |instances| {
                    for instance in instances {
                        checker_model.lock().check_imported_instance(
                            Export::new(owner, index, service),
                            instance.service.port,
                        );
                    }
                }));
            }
        }
        let member = Self {
            cluster,
            store,
            gateway_link,
            new_keys: 0,
            _import_checkers: import_checkers,
        };
        member.heal_gateway_link();
        member
    }

    /// Ends a cut. Connections that the link has forgotten stay silent.
    fn heal_gateway_link(&self) {
        if let Some(link) = self.gateway_link.as_ref().filter(|link| link.is_cut()) {
            link.forward_to(self.cluster.gateway_addr().unwrap());
        }
    }
}

fn ports(instances: &[Arc<Instance>]) -> BTreeMap<u16, Health> {
    instances
        .iter()
        .map(|instance| (instance.service.port, instance.health()))
        .collect()
}
