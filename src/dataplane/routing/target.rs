//! Where one call goes once its route and split are known: which target, and which endpoint of that.

use std::sync::Arc;

use super::{
    backend::{Backend, LoadGuard},
    balancer::Balancer,
    endpoint::Endpoint,
};
use crate::{
    model::{
        ServiceKey,
        config::{resolver::Balancing, router::Route},
    },
    policy::chain::ChainSplit,
    runtime::error::{Error, Result, error},
};

/// How many endpoints of one target a call tries before it moves on.
const MAX_ATTEMPTS_PER_TIER: usize = 4;

pub(crate) struct RouteTarget<P> {
    /// The first target.
    pub(crate) service: ServiceKey,
    pub(crate) route: Arc<Route>,
    pub(crate) split: ChainSplit,
    /// The endpoints of each target that has any, in the order of failover.
    pub(super) tiers: Vec<Balancer<Arc<Backend<P>>>>,
    pub(crate) no_endpoint_error: Option<Error>,
}

impl<P> RouteTarget<P> {
    /// Leads to `endpoint` alone.
    pub(crate) fn single(
        service: ServiceKey,
        endpoint: Endpoint,
        pool: P,
        split: ChainSplit,
    ) -> Self {
        let tiers = vec![Balancer::new(
            vec![Arc::new(Backend::new(endpoint, pool))],
            |_| 1,
        )];
        Self {
            service,
            route: Arc::default(),
            split,
            tiers,
            no_endpoint_error: None,
        }
    }

    /// Runs `connect` on one endpoint after another until it succeeds, and ejects those on which it fails.
    /// The ejected ones, and `avoid`, come last.
    pub(crate) async fn try_endpoints<'a, F: Future<Output = Result<T>>, T>(
        &'a self,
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
            let mut candidates = self.candidates(tier);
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

    /// What to hold while a call to `backend` is open, if the policy counts those.
    pub(crate) fn load_guard(&self, backend: &Backend<P>) -> Option<LoadGuard> {
        matches!(self.split.balancing, Balancing::LeastRequest(_)).then(|| backend.load().clone())
    }

    pub(crate) fn backends(&self) -> impl Iterator<Item = &Arc<Backend<P>>> {
        self.tiers.iter().flat_map(Balancer::items)
    }

    /// The policy's own choices first, so that an ejected endpoint's share is spread over all the others.
    fn candidates<'a>(
        &self,
        tier: &'a Balancer<Arc<Backend<P>>>,
    ) -> impl Iterator<Item = &'a Arc<Backend<P>>> + use<'a, P> {
        let balancing = self.split.balancing;
        let choose = move || match balancing {
            Balancing::RoundRobin => tier.next(),
            Balancing::Random => tier.random(),
            Balancing::LeastRequest(choices) => (0..choices)
                .filter_map(|_| tier.random())
                .min_by_key(|backend| backend.load().count()),
        };
        std::iter::from_fn(choose)
            .take(MAX_ATTEMPTS_PER_TIER)
            .chain(tier.items())
    }
}
