//! Fuzzes the parser for Kubernetes resources. An accepted entry must survive a round trip through JSON.
#![no_main]

use meshpact::{Files, model::ConfigEntry};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut files = Files::default();
    if files.read("input.yaml", bytes).is_ok() {
        for entry in files.config_entries().unwrap_or_default() {
            let json = serde_json::to_vec(&entry).unwrap();
            assert_eq!(ConfigEntry::from_json(json).unwrap().key(), entry.key());
        }
    }
});
