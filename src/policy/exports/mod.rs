//! Which services each peer and each partition may see.

pub(crate) mod routing;
pub(crate) mod set;
