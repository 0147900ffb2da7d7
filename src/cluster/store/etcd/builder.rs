//! The settings of an [`EtcdStore`]: etcd's endpoints, the key prefix, TLS and credentials.

use std::{path::PathBuf, sync::Arc};

use rustls::RootCertStore;
use rustls_pki_types::ServerName;

use super::{
    EtcdInner, EtcdStore,
    compactor::Compactor,
    connection::{Channel, EtcdEndpoint, Login},
    failure::is_over_quota,
    feed::Feed,
    keys::Keys,
    members::EtcdMembers,
    monitor::Monitor,
    rollback::RollbackGuard,
};
use crate::{
    mesh::dialer::Dialer,
    model::HostPort,
    runtime::{
        error::{ErrorKind, Quoted, Result, ResultExt, ensure, error},
        lifecycle::Lifecycle,
    },
    tls::client_files::ClientTls,
};

/// Settings for an [`EtcdStore`]. Created by [`EtcdStore::builder`].
///
/// If the CA file, the certificate or the key is replaced on disk, new connections use the new file
/// within a second. If the new file cannot be used, that is logged and the last good version stays
/// in use.
#[derive(Clone, Debug)]
#[must_use]
pub struct EtcdBuilder {
    addresses: Result<Vec<EndpointAddress>>,
    prefix: String,
    ca_file: Option<PathBuf>,
    client_certificate: Option<(PathBuf, PathBuf)>,
    login: Option<Login>,
    compaction_enabled: bool,
}

/// One endpoint as the user wrote it.
#[derive(Clone, Debug)]
struct EndpointAddress {
    /// Whether the scheme is `https`, or `None` if the endpoint has no scheme.
    https: Option<bool>,
    host_port: HostPort,
}

impl EtcdBuilder {
    pub(super) fn new(endpoints: String) -> Self {
        Self {
            addresses: endpoints
                .split(',')
                .map(str::trim)
                .map(EndpointAddress::parse)
                .collect(),
            prefix: "meshpact/".into(),
            ca_file: None,
            client_certificate: None,
            login: None,
            compaction_enabled: true,
        }
    }

    /// Sets the prefix of every key. The default is `meshpact/`, and a trailing `/` is added if it
    /// is missing.
    ///
    /// Nothing else may be stored under the prefix, so one cluster's prefix must not start with
    /// another cluster's.
    pub fn prefix(self, prefix: &str) -> Self {
        Self {
            prefix: prefix.into(),
            ..self
        }
    }

