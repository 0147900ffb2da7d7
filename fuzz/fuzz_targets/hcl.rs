//! Fuzzes the parser for HCL and JSON files. Every config entry that is accepted must survive a
//! round trip through JSON.
#![no_main]

use meshpact::{Files, model::ConfigEntry};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut files = Files::default();
    if files.read("input", bytes).is_err() {
        return;
    }
    for entry in files.config_entries().unwrap_or_default() {
        let written = serde_json::to_string(&entry).unwrap();
        assert_eq!(
            ConfigEntry::from_json(&written).as_ref(),
            Ok(&entry),
            "{written}"
        );
        _ = entry.warnings();
    }
    _ = files.services();
    files
        .intention_cases()
        .unwrap_or_default()
        .iter()
        .for_each(|case| _ = case.run());
});
