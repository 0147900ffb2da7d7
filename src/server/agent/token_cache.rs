//! Resolves ACL tokens to their permissions.
//!
//! While the agent is online, it asks the servers and caches what they return. While it is offline,
//! it uses the cached permissions. The servers also push the permissions of the agent's default and DNS
//! tokens, and of the tokens that its proxies use.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    relay::decode_permissions,
    server_link::ServerLink,
    state::{AgentState, resolve_token_request},
};
use crate::{
    feed::{
        items::{Item, Items},
        topic::{Topic, WHOLE},
    },
    remote::{feed::TopicState, request::ApiRequest},
    runtime::{
        clock,
        error::{Result, error},
        secret::Secret,
        watch::Watch,
    },
    server::node::auth::{
        anonymous_secret,
        authorizer::Authorizer,
        node_tokens::{NodeTokens, TokenUse},
        resolved_token::ResolvedToken,
    },
};

const MAX_CLIENT_TOKENS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// The maximum time between a server's last confirmation of a client's token and the agent going
/// offline. An offline agent does not accept an older token, which may well have been deleted.
const UNUSED_TOKEN_TIMEOUT: Duration = Duration::from_secs(3600);

/// Whose permissions to resolve.
#[derive(Clone, Copy)]
pub(super) enum TokenHolder<'a> {
    /// A client that presented this token.
    Client(&'a Secret),
    /// A client that presented no token, and so gets the agent's default token.
    Default,
    /// A DNS query.
    Dns,
}

/// The permissions that the servers last returned for each token.
pub(super) struct TokenCache(Mutex<Entries>);

/// The cache's contents. The agent's own two tokens are kept apart from the clients' tokens, so
/// that no client can evict them.
struct Entries {
    default: Option<CachedToken>,
    dns: Option<CachedToken>,
    /// The clients' tokens, keyed by the digest of the secret. Reading an entry does not change
    /// the LRU order, so the token that was confirmed longest ago is evicted first.
    clients: LruCache<String, CachedToken>,
}

struct CachedToken {
    token: ResolvedToken,
    /// When a server last confirmed the token. `None` if it was loaded from the agent's store.
    confirmed_at: Option<Instant>,
}

impl<'a> TokenHolder<'a> {
    pub(super) fn for_request(presented: Option<&'a Secret>) -> Self {
        presented.map_or(Self::Default, Self::Client)
    }

    /// Builds the request that asks a server for this holder's permissions.
    fn request(self, node_tokens: &NodeTokens) -> ApiRequest {
        match self {
            Self::Client(secret) => resolve_token_request(Some(secret)),
            Self::Default => resolve_token_request(node_tokens.default.as_ref()),
            Self::Dns => match node_tokens.for_dns() {
                Some(secret) => resolve_token_request(Some(secret)),
                // The agent has no token for DNS, so ask for the permissions that the server gives
                // to DNS queries. `with_token(None)` removes the anonymous token that
                // `resolve_token_request(None)` adds, so the request carries no token.
                None => resolve_token_request(None)
                    .with_token(None)
                    .param("dns", true),
            },
        }
    }
}

impl CachedToken {
    fn is_confirmed_within(&self, max_age: Duration) -> bool {
        self.confirmed_at
            .is_some_and(|time| time.elapsed() < max_age)
    }
}

fn client_key(secret: &Secret) -> String {
    secret.digest().expose().into()
}

impl Entries {
    fn get(&self, holder: TokenHolder<'_>) -> Option<&CachedToken> {
        match holder {
            TokenHolder::Client(secret) => self.clients.peek(&client_key(secret)),
            TokenHolder::Default => self.default.as_ref(),
            TokenHolder::Dns => self.dns.as_ref(),
        }
    }

    /// Sets or removes the entry for `holder`, and returns the previous entry.
    fn replace(
        &mut self,
        holder: TokenHolder<'_>,
        entry: Option<CachedToken>,
    ) -> Option<CachedToken> {
        match (holder, entry) {
            (TokenHolder::Client(secret), Some(entry)) => {
                self.clients.put(client_key(secret), entry)
            }
            (TokenHolder::Client(secret), None) => self.clients.pop(&client_key(secret)),
            (TokenHolder::Default, entry) => std::mem::replace(&mut self.default, entry),
            (TokenHolder::Dns, entry) => std::mem::replace(&mut self.dns, entry),
        }
    }

    /// Removes the entries that were cached while the cluster had no ACLs.
    fn remove_entries_without_acls(&mut self) {
        self.default.take_if(|entry| entry.token.acls_disabled());
        self.dns.take_if(|entry| entry.token.acls_disabled());
        let keys_without_acls: Vec<_> = self
            .clients
            .iter()
            .filter(|(_, entry)| entry.token.acls_disabled())
            .map(|(key, _)| key.clone())
            .collect();
        for key in keys_without_acls {
            self.clients.pop(&key);
        }
    }
}

