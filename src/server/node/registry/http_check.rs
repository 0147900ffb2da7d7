//! Runs one HTTP or gRPC health check. Each attempt uses a new connection.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri,
    header::{ACCEPT, CONTENT_TYPE, HOST, LOCATION, TE, USER_AGENT},
};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::TokioIo;
use prost::Message;
use rustls::RootCertStore;
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::either::Either;

use super::{MAX_OUTPUT_BYTES, probe::CheckResult};
use crate::{
    mesh::dialer::Dialer,
    model::{
        Health, HostPort,
        address::DialPolicy,
        check::{CheckDefinition, url_host_port},
    },
    runtime::{
        error::{Error, ErrorKind, Quoted, Result, ResultExt, ensure, error},
        lifecycle::Lifecycle,
    },
    server::node::local_user::UNPRIVILEGED_HEADER,
    tls::{mutual, provider},
};

const MAX_REDIRECTS: usize = 10;

type Stream = TokioIo<Either<TcpStream, Box<TlsStream<TcpStream>>>>;

/// The request message of `grpc.health.v1.Health/Check`.
#[derive(Message)]
struct HealthCheckRequest {
    #[prost(string, tag = "1")]
    service: String,
}

/// The response message of `grpc.health.v1.Health/Check`.
#[derive(Message)]
struct HealthCheckResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// Runs an HTTP check, following redirects unless the check disables them. A 2xx status is passing,
/// 429 is a warning, and any other status is critical.
pub(super) async fn http(dialer: &Dialer, check: &CheckDefinition) -> Result<CheckResult> {
    let (mut method, mut url, mut headers) = check.http_request()?;
    let description = format!("HTTP {method} {}", without_query(&url));
    let mut body = Bytes::from(check.body.clone());
    let (tasks, _stop_on_drop) = Lifecycle::new(None);
    for _ in 0..=MAX_REDIRECTS {
        let address = url_host_port(&url)?;
        let stream = connect(
            dialer,
            check,
            &address,
            (url.scheme_str() == Some("https")).then_some(&["http/1.1"]),
        )
        .await?;
        let (mut sender, connection) = http1::handshake(stream).await.map_err(unavailable)?;
        tasks.spawn(async { _ = connection.await });
        let response = sender
            .send_request(build_request(&method, &url, &headers, &body)?)
            .await
            .map_err(unavailable)?;
        let status = response.status();
        let location = response
            .headers()
            .get(LOCATION)
            .filter(|_| status.is_redirection() && !check.disable_redirects);
        let Some(location) = location else {
            let health = match status {
                StatusCode::TOO_MANY_REQUESTS => Health::Warning,
                _ if status.is_success() => Health::Passing,
                _ => Health::Critical,
            };
            return Ok((
                health,
                format!(
                    "{description}: {status} Output: {}",
                    read_body_prefix(response).await
                ),
            ));
        };
        let next_url = resolve_redirect(&url, location)
            .ok_or_else(|| error!(Invalid, "{description}: redirected to an invalid URL"))?;
        if (next_url.scheme(), next_url.authority()) != (url.scheme(), url.authority()) {
            // The check's headers may contain credentials that are meant only for the original
            // server.
            headers.clear();
        }
        // Only 307 and 308 keep the method and the body.
        if !matches!(
            status,
            StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT
        ) {
            method = Method::GET;
            body = Bytes::new();
        }
        url = next_url;
    }
    Err(error!(
        Unavailable,
        "{description}: redirected more than {MAX_REDIRECTS} times"
    ))
}

