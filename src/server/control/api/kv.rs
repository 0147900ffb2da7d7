//! The handlers for `/v1/kv` and `/v1/txn`.

use axum::{extract::Path, response::IntoResponse};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{
    StatusCode,
    header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::ServerApi;
use crate::{
    model::{
        Namespace, Partition,
        config::{Opaque, is_set},
    },
    runtime::error::{ErrorKind, Result, ensure, error, try_map_items},
    server::{
        control::kv::{
            KvOperation, Verb,
            table::{KvRecord, KvScope},
            validate_key,
        },
        node::{
            api::{
                Api,
                index::IndexSource,
                reply::{
                    ErrorResponse, RenderedResponse, Reply, ResponseVersion, json, json_with_status,
                },
                request::{JsonBody, Params, RawBody},
            },
            auth::{
                authorizer::AclObject,
                rules::{
                    Level,
                    Level::{Read, Write},
                    Resource,
                },
            },
        },
    },
};

/// A key and its value in a response. The value is in base64.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct KvItem<'a> {
    lock_index: u64,
    key: &'a str,
    flags: u64,
    value: Option<String>,
    #[serde(skip_serializing_if = "str::is_empty")]
    session: &'a str,
    create_index: u64,
    modify_index: u64,
}

/// One item in the body of `/v1/txn`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TxnOperation {
    #[serde(rename = "KV")]
    kv: Option<TxnKvOperation>,
    /// A catalog operation. These are not supported, and are parsed only so that they can be
    /// refused.
    #[serde(default, alias = "Service", alias = "Check")]
    node: Opaque,
}

/// The `KV` field of a [`TxnOperation`]. The value is in base64.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TxnKvOperation {
    verb: Verb,
    #[serde(default)]
    key: String,
    #[serde(default)]
    value: String,
    #[serde(default)]
    flags: u64,
    #[serde(default)]
    index: u64,
    #[serde(default)]
    session: String,
    namespace: Option<Namespace>,
    partition: Option<Partition>,
}

/// Returns one key, or with `?recurse` or `?keys` lists the keys under a prefix.
pub(crate) async fn read(mut api: ServerApi, key: Option<Path<String>>, params: Params) -> Reply {
    // Clients compare the index of this response with the indexes of keys.
    api.api.index_source = IndexSource::Store;
    let key = key.map(|key| key.0).unwrap_or_default();
    let scope = params.kv_scope()?;
    let is_listing = params.has("recurse") || params.has("keys");
    validate_key(&key, is_listing)?;
    if is_listing {
        list(&api, scope, key, &params).await
    } else {
        read_one(&api, scope, key, &params).await
    }
}

/// Runs a blocking query for one key. With `?raw`, the response is the bare value.
async fn read_one(api: &ServerApi, scope: KvScope, key: String, params: &Params) -> Reply {
    let table = api.server.kv.table.clone();
    let raw = params.has("raw");
    let name = key.clone();
    // The watch yields the entry, or the table's change counter if the key does not exist.
    let open = async {
        Ok(table
            .watch_entry(&scope, &key)
            .map(move |version| table.entry(&scope, &key).ok_or(*version)))
    };
    let render = move |lookup: &Result<KvRecord, u64>| match lookup {
        Ok(entry) if raw => RenderedResponse {
            version: ResponseVersion::Index(entry.modify_index),
            ..RenderedResponse::new(StatusCode::OK, entry.value.clone())
        },
        Ok(entry) => RenderedResponse {
            version: ResponseVersion::Index(entry.modify_index),
            ..RenderedResponse::list([KvItem::new(&name, entry)])
        },
        // A missing key has no modify index, so use the change counter as the response's version.
        // A key that was created and deleted since the last query then counts as a change, which
        // matters because the client may have seen the key in a listing.
        Err(version) => RenderedResponse {
            version: ResponseVersion::ChangeCounter(*version),
            ..not_found()
        },
    };
    let response = api.blocking_query(params, open, render).await?;
    let raw_headers = [
        (CONTENT_TYPE, "text/plain"),
        (CONTENT_SECURITY_POLICY, "sandbox"),
    ];
    Ok((raw.then_some(raw_headers), response).into_response())
}

