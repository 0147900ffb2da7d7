//! The last step of routing: once a call's route and split are known, chooses an endpoint, and
//! fails over to others.

use std::sync::Arc;

use super::{
    backend::Backend,
    breaker::CircuitBreaker,
    call::Call,
    candidate::Candidate,
    endpoint::Endpoint,
    tier::{MAX_ATTEMPTS_PER_TIER, Tier},
};
use crate::{
    model::{
        ServiceKey,
        config::{defaults::circuit_breaking::PassiveHealthCheck, router::Route},
    },
    policy::chain::ChainSplit,
    runtime::error::{Error, Result, error},
};

/// One split (a weighted share of the traffic) of one route, with the endpoints that can serve it.
///
/// A `Backend` is an endpoint with its ejection state and its connection pool, of type `P`.
pub(crate) struct RouteTarget<P> {
    /// The primary destination, before any failover.
    pub(crate) service: ServiceKey,
    pub(crate) route: Arc<Route>,
    pub(crate) split: ChainSplit,
    /// The tiers of the destinations that have endpoints, in failover order.
    pub(super) tiers: Vec<Tier<P>>,
    /// Why there are no endpoints, if `tiers` is empty.
    pub(crate) no_endpoint_error: Option<Error>,
    /// The breaker of the whole upstream, which all of its targets share.
    pub(crate) breaker: CircuitBreaker,
    pub(super) outlier_rules: PassiveHealthCheck,
}

impl<P: Default> RouteTarget<P> {
    /// Creates a target that has `endpoint` as its only endpoint, and never ejects it for its
    /// responses.
    pub(crate) fn single(service: ServiceKey, endpoint: Endpoint, split: ChainSplit) -> Self {
        let backends = vec![Arc::new(Backend::new(endpoint))];
        let tiers = Tier::by_distance(backends, None, &split, &mut Vec::new());
        Self {
            service,
            route: Arc::default(),
            split,
            tiers,
            no_endpoint_error: None,
            breaker: CircuitBreaker::default(),
            outlier_rules: PassiveHealthCheck {
                max_ejection_percent: Some(0),
                ..PassiveHealthCheck::default()
            },
        }
    }

    /// Runs `connect` on one endpoint after another until it succeeds. Returns the value from
    /// `connect`, and the backend that produced it.
    ///
    /// A retry passes the backend of its previous attempt as `avoid`. That backend, and any that
    /// are ejected, are tried only after the other backends have failed.
    pub(crate) async fn try_endpoints<'a: 'c, 'c, F: Future<Output = Result<T>>, T>(
        &'a self,
        call: &'c Call<'c>,
        avoid: Option<&Arc<Backend<P>>>,
        connect: impl Fn(Candidate<'c, P>) -> F,
    ) -> Result<(T, &'a Arc<Backend<P>>)> {
        let mut tried = Vec::new();
        let mut skipped: Vec<(&Tier<P>, &Arc<Backend<P>>)> = Vec::new();
        let mut last_error = None;
        let candidate = |tier: &'a Tier<P>, backend: &'a Arc<Backend<P>>| Candidate {
            backend,
            state: backend.state_for(call),
            call,
            target: self,
            destination: tier.destination(),
        };
        for tier in &self.tiers {
            let mut backends = tier.in_order(self.split.balancing, call);
            let limit = tried.len() + MAX_ATTEMPTS_PER_TIER;
            while tried.len() < limit
                && let Some(backend) = backends.next()
            {
                let is_this = |other: &Arc<Backend<P>>| Arc::ptr_eq(other, backend);
                if tried.iter().copied().any(is_this)
                    || skipped.iter().any(|(_, other)| is_this(other))
                {
                    continue;
                }
                let candidate = candidate(tier, backend);
                if avoid.is_some_and(is_this) || !candidate.try_admit() {
                    if skipped.len() < MAX_ATTEMPTS_PER_TIER {
                        skipped.push((tier, backend));
                    }
                    continue;
                }
                match connect(candidate).await {
                    Ok(value) => return Ok((value, backend)),
                    Err(error) => last_error = Some(error),
                }
                tried.push(backend);
            }
        }
        for (tier, backend) in skipped {
            match connect(candidate(tier, backend)).await {
                Ok(value) => return Ok((value, backend)),
                Err(error) => last_error = Some(error),
            }
        }
        Err(match last_error {
            Some(error) => error.context(format_args!("cannot connect to {}", self.service)),
            None => self
                .no_endpoint_error
                .clone()
                .unwrap_or_else(|| error!(Unavailable, "there is no endpoint")),
        })
    }
}

impl<P> RouteTarget<P> {
    pub(crate) fn backends(&self) -> impl Iterator<Item = &Arc<Backend<P>>> {
        self.tiers.iter().flat_map(Tier::backends)
    }
}
