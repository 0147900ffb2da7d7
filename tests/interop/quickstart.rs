//! Runs the commands in `docs/quickstart.md` and `docs/tunnels.md`, and checks that they print the
//! output that the pages show.

use std::fs;

use crate::manual::{Shell, code_blocks, with_free_ports};

const INSTALL: &str = "cargo install --path . --features cli\n";
/// Printed before each block of commands, so that output is matched with the block that caused it.
const NEXT_BLOCK: &str = "next block";

#[tokio::test]
#[ignore = "needs curl and Python; run scripts/interop"]
async fn the_quickstart_does_what_it_says() {
    let output = assert_page_works(include_str!("../../docs/quickstart.md")).await;
    assert!(output.contains("refused") && output.contains("hello from east"));
}

#[tokio::test]
#[ignore = "needs curl and Python; run scripts/interop"]
async fn the_example_of_a_tunnel_does_what_it_says() {
    let page = include_str!("../../docs/tunnels.md");
    let (_, from_example) = page.split_once("## Example").unwrap();
    assert!(
        assert_page_works(from_example)
            .await
            .contains("hello from the shop")
    );
}

/// Runs the commands on `page`, and returns their output.
async fn assert_page_works(page: &str) -> String {
    let page = with_free_ports(page);
    let mut script = String::new();
    let mut expected_output = String::new();
    for [language, text] in code_blocks(&page) {
        match language {
            "sh" if text == INSTALL => {}
            "sh" => {
                script += &format!("echo {NEXT_BLOCK}\n{text}");
                expected_output += &format!("{NEXT_BLOCK}\n");
            }
            "text" => expected_output += text,
            other => panic!("a block of {other} is neither run nor expected"),
        }
    }
    assert!(!script.contains("cargo"));

    let mut shell = Shell::new();
    assert_eq!(shell.run(&script).await, expected_output);
    assert_eq!(shell.read("stderr.log"), "");
    assert!(!shell.has_processes(), "a process was left running");
    assert_eq!(
        fs::read_dir(shell.home()).unwrap().count(),
        2,
        "files were left behind"
    );
    expected_output
}
