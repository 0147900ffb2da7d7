//! What a server or an agent loads from its own files.

use std::{fmt, sync::Arc};

use crate::{
    model::{
        ConfigEntry, ServiceDefinition,
        check::{CheckDefinition, Origin},
        files::Files,
    },
    runtime::{error::Result, secret::Secret},
};

/// What a server or an agent [loads](crate::ServerBuilder::load) at startup, and again at each
/// [reload](crate::Server::reload). [`Files`] converts to this type.
///
/// The files are the truth for the node's services and checks: the node registers them, updates
/// them, and removes those that an earlier load had and this one lacks. What was registered through
/// the API stays. The same goes for the default token and the DNS token.
///
/// A config entry belongs to the whole cluster, so a file gives only its first value. A server loads
/// each entry at most once in the life of the store, and never undoes a later change or deletion.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct NodeConfig {
    files: Files,
    allows_scripts: bool,
    default_token: Option<Secret>,
    dns_token: Option<Secret>,
    registration_token: Option<Secret>,
}

/// A [`NodeConfig`] whose files have been validated.
pub(crate) struct Definitions {
    pub(crate) entries: Vec<ConfigEntry>,
    pub(super) services: Vec<ServiceDefinition>,
    pub(super) node_checks: Vec<CheckDefinition>,
    pub(super) default_token: Option<Secret>,
    pub(super) dns_token: Option<Secret>,
    pub(super) registration_token: Option<Secret>,
}

/// The host program's functions that the API can call.
#[derive(Clone, Default)]
pub(crate) struct Hooks {
    pub(super) read_config: Option<Arc<dyn Fn() -> Result<NodeConfig> + Send + Sync>>,
    pub(super) on_leave: Option<Arc<dyn Fn() + Send + Sync>>,
}

impl From<Files> for NodeConfig {
    fn from(files: Files) -> Self {
        Self {
            files,
            ..Self::default()
        }
    }
}

impl NodeConfig {
    /// Lets the files define script checks, which run a program as this process's user. A script
    /// check can never be registered through the API.
    pub fn enable_local_script_checks(self) -> Self {
        Self {
            allows_scripts: true,
            ..self
        }
    }

    /// Sets the ACL token for the requests that carry none. The token need not exist yet.
    pub fn default_token(self, secret: &str) -> Self {
        Self {
            default_token: Some(Secret::new(secret.into())),
            ..self
        }
    }

    /// Sets the ACL token for DNS queries. The token need not exist yet.
    pub fn dns_token(self, secret: &str) -> Self {
        Self {
            dns_token: Some(Secret::new(secret.into())),
            ..self
        }
    }

    /// Sets the ACL token with which an agent registers the services that have no `token` of their
    /// own. A server needs no token for the services in its files.
    pub fn registration_token(self, secret: &str) -> Self {
        Self {
            registration_token: Some(Secret::new(secret.into())),
            ..self
        }
    }

    pub(crate) fn validate(self) -> Result<Definitions> {
        let (services, entries) = self.files.split_off_services();
        let (services, node_checks) = services.services_and_node_checks(Origin::NodeFile {
            allows_scripts: self.allows_scripts,
        })?;
        Ok(Definitions {
            entries: entries.config_entries()?,
            services,
            node_checks,
            default_token: self.default_token,
            dns_token: self.dns_token,
            registration_token: self.registration_token,
        })
    }
}

impl fmt::Debug for Hooks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hooks").finish_non_exhaustive()
    }
}
