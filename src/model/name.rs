//! Validated name types.
//!
//! A name is validated once, when it is created. No name can contain `/` or `*`, so a crafted name
//! cannot collide with another name's key. Names are stored as `SmolStr`: most are short enough to
//! be stored inline, so a lookup does not follow a pointer.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use smol_str::{SmolStr, StrExt};

use crate::runtime::error::{Error, Quoted, Result, ensure, error};

/// The suffix that Consul appends to a service's name to form the name of its sidecar proxy.
pub(crate) const SIDECAR_SUFFIX: &str = "-sidecar-proxy";

/// Defines a name type. `$description` is what error messages call the type, `$check` validates a
/// name, and `lowercase` says whether a name is converted to lower case first.
macro_rules! name {
    (
        $(#[$doc:meta])*
        $visibility:vis $name:ident,
        $description:literal,
        $check:expr,
        lowercase = $lowercase:literal
    ) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        $visibility struct $name(SmolStr);

        impl $name {
            /// Returns the name as a string slice.
            #[allow(dead_code, reason = "not every kind of name needs it")]
            $visibility fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let name = if $lowercase {
                    text.to_ascii_lowercase_smolstr()
                } else {
                    text.into()
                };
                match $check(&name) {
                    Ok(()) => Ok(Self(name)),
                    Err(rule) => Err(error!(
                        Invalid,
                        "{} is not a valid {}: {rule}",
                        Quoted(text),
                        $description
                    )),
                }
            }
        }

        impl PartialEq<str> for $name {
            fn eq(&self, other: &str) -> bool {
                *self.0 == *other
            }
        }

        impl PartialEq<&str> for $name {
            fn eq(&self, other: &&str) -> bool {
                *self.0 == **other
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.0, f)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(&self.0)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                from_text(deserializer)
            }
        }
    };
}

/// Implements `Default` for a name type for which Consul treats `""` and `default` as the same
/// name.
macro_rules! impl_default_name {
    ($name:ident) => {
        impl Default for $name {
            fn default() -> Self {
                const { Self(SmolStr::new_inline("default")) }
            }
        }

        impl $name {
            pub(crate) fn is_default(&self) -> bool {
                *self == "default"
            }

            /// Parses `text`, treating an empty string as `default`.
            pub(crate) fn or_default(text: &str) -> Result<Self> {
                if text.is_empty() || text == "default" {
                    Ok(Self::default())
                } else {
                    text.parse()
                }
            }
        }
    };
}

name! {
    /// A service's name: 1 to 255 bytes of text without `/`, `*` or control characters.
    ///
    /// Any such name can be used for service discovery. The name of a service that uses mTLS also
    /// appears in certificates and TLS server names, so it must consist of dot-separated labels of
    /// letters, digits, `-` and `_`.
    pub ServiceName, "service name", check_service, lowercase = false
}
name! {
    /// A namespace: one DNS label, converted to lower case.
    pub Namespace, "namespace", check_label, lowercase = true
}
name! {
    /// An admin partition: one DNS label, converted to lower case.
    pub Partition, "partition", check_label, lowercase = true
}
name! {
    /// The name that this cluster gives to a peer cluster: 1 to 63 lower-case letters, digits and
    /// hyphens, with no hyphen at either end.
    pub PeerName, "peer name", check_lowercase_label, lowercase = false
}
name! {
    /// A cluster's own name: one DNS label, converted to lower case.
    pub Datacenter, "datacenter", check_label, lowercase = true
}
name! {
    /// The authority part of a cluster's SPIFFE IDs, usually `<uuid>.consul`.
    pub TrustDomain, "trust domain", check_labels, lowercase = true
}
name! {
    /// The name of a subset of a service's instances, as defined in a `service-resolver` entry.
    pub(crate) SubsetName, "subset name", check_lowercase_label, lowercase = false
}
name! {
    /// The name of a network in the `gateway-networks` entry.
    pub(crate) NetworkName, "network name", check_lowercase_label, lowercase = false
}
impl_default_name!(Namespace);
impl_default_name!(Partition);

impl ServiceName {
    /// Refuses a name that a service that uses mTLS cannot have. Such a service's name must be
    /// valid in both a SPIFFE ID and a TLS server name.
    pub(crate) fn check_mesh_name(&self) -> Result<()> {
        check_labels(&self.0).map_err(|rule| {
            error!(
                Invalid,
                "{} cannot be a mesh service's name: {rule}",
                Quoted(&self.0)
            )
        })
    }

    /// Creates a placeholder name, such as `(unknown)`, for services that cannot be identified
    /// individually. The text is not validated.
    pub(crate) fn placeholder(text: &'static str) -> Self {
        Self(text.into())
    }

    /// Returns the name in lower case. Catalogs and TLS server names compare service names in this
    /// form.
    pub(crate) fn lowercased(&self) -> Self {
        if self.0.bytes().any(|byte| byte.is_ascii_uppercase()) {
            Self(self.0.to_ascii_lowercase_smolstr())
        } else {
            self.clone()
        }
    }

