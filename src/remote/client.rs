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
const USUAL_RETRIES: u32 = 3;

/// For retrying a read. A caller is waiting for the result, so the delay grows only to a second.
const READ_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));

pub(crate) struct Client {
    http: legacy::Client<HttpsConnector<HttpConnector>, Body>,
    servers: Vec<Uri>,
    /// Counts up whenever the server in use fails.
    turn: watch::Sender<usize>,
    retries: u32,
    credential: TokenSource,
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
        credential: TokenSource,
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
            retries: retries.unwrap_or(USUAL_RETRIES.max(servers.len() as u32 - 1)),
            servers,
            turn: watch::Sender::new(0),
            token: Mutex::new(credential.header()?),
            credential,
        })
    }

    pub(super) fn turn(&self) -> usize {
        *self.turn.borrow()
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
        let mut turn = self.turn.subscribe();
        async move { _ = turn.changed().await }
    }

    /// Sends `call` once, and reads the whole answer.
    pub(crate) async fn send(&self, call: &ApiRequest) -> Result<ApiResponse> {
        let own = self.token.lock().clone();
        let Some(bearer) = &call.bearer else {
            let reply = self.send_with(call, own.clone()).await?;
            // A refused request has had no effect, so it is sent again if the token has been replaced.
            if reply.status == StatusCode::FORBIDDEN
                && let Ok(newer) = self.credential.header()
                && newer != own
            {
                self.token.lock().clone_from(&newer);
                return self.send_with(call, newer).await;
            }
            return Ok(reply);
        };
        self.send_with(call, bearer.as_ref().map(token_header).transpose()?)
            .await
    }

    /// Sends `call` to every server, and ignores what they answer.
    pub(crate) async fn broadcast(&self, call: &ApiRequest) {
        let token = self.token.lock().clone();
        let send = async |server: &Uri| {
            let request = request(call, token.clone(), call.body.clone().into())?;
            let server = server.to_string();
            let mut reached = true;
            let exchange = self.exchange(server.trim_end_matches('/'), request, &mut reached);
            clock::within(call.timeout, "the request", exchange).await
        };
        futures_util::future::join_all(Vec::from_iter(self.servers.iter().map(send))).await;
    }

    /// `call` with `body`, which is made anew for each server. The answer is left to be read.
    pub(super) async fn stream(
        &self,
        call: &ApiRequest,
        body: impl Fn() -> Body,
    ) -> Result<Response<Incoming>> {
        let token = self.token.lock().clone();
        let sent = self
            .dispatch(call.timeout, || Some(request(call, token.clone(), body())))
            .await;
        sent.map(|(response, _)| response)
    }

    /// Sends what `next` makes until a server takes it, and says whose turn that was. It moves on only from
    /// one that was not reached or that turned it away, so a write is never made twice.
    pub(crate) async fn dispatch(
        &self,
        timeout: Duration,
        mut next: impl FnMut() -> Option<Result<Request<Body>>>,
    ) -> Result<(Response<Incoming>, usize)> {
        let mut outcome = Err(error!(Unavailable, "there is no server"));
        for _ in 0..self.servers.len() {
            let Some(request) = next() else { break };
            let (request, turn, mut reached) = (request?, self.turn(), true);
            let server = self.servers[turn % self.servers.len()].to_string();
            let server = server.trim_end_matches('/');
            let is_write = !request.method().is_safe();
            let answer = clock::within(
                timeout,
                "the request",
                self.exchange(server, request, &mut reached),
            )
            .await;
            let answer = answer.map_err(|error| {
                if is_write && reached {
                    error.with_kind(ErrorKind::TimedOut)
                } else {
                    error
                }
            });
            let turned_away = answer.as_ref().is_ok_and(is_turned_away);
            if answer.is_err() || turned_away {
                self.move_on(turn);
            }
            // A server's own words say more than a refused connection.
            if answer.is_ok() || reached || outcome.is_err() {
                outcome = answer
                    .map(|it| (it, turn))
                    .context(format_args!("no answer from {server}"));
            }
            if reached && !turned_away {
                break;
            }
        }
        outcome
    }

    /// [`send`](Self::send), tried a few times while the answer is "not now".
    pub(crate) async fn read(&self, call: &ApiRequest) -> Result<ApiResponse> {
        let mut backoff = READ_BACKOFF;
        for _ in 0..self.retries {
            let asked = match self.send(call).await {
                Ok(reply) if !reply.is_worth_repeating() => return Ok(reply),
                outcome => outcome.map_or(Duration::ZERO, |reply| reply.retry_after()),
            };
            backoff.wait_at_least(asked).await;
        }
        self.send(call).await
    }

    async fn send_with(
        &self,
        call: &ApiRequest,
        token: Option<HeaderValue>,
    ) -> Result<ApiResponse> {
        let next = || Some(request(call, token.clone(), call.body.clone().into()));
        let (response, turn) = self.dispatch(call.timeout, next).await?;
        let reply = clock::within(
            call.timeout,
            "reading the answer",
            ApiResponse::of(response, turn),
        )
        .await;
        // A write can be answered 5xx for reasons that are not this server's, such as a peer that is down.
        if reply.as_ref().map_or(true, |reply| {
            reply.is_server_trouble() && call.method == Method::GET
        }) {
            self.move_on(turn);
        }
        reply
    }

    pub(crate) fn move_on(&self, from: usize) {
        self.turn.send_if_modified(|turn| {
            let is_first_to_fail = *turn == from;
            *turn = turn.wrapping_add(is_first_to_fail.into());
            is_first_to_fail
        });
    }

    async fn exchange(
        &self,
        server: &str,
        mut request: Request<Body>,
        reached: &mut bool,
    ) -> Result<Response<Incoming>> {
        let url = format!("{server}{}", request.uri());
        *request.uri_mut() = url.parse().map_err(|cause| error!(Invalid, "{cause}"))?;
        self.http.request(request).await.map_err(|error| {
            *reached = !error.is_connect();
            Error::from_chain(
                ErrorKind::Unavailable,
                std::error::Error::source(&error).unwrap_or(&error),
            )
            .with_source(error)
        })
    }
}

fn request(call: &ApiRequest, token: Option<HeaderValue>, body: Body) -> Result<Request<Body>> {
    let request = Request::builder()
        .method(call.method.clone())
        .uri(call.to_string())
        .body(body);
    let mut request = request.map_err(|cause| error!(Invalid, "{cause}"))?;
    request
        .headers_mut()
        .extend(token.map(|token| (TOKEN_HEADER, token)));
    Ok(request)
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
