//! Rejects the requests that a malicious web page could make a browser send to the HTTP API.
//!
//! Any page can make its visitor's browser send requests to loopback. If the page's own host name
//! is then pointed at loopback (DNS rebinding), the page can also read the responses.

use std::net::IpAddr;

use http::{
    Request,
    header::{HOST, ORIGIN},
    uri::Authority,
};

use crate::{
    runtime::error::{Quoted, Result, ensure, error},
    server::ui,
};

/// Checks the `Host`, `Origin` and `Sec-Fetch-Site` headers of each request.
#[derive(Clone)]
pub(crate) struct BrowserGuard {
    /// The values of `Host` that are accepted besides `localhost`, loopback addresses and the
    /// address at which the request arrived.
    pub(super) allowed_hosts: Vec<String>,
    /// Whether to check `Host`. The check is unnecessary when client certificates are required,
    /// because a page that uses DNS rebinding cannot get through the TLS handshake.
    pub(super) checks_host: bool,
    /// Whether to look up which local user made each connection. If not, every client counts as
    /// `LocalUser::Owner`.
    pub(crate) identifies_users: bool,
}

impl BrowserGuard {
    /// Fails if `request` may have come from another site's page. `local` is the address at which
    /// the request arrived.
    pub(crate) fn check<B>(&self, request: &Request<B>, local: IpAddr) -> Result<()> {
        let headers = request.headers();
        let host_headers = headers
            .get_all(HOST)
            .into_iter()
            .map(|host| Authority::try_from(host.as_bytes()).ok());
        let hosts: Option<Vec<Authority>> = host_headers
            .chain(request.uri().authority().cloned().map(Some))
            .collect();
        let hosts = hosts.ok_or_else(|| error!(Invalid, "the Host header is malformed"))?;
        for host in hosts
            .iter()
            .map(Authority::host)
            .filter(|_| self.checks_host)
        {
            let is_allowed = self.is_allowed_host(host.trim_matches(['[', ']']), local);
            ensure!(
                is_allowed,
                Denied,
                "{} is not an allowed host name for this server; if clients should use that name, \
                 add it to the server's allowed hosts",
                Quoted(host)
            );
        }
        for origin in headers.get_all(ORIGIN) {
            let site = origin
                .to_str()
                .ok()
                .and_then(|origin| origin.split_once("://"))
                .map(|(_, site)| site);
            let is_same_origin = site.is_some_and(|site| hosts.iter().any(|host| host == site));
            ensure!(
                is_same_origin,
                Denied,
                "cross-origin requests from another site's pages are refused"
            );
        }
        // Another site may link to the web UI, so the UI's pages are exempt from the next check.
        if ui::is_page_path(request.uri().path()) {
            return Ok(());
        }
        // Browsers send no `Origin` when they load an image or follow a link, but they do send
        // `Sec-Fetch-Site`.
        let is_cross_site = headers
            .get_all("sec-fetch-site")
            .into_iter()
            .any(|site| site != "same-origin" && site != "none");
        ensure!(
            !is_cross_site,
            Denied,
            "cross-origin requests from another site's pages are refused"
        );
        Ok(())
    }

    fn is_allowed_host(&self, host: &str, local: IpAddr) -> bool {
        // 0.0.0.0 is deliberately not allowed. Browsers reach loopback through that address, and
        // send no `Sec-Fetch-Site` when they do.
        let is_own_address = |ip: IpAddr| ip.is_loopback() || ip == local.to_canonical();
        let mut names = self
            .allowed_hosts
            .iter()
            .map(String::as_str)
            .chain(["localhost"]);
        host.parse().is_ok_and(is_own_address) || names.any(|name| name.eq_ignore_ascii_case(host))
    }
}
