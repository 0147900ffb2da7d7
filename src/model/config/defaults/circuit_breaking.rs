//! The `Limits` and `PassiveHealthCheck` blocks, with which a caller protects itself and one of its
//! upstreams. Both appear in a `service-defaults` entry and in a sidecar's registration.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};

use crate::{
    model::{
        config::{Opaque, is_set},
        document::{Document, UnknownKeys},
        duration::Period,
        is_default,
    },
    runtime::error::{Result, ResultExt, ensure, error},
};

/// A `Limits` block. Everywhere, 0 means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct UpstreamLimits {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) max_connections: u32,
    /// The most calls that may be waiting for a connection.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) max_pending_requests: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) max_concurrent_requests: u32,
}

/// A `PassiveHealthCheck` block, which tunes outlier detection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct PassiveHealthCheck {
    /// The period to whose next multiple the length of an ejection is rounded up, or 0 if unset.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) interval: Period,
    /// The number of failures that ejects an endpoint, or 0 if unset.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) max_failures: u32,
    /// The chance, in percent, that an outlier is really ejected.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) enforcing_consecutive_5xx: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) max_ejection_percent: Option<u32>,
    /// The length of an endpoint's first ejection, or 0 if unset.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) base_ejection_time: Period,
}

/// A block that [`Tolerated`] can hold.
pub(crate) trait Block: Copy + Default + PartialEq + Serialize + DeserializeOwned {
    fn validate(&self) -> Result<()> {
        Ok(())
    }
}

/// A block that is kept even if it is invalid. A store or a Consul agent may already hold such a
/// block, and it must not make the rest of its entry unreadable.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tolerated<T> {
    /// The fields that take effect, or `None` if the block has none. An invalid block keeps them only
    /// if its sole fault is an unknown key.
    usable: Option<T>,
    /// The block as it was written, if `usable` does not show that: it is invalid, or has only zeros.
    verbatim: Option<Opaque>,
}

impl Block for UpstreamLimits {}

impl Block for PassiveHealthCheck {
    fn validate(&self) -> Result<()> {
        for (field, percent) in [
            ("EnforcingConsecutive5xx", self.enforcing_consecutive_5xx),
            ("MaxEjectionPercent", self.max_ejection_percent),
        ] {
            ensure!(
                percent.is_none_or(|percent| percent <= 100),
                Invalid.at(field),
                "must be a percentage from 0 to 100"
            );
        }
        self.interval.check_timeout().at("Interval")?;
        self.base_ejection_time
            .check_timeout()
            .at("BaseEjectionTime")
    }
}

impl<T: Block> Tolerated<T> {
    pub(crate) fn new(written: Opaque) -> Self {
        let has_fields = match &written {
            Opaque::Object(fields) => fields.values().any(|value| !value.is_null()),
            other => is_set(other),
        };
        if !has_fields {
            return Self::default();
        }
        let strict = read::<T>(&written, UnknownKeys::Refuse);
        let lenient = || {
            read(&written, UnknownKeys::Ignore)
                .ok()
                .filter(|block| !is_default(block))
        };
        Self {
            usable: strict.as_ref().ok().copied().or_else(lenient),
            verbatim: strict
                .ok()
                .is_none_or(|block| is_default(&block))
                .then_some(written),
        }
    }

    /// Returns the fields that take effect, or `None` if there is no such block.
    pub(crate) fn get(&self) -> Option<T> {
        self.usable
    }

    /// Fails if the block is invalid.
    pub(crate) fn check(&self) -> Result<()> {
        match &self.verbatim {
            Some(written) => read::<T>(written, UnknownKeys::Refuse).map(drop),
            None => Ok(()),
        }
    }
}

fn read<T: Block>(written: &Opaque, unknown_keys: UnknownKeys) -> Result<T> {
    let document = Document::deserialize(written).map_err(|cause| error!(Invalid, "{cause}"))?;
    let block: T = document.read(unknown_keys)?;
    block.validate().map(|()| block)
}

impl<'de, T: Block> Deserialize<'de> for Tolerated<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Opaque::deserialize(deserializer).map(Self::new)
    }
}

impl<T: Block> Serialize for Tolerated<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.verbatim {
            Some(written) => written.serialize(serializer),
            None => self.usable.serialize(serializer),
        }
    }
}
