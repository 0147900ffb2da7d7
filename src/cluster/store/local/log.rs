//! The log of recent commits, from which an in-process store serves its change feed.

use std::collections::VecDeque;

use crate::parts::store::Commit;

/// The most recent commits, limited in number and in bytes. A reader that falls further behind has
/// to take a new snapshot.
pub(super) struct Log {
    commits: VecDeque<Commit>,
    /// The total size of the keys and values in `commits`.
    bytes: usize,
    /// The newest revision that the log no longer holds.
    last_dropped_revision: u64,
}

impl Log {
    const MAX_COMMITS: usize = 4096;
    const MAX_BYTES: usize = 16 << 20;

    pub(super) fn starting_after(revision: u64) -> Self {
        Self {
            commits: VecDeque::new(),
            bytes: 0,
            last_dropped_revision: revision,
        }
    }

    pub(crate) fn push(&mut self, commit: Commit) {
        self.bytes += commit_size(&commit);
        self.commits.push_back(commit);
        while (self.commits.len() > Self::MAX_COMMITS || self.bytes > Self::MAX_BYTES)
            && let Some(oldest) = self.commits.pop_front()
        {
            self.bytes -= commit_size(&oldest);
            self.last_dropped_revision = oldest.revision;
        }
    }

    /// Returns the commits after `revision`, or `None` if some of them have been dropped.
    pub(crate) fn commits_after(&self, revision: u64) -> Option<Vec<Commit>> {
        let start = self
            .commits
            .partition_point(|commit| commit.revision <= revision);
        (revision >= self.last_dropped_revision)
            .then(|| self.commits.range(start..).cloned().collect())
    }
}

fn commit_size(commit: &Commit) -> usize {
    let written = commit
        .written
        .iter()
        .map(|entry| entry.key.len() + entry.value.len());
    written
        .chain(commit.deleted.iter().map(|key| key.len()))
        .sum()
}
