//! Applies a resolver's hash policies to one call, and generates the cookies that they ask for.

use std::net::IpAddr;

use http::{
    HeaderMap, HeaderValue,
    header::{COOKIE, HOST, SET_COOKIE},
};

use super::stable_hash::{combine, hash_bytes};
use crate::model::config::{
    hash_policy::{AUTHORITY, CookieConfig, HashField, HashPolicy, PATH},
    http_match::RequestHead,
};

/// The result of applying hash policies to a call.
#[derive(Default)]
pub(crate) struct CallHash {
    /// The key to look up in a hash table, or `None` if no policy found anything to hash.
    pub(crate) key: Option<u64>,
    /// The cookies that were generated for the call, and that its response must set.
    new_cookies: Vec<NewCookie>,
}

struct NewCookie {
    name: String,
    value_hash: u64,
    set_cookie: HeaderValue,
}

impl CallHash {
    /// Applies `policies` in order. `request` is `None` for a TCP connection. `source_ip` is called
    /// only if a policy needs the address.
    pub(crate) fn new(
        policies: &[HashPolicy],
        request: Option<RequestHead<'_>>,
        source_ip: impl Fn() -> IpAddr,
    ) -> Self {
        let mut call = Self::default();
        for policy in policies {
            let name = policy.field_value.as_str();
            let hash = match (policy.field, request) {
                (None, _) => Some(hash_ip(source_ip())),
                (Some(_), None) => None,
                (Some(HashField::Header), Some(request)) => hash_header(request, name),
                (Some(HashField::QueryParameter), Some(request)) => hash_parameter(request, name),
                (Some(HashField::Cookie), Some(request)) => hash_cookie(request.headers, name)
                    .or_else(|| call.generate_cookie(name, &policy.cookie_config)),
            };
            if let Some(hash) = hash {
                call.key = Some(call.key.map_or(hash, |key| combine(key, hash)));
            }
            if policy.terminal && call.key.is_some() {
                break;
            }
        }
        call
    }

    /// Adds the generated cookies to a response's `headers`.
    ///
    /// A cookie that the response sets already is left alone. It comes from the application, or from
    /// a peer's gateway that chose the instance by it, and replacing it would break either.
    pub(crate) fn set_cookies(self, headers: &mut HeaderMap) {
        for cookie in self.new_cookies {
            let is_set = headers.get_all(SET_COOKIE).iter().any(|header| {
                split_cookie(header.as_bytes())
                    .is_some_and(|(name, _)| name == cookie.name.as_bytes())
            });
            if !is_set {
                headers.append(SET_COOKIE, cookie.set_cookie);
            }
        }
    }

    /// Generates the cookie `name` if `config` asks for that, and returns the hash of its value.
    fn generate_cookie(&mut self, name: &str, config: &CookieConfig) -> Option<u64> {
        if let Some(cookie) = self.new_cookies.iter().find(|cookie| cookie.name == name) {
            return Some(cookie.value_hash);
        }
        if !config.generates_cookie() {
            return None;
        }
        // The value only selects an endpoint, so it does not have to be secret.
        let value = format!("{:016x}", fastrand::u64(..));
        let mut set_cookie = format!("{name}={value}");
        if !config.ttl.0.is_zero() {
            set_cookie += &format!("; Max-Age={}", config.ttl.0.as_secs());
        }
        if !config.path.is_empty() {
            set_cookie += &format!("; Path={}", config.path);
        }
        set_cookie += "; HttpOnly";
        let value_hash = hash_bytes(value.as_bytes());
        self.new_cookies.push(NewCookie {
            name: name.to_owned(),
            value_hash,
            set_cookie: HeaderValue::try_from(set_cookie).ok()?,
        });
        Some(value_hash)
    }
}

fn hash_ip(ip: IpAddr) -> u64 {
    match ip.to_canonical() {
        IpAddr::V4(ip) => hash_bytes(&ip.octets()),
        IpAddr::V6(ip) => hash_bytes(&ip.octets()),
    }
}

/// Hashes all the values of the header `name`. Their order does not matter.
fn hash_header(request: RequestHead<'_>, name: &str) -> Option<u64> {
    if name == PATH {
        return Some(hash_bytes(
            request.uri.path_and_query()?.as_str().as_bytes(),
        ));
    }
    // HTTP/2 carries the host in the URI, and HTTP/1.1 usually in a header.
    if name == AUTHORITY || name.eq_ignore_ascii_case(HOST.as_str()) {
        let host = match request.uri.authority() {
            Some(authority) => authority.as_str().as_bytes(),
            None => request.headers.get(HOST)?.as_bytes(),
        };
        return Some(hash_bytes(host));
    }
    let values = request.headers.get_all(name).into_iter();
    values
        .map(|value| hash_bytes(value.as_bytes()))
        .reduce(u64::wrapping_add)
}

/// Hashes the value of the first query parameter called `name`, without percent-decoding.
fn hash_parameter(request: RequestHead<'_>, name: &str) -> Option<u64> {
    let pairs = request.uri.query()?.split('&');
    pairs
        .map(|pair| pair.split_once('=').unwrap_or((pair, "")))
        .find(|(other, _)| *other == name)
        .map(|(_, value)| hash_bytes(value.as_bytes()))
}

/// Hashes the value of the first cookie called `name` that is not empty.
fn hash_cookie(headers: &HeaderMap, name: &str) -> Option<u64> {
    let lists = headers.get_all(COOKIE).into_iter();
    lists
        .flat_map(|list| list.as_bytes().split(|byte| *byte == b';'))
        .filter_map(split_cookie)
        .find(|(other, value)| *other == name.as_bytes() && !value.is_empty())
        .map(|(_, value)| hash_bytes(value))
}

/// Splits `name=value`, and removes any quotes around the value.
fn split_cookie(pair: &[u8]) -> Option<(&[u8], &[u8])> {
    let equals = pair.iter().position(|byte| *byte == b'=')?;
    let value = match pair[equals + 1..].trim_ascii() {
        [b'"', unquoted @ .., b'"'] => unquoted,
        value => value,
    };
    Some((pair[..equals].trim_ascii(), value))
}