impl TokenCache {
    /// Creates a cache with the stored permissions of the agent's own tokens.
    pub(super) fn new(state: &AgentState) -> Self {
        let default = state.default_permissions.clone();
        let mut dns = state.dns_permissions.clone();
        // If DNS uses the default token, it can start with the stored permissions of that token.
        if dns.is_none() && state.tokens.for_dns() == state.tokens.default.as_ref() {
            dns.clone_from(&default);
        }
        let unconfirmed = |token| CachedToken {
            token,
            confirmed_at: None,
        };
        Self(Mutex::new(Entries {
            default: default.map(unconfirmed),
            dns: dns.map(unconfirmed),
            clients: LruCache::new(MAX_CLIENT_TOKENS),
        }))
    }

    fn is_confirmed_within(&self, holder: TokenHolder<'_>, max_age: Duration) -> bool {
        let entries = self.0.lock();
        entries
            .get(holder)
            .is_some_and(|entry| entry.is_confirmed_within(max_age))
    }

    /// Returns the cached permissions of `holder`. `offline_for` is how long the agent has been
    /// offline, which does not count towards [`UNUSED_TOKEN_TIMEOUT`].
    fn get(&self, holder: TokenHolder<'_>, offline_for: Duration) -> Option<ResolvedToken> {
        let entries = self.0.lock();
        let entry = entries.get(holder).filter(|entry| match holder {
            TokenHolder::Client(_) => entry.is_confirmed_within(offline_for + UNUSED_TOKEN_TIMEOUT),
            TokenHolder::Default | TokenHolder::Dns => true,
        });
        // In a cluster without ACLs, every token has the same unlimited permissions as the default
        // token, so the token need not be in the cache.
        let without_acls = entries
            .default
            .as_ref()
            .filter(|entry| entry.token.acls_disabled());
        entry.or(without_acls).map(|entry| entry.token.clone())
    }

    /// Caches what a server has just returned for `holder`, where `None` means that the token is
    /// not valid. Returns the permissions that were cached before.
    fn set(&self, holder: TokenHolder<'_>, token: Option<ResolvedToken>) -> Option<ResolvedToken> {
        let has_acls = !token.as_ref().is_some_and(ResolvedToken::acls_disabled);
        let entry = token.map(|token| CachedToken {
            token,
            confirmed_at: Some(Instant::now()),
        });
        let mut entries = self.0.lock();
        let previous = entries.replace(holder, entry);
        // The cluster may have turned ACLs on since the other entries were cached.
        if has_acls {
            entries.remove_entries_without_acls();
        }
        previous.map(|entry| entry.token)
    }

    fn forget_node_tokens(&self) {
        let mut entries = self.0.lock();
        entries.default = None;
        entries.dns = None;
    }
}

impl ServerLink {
    pub(super) fn node_tokens(&self) -> Watch<NodeTokens> {
        self.node_tokens.watch()
    }

    /// Sets or unsets the agent's default token or DNS token, and resolves both tokens again.
    pub(super) async fn replace_node_token(
        &self,
        token_use: TokenUse,
        secret: Option<Secret>,
    ) -> Result<()> {
        let guard = self.node_tokens_lock.lock().await;
        let tokens = NodeTokens::clone(&self.node_tokens().get()).with_token(token_use, secret);
        // Keep the cached permissions of an unchanged token, since the servers may be unreachable.
        if tokens == *self.node_tokens().get() {
            return Ok(());
        }
        let update = |state: &mut AgentState| {
            state.tokens = tokens.clone();
            state.default_permissions = None;
            state.dns_permissions = None;
        };
        AgentState::update(&self.local_catalog.replica, update).await?;
        self.token_cache.forget_node_tokens();
        self.node_tokens.publish(tokens);
        drop(guard);
        for holder in [TokenHolder::Default, TokenHolder::Dns] {
            _ = self.resolve_token(holder, Duration::ZERO).await;
        }
        Ok(())
    }

    /// Returns the permissions of `holder`. Uses the cache if the servers confirmed the token
    /// within `max_age`, or if they are unreachable.
    pub(super) async fn resolve_token(
        &self,
        holder: TokenHolder<'_>,
        max_age: Duration,
    ) -> Result<Authorizer> {
        if (self.token_cache.is_confirmed_within(holder, max_age) || self.is_offline())
            && let Some(token) = self.cached_token(holder)
        {
            return token.authorizer();
        }
        let node_tokens = self.node_tokens().get();
        let cached = || self.token_cache.get(holder, Duration::ZERO);
        let cached_before = cached();
        let result = self
            .send_with_failover(holder.request(&node_tokens))
            .await
            .and_then(|response| response.decode::<ResolvedToken>());
        if let Err(error) = &result
            && error.is_transient()
        {
            self.mark_offline();
            let token = self.cached_token(holder).ok_or_else(|| {
                error!(
                    Unavailable,
                    "this agent has not seen the token lately, and no server answers: {error}"
                )
            })?;
            return token.authorizer();
        }
        let token = result.clone().ok();
        if let TokenHolder::Client(_) = holder {
            self.token_cache.set(holder, token);
        } else if cached() == cached_before {
            // Otherwise the feed has brought permissions meanwhile, which may be newer than these.
            self.cache_node_token(holder, token, &node_tokens).await;
        }
        result?.authorizer()
    }

