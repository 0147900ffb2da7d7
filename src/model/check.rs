//! Health check definitions, which tell an agent how to run a check. A check's latest result is a
//! [`Check`].

use std::{collections::BTreeMap, time::Duration};

use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use serde::{Deserialize, Serialize};

use super::{
    address::HostPort,
    config::{Opaque, is_set},
    duration::Period,
    health::{Check, Health},
    is_default,
};
use crate::runtime::{
    error::{Quoted, Result, ResultExt, ensure, error},
    secret::Secret,
};

/// The name of the TCP check that is added to a sidecar that is registered without checks.
pub(crate) const SIDECAR_LISTENING_CHECK: &str = "Connect Sidecar Listening";

/// The ID of the check that puts a node in maintenance mode. Consul's clients recognise this ID.
pub(crate) const NODE_MAINTENANCE_CHECK: &str = "_node_maintenance";
/// The prefix of the ID of the check that puts a service in maintenance mode, as in Consul.
pub(crate) const SERVICE_MAINTENANCE_PREFIX: &str = "_service_maintenance:";

/// Returns whether `check` is the one that puts a node or a service in maintenance mode.
pub(crate) fn is_maintenance(check: &super::Check) -> bool {
    check.id == NODE_MAINTENANCE_CHECK || check.id.starts_with(SERVICE_MAINTENANCE_PREFIX)
}

/// How much of a check's output is kept. This is Consul's default.
pub(crate) const MAX_OUTPUT_BYTES: usize = 4096;

/// Where a definition comes from, which decides whether it may hold a token or a script.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    /// The body of an API request, or a file that a client reads in order to send it as one.
    Request,
    /// A file that a server or an agent loads itself.
    NodeFile { allows_scripts: bool },
}

/// A health check definition, in the format of Consul's agent API. A valid definition configures
/// exactly one kind of check: TTL, HTTP, TCP, gRPC, alias or script.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub(crate) struct CheckDefinition {
    #[serde(rename = "CheckID", alias = "ID", skip_serializing_if = "is_default")]
    pub(crate) id: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) name: String,
    #[serde(rename = "ServiceID", skip_serializing_if = "is_default")]
    pub(crate) service_id: String,
    /// The check's initial status. The default is critical.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) status: Option<Health>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) notes: String,
    #[serde(rename = "TTL", skip_serializing_if = "is_default")]
    pub(crate) ttl: Period,
    #[serde(rename = "TCP", skip_serializing_if = "is_default")]
    pub(crate) tcp: Option<HostPort>,
    #[serde(rename = "TCPUseTLS", skip_serializing_if = "is_default")]
    pub(crate) tcp_use_tls: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) interval: Period,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) timeout: Period,
    /// The ID of the instance whose health an alias check mirrors.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) alias_service: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) success_before_passing: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) failures_before_critical: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) deregister_critical_service_after: Period,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) failures_before_warning: u32,
    /// The node whose health an alias check mirrors or, if `alias_service` is set, the node of that
    /// instance. Empty means the agent's own node.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) alias_node: String,
    /// The only service names whose health an alias check may mirror. The agent sets this list when
    /// the ACL token that registered the check cannot read every service. Empty means no
    /// restriction.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) alias_permitted_names: Vec<String>,
    #[serde(rename = "HTTP", skip_serializing_if = "is_default")]
    pub(crate) http: String,
    #[serde(skip_serializing_if = "is_default")]
    method: String,
    #[serde(skip_serializing_if = "is_default")]
    header: BTreeMap<String, Vec<String>>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) body: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) disable_redirects: bool,
    /// The target of a gRPC check: `host:port`, optionally followed by `/` and the name of the gRPC
    /// service to check.
    #[serde(rename = "GRPC", skip_serializing_if = "is_default")]
    pub(crate) grpc: String,
    #[serde(rename = "GRPCUseTLS", skip_serializing_if = "is_default")]
    pub(crate) grpc_use_tls: bool,
    #[serde(rename = "TLSSkipVerify", skip_serializing_if = "is_default")]
    pub(crate) tls_skip_verify: bool,
    #[serde(rename = "TLSServerName", skip_serializing_if = "is_default")]
    pub(crate) tls_server_name: String,
    /// The command of a script check. It is never stored or sent, so nobody can make a node run a
    /// program by writing to the store. The node keeps the commands from its files in memory.
    #[serde(alias = "ScriptArgs", alias = "Script", skip_serializing)]
    args: Opaque,
    /// Whether this is a script check. [`admit`](Self::admit) sets this field.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) runs_script: bool,
    /// Not supported. Declared so that it is refused with a specific error, and so that the empty
    /// value that Go clients send is accepted. The same goes for the next three fields.
    #[serde(rename = "DockerContainerID", skip_serializing)]
    docker_container_id: Opaque,
    #[serde(rename = "UDP", skip_serializing)]
    udp: Opaque,
    #[serde(rename = "H2PING", skip_serializing)]
    h2ping: Opaque,
    #[serde(rename = "OSService", skip_serializing)]
    os_service: Opaque,
    /// Accepted in files, and never needed: an agent's own token covers the checks on its node.
    #[serde(skip_serializing)]
    token: Option<Secret>,
    /// Accepted only if it is unset or [`MAX_OUTPUT_BYTES`].
    #[serde(skip_serializing)]
    output_max_size: usize,
}

