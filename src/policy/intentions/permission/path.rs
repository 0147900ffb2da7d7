//! A permission's criterion on the path.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;
use regex::bytes::{Regex, RegexBuilder};
use regex_syntax::{
    ParserBuilder,
    hir::{Class, ClassBytes, ClassBytesRange, Hir, HirKind, Literal, Repetition},
};

use crate::{
    model::{Action, config::http_match::HttpMatch},
    policy::intentions::path::{minimize_escapes, normalize_escapes, unescape_slashes},
};

/// One reading of a request's path.
#[derive(Clone, Copy)]
pub(crate) struct PathReading<'a> {
    /// The path that is passed on to the application.
    pub(crate) sent: &'a str,
    /// What a server that decodes makes of it, spelt with the fewest escapes. `None` for a server that routes by
    /// `sent` itself.
    pub(crate) decoded: Option<&'a str>,
}

pub(super) struct PathRule {
    action: Action,
    pattern: PathPattern,
}

enum PathPattern {
    Exact(PathForms),
    Prefix(PathForms),
    Regex {
        original: Regex,
        /// For decoded paths. `None` if it is too large to compile.
        decoded: Option<Regex>,
    },
}

/// A rule's path, in each form that a request's path is compared in.
struct PathForms {
    original: String,
    normalized: String,
    decoded: String,
    /// `decoded`, for a server that decodes `%2F` too.
    decoded_with_slashes: String,
}

impl PathRule {
    /// `None` if `criteria` say nothing of the path.
    pub(super) fn new(criteria: &HttpMatch, action: Action) -> Option<Self> {
        let pattern = if let Some(path) = &criteria.path_exact {
            PathPattern::Exact(PathForms::new(path))
        } else if let Some(path) = &criteria.path_prefix {
            PathPattern::Prefix(PathForms::new(path))
        } else {
            let original = criteria.path_regex()?.clone();
            PathPattern::Regex {
                decoded: regex_for_decoded_paths(&original, action),
                original,
            }
        };
        Some(Self { action, pattern })
    }

    pub(super) fn matches(&self, PathReading { sent, decoded }: PathReading<'_>) -> bool {
        match (decoded, self.action) {
            (None, _) => self.matches_as_sent(sent),
            (Some(decoded), Action::Allow) => self.matches_for_allow(sent, decoded),
            (Some(decoded), Action::Deny) => self.matches_for_deny(decoded),
        }
    }

    fn matches_as_sent(&self, sent: &str) -> bool {
        match &self.pattern {
            PathPattern::Exact(rule) => normalize_escapes(sent) == rule.normalized,
            PathPattern::Prefix(rule) => {
                sent.starts_with(&rule.original)
                    || normalize_escapes(sent).starts_with(&rule.normalized)
            }
            PathPattern::Regex { original, .. } => original.is_match(sent.as_bytes()),
        }
    }

    fn matches_for_allow(&self, sent: &str, path: &str) -> bool {
        match &self.pattern {
            // Whoever allows exactly this spelling allows whatever the server reads in it.
            PathPattern::Exact(rule) => path == rule.decoded || self.matches_as_sent(sent),
            PathPattern::Prefix(rule) => {
                rule.decoded_forms().any(|prefix| path.starts_with(prefix))
            }
            PathPattern::Regex { original, decoded } => {
                // A pattern that provides for escapes, as `[a-z%0-9]+` does, allows what they decode to.
                let allows_escapes =
                    || original.as_str().contains('%') && path == minimize_escapes(sent);
                [original]
                    .into_iter()
                    .chain(decoded)
                    .any(|regex| regex.is_match(path.as_bytes()))
                    || (allows_escapes() && self.matches_as_sent(sent))
            }
        }
    }

