//! `--limit`, and the limit on open files that the others must fit in.

use clap::Args;
use meshpact::{Error, ErrorKind, Limits, Result, model::Period};

type Setter = fn(&mut Limits, &str) -> Result<()>;

macro_rules! settings {
    ($($name:ident: $parse:ident),+ $(,)?) => {
        &[$((stringify!($name), |limits, text| $parse(text).map(|value| limits.$name = value))),+]
    };
}

const SETTINGS: &[(&str, Setter)] = settings! {
    connect_timeout: duration,
    handshake_timeout: duration,
    response_timeout: duration,
    idle_timeout: duration,
    half_close_timeout: duration,
    max_handshakes: count,
    max_connections: count,
    max_upstreams: count,
    max_edges: count,
    max_waiting_queries: count,
    max_request_bytes: size,
    max_import_bytes: size,
};

#[derive(Args)]
pub struct Settings {
    /// Change a limit, such as max_connections=10000, idle_timeout=5m or max_import_bytes=1GiB
    #[arg(long, value_name = "NAME=VALUE", value_parser = setting)]
    limit: Vec<(Setter, String)>,
}

impl Settings {
    /// Also raises the process's limit on open files as far as it may go.
    pub fn limits(&self) -> Result<Limits> {
        let mut limits = Limits::default();
        // Many systems start a process with 1,024. A connection takes up to two, and there are several ports.
        if let Ok(Ok(files)) = rlimit::increase_nofile_limit(u64::MAX).map(usize::try_from)
            && files / 4 < limits.max_connections
        {
            limits.max_connections = files / 4;
        }
        self.limit.iter().try_for_each(|(set, value)| set(&mut limits, value))?;
        Ok(limits)
    }
}

fn setting(text: &str) -> Result<(Setter, String)> {
    let (name, value) = text.split_once('=').ok_or_else(|| invalid("it must be NAME=VALUE"))?;
    let (_, set) = SETTINGS.iter().find(|(known, _)| *known == name.replace('-', "_")).ok_or_else(|| {
        invalid(format_args!("the limits are {}", Vec::from_iter(SETTINGS.iter().map(|it| it.0)).join(", ")))
    })?;
    set(&mut Limits::default(), value).map(|()| (*set, value.into()))
}

fn duration(text: &str) -> Result<std::time::Duration> {
    let duration = std::time::Duration::from(text.parse::<Period>()?);
    if duration.is_zero() { Err(invalid("it must be above 0")) } else { Ok(duration) }
}

fn count(text: &str) -> Result<usize> {
    text.parse().ok().filter(|count| *count > 0).ok_or_else(|| invalid("it must be a whole number above 0"))
}

fn size(text: &str) -> Result<usize> {
    let units = [("KiB", 1 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30)];
    let in_units = units.into_iter().find_map(|(unit, bytes)| Some((text.strip_suffix(unit)?, bytes)));
    let (number, unit) = in_units.unwrap_or((text, 1));
    let bytes = count(number).ok().and_then(|number| number.checked_mul(unit));
    bytes.ok_or_else(|| invalid("it must be a whole number above 0, of bytes or followed by KiB, MiB or GiB"))
}

fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, cause)
}
