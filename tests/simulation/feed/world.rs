//! The simulated server, agent and clients, and the record of what each token may read.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use meshpact::{
    Cluster, Remote, Server, Watch,
    model::{ConfigKey, ConfigKind, Instance},
    parts::{ConfigChange, MemoryStore},
};
use serde_json::{Value, json};

use super::{
    InjectedBug,
    client::Client,
    step::{CLIENTS, Hop, LAST_PORT, SERVICES, Services, Step, TOKENS, random_services},
    view::{Fact, Facts, Topic, caller_of_version},
};
use crate::{
    api::{Api, json_string},
    support::{Clock, Link, configure, with_timeout},
    time,
};

/// The first service starts with this many instances, so that its resumption uses several buckets.
const LARGE_SERVICE_INSTANCES: u16 = 36;
const AGENT_RULES: &str = r#"node "n1" { policy = "write" }
    node_prefix "" { policy = "read" }  service_prefix "" { policy = "read" }"#;

pub struct World {
    server: Api,
    server_store: MemoryStore,
    /// This is `None` only while the agent restarts.
    agent: Option<Api>,
    agent_store: MemoryStore,
    agent_token: String,
    /// The client with the index `i` has the token `i % TOKENS`. The second half is behind the agent.
    clients: Vec<Client>,
    links: BTreeMap<Hop, Link>,
    broken_links: BTreeSet<Hop>,
    policies: Vec<Policy>,
    tokens: Vec<Token>,
    /// What the server holds, read from its cluster and so not through the feed.
    truth: BTreeMap<Topic, Watch<Facts>>,
    /// The number of the current step.
    version: usize,
    bug: Option<InjectedBug>,
    _clock: Clock,
}

struct Policy {
    id: String,
    services: Services,
}

struct Token {
    accessor: String,
    secret: String,
    /// The index of its policy, or `None` while the token does not exist.
    policy: Option<usize>,
    /// Every fact that the server has held at a moment when this token could read it.
    ever_readable: BTreeSet<(Topic, Fact)>,
}

impl World {
    pub async fn new(random: &mut fastrand::Rng, bug: Option<InjectedBug>) -> Self {
        let clock = Clock::pause();
        let server_store = MemoryStore::new();
        let mut server = start_server(&server_store, "").await;
        server.admin_token =
            json_string(&server.put("acl/bootstrap", Value::Null).await["SecretID"]);
        let mut world = Self {
            agent_token: server
                .create_token_with_rules("default", &[AGENT_RULES])
                .await,
            truth: watch_everything(&server).await,
            links: BTreeMap::from([(Hop::Agent, Link::start(server.address()).await)]),
            server,
            server_store,
            agent: None,
            agent_store: MemoryStore::new(),
            clients: Vec::new(),
            broken_links: BTreeSet::new(),
            policies: Vec::new(),
            tokens: Vec::new(),
            version: 0,
            bug,
            _clock: clock,
        };
        for index in 0..TOKENS {
            world
                .add_policy_and_token(index, random_services(random))
                .await;
        }
        for port in 1..=LARGE_SERVICE_INSTANCES {
            world.apply(Step::Register(SERVICES[0], port)).await;
        }
        for service in SERVICES {
            world.apply(Step::Register(service, LAST_PORT)).await;
            world.apply(Step::WriteEntries(service)).await;
            world.apply(Step::WriteIntentions(service)).await;
        }
        world.agent = Some(world.start_agent().await);
        for index in 0..CLIENTS {
            let hop = Hop::Client(index);
            world
                .links
                .insert(hop, Link::start(world.target(hop)).await);
            world.clients.push(world.start_client(index));
        }
        world.heal_and_verify().await;
        world
    }

    pub async fn run_step(&mut self, step: Step) {
        self.version += 1;
        self.apply(step).await;
        self.assert_nothing_leaked();
    }

    /// Repairs every link and token, and then waits until each client holds exactly what its token may
    /// read.
    pub async fn heal_and_verify(&mut self) {
        for token in 0..TOKENS {
            if self.tokens[token].policy.is_none() {
                self.set_token(token, token).await;
                self.assert_nothing_leaked();
            }
        }
        for hop in self.broken_links.clone() {
            self.heal(hop);
        }
        time::retry(async || {
            self.assert_nothing_leaked();
            (0..CLIENTS).try_for_each(|index| self.compare_with_server(index))
        })
        .await;
    }

