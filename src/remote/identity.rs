//! Implements [`Identity`]: watches the CA's roots, and requests leaf certificates.

use http::Method;
use serde::Deserialize;

use super::{RemoteBackend, feed::decode, request::ApiRequest};
use crate::{
    consul_api::json,
    feed::topic::Topic,
    model::{IdMapping, TrustDomain, spiffe::Principal},
    parts::identity::{CertificateRequest, Identity, IssuedCertificate, Rotation},
    runtime::{
        BoxFuture,
        error::{Result, ResultExt, ensure, error},
        watch::Watch,
    },
    tls::{bundle::TrustBundle, certificate, pem},
};

/// The response to `GET /v1/agent/connect/ca/roots`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Roots {
    trust_domain: Option<TrustDomain>,
    #[serde(default)]
    roots: Vec<Root>,
    #[serde(rename = "IDMapping", default)]
    id_mapping: IdMapping,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Root {
    root_cert: String,
    #[serde(default)]
    active: bool,
}

impl Roots {
    fn into_bundle(mut self) -> Result<TrustBundle> {
        let trust_domain = self
            .trust_domain
            .ok_or_else(|| error!(Unavailable, "the certificate authority is not ready"))?;
        // `Identity::roots` requires the active root to come first.
        self.roots.sort_by_key(|root| !root.active);
        let roots: Vec<_> = self.roots.iter().map(|root| &root.root_cert).collect();
        Ok(TrustBundle::from_pem(trust_domain, &roots)?.with_id_mapping(self.id_mapping))
    }
}

impl Identity for RemoteBackend {
    fn roots(&self) -> BoxFuture<'_, Result<Watch<TrustBundle>>> {
        Box::pin(async {
            let decode = |items: &_| decode::whole::<Roots>(items)?.into_bundle();
            if let Some(watch) = self.follow(Topic::Roots, decode).await? {
                return Ok(watch);
            }
            let request = ApiRequest::get("/v1/agent/connect/ca/roots").for_access_control();
            self.watch(request, |response| response.read::<Roots>()?.into_bundle())
                .await
        })
    }

    fn rotate(&self, rotation: Rotation) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            ensure!(
                self.0.is_meshpact,
                Unsupported,
                "rotate Consul's root with `consul connect ca set-config`"
            );
            let request = ApiRequest::new(Method::POST, "/v1/meshpact/ca/rotate");
            self.write(request.json(&json::RotationRequest { rotation })?)
                .await
                .map(drop)
        })
    }

    /// Requests a leaf certificate. A meshpact server signs the given CSR. A Consul agent instead
    /// generates a key of its own, and returns that key with the certificate. So does a meshpact
    /// agent that hands out its spare certificate during an outage.
    fn issue(
        &self,
        CertificateRequest {
            id,
            csr,
            accepts_spare,
            ..
        }: CertificateRequest,
    ) -> BoxFuture<'_, Result<IssuedCertificate>> {
        Box::pin(async move {
            let request = match id.principal() {
                _ if self.0.is_meshpact => {
                    let body = json::SigningRequest {
                        id: id.to_string(),
                        csr: certificate::pem_block("CERTIFICATE REQUEST", &csr),
                    };
                    let request = ApiRequest::new(Method::POST, "/v1/meshpact/sign").json(&body)?;
                    if accepts_spare {
                        request.param("spare", true)
                    } else {
                        request
                    }
                }
                Principal::Service(namespace, name) => ApiRequest::get("/v1/agent/connect/ca/leaf")
                    .segment(name.as_str())
                    .namespace(namespace)
                    .partition(id.partition()),
                _ => {
                    return Err(error!(
                        Unsupported,
                        "a Consul agent issues certificates to services only"
                    ));
                }
            };
            let leaf: json::Leaf = self.0.client.read(&request).await?.read()?;
            let issued =
                IssuedCertificate::new(pem::certificates_from_pem(&leaf.chain).at("CertPEM")?);
            Ok(match leaf.key {
                Some(key) => issued.with_key(pem::key_from_pem(&key).at("PrivateKeyPEM")?),
                None => issued,
            })
        })
    }
}
