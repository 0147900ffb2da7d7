//! Drives headless Chromium through WebDriver.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    os::unix::fs::MetadataExt,
    path::Path,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    api::{json_string, send_request, try_send_request},
    process::{Process, command, installed_path},
    support::*,
};

// WebDriver's codes for special keys.
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";
pub const TAB: &str = "\u{e004}";
pub const RIGHT: &str = "\u{e014}";

pub struct Browser {
    address: SocketAddr,
    session: String,
    _driver: Process,
    _profile: TempDir,
}

impl Browser {
    pub async fn open(server: SocketAddr, query: &str) -> Self {
        let address = SocketAddr::from(([127, 0, 0, 1], free_port()));
        let profile = TempDir::new().unwrap();
        let mut driver = command(installed_path("MESHPACT_CHROMEDRIVER"));
        driver.args([format!("--port={}", address.port()), "--url-base=v1".into()]);
        let driver = Process::spawn(driver);
        eventually(async || {
            try_send_request(address, "GET", "status", &[], String::new())
                .await
                .is_ok()
        })
        .await;
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
            --disable-component-update --disable-sync --disable-dev-shm-usage --hide-scrollbars";
        let mut flags: Vec<_> = flags.split(' ').map(String::from).collect();
        flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into());
        flags.push(format!("--user-data-dir={}", profile.path().display()));
        // Chromium's sandbox does not start when run as root.
        flags
            .extend((profile.path().metadata().unwrap().uid() == 0).then(|| "--no-sandbox".into()));
        let options = json!({"binary": installed_path("MESHPACT_CHROMIUM"), "args": flags});
        let capabilities = json!({"alwaysMatch": {
            "goog:chromeOptions": options,
            "goog:loggingPrefs": {"browser": "ALL"},
        }});
        let started = send_request(
            address,
            "POST",
            "session",
            &[],
            json!({"capabilities": capabilities}).to_string(),
        )
        .await;
        let browser = Self {
            address,
            session: json_string(&started.json()["value"]["sessionId"]),
            _driver: driver,
            _profile: profile,
        };
        browser.resize(1600, 1000).await;
        browser
            .post("url", json!({"url": format!("http://{server}/ui/{query}")}))
            .await;
        browser
    }

    pub async fn resize(&self, width: u32, height: u32) {
        let size =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.post(
            "goog/cdp/execute",
            json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": size}),
        )
        .await;
    }

    /// Evaluates a JavaScript `expression` in the page. The expression can call `all(selector)` to
    /// get an array of the matching elements.
    pub async fn eval(&self, expression: &str) -> Value {
        let script = format!(
            "const all = (selector) => [...document.querySelectorAll(selector)]; return {expression};"
        );
        self.post("execute/sync", json!({"script": script, "args": []}))
            .await
    }

    /// Waits until the JavaScript `expression` evaluates to `expected`.
    pub async fn until(&self, expression: &str, expected: impl Into<Value>) {
        let expected = expected.into();
        let mut last = Value::Null;
        eventually(async || {
            let value = self.eval(expression).await;
            if value != last {
                println!("{expression} is {value}");
            }
            last = value;
            last == expected
        })
        .await;
    }

    /// Clicks the center of the element with the mouse.
    pub async fn click(&self, selector: &str) {
        let element = self
            .post(
                "element",
                json!({"using": "css selector", "value": selector}),
            )
            .await;
        self.mouse(
            json!([{"type": "pointerMove", "origin": element, "x": 0, "y": 0}]),
            json!([]),
        )
        .await;
    }

    /// Drags the mouse between two points in the viewport.
    pub async fn drag(&self, from: [u32; 2], to: [u32; 2]) {
        let [from, to] = [from, to].map(|[x, y]| json!([{"type": "pointerMove", "x": x, "y": y}]));
        self.mouse(from, to).await;
    }

    /// Puts two fingers on either side of a point, and changes their distance from it.
    pub async fn pinch(&self, [x, y]: [i32; 2], from: i32, to: i32) {
        let fingers = [-1, 1].map(|side| {
            json!({
                "type": "pointer",
                "id": format!("finger{side}"),
                "parameters": {"pointerType": "touch"},
                "actions": [
                    {"type": "pointerMove", "x": x + side * from, "y": y},
                    {"type": "pointerDown", "button": 0},
                    {"type": "pointerMove", "x": x + side * to, "y": y},
                    {"type": "pointerUp", "button": 0},
                ],
            })
        });
        self.post("actions", json!({"actions": fingers})).await;
    }

    /// Types `keys` into the focused element.
    pub async fn press(&self, keys: &str) {
        let strokes = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        let keyboard = json!({"type": "key", "id": "keys", "actions": Value::from_iter(strokes)});
        self.post("actions", json!({"actions": [keyboard]})).await;
    }

    /// Returns the errors that the page has logged since the previous call: exceptions, failed
    /// loads and blocked content.
    pub async fn errors(&self) -> Vec<String> {
        let log = self.post("se/log", json!({"type": "browser"})).await;
        log.as_array()
            .unwrap()
            .iter()
            .filter(|line| line["level"] == "SEVERE")
            .map(|line| json_string(&line["message"]))
            .collect()
    }

    /// Saves a screenshot as `target/tmp/NAME.png`.
    pub async fn screenshot(&self, name: &str) {
        let picture = self
            .post(
                "goog/cdp/execute",
                json!({"cmd": "Page.captureScreenshot", "params": {}}),
            )
            .await;
        let path = Path::new(env!("CARGO_TARGET_TMPDIR"))
            .join(name)
            .with_extension("png");
        std::fs::write(
            path,
            BASE64_STANDARD
                .decode(json_string(&picture["data"]))
                .unwrap(),
        )
        .unwrap();
    }

    /// Performs the actions `before`, presses the button, performs `while_down`, and releases it.
    async fn mouse(&self, before: Value, while_down: Value) {
        let [down, up] =
            ["pointerDown", "pointerUp"].map(|kind| json!([{"type": kind, "button": 0}]));
        let actions = [before, down, while_down, up]
            .map(|steps| steps.as_array().unwrap().clone())
            .concat();
        self.post(
            "actions",
            json!({"actions": [{"type": "pointer", "id": "mouse", "actions": actions}]}),
        )
        .await;
    }

    async fn post(&self, path: &str, body: Value) -> Value {
        send_request(
            self.address,
            "POST",
            &format!("session/{}/{path}", self.session),
            &[],
            body.to_string(),
        )
        .await
        .json()["value"]
            .take()
    }
}

/// Ends the WebDriver session, because Chromium would keep running if only its driver were killed.
impl Drop for Browser {
    fn drop(&mut self) {
        if let Ok(mut socket) = TcpStream::connect(self.address) {
            let request = format!(
                "DELETE /v1/session/{} HTTP/1.1\r\nhost: {}\r\n\r\n",
                self.session, self.address
            );
            _ = socket.write_all(request.as_bytes());
            _ = socket.read(&mut [0]);
        }
    }
}
