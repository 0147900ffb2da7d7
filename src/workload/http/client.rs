//! The HTTP client.

use bytes::Bytes;
use http::{
    HeaderValue, Method, Request, Response, Uri, Version,
    header::HOST,
    uri::{Authority, PathAndQuery, Scheme},
};

use super::{Body, body::Guard};
use crate::{
    base::error::{Error, ErrorKind, Quoted, Result, ensure, error},
    model::{Protocol, target::Target},
    workload::{Workload, upstream::Route},
};

/// Calls services over HTTP as one workload. From [`Workload::http_client`].
///
/// Requests are spread over the healthy endpoints, on pooled connections. They go as HTTP/2 if the
/// service's protocol is `http2` or `grpc` or the request's version says so, and else as HTTP/1.1.
#[derive(Clone, Debug)]
pub struct HttpClient(Workload);

impl Workload {
    /// A client that calls as this workload. All its clients share one pool.
    pub fn http_client(&self) -> HttpClient {
        HttpClient(self.clone())
    }
}

impl HttpClient {
    /// `GET`s `path`, which starts with `/`, from `target`.
    pub async fn get(&self, target: impl Into<Target>, path: &str) -> Result<Response<Body>> {
        ensure!(path.starts_with('/'), Invalid, "the path {} must start with /", Quoted(path));
        let request = Request::get(path).body(Body::empty());
        self.request(target, request.map_err(|_| error!(Invalid, "{} is not a path", Quoted(path)))?).await
    }

    /// Sends `request` to `target`. The target alone says where it goes: a host in the URI is only
    /// passed on. A call that the intentions deny is answered with a 403.
    pub async fn request<B>(&self, target: impl Into<Target>, request: Request<B>) -> Result<Response<Body>>
    where
        B: http_body::Body<Data = Bytes> + Send + 'static,
        B::Error: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        self.send(&target.into(), request.map(Body::wrap)).await
    }

    async fn send(&self, target: &Target, mut request: Request<Body>) -> Result<Response<Body>> {
        check_path(&request)?;
        let (workload, wants_http2) = (&self.0, request.version() == Version::HTTP_2);
        let (hold, upstream) = (workload.hold(), workload.upstream(target).await?);
        loop {
            let routes = upstream.routes().await;
            let lease = routes.first_success(|Route { endpoint, pool }| {
                pool.lease(
                    workload,
                    endpoint,
                    wants_http2 || matches!(endpoint.protocol(), Protocol::Http2 | Protocol::Grpc),
                )
            });
            let lease = lease.await?;
            let reused = lease.reused;
            address(&mut request, target, lease.is_http2())?;
            request = match lease.send(request).await {
                Ok(response) => {
                    return Ok(
                        response.map(|body| Body::wrap(body).guarded(Guard::Requested { _hold: hold }))
                    );
                }
                Err(mut error) => match error.take_message().filter(|_| reused) {
                    Some(unsent) => unsent,
                    None => {
                        return Err(Error::from_chain(ErrorKind::Unavailable, error.error())
                            .context(format_args!("the call to {} failed", target.name)));
                    }
                },
            };
        }
    }
}

/// `users` parses as a host without a path, and would be sent as `/`.
fn check_path(request: &Request<Body>) -> Result<()> {
    let (method, uri) = (request.method(), request.uri());
    let needs_none = method == Method::CONNECT || (method == Method::OPTIONS && uri.path() == "*");
    ensure!(
        needs_none || uri.path().starts_with('/'),
        Invalid,
        "the path {} must start with /",
        Quoted(&uri.to_string())
    );
    Ok(())
}

/// Puts the host where the version expects it: in the URI for HTTP/2, in a header for HTTP/1.1.
fn address(request: &mut Request<Body>, target: &Target, http2: bool) -> Result<()> {
    let invalid = || error!(Invalid, "the request has no valid host");
    *request.version_mut() = if http2 { Version::HTTP_2 } else { Version::HTTP_11 };
    let in_uri = request.uri().authority().cloned();
    let in_place = if http2 {
        in_uri.is_some() && !request.headers().contains_key(HOST)
    } else {
        in_uri.is_none() && request.headers().contains_key(HOST)
    };
    if in_place || request.method() == Method::CONNECT {
        return Ok(());
    }
    let host = match (request.headers_mut().remove(HOST), in_uri) {
        (Some(header), _) => Authority::try_from(header.as_bytes()).map_err(|_| invalid())?,
        (None, Some(authority)) => authority,
        (None, None) => target.name.parse().map_err(|_| invalid())?,
    };
    let path = request.uri().path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
    *request.uri_mut() = if http2 {
        Uri::builder()
            .scheme(Scheme::HTTP)
            .authority(host)
            .path_and_query(path)
            .build()
            .map_err(|_| invalid())?
    } else {
        request.headers_mut().insert(HOST, HeaderValue::from_str(host.as_str()).map_err(|_| invalid())?);
        path.into()
    };
    Ok(())
}
