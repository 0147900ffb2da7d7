//! Reads the files that `server` and `agent` get with `--config`. They are in the format of Consul's
//! agent configuration, and hold settings, services, checks and config entries.
//!
//! `keys` says what happens to each setting, `settings` checks and merges them, and `addresses`
//! derives the node's addresses from them. The library loads everything else in the files.

pub mod addresses;
mod keys;
mod settings;

use std::path::PathBuf;

use meshpact::{Error, ErrorKind, Files, NodeConfig, Result};

pub use self::settings::Settings;
use crate::{input::is_stdio, limits::Role, output::comma_separated};

/// The contents of a node's files at one moment.
#[derive(Clone, Default)]
pub struct NodeFiles {
    pub settings: Settings,
    definitions: Files,
    /// The subdirectories that hold files, which are not read.
    skipped: Vec<PathBuf>,
}

impl NodeFiles {
    pub fn read(paths: &[PathBuf], role: Role) -> Result<Self> {
        let mut definitions = Files::default();
        let mut skipped = Vec::new();
        for path in paths {
            if is_stdio(path) {
                definitions.read("standard input", std::io::stdin())?;
            } else {
                skipped.extend(definitions.add_node_config(path)?);
            }
        }
        Ok(Self {
            settings: Settings::merge(definitions.take_settings(), role)?,
            definitions,
            skipped,
        })
    }

    /// Reads `paths` again, and logs what differs from the files with which the node started.
    pub fn reread(&self, paths: &[PathBuf], role: Role) -> Result<NodeConfig> {
        if paths.iter().any(|path| is_stdio(path)) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "standard input cannot be read again; give --config a file",
            ));
        }
        let files = Self::read(paths, role)?;
        files.log_unused(self);
        let mut changed = files.settings.needing_restart(&self.settings);
        if matches!(role, Role::Agent)
            && files.settings.agent_token() != self.settings.agent_token()
        {
            changed.insert("acl.tokens.agent");
        }
        if !changed.is_empty() {
            tracing::warn!(
                "these settings have changed, and take effect at the next start: {}",
                comma_separated(changed)
            );
        }
        Ok(files.node_config())
    }

    /// Logs the settings that have no effect, unless the `earlier` files had them too. Also logs the
    /// subdirectories that are not read.
    pub fn log_unused(&self, earlier: &Self) {
        let not_needed = &self.settings.not_needed - &earlier.settings.not_needed;
        if !not_needed.is_empty() {
            tracing::info!(
                "these settings are not needed here, and have no effect: {}",
                comma_separated(not_needed)
            );
        }
        for directory in &self.skipped {
            tracing::warn!(
                "the files in {} are not loaded, because --config does not read subdirectories; \
                 to load them, add another --config",
                directory.display()
            );
        }
    }

    /// Returns the part of the files that a reload applies.
    pub fn node_config(&self) -> NodeConfig {
        let settings = &self.settings;
        let mut config = NodeConfig::from(self.definitions.clone());
        if settings.is_on("enable_local_script_checks") {
            config = config.enable_local_script_checks();
        }
        if let Some(secret) = settings.text("acl.tokens.default") {
            config = config.default_token(secret);
        }
        if let Some(secret) = settings.text("acl.tokens.dns") {
            config = config.dns_token(secret);
        }
        if let Some(secret) = settings.text("acl.tokens.config_file_service_registration") {
            config = config.registration_token(secret);
        }
        config
    }
}

impl Settings {
    /// Returns whether the files turn on ACLs. In Consul, the old key `acl_datacenter` does so too.
    pub fn has_acls(&self) -> bool {
        self.is_on("acl.enabled") || self.text("acl_datacenter").is_some()
    }

    /// Returns the token of an agent's own requests to the servers.
    pub fn agent_token(&self) -> Option<&str> {
        self.text("acl.tokens.agent")
            .or(self.text("acl.tokens.default"))
    }

    /// Returns the log filter for Consul's `log_level`. The two most verbose levels apply only to
    /// meshpact's own events.
    pub fn log_filter(&self) -> Result<&'static str> {
        let level = self.text("log_level").unwrap_or("info");
        match level.to_ascii_lowercase().as_str() {
            "trace" | "debug" => Ok("info,meshpact=debug"),
            "info" => Ok("info"),
            "warn" => Ok("warn"),
            "err" | "error" => Ok("error"),
            _ => Err(self.refuse("log_level", "must be trace, debug, info, warn or error")),
        }
    }

    /// Fails if the files make the node part of a secondary datacenter.
    pub fn refuse_federation(&self, datacenter: &str) -> Result<()> {
        for path in ["primary_datacenter", "acl_datacenter"] {
            let primary = self.text(path).unwrap_or(datacenter);
            if !primary.eq_ignore_ascii_case(datacenter) {
                let cause = "names another datacenter, and meshpact has no WAN federation; remove \
                             it, and connect the clusters with `meshpact peering`";
                return Err(self.refuse(path, cause));
            }
        }
        Ok(())
    }
}
