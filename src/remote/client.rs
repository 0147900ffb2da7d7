//! The HTTP client, which sends each request to the current server and fails over to the next
//! server when the current server fails.
//!
//! The number of failovers so far is called the *generation*. It selects the current server. Each
//! response records its generation, so that later code can tell whether the client has changed
//! servers since.

use std::{path::PathBuf, sync::Arc, time::Duration};

use http::{
    HeaderValue, Method, Request, Response, StatusCode, Uri,
    header::{CONNECTION, UPGRADE},
};
use hyper::{body::Incoming, upgrade::Upgraded};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::{legacy, legacy::connect::HttpConnector},
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use rustls_pki_types::ServerName;
use tokio::sync::watch;

use super::{login::Login, request::ApiRequest, response::ApiResponse};
use crate::{
    consul_api::headers::{TOKEN_HEADER, is_rejected_without_effect},
    dataplane::http::body::Body,
    model::{Partition, files::read_text},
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

/// How long an HTTP/2 connection may be silent before it is pinged, and then before it is closed.
const HTTP2_PING_INTERVAL: Duration = Duration::from_secs(5);

/// The backoff for retrying a read. A caller is waiting for the result, so the delay grows only to
/// a second.
pub(super) const READ_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(100), Duration::from_secs(1));

/// An HTTP client for the servers of one cluster.
pub(crate) struct Client {
    http: legacy::Client<HttpsConnector<HttpConnector>, Body>,
    /// The client for upgrades. It keeps no idle connection, which could have died with the upgraded
    /// connection that is being replaced.
    unpooled: legacy::Client<HttpsConnector<HttpConnector>, Body>,
    /// The client that replaces `http` if the servers turn out to be Consul's.
    for_consul: Option<legacy::Client<HttpsConnector<HttpConnector>, Body>>,
    servers: Vec<Uri>,
    /// The number of failovers so far. The current server is `servers[generation % servers.len()]`.
    generation: watch::Sender<usize>,
    /// How many times [`read`](Self::read) retries after its first attempt.
    retries: u32,
    token_source: TokenSource,
    /// Present if `token_source` is a login.
    pub(super) login: Option<Arc<Login>>,
    /// The token that was last got from `token_source`.
    token: watch::Sender<Option<HeaderValue>>,
}

/// Where the ACL token comes from.
#[derive(Clone, Debug, Default)]
pub(crate) enum TokenSource {
    #[default]
    None,
    Token(Secret),
    File(PathBuf),
    Login {
        method: String,
        jwt_file: PathBuf,
    },
}

