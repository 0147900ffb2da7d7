//! Runs the commands in `docs/quickstart.md`, and checks that they print the output that the page
//! shows.

use std::{
    collections::HashMap,
    env,
    fs::{self, File},
    path::Path,
    process::Stdio,
    thread,
};

use regex::{Captures, Regex};
use tempfile::TempDir;

use crate::{
    host::MESHPACT,
    process::command,
    support::{free_port, with_timeout},
};

const PAGE: &str = include_str!("../../docs/quickstart.md");
const INSTALL: &str = "cargo install --path . --features cli\n";
/// Printed before each block of commands, so that output is matched with the block that caused it.
const NEXT_BLOCK: &str = "next block";

/// The shell's process group and working directory. Dropping this kills every process in the group,
/// and prints the logs if the test is failing.
struct Shell {
    group: Option<u32>,
    home: TempDir,
}

#[tokio::test]
#[ignore = "needs curl and Python; run scripts/interop"]
async fn the_quickstart_does_what_it_says() {
    let page = with_free_ports(PAGE);
    let mut script = String::new();
    let mut expected_output = String::new();
    let blocks = Regex::new(r"(?s)```(\w+)\n(.*?)```").unwrap();
    for (_, [language, text]) in blocks.captures_iter(&page).map(|block| block.extract()) {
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
    assert!(
        !script.contains("cargo")
            && expected_output.contains("refused")
            && expected_output.contains("hello from east")
    );

    let mut shell = Shell {
        group: None,
        home: TempDir::new().unwrap(),
    };
    let home = shell.home.path().to_owned();
    let inherited_path = env::var_os("PATH").unwrap();
    let path = [Path::new(MESHPACT).parent().unwrap().into()]
        .into_iter()
        .chain(env::split_paths(&inherited_path));
    let mut bash = tokio::process::Command::from(command("bash"));
    bash.args(["-eu", "-c", &script])
        .current_dir(&home)
        .process_group(0);
    bash.env("PATH", env::join_paths(path).unwrap())
        .env("TMPDIR", &home);
    bash.stdout(File::create(home.join("stdout.log")).unwrap());
    let mut bash = bash
        .stderr(File::create(home.join("stderr.log")).unwrap())
        .spawn()
        .unwrap();
    shell.group = bash.id();

    assert!(with_timeout(bash.wait()).await.unwrap().success());
    assert_eq!(
        fs::read_to_string(home.join("stdout.log")).unwrap(),
        expected_output
    );
    assert_eq!(fs::read_to_string(home.join("stderr.log")).unwrap(), "");
    assert!(!shell.signal("-0"), "a process was left running");
    shell.group = None;
    assert_eq!(
        fs::read_dir(&home).unwrap().count(),
        2,
        "files were left behind"
    );
}

/// Replaces each port on the page with a free port. Every number with four or five digits is taken
/// to be a port.
fn with_free_ports(page: &str) -> String {
    let mut ports = HashMap::new();
    let free = |port: &Captures<'_>| {
        ports
            .entry(port[0].to_owned())
            .or_insert_with(free_port)
            .to_string()
    };
    Regex::new(r"\b\d{4,5}\b")
        .unwrap()
        .replace_all(page, free)
        .into()
}

impl Shell {
    /// Sends `signal` to the shell's process group. Returns whether any process received it.
    fn signal(&self, signal: &str) -> bool {
        self.group.is_some_and(|group| {
            let kill = format!("kill {signal} -- -{group}");
            command("bash")
                .args(["-c", &kill])
                .stderr(Stdio::null())
                .status()
                .is_ok_and(|status| status.success())
        })
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        self.signal("-KILL");
        if thread::panicking() {
            show_logs(self.home.path());
        }
    }
}

fn show_logs(directory: &Path) {
    for path in fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
    {
        if path.is_dir() {
            show_logs(&path);
        } else if path.extension().is_some_and(|extension| extension == "log") {
            eprintln!(
                "--- {}\n{}",
                path.display(),
                fs::read_to_string(&path).unwrap_or_default()
            );
        }
    }
}
