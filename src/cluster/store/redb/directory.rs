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

/// The file that holds the number of a commit that is known to be durable. Comparing that number
/// with the database's own count detects a database that has been rolled back to an older commit.
pub(super) const ACKNOWLEDGED_FILE: &str = "acknowledged";
pub(super) const DATABASE_FILE: &str = "store.redb";
/// The file that holds the version of the directory's layout.
pub(super) const FORMAT_FILE: &str = "format";
const LOCK_FILE: &str = "lock";

const FORMAT_VERSION: u64 = 1;
/// The most that is read from the format file or the acknowledged file. Valid files are far
/// smaller.
const MAX_TEXT_BYTES: u64 = 256;
#[cfg(unix)]
const DIRECTORY_MODE: u32 = 0o700;
#[cfg(unix)]
const FILE_MODE: u32 = 0o600;

/// A data directory whose lock this process holds.
pub(super) struct Directory {
    root: PathBuf,
    lock: File,
}

impl Directory {
    /// Locks the directory, and creates it first if it does not exist.
    pub(super) fn lock(root: &Path) -> Result<Self> {
        // Use an absolute path: the embedding program may change its working directory while the
        // store is open.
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

    /// Returns whether the format file exists. Fails if the file names an unsupported format.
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

    /// Returns the number of a commit that the database is known to have reached, if one is
    /// recorded.
    pub(super) fn read_acknowledged(&self) -> Result<Option<u64>> {
        self.read_number(ACKNOWLEDGED_FILE, |text| {
            let (first_copy, _) = text.split_once(' ')?;
            let commit = first_copy.parse().ok()?;
            (text == acknowledged_text(commit)).then_some(commit)
        })
    }

    /// Records that the database has reached `commit`.
    ///
    /// This overwrites one sector in place and does not sync it. After a power cut the recorded
    /// number may lag, but it is never ahead of the database.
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

    /// Creates the file `name` with the contents that `fill` writes. After a crash, the file is
    /// either complete or absent.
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

    /// Restricts the directory and its files to the current user. Does nothing except on Unix.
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
        // Unlock explicitly. Closing the file does not release the lock while a child process that
        // the embedding program has just forked shares the descriptor.
        _ = self.lock.unlock();
    }
}

/// Returns a function that converts an I/O error into an [`Error`] that names `path`.
pub(super) fn io_error(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| error!(Unavailable, "{}: {cause}", path.display())
}

/// Formats the contents of [`ACKNOWLEDGED_FILE`]. The length is fixed, so that new contents
/// overwrite the old completely. The number appears twice, so that damage can be detected.
fn acknowledged_text(commit: u64) -> String {
    format!("{commit:020} {commit:020}\n")
}

/// Returns the options that open or create a file which only the current user can access.
fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true);
    #[cfg(unix)]
    options.mode(FILE_MODE);
    options
}

/// Creates `root` and its missing ancestors, and syncs the parent of each new directory.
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
    // On other platforms a directory cannot be opened as a file.
    if cfg!(unix) {
        File::open(path)?.sync_all()
    } else {
        Ok(())
    }
}

/// Fails if `root` looks like a directory that other programs use: it is not yet a data directory,
/// it holds unrelated files, and other users can access it.
///
/// The store makes its directory private, which would break the machine if someone passed
/// `/var/lib` or `/tmp` by mistake.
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
