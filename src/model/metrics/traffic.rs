//! The metrics of service-to-service traffic.

use super::Encoder;
use crate::{
    model::{
        Datacenter, PeerName, is_default,
        traffic::{
            call_event::CallEvent, edge::Edge, limit_kind::LimitKind, status_class::StatusClass,
        },
    },
    runtime::cause::CauseCounts,
};

/// The traffic that one component has counted, or that has been reported to it.
pub(super) struct Traffic {
    pub(super) edges: Vec<Edge>,
    /// The value of the `cluster` label.
    pub(super) cluster: Datacenter,
    /// Whether proxies reported the counts to this process, rather than this process counting the
    /// traffic itself.
    pub(super) reported: bool,
}

impl Traffic {
    /// Writes the samples of every edge.
    ///
    /// The names of reported counts have the prefix `reported_`, so that scraping both the proxy
    /// and the server does not count the traffic twice. The latency histogram is written only for
    /// traffic that this process counted itself.
    pub(super) fn encode(&self, encoder: &mut Encoder) {
        for edge in &self.edges {
            self.encode_edge(edge, encoder);
        }
    }

    fn encode_edge(&self, edge: &Edge, encoder: &mut Encoder) {
        let figures = &edge.figures;
        let labels = edge_labels(&self.cluster, edge);
        let counters = [
            (
                "reported_connections_total",
                "Connections from one service to another.",
                figures.connections,
            ),
            (
                "reported_requests_total",
                "HTTP requests from one service to another.",
                figures.requests,
            ),
            (
                "reported_errors_total",
                "Connections and requests that failed.",
                figures.errors,
            ),
            (
                "reported_denials_total",
                "Connections and requests that were denied.",
                figures.denials,
            ),
            (
                "reported_sent_bytes_total",
                "Bytes from the source to the destination.",
                figures.bytes_sent,
            ),
            (
                "reported_received_bytes_total",
                "Bytes from the destination to the source.",
                figures.bytes_received,
            ),
        ];
        for (name, help, count) in counters {
            encoder
                .counter(self.metric_name(name), help)
                .labeled_sample(&labels, count);
        }
        for class in StatusClass::ALL {
            let count = figures.responses(class);
            if count > 0 {
                let labels = [&labels[..], &[("status_class", class.as_str())]].concat();
                encoder
                    .counter(
                        self.metric_name("reported_responses_total"),
                        "HTTP responses, by the class of their status.",
                    )
                    .labeled_sample(&labels, count);
            }
        }
        if !self.reported && !is_default(&figures.latency_buckets) {
            encoder
                .histogram(
                    "latency_seconds",
                    "The time until a response starts, or until a connection is open.",
                )
                .labeled_sample(&labels, figures.latency_histogram());
        }
    }

    fn metric_name(&self, reported_name: &'static str) -> &'static str {
        if self.reported {
            reported_name
        } else {
            reported_name.trim_start_matches("reported_")
        }
    }
}

impl Encoder {
    /// Writes how many connections or requests of `edge` were refused because of `limit`.
    pub(crate) fn limited(
        &mut self,
        cluster: &Datacenter,
        edge: &Edge,
        limit: LimitKind,
        count: u64,
    ) {
        let labels = [
            &edge_labels(cluster, edge)[..],
            &[("limit", limit.as_str())],
        ]
        .concat();
        self.counter(
            "limited_total",
            "Connections and requests that were over a limit of their destination.",
        )
        .labeled_sample(&labels, count);
    }

    /// Writes how often `event` has happened to the calls of `edge`.
    pub(crate) fn call_events(
        &mut self,
        cluster: &Datacenter,
        edge: &Edge,
        event: CallEvent,
        count: u64,
    ) {
        let labels = [&edge_labels(cluster, edge)[..], event.label().as_slice()].concat();
        let (name, help) = event.metric();
        self.counter(name, help).labeled_sample(&labels, count);
    }

    /// Writes how many responses the mesh has made up for each cause.
    pub(crate) fn proxy_responses(&mut self, counts: &CauseCounts) {
        for (cause, count) in counts.non_zero() {
            self.counter(
                "proxy_responses_total",
                "Responses that came from the mesh and not from the service.",
            )
            .labeled_sample(&[("cause", cause.name())], count);
        }
    }
}

fn edge_labels<'a>(cluster: &'a Datacenter, edge: &'a Edge) -> [(&'a str, &'a str); 10] {
    let Edge {
        observer,
        source,
        destination,
        ..
    } = edge;
    [
        ("cluster", cluster.as_str()),
        ("observer", observer.as_str()),
        ("source", source.name.as_str()),
        ("source_namespace", source.namespace.as_str()),
        ("source_partition", source.partition.as_str()),
        (
            "source_peer",
            source.peer.as_ref().map_or("", PeerName::as_str),
        ),
        ("destination", destination.name.as_str()),
        ("destination_namespace", destination.namespace.as_str()),
        ("destination_partition", destination.partition.as_str()),
        (
            "destination_peer",
            destination.peer.as_ref().map_or("", PeerName::as_str),
        ),
    ]
}
