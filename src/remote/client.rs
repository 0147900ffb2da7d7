//! One HTTP request to whichever server answers.

use std::{
    fmt::{self, Write},
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Uri, header::RETRY_AFTER};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Serialize, de::DeserializeOwned};

use super::json;
use crate::{
    base::{
        clock,
        error::{Error, ErrorKind, Quoted, Result, ResultExt, ensure, error},
        limits::Limits,
        secret::Secret,
    },
    files::read_text,
    model::{
        Namespace, Partition, PeerName,
        document::{Document, UnknownKeys},
    },
    workload::Body,
};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const MAX_REPLY_BYTES: usize = 256 << 20;
const USUAL_RETRIES: u32 = 3;
/// Someone is waiting for a read, so one that is told to wait longer than this fails instead.
const MAX_READ_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Client {
    http: legacy::Client<HttpsConnector<HttpConnector>, Body>,
    servers: Vec<Uri>,
    /// Counts up whenever the server in use fails.
    turn: AtomicUsize,
    retries: u32,
    credential: Credential,
    token: Mutex<Option<HeaderValue>>,
}

#[derive(Clone, Debug, Default)]
pub(super) enum Credential {
    #[default]
    None,
    Token(Secret),
    File(PathBuf),
}

/// A request, whichever server it goes to. It displays as its path and query.
#[derive(Clone)]
pub(super) struct Call {
    method: Method,
    path: String,
    query: String,
    body: Bytes,
    timeout: Duration,
}

pub(super) struct Reply {
    pub(super) status: StatusCode,
    pub(super) headers: HeaderMap,
    body: Bytes,
    /// Which turn's server gave it. Indexes from different servers cannot be compared.
    pub(super) turn: usize,
}

impl Client {
    pub(super) fn new(
        servers: Vec<Uri>,
        tls: rustls::ClientConfig,
        server_name: Option<&str>,
        credential: Credential,
        retries: Option<u32>,
        limits: &Limits,
    ) -> Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(limits.connect_timeout));
        let mut connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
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
            turn: AtomicUsize::new(0),
            token: Mutex::new(credential.header()?),
            credential,
        })
    }

    pub(super) fn turn(&self) -> usize {
        self.turn.load(Ordering::Relaxed)
    }

    /// Sends `call` once. It moves on to another server only while none has been reached, so a write
    /// is never made twice.
    pub(super) async fn send(&self, call: &Call) -> Result<Reply> {
        let mut untried = self.servers.len();
        loop {
            let turn = self.turn();
            let server = &self.servers[turn % self.servers.len()];
            let mut reached = true;
            let outcome =
                clock::within(call.timeout, "the request", self.exchange(server, call, turn, &mut reached))
                    .await;
            // A write can be answered 5xx for reasons that are not this server's, such as a peer that is down.
            if outcome.as_ref().map_or(true, |reply| reply.is_server_trouble() && call.method == Method::GET)
            {
                _ = self.turn.compare_exchange(
                    turn,
                    turn.wrapping_add(1),
                    Ordering::Relaxed,
                    Ordering::Relaxed,
                );
            }
            untried -= 1;
            match outcome {
                Err(_) if !reached && untried > 0 => {}
                outcome => {
                    return outcome.context(format_args!(
                        "no answer from {}",
                        server.to_string().trim_end_matches('/')
                    ));
                }
            }
        }
    }

    /// [`send`](Self::send), tried a few times while the answer is "not now".
    pub(super) async fn read(&self, call: &Call) -> Result<Reply> {
        for failures in 1..=self.retries {
            let asked = match self.send(call).await {
                Ok(reply) if !reply.is_worth_repeating() => return Ok(reply),
                outcome => outcome.map_or(Duration::ZERO, |reply| reply.retry_after()),
            };
            let pause = clock::backoff(Duration::from_millis(100), Duration::from_secs(1), failures);
            tokio::time::sleep(pause.max(asked)).await;
        }
        self.send(call).await
    }

    /// A refused request has had no effect, so it is sent again if the token has been replaced.
    async fn exchange(&self, server: &Uri, call: &Call, turn: usize, reached: &mut bool) -> Result<Reply> {
        let token = self.token.lock().clone();
        let reply = self.request(server, call, token.clone(), turn, reached).await?;
        if reply.status == StatusCode::FORBIDDEN
            && let Ok(newer) = self.credential.header()
            && newer != token
        {
            self.token.lock().clone_from(&newer);
            return self.request(server, call, newer, turn, reached).await;
        }
        Ok(reply)
    }

    async fn request(
        &self,
        server: &Uri,
        call: &Call,
        token: Option<HeaderValue>,
        turn: usize,
        reached: &mut bool,
    ) -> Result<Reply> {
        let url = format!("{}{call}", server.to_string().trim_end_matches('/'));
        let request =
            Request::builder().method(call.method.clone()).uri(url).body(Body::from(call.body.clone()));
        let mut request = request.map_err(|cause| error!(Invalid, "{cause}"))?;
        request.headers_mut().extend(token.map(|token| (json::TOKEN_HEADER, token)));
        let response = self.http.request(request).await.map_err(|error| {
            *reached = !error.is_connect();
            Error::from_chain(ErrorKind::Unavailable, std::error::Error::source(&error).unwrap_or(&error))
        });
        let (head, body) = response?.into_parts();
        Ok(Reply {
            status: head.status,
            headers: head.headers,
            body: Body::wrap(body).bytes(MAX_REPLY_BYTES).await?,
            turn,
        })
    }
}

