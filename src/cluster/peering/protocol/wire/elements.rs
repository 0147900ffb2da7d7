//! Finds the *elements* of a message, which are the values of its repeated field number 1, without
//! decoding or copying them. The elements of a service are its instances, and those of the service
//! list are its names.

use std::ops::Range;

use bytes::Buf;
use prost::{
    DecodeError, encoding,
    encoding::{DecodeContext, WireType},
};

use crate::runtime::error::{Result, ResultExt, error};

/// Two messages are compared in blocks of this size, which is much faster than byte by byte. The
/// price is that a few equal elements beside a change count as changed.
const BLOCK_BYTES: usize = 256;

/// A message whose elements have been found already.
#[derive(Clone, Copy)]
pub(super) struct IndexedMessage<'a> {
    pub(super) bytes: &'a [u8],
    /// The offset at which each element ends.
    pub(super) ends: &'a [usize],
}

/// The run of elements in which a new version of a message differs from the old version.
pub(super) struct ElementChange<'a> {
    /// The positions of the old elements that are replaced.
    pub(super) removed: Range<usize>,
    /// The elements that take their place.
    pub(super) added: Vec<&'a [u8]>,
    /// The offset at which each element of the new version ends.
    pub(super) ends: Vec<usize>,
}

/// Iterates over the elements of `message`.
pub(super) fn elements(mut message: &[u8]) -> impl Iterator<Item = Result<&[u8]>> {
    std::iter::from_fn(move || next_element(&mut message).transpose())
}

impl<'a> IndexedMessage<'a> {
    /// Returns the elements at `positions`.
    pub(super) fn elements_at(self, positions: Range<usize>) -> impl Iterator<Item = &'a [u8]> {
        let rest = &self.bytes[self.start_of(positions.start)..];
        elements(rest).flatten().take(positions.len())
    }

    /// Compares this message with its `new` version, and parses only the part that differs.
    /// `check_count` is called with the growing number of elements, and can refuse that number.
    pub(super) fn change_to<'new>(
        self,
        new: &'new [u8],
        check_count: impl Fn(usize) -> Result<()>,
    ) -> Result<ElementChange<'new>> {
        let same_start = equal_bytes(self.bytes.chunks(BLOCK_BYTES), new.chunks(BLOCK_BYTES));
        let first = self.ends.partition_point(|end| *end <= same_start);
        let start = self.start_of(first);
        let mut rest = &new[start..];
        let same_end = equal_bytes(
            self.bytes[start..].rchunks(BLOCK_BYTES),
            rest.rchunks(BLOCK_BYTES),
        );

        let mut added = Vec::new();
        let mut ends = self.ends[..first].to_vec();
        // The position of the first old element of the run with which both versions end.
        let kept_from = loop {
            check_count(ends.len())?;
            // Equal bytes hold equal elements only if they start between two elements in both
            // versions.
            if rest.len() <= same_end
                && let Some(position) = self.position_at(self.bytes.len() - rest.len())
            {
                break position;
            }
            match next_element(&mut rest).at(format_args!("Nodes[{}]", ends.len()))? {
                Some(element) => added.push(element),
                None => break self.ends.len(),
            }
            ends.push(new.len() - rest.len());
        };
        let kept_ends = self.ends[kept_from..].iter();
        ends.extend(kept_ends.map(|end| end + new.len() - self.bytes.len()));
        check_count(ends.len())?;
        Ok(ElementChange {
            removed: first..kept_from,
            added,
            ends,
        })
    }

    /// Returns the offset that follows the first `count` elements.
    fn start_of(self, count: usize) -> usize {
        self.ends[..count].last().copied().unwrap_or(0)
    }

    /// Returns how many elements precede `offset`, or `None` unless one of them ends there.
    fn position_at(self, offset: usize) -> Option<usize> {
        Some(self.ends.binary_search(&offset).ok()? + 1)
    }
}

/// Returns the total size of the blocks with which both sequences start.
fn equal_bytes<'a>(
    old: impl Iterator<Item = &'a [u8]>,
    new: impl Iterator<Item = &'a [u8]>,
) -> usize {
    let equal = old.zip(new).take_while(|(old, new)| old == new);
    equal.map(|(block, _)| block.len()).sum()
}

/// Advances `rest` past its next element, and returns that element. Skips any other field.
fn next_element<'a>(rest: &mut &'a [u8]) -> Result<Option<&'a [u8]>> {
    let mut next = || -> Result<_, DecodeError> {
        while rest.has_remaining() {
            let (number, wire_type) = encoding::decode_key(rest)?;
            let mut field = *rest;
            encoding::skip_field(wire_type, number, rest, DecodeContext::default())?;
            if (number, wire_type) == (1, WireType::LengthDelimited) {
                encoding::decode_varint(&mut field)?;
                return Ok(Some(&field[..field.len() - rest.len()]));
            }
        }
        Ok(None)
    };
    next().map_err(|cause| error!(Invalid, "{cause}"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Encodes each `(number, length)` as a field. Every byte of a value looks like the start of an
    /// element, so that equal bytes often begin in the middle of an element.
    fn message(fields: &[(u32, usize)]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (number, length) in fields {
            encoding::bytes::encode(*number, &vec![0x0a; *length], &mut bytes);
        }
        bytes
    }

    fn ends_of(bytes: &[u8]) -> Vec<usize> {
        let empty = IndexedMessage {
            bytes: &[],
            ends: &[],
        };
        empty.change_to(bytes, |_| Ok(())).unwrap().ends
    }

    fn fields(count: Range<usize>) -> impl Strategy<Value = Vec<(u32, usize)>> {
        let number = prop::sample::select(&[1, 1, 1, 2][..]);
        let length = prop::sample::select(&[0, 10, 10, 300][..]);
        prop::collection::vec((number, length), count)
    }

    proptest! {
        #[test]
        fn a_change_turns_the_old_elements_into_the_new_elements(
            start in fields(0..40),
            removed in fields(0..4),
            added in fields(0..4),
            end in fields(0..40),
        ) {
            let old = message(&[&start[..], &removed, &end].concat());
            let new = message(&[&start[..], &added, &end].concat());
            let indexed = IndexedMessage { bytes: &old, ends: &ends_of(&old) };
            let change = indexed.change_to(&new, |_| Ok(())).unwrap();

            let mut rebuilt: Vec<_> = indexed.elements_at(0..indexed.ends.len()).collect();
            rebuilt.splice(change.removed, change.added);
            prop_assert_eq!(rebuilt, elements(&new).collect::<Result<Vec<_>>>().unwrap());
            prop_assert_eq!(change.ends, ends_of(&new));
        }
    }

    #[test]
    fn only_the_elements_near_a_change_are_parsed() {
        let mut fields = vec![(1, 300); 1000];
        let old = message(&fields);
        fields[500].1 = 310;
        let new = message(&fields);
        let indexed = IndexedMessage {
            bytes: &old,
            ends: &ends_of(&old),
        };
        let change = indexed.change_to(&new, |_| Ok(())).unwrap();
        assert!(change.removed.contains(&500));
        assert!(change.added.len() <= 3, "{}", change.added.len());
    }
}
