//! `meshpact tls`: makes a CA and certificates for the HTTP API and for etcd. The mesh has a CA of its
//! own, and needs none of these.

use std::{
    fs::{self, OpenOptions},
    io::Write,
    path::{Path, PathBuf},
};

use clap::{Args, Subcommand};
use meshpact::{Error, ErrorKind, Result};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use time::{Duration, OffsetDateTime};

use crate::{hints::with_hint, input::read_text, output};

const CA_NAME: &str = "ca";
const MAX_PEM_BYTES: usize = 64 << 10;
/// How long before its creation a certificate is valid, for machines whose clocks are behind.
const BACKDATING: Duration = Duration::hours(1);

#[derive(Subcommand)]
pub enum Command {
    /// Make a CA: the certificate ca.pem, and its private key ca.key
    Ca {
        #[command(flatten)]
        directory: Directory,
        /// How many days the CA is valid for
        #[arg(long, default_value = "3650", value_parser = clap::value_parser!(u16).range(1..))]
        days: u16,
    },
    /// Make a certificate that the CA signs: NAME.pem, and its private key NAME.key
    Cert {
        /// The name of the files, which the audit log also shows for a client
        name: String,
        /// A host name or IP address at which clients reach the holder; may be repeated. Without a
        /// host, the certificate works only for a client
        #[arg(long, value_name = "HOST", value_delimiter = ',')]
        host: Vec<String>,
        #[command(flatten)]
        directory: Directory,
        /// How many days the certificate is valid for
        #[arg(long, default_value = "365", value_parser = clap::value_parser!(u16).range(1..))]
        days: u16,
    },
}

#[derive(Args)]
pub struct Directory {
    /// The directory of the CA's files and of the new files
    #[arg(long, value_name = "DIR", default_value = ".")]
    dir: PathBuf,
}

pub fn run(command: Command) -> Result<()> {
    let key = KeyPair::generate().map_err(invalid)?;
    match command {
        Command::Ca { directory, days } => {
            let mut params = parameters("meshpact API CA", Vec::new(), days)?;
            params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
            let certificate = params.self_signed(&key).map_err(invalid)?;
            directory.save(CA_NAME, &certificate.pem(), &key)
        }
        Command::Cert {
            name,
            host,
            directory,
            days,
        } => {
            let is_name_char = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
            if name.is_empty() || !name.chars().all(is_name_char) {
                return Err(invalid("NAME must consist of letters, digits, -, _ and ."));
            }
            let mut usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
            if !host.is_empty() {
                usages.push(ExtendedKeyUsagePurpose::ServerAuth);
            }
            let mut params = parameters(&name, host, days)?;
            params.extended_key_usages = usages;
            params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
            params.use_authority_key_identifier_extension = true;
            let certificate = params.signed_by(&key, &directory.issuer()?);
            directory.save(&name, &certificate.map_err(invalid)?.pem(), &key)
        }
    }
}

fn parameters(common_name: &str, hosts: Vec<String>, days: u16) -> Result<CertificateParams> {
    for host in &hosts {
        let name = host.strip_prefix("*.").unwrap_or(host);
        if rustls::pki_types::ServerName::try_from(name).is_err() {
            return Err(invalid(format_args!(
                "--host {host:?}: must be a host name or an IP address, without a scheme or a port"
            )));
        }
    }
    let mut params = CertificateParams::new(hosts).map_err(invalid)?;
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    let now = OffsetDateTime::now_utc();
    params.not_before = now - BACKDATING;
    params.not_after = now + Duration::days(days.into());
    Ok(params)
}

impl Directory {
    fn paths(&self, name: &str) -> [PathBuf; 2] {
        ["pem", "key"].map(|extension| self.dir.join(format!("{name}.{extension}")))
    }

    fn issuer(&self) -> Result<Issuer<'static, KeyPair>> {
        let [certificate_path, key_path] = self.paths(CA_NAME);
        let read = |path| {
            read_text(path, MAX_PEM_BYTES)
                .map_err(|error| with_hint(&error, "make the CA first, with `meshpact tls ca`"))
        };
        let certificate = read(&certificate_path)?;
        let key = KeyPair::from_pem(&read(&key_path)?).map_err(|cause| about(&key_path, cause))?;
        Issuer::from_ca_cert_pem(&certificate, key).map_err(|cause| about(&certificate_path, cause))
    }

    /// Writes a certificate and its key. Never overwrites a file, since a lost key is lost for good.
    fn save(&self, name: &str, certificate: &str, key: &KeyPair) -> Result<()> {
        let paths = self.paths(name);
        if let Some(existing) = paths.iter().find(|path| path.exists()) {
            return Err(about(
                existing,
                "exists already; move it away to replace it",
            ));
        }
        let [certificate_path, key_path] = paths;
        fs::create_dir_all(&self.dir).map_err(|cause| about(&self.dir, cause))?;
        create(&key_path, &key.serialize_pem(), 0o600)?;
        create(&certificate_path, certificate, 0o644)?;
        output::line(format_args!(
            "wrote {} and {}",
            certificate_path.display(),
            key_path.display()
        ))
    }
}

fn create(path: &Path, text: &str, #[cfg_attr(not(unix), allow(unused))] mode: u32) -> Result<()> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, mode);
    let file = options.write(true).create_new(true).open(path);
    file.and_then(|mut file| file.write_all(text.as_bytes()))
        .map_err(|cause| about(path, cause))
}

fn about(path: &Path, cause: impl std::fmt::Display) -> Error {
    invalid(format_args!("{}: {cause}", path.display()))
}

fn invalid(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, cause)
}
