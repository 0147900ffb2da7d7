//! The data directory: its lock, its permissions and the small files beside the database.

#[cfg(unix)]
use std::os::unix::fs::DirBuilderExt;
#[cfg(unix)]
use std::os::unix::fs::OpenOptionsExt;
#[cfg(unix)]
use std::os::unix::fs::PermissionsExt;
use std::{
    fs,
    fs::{DirBuilder, File, OpenOptions, TryLockError},
    io,
    io::{Read, Write},
    path::{Path, PathBuf},
};

use crate::runtime::error::{Error, Result, ensure, error};

pub(super) const ACKNOWLEDGED_FILE: &str = "acknowledged";
pub(super) const DATABASE_FILE: &str = "store.redb";
pub(super) const FORMAT_FILE: &str = "format";
const LOCK_FILE: &str = "lock";

const FORMAT_VERSION: u64 = 1;
const MAX_TEXT_BYTES: u64 = 256;
#[cfg(unix)]
const DIRECTORY_MODE: u32 = 0o700;
#[cfg(unix)]
const FILE_MODE: u32 = 0o600;

/// A data directory that this process holds the lock of.
pub(super) struct Directory {
    root: PathBuf,
    lock: File,
}

impl Directory {
    /// Creates the directory if need be.
    pub(super) fn lock(root: &Path) -> Result<Self> {
        // Absolute, because the host may change its working directory while the store is open.
        let root = std::path::absolute(root).map_err(|cause| error!(Invalid, "{cause}"))?;
        create_durably(&root).map_err(io_error(&root))?;
        #[cfg(unix)]
        refuse_if_shared(&root)?;
        let path = root.join(LOCK_FILE);
        let lock = private_file().open(&path).map_err(io_error(&path))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { root, lock }),
            Err(TryLockError::WouldBlock) => Err(error!(
                Conflict,
                "it is locked: in use by another process, or already open in this one"
            )),
            Err(TryLockError::Error(cause)) => Err(io_error(&path)(cause)),
        }
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// Whether there is a format file. Fails if it names a format other than ours.
    pub(super) fn check_format(&self) -> Result<bool> {
        let Some(version) =
            self.read_number(FORMAT_FILE, |text| text.trim().parse::<u64>().ok())?
        else {
            return Ok(false);
        };
        ensure!(
            version == FORMAT_VERSION,
            Unsupported,
            "{} says format {version}, and this version of meshpact reads format {FORMAT_VERSION}",
            self.path(FORMAT_FILE).display()
        );
        Ok(true)
    }

    pub(super) fn write_format(&self) -> Result<()> {
        self.create_text_file(FORMAT_FILE, &format!("{FORMAT_VERSION}\n"))
    }

    /// A commit that the database is known to have reached.
    pub(super) fn read_acknowledged(&self) -> Result<Option<u64>> {
        self.read_number(ACKNOWLEDGED_FILE, |text| {
            let (first_copy, _) = text.split_once(' ')?;
            let commit = first_copy.parse().ok()?;
            (text == acknowledged_text(commit)).then_some(commit)
        })
    }

    /// Overwrites one sector in place and does not sync it: after a power cut the mark may lag, but it
    /// is never ahead of the database.
    pub(super) fn record_acknowledged(&self, commit: u64) -> Result<()> {
        let path = self.path(ACKNOWLEDGED_FILE);
        let text = acknowledged_text(commit);
        match OpenOptions::new()
            .write(true)
            .open(&path)
            .and_then(|mut file| file.write_all(text.as_bytes()))
        {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                self.create_text_file(ACKNOWLEDGED_FILE, &text)
            }
            written => written.map_err(io_error(&path)),
        }
    }

    /// Creates the file `name` so that a crash leaves it whole or absent.
    pub(super) fn create_atomically(
        &self,
        name: &str,
        fill: impl FnOnce(File) -> Result<()>,
    ) -> Result<()> {
        let temporary = self.path(&format!("{name}.new"));
        let path = self.path(name);
        let file = private_file()
            .truncate(true)
            .open(&temporary)
            .map_err(io_error(&temporary))?;
        fill(file.try_clone().map_err(io_error(&temporary))?)?;
        file.sync_all()
            .and_then(|()| fs::rename(&temporary, &path))
            .and_then(|()| sync_directory(&self.root))
            .map_err(io_error(&path))
    }

    pub(super) fn make_private(&self) -> Result<()> {
        #[cfg(unix)]
        {
            let files = [ACKNOWLEDGED_FILE, DATABASE_FILE, FORMAT_FILE, LOCK_FILE]
                .map(|name| (self.path(name), FILE_MODE));
            for (path, mode) in [(self.root.clone(), DIRECTORY_MODE)]
                .into_iter()
                .chain(files)
            {
                if fs::metadata(&path)
                    .is_ok_and(|metadata| metadata.permissions().mode() & 0o777 != mode)
                {
                    fs::set_permissions(&path, PermissionsExt::from_mode(mode)).map_err(
                        |cause| io_error(&path)(cause).context("cannot make it private"),
                    )?;
                }
            }
        }
        Ok(())
    }

    fn create_text_file(&self, name: &str, text: &str) -> Result<()> {
        self.create_atomically(name, |mut file| {
            file.write_all(text.as_bytes())
                .map_err(io_error(&self.path(name)))
        })
    }

    /// Reads the number in the file `name`. Returns `None` if the file does not exist.
    fn read_number(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Option<u64>,
    ) -> Result<Option<u64>> {
        let path = self.path(name);
        let mut bytes = Vec::new();
        match File::open(&path).and_then(|file| file.take(MAX_TEXT_BYTES).read_to_end(&mut bytes)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(io_error(&path))?,
        };
        let number = parse(&String::from_utf8_lossy(&bytes));
        ensure!(
            number.is_some(),
            Internal,
            "{} is damaged: it holds no valid number",
            path.display()
        );
        Ok(number)
    }
}

