//! The one place where requests are authorised. A handler's arguments come from here, and from nowhere else.

use std::{collections::BTreeSet, future::pending, time::Duration};

use axum::{
    extract::{FromRequestParts, RawPathParams, Request, State},
    middleware::Next,
};
use http::request::Parts;

use super::{
    Api, Failure, Role, Services,
    bearer::Bearer,
    body::Upload,
    other_users,
    reply::{Reply, mark_stale, turned_away},
    request::{Content, Params, Payload},
    rules::{Asked, Rule},
};
use crate::{
    base::{
        clock,
        error::{Result, error},
        secret::Secret,
        watch::Watch,
    },
    model::{Scope, ServiceKey},
    server::{
        acl::{Acls, Rights},
        crowd::Seat,
        local_user::LocalUser,
        uplink::Subject,
    },
};

/// What a route needs of the store.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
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
struct Pending {
    parts: Parts,
    path: RawPathParams,
    admitted: Admitted,
    rule: Rule,
    user: LocalUser,
    next: Next,
}

pub(super) async fn pass(
    State((api, rule, kind)): State<(Api, Rule, Kind)>,
    request: Request,
    next: Next,
) -> Reply {
    let (mut parts, body) = request.into_parts();
    let params = Params::of(&parts, &api)?;
    let (api, bearer) = (api.narrowed(&params.partition)?, Bearer::of(&parts, &params));
    let path = RawPathParams::from_request_parts(&mut parts, &()).await;
    let path = path.map_err(|_| error!(Invalid, "the path is not UTF-8 once it is decoded"))?;
    let only_reads = parts.method.is_safe();
    let needs_store = match kind {
        Kind::Local => false,
        Kind::Signing => true,
        Kind::OwnNode => !only_reads,
        Kind::Current | Kind::Upload => !only_reads || params.has("consistent") || !params.allows_stale(),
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
    if let Some(seat) = parts.extensions.remove::<Seat>().filter(|_| rule.is_some() && !is_stranger) {
        seat.mark_known();
    }
    let own = Api { rights, is_stranger, ..api.clone() };
    let (mut content, mut upload) = (Content::default(), Upload::default());
    if kind == Kind::Upload {
        upload = Upload::new(body);
    } else if !only_reads {
        content = Content(own.read_body(body, parts.uri.path()).await?);
    }
    let admitted = Admitted { api: own, params, content, bearer, upload };
    let pending = Pending { parts, path, admitted, rule, user, next };
    let mut response = match only_reads {
        true => tokio::select! {
            response = pending.read() => response?,
            // So that a query which is waiting goes to another server.
            error = replica.lost(), if needs_store => return Ok(turned_away(error)),
        },
        false => pending.write(kind).await?,
    };
    if let Some(age) = api.stale_for().filter(|_| !needs_store && kind != Kind::OwnNode) {
        mark_stale(response.headers_mut(), age);
    }
    Ok(response)
}

/// Without ACLs everyone has all rights; with them, a route that is for anyone is given none.
async fn rights_of(api: &Api, rule: Rule, bearer: &Bearer, user: LocalUser) -> Result<Rights> {
    let rights = match &api.role {
        Role::Server(Services { acls: Some(_), .. }) | Role::Agent(_) if rule.is_none() => {
            Ok(Acls::no_rights())
        }
        Role::Server(server) => {
            // The token may have been made through another server a moment ago.
            if server.rights(bearer.secret(api).as_ref()).is_err() {
                _ = api.catalog.replica.sync().await;
            }
            server.rights(bearer.secret(api).as_ref()).map(|(rights, _)| rights)
        }
        Role::Agent(uplink) => {
            uplink.rights(Subject::of_request(bearer.shown.as_ref()), Duration::ZERO).await
        }
    };
    Ok(rights.map_err(|error| bearer.explain_unknown(error))?.used_by(user))
}

impl Pending {
    async fn write(&self, kind: Kind) -> Reply {
        let api = &self.admitted.api;
        let Role::Server(server) = &api.role else {
            let response = self.handle(api.clone()).await?;
            if kind == Kind::OwnNode && response.status().is_success() {
                api.uplink()?.flush().await;
            }
            return Ok(response);
        };
        // The body may have taken a while, and the token may have lost its rights meanwhile.
        let rights = rights_of(api, self.rule, &self.admitted.bearer, self.user).await?;
        let catalog = api.catalog.table.watch_everything();
        let before = catalog.get();
        let response = self.handle(Api { rights, ..api.clone() }).await?;
        // So that a lock is free by the time that the change which ends its session is acknowledged.
        if catalog.get() != before {
            _ = server.kv.end_failed_sessions().await;
        }
        Ok(response)
    }

    /// A query that is waiting starts again whenever its rights change, and so never outlives them.
    async fn read(&self) -> Reply {
        let Admitted { api, bearer, params, .. } = &self.admitted;
        let acls = match &api.role {
            Role::Server(Services { acls: Some(acls), .. }) if self.rule.is_some() => acls,
            Role::Agent(_) if params.has("hash") || params.has("index") => return self.read_at_agent().await,
            _ => return self.handle(api.clone()).await,
        };
        loop {
            let mut changes = acls.watch();
            let secret = bearer.secret(api);
            let (rights, expiry) =
                acls.rights(secret.as_ref()).map_err(|error| bearer.explain_unknown(error))?;
            let mut lent = lent_services(api, &rights).await?;
            let own = rights.fingerprint();
            let rights = lent.iter().fold(rights, |rights, lent| rights.with_lent(lent.get()));
            let mut own_api = Api { rights, ..api.clone() };
            // Requests without a token are one viewer for each node, whichever default token that has.
            let viewer =
                bearer.shown.as_ref().map_or_else(|| Secret::new(params.node.clone()), Secret::digest);
            own_api.rights_since =
                own_api.viewing_since(format!("{} {}", api.partition(), viewer.digest().expose()));
            let revised = async {
                loop {
                    changes.changed().await;
                    if !acls
                        .rights(bearer.secret(api).as_ref())
                        .is_ok_and(|(now, _)| now.fingerprint() == own)
                    {
                        break;
                    }
                }
            };
            tokio::select! {
                biased;
                () = revised => {}
                () = when(lent.as_mut().map(Watch::changed)) => {}
                () = when(expiry.map(clock::sleep_until)) => {}
                response = self.handle(own_api) => return response,
            }
        }
    }

    /// An agent is not told when rights change, so it asks again before it answers.
    async fn read_at_agent(&self) -> Reply {
        let mut api = self.admitted.api.clone();
        loop {
            let response = self.handle(api.clone()).await?;
            let rights = rights_of(&api, self.rule, &self.admitted.bearer, self.user).await?;
            if rights.fingerprint() == api.rights.fingerprint() {
                return Ok(response);
            }
            api.rights = rights;
        }
    }

    async fn handle(&self, api: Api) -> Reply {
        let Admitted { params, content, bearer, .. } = &self.admitted;
        if let Some(rule) = self.rule.filter(|_| !api.rights.are_unlimited()) {
            let path = self.path.iter().map(|(_, value)| value).collect();
            rule(&Asked { api: &api, params, path, content }).map_err(|error| bearer.explain(error))?;
        }
        let mut request = Request::from_parts(self.parts.clone(), Default::default());
        request.extensions_mut().insert(Admitted { api, ..self.admitted.clone() });
        Ok(self.next.clone().run(request).await)
    }
}

/// Never, if there is no `event`.
async fn when(event: Option<impl Future>) {
    match event {
        Some(event) => _ = event.await,
        None => pending().await,
    }
}

/// What the request's partition exports to that of the token, if the token is a guest.
async fn lent_services(api: &Api, rights: &Rights) -> Result<Option<Watch<BTreeSet<ServiceKey>>>> {
    let Some(home) = rights.guest_from(api.partition()) else { return Ok(None) };
    let (audience, here) = (Scope::new(home.clone(), None), api.partition().clone());
    let (exports, registered) = (api.mesh.exports().watch().await?, api.mesh.catalog().services().await?);
    Ok(Some(exports.combine(&registered, move |exports, registered| {
        exports.selected(&audience, &here, registered).iter().map(ServiceKey::folded).collect()
    })))
}

#[derive(Clone)]
struct Admitted {
    api: Api,
    params: Params,
    content: Content,
    bearer: Bearer,
    upload: Upload,
}

macro_rules! handed_out {
    ($($argument:ty: $take:expr;)+) => {$(
        impl FromRequestParts<()> for $argument {
            type Rejection = Failure;

            async fn from_request_parts(parts: &mut Parts, (): &()) -> Result<Self, Failure> {
                let take: fn(&Admitted) -> Result<Self> = $take;
                Ok(take(parts.extensions.get().ok_or_else(|| error!(Internal, "this route has no rule"))?)?)
            }
        }
    )+};
}

handed_out! {
    Api: |admitted| Ok(admitted.api.clone());
    Params: |admitted| Ok(admitted.params.clone());
    Bearer: |admitted| Ok(admitted.bearer.clone());
    Content: |admitted| Ok(admitted.content.clone());
    Upload: |admitted| Ok(admitted.upload.clone());
    Payload: |admitted| admitted.content.json();
}
