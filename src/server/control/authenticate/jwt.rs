//! The auth method of the type `jwt`, which checks a JWT's signature and claims itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jsonwebtoken::{
    Algorithm, AlgorithmFamily, Validation, crypto::CryptoProvider, errors::ErrorKind as JwtError,
};
use serde::Deserialize;
use serde_json::Value;

use super::{
    ClaimNames, Claims,
    https::parse_url,
    key_set::{Key, KeyServer, Location, MAX_KEYS},
    refusal,
    unverified::UnverifiedJwt,
};
use crate::{
    model::Period,
    runtime::error::{Quoted, Result, ResultExt, ensure, error, try_map_items},
};

const DEFAULT_LEEWAY: Duration = Duration::from_secs(60);
const MAX_LEEWAY: Duration = Duration::from_secs(600);

/// The method's `Config`, with Consul's names.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(super) struct Config {
    #[serde(rename = "JWTValidationPubKeys")]
    public_keys: Vec<String>,
    #[serde(rename = "JWKSURL")]
    key_set_url: String,
    #[serde(rename = "JWKSCACert")]
    key_set_ca: String,
    #[serde(rename = "OIDCDiscoveryURL")]
    discovery_url: String,
    #[serde(rename = "OIDCDiscoveryCACert")]
    discovery_ca: String,
    #[serde(rename = "JWTSupportedAlgs")]
    algorithms: Vec<String>,
    bound_issuer: String,
    bound_audiences: Vec<String>,
    claim_mappings: Mappings,
    list_claim_mappings: Mappings,
    clock_skew_leeway: Period,
    /// Consul uses these two to make up the times that a JWT lacks. Here a JWT must have an expiry.
    #[serde(rename = "ExpirationLeeway")]
    _expiration_leeway: Period,
    #[serde(rename = "NotBeforeLeeway")]
    _not_before_leeway: Period,
}

/// For each claim's name or JSON pointer, the name under which binding rules know the claim.
type Mappings = BTreeMap<String, String>;

pub(crate) struct JwtVerifier {
    keys: KeySource,
    algorithms: Vec<Algorithm>,
    /// The rules for the issuer, the audience and the times.
    validation: Validation,
    texts: Mappings,
    lists: Mappings,
}

enum KeySource {
    Static(Vec<Key>),
    Server(Arc<KeyServer>),
}

impl JwtVerifier {
    pub(super) fn new(config: Config) -> Result<Self> {
        // `jsonwebtoken` would panic instead.
        ensure!(
            CryptoProvider::try_get_default().is_some(),
            Unsupported,
            "this program has two crypto providers for the crate jsonwebtoken, and must install one"
        );
        check_mappings(&config.claim_mappings).at("ClaimMappings")?;
        check_mappings(&config.list_claim_mappings).at("ListClaimMappings")?;
        Ok(Self {
            keys: config.key_source()?,
            algorithms: config.algorithms()?,
            validation: config.validation()?,
            texts: config.claim_mappings,
            lists: config.list_claim_mappings,
        })
    }

    pub(super) async fn verify(&self, jwt: &UnverifiedJwt<'_>) -> Result<Claims> {
        let algorithm = jwt.header.algorithm.parse().ok();
        let algorithm = algorithm
            .filter(|it| self.algorithms.contains(it))
            .ok_or_else(|| {
                refusal(format_args!(
                    "has an algorithm other than {:?} (JWTSupportedAlgs)",
                    self.algorithms
                ))
            })?;
        let decode = |keys: &[Key]| self.decode(jwt, algorithm, keys);
        let payload = match &self.keys {
            KeySource::Static(keys) => decode(keys),
            KeySource::Server(server) => {
                match server.known_keys().await.and_then(|keys| decode(&keys)) {
                    // The issuer may have begun to use a new key.
                    None => decode(&server.latest_keys().await?),
                    decoded => decoded,
                }
            }
        };
        let payload =
            payload.ok_or_else(|| refusal("is not signed by a key of this auth method"))?;
        self.claims(&payload?)
    }

    /// Returns the JWT's validated payload, or `None` if none of `keys` has signed it.
    fn decode(
        &self,
        jwt: &UnverifiedJwt<'_>,
        algorithm: Algorithm,
        keys: &[Key],
    ) -> Option<Result<Value>> {
        let mut validation = self.validation.clone();
        validation.algorithms = vec![algorithm];
        let wanted_id = jwt.header.key_id.as_ref();
        let mut candidates = keys.iter().filter(|Key { id, key }| {
            key.family() == algorithm.family()
                && id
                    .as_ref()
                    .zip(wanted_id)
                    .is_none_or(|(id, wanted)| id == wanted)
        });
        candidates.find_map(|Key { key, .. }| {
            let error = match jsonwebtoken::decode(jwt.text, key, &validation) {
                Ok(decoded) => return Some(Ok(decoded.claims)),
                Err(error) => error.into_kind(),
            };
            Some(Err(match error {
                JwtError::ExpiredSignature => refusal("has expired"),
                JwtError::ImmatureSignature => refusal("is not valid yet"),
                JwtError::InvalidIssuer => refusal("is from another issuer (BoundIssuer)"),
                JwtError::InvalidAudience => refusal("is for another audience (BoundAudiences)"),
                JwtError::MissingRequiredClaim(name) | JwtError::InvalidClaimFormat(name) => {
                    refusal(format_args!("has no valid claim {name}"))
                }
                JwtError::Base64(_) | JwtError::Json(_) | JwtError::Utf8(_) => {
                    refusal("is malformed")
                }
                _ => return None,
            }))
        })
    }

