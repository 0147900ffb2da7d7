//! Runs a container's command as a process, with the container's mounts, user and capabilities.

use std::fmt::Write;

use serde_json::Value;
use tokio::{net::TcpStream, process::Child};

use super::{
    HOST,
    kubelet::{Pod, items, network_of, text},
    sandbox::spawn,
    try_sh, volumes,
};

pub struct Container<'a> {
    pod: &'a Pod,
    spec: &'a Value,
    child: Child,
}

impl<'a> Container<'a> {
    pub fn start(pod: &'a Pod, spec: &'a Value) -> Self {
        let mut variables = vec![
            ("KUBERNETES_SERVICE_HOST", HOST.to_owned()),
            ("KUBERNETES_SERVICE_PORT", pod.api.port.to_string()),
        ];
        for variable in items(&spec["env"]) {
            let value = variable["value"]
                .as_str()
                .unwrap_or_else(|| pod.field(&variable["valueFrom"]["fieldRef"]));
            variables.push((text(&variable["name"]), value.into()));
        }
        let network = network_of(pod.api.name, &pod.name);
        let mut arguments = vec![isolate(pod, spec), "sh".into()];
        arguments.extend(
            variables
                .iter()
                .map(|(name, value)| format!("{name}={value}")),
        );
        let command = items(&spec["command"]).iter().chain(items(&spec["args"]));
        arguments.extend(command.map(|word| expand(text(word), &variables)));
        let log = format!("{network}.{}", text(&spec["name"]));
        let child = spawn(
            &log,
            &format!(r#"cd /; exec ip netns exec {network} sh -ec "$@""#),
            &arguments,
        );
        Self { pod, spec, child }
    }

    pub fn name(&self) -> String {
        format!("{}/{}", self.pod.name, text(&self.spec["name"]))
    }

    pub fn process(&self) -> u32 {
        self.child.id().unwrap()
    }

    pub async fn run_to_completion(&mut self) {
        assert!(
            self.child.wait().await.unwrap().success(),
            "{} failed",
            self.name()
        );
    }

    pub async fn stop(mut self) {
        _ = try_sh(format!("kill {}", self.process())).await;
        self.child.wait().await.unwrap();
    }

    /// Restarts the container if it has exited, and otherwise returns whether the given probes pass.
    pub async fn passes(&mut self, probes: &[&str]) -> bool {
        if self.child.try_wait().unwrap().is_some() {
            *self = Self::start(self.pod, self.spec);
            return false;
        }
        for probe in probes.iter().filter_map(|name| self.spec.get(name)) {
            let has_passed = if let Some(http) = probe.get("httpGet") {
                let url = format!(
                    "{}://{}{}",
                    text(&http["scheme"]),
                    self.address(http),
                    text(&http["path"])
                );
                try_sh(format!("curl -ksf -m 5 -o /dev/null '{url}'"))
                    .await
                    .is_ok()
            } else {
                TcpStream::connect(self.address(&probe["tcpSocket"]))
                    .await
                    .is_ok()
            };
            if !has_passed {
                return false;
            }
        }
        true
    }

    fn address(&self, handler: &Value) -> String {
        let named = items(&self.spec["ports"])
            .iter()
            .find(|port| port["name"] == handler["port"]);
        format!(
            "{}:{}",
            self.pod.ip,
            named.map_or(&handler["port"], |port| &port["containerPort"])
        )
    }
}

/// Returns a script that sets up the container's mounts, drops its privileges, and passes its arguments to `env`.
fn isolate(pod: &Pod, spec: &Value) -> String {
    let mut script = format!(
        "mount --bind {}/hosts /etc/hosts; mount -t tmpfs tmpfs /run/secrets; mount -t tmpfs tmpfs /var/lib; ",
        pod.api.directory.display()
    );
    for mount in items(&spec["volumeMounts"]) {
        let (source, target) = (
            volumes::directory(pod, text(&mount["name"])),
            text(&mount["mountPath"]),
        );
        assert!(
            target.starts_with("/var/run/secrets/") || target.starts_with("/var/lib/"),
            "{target} is not in the sandbox"
        );
        let mode = if mount["readOnly"] == true {
            "ro"
        } else {
            "rw"
        };
        write!(
            script,
            "mkdir -p {target}; mount --bind -o {mode} {} {target}; ",
            source.display()
        )
        .unwrap();
    }
    let context = &spec["securityContext"];
    if context["readOnlyRootFilesystem"] == true {
        script += "mount -o remount,bind,ro /; ";
    }
    let user = context["runAsUser"]
        .as_u64()
        .or(pod.object["spec"]["securityContext"]["runAsUser"].as_u64());
    let user = user.unwrap_or(65534);
    let added = items(&context["capabilities"]["add"]).iter();
    let added = String::from_iter(added.map(|name| format!(",+{}", text(name).to_lowercase())));
    script
        + &format!(
            r#"exec setpriv --reuid={user} --regid={user} --clear-groups --bounding-set=-all{added} --no-new-privs env "$@""#
        )
}

/// Replaces `$(NAME)` and `$$` as Kubernetes does.
fn expand(word: &str, variables: &[(&str, String)]) -> String {
    let expand_part = |part: &str| {
        variables
            .iter()
            .fold(part.to_owned(), |part, (name, value)| {
                part.replace(&format!("$({name})"), value)
            })
    };
    Vec::from_iter(word.split("$$").map(expand_part)).join("$")
}
