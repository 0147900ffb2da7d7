//! Generates random requests. They draw on only a few names, so that they often affect each other.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use fastrand::Rng;
use serde_json::{Value, json};

use super::compare::ServerPair;

const KEYS: [&str; 8] = ["a", "ab", "a/", "a/b", "a/b/c", "a/c", "b:1", "b+é"];
const PREFIXES: [&str; 6] = ["", "a", "a/", "a/b", "b", "none"];
const VALUES: [&str; 4] = ["", "one", "two", "three\n"];
const FLAGS: [u64; 4] = [0, 0, 7, u64::MAX];
const NODES: [&str; 3] = ["n1", "n2", "n3"];
const SERVICES: [&str; 2] = ["web", "db"];
const INSTANCES: [&str; 3] = ["web", "db", "pg/one"];
const CHECKS: [&str; 3] = ["disk", "up", "load"];
const UNKNOWN_SESSION: &str = "00000000-1111-2222-3333-444444444444";

/// The generator moves to a new folder of keys after this many steps. A key is then out of use
/// before its one-minute lock delay ends on either server, so no outcome depends on timing.
const STEPS_PER_FOLDER: usize = 100;

pub struct RequestGenerator<'a> {
    pub servers: ServerPair,
    rng: Rng,
    outcomes: &'a mut BTreeMap<String, usize>,
    folder: String,
    /// The folder's KV entries, as of the end of the previous step.
    entries: Vec<Value>,
    /// The live sessions, as of the end of the previous step.
    sessions: Vec<Value>,
    stale_indexes: Vec<u64>,
    ended_sessions: Vec<String>,
    /// The keys that are under a lock delay.
    lock_delayed_keys: BTreeSet<String>,
}

impl<'a> RequestGenerator<'a> {
    pub fn new(servers: ServerPair, seed: u64, outcomes: &'a mut BTreeMap<String, usize>) -> Self {
        Self {
            servers,
            rng: Rng::with_seed(seed),
            outcomes,
            folder: String::new(),
            entries: Vec::new(),
            sessions: Vec::new(),
            stale_indexes: vec![u64::MAX],
            ended_sessions: vec![UNKNOWN_SESSION.into()],
            lock_delayed_keys: BTreeSet::new(),
        }
    }

    pub async fn step(&mut self, step: usize) {
        self.servers.step = step;
        self.folder = format!("f{}/", step / STEPS_PER_FOLDER);
        match self.rng.u32(..100) {
            0..25 => self.write_key().await,
            25..35 => self.read_keys().await,
            35..55 => self.transact().await,
            55..70 => self.manage_session().await,
            70..88 => self.write_catalog().await,
            88..98 => self.read_catalog().await,
            _ => self.send_invalid_request().await,
        }
    }

    async fn write_key(&mut self) {
        let key = self.pick_key();
        let flags = self.pick(&FLAGS);
        let value = self.pick(&VALUES);
        let index = self.pick_index(&key);
        let session = self.pick_session(&key);
        let acquire = if self.lock_delayed_keys.contains(&key) {
            "acquire-delayed"
        } else {
            "acquire"
        };
        let (name, method, path) = match self.rng.u32(..20) {
            0..4 => ("put", "PUT", format!("{key}?flags={flags}")),
            4 => ("put", "PUT", key),
            5..8 => ("put-cas", "PUT", format!("{key}?cas={index}&flags={flags}")),
            8..14 => (
                acquire,
                "PUT",
                format!("{key}?acquire={session}&flags={flags}"),
            ),
            14..16 => ("release", "PUT", format!("{key}?release={session}")),
            16 => ("delete", "DELETE", key),
            17..19 => ("delete-cas", "DELETE", format!("{key}?cas={index}")),
            _ => (
                "delete-tree",
                "DELETE",
                format!("{}?recurse", self.pick_prefix()),
            ),
        };
        self.send(
            name,
            method,
            &format!("kv/{path}"),
            if method == "PUT" { value } else { "" },
        )
        .await;
        self.read_back().await;
    }

    async fn read_keys(&mut self) {
        let (name, path) = if self.rng.bool() {
            (
                "get",
                self.pick_key() + self.pick(&["", "", "?raw", "?stale"]),
            )
        } else {
            let query = self.pick(&[
                "?recurse",
                "?keys",
                "?keys&separator=/",
                "?keys=True&separator=b",
            ]);
            ("list", self.pick_prefix() + query)
        };
        self.send(name, "GET", &format!("kv/{path}"), "").await;
    }

