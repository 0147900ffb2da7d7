//! The flags and the settings that say how a server reaches etcd.

use std::path::PathBuf;

use clap::Args;
use meshpact::{
    Result,
    parts::{EtcdBuilder, EtcdStore},
};

use crate::node_files::Settings;

#[derive(Args)]
#[group(skip)]
pub struct EtcdFlags {
    /// Store the cluster's state in etcd, shared with the other servers. Separate several URLs with
    /// commas
    #[arg(long, value_name = "URL")]
    etcd: Option<String>,
    /// The prefix of the cluster's keys in etcd [default: meshpact/]
    #[arg(long, value_name = "PREFIX", requires = "etcd")]
    etcd_prefix: Option<String>,
    /// PEM root certificates to verify etcd's certificates with
    #[arg(long, value_name = "FILE", requires = "etcd")]
    etcd_ca_file: Option<PathBuf>,
    /// A PEM client certificate to present to etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    etcd_cert: Option<PathBuf>,
    /// The private key for --etcd-cert
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    etcd_key: Option<PathBuf>,
    /// The user name with which to authenticate to etcd
    #[arg(long, value_name = "NAME", requires_all = ["etcd", "etcd_password_file"])]
    etcd_user: Option<String>,
    /// A file with the password for --etcd-user
    #[arg(long, value_name = "FILE", requires = "etcd_user")]
    etcd_password_file: Option<PathBuf>,
    /// Do not compact etcd's history. etcd or its operator must then compact it, or etcd fills up
    #[arg(long, requires = "etcd")]
    etcd_no_compaction: bool,
}

impl EtcdFlags {
    /// Returns the connection's settings if there are endpoints.
    pub fn builder(&self) -> Option<EtcdBuilder> {
        let mut builder = EtcdStore::builder(self.etcd.as_ref()?);
        if let Some(prefix) = &self.etcd_prefix {
            builder = builder.prefix(prefix);
        }
        if self.etcd_no_compaction {
            builder = builder.without_compaction();
        }
        if let Some(file) = &self.etcd_ca_file {
            builder = builder.ca_file(file);
        }
        if let (Some(certificate), Some(key)) = (&self.etcd_cert, &self.etcd_key) {
            builder = builder.client_certificate(certificate, key);
        }
        if let (Some(name), Some(password_file)) = (&self.etcd_user, &self.etcd_password_file) {
            builder = builder.user(name, password_file);
        }
        Some(builder)
    }

    /// Fills in what these flags leave out from the `etcd` block of the node's files, which has the
    /// same settings.
    pub fn or_settings(&self, settings: &Settings) -> Result<Self> {
        for [key, partner] in [
            ["etcd.cert_file", "etcd.key_file"],
            ["etcd.user", "etcd.password_file"],
        ] {
            if settings.text(key).is_some() != settings.text(partner).is_some() {
                return Err(
                    settings.refuse(key, format_args!("must be given together with {partner}"))
                );
            }
        }
        let endpoints = Vec::from_iter(settings.list("etcd.endpoints")).join(",");
        let endpoints = self
            .etcd
            .clone()
            .or((!endpoints.is_empty()).then_some(endpoints));
        if let Some(key) = settings
            .keys_under("etcd.")
            .next()
            .filter(|_| endpoints.is_none())
        {
            return Err(settings.refuse(key, "needs etcd.endpoints, or the flag --etcd"));
        }
        let text = |flag: &Option<String>, key| flag.clone().or(settings.text(key).map(Into::into));
        let file =
            |flag: &Option<PathBuf>, key| flag.clone().or(settings.text(key).map(Into::into));
        Ok(Self {
            etcd: endpoints,
            etcd_prefix: text(&self.etcd_prefix, "etcd.prefix"),
            etcd_ca_file: file(&self.etcd_ca_file, "etcd.ca_file"),
            etcd_cert: file(&self.etcd_cert, "etcd.cert_file"),
            etcd_key: file(&self.etcd_key, "etcd.key_file"),
            etcd_user: text(&self.etcd_user, "etcd.user"),
            etcd_password_file: file(&self.etcd_password_file, "etcd.password_file"),
            etcd_no_compaction: self.etcd_no_compaction || settings.is_on("etcd.no_compaction"),
        })
    }
}