    /// Sets the PEM file of the roots that etcd's certificates are verified against. HTTPS requires
    /// this file. Once the file is set, every endpoint must use HTTPS, which is then the default
    /// for an endpoint without a scheme.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self {
            ca_file: Some(path.into()),
            ..self
        }
    }

    /// Sets the PEM certificate and key to present to an etcd that requires client certificates.
    /// This setting also needs a [CA file](Self::ca_file).
    pub fn client_certificate(
        self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        Self {
            client_certificate: Some((certificate.into(), key.into())),
            ..self
        }
    }

    /// Sets the etcd user, who must be allowed to read and write the whole prefix. The password
    /// file is read at each authentication, and a line ending after the password is ignored.
    pub fn user(self, name: &str, password_file: impl Into<PathBuf>) -> Self {
        Self {
            login: Some(Login {
                name: name.into(),
                password_file: password_file.into(),
            }),
            ..self
        }
    }

    /// Stops the `EtcdStore` from compacting etcd's history, and leaves that job to the person who
    /// operates etcd.
    ///
    /// By default the store compacts the history, because an etcd with default flags never compacts
    /// and eventually fills up. The store keeps the last five minutes of history, or only the last
    /// ten seconds once it has written 32 MiB since the last compaction. A compaction affects all
    /// of etcd's users, so call this method if another user needs older revisions.
    pub fn without_compaction(self) -> Self {
        Self {
            compaction_enabled: false,
            ..self
        }
    }

    /// Connects to a member that has a quorum.
    ///
    /// # Errors
    ///
    /// Fails as `Unavailable` if no member responds within 5 s, as `Denied` if etcd refuses the
    /// user or the user lacks permissions, and as `Invalid` if a setting or a file is bad.
    pub async fn connect(self) -> Result<EtcdStore> {
        let keys = Keys::new(&self.prefix)?;
        let (endpoints, tls) = self
            .endpoints()
            .map_err(|error| error.with_kind(ErrorKind::Invalid))?;
        let (lifecycle, stop_on_drop) = Lifecycle::new(None);
        let members = Arc::new(EtcdMembers::new(
            endpoints
                .iter()
                .map(|endpoint| endpoint.address.to_string())
                .collect(),
        ));
        for (index, endpoint) in endpoints.into_iter().enumerate() {
            let monitor = Monitor {
                index,
                endpoint,
                members: members.clone(),
                keys: keys.clone(),
                tasks: lifecycle.clone(),
            };
            lifecycle.spawn(monitor.run());
        }
        let check_permission = |channel: Channel| async {
            match channel.txn(keys.permission_check()).await {
                // A full etcd refuses every transaction but can still be read, so connect anyway.
                Err(status) if is_over_quota(&status) => Ok(()),
                reply => reply.map(drop),
            }
        };
        let permission = members.send_idempotent(check_permission).await;
        permission.context(format_args!(
            "cannot use the etcd prefix {}",
            Quoted(&self.prefix)
        ))?;
        let rollback_guard = Arc::new(RollbackGuard::new(members.clone(), keys.clone()));
        let compactor = Arc::new(Compactor::default());
        if self.compaction_enabled {
            lifecycle.spawn(compactor.clone().run(members.clone()));
        }
        let feed = Feed::new(
            members.clone(),
            keys.clone(),
            rollback_guard.clone(),
            compactor.clone(),
            lifecycle,
        );
        Ok(EtcdStore(Arc::new(EtcdInner {
            members,
            keys,
            feed,
            rollback_guard,
            compactor,
            tls,
            _tasks: stop_on_drop,
        })))
    }

    /// Validates the settings, loads the TLS files, and returns the connection settings of each
    /// endpoint together with the loaded TLS files.
    fn endpoints(&self) -> Result<(Vec<EtcdEndpoint>, ClientTls)> {
        let use_tls = self.ca_file.is_some();
        ensure!(
            use_tls || self.client_certificate.is_none(),
            Invalid.resolved_by("ca_file"),
            "a client certificate for etcd needs a CA file"
        );
        let addresses = self.addresses.clone()?;
        for EndpointAddress { https, host_port } in &addresses {
            ensure!(
                use_tls || *https != Some(true),
                Invalid.resolved_by("ca_file"),
                "the etcd endpoint https://{host_port} needs a CA file"
            );
            ensure!(
                !use_tls || *https != Some(false),
                Invalid,
                "a CA file for etcd needs HTTPS, not http://{host_port}"
            );
        }
        if let Some(login) = &self.login {
            ensure!(
                !login.name.is_empty(),
                Invalid,
                "the etcd user's name is empty"
            );
            login.read_password()?;
        }
        let tls = ClientTls::open(self.ca_file.as_deref(), self.client_certificate.as_ref())?;
        let mut config = tls.config(RootCertStore::empty())?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        let config = Arc::new(config);
        let dialer = Dialer::new();
        let to_endpoint = |address: EndpointAddress| {
            let address = address.host_port;
            let bad_host_error = || {
                error!(
                    Invalid,
                    "the etcd endpoint {address} has no usable host name"
                )
            };
            let name =
                || ServerName::try_from(address.host().to_owned()).map_err(|_| bad_host_error());
            let scheme = if use_tls { "https" } else { "http" };
            Ok(EtcdEndpoint {
                origin: format!("{scheme}://{address}")
                    .parse()
                    .map_err(|_| bad_host_error())?,
                tls: use_tls
                    .then(name)
                    .transpose()?
                    .map(|name| (config.clone().into(), name)),
                login: self.login.clone(),
                dialer: dialer.clone(),
                address,
            })
        };
        let endpoints = addresses
            .into_iter()
            .map(to_endpoint)
            .collect::<Result<_>>()?;
        Ok((endpoints, tls))
    }
}

impl EndpointAddress {
    fn parse(text: &str) -> Result<Self> {
        let (https, rest) = match text.split_once("://") {
            Some(("https", rest)) => (Some(true), rest),
            Some(("http", rest)) => (Some(false), rest),
            _ => (None, text),
        };
        // The text before an `@` could be a password, so this error does not quote the endpoint.
        ensure!(
            !text.contains('@'),
            Invalid,
            "an etcd endpoint cannot hold a user or a password"
        );
        let host_port = rest
            .strip_suffix('/')
            .unwrap_or(rest)
            .parse()
            .map_err(|_| {
                let forms = "host:port, http://host:port or https://host:port";
                error!(Invalid, "the etcd endpoint {} is not {forms}", Quoted(text))
            })?;
        Ok(Self { https, host_port })
    }
}
