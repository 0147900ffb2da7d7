//! Matches a permission's header criterion against every value that an application server could
//! read for that header.

use std::borrow::Cow;

use http::header::{COOKIE, HOST};

use crate::{
    model::{
        Action,
        config::http_match::{HeaderMatch, RequestHead},
    },
    policy::intentions::readings::is_same_cgi_name,
};

/// Returns whether `rule` matches `request`. `action` is the action of the rule's permission. A
/// deny rule matches if any value that a server could read for the header matches. An allow rule
/// matches only if every such value does.
pub(super) fn matches(rule: &HeaderMatch, action: Action, request: RequestHead<'_>) -> bool {
    let mut outcomes = alternative_values(rule, request)
        .into_iter()
        .map(|value| rule.matches_value(&value));
    // A match on only a part of the value (see `matches_part`) can get a request denied, but never
    // allowed. For an allow rule with `Invert` set, a partial match stops the rule from matching.
    // For a deny rule without `Invert`, a partial match makes the rule match.
    match action {
        Action::Allow => {
            rule.matches(request)
                && outcomes.all(|matched| matched)
                && !(rule.invert && matches_part(rule, request))
        }
        Action::Deny => {
            rule.matches(request)
                || outcomes.any(|matched| matched)
                || (!rule.invert && matches_part(rule, request))
        }
    }
}

/// Returns the values that a server could read for the rule's header, besides the comma-joined
/// value that `HeaderMatch::matches` checks. The list is empty unless the header is repeated or is
/// sent under a name that `is_same_cgi_name` treats as equal, such as `x_role` for `x-role`.
fn alternative_values<'a>(rule: &HeaderMatch, request: RequestHead<'a>) -> Vec<Cow<'a, [u8]>> {
    let name = rule.name();
    let fields = || {
        request
            .headers
            .iter()
            .filter(|(other, _)| is_same_cgi_name(other.as_str(), name.as_str()))
    };
    if fields().nth(1).is_none() && fields().all(|(other, _)| other == name) {
        return Vec::new();
    }
    let values: Vec<_> = fields().map(|(_, value)| value.as_bytes()).collect();
    // HTTP/2 clients split their cookies over several header fields, and servers join them again.
    if name == COOKIE {
        return vec![values.join(&b"; "[..]).into()];
    }
    // Go and servlet containers read the first value, some servers read the last, and WSGI and
    // Node.js join all values.
    let joined = [",", ", "].map(|separator| values.join(separator.as_bytes()).into());
    values
        .into_iter()
        .map(Cow::Borrowed)
        .chain(joined)
        .collect()
}

/// Returns whether `rule` matches a part of the header's value that a server may use by itself: the
/// bare host name of `Host`, or one item of a comma-separated list. Ignores the rule's `Invert`
/// setting.
fn matches_part(rule: &HeaderMatch, request: RequestHead<'_>) -> bool {
    matches_virtual_host(rule, request) || matches_list_item(rule, request)
}

/// Returns whether `rule` matches one item of a comma-separated value. In HTTP, `a, b` on one
/// header line is equivalent to two lines, and a server may split the value again.
fn matches_list_item(rule: &HeaderMatch, request: RequestHead<'_>) -> bool {
    let fields = request
        .headers
        .iter()
        .filter(|(name, _)| is_same_cgi_name(name.as_str(), rule.name().as_str()));
    let lists = fields
        .map(|(_, value)| value.as_bytes())
        .filter(|value| value.contains(&b','));
    lists
        .flat_map(|list| list.split(|byte| *byte == b','))
        .any(|item| rule.matches_ignoring_invert(item.trim_ascii(), rule.ignore_case))
}

/// Returns whether `rule` is for the `Host` header and matches the host as virtual hosting reads
/// it: in lower case, and without the port or a trailing dot. Ignores the rule's `Invert` setting.
fn matches_virtual_host(rule: &HeaderMatch, request: RequestHead<'_>) -> bool {
    if rule.name() != HOST {
        return false;
    }
    let Some(authority) = request.joined_header(&HOST) else {
        return false;
    };
    let authority = String::from_utf8_lossy(&authority).to_ascii_lowercase();
    let authority = authority.rsplit('@').next().unwrap_or_default();
    let host_and_port = authority
        .rsplit_once(':')
        .filter(|(_, port)| !port.ends_with(']'));
    let host = host_and_port
        .map_or(authority, |(host, _)| host)
        .trim_end_matches('.');
    // The `true` argument is `ignore_case`, because host names are case-insensitive.
    [authority, host]
        .iter()
        .any(|name| rule.matches_ignoring_invert(name.as_bytes(), true))
}
