//! PEM files that are read again when they change, by whoever next needs them.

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

/// The last good value made from a file of certificates, and from its key if it has one.
pub(super) struct Reloading<T: ?Sized> {
    certificates_path: PathBuf,
    key_path: Option<PathBuf>,
    load: LoadFn<T>,
    state: Mutex<ReloadState<T>>,
}

type LoadFn<T> = Box<dyn Fn(Vec<CertificateDer<'static>>, &Secret) -> Result<Arc<T>> + Send + Sync>;

struct ReloadState<T: ?Sized> {
    value: Arc<T>,
    expires_at: SystemTime,
    checked_at: Instant,
    /// What was found then, good or bad. Sizes and times would miss a quick or back-dated replacement.
    last_read: Result<FileContents>,
}

#[derive(PartialEq)]
struct FileContents {
    /// Secret too, since one file may hold both.
    certificates: Secret,
    key: Secret,
}

impl Reloading<CertifiedKey> {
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

    pub(crate) fn get(&self) -> Arc<T> {
        self.with_current_state(|state| state.value.clone())
    }

    /// When the first of the certificates in use expires.
    pub(super) fn expiry(&self) -> Expiry {
        Expiry::new(
            self.certificates_path.to_string_lossy(),
            self.with_current_state(|state| state.expires_at),
        )
    }

    fn open(certificates_path: &Path, key_path: Option<&Path>, load: LoadFn<T>) -> Result<Self> {
        let contents = FileContents::read(certificates_path, key_path)?;
        let (value, expires_at) = contents.load(certificates_path, &load)?;
        let state = Mutex::new(ReloadState {
            value,
            expires_at,
            checked_at: Instant::now(),
            last_read: Ok(contents),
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
        if on_disk == state.last_read {
            return;
        }
        let contents = on_disk.as_ref().map_err(Clone::clone);
        match contents.and_then(|contents| contents.load(&self.certificates_path, &self.load)) {
            Ok(loaded) => {
                (state.value, state.expires_at) = loaded;
                tracing::info!(path = %self.certificates_path.display(), "reloaded a TLS file");
            }
            Err(error) => {
                tracing::warn!(%error, "cannot reload a TLS file; keeping the last good one")
            }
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

    fn load<T: ?Sized>(&self, path: &Path, load: &LoadFn<T>) -> Result<(Arc<T>, SystemTime)> {
        let certificates = pem::from_pem(self.certificates.expose()).context(path.display())?;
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
