//! The hash function of the balancers `ring_hash` and `maglev`, and of the feed's buckets.
//!
//! Callers agree on a key's endpoint only if they compute the same hashes, so these functions must
//! give the same results on every platform and in every release. They are not cryptographic.

/// Hashes `bytes` with 64-bit FNV-1a, and then scrambles the result, because FNV-1a alone gives
/// similar hashes for inputs that differ only in their last byte.
pub(crate) fn hash_bytes(bytes: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x0100_0000_01b3);
    scramble(bytes.iter().fold(0xcbf2_9ce4_8422_2325, step))
}

/// Derives a new hash from `hash` and `value`. The order of the arguments matters.
pub(super) fn combine(hash: u64, value: u64) -> u64 {
    scramble(hash.wrapping_add(value.wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

/// The finalizer of SplitMix64, in which every bit of the input affects every bit of the output.
fn scramble(mut value: u64) -> u64 {
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
