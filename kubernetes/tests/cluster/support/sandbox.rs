//! Runs a test in network, mount and PID namespaces of its own. Nothing in them can reach the machine's
//! network, and every process ends with the test.

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Stdio,
};

use tokio::process::Command;

/// The sandbox's address on the bridge that all pods are attached to.
pub const HOST: &str = "10.200.0.1";
pub const PATH: &str = "/run/bin:/usr/sbin:/usr/bin:/sbin:/bin";

const IS_INSIDE: &str = "MESHPACT_IN_SANDBOX";

/// Starts the calling test again in a sandbox, and runs `test` there.
pub fn in_sandbox(test: impl Future<Output = ()>) {
    if env::var_os(IS_INSIDE).is_none() {
        let status = std::process::Command::new("unshare")
            .args([
                "--net",
                "--mount",
                "--pid",
                "--fork",
                "--kill-child",
                "--mount-proc",
            ])
            .arg(env::current_exe().unwrap())
            .args([
                "--ignored",
                "--nocapture",
                "--quiet",
                "--exact",
                std::thread::current().name().unwrap(),
            ])
            .env(IS_INSIDE, "1")
            .status();
        assert!(status.unwrap().success());
        return;
    }
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        _ = std::process::Command::new("sh")
            .args(["-c", "tail -n 12 /run/logs/* | cut -c -300"])
            .status();
        report(panic);
        // A panic in a task of the kubelet must fail the test too.
        std::process::exit(1);
    }));
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        prepare().await;
        test.await;
    });
}

async fn prepare() {
    sh(format!(
        "mount -t tmpfs tmpfs /run; mkdir /run/bin /run/logs /run/secrets /run/netns
         ip link set lo up; ip link add name pods type bridge
         ip address add {HOST}/16 dev pods; ip link set pods address 02:00:00:00:00:01 up"
    ))
    .await;
    let from = |variable| {
        PathBuf::from(
            env::var_os(variable)
                .unwrap_or_else(|| panic!("set {variable}, or use scripts/interop")),
        )
    };
    let own = Path::new(env!("CARGO_BIN_EXE_meshpact-kubernetes"));
    // A pod's user may not be able to reach the directories that these programs are in.
    for (name, program) in [
        ("meshpact-kubernetes", own.into()),
        ("meshpact", own.with_file_name("meshpact")),
        ("pod", own.with_file_name("examples/pod")),
    ] {
        sh(format!(
            "touch /run/bin/{name}; mount --bind '{}' /run/bin/{name}",
            program.display()
        ))
        .await;
    }
    for (name, program) in [
        ("etcd", from("MESHPACT_ETCD")),
        ("helm", from("MESHPACT_HELM")),
        ("kubectl", from("MESHPACT_KUBECTL")),
        ("kube-apiserver", from("MESHPACT_KUBE_APISERVER")),
        (
            "kube-controller-manager",
            from("MESHPACT_KUBE_APISERVER").with_file_name("kube-controller-manager"),
        ),
    ] {
        std::os::unix::fs::symlink(program, Path::new("/run/bin").join(name)).unwrap();
    }
}

/// Returns a command that runs `script` in the repository's root, without the caller's environment.
fn shell(script: &str) -> Command {
    let mut command = Command::new("bash");
    command.args(["-euo", "pipefail", "-c", script]);
    command
        .env_clear()
        .env("PATH", PATH)
        .env("HOME", "/run/home");
    command
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
        .stdin(Stdio::null());
    command
}

/// Returns the script's standard output, or its standard error if it fails.
pub async fn try_sh(script: impl AsRef<str>) -> Result<String, String> {
    let output = shell(script.as_ref()).output().await.unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() {
        Ok(text(&output.stdout))
    } else {
        Err(text(&output.stderr))
    }
}

pub async fn sh(script: impl AsRef<str>) -> String {
    let script = script.as_ref();
    try_sh(script)
        .await
        .unwrap_or_else(|error| panic!("{script}\nfailed: {error}"))
}

/// Starts `script` with `arguments` in the background. Its output is appended to the log called `log`.
pub fn spawn(log: &str, script: &str, arguments: &[String]) -> tokio::process::Child {
    let log = File::options()
        .create(true)
        .append(true)
        .open(log_path(log))
        .unwrap();
    let mut command = shell(script);
    command
        .arg("bash")
        .args(arguments)
        .stdout(log.try_clone().unwrap())
        .stderr(log);
    command.kill_on_drop(true).spawn().unwrap()
}

pub fn read_log(name: &str) -> String {
    fs::read_to_string(log_path(name)).unwrap_or_default()
}

fn log_path(name: &str) -> PathBuf {
    Path::new("/run/logs").join(name.replace('/', "."))
}
