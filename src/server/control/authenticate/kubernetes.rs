//! The auth method of the type `kubernetes`, which has an API server review the token of a service
//! account. The API server checks the signature, the issuer, the audience and the expiry, and also
//! that the token's pod and service account still exist.

use bytes::Bytes;
use http::{
    HeaderValue, Request, Uri,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use serde::Deserialize;
use serde_json::json;

use super::{
    ClaimNames, Claims,
    https::{HttpsClient, parse_response, parse_url},
    refusal,
    unverified::UnverifiedJwt,
};
use crate::runtime::{
    error::{Result, ResultExt, ensure, error},
    secret::Secret,
};

const GROUP: &str = "serviceaccount";
const CLAIMS: [&str; 3] = ["namespace", "name", "uid"];

/// The method's `Config`. All names but `BoundAudiences` are Consul's.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(super) struct Config {
    host: String,
    #[serde(rename = "CACert")]
    ca: String,
    /// The token of a service account that may create token reviews.
    #[serde(rename = "ServiceAccountJWT")]
    reviewer: Secret,
    bound_audiences: Vec<String>,
}

pub(crate) struct TokenReviewer {
    client: HttpsClient,
    url: Uri,
    authorization: HeaderValue,
    /// If this is empty, a token must be for the API server's own audience.
    audiences: Vec<String>,
}

#[derive(Deserialize)]
struct Review {
    status: ReviewStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ReviewStatus {
    authenticated: bool,
    user: User,
    audiences: Vec<String>,
    error: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct User {
    username: String,
    uid: String,
}

impl TokenReviewer {
    pub(super) fn new(config: Config) -> Result<Self> {
        let host = config.host.trim_end_matches('/');
        let reviewer = config.reviewer.expose().trim();
        ensure!(
            !reviewer.is_empty(),
            Invalid.at("ServiceAccountJWT"),
            "is required"
        );
        let mut authorization = HeaderValue::try_from(format!("Bearer {reviewer}"))
            .map_err(|_| error!(Invalid, "must be one line").at("ServiceAccountJWT"))?;
        authorization.set_sensitive(true);
        Ok(Self {
            url: parse_url(&format!(
                "{host}/apis/authentication.k8s.io/v1/tokenreviews"
            ))
            .at("Host")?,
            client: HttpsClient::new(&config.ca).at("CACert")?,
            authorization,
            audiences: config.bound_audiences,
        })
    }

    pub(super) fn claim_names() -> ClaimNames {
        ClaimNames {
            texts: CLAIMS.map(|name| format!("{GROUP}.{name}")).into(),
            lists: Vec::new(),
        }
    }

    pub(super) async fn review(&self, jwt: &UnverifiedJwt<'_>) -> Result<Claims> {
        let review = json!({
            "apiVersion": "authentication.k8s.io/v1",
            "kind": "TokenReview",
            "spec": {"token": jwt.text, "audiences": self.audiences},
        });
        let request = Request::post(&self.url)
            .header(AUTHORIZATION, &self.authorization)
            .header(CONTENT_TYPE, "application/json")
            .body(Bytes::from(review.to_string()).into())
            .map_err(|cause| error!(Internal, "{cause}"))?;
        let response = self.client.send(request).await?;
        let Review { status } = parse_response(&response, "a token review")?;
        if !status.authenticated {
            return Err(refusal(format_args!(
                "is refused by Kubernetes{}",
                cause_of(&status.error)
            )));
        }
        // An authenticator that does not know of audiences accepts the token, and lists none.
        let is_for_us = self
            .audiences
            .iter()
            .any(|it| status.audiences.contains(it));
        if !is_for_us && !self.audiences.is_empty() {
            return Err(refusal("is for another audience (BoundAudiences)"));
        }
        let ["system", "serviceaccount", namespace, name] =
            Vec::from_iter(status.user.username.split(':'))[..]
        else {
            return Err(refusal("does not belong to a service account"));
        };
        let mut claims = Claims::default();
        for (claim, value) in CLAIMS.into_iter().zip([namespace, name, &status.user.uid]) {
            claims.insert(GROUP, claim, value);
        }
        Ok(claims)
    }
}

/// Describes the error in a review. The API server's own text can quote the token's claims.
fn cause_of(error: &str) -> &'static str {
    let causes = [
        ("expired", ": it has expired"),
        ("audience", ": it is for another audience"),
        (
            "invalidated",
            ": its pod or its service account has been deleted",
        ),
        (
            "not found",
            ": its pod or its service account has been deleted",
        ),
    ];
    let known = causes.into_iter().find(|(word, _)| error.contains(word));
    known.map_or(
        ": its signature or its issuer is not valid",
        |(_, cause)| cause,
    )
}
