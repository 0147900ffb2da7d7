//! Fuzzes the parsing of a snapshot archive, and of the records inside a snapshot.
#![no_main]

use tokio::runtime::Builder;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = meshpact::Archive::from_bytes(bytes.to_vec());
    Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap()
        .block_on(meshpact::fuzzing::snapshot_state(bytes));
});