    fn claims(&self, payload: &Value) -> Result<Claims> {
        let find = |claim: &str| {
            let value = if claim.starts_with('/') {
                payload.pointer(claim)
            } else {
                payload.get(claim)
            };
            value.filter(|value| !value.is_null())
        };
        let as_text = |claim: &str, value: &Value| match value {
            Value::String(text) => Ok(text.clone()),
            Value::Bool(_) | Value::Number(_) => Ok(value.to_string()),
            _ => Err(refusal(format_args!(
                "has a list or an object in the claim {}",
                Quoted(claim)
            ))),
        };
        let mut claims = Claims::default();
        for (claim, name) in &self.texts {
            let text = find(claim).map(|value| as_text(claim, value)).transpose()?;
            claims.insert("value", name, text.unwrap_or_default());
        }
        for (claim, name) in &self.lists {
            let items = match find(claim) {
                Some(Value::Array(items)) => items.iter().collect(),
                single => Vec::from_iter(single),
            };
            let items: Result<Vec<_>> =
                items.into_iter().map(|item| as_text(claim, item)).collect();
            claims.insert("list", name, items?);
        }
        Ok(claims)
    }
}

impl Config {
    pub(super) fn claim_names(&self) -> ClaimNames {
        let names = |group, mappings: &Mappings| {
            mappings
                .values()
                .map(|name| format!("{group}.{name}"))
                .collect()
        };
        ClaimNames {
            texts: names("value", &self.claim_mappings),
            lists: names("list", &self.list_claim_mappings),
        }
    }

    fn key_source(&self) -> Result<KeySource> {
        let server = match (
            self.public_keys.len(),
            self.key_set_url.as_str(),
            self.discovery_url.as_str(),
        ) {
            (1..=MAX_KEYS, "", "") => {
                let keys = try_map_items("JWTValidationPubKeys", &self.public_keys, |pem| {
                    Key::from_pem(pem)
                });
                return keys.map(KeySource::Static);
            }
            (0, url, "") if !url.is_empty() => {
                let location = Location::KeySet(parse_url(url).at("JWKSURL")?);
                KeyServer::new(location, &self.key_set_ca).at("JWKSCACert")?
            }
            (0, "", issuer) if !issuer.is_empty() => {
                parse_url(issuer).at("OIDCDiscoveryURL")?;
                let location = Location::Discovery {
                    issuer: issuer.into(),
                };
                KeyServer::new(location, &self.discovery_ca).at("OIDCDiscoveryCACert")?
            }
            _ => {
                return Err(error!(
                    Invalid,
                    "must have exactly one of JWKSURL, OIDCDiscoveryURL and JWTValidationPubKeys, \
                     with at most {MAX_KEYS} keys"
                ));
            }
        };
        Ok(KeySource::Server(Arc::new(server)))
    }

    fn algorithms(&self) -> Result<Vec<Algorithm>> {
        if self.algorithms.is_empty() {
            return Ok(vec![Algorithm::RS256]);
        }
        try_map_items("JWTSupportedAlgs", &self.algorithms, |name| {
            // With HMAC, a public key would serve as the secret with which anyone could sign.
            let algorithm = name.parse::<Algorithm>().ok();
            algorithm
                .filter(|it| it.family() != AlgorithmFamily::Hmac)
                .ok_or_else(|| {
                    error!(
                        Invalid,
                        "must be RS256, RS384, RS512, PS256, PS384, PS512, ES256, ES384 or EdDSA"
                    )
                })
        })
    }

    fn validation(&self) -> Result<Validation> {
        let issuer = [&self.bound_issuer, &self.discovery_url]
            .into_iter()
            .find(|it| !it.is_empty());
        let issuer = issuer.ok_or_else(|| error!(Invalid, "is required").at("BoundIssuer"))?;
        ensure!(
            !self.bound_audiences.is_empty()
                && self.bound_audiences.iter().all(|it| !it.is_empty()),
            Invalid.at("BoundAudiences"),
            "is required, because a JWT that was meant for another system could otherwise log in"
        );
        let leeway = Some(self.clock_skew_leeway.0).filter(|leeway| !leeway.is_zero());
        let leeway = leeway.unwrap_or(DEFAULT_LEEWAY);
        ensure!(
            leeway <= MAX_LEEWAY,
            Invalid.at("ClockSkewLeeway"),
            "must be at most 10m"
        );

        let mut validation = Validation::default();
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.set_issuer(&[issuer]);
        validation.set_audience(&self.bound_audiences);
        validation.validate_nbf = true;
        validation.leeway = leeway.as_secs();
        Ok(validation)
    }
}

fn check_mappings(mappings: &Mappings) -> Result<()> {
    let mut seen = BTreeSet::new();
    for name in mappings.values() {
        let is_word = name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        ensure!(
            is_word && !name.is_empty(),
            Invalid,
            "the name {} must be letters, digits and _",
            Quoted(name)
        );
        ensure!(
            seen.insert(name),
            Invalid,
            "two claims have the name {}",
            Quoted(name)
        );
    }
    Ok(())
}
