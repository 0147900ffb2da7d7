//! Building blocks for a static Envoy configuration, and a helper that runs Envoy with one.

use std::{env, fs};

use base64::{Engine, engine::general_purpose::STANDARD};
use meshpact::{
    Cluster,
    model::Protocol,
    parts::{CertificateRequest, TrustBundle},
};
use rcgen::KeyPair;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::{
    process::{Process, command},
    support::{eventually, free_port, params_with_uris},
};

/// An Envoy process with one listener, which forwards everything to one endpoint.
pub struct Envoy {
    pub port: u16,
    _process: Process,
}

impl Envoy {
    pub async fn start(mut listener: Value, upstream_cluster: Value) -> Self {
        let port = free_port();
        let directory = TempDir::new().unwrap();
        listener["address"] = loopback(port);
        let bootstrap =
            json!({"static_resources": {"listeners": [listener], "clusters": [upstream_cluster]}});
        // Envoy picks the file's format by its extension.
        let file = directory.path().join("bootstrap.json");
        fs::write(&file, bootstrap.to_string()).unwrap();

        let program =
            env::var_os("MESHPACT_ENVOY").expect("MESHPACT_ENVOY is not set; run scripts/interop");
        let mut envoy = command(program);
        envoy.args(
            "--concurrency 1 --disable-hot-restart --log-level warn --component-log-level"
                .split(' '),
        );
        envoy
            .arg("connection:debug,rbac:debug")
            .arg("--config-path")
            .arg(&file);
        let mut process = Process::spawn(envoy);
        eventually(async || {
            process.assert_running();
            TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;
        Self {
            port,
            _process: process,
        }
    }
}

fn loopback(port: u16) -> Value {
    json!({"socket_address": {"address": "127.0.0.1", "port_value": port}})
}

/// Returns the config of an Envoy extension. `kind` is its protobuf message name, without the
/// prefix `envoy.extensions.`.
pub fn extension(name: &str, kind: &str, mut settings: Value) -> Value {
    settings["@type"] = format!("type.googleapis.com/envoy.extensions.{kind}").into();
    json!({"name": name, "typed_config": settings})
}

pub fn speaks_http2(protocol: Protocol) -> bool {
    matches!(protocol, Protocol::Http2 | Protocol::Grpc)
}

/// Returns the Envoy cluster `next`, to which the filters in this file forward.
pub fn upstream_cluster(port: u16, protocol: Protocol, tls: Option<Value>) -> Value {
    let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": loopback(port)}}]}]);
    let mut cluster = json!({
        "name": "next",
        "load_assignment": {"cluster_name": "next", "endpoints": endpoints},
        "transport_socket": tls,
    });
    if speaks_http2(protocol) {
        const OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
        cluster["typed_extension_protocol_options"] = json!({OPTIONS: {
            "@type": format!("type.googleapis.com/{OPTIONS}"),
            "explicit_http_config": {"http2_protocol_options": {}},
        }});
    }
    cluster
}

pub fn tcp_proxy() -> Value {
    let settings = json!({"stat_prefix": "tcp", "cluster": "next"});
    extension(
        "envoy.filters.network.tcp_proxy",
        "filters.network.tcp_proxy.v3.TcpProxy",
        settings,
    )
}

/// The header in which each Envoy records the HTTP version that a request arrived with. Consul sets
/// no such header. But Envoy accepts either version, so nothing else would show which version we
/// sent.
pub const HTTP_VERSION_HEADER: &str = "x-arrived-as";

/// Returns an HTTP connection manager with `settings`, which runs `filter` before the router.
pub fn http_proxy(mut settings: Value, filter: Option<Value>) -> Value {
    let router = extension(
        "envoy.filters.http.router",
        "filters.http.router.v3.Router",
        json!({}),
    );
    settings["stat_prefix"] = "http".into();
    settings["http_filters"] = filter.into_iter().chain([router]).collect();
    settings["route_config"] = json!({
        "request_headers_to_add": [{"header": {"key": HTTP_VERSION_HEADER, "value": "%PROTOCOL%"}}],
        "virtual_hosts": [{
            "name": "any",
            "domains": ["*"],
            "routes": [{"match": {"prefix": "/"}, "route": {"cluster": "next"}}],
        }],
    });
    extension(
        "envoy.filters.network.http_connection_manager",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        settings,
    )
}

/// A leaf certificate and its private key, as an Envoy `TlsCertificate`.
pub struct Leaf(Value);

impl Leaf {
    pub async fn issue(cluster: &Cluster, id: &str) -> Self {
        // Use P-256, as Consul does. Envoy accepts no other curve when it is the client.
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let csr = params_with_uris(&[id]).serialize_request(&key).unwrap();
        let request = CertificateRequest::new(id.parse().unwrap(), csr.der().clone());
        let issued = cluster.identity().issue(request).await.unwrap();
        let chain: String = issued.chain().iter().map(|der| pem(der)).collect();
        Self(json!({
            "certificate_chain": {"inline_string": chain},
            "private_key": {"inline_string": key.serialize_pem()},
        }))
    }

    /// Returns a server-side TLS context. It requires a client certificate, and verifies it only
    /// against the bundle of that certificate's trust domain.
    pub fn downstream_tls(&self, bundles: &[TrustBundle], alpn: &[&str]) -> Value {
        let domain = |bundle: &TrustBundle| {
            json!({
                "name": bundle.trust_domain().as_str(),
                "trust_bundle": roots(bundle),
            })
        };
        let validator = extension(
            "envoy.tls.cert_validator.spiffe",
            "transport_sockets.tls.v3.SPIFFECertValidatorConfig",
            json!({"trust_domains": bundles.iter().map(domain).collect::<Vec<_>>()}),
        );
        let context = json!({
            "require_client_certificate": true,
            "common_tls_context": {
                "tls_certificates": [self.0],
                "alpn_protocols": alpn,
                "validation_context": {"custom_validator_config": validator},
            },
        });
        extension(
            "tls",
            "transport_sockets.tls.v3.DownstreamTlsContext",
            context,
        )
    }

    /// Returns a client-side TLS context. It accepts a server whose certificate chains to `bundle`
    /// and has one of the SPIFFE IDs in `ids`.
    pub fn upstream_tls(&self, server_name: &str, bundle: &TrustBundle, ids: &[&str]) -> Value {
        let san_matcher = |id| json!({"san_type": "URI", "matcher": {"exact": id}});
        let san_matchers: Vec<_> = ids.iter().map(san_matcher).collect();
        let context = json!({
            "sni": server_name,
            "common_tls_context": {
                "tls_certificates": [self.0],
                "validation_context": {
                    "trusted_ca": roots(bundle),
                    "match_typed_subject_alt_names": san_matchers,
                },
            },
        });
        extension(
            "tls",
            "transport_sockets.tls.v3.UpstreamTlsContext",
            context,
        )
    }
}

fn roots(bundle: &TrustBundle) -> Value {
    json!({"inline_string": bundle.to_pem().concat()})
}

fn pem(certificate: &[u8]) -> String {
    let lines: String = certificate
        .chunks(48)
        .map(|line| STANDARD.encode(line) + "\n")
        .collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}
