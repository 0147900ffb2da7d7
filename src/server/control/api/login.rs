//! The handlers for auth methods, for logging in and for logging out.

use axum::extract::Path;

use super::{
    ServerApi,
    acl::{IGNORED_FIELDS, check_partition, note_edit, require_acls},
};
use crate::{
    consul_api::{
        acl::HIDDEN_SECRET,
        login::{AuthMethod, BindingRule, LoginRequest},
    },
    model::document::same_key,
    runtime::error::{ErrorKind, error},
    server::node::{
        api::{
            bearer::Bearer,
            reply::{RenderedResponse, Reply, json},
            request::{JsonBody, Params},
        },
        auth::rules::{Level, Resource},
    },
};

pub(super) async fn log_in(api: ServerApi, body: JsonBody) -> Reply {
    let acls = require_acls(&api)?;
    let request: LoginRequest = body.parse_lenient()?;
    let token = acls.log_in(api.partition(), &request).await?;
    note_edit(&api, None, Some(&token.record));
    json(&token)
}

/// Deletes the token that the client has sent. That is never the node's default token.
pub(super) async fn log_out(api: ServerApi, bearer: Bearer) -> Reply {
    let acls = require_acls(&api)?;
    let no_token = || {
        error!(
            Denied,
            "Permission denied: the request has no token to log out"
        )
    };
    let token = acls
        .log_out(&bearer.client_secret.ok_or_else(no_token)?)
        .await?;
    note_edit(&api, Some(&token), None);
    json(&true)
}

/// Lists the auth methods without their `Config`.
pub(super) async fn list_methods(api: ServerApi, params: Params) -> Reply {
    let acls = require_acls(&api)?;
    let partition = api.partition().clone();
    let changes = acls.watch(None);
    api.blocking_query(&params, async { Ok(changes) }, move |_| {
        let mut methods = acls.auth_methods(&partition);
        for method in &mut methods {
            method.record.config.take();
        }
        RenderedResponse::list(methods)
    })
    .await
}

/// Returns one auth method. Its credential for Kubernetes is hidden unless the client may write ACLs.
pub(super) async fn read_method(api: ServerApi, Path(name): Path<String>) -> Reply {
    let mut method = require_acls(&api)?.auth_method(api.partition(), &name)?;
    if !api
        .authorizer
        .allows(Level::Write, Resource::Acl.in_partition(api.partition()))
    {
        let settings = method.record.config.as_object_mut().into_iter().flatten();
        for (_, value) in settings.filter(|(key, _)| same_key(key, "ServiceAccountJWT")) {
            *value = HIDDEN_SECRET.into();
        }
    }
    json(&method)
}

/// Updates the auth method whose name is in the path, or creates one if the path has no name.
pub(super) async fn write_method(
    api: ServerApi,
    name: Option<Path<String>>,
    body: JsonBody,
) -> Reply {
    let acls = require_acls(&api)?;
    let mut method: AuthMethod = body.parse_strict_ignoring(IGNORED_FIELDS)?;
    check_partition(&api, &method.partition)?;
    let old = name
        .map(|Path(name)| acls.auth_method(api.partition(), &name))
        .transpose()?;
    let old = old.map(|old| old.record);
    if let Some(old) = &old {
        if !method.name.is_empty() && !method.name.eq_ignore_ascii_case(&old.name) {
            let error = error!(Invalid, "differs from the name in the URL");
            return Err(error.at("Name").into());
        }
        method.name.clone_from(&old.name);
    }
    api.audit.note("write an auth-method");
    let new = acls
        .write_auth_method(api.partition(), method, old.is_some())
        .await?;
    api.audit
        .note_edit(subject(&new.record), old.as_ref(), Some(&new.record));
    json(&new)
}

pub(super) async fn delete_method(api: ServerApi, Path(name): Path<String>) -> Reply {
    let acls = require_acls(&api)?;
    if let Ok(old) = acls.auth_method(api.partition(), &name) {
        api.audit
            .note_edit(subject(&old.record), Some(&old.record), None);
    }
    acls.delete_auth_method(api.partition(), &name).await?;
    json(&true)
}

/// Returns one binding rule. Unlike for the other records, Consul's clients expect a 404 if there is
/// none.
pub(super) async fn read_rule(api: ServerApi, Path(id): Path<String>) -> Reply {
    let rule = require_acls(&api)?.read::<BindingRule>(api.partition(), &id);
    json(&rule.map_err(|error| error.with_kind(ErrorKind::NotFound))?)
}

fn subject(method: &AuthMethod) -> String {
    format!(
        "the auth-method {} of the partition {}",
        method.name, method.partition
    )
}