impl Credential {
    fn header(&self) -> Result<Option<HeaderValue>> {
        match self {
            Self::None => Ok(None),
            Self::Token(token) => token_header(token).map(Some),
            Self::File(path) => {
                token_header(&Secret::new(read_text(path)?)).map(Some).context(path.display())
            }
        }
    }
}

/// An empty token is an error, since the server would take it for an anonymous caller.
fn token_header(token: &Secret) -> Result<HeaderValue> {
    let token = token.expose().trim().trim_matches('"');
    ensure!(!token.is_empty(), Invalid, "the ACL token is empty");
    let header = HeaderValue::from_str(token);
    let mut header = header.map_err(|_| error!(Invalid, "the ACL token is more than one line"))?;
    header.set_sensitive(true);
    Ok(header)
}

impl Call {
    pub(super) fn new(method: Method, path: &str) -> Self {
        // Long enough for a server to try every address of a peering token.
        Self {
            method,
            path: path.into(),
            query: String::new(),
            body: Bytes::new(),
            timeout: Duration::from_secs(60),
        }
    }

    pub(super) fn get(path: &str) -> Self {
        Self::new(Method::GET, path).timeout(Duration::from_secs(10))
    }

    pub(super) fn put(path: &str) -> Self {
        Self::new(Method::PUT, path)
    }

    pub(super) fn segment(mut self, text: &str) -> Self {
        _ = write!(self.path, "/{}", utf8_percent_encode(text, ESCAPED));
        self
    }

    pub(super) fn param(mut self, name: &str, value: impl fmt::Display) -> Self {
        let separator = if self.query.is_empty() { '?' } else { '&' };
        _ = write!(self.query, "{separator}{name}={}", utf8_percent_encode(&value.to_string(), ESCAPED));
        self
    }

    /// Nothing for the default one, since Consul's free edition refuses the parameter.
    pub(super) fn namespace(self, namespace: &Namespace) -> Self {
        if namespace.is_default() { self } else { self.param("ns", namespace) }
    }

    /// Likewise.
    pub(super) fn partition(self, partition: &Partition) -> Self {
        if partition.is_default() { self } else { self.param("partition", partition) }
    }

    pub(super) fn peer(self, peer: Option<&PeerName>) -> Self {
        peer.into_iter().fold(self, |call, peer| call.param("peer", peer))
    }

    pub(super) fn json(self, body: &impl Serialize) -> Result<Self> {
        let body =
            serde_json::to_vec(body).map_err(|cause| error!(Internal, "cannot encode a request: {cause}"))?;
        Ok(self.body(body.into()))
    }

    pub(super) fn body(self, body: Bytes) -> Self {
        Self { body, ..self }
    }

    pub(super) fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.path, self.query)
    }
}

impl Reply {
    /// The reply if it is a success, or else the server's own words as an error.
    pub(super) fn ok(self) -> Result<Self> {
        if self.status.is_success() {
            return Ok(self);
        }
        let words: String = self
            .text()
            .trim()
            .chars()
            .map(|letter| if letter.is_control() { ' ' } else { letter })
            .take(2000)
            .collect();
        let kind = json::kind_of(self.status);
        Err(match kind {
            _ if words.is_empty() => Error::new(kind, format_args!("the server answered {}", self.status)),
            ErrorKind::Unavailable | ErrorKind::Internal => {
                Error::new(kind, format_args!("the server answered {}: {words}", self.status))
            }
            _ => Error::new(kind, words),
        })
    }

    /// An older Consul has fewer kinds of config entry, and says so with a 500.
    pub(super) fn is_unknown_kind(&self) -> bool {
        !self.status.is_success() && self.text().contains("invalid config entry kind")
    }

    fn is_server_trouble(&self) -> bool {
        self.status.is_server_error() && !self.is_unknown_kind()
    }

    fn is_worth_repeating(&self) -> bool {
        (self.is_server_trouble() || self.status == StatusCode::TOO_MANY_REQUESTS)
            && self.retry_after() <= MAX_READ_PAUSE
    }

    /// Zero if the server does not say.
    pub(super) fn retry_after(&self) -> Duration {
        Duration::from_secs(self.header(RETRY_AFTER).and_then(|seconds| seconds.parse().ok()).unwrap_or(0))
    }

    /// [`ok`](Self::ok), with `None` for a 404.
    pub(super) fn optional(self) -> Result<Option<Self>> {
        (self.status != StatusCode::NOT_FOUND).then(|| self.ok()).transpose()
    }

    pub(super) fn text(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.body)
    }

    pub(super) fn header(&self, name: impl http::header::AsHeaderName) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub(super) fn document(self) -> Result<Document> {
        Document::from_json(&self.ok()?.body).context("the server's answer")
    }

    pub(super) fn read<T: DeserializeOwned>(self) -> Result<T> {
        self.document()?.read(UnknownKeys::Ignore).context("the server's answer")
    }
}
