//! Fuzzes the parser for the rules of an ACL policy.
#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| meshpact::fuzzing::acl_rules(text));
