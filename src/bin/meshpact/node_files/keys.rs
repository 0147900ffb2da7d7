//! What meshpact does with each key of Consul's agent configuration.
//!
//! In the tables, `a.b|c` stands for the two keys `a.b` and `a.c`.

use std::{collections::BTreeMap, sync::LazyLock};

use self::{
    Treatment::{Honoured, NotNeeded, Refused, Renamed},
    ValueType::{Duration, Flag, List, Map, Number, Text},
};
use crate::limits::Role::{self, Agent, Server};

#[derive(Clone, Copy)]
pub(super) enum Treatment {
    /// The setting takes effect in these roles, and is not needed in the other role.
    Honoured(ValueType, &'static [Role]),
    /// The key is an older spelling of this key.
    Renamed(&'static str),
    /// The setting tunes something that meshpact does not have, such as gossip or Raft.
    NotNeeded,
    /// The setting would change behaviour in a way that meshpact cannot. It is accepted if it is
    /// empty or off, or has one of the `accepted` values. A setting that accepts `true` must be on.
    Refused {
        accepted: &'static [&'static str],
        way_forward: &'static str,
    },
}

#[derive(Clone, Copy)]
pub(super) enum ValueType {
    Text,
    Flag,
    Number,
    Duration,
    /// A list of texts. A later file appends to the list.
    List,
    /// Keys with a text each. A later file adds to the keys.
    Map,
}

/// The treatment of each key, by its whole path.
pub(super) static TREATMENTS: LazyLock<BTreeMap<String, Treatment>> = LazyLock::new(|| {
    let not_needed = NOT_NEEDED.iter().map(|pattern| (*pattern, NotNeeded));
    let rows = [HONOURED, RENAMED, REFUSED].concat().into_iter();
    rows.chain(not_needed)
        .flat_map(|(pattern, treatment)| expand(pattern).map(move |path| (path, treatment)))
        .collect()
});

/// The settings that a reload applies. The others take effect at the next start.
pub(super) const RELOADABLE: [&str; 4] = [
    "acl.tokens.config_file_service_registration",
    "acl.tokens.default",
    "acl.tokens.dns",
    "enable_local_script_checks",
];

const BOTH: &[Role] = &[Server, Agent];

#[rustfmt::skip]
const HONOURED: &[(&str, Treatment)] = &[
    ("acl.enabled", Honoured(Flag, BOTH)),
    ("acl.default_policy", Honoured(Text, &[Server])),
    ("acl.tokens.default|dns", Honoured(Text, BOTH)),
    ("acl.tokens.agent|config_file_service_registration", Honoured(Text, &[Agent])),
    ("acl.tokens.initial_management", Honoured(Text, &[Server])),
    ("acl_datacenter|primary_datacenter|datacenter", Honoured(Text, BOTH)),
    ("addresses.dns|http|https", Honoured(Text, BOTH)),
    ("addresses.grpc_tls", Honoured(Text, &[Server])),
    ("advertise_addr|advertise_addr_wan|bind_addr|client_addr", Honoured(Text, BOTH)),
    ("allowed_hosts", Honoured(List, BOTH)),
    ("audit_log|data_dir|log_level|node_id|node_name|partition|pid_file", Honoured(Text, BOTH)),
    ("bootstrap", Honoured(Flag, &[Server])),
    ("bootstrap_expect", Honoured(Number, &[Server])),
    ("connect.ca_config.cluster_id|id_mapping|trust_domain", Honoured(Text, &[Server])),
    ("connect.ca_config.chain_file|private_key_file|workload_api", Honoured(Text, &[Server])),
    ("connect.ca_config.address|intermediate_pki_path|namespace|role", Honoured(Text, &[Server])),
    ("connect.ca_config.ca_file|cert_file|key_file|token|token_file", Honoured(Text, &[Server])),
    ("connect.ca_provider", Honoured(Text, &[Server])),
    ("default_intention_policy", Honoured(Text, &[Server])),
    ("dns_config.node_ttl", Honoured(Duration, BOTH)),
    ("dns_config.only_passing", Honoured(Flag, BOTH)),
    ("dns_config.service_ttl", Honoured(Map, BOTH)),
    ("enable_local_script_checks|log_json|server", Honoured(Flag, BOTH)),
    ("etcd.endpoints", Honoured(List, &[Server])),
    ("etcd.ca_file|cert_file|key_file|password_file|prefix|user", Honoured(Text, &[Server])),
    ("etcd.no_compaction", Honoured(Flag, &[Server])),
    ("leave_on_terminate|skip_leave_on_interrupt", Honoured(Flag, &[Agent])),
    ("locality.region|zone", Honoured(Text, BOTH)),
    ("node_meta|tagged_addresses", Honoured(Map, BOTH)),
    ("peering.enabled", Honoured(Flag, &[Server])),
    ("ports.dns|http|https", Honoured(Number, BOTH)),
    ("ports.grpc_tls", Honoured(Number, &[Server])),
    ("retry_join|start_join", Honoured(List, BOTH)),
    ("tls.defaults|https|internal_rpc.ca_file|cert_file|key_file", Honoured(Text, BOTH)),
    ("tls.defaults|https|internal_rpc.verify_incoming|verify_outgoing", Honoured(Flag, BOTH)),
    ("tls.defaults|internal_rpc.verify_server_hostname", Honoured(Flag, BOTH)),
];

#[rustfmt::skip]
const RENAMED: &[(&str, Treatment)] = &[
    ("acl.tokens.master", Renamed("acl.tokens.initial_management")),
    ("acl_agent_token", Renamed("acl.tokens.agent")),
    ("acl_default_policy", Renamed("acl.default_policy")),
    ("acl_down_policy", Renamed("acl.down_policy")),
    ("acl_enable_key_list_policy", Renamed("acl.enable_key_list_policy")),
    ("acl_master_token", Renamed("acl.tokens.initial_management")),
    ("acl_token", Renamed("acl.tokens.default")),
    ("ca_file", Renamed("tls.defaults.ca_file")),
    ("ca_path", Renamed("tls.defaults.ca_path")),
    ("cert_file", Renamed("tls.defaults.cert_file")),
    ("key_file", Renamed("tls.defaults.key_file")),
    ("tls_cipher_suites", Renamed("tls.defaults.tls_cipher_suites")),
    ("tls_min_version", Renamed("tls.defaults.tls_min_version")),
    ("verify_incoming", Renamed("tls.defaults.verify_incoming")),
    ("verify_incoming_https", Renamed("tls.https.verify_incoming")),
    ("verify_incoming_rpc", Renamed("tls.internal_rpc.verify_incoming")),
    ("verify_outgoing", Renamed("tls.defaults.verify_outgoing")),
    ("verify_server_hostname", Renamed("tls.internal_rpc.verify_server_hostname")),
];

const NOT_NEEDED: &[&str] = &[
    // Gossip
    "advertise_reconnect_timeout|disable_coordinates|disable_keyring_file|encrypt",
    "encrypt_verify_incoming|encrypt_verify_outgoing|gossip_lan|gossip_wan|protocol",
    "reconnect_timeout|reconnect_timeout_wan|rejoin_after_leave|serf_lan|serf_wan",
    "primary_gateways_interval|retry_interval|retry_interval_wan|retry_max|retry_max_wan",
    "ports.serf_lan|serf_wan",
    // Raft, and the RPC between Consul's agents and servers
    "autopilot|performance|raft_boltdb|raft_logstore|raft_protocol|raft_snapshot_interval",
    "raft_snapshot_threshold|raft_trailing_logs|rpc|server_name|server_rejoin_age_max",
    "cache|discovery_max_stale|translate_wan_addrs|use_streaming_backend",
    "limits.rpc_client_timeout|rpc_handshake_timeout|rpc_max_burst|rpc_max_conns_per_client|rpc_rate",
    "http_config.use_cache",
    "ports.server",
    // Envoy
    "addresses.grpc",
    "enable_central_service_config|xds",
    "ports.expose_max_port|expose_min_port|grpc|proxy_max_port|proxy_min_port",
    "tls.grpc",
    // The caching and the replication of ACLs
    "acl.disabled_ttl|enable_token_persistence|enable_token_replication|policy_ttl|role_ttl|token_ttl",
    "acl.tokens.agent_master|agent_recovery|replication",
    "acl_agent_master_token|acl_replication_token|acl_ttl|enable_acl_replication",
    // What is always on or always off here
    "audit.enabled",
    "disable_anonymous_signature|disable_host_node_id|disable_remote_exec|disable_update_check",
    "dns_config.allow_stale|cache_max_age|disable_compression|enable_truncate|max_stale|use_cache",
    "dns_config.recursor_strategy|recursor_timeout",
    "enable_debug|license_path|reporting|tls_prefer_server_cipher_suites|version",
    "log_rotate_bytes|log_rotate_duration|log_rotate_max_files|syslog_facility",
    "telemetry.disable_hostname|enable_host_metrics|prometheus_retention_time",
    "ui|ui_config|ui_content_path|ui_dir",
];

const NO_FEDERATION: &str = "meshpact has no WAN federation; make each datacenter a cluster of its \
                             own, and connect them with `meshpact peering`";
const LOG_TO_STDERR: &str = "logs go to standard error; have the service manager store them";
const SET_A_LIMIT: &str = "meshpact has limits of its own; remove this, and see --limit";
const FIXED: &str = "this cannot be changed; remove the setting";

#[rustfmt::skip]
const REFUSED: &[(&str, Treatment)] = &[
    ("acl.down_policy", only(&["extend-cache", "async-cache"], "an agent without servers keeps the permissions that it last fetched; remove the setting")),
    ("acl.enable_key_list_policy", refused("a token that may read a key may list it; remove the setting")),
    ("advertise_addr_ipv4|advertise_addr_ipv6|advertise_addr_wan_ipv4|advertise_addr_wan_ipv6", refused("put the address in tagged_addresses, under a key such as lan_ipv6")),
    ("alt_domain|domain", only(&["consul", "consul."], "DNS serves only the domain consul; have your resolver rewrite other names")),
    ("audit.sink", refused("set audit_log to the path of the file")),
    ("auto_config|auto_encrypt", refused("give each agent the CA's certificate in tls.defaults.ca_file, and a token")),
    ("auto_reload_config", refused("TLS files are read again by themselves; for other files, run `meshpact reload`")),
    ("check_output_max_size", only(&["4096"], FIXED)),
    ("check_update_interval|default_query_time", only(&["5m"], FIXED)),
    ("cloud|experiments|read_replica|segment|segments|snapshot_agent", refused("meshpact has no such feature; remove the setting")),
    ("connect.ca_config.leaf_cert_ttl", only(&["72h"], FIXED)),
    ("connect.ca_config.auth_method", refused("have Vault Agent log in and write the token to a file, and give that as token_file")),
    ("connect.ca_config.private_key|root_cert", refused("put the PEM texts in files, and use the ca_provider files")),
    ("connect.ca_config.root_pki_path|intermediate_cert_ttl", refused("meshpact does not create or renew the intermediate in Vault; do that in Vault, and remove the setting")),
    ("connect.ca_config.tls_skip_verify", refused("Vault's certificate is always verified; give its roots as ca_file")),
    ("connect.enable_mesh_gateway_wan_federation", refused(NO_FEDERATION)),
    ("connect.enabled", only(&["true"], "the mesh is always on; remove the setting")),
    ("disable_http_unprintable_char_filter|discard_check_output|session_ttl_min", refused(FIXED)),
    ("dns_config.a_record_limit|enable_additional_node_meta_txt|prefer_namespace|soa|udp_answer_limit", refused(FIXED)),
    ("enable_agent_tls_for_checks", refused("checks present no client certificate; use a script check for a service that needs one")),
    ("enable_script_checks", refused("scripts never come from the API; set enable_local_script_checks instead")),
    ("enable_syslog|log_file", refused(LOG_TO_STDERR)),
    ("http_config.allow_write_http_from|block_endpoints", refused("restrict the API with ACLs or client certificates instead")),
    ("http_config.max_header_bytes|response_headers", refused("put a reverse proxy in front of the API for this")),
    ("limits.http_max_conns_per_client|https_handshake_timeout|request_limits|txn_max_req_len", refused(SET_A_LIMIT)),
    ("limits.kv_max_value_size", only(&["524288"], FIXED)),
    ("max_query_time", only(&["10m", "600s"], FIXED)),
    ("ports.sidecar_max_port", only(&["21255"], "give each sidecar a port of its own instead")),
    ("ports.sidecar_min_port", only(&["21000"], "give each sidecar a port of its own instead")),
    ("primary_gateways|retry_join_wan|start_join_wan", refused(NO_FEDERATION)),
    ("recursors", refused("DNS answers only for the domain consul; have your resolver forward that domain here")),
    ("serf_lan_allowed_cidrs|serf_wan_allowed_cidrs", refused("agents join through the HTTP API; restrict it with ACLs or a firewall")),
    ("telemetry.circonus_api_token|dogstatsd_addr|dogstatsd_tags|statsd_address|statsite_address", refused("metrics are not pushed; scrape /metrics instead")),
    ("telemetry.filter_default|metrics_prefix|prefix_filter", refused("rename and filter the metrics where /metrics is scraped")),
    ("tls.defaults|https|internal_rpc.ca_path", refused("put the certificates in one file, and give it as ca_file")),
    ("tls.defaults|https|internal_rpc.tls_cipher_suites", refused("only modern cipher suites are offered; remove the setting")),
    ("tls.defaults|https|internal_rpc.tls_min_version", only(&["TLS_AUTO", "TLSv1_2", "tls12"], "TLS 1.2 and 1.3 are always offered; remove the setting")),
    ("unix_sockets", refused("the API listens only on TCP; use a loopback address")),
    ("watches", refused("run `consul watch` as a process of its own")),
];

const fn refused(way_forward: &'static str) -> Treatment {
    only(&[], way_forward)
}

const fn only(accepted: &'static [&'static str], way_forward: &'static str) -> Treatment {
    Refused {
        accepted,
        way_forward,
    }
}

/// Returns the paths that `pattern` stands for.
fn expand(pattern: &str) -> impl Iterator<Item = String> + use<> {
    let mut paths = vec![Vec::new()];
    for alternatives in pattern.split('.') {
        let extended = alternatives
            .split('|')
            .flat_map(|key| paths.iter().map(move |path| [path, &[key][..]].concat()));
        paths = extended.collect();
    }
    let paths: Vec<_> = paths.iter().map(|path| path.join(".")).collect();
    paths.into_iter()
}
