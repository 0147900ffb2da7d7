//! The flags and the settings that say where a server's certificates come from, and which IDs they have.

use std::path::PathBuf;

use clap::Args;
use meshpact::{
    ClusterBuilder, Error, ErrorKind, Result,
    model::IdMapping,
    parts::{FileCa, VaultCa, WorkloadApi},
};

use crate::node_files::Settings;

const PROVIDER: &str = "connect.ca_provider";
const CONFIG: &str = "connect.ca_config.";

/// The keys under `connect.ca_config` that each provider has for itself.
const PROVIDER_KEYS: [(&str, &[&str]); 3] = [
    ("files", &["chain_file", "private_key_file"]),
    ("spiffe", &["workload_api"]),
    (
        "vault",
        &[
            "address",
            "intermediate_pki_path",
            "role",
            "namespace",
            "token",
            "token_file",
            "ca_file",
            "cert_file",
            "key_file",
        ],
    ),
];

#[derive(Args)]
#[group(skip)]
#[command(next_help_heading = "Certificates")]
pub struct CaFlags {
    /// The trust domain of a new cluster [default: a random UUID.consul]
    #[arg(long, value_name = "NAME", conflicts_with = "workload_api")]
    trust_domain: Option<String>,
    /// The SPIFFE IDs of a new cluster's services, such as '/ns/{namespace}/sa/{service}' [default: that
    /// with --workload-api, and otherwise Consul's IDs]
    #[arg(long, value_name = "RULES")]
    id_mapping: Option<IdMapping>,
    /// Sign with the CA certificate in this PEM file, which continues with its chain up to the root that
    /// is to be trusted
    #[arg(long, value_name = "FILE", group = "ca")]
    intermediate_cert: Option<PathBuf>,
    /// The private key for --intermediate-cert
    #[arg(long, value_name = "FILE")]
    intermediate_key: Option<PathBuf>,
    /// Have each certificate signed by the Vault at this URL
    #[arg(long, value_name = "URL", group = "ca")]
    vault_addr: Option<String>,
    /// Where Vault's PKI engine is mounted
    #[arg(long, value_name = "PATH")]
    vault_pki_path: Option<String>,
    /// The role in Vault's PKI engine that signs [default: leaf-cert]
    #[arg(long, value_name = "NAME")]
    vault_role: Option<String>,
    /// A file with the token for Vault, which is read for each request
    #[arg(long, value_name = "FILE")]
    vault_token_file: Option<PathBuf>,
    /// PEM root certificates to verify Vault's certificate with [default: the system's]
    #[arg(long, value_name = "FILE")]
    vault_ca_file: Option<PathBuf>,
    /// Take the roots and the server's certificate from the SPIFFE Workload API at this address. The
    /// server then signs nothing, so each proxy needs this flag too
    #[arg(long, value_name = "ADDRESS", group = "ca")]
    workload_api: Option<String>,
}

impl CaFlags {
    /// Gives `builder` the CA that these flags choose, or else the one that the node's files choose.
    pub async fn apply(
        &self,
        mut builder: ClusterBuilder,
        settings: &Settings,
    ) -> Result<ClusterBuilder> {
        let provider = self.provider(settings)?;
        let config = CaConfig { settings, provider };
        let id_mapping = match (&self.id_mapping, config.optional("id_mapping")) {
            (None, Some(text)) => Some(
                text.parse()
                    .map_err(|cause| config.refuse("id_mapping", cause))?,
            ),
            (flag, _) => flag.clone(),
        };
        let trust_domain = self.trust_domain(&config)?;
        if provider == "spiffe" {
            if trust_domain.is_some() {
                let cause = "the Workload API decides the trust domain, so none can be set";
                return Err(Error::new(ErrorKind::Invalid, cause));
            }
            let api = WorkloadApi::builder(&config.required(&self.workload_api, "workload_api")?)
                .id_mapping(id_mapping.unwrap_or_else(IdMapping::kubernetes));
            return Ok(builder.identity(api.connect().await?));
        }
        if let Some(trust_domain) = trust_domain {
            builder = builder.trust_domain(&trust_domain);
        }
        if let Some(id_mapping) = id_mapping {
            builder = builder.id_mapping(id_mapping);
        }
        Ok(match provider {
            "files" => builder.external_ca(FileCa::open(
                config.required(&self.intermediate_cert, "chain_file")?,
                config.required(&self.intermediate_key, "private_key_file")?,
            )?),
            "vault" => builder.external_ca(self.vault(&config)?),
            _ => builder,
        })
    }

