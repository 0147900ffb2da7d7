//! `/v1/acl`.

use std::sync::Arc;

use axum::extract::Path;
use http::StatusCode;
use serde::{Deserialize, Serialize};

use super::{
    Api, Failure,
    bearer::Bearer,
    blocking::indexed,
    reply::{Answer, Reply, json},
    request::{Content, Params, Payload},
};
use crate::{
    base::{
        error::{Quoted, Result, ensure, error},
        secret::Secret,
    },
    model::Partition,
    remote::acl::{Token, records::HIDDEN},
    server::acl::{Acls, Indexed, Level, Managed, Resource},
};

/// What Go clients send back with a record that they have read.
const ECHOED: &[&str] = &["Hash", "CreateIndex", "ModifyIndex"];

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Item<T> {
    #[serde(flatten)]
    record: T,
    create_index: u64,
    modify_index: u64,
}

pub(super) async fn bootstrap(api: Api, content: Content) -> Reply {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Wanted {
        bootstrap_secret: Option<Secret>,
    }
    let acls = enabled(&api)?;
    let Wanted { bootstrap_secret } = content.json_or_nothing()?.strict()?;
    json(&item(acls.bootstrap(bootstrap_secret).await?))
}

pub(super) async fn own_token(api: Api, bearer: Bearer) -> Reply {
    let acls = enabled(&api)?;
    let own = acls.own_token(bearer.secret(&api).as_ref())?;
    // Whoever shows no token acts with the default one, but is not to carry it away.
    let own = if bearer.shown.is_some() { own } else { (own.0.concealed(Some(HIDDEN)), own.1) };
    let index = own.1[1];
    Ok(indexed(Answer::json(&item(own)), index))
}

pub(super) async fn list<T: Managed>(api: Api, params: Params) -> Reply {
    let (acls, partition) = (enabled(&api)?, api.partition().clone());
    let wanted =
        Vec::from_iter(params.text("policy").into_iter().chain(params.text("role")).map(String::from));
    let changes = acls.watch();
    api.block(&params, async { Ok(changes) }, move |_| {
        let all =
            acls.list::<T>(&partition).into_iter().filter(|(it, _)| wanted.iter().all(|id| it.links(id)));
        Answer::list(all.map(|(record, indexes)| item((record.concealed(None), indexes))))
    })
    .await
}

pub(super) async fn read<T: Managed>(api: Api, Path(id): Path<String>, params: Params) -> Reply {
    one::<T>(&api, &params, move |acls, partition| acls.read(partition, &id)).await
}

pub(super) async fn read_named<T: Managed>(api: Api, Path(name): Path<String>, params: Params) -> Reply {
    one::<T>(&api, &params, move |acls, partition| {
        acls.read_named(partition, &name)
            .ok_or_else(|| error!(NotFound, "there is no {} {}", T::NOUN.0, Quoted(&name)))
    })
    .await
}

pub(super) async fn write<T: Managed>(api: Api, id: Option<Path<String>>, body: Payload) -> Reply {
    let (acls, given): (_, T) = (enabled(&api)?, body.strict_but(ECHOED)?);
    json(&item(store(&api, &acls, id.as_ref().map(|id| id.as_str()), given).await?))
}

pub(super) async fn clone_token(api: Api, Path(id): Path<String>, content: Content) -> Reply {
    let acls = enabled(&api)?;
    let (old, _) = acls.read::<Token>(api.partition(), &id)?;
    let given = content.json_or_nothing()?.lenient::<Token>()?.description;
    let description = if given.is_empty() { old.description.clone() } else { given };
    json(&item(
        store(&api, &acls, None, Token { accessor_id: String::new(), secret: None, description, ..old })
            .await?,
    ))
}

pub(super) async fn delete<T: Managed>(api: Api, Path(id): Path<String>) -> Reply {
    enabled(&api)?.delete::<T>(api.partition(), &id).await?;
    json(&true)
}

/// The rule has looked at the query's partition, so the body may name no other.
async fn store<T: Managed>(api: &Api, acls: &Acls, id: Option<&str>, given: T) -> Result<Indexed<T>> {
    let here = given.partition().is_default() || given.partition() == api.partition();
    ensure!(here, Invalid.at("Partition"), "must be given as ?partition= too");
    acls.write(api.partition(), id, given).await
}

async fn one<T: Managed>(
    api: &Api,
    params: &Params,
    find: impl Fn(&Acls, &Partition) -> Result<Indexed<T>> + Send + Sync + 'static,
) -> Reply {
    let (acls, partition) = (enabled(api)?, api.partition().clone());
    let (changes, sees_secrets) =
        (acls.watch(), api.rights.allow(Level::Write, Resource::Acl.of(&partition)));
    api.block(params, async { Ok(changes) }, move |_| match find(&acls, &partition) {
        Ok(found) if sees_secrets => Answer::json(&item(found)),
        Ok((record, indexes)) => Answer::json(&item((record.concealed(Some(HIDDEN)), indexes))),
        Err(error) => error.into(),
    })
    .await
}

fn item<T>((record, [create_index, modify_index]): Indexed<T>) -> Item<T> {
    Item { record, create_index, modify_index }
}

pub(super) fn enabled(api: &Api) -> Result<Arc<Acls>, Failure> {
    api.server()?.acls.clone().ok_or_else(disabled)
}

pub(super) fn disabled() -> Failure {
    Failure(Answer::new(StatusCode::UNAUTHORIZED, "ACL support disabled; start the server with --acl"))
}
