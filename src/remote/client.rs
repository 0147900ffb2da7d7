//! One HTTP request to whichever server answers.

use std::{path::PathBuf, time::Duration};

use http::{HeaderValue, Method, Request, Response, StatusCode, Uri};
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::{legacy, legacy::connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{call::ApiRequest, reply::ApiResponse};
use crate::{
    consul_api::headers::{TOKEN_HEADER, is_turned_away},
    dataplane::http::body::Body,
    model::files::read_text,
    runtime::{
        backoff::Backoff,
        clock,
        error::{Error, ErrorKind, Quoted, Result, ResultExt, ensure, error},
        limits::Limits,
        secret::Secret,
    },
};

/// The default for [`RemoteBuilder::retries`](crate::RemoteBuilder::retries).
const DEFAULT_READ_RETRIES: u32 = 3;

/// For retrying a read. A caller is waiting for the result, so the delay grows only to a second.
const READ_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));

pub(crate) struct Client {
    http: legacy::Client<HttpsConnector<HttpConnector>, Body>,
    servers: Vec<Uri>,
    /// Counts up whenever the server in use fails.
    generation: watch::Sender<usize>,
    retries: u32,
    token_source: TokenSource,
    token: Mutex<Option<HeaderValue>>,
}

#[derive(Clone, Debug, Default)]
pub(crate) enum TokenSource {
    #[default]
    None,
    Token(Secret),
    File(PathBuf),
}

