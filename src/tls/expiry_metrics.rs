//! Reports when certificates expire, through metrics and daily warnings in the log.

use std::time::{Duration, SystemTime};

use crate::{
    model::metrics::Encoder,
    runtime::{clock, expiry::Expiry},
};

const DAY: Duration = Duration::from_secs(86_400);

/// The role of a certificate. It determines the metric's `kind` label, and how early warnings
/// start.
#[derive(Clone, Copy)]
pub(crate) enum CertificateKind {
    /// The root that currently signs certificates.
    Root,
    /// A root that does not sign yet, or no longer signs, because of a rotation.
    OtherRoot,
    /// A certificate between an external CA's root and its leaves.
    Intermediate,
    /// The roots of a peer.
    PeerBundle,
    /// The certificate of a workload, gateway or server, which is renewed automatically.
    Leaf,
    /// A certificate that was loaded from a PEM file.
    File,
}

/// A certificate whose expiry is reported.
pub(crate) struct ExpiringCertificate {
    kind: CertificateKind,
    name: String,
    expires_at: SystemTime,
}

struct ExpiryWarning {
    /// How long before the expiry the warnings start.
    lead_time: Duration,
    /// What the operator should do about the expiry.
    advice: &'static str,
}

impl ExpiringCertificate {
    pub(crate) fn new(kind: CertificateKind, expiry: Expiry) -> Self {
        Self {
            kind,
            name: expiry.name,
            expires_at: expiry.at,
        }
    }

    pub(crate) fn file(expiry: Expiry) -> Self {
        Self::new(CertificateKind::File, expiry)
    }

    /// Writes the expiry metrics of this certificate to `encoder`.
    pub(crate) fn encode_metrics(&self, encoder: &mut Encoder) {
        let labels = [("kind", self.kind.label()), ("name", self.name.as_str())];
        encoder
            .gauge(
                "certificate_expiry_timestamp_seconds",
                "When the certificate expires.",
            )
            .labeled_sample(
                &labels,
                self.expires_at
                    .duration_since(SystemTime::UNIX_EPOCH)
                    .unwrap_or_default(),
            );
        encoder
            .gauge(
                "certificate_expiring",
                "Whether it is time to replace the certificate.",
            )
            .labeled_sample(&labels, self.due_warning().is_some());
    }

    /// Returns the warning to log, if the certificate is close enough to its expiry.
    fn due_warning(&self) -> Option<ExpiryWarning> {
        self.kind
            .warning()
            .filter(|warning| clock::now() + warning.lead_time >= self.expires_at)
    }
}

impl CertificateKind {
    fn label(self) -> &'static str {
        match self {
            Self::Root => "root",
            Self::OtherRoot => "other_root",
            Self::Intermediate => "intermediate",
            Self::PeerBundle => "peer_bundle",
            Self::Leaf => "leaf",
            Self::File => "file",
        }
    }

    /// Returns when and how to warn about this kind of certificate, or `None` if its expiry needs
    /// no action.
    fn warning(self) -> Option<ExpiryWarning> {
        let (lead_time, advice) = match self {
            Self::Root => (
                90 * DAY,
                "run `meshpact ca rotate`, or replace the external CA's root",
            ),
            Self::Intermediate => (14 * DAY, "replace it at the external CA"),
            Self::OtherRoot => return None,
            Self::PeerBundle => (60 * DAY, "ask the peer to rotate its root"),
            // The shortest-lived leaf lasts an hour and is renewed with at least six minutes left.
            // So a leaf with five minutes left has missed its renewal.
            Self::Leaf => (
                Duration::from_secs(300),
                "automatic renewal should have replaced it by now",
            ),
            Self::File => (
                14 * DAY,
                "replace the file; it is reloaded without a restart",
            ),
        };
        Some(ExpiryWarning { lead_time, advice })
    }
}

/// Logs a warning once a day for each of the `certificates` that is about to expire. Never returns.
pub(crate) async fn warn_daily(certificates: impl Fn() -> Vec<ExpiringCertificate>) {
    loop {
        for certificate in certificates() {
            let Some(ExpiryWarning { advice, .. }) = certificate.due_warning() else {
                continue;
            };
            let expires_at = clock::to_rfc3339(certificate.expires_at);
            tracing::warn!(
                kind = certificate.kind.label(),
                name = certificate.name,
                "a certificate expires at {expires_at}; {advice}"
            );
        }
        tokio::time::sleep(DAY).await;
    }
}
