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
    policy::intentions::path::{fewest_escapes, normal_escapes, unescape_slashes},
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
    Exact(Spellings),
    Prefix(Spellings),
    Regex {
        written: Regex,
        /// For decoded paths. `None` if it is too large to compile.
        decoded: Option<Regex>,
    },
}

/// A rule's path, in each form that a request's path is compared in.
struct Spellings {
    written: String,
    normal: String,
    decoded: String,
    /// `decoded`, for a server that decodes `%2F` too.
    with_slashes: String,
}

impl PathRule {
    /// `None` if `criteria` say nothing of the path.
    pub(super) fn new(criteria: &HttpMatch, action: Action) -> Option<Self> {
        let pattern = if let Some(path) = &criteria.path_exact {
            PathPattern::Exact(Spellings::of(path))
        } else if let Some(path) = &criteria.path_prefix {
            PathPattern::Prefix(Spellings::of(path))
        } else {
            let written = criteria.path_regex()?.clone();
            PathPattern::Regex {
                decoded: for_decoded_paths(&written, action),
                written,
            }
        };
        Some(Self { action, pattern })
    }

    pub(super) fn matches(&self, PathReading { sent, decoded }: PathReading<'_>) -> bool {
        match (decoded, self.action) {
            (None, _) => self.matches_as_sent(sent),
            (Some(decoded), Action::Allow) => self.allows(sent, decoded),
            (Some(decoded), Action::Deny) => self.denies(decoded),
        }
    }

    fn matches_as_sent(&self, sent: &str) -> bool {
        match &self.pattern {
            PathPattern::Exact(rule) => normal_escapes(sent) == rule.normal,
            PathPattern::Prefix(rule) => {
                sent.starts_with(&rule.written) || normal_escapes(sent).starts_with(&rule.normal)
            }
            PathPattern::Regex { written, .. } => written.is_match(sent.as_bytes()),
        }
    }

    fn allows(&self, sent: &str, path: &str) -> bool {
        match &self.pattern {
            // Whoever allows exactly this spelling allows whatever the server reads in it.
            PathPattern::Exact(rule) => path == rule.decoded || self.matches_as_sent(sent),
            PathPattern::Prefix(rule) => rule.all_decoded().any(|prefix| path.starts_with(prefix)),
            PathPattern::Regex { written, decoded } => {
                // A pattern that provides for escapes, as `[a-z%0-9]+` does, allows what they decode to.
                let allows_escapes =
                    || written.as_str().contains('%') && path == fewest_escapes(sent);
                [written]
                    .into_iter()
                    .chain(decoded)
                    .any(|regex| regex.is_match(path.as_bytes()))
                    || (allows_escapes() && self.matches_as_sent(sent))
            }
        }
    }

    /// Express and ASP.NET ignore the case of a path, and many routers ignore a final slash.
    fn denies(&self, path: &str) -> bool {
        let bare = without_ending(path);
        match &self.pattern {
            PathPattern::Exact(rule) => rule
                .all_decoded()
                .any(|exact| bare.eq_ignore_ascii_case(without_ending(exact))),
            PathPattern::Prefix(rule) => rule.all_decoded().any(|prefix| {
                path.get(..prefix.len())
                    .is_some_and(|start| start.eq_ignore_ascii_case(prefix))
                    || prefix
                        .strip_suffix('/')
                        .is_some_and(|directory| bare.eq_ignore_ascii_case(directory))
            }),
            PathPattern::Regex { decoded: None, .. } => true,
            PathPattern::Regex {
                written,
                decoded: Some(decoded),
            } => [path, bare].into_iter().any(|path| {
                decoded.is_match(path.as_bytes())
                    || decoded.is_match(path.to_ascii_lowercase().as_bytes())
                    || written.is_match(&Cow::from(percent_decode_str(path)))
            }),
        }
    }
}

impl Spellings {
    fn of(written: &str) -> Self {
        let decoded = fewest_escapes(written);
        Self {
            written: written.into(),
            normal: normal_escapes(written).into(),
            with_slashes: unescape_slashes(&decoded).replace('\\', "/"),
            decoded: decoded.into(),
        }
    }

    fn all_decoded(&self) -> impl Iterator<Item = &str> {
        [&*self.decoded, &*self.with_slashes].into_iter()
    }
}

/// `path` without a final slash or newline. Python's routers ignore the newline, because `$` matches before one.
fn without_ending(path: &str) -> &str {
    let path = path.strip_suffix("%0A").unwrap_or(path);
    path.strip_suffix('/')
        .filter(|rest| !rest.is_empty())
        .unwrap_or(path)
}

/// `regex` with its literal text spelt with the fewest escapes. For a deny, that text also matches in any case.
///
/// Character classes stay as they are, or a deny of `.*[A-Z].*` would cover every path.
fn for_decoded_paths(regex: &Regex, action: Action) -> Option<Regex> {
    let parsed = ParserBuilder::new()
        .unicode(false)
        .utf8(false)
        .build()
        .parse(regex.as_str())
        .ok()?;
    let respelt = respell_literals(parsed, action).to_string();
    RegexBuilder::new(&respelt)
        .unicode(false)
        .nest_limit(1000)
        .build()
        .ok()
}

fn respell_literals(expression: Hir, action: Action) -> Hir {
    let each = |parts: Vec<Hir>| {
        parts
            .into_iter()
            .map(|part| respell_literals(part, action))
            .collect()
    };
    match expression.kind().clone() {
        HirKind::Literal(Literal(bytes)) => {
            // A rule about escaped dots must not become one about every dot.
            let text = str::from_utf8(&bytes)
                .ok()
                .filter(|text| !text.to_ascii_uppercase().contains("%2E"));
            let Some(text) = text else { return expression };
            let letters = Vec::from_iter(
                fewest_escapes(text)
                    .bytes()
                    .map(|byte| letter(byte, action)),
            );
            Hir::concat(letters)
        }
        HirKind::Repetition(repetition) => Hir::repetition(Repetition {
            sub: respell_literals(*repetition.sub, action).into(),
            ..repetition
        }),
        HirKind::Capture(capture) => respell_literals(*capture.sub, action),
        HirKind::Concat(parts) => Hir::concat(each(parts)),
        HirKind::Alternation(parts) => Hir::alternation(each(parts)),
        HirKind::Empty | HirKind::Class(_) | HirKind::Look(_) => expression,
    }
}

fn letter(byte: u8, action: Action) -> Hir {
    let mut class = ClassBytes::new([ClassBytesRange::new(byte, byte)]);
    if action == Action::Deny {
        class.case_fold_simple();
    }
    Hir::class(Class::Bytes(class))
}
