//! Keeps web pages away from the API. A page can make its visitor's browser send requests to
//! loopback, and by pointing its own name there (DNS rebinding) can read the answers too.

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

pub(crate) struct BrowserGuard {
    pub(super) allowed_hosts: Vec<String>,
    /// Not needed where clients show a certificate, which a rebound name's page cannot get past.
    pub(super) checks_host: bool,
    /// Whether to look up which local user has made each connection. If not, every client counts as the owner.
    pub(crate) identifies_users: bool,
}

impl BrowserGuard {
    /// `local` is the address at which the request arrived.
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
                "this server is not called {}; if it is, start it with --allow-host",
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
                "requests from another site's pages are refused"
            );
        }
        if ui::is_page(request.uri().path()) {
            return Ok(());
        }
        // A browser sends no Origin with an image or a link, but does send this.
        let is_cross_site = headers
            .get_all("sec-fetch-site")
            .into_iter()
            .any(|site| site != "same-origin" && site != "none");
        ensure!(
            !is_cross_site,
            Denied,
            "requests from another site's pages are refused"
        );
        Ok(())
    }

    fn is_allowed_host(&self, host: &str, local: IpAddr) -> bool {
        // Not 0.0.0.0: browsers reach loopback by it, and then send no Sec-Fetch-Site.
        let is_own_address = |ip: IpAddr| ip.is_loopback() || ip == local.to_canonical();
        let mut names = self
            .allowed_hosts
            .iter()
            .map(String::as_str)
            .chain(["localhost"]);
        host.parse().is_ok_and(is_own_address) || names.any(|name| name.eq_ignore_ascii_case(host))
    }
}