    async fn transact(&mut self) {
        let verbs = "set set set cas lock lock unlock get get-tree check-index check-session check-not-exists \
                     delete delete-tree delete-cas";
        let verbs: Vec<_> = verbs.split(' ').collect();
        let mut operations = Vec::new();
        for _ in 0..self.rng.u32(1..=4) {
            let verb = self.pick(&verbs);
            let key = if verb.ends_with("tree") {
                self.pick_prefix()
            } else {
                self.pick_key()
            };
            let mut operation = json!({"Verb": verb, "Key": key});
            if matches!(verb, "set" | "cas" | "lock" | "unlock") {
                operation["Value"] = BASE64_STANDARD.encode(self.pick(&VALUES)).into();
                operation["Flags"] = self.pick(&FLAGS).into();
            }
            if matches!(verb, "cas" | "check-index" | "delete-cas") {
                operation["Index"] = self.pick_index(&key).into();
            }
            if matches!(verb, "lock" | "unlock" | "check-session") {
                operation["Session"] = self.pick_session(&key).into();
            }
            operations.push(json!({"KV": operation}));
        }
        let response = self
            .send("txn", "PUT", "txn", &json!(operations).to_string())
            .await;
        if response["Errors"].is_null() {
            for operation in &operations {
                self.count(format!("txn-{}", text(&operation["KV"]["Verb"])));
            }
        } else if operations[0]["KV"]["Verb"] == "set" {
            self.count("txn-undone".into());
        }
        self.read_back().await;
    }

    async fn manage_session(&mut self) {
        let key = self.pick_key();
        let session = self.pick_session(&key);
        let node = self.pick(&NODES);
        match self.rng.u32(..10) {
            0..6 if self.sessions.len() < 6 => {
                let mut body = json!({
                    "Name": self.pick(&VALUES),
                    "LockDelay": self.pick(&["0s", "0s", "60s"]),
                });
                self.maybe_set(
                    &mut body,
                    "Behavior",
                    json!(["release", "delete", "delete"]),
                );
                self.maybe_set(&mut body, "TTL", json!(["600s", "1h", "24h", "", "9s"]));
                if self.rng.u32(..3) > 0 {
                    // Consul adds `serfHealth` to a non-empty `Checks`, and we do not. So use
                    // `NodeChecks` unless the list is empty.
                    let checks = self.pick_subset(&CHECKS[..2]);
                    body["Node"] = node.into();
                    let field = if checks.is_empty() {
                        "Checks"
                    } else {
                        "NodeChecks"
                    };
                    body[field] = json!(checks);
                }
                self.send("create", "PUT", "session/create", &body.to_string())
                    .await
            }
            0..7 => {
                self.send("destroy", "PUT", &format!("session/destroy/{session}"), "")
                    .await
            }
            7 => {
                self.send("renew", "PUT", &format!("session/renew/{session}"), "")
                    .await
            }
            8 => {
                self.send("info", "GET", &format!("session/info/{session}"), "")
                    .await
            }
            _ => {
                self.send("info", "GET", &format!("session/node/{node}"), "")
                    .await
            }
        };
        self.read_back().await;
    }

    async fn write_catalog(&mut self) {
        let node = self.pick(&NODES);
        let sessions_before = self.sessions.len();
        let mut body = json!({"Node": node});
        let verb = if self.rng.u32(..5) == 0 {
            match self.rng.u32(..5) {
                0..2 => body["ServiceID"] = self.pick(&INSTANCES).into(),
                2..4 => body["CheckID"] = self.pick(&CHECKS).into(),
                _ => {}
            }
            "deregister"
        } else {
            body["Address"] = self.pick(&["192.0.2.1", "192.0.2.1", "2001:db8::1"]).into();
            self.maybe_set(
                &mut body,
                "NodeMeta",
                json!([{"rack": "r1"}, {"rack": "r2"}]),
            );
            self.maybe_set(&mut body, "SkipNodeUpdate", json!([true, false]));
            let mut checks = Vec::new();
            if self.rng.bool() {
                body["Service"] = self.random_service();
                checks = self.outdated_checks(node, &body["Service"]).await;
            }
            checks.extend(
                self.pick_subset(&CHECKS)
                    .into_iter()
                    .map(|id| self.random_check(node, id)),
            );
            body["Checks"] = checks.into();
            "register"
        };
        self.send(verb, "PUT", &format!("catalog/{verb}"), &body.to_string())
            .await;
        for view in ["catalog", "health"] {
            self.servers
                .request("GET", &format!("{view}/node/{node}"), "")
                .await;
        }
        self.renumber_keys_released_together().await;
        self.read_back().await;
        if self.sessions.len() < sessions_before {
            self.count("ended-by-catalog".into());
        }
    }

