//! Parsing and formatting of durations in Go's syntax, which Consul uses.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::document::{Document, Value};
use crate::runtime::error::{Error, Quoted, Result, ensure, error};

/// A duration in Consul's syntax, such as `10s`, `1m30s` or `1.5h`. In JSON, a bare number is also
/// accepted and means nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Period(pub(crate) Duration);

impl Period {
    /// Refuses a non-zero timeout below 1 ms. A bare number is read as nanoseconds, so such a value
    /// is most likely a mistake: someone who writes `15` does not mean 15 ns.
    pub(crate) fn check_timeout(self) -> Result<()> {
        ensure!(
            self.0.is_zero() || self.0 >= Duration::from_millis(1),
            Invalid,
            "{:?} is under 1ms; a bare number is nanoseconds, so write a unit, as in \"15s\"",
            self.0
        );
        Ok(())
    }
}

impl FromStr for Period {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = if text == "0" {
            Some(0)
        } else {
            parse_nanoseconds(text)
        };
        let invalid = || {
            error!(
                Invalid,
                "{} is not a duration such as \"10s\" or \"1m30s\"",
                Quoted(text)
            )
        };
        parsed
            .map(|nanoseconds| Self(Duration::from_nanos(nanoseconds)))
            .ok_or_else(invalid)
    }
}

/// Parses a Go duration string into nanoseconds.
///
/// Returns `None` if the text is malformed or exceeds the range of Go's `time.Duration`, about 292
/// years. That limit ensures that adding the duration to a time cannot overflow.
fn parse_nanoseconds(mut rest: &str) -> Option<u64> {
    let is_number_char = |ch: char| ch.is_ascii_digit() || ch == '.';
    let mut total = 0.0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|ch| !is_number_char(ch))?);
        let (unit, tail) = tail.split_at(tail.find(is_number_char).unwrap_or(tail.len()));
        let scale = match unit {
            "ns" => 1.0,
            "us" | "µs" | "μs" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            "m" => 60e9,
            "h" => 3600e9,
            _ => return None,
        };
        total += number.parse::<f64>().ok()? * scale;
        if tail.is_empty() {
            return (total < i64::MAX as f64).then(|| total.round() as u64);
        }
        rest = tail;
    }
}

impl From<Period> for Duration {
    fn from(period: Period) -> Self {
        period.0
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}s", self.0.as_secs_f64())
    }
}

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Document::deserialize(deserializer)?.value {
            Value::Text(text) => text.parse(),
            Value::Number(number) => format!("{number}ns").parse(),
            _ => Err(error!(Invalid, "expected a duration such as \"10s\"")),
        }
        .map_err(de::Error::custom)
    }
}