/// Runs a check with the standard gRPC health protocol. Only `SERVING` is passing.
pub(super) async fn grpc(dialer: &Dialer, check: &CheckDefinition) -> Result<CheckResult> {
    const SERVING_STATUSES: [&str; 4] = ["UNKNOWN", "SERVING", "NOT_SERVING", "SERVICE_UNKNOWN"];
    let (address, service) = check.grpc_target()?;
    let stream = connect(
        dialer,
        check,
        &address,
        check.grpc_use_tls.then_some(&["h2"]),
    )
    .await?;
    let (tasks, _stop_on_drop) = Lifecycle::new(None);
    let (mut sender, connection) = http2::handshake(tasks.clone(), stream)
        .await
        .map_err(unavailable)?;
    tasks.spawn(async { _ = connection.await });

    let message = HealthCheckRequest {
        service: service.into(),
    }
    .encode_to_vec();
    // A gRPC frame starts with 5 bytes: a compression flag and the message's length.
    let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
    let scheme = if check.grpc_use_tls { "https" } else { "http" };
    let request = Request::post(format!("{scheme}://{address}/grpc.health.v1.Health/Check"));
    let request = request
        .header(CONTENT_TYPE, "application/grpc")
        .header(TE, "trailers");
    let response = sender.send_request(
        request
            .body(Full::new(Bytes::from(frame)))
            .map_err(unavailable)?,
    );
    let (head, body) = response.await.map_err(unavailable)?.into_parts();
    let body = Limited::new(body, MAX_OUTPUT_BYTES).collect().await;
    let body = body.map_err(|cause| Error::from_source(ErrorKind::Unavailable, cause))?;

    let description = format!("gRPC check {}", check.grpc);
    let code = body
        .trailers()
        .unwrap_or(&head.headers)
        .get("grpc-status")
        .and_then(|code| code.to_str().ok());
    let code = code.ok_or_else(|| {
        error!(
            Invalid,
            "{description}: the response has the HTTP status {} and is not gRPC", head.status
        )
    })?;
    ensure!(
        code == "0",
        Unavailable,
        "{description}: failed with the status {}",
        Quoted(code)
    );
    let reply = body
        .to_bytes()
        .get(5..)
        .and_then(|message| HealthCheckResponse::decode(message).ok());
    let state = reply.and_then(|reply| {
        SERVING_STATUSES
            .get(usize::try_from(reply.status).ok()?)
            .copied()
    });
    let health = if state == Some("SERVING") {
        Health::Passing
    } else {
        Health::Critical
    };
    Ok((
        health,
        format!(
            "{description}: {}",
            state.unwrap_or("the response cannot be read")
        ),
    ))
}

/// Runs a TCP check that also makes a TLS handshake.
pub(super) async fn tls(
    dialer: &Dialer,
    check: &CheckDefinition,
    address: &HostPort,
) -> Result<CheckResult> {
    connect(dialer, check, address, Some(&[])).await?;
    Ok((
        Health::Passing,
        format!("TCP+TLS connect {address}: Success"),
    ))
}

/// Connects to `address`. Uses TLS if there is a list of `alpn_protocols` to offer, and plain TCP
/// otherwise.
async fn connect(
    dialer: &Dialer,
    check: &CheckDefinition,
    address: &HostPort,
    alpn_protocols: Option<&[&str]>,
) -> Result<Stream> {
    static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> =
        LazyLock::new(|| provider::system_roots().into());
    let error_context = format!("cannot reach {address}");
    let mut addresses = dialer
        .resolve(address, DialPolicy::Local)
        .await
        .context(&error_context)?;
    // The response becomes the check's output, so a check of a cloud's metadata service would leak
    // the machine's credentials. `for_peer(true)` is the policy that allows loopback addresses, but
    // refuses link-local, metadata and other special-purpose addresses.
    addresses.retain(|resolved| DialPolicy::for_peer(true).check(resolved.ip()).is_ok());
    ensure!(
        !addresses.is_empty(),
        Denied,
        "{error_context}: a check may not call a link-local or special-purpose address"
    );
    let socket = TcpStream::connect(addresses.as_slice())
        .await
        .map_err(unavailable)
        .context(&error_context)?;
    let Some(alpn_protocols) = alpn_protocols else {
        return Ok(TokioIo::new(Either::Left(socket)));
    };

    let builder = provider::client_builder(&Default::default())?;
    let mut config = if check.tls_skip_verify {
        builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(mutual::NoServerVerification))
            .with_no_client_auth()
    } else {
        builder
            .with_root_certificates(SYSTEM_ROOTS.clone())
            .with_no_client_auth()
    };
    config.alpn_protocols = alpn_protocols.iter().map(|&it| it.into()).collect();
    let name = if check.tls_server_name.is_empty() {
        address.host()
    } else {
        &check.tls_server_name
    };
    let name = name
        .to_owned()
        .try_into()
        .map_err(|_| error!(Invalid, "{} is not a TLS server name", Quoted(name)))?;
    let stream = TlsConnector::from(Arc::new(config))
        .connect(name, socket)
        .await;
    Ok(TokioIo::new(Either::Right(Box::new(
        stream.map_err(unavailable).context(&error_context)?,
    ))))
}

