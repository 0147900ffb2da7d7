//! The criteria with which routes and intention permissions match HTTP requests. Regular
//! expressions, header names and methods are parsed when the config entry is deserialized.

use std::{borrow::Cow, str::FromStr};

use http::{HeaderMap, HeaderName, Method, Uri, header::HOST};
use regex::bytes::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use crate::{
    model::{impl_traits_via_text, is_default},
    runtime::error::{Error, Quoted, Result, ensure, error, try_map_items},
};

/// The HTTP methods that a `Methods` list may contain.
pub(crate) static KNOWN_METHODS: [Method; 9] = [
    Method::GET,
    Method::HEAD,
    Method::POST,
    Method::PUT,
    Method::PATCH,
    Method::DELETE,
    Method::CONNECT,
    Method::OPTIONS,
    Method::TRACE,
];

/// The parts of a request that criteria are matched against.
#[derive(Clone, Copy)]
pub(crate) struct RequestHead<'a> {
    pub(crate) method: &'a Method,
    pub(crate) uri: &'a Uri,
    pub(crate) headers: &'a HeaderMap,
}

/// The `HTTP` block of a route's `Match` or of an intention's permission. A request matches if it
/// meets every criterion that is set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct HttpMatch {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) path_exact: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) path_prefix: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    path_regex: Option<AnchoredRegex>,
    #[serde(skip_serializing_if = "is_default")]
    methods: Vec<KnownMethod>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) header: Vec<HeaderMatch>,
    /// Criteria on query parameters. They are allowed in routes, but not in intentions.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) query_param: Vec<QueryMatch>,
    /// Not supported. Declared so that `validate` can refuse it with a specific error.
    #[serde(skip_serializing)]
    case_insensitive: bool,
}

/// A criterion on one query parameter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct QueryMatch {
    name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    present: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    exact: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    regex: Option<AnchoredRegex>,
}

/// A criterion on one header.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct HeaderMatch {
    name: ParsedHeaderName,
    #[serde(default, skip_serializing_if = "is_default")]
    present: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    exact: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    prefix: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    suffix: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    contains: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    regex: Option<AnchoredRegex>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) invert: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) ignore_case: bool,
}

impl HttpMatch {
    /// Returns whether `request`, exactly as given, meets every criterion. This method is for route
    /// selection. Intentions use `policy::intentions::permission` instead, which also considers how
    /// application servers could interpret the request.
    pub(crate) fn matches(&self, request: RequestHead<'_>) -> bool {
        let path = request.uri.path();
        self.path_exact.as_ref().is_none_or(|exact| path == exact)
            && self
                .path_prefix
                .as_ref()
                .is_none_or(|prefix| path.starts_with(prefix))
            && self
                .path_regex
                .as_ref()
                .is_none_or(|regex| regex.compiled.is_match(path.as_bytes()))
            && (self.methods.is_empty()
                || self.methods.iter().any(|method| method.0 == request.method))
            && self.header.iter().all(|header| header.matches(request))
            && self
                .query_param
                .iter()
                .all(|parameter| parameter.matches(request.uri))
    }

    pub(crate) fn path_regex(&self) -> Option<&Regex> {
        self.path_regex.as_ref().map(|regex| &regex.compiled)
    }

    pub(crate) fn methods(&self) -> impl Iterator<Item = &Method> {
        self.methods.iter().map(|method| &method.0)
    }

    /// Refuses a `PathExact` or `PathPrefix` that no normalised request path can match. A deny rule
    /// with such a path would protect nothing.
    pub(crate) fn check_path_can_match(&self) -> Result<()> {
        let Some(path) = self.matched_prefix() else {
            return Ok(());
        };
        let field = if self.path_exact.is_some() {
            "PathExact"
        } else {
            "PathPrefix"
        };
        ensure!(
            !path.contains(['?', '#']),
            Invalid.at(field),
            "{} would never match, because a path ends at ? or #; \
             write them as %3F and %23 if they are part of it",
            Quoted(path)
        );
        let unescaped = path.to_ascii_uppercase().replace("%2E", ".");
        // Skip the last segment of a prefix, because it may be incomplete: the prefix `/.` matches
        // the path `/.git`.
        let mut complete_segments = unescaped
            .rsplit('/')
            .skip(usize::from(self.path_exact.is_none()));
        let has_dot_segment = complete_segments.any(|segment| segment == "." || segment == "..");
        ensure!(
            !has_dot_segment && !path.contains('\\'),
            Invalid.at(field),
            "{} would never match, because normalisation removes \\ and the segments . and ..; \
             write the normalised path instead",
            Quoted(path)
        );
        Ok(())
    }

