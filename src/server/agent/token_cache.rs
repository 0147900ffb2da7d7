//! What tokens may do. The servers are asked each time; while they are away, their last word holds.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    client::ServerLink,
    state::{AgentState, rights_call},
};
use crate::{
    remote::call::ApiRequest,
    runtime::{
        clock,
        error::{Result, error},
        secret::Secret,
        watch::Watch,
    },
    server::node::auth::{
        authorizer::Authorizer,
        node_tokens::{NodeTokens, TokenUse},
        resolved_token::ResolvedToken,
    },
};

const MAX_KNOWN: usize = 4096;
/// A token that had gone unused for this long when the servers left may well have been deleted.
const MAX_DISUSE: Duration = Duration::from_secs(3600);

/// The keys of the rights that belong to the node. Those of a shown token are under its digest.
const DEFAULT_KEY: &str = "default";
const DNS_KEY: &str = "dns";

/// Whose rights are asked for.
#[derive(Clone, Copy)]
pub(crate) enum TokenHolder<'a> {
    Token(&'a Secret),
    /// A request that shows no token.
    Default,
    Dns,
}

/// Each with when it was last confirmed.
pub(crate) struct TokenCache(Mutex<HashMap<String, (ResolvedToken, Option<Instant>)>>);

impl<'a> TokenHolder<'a> {
    pub(crate) fn of_request(shown: Option<&'a Secret>) -> Self {
        shown.map_or(Self::Default, Self::Token)
    }

    fn key(self) -> String {
        match self {
            Self::Token(secret) => secret.digest().expose().into(),
            Self::Default => DEFAULT_KEY.into(),
            Self::Dns => DNS_KEY.into(),
        }
    }

    fn call(self, tokens: &NodeTokens) -> ApiRequest {
        match self {
            Self::Token(secret) => rights_call(Some(secret)),
            Self::Default => rights_call(tokens.default.as_ref()),
            Self::Dns if tokens.for_dns().is_some() => rights_call(tokens.for_dns()),
            Self::Dns => rights_call(None).on_behalf_of(None).param("dns", true),
        }
    }
}

fn is_the_nodes(key: &str) -> bool {
    [DEFAULT_KEY, DNS_KEY].contains(&key)
}

impl TokenCache {
    pub(super) fn new(memory: &AgentState) -> Self {
        let default = memory.default_warrant.clone();
        let dns_has_default_token = memory.tokens.for_dns() == memory.tokens.default.as_ref();
        let dns = memory
            .dns_warrant
            .clone()
            .or(default.clone().filter(|_| dns_has_default_token));
        let stored = [(DEFAULT_KEY, default), (DNS_KEY, dns)].into_iter();
        Self(Mutex::new(
            stored
                .filter_map(|(key, warrant)| Some((key.into(), (warrant?, None))))
                .collect(),
        ))
    }

    /// Without ACLs, any token is as good as none.
    fn last(&self, key: &str, away_for: Duration) -> Option<ResolvedToken> {
        let known = self.0.lock();
        let is_recent = |(_, confirmed): &&(ResolvedToken, Option<Instant>)| {
            is_the_nodes(key) || confirmed.is_some_and(|at| at.elapsed() < away_for + MAX_DISUSE)
        };
        let without_acls = known
            .get(DEFAULT_KEY)
            .filter(|(warrant, _)| warrant.is_unlimited());
        known
            .get(key)
            .filter(is_recent)
            .or(without_acls)
            .map(|(warrant, _)| warrant.clone())
    }

