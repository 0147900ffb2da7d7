//! The [`Config`] trait, which supplies config entries, and [`ConfigWriter`], through which they
//! are changed.

use crate::{
    model::{
        ConfigEntry, ConfigKey, ConfigKind, Partition, ServiceKey, config::change::ConfigChange,
    },
    policy::config_snapshot::EntryMap,
    runtime::{BoxFuture, error::Result, ready, watch::Watch},
};

/// A source of config entries, such as `service-defaults` and `service-resolver`.
///
/// The built-in [`Intentions`](crate::parts::Intentions) and [`Exports`](crate::parts::Exports) are
/// derived from these entries too. Unless you replace those parts as well, a custom `Config`
/// therefore also controls access.
///
/// Each read method returns a [`Watch`] that holds the current value. The mesh keeps the watch and
/// does not poll, so publish every later change through the watch's
/// [`Publisher`](crate::parts::Publisher). If the backend becomes unreachable, keep the last value
/// and call [`mark_stale`](crate::parts::Publisher::mark_stale).
///
/// # Errors
///
/// A read method fails only if it cannot supply a first value: with `Unavailable` if the backend is
/// unreachable, or `Denied` if the backend refuses this process.
pub trait Config: Send + Sync + 'static {
    /// Watches all entries of `kind` in `partition`. The list is empty if there are none.
    ///
    /// If the entries are writable, each must carry its current
    /// [`modify_index`](ConfigEntry::modify_index), on which conditional writes are based. Set it
    /// with [`ConfigEntry::with_indexes`].
    fn entries(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> BoxFuture<'_, Result<Watch<Vec<ConfigEntry>>>>;

    /// Watches the same entries as [`entries`](Self::entries), by key. The mesh follows large sets of
    /// entries through this method, because it can tell cheaply how two maps differ.
    ///
    /// The default implementation compares each new list with the previous one. Override it if the
    /// backend has thousands of entries, and knows which of them have changed.
    fn entry_map(
        &self,
        kind: ConfigKind,
        partition: Partition,
    ) -> BoxFuture<'_, Result<Watch<EntryMap>>> {
        Box::pin(async move {
            let entries = self.entries(kind, partition).await?;
            Ok(entries.to_map(|entry| (entry.key().clone(), entry.clone())))
        })
    }

    /// Watches a single entry. The value is `None` while the entry does not exist.
    ///
    /// The default implementation searches [`entries`](Self::entries) on every change. Override it
    /// if the backend can watch one entry more cheaply.
    ///
    /// Also override it if `entries` leaves out what this process may not read, as the config of a
    /// `Remote` does. A `service-intentions` entry that may not be read must give `Denied`, or
    /// [a refusal](crate::parts::Publisher::mark_refused) once it is watched. Reporting `None`
    /// would drop the entry's deny intentions. For the same reason, a `Config` that wraps another
    /// should forward this method.
    fn entry(&self, key: ConfigKey) -> BoxFuture<'_, Result<Watch<Option<ConfigEntry>>>> {
        Box::pin(async move {
            let entries = self.entries(key.kind(), key.partition.clone()).await?;
            Ok(entries
                .map(move |entries| entries.iter().find(|entry| *entry.key() == key).cloned()))
        })
    }

    /// Watches the other services whose routers, splitters and resolvers send a peer's calls to
    /// `service`. If one of those is exported to a peer, `service` accepts that peer's certificates.
    ///
    /// With `None` (the default), the mesh works this out itself, for which it watches every routing
    /// entry of the partition. A `Remote` asks its server instead. A wrapper may forward this method
    /// only if it leaves the routing entries as they are.
    fn routed_from(
        &self,
        service: ServiceKey,
    ) -> BoxFuture<'_, Result<Option<Watch<Vec<ServiceKey>>>>> {
        _ = service;
        ready(Ok(None))
    }

    /// Watches the list of partitions that have at least one entry. Returns `None` (the default) if
    /// the backend cannot list partitions.
    ///
    /// Without the list, a gateway relays a connection to another partition only if the connection
    /// comes from a trusted network (see the `gateway-networks` config entry). Also, a
    /// [`Plan`](crate::Plan) validates only the changed partitions, the mesh's own partition, and
    /// the partitions that their entries refer to.
    fn partitions(&self) -> BoxFuture<'_, Result<Option<Watch<Vec<Partition>>>>> {
        ready(Ok(None))
    }

    /// Returns the write interface, or `None` (the default) if the entries are read-only. Writes
    /// through [`ConfigHandle`](crate::ConfigHandle) then fail as `Unsupported`.
    fn writer(&self) -> Option<&dyn ConfigWriter> {
        None
    }
}

/// The write interface of a [`Config`], returned by [`Config::writer`].
pub trait ConfigWriter: Send + Sync {
    /// Applies all of `changes`, or none of them.
    ///
    /// An implementation must validate the set of entries that would result from all the changes
    /// together, rather than each change in turn, because entries depend on each other. If the
    /// result is invalid, it must fail without changing anything.
    ///
    /// If a change has an [`if_index`](ConfigChange::if_index) that differs from the entry's
    /// current modify index, the write must fail with `Conflict`. The mesh relies on that error to
    /// retry read-modify-write updates, such as adding an intention.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` or `Conflict` as described above, `Denied` if the backend refuses this
    /// process, and `Unavailable` or `TimedOut` if the backend does not respond.
    fn write(&self, changes: Vec<ConfigChange>) -> BoxFuture<'_, Result<()>>;
}
