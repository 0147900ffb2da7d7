//! The one place where requests are authorised. A handler's arguments come from here, and from nowhere else.

use axum::{
    extract::{FromRequestParts, RawPathParams, Request, State},
    middleware::Next,
};
use http::request::Parts;

use super::{
    Api,
    bearer::Bearer,
    body::Upload,
    other_users,
    reply::{ErrorResponse, Reply, mark_stale, turned_away},
    request::{JsonBody, Params, RawBody},
    rules::{RouteRule, RuleInput},
};
use crate::{
    runtime::error::{Result, error},
    server::node::{
        auth::authorizer::Authorizer, connection_limiter::ConnectionSlot, local_user::LocalUser,
    },
};

/// What a route needs of the store.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StoreAccess {
    /// Nothing.
    Local,
    /// Nothing for a read. An agent passes a write on to the servers afterwards.
    OwnNode,
    /// Every write that any server has acknowledged, unless a read asks for `stale`.
    Current,
    /// As `Current`, whatever a read asks for. A token that has been deleted must get no certificate.
    Signing,
    /// As `Current`, and its handler reads the body, which the rule therefore does not see.
    Upload,
}

/// A request that is waiting to be authorised.
pub(crate) struct PendingRequest {
    parts: Parts,
    path: RawPathParams,
    pub(crate) admitted: RequestContext,
    pub(crate) rule: RouteRule,
    pub(crate) kind: StoreAccess,
    user: LocalUser,
    next: Next,
}

pub(crate) async fn authorize(
    State((api, rule, kind)): State<(Api, RouteRule, StoreAccess)>,
    request: Request,
    next: Next,
) -> Reply {
    let (mut parts, body) = request.into_parts();
    let params = Params::of(&parts, &api)?;
    let (api, bearer) = (
        api.narrowed(&params.partition)?,
        Bearer::of(&parts, &params),
    );
    let path = RawPathParams::from_request_parts(&mut parts, &()).await;
    let path = path.map_err(|_| error!(Invalid, "the path is not UTF-8 once it is decoded"))?;
    let only_reads = parts.method.is_safe();
    let needs_store = match kind {
        StoreAccess::Local => false,
        StoreAccess::Signing => true,
        StoreAccess::OwnNode => !only_reads,
        StoreAccess::Current | StoreAccess::Upload => {
            !only_reads || params.has("consistent") || !params.allows_stale()
        }
    };
    let replica = &api.catalog.replica;
    if needs_store && let Err(error) = replica.sync().await {
        return Ok(turned_away(error));
    }
    let user = parts.extensions.get().copied().unwrap_or(LocalUser::Other);
    let rights = match rights_of(&api, rule, &bearer, user).await {
        Err(error) if error.is_transient() => return Ok(turned_away(error)),
        rights => rights?,
    };
    if !other_users::may_call(&parts.method, parts.uri.path()) {
        rights.need_owner()?;
    }
    let is_stranger = !rights.are_unlimited() && (bearer.shown.is_none() || rights.are_none());
    if let Some(seat) = parts
        .extensions
        .remove::<ConnectionSlot>()
        .filter(|_| rule.is_some() && !is_stranger)
    {
        seat.mark_known();
    }
    let own = Api {
        rights,
        is_stranger,
        ..api.clone()
    };
    let (mut content, mut upload) = (RawBody::default(), Upload::default());
    if kind == StoreAccess::Upload {
        upload = Upload::new(body);
    } else if !only_reads {
        content = RawBody(own.read_body(body, parts.uri.path()).await?);
    }
    let admitted = RequestContext {
        api: own,
        params,
        content,
        bearer,
        upload,
    };
    let pending = PendingRequest {
        parts,
        path,
        admitted,
        rule,
        kind,
        user,
        next,
    };
    let mut response = if only_reads {
        tokio::select! {
            response = api.role.read(&pending) => response?,
            // So that a query which is waiting goes to another server.
            error = replica.lost(), if needs_store => return Ok(turned_away(error)),
        }
    } else {
        api.role.write(&pending).await?
    };
    if let Some(age) = api
        .role
        .stale_for()
        .filter(|_| !needs_store && kind != StoreAccess::OwnNode)
    {
        mark_stale(response.headers_mut(), age);
    }
    Ok(response)
}

async fn rights_of(
    api: &Api,
    rule: RouteRule,
    bearer: &Bearer,
    user: LocalUser,
) -> Result<Authorizer> {
    let rights = api.role.rights_of(bearer, rule.is_none()).await;
    Ok(rights
        .map_err(|error| bearer.explain_unknown(error))?
        .used_by(user))
}

impl PendingRequest {
    /// The rights that the request's token has now, which may differ from those that it was admitted with.
    pub(crate) async fn current_rights(&self) -> Result<Authorizer> {
        rights_of(
            &self.admitted.api,
            self.rule,
            &self.admitted.bearer,
            self.user,
        )
        .await
    }

    /// Applies the route's rule with the rights in `api`, and runs the handler.
    pub(crate) async fn handle(&self, api: Api) -> Reply {
        let RequestContext {
            params,
            content,
            bearer,
            ..
        } = &self.admitted;
        if let Some(rule) = self.rule.filter(|_| !api.rights.are_unlimited()) {
            let path = self.path.iter().map(|(_, value)| value).collect();
            rule(&RuleInput {
                api: &api,
                params,
                path,
                content,
            })
            .map_err(|error| bearer.explain(error))?;
        }
        let mut request = Request::from_parts(self.parts.clone(), Default::default());
        request.extensions_mut().insert(RequestContext {
            api,
            ..self.admitted.clone()
        });
        Ok(self.next.clone().run(request).await)
    }
}

#[derive(Clone)]
pub(crate) struct RequestContext {
    pub(crate) api: Api,
    pub(crate) params: Params,
    content: RawBody,
    pub(crate) bearer: Bearer,
    upload: Upload,
}

macro_rules! handed_out {
    ($($argument:ty: $take:expr;)+) => {$(
        impl<S: Sync> FromRequestParts<S> for $argument {
            type Rejection = ErrorResponse;

            async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ErrorResponse> {
                let take: fn(&RequestContext) -> Result<Self> = $take;
                Ok(take(parts.extensions.get().ok_or_else(|| error!(Internal, "this route has no rule"))?)?)
            }
        }
    )+};
}

handed_out! {
    Api: |admitted| Ok(admitted.api.clone());
    Params: |admitted| Ok(admitted.params.clone());
    Bearer: |admitted| Ok(admitted.bearer.clone());
    RawBody: |admitted| Ok(admitted.content.clone());
    Upload: |admitted| Ok(admitted.upload.clone());
    JsonBody: |admitted| admitted.content.json();
}