/// Runs a blocking query for the entries under `prefix`. With `?keys`, returns only the keys, each
/// cut off after the first `?separator` that follows the prefix.
async fn list(api: &ServerApi, scope: KvScope, prefix: String, params: &Params) -> Reply {
    let table = api.server.kv.table.clone();
    let authorizer = api.authorizer.clone();
    let only_keys = params.has("keys");
    let separator = params.text("separator").map(String::from);
    let changes = table.watch_entries(&scope, &prefix);
    let render = move |_: &u64| {
        let mut entries = table.entries(&scope, &prefix);
        entries.retain(|(key, _)| authorizer.allows(Level::Read, key_resource(&scope).named(key)));
        if entries.is_empty() && !(only_keys && prefix.is_empty()) {
            return not_found();
        }
        if !only_keys {
            return RenderedResponse::list(
                entries.iter().map(|(key, entry)| KvItem::new(key, entry)),
            );
        }
        let end_of_separator = |key: &str| {
            separator.as_ref().and_then(|separator| {
                Some(prefix.len() + key[prefix.len()..].find(separator)? + separator.len())
            })
        };
        let mut keys: Vec<_> = entries
            .iter()
            .map(|(key, _)| &key[..end_of_separator(key).unwrap_or(key.len())])
            .collect();
        keys.dedup();
        RenderedResponse::json(&keys)
    };
    api.blocking_query(params, async { Ok(changes) }, render)
        .await
}

/// Sets a key. `?cas` makes the write conditional, and `?acquire` or `?release` also locks or
/// unlocks the key.
pub(crate) async fn write(
    api: ServerApi,
    key: Option<Path<String>>,
    params: Params,
    RawBody(value): RawBody,
) -> Reply {
    let choices = [
        ("cas", Verb::Cas),
        ("acquire", Verb::Lock),
        ("release", Verb::Unlock),
    ];
    let verb = verb_from_params(&params, &choices)?.unwrap_or(Verb::Set);
    let session = params
        .text("acquire")
        .or(params.text("release"))
        .unwrap_or_default()
        .into();
    let flags = params.number("flags")?.unwrap_or(0);
    apply_single(
        &api,
        &params,
        KvOperation {
            value,
            flags,
            session,
            ..base_operation(verb, key, &params)?
        },
    )
    .await
}

/// Deletes a key, or with `?recurse` every key under a prefix. `?cas` makes the deletion of a key
/// conditional.
pub(super) async fn delete(api: ServerApi, key: Option<Path<String>>, params: Params) -> Reply {
    let verb = verb_from_params(
        &params,
        &[("cas", Verb::DeleteCas), ("recurse", Verb::DeleteTree)],
    )?;
    apply_single(
        &api,
        &params,
        base_operation(verb.unwrap_or(Verb::Delete), key, &params)?,
    )
    .await
}

/// Runs a transaction. If any operation fails, responds with 409 and the error of each failed
/// operation.
pub(super) async fn transact(api: ServerApi, params: Params, body: JsonBody) -> Reply {
    let scope = params.kv_scope()?;
    let operations = try_map_items("", body.parse_lenient::<Vec<TxnOperation>>()?, |item| {
        item.into_operation(&scope)
    })?;
    let is_visible = |key: &str| {
        api.authorizer
            .allows(Level::Read, key_resource(&scope).named(key))
    };
    let authorize = |operation: &KvOperation| authorize_operation(&api, &scope, operation);
    let outcome = api
        .server
        .kv
        .transact(&scope, &operations, authorize, is_visible)
        .await?;
    match outcome {
        Ok(entries) => {
            let results: Vec<_> = entries
                .iter()
                .map(|(key, entry)| json!({"KV": KvItem::new(key, entry)}))
                .collect();
            json(&json!({"Results": results, "Errors": null}))
        }
        Err(failures) => {
            let errors = failures
                .iter()
                .map(|(position, error)| json!({"OpIndex": position, "What": error.to_string()}));
            json_with_status(
                StatusCode::CONFLICT,
                &json!({"Results": null, "Errors": errors.collect::<Vec<_>>()}),
            )
        }
    }
}

/// Applies one operation, which the route's rule has already authorised. Responds with `false` if
/// the operation's condition does not hold.
async fn apply_single(api: &ServerApi, params: &Params, operation: KvOperation) -> Reply {
    // The first closure is the ACL check, which has nothing left to refuse. The second omits every
    // key from the results, because only the failures are used here.
    let failures = api
        .server
        .kv
        .transact(&params.kv_scope()?, &[operation], |_| Ok(()), |_| false)
        .await?
        .err();
    let first_failure = failures.into_iter().flatten().next();
    match first_failure.map(|(_, error)| error) {
        None => json(&true),
        Some(error) if error.kind() == ErrorKind::Conflict => json(&false),
        // Patroni, a PostgreSQL cluster manager that uses Consul's API, recognises a lost session
        // by this status and by the start of the message.
        Some(error) if error.kind() == ErrorKind::NotFound => Err(ErrorResponse(
            RenderedResponse::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        )),
        Some(error) => Err(error.into()),
    }
}

