//! The settings in a node's files, checked against the table of keys and merged.

use std::collections::{BTreeMap, BTreeSet};

use meshpact::{Error, ErrorKind, Result, Setting, model::Period};
use serde_json::{Value, json};

use super::keys::{RELOADABLE, TREATMENTS, Treatment, ValueType};
use crate::{limits::Role, typos::did_you_mean};

/// The merged settings. As in Consul, a later file overrides a value, and adds to a list or a map.
#[derive(Clone, Default)]
pub struct Settings {
    /// The value of each honoured key, and the last setting that gave it.
    values: BTreeMap<&'static str, (Value, Setting)>,
    /// The keys that have no effect, as the files spell them.
    pub(super) not_needed: BTreeSet<String>,
}

impl Settings {
    /// Fails at the first key that is unknown, is refused, or has a value of the wrong type.
    pub(super) fn merge(settings: Vec<Setting>, role: Role) -> Result<Self> {
        let mut merged = Self::default();
        for setting in settings {
            merged.add(&setting, setting.path(), role)?;
        }
        Ok(merged)
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty() && self.not_needed.is_empty()
    }

    /// Returns the text at `path`, unless it is empty.
    pub fn text(&self, path: &str) -> Option<&str> {
        self.value(path).as_str().filter(|text| !text.is_empty())
    }

    pub fn flag(&self, path: &str) -> Option<bool> {
        self.value(path).as_bool()
    }

    pub fn is_on(&self, path: &str) -> bool {
        self.flag(path) == Some(true)
    }

    pub fn number(&self, path: &str) -> Option<i64> {
        self.value(path).as_i64()
    }

    pub fn list(&self, path: &str) -> impl Iterator<Item = &str> + use<'_> {
        let items = self.value(path).as_array().into_iter().flatten();
        items.filter_map(Value::as_str)
    }

    pub fn map(&self, path: &str) -> impl Iterator<Item = (&str, &str)> + use<'_> {
        let entries = self.value(path).as_object().into_iter().flatten();
        entries.filter_map(|(key, value)| Some((key.as_str(), value.as_str()?)))
    }

    /// Returns the honoured keys that the files set and that start with `prefix`.
    pub fn keys_under(&self, prefix: &str) -> impl Iterator<Item = &'static str> {
        self.values
            .keys()
            .copied()
            .filter(move |key| key.starts_with(prefix))
    }

    /// Returns the path of `key` in the `tls` block for `listener`, or else in `tls.defaults`.
    pub fn tls_path(&self, listener: &str, key: &str) -> String {
        let specific = format!("tls.{listener}.{key}");
        if self.values.contains_key(specific.as_str()) {
            specific
        } else {
            format!("tls.defaults.{key}")
        }
    }

    /// Returns an error about the setting at `path`, which gives its file and line.
    pub fn refuse(&self, path: &str, cause: impl std::fmt::Display) -> Error {
        match self.values.get(path) {
            Some((_, setting)) => setting.error(ErrorKind::Invalid, cause),
            None => Error::new(ErrorKind::Invalid, format_args!("{path}: {cause}")),
        }
    }

    /// Returns the keys that differ from those in `running`, and that only a restart applies.
    pub(super) fn needing_restart(&self, running: &Self) -> BTreeSet<&'static str> {
        let paths = self.values.keys().chain(running.values.keys()).copied();
        paths
            .filter(|path| self.value(path) != running.value(path) && !RELOADABLE.contains(path))
            .collect()
    }

    fn value(&self, path: &str) -> &Value {
        let entry = self.values.get(path);
        entry.map_or(&Value::Null, |(value, _)| value)
    }

    /// Adds `setting` as the key `path`.
    fn add(&mut self, setting: &Setting, path: &str, role: Role) -> Result<()> {
        if setting.read::<()>().is_ok() {
            // The value is `null`.
            return Ok(());
        }
        let Some((path, treatment)) = TREATMENTS.get_key_value(path) else {
            return self.add_block(setting, role);
        };
        match *treatment {
            Treatment::Renamed(current) => self.add(setting, current, role)?,
            Treatment::Honoured(value_type, roles) if roles.contains(&role) => {
                let old = self.values.remove(path.as_str()).map(|(value, _)| value);
                let value = merged(old, read(setting, value_type)?);
                self.values.insert(path, (value, setting.clone()));
            }
            Treatment::Refused {
                accepted,
                way_forward,
            } if !is_accepted(&setting.read()?, accepted) => {
                let cause = format_args!("is not supported: {way_forward}");
                return Err(setting.error(ErrorKind::Unsupported, cause));
            }
            _ => _ = self.not_needed.insert(setting.path().into()),
        }
        Ok(())
    }

    /// Adds the settings inside a block such as `ports`. Fails if there is no such block.
    fn add_block(&mut self, setting: &Setting, role: Role) -> Result<()> {
        let path = setting.path();
        let is_block = keys_in(&format!("{path}.")).next().is_some();
        if is_block {
            let fields = setting.fields()?;
            return fields
                .iter()
                .try_for_each(|field| self.add(field, field.path(), role));
        }
        let (parent, key) = path.split_at(path.rfind('.').map_or(0, |dot| dot + 1));
        let definitions = ["check", "checks", "config_entries", "service", "services"];
        let candidates =
            keys_in(parent).chain(definitions.into_iter().filter(|_| parent.is_empty()));
        let hint = did_you_mean(key, candidates).unwrap_or_else(|| "; remove it".into());
        let cause = format_args!("is not a setting that meshpact knows{hint}");
        Err(setting.error(ErrorKind::Invalid, cause))
    }
}

/// Returns the keys that directly follow `prefix` in the paths of the table.
fn keys_in(prefix: &str) -> impl Iterator<Item = &'static str> {
    let rests = TREATMENTS
        .keys()
        .filter_map(move |path| path.strip_prefix(prefix));
    rests.filter_map(|rest| rest.split('.').next())
}

fn read(setting: &Setting, value_type: ValueType) -> Result<Value> {
    Ok(match value_type {
        ValueType::Text => json!(setting.read::<String>()?),
        ValueType::Flag => json!(setting.read::<bool>()?),
        ValueType::Number => json!(setting.read::<i64>()?),
        ValueType::Duration => json!(setting.read::<Period>()?.to_string()),
        ValueType::List => json!(setting.read::<Vec<String>>()?),
        ValueType::Map => json!(setting.read::<BTreeMap<String, String>>()?),
    })
}

fn merged(old: Option<Value>, new: Value) -> Value {
    match (old, new) {
        (Some(Value::Array(old)), Value::Array(new)) => old.into_iter().chain(new).collect(),
        (Some(Value::Object(old)), Value::Object(new)) => old.into_iter().chain(new).collect(),
        (_, new) => new,
    }
}

/// Returns whether `value` asks for nothing but what meshpact does anyway.
fn is_accepted(value: &Value, accepted: &[&str]) -> bool {
    let is_listed = |text: &str| accepted.iter().any(|it| it.eq_ignore_ascii_case(text));
    match value {
        Value::Null => true,
        Value::Bool(is_on) => *is_on == is_listed("true"),
        Value::Number(number) => is_listed(&number.to_string()),
        Value::String(text) => text.is_empty() || is_listed(text),
        Value::Array(items) => items.iter().all(|item| is_accepted(item, &[])),
        Value::Object(fields) => fields.values().all(|field| is_accepted(field, &[])),
    }
}