impl Client {
    pub(crate) fn new(
        servers: Vec<Uri>,
        tls: rustls::ClientConfig,
        server_name: Option<&str>,
        token_source: TokenSource,
        partition: &Partition,
        retries: Option<u32>,
        limits: &Limits,
    ) -> Result<Self> {
        let login = match &token_source {
            TokenSource::Login { method, jwt_file } => {
                Some(Login::new(method, jwt_file.clone(), partition)?)
            }
            _ => None,
        };
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(limits.connect_timeout));
        let parse_name = |name: &str| {
            ServerName::try_from(name.to_owned())
                .map_err(|_| error!(Invalid, "{} is not a TLS server name", Quoted(name)))
        };
        let server_name = server_name.map(parse_name).transpose()?;
        let connector = || {
            let builder = HttpsConnectorBuilder::new()
                .with_tls_config(tls.clone())
                .https_or_http();
            match server_name.clone() {
                Some(name) => builder.with_server_name_resolver(FixedServerNameResolver::new(name)),
                None => builder,
            }
        };
        let http1 = connector().enable_http1().wrap_connector(tcp.clone());
        let any_version = connector().enable_all_versions().wrap_connector(tcp);
        let mut http = legacy::Client::builder(TokioExecutor::new());
        http.timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(Duration::from_secs(30))
            .http2_keep_alive_interval(HTTP2_PING_INTERVAL)
            .http2_keep_alive_timeout(HTTP2_PING_INTERVAL);
        Ok(Self {
            http: http.pool_max_idle_per_host(8).build(http1.clone()),
            for_consul: Some(http.pool_max_idle_per_host(2).build(any_version)),
            unpooled: http.pool_max_idle_per_host(0).build(http1),
            retries: retries.unwrap_or(DEFAULT_READ_RETRIES.max(servers.len() as u32 - 1)),
            servers,
            generation: watch::Sender::new(0),
            login: login.map(Arc::new),
            token: watch::Sender::new(token_source.header()?),
            token_source,
        })
    }

    /// Makes the client keep few idle connections, and use HTTP/2 if TLS negotiates it, because Consul
    /// limits the connections from each address.
    pub(super) fn save_connections(&mut self) {
        if let Some(for_consul) = self.for_consul.take() {
            self.http = for_consul;
        }
    }

    /// Returns the number of failovers so far, which identifies the current server.
    pub(super) fn generation(&self) -> usize {
        *self.generation.borrow()
    }

    pub(crate) fn server_count(&self) -> usize {
        self.servers.len()
    }

    /// Returns the position in [`servers`](Self::servers) of the server that `generation` selects.
    pub(super) fn server_index(&self, generation: usize) -> usize {
        generation % self.servers.len()
    }

    /// Returns the base URL of each server.
    pub(crate) fn servers(&self) -> &[Uri] {
        &self.servers
    }

    /// Returns a future that resolves at the next failover from the current server.
    pub(crate) fn next_failover(&self) -> impl Future<Output = ()> + use<> {
        let mut changes = self.generation.subscribe();
        async move { _ = changes.changed().await }
    }

    /// Waits until the current server is no longer that of `generation`.
    pub(super) async fn moved_from(&self, generation: usize) {
        let has_moved = |now: &usize| self.server_index(*now) != self.server_index(generation);
        _ = self.generation.subscribe().wait_for(has_moved).await;
    }

    pub(super) fn retries(&self) -> u32 {
        self.retries
    }

    /// Returns the token as it was last read.
    pub(super) fn token(&self) -> Option<HeaderValue> {
        self.token.borrow().clone()
    }

    pub(super) fn set_token(&self, new: Option<HeaderValue>) {
        self.token
            .send_if_modified(|token| std::mem::replace(token, new) != *token);
    }

    /// Waits until the client has a token other than `old`.
    pub(super) async fn token_replaced(&self, old: &Option<HeaderValue>) {
        _ = self.token.subscribe().wait_for(|token| token != old).await;
    }

    /// Returns the token for a request, after logging in if that is necessary.
    async fn usable_token(&self) -> Result<Option<HeaderValue>> {
        if let Some(login) = &self.login {
            Box::pin(login.ensure_token(self)).await?;
        }
        Ok(self.token())
    }

    /// Like [`usable_token`](Self::usable_token), but first reads a token file again.
    pub(super) async fn latest_token(&self) -> Result<Option<HeaderValue>> {
        if self.login.is_none() {
            self.reload_token();
        }
        self.usable_token().await
    }

    /// Opens a connection that speaks `protocol`, and returns it with its server's generation. Fails
    /// with `Unsupported` if the server, or a proxy in front of it, does not upgrade the request.
    pub(super) async fn upgrade(
        &self,
        request: &ApiRequest,
        protocol: &'static str,
        token: &Option<HeaderValue>,
    ) -> Result<(TokioIo<Upgraded>, usize)> {
        let make_request = || {
            let mut request = build_request(request, token.clone(), Body::empty())?;
            let headers = request.headers_mut();
            headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
            headers.insert(UPGRADE, HeaderValue::from_static(protocol));
            Ok(request)
        };
        let (response, generation) = self
            .dispatch(request.timeout, || Some(make_request()))
            .await?;
        let status = response.status();
        if status == StatusCode::SWITCHING_PROTOCOLS {
            let upgraded = hyper::upgrade::on(response).await;
            let upgraded = upgraded.map_err(|cause| error!(Unavailable, "{cause}"))?;
            return Ok((TokioIo::new(upgraded), generation));
        }
        let reading = ApiResponse::collect(response, generation);
        let response = clock::with_timeout(request.timeout, "reading the response", reading).await;
        match response.and_then(ApiResponse::error_for_status) {
            Err(error) if error.is_transient() && status != StatusCode::NOT_IMPLEMENTED => {
                self.fail_over(generation);
                Err(error)
            }
            _ => Err(error!(
                Unsupported,
                "the server answered {status} to {request}; it is of an earlier release, or an HTTP \
                 proxy in between does not pass upgrades on"
            )),
        }
    }

    /// Sends `request` and reads the whole response. Unlike [`read`](Self::read), this does not
    /// back off and retry.
    pub(crate) async fn send(&self, request: &ApiRequest) -> Result<ApiResponse> {
        self.send_via(None, request).await
    }

    /// Like [`send`](Self::send), but tries only the server of `generation`. If that server fails
    /// and `generation` is current, the client still fails over for its later requests.
    pub(super) async fn send_to(
        &self,
        generation: usize,
        request: &ApiRequest,
    ) -> Result<ApiResponse> {
        self.send_via(Some(generation), request).await
    }

    /// Sends `request` to the server of the `pinned` generation, or to any server.
    async fn send_via(&self, pinned: Option<usize>, request: &ApiRequest) -> Result<ApiResponse> {
        if let Some(token) = &request.token_override {
            let header = token.as_ref().map(token_header).transpose()?;
            return self.send_with_token(pinned, request, header).await;
        }
        let token = self.usable_token().await?;
        let response = self.send_with_token(pinned, request, token.clone()).await?;
        if response.status != StatusCode::FORBIDDEN {
            return Ok(response);
        }
        match &self.login {
            Some(login) => Box::pin(login.replace_if_unknown(self, token.clone())).await,
            None => self.reload_token(),
        }
        // A request that got a 403 had no effect, so it is safe to send it again with a new token.
        match self.token() {
            new if new != token => self.send_with_token(pinned, request, new).await,
            _ => Ok(response),
        }
    }

    /// Looks for a new token, because a server has denied something. A token file is read at once,
    /// unless it has become unreadable. A client that logs in checks its token in the background.
    pub(super) fn reload_token(&self) {
        if let Some(login) = &self.login {
            login.check_requested.notify_one();
        } else if let Ok(reloaded) = self.token_source.header() {
            self.set_token(reloaded);
        }
    }

    /// Sends `request` to every server, and ignores the responses and any errors.
    pub(crate) async fn broadcast(&self, request: &ApiRequest) {
        let token = self.token();
        let send = async |server: &Uri| {
            let http_request = build_request(request, token.clone(), request.body.clone().into())?;
            let server = server.to_string();
            let mut connected = true;
            let sending =
                self.send_to_server(server.trim_end_matches('/'), http_request, &mut connected);
            clock::with_timeout(request.timeout, "the request", sending).await
        };
        let sends: Vec<_> = self.servers.iter().map(send).collect();
        futures_util::future::join_all(sends).await;
    }

    /// Sends `request` with a streaming body, and returns the response without reading its body.
    /// `body` is called again for each server that is tried.
    pub(super) async fn stream(
        &self,
        request: &ApiRequest,
        body: impl Fn() -> Body,
    ) -> Result<Response<Incoming>> {
        // A streaming request is rare and costly to repeat, so reload the token file before sending
        // it. Other requests reload the file only after a 403.
        let token = self.latest_token().await?;
        let result = self
            .dispatch(request.timeout, || {
                Some(build_request(request, token.clone(), body()))
            })
            .await;
        result.map(|(response, _)| response)
    }

    /// Sends a request to each server in turn until one accepts it. Returns the response, and the
    /// generation of the server that gave it.
    ///
    /// `make_request` builds the request for each attempt, and returns `None` if the request cannot
    /// be sent again. The next server is tried only if the connection to the previous server
    /// failed, or if that server rejected the request without acting on it. A write is therefore
    /// never applied twice.
    pub(crate) async fn dispatch(
        &self,
        timeout: Duration,
        make_request: impl FnMut() -> Option<Result<Request<Body>>>,
    ) -> Result<(Response<Incoming>, usize)> {
        self.dispatch_via(None, timeout, make_request).await
    }

    /// Like [`dispatch`](Self::dispatch). With a `pinned` generation, tries only its server.
    async fn dispatch_via(
        &self,
        pinned: Option<usize>,
        timeout: Duration,
        mut make_request: impl FnMut() -> Option<Result<Request<Body>>>,
    ) -> Result<(Response<Incoming>, usize)> {
        let mut best_result = Err(error!(Unavailable, "there is no server"));
        let attempts = pinned.map_or(self.servers.len(), |_| 1);
        for _ in 0..attempts {
            let Some(request) = make_request() else { break };
            let request = request?;
            let generation = pinned.unwrap_or_else(|| self.generation());
            let mut connected = true;
            let server = self.servers[self.server_index(generation)].to_string();
            let server = server.trim_end_matches('/');
            let is_write = !request.method().is_safe();
            let result = clock::with_timeout(
                timeout,
                "the request",
                self.send_to_server(server, request, &mut connected),
            )
            .await;
            // A write that failed after connecting may have been applied. `TimedOut` is the error
            // kind that says so.
            let result = result.map_err(|error| {
                if is_write && connected {
                    error.with_kind(ErrorKind::TimedOut)
                } else {
                    error
                }
            });
            let is_rejected = result.as_ref().is_ok_and(is_rejected_without_effect);
            if result.is_err() || is_rejected {
                self.fail_over(generation);
            }
            // Prefer an earlier server's response to a later connection failure, because the
            // response is more informative.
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

    /// Like [`send`](Self::send), but retries with backoff while no server can be reached or the
    /// server reports a temporary error.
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

    pub(super) async fn send_with_token(
        &self,
        pinned: Option<usize>,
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
        let (http_response, generation) = self
            .dispatch_via(pinned, request.timeout, make_request)
            .await?;
        let response = clock::with_timeout(
            request.timeout,
            "reading the response",
            ApiResponse::collect(http_response, generation),
        )
        .await;
        // Fail over on a 5xx only for a read. A write can get a 5xx for reasons that have nothing
        // to do with this server, such as a peer that is down.
        if response.as_ref().map_or(true, |response| {
            response.is_server_error() && request.method == Method::GET
        }) {
            self.fail_over(generation);
        }
        response
    }

    /// Fails over to the next server, unless another request has already failed over from
    /// `failed_generation`.
    pub(crate) fn fail_over(&self, failed_generation: usize) {
        self.generation.send_if_modified(|generation| {
            let is_first_to_fail = *generation == failed_generation;
            *generation = generation.wrapping_add(is_first_to_fail.into());
            is_first_to_fail
        });
    }

    /// Sends `request` to `server`. Sets `connected` to `false` if the connection could not be
    /// made, which means that the server cannot have seen the request.
    async fn send_to_server(
        &self,
        server: &str,
        mut request: Request<Body>,
        connected: &mut bool,
    ) -> Result<Response<Incoming>> {
        let url = format!("{server}{}", request.uri());
        *request.uri_mut() = url.parse().map_err(|cause| error!(Invalid, "{cause}"))?;
        let http = if request.headers().contains_key(UPGRADE) {
            &self.unpooled
        } else {
            &self.http
        };
        http.request(request).await.map_err(|error| {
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
    /// Returns the token as a header value, or `None` if there is no token yet. A token file is read
    /// again on each call.
    fn header(&self) -> Result<Option<HeaderValue>> {
        match self {
            Self::None | Self::Login { .. } => Ok(None),
            Self::Token(token) => token_header(token).map(Some),
            Self::File(path) => token_header(&Secret::new(read_text(path)?))
                .map(Some)
                .context(path.display()),
        }
    }
}

/// Converts `token` into a header value. An empty token is an error, because the server would treat
/// the request as anonymous.
pub(crate) fn token_header(token: &Secret) -> Result<HeaderValue> {
    let token = token.expose().trim().trim_matches('"');
    ensure!(!token.is_empty(), Invalid, "the ACL token is empty");
    let header = HeaderValue::from_str(token);
    let mut header = header.map_err(|_| error!(Invalid, "the ACL token is more than one line"))?;
    header.set_sensitive(true);
    Ok(header)
}
