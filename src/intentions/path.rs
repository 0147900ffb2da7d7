//! The steps by which a path is rewritten, and the ways in which an application might read one.

use std::borrow::Cow;

pub(super) fn has_escaped_slash(path: &str) -> bool {
    path.split('%').skip(1).any(|rest| escaped_byte(rest).is_some_and(is_slash))
}

pub(super) fn unescape_slashes(path: &str) -> Cow<'_, str> {
    unescape(path, is_slash)
}

/// Decodes what needs no escape, turns `\` into `/`, and resolves `.` and `..`.
pub(super) fn canonical(path: &str) -> Cow<'_, str> {
    if !path.contains(['%', '\\']) && !path.contains("/.") {
        return path.into();
    }
    let plain = unescape(path, |byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte));
    resolve_dots(&plain.replace('\\', "/")).into()
}

pub(super) fn merge_slashes(path: &str) -> Cow<'_, str> {
    if !path.contains("//") {
        return path.into();
    }
    let mut after_slash = false;
    path.chars()
        .filter(|letter| !(std::mem::replace(&mut after_slash, *letter == '/') && after_slash))
        .collect()
}

/// What a framework that merges slashes or decodes them could take `path` for. Empty for most paths.
pub(super) fn other_readings(path: &str) -> Vec<String> {
    if !path.contains("//") && !has_escaped_slash(path) {
        return Vec::new();
    }
    let decoded = unescape_slashes(path).replace('\\', "/");
    let merged = merge_slashes(&decoded).into_owned();
    // Merging and resolving give different paths in different orders, and some resolve nothing.
    let resolved_first = merge_slashes(&resolve_dots(&decoded)).into_owned();
    vec![merge_slashes(path).into_owned(), resolve_dots(&merged), resolved_first, merged, decoded]
}

fn resolve_dots(path: &str) -> String {
    let mut kept = Vec::new();
    let mut ends_in_dots = false;
    for segment in path.split('/').skip(1) {
        // Servlet containers drop `;parameters` first, so `..;x` climbs too.
        let bare = segment.split(';').next().unwrap_or_default();
        ends_in_dots = bare == "." || bare == "..";
        match bare {
            "." => {}
            ".." => _ = kept.pop(),
            _ => kept.push(segment),
        }
    }
    kept.extend(ends_in_dots.then_some(""));
    format!("/{}", kept.join("/"))
}

/// Decodes, once, the escapes of the ASCII bytes that are `wanted`.
fn unescape(path: &str, wanted: impl Fn(u8) -> bool) -> Cow<'_, str> {
    let Some((head, tail)) = path.split_once('%') else { return path.into() };
    let mut plain = head.to_owned();
    for rest in tail.split('%') {
        let (first, skipped) =
            escaped_byte(rest).filter(|byte| wanted(*byte)).map_or(('%', 0), |byte| (byte.into(), 2));
        plain.push(first);
        plain.push_str(&rest[skipped..]);
    }
    plain.into()
}

/// Whether every `%` starts an escape other than `%00`. A stray one could join what is decoded
/// after it into a new escape, as in `%%361`.
pub(super) fn escapes_are_sound(path: &str) -> bool {
    path.split('%').skip(1).all(|rest| escaped_byte(rest).is_some_and(|byte| byte != 0))
}

/// The byte that the two hex digits at the start of `text` stand for.
fn escaped_byte(text: &str) -> Option<u8> {
    let digits = text.get(..2).filter(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
    u8::from_str_radix(digits, 16).ok()
}

fn is_slash(byte: u8) -> bool {
    byte == b'/' || byte == b'\\'
}
