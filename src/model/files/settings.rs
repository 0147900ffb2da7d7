//! Extracts the settings from files in the format of Consul's agent configuration, in which
//! settings stand beside services, checks and config entries.

use std::fmt;

use serde::de::DeserializeOwned;

use super::{Files, SourceFile, services::BLOCK_KEYS};
use crate::{
    model::document::{Document, UnknownKeys, Value, same_key},
    runtime::error::{Error, ErrorKind, Result, error},
};

/// One key of a file in the format of Consul's agent configuration, such as `datacenter` or `ports`,
/// with its value. Returned by [`Files::take_settings`].
#[derive(Clone)]
pub struct Setting {
    file: String,
    path: String,
    value: Document,
}

impl Files {
    /// Removes the settings of a server or an agent from the files, and returns them in file order.
    /// The services, the checks and the config entries stay, including the entries under
    /// `config_entries.bootstrap`.
    ///
    /// A file with a top-level `Kind` or `Name` is one config entry or service, and has no settings.
    ///
    /// ```
    /// let mut files = meshpact::Files::default();
    /// files.read("node.hcl", r#"ports { dns = 53 }  service { name = "db" }"#.as_bytes())?;
    /// let ports = files.take_settings()[0].fields()?;
    /// assert_eq!((ports[0].path(), ports[0].read::<u16>()?), ("ports.dns", 53));
    /// assert_eq!(files.services()?[0].id(), "db");
    /// # Ok::<_, meshpact::Error>(())
    /// ```
    pub fn take_settings(&mut self) -> Vec<Setting> {
        let mut settings = Vec::new();
        for SourceFile { name, document } in std::mem::take(&mut self.0) {
            let is_definition = document.get("Kind").or(document.get("Name")).is_some();
            let line = document.line;
            let mut keep = |value| {
                let document = Document { line, value };
                let name = name.clone();
                self.0.push(SourceFile { name, document });
            };
            let mut entries = match document.value {
                Value::Map(entries) if !is_definition => entries,
                other => {
                    keep(other);
                    continue;
                }
            };
            let is_block = |(key, _): &mut (String, Document)| {
                BLOCK_KEYS.iter().any(|block| same_key(block, key))
            };
            let blocks: Vec<_> = entries.extract_if(.., is_block).collect();
            if !blocks.is_empty() {
                keep(Value::Map(blocks));
            }
            for (key, value) in entries {
                let setting = Setting::new(&name, "", &key, value);
                match setting.bootstrap_entries() {
                    Some(entries) => keep(Value::List(entries)),
                    None => settings.push(setting),
                }
            }
        }
        settings
    }
}

impl Setting {
    fn new(file: &str, parent: &str, key: &str, value: Document) -> Self {
        let separator = if parent.is_empty() { "" } else { "." };
        let key = key.to_ascii_lowercase();
        Self {
            file: file.into(),
            path: format!("{parent}{separator}{}", key.escape_debug()),
            value,
        }
    }

    /// Returns the keys that lead to the setting, in lowercase and joined by dots: `acl.enabled`.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Returns the settings inside this one.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the value is not a block or an object.
    pub fn fields(&self) -> Result<Vec<Self>> {
        let entries = self.value.entries();
        let entries = entries.ok_or_else(|| self.error(ErrorKind::Invalid, "expected a block"))?;
        let field = |(key, value): &(String, Document)| {
            Self::new(&self.file, &self.path, key, value.clone())
        };
        Ok(entries.into_iter().map(field).collect())
    }

    /// Deserializes the value.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if the value does not fit `T`. The error gives the file and the line.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        let value = self.value.read(UnknownKeys::Refuse);
        value.map_err(|error| self.locate(error))
    }

    /// Returns an error about this setting, which gives its file, its line and its path.
    pub fn error(&self, kind: ErrorKind, cause: impl fmt::Display) -> Error {
        self.locate(error!(Invalid, "{cause}").with_kind(kind))
    }

    fn locate(&self, error: Error) -> Error {
        let location = format!("{}:{}", self.file, self.value.line);
        error.at(&self.path).context(location)
    }

    /// Returns the config entries, if this is a `config_entries` block with only `bootstrap` in it.
    fn bootstrap_entries(&self) -> Option<Vec<Document>> {
        let mut entries = Vec::new();
        for (key, value) in self.value.entries()? {
            if !same_key(key, "bootstrap") {
                return None;
            }
            entries.extend_from_slice(value.items());
        }
        (self.path == "config_entries").then_some(entries)
    }
}

/// Leaves out the value, which may be a secret.
impl fmt::Debug for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Setting")
            .field("file", &self.file)
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}
