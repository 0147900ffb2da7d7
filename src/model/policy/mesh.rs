//! The builder of the `mesh` entry.

use super::{
    accessors::accessors,
    entry::{self, TypedEntry, default_is_new, typed_entry},
    fields::Fields,
};
use crate::model::config::mesh::{EscapedSlashes, TlsVersion, Underscores};

/// The `mesh` entry, named `mesh`, which holds a partition's TLS, HTTP and peering settings.
///
/// ```
/// use meshpact::model::policy::{MeshConfig, TlsVersion};
///
/// MeshConfig::new()
///     .incoming_tls_min_version(TlsVersion::V1_3)
///     .peer_through_gateways(true)
///     .build()?;
/// # Ok::<_, meshpact::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct MeshConfig(Fields);

typed_entry!(MeshConfig, Mesh);
default_is_new!(MeshConfig);

impl MeshConfig {
    /// Starts the entry with every setting at its default.
    pub fn new() -> Self {
        Self(entry::named(Self::KIND, "mesh"))
    }

    /// Sets the partition. The default is the partition of the mesh that writes the entry.
    #[must_use]
    pub fn partition(self, partition: &str) -> Self {
        Self(self.0.with_text("Partition", partition))
    }

    accessors! {
        /// Sets the oldest TLS version that workloads accept.
        incoming_tls_min_version, get_incoming_tls_min_version: value(TlsVersion)
            = "TLS.Incoming.TLSMinVersion";
        /// Sets the newest TLS version that workloads accept.
        incoming_tls_max_version, get_incoming_tls_max_version: value(TlsVersion)
            = "TLS.Incoming.TLSMaxVersion";
        /// Sets the oldest TLS version that workloads connect with.
        outgoing_tls_min_version, get_outgoing_tls_min_version: value(TlsVersion)
            = "TLS.Outgoing.TLSMinVersion";
        /// Sets the newest TLS version that workloads connect with.
        outgoing_tls_max_version, get_outgoing_tls_max_version: value(TlsVersion)
            = "TLS.Outgoing.TLSMaxVersion";
        /// Sets whether sidecars omit the `X-Forwarded-Client-Cert` header, which identifies the
        /// caller to the application.
        sanitize_client_cert_header, get_sanitize_client_cert_header: value(bool)
            = "HTTP.SanitizeXForwardedClientCert";
        /// Sets whether destinations leave the paths of requests as the callers sent them, instead
        /// of normalising them before the intentions are checked.
        insecure_disable_path_normalization, get_insecure_disable_path_normalization: value(bool)
            = "HTTP.Incoming.RequestNormalization.InsecureDisablePathNormalization";
        /// Sets whether destinations merge repeated slashes in a path.
        merge_slashes, get_merge_slashes: value(bool)
            = "HTTP.Incoming.RequestNormalization.MergeSlashes";
        /// Sets what destinations do with a path that contains an escaped slash.
        escaped_slashes, get_escaped_slashes: value(EscapedSlashes)
            = "HTTP.Incoming.RequestNormalization.PathWithEscapedSlashesAction";
        /// Sets what destinations do with a header whose name contains an underscore.
        headers_with_underscores, get_headers_with_underscores: value(Underscores)
            = "HTTP.Incoming.RequestNormalization.HeadersWithUnderscoresAction";
        /// Sets whether peering streams go through the mesh gateways.
        peer_through_gateways, get_peer_through_gateways: value(bool)
            = "Peering.PeerThroughMeshGateways";
    }
}
