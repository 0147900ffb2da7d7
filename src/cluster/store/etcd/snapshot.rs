//! Everything under the prefix, read in pages at one revision.

use prost::Message;

use super::{keys::Keys, members::EtcdMembers, pb, revision_in};
use crate::{
    parts::store::Snapshot,
    runtime::error::{ErrorKind, Result},
};

/// etcd limits a page by its number of keys, so that number follows the size of what has come so far.
const PAGE_BYTES: usize = 2 << 20;
const FIRST_PAGE_KEYS: usize = 256;
/// Not small, since etcd walks the rest of its index for every page.
const MAX_PAGE_KEYS: usize = 8192;

pub(super) async fn take(members: &EtcdMembers, keys: &Keys) -> Result<Snapshot> {
    for _ in 0..2 {
        match read_pages(members, keys).await {
            // Compacted under us.
            Err(error) if error.kind() == ErrorKind::Conflict => {}
            snapshot => return snapshot,
        }
    }
    read_pages(members, keys).await
}

async fn read_pages(members: &EtcdMembers, keys: &Keys) -> Result<Snapshot> {
    let (mut snapshot, mut from, mut limit) = (
        Snapshot::new(0, Vec::new()),
        keys.prefix().clone(),
        FIRST_PAGE_KEYS,
    );
    loop {
        let request = pb::RangeRequest {
            key: from.clone(),
            range_end: keys.end(),
            limit: limit as i64,
            revision: snapshot.revision.cast_signed(),
            count_only: false,
        };
        let page = match members
            .repeatable(|channel| channel.range(request.clone()))
            .await
        {
            Err(error) if error.kind() == ErrorKind::TooLarge && limit > 1 => {
                limit = limit.div_ceil(16);
                continue;
            }
            page => page?,
        };
        if snapshot.revision == 0 {
            snapshot.revision = revision_in(page.header);
        }
        limit =
            (limit * PAGE_BYTES / page.encoded_len().max(1)).clamp(1, MAX_PAGE_KEYS.min(4 * limit));
        let next = page
            .kvs
            .last()
            .filter(|_| page.more)
            .map(|last| [&last.key[..], &[0]].concat());
        snapshot
            .entries
            .extend(page.kvs.into_iter().filter_map(|stored| keys.entry(stored)));
        match next {
            Some(next) => from = next.into(),
            None => return Ok(snapshot),
        }
    }
}
