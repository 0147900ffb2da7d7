//! Sends each request to both servers, and decides whether their responses are equivalent.

use std::collections::{BTreeMap, HashMap};

use regex::{Captures, Regex};
use serde_json::{Value, json};

use crate::{api::Reply, host::Host};

/// Patroni matches on these prefixes in the body of a 500 response, so we must use them too.
const PATRONI_ERROR_PREFIXES: [&str; 2] = ["Invalid Session TTL", "invalid session"];

/// Fields that Consul added after 1.7.3, so only our responses have them.
const NEWER_FIELDS: [&str; 2] = ["Namespace", "Partition"];

const INDEX_FIELDS: [&str; 2] = ["CreateIndex", "ModifyIndex"];

/// Consul and our server, side by side. Callers always use Consul's session IDs and indexes, which
/// this type translates for our server.
pub struct ServerPair {
    hosts: [Host; 2],
    seed: u64,
    pub step: usize,
    history: Vec<String>,
    /// Maps each of Consul's indexes to ours. The mapping must preserve order.
    indexes: BTreeMap<u64, u64>,
    /// Maps each of Consul's session IDs to ours.
    sessions: HashMap<String, String>,
    /// Maps a key and Consul's index to our index, for indexes that a transaction has reported and
    /// no read has confirmed yet.
    unconfirmed_indexes: HashMap<(Value, Value), Value>,
    /// The latest response for each path, and the index that our server gave with it.
    last_reads: HashMap<String, (Value, u64)>,
    session_or_index: Regex,
}

