//! The handlers for `/v1/acl`. Most are generic over policies, roles and tokens.

use std::sync::Arc;

use axum::extract::Path;
use serde::Deserialize;

use super::ServerApi;
use crate::{
    consul_api::acl::{HIDDEN_SECRET, Token},
    model::Partition,
    runtime::{
        error::{Quoted, Result, ensure, error},
        secret::Secret,
    },
    server::{
        control::acl::{Acls, records::AclRecord, table::Indexed},
        node::{
            api::{
                bearer::Bearer,
                blocking::with_index_headers,
                node_tokens::acls_disabled,
                reply::{ErrorResponse, RenderedResponse, Reply, json},
                request::{JsonBody, Params, RawBody},
            },
            auth::rules::{Level, Resource},
        },
    },
};

/// The read-only fields that Go clients send back when they update a record that they have read.
pub(super) const IGNORED_FIELDS: &[&str] = &["Hash", "CreateIndex", "ModifyIndex"];

/// Creates the first management token, with the body's `BootstrapSecret` if there is one.
pub(super) async fn bootstrap(api: ServerApi, body: RawBody) -> Reply {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct BootstrapRequest {
        bootstrap_secret: Option<Secret>,
    }
    let acls = require_acls(&api)?;
    let BootstrapRequest { bootstrap_secret } = body.json_or_empty()?.parse_strict()?;
    let token = acls.bootstrap(bootstrap_secret).await?;
    note_edit(&api, None, Some(&token.record));
    json(&token)
}

/// Returns the token that the request acts with.
pub(super) async fn self_token(api: ServerApi, bearer: Bearer) -> Reply {
    let acls = require_acls(&api)?;
    let token = acls.self_token(api.server.effective_secret(&bearer).as_ref())?;
    // A client that sends no token acts with the default token, but must not learn its secret.
    let token = if bearer.client_secret.is_some() {
        token
    } else {
        token.map(|token| token.with_secret_replaced(Some(HIDDEN_SECRET)))
    };
    Ok(with_index_headers(
        RenderedResponse::json(&token),
        token.modify_index,
    ))
}

/// Lists the records without their secrets. `?policy`, `?role` and `?authmethod` select the records
/// that link to the given ID or name.
pub(crate) async fn list<T: AclRecord>(api: ServerApi, params: Params) -> Reply {
    let acls = require_acls(&api)?;
    let partition = api.partition().clone();
    let linked_ids: Vec<_> = params
        .text("policy")
        .into_iter()
        .chain(params.text("role"))
        .map(String::from)
        .collect();
    let method = params.text("authmethod").map(String::from);
    let changes = acls.watch(None);
    api.blocking_query(&params, async { Ok(changes) }, move |_| {
        let matching = acls
            .list::<T>(&partition)
            .into_iter()
            .filter(|stored| linked_ids.iter().all(|id| stored.record.links_to(id)))
            .filter(|stored| {
                method
                    .as_ref()
                    .is_none_or(|name| stored.record.is_of_method(name))
            });
        RenderedResponse::list(
            matching.map(|stored| stored.map(|record| record.with_secret_replaced(None))),
        )
    })
    .await
}

pub(crate) async fn read<T: AclRecord>(
    api: ServerApi,
    Path(id): Path<String>,
    params: Params,
) -> Reply {
    read_one::<T>(&api, &params, move |acls, partition| {
        acls.read(partition, &id)
    })
    .await
}

pub(super) async fn read_by_name<T: AclRecord>(
    api: ServerApi,
    Path(name): Path<String>,
    params: Params,
) -> Reply {
    read_one::<T>(&api, &params, move |acls, partition| {
        acls.read_by_name(partition, &name)
            .ok_or_else(|| error!(NotFound, "there is no {} {}", T::noun(), Quoted(&name)))
    })
    .await
}

