//! What the builders of all kinds share: their key and metadata, and their conversions to and from
//! [`ConfigEntry`].

use super::fields::Fields;
use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Partition, config::change::ConfigChange,
        instance::check_meta, target::Target,
    },
    runtime::error::{Error, Result, ResultExt, ensure, error},
};

/// One or more config entries, as [`ConfigHandle::write`](crate::ConfigHandle::write) takes them.
///
/// The trait is implemented for [`ConfigEntry`] and for each builder, and for tuples, arrays and
/// vectors of those. You can implement it for a type of your own that stands for several entries.
pub trait IntoEntries {
    /// Validates each entry by itself, and returns the entries.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid`, `TooLarge`, `Unsupported` or `Conflict` if a builder's `build` does.
    fn into_entries(self) -> Result<Vec<ConfigEntry>>;
}

/// A type that builds one kind of config entry, and reads the fields of an existing entry of that
/// kind. This trait is sealed.
pub trait TypedEntry:
    sealed::Sealed + Clone + IntoEntries + for<'a> TryFrom<&'a ConfigEntry, Error = Error>
{
    /// The kind of entry that the type describes.
    const KIND: ConfigKind;
}

pub(super) mod sealed {
    use super::{ConfigEntry, ConfigKey, Partition, Result};

    #[allow(unnameable_types, reason = "this trait seals `TypedEntry`")]
    pub trait Sealed {
        /// Returns the entry's key, even if the rest of the entry is not valid yet. `partition` is
        /// used if the entry names no partition.
        fn key(&self, partition: &Partition) -> Result<ConfigKey>;

        /// Tells the builder that the entry is in `partition`, if it names no partition.
        #[must_use]
        fn located_in(self, partition: &Partition) -> Self;

        /// Returns whether the entry has lost the content without which it cannot be stored, so
        /// that an update must delete it.
        fn is_emptied(&self) -> bool;

        /// Calls the type's `build`.
        fn into_entry(self) -> Result<ConfigEntry>;
    }
}

impl IntoEntries for ConfigEntry {
    fn into_entries(self) -> Result<Vec<ConfigEntry>> {
        Ok(vec![self])
    }
}

impl<T: IntoEntries> IntoEntries for Vec<T> {
    fn into_entries(self) -> Result<Vec<ConfigEntry>> {
        let mut entries = Vec::new();
        for item in self {
            entries.extend(item.into_entries()?);
        }
        Ok(entries)
    }
}

impl<T: IntoEntries, const N: usize> IntoEntries for [T; N] {
    fn into_entries(self) -> Result<Vec<ConfigEntry>> {
        Vec::from(self).into_entries()
    }
}

/// Implements [`IntoEntries`] for the tuple of the given types, and for each shorter tuple.
macro_rules! impl_for_tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: IntoEntries, $($rest: IntoEntries),*> IntoEntries for ($first, $($rest,)*) {
            #[allow(non_snake_case, reason = "each item is named after its type")]
            fn into_entries(self) -> Result<Vec<ConfigEntry>> {
                let ($first, $($rest,)*) = self;
                [$first.into_entries()?, $($rest.into_entries()?),*].into_entries()
            }
        }

        impl_for_tuples!($($rest)*);
    };
}

impl_for_tuples!(A B C D E F G H I J K L);

impl ConfigChange {
    /// Returns one change for each of `entries`, which creates or replaces it. Pass the changes to
    /// [`plan`](crate::ConfigHandle::plan) or [`apply`](crate::ConfigHandle::apply).
    ///
    /// # Errors
    ///
    /// Fails with `Invalid`, `TooLarge`, `Unsupported` or `Conflict` if a builder's `build` does.
    pub fn put_all(entries: impl IntoEntries) -> Result<Vec<Self>> {
        Ok(entries.into_entries()?.into_iter().map(Self::put).collect())
    }
}

/// Returns the fields of an empty entry of `kind` that is named after `service`.
pub(super) fn for_service(kind: ConfigKind, service: &Target) -> Fields {
    let fields = Fields::new().with("Kind", kind).with_service(service);
    if service.peer_name().is_some() {
        let error = error!(Invalid, "a peer's service is configured in that peer");
        return fields.refuse(error.at("Peer"));
    }
    fields
}

/// Returns the fields of an empty entry of `kind` that is named `name`.
pub(super) fn named(kind: ConfigKind, name: &str) -> Fields {
    Fields::new().with("Kind", kind).with_text("Name", name)
}

pub(super) fn key(fields: &Fields, kind: ConfigKind, partition: &Partition) -> Result<ConfigKey> {
    let partition = match fields.text("Partition") {
        Some(partition) => partition.parse().at("Partition")?,
        None => partition.clone(),
    };
    if kind == ConfigKind::ExportedServices {
        return ConfigKey::exports(&partition);
    }
    let key = ConfigKey::new(kind, fields.text("Name").unwrap_or_default())?;
    let key = key.in_namespace(fields.text("Namespace").unwrap_or("default"))?;
    Ok(key.in_partition(&partition))
}