    /// When one write invalidates several sessions, Consul releases all their keys at one index,
    /// whereas we use one index per session. This writes those keys again, so that the indexes of
    /// the two servers correspond again.
    async fn renumber_keys_released_together(&mut self) {
        let (_, live) = self.servers.request("GET", "session/list", "").await;
        let ended = |holder: &Value| {
            live.as_array()
                .unwrap()
                .iter()
                .all(|session| session["ID"] != *holder)
        };
        let mut released = self.entries.clone();
        released.retain(|entry| entry.get("Session").is_some_and(ended));
        if released
            .iter()
            .any(|entry| entry["Session"] != released[0]["Session"])
        {
            for entry in released {
                let value = format!("step {}", self.servers.step);
                self.send(
                    "renumber",
                    "PUT",
                    &format!("kv/{}", text(&entry["Key"])),
                    &value,
                )
                .await;
            }
        }
    }

    fn random_service(&mut self) -> Value {
        let mut service = json!({"Service": self.pick(&SERVICES), "Port": self.pick(&[80, 81])});
        self.maybe_set(&mut service, "ID", json!(INSTANCES));
        self.maybe_set(
            &mut service,
            "Tags",
            json!([["primary"], ["replica", "v1"], ["v1", "primary"]]),
        );
        self.maybe_set(&mut service, "Address", json!(["192.0.2.9"]));
        self.maybe_set(&mut service, "Meta", json!([{"v": "1"}, {"v": "2"}]));
        self.maybe_set(
            &mut service,
            "Weights",
            json!([{"Passing": 5, "Warning": 2}]),
        );
        service
    }

    /// Returns the checks on `node` that still have an older name or older tags of `service`.
    ///
    /// Consul copies a service's name and tags into a check when the check is written, whereas we
    /// always return the current ones. The two agree if the client sends these checks again with
    /// the service, as an agent does.
    async fn outdated_checks(&mut self, node: &str, service: &Value) -> Vec<Value> {
        let (_, checks) = self
            .servers
            .request("GET", &format!("health/node/{node}"), "")
            .await;
        let name = &service["Service"];
        let tags = service.get("Tags").cloned().unwrap_or(json!([]));
        let outdated = |check: &&Value| {
            check["ServiceID"] == *service.get("ID").unwrap_or(name)
                && (check["ServiceName"] != *name || check["ServiceTags"] != tags)
        };
        checks
            .as_array()
            .unwrap()
            .iter()
            .filter(outdated)
            .cloned()
            .collect()
    }

    fn random_check(&mut self, node: &str, id: &str) -> Value {
        let status = self.pick(&[
            "passing", "passing", "passing", "passing", "warning", "critical", "",
        ]);
        let mut check = json!({"Node": node, "CheckID": id, "Name": id, "Status": status});
        self.maybe_set(&mut check, "Output", json!(VALUES));
        self.maybe_set(&mut check, "ServiceID", json!(["", "", "web", "db"]));
        check
    }

    async fn read_catalog(&mut self) {
        let service = self.pick(&["web", "db", "DB"]);
        let filter = self.pick(&[
            "",
            "",
            "tag=primary",
            "tag=V1&tag=primary",
            "node-meta=rack:r1",
        ]);
        let state = self.pick(&["any", "passing", "warning", "critical"]);
        for path in [
            format!("catalog/services?{}", self.pick(&["", "node-meta=rack:r1"])),
            format!(
                "catalog/nodes?{}",
                self.pick(&["", "node-meta=rack:r2", "filter=Meta.rack==r1"])
            ),
            format!("catalog/service/{service}?{filter}"),
            format!(
                "health/service/{service}?{filter}{}",
                self.pick(&["", "&passing"])
            ),
            format!(
                "health/checks/{service}?{}",
                self.pick(&["", "filter=Status!=passing"])
            ),
            format!("health/state/{state}"),
        ] {
            self.send("catalog", "GET", &path, "").await;
        }
    }

