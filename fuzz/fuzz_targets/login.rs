//! Fuzzes the parsers for a login's JWT, a key server's key set, and the name in a binding rule.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| meshpact::fuzzing::login(text));
