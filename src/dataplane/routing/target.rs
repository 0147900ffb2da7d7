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
const MAX_ATTEMPTS: usize = 4;

pub(crate) struct RouteTarget<P> {
    /// The first target.
    pub(crate) service: ServiceKey,
    pub(crate) route: Arc<Route>,
    pub(crate) leg: ChainSplit,
    /// The endpoints of each target that has any, in the order of failover.
    pub(super) tiers: Vec<Balancer<Arc<Backend<P>>>>,
    pub(crate) why_empty: Option<Error>,
}

impl<P> RouteTarget<P> {
    /// Leads to `endpoint` alone.
    pub(crate) fn to(service: ServiceKey, endpoint: Endpoint, pool: P, leg: ChainSplit) -> Self {
        let tiers = vec![Balancer::new(
            vec![Arc::new(Backend::new(endpoint, pool))],
            |_| 1,
        )];
        Self {
            service,
            route: Arc::default(),
            leg,
            tiers,
            why_empty: None,
        }
    }

    /// Runs `connect` on one endpoint after another until it succeeds, and ejects those on which it fails.
    /// The ejected ones, and `avoid`, come last.
    pub(crate) async fn first_success<'a, F: Future<Output = Result<T>>, T>(
        &'a self,
        avoid: Option<&Arc<Backend<P>>>,
        connect: impl Fn(&'a Arc<Backend<P>>) -> F,
    ) -> Result<(T, &'a Arc<Backend<P>>)> {
        let (mut tried, mut passed_over, mut failure) = (Vec::new(), Vec::new(), None);
        let is_among = |list: &[&Arc<Backend<P>>], backend| {
            list.iter().any(|other| Arc::ptr_eq(other, backend))
        };
        for tier in &self.tiers {
            let (mut candidates, limit) = (self.candidates(tier), tried.len() + MAX_ATTEMPTS);
            while tried.len() < limit
                && let Some(backend) = candidates.next()
            {
                if is_among(&tried, backend) || is_among(&passed_over, backend) {
                    continue;
                }
                if is_among(avoid.as_slice(), backend) || !backend.takes_a_call() {
                    passed_over.extend((passed_over.len() < MAX_ATTEMPTS).then_some(backend));
                    continue;
                }
                match connect(backend).await {
                    Ok(value) => return Ok((value, backend)),
                    Err(error) => failure = Some(error),
                }
                backend.eject();
                tried.push(backend);
            }
        }
        for backend in passed_over {
            match connect(backend).await {
                Ok(value) => return Ok((value, backend)),
                Err(error) => failure = Some(error),
            }
        }
        Err(match failure {
            Some(error) => error.context(format_args!("cannot connect to {}", self.service)),
            None => self
                .why_empty
                .clone()
                .unwrap_or_else(|| error!(Unavailable, "there is no endpoint")),
        })
    }

    /// What to hold while a call to `backend` is open, if the policy counts those.
    pub(crate) fn load_on(&self, backend: &Backend<P>) -> Option<LoadGuard> {
        matches!(self.leg.balancing, Balancing::LeastRequest(_)).then(|| backend.load().clone())
    }

    pub(crate) fn backends(&self) -> impl Iterator<Item = &Arc<Backend<P>>> {
        self.tiers.iter().flat_map(Balancer::items)
    }

    /// The policy's own choices first, so that an ejected endpoint's share is spread over all the others.
    fn candidates<'a>(
        &self,
        tier: &'a Balancer<Arc<Backend<P>>>,
    ) -> impl Iterator<Item = &'a Arc<Backend<P>>> + use<'a, P> {
        let balancing = self.leg.balancing;
        let choose = move || match balancing {
            Balancing::RoundRobin => tier.next(),
            Balancing::Random => tier.random(),
            Balancing::LeastRequest(choices) => (0..choices)
                .filter_map(|_| tier.random())
                .min_by_key(|backend| backend.load().count()),
        };
        std::iter::from_fn(choose)
            .take(MAX_ATTEMPTS)
            .chain(tier.items())
    }
}
