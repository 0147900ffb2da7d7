//! The middleware that authorizes every API request.
//!
//! Handlers get their [`Api`], parameters and body only from the extractors in this file. Those
//! fail unless [`authorize`] has run, so a route cannot be served without its access check.

use axum::{
    extract::{FromRequestParts, RawPathParams, Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::{StatusCode, request::Parts};

use super::{
    Api,
    audit::AuditRecord,
    bearer::Bearer,
    body::Upload,
    other_users,
    reply::{ErrorResponse, Reply, mark_stale, retryable_error},
    request::{JsonBody, Params, RawBody},
    rules::{RouteRule, RuleInput},
};
use crate::{
    runtime::error::{Result, error},
    server::node::{
        auth::authorizer::Authorizer, connection_limiter::ConnectionSlot, local_user::LocalUser,
    },
};

/// How current this node's replica of the store must be before a route is served.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StoreAccess {
    /// The route never waits for the store.
    Local,
    /// The route is about this node's own registrations. Reads do not wait for the store, but
    /// writes do. After a write, an agent sends the change on to the servers.
    OwnNode,
    /// The replica must have every write that any server has acknowledged, unless the request is a
    /// read that asks for `stale`.
    Current,
    /// The route issues certificates. It is like `Current`, but `stale` is ignored, so that a
    /// deleted token cannot get a certificate.
    Signing,
    /// The route takes an upload. It is like `Current`, but the handler reads the body itself, and
    /// the route's rule cannot see the body.
    Upload,
}

/// A request whose token has been resolved, and whose route rule has not been applied yet.
pub(crate) struct PendingRequest {
    parts: Parts,
    path_params: RawPathParams,
    pub(crate) context: RequestContext,
    pub(crate) rule: RouteRule,
    pub(crate) store_access: StoreAccess,
    user: LocalUser,
    next: Next,
}

/// The middleware around every handler. It serves the request, and writes its line in the audit log.
pub(crate) async fn authorize(
    State((mut api, rule, store_access)): State<(Api, RouteRule, StoreAccess)>,
    request: Request,
    next: Next,
) -> Response {
    let record = AuditRecord::start(&request);
    api.audit = record.as_ref().map(AuditRecord::audit).unwrap_or_default();
    let response = serve(api, rule, store_access, request, next).await;
    let response = response.into_response();
    if let Some(record) = record {
        record.finish(response.status());
    }
    response
}

/// Parses a request, waits for the store if the route needs it, resolves the token and reads the
/// body. Then passes the request to the server's or agent's `NodeRole`, which calls
/// [`PendingRequest::handle`] to apply the route's rule and run the handler.
async fn serve(
    api: Api,
    rule: RouteRule,
    store_access: StoreAccess,
    request: Request,
    next: Next,
) -> Reply {
    let (mut parts, body) = request.into_parts();
    let params = Params::from_request(&parts, &api)?;
    // Switch from the node's own partition to the partition that the request names.
    let api = api.with_body_partition(&params.partition)?;
    let bearer = Bearer::from_request(&parts, &params);
    let path_params = RawPathParams::from_request_parts(&mut parts, &()).await;
    let path_params =
        path_params.map_err(|_| error!(Invalid, "the path is not UTF-8 once it is decoded"))?;
    let is_read = parts.method.is_safe();
    let needs_store = match store_access {
        StoreAccess::Local => false,
        StoreAccess::Signing => true,
        StoreAccess::OwnNode => !is_read,
        StoreAccess::Current | StoreAccess::Upload => {
            !is_read || params.has("consistent") || !params.allows_stale()
        }
    };
    // Go's locks and semaphores watch their keys with such reads, and ride out only a 500.
    let monitors_lock =
        is_read && params.has("consistent") && parts.uri.path().starts_with("/v1/kv/");
    let store_is_away = |error| {
        let mut response = retryable_error(error);
        if monitors_lock {
            *response.status_mut() = StatusCode::INTERNAL_SERVER_ERROR;
        }
        Ok(response)
    };
    let replica = &api.catalog.replica;
    if needs_store && let Err(error) = replica.sync().await {
        return store_is_away(error);
    }
    let user = parts.extensions.get().copied().unwrap_or(LocalUser::Other);
    let authorizer = match resolve_authorizer(&api, rule, &bearer, user).await {
        Err(error) if error.is_transient() => return Ok(retryable_error(error)),
        result => result?,
    };
    if api.audit.is_logged()
        && !authorizer.acls_disabled()
        && let Some(token) = api.role.token_of(&bearer).await
    {
        api.audit.set_token(token.accessor_id, token.description);
    }
    // On a durable cluster without ACLs, some routes are open only to the owner: root, or the user
    // that this process runs as.
    if !other_users::may_call(&parts.method, parts.uri.path()) {
        authorizer.require_owner()?;
    }
    let is_unauthenticated =
        !authorizer.acls_disabled() && (bearer.client_secret.is_none() || authorizer.denies_all());
    if let Some(slot) = parts.extensions.get::<ConnectionSlot>()
        && rule.is_some()
        && !is_unauthenticated
    {
        slot.mark_authenticated();
    }
    let request_api = Api {
        authorizer,
        is_unauthenticated,
        ..api.clone()
    };
    let mut buffered_body = RawBody::default();
    let mut upload = Upload::default();
    if store_access == StoreAccess::Upload {
        upload = Upload::new(body);
    } else if !is_read {
        buffered_body = RawBody(request_api.read_body(body, parts.uri.path()).await?);
    }
    let context = RequestContext {
        api: request_api,
        params,
        body: buffered_body,
        bearer,
        upload,
    };
    let pending = PendingRequest {
        parts,
        path_params,
        context,
        rule,
        store_access,
        user,
        next,
    };
    let mut response = if is_read {
        tokio::select! {
            response = api.role.read(&pending) => response?,
            // End a blocking query when this server loses contact with the store, so that the
            // client tries another server.
            error = replica.wait_until_cut_off(), if needs_store => return store_is_away(error),
        }
    } else {
        api.role.write(&pending).await?
    };
    if let Some(age) = api
        .role
        .stale_for()
        .filter(|_| !needs_store && store_access != StoreAccess::OwnNode)
    {
        mark_stale(response.headers_mut(), age);
    }
    Ok(response)
}

/// Resolves the request's token to an authorizer for the local user `user`. A `rule` of `None`
/// means that the route needs no token. With ACLs on, its authorizer then denies everything.
async fn resolve_authorizer(
    api: &Api,
    rule: RouteRule,
    bearer: &Bearer,
    user: LocalUser,
) -> Result<Authorizer> {
    let authorizer = api.role.authorizer_for(bearer, rule.is_none()).await;
    Ok(authorizer
        .map_err(|error| bearer.explain_unknown_token(error))?
        .with_local_user(user))
}

impl PendingRequest {
    /// Resolves the request's token again. Its permissions may have changed since the request
    /// arrived.
    pub(crate) async fn current_authorizer(&self) -> Result<Authorizer> {
        resolve_authorizer(
            &self.context.api,
            self.rule,
            &self.context.bearer,
            self.user,
        )
        .await
    }

    /// Applies the route's rule with the authorizer in `api`, and runs the handler if the rule
    /// allows the request.
    pub(crate) async fn handle(&self, api: Api) -> Reply {
        let RequestContext {
            params,
            body,
            bearer,
            ..
        } = &self.context;
        if let Some(rule) = self.rule.filter(|_| !api.authorizer.acls_disabled()) {
            rule(&RuleInput {
                api: &api,
                params,
                path_params: self.path_params.iter().map(|(_, value)| value).collect(),
                body,
            })
            .map_err(|error| bearer.explain_denial(error))?;
        }
        let mut request = Request::from_parts(self.parts.clone(), Default::default());
        request.extensions_mut().insert(RequestContext {
            api,
            ..self.context.clone()
        });
        Ok(self.next.clone().run(request).await)
    }
}

/// The parsed parts of a request, from which the extractors take a handler's arguments.
#[derive(Clone)]
pub(crate) struct RequestContext {
    pub(crate) api: Api,
    pub(crate) params: Params,
    body: RawBody,
    pub(crate) bearer: Bearer,
    upload: Upload,
}

/// Implements axum's `FromRequestParts` for each type, by taking it from the [`RequestContext`].
macro_rules! impl_extractors {
    ($($argument:ty: $extract:expr;)+) => {$(
        impl<S: Sync> FromRequestParts<S> for $argument {
            type Rejection = ErrorResponse;

            async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ErrorResponse> {
                let extract: fn(&RequestContext) -> Result<Self> = $extract;
                let context = parts
                    .extensions
                    .get()
                    .ok_or_else(|| error!(Internal, "this route has no authorization rule"))?;
                Ok(extract(context)?)
            }
        }
    )+};
}

impl_extractors! {
    Api: |context| Ok(context.api.clone());
    Params: |context| Ok(context.params.clone());
    Bearer: |context| Ok(context.bearer.clone());
    RawBody: |context| Ok(context.body.clone());
    Upload: |context| Ok(context.upload.clone());
    JsonBody: |context| context.body.json();
}