    async fn send_invalid_request(&mut self) {
        let key = self.pick_key();
        let session = UNKNOWN_SESSION;
        let (method, path, body) = self.pick(&[
            ("PUT", "kv/".into(), "x"),
            ("GET", "kv/".into(), ""),
            ("DELETE", "kv/".into(), ""),
            ("PUT", format!("kv/{key}?flags=-1"), "x"),
            ("PUT", format!("kv/{key}?cas=x"), "x"),
            ("PUT", format!("kv/{key}?cas=0&acquire={session}"), "x"),
            (
                "PUT",
                format!("kv/{key}?acquire={session}&release={session}"),
                "x",
            ),
            ("DELETE", format!("kv/{key}?cas=0&recurse"), ""),
            ("GET", format!("kv/{key}?stale&consistent"), ""),
            ("POST", format!("kv/{key}"), "x"),
            ("PUT", "txn".into(), "{"),
            (
                "PUT",
                "txn".into(),
                r#"[{"KV": {"Verb": "set", "Key": "k", "Value": "?"}}]"#,
            ),
            ("PUT", "session/create".into(), r#"{"Behavior": "linger"}"#),
            ("PUT", "session/create".into(), r#"{"TTL": "soon"}"#),
            ("PUT", "session/create".into(), r#"{"TTL": "25h"}"#),
            (
                "PUT",
                "catalog/register".into(),
                r#"{"Address": "192.0.2.1"}"#,
            ),
            ("PUT", "catalog/register".into(), r#"{"Node": "n9"}"#),
            ("PUT", "catalog/deregister".into(), "{}"),
        ]);
        self.send("mistake", method, &path, body).await;
        self.read_back().await;
    }

    /// Sends a request to both servers, counts its outcome under `name`, and returns the body.
    async fn send(&mut self, name: &str, method: &str, path: &str, body: &str) -> Value {
        let (status, response) = self
            .servers
            .request(method, &path.replace('é', "%C3%A9"), body)
            .await;
        let outcome = if response.is_boolean() {
            response.clone()
        } else {
            status.into()
        };
        self.count(format!("{name} {outcome}"));
        response
    }

    fn count(&mut self, outcome: String) {
        *self.outcomes.entry(outcome).or_default() += 1;
    }

    /// Reads the keys and sessions from both servers, so that a difference shows up at the step
    /// that caused it. Also updates the generator's record of them.
    async fn read_back(&mut self) {
        let list = |(_, response): (u16, Value)| response.as_array().cloned().unwrap_or_default();
        let entries = list(
            self.servers
                .request("GET", &format!("kv/{}?recurse", self.folder), "")
                .await,
        );
        let sessions = list(self.servers.request("GET", "session/list", "").await);
        let before = std::mem::replace(&mut self.entries, entries);
        for ended in std::mem::replace(&mut self.sessions, sessions) {
            if self.sessions.contains(&ended) {
                continue;
            }
            self.ended_sessions.push(text(&ended["ID"]));
            for entry in before
                .iter()
                .filter(|entry| entry["Session"] == ended["ID"])
            {
                self.count("ended-holding-keys".into());
                if ended["LockDelay"] != 0 {
                    self.lock_delayed_keys.insert(text(&entry["Key"]));
                }
            }
        }
        let replaced = before.iter().filter(|entry| !self.entries.contains(entry));
        self.stale_indexes
            .extend(replaced.flat_map(|entry| entry["ModifyIndex"].as_u64()));
    }

    /// Picks a key, favoring keys that are locked or under a lock delay.
    fn pick_key(&mut self) -> String {
        let locked = self
            .entries
            .iter()
            .filter(|entry| entry["Session"].is_string())
            .map(|entry| text(&entry["Key"]));
        let mut contested: Vec<_> = locked
            .chain(self.lock_delayed_keys.iter().cloned())
            .collect();
        contested.retain(|key| key.starts_with(&self.folder));
        match self.rng.choice(contested) {
            Some(key) if self.rng.u32(..5) < 2 => key,
            _ => self.folder.clone() + self.pick(&KEYS),
        }
    }

    fn pick_prefix(&mut self) -> String {
        self.folder.clone() + self.pick(&PREFIXES)
    }

    fn entry(&self, key: &str) -> &Value {
        self.entries
            .iter()
            .find(|entry| entry["Key"] == key)
            .unwrap_or(&Value::Null)
    }

    /// Picks an index for a check-and-set: usually the key's current index, sometimes 0 or a stale
    /// one.
    fn pick_index(&mut self, key: &str) -> u64 {
        match self.rng.u32(..6) {
            0 => 0,
            1 => *self.rng.choice(&self.stale_indexes).unwrap(),
            _ => self.entry(key)["ModifyIndex"].as_u64().unwrap_or(0),
        }
    }

    /// Picks a session: often the key's holder, otherwise any live session, and rarely an ended
    /// one.
    fn pick_session(&mut self, key: &str) -> String {
        let holder = self.entry(key)["Session"].clone();
        match self.rng.u32(..10) {
            0..6 if holder.is_string() => text(&holder),
            0..9 if !self.sessions.is_empty() => {
                text(&self.rng.choice(&self.sessions).unwrap()["ID"])
            }
            _ => self.rng.choice(&self.ended_sessions).unwrap().clone(),
        }
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        self.rng.choice(choices).unwrap().clone()
    }

    fn pick_subset<T: Clone>(&mut self, choices: &[T]) -> Vec<T> {
        choices
            .iter()
            .filter(|_| self.rng.u32(..5) < 2)
            .cloned()
            .collect()
    }

    /// Sets `field` to one of `choices` with a probability of one half.
    fn maybe_set(&mut self, object: &mut Value, field: &str, choices: Value) {
        if self.rng.bool() {
            object[field] = self.pick(choices.as_array().unwrap());
        }
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().into()
}
