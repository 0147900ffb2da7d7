//! Patches, with which two meshpact clusters send only the part of a resource that has changed.
//!
//! A service is a list of encoded instances, and the service list is a list of names. A patch says
//! which runs of elements to copy from the previous value, and carries the other elements itself.

use std::ops::Range;

use bytes::{Buf, Bytes};
use foldhash::HashMap;
use prost::{
    Message,
    encoding::{self, DecodeContext},
};

use super::{
    MAX_SEND_BYTES,
    decode::{MAX_DECODE_BYTES, decode_bounded},
    pb,
};
use crate::runtime::persistent_map::differing_ranges;

/// A smaller value is always sent whole.
const MIN_PATCHED_BYTES: usize = 1024;

/// Returns the encoded patch that turns `old` into `new`, or `None` if it would not save half of the
/// bytes or would be too large.
pub(crate) fn between(old: &Bytes, new: &Bytes) -> Option<Bytes> {
    if new.len() < MIN_PATCHED_BYTES {
        return None;
    }
    let old_elements = elements(old)?;
    let new_elements = elements(new)?;
    let (removed, added) = differing_ranges(&old_elements, &new_elements);
    let size = |elements: &[&[u8]]| elements.iter().map(|element| element.len()).sum::<usize>();
    let mut pieces = Pieces::default();
    let mut offset = size(&old_elements[..removed.start]);
    pieces.copy(0, offset);
    let mut offsets = HashMap::default();
    for element in &old_elements[removed] {
        offsets.insert(*element, offset);
        offset += element.len();
    }
    for element in &new_elements[added] {
        match offsets.get(element) {
            Some(offset) => pieces.copy(*offset, element.len()),
            None => pieces.insert(element),
        }
    }
    pieces.copy(offset, old.len() - offset);
    let patch = pb::Patch {
        pieces: pieces.finish(),
        crc32: crc32fast::hash(new),
    };
    (patch.encoded_len() < MAX_DECODE_BYTES.min(new.len() / 2))
        .then(|| patch.encode_to_vec().into())
}

/// Applies `patch` to `old`. Returns `None` if the patch is malformed or was made for another value, or if
/// the result is too large to have been sent whole.
pub(crate) fn apply(old: &[u8], patch: &Bytes) -> Option<Bytes> {
    let patch: pb::Patch = decode_bounded(patch.clone()).ok()?;
    let mut parts = Vec::new();
    for piece in &patch.pieces {
        let from_start = old.get(piece.copy_from as usize..)?;
        parts.extend([from_start.get(..piece.copy_length as usize)?, &piece.insert]);
    }
    if parts.iter().map(|part| part.len() as u64).sum::<u64>() > MAX_SEND_BYTES as u64 {
        return None;
    }
    let new = parts.concat();
    (crc32fast::hash(&new) == patch.crc32).then(|| new.into())
}

/// Splits a protobuf message into its fields, each with its tag.
fn elements(mut rest: &[u8]) -> Option<Vec<&[u8]>> {
    let mut elements = Vec::new();
    while rest.has_remaining() {
        let start = rest;
        let (number, wire_type) = encoding::decode_key(&mut rest).ok()?;
        encoding::skip_field(wire_type, number, &mut rest, DecodeContext::default()).ok()?;
        elements.push(&start[..start.len() - rest.len()]);
    }
    Some(elements)
}

/// The pieces of a patch that is being made. Adjacent ranges are merged.
#[derive(Default)]
struct Pieces(Vec<(Range<usize>, Vec<u8>)>);

impl Pieces {
    fn copy(&mut self, from: usize, length: usize) {
        match self.0.last_mut() {
            Some((copied, inserted)) if inserted.is_empty() && copied.end == from => {
                copied.end += length;
            }
            _ => self.0.push((from..from + length, Vec::new())),
        }
    }

    /// Must follow a call to [`copy`](Self::copy).
    fn insert(&mut self, bytes: &[u8]) {
        if let Some((_, inserted)) = self.0.last_mut() {
            inserted.extend_from_slice(bytes);
        }
    }

    fn finish(self) -> Vec<pb::Piece> {
        let pieces = self.0.into_iter().map(|(copied, inserted)| pb::Piece {
            copy_from: copied.start as u32,
            copy_length: copied.len() as u32,
            insert: inserted.into(),
        });
        pieces.collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cluster::peering::protocol::wire::encode;

    fn list(numbers: &[u32]) -> Bytes {
        let names: Vec<_> = numbers.iter().map(|n| format!("{n:040}")).collect();
        encode::list(&names).bytes
    }

    proptest! {
        #[test]
        fn a_patch_carries_only_the_changed_elements_and_fits_only_its_base(
            edits in prop::collection::vec((0..190_usize, prop::option::of(1000..2000_u32)), 1..6),
        ) {
            let old: Vec<u32> = (0..200).collect();
            let mut new = old.clone();
            for (position, inserted) in &edits {
                match inserted {
                    Some(number) => new.insert(*position, *number),
                    None => _ = new.remove(*position),
                }
            }
            let patch = between(&list(&old), &list(&new)).unwrap();
            prop_assert!(patch.len() < 64 * (edits.len() + 1));
            prop_assert_eq!(apply(&list(&old), &patch), Some(list(&new)));
            prop_assert_eq!(apply(&list(&Vec::from_iter(1..201)), &patch), None);
        }
    }

    #[test]
    fn a_patch_cannot_build_more_than_could_be_sent_whole() {
        let old = vec![0; 1 << 20];
        let piece = pb::Piece {
            copy_from: 0,
            copy_length: 1 << 20,
            insert: Bytes::new(),
        };
        let patch = |count: usize| pb::Patch {
            pieces: vec![piece.clone(); count],
            crc32: crc32fast::hash(&old.repeat(count)),
        };
        let applied = |count| apply(&old, &patch(count).encode_to_vec().into());
        assert!(applied(8).is_some());
        assert_eq!(applied(9), None);
    }
}
