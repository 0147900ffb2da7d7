//! Matches a permission's path criterion (`PathExact`, `PathPrefix` or `PathRegex`) against one
//! *reading* of a request's path, that is, one way in which an application server could interpret
//! it.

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
    /// The path that is forwarded to the application.
    pub(crate) sent: &'a str,
    /// The path as a server that percent-decodes would interpret it, in the form that
    /// [`minimize_escapes`] produces. `None` represents a server that routes on `sent` without
    /// decoding it.
    pub(crate) decoded: Option<&'a str>,
}

/// A permission's path criterion. The permission's action is included because a deny rule matches
/// more loosely than an allow rule.
pub(super) struct PathRule {
    action: Action,
    pattern: PathPattern,
}

enum PathPattern {
    Exact(PathForms),
    Prefix(PathForms),
    Regex {
        original: Regex,
        /// The regex adapted for matching decoded paths, or `None` if the adapted regex is too
        /// large to compile.
        decoded: Option<Regex>,
    },
}

/// A rule's path, precomputed in each of the forms that request paths are compared in.
struct PathForms {
    /// The path as it is written in the config entry.
    original: String,
    /// The path after [`normalize_escapes`].
    normalized: String,
    /// The path after [`minimize_escapes`].
    decoded: String,
    /// Like `decoded`, but with `%2F` and `%5C` turned into `/`, for servers that decode those too.
    decoded_with_slashes: String,
}

impl PathRule {
    /// Compiles the path criterion in `criteria`, or returns `None` if there is none.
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

    /// Returns whether the rule matches the undecoded path.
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

    /// Returns whether an allow rule matches `path`, which is a decoded reading of `sent`.
    fn matches_for_allow(&self, sent: &str, path: &str) -> bool {
        match &self.pattern {
            // A rule that allows exactly the path that was sent also allows every reading of that
            // path.
            PathPattern::Exact(rule) => path == rule.decoded || self.matches_as_sent(sent),
            PathPattern::Prefix(rule) => {
                rule.decoded_forms().any(|prefix| path.starts_with(prefix))
            }
            PathPattern::Regex { original, decoded } => {
                // A pattern that explicitly accepts escapes, such as `[a-z%0-9]+`, also allows the
                // text that they decode to.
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

    /// Returns whether a deny rule matches the decoded `path`.
    ///
    /// The comparison ignores case, as Express and ASP.NET do, and ignores a trailing slash, as
    /// many routers do.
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
            // Fail closed if the regex could not be adapted for decoded paths.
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

/// Returns `path` without a trailing slash or escaped newline. Python routers ignore a trailing
/// newline, because `$` in their regexes also matches before one.
fn trim_path_end(path: &str) -> &str {
    let path = path.strip_suffix("%0A").unwrap_or(path);
    path.strip_suffix('/')
        .filter(|rest| !rest.is_empty())
        .unwrap_or(path)
}

/// Adapts `regex` for matching decoded paths, by minimising the escapes in its literal text. For a
/// deny, the literal text also becomes case-insensitive.
///
/// Character classes are left unchanged. If they became case-insensitive too, a deny of `.*[A-Z].*`
/// would match every path that contains a letter.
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

/// Rewrites each literal in `expression` as described for [`regex_for_decoded_paths`].
fn rewrite_literals(expression: Hir, action: Action) -> Hir {
    let rewrite_all = |parts: Vec<Hir>| {
        parts
            .into_iter()
            .map(|part| rewrite_literals(part, action))
            .collect()
    };
    match expression.kind().clone() {
        HirKind::Literal(Literal(bytes)) => {
            // Leave a literal with `%2E` unchanged, so that a rule about escaped dots does not
            // start matching every dot.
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

/// Returns an expression that matches `byte`, case-insensitively for a deny.
fn byte_class(byte: u8, action: Action) -> Hir {
    let mut class = ClassBytes::new([ClassBytesRange::new(byte, byte)]);
    if action == Action::Deny {
        class.case_fold_simple();
    }
    Hir::class(Class::Bytes(class))
}
