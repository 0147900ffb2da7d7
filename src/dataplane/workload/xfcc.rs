//! `x-forwarded-client-cert`: how a proxy that has ended a caller's TLS says who that was.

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
    /// The header with which a gateway names this caller, as Consul's sidecars expect it. It ends with the
    /// ID, and holds no text of the caller's choosing.
    pub(crate) fn gateway_xfcc(&self, gateway: &SpiffeId) -> Result<HeaderValue> {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
        let leaf = self.verified().and_then(|verified| verified.leaf());
        let leaf = leaf.ok_or_else(|| error!(Internal, "{self} has shown no certificate"))?;
        let hash = sha256_hex(leaf);
        let pem = certificate::to_pem(leaf);
        header_value(format!(
            "By={gateway};Hash={hash};Cert=\"{}\";URI={}",
            utf8_percent_encode(&pem, ESCAPED),
            self.id()
        ))
    }

    /// The header with which a sidecar names this caller to its application.
    pub(crate) fn sidecar_xfcc(&self, sidecar: &SpiffeId) -> Result<HeaderValue> {
        if let Some(cached) = self.sidecar_xfcc_cache().get() {
            return Ok(cached.clone());
        }
        header_value(format!("By={sidecar};URI={}", self.id()))
            .inspect(|new| _ = self.sidecar_xfcc_cache().set(new.clone()))
    }
}

fn header_value(text: String) -> Result<HeaderValue> {
    text.try_into()
        .map_err(|_| error!(Internal, "an identity cannot be put in a header"))
}

/// The identity that a gateway's header names.
///
/// Envoy copies a certificate's subject and DNS names into it, and a peer chooses those. So whatever
/// could be read as a second caller is refused.
pub(super) fn parse_caller_id(headers: &HeaderMap) -> Result<SpiffeId> {
    let mut values = headers.get_all(FORWARDED_CLIENT_CERT).into_iter();
    let text = values
        .next()
        .filter(|_| values.next().is_none())
        .and_then(|value| value.to_str().ok());
    let text = text.ok_or_else(|| error!(Denied, "the gateway did not name one caller"))?;
    let mut uris = text
        .split([';', ','])
        .filter_map(|field| field.strip_prefix("URI="));
    let uri = uris.next().filter(|_| uris.next().is_none());
    let uri = uri.ok_or_else(|| error!(Denied, "the gateway did not name one caller"))?;
    ensure!(
        !text.contains(",By="),
        Denied,
        "the gateway passed on another proxy's word"
    );
    uri.parse()
        .map_err(|error: Error| error.with_kind(ErrorKind::Denied))
}
