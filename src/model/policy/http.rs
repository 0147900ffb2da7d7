//! The request criteria and header modifications that several kinds of config entry share.

use std::collections::BTreeMap;

use super::{accessors::accessors, entry::default_is_new, fields::Fields};

/// A criterion on one request header, for a [`Permission`](super::Permission) or a
/// [`Route`](super::Route).
#[derive(Clone, Debug)]
pub struct HeaderMatch(pub(super) Fields);

/// A criterion on one query parameter, for a [`Route`](super::Route). Names and values are compared
/// without percent-decoding.
#[derive(Clone, Debug)]
pub struct QueryMatch(pub(super) Fields);

/// The changes that a [`Route`](super::Route) or a [`Split`](super::Split) makes to the headers of
/// a request or a response. Removals apply first, then additions, then replacements.
///
/// `Host`, `x-forwarded-client-cert` and framing headers such as `Content-Length` cannot be
/// changed.
#[derive(Clone, Debug)]
pub struct HeaderEdits(pub(super) Fields);

default_is_new!(HeaderEdits);

/// Declares the constructors and getters of a criterion on a named value. Each line has the form
/// `constructor, getter = "Field";`.
macro_rules! matchers {
    ($($(#[$doc:meta])* $new:ident, $get:ident = $field:literal;)+) => {
        /// Matches if `name` is present, with any value.
        pub fn present(name: &str) -> Self {
            Self(Fields::new().with_text("Name", name).with("Present", true))
        }

        $(
            $(#[$doc])*
            pub fn $new(name: &str, value: &str) -> Self {
                Self(Fields::new().with_text("Name", name).with_text($field, value))
            }

            #[doc = concat!(
                "Returns the value of a criterion made by [`", stringify!($new), "`](Self::", stringify!($new), ")."
            )]
            pub fn $get(&self) -> Option<&str> {
                self.0.text($field)
            }
        )+

        /// Returns the name that the criterion looks for.
        pub fn get_name(&self) -> &str {
            self.0.text("Name").unwrap_or_default()
        }

        /// Returns whether the criterion was made by [`present`](Self::present).
        pub fn get_present(&self) -> bool {
            self.0.get("Present").unwrap_or_default()
        }
    };
}

impl HeaderMatch {
    matchers! {
        /// Matches if the header equals `value`.
        exact, get_exact = "Exact";
        /// Matches if the header starts with `value`.
        prefix, get_prefix = "Prefix";
        /// Matches if the header ends with `value`.
        suffix, get_suffix = "Suffix";
        /// Matches if the header contains `value`.
        contains, get_contains = "Contains";
        /// Matches if the regular expression `value` matches the whole header.
        regex, get_regex = "Regex";
    }

    accessors! {
        /// Sets whether the criterion is negated. A request that lacks the header still does not
        /// match, unless the criterion is [`present`](Self::present).
        invert, get_invert: value(bool) = "Invert";
        /// Sets whether the comparison ignores ASCII case. This cannot go with
        /// [`present`](Self::present) or [`regex`](Self::regex).
        ignore_case, get_ignore_case: value(bool) = "IgnoreCase";
    }
}

impl QueryMatch {
    matchers! {
        /// Matches if the parameter equals `value`.
        exact, get_exact = "Exact";
        /// Matches if the regular expression `value` matches the whole parameter.
        regex, get_regex = "Regex";
    }
}

impl HeaderEdits {
    /// Starts with no changes.
    pub fn new() -> Self {
        Self(Fields::new())
    }

    /// Removes all values of the header `name`.
    #[must_use]
    pub fn remove(self, name: &str) -> Self {
        Self(self.0.push_value("Remove", name.into()))
    }

    /// Appends `value` to the header `name`, and keeps the header's existing values. One
    /// `HeaderEdits` can add only one value to each header, so calling `add` again with the same
    /// `name` replaces `value`.
    #[must_use]
    pub fn add(self, name: &str, value: &str) -> Self {
        Self(self.0.with_key("Add", name, value))
    }

    /// Replaces all values of the header `name` with `value`.
    #[must_use]
    pub fn set(self, name: &str, value: &str) -> Self {
        Self(self.0.with_key("Set", name, value))
    }

    /// Returns the names of the headers to [`remove`](Self::remove).
    pub fn get_remove(&self) -> Vec<&str> {
        self.0.get("Remove").unwrap_or_default()
    }

    /// Returns the values to [`add`](Self::add), by header name.
    pub fn get_add(&self) -> BTreeMap<&str, &str> {
        self.0.get("Add").unwrap_or_default()
    }

    /// Returns the values to [`set`](Self::set), by header name.
    pub fn get_set(&self) -> BTreeMap<&str, &str> {
        self.0.get("Set").unwrap_or_default()
    }
}

/// Declares the criteria that permissions and routes share, for the block at the path `$block`.
macro_rules! request_criteria {
    ($block:literal) => {
        accessors! {
            /// Matches only this path. At most one of the three path criteria may be set.
            path_exact, get_path_exact: text = concat!($block, ".PathExact");
            /// Matches the paths that start with this text, so `/api` also matches `/apiary`.
            path_prefix, get_path_prefix: text = concat!($block, ".PathPrefix");
            /// Matches the paths that this regular expression matches in full.
            path_regex, get_path_regex: text = concat!($block, ".PathRegex");
            /// Replaces the criteria on headers. A request must meet all of them.
            headers, get_headers: list(HeaderMatch, header) = concat!($block, ".Header");
        }

        /// Matches the requests that have one of these methods. An empty list is refused, because
        /// it would match every method.
        ///
        #[doc = concat!("In a file, this field is `", $block, ".Methods`.")]
        #[must_use]
        pub fn methods(self, methods: impl IntoIterator<Item = ::http::Method>) -> Self {
            let path = concat!($block, ".Methods");
            let names: Vec<_> = methods.into_iter().map(|name| name.to_string()).collect();
            if names.is_empty() {
                let error = $crate::runtime::error::error!(Invalid, "at least one is required");
                return Self(self.0.refuse(error.at(path)));
            }
            Self(self.0.with(path, names))
        }

        /// Returns what [`methods`](Self::methods) sets. The list is empty if every method matches.
        pub fn get_methods(&self) -> Vec<::http::Method> {
            let names: Vec<&str> = self.0.get(concat!($block, ".Methods")).unwrap_or_default();
            names.iter().filter_map(|name| name.parse().ok()).collect()
        }
    };
}

pub(super) use request_criteria;
