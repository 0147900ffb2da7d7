//! Defines `--peer-proxy`, which every process that connects to peers takes.

use clap::Args;
use meshpact::{Error, HttpProxy, Result};

#[derive(Args)]
pub struct PeerProxyFlag {
    /// Connect to peers through this HTTP CONNECT proxy, such as `http://user:password@host:3128`
    // The value is not parsed by clap, whose error would show the password.
    #[arg(
        long,
        value_name = "URL",
        env = "MESHPACT_PEER_PROXY",
        hide_env_values = true
    )]
    peer_proxy: Option<String>,
}

impl PeerProxyFlag {
    /// Returns the proxy, if one is named. An empty value names none.
    pub fn parse(&self) -> Result<Option<HttpProxy>> {
        let url = self.peer_proxy.as_deref().filter(|url| !url.is_empty());
        url.map(str::parse)
            .transpose()
            .map_err(|error: Error| Error::new(error.kind(), format_args!("--peer-proxy: {error}")))
    }
}