impl Client {
    pub(crate) fn new(
        servers: Vec<Uri>,
        tls: rustls::ClientConfig,
        server_name: Option<&str>,
        token_source: TokenSource,
        retries: Option<u32>,
        limits: &Limits,
    ) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(limits.connect_timeout));
        let mut connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http();
        if let Some(name) = server_name {
            let parsed = name
                .to_owned()
                .try_into()
                .map_err(|_| error!(Invalid, "{} is not a TLS server name", Quoted(name)))?;
            connector = connector.with_server_name_resolver(FixedServerNameResolver::new(parsed));
        }
        let mut http = legacy::Client::builder(TokioExecutor::new());
        http.pool_timer(TokioTimer::new())
            .pool_idle_timeout(Duration::from_secs(30))
            .pool_max_idle_per_host(8);
        let http = http.build(connector.enable_http1().wrap_connector(tcp));
        Ok(Self {
            http,
            retries: retries.unwrap_or(DEFAULT_READ_RETRIES.max(servers.len() as u32 - 1)),
            servers,
            generation: watch::Sender::new(0),
            token: Mutex::new(token_source.header()?),
            token_source,
        })
    }

    pub(super) fn generation(&self) -> usize {
        *self.generation.borrow()
    }

    pub(crate) fn server_count(&self) -> usize {
        self.servers.len()
    }

    /// The base URL of each server.
    pub(crate) fn servers(&self) -> &[Uri] {
        &self.servers
    }

    /// Resolves once another request has given up on the server that is now in use.
    pub(crate) fn moved_on(&self) -> impl Future<Output = ()> + use<> {
        let mut changes = self.generation.subscribe();
        async move { _ = changes.changed().await }
    }

    /// Sends `request` once, and reads the whole answer.
    pub(crate) async fn send(&self, request: &ApiRequest) -> Result<ApiResponse> {
        if let Some(token) = &request.token_override {
            let header = token.as_ref().map(token_header).transpose()?;
            return self.send_with_token(request, header).await;
        }
        let token = self.token.lock().clone();
        let response = self.send_with_token(request, token.clone()).await?;
        // A refused request has had no effect, so it is sent again if the token has been replaced.
        if response.status == StatusCode::FORBIDDEN
            && let Ok(reloaded) = self.token_source.header()
            && reloaded != token
        {
            self.token.lock().clone_from(&reloaded);
            return self.send_with_token(request, reloaded).await;
        }
        Ok(response)
    }

    /// Sends `request` to every server, and ignores what they answer.
    pub(crate) async fn broadcast(&self, request: &ApiRequest) {
        let token = self.token.lock().clone();
        let send = async |server: &Uri| {
            let http_request = build_request(request, token.clone(), request.body.clone().into())?;
            let server = server.to_string();
            let mut connected = true;
            let sending =
                self.send_to_server(server.trim_end_matches('/'), http_request, &mut connected);
            clock::within(request.timeout, "the request", sending).await
        };
        let sends: Vec<_> = self.servers.iter().map(send).collect();
        futures_util::future::join_all(sends).await;
    }

    /// `request` with `body`, which is made anew for each server. The answer is left to be read.
    pub(super) async fn stream(
        &self,
        request: &ApiRequest,
        body: impl Fn() -> Body,
    ) -> Result<Response<Incoming>> {
        let token = self.token.lock().clone();
        let sent = self
            .dispatch(request.timeout, || {
                Some(build_request(request, token.clone(), body()))
            })
            .await;
        sent.map(|(response, _)| response)
    }

    /// Sends what `make_request` makes until a server takes it, and says whose turn that was. It moves on only from
    /// one that was not reached or that turned it away, so a write is never made twice.
    pub(crate) async fn dispatch(
        &self,
        timeout: Duration,
        mut make_request: impl FnMut() -> Option<Result<Request<Body>>>,
    ) -> Result<(Response<Incoming>, usize)> {
        let mut best_result = Err(error!(Unavailable, "there is no server"));
        for _ in 0..self.servers.len() {
            let Some(request) = make_request() else { break };
            let request = request?;
            let generation = self.generation();
            let mut connected = true;
            let server = self.servers[generation % self.servers.len()].to_string();
            let server = server.trim_end_matches('/');
            let is_write = !request.method().is_safe();
            let result = clock::within(
                timeout,
                "the request",
                self.send_to_server(server, request, &mut connected),
            )
            .await;
            let result = result.map_err(|error| {
                if is_write && connected {
                    error.with_kind(ErrorKind::TimedOut)
                } else {
                    error
                }
            });
            let is_rejected = result.as_ref().is_ok_and(is_turned_away);
            if result.is_err() || is_rejected {
                self.move_on(generation);
            }
            // A server's own words say more than a refused connection.
            if result.is_ok() || connected || best_result.is_err() {
                best_result = result
                    .map(|response| (response, generation))
                    .context(format_args!("no answer from {server}"));
            }
            if connected && !is_rejected {
                break;
            }
        }
        best_result
    }

    /// [`send`](Self::send), tried a few times while the answer is "not now".
    pub(crate) async fn read(&self, request: &ApiRequest) -> Result<ApiResponse> {
        let mut backoff = READ_BACKOFF;
        for _ in 0..self.retries {
            let retry_after = match self.send(request).await {
                Ok(response) if !response.is_retryable() => return Ok(response),
                result => result.map_or(Duration::ZERO, |response| response.retry_after()),
            };
            backoff.wait_at_least(retry_after).await;
        }
        self.send(request).await
    }

    async fn send_with_token(
        &self,
        request: &ApiRequest,
        token: Option<HeaderValue>,
    ) -> Result<ApiResponse> {
        let make_request = || {
            Some(build_request(
                request,
                token.clone(),
                request.body.clone().into(),
            ))
        };
        let (http_response, generation) = self.dispatch(request.timeout, make_request).await?;
        let response = clock::within(
            request.timeout,
            "reading the answer",
            ApiResponse::collect(http_response, generation),
        )
        .await;
        // A write can be answered 5xx for reasons that are not this server's, such as a peer that is down.
        if response.as_ref().map_or(true, |response| {
            response.is_server_error() && request.method == Method::GET
        }) {
            self.move_on(generation);
        }
        response
    }

    pub(crate) fn move_on(&self, failed_generation: usize) {
        self.generation.send_if_modified(|generation| {
            let is_first_to_fail = *generation == failed_generation;
            *generation = generation.wrapping_add(is_first_to_fail.into());
            is_first_to_fail
        });
    }

    async fn send_to_server(
        &self,
        server: &str,
        mut request: Request<Body>,
        connected: &mut bool,
    ) -> Result<Response<Incoming>> {
        let url = format!("{server}{}", request.uri());
        *request.uri_mut() = url.parse().map_err(|cause| error!(Invalid, "{cause}"))?;
        self.http.request(request).await.map_err(|error| {
            *connected = !error.is_connect();
            Error::from_chain(
                ErrorKind::Unavailable,
                std::error::Error::source(&error).unwrap_or(&error),
            )
            .with_source(error)
        })
    }
}

fn build_request(
    request: &ApiRequest,
    token: Option<HeaderValue>,
    body: Body,
) -> Result<Request<Body>> {
    let http_request = Request::builder()
        .method(request.method.clone())
        .uri(request.to_string())
        .body(body);
    let mut http_request = http_request.map_err(|cause| error!(Invalid, "{cause}"))?;
    if let Some(token) = token {
        http_request.headers_mut().insert(TOKEN_HEADER, token);
    }
    Ok(http_request)
}

impl TokenSource {
    fn header(&self) -> Result<Option<HeaderValue>> {
        match self {
            Self::None => Ok(None),
            Self::Token(token) => token_header(token).map(Some),
            Self::File(path) => token_header(&Secret::new(read_text(path)?))
                .map(Some)
                .context(path.display()),
        }
    }
}

/// An empty token is an error, since the server would take it for an anonymous caller.
pub(crate) fn token_header(token: &Secret) -> Result<HeaderValue> {
    let token = token.expose().trim().trim_matches('"');
    ensure!(!token.is_empty(), Invalid, "the ACL token is empty");
    let header = HeaderValue::from_str(token);
    let mut header = header.map_err(|_| error!(Invalid, "the ACL token is more than one line"))?;
    header.set_sensitive(true);
    Ok(header)
}