    /// Returns the name of this service's sidecar proxy.
    pub(crate) fn sidecar(&self) -> Self {
        Self(format!("{self}{SIDECAR_SUFFIX}").into())
    }

    /// Returns the name of the proxied service if this is a sidecar's name: `web` for
    /// `web-sidecar-proxy`.
    pub(crate) fn strip_sidecar_suffix(&self) -> Option<Self> {
        self.0.strip_suffix(SIDECAR_SUFFIX)?.parse().ok()
    }
}

impl Datacenter {
    /// Returns the placeholder for a datacenter that is not known. No real datacenter has its name.
    pub(crate) fn unknown() -> Self {
        const { Self(SmolStr::new_inline("(unknown)")) }
    }
}

impl TrustDomain {
    /// Generates a trust domain of the form `<uuid>.consul`.
    pub(crate) fn random() -> Self {
        Self(format!("{}.consul", uuid::Uuid::new_v4()).into())
    }
}

/// Either an exact name or the wildcard `*`, which matches every name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Pattern<T> {
    Any,
    Exact(T),
}

impl<T> Pattern<T> {
    pub(crate) fn exact(&self) -> Option<&T> {
        match self {
            Self::Any => None,
            Self::Exact(name) => Some(name),
        }
    }

    pub(crate) fn is_any(&self) -> bool {
        self.exact().is_none()
    }
}

impl<T: Default> Default for Pattern<T> {
    fn default() -> Self {
        Self::Exact(T::default())
    }
}

impl<T: FromStr<Err = Error>> FromStr for Pattern<T> {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text == "*" {
            Ok(Self::Any)
        } else {
            text.parse().map(Self::Exact)
        }
    }
}

impl<T: fmt::Display> fmt::Display for Pattern<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.exact()
            .map_or(&"*" as &dyn fmt::Display, |name| name)
            .fmt(f)
    }
}

impl<T: fmt::Display> Serialize for Pattern<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, T: FromStr<Err = Error>> Deserialize<'de> for Pattern<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}

/// Refuses an exact service name in a wildcard namespace (`*/name`). If the namespace is `*`, the
/// name must be `*` too.
pub(crate) fn check_wildcards(
    namespace: &Pattern<Namespace>,
    name: &Pattern<ServiceName>,
) -> Result<()> {
    ensure!(
        !namespace.is_any() || name.is_any(),
        Invalid.at("Name"),
        "must be * when Namespace is *"
    );
    Ok(())
}

/// Deserializes a string and parses it with `T`'s `FromStr` implementation.
pub(crate) fn from_text<'de, D: Deserializer<'de>, T: FromStr<Err = Error>>(
    deserializer: D,
) -> Result<T, D::Error> {
    String::deserialize(deserializer)?
        .parse()
        .map_err(de::Error::custom)
}

/// Returns whether `text` is a hyphenated UUID, which is the only form that Consul accepts.
pub(crate) fn is_uuid(text: &str) -> bool {
    text.len() == uuid::fmt::Hyphenated::LENGTH && uuid::Uuid::try_parse(text).is_ok()
}

/// The result of validating a name. The error describes the rule that the name breaks.
type NameCheck = std::result::Result<(), &'static str>;

fn require(condition: bool, rule: &'static str) -> NameCheck {
    if condition { Ok(()) } else { Err(rule) }
}

fn check_service(name: &str) -> NameCheck {
    require(
        (1..=255).contains(&name.len()),
        "it must be 1 to 255 bytes long",
    )?;
    require(!name.contains(['/', '*']), "it may not contain / or *")?;
    require(
        !name.contains(char::is_control),
        "it may not contain control characters",
    )?;
    require(name.trim() == name, "it may not start or end with a space")?;
    require(name != "." && name != "..", "it may not be . or ..")
}

/// Validates one DNS label. Underscores are allowed.
fn check_label(label: &str) -> NameCheck {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
    require(
        (1..=63).contains(&label.len()),
        "a label must be 1 to 63 characters long",
    )?;
    require(
        label.bytes().all(allowed),
        "a label may hold only letters, digits, - and _",
    )?;
    require(
        !label.starts_with('-') && !label.ends_with('-'),
        "a label may not start or end with -",
    )
}

/// Validates a DNS name that consists of dot-separated labels.
pub(crate) fn check_labels(name: &str) -> NameCheck {
    require(name.len() <= 253, "it must be at most 253 characters long")?;
    name.split('.').try_for_each(check_label)
}

/// Validates one DNS label that may contain neither upper-case letters nor underscores.
fn check_lowercase_label(name: &str) -> NameCheck {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    require(
        name.bytes().all(allowed),
        "it may hold only lower-case letters, digits and -",
    )?;
    check_label(name)
}
