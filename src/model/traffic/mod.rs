//! The traffic between services, as proxies report it and as the API returns it.

pub(crate) mod edge;
pub(crate) mod figures;