    /// Returns `PathExact` or `PathPrefix`, whichever is set. Every matching path starts with this
    /// text.
    pub(crate) fn matched_prefix(&self) -> Option<&str> {
        self.path_exact.as_deref().or(self.path_prefix.as_deref())
    }

    /// Returns a warning if `PathExact` or `PathPrefix` contains `*`. The `*` is matched literally,
    /// so a deny rule whose author meant it as a wildcard would let the requests through.
    pub(super) fn warning(&self) -> Option<String> {
        let paths = [
            ("PathExact", &self.path_exact),
            ("PathPrefix", &self.path_prefix),
        ];
        paths.into_iter().find_map(|(field, path)| {
            let path = Quoted(path.as_ref().filter(|path| path.contains('*'))?);
            Some(format!(
                "the * in {field} {path} matches only a literal *; \
                 use PathPrefix without it, or PathRegex"
            ))
        })
    }

    pub(super) fn validate(&self) -> Result<()> {
        ensure!(
            !self.case_insensitive,
            Unsupported.at("CaseInsensitive"),
            "is not supported; use a PathRegex that starts with (?i)"
        );
        let path_fields_set = [
            self.path_exact.is_some(),
            self.path_prefix.is_some(),
            self.path_regex.is_some(),
        ];
        ensure!(
            count_true(path_fields_set) <= 1,
            Invalid,
            "at most one of PathExact, PathPrefix and PathRegex may be given"
        );
        for (field, path) in [
            ("PathExact", &self.path_exact),
            ("PathPrefix", &self.path_prefix),
        ] {
            ensure!(
                path.as_ref().is_none_or(|path| path.starts_with('/')),
                Invalid.at(field),
                "must start with /"
            );
        }
        try_map_items(
            "Methods",
            self.methods.iter().enumerate(),
            |(index, method)| {
                ensure!(
                    !self.methods[..index].contains(method),
                    Invalid,
                    "{} is listed twice",
                    method.0
                );
                Ok(())
            },
        )?;
        try_map_items("Header", &self.header, HeaderMatch::validate)?;
        try_map_items("QueryParam", &self.query_param, QueryMatch::validate)?;
        Ok(())
    }
}

impl QueryMatch {
    /// Returns whether the first query parameter with this name meets the criterion. Names and
    /// values are compared without percent-decoding.
    fn matches(&self, uri: &Uri) -> bool {
        let mut pairs = uri
            .query()
            .unwrap_or_default()
            .split('&')
            .map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        pairs
            .find(|(name, _)| *name == self.name)
            .is_some_and(|(_, value)| {
                self.exact.as_ref().is_none_or(|exact| exact == value)
                    && self
                        .regex
                        .as_ref()
                        .is_none_or(|regex| regex.compiled.is_match(value.as_bytes()))
            })
    }

    fn validate(&self) -> Result<()> {
        let matchers = count_true([self.present, self.exact.is_some(), self.regex.is_some()]);
        ensure!(
            matchers == 1,
            Invalid,
            "exactly one of Present, Exact and Regex is required"
        );
        Ok(())
    }
}

impl HeaderMatch {
    pub(crate) fn name(&self) -> &HeaderName {
        &self.name.parsed
    }

    /// Returns whether `request` meets the criterion. Repeated headers are joined with commas
    /// first.
    pub(crate) fn matches(&self, request: RequestHead<'_>) -> bool {
        match request.joined_header(self.name()) {
            Some(value) => self.matches_value(&value),
            // An absent header matches only an inverted `Present`. It fails every other matcher,
            // whether inverted or not.
            None => self.present && self.invert,
        }
    }

    /// Returns whether `value` meets the criterion, with `IgnoreCase` and `Invert` applied.
    pub(crate) fn matches_value(&self, value: &[u8]) -> bool {
        self.matches_ignoring_invert(value, self.ignore_case) != self.invert
    }

    /// Returns whether `value` meets the criterion, without applying `Invert`.
    pub(crate) fn matches_ignoring_invert(&self, value: &[u8], ignore_case: bool) -> bool {
        let equals = |part: &[u8], expected: &String| {
            if ignore_case {
                part.eq_ignore_ascii_case(expected.as_bytes())
            } else {
                part == expected.as_bytes()
            }
        };
        if let Some(exact) = &self.exact {
            equals(value, exact)
        } else if let Some(prefix) = &self.prefix {
            value
                .get(..prefix.len())
                .is_some_and(|head| equals(head, prefix))
        } else if let Some(suffix) = &self.suffix {
            value
                .len()
                .checked_sub(suffix.len())
                .is_some_and(|start| equals(&value[start..], suffix))
        } else if let Some(part) = &self.contains {
            value
                .windows(part.len().max(1))
                .any(|window| equals(window, part))
        } else {
            self.regex
                .as_ref()
                .map_or(self.present, |regex| regex.compiled.is_match(value))
        }
    }