    /// Express and ASP.NET ignore the case of a path, and many routers ignore a final slash.
    fn matches_for_deny(&self, path: &str) -> bool {
        let trimmed = trim_path_end(path);
        match &self.pattern {
            PathPattern::Exact(rule) => rule
                .decoded_forms()
                .any(|exact| trimmed.eq_ignore_ascii_case(trim_path_end(exact))),
            PathPattern::Prefix(rule) => rule.decoded_forms().any(|prefix| {
                path.get(..prefix.len())
                    .is_some_and(|start| start.eq_ignore_ascii_case(prefix))
                    || prefix
                        .strip_suffix('/')
                        .is_some_and(|directory| trimmed.eq_ignore_ascii_case(directory))
            }),
            PathPattern::Regex { decoded: None, .. } => true,
            PathPattern::Regex {
                original,
                decoded: Some(decoded),
            } => [path, trimmed].into_iter().any(|path| {
                decoded.is_match(path.as_bytes())
                    || decoded.is_match(path.to_ascii_lowercase().as_bytes())
                    || original.is_match(&Cow::from(percent_decode_str(path)))
            }),
        }
    }
}

impl PathForms {
    fn new(original: &str) -> Self {
        let decoded = minimize_escapes(original);
        Self {
            original: original.into(),
            normalized: normalize_escapes(original).into(),
            decoded_with_slashes: unescape_slashes(&decoded).replace('\\', "/"),
            decoded: decoded.into(),
        }
    }

    fn decoded_forms(&self) -> impl Iterator<Item = &str> {
        [&*self.decoded, &*self.decoded_with_slashes].into_iter()
    }
}

/// `path` without a final slash or newline. Python's routers ignore the newline, because `$` matches before one.
fn trim_path_end(path: &str) -> &str {
    let path = path.strip_suffix("%0A").unwrap_or(path);
    path.strip_suffix('/')
        .filter(|rest| !rest.is_empty())
        .unwrap_or(path)
}

/// `regex` with its literal text spelt with the fewest escapes. For a deny, that text also matches in any case.
///
/// Character classes stay as they are, or a deny of `.*[A-Z].*` would cover every path.
fn regex_for_decoded_paths(regex: &Regex, action: Action) -> Option<Regex> {
    let parsed = ParserBuilder::new()
        .unicode(false)
        .utf8(false)
        .build()
        .parse(regex.as_str())
        .ok()?;
    let rewritten = rewrite_literals(parsed, action).to_string();
    RegexBuilder::new(&rewritten)
        .unicode(false)
        .nest_limit(1000)
        .build()
        .ok()
}

fn rewrite_literals(expression: Hir, action: Action) -> Hir {
    let rewrite_all = |parts: Vec<Hir>| {
        parts
            .into_iter()
            .map(|part| rewrite_literals(part, action))
            .collect()
    };
    match expression.kind().clone() {
        HirKind::Literal(Literal(bytes)) => {
            // A rule about escaped dots must not become one about every dot.
            let text = str::from_utf8(&bytes)
                .ok()
                .filter(|text| !text.to_ascii_uppercase().contains("%2E"));
            let Some(text) = text else { return expression };
            let classes = minimize_escapes(text)
                .bytes()
                .map(|byte| byte_class(byte, action))
                .collect();
            Hir::concat(classes)
        }
        HirKind::Repetition(repetition) => Hir::repetition(Repetition {
            sub: rewrite_literals(*repetition.sub, action).into(),
            ..repetition
        }),
        HirKind::Capture(capture) => rewrite_literals(*capture.sub, action),
        HirKind::Concat(parts) => Hir::concat(rewrite_all(parts)),
        HirKind::Alternation(parts) => Hir::alternation(rewrite_all(parts)),
        HirKind::Empty | HirKind::Class(_) | HirKind::Look(_) => expression,
    }
}

fn byte_class(byte: u8, action: Action) -> Hir {
    let mut class = ClassBytes::new([ClassBytesRange::new(byte, byte)]);
    if action == Action::Deny {
        class.case_fold_simple();
    }
    Hir::class(Class::Bytes(class))
}