/// Validates an entry. The error says which entry is at fault, because a write may have several.
pub(super) fn build(fields: Fields, kind: ConfigKind) -> Result<ConfigEntry> {
    match key(&fields, kind, &Partition::default()) {
        Ok(key) => fields.into_entry().context(key),
        Err(_) => fields.into_entry().context(kind),
    }
}

pub(super) fn without_meta(fields: Fields, key: &str) -> Fields {
    let check = |key: &str| check_meta(&[(key.into(), String::new())].into());
    fields.without_checked_key("Meta", key, check)
}

/// Returns the fields of `entry`. Fails if the entry is not of `kind`, or is not supported.
pub(super) fn view(entry: &ConfigEntry, kind: ConfigKind) -> Result<Fields> {
    let key = entry.key();
    ensure!(
        key.kind() == kind,
        Invalid.at("Kind"),
        "expected {kind}, found {key}"
    );
    Ok(Fields::from_entry(&entry.clone().require_supported()?))
}

/// Implements the methods and traits that every kind has, for the type that describes `$kind`.
macro_rules! typed_entry {
    ($type:ident, $kind:ident) => {
        const _: () = {
            use std::collections::BTreeMap;

            use $crate::{
                model::{
                    ConfigEntry, ConfigKey, ConfigKind, Partition,
                    policy::entry::{self, IntoEntries, TypedEntry, sealed::Sealed},
                },
                runtime::error::{Error, Result},
            };

            impl $type {
                /// Validates the entry by the same rules as a file.
                ///
                /// # Errors
                ///
                /// The error's [`field`](crate::Error::field) names the field at fault.
                ///
                /// - `Invalid` if a name or a value is malformed, or if two fields contradict each
                ///   other.
                /// - `TooLarge` if a value exceeds a limit.
                /// - `Unsupported` if a header value contains one of Envoy's variables.
                /// - `Conflict` if `ServiceIntentions::allow` would have replaced permissions.
                pub fn build(self) -> Result<ConfigEntry> {
                    entry::build(self.0, Self::KIND)
                }

                /// Sets one key of the entry's metadata, which has no effect on the mesh.
                #[must_use]
                pub fn meta(self, key: &str, value: &str) -> Self {
                    Self(self.0.with_key("Meta", key, value))
                }

                /// Removes one key of the entry's metadata. If `key` is malformed, the entry fails
                /// to build with `Invalid`.
                #[must_use]
                pub fn remove_meta(self, key: &str) -> Self {
                    Self(entry::without_meta(self.0, key))
                }

                /// Returns the entry's metadata.
                pub fn get_meta(&self) -> BTreeMap<&str, &str> {
                    self.0.get("Meta").unwrap_or_default()
                }

                /// Returns the entry's name.
                pub fn get_name(&self) -> &str {
                    self.0.text("Name").unwrap_or_default()
                }

                /// Returns the entry's namespace.
                pub fn get_namespace(&self) -> &str {
                    self.0.text("Namespace").unwrap_or("default")
                }

                /// Returns the entry's partition. `None` means that the entry will go into the
                /// partition of the mesh that writes it.
                pub fn get_partition(&self) -> Option<&str> {
                    self.0.text("Partition")
                }
            }

            impl TypedEntry for $type {
                const KIND: ConfigKind = ConfigKind::$kind;
            }

            impl Sealed for $type {
                fn key(&self, partition: &Partition) -> Result<ConfigKey> {
                    self.0.check_refused()?;
                    entry::key(&self.0, Self::KIND, partition)
                }

                fn located_in(self, partition: &Partition) -> Self {
                    // Only intentions need the partition, to recognise a source that names it.
                    match (Self::KIND, self.get_partition()) {
                        (ConfigKind::ServiceIntentions, None) => {
                            Self(self.0.with("Partition", partition))
                        }
                        _ => self,
                    }
                }

                fn is_emptied(&self) -> bool {
                    Self::KIND == ConfigKind::ServiceIntentions
                        && self.0.list("Sources").next().is_none()
                }

                fn into_entry(self) -> Result<ConfigEntry> {
                    self.build()
                }
            }

            impl IntoEntries for $type {
                fn into_entries(self) -> Result<Vec<ConfigEntry>> {
                    Ok(vec![self.build()?])
                }
            }

            /// Fails with `Invalid` if the entry is of another kind, and with `Unsupported` if
            /// the entry was read from a Consul server and meshpact does not support it.
            impl TryFrom<&ConfigEntry> for $type {
                type Error = Error;

                fn try_from(entry: &ConfigEntry) -> Result<Self> {
                    entry::view(entry, Self::KIND).map(Self)
                }
            }
        };
    };
}

pub(super) use typed_entry;

/// Implements `Default` for builders whose `new` takes no arguments.
macro_rules! default_is_new {
    ($($type:ident),+) => {$(
        impl Default for $type {
            fn default() -> Self {
                Self::new()
            }
        }
    )+};
}

pub(super) use default_is_new;