    fn validate(&self) -> Result<()> {
        let text_matchers = count_true(
            [&self.exact, &self.prefix, &self.suffix, &self.contains].map(Option::is_some),
        );
        let matchers = text_matchers + count_true([self.present, self.regex.is_some()]);
        ensure!(
            matchers == 1,
            Invalid,
            "exactly one of Present, Exact, Prefix, Suffix, Contains and Regex is required"
        );
        ensure!(
            !self.ignore_case || text_matchers == 1,
            Invalid.at("IgnoreCase"),
            "cannot go with Present or Regex"
        );
        Ok(())
    }
}

impl<'a> RequestHead<'a> {
    /// Returns the values of the header `name` joined with commas, or `None` if the header is
    /// absent.
    pub(crate) fn joined_header(self, name: &HeaderName) -> Option<Cow<'a, [u8]>> {
        // HTTP/2 carries the host in the URI instead of a `Host` header. A rule must match in the
        // same way for every HTTP version.
        if let Some(authority) = self.uri.authority().filter(|_| name == HOST) {
            return Some(authority.as_str().as_bytes().into());
        }
        let mut values = self.headers.get_all(name).into_iter();
        let mut joined = Cow::Borrowed(values.next()?.as_bytes());
        for value in values {
            joined.to_mut().push(b',');
            joined.to_mut().extend_from_slice(value.as_bytes());
        }
        Some(joined)
    }
}

pub(super) fn count_true<const N: usize>(flags: [bool; N]) -> usize {
    flags.into_iter().filter(|flag| *flag).count()
}

/// A regular expression that must match the whole input.
#[derive(Clone, Debug)]
struct AnchoredRegex {
    /// The pattern as written, without the anchors.
    source: String,
    compiled: Regex,
}

impl FromStr for AnchoredRegex {
    type Err = Error;

    fn from_str(source: &str) -> Result<Self> {
        // Match bytes rather than Unicode. Otherwise `.*` would not match invalid UTF-8, and such a
        // byte could be used to evade a deny rule.
        let compile = |pattern: &str| {
            RegexBuilder::new(pattern)
                .unicode(false)
                .size_limit(1 << 20)
                .build()
                .map_err(|cause| {
                    let cause = cause.to_string();
                    let summary = cause
                        .lines()
                        .last()
                        .unwrap_or_default()
                        .trim_start_matches("error: ");
                    error!(
                        Invalid,
                        "{} is not a usable regular expression: {summary}",
                        Quoted(source)
                    )
                })
        };
        // Compile the pattern without the anchors first. An unbalanced pattern such as `a)|(b`
        // would be valid inside the group, and would escape the anchors.
        compile(source)?;
        Ok(Self {
            source: source.into(),
            compiled: compile(&format!(r"\A(?:{source})\z"))?,
        })
    }
}

/// A header name, with its original spelling for serialization. `:authority` is parsed as `Host`.
#[derive(Clone, Debug)]
struct ParsedHeaderName {
    source: String,
    parsed: HeaderName,
}

impl FromStr for ParsedHeaderName {
    type Err = Error;

    fn from_str(source: &str) -> Result<Self> {
        let parsed = if source == ":authority" {
            Ok(HOST)
        } else {
            source.parse()
        };
        let parsed =
            parsed.map_err(|_| error!(Invalid, "{} is not a header name", Quoted(source)))?;
        Ok(Self {
            source: source.into(),
            parsed,
        })
    }
}

/// One of `KNOWN_METHODS`, parsed case-insensitively.
#[derive(Clone, Debug)]
struct KnownMethod(Method);

impl FromStr for KnownMethod {
    type Err = Error;

    fn from_str(source: &str) -> Result<Self> {
        let method = KNOWN_METHODS
            .iter()
            .find(|method| method.as_str().eq_ignore_ascii_case(source));
        method.cloned().map(Self).ok_or_else(|| {
            let names = KNOWN_METHODS.each_ref().map(Method::as_str);
            error!(
                Invalid,
                "{} is not one of {}",
                Quoted(source),
                names.join(", ")
            )
        })
    }
}

impl_traits_via_text!(AnchoredRegex.source, ParsedHeaderName.source, KnownMethod.0);
