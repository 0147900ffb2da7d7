//! Configures Envoy as Consul would, for the service `api` that `east` exports to `west`.
//!
//! Server names and SPIFFE IDs are written out here in Consul's formats, instead of coming from the
//! library. Otherwise a mistake in the library would be on both sides and go unnoticed.

use meshpact::{
    Cluster,
    model::{Protocol, Service},
    parts::TrustBundle,
};
use serde_json::{Value, json};

use super::{
    bootstrap::{Envoy, Leaf, extension, http_proxy, speaks_http2, tcp_proxy, upstream_cluster},
    fixture::{ALLOWED, forbidden_path},
};

/// Stands in for one cluster's Consul servers, and generates the configuration of its proxies.
pub struct ControlPlane<'a> {
    cluster: &'a Cluster,
    local_bundle: TrustBundle,
    /// The peer's trust bundle, as received over the peering.
    peer_bundle: TrustBundle,
}

impl<'a> ControlPlane<'a> {
    pub async fn new(cluster: &'a Cluster) -> Self {
        let local_bundle = TrustBundle::clone(&cluster.identity().roots().await.unwrap().get());
        let peer_bundle = cluster.peerings().bundles().await.unwrap().get()[0]
            .bundle
            .clone();
        Self {
            cluster,
            local_bundle,
            peer_bundle,
        }
    }

    pub fn service_id(&self, name: &str) -> String {
        format!(
            "spiffe://{}/ns/default/dc/{}/svc/{name}",
            self.local_bundle.trust_domain(),
            self.cluster.datacenter()
        )
    }

    pub fn gateway_id(&self) -> String {
        format!(
            "spiffe://{}/gateway/mesh/dc/{}",
            self.local_bundle.trust_domain(),
            self.cluster.datacenter()
        )
    }

    /// Returns the SNI with which `west` asks the gateway for `api`.
    pub fn exported_sni(&self) -> String {
        format!(
            "api.default.default.west.external.{}",
            self.local_bundle.trust_domain()
        )
    }

    /// Starts the exporting cluster's mesh gateway, which forwards to the mTLS `port` of `api`.
    pub async fn gateway(&self, protocol: Protocol, port: u16) -> Envoy {
        let (mut chain, cluster) = if protocol == Protocol::Tcp {
            (
                json!({"filters": [tcp_proxy()]}),
                upstream_cluster(port, protocol, None),
            )
        } else {
            let leaf = Leaf::issue(self.cluster, &self.gateway_id()).await;
            let internal_name = format!(
                "api.default.east.internal.{}",
                self.local_bundle.trust_domain()
            );
            let tls = leaf.upstream_tls(
                &internal_name,
                &self.local_bundle,
                &[&self.service_id("api")],
            );
            // The listener offers no ALPN, because ALPN follows the gateway's own protocol, which
            // is `tcp`.
            let chain = json!({
                "transport_socket": leaf.downstream_tls(&self.bundles(), &[]),
                "filters": [http_proxy(xfcc_settings("SANITIZE_SET"), None)],
            });
            (chain, upstream_cluster(port, protocol, Some(tls)))
        };
        chain["filter_chain_match"] = json!({"server_names": [self.exported_sni()]});
        let inspector = extension(
            "envoy.filters.listener.tls_inspector",
            "filters.listener.tls_inspector.v3.TlsInspector",
            json!({}),
        );
        Envoy::start(
            json!({"listener_filters": [inspector], "filter_chains": [chain]}),
            cluster,
        )
        .await
    }

