//! A health check as it is defined: what an agent is to do, rather than what it last found.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Check, Health, HostPort, Period,
    config::{Opaque, is_set, refuse_if},
    is_default,
};
use crate::base::error::{Result, ResultExt, ensure};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct CheckDefinition {
    #[serde(rename = "CheckID", alias = "ID", skip_serializing_if = "is_default")]
    pub(crate) id: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) name: String,
    #[serde(rename = "ServiceID", skip_serializing_if = "is_default")]
    pub(crate) service_id: String,
    /// What it starts as; critical if not given.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) status: Option<Health>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) notes: String,
    #[serde(rename = "TTL", skip_serializing_if = "is_default")]
    pub(crate) ttl: Period,
    #[serde(rename = "TCP", skip_serializing_if = "is_default")]
    pub(crate) tcp: Option<HostPort>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) interval: Period,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) timeout: Period,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) alias_service: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) success_before_passing: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) failures_before_critical: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) deregister_critical_service_after: Period,
    // Known so that they can be refused by name, and accepted when a Go client sends them empty.
    #[serde(skip_serializing)]
    alias_node: Opaque,
    #[serde(rename = "HTTP", skip_serializing)]
    http: Opaque,
    #[serde(rename = "GRPC", skip_serializing)]
    grpc: Opaque,
    #[serde(alias = "ScriptArgs", alias = "Script", skip_serializing)]
    args: Opaque,
    #[serde(rename = "DockerContainerID", skip_serializing)]
    docker_container_id: Opaque,
    #[serde(skip_serializing)]
    method: Opaque,
    #[serde(skip_serializing)]
    header: Opaque,
    #[serde(rename = "TLSSkipVerify", skip_serializing)]
    tls_skip_verify: Opaque,
}

impl CheckDefinition {
    #[cfg(feature = "remote")]
    pub(crate) fn ttl(id: &str, ttl: Duration, status: Health) -> Self {
        Self { id: id.into(), name: id.into(), ttl: Period(ttl), status: Some(status), ..Self::default() }
    }

    pub(crate) fn tcp(name: &str, address: HostPort, interval: Duration) -> Self {
        Self { name: name.into(), tcp: Some(address), interval: Period(interval), ..Self::default() }
    }

    pub(crate) fn alias(name: &str, service_id: &str) -> Self {
        Self { name: name.into(), alias_service: service_id.into(), ..Self::default() }
    }

    pub(crate) fn is_ttl(&self) -> bool {
        !is_default(&self.ttl)
    }

    /// Consul's name for the way in which it is checked.
    #[cfg(feature = "server")]
    pub(crate) fn kind(&self) -> &'static str {
        match (self.is_ttl(), &self.tcp) {
            (true, _) => "ttl",
            (_, Some(_)) => "tcp",
            _ => "alias",
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        refuse_if(
            is_set(&self.args) || is_set(&self.docker_container_id),
            "Args",
            "running a script as a check",
        )?;
        let about_http =
            [&self.http, &self.method, &self.header, &self.tls_skip_verify].into_iter().any(is_set);
        ensure!(
            !about_http,
            Unsupported.at("HTTP"),
            "an HTTP check is not supported; use a TCP or a TTL check"
        );
        refuse_if(is_set(&self.grpc), "GRPC", "a gRPC check")?;
        refuse_if(is_set(&self.alias_node), "AliasNode", "following another node")?;
        let kinds = [self.is_ttl(), self.tcp.is_some(), !self.alias_service.is_empty()];
        let kinds = kinds.into_iter().filter(|given| *given).count();
        ensure!(kinds == 1, Invalid, "exactly one of TTL, TCP and AliasService is required");
        let fits = self.tcp.is_some() != is_default(&self.interval);
        ensure!(fits, Invalid.at("Interval"), "is required for a TCP check, and for no other");
        Ok(())
    }

    /// The check as it starts out, under `default_id` unless it has an ID of its own.
    pub(crate) fn to_check(&self, default_id: &str, service_id: &str) -> Result<Check> {
        self.validate()?;
        let id = if self.id.is_empty() { default_id } else { &self.id };
        super::instance::check_id(id).at("CheckID")?;
        Ok(Check {
            id: id.into(),
            name: if self.name.is_empty() { id.into() } else { self.name.clone() },
            status: self.status.unwrap_or_default(),
            notes: self.notes.clone(),
            output: String::new(),
            service_id: service_id.into(),
            definition: Some(Box::new(self.clone())),
        })
    }
}
