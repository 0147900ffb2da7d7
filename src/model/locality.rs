//! The region and zone in which a node or an instance runs.

use serde::{Deserialize, Serialize};

use crate::runtime::error::{Result, ensure};

/// The longest name of a region or a zone, which is also the limit of a metadata value.
const MAX_NAME_BYTES: usize = 512;

/// Where a node or an instance runs. A service with `PrioritizeByLocality` is called in the
/// caller's own zone first, then in its region, and then anywhere.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
#[non_exhaustive]
pub struct Locality {
    /// The region, such as `eu-west-1`.
    pub region: String,
    /// The zone within the region, such as `eu-west-1a`, or empty if it is not known.
    pub zone: String,
}

impl Locality {
    /// Creates the locality of `zone` in `region`.
    pub fn new(region: &str, zone: &str) -> Self {
        Self {
            region: region.into(),
            zone: zone.into(),
        }
    }

    /// Returns 0 if `other` is in this zone, 1 if it is elsewhere in this region, and otherwise 2.
    pub(crate) fn distance_to(&self, other: Option<&Self>) -> u8 {
        match other {
            Some(other) if other.region != self.region => 2,
            Some(other) if !self.zone.is_empty() && other.zone == self.zone => 0,
            Some(_) if !self.region.is_empty() => 1,
            _ => 2,
        }
    }

    /// Checks the size of a locality that is to be stored.
    pub(crate) fn validate(&self) -> Result<()> {
        for (field, name) in [("Region", &self.region), ("Zone", &self.zone)] {
            ensure!(
                name.len() <= MAX_NAME_BYTES,
                TooLarge.at(field),
                "is over {MAX_NAME_BYTES} bytes"
            );
        }
        Ok(())
    }
}