/// Returns the verb whose query parameter is present, if any. Fails if more than one is present.
fn verb_from_params(params: &Params, choices: &[(&str, Verb)]) -> Result<Option<Verb>> {
    let mut present_choices = choices.iter().filter(|(name, _)| params.has(name));
    match (present_choices.next(), present_choices.next()) {
        (Some((first, _)), Some((second, _))) => Err(error!(
            Invalid,
            "{first} and {second} cannot be used together"
        )),
        (only, _) => Ok(only.map(|(_, verb)| *verb)),
    }
}

/// Builds an operation with the request's key and `?cas` index, and no value, flags or session.
fn base_operation(verb: Verb, key: Option<Path<String>>, params: &Params) -> Result<KvOperation> {
    let key = key.map(|key| key.0).unwrap_or_default();
    let index = params.number("cas")?.unwrap_or(0);
    Ok(KvOperation {
        verb,
        key,
        index,
        value: Default::default(),
        flags: 0,
        session: String::new(),
    })
}

fn not_found() -> RenderedResponse {
    RenderedResponse::new(StatusCode::NOT_FOUND, "")
}

impl TxnOperation {
    /// Converts this item to a key-value operation. Fails if the item is a catalog operation, or is
    /// not in `scope`.
    fn into_operation(self, scope: &KvScope) -> Result<KvOperation> {
        ensure!(
            !is_set(&self.node),
            Unsupported,
            "a transaction can change keys only, and not the catalog"
        );
        let TxnKvOperation {
            verb,
            key,
            value,
            flags,
            index,
            session,
            namespace,
            partition,
        } = self
            .kv
            .ok_or_else(|| error!(Invalid, "is required").at("KV"))?;
        let is_same_scope = namespace.is_none_or(|namespace| namespace == scope.namespace)
            && partition.is_none_or(|partition| partition == scope.partition);
        ensure!(
            is_same_scope,
            Invalid.at("KV"),
            "must be in the namespace and partition of the query"
        );
        let value = BASE64_STANDARD
            .decode(value)
            .map_err(|_| error!(Invalid, "is not base64").at("KV.Value"))?;
        Ok(KvOperation {
            verb,
            key,
            value: value.into(),
            flags,
            index,
            session,
        })
    }
}

impl<'a> KvItem<'a> {
    fn new(key: &'a str, entry: &'a KvRecord) -> Self {
        let KvRecord {
            lock_index,
            flags,
            create_index,
            modify_index,
            ..
        } = *entry;
        let value = (!entry.value.is_empty()).then(|| BASE64_STANDARD.encode(&entry.value));
        Self {
            lock_index,
            key,
            flags,
            value,
            session: &entry.session,
            create_index,
            modify_index,
        }
    }
}

impl Params {
    /// Returns the partition and namespace that the request addresses.
    pub(super) fn kv_scope(&self) -> Result<KvScope> {
        Ok(KvScope {
            partition: self.partition.clone(),
            namespace: self.namespace()?,
        })
    }
}

/// Checks that the token may perform one operation of a transaction. A refusal is reported as the
/// failure of that operation, not of the request.
pub(super) fn authorize_operation(
    api: &Api,
    scope: &KvScope,
    KvOperation { verb, key, .. }: &KvOperation,
) -> Result<()> {
    match verb {
        Verb::GetTree => api.authorizer.require_any(Read, key_resource(scope)),
        Verb::Get | Verb::GetOrEmpty | Verb::CheckIndex | Verb::CheckSession => {
            api.authorizer.require(Read, key_resource(scope).named(key))
        }
        Verb::DeleteTree => api
            .authorizer
            .require(Write, key_resource(scope).named(key))
            .and(
                api.authorizer
                    .require(Write, key_resource(scope).with_prefix(key)),
            ),
        _ => api
            .authorizer
            .require(Write, key_resource(scope).named(key)),
    }
}

/// Returns the ACL resource that stands for all keys in `scope`.
pub(crate) fn key_resource(scope: &KvScope) -> AclObject<'_> {
    Resource::Key
        .in_partition(&scope.partition)
        .in_namespace(scope.namespace.as_str())
}
