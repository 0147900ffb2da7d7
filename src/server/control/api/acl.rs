//! `/v1/acl`.

use std::sync::Arc;

use axum::extract::Path;
use serde::{Deserialize, Serialize};

use super::ServerApi;
use crate::{
    consul_api::acl::{HIDDEN, Token},
    model::Partition,
    runtime::{
        error::{Quoted, Result, ensure, error},
        secret::Secret,
    },
    server::{
        control::acl::{Acls, managed::Managed, table::Indexed},
        node::{
            api::{
                bearer::Bearer,
                blocking::indexed,
                node_tokens::disabled,
                reply::{ErrorResponse, RenderedResponse, Reply, json},
                request::{JsonBody, Params, RawBody},
            },
            auth::rules::{Level, Resource},
        },
    },
};

/// What Go clients send back with a record that they have read.
const ECHOED: &[&str] = &["Hash", "CreateIndex", "ModifyIndex"];

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct AclItem<T> {
    #[serde(flatten)]
    record: T,
    create_index: u64,
    modify_index: u64,
}

pub(super) async fn bootstrap(api: ServerApi, content: RawBody) -> Reply {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Wanted {
        bootstrap_secret: Option<Secret>,
    }
    let acls = enabled(&api)?;
    let Wanted { bootstrap_secret } = content.json_or_nothing()?.strict()?;
    json(&item(acls.bootstrap(bootstrap_secret).await?))
}

pub(super) async fn own_token(api: ServerApi, bearer: Bearer) -> Reply {
    let acls = enabled(&api)?;
    let own = acls.own_token(api.server.secret_of(&bearer).as_ref())?;
    // Whoever shows no token acts with the default one, but is not to carry it away.
    let own = if bearer.shown.is_some() {
        own
    } else {
        (own.0.concealed(Some(HIDDEN)), own.1)
    };
    let index = own.1[1];
    Ok(indexed(RenderedResponse::json(&item(own)), index))
}

pub(crate) async fn list<T: Managed>(api: ServerApi, params: Params) -> Reply {
    let (acls, partition) = (enabled(&api)?, api.partition().clone());
    let wanted = Vec::from_iter(
        params
            .text("policy")
            .into_iter()
            .chain(params.text("role"))
            .map(String::from),
    );
    let changes = acls.watch();
    api.block(&params, async { Ok(changes) }, move |_| {
        let all = acls
            .list::<T>(&partition)
            .into_iter()
            .filter(|(it, _)| wanted.iter().all(|id| it.links(id)));
        RenderedResponse::list(all.map(|(record, indexes)| item((record.concealed(None), indexes))))
    })
    .await
}

pub(crate) async fn read<T: Managed>(
    api: ServerApi,
    Path(id): Path<String>,
    params: Params,
) -> Reply {
    one::<T>(&api, &params, move |acls, partition| {
        acls.read(partition, &id)
    })
    .await
}

pub(super) async fn read_named<T: Managed>(
    api: ServerApi,
    Path(name): Path<String>,
    params: Params,
) -> Reply {
    one::<T>(&api, &params, move |acls, partition| {
        acls.read_named(partition, &name)
            .ok_or_else(|| error!(NotFound, "there is no {} {}", T::NOUN.0, Quoted(&name)))
    })
    .await
}

pub(crate) async fn write<T: Managed>(
    api: ServerApi,
    id: Option<Path<String>>,
    body: JsonBody,
) -> Reply {
    let (acls, given): (_, T) = (enabled(&api)?, body.strict_but(ECHOED)?);
    json(&item(
        store(&api, &acls, id.as_ref().map(|id| id.as_str()), given).await?,
    ))
}

pub(super) async fn clone_token(api: ServerApi, Path(id): Path<String>, content: RawBody) -> Reply {
    let acls = enabled(&api)?;
    let (old, _) = acls.read::<Token>(api.partition(), &id)?;
    let given = content.json_or_nothing()?.lenient::<Token>()?.description;
    let description = if given.is_empty() {
        old.description.clone()
    } else {
        given
    };
    json(&item(
        store(
            &api,
            &acls,
            None,
            Token {
                accessor_id: String::new(),
                secret: None,
                description,
                ..old
            },
        )
        .await?,
    ))
}

pub(super) async fn delete<T: Managed>(api: ServerApi, Path(id): Path<String>) -> Reply {
    enabled(&api)?.delete::<T>(api.partition(), &id).await?;
    json(&true)
}

/// The rule has looked at the query's partition, so the body may name no other.
async fn store<T: Managed>(
    api: &ServerApi,
    acls: &Acls,
    id: Option<&str>,
    given: T,
) -> Result<Indexed<T>> {
    let here = given.partition().is_default() || given.partition() == api.partition();
    ensure!(
        here,
        Invalid.at("Partition"),
        "must be given as ?partition= too"
    );
    acls.write(api.partition(), id, given).await
}

async fn one<T: Managed>(
    api: &ServerApi,
    params: &Params,
    find: impl Fn(&Acls, &Partition) -> Result<Indexed<T>> + Send + Sync + 'static,
) -> Reply {
    let (acls, partition) = (enabled(api)?, api.partition().clone());
    let (changes, sees_secrets) = (
        acls.watch(),
        api.rights.allow(Level::Write, Resource::Acl.of(&partition)),
    );
    api.block(params, async { Ok(changes) }, move |_| {
        match find(&acls, &partition) {
            Ok(found) if sees_secrets => RenderedResponse::json(&item(found)),
            Ok((record, indexes)) => {
                RenderedResponse::json(&item((record.concealed(Some(HIDDEN)), indexes)))
            }
            Err(error) => error.into(),
        }
    })
    .await
}

fn item<T>((record, [create_index, modify_index]): Indexed<T>) -> AclItem<T> {
    AclItem {
        record,
        create_index,
        modify_index,
    }
}

pub(crate) fn enabled(api: &ServerApi) -> Result<Arc<Acls>, ErrorResponse> {
    api.server.acls.clone().ok_or_else(disabled)
}
