//! The one place where requests are authorised. A handler's arguments come from here, and from nowhere else.

use std::{collections::BTreeSet, future::pending, time::Duration};

use axum::{
    extract::{FromRequestParts, RawPathParams, Request, State},
    middleware::Next,
};
use http::{header::AUTHORIZATION, request::Parts};

use super::{
    Api, Failure,
    reply::Reply,
    request::{Content, Params, Payload},
    rules::{Asked, Rule},
};
use crate::{
    base::{
        clock,
        error::{Error, ErrorKind, Result, error},
        secret::Secret,
        watch::Watch,
    },
    model::{Scope, ServiceKey},
    remote::json::TOKEN_HEADER,
    server::{
        acl::{Acls, Rights},
        kv::MAX_VALUE_BYTES,
    },
    workload::Body,
};

const MAX_BODY_BYTES: usize = 16 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// The secret that a request shows, if any.
#[derive(Clone)]
pub(super) struct Bearer(pub(super) Option<Secret>);

pub(super) async fn pass(State((api, rule)): State<(Api, Rule)>, request: Request, next: Next) -> Reply {
    let (mut parts, body) = request.into_parts();
    let params = Params::of(&parts, &api)?;
    let (api, bearer) = (api.narrowed(&params.partition)?, Bearer::of(&parts, &params));
    let path = RawPathParams::from_request_parts(&mut parts, &()).await;
    let path = path.map_err(|_| error!(Invalid, "the path is not UTF-8 once it is decoded"))?;
    // Without ACLs everyone has all rights; with them, a route that is for anyone is given none.
    let guarded = api.acls.clone().zip(rule);
    let unasked = if api.acls.is_some() { Acls::no_rights() } else { Rights::UNLIMITED };

    let only_reads = parts.method.is_safe();
    let mut content = Content::default();
    if !only_reads {
        let rights = guarded.as_ref().map(|(acls, _)| acls.rights(bearer.0.as_ref())).transpose()?;
        let is_trusted = rights.as_ref().map_or(&unasked, |(rights, _)| rights).write_anything();
        let is_about_keys = ["/v1/kv/", "/v1/txn"].iter().any(|route| parts.uri.path().starts_with(route));
        content =
            read(body, if is_trusted && !is_about_keys { MAX_BODY_BYTES } else { MAX_VALUE_BYTES }).await?;
    }
    let handle = async |api: Api| {
        let mut request = Request::from_parts(parts.clone(), Default::default());
        request.extensions_mut().insert(Admitted {
            api: api.clone(),
            params: params.clone(),
            content: content.clone(),
            bearer: bearer.clone(),
        });
        let response = next.clone().run(request).await;
        // So that a lock is free by the time that the change which ends its session is acknowledged.
        let changed_catalog = !only_reads
            && parts.method != http::Method::POST
            && ["/v1/agent/", "/v1/catalog/"].iter().any(|route| parts.uri.path().starts_with(route));
        if changed_catalog {
            _ = api.kv.end_failed_sessions().await;
        }
        response
    };
    let Some((acls, rule)) = guarded else { return Ok(handle(Api { rights: unasked, ..api }).await) };

    // A query that is waiting starts again whenever its rights change, and so never outlives them.
    loop {
        let (mut changes, (rights, expiry)) = (acls.watch(), acls.rights(bearer.0.as_ref())?);
        let mut lent = if only_reads { lent_services(&api, &rights).await? } else { None };
        let own = rights.fingerprint();
        let rights = lent.iter().fold(rights, |rights, lent| rights.with_lent(lent.get()));
        let mut api = Api { rights, ..api.clone() };
        rule(&Asked {
            api: &api,
            params: &params,
            path: path.iter().map(|(_, value)| value).collect(),
            content: &content,
        })
        .map_err(|error| bearer.explain(error))?;
        if !only_reads {
            return Ok(handle(api).await);
        }
        let digest = bearer.0.as_ref().map(Secret::digest).unwrap_or_default();
        api.rights_since = api.viewing_since(format!("{} {}", api.partition(), digest.expose()));
        let revised = async {
            loop {
                changes.changed().await;
                if !acls.rights(bearer.0.as_ref()).is_ok_and(|(now, _)| now.fingerprint() == own) {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            () = revised => {}
            () = when(lent.as_mut().map(Watch::changed)) => {}
            () = when(expiry.map(clock::sleep_until)) => {}
            response = handle(api) => return Ok(response),
        }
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

async fn read(body: axum::body::Body, limit: usize) -> Result<Content> {
    let too_large = || match limit >> 20 {
        0 => error!(TooLarge, "the body is over {} KiB", limit >> 10),
        mebibytes => error!(TooLarge, "the body is over {mebibytes} MiB"),
    };
    if http_body::Body::size_hint(&body).lower() > limit as u64 {
        return Err(too_large());
    }
    let bytes = clock::within(BODY_TIMEOUT, "reading the body", Body::wrap(body).bytes(limit)).await;
    bytes.map(Content).map_err(|error| if error.kind() == ErrorKind::TooLarge { too_large() } else { error })
}

impl Bearer {
    fn explain(&self, refusal: Error) -> Error {
        match (&self.0, refusal.kind()) {
            (None, ErrorKind::Denied) => {
                error!(Denied, "{refusal}; no token was shown, as with CONSUL_HTTP_TOKEN_FILE")
            }
            _ => refusal,
        }
    }

    fn of(parts: &Parts, params: &Params) -> Self {
        let header = |name| Some(String::from_utf8_lossy(parts.headers.get(name)?.as_bytes()).into_owned());
        let authorization = || {
            let (scheme, secret) =
                header(AUTHORIZATION)?.split_once(' ').map(|(a, b)| (a.to_owned(), b.trim().to_owned()))?;
            scheme.eq_ignore_ascii_case("bearer").then_some(secret)
        };
        let shown = params.text("token").map(String::from);
        let shown =
            shown.or_else(|| header(TOKEN_HEADER).filter(|secret| !secret.is_empty())).or_else(authorization);
        Self(shown.map(Secret::new))
    }
}

#[derive(Clone)]
struct Admitted {
    api: Api,
    params: Params,
    content: Content,
    bearer: Bearer,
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
    Payload: |admitted| admitted.content.json();
}
