//! Parses a [`Target`] from text, and from the host name in a URI.

use std::str::FromStr;

use super::{name::Partition, target::Target};
use crate::runtime::error::{Error, Quoted, Result, ResultExt, ensure};

/// Parses `[[partition/]namespace/]name[@peer]`, the form in which a target is displayed. Fails
/// with `Invalid` if a part is not a valid name.
///
/// ```
/// let target: meshpact::Target = "shop/api@east".parse()?;
/// assert_eq!(target.name(), "api");
/// assert_eq!(target.namespace_name(), Some("shop"));
/// assert_eq!(target.peer_name(), Some("east"));
/// # Ok::<_, meshpact::Error>(())
/// ```
impl FromStr for Target {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (path, peer) = match text.rsplit_once('@') {
            Some((path, peer)) => (path, Some(peer)),
            None => (text, None),
        };
        let mut parts = path.rsplitn(3, '/');
        let name = parts.next().unwrap_or_default();
        let target = Self {
            namespace: parts.next().map(Into::into),
            partition: parts.next().map(Into::into),
            peer: peer.map(Into::into),
            ..name.into()
        };
        target.validated().context(Quoted(text))
    }
}

impl Target {
    /// Returns the target that the host name of a URI names. The names follow Consul's DNS names:
    ///
    /// | Host name | Target |
    /// |---|---|
    /// | `api` | The service `api` |
    /// | `api.east.peer` | `api`, imported from the peer `east` |
    /// | `api.retail.ap` | `api`, in the admin partition `retail` |
    /// | `api.shop.ns`, `api.shop.ns.east.peer` | `api`, in the namespace `shop` |
    ///
    /// `.service` or `.virtual` may follow the service's name, and `.consul` may end the host name,
    /// as in `api.service.east.peer.consul`.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if a part is not a valid name.
    pub fn from_host(host: &str) -> Result<Self> {
        let lower_case = host.to_ascii_lowercase();
        let mut rest = lower_case.trim_end_matches('.');
        rest = rest.strip_suffix(".consul").unwrap_or(rest);
        let mut take_label = |suffix: &str| {
            let (before, label) = rest.strip_suffix(suffix)?.rsplit_once('.')?;
            rest = before;
            Some(label.into())
        };
        let peer = take_label(".peer");
        let partition = take_label(".ap");
        let namespace = take_label(".ns");
        let name = [".service", ".virtual"]
            .into_iter()
            .find_map(|suffix| rest.strip_suffix(suffix));
        let target = Self {
            peer,
            partition,
            namespace,
            ..name.unwrap_or(rest).into()
        };
        target.validated().context(Quoted(host))
    }

    /// Returns the target if all of its names are valid.
    fn validated(self) -> Result<Self> {
        ensure!(
            &*self.name != "*",
            Invalid,
            "a target must name one service"
        );
        self.check_mesh_name()?;
        let partition = self.partition.as_deref().map(Partition::from_str);
        // Building the key validates the remaining names. The key itself is not needed.
        self.key(&partition.transpose().at("Partition")?.unwrap_or_default())?;
        Ok(self)
    }
}
