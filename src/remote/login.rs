//! Gets a client's ACL token by logging in with a JWT, and replaces the token before it expires.

use std::{path::PathBuf, sync::Arc, time::Duration};

use http::{HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    client::{Client, token_header},
    request::ApiRequest,
};
use crate::{
    consul_api::{acl::Token, headers::KNOWN_LEADER_HEADER, login::LoginRequest},
    model::{Partition, files::read_text},
    runtime::{
        backoff::Backoff,
        clock::{self, EFFECTIVELY_FOREVER},
        error::{Error, ErrorKind, Quoted, Result, ensure, error},
        log,
        secret::Secret,
    },
};

/// The shortest time between two logins, or between two checks of a token.
const MIN_INTERVAL: Duration = Duration::from_millis(500);
const RENEWAL_BACKOFF: Backoff = Backoff::new(MIN_INTERVAL, Duration::from_secs(30));
/// This is longer than a server waits for a key server.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(15);

/// The state of a client that logs in.
pub(super) struct Login {
    method: String,
    jwt_file: PathBuf,
    partition: Partition,
    /// When the current token was asked for, and how long it lasts from then.
    term: Mutex<Option<(Instant, Duration)>>,
    /// The outcome and the end of the last attempt to log in. It is locked during an attempt.
    last_attempt: tokio::sync::Mutex<Option<(Result<(), Failure>, Instant)>>,
    /// Signalled when a server has denied something, which may mean that the token has been deleted.
    pub(super) check_requested: Notify,
}

#[derive(Clone)]
enum Failure {
    /// No server could act on the login, so none could tell the client of a new deny either.
    NoAnswer(Error),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl Login {
    pub(super) fn new(method: &str, jwt_file: PathBuf, partition: &Partition) -> Result<Self> {
        ensure!(
            !method.is_empty() && !jwt_file.as_os_str().is_empty(),
            Invalid,
            "a login needs both an auth method and a JWT file"
        );
        // Every JWT starts like this. An error about the file would put the JWT in a log.
        ensure!(
            !jwt_file.to_string_lossy().starts_with("eyJ"),
            Invalid,
            "a login needs the path of the file that holds the JWT, not the JWT itself"
        );
        Ok(Self {
            method: method.into(),
            jwt_file,
            partition: partition.clone(),
            term: Mutex::default(),
            last_attempt: Default::default(),
            check_requested: Notify::new(),
        })
    }

    /// Logs in if the client has no token that is still valid, as after a long outage.
    ///
    /// If a server answers but gives no token, the client keeps its expired token. The servers then
    /// refuse that token, which is what makes a proxy stop admitting callers.
    pub(super) async fn ensure_token(&self, client: &Client) -> Result<()> {
        let term = *self.term.lock();
        if term.is_some_and(|(start, lifetime)| start.elapsed() < lifetime) {
            return Ok(());
        }
        match self.log_in(client).await {
            Err(Failure::NoAnswer(error)) => Err(error),
            Err(Failure::Other(error)) if term.is_none() => Err(error),
            _ => Ok(()),
        }
    }

    /// Logs in again if the servers no longer know `token`.
    pub(super) async fn replace_if_unknown(&self, client: &Client, token: Option<HeaderValue>) {
        let request = ApiRequest::get("/v1/acl/token/self").partition(&self.partition);
        let response = client.send_with_token(None, &request, token.clone()).await;
        if response.is_ok_and(|it| it.status == StatusCode::FORBIDDEN) && client.token() == token {
            _ = self.log_in(client).await;
        }
    }

    /// Replaces the token when half of its lifetime has passed, and when it has been deleted. The old
    /// token is left to expire, because requests and registrations may still be using it. Never returns.
    pub(super) async fn keep_renewing(self: Arc<Self>, client: Arc<Client>) {
        let mut backoff = RENEWAL_BACKOFF;
        loop {
            let token = client.token();
            let term = *self.term.lock();
            let due = term.map_or_else(Instant::now, |(start, lifetime)| start + lifetime / 2);
            tokio::select! {
                biased;
                () = tokio::time::sleep_until(due) => {
                    // A request may have logged in meanwhile.
                    if *self.term.lock() == term && self.log_in(&client).await.is_err() {
                        backoff.wait().await;
                        continue;
                    }
                    backoff.reset();
                }
                () = client.token_replaced(&token) => {}
                () = self.check_requested.notified() => self.replace_if_unknown(&client, client.token()).await,
            }
            tokio::time::sleep(MIN_INTERVAL).await;
        }
    }

    /// Gives the client a new token. Callers that arrive during an attempt, or just after it, share its
    /// outcome.
    async fn log_in(&self, client: &Client) -> Result<(), Failure> {
        let mut last_attempt = self.last_attempt.lock().await;
        if let Some((outcome, ended_at)) = &*last_attempt
            && ended_at.elapsed() < MIN_INTERVAL
        {
            return outcome.clone();
        }
        let mut outcome = self.attempt(client).await;
        if let Err(Failure::NoAnswer(error) | Failure::Other(error)) = &mut outcome {
            let method = Quoted(&self.method);
            *error = error
                .clone()
                .context(format_args!("cannot log in with the auth method {method}"));
            // A failure of the first login is reported to whoever is connecting.
            if client.token().is_some() {
                log::limited!(warn, %error, "the ACL token has not been renewed");
            }
        }
        *last_attempt = Some((outcome.clone(), Instant::now()));
        outcome
    }

    async fn attempt(&self, client: &Client) -> Result<(), Failure> {
        // The file is read each time, because its owner replaces the JWT before that expires.
        let jwt = Secret::new(read_text(&self.jwt_file)?);
        let request = login_request(&self.method, jwt.expose(), &self.partition)?;
        let start = Instant::now();
        let response = client.send_with_token(None, &request, None).await;
        // A login that may have succeeded is safe to repeat, unlike other writes.
        let no_answer = |error: Error| Failure::NoAnswer(error.with_kind(ErrorKind::Unavailable));
        let response = response.map_err(no_answer)?;
        let is_cut_off = response.header(KNOWN_LEADER_HEADER) == Some("false");
        let response = response.error_for_status();
        let token: Token = response
            .map_err(if is_cut_off {
                Failure::NoAnswer
            } else {
                Failure::Other
            })?
            .read()?;
        let secret = token.secret.as_ref();
        let secret = secret.ok_or_else(|| error!(Invalid, "the response has no token"))?;
        client.set_token(Some(token_header(secret)?));
        *self.term.lock() = Some((start, lifetime_of(&token)));
        Ok(())
    }
}

pub(super) fn login_request(method: &str, jwt: &str, partition: &Partition) -> Result<ApiRequest> {
    let body = LoginRequest {
        auth_method: method.into(),
        bearer_token: Secret::new(jwt.trim().into()),
        ..LoginRequest::default()
    };
    let request = ApiRequest::new(Method::POST, "/v1/acl/login").partition(partition);
    // Consul refuses a login that carries a token.
    request.with_token(None).timeout(LOGIN_TIMEOUT).json(&body)
}

/// Compares two of the server's own times, so that this machine's clock does not matter.
fn lifetime_of(token: &Token) -> Duration {
    let times = token
        .expires_at()
        .zip(clock::from_rfc3339(&token.create_time));
    let lifetime = times.and_then(|(expiry, creation)| expiry.duration_since(creation).ok());
    lifetime.map_or(EFFECTIVELY_FOREVER, |it| it.min(EFFECTIVELY_FOREVER))
}