fn build_request(
    method: &Method,
    url: &Uri,
    headers: &HeaderMap,
    body: &Bytes,
) -> Result<Request<Full<Bytes>>> {
    let builder = Request::builder()
        .method(method)
        .uri(url.path_and_query().map_or("/", |target| target.as_str()))
        .header(HOST, authority(url))
        .header(USER_AGENT, "meshpact health check")
        .header(ACCEPT, "text/plain, text/*, */*");
    let mut request = builder.body(Full::new(body.clone())).map_err(unavailable)?;
    request.headers_mut().extend(headers.clone());
    // Without this header, anyone who can register a check could call this machine's HTTP API as
    // the user that runs the agent.
    request
        .headers_mut()
        .insert(UNPRIVILEGED_HEADER, HeaderValue::from_static("1"));
    Ok(request)
}

/// Resolves a `Location` header against the URL `base`. Returns `None` if the result is not a URL.
fn resolve_redirect(base: &Uri, location: &HeaderValue) -> Option<Uri> {
    let location = location.to_str().ok()?.split('#').next()?;
    let scheme = base.scheme_str()?;
    let host = authority(base);
    let (directory, _) = base.path().rsplit_once('/').unwrap_or_default();
    let has_scheme = location.split(['/', '?']).next()?.ends_with(':');
    let absolute_url = match location {
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ if location.starts_with('?') => format!("{scheme}://{host}{}{location}", base.path()),
        _ if has_scheme => location.into(),
        _ => format!("{scheme}://{host}{directory}/{location}"),
    };
    absolute_url.parse().ok()
}

/// Reads enough of the body to fill a check's output. Read errors are ignored, because the status
/// code alone decides the check's result.
async fn read_body_prefix(mut response: Response<Incoming>) -> String {
    let mut prefix = Vec::new();
    while prefix.len() < MAX_OUTPUT_BYTES
        && let Some(Ok(frame)) = response.frame().await
    {
        prefix.extend(
            frame
                .into_data()
                .unwrap_or_default()
                .iter()
                .take(MAX_OUTPUT_BYTES),
        );
    }
    String::from_utf8_lossy(&prefix).into()
}

fn authority(url: &Uri) -> &str {
    url.authority().map_or("", |authority| authority.as_str())
}

/// Formats `url` without its query string, which can contain a secret. Anyone who may read a
/// service can read the output of its checks.
fn without_query(url: &Uri) -> String {
    format!(
        "{}://{}{}",
        url.scheme_str().unwrap_or_default(),
        authority(url),
        url.path()
    )
}

fn unavailable(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::from_source(ErrorKind::Unavailable, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_location_is_resolved_against_the_checks_url() {
        let base = Uri::from_static("http://db:80/a/health?old");
        for (location, resolved) in [
            ("https://other/b", "https://other/b"),
            ("//other/b", "http://other/b"),
            ("/b#top", "http://db:80/b"),
            (
                "login?next=http://db/",
                "http://db:80/a/login?next=http://db/",
            ),
            ("?new", "http://db:80/a/health?new"),
        ] {
            let location = HeaderValue::from_static(location);
            assert_eq!(resolve_redirect(&base, &location).unwrap(), resolved);
        }
    }
}