    /// Returns the permissions of `holder` for a read that allows stale results. They come from the
    /// feed, and so cost the servers no request.
    pub(super) async fn pushed_permissions(&self, holder: TokenHolder<'_>) -> Result<Authorizer> {
        match holder {
            TokenHolder::Client(secret) => {
                let watch = self.watch_permissions(secret).await;
                let permissions = watch.and_then(|watch| Result::clone(&watch.get()));
                if permissions
                    .as_ref()
                    .is_err_and(|error| !error.is_transient())
                {
                    self.token_cache.set(holder, None);
                }
                permissions?.authorizer()
            }
            _ => self.resolve_token(holder, Duration::MAX).await,
        }
    }

    fn cached_token(&self, holder: TokenHolder<'_>) -> Option<ResolvedToken> {
        if let TokenHolder::Client(secret) = holder
            && let Some(state) = self.remote.feed().held(&Topic::Permissions, Some(secret))
        {
            match decode_permissions(&state.get()) {
                Err(error) if error.is_transient() => {}
                pushed => return pushed.ok(),
            }
        }
        let offline_for = self.offline_since().get().map(clock::since);
        self.token_cache
            .get(holder, offline_for.unwrap_or_default())
    }

    /// Returns the cached permissions of `token`, in the form of the topic `Permissions`.
    pub(super) fn cached_permissions(&self, token: &Secret) -> Option<TopicState> {
        let default = self.node_tokens().get().default.clone();
        let is_default = *token == default.unwrap_or_else(anonymous_secret);
        let holder = TokenHolder::for_request(Some(token).filter(|_| !is_default));
        let item = Item::new(WHOLE, &self.cached_token(holder)?).ok()?;
        Some(TopicState::seed(
            Items::from_iter([(WHOLE.into(), item)]),
            0,
        ))
    }

    /// Keeps the cached permissions of the default token and of the DNS token current. Never returns.
    pub(super) async fn follow_node_tokens(self: Arc<Self>) {
        let feed = self.remote.feed();
        let mut node_tokens = self.node_tokens();
        loop {
            let tokens = node_tokens.wait_for(|_| true).await;
            let anonymous = anonymous_secret();
            let follow =
                async |holder: TokenHolder<'static>, topic: Topic, token: Option<&Secret>| {
                    let mut state = feed.subscribe(&topic, token.or(Some(&anonymous)), None);
                    let mut current = state.wait_for(|_| true).await;
                    loop {
                        match decode_permissions(&current) {
                            Err(error) if error.is_transient() => {}
                            pushed => self.cache_node_token(holder, pushed.ok(), &tokens).await,
                        }
                        current = state.changed().await;
                    }
                };
            let dns_topic = tokens
                .for_dns()
                .map_or(Topic::DnsPermissions, |_| Topic::Permissions);
            tokio::select! {
                _ = node_tokens.changed() => {}
                () = follow(TokenHolder::Default, Topic::Permissions, tokens.default.as_ref()) => {}
                () = follow(TokenHolder::Dns, dns_topic, tokens.for_dns()) => {}
            }
        }
    }

    /// Caches the permissions of the default token or the DNS token, and stores them so that they
    /// survive a restart. Does nothing if the agent's tokens are no longer `resolved_with`, which
    /// are the tokens that the servers were asked about.
    async fn cache_node_token(
        &self,
        holder: TokenHolder<'_>,
        token: Option<ResolvedToken>,
        resolved_with: &NodeTokens,
    ) {
        let _guard = self.node_tokens_lock.lock().await;
        if *self.node_tokens().get() != *resolved_with {
            return;
        }
        let previous = self.token_cache.set(holder, token.clone());
        if previous == token {
            return;
        }
        let update = |state: &mut AgentState| {
            let stored = match holder {
                TokenHolder::Dns => &mut state.dns_permissions,
                _ => &mut state.default_permissions,
            };
            stored.clone_from(&token);
        };
        if let Err(error) = AgentState::update(&self.local_catalog.replica, update).await {
            tracing::warn!(%error, "cannot store the permissions of this agent's default or DNS token");
        }
    }
}
