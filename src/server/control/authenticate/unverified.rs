//! The checks of a JWT that need no key. They keep what is plainly unacceptable from costing a
//! request to a key server or to Kubernetes.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::{Deserialize, de::DeserializeOwned};

use super::refusal;
use crate::runtime::{error::Result, secret::Secret};

const MAX_JWT_BYTES: usize = 16 << 10;

/// A JWT that is well formed, claims to be signed, and has an expiry. Nothing in it is trusted yet.
pub(super) struct UnverifiedJwt<'a> {
    pub(super) text: &'a str,
    pub(super) header: Header,
}

#[derive(Deserialize)]
pub(super) struct Header {
    #[serde(rename = "alg")]
    pub(super) algorithm: String,
    #[serde(rename = "kid")]
    pub(super) key_id: Option<String>,
    /// The extensions that a verifier must understand.
    #[serde(rename = "crit")]
    critical: Option<serde_json::Value>,
}

#[derive(Deserialize)]
struct Expiry {
    exp: Option<f64>,
}

impl<'a> UnverifiedJwt<'a> {
    pub(super) fn parse(jwt: &'a Secret) -> Result<Self> {
        let text = jwt.expose().trim();
        if text.len() > MAX_JWT_BYTES {
            return Err(refusal(format_args!("is over {} KiB", MAX_JWT_BYTES >> 10)));
        }
        let [header, payload, signature] = Vec::from_iter(text.split('.'))[..] else {
            return Err(refusal(
                "is malformed: it must have three parts, with dots between them",
            ));
        };
        let header: Header = decode(header, "header")?;
        let Expiry { exp } = decode(payload, "payload")?;
        if signature.is_empty() || header.algorithm.eq_ignore_ascii_case("none") {
            Err(refusal("is not signed"))
        } else if header.critical.is_some() {
            Err(refusal("needs an extension (crit) that is not supported"))
        } else if exp.is_none() {
            Err(refusal("has no expiry (exp)"))
        } else {
            Ok(Self { text, header })
        }
    }
}

fn decode<T: DeserializeOwned>(part: &str, name: &str) -> Result<T> {
    let json = URL_SAFE_NO_PAD.decode(part).ok();
    json.and_then(|json| serde_json::from_slice(&json).ok())
        .ok_or_else(|| refusal(format_args!("is malformed: its {name} cannot be read")))
}