/// Updates the record whose ID is in the path, or creates a record if the path has no ID.
pub(crate) async fn write<T: AclRecord>(
    api: ServerApi,
    id: Option<Path<String>>,
    body: JsonBody,
) -> Reply {
    let acls = require_acls(&api)?;
    let record: T = body.parse_strict_ignoring(IGNORED_FIELDS)?;
    let id = id.as_ref().map(|id| id.as_str());
    json(&write_record(&api, &acls, id, record).await?)
}

/// Creates a copy of the token `id` with a new accessor ID and secret. The body may give the copy
/// another description.
pub(super) async fn clone_token(api: ServerApi, Path(id): Path<String>, body: RawBody) -> Reply {
    let acls = require_acls(&api)?;
    let old = acls.read::<Token>(api.partition(), &id)?.record;
    let new_description = body.json_or_empty()?.parse_lenient::<Token>()?.description;
    let description = if new_description.is_empty() {
        old.description.clone()
    } else {
        new_description
    };
    // Writing a token that has no accessor ID and no secret generates both.
    let clone = Token {
        accessor_id: String::new(),
        secret: None,
        description,
        ..old
    };
    json(&write_record(&api, &acls, None, clone).await?)
}

pub(super) async fn delete<T: AclRecord>(api: ServerApi, Path(id): Path<String>) -> Reply {
    let acls = require_acls(&api)?;
    let old = acls.read::<T>(api.partition(), &id).ok();
    note_edit(&api, old.as_ref().map(|old| &old.record), None);
    acls.delete::<T>(api.partition(), &id).await?;
    json(&true)
}

/// Fails if a body names a partition other than the request's, for which alone the request has been
/// authorised. A body whose partition is `default` counts as naming none.
pub(super) fn check_partition(api: &ServerApi, in_body: &Partition) -> Result<()> {
    ensure!(
        in_body.is_default() || in_body == api.partition(),
        Invalid.at("Partition"),
        "must match the query's ?partition="
    );
    Ok(())
}

/// Stores `record` in the request's partition.
async fn write_record<T: AclRecord>(
    api: &ServerApi,
    acls: &Acls,
    id: Option<&str>,
    record: T,
) -> Result<Indexed<T>> {
    check_partition(api, record.partition())?;
    let old = id.and_then(|id| acls.read::<T>(api.partition(), id).ok());
    // The record's ID and its links are known only once it has been stored.
    api.audit.note(format_args!("write a {}", T::noun()));
    let new = acls.write(api.partition(), id, record).await?;
    note_edit(api, old.as_ref().map(|old| &old.record), Some(&new.record));
    Ok(new)
}

/// Notes the change of a record in the audit log.
pub(super) fn note_edit<T: AclRecord>(api: &ServerApi, old: Option<&T>, new: Option<&T>) {
    if let Some(record) = new.or(old) {
        let name = record.name().unwrap_or(record.id());
        let subject = format!(
            "the {} {name} of the partition {}",
            T::noun(),
            api.partition()
        );
        api.audit.note_edit(subject, old, new);
    }
}

/// Runs a blocking query for the record that `find` returns. A token's secret is hidden unless the
/// client may write ACLs.
async fn read_one<T: AclRecord>(
    api: &ServerApi,
    params: &Params,
    find: impl Fn(&Acls, &Partition) -> Result<Indexed<T>> + Send + Sync + 'static,
) -> Reply {
    let acls = require_acls(api)?;
    let partition = api.partition().clone();
    let changes = acls.watch(None);
    let may_see_secrets = api
        .authorizer
        .allows(Level::Write, Resource::Acl.in_partition(&partition));
    api.blocking_query(params, async { Ok(changes) }, move |_| {
        match find(&acls, &partition) {
            Ok(stored) if may_see_secrets => RenderedResponse::json(&stored),
            Ok(stored) => RenderedResponse::json(
                &stored.map(|record| record.with_secret_replaced(Some(HIDDEN_SECRET))),
            ),
            Err(error) => error.into(),
        }
    })
    .await
}

/// Returns the server's ACLs, or the error response for a server on which ACLs are off.
pub(crate) fn require_acls(api: &ServerApi) -> Result<Arc<Acls>, ErrorResponse> {
    api.server.acls.clone().ok_or_else(acls_disabled)
}
