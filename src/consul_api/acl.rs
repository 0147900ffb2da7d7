//! Policies, roles and tokens, as the HTTP API writes them.

use std::{fmt::Debug, time::SystemTime};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    model::{Partition, Period, is_default},
    runtime::{
        clock,
        error::{Result, ensure},
        secret::Secret,
    },
};

/// Stands for a secret that the reader may not have.
pub(crate) const HIDDEN: &str = "<hidden>";
/// Tells a record that is not there from a token that is not, which have the same status.
pub(crate) const NO_SUCH: &str = "there is no";

/// A [`Policy`], a [`Role`] or a [`Token`].
pub trait Record:
    Sealed + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static
{
}

#[allow(unnameable_types, reason = "so that no other type can be a record")]
pub trait Sealed {
    /// The names of the routes to one and to all. Not part of the API.
    #[doc(hidden)]
    const NOUN: (&str, &str);

    #[doc(hidden)]
    fn id(&self) -> &str;

    /// Refuses what the server would take for something else.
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
    /// Empty until it has been written.
    #[serde(rename = "ID")]
    pub id: String,
    /// Letters, digits, `-` and `_`.
    pub name: String,
    /// For people.
    pub description: String,
    /// HCL or JSON, kept as it was written.
    pub rules: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) datacenters: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) partition: Partition,
}

/// A named set of policies and service identities.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Role {
    /// Empty until it has been written.
    #[serde(rename = "ID")]
    pub id: String,
    /// Letters, digits, `-` and `_`.
    pub name: String,
    /// For people.
    pub description: String,
    /// The policies whose rules it has.
    #[serde(skip_serializing_if = "is_default")]
    pub policies: Vec<Link>,
    /// The services that it may run as.
    #[serde(skip_serializing_if = "is_default")]
    pub service_identities: Vec<ServiceIdentity>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) partition: Partition,
}

/// A secret, and what its bearer may do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Token {
    /// Names the token, and grants nothing. Empty until it has been written.
    #[serde(rename = "AccessorID")]
    pub accessor_id: String,
    #[serde(rename = "SecretID", skip_serializing_if = "Option::is_none")]
    pub(crate) secret: Option<Secret>,
    /// For people.
    pub description: String,
    /// The policies whose rules it has.
    #[serde(skip_serializing_if = "is_default")]
    pub policies: Vec<Link>,
    /// The roles whose rules it has.
    #[serde(skip_serializing_if = "is_default")]
    pub roles: Vec<Link>,
    /// The services that it may run as.
    #[serde(skip_serializing_if = "is_default")]
    pub service_identities: Vec<ServiceIdentity>,
    /// How long a new token is to last.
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

/// A policy or a role, by its ID or else its name. The server gives both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Link {
    /// Its ID.
    #[serde(rename = "ID")]
    pub id: String,
    /// Its name.
    pub name: String,
}

/// Write on a service and its sidecar, and read on all services and nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct ServiceIdentity {
    /// The service.
    pub service_name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) datacenters: Vec<String>,
}

impl Token {
    /// What to show the server. `None` in a listing, and for a reader without `acl = "write"`.
    pub fn secret(&self) -> Option<&str> {
        self.secret
            .as_ref()
            .map(Secret::expose)
            .filter(|secret| *secret != HIDDEN)
    }

    /// When it stops working, if ever.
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

macro_rules! records {
    ($($record:ident.$id:ident: $noun:expr $(, $check:path)?;)+) => {$(
        impl Record for $record {}

        impl Sealed for $record {
            const NOUN: (&str, &str) = $noun;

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
}

/// In the API, zero means for ever.
fn check_lifetime(token: &Token) -> Result<()> {
    ensure!(
        token.expires_in != Some(Period::default()),
        Invalid.at("expires_in"),
        "must be above 0"
    );
    Ok(())
}