    /// Applies one step. Each step makes at most one write, so the states between the steps are all the
    /// states that the server ever has.
    async fn apply(&mut self, step: Step) {
        let mesh = self.server.cluster.clone();
        let key = |kind, service| ConfigKey::new(kind, service).unwrap();
        let instance = |service, port| Instance::new(service, format!("127.0.0.1:{port}")).unwrap();
        let entry_kinds = [ConfigKind::ServiceDefaults, ConfigKind::ServiceResolver];
        let version = self.version.to_string();
        match step {
            Step::Register(service, port) => {
                let instance = instance(service, port).with_tag(&version);
                mesh.catalog().register(instance).await.unwrap();
            }
            Step::Deregister(service, port) => {
                let key = instance(service, port).key();
                mesh.catalog().deregister(&key).await.unwrap();
            }
            Step::WriteEntries(service) => {
                let entry = |kind| json!({"Kind": kind, "Name": service, "Meta": {"v": version}});
                configure(&mesh, entry_kinds.map(entry)).await;
            }
            Step::DeleteEntries(service) => {
                let changes = entry_kinds.map(|kind| ConfigChange::delete(key(kind, service)));
                mesh.config().apply(changes).await.unwrap();
            }
            Step::WriteIntentions(service) => {
                let sources = json!([{"Name": caller_of_version(self.version), "Action": "allow"}]);
                let entry =
                    json!({"Kind": "service-intentions", "Name": service, "Sources": sources});
                configure(&mesh, [entry]).await;
            }
            Step::DeleteIntentions(service) => {
                let key = key(ConfigKind::ServiceIntentions, service);
                mesh.config().delete(key).await.unwrap();
            }
            Step::SetPolicy(index, services) => self.set_policy(index, services).await,
            Step::SetToken { token, policy } => self.set_token(token, policy).await,
            Step::DeleteToken(index) => {
                let token = &mut self.tokens[index];
                if token.policy.take().is_some() {
                    let path = format!("acl/token/{}", token.accessor);
                    self.server
                        .request("DELETE", &path, Value::Null)
                        .await
                        .json();
                }
            }
            Step::Cut(hop) => {
                self.broken_links.insert(hop);
                self.links[&hop].cut();
            }
            Step::Stall(hop) => {
                self.broken_links.insert(hop);
                self.links[&hop].stall();
            }
            Step::Heal(hop) => self.heal(hop),
            Step::RestartServer => time::run_to_completion(self.restart_server()).await,
            Step::RestartAgent => {
                // Dropping the agent is like killing it: it does not leave the cluster.
                self.agent = None;
                time::yield_times(16).await;
                self.agent = Some(time::run_to_completion(self.start_agent()).await);
                self.redirect_links(is_behind_agent);
            }
            Step::RestartClient(index) => {
                self.assert_nothing_leaked();
                self.clients[index] = self.start_client(index);
            }
            Step::Wait { seconds } => {
                // The steps are short enough for a handshake to finish before it times out.
                for _ in 0..seconds * 4 {
                    tokio::time::advance(Duration::from_millis(250)).await;
                    time::yield_times(8).await;
                }
            }
        }
    }

    async fn add_policy_and_token(&mut self, index: usize, services: Services) {
        let created = self
            .server
            .put("acl/policy", policy_json(index, &services))
            .await;
        let id = json_string(&created["ID"]);
        self.policies.push(Policy { id, services });
        self.tokens.push(Token {
            accessor: uuid::Uuid::new_v4().to_string(),
            secret: uuid::Uuid::new_v4().to_string(),
            policy: None,
            ever_readable: BTreeSet::new(),
        });
        self.set_token(index, index).await;
    }

    async fn set_policy(&mut self, index: usize, services: Services) {
        let policy = &mut self.policies[index];
        let granted = match self.bug {
            None => services.clone(),
            Some(InjectedBug::IgnoresNarrowing) => &services | &policy.services,
            Some(InjectedBug::IgnoresWidening) => &services & &policy.services,
        };
        policy.services = services;
        let path = format!("acl/policy/{}", policy.id);
        self.server.put(&path, policy_json(index, &granted)).await;
    }

    async fn set_token(&mut self, index: usize, policy: usize) {
        let token = &mut self.tokens[index];
        let path = match token.policy.replace(policy) {
            Some(_) => format!("acl/token/{}", token.accessor),
            None => "acl/token".into(),
        };
        let body = json!({
            "AccessorID": token.accessor,
            "SecretID": token.secret,
            "Policies": [{"ID": self.policies[policy].id}],
        });
        self.server.put(&path, body).await;
    }

