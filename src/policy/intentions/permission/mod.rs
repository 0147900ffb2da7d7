//! Matches an intention's L7 permissions against one [reading](super::readings) of a request, that
//! is, one way in which an application server could interpret it. This file matches the method,
//! `path` matches the path, and `header` matches the headers.
//!
//! Application servers also differ in what they consider equal. Some ignore the case of a path, for
//! example, and some read only one value of a repeated header. Where servers could disagree about
//! whether a criterion matches, a deny permission matches and an allow permission does not.

mod header;
pub(crate) mod path;

use http::Method;

use self::path::{PathReading, PathRule};
use crate::model::{
    Action,
    config::{
        http_match::{HeaderMatch, RequestHead},
        intentions::Permission,
    },
};

/// An L7 permission, prepared for matching.
pub(super) struct CompiledPermission {
    pub(super) action: Action,
    path: Option<PathRule>,
    /// The methods that the permission applies to. An empty list matches every method.
    methods: Vec<Method>,
    headers: Vec<HeaderMatch>,
}

impl CompiledPermission {
    pub(crate) fn new(Permission { action, http, .. }: &Permission) -> Self {
        Self {
            action: *action,
            path: PathRule::new(http, *action),
            methods: http.methods().cloned().collect(),
            headers: http.header.clone(),
        }
    }

    /// Returns whether the permission matches `request`, assuming that the application server
    /// interprets the request as having `method` and `path`.
    pub(super) fn matches(
        &self,
        request: RequestHead<'_>,
        method: &Method,
        path: PathReading<'_>,
    ) -> bool {
        self.matches_method(method)
            && self.path.as_ref().is_none_or(|rule| rule.matches(path))
            && self
                .headers
                .iter()
                .all(|rule| header::matches(rule, self.action, request))
    }

    fn matches_method(&self, method: &Method) -> bool {
        // A deny ignores the method's case, and a deny of GET also covers HEAD. Flask converts the
        // method to upper case, and most frameworks serve a HEAD request by running the GET
        // handler.
        let method_is = |name: &str| method.as_str().eq_ignore_ascii_case(name);
        let could_be_read_as = |listed: &Method| {
            method_is(listed.as_str()) || (listed == Method::GET && method_is("HEAD"))
        };
        self.methods.is_empty()
            || match self.action {
                Action::Allow => self.methods.contains(method),
                Action::Deny => self.methods.iter().any(could_be_read_as),
            }
    }
}