impl Drop for Directory {
    fn drop(&mut self) {
        // Closing is not enough while a child that the host has just forked shares the descriptor.
        _ = self.lock.unlock();
    }
}

pub(super) fn io_error(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| error!(Unavailable, "{}: {cause}", path.display())
}

/// Of fixed length so that it overwrites itself, and doubled so that damage shows.
fn acknowledged_text(commit: u64) -> String {
    format!("{commit:020} {commit:020}\n")
}

fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true);
    #[cfg(unix)]
    options.mode(FILE_MODE);
    options
}

fn create_durably(root: &Path) -> io::Result<()> {
    let missing = root
        .ancestors()
        .take_while(|ancestor| !ancestor.exists())
        .count();
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    builder.mode(DIRECTORY_MODE);
    builder.recursive(true).create(root)?;
    root.ancestors()
        .skip(1)
        .take(missing)
        .try_for_each(sync_directory)
}

fn sync_directory(path: &Path) -> io::Result<()> {
    // Elsewhere a directory cannot be opened as a file.
    if cfg!(unix) {
        File::open(path)?.sync_all()
    } else {
        Ok(())
    }
}

/// Making `/var/lib` or `/tmp` private, on a slip of the hand, would break the machine.
#[cfg(unix)]
fn refuse_if_shared(root: &Path) -> Result<()> {
    let is_private = fs::metadata(root)
        .map_err(io_error(root))?
        .permissions()
        .mode()
        & 0o077
        == 0;
    if is_private || root.join(FORMAT_FILE).exists() {
        return Ok(());
    }
    for entry in fs::read_dir(root).map_err(io_error(root))? {
        let name = entry.map_err(io_error(root))?.file_name();
        let name = name.to_string_lossy();
        let is_store_file = [
            ACKNOWLEDGED_FILE,
            DATABASE_FILE,
            FORMAT_FILE,
            LOCK_FILE,
            "lost+found",
        ]
        .contains(&name.trim_end_matches(".new"));
        ensure!(
            is_store_file,
            Invalid,
            "it holds {name:?} and others can read it; give the store a directory of its own"
        );
    }
    Ok(())
}
