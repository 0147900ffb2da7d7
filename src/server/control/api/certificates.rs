//! The handlers for CA roots and their rotation, leaf certificates, signing requests and the trust
//! bundles of peers.

use std::collections::BTreeMap;

use aws_lc_rs::{
    digest,
    encoding::{AsDer, EcPrivateKeyRfc5915Der},
    signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair},
};
use axum::extract::Path;
use rustls_pki_types::{
    CertificateDer, CertificateSigningRequestDer, PrivateKeyDer, pem::PemObject,
};
use serde_json::json;
use x509_parser::public_key::PublicKey;

use super::{ServerApi, refusal};
use crate::{
    cluster::ca::{
        signing::{LEAF_TTL, ROOT_TTL},
        stored::StoredAuthority,
    },
    consul_api::json::{Bundle, Leaf, RotationRequest, SigningRequest},
    mesh::issuer::Issuer,
    model::{Period, SpiffeId, is_default, spiffe::Principal},
    parts::identity::{CertificateRequest, Rotation},
    runtime::{
        clock,
        error::{ErrorKind, Result, ResultExt, ensure, error},
        lifecycle::Lifecycle,
        secret::Secret,
        watch::Watch,
    },
    server::node::api::{
        Api,
        reply::{RenderedResponse, Reply, empty_response, json},
        request::{JsonBody, Params},
    },
    tls::{
        bundle::{PeerBundle, TrustBundle, colon_hex, root_id},
        certificate,
        certificate::ParsedCertificate,
        credential::Credential,
    },
};

/// Runs a blocking query for the CA's root certificates.
pub(super) async fn roots(api: Api, params: Params) -> Reply {
    refusal::blocking_query(&api, &params, api.mesh.identity().roots(), |bundle| {
        roots_json(bundle).map_or_else(RenderedResponse::from, |roots| {
            RenderedResponse::json(&roots)
        })
    })
    .await
}

/// Describes the CA. The built-in one works as Consul's provider `consul` does, and has no settings.
pub(super) async fn configuration(api: ServerApi) -> Reply {
    if api.server.cluster.customized.identity {
        return json(&serde_json::json!({"Provider": "host", "Config": {}}));
    }
    if api.server.cluster.signs_externally() {
        return json(&serde_json::json!({"Provider": "external", "Config": {}}));
    }
    let config = serde_json::json!({
        "LeafCertTTL": Period(LEAF_TTL),
        "RootCertTTL": Period(ROOT_TTL),
    });
    json(&serde_json::json!({"Provider": "consul", "Config": config}))
}

/// Passes a root rotation request to the CA.
pub(super) async fn rotate(api: Api, body: JsonBody) -> Reply {
    let request: RotationRequest = body.parse_strict()?;
    api.audit.note(match request.rotation {
        Rotation::NewKey => "rotate the root to a new key",
        Rotation::SameKey => "renew the root with the same key",
        Rotation::RetireOld => "stop trusting the old roots",
    });
    empty_response(api.mesh.identity().rotate(request.rotation).await)
}

/// Returns when the built-in CA stops trusting each of its old roots, by root ID.
pub(super) async fn trust_ends(api: Api) -> Reply {
    let ends = StoredAuthority::trust_ends(&api.catalog.replica)?;
    let ends = ends
        .into_iter()
        .map(|(id, end)| (id, clock::to_rfc3339(end)));
    json(&BTreeMap::from_iter(ends))
}

/// Runs a blocking query for the trust bundles of the partition's peers.
pub(super) async fn bundles(api: Api, params: Params) -> Reply {
    refusal::blocking_query(&api, &params, api.mesh.peerings().bundles(), move |all| {
        RenderedResponse::list(all.iter().map(bundle_json))
    })
    .await
}

pub(super) fn bundle_json(peer: &PeerBundle) -> Bundle {
    Bundle {
        peer_name: peer.peer.clone(),
        trust_domain: peer.bundle.trust_domain().clone(),
        exported_partition: peer.exported_partition.clone(),
        roots: peer.bundle.to_pem(),
        over_loopback: peer.over_loopback,
        id_mapping: peer.bundle.id_mapping().clone(),
    }
}

/// Returns a certificate and private key for the service `name`.
///
/// Repeated requests get the same certificate until it is renewed. Renewal continues for as long as
/// the query stays in the cache of blocking queries.
pub(crate) async fn leaf(api: Api, Path(name): Path<String>, params: Params) -> Reply {
    let open = async {
        let service = params.service_key(&name)?;
        let roots = api.mesh.identity().roots().await?;
        let datacenter = api.mesh.datacenter().clone();
        let id = move |roots: &TrustBundle| roots.id_of(&datacenter, &service);
        let issuer = Issuer::for_clients(api.mesh.identity_part().clone());
        let (renewal, stop_on_drop) = Lifecycle::new(Some(&api.lifecycle));
        let credential = Credential::maintain(issuer, id, &roots, &renewal).await?;
        Ok(Watch::derive_always(credential, move |credential| {
            // The closure owns `stop_on_drop`, so renewal stops when the watch is dropped.
            let _renews_while_watched = &stop_on_drop;
            credential
        }))
    };
    api.blocking_query(&params, open, |credential| {
        let key = credential.private_key.as_ref().map(|key| key_pem(key));
        let leaf = render_leaf(&credential.id, &credential.key.cert, key);
        leaf.map_or_else(RenderedResponse::from, |leaf| RenderedResponse::json(&leaf))
    })
    .await
}

