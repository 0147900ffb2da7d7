//! The paths of the certificate files with which the HTTP API serves HTTPS.

use std::path::PathBuf;

use crate::{
    runtime::error::{Result, ensure},
    tls::server_files::ServerTls,
};

#[derive(Debug, Default)]
pub(crate) struct TlsFiles {
    pub(crate) chain_and_key: Option<(PathBuf, PathBuf)>,
    /// The CA roots that client certificates must chain to, if client certificates are required.
    pub(super) client_roots: Option<PathBuf>,
}

impl TlsFiles {
    /// Loads the files. Returns `None` if the API is to serve plain HTTP.
    pub(crate) fn open(&self) -> Result<Option<ServerTls>> {
        ensure!(
            self.chain_and_key.is_some() || self.client_roots.is_none(),
            Invalid,
            "client certificates need HTTPS; give the server a certificate and key"
        );
        let open = |(chain, key): &(PathBuf, PathBuf)| {
            ServerTls::open(chain, key, self.client_roots.as_deref())
        };
        self.chain_and_key.as_ref().map(open).transpose()
    }
}
