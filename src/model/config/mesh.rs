//! The `mesh` config entry, which holds a partition's TLS, HTTP and peering settings.

use serde::{Deserialize, Serialize};

use super::{Opaque, is_set, names_of_set_fields, refuse_if};
use crate::{
    model::is_default,
    runtime::error::{Result, ResultExt, ensure},
};

/// The body of the `mesh` entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct MeshConfig {
    #[serde(skip_serializing_if = "is_default")]
    transparent_proxy: Opaque,
    #[serde(
        rename = "AllowEnablingPermissiveMutualTLS",
        skip_serializing_if = "is_default"
    )]
    allow_permissive: bool,
    #[serde(skip_serializing_if = "is_default")]
    validate_clusters: bool,
    #[serde(rename = "TLS", skip_serializing_if = "is_default")]
    pub(crate) tls: TlsDirections,
    #[serde(rename = "HTTP", skip_serializing_if = "is_default")]
    http: HttpSettings,
    #[serde(skip_serializing_if = "is_default")]
    peering: PeeringSettings,
}

/// The TLS settings for incoming and for outgoing connections.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct TlsDirections {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) incoming: TlsSettings,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) outgoing: TlsSettings,
}

/// The TLS versions that are allowed in one direction.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TlsSettings {
    #[serde(rename = "TLSMinVersion", skip_serializing_if = "is_default")]
    min: TlsVersion,
    #[serde(rename = "TLSMaxVersion", skip_serializing_if = "is_default")]
    max: TlsVersion,
    /// Not supported. Declared so that `validate` can refuse it with a specific error.
    #[serde(rename = "CipherSuites", skip_serializing)]
    cipher_suites: Vec<String>,
}

/// A TLS version, in ascending order. As a minimum or a maximum, `Auto` sets no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
#[non_exhaustive]
pub enum TlsVersion {
    /// No limit.
    #[default]
    #[serde(rename = "TLS_AUTO")]
    Auto,
    /// TLS 1.0, which meshpact never uses. As a minimum, it has the same effect as `V1_2`.
    #[serde(rename = "TLSv1_0")]
    V1_0,
    /// TLS 1.1, which meshpact never uses. As a minimum, it has the same effect as `V1_2`.
    #[serde(rename = "TLSv1_1")]
    V1_1,
    /// TLS 1.2.
    #[serde(rename = "TLSv1_2")]
    V1_2,
    /// TLS 1.3.
    #[serde(rename = "TLSv1_3")]
    V1_3,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct HttpSettings {
    /// Whether sidecars omit the `X-Forwarded-Client-Cert` header, which identifies the caller to
    /// the application.
    #[serde(skip_serializing_if = "is_default")]
    sanitize_x_forwarded_client_cert: bool,
    #[serde(skip_serializing_if = "is_default")]
    incoming: IncomingHttpSettings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct IncomingHttpSettings {
    request_normalization: Normalization,
}

/// How inbound HTTP requests are normalised before intentions are checked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct Normalization {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) insecure_disable_path_normalization: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) merge_slashes: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) path_with_escaped_slashes_action: EscapedSlashes,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) headers_with_underscores_action: Underscores,
}

/// What to do with a path that contains escaped slashes. The values are those of Envoy's
/// `path_with_escaped_slashes_action`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[non_exhaustive]
pub enum EscapedSlashes {
    /// The default, which is the same as `KeepUnchanged`.
    #[default]
    ImplementationSpecificDefault,
    /// Leaves the escapes in the path.
    KeepUnchanged,
    /// Rejects the request.
    RejectRequest,
    /// Redirects the client to the unescaped path.
    UnescapeAndRedirect,
    /// Unescapes the slashes, and continues with the request.
    UnescapeAndForward,
}

/// What to do with a header whose name contains an underscore. The values are those of Envoy's
/// `headers_with_underscores_action`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[non_exhaustive]
pub enum Underscores {
    /// Keeps the header.
    #[default]
    Allow,
    /// Rejects the request.
    RejectRequest,
    /// Removes the header.
    DropHeader,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct PeeringSettings {
    peer_through_mesh_gateways: bool,
}

impl MeshConfig {
    pub(crate) fn normalization(&self) -> Normalization {
        self.http.incoming.request_normalization
    }

    /// Returns whether peering streams go through mesh gateways.
    pub(crate) fn peers_through_gateways(&self) -> bool {
        self.peering.peer_through_mesh_gateways
    }

    /// Returns whether sidecars must omit the `X-Forwarded-Client-Cert` header.
    pub(crate) fn omits_client_cert_header(&self) -> bool {
        self.http.sanitize_x_forwarded_client_cert
    }

    pub(super) fn validate(&self) -> Result<()> {
        self.tls.incoming.validate().at("TLS.Incoming")?;
        self.tls.outgoing.validate().at("TLS.Outgoing")
    }

    /// Returns the names of the fields that are set but have no effect in meshpact.
    pub(super) fn ignored_fields(&self) -> Vec<&'static str> {
        names_of_set_fields([
            ("TransparentProxy", is_set(&self.transparent_proxy)),
            ("AllowEnablingPermissiveMutualTLS", self.allow_permissive),
            ("ValidateClusters", self.validate_clusters),
        ])
    }
}

impl TlsSettings {
    /// Returns whether `version` is within the configured range.
    pub(crate) fn allows(&self, version: TlsVersion) -> bool {
        self.min <= version && (self.max == TlsVersion::Auto || version <= self.max)
    }

    fn validate(&self) -> Result<()> {
        refuse_if(
            !self.cipher_suites.is_empty(),
            "CipherSuites",
            "choosing cipher suites",
        )?;
        let allows_supported_version =
            self.allows(TlsVersion::V1_2) || self.allows(TlsVersion::V1_3);
        ensure!(
            allows_supported_version,
            Invalid.at("TLSMaxVersion"),
            "must be TLSv1_2 or later, and not below TLSMinVersion"
        );
        Ok(())
    }
}
