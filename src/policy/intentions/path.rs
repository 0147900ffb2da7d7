//! Transformations of URL paths. The `normalize` module applies some of them to the request that is
//! forwarded. The `readings` and `permission` modules use them to model what application servers do
//! to a path.

use std::{borrow::Cow, fmt::Write};

/// Returns whether `path` contains `%2F` or `%5C`, in either case.
pub(super) fn has_escaped_slash(path: &str) -> bool {
    path.split('%')
        .skip(1)
        .any(|rest| escaped_byte(rest).is_some_and(is_slash))
}

/// Decodes `%2F` and `%5C`.
pub(super) fn unescape_slashes(path: &str) -> Cow<'_, str> {
    unescape(path, is_slash)
}

/// Decodes the escapes of unreserved characters, turns `\` into `/`, and resolves `.` and `..`
/// segments.
pub(super) fn canonicalize(path: &str) -> Cow<'_, str> {
    if !path.contains(['%', '\\']) && !path.contains("/.") {
        return path.into();
    }
    let decoded = unescape(path, is_unreserved).replace('\\', "/");
    // Servlet containers drop `;parameters` before they resolve dots, so treat `..;x` as `..`.
    resolve_segments(&decoded, without_parameters).into()
}

/// Returns whether any server could find a `.` or `..` segment in `path`, after it has decoded the
/// escapes, split at slashes or backslashes, and dropped `;parameters`.
pub(super) fn has_dot_segment(path: &str) -> bool {
    unescape(path, |byte| is_slash(byte) || matches!(byte, b'.' | b';'))
        .split(['/', '\\'])
        .any(|segment| matches!(without_parameters(segment), "." | ".."))
}

/// Replaces each run of slashes with a single slash.
pub(super) fn merge_slashes(path: &str) -> Cow<'_, str> {
    if !path.contains("//") {
        return path.into();
    }
    let mut merged = String::with_capacity(path.len());
    for character in path.chars() {
        if character != '/' || !merged.ends_with('/') {
            merged.push(character);
        }
    }
    merged.into()
}

/// Resolves the segments `.` and `..`.
pub(super) fn resolve_dots(path: &str) -> Cow<'_, str> {
    if path.contains("/.") {
        resolve_segments(path, |segment| segment).into()
    } else {
        path.into()
    }
}

/// Removes `;parameters` from each segment, as servlet containers do.
pub(super) fn drop_parameters(path: &str) -> Cow<'_, str> {
    if !path.contains(';') {
        return path.into();
    }
    path.split('/')
        .map(without_parameters)
        .collect::<Vec<_>>()
        .join("/")
        .into()
}

/// Returns the text before the first `;`.
pub(super) fn without_parameters(text: &str) -> &str {
    text.split(';').next().unwrap_or_default()
}

/// Normalises percent-escapes as in RFC 3986, section 6.2.2.
///
/// A reserved character such as `:` keeps its escaped or unescaped form, because a router that does
/// not decode paths distinguishes `:` from `%3A`.
pub(super) fn normalize_escapes(path: &str) -> Cow<'_, str> {
    rewrite_escapes(path, is_unreserved)
}

/// Decodes every escape whose character may appear literally in a path segment. All paths that
/// decode to the same segments give the same result.
pub(super) fn minimize_escapes(path: &str) -> Cow<'_, str> {
    rewrite_escapes(path, is_allowed_in_segment)
}

/// Returns whether every `%` starts a well-formed escape other than `%00`.
///
/// A stray `%` is dangerous because it can combine with decoded text into a new escape: `%%361`
/// decodes to `%61`.
pub(super) fn has_valid_escapes(path: &str) -> bool {
    path.split('%')
        .skip(1)
        .all(|rest| escaped_byte(rest).is_some_and(|byte| byte != 0))
}

/// Decodes the escapes of the bytes that `should_decode` accepts, converts the remaining escapes to
/// upper case, and escapes every byte that is not allowed in a URL path.
fn rewrite_escapes(path: &str, should_decode: fn(u8) -> bool) -> Cow<'_, str> {
    let is_allowed = |byte| byte == b'/' || is_allowed_in_segment(byte);
    if path.bytes().all(is_allowed) {
        return path.into();
    }
    let mut output = String::with_capacity(path.len());
    let mut position = 0;
    while let Some(&first) = path.as_bytes().get(position) {
        let escaped = if first == b'%' {
            escaped_byte(&path[position + 1..])
        } else {
            None
        };
        let byte = escaped.unwrap_or(first);
        if escaped.map_or(is_allowed(first), should_decode) {
            output.push(byte.into());
        } else {
            _ = write!(output, "%{byte:02X}");
        }
        position += if escaped.is_some() { 3 } else { 1 };
    }
    output.into()
}

/// Resolves dot segments. `segment_name` extracts the part of a segment that is compared with `.`
/// and `..`.
fn resolve_segments(path: &str, segment_name: fn(&str) -> &str) -> String {
    let mut segments = Vec::new();
    let mut ends_in_dots = false;
    for segment in path.split('/').skip(1) {
        ends_in_dots = matches!(segment_name(segment), "." | "..");
        match segment_name(segment) {
            "." => {}
            ".." => _ = segments.pop(),
            _ => segments.push(segment),
        }
    }
    segments.extend(ends_in_dots.then_some(""));
    format!("/{}", segments.join("/"))
}

/// Decodes the escapes of the ASCII bytes that `should_decode` accepts. The result is not decoded a
/// second time.
fn unescape(path: &str, should_decode: fn(u8) -> bool) -> Cow<'_, str> {
    let Some((head, tail)) = path.split_once('%') else {
        return path.into();
    };
    let mut decoded = head.to_owned();
    for rest in tail.split('%') {
        let (first, skipped) = escaped_byte(rest)
            .filter(|byte| should_decode(*byte))
            .map_or(('%', 0), |byte| (byte.into(), 2));
        decoded.push(first);
        decoded.push_str(&rest[skipped..]);
    }
    decoded.into()
}

/// Parses the two hex digits at the start of `text` as a byte.
fn escaped_byte(text: &str) -> Option<u8> {
    let digits = text
        .get(..2)
        .filter(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
    u8::from_str_radix(digits, 16).ok()
}

fn is_slash(byte: u8) -> bool {
    byte == b'/' || byte == b'\\'
}

fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)
}

/// Returns whether `byte` may appear unescaped in a path segment (`pchar` in RFC 3986).
fn is_allowed_in_segment(byte: u8) -> bool {
    is_unreserved(byte) || b"!$&'()*+,;=:@".contains(&byte)
}
