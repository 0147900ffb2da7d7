//! The paths to which an ejection applies.
//!
//! An application that fails on `/report` may still serve `/orders`. If every instance were ejected
//! for all paths, one broken handler would send the whole service's traffic to its failover.

/// The most paths that a scope lists. Beyond that, it covers everything under their common prefix.
const MAX_PATHS: usize = 4;
/// Paths are compared by at most this many bytes.
const MAX_PATH_BYTES: usize = 256;

/// A set of paths, generalised from the paths on which requests have failed.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum PathScope {
    Exact(Vec<Vec<u8>>),
    /// Every path that starts with these whole segments.
    Prefix(Vec<u8>),
}

impl Default for PathScope {
    fn default() -> Self {
        Self::Exact(Vec::new())
    }
}

/// Returns the part of `path` that a scope looks at.
pub(super) fn significant_part(path: &str) -> &[u8] {
    &path.as_bytes()[..path.len().min(MAX_PATH_BYTES)]
}

impl PathScope {
    pub(super) fn covers(&self, path: &[u8]) -> bool {
        match self {
            Self::Exact(paths) => paths.iter().any(|listed| listed == path),
            Self::Prefix(prefix) => path.starts_with(prefix),
        }
    }

    /// Widens the scope so that it covers `path`.
    pub(super) fn add(&mut self, path: &[u8]) {
        if self.covers(path) {
            return;
        }
        let prefix = match self {
            Self::Exact(paths) if paths.len() < MAX_PATHS => return paths.push(path.to_vec()),
            Self::Exact(paths) => paths
                .iter()
                .fold(path, |prefix, other| common_segments(prefix, other)),
            Self::Prefix(prefix) => common_segments(path, prefix),
        };
        *self = Self::Prefix(prefix.to_vec());
    }
}

/// Returns the longest start of `path` that ends in a slash, and that `other` starts with too.
fn common_segments<'a>(path: &'a [u8], other: &[u8]) -> &'a [u8] {
    let common = path.iter().zip(other).take_while(|(a, b)| a == b).count();
    let last_slash = path[..common].iter().rposition(|byte| *byte == b'/');
    &path[..last_slash.map_or(0, |index| index + 1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scope_of(paths: &[&str]) -> PathScope {
        let mut scope = PathScope::default();
        for path in paths {
            scope.add(path.as_bytes());
        }
        scope
    }

    #[test]
    fn a_few_paths_stand_only_for_themselves() {
        let scope = scope_of(&["/a", "/b", "/a", "/c", "/d", "/d"]);
        assert!(scope.covers(b"/b"));
        assert!(!scope.covers(b"/b/1"));
        assert!(!scope.covers(b"/e"));
    }

    #[test]
    fn many_paths_stand_for_the_segments_that_they_share() {
        let mut scope = scope_of(&["/a/b/11", "/a/b/12", "/a/b/13", "/a/b/14", "/a/b/15"]);
        assert_eq!(scope, PathScope::Prefix("/a/b/".into()));
        scope.add(b"/a/bc");
        assert_eq!(scope, PathScope::Prefix("/a/".into()));
        scope.add(b"*");
        assert!(scope.covers(b"/anything"));
    }
}