    /// Returns the name of the provider. Fails if the files have settings for another.
    fn provider<'a>(&self, settings: &'a Settings) -> Result<&'a str> {
        let from_flags = [
            ("files", self.intermediate_cert.is_some()),
            ("spiffe", self.workload_api.is_some()),
            ("vault", self.vault_addr.is_some()),
        ];
        let from_flags = from_flags
            .into_iter()
            .find_map(|(name, is_set)| is_set.then_some(name));
        let provider = from_flags.or(settings.text(PROVIDER)).unwrap_or("consul");
        if provider != "consul" && PROVIDER_KEYS.iter().all(|(name, _)| *name != provider) {
            let cause = "is not supported: it must be consul, files, spiffe or vault";
            return Err(settings.refuse(PROVIDER, cause));
        }
        let vault_flags = [
            self.vault_pki_path.is_some(),
            self.vault_role.is_some(),
            self.vault_token_file.is_some(),
            self.vault_ca_file.is_some(),
        ];
        for (name, is_set, cause) in [
            (
                "files",
                self.intermediate_key.is_some(),
                "--intermediate-key needs --intermediate-cert",
            ),
            (
                "vault",
                vault_flags.contains(&true),
                "the flags for Vault need --vault-addr",
            ),
        ] {
            if is_set && provider != name {
                return Err(Error::new(ErrorKind::Invalid, cause));
            }
        }
        for (name, keys) in PROVIDER_KEYS.iter().filter(|(name, _)| *name != provider) {
            let mut paths = keys.iter().map(|key| format!("{CONFIG}{key}"));
            if let Some(path) = paths.find(|path| settings.text(path).is_some()) {
                let cause =
                    format_args!("is for the ca_provider {name}, but the provider is {provider}");
                return Err(settings.refuse(&path, cause));
            }
        }
        Ok(provider)
    }

    fn trust_domain(&self, config: &CaConfig<'_>) -> Result<Option<String>> {
        let from_files = match (
            config.optional("trust_domain"),
            config.optional("cluster_id"),
        ) {
            (Some(_), Some(_)) => {
                return Err(
                    config.refuse("cluster_id", "cannot be given together with trust_domain")
                );
            }
            (name, id) => name
                .map(String::from)
                .or(id.map(|id| format!("{id}.consul"))),
        };
        Ok(self.trust_domain.clone().or(from_files))
    }

    fn vault(&self, config: &CaConfig<'_>) -> Result<VaultCa> {
        let mut vault = VaultCa::builder(
            &config.required(&self.vault_addr, "address")?,
            &config.required(&self.vault_pki_path, "intermediate_pki_path")?,
        );
        vault = match (
            config.either(&self.vault_token_file, "token_file"),
            config.optional("token"),
        ) {
            (Some(path), _) => vault.token_file(path),
            (None, Some(token)) => vault.token(token),
            (None, None) => return Err(config.missing("token_file or token")),
        };
        if let Some(role) = config.either(&self.vault_role, "role") {
            vault = vault.role(&role);
        }
        if let Some(namespace) = config.optional("namespace") {
            vault = vault.namespace(namespace);
        }
        if let Some(path) = config.either(&self.vault_ca_file, "ca_file") {
            vault = vault.ca_file(path);
        }
        match (config.optional("cert_file"), config.optional("key_file")) {
            (Some(chain), Some(key)) => vault.client_certificate(chain, key).build(),
            (None, None) => vault.build(),
            _ => Err(config.missing("both cert_file and key_file, or neither")),
        }
    }
}

/// The block `connect.ca_config` of the node's files.
struct CaConfig<'a> {
    settings: &'a Settings,
    provider: &'a str,
}

impl<'a> CaConfig<'a> {
    fn optional(&self, key: &str) -> Option<&'a str> {
        self.settings.text(&format!("{CONFIG}{key}"))
    }

    /// Returns the value of `flag`, or else that of `key`.
    fn either<T: Clone + From<&'a str>>(&self, flag: &Option<T>, key: &str) -> Option<T> {
        flag.clone().or(self.optional(key).map(T::from))
    }

    fn required<T: Clone + From<&'a str>>(&self, flag: &Option<T>, key: &str) -> Result<T> {
        self.either(flag, key).ok_or_else(|| self.missing(key))
    }

    fn missing(&self, keys: &str) -> Error {
        let flag = match keys {
            "private_key_file" => "--intermediate-key, or ",
            "intermediate_pki_path" => "--vault-pki-path, or ",
            "token_file or token" => "--vault-token-file, or ",
            _ => "",
        };
        let cause = format_args!(
            "the CA {} needs {flag}{keys} in connect.ca_config",
            self.provider
        );
        Error::new(ErrorKind::Invalid, cause)
    }

    fn refuse(&self, key: &str, cause: impl std::fmt::Display) -> Error {
        self.settings.refuse(&format!("{CONFIG}{key}"), cause)
    }
}