impl CheckDefinition {
    /// Creates a TTL check whose initial status is `status`.
    pub(crate) fn ttl(id: &str, ttl: Duration, status: Health) -> Self {
        Self {
            id: id.into(),
            name: id.into(),
            ttl: Period(ttl),
            status: Some(status),
            ..Self::default()
        }
    }

    /// Creates a check that opens a TCP connection to `address` every `interval`.
    pub(crate) fn tcp(name: &str, address: HostPort, interval: Duration) -> Self {
        Self {
            name: name.into(),
            tcp: Some(address),
            interval: Period(interval),
            ..Self::default()
        }
    }

    /// Creates a check that mirrors the health of the instance `service_id`.
    pub(crate) fn alias(name: &str, service_id: &str) -> Self {
        Self {
            name: name.into(),
            alias_service: service_id.into(),
            ..Self::default()
        }
    }

    pub(crate) fn is_ttl(&self) -> bool {
        !is_default(&self.ttl)
    }

    /// Returns Consul's name for each kind of check that this definition configures. A valid
    /// definition has exactly one kind.
    pub(crate) fn kinds(&self) -> impl Iterator<Item = &'static str> + use<> {
        let kinds = [
            ("ttl", self.is_ttl()),
            ("http", !self.http.is_empty()),
            ("tcp", self.tcp.is_some()),
            ("grpc", !self.grpc.is_empty()),
            ("script", self.runs_script),
            (
                "alias",
                !self.alias_service.is_empty() || !self.alias_node.is_empty(),
            ),
        ];
        kinds
            .into_iter()
            .filter_map(|(kind, is_configured)| is_configured.then_some(kind))
    }

    /// Parses and returns the method, URL and headers of an HTTP check's request.
    pub(crate) fn http_request(&self) -> Result<(Method, Uri, HeaderMap)> {
        let url: Option<Uri> = self
            .http
            .parse()
            .ok()
            .filter(|url| url_host_port(url).is_ok());
        let url =
            url.ok_or_else(|| error!(Invalid, "must be an http:// or https:// URL").at("HTTP"))?;
        let has_password = url
            .authority()
            .is_some_and(|authority| authority.as_str().contains('@'));
        ensure!(
            !has_password,
            Unsupported.at("HTTP"),
            "credentials in the URL are not supported; use an Authorization header instead"
        );
        let method = if self.method.is_empty() {
            Ok(Method::GET)
        } else {
            self.method.parse()
        };
        let method = method.map_err(|_| {
            error!(Invalid, "{} is not a method", Quoted(&self.method)).at("Method")
        })?;
        let mut headers = HeaderMap::new();
        for (name, values) in &self.header {
            for value in values {
                let parsed = HeaderName::try_from(name)
                    .ok()
                    .zip(HeaderValue::try_from(value).ok());
                let added = parsed.and_then(|(name, value)| headers.try_append(name, value).ok());
                ensure!(
                    added.is_some(),
                    Invalid.at("Header"),
                    "{} has an invalid header name or value",
                    Quoted(name)
                );
            }
        }
        Ok((method, url, headers))
    }

    /// Parses and returns the address and gRPC service name of a gRPC check. The service name may
    /// be empty.
    pub(crate) fn grpc_target(&self) -> Result<(HostPort, &str)> {
        let (address, service) = self.grpc.split_once('/').unwrap_or((&self.grpc, ""));
        Ok((address.parse().at("GRPC")?, service))
    }

    /// Refuses what a definition from `origin` may not hold, and marks a script check as such.
    pub(crate) fn admit(&mut self, origin: Origin) -> Result<()> {
        refuse_token_in_request(self.token.take().as_ref(), origin)?;
        if !is_set(&self.args) && !self.runs_script {
            return Ok(());
        }
        let Origin::NodeFile { allows_scripts } = origin else {
            return Err(error!(
                Unsupported,
                "a script check cannot be registered through the API, since whoever may register a \
                 service could then run programs here; define it in the configuration files of the \
                 server or agent, or run the script yourself and report to a TTL check"
            )
            .at("Args"));
        };
        ensure!(
            allows_scripts,
            Denied.at("Args"),
            "script checks are turned off; set enable_local_script_checks to run them"
        );
        ensure!(
            self.command().is_some(),
            Invalid.at("Args"),
            r#"must be a list of a program and its arguments, such as ["sh", "-c", "…"]"#
        );
        self.runs_script = true;
        Ok(())
    }

    /// Returns the program and the arguments of a script check that has just been read from a file.
    pub(crate) fn command(&self) -> Option<Vec<String>> {
        Vec::deserialize(&self.args).ok()
    }

    pub(crate) fn validate(&self) -> Result<()> {
        for (field, value, alternative) in [
            ("DockerContainerID", &self.docker_container_id, "a script"),
            ("UDP", &self.udp, "a script"),
            ("H2PING", &self.h2ping, "a TCP or gRPC"),
            ("OSService", &self.os_service, "a script"),
        ] {
            ensure!(
                !is_set(value),
                Unsupported.at(field),
                "this kind of check is not supported; use {alternative} check"
            );
        }
        ensure!(
            [0, MAX_OUTPUT_BYTES].contains(&self.output_max_size),
            Unsupported.at("OutputMaxSize"),
            "is always {MAX_OUTPUT_BYTES}; remove the field"
        );
        for (field, Period(duration)) in [
            ("TTL", self.ttl),
            ("Interval", self.interval),
            ("Timeout", self.timeout),
        ] {
            let is_plausible = duration.is_zero() || duration >= Duration::from_millis(1);
            ensure!(
                is_plausible,
                Invalid.at(field),
                "is {duration:?}; a bare number is nanoseconds, so write \"5s\""
            );
        }
        let mut kinds = self.kinds();
        let (Some(kind), None) = (kinds.next(), kinds.next()) else {
            return Err(error!(
                Invalid,
                "exactly one of TTL, HTTP, TCP, GRPC, AliasService and Args is required"
            ));
        };
        let interval_matches_kind =
            matches!(kind, "http" | "tcp" | "grpc" | "script") != is_default(&self.interval);
        ensure!(
            interval_matches_kind,
            Invalid.at("Interval"),
            "is required for an HTTP, TCP, gRPC or script check, and not allowed for other kinds"
        );
        match kind {
            "http" => self.http_request().map(drop),
            "grpc" => self.grpc_target().map(drop),
            _ => Ok(()),
        }
    }

    /// Validates the definition and returns the check in its initial state. The check's ID is
    /// `default_id` unless the definition sets an ID.
    pub(crate) fn to_check(&self, default_id: &str, service_id: &str) -> Result<Check> {
        self.validate()?;
        let id = if self.id.is_empty() {
            default_id
        } else {
            &self.id
        };
        super::instance::check_id(id).at("CheckID")?;
        Ok(Check {
            id: id.into(),
            name: if self.name.is_empty() {
                id.into()
            } else {
                self.name.clone()
            },
            status: self.status.unwrap_or_default(),
            notes: self.notes.clone(),
            output: String::new(),
            service_id: service_id.into(),
            definition: Some(Box::new(self.clone())),
            external_definition: None,
        })
    }
}

/// Refuses a token in the body of a request, where it would not be the token that authorizes it.
pub(super) fn refuse_token_in_request(token: Option<&Secret>, origin: Origin) -> Result<()> {
    ensure!(
        token.is_none() || origin != Origin::Request,
        Unsupported.at("Token"),
        "a token inside a definition is not supported, except in the configuration files of a \
         server or agent; remove it, and register the service with that token"
    );
    Ok(())
}

/// Returns the host and port of an `http` or `https` URL, using the scheme's default port if the
/// URL has none.
pub(crate) fn url_host_port(url: &Uri) -> Result<HostPort> {
    let default_port = match url.scheme_str() {
        Some("http") => 80,
        Some("https") => 443,
        _ => return Err(error!(Invalid, "only http and https URLs are followed")),
    };
    HostPort::new(
        url.host().unwrap_or_default().trim_matches(['[', ']']),
        url.port_u16().unwrap_or(default_port),
    )
}
