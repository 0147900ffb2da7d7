//! A permission's criterion on a header, against the values that servers could read.

use std::borrow::Cow;

use http::header::{COOKIE, HOST};

use crate::{
    model::{
        Action,
        config::http_match::{HeaderMatch, RequestHead},
    },
    policy::intentions::readings::is_same_cgi_name,
};

/// A deny matches if `rule` holds for any server, and an allow only if it holds for all.
pub(super) fn matches(rule: &HeaderMatch, action: Action, request: RequestHead<'_>) -> bool {
    let mut outcomes = alternative_values(rule, request)
        .into_iter()
        .map(|value| rule.matches_value(&value));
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

/// What a server could read instead of the header's values joined with commas. Empty for a header that is sent once.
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
    // HTTP/2 clients split their cookies over several fields, and servers put them together again.
    if name == COOKIE {
        return vec![values.join(&b"; "[..]).into()];
    }
    // Go and servlet containers give the first value, others the last, and WSGI and Node.js join them.
    let joined = [",", ", "].map(|separator| values.join(separator.as_bytes()).into());
    values
        .into_iter()
        .map(Cow::Borrowed)
        .chain(joined)
        .collect()
}

/// Whether `rule` accepts a part of the header that a server may look at alone. Disregards `Invert`.
fn matches_part(rule: &HeaderMatch, request: RequestHead<'_>) -> bool {
    matches_virtual_host(rule, request) || matches_list_item(rule, request)
}

/// HTTP makes `a, b` on one line equal to two lines, and a server that is given them joined splits them again.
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
        .any(|item| rule.accepts(item.trim_ascii(), rule.ignore_case))
}

/// Whether `rule` is about the host, and accepts it as virtual hosting reads it: in lower case, and without the port
/// or the final dot. Disregards `Invert`.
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
    [authority, host]
        .iter()
        .any(|name| rule.accepts(name.as_bytes(), true))
}