/// Signs a certificate request. Unlike with [`leaf`], the private key never leaves the client.
pub(super) async fn sign(api: Api, body: JsonBody) -> Reply {
    let (id, csr) = parse_signing_request(&body)?;
    let csr = CertificateSigningRequestDer::from_pem_slice(csr.as_bytes());
    let csr = csr.map_err(|_| error!(Invalid, "is not a PEM certificate request").at("CSR"))?;
    let roots = api.mesh.identity().roots().await?.get();
    let id = roots.id_mapping().resolve(&id);
    let id = id.map_err(|error| error.with_kind(ErrorKind::Denied).at("URI"))?;
    // The route's rule could not tell which service an ordinary ID names.
    api.authorizer.require_can_act_as(&id)?;
    let mut request = CertificateRequest::new(id.as_ref().clone(), csr);
    request.is_for_client = true;
    let issued = api.mesh.identity().issue(request).await?;
    json(&render_leaf(&id, issued.chain(), None)?)
}

/// Returns the requested SPIFFE ID and the PEM certificate request.
pub(super) fn parse_signing_request(body: &JsonBody) -> Result<(SpiffeId, String)> {
    let request: SigningRequest = body.parse_strict()?;
    let id: SpiffeId = request.id.parse().at("URI")?;
    // A server's certificate would let its holder impersonate this cluster's peering port.
    let is_service_or_gateway = matches!(
        id.principal(),
        Principal::Service(..) | Principal::Unresolved | Principal::Gateway
    );
    ensure!(
        is_service_or_gateway,
        Denied.at("URI"),
        "only a service's or a gateway's certificate can be requested"
    );
    Ok((id, request.csr))
}

/// Renders `bundle` in the format of Consul's `/v1/connect/ca/roots`. The first root is the active
/// one.
pub(super) fn roots_json(bundle: &TrustBundle) -> Result<serde_json::Value> {
    let domain = bundle.trust_domain().as_str();
    let item = |(index, root): (usize, &CertificateDer<'_>)| {
        let parsed = ParsedCertificate::new(root)?;
        let key = parsed.0.public_key();
        let (kind, bits) = match key.parsed() {
            Ok(PublicKey::EC(point)) => ("ec", point.key_size()),
            Ok(PublicKey::RSA(key)) => ("rsa", key.key_size()),
            _ => ("", 0),
        };
        Ok(json!({
            "ID": root_id(root),
            "Name": parsed.0.subject().to_string(),
            "SerialNumber": u64::try_from(&parsed.0.serial).unwrap_or(0),
            "SigningKeyID": colon_hex(digest::digest(&digest::SHA256, key.raw).as_ref()),
            "ExternalTrustDomain": domain.strip_suffix(".consul").unwrap_or(domain),
            "NotBefore": clock::to_rfc3339(parsed.not_before()),
            "NotAfter": clock::to_rfc3339(parsed.not_after()),
            "RootCert": certificate::to_pem(root),
            "IntermediateCerts": null,
            "Active": index == 0,
            "PrivateKeyType": kind,
            "PrivateKeyBits": bits,
        }))
    };
    let roots = bundle
        .roots()
        .iter()
        .enumerate()
        .map(item)
        .collect::<Result<Vec<_>>>()?;
    let mut json = json!({
        "ActiveRootID": bundle.roots().first().map(root_id),
        "TrustDomain": domain,
        "Roots": roots,
    });
    if !is_default(bundle.id_mapping()) {
        json["IDMapping"] = json!(bundle.id_mapping());
    }
    Ok(json)
}

/// Converts the certificate chain of `id`, whose first certificate is the leaf, to the API's form. `key` is
/// the private key in PEM, if the response includes it.
fn render_leaf(id: &SpiffeId, chain: &[CertificateDer<'_>], key: Option<Secret>) -> Result<Leaf> {
    let parsed = ParsedCertificate::new(chain.first().ok_or_else(|| {
        error!(
            Internal,
            "the certificate authority returned an empty chain"
        )
    })?)?;
    Ok(Leaf {
        serial_number: colon_hex(parsed.0.raw_serial()),
        chain: chain.iter().map(certificate::to_pem).collect(),
        key,
        service: id.service().map(ToString::to_string).unwrap_or_default(),
        id: id.to_string(),
        valid_after: clock::to_rfc3339(parsed.not_before()),
        valid_before: clock::to_rfc3339(parsed.not_after()),
    })
}

/// Encodes a private key as PEM. A P-256 key is converted to SEC1, the format that Consul returns.
fn key_pem(key: &PrivateKeyDer<'_>) -> Secret {
    let pair = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, key.secret_der()).ok();
    let sec1: Option<EcPrivateKeyRfc5915Der<'_>> = pair
        .as_ref()
        .and_then(|pair| pair.private_key().as_der().ok());
    Secret::new(match (sec1, key) {
        (Some(sec1), _) => certificate::pem_block("EC PRIVATE KEY", sec1.as_ref()),
        (None, PrivateKeyDer::Sec1(_)) => {
            certificate::pem_block("EC PRIVATE KEY", key.secret_der())
        }
        (None, PrivateKeyDer::Pkcs1(_)) => {
            certificate::pem_block("RSA PRIVATE KEY", key.secret_der())
        }
        (None, _) => certificate::pem_block("PRIVATE KEY", key.secret_der()),
    })
}
