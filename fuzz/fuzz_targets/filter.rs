//! Filter expressions, of every listing.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| meshpact::fuzzing::filter(text));