    /// Returns what it replaces.
    fn set(&self, digest: String, warrant: Option<ResolvedToken>) -> Option<ResolvedToken> {
        let mut known = self.0.lock();
        let is_limited = !warrant.as_ref().is_some_and(ResolvedToken::is_unlimited);
        let old = known.remove(&digest);
        // The cluster may have turned ACLs on since.
        known.retain(|_, (other, _)| !(is_limited && other.is_unlimited()));
        if known.len() >= MAX_KNOWN {
            let oldest = known
                .iter()
                .filter(|it| !is_the_nodes(it.0))
                .min_by_key(|(_, (_, confirmed))| *confirmed);
            oldest
                .map(|(digest, _)| digest.clone())
                .and_then(|digest| known.remove(&digest));
        }
        known.extend(warrant.map(|warrant| (digest, (warrant, Some(Instant::now())))));
        old.map(|(warrant, _)| warrant)
    }
}

impl ServerLink {
    pub(crate) fn node_tokens(&self) -> Watch<NodeTokens> {
        self.node_tokens.watch()
    }

    /// Sets or unsets one of this agent's tokens, and forgets the rights of the one that it replaces.
    pub(crate) async fn store_node_token(
        &self,
        token_use: TokenUse,
        secret: Option<Secret>,
    ) -> Result<()> {
        let storing = self.storing_tokens.lock().await;
        let tokens = NodeTokens::clone(&self.node_tokens().get()).with(token_use, secret);
        let edit = |memory: &mut AgentState| {
            memory.tokens = tokens.clone();
            memory.default_warrant = None;
            memory.dns_warrant = None;
        };
        AgentState::edit(&self.catalog.replica, edit).await?;
        self.warrants.0.lock().retain(|key, _| !is_the_nodes(key));
        self.node_tokens.publish(tokens);
        drop(storing);
        for subject in [TokenHolder::Default, TokenHolder::Dns] {
            _ = self.rights(subject, Duration::ZERO).await;
        }
        Ok(())
    }

    /// The servers are not asked again about a token that they confirmed within `max_age`.
    pub(crate) async fn rights(
        &self,
        subject: TokenHolder<'_>,
        max_age: Duration,
    ) -> Result<Authorizer> {
        let key = subject.key();
        let confirmed = self
            .warrants
            .0
            .lock()
            .get(&key)
            .and_then(|(_, confirmed)| *confirmed);
        let is_fresh = confirmed.is_some_and(|confirmed| confirmed.elapsed() < max_age);
        let last = || {
            self.warrants.last(
                &key,
                self.away_since()
                    .get()
                    .map(clock::since)
                    .unwrap_or_default(),
            )
        };
        if let Some(last) = last().filter(|_| is_fresh || self.is_away()) {
            return last.rights();
        }
        let tokens = self.node_tokens().get();
        let answer = self
            .ask(subject.call(&tokens))
            .await
            .and_then(|reply| reply.decode::<ResolvedToken>());
        if let Err(error) = &answer
            && error.is_transient()
        {
            self.note_absence();
            let unknown = || {
                error!(
                    Unavailable,
                    "this agent has not seen the token lately, and no server answers: {error}"
                )
            };
            return last().ok_or_else(unknown)?.rights();
        }
        let warrant = answer.clone().ok();
        if is_the_nodes(&key) {
            self.keep_node_rights(key, warrant, &tokens).await;
        } else {
            self.warrants.set(key, warrant);
        }
        answer?.rights()
    }

    /// Remembers the rights that `tokens` give, across restarts too, unless the tokens have been changed meanwhile.
    async fn keep_node_rights(
        &self,
        key: String,
        warrant: Option<ResolvedToken>,
        tokens: &NodeTokens,
    ) {
        let _storing = self.storing_tokens.lock().await;
        let is_dns = key == DNS_KEY;
        if *self.node_tokens().get() != *tokens
            || self.warrants.set(key, warrant.clone()) == warrant
        {
            return;
        }
        let edit = |memory: &mut AgentState| {
            let stored = if is_dns {
                &mut memory.dns_warrant
            } else {
                &mut memory.default_warrant
            };
            stored.clone_from(&warrant);
        };
        if let Err(error) = AgentState::edit(&self.catalog.replica, edit).await {
            tracing::warn!(%error, "cannot store the rights of this agent's default or DNS token");
        }
    }
}
