//! The HTTPS server to which Kubernetes sends each new pod that has the mesh's label.

use std::{convert::Infallible, path::Path, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use meshpact::Result;
use rustls::{
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::{
    inject::Injector,
    serve::{response, serve_connections},
};
use crate::error::invalid;

/// Kubernetes itself refuses a larger object.
const MAX_BODY_BYTES: usize = 3 << 20;
/// Each connection serves one request, within this time.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_ACCOUNT_WARNING: &str = "this pod joins the mesh as the service `default`; give it a service account that has the name of its Service";

pub(super) struct Webhook {
    listener: TcpListener,
    tls: TlsAcceptor,
}

impl Webhook {
    pub(super) async fn bind(address: &str, certificate: &Path, key: &Path) -> Result<Self> {
        let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
        let chain =
            chain.map_err(|cause| invalid(format_args!("{}: {cause}", certificate.display())))?;
        let key = PrivateKeyDer::from_pem_file(key).map_err(|_| {
            invalid(format_args!(
                "{}: cannot be read as a PEM private key",
                key.display()
            ))
        })?;
        let tls = rustls::ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(invalid)?
            .with_no_client_auth()
            .with_single_cert(chain, key);
        let listener = TcpListener::bind(address).await;
        Ok(Self {
            listener: listener.map_err(|cause| invalid(format_args!("{address}: {cause}")))?,
            tls: Arc::new(tls.map_err(invalid)?).into(),
        })
    }

    /// Never returns.
    pub(super) async fn serve(self, injector: Injector) {
        let injector = Arc::new(injector);
        serve_connections(self.listener, |socket| {
            let handshake = self.tls.accept(socket);
            let injector = injector.clone();
            let service = service_fn(move |request| respond(injector.clone(), request));
            tokio::time::timeout(CONNECTION_TIMEOUT, async {
                let stream = TokioIo::new(handshake.await.ok()?);
                http1::Builder::new()
                    .keep_alive(false)
                    .serve_connection(stream, service)
                    .await
                    .ok()
            })
        })
        .await;
    }
}

async fn respond(
    injector: Arc<Injector>,
    request: Request<Incoming>,
) -> Result<Response<String>, Infallible> {
    if request.uri().path() == "/ready" {
        return response(StatusCode::OK, "ready\n".into());
    }
    let body = Limited::new(request.into_body(), MAX_BODY_BYTES)
        .collect()
        .await
        .ok();
    let review = body.and_then(|body| serde_json::from_slice::<Value>(&body.to_bytes()).ok());
    let Some(request) = review.as_ref().and_then(|review| review.get("request")) else {
        return response(
            StatusCode::BAD_REQUEST,
            "expected an AdmissionReview of at most 3 MiB\n".into(),
        );
    };
    let mut verdict = match injector.patch(
        request["namespace"].as_str().unwrap_or_default(),
        &request["object"],
    ) {
        Ok(patch) => {
            json!({"allowed": true, "patchType": "JSONPatch", "patch": STANDARD.encode(patch.to_string())})
        }
        Err(error) => {
            json!({"allowed": false, "status": {"code": 400, "message": error.to_string()}})
        }
    };
    if request["object"]["spec"]["serviceAccountName"] == "default" {
        verdict["warnings"] = json!([DEFAULT_ACCOUNT_WARNING]);
    }
    verdict["uid"] = request["uid"].clone();
    let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": verdict});
    let mut response = Response::new(review.to_string());
    response.headers_mut().insert(
        http::header::CONTENT_TYPE,
        http::HeaderValue::from_static("application/json"),
    );
    Ok(response)
}
