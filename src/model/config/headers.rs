//! The header modifications that a route or a split applies to requests and responses.

use std::collections::BTreeMap;

use http::{HeaderMap, HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};

use crate::{
    model::is_default,
    runtime::error::{Error, Quoted, Result, ResultExt, ensure, error, try_map_items},
};

/// The headers that may not be modified, because they control message framing or the connection, or
/// identify the destination or the caller.
const RESERVED_HEADERS: [&str; 8] = [
    "connection",
    "content-length",
    "host",
    "keep-alive",
    "te",
    "transfer-encoding",
    "upgrade",
    "x-forwarded-client-cert",
];

/// A `RequestHeaders` or `ResponseHeaders` block, as written in a config entry.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct HeaderEdits {
    #[serde(skip_serializing_if = "is_default")]
    add: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    set: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    remove: Vec<String>,
}

/// One validated header modification.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum HeaderEdit {
    Remove(HeaderName),
    /// Appends a value, and keeps the header's existing values.
    Add(HeaderName, HeaderValue),
    /// Replaces all of the header's existing values.
    Set(HeaderName, HeaderValue),
}

impl HeaderEdits {
    /// Validates the modifications and returns them in the order in which they apply: `Remove`,
    /// `Add`, then `Set`.
    pub(crate) fn parse(&self) -> Result<Vec<HeaderEdit>> {
        let mut edits = try_map_items("Remove", &self.remove, |name| {
            parse_header_name(name).map(HeaderEdit::Remove)
        })?;
        for (name, value) in &self.add {
            edits.push(HeaderEdit::Add(
                parse_header_name(name).at("Add")?,
                parse_header_value(value).at("Add")?,
            ));
        }
        for (name, value) in &self.set {
            edits.push(HeaderEdit::Set(
                parse_header_name(name).at("Set")?,
                parse_header_value(value).at("Set")?,
            ));
        }
        Ok(edits)
    }
}

impl HeaderEdit {
    /// Applies the modification to `headers`. Fails if the map cannot hold another header.
    pub(crate) fn apply(&self, headers: &mut HeaderMap) -> Result<()> {
        let too_many_headers = |_| error!(TooLarge, "the message has too many headers");
        match self {
            Self::Remove(name) => _ = headers.remove(name),
            Self::Add(name, value) => {
                _ = headers
                    .try_append(name, value.clone())
                    .map_err(too_many_headers)?
            }
            Self::Set(name, value) => {
                _ = headers
                    .try_insert(name, value.clone())
                    .map_err(too_many_headers)?
            }
        }
        Ok(())
    }
}

/// Parses a header name, and refuses the names in `RESERVED_HEADERS`.
fn parse_header_name(text: &str) -> Result<HeaderName> {
    let name: HeaderName = text
        .parse()
        .map_err(|_| error!(Invalid, "{} is not a header name", Quoted(text)))?;
    ensure!(
        !RESERVED_HEADERS.contains(&name.as_str()),
        Invalid,
        "the header {name} cannot be changed"
    );
    Ok(name)
}

/// Parses a header value. A value that contains an Envoy variable, such as
/// `%DOWNSTREAM_REMOTE_ADDRESS%`, is refused, because meshpact does not expand variables.
fn parse_header_value(text: &str) -> Result<HeaderValue, Error> {
    let mut between_percents = text
        .split('%')
        .skip(1)
        .take(text.matches('%').count().saturating_sub(1));
    // A variable has the form `%NAME%` or `%NAME(argument)%`. The name must have at least three
    // characters, so that percent-encoded text such as `%AB%CD` does not count as a variable.
    let is_variable = |part: &str| {
        let name = part.split('(').next().unwrap_or_default();
        name.len() > 2
            && name
                .bytes()
                .all(|byte| byte.is_ascii_uppercase() || byte == b'_')
    };
    ensure!(
        !between_percents.any(is_variable),
        Unsupported,
        "{} contains one of Envoy's variables, which are not supported",
        Quoted(text)
    );
    text.parse()
        .map_err(|_| error!(Invalid, "{} is not a header value", Quoted(text)))
}
