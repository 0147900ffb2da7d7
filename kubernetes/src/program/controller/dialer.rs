//! Carries out a `PeeringDialer`: establishes a peering with the token in a Secret.
//!
//! A token works once. The peering's metadata holds a digest of the token that established it, and is written
//! together with the peering, so that no replica of the controller tries that token again.

use std::{collections::HashMap, time::Duration};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use meshpact::{Error, ErrorKind, EstablishRequest, Peering, Result, Token};
use tokio::time::Instant;

use super::{
    Controller,
    peerings::{PeeringResource, condition_of},
    status::Condition,
};

const TOKEN_DIGEST: &str = "kubernetes-token-sha256";
const RETRY_DELAY: Duration = Duration::from_secs(5);
/// The delay after the peer has refused a token, which it will hardly accept later.
const REFUSED_RETRY_DELAY: Duration = Duration::from_secs(600);

/// The last failed attempt for each peer.
pub(super) type Attempts = HashMap<String, FailedAttempt>;

pub(super) struct FailedAttempt {
    digest: String,
    error: Error,
    retry_at: Instant,
}

impl Controller {
    pub(super) async fn dial(
        &self,
        resource: &PeeringResource,
        peering: Option<&Peering>,
        attempts: &mut Attempts,
    ) -> Result<Condition> {
        let name = &resource.header.name;
        let wanted = resource.secret.clone()?;
        let secret = self.read_secret(&wanted.name).await?;
        let Some(bytes) = secret.and_then(|secret| secret.data?.remove(&wanted.key)) else {
            // A used token is of no further use, so its Secret may be deleted.
            let cause = format_args!(
                "waiting for the Secret {}, with a token under the key {}",
                wanted.name, wanted.key
            );
            return peering
                .map(condition_of)
                .ok_or_else(|| Error::new(ErrorKind::NotFound, cause));
        };
        let token = Token::from_bytes(&bytes.0)?;
        let digest =
            aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, token.expose().as_bytes());
        let digest = URL_SAFE_NO_PAD.encode(digest);
        if let Some(peering) =
            peering.filter(|peering| peering.meta.get(TOKEN_DIGEST) == Some(&digest))
        {
            return Ok(condition_of(peering));
        }
        if let Some(attempt) = attempts
            .get(name)
            .filter(|it| it.digest == digest && Instant::now() < it.retry_at)
        {
            return Err(attempt.error.clone());
        }
        let mut request = EstablishRequest::new(name.parse()?, token);
        request.meta = self.peering_meta();
        request.meta.insert(TOKEN_DIGEST.into(), digest.clone());
        if let Err(error) = self.remote.peerings().establish_with(request).await {
            let delay = if error.kind() == ErrorKind::Denied {
                REFUSED_RETRY_DELAY
            } else {
                RETRY_DELAY
            };
            let attempt = FailedAttempt {
                digest,
                error: error.clone(),
                retry_at: Instant::now() + delay,
            };
            attempts.insert(name.clone(), attempt);
            return Err(error);
        }
        Ok(Condition::not_synced("NotConnected", ""))
    }
}
