//! The metrics that servers and agents both have: their API requests, DNS queries and checks.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hickory_proto::op::ResponseCode;
use http::StatusCode;

use super::registry::partitions::LocalRegistries;
use crate::model::{Health, metrics::Encoder, traffic::status_class::StatusClass};

/// The response codes that DNS queries are counted by. Any other code counts as the last of these.
const DNS_CODES: [(ResponseCode, &str); 4] = [
    (ResponseCode::NoError, "NOERROR"),
    (ResponseCode::NXDomain, "NXDOMAIN"),
    (ResponseCode::ServFail, "SERVFAIL"),
    (ResponseCode::Refused, "REFUSED"),
];

/// Counts the responses of a node's listeners.
#[derive(Default)]
pub(crate) struct ResponseCounts {
    api: [AtomicU64; StatusClass::ALL.len()],
    dns: [AtomicU64; DNS_CODES.len()],
}

impl ResponseCounts {
    pub(super) fn count_api_response(&self, status: StatusCode) {
        self.api[StatusClass::from(status).index()].fetch_add(1, Relaxed);
    }

    pub(super) fn count_dns_response(&self, code: ResponseCode) {
        let position = DNS_CODES.iter().position(|(known, _)| *known == code);
        self.dns[position.unwrap_or(DNS_CODES.len() - 1)].fetch_add(1, Relaxed);
    }

    pub(super) fn encode_metrics(&self, out: &mut Encoder) {
        let mut api = out.counter("api_requests_total", "Requests to the HTTP API.");
        for (class, count) in StatusClass::ALL.iter().zip(&self.api) {
            api.labeled_sample(&[("status", class.as_str())], count.load(Relaxed));
        }
        let mut dns = out.counter("dns_queries_total", "DNS queries.");
        for ((_, code), count) in DNS_CODES.iter().zip(&self.dns) {
            dns.labeled_sample(&[("code", code)], count.load(Relaxed));
        }
    }
}

/// Writes the `checks` gauge.
pub(super) fn encode_checks(registries: &LocalRegistries, out: &mut Encoder) {
    let statuses = registries.check_statuses();
    let mut checks = out.gauge("checks", "The health checks that this node runs.");
    for health in [Health::Passing, Health::Warning, Health::Critical] {
        let count = statuses.iter().filter(|status| **status == health).count();
        checks.labeled_sample(&[("status", &health.to_string())], count);
    }
}