    async fn restart_server(&mut self) {
        self.server.server.shutdown(Duration::ZERO).await;
        self.server.cluster.shutdown(Duration::ZERO).await;
        self.server = start_server(&self.server_store, &self.server.admin_token).await;
        self.truth = watch_everything(&self.server).await;
        self.redirect_links(|hop| !is_behind_agent(hop));
    }

    async fn start_agent(&self) -> Api {
        let address = self.links[&Hop::Agent].address();
        let servers = Remote::builder().address(address).token(&self.agent_token);
        self.server
            .start_agent(servers, &self.agent_store, "n1")
            .await
    }

    fn start_client(&self, index: usize) -> Client {
        let address = self.links[&Hop::Client(index)].address();
        Client::start(address, &self.tokens[index % TOKENS].secret)
    }

    /// Returns the address at the far end of `hop`.
    fn target(&self, hop: Hop) -> SocketAddr {
        if is_behind_agent(hop) {
            self.agent.as_ref().unwrap().address()
        } else {
            self.server.address()
        }
    }

    fn heal(&mut self, hop: Hop) {
        self.broken_links.remove(&hop);
        self.links[&hop].forward_to(self.target(hop));
    }

    /// Points the links to a restarted node at its new port. A broken link stays broken.
    fn redirect_links(&self, leads_to_node: fn(Hop) -> bool) {
        for (hop, link) in self.links.iter().filter(|(hop, _)| leads_to_node(**hop)) {
            if self.broken_links.contains(hop) {
                link.cut();
            } else {
                link.forward_to(self.target(*hop));
            }
        }
    }

    fn may_read(&self, token: usize, service: &str) -> bool {
        let policy = self.tokens[token].policy;
        policy.is_some_and(|policy| self.policies[policy].services.contains(service))
    }

    /// Returns the facts of `topic` that the server holds now, and that `token` may read.
    fn readable(&self, token: usize, topic: Topic) -> Facts {
        let facts = self.truth[&topic].get();
        let readable = facts
            .iter()
            .filter(|fact| self.may_read(token, &fact.service));
        readable.cloned().collect()
    }

    fn assert_nothing_leaked(&mut self) {
        for token in 0..TOKENS {
            for topic in Topic::all() {
                let facts = self.readable(token, topic).into_iter();
                let ever_readable = &mut self.tokens[token].ever_readable;
                ever_readable.extend(facts.map(|fact| (topic, fact)));
            }
        }
        for (index, client) in self.clients.iter().enumerate() {
            for seen in client.take_seen() {
                assert!(
                    self.tokens[index % TOKENS].ever_readable.contains(&seen),
                    "client {index} has held {seen:?}, which its token could never read"
                );
            }
        }
    }

    fn compare_with_server(&self, index: usize) -> Result<(), String> {
        let token = index % TOKENS;
        for topic in Topic::all() {
            let expected = match topic {
                // Intentions are refused rather than filtered, so the watch must not look current.
                Topic::Intentions(service) if !self.may_read(token, service) => None,
                _ => Some(self.readable(token, topic)),
            };
            let held = self.clients[index].current(topic);
            if held.as_deref() != expected.as_ref() {
                return Err(format!(
                    "client {index} should hold {expected:?} of {topic:?}, but holds {held:?}"
                ));
            }
        }
        Ok(())
    }
}

fn is_behind_agent(hop: Hop) -> bool {
    matches!(hop, Hop::Client(index) if index >= TOKENS)
}

fn policy_json(index: usize, services: &Services) -> Value {
    let rule = |name| format!("service \"{name}\" {{ policy = \"read\" }}\n");
    let rules = String::from_iter(services.iter().map(rule));
    let rules = rules + r#"node_prefix "" { policy = "read" }"#;
    json!({"Name": format!("policy-{index}"), "Rules": rules})
}

async fn start_server(store: &MemoryStore, admin_token: &str) -> Api {
    let cluster = Cluster::builder("east").store(store.clone());
    let cluster = with_timeout(cluster.start()).await.unwrap();
    let server = Server::builder(&cluster).acl().bind("127.0.0.1:0");
    Api {
        server: with_timeout(server).await.unwrap(),
        cluster,
        admin_token: admin_token.into(),
    }
}

async fn watch_everything(server: &Api) -> BTreeMap<Topic, Watch<Facts>> {
    let mut watches = BTreeMap::new();
    for topic in Topic::all() {
        watches.insert(topic, topic.watch(&server.cluster).await.unwrap());
    }
    watches
}
