//! `--limit`, and the limit on open files that the others must fit in.

use clap::Args;
use meshpact::{Error, ErrorKind, Limits, Result, model::Period};

use self::Role::{Agent, Proxy, Server};

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Server,
    Agent,
    Proxy,
}

struct Setting {
    name: &'static str,
    roles: &'static [Role],
    set: fn(&mut Limits, &str) -> Result<()>,
}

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
    connect_timeout: duration for Server, Agent, Proxy;
    handshake_timeout: duration for Server, Agent, Proxy;
    idle_timeout: duration for Server, Agent, Proxy;
    response_timeout: duration for Proxy;
    half_close_timeout: duration for Proxy;
    max_handshakes: count for Server, Agent, Proxy;
    max_connections: count for Server, Agent, Proxy;
    max_upstreams: count for Proxy;
    max_edges: count for Server, Proxy;
    max_waiting_queries: count for Server, Agent;
    max_request_bytes: size for Server, Agent;
    max_import_bytes: size for Server;
};

#[derive(Args)]
pub struct Settings {
    /// Change one limit, such as max_connections=10000 or idle_timeout=5m; may be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    limit: Vec<String>,
}

impl Settings {
    /// Also raises the process's limit on open files as far as it may go.
    pub fn limits(&self, role: Role) -> Result<Limits> {
        let (mut limits, usual) = (Limits::default(), Limits::default());
        // Many systems start a process with 1,024. A connection takes up to two, and there are several ports.
        let files = rlimit::increase_nofile_limit(u64::MAX)
            .ok()
            .filter(|_| cfg!(unix));
        let files = files
            .and_then(|files| files.try_into().ok())
            .unwrap_or(usize::MAX);
        limits.max_connections = limits.max_connections.min(files / 4);
        self.apply(role, &mut limits)?;
        let Limits {
            max_connections,
            max_handshakes,
            ..
        } = limits;
        if max_connections > files / 2 {
            tracing::warn!(
                max_connections,
                files,
                "the process would run out of files before it reaches this limit"
            );
        } else if max_connections < usual.max_connections || max_handshakes > files / 8 {
            let max_handshakes = max_handshakes.min(files / 8);
            tracing::info!(
                max_connections,
                max_handshakes,
                files,
                "these limits are in force"
            );
        }
        Ok(limits)
    }

    pub fn check(&self, role: Role) -> Result<()> {
        self.apply(role, &mut Limits::default())
    }

    fn apply(&self, role: Role, limits: &mut Limits) -> Result<()> {
        self.limit.iter().try_for_each(|text| {
            apply(text, role, limits)
                .map_err(|error| invalid(format_args!("--limit {text:?}: {error}")))
        })
    }
}

fn apply(text: &str, role: Role, limits: &mut Limits) -> Result<()> {
    let (name, value) = text
        .split_once('=')
        .ok_or_else(|| invalid("it must be NAME=VALUE"))?;
    let own = || SETTINGS.iter().filter(|it| it.roles.contains(&role));
    let setting = own()
        .find(|it| it.name == name.replace('-', "_"))
        .ok_or_else(|| {
            invalid(format_args!(
                "this command's limits are {}",
                Vec::from_iter(own().map(|it| it.name)).join(", ")
            ))
        })?;
    (setting.set)(limits, value)
}

fn duration(text: &str) -> Result<std::time::Duration> {
    let duration = std::time::Duration::from(text.parse::<Period>()?);
    if duration.is_zero() {
        Err(invalid("it must be above 0"))
    } else {
        Ok(duration)
    }
}

fn count(text: &str) -> Result<usize> {
    text.parse()
        .ok()
        .filter(|count| *count > 0)
        .ok_or_else(|| invalid("it must be a whole number above 0"))
}

fn size(text: &str) -> Result<usize> {
    let units = [("KiB", 1 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30)];
    let in_units = units
        .into_iter()
        .find_map(|(unit, bytes)| Some((text.strip_suffix(unit)?, bytes)));
    let (number, unit) = in_units.unwrap_or((text, 1));
    let bytes = count(number)
        .ok()
        .and_then(|number| number.checked_mul(unit));
    bytes.ok_or_else(|| {
        invalid("it must be a whole number above 0, of bytes or followed by KiB, MiB or GiB")
    })
}

fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, cause)
}
