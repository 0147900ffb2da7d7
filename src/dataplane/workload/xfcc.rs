//! Builds and parses `x-forwarded-client-cert` (XFCC), the header in which a proxy that has
//! terminated a caller's TLS passes on the caller's identity.

use http::{HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::caller::Caller;
use crate::{
    dataplane::http::xfcc::FORWARDED_CLIENT_CERT,
    model::SpiffeId,
    runtime::{
        error::{Error, ErrorKind, Result, ensure, error},
        secret::sha256_hex,
    },
    tls::certificate,
};

impl Caller {
    /// Returns the XFCC value with which a gateway identifies this caller, in the form that
    /// Consul's sidecars expect. The value ends with the SPIFFE ID, and contains no free text that
    /// the caller could choose.
    pub(crate) fn gateway_xfcc(&self, gateway: &SpiffeId) -> Result<HeaderValue> {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
        let leaf = self
            .verified_certificate()
            .and_then(|verified| verified.leaf());
        let leaf = leaf.ok_or_else(|| error!(Internal, "{self} has presented no certificate"))?;
        let hash = sha256_hex(leaf);
        let pem = certificate::to_pem(leaf);
        header_value(format!(
            "By={gateway};Hash={hash};Cert=\"{}\";URI={}",
            utf8_percent_encode(&pem, ESCAPED),
            self.id()
        ))
    }

    /// Returns the XFCC value with which a sidecar identifies this caller to its application.
    pub(crate) fn sidecar_xfcc(&self, sidecar: &SpiffeId) -> Result<HeaderValue> {
        if let Some(cached) = self.sidecar_xfcc_cache().get() {
            return Ok(cached.clone());
        }
        header_value(format!("By={sidecar};URI={}", self.id()))
            .inspect(|value| _ = self.sidecar_xfcc_cache().set(value.clone()))
    }
}

fn header_value(text: String) -> Result<HeaderValue> {
    text.try_into()
        .map_err(|_| error!(Internal, "an identity cannot be put in a header"))
}

/// Returns the SPIFFE ID in the XFCC header that a gateway sent.
///
/// The gateway may be an Envoy, which copies the certificate's subject and DNS names into the
/// header. A peer cluster controls those values, so a header is rejected if any part of it could be
/// read as a second caller.
pub(super) fn parse_caller_id(headers: &HeaderMap) -> Result<SpiffeId> {
    let mut values = headers.get_all(FORWARDED_CLIENT_CERT).into_iter();
    let text = values
        .next()
        .filter(|_| values.next().is_none())
        .and_then(|value| value.to_str().ok());
    let text = text.ok_or_else(|| error!(Denied, "the gateway did not name exactly one caller"))?;
    let mut uris = text
        .split([';', ','])
        .filter_map(|field| field.strip_prefix("URI="));
    let uri = uris.next().filter(|_| uris.next().is_none());
    let uri = uri.ok_or_else(|| error!(Denied, "the gateway did not name exactly one caller"))?;
    ensure!(
        !text.contains(",By="),
        Denied,
        "the gateway's x-forwarded-client-cert includes an entry from another proxy"
    );
    uri.parse()
        .map_err(|error: Error| error.with_kind(ErrorKind::Denied))
}
