//! `mesh`.

use serde::{Deserialize, Serialize};

use super::{Opaque, is_set, refuse_if, set_field_names};
use crate::{
    model::is_default,
    runtime::error::{Result, ResultExt, ensure},
};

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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct TlsDirections {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) incoming: TlsSettings,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) outgoing: TlsSettings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TlsSettings {
    #[serde(rename = "TLSMinVersion", skip_serializing_if = "is_default")]
    min: TlsVersion,
    #[serde(rename = "TLSMaxVersion", skip_serializing_if = "is_default")]
    max: TlsVersion,
    #[serde(rename = "CipherSuites", skip_serializing)]
    cipher_suites: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub(crate) enum TlsVersion {
    #[default]
    #[serde(rename = "TLS_AUTO")]
    Auto,
    #[serde(rename = "TLSv1_0")]
    V1_0,
    #[serde(rename = "TLSv1_1")]
    V1_1,
    #[serde(rename = "TLSv1_2")]
    V1_2,
    #[serde(rename = "TLSv1_3")]
    V1_3,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct HttpSettings {
    /// Keeps a sidecar from naming the caller to its application.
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum EscapedSlashes {
    #[default]
    ImplementationSpecificDefault,
    KeepUnchanged,
    RejectRequest,
    UnescapeAndRedirect,
    UnescapeAndForward,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub(crate) enum Underscores {
    #[default]
    Allow,
    RejectRequest,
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

    pub(crate) fn peers_through_gateways(&self) -> bool {
        self.peering.peer_through_mesh_gateways
    }

    pub(crate) fn hides_callers(&self) -> bool {
        self.http.sanitize_x_forwarded_client_cert
    }

    pub(super) fn validate(&self) -> Result<()> {
        self.tls.incoming.validate().at("TLS.Incoming")?;
        self.tls.outgoing.validate().at("TLS.Outgoing")
    }

    pub(super) fn ignored_fields(&self) -> Vec<&'static str> {
        set_field_names([
            ("TransparentProxy", is_set(&self.transparent_proxy)),
            ("AllowEnablingPermissiveMutualTLS", self.allow_permissive),
            ("ValidateClusters", self.validate_clusters),
        ])
    }
}

impl TlsSettings {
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
