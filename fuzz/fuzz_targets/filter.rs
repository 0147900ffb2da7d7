//! Fuzzes the filter expressions that the API's list endpoints accept.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| meshpact::fuzzing::filter(text));
