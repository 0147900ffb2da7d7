//! Starts `kube-apiserver` on an etcd of its own, and sends it requests as an administrator.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    etcd::members::Etcd,
    process::{Process, command, installed_path, run},
    support::{PemFiles, TestCa, eventually, free_port},
};

const ADMIN_TOKEN: &str = "administrator";

pub struct ApiServer {
    pub url: String,
    /// The PEM certificate of the CA that the server's certificate is from.
    pub ca: String,
    /// The PEM public key that verifies the tokens of service accounts.
    pub account_key: String,
    process: Process,
    tls: PemFiles,
    _etcd: Etcd,
    _directory: TempDir,
}

impl ApiServer {
    pub async fn start() -> Self {
        let etcd = Etcd::start(1).await;
        let ca = TestCa::root();
        let tls = PemFiles::issued_by(&ca);
        let account_key = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
        let directory = TempDir::new().unwrap();
        for (name, text) in [
            ("accounts.key", account_key.serialize_pem()),
            ("accounts.pub", account_key.public_key_pem()),
            (
                "tokens.csv",
                format!("{ADMIN_TOKEN},admin,1,system:masters"),
            ),
        ] {
            fs::write(directory.path().join(name), text).unwrap();
        }
        let port = free_port();
        let url = format!("https://127.0.0.1:{port}");
        let flags = format!(
            "--etcd-servers=http://{} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
             --secure-port={port} --endpoint-reconciler-type=none --authorization-mode=RBAC \
             --token-auth-file=tokens.csv --service-cluster-ip-range=10.96.0.0/24 \
             --service-account-issuer={url} --service-account-key-file=accounts.pub \
             --service-account-signing-key-file=accounts.key",
            etcd.address(0)
        );
        let mut program = command(installed_path("MESHPACT_KUBE_APISERVER"));
        program.args(flags.split(' ')).current_dir(&directory);
        program.arg("--tls-cert-file").arg(&tls.certificate);
        program.arg("--tls-private-key-file").arg(&tls.key);
        let mut server = Self {
            url,
            ca: ca.chain,
            account_key: account_key.public_key_pem(),
            process: Process::spawn(program),
            tls,
            _etcd: etcd,
            _directory: directory,
        };
        eventually(async || {
            server.process.assert_running();
            server
                .try_request("GET", "/readyz", &Value::Null)
                .await
                .is_ok()
        })
        .await;
        server
    }

    pub async fn request(&self, method: &str, path: &str, body: Value) -> Value {
        serde_json::from_str(&self.try_request(method, path, &body).await.unwrap()).unwrap()
    }

    async fn try_request(&self, method: &str, path: &str, body: &Value) -> Result<String, String> {
        let mut curl = command("curl");
        curl.args([
            "-sS",
            "--fail-with-body",
            "-X",
            method,
            "--oauth2-bearer",
            ADMIN_TOKEN,
        ]);
        curl.arg("--cacert").arg(&self.tls.ca);
        if !body.is_null() {
            curl.args([
                "-H",
                "content-type: application/json",
                "-d",
                &body.to_string(),
            ]);
        }
        curl.arg(format!("{}{path}", self.url));
        run(curl).await
    }

    /// Creates the service account `name` in `namespace`, and a pod of the same name that uses it.
    pub async fn create_pod(&self, namespace: &str, name: &str) {
        let base = format!("/api/v1/namespaces/{namespace}");
        let metadata = json!({"name": name});
        self.request(
            "POST",
            &format!("{base}/serviceaccounts"),
            json!({"metadata": metadata}),
        )
        .await;
        let spec =
            json!({"serviceAccountName": name, "containers": [{"name": name, "image": name}]});
        self.request(
            "POST",
            &format!("{base}/pods"),
            json!({"metadata": metadata, "spec": spec}),
        )
        .await;
    }

    /// Returns a token such as the kubelet would put in the pod `name`.
    pub async fn pod_token(&self, namespace: &str, name: &str, audiences: &[&str]) -> String {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "name": name});
        let request = json!({"spec": {"audiences": audiences, "boundObjectRef": pod}});
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token");
        let response = self.request("POST", &path, request).await;
        response["status"]["token"].as_str().unwrap().into()
    }

    /// Gives `subject` the cluster role `role`.
    pub async fn grant(&self, role: &str, subject: Value) {
        let binding = json!({
            "metadata": {"generateName": "test-"},
            "roleRef": {"kind": "ClusterRole", "name": role},
            "subjects": [subject],
        });
        self.request(
            "POST",
            "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings",
            binding,
        )
        .await;
    }
}
