//! Parses the `--limit` flag, and fits the connection limits within the process's limit on open
//! files.

use std::time::Duration;

use clap::Args;
use meshpact::{Error, ErrorKind, Limits, Result, model::Period};

use self::Role::{Agent, Proxy, Server};

/// The kind of process, which decides the limits that `--limit` can set.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Server,
    Agent,
    Proxy,
}

/// A field of [`Limits`] that `--limit` can set.
struct Setting {
    name: &'static str,
    roles: &'static [Role],
    /// Parses a value, and stores it in the field.
    set: fn(&mut Limits, &str) -> Result<()>,
}

/// Builds the table of settings from lines of the form `field: parser for Role, ...;`.
macro_rules! settings {
    ($($name:ident: $parse:ident for $($role:ident),+;)+) => {
        &[$(Setting {
            name: stringify!($name),
            roles: &[$($role),+],
            set: |limits, text| $parse(text).map(|value| limits.$name = value),
        }),+]
    };
}

const SETTINGS: &[Setting] = settings! {
    connect_timeout: parse_duration for Server, Agent, Proxy;
    handshake_timeout: parse_duration for Server, Agent, Proxy;
    idle_timeout: parse_duration for Server, Agent, Proxy;
    response_timeout: parse_duration for Proxy;
    half_close_timeout: parse_duration for Proxy;
    max_handshakes: parse_count for Server, Agent, Proxy;
    max_connections: parse_count for Server, Agent, Proxy;
    max_streams: parse_count for Proxy;
    dedicated_connections: parse_count_or_zero for Proxy;
    max_buffered_bytes: parse_size for Proxy;
    max_upstreams: parse_count for Proxy;
    max_edges: parse_count for Server, Proxy;
    max_waiting_queries: parse_count for Server, Agent;
    max_subscriptions: parse_count for Server, Agent;
    max_request_bytes: parse_size for Server, Agent;
    max_import_bytes: parse_size for Server;
};

#[derive(Args)]
pub struct LimitFlags {
    /// Change one limit, such as max_connections=10000 or idle_timeout=5m; may be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    limit: Vec<String>,
}

impl LimitFlags {
    /// Returns the limits for this process: the defaults, lowered to fit the limit on open files,
    /// and then overridden by the flags. First raises the limit on open files as far as possible.
    pub fn resolve(&self, role: Role) -> Result<Limits> {
        let max_files = raise_open_files_limit();
        let mut limits = Limits::default();
        let default_max_connections = limits.max_connections;
        // A connection uses up to two file descriptors, and a process listens on several ports.
        limits.max_connections = default_max_connections.min(max_files / 4);
        self.apply(role, &mut limits)?;
        let Limits {
            max_connections,
            max_handshakes,
            ..
        } = limits;
        // Warn if the connections alone could use up the file descriptors. Otherwise log any limit
        // that is lower than the user might expect. The library itself caps `max_handshakes` at an
        // eighth of the limit on open files.
        if max_connections > max_files / 2 {
            tracing::warn!(
                max_connections,
                files = max_files,
                "the process would run out of file descriptors before it reaches this limit"
            );
        } else if max_connections < default_max_connections || max_handshakes > max_files / 8 {
            tracing::info!(
                max_connections,
                max_handshakes = max_handshakes.min(max_files / 8),
                files = max_files,
                "these limits are in force"
            );
        }
        Ok(limits)
    }

    /// Checks that each flag names a limit that `role` has, and gives it a valid value.
    pub fn validate(&self, role: Role) -> Result<()> {
        self.apply(role, &mut Limits::default())
    }

    fn apply(&self, role: Role, limits: &mut Limits) -> Result<()> {
        for assignment in &self.limit {
            apply_assignment(assignment, role, limits)
                .map_err(|error| invalid_error(format_args!("--limit {assignment:?}: {error}")))?;
        }
        Ok(())
    }
}

/// Raises the soft limit on open files, which many systems set to only 1,024. Returns the new
/// limit, or `usize::MAX` if it is unknown or the system has no such limit.
fn raise_open_files_limit() -> usize {
    match rlimit::increase_nofile_limit(u64::MAX) {
        Ok(limit) if cfg!(unix) => limit.try_into().unwrap_or(usize::MAX),
        _ => usize::MAX,
    }
}

/// Applies one `NAME=VALUE` to `limits`.
fn apply_assignment(assignment: &str, role: Role, limits: &mut Limits) -> Result<()> {
    let (name, value) = assignment
        .split_once('=')
        .ok_or_else(|| invalid_error("it must be NAME=VALUE"))?;
    let name = name.replace('-', "_");
    let role_settings = || {
        SETTINGS
            .iter()
            .filter(|setting| setting.roles.contains(&role))
    };
    let Some(setting) = role_settings().find(|setting| setting.name == name) else {
        let names: Vec<_> = role_settings().map(|setting| setting.name).collect();
        return Err(invalid_error(format_args!(
            "this command's limits are {}",
            names.join(", ")
        )));
    };
    (setting.set)(limits, value)
}

fn parse_duration(text: &str) -> Result<Duration> {
    let duration = Duration::from(text.parse::<Period>()?);
    if duration.is_zero() {
        Err(invalid_error("it must be above 0"))
    } else {
        Ok(duration)
    }
}

fn parse_count(text: &str) -> Result<usize> {
    text.parse()
        .ok()
        .filter(|count| *count > 0)
        .ok_or_else(|| invalid_error("it must be a whole number above 0"))
}

fn parse_count_or_zero(text: &str) -> Result<usize> {
    text.parse()
        .map_err(|error| invalid_error(format!("it must be a whole number: {error}")))
}

/// Parses a number of bytes, which may have the suffix `KiB`, `MiB` or `GiB`.
fn parse_size(text: &str) -> Result<usize> {
    let units = [("KiB", 1 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30)];
    let (number, multiplier) = units
        .into_iter()
        .find_map(|(suffix, multiplier)| Some((text.strip_suffix(suffix)?, multiplier)))
        .unwrap_or((text, 1));
    let bytes = parse_count(number)
        .ok()
        .and_then(|number| number.checked_mul(multiplier));
    bytes.ok_or_else(|| {
        invalid_error("it must be a whole number above 0, of bytes or followed by KiB, MiB or GiB")
    })
}

fn invalid_error(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, cause)
}
