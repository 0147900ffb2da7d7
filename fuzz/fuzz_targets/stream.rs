//! Fuzzes the messages of a peering stream, and the state machine that handles them.
#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| meshpact::fuzzing::stream(script));
