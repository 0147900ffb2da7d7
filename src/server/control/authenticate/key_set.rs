//! The public keys with which a `jwt` auth method checks signatures. They are either part of the
//! method, or are fetched from a key server and cached.

use std::{sync::Arc, time::Duration};

use http::Uri;
use jsonwebtoken::{
    DecodingKey,
    jwk::{Jwk, PublicKeyUse},
};
use parking_lot::Mutex;
use rustls_pki_types::{SubjectPublicKeyInfoDer, pem::PemObject};
use serde::Deserialize;
use tokio::time::Instant;
use x509_parser::{oid_registry, prelude::FromDer, x509::SubjectPublicKeyInfo};

use super::https::{HttpsClient, parse_response, parse_url};
use crate::runtime::{
    error::{Error, ErrorKind, Result, ensure, error},
    log,
};

/// After this time, a login fetches the keys again, so that a withdrawn key stops working.
const MAX_AGE: Duration = Duration::from_secs(300);
/// For this long, the fetched keys are still used while the key server is away.
const MAX_AGE_IN_OUTAGE: Duration = Duration::from_secs(3600);
/// The shortest time between two fetches. A JWT with an unknown key causes a fetch, and anyone can
/// send one.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(1);
/// Each key may cost a login one signature check.
pub(super) const MAX_KEYS: usize = 64;

pub(super) struct Key {
    pub(super) id: Option<String>,
    pub(super) key: DecodingKey,
}

pub(super) type Keys = Arc<[Key]>;

/// The outcome of a fetch, and when it ended.
type Fetch = (Result<Keys>, Instant);

pub(super) struct KeyServer {
    client: HttpsClient,
    location: Location,
    /// The keys from the last successful fetch, and its time.
    cached: Mutex<Option<(Keys, Instant)>>,
    /// This is locked during a fetch.
    last_fetch: Arc<tokio::sync::Mutex<Option<Fetch>>>,
}

pub(super) enum Location {
    KeySet(Uri),
    /// The key set's address is in the OpenID configuration of this issuer.
    Discovery {
        issuer: String,
    },
}

impl Key {
    pub(super) fn from_pem(pem: &str) -> Result<Self> {
        let invalid = || {
            error!(
                Invalid,
                "must be an RSA, ECDSA or Ed25519 key in a PEM block PUBLIC KEY"
            )
        };
        let der = SubjectPublicKeyInfoDer::from_pem_slice(pem.as_bytes()).map_err(|_| invalid())?;
        let (_, info) = SubjectPublicKeyInfo::from_der(&der).map_err(|_| invalid())?;
        let algorithm = &info.algorithm.algorithm;
        let from_der = if *algorithm == oid_registry::OID_PKCS1_RSAENCRYPTION {
            DecodingKey::from_rsa_der
        } else if *algorithm == oid_registry::OID_KEY_TYPE_EC_PUBLIC_KEY {
            DecodingKey::from_ec_der
        } else if *algorithm == oid_registry::OID_SIG_ED25519 {
            DecodingKey::from_ed_der
        } else {
            return Err(invalid());
        };
        Ok(Self {
            id: None,
            key: from_der(&info.subject_public_key.data),
        })
    }
}

impl KeyServer {
    pub(super) fn new(location: Location, ca: &str) -> Result<Self> {
        Ok(Self {
            client: HttpsClient::new(ca)?,
            location,
            cached: Mutex::default(),
            last_fetch: Default::default(),
        })
    }

    /// Returns the cached keys, or `None` if there are none that are recent enough. If the keys are
    /// due to be fetched again, one caller does that, and the others do not wait for it.
    pub(super) async fn known_keys(self: &Arc<Self>) -> Option<Keys> {
        let (keys, fetched_at) = self.cached.lock().clone()?;
        if fetched_at.elapsed() > MAX_AGE
            && self.last_fetch.try_lock().is_ok()
            && let Ok(latest) = self.latest_keys().await
        {
            return Some(latest);
        }
        (fetched_at.elapsed() < MAX_AGE_IN_OUTAGE).then_some(keys)
    }

    /// Fetches the keys. Callers that arrive during a fetch, or just after it, share its outcome.
    pub(super) async fn latest_keys(self: &Arc<Self>) -> Result<Keys> {
        let mut last_fetch = self.last_fetch.clone().lock_owned().await;
        if let Some((outcome, ended_at)) = &*last_fetch
            && ended_at.elapsed() < MIN_FETCH_INTERVAL
        {
            return outcome.clone();
        }
        // The fetch goes on if its caller disconnects, or anyone could keep every fetch from finishing.
        let server = self.clone();
        let fetching = tokio::spawn(async move {
            let outcome = server.fetch().await;
            match &outcome {
                Ok(keys) => *server.cached.lock() = Some((keys.clone(), Instant::now())),
                Err(error) => {
                    log::limited!(warn, %error, "cannot fetch the keys of an auth method")
                }
            }
            *last_fetch = Some((outcome.clone(), Instant::now()));
            outcome
        });
        fetching.await.map_err(|_| Error::shutdown())?
    }

    async fn fetch(&self) -> Result<Keys> {
        let url = match &self.location {
            Location::KeySet(url) => url.clone(),
            Location::Discovery { issuer } => {
                let unavailable = |error: Error| error.with_kind(ErrorKind::Unavailable);
                self.discover(issuer).await.map_err(unavailable)?
            }
        };
        parse_key_set(&self.client.get(&url).await?)
    }

    /// Returns the address of the key set of `issuer`.
    async fn discover(&self, issuer: &str) -> Result<Uri> {
        #[derive(Deserialize)]
        struct Configuration {
            issuer: String,
            jwks_uri: String,
        }
        let base = issuer.trim_end_matches('/');
        let url = parse_url(&format!("{base}/.well-known/openid-configuration"))?;
        let body = self.client.get(&url).await?;
        let configuration: Configuration = parse_response(&body, "an OpenID configuration")?;
        ensure!(
            configuration.issuer == issuer,
            Invalid,
            "cannot check the JWT: the OpenID configuration names an issuer other than OIDCDiscoveryURL"
        );
        parse_url(&configuration.jwks_uri).map_err(|error| error.at("jwks_uri"))
    }
}

/// Returns the signing keys in a JSON Web Key Set. Skips the keys of other types.
pub(super) fn parse_key_set(json: &[u8]) -> Result<Keys> {
    #[derive(Deserialize)]
    struct KeySet {
        keys: Vec<serde_json::Value>,
    }
    let KeySet { keys } = parse_response(json, "a JSON Web Key Set")?;
    let signing_keys = keys.into_iter().filter_map(|key| {
        let jwk: Jwk = serde_json::from_value(key).ok()?;
        let key = DecodingKey::from_jwk(&jwk).ok()?;
        let is_for_signing = jwk.common.public_key_use != Some(PublicKeyUse::Encryption);
        is_for_signing.then_some(Key {
            id: jwk.common.key_id,
            key,
        })
    });
    Ok(signing_keys.take(MAX_KEYS).collect())
}
