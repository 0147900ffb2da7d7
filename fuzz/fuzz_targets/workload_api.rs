//! Fuzzes the parser for the updates of a SPIFFE Workload API.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| meshpact::fuzzing::workload_api(bytes));
