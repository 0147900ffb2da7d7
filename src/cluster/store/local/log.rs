//! The recent commits from which a store answers its change feed.

use std::collections::VecDeque;

use crate::parts::store::Commit;

/// Bounded in count and in bytes. A reader that falls further behind reloads.
pub(super) struct Log {
    commits: VecDeque<Commit>,
    bytes: usize,
    /// The last revision that is no longer here.
    last_dropped: u64,
}

impl Log {
    const MAX_COMMITS: usize = 4096;
    const MAX_BYTES: usize = 16 << 20;

    pub(super) fn starting_after(revision: u64) -> Self {
        Self {
            commits: VecDeque::new(),
            bytes: 0,
            last_dropped: revision,
        }
    }

    pub(crate) fn push(&mut self, commit: Commit) {
        self.bytes += commit_size(&commit);
        self.commits.push_back(commit);
        while (self.commits.len() > Self::MAX_COMMITS || self.bytes > Self::MAX_BYTES)
            && let Some(oldest) = self.commits.pop_front()
        {
            self.bytes -= commit_size(&oldest);
            self.last_dropped = oldest.revision;
        }
    }

    /// The commits after `revision`, or `None` if some of them are forgotten.
    pub(crate) fn after(&self, revision: u64) -> Option<Vec<Commit>> {
        let start = self
            .commits
            .partition_point(|commit| commit.revision <= revision);
        (revision >= self.last_dropped).then(|| self.commits.range(start..).cloned().collect())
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
