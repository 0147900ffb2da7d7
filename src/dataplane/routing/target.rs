//! The last step of routing: once a call's route and split are known, chooses an endpoint, and
//! fails over to others.

use std::sync::Arc;

use super::{
    backend::{Backend, LoadGuard},
    endpoint::Endpoint,
    tier::{MAX_ATTEMPTS_PER_TIER, Tier},
};
use crate::{
    model::{
        ServiceKey,
        config::{resolver::Balancing, router::Route},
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
    /// One tier for each destination that has endpoints, in failover order.
    pub(super) tiers: Vec<Tier<P>>,
    /// Why there are no endpoints, if `tiers` is empty.
    pub(crate) no_endpoint_error: Option<Error>,
}

impl<P> RouteTarget<P> {
    /// Creates a target that has `endpoint` as its only endpoint.
    pub(crate) fn single(
        service: ServiceKey,
        endpoint: Endpoint,
        pool: P,
        split: ChainSplit,
    ) -> Self {
        let backends = vec![Arc::new(Backend::new(endpoint, pool))];
        let tiers = vec![Tier::new(backends, &split, &mut Vec::new())];
        Self {
            service,
            route: Arc::default(),
            split,
            tiers,
            no_endpoint_error: None,
        }
    }

    /// Runs `connect` on one endpoint after another until it succeeds, and ejects each endpoint on
    /// which it fails. Returns the value from `connect`, and the backend that produced it.
    ///
    /// `hash_key` is the hash of the call, if the split's hash policies give it one.
    ///
    /// A retry passes the backend of its previous attempt as `avoid`. That backend, and any that
    /// are already ejected, are tried only after the other backends have failed.
    pub(crate) async fn try_endpoints<'a, F: Future<Output = Result<T>>, T>(
        &'a self,
        hash_key: Option<u64>,
        avoid: Option<&Arc<Backend<P>>>,
        connect: impl Fn(&'a Arc<Backend<P>>) -> F,
    ) -> Result<(T, &'a Arc<Backend<P>>)> {
        let mut tried = Vec::new();
        let mut skipped = Vec::new();
        let mut last_error = None;
        let contains = |list: &[&Arc<Backend<P>>], backend| {
            list.iter().any(|other| Arc::ptr_eq(other, backend))
        };
        for tier in &self.tiers {
            let mut candidates = tier.candidates(self.split.balancing, hash_key);
            let limit = tried.len() + MAX_ATTEMPTS_PER_TIER;
            while tried.len() < limit
                && let Some(backend) = candidates.next()
            {
                if contains(&tried, backend) || contains(&skipped, backend) {
                    continue;
                }
                if contains(avoid.as_slice(), backend) || !backend.try_admit() {
                    if skipped.len() < MAX_ATTEMPTS_PER_TIER {
                        skipped.push(backend);
                    }
                    continue;
                }
                match connect(backend).await {
                    Ok(value) => return Ok((value, backend)),
                    Err(error) => last_error = Some(error),
                }
                backend.eject();
                tried.push(backend);
            }
        }
        for backend in skipped {
            match connect(backend).await {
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

    /// Returns a guard to hold while a call to `backend` is active, if the balancing policy counts
    /// active calls.
    pub(crate) fn load_guard(&self, backend: &Backend<P>) -> Option<LoadGuard> {
        matches!(self.split.balancing, Balancing::LeastRequest(_)).then(|| backend.load().clone())
    }

    pub(crate) fn backends(&self) -> impl Iterator<Item = &Arc<Backend<P>>> {
        self.tiers.iter().flat_map(Tier::backends)
    }
}