    /// Starts the public listener of `api`'s sidecar, which forwards to the application on `port`.
    pub async fn inbound_sidecar(&self, protocol: Protocol, port: u16) -> Envoy {
        let rules = self.rules(protocol);
        let (filters, alpn): (_, &[_]) = if protocol == Protocol::Tcp {
            let settings = json!({"stat_prefix": "connect_authz", "rules": rules});
            let rbac = extension(
                "envoy.filters.network.rbac",
                "filters.network.rbac.v3.RBAC",
                settings,
            );
            (json!([rbac, tcp_proxy()]), &[])
        } else {
            let rbac = extension(
                "envoy.filters.http.rbac",
                "filters.http.rbac.v3.RBAC",
                json!({"rules": rules}),
            );
            let mut settings = xfcc_settings("APPEND_FORWARD");
            settings["normalize_path"] = true.into();
            let filters = json!([http_proxy(settings, Some(rbac))]);
            (
                filters,
                if speaks_http2(protocol) {
                    &["h2", "http/1.1"]
                } else {
                    &["http/1.1"]
                },
            )
        };
        let tls = Leaf::issue(self.cluster, &self.service_id("api"))
            .await
            .downstream_tls(&self.bundles(), alpn);
        let listener = json!({"filter_chains": [{"transport_socket": tls, "filters": filters}]});
        Envoy::start(listener, upstream_cluster(port, protocol, None)).await
    }

    /// Starts the upstream listener of `caller`'s sidecar. It is configured only from the
    /// `imported` catalog entry of `api`.
    pub async fn outbound_sidecar(&self, caller: &str, imported: &Service) -> Envoy {
        let meta = &json!(imported)["Connect"]["PeerMeta"];
        let protocol = serde_json::from_value(meta["Protocol"].clone()).unwrap();
        let ids: Vec<_> = meta["SpiffeID"]
            .as_array()
            .unwrap()
            .iter()
            .map(|id| id.as_str().unwrap())
            .collect();
        let leaf = Leaf::issue(self.cluster, &self.service_id(caller)).await;
        let tls = leaf.upstream_tls(meta["SNI"][0].as_str().unwrap(), &self.peer_bundle, &ids);
        let filter = if protocol == Protocol::Tcp {
            tcp_proxy()
        } else {
            http_proxy(json!({}), None)
        };
        let listener = json!({"filter_chains": [{"filters": [filter]}]});
        Envoy::start(
            listener,
            upstream_cluster(imported.port, protocol, Some(tls)),
        )
        .await
    }

    fn bundles(&self) -> [TrustBundle; 2] {
        [self.local_bundle.clone(), self.peer_bundle.clone()]
    }

    /// Returns the fixture's intentions as Envoy RBAC rules, for a default policy of deny.
    fn rules(&self, protocol: Protocol) -> Value {
        let regex = |pattern: String| json!({"safe_regex": {"regex": pattern}});
        let principal =
            |id: &str| json!({"authenticated": {"principal_name": regex(format!("^{id}$"))}});
        let source = format!(
            "spiffe://{}/ns/default/dc/[^/]+/svc/{ALLOWED}",
            self.peer_bundle.trust_domain()
        );
        let Some(forbidden) = forbidden_path(protocol) else {
            let policy =
                json!({"principals": [principal(&source)], "permissions": [{"any": true}]});
            return json!({"action": "ALLOW", "policies": {"consul-intentions-layer4": policy}});
        };
        let gateway = principal(&format!(
            "spiffe://{}/gateway/mesh/dc/[^/]+",
            self.local_bundle.trust_domain()
        ));
        let first_xfcc_element = json!({"header": {
            "name": "x-forwarded-client-cert",
            "string_match": regex(format!("^[^,]+;URI={source}(?:,.*)?$")),
        }});
        let path_prefix = |prefix| json!({"url_path": {"path": {"prefix": prefix}}});
        let path_rules = json!([path_prefix("/"), {"not_rule": path_prefix(forbidden)}]);
        let policy = json!({
            "principals": [{"and_ids": {"ids": [gateway, first_xfcc_element]}}],
            "permissions": [{"and_rules": {"rules": path_rules}}],
        });
        json!({"action": "ALLOW", "policies": {"consul-intentions-layer7-0": policy}})
    }
}

/// Returns the connection manager settings that put the client's identity in
/// `x-forwarded-client-cert`.
fn xfcc_settings(mode: &str) -> Value {
    json!({
        "forward_client_cert_details": mode,
        "set_current_client_cert_details": {
            "subject": true, "cert": true, "chain": true, "dns": true, "uri": true,
        },
    })
}
