//! What a running mesh tells of itself.
//!
//! A workload or gateway counts its traffic in `meters`, through a `tally` for each connection and request. Every
//! two seconds it reports what is new to its cluster, whose `ledger` keeps the last hour.

mod edge;
mod expiry;
mod figures;
mod ledger;
mod meters;
mod metrics;
mod quotas;
mod tally;

#[cfg(feature = "server")]
pub(crate) use self::{edge::is_placeholder, ledger::RETENTION};
pub(crate) use self::{
    edge::unknown_in,
    expiry::{Certificate, Expiring, warn_daily},
    ledger::Ledger,
    meters::{Collector, Meters},
    metrics::{Exposition, METRICS_CONTENT_TYPE},
    tally::{AttemptTally, ConnectionTally, RequestTally},
};
pub use self::{
    edge::{Edge, Observer},
    figures::Figures,
    metrics::Metrics,
};
