//! ACL policies, roles and tokens, in the JSON form that the HTTP API uses.

use std::{fmt::Debug, time::SystemTime};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::login::BindingRule;
use crate::{
    model::{Partition, Period, is_default},
    runtime::{
        clock,
        error::{Result, ensure},
        secret::Secret,
    },
};

/// The text that replaces a token's secret in a response to a client that may not read the secret.
pub(crate) const HIDDEN_SECRET: &str = "<hidden>";
/// The text that appears in the server's error message when the requested record does not exist.
/// The client needs this text because the status, 403, is the same as when the client's own token
/// is unknown.
pub(crate) const RECORD_NOT_FOUND_TEXT: &str = "there is no";

/// A [`Policy`], a [`Role`], a [`Token`] or a [`BindingRule`].
pub trait Record:
    Sealed + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

#[allow(unnameable_types, reason = "so that no other type can be a record")]
pub trait Sealed {
    /// The singular and the plural path segment under `/v1/acl/`, such as `policy` and `policies`.
    /// Not part of the public API.
    #[doc(hidden)]
    const PATH_SEGMENTS: (&str, &str);

    #[doc(hidden)]
    fn id(&self) -> &str;

    /// Rejects values that the server would interpret differently from what the caller meant.
    #[doc(hidden)]
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// A named set of rules.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Policy {
    /// The ID, which the server assigns. It is empty until the policy has been written.
    #[serde(rename = "ID")]
    pub id: String,
    /// The name, which may contain letters, digits, `-` and `_`.
    pub name: String,
    /// A human-readable description.
    pub description: String,
    /// The rules in HCL or JSON, stored exactly as they were written.
    pub rules: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) datacenters: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) partition: Partition,
}

/// A named set of policies, service identities and node identities.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Role {
    /// The ID, which the server assigns. It is empty until the role has been written.
    #[serde(rename = "ID")]
    pub id: String,
    /// The name, which may contain letters, digits, `-` and `_`.
    pub name: String,
    /// A human-readable description.
    pub description: String,
    /// The policies that the role grants.
    #[serde(skip_serializing_if = "is_default")]
    pub policies: Vec<Link>,
    /// The services that a bearer of the role may run as.
    #[serde(skip_serializing_if = "is_default")]
    pub service_identities: Vec<ServiceIdentity>,
    /// The nodes whose agent a bearer of the role may run.
    #[serde(skip_serializing_if = "is_default")]
    pub node_identities: Vec<NodeIdentity>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) partition: Partition,
}

/// An ACL token: a secret, and the permissions of whoever presents it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Token {
    /// The public ID of the token, which grants no access. It is empty until the token has been
    /// written.
    #[serde(rename = "AccessorID")]
    pub accessor_id: String,
    #[serde(rename = "SecretID", skip_serializing_if = "Option::is_none")]
    pub(crate) secret: Option<Secret>,
    /// A human-readable description.
    pub description: String,
    /// The policies that the token grants.
    #[serde(skip_serializing_if = "is_default")]
    pub policies: Vec<Link>,
    /// The roles that the token grants.
    #[serde(skip_serializing_if = "is_default")]
    pub roles: Vec<Link>,
    /// The services that the token's bearer may run as.
    #[serde(skip_serializing_if = "is_default")]
    pub service_identities: Vec<ServiceIdentity>,
    /// The nodes whose agent the token's bearer may run.
    #[serde(skip_serializing_if = "is_default")]
    pub node_identities: Vec<NodeIdentity>,
    /// The auth method through which the token was made by a login, or else empty.
    #[serde(skip_serializing_if = "is_default")]
    pub auth_method: String,
    /// The lifetime of a token that is being created. `None` means that it never expires.
    #[serde(rename = "ExpirationTTL", skip_serializing_if = "is_default")]
    pub expires_in: Option<Period>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) expiration_time: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) create_time: String,
    pub(crate) local: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) partition: Partition,
}

/// A reference to a policy or role, by ID or, if the ID is empty, by name. The server's responses
/// include both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Link {
    /// The ID of the policy or role.
    #[serde(rename = "ID")]
    pub id: String,
    /// The name of the policy or role.
    pub name: String,
}

/// A ready-made set of permissions for running as one service. It grants write access to the
/// service and its sidecar, and read access to all services and nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct ServiceIdentity {
    /// The name of the service. On a meshpact server, this can also be `NAMESPACE/NAME`.
    pub service_name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) datacenters: Vec<String>,
}

/// A ready-made set of permissions for running the agent of one node. It grants write access to
/// the node, and read access to all services and nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct NodeIdentity {
    /// The name of the node.
    pub node_name: String,
    /// The only cluster in which the identity grants anything.
    pub datacenter: String,
}

impl NodeIdentity {
    /// Creates the identity of the node `node_name` in the cluster `datacenter`.
    pub fn new(node_name: &str, datacenter: &str) -> Self {
        Self {
            node_name: node_name.into(),
            datacenter: datacenter.into(),
        }
    }
}

impl Token {
    /// Returns the secret that a client presents to the server. Returns `None` if the token came
    /// from a listing, or was read without `acl = "write"`.
    pub fn secret(&self) -> Option<&str> {
        self.secret
            .as_ref()
            .map(Secret::expose)
            .filter(|secret| *secret != HIDDEN_SECRET)
    }

    /// Returns when the token expires, or `None` if it never does.
    pub fn expires_at(&self) -> Option<SystemTime> {
        clock::from_rfc3339(&self.expiration_time)
    }
}

impl From<&str> for Link {
    fn from(name: &str) -> Self {
        Self {
            name: name.into(),
            ..Self::default()
        }
    }
}

impl From<&str> for ServiceIdentity {
    fn from(service: &str) -> Self {
        Self {
            service_name: service.into(),
            ..Self::default()
        }
    }
}

/// Implements [`Record`] for each `Type.id_field: (singular, plural)`. The pair gives the type's
/// path segments, and may be followed by a validation function.
macro_rules! records {
    ($($record:ident.$id:ident: $noun:expr $(, $check:path)?;)+) => {$(
        impl Record for $record {}

        impl Sealed for $record {
            const PATH_SEGMENTS: (&str, &str) = $noun;

            fn id(&self) -> &str {
                &self.$id
            }

            $(fn check(&self) -> Result<()> {
                $check(self)
            })?
        }
    )+};
}

records! {
    Policy.id: ("policy", "policies");
    Role.id: ("role", "roles");
    Token.accessor_id: ("token", "tokens"), check_lifetime;
    BindingRule.id: ("binding-rule", "binding-rules");
}

/// Rejects a lifetime of zero, which the API would take to mean that the token never expires.
fn check_lifetime(token: &Token) -> Result<()> {
    ensure!(
        token.expires_in != Some(Period::default()),
        Invalid.at("expires_in"),
        "must be above 0"
    );
    Ok(())
}
