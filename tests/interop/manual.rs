//! Runs the commands on a page of the manual, as a reader who pastes them into Bash would.

use std::{
    collections::HashMap,
    env,
    fs::{self, File},
    path::{Path, PathBuf},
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

/// A working directory, and the processes that scripts have started in it. Dropping this kills those
/// processes, and prints the logs if the test is failing.
pub struct Shell {
    groups: Vec<u32>,
    home: TempDir,
    /// The directories that are searched for programs before those on `PATH`.
    program_directories: Vec<PathBuf>,
}

/// Returns the language and the text of each block of code on `page`.
pub fn code_blocks(page: &str) -> Vec<[&str; 2]> {
    let blocks = Regex::new(r"(?s)```(\w+)\n(.*?)```").unwrap();
    blocks
        .captures_iter(page)
        .map(|block| block.extract().1)
        .collect()
}

/// Returns the blocks of shell commands on `page`.
pub fn shell_blocks(page: &str) -> Vec<&str> {
    let blocks = code_blocks(page).into_iter();
    blocks
        .filter_map(|[language, text]| (language == "sh").then_some(text))
        .collect()
}

/// Replaces each port on the page with a free port. Every number with four or five digits is taken
/// to be a port.
pub fn with_free_ports(page: &str) -> String {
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
    pub fn new() -> Self {
        let shell = Self {
            groups: Vec::new(),
            home: TempDir::new().unwrap(),
            program_directories: Vec::new(),
        };
        shell.with_program(MESHPACT)
    }

    /// Lets scripts run the program at `path` by its name.
    pub fn with_program(mut self, path: impl AsRef<Path>) -> Self {
        self.program_directories
            .push(path.as_ref().parent().unwrap().into());
        self
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.home().join(name)).unwrap()
    }

    /// Runs `script`, asserts that none of its commands fails, and returns its standard output. Its
    /// background jobs keep running.
    pub async fn run(&mut self, script: &str) -> String {
        let inherited_path = env::var_os("PATH").unwrap();
        let path = self
            .program_directories
            .iter()
            .cloned()
            .chain(env::split_paths(&inherited_path));
        let mut bash = tokio::process::Command::from(command("bash"));
        bash.args(["-eu", "-c", script])
            .current_dir(self.home())
            .process_group(0)
            .env("PATH", env::join_paths(path).unwrap())
            .env("TMPDIR", self.home())
            .stdout(File::create(self.home().join("stdout.log")).unwrap())
            .stderr(File::create(self.home().join("stderr.log")).unwrap());
        let mut bash = bash.spawn().unwrap();
        self.groups.extend(bash.id());
        assert!(with_timeout(bash.wait()).await.unwrap().success());
        self.read("stdout.log")
    }

    /// Returns whether any process that a script has started is still running.
    pub fn has_processes(&mut self) -> bool {
        self.groups.retain(|group| signal_group(*group, "-0"));
        !self.groups.is_empty()
    }
}

/// Returns whether any process received the signal.
fn signal_group(group: u32, signal: &str) -> bool {
    let kill = format!("kill {signal} -- -{group}");
    command("bash")
        .args(["-c", &kill])
        .stderr(Stdio::null())
        .status()
        .is_ok_and(|status| status.success())
}

impl Drop for Shell {
    fn drop(&mut self) {
        for group in &self.groups {
            signal_group(*group, "-KILL");
        }
        if thread::panicking() {
            show_logs(self.home());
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
