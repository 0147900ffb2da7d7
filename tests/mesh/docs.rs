//! Checks that the tests cited in `docs/security.md` exist.

use std::{fs, path::Path};

/// Returns the concatenated text of all Rust files under `directory`.
fn sources_under(directory: &Path) -> String {
    let paths = fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let read = |path: std::path::PathBuf| match path.extension() {
        Some(extension) if extension == "rs" => fs::read_to_string(path).unwrap(),
        _ if path.is_dir() => sources_under(&path),
        _ => String::new(),
    };
    paths.map(read).collect()
}

#[test]
fn each_security_claim_names_a_test_that_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let tests = sources_under(&root.join("tests")) + &sources_under(&root.join("kubernetes/tests"));
    let quoted = include_str!("../../docs/security.md")
        .split('`')
        .skip(1)
        .step_by(2);
    // Treat any text in backticks with more than three underscores as a test name.
    let test_names: Vec<_> = quoted
        .filter(|text| text.matches('_').count() > 3)
        .collect();
    assert!(test_names.len() > 30);
    for name in test_names {
        assert!(tests.contains(&format!("fn {name}(")), "{name}");
    }
}
