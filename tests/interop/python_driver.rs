//! Runs the Python peer in `peer/` as a child process, and sends it commands.

use std::{env, process::Stdio, time::Duration};

use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
    time::{Instant, timeout},
};

pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

pub struct PythonPeer {
    commands: ChildStdin,
    results: Lines<BufReader<ChildStdout>>,
    _process: Child,
}

impl PythonPeer {
    pub fn start() -> Self {
        let python =
            env::var_os("MESHPACT_PYTHON").expect("run these tests through scripts/interop");
        let mut process = Command::new(python)
            .arg(concat!(
                env!("CARGO_MANIFEST_DIR"),
                "/tests/interop/peer/driver.py"
            ))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let results = BufReader::new(process.stdout.take().unwrap()).lines();
        Self {
            commands: process.stdin.take().unwrap(),
            results,
            _process: process,
        }
    }

    /// Runs a method of `Driver` in `peer/driver.py`, and returns its result.
    pub async fn call(&mut self, command: &str, arguments: Value) -> Value {
        self.commands
            .write_all(format!("{}\n", json!([command, arguments])).as_bytes())
            .await
            .unwrap();
        let line = timeout(WAIT_TIMEOUT, self.results.next_line())
            .await
            .expect("the peer hangs")
            .unwrap();
        serde_json::from_str(&line.expect("the peer has crashed")).unwrap()
    }

    /// Waits until the peer's state meets `condition`, and returns that state. Panics as soon as
    /// the peer records a protocol violation or receives a NACK.
    pub async fn wait_for(&mut self, condition: impl Fn(&Value) -> bool) -> Value {
        let deadline = Instant::now() + WAIT_TIMEOUT;
        let mut changed = false;
        loop {
            let view = self.call("view", json!({"changed": changed})).await;
            assert_eq!(view["violations"], json!([]));
            assert_eq!(view["nacks"], json!([]));
            if condition(&view) {
                return view;
            }
            assert!(
                Instant::now() < deadline,
                "the peer still sees {:.4000}",
                view.to_string()
            );
            changed = true;
        }
    }

    /// Waits until the stream is active, the peer has our trust bundle, and everything that the
    /// peer has sent is acknowledged.
    pub async fn wait_until_synced(&mut self) -> Value {
        self.wait_for(|view| {
            view["state"] == "ACTIVE" && view["unanswered"] == 0 && view["bundle"].is_object()
        })
        .await
    }
}
