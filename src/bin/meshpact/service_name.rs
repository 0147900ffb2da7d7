//! Parses the service names that `intention`, `exports` and `why` take as arguments.

use std::str::FromStr;

use clap::Args;
use meshpact::{Source, Target};

#[derive(Args)]
pub struct ServicePair {
    /// The calling service, as [[PARTITION/]NAMESPACE/]NAME, or [NAMESPACE/]NAME@PEER
    pub source: QualifiedName,
    /// The service that is called, in the same form as SOURCE
    pub destination: QualifiedName,
}

/// A service's name in the form `[[PARTITION/]NAMESPACE/]NAME[@PEER]`, which is also how the
/// program prints it.
#[derive(Clone)]
pub(crate) struct QualifiedName {
    /// The argument exactly as the user wrote it.
    pub text: String,
    partition: Option<String>,
    namespace: Option<String>,
    name: String,
    pub peer: Option<String>,
}

impl QualifiedName {
    /// Returns the service's own name, unless the argument places it in a peer or in a partition.
    pub fn local_name(&self) -> Option<&str> {
        (self.peer.is_none() && self.partition.is_none()).then_some(&self.name)
    }
}

impl FromStr for QualifiedName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (path, peer) = match text.rsplit_once('@') {
            Some((path, peer)) => (path, Some(peer.into())),
            None => (text, None),
        };
        let mut parts = path.rsplit('/').map(String::from);
        let name = parts.next().unwrap_or_default();
        let namespace = parts.next();
        let partition = parts.next();
        if parts.next().is_some() {
            return Err("it has more parts than PARTITION/NAMESPACE/NAME");
        }
        Ok(Self {
            text: text.into(),
            partition,
            namespace,
            name,
            peer,
        })
    }
}

/// Implements `From<QualifiedName>` for a type. This is a macro because `Source` and `Target` have
/// the same builder methods, but share no trait.
macro_rules! impl_from_qualified_name {
    ($type:ty) => {
        impl From<QualifiedName> for $type {
            fn from(parsed: QualifiedName) -> Self {
                let mut service = match &parsed.peer {
                    Some(peer) => Self::peer(peer, &parsed.name),
                    None => parsed.name.as_str().into(),
                };
                if let Some(namespace) = &parsed.namespace {
                    service = service.namespace(namespace);
                }
                if let Some(partition) = &parsed.partition {
                    service = service.partition(partition);
                }
                service
            }
        }
    };
}

impl_from_qualified_name!(Source);
impl_from_qualified_name!(Target);
