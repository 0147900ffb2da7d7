//! Values that are loaded from PEM files, and reloaded when the files change.
//!
//! There is no background task. The files are checked when the value is used, at most once every
//! [`RELOAD_CHECK_INTERVAL`].

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use rustls::{RootCertStore, sign::CertifiedKey};
use rustls_pki_types::CertificateDer;
use tokio::time::Instant;

use super::{pem, provider};
use crate::{
    model::files::read_text,
    runtime::{
        error::{Result, ResultExt, ensure, error},
        expiry::Expiry,
        secret::Secret,
    },
};

const RELOAD_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A value that is built from a certificate file and, optionally, a key file. If a reload fails,
/// the last good value stays in use.
pub(crate) struct Reloading<T: ?Sized> {
    certificates_path: PathBuf,
    key_path: Option<PathBuf>,
    load: LoadFn<T>,
    state: Mutex<ReloadState<T>>,
}

/// Builds the value from the certificates and the PEM text of the key, which is empty if there is
/// no key file.
type LoadFn<T> = Box<dyn Fn(Vec<CertificateDer<'static>>, &Secret) -> Result<Arc<T>> + Send + Sync>;

struct ReloadState<T: ?Sized> {
    value: Arc<T>,
    /// The earliest expiry among the certificates that `value` was built from.
    expires_at: SystemTime,
    checked_at: Instant,
    /// The result of reading the files at `checked_at`, even if they were unusable. Changes are
    /// detected by comparing contents, because sizes and modification times would miss a quick or
    /// back-dated replacement.
    last_read: Result<FileContents>,
    /// Whether `last_read` was unusable. It is tried again, because it may just not be valid yet.
    has_failed: bool,
}

#[derive(PartialEq)]
struct FileContents {
    /// The PEM text of the certificate file. It is treated as a secret, because one file may
    /// contain both the certificates and the key.
    certificates: Secret,
    key: Secret,
}

impl Reloading<CertifiedKey> {
    /// Loads a certificate chain and its private key.
    pub(super) fn certified_key(chain: &Path, key: &Path) -> Result<Self> {
        let chain_name = chain.display().to_string();
        let key_name = key.display().to_string();
        let load = move |chain, key: &Secret| {
            let key = pem::key_from_pem(key).context(&key_name)?;
            CertifiedKey::from_der(chain, key, provider::provider())
                .map(Arc::new)
                .map_err(|cause| match cause {
                    rustls::Error::InconsistentKeys(_) => {
                        error!(
                            Invalid,
                            "{key_name}: is not the key of the certificate in {chain_name}"
                        )
                    }
                    _ => error!(
                        Invalid,
                        "{chain_name}: cannot be used with {key_name}: {cause}"
                    ),
                })
        };
        Self::open(chain, Some(key), Box::new(load))
    }
}

impl<T: ?Sized> Reloading<T> {
    /// Loads a file of root certificates, and passes them to `build_verifier`.
    pub(super) fn roots<E: fmt::Display>(
        path: &Path,
        build_verifier: impl Fn(Arc<RootCertStore>) -> Result<Arc<T>, E> + Send + Sync + 'static,
    ) -> Result<Self> {
        let name = path.display().to_string();
        let load = move |certificates, _: &Secret| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates);
            ensure!(
                !roots.is_empty(),
                Invalid,
                "{name}: holds no certificate that can be a root"
            );
            build_verifier(roots.into()).map_err(|cause| error!(Invalid, "{name}: {cause}"))
        };
        Self::open(path, None, Box::new(load))
    }

    /// Returns the current value, after reloading the files if a check is due and they have
    /// changed.
    pub(crate) fn get(&self) -> Arc<T> {
        self.with_current_state(|state| state.value.clone())
    }

    /// Returns the earliest expiry among the certificates that are in use.
    pub(super) fn expiry(&self) -> Expiry {
        Expiry::new(
            self.certificates_path.to_string_lossy(),
            self.with_current_state(|state| state.expires_at),
        )
    }

    /// Loads the files, and passes their contents to `load`, now and whenever they have changed.
    pub(crate) fn open(
        certificates_path: &Path,
        key_path: Option<&Path>,
        load: LoadFn<T>,
    ) -> Result<Self> {
        let contents = FileContents::read(certificates_path, key_path)?;
        let (value, expires_at) = contents.load(certificates_path, &load)?;
        let state = Mutex::new(ReloadState {
            value,
            expires_at,
            checked_at: Instant::now(),
            last_read: Ok(contents),
            has_failed: false,
        });
        Ok(Self {
            certificates_path: certificates_path.into(),
            key_path: key_path.map(Into::into),
            load,
            state,
        })
    }

    fn with_current_state<R>(&self, read: impl FnOnce(&ReloadState<T>) -> R) -> R {
        let mut state = self.state.lock();
        if state.checked_at.elapsed() >= RELOAD_CHECK_INTERVAL {
            self.reload_if_changed(&mut state);
            state.checked_at = Instant::now();
        }
        read(&state)
    }

    fn reload_if_changed(&self, state: &mut ReloadState<T>) {
        let on_disk = FileContents::read(&self.certificates_path, self.key_path.as_deref());
        let has_changed = on_disk != state.last_read;
        if !has_changed && !state.has_failed {
            return;
        }
        let contents = on_disk.as_ref().map_err(Clone::clone);
        let loaded =
            contents.and_then(|contents| contents.load(&self.certificates_path, &self.load));
        state.has_failed = loaded.is_err();
        match loaded {
            Ok(loaded) => {
                (state.value, state.expires_at) = loaded;
                tracing::info!(path = %self.certificates_path.display(), "reloaded a TLS file");
            }
            Err(error) if has_changed => {
                tracing::warn!(%error, "cannot reload a TLS file; keeping the last good one")
            }
            Err(_) => {}
        }
        state.last_read = on_disk;
    }
}

impl FileContents {
    fn read(certificates: &Path, key: Option<&Path>) -> Result<Self> {
        let read = |path| read_text(path).map(Secret::new);
        Ok(Self {
            certificates: read(certificates)?,
            key: key.map(read).transpose()?.unwrap_or_default(),
        })
    }

    /// Builds the value, and returns it with the earliest expiry among the certificates.
    fn load<T: ?Sized>(&self, path: &Path, load: &LoadFn<T>) -> Result<(Arc<T>, SystemTime)> {
        let certificates =
            pem::certificates_from_pem(self.certificates.expose()).context(path.display())?;
        let parsed = certificates.iter().flat_map(|der| pem::parse(der));
        let expires_at = parsed
            .map(|certificate| pem::system_time(certificate.validity().not_after))
            .min();
        Ok((
            load(certificates, &self.key)?,
            expires_at.unwrap_or(SystemTime::UNIX_EPOCH),
        ))
    }
}

impl<T: ?Sized> fmt::Debug for Reloading<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reloading")
            .field(&self.certificates_path)
            .finish()
    }
}
