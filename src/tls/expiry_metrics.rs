//! When certificates expire, as metrics and as warnings.

use std::time::{Duration, SystemTime};

use crate::{
    model::metrics::Encoder,
    runtime::{clock, expiry::Expiry},
};

const DAY: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy)]
pub(crate) enum CertificateKind {
    /// The one that signs.
    Root,
    /// One that is about to, or no longer does.
    OtherRoot,
    PeerBundle,
    Leaf,
    File,
}

/// A certificate whose end is reported.
pub(crate) struct ExpiringCertificate {
    kind: CertificateKind,
    name: String,
    at: SystemTime,
}

impl ExpiringCertificate {
    pub(crate) fn new(kind: CertificateKind, Expiry { name, at }: Expiry) -> Self {
        Self { kind, name, at }
    }

    pub(crate) fn file(expiry: Expiry) -> Self {
        Self::new(CertificateKind::File, expiry)
    }

    pub(crate) fn measure(&self, out: &mut Encoder) {
        let labels = [("kind", self.terms().0), ("name", self.name.as_str())];
        out.gauge(
            "certificate_expiry_timestamp_seconds",
            "When the certificate expires.",
        )
        .with(
            &labels,
            self.at
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or_default(),
        );
        out.gauge(
            "certificate_expiring",
            "Whether it is time to replace the certificate.",
        )
        .with(&labels, self.is_near());
    }

    fn is_near(&self) -> bool {
        self.terms()
            .1
            .is_some_and(|(notice, _)| clock::now() + notice >= self.at)
    }

    /// Its kind as a label, how long before its end to warn, and what to do then.
    fn terms(&self) -> (&'static str, Option<(Duration, &'static str)>) {
        match self.kind {
            CertificateKind::Root => ("root", Some((90 * DAY, "run `meshpact ca rotate`"))),
            CertificateKind::OtherRoot => ("other_root", None),
            CertificateKind::PeerBundle => (
                "peer_bundle",
                Some((60 * DAY, "ask the peer to rotate its root")),
            ),
            // The shortest leaf is renewed with a tenth of its hour left.
            CertificateKind::Leaf => (
                "leaf",
                Some((Duration::from_secs(300), "it should have been renewed")),
            ),
            CertificateKind::File => (
                "file",
                Some((14 * DAY, "replace the file, which needs no restart")),
            ),
        }
    }
}

/// Never returns.
pub(crate) async fn warn_daily(expiries: impl Fn() -> Vec<ExpiringCertificate>) {
    loop {
        for expiry in expiries().iter().filter(|expiry| expiry.is_near()) {
            let (kind, advice) = expiry.terms();
            let (at, advice) = (clock::to_rfc3339(expiry.at), advice.unwrap_or_default().1);
            tracing::warn!(
                kind,
                name = expiry.name,
                "a certificate expires at {at}; {advice}"
            );
        }
        tokio::time::sleep(DAY).await;
    }
}
