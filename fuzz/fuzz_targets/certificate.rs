//! Fuzzes the parsing of leaf certificates, roots and certificate signing requests (CSRs). The CA
//! must only sign a CSR that names the requester's own SPIFFE ID.
#![no_main]

use std::sync::LazyLock;

use futures_util::FutureExt;
use meshpact::{
    model::SpiffeId,
    parts::{Authority, CertificateRequest, Identity, TrustBundle},
};
use rcgen::{CertificateParams, CustomExtension, KeyPair};

const ID: &str = "spiffe://east.test/ns/default/dc/east/svc/web";
const SUBJECT_ALT_NAME: &[u64] = &[2, 5, 29, 17];

static AUTHORITY: LazyLock<Authority> = LazyLock::new(|| {
    Authority::builder("east")
        .trust_domain("east.test")
        .build()
        .unwrap()
});
static KEY: LazyLock<KeyPair> = LazyLock::new(|| KeyPair::generate().unwrap());

/// Returns a validly signed CSR whose subject alternative names are the raw bytes `names`. The
/// fuzzer cannot forge a signature, so it would otherwise never get past the signature check.
fn signed_request(names: &[u8]) -> Vec<u8> {
    let mut params = CertificateParams::default();
    params
        .custom_extensions
        .push(CustomExtension::from_oid_content(
            SUBJECT_ALT_NAME,
            names.into(),
        ));
    params.serialize_request(&*KEY).unwrap().der().to_vec()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    meshpact::fuzzing::leaf(bytes);
    let id: SpiffeId = ID.parse().unwrap();
    _ = TrustBundle::from_pem(id.trust_domain().clone(), &[String::from_utf8_lossy(bytes)]);
    if let Ok(bundle) = TrustBundle::new(id.trust_domain().clone(), vec![bytes.to_vec().into()]) {
        assert_eq!(bundle.expiries().count(), 1);
        assert_eq!(
            TrustBundle::from_pem(id.trust_domain().clone(), &bundle.to_pem()),
            Ok(bundle)
        );
    }
    for csr in [bytes.to_vec(), signed_request(bytes)] {
        if AUTHORITY
            .issue(CertificateRequest::new(id.clone(), csr.into()))
            .now_or_never()
            .unwrap()
            .is_ok()
        {
            assert!(
                bytes
                    .to_ascii_lowercase()
                    .windows(b"/svc/web".len())
                    .any(|part| part == b"/svc/web")
            );
        }
    }
});
