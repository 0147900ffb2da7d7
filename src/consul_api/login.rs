//! Auth methods, binding rules and the login request, in the JSON form that the HTTP API uses.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use crate::{
    model::{Partition, Period, is_default},
    runtime::secret::Secret,
};

/// An outside authority whose JWTs can be exchanged for ACL tokens.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct AuthMethod {
    /// The name, which may contain letters, digits, `-` and `_`.
    pub name: String,
    /// `jwt` or `kubernetes`.
    #[serde(rename = "Type")]
    pub kind: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) display_name: String,
    /// A human-readable description.
    pub description: String,
    /// How long a token from a login lasts. On a meshpact server, the default and the maximum are
    /// 24 hours. Consul's default is a token that never expires.
    #[serde(rename = "MaxTokenTTL", skip_serializing_if = "is_default")]
    pub max_token_ttl: Option<Period>,
    /// Has no effect, because a token is valid only in the cluster that made it.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) token_locality: String,
    /// The settings of the method's type, such as `JWKSURL`. A listing leaves them out.
    #[serde(skip_serializing_if = "is_default")]
    pub config: serde_json::Value,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) partition: Partition,
}

/// Says which permissions a login through one [`AuthMethod`] gets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct BindingRule {
    /// The ID, which the server assigns. It is empty until the rule has been written.
    #[serde(rename = "ID")]
    pub id: String,
    /// A human-readable description.
    pub description: String,
    /// The name of the auth method.
    pub auth_method: String,
    /// A filter over the JWT's claims, such as `serviceaccount.namespace == shop`. If it is empty,
    /// the rule applies to every login.
    pub selector: String,
    /// What the rule grants: a `service` identity, a `node` identity or a `role`.
    pub bind_type: String,
    /// The name of the service, node or role. It can hold claims, as in `${serviceaccount.name}`.
    pub bind_name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) partition: Partition,
}

/// The body of `POST /v1/acl/login`.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct LoginRequest {
    pub(crate) auth_method: String,
    pub(crate) bearer_token: Secret,
    /// Labels for the token's description.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) meta: BTreeMap<String, String>,
}

/// Leaves out `config`, which can hold a credential.
impl fmt::Debug for AuthMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AuthMethod")
            .field("name", &self.name)
            .field("kind", &self.kind)
            .finish_non_exhaustive()
    }
}
