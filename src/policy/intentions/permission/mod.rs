//! A permission, compiled to judge the [readings](super::readings) of a request.
//!
//! Servers also differ in what they take for equal: a path in another case, one of several values of a header. Where
//! they disagree about a criterion, a deny matches and an allow does not.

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

pub(super) struct CompiledPermission {
    pub(super) action: Action,
    path: Option<PathRule>,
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

    /// Whether it covers `request`, read as having this `method` and `path`.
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
        // Flask upper-cases the method, and most frameworks answer a HEAD by running the GET handler.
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
