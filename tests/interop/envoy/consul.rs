//! Envoy as Consul configures it, for the service `api` that `east` exports to `west`.
//!
//! Names and IDs are spelt out in Consul's forms, so that a mistake in ours cannot cancel itself out.

use meshpact::{
    Cluster,
    model::{Protocol, Service},
    parts::TrustBundle,
};
use serde_json::{Value, json};

use super::{
    bootstrap::{Envoy, Leaf, extension, http_proxy, next_hop, speaks_http2, tcp_proxy},
    scene::{ALLOWED, forbidden_path},
};

/// What one cluster's servers tell its proxies.
pub struct ControlPlane<'a> {
    cluster: &'a Cluster,
    own: TrustBundle,
    /// As it came over the peering.
    peer: TrustBundle,
}

impl<'a> ControlPlane<'a> {
    pub async fn of(cluster: &'a Cluster) -> Self {
        let own = TrustBundle::clone(&cluster.identity().roots().await.unwrap().get());
        let peer = cluster.peerings().bundles().await.unwrap().get()[0]
            .bundle
            .clone();
        Self { cluster, own, peer }
    }

    pub fn service_id(&self, name: &str) -> String {
        format!(
            "spiffe://{}/ns/default/dc/{}/svc/{name}",
            self.own.trust_domain(),
            self.cluster.datacenter()
        )
    }

    pub fn gateway_id(&self) -> String {
        format!(
            "spiffe://{}/gateway/mesh/dc/{}",
            self.own.trust_domain(),
            self.cluster.datacenter()
        )
    }

    pub fn exported_name(&self) -> String {
        format!(
            "api.default.default.west.external.{}",
            self.own.trust_domain()
        )
    }

    /// The exporter's gateway, in front of the mTLS port of `api`.
    pub async fn gateway(&self, protocol: Protocol, port: u16) -> Envoy {
        let (mut chain, next) = if protocol == Protocol::Tcp {
            (
                json!({"filters": [tcp_proxy()]}),
                next_hop(port, protocol, None),
            )
        } else {
            let leaf = Leaf::issue(self.cluster, &self.gateway_id()).await;
            let internal_name = format!("api.default.east.internal.{}", self.own.trust_domain());
            let onward = leaf.dialing(&internal_name, &self.own, &[&self.service_id("api")]);
            // Its ALPN follows the gateway's own protocol, which is tcp.
            let chain = json!({
                "transport_socket": leaf.accepting(&self.bundles(), &[]),
                "filters": [http_proxy(naming_callers("SANITIZE_SET"), None)],
            });
            (chain, next_hop(port, protocol, Some(onward)))
        };
        chain["filter_chain_match"] = json!({"server_names": [self.exported_name()]});
        let inspector = extension(
            "envoy.filters.listener.tls_inspector",
            "filters.listener.tls_inspector.v3.TlsInspector",
            json!({}),
        );
        Envoy::start(
            json!({"listener_filters": [inspector], "filter_chains": [chain]}),
            next,
        )
        .await
    }

    /// The public listener of the sidecar of `api`, whose application is on `port`.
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
            let mut settings = naming_callers("APPEND_FORWARD");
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
            .accepting(&self.bundles(), alpn);
        let listener = json!({"filter_chains": [{"transport_socket": tls, "filters": filters}]});
        Envoy::start(listener, next_hop(port, protocol, None)).await
    }

    /// The upstream listener of the sidecar of `caller`. All that it knows of `api` is what was `imported`.
    pub async fn outbound_sidecar(&self, caller: &str, imported: &Service) -> Envoy {
        let meta = &json!(imported)["Connect"]["PeerMeta"];
        let protocol = serde_json::from_value(meta["Protocol"].clone()).unwrap();
        let ids = Vec::from_iter(
            meta["SpiffeID"]
                .as_array()
                .unwrap()
                .iter()
                .map(|id| id.as_str().unwrap()),
        );
        let leaf = Leaf::issue(self.cluster, &self.service_id(caller)).await;
        let tls = leaf.dialing(meta["SNI"][0].as_str().unwrap(), &self.peer, &ids);
        let filter = if protocol == Protocol::Tcp {
            tcp_proxy()
        } else {
            http_proxy(json!({}), None)
        };
        let listener = json!({"filter_chains": [{"filters": [filter]}]});
        Envoy::start(listener, next_hop(imported.port, protocol, Some(tls))).await
    }

    fn bundles(&self) -> [TrustBundle; 2] {
        [self.own.clone(), self.peer.clone()]
    }

    /// The scene's intentions under default deny.
    fn rules(&self, protocol: Protocol) -> Value {
        let regex = |pattern: String| json!({"safe_regex": {"regex": pattern}});
        let holder =
            |id: &str| json!({"authenticated": {"principal_name": regex(format!("^{id}$"))}});
        let source = format!(
            "spiffe://{}/ns/default/dc/[^/]+/svc/{ALLOWED}",
            self.peer.trust_domain()
        );
        let Some(forbidden) = forbidden_path(protocol) else {
            let policy = json!({"principals": [holder(&source)], "permissions": [{"any": true}]});
            return json!({"action": "ALLOW", "policies": {"consul-intentions-layer4": policy}});
        };
        let gateway = holder(&format!(
            "spiffe://{}/gateway/mesh/dc/[^/]+",
            self.own.trust_domain()
        ));
        let named_first = json!({"header": {
            "name": "x-forwarded-client-cert",
            "string_match": regex(format!("^[^,]+;URI={source}(?:,.*)?$")),
        }});
        let under = |prefix| json!({"url_path": {"path": {"prefix": prefix}}});
        let policy = json!({
            "principals": [{"and_ids": {"ids": [gateway, named_first]}}],
            "permissions": [{"and_rules": {"rules": [under("/"), {"not_rule": under(forbidden)}]}}],
        });
        json!({"action": "ALLOW", "policies": {"consul-intentions-layer7-0": policy}})
    }
}

fn naming_callers(mode: &str) -> Value {
    json!({
        "forward_client_cert_details": mode,
        "set_current_client_cert_details": {
            "subject": true, "cert": true, "chain": true, "dns": true, "uri": true,
        },
    })
}
