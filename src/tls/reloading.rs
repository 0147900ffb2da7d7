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
        secret::Secret,
    },
};

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// The last good value made from a file of certificates, and from its key if it has one.
pub(super) struct Reloading<T: ?Sized> {
    certificates: PathBuf,
    key: Option<PathBuf>,
    load: LoadFn<T>,
    state: Mutex<ReloadState<T>>,
}

type LoadFn<T> = Box<dyn Fn(Vec<CertificateDer<'static>>, &Secret) -> Result<Arc<T>> + Send + Sync>;

struct ReloadState<T: ?Sized> {
    value: Arc<T>,
    expires: SystemTime,
    looked: Instant,
    /// What was found then, good or bad. Sizes and times would miss a quick or back-dated replacement.
    found: Result<FileContents>,
}

#[derive(PartialEq)]
struct FileContents {
    /// Secret too, since one file may hold both.
    certificates: Secret,
    key: Secret,
}

impl Reloading<CertifiedKey> {
    pub(super) fn pair(chain: &Path, key: &Path) -> Result<Self> {
        let (chain_name, key_name) = (chain.display().to_string(), key.display().to_string());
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
        verifier: impl Fn(Arc<RootCertStore>) -> Result<Arc<T>, E> + Send + Sync + 'static,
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
            verifier(roots.into()).map_err(|cause| error!(Invalid, "{name}: {cause}"))
        };
        Self::open(path, None, Box::new(load))
    }

    pub(crate) fn get(&self) -> Arc<T> {
        self.current(|state| state.value.clone())
    }

    /// When the first of the certificates in use expires.
    pub(super) fn expiry(&self) -> crate::runtime::expiry::Expiry {
        crate::runtime::expiry::Expiry::new(
            self.certificates.to_string_lossy(),
            self.current(|state| state.expires),
        )
    }

    fn open(certificates: &Path, key: Option<&Path>, load: LoadFn<T>) -> Result<Self> {
        let texts = FileContents::read(certificates, key)?;
        let (value, expires) = texts.load(certificates, &load)?;
        let state = Mutex::new(ReloadState {
            value,
            expires,
            looked: Instant::now(),
            found: Ok(texts),
        });
        Ok(Self {
            certificates: certificates.into(),
            key: key.map(Into::into),
            load,
            state,
        })
    }

    fn current<R>(&self, read: impl FnOnce(&ReloadState<T>) -> R) -> R {
        let mut state = self.state.lock();
        if state.looked.elapsed() >= LOOK_EVERY {
            self.look(&mut state);
            state.looked = Instant::now();
        }
        read(&state)
    }

    fn look(&self, state: &mut ReloadState<T>) {
        let found = FileContents::read(&self.certificates, self.key.as_deref());
        if found == state.found {
            return;
        }
        let texts = found.as_ref().map_err(Clone::clone);
        match texts.and_then(|texts| texts.load(&self.certificates, &self.load)) {
            Ok(loaded) => {
                (state.value, state.expires) = loaded;
                tracing::info!(path = %self.certificates.display(), "reloaded a TLS file");
            }
            Err(error) => {
                tracing::warn!(%error, "cannot reload a TLS file; keeping the last good one")
            }
        }
        state.found = found;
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
        let expires = parsed
            .map(|certificate| pem::system_time(certificate.validity().not_after))
            .min();
        Ok((
            load(certificates, &self.key)?,
            expires.unwrap_or(SystemTime::UNIX_EPOCH),
        ))
    }
}

impl<T: ?Sized> fmt::Debug for Reloading<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reloading")
            .field(&self.certificates)
            .finish()
    }
}
