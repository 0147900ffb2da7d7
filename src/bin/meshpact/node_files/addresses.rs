//! Works out a node's addresses from its settings.

use std::net::IpAddr;

use meshpact::{Result, model::HostPort};

use super::Settings;

/// The port of Consul's gossip, which `retry_join` often gives.
const GOSSIP_PORT: u16 = 8301;
pub const DEFAULT_HTTP_PORT: u16 = 8500;
const DEFAULT_HTTPS_PORT: u16 = 8501;

/// What the key `ports.<listener>` says.
#[derive(Clone, Copy, PartialEq)]
pub enum Port {
    Unset,
    /// The number is negative, which switches the listener off.
    Off,
    Number(u16),
}

impl Port {
    /// Returns the port's number, or `None` if the listener is off.
    pub fn or(self, default: u16) -> Option<u16> {
        match self {
            Self::Unset => Some(default),
            Self::Off => None,
            Self::Number(number) => Some(number),
        }
    }
}

impl Settings {
    pub fn port(&self, listener: &str) -> Result<Port> {
        let path = format!("ports.{listener}");
        match self.number(&path) {
            None => Ok(Port::Unset),
            Some(..=0) => Ok(Port::Off),
            Some(number) => u16::try_from(number)
                .map(Port::Number)
                .map_err(|_| self.refuse(&path, "must be at most 65535, or -1 for no listener")),
        }
    }

    /// Returns the host on which `listener` listens, if the settings give one.
    pub fn listen_host(&self, listener: &str) -> Result<Option<String>> {
        match self.host(&format!("addresses.{listener}"))? {
            Some(host) => Ok(Some(host)),
            None => self.host("client_addr"),
        }
    }

    /// Returns the `host:port` on which `listener` listens. The host is loopback by default.
    pub fn listen_address(&self, listener: &str, port: u16) -> Result<String> {
        let host = self.listen_host(listener)?;
        Ok(with_port(host.as_deref().unwrap_or("127.0.0.1"), port))
    }

    /// Returns the host at which other machines reach the node.
    pub fn advertised_host(&self) -> Result<Option<String>> {
        let is_wildcard = |host: &String| host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
        let bound = self.host("bind_addr")?.filter(|host| !is_wildcard(host));
        Ok(self.host("advertise_addr")?.or(bound))
    }

    /// Returns the addresses of the servers' HTTP APIs. Consul's lists give gossip addresses, so an
    /// entry with the gossip port or with no port gets the API's usual port.
    pub fn server_addresses(&self, uses_tls: bool) -> Result<Vec<String>> {
        let api_port = if uses_tls {
            DEFAULT_HTTPS_PORT
        } else {
            DEFAULT_HTTP_PORT
        };
        let mut addresses = Vec::new();
        for path in ["retry_join", "start_join"] {
            for entry in self.list(path) {
                if entry.contains("provider=") || entry.contains("{{") {
                    let cause = "cloud auto-join and templates are not supported; list the \
                                 servers, or give a DNS name that resolves to them";
                    return Err(self.refuse(path, cause));
                }
                let address = match entry.parse::<HostPort>() {
                    _ if entry.contains("://") => entry.into(),
                    Ok(given) if given.port() != GOSSIP_PORT => entry.into(),
                    Ok(gossip) => with_port(gossip.host(), api_port),
                    Err(_) => with_port(entry, api_port),
                };
                if !addresses.contains(&address) {
                    addresses.push(address);
                }
            }
        }
        Ok(addresses)
    }

    /// Returns the one host at `path`. Of the templates that Consul allows there, this evaluates
    /// the two that most files use.
    pub fn host(&self, path: &str) -> Result<Option<String>> {
        let Some(text) = self.text(path).map(str::trim) else {
            return Ok(None);
        };
        if let Some(template) = text.strip_prefix("{{").and_then(|it| it.strip_suffix("}}")) {
            let ip = evaluate(template).map_err(|cause| self.refuse(path, cause))?;
            return Ok(Some(ip.to_string()));
        }
        if text.starts_with("unix:") || text.contains(char::is_whitespace) {
            let cause =
                "must be one IP address or host name; Unix sockets and lists are not supported";
            return Err(self.refuse(path, cause));
        }
        Ok(Some(text.trim_matches(['[', ']']).into()))
    }
}

fn with_port(host: &str, port: u16) -> String {
    let host = host.trim_matches(['[', ']']);
    if host.contains(':') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

/// Evaluates `GetPrivateIP` or `GetInterfaceIP "name"`.
fn evaluate(template: &str) -> Result<IpAddr, String> {
    let mut interfaces = if_addrs::get_if_addrs()
        .map_err(|cause| format!("cannot list this machine's addresses: {cause}"))?;
    match template.split_whitespace().collect::<Vec<_>>()[..] {
        ["GetPrivateIP"] => {
            interfaces.retain(|it| matches!(it.ip(), IpAddr::V4(ip) if ip.is_private()));
            match &interfaces[..] {
                [only] => Ok(only.ip()),
                all => Err(format!(
                    "this machine has {} private addresses; write the one to use, or use GetInterfaceIP",
                    all.len()
                )),
            }
        }
        ["GetInterfaceIP", name] => {
            let name = name.trim_matches(['"', '`']);
            interfaces.retain(|it| it.name == name && !it.is_link_local());
            let addresses = interfaces.iter().map(if_addrs::Interface::ip);
            let preferred = addresses.min_by_key(IpAddr::is_ipv6);
            preferred
                .ok_or_else(|| format!("this machine has no interface {name:?} with an address"))
        }
        _ => Err(
            "of Consul's templates, only GetPrivateIP and GetInterfaceIP are supported; \
                  write the address itself"
                .into(),
        ),
    }
}
