//! Runs etcd, kube-apiserver and kube-controller-manager, and makes requests as an administrator.

use std::{
    ops::Deref,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering},
    },
};

use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tokio::process::Child;

use super::{HOST, eventually, kubelet::Kubelet, sandbox::spawn, sh};

/// A cluster, which is also the `kubectl` context of the same name.
pub struct Kubernetes {
    api: Api,
    pub kubelet: Arc<Kubelet>,
    api_server: Child,
    _others: [Child; 2],
}

#[derive(Clone)]
pub struct Api {
    pub name: &'static str,
    pub directory: PathBuf,
    pub port: u16,
    pub client: kube::Client,
}

impl Kubernetes {
    pub async fn start(name: &'static str) -> Self {
        static NEXT_PORT: AtomicU16 = AtomicU16::new(6440);
        let port = NEXT_PORT.fetch_add(10, Ordering::Relaxed);
        sh(format!(
            "mkdir /run/{name}; cd /run/{name}
             meshpact tls ca; meshpact tls cert api --host {HOST}; meshpact tls cert accounts
             echo admin,admin,1,system:masters >tokens.csv
             kubectl config set-cluster {name} --server=https://{HOST}:{port} --certificate-authority=ca.pem --embed-certs
             kubectl config set-credentials admin --token=admin
             kubectl config set-context {name} --cluster={name} --user=admin
             kubectl config view --context={name} --minify --flatten >kubeconfig"
        ))
        .await;
        let directory = PathBuf::from("/run").join(name);
        let kubeconfig = Kubeconfig::read_from(directory.join("kubeconfig")).unwrap();
        let config =
            kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
        let client = config.unwrap().try_into().unwrap();
        let api = Api {
            name,
            directory,
            port,
            client,
        };
        let etcd = api.spawn(
            "etcd",
            &format!(
                "--data-dir=etcd --listen-client-urls={url} --advertise-client-urls={url} \
                 --listen-peer-urls=http://127.0.0.1:{} --logger=zap --log-level=error",
                port + 2,
                url = api.etcd_url(),
            ),
        );
        let api_server = api.start_api_server().await;
        let manager = api.spawn(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 --root-ca-file=ca.pem \
             --service-account-private-key-file=accounts.key --kube-api-qps=200 --controllers=deployment,endpointslice,\
             replicaset,root-ca-cert-publisher,serviceaccount,serviceaccount-token,statefulset",
        );
        let kubelet = Kubelet::start(api.clone()).await;
        Self {
            api,
            kubelet,
            api_server,
            _others: [etcd, manager],
        }
    }

    pub async fn stop_api_server(&mut self) {
        self.api_server.kill().await.unwrap();
    }

    pub async fn restart_api_server(&mut self) {
        _ = self.api_server.kill().await;
        self.api_server = self.api.start_api_server().await;
    }
}

impl Deref for Kubernetes {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Api {
    pub fn etcd_url(&self) -> String {
        format!("http://{HOST}:{}", self.port + 1)
    }

    fn spawn(&self, program: &str, flags: &str) -> Child {
        let name = self.name;
        spawn(
            &format!("{name}.{program}"),
            &format!("cd /run/{name}; exec {program} {flags}"),
            &[],
        )
    }

    async fn start_api_server(&self) -> Child {
        // With aggregator routing, the API server dials a webhook's pods, and so needs no kube-proxy.
        let flags = format!(
            "--etcd-servers={} --bind-address={HOST} --advertise-address={HOST} --secure-port={port} \
             --tls-cert-file=api.pem --tls-private-key-file=api.key --token-auth-file=tokens.csv \
             --authorization-mode=RBAC --endpoint-reconciler-type=none --enable-aggregator-routing \
             --service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=https://{HOST}:{port} \
             --service-account-key-file=accounts.pem --service-account-signing-key-file=accounts.key",
            self.etcd_url(),
            port = self.port,
        );
        let child = self.spawn("kube-apiserver", &flags);
        let is_ready = async || {
            let request = http::Request::get("/readyz").body(Vec::new()).unwrap();
            self.client.request_text(request).await.is_ok()
        };
        eventually(true, is_ready).await;
        child
    }

    /// Returns the response, or the message of the error. A `PATCH` is a merge patch, unless its path has a
    /// field manager.
    pub async fn request(&self, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        let content_type = match method {
            "PATCH" if path.contains("fieldManager") => "application/apply-patch+yaml",
            "PATCH" => "application/merge-patch+json",
            _ => "application/json",
        };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", content_type);
        let body = if body.is_null() {
            Vec::new()
        } else {
            body.to_string().into()
        };
        let response = self.client.request(request.body(body).unwrap()).await;
        response.map_err(|error| error.to_string())
    }

    /// Returns the object at `path`, or null if it cannot be read.
    pub async fn get(&self, path: &str) -> Value {
        self.request("GET", path, &Value::Null)
            .await
            .unwrap_or_default()
    }

    pub async fn try_apply(&self, object: &Value) -> Result<Value, String> {
        let path = format!("{}?fieldManager=test&force=true", path_of(object));
        self.request("PATCH", &path, object).await
    }

    pub async fn apply(&self, object: &Value) {
        self.try_apply(object).await.unwrap();
    }

    pub async fn delete(&self, object: &Value) {
        self.request("DELETE", &path_of(object), &Value::Null)
            .await
            .unwrap();
    }

    /// Creates a namespace, and waits until pods can be created in it.
    pub async fn create_namespace(&self, name: &str) {
        self.request(
            "POST",
            "/api/v1/namespaces",
            &json!({"metadata": {"name": name}}),
        )
        .await
        .unwrap();
        let account = format!("/api/v1/namespaces/{name}/serviceaccounts/default");
        eventually(true, async || self.get(&account).await.is_object()).await;
    }

    /// Waits until `pod`, which is `NAMESPACE/NAME`, is ready, and returns its address.
    pub async fn pod_ip(&self, pod: &str) -> String {
        let path = pod_path(pod);
        eventually(true, async || {
            let condition = &self.get(&path).await["status"]["conditions"][0];
            condition["type"] == "Ready" && condition["status"] == "True"
        })
        .await;
        self.get(&path).await["status"]["podIP"]
            .as_str()
            .unwrap()
            .into()
    }
}

pub fn pod_path(pod: &str) -> String {
    format!("/api/v1/namespaces/{}", pod.replace('/', "/pods/"))
}

pub fn path_of(object: &Value) -> String {
    let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap();
    let plural = match text("/kind").to_lowercase() {
        kind if kind == "mesh" => "meshes".into(),
        kind => format!("{}s", kind.trim_end_matches('s')),
    };
    let root = if text("/apiVersion") == "v1" {
        "api"
    } else {
        "apis"
    };
    let (namespace, name) = (text("/metadata/namespace"), text("/metadata/name"));
    format!(
        "/{root}/{}/namespaces/{namespace}/{plural}/{name}",
        text("/apiVersion")
    )
}
