//! Takes a snapshot: reads everything under the store's key prefix, in pages, at one etcd revision.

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
/// The most keys in one page. The limit is high so that there are few pages, because etcd walks its
/// index to the end of the range for every page.
const MAX_PAGE_KEYS: usize = 8192;

/// Reads all keys. If etcd compacts the revision that is being read, starts again from etcd's
/// current revision, at most twice. Those retries need no backoff, because etcd is healthy.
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
    // The first page is requested at revision 0, which means etcd's current revision. Later pages
    // are requested at the revision that the first page reports.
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
        // Scale the number of keys towards `PAGE_BYTES`, growing by at most four times per page.
        limit =
            (limit * PAGE_BYTES / page.encoded_len().max(1)).clamp(1, MAX_PAGE_KEYS.min(4 * limit));
        // The next page starts at the smallest key after this page's last key.
        let next_key = page
            .kvs
            .last()
            .filter(|_| page.more)
            .map(|last| [&last.key[..], &[0]].concat());
        snapshot
            .entries
            .extend(page.kvs.into_iter().filter_map(|stored| keys.entry(stored)));
        match next_key {
            Some(next_key) => start_key = next_key.into(),
            None => return Ok(snapshot),
        }
    }
}
