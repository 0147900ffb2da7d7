//! Certificates, tokens and well-formed messages, which tests either send unchanged or corrupt
//! first.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use meshpact::Token;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, IsCa, KeyPair,
};
use rustls::{ServerConfig, crypto::aws_lc_rs};
use serde_json::Value;

use super::*;

/// The scripted peer's trust domain, its root certificate as PEM, and the TLS configuration of its
/// peering port.
#[derive(Clone)]
pub struct Identity {
    pub domain: String,
    pub root: String,
    pub server: Arc<ServerConfig>,
}

impl Identity {
    pub fn random() -> Self {
        Self::new(&format!("{}.consul", uuid::Uuid::new_v4()))
    }

    pub fn new(domain: &str) -> Self {
        let mut root = CertificateParams::default();
        root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let root = CertifiedIssuer::self_signed(root, KeyPair::generate().unwrap()).unwrap();
        let mut leaf = CertificateParams::new([format!("server.far-dc.peering.{domain}")]).unwrap();
        leaf.distinguished_name = DistinguishedName::new();
        let key = KeyPair::generate().unwrap();
        let chain = vec![leaf.signed_by(&key, &root).unwrap().der().clone()];
        let builder = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
        let builder = builder
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
        let server = builder
            .with_single_cert(chain, key.serialize_der().try_into().unwrap())
            .unwrap();
        Self {
            domain: domain.into(),
            root: root.pem(),
            server: Arc::new(server),
        }
    }

    /// Returns the encoded trust bundle of this identity.
    pub fn bundle(&self) -> Vec<u8> {
        self.bundle_claiming(&self.domain, "")
    }

    /// Returns an encoded trust bundle that has this identity's root, but claims `domain` and
    /// `partition`.
    pub fn bundle_claiming(&self, domain: &str, partition: &str) -> Vec<u8> {
        let root_pems = vec![self.root.clone()];
        pb::TrustBundle {
            trust_domain: domain.into(),
            root_pems,
            exported_partition: partition.into(),
            id_mapping: String::new(),
        }
        .encode_to_vec()
    }
}

pub fn token_json(text: &str) -> Value {
    serde_json::from_slice(&BASE64_STANDARD.decode(text).unwrap()).unwrap()
}

pub fn parse_token(json: &Value) -> meshpact::Result<Token> {
    BASE64_STANDARD.encode(json.to_string()).parse()
}

pub fn encode_message(payload: Payload) -> Vec<u8> {
    pb::ReplicationMessage {
        payload: Some(payload),
    }
    .encode_to_vec()
}

pub const HEARTBEAT: Payload = Payload::Heartbeat(pb::Heartbeat {});
pub const TERMINATED: Payload = Payload::Terminated(pb::Terminated {});

pub fn open_message(peer_id: &str, secret: &str, datacenter: &str) -> Payload {
    let remote = Some(pb::RemoteInfo {
        partition: String::new(),
        datacenter: datacenter.into(),
    });
    Payload::Open(pb::Open {
        peer_id: peer_id.into(),
        stream_secret: secret.into(),
        remote,
    })
}

pub fn subscription(url: &str) -> pb::Request {
    pb::Request {
        resource_url: url.into(),
        ..Default::default()
    }
}

/// Returns a response that upserts the resource `id`, with the first nonce of a stream.
pub fn upsert(url: &str, id: &str, payload: Vec<u8>) -> pb::Response {
    pb::Response {
        nonce: "00000001".into(),
        resource_url: url.into(),
        resource_id: id.into(),
        resource: Some(pb::Resource {
            type_url: url.into(),
            value: payload.into(),
        }),
        operation: 1,
        patch: None,
    }
}

/// Returns a passing instance of `service`, on a node called `node`.
pub fn wire_instance(service: &str, id: &str) -> pb::Instance {
    let check = pb::Check {
        node: "node".into(),
        id: format!("{id}:overall-check"),
        status: "passing".into(),
        service_id: id.into(),
        ..Default::default()
    };
    pb::Instance {
        node: Some(pb::Node {
            name: "node".into(),
            address: "192.0.2.1".into(),
            ..Default::default()
        }),
        service: Some(pb::Service {
            id: id.into(),
            name: service.into(),
            port: 80,
            ..Default::default()
        }),
        checks: vec![check],
    }
}

/// Returns the synthetic proxy by which a peer advertises its gateway at `address` as the route to
/// `web`. Its TLS server name is in `sni_domain`, and its SPIFFE ID is in `id_domain`.
pub fn synthetic_proxy(address: &str, sni_domain: &str, id_domain: &str) -> pb::Instance {
    let mut instance = wire_instance("web-sidecar-proxy", "web-sidecar-proxy-instance-0");
    let service = service_mut(&mut instance);
    service.kind = "connect-proxy".into();
    service.address = address.into();
    let meta = pb::PeerMeta {
        sni: vec![format!("web.default.default.east.external.{sni_domain}")],
        spiffe_ids: vec![format!("spiffe://{id_domain}/ns/default/dc/far-dc/svc/web")],
        protocol: String::new(),
        via_tunnel: false,
    };
    service.connect = Some(pb::Connect {
        peer_meta: Some(meta),
    });
    instance
}

pub fn service_mut(instance: &mut pb::Instance) -> &mut pb::Service {
    instance.service.as_mut().unwrap()
}

pub fn encode_service(instances: impl IntoIterator<Item = pb::Instance>) -> Vec<u8> {
    pb::ExportedService {
        instances: instances.into_iter().collect(),
    }
    .encode_to_vec()
}

pub fn encode_service_list(names: &[&str]) -> Vec<u8> {
    pb::ExportedServiceList {
        services: names.iter().map(|name| name.to_string()).collect(),
    }
    .encode_to_vec()
}

pub fn encode_addresses(addresses: &[&str]) -> Vec<u8> {
    pb::ServerAddresses {
        addresses: addresses
            .iter()
            .map(|address| address.to_string())
            .collect(),
    }
    .encode_to_vec()
}