impl ServerPair {
    pub async fn start(seed: u64) -> Self {
        Self {
            hosts: Host::both().await,
            seed,
            step: 0,
            history: Vec::new(),
            indexes: BTreeMap::new(),
            sessions: HashMap::new(),
            unconfirmed_indexes: HashMap::new(),
            last_reads: HashMap::new(),
            session_or_index: Regex::new(r#"[0-9a-f-]{36}|(cas=|"Index":)(\d+)"#).unwrap(),
        }
    }

    pub fn request_count(&self) -> usize {
        self.history.len()
    }

    /// Sends a request to both servers, and returns Consul's status and body. Panics if our
    /// response differs.
    pub async fn request(&mut self, method: &str, path: &str, body: &str) -> (u16, Value) {
        let our_path = self.translate(path);
        let our_body = self.translate(body);
        let (consul, ours) = tokio::join!(
            self.hosts[0].request(method, path, body),
            self.hosts[1].request(method, &our_path, our_body)
        );
        self.history.push(format!(
            "step {}: {method} {path} {body} => {}",
            self.step, consul.status
        ));
        let compared = self
            .compare_responses(path, &consul, &ours)
            .and_then(|response| {
                if consul.headers.contains_key("x-consul-index") {
                    self.check_index_header(path, &response, &ours)?;
                }
                Ok((consul.status, response))
            });
        compared.unwrap_or_else(|difference| {
            let recent = self.history[self.history.len().saturating_sub(20)..].join("\n");
            let [consul, ours] =
                [consul, ours].map(|reply| format!("{} {}", reply.status, parse(&reply)));
            let seed = self.seed;
            let step = self.step;
            panic!(
                "seed {seed}, step {step}: {difference}\n{recent}\nConsul: {consul}\nours:   {ours}"
            )
        })
    }

    /// Replaces Consul's session IDs and indexes in `text` with ours.
    fn translate(&self, text: &str) -> String {
        let ours = |found: &Captures| match found.get(2) {
            Some(index) => {
                let index = index.as_str().parse().unwrap();
                format!(
                    "{}{}",
                    &found[1],
                    self.indexes.get(&index).unwrap_or(&index)
                )
            }
            None => self
                .sessions
                .get(&found[0])
                .map_or(&found[0], |id| id)
                .into(),
        };
        self.session_or_index.replace_all(text, ours).into()
    }

    /// Returns Consul's normalized body if the two responses are equivalent, or else a description
    /// of the difference.
    fn compare_responses(
        &mut self,
        path: &str,
        consul: &Reply,
        ours: &Reply,
    ) -> Result<Value, String> {
        if let Some(text) = PATRONI_ERROR_PREFIXES
            .iter()
            .find(|text| consul.text.starts_with(**text))
        {
            require(
                ours.status == 500 && ours.text.starts_with(text),
                "Patroni would not understand",
            )?;
        }
        // This version of Consul returns 500 for many client errors, where we return 4xx.
        let is_client_error = consul.status == 500 && (400..500).contains(&ours.status);
        require(
            consul.status == ours.status || is_client_error,
            "the statuses differ",
        )?;
        if !matches!(consul.status, 200 | 409) {
            require(
                consul.text.is_empty() == ours.text.is_empty(),
                "only one says what is wrong",
            )?;
            return Ok(Value::Null);
        }

        let [mut consul, mut ours] = [consul, ours].map(parse);
        if path == "session/create" {
            let [consul, ours] =
                [&consul, &ours].map(|created| created["ID"].as_str().unwrap().into());
            self.sessions.insert(consul, ours);
        }
        if path == "txn" {
            normalize_transactions(&mut consul, &mut ours);
            self.defer_index_checks(&mut consul, &mut ours);
        }
        for response in [&mut consul, &mut ours] {
            normalize(path, response);
        }
        self.compare_values("", &consul, &ours)?;
        Ok(consul)
    }

    /// Moves the indexes out of both transaction results and into `unconfirmed_indexes`.
    ///
    /// If a write changes nothing, or is undone by the same transaction, Consul reports an index
    /// that the key never has. So these indexes are only compared once a read returns them.
    fn defer_index_checks(&mut self, consul: &mut Value, ours: &mut Value) {
        let [consul, ours] =
            [consul, ours].map(|response| response["Results"].as_array_mut().into_iter().flatten());
        for (consul, ours) in consul
            .zip(ours)
            .map(|(consul, ours)| (&mut consul["KV"], &mut ours["KV"]))
        {
            for field in INDEX_FIELDS {
                self.unconfirmed_indexes.insert(
                    (consul["Key"].clone(), consul[field].take()),
                    ours[field].take(),
                );
            }
        }
    }

    /// Compares two JSON values recursively. `pointer` is their position in the response, as a JSON
    /// pointer.
    fn compare_values(
        &mut self,
        pointer: &str,
        consul: &Value,
        ours: &Value,
    ) -> Result<(), String> {
        let equal = match (consul, ours) {
            (Value::Object(consul), Value::Object(ours)) => {
                for name in ours.keys().filter(|name| !consul.contains_key(*name)) {
                    require(
                        NEWER_FIELDS.contains(&&**name),
                        &format!("only we have {pointer}/{name}"),
                    )?;
                }
                for (name, value) in consul {
                    let ours = ours.get(name).ok_or(format!("we lack {pointer}/{name}"))?;
                    if let Some(key) = consul
                        .get("Key")
                        .filter(|_| INDEX_FIELDS.contains(&&**name))
                        && let Some(reported) = self
                            .unconfirmed_indexes
                            .remove(&(key.clone(), value.clone()))
                    {
                        require(
                            reported == *ours,
                            &format!("our transaction gave {reported} for {pointer}/{name}"),
                        )?;
                    }
                    self.compare_values(&format!("{pointer}/{name}"), value, ours)?;
                }
                true
            }
            (Value::Array(consul), Value::Array(ours)) if consul.len() == ours.len() => {
                for (position, (consul, ours)) in consul.iter().zip(ours).enumerate() {
                    self.compare_values(&format!("{pointer}/{position}"), consul, ours)?;
                }
                true
            }
            (Value::Number(consul), Value::Number(ours))
                if INDEX_FIELDS.iter().any(|name| pointer.ends_with(name)) =>
            {
                self.indexes_correspond(consul.as_u64().unwrap(), ours.as_u64().unwrap())
            }
            (Value::String(_), Value::String(ours)) if pointer.ends_with("/What") => {
                !ours.is_empty()
            }
            (Value::String(consul), Value::String(ours)) => {
                self.sessions.get(consul).unwrap_or(consul) == ours
            }
            _ => consul == ours,
        };
        require(
            equal,
            &format!("at {pointer:?} Consul has {consul} and we have {ours}"),
        )
    }

    /// Records that the two indexes correspond. Returns whether that agrees with every pair seen so
    /// far, in both value and order.
    fn indexes_correspond(&mut self, consul: u64, ours: u64) -> bool {
        *self.indexes.entry(consul).or_insert(ours) == ours
            && (consul == 0) == (ours == 0)
            && self
                .indexes
                .range(..consul)
                .next_back()
                .is_none_or(|(_, before)| *before < ours)
            && self
                .indexes
                .range(consul + 1..)
                .next()
                .is_none_or(|(_, after)| *after > ours)
    }

    /// Checks our `X-Consul-Index` header. Consul's header often advances when anything in the
    /// table changes, so the two are not compared. Instead, ours must meet the needs of a blocking
    /// query: it never decreases, and it increases whenever the response changes.
    fn check_index_header(
        &mut self,
        path: &str,
        response: &Value,
        ours: &Reply,
    ) -> Result<(), String> {
        require(
            ours.headers.contains_key("x-consul-index") && ours.index() > 0,
            "we give no index",
        )?;
        let index = ours.index();
        if path.starts_with("kv/") && !path.contains('?') && ours.status == 200 {
            require(
                ours.json()[0]["ModifyIndex"] == index,
                "our index is not the key's",
            )?;
        }
        match self
            .last_reads
            .insert(path.into(), (response.clone(), index))
        {
            Some((earlier, before)) => require(
                index > before || index == before && earlier == *response,
                &format!("our index went from {before} to {index} since the answer {earlier}"),
            ),
            None => Ok(()),
        }
    }
}

fn require(condition: bool, message: &str) -> Result<(), String> {
    if condition {
        Ok(())
    } else {
        Err(message.into())
    }
}

fn parse(reply: &Reply) -> Value {
    serde_json::from_str(&reply.text).unwrap_or_else(|_| json!(reply.text))
}

/// Removes the server's own node and service, and sorts the lists that Consul returns in no fixed
/// order.
fn normalize(path: &str, response: &mut Value) {
    match response {
        Value::Array(sessions) if path.starts_with("session/") => {
            sessions.sort_by_key(|session| session["CreateIndex"].as_u64());
        }
        Value::Array(instances) if path.ends_with("&passing") => {
            instances.sort_by_key(|instance| {
                format!("{} {}", instance["Node"]["Node"], instance["Service"]["ID"])
            });
        }
        Value::Array(items) => items.retain(|item| item["Node"] != "agent"),
        Value::Object(services) if path.starts_with("catalog/services") => {
            services.remove("consul");
            for tags in services.values_mut().filter_map(Value::as_array_mut) {
                tags.sort_by_key(Value::to_string);
            }
        }
        _ => {}
    }
    if path.starts_with("catalog/") || path.starts_with("health/") {
        normalize_records(response);
    }
}

fn normalize_transactions(consul: &mut Value, ours: &mut Value) {
    // For a transaction that writes nothing, Consul repeats its response headers in the body.
    for field in ["ConsistencyLevel", "Index", "KnownLeader", "LastContact"] {
        consul.as_object_mut().unwrap().remove(field);
    }
    // Once Consul finds a lock delay, it reports no other kind of error.
    let is_delay = |error: &Value| {
        error["What"]
            .as_str()
            .is_some_and(|what| what.ends_with("lock delay"))
    };
    if is_delay(&consul["Errors"][0])
        && let Some(errors) = ours["Errors"].as_array_mut()
    {
        errors.retain(is_delay);
    }
}

/// Removes two known differences from catalog records. Our records have no indexes of their own,
/// and an empty object may be `{}`, `null` or absent.
fn normalize_records(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(normalize_records),
        Value::Object(fields) => fields.retain(|name, value| {
            normalize_records(value);
            !INDEX_FIELDS.contains(&&**name) && !value.is_null() && *value != json!({})
        }),
        _ => {}
    }
}
