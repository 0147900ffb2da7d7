//! Tests that a workload is ready only while its leaf certificate is valid by the wall clock.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, SystemTime},
};

use meshpact::{Cluster, Error, ErrorKind, Result, parts::*};

use crate::support::*;

const HOUR: Duration = Duration::from_secs(3600);

/// A certificate authority that a test can take down, give a clock that is a day ahead, or
/// have issue one last certificate that expires within seconds.
#[derive(Clone)]
struct UnreliableAuthority {
    ca: Arc<TestCa>,
    authority: Arc<Authority>,
    is_down: Arc<AtomicBool>,
    is_clock_ahead: Arc<AtomicBool>,
    is_short_lived: Arc<AtomicBool>,
}

impl UnreliableAuthority {
    async fn cluster() -> (Self, Cluster) {
        let ca = TestCa::root();
        let authority = Authority::builder("east")
            .existing(&ca.chain, &ca.key)
            .trust_domain("east.test")
            .leaf_ttl(HOUR);
        let issuer = Self {
            authority: authority.build().unwrap().into(),
            ca: ca.into(),
            is_down: Arc::default(),
            is_clock_ahead: Arc::default(),
            is_short_lived: Arc::default(),
        };
        let east = Cluster::builder("east")
            .identity(issuer.clone())
            .limits(limits(|limits| limits.dedicated_connections = 0))
            .start()
            .await
            .unwrap();
        (issuer, east)
    }
}

impl Identity for UnreliableAuthority {
    fn roots(&self) -> BoxFuture<'_, Result<meshpact::Watch<TrustBundle>>> {
        self.authority.roots()
    }

    fn issue(&self, request: CertificateRequest) -> BoxFuture<'_, Result<IssuedCertificate>> {
        Box::pin(async move {
            if self.is_down.load(SeqCst) {
                return Err(Error::new(ErrorKind::Unavailable, "the authority is down"));
            }
            let mut params = params_with_uris(&[&request.id.to_string()]);
            if self.is_clock_ahead.load(SeqCst) {
                params.not_before = (SystemTime::now() + 24 * HOUR).into();
            } else if self.is_short_lived.swap(false, SeqCst) {
                params.not_after = (SystemTime::now() + Duration::from_secs(4)).into();
                self.is_down.store(true, SeqCst);
            } else {
                return self.authority.issue(request).await;
            }
            let (chain, key) = self.ca.sign(&params);
            Ok(IssuedCertificate::new(chain).with_key(key))
        })
    }
}

#[tokio::test]
async fn a_leaf_that_is_not_yet_valid_is_replaced_and_its_workload_is_unready_until_then() {
    let (issuer, east) = UnreliableAuthority::cluster().await;
    east.intentions().allow("web", "db").await.unwrap();
    issuer.is_clock_ahead.store(true, SeqCst);
    let db = workload(&east, "db").await;
    serve_echo(db.listen("127.0.0.1:0").await.unwrap());
    assert!(!*db.readiness().get());

    issuer.is_clock_ahead.store(false, SeqCst);
    wait_for_value(Ok(db.readiness()), |is_ready| *is_ready).await;
    assert!(can_call(&workload(&east, "web").await, "db").await);
}

#[tokio::test]
async fn renewal_does_not_back_off_past_the_expiry() {
    let clock = Clock::pause();
    // The certificate is valid for 3600 s. One outage ends just before it expires, and the other
    // just after.
    for (outage_seconds, stays_ready) in [(3590, true), (3610, false)] {
        let (issuer, east) = UnreliableAuthority::cluster().await;
        let db = workload(&east, "db").await;
        let mut was_ready = true;
        let was_always_ready = db.readiness().map(move |is_ready| {
            was_ready &= is_ready;
            was_ready
        });
        issuer.is_down.store(true, SeqCst);
        for second in 0..3620 {
            issuer.is_down.store(second < outage_seconds, SeqCst);
            clock.advance(Duration::from_secs(1)).await;
        }
        assert_eq!(
            (*was_always_ready.get(), *db.readiness().get()),
            (stays_ready, true)
        );
    }
}

#[tokio::test]
async fn a_shared_connection_takes_no_new_call_once_either_certificate_has_expired() {
    let expire = async |expiring: &str, lasting: &str| {
        let (issuer, east) = UnreliableAuthority::cluster().await;
        east.intentions().allow("web", "db").await.unwrap();
        let mut pair = vec![workload(&east, lasting).await];
        issuer.is_short_lived.store(true, SeqCst);
        pair.push(workload(&east, expiring).await);
        pair.sort_by_key(|workload| workload.id().to_string());
        serve_echo(pair[0].listen("127.0.0.1:0").await.unwrap());
        let mut open = pair[1].connect("db").await.unwrap();
        eventually(async || !can_call(&pair[1], "db").await).await;
        assert!(echoes(&mut open).await);
    };
    tokio::join!(expire("web", "db"), expire("db", "web"));
}
