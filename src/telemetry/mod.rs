//! What a running mesh tells of itself.

mod expiry;
mod metrics;

pub use self::metrics::Metrics;
pub(crate) use self::{
    expiry::{Certificate, Expiry, warn_daily},
    metrics::{Exposition, METRICS_CONTENT_TYPE},
};
