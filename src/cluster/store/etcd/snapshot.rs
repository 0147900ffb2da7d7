//! Takes a snapshot: reads everything under the prefix, in pages, at one revision.

use prost::Message;

use super::{header_revision, keys::Keys, members::EtcdMembers, pb};
use crate::{
    parts::store::Snapshot,
    runtime::error::{ErrorKind, Result},
};

/// The target size of a page. etcd limits a page only by its number of keys, so that number is
/// adjusted after each page.
const PAGE_BYTES: usize = 2 << 20;
const FIRST_PAGE_KEYS: usize = 256;
/// This limit is high, because etcd walks the rest of its index for every page.
const MAX_PAGE_KEYS: usize = 8192;

/// Reads all keys. If etcd compacts the revision that is being read, starts again from etcd's
/// current revision, at most twice. That needs no backoff, because etcd is healthy.
pub(super) async fn read_snapshot(members: &EtcdMembers, keys: &Keys) -> Result<Snapshot> {
    for _ in 0..2 {
        match read_pages(members, keys).await {
            // `Conflict` means that the revision has been compacted.
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            snapshot => return snapshot,
        }
    }
    read_pages(members, keys).await
}

async fn read_pages(members: &EtcdMembers, keys: &Keys) -> Result<Snapshot> {
    // Revision 0 asks for the current revision, which the first page then fixes.
    let mut snapshot = Snapshot::new(0, Vec::new());
    let mut start_key = keys.prefix().clone();
    let mut limit = FIRST_PAGE_KEYS;
    loop {
        let request = pb::RangeRequest {
            key: start_key.clone(),
            range_end: keys.end(),
            limit: limit as i64,
            revision: snapshot.revision.cast_signed(),
            count_only: false,
        };
        let page = match members
            .send_idempotent(|channel| channel.range(request.clone()))
            .await
        {
            Err(error) if error.kind() == ErrorKind::TooLarge && limit > 1 => {
                limit = limit.div_ceil(16);
                continue;
            }
            page => page?,
        };
        if snapshot.revision == 0 {
            snapshot.revision = header_revision(page.header);
        }
        limit =
            (limit * PAGE_BYTES / page.encoded_len().max(1)).clamp(1, MAX_PAGE_KEYS.min(4 * limit));
        // The next page starts at the smallest key after the last one.
        let next = page
            .kvs
            .last()
            .filter(|_| page.more)
            .map(|last| [&last.key[..], &[0]].concat());
        snapshot
            .entries
            .extend(page.kvs.into_iter().filter_map(|stored| keys.entry(stored)));
        match next {
            Some(next) => start_key = next.into(),
            None => return Ok(snapshot),
        }
    }
}
