//! Opening the database without harming it, and keeping it in step with the contents through failures.

use std::{
    fs::File,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
};

use redb::{Builder, Database, backends::FileBackend};

use super::{
    directory::{ACKNOWLEDGED_FILE, DATABASE_FILE, Directory, FORMAT_FILE, io_error},
    overlay::Overlay,
    tables,
    tables::DirtyRows,
};
use crate::{
    cluster::store::local::contents::Contents,
    runtime::error::{Result, ResultExt, ensure, error},
};

/// Reads never reach the database, so its cache need only hold the pages that writes pass through.
const CACHE_BYTES: usize = 16 << 20;

pub(super) struct Disk {
    /// `None` after a failure, because redb refuses all work until it is opened again.
    database: Option<Database>,
    /// How many commits have succeeded since the directory was created.
    commits: u64,
    /// What the last failed commit touched. It may have reached the file all the same.
    in_doubt: DirtyRows,
    // Last, so that the lock outlives the database.
    directory: Directory,
}

impl Disk {
    pub(super) fn open(path: &Path) -> Result<(Self, Contents)> {
        let directory = Directory::lock(path)?;
        let has_format_file = directory.check_format()?;
        let acknowledged = directory.read_acknowledged()?;
        let file = directory.path(DATABASE_FILE);
        if !file.try_exists().map_err(io_error(&file))? {
            ensure!(
                !has_format_file && acknowledged.is_none(),
                Internal,
                "{} is missing",
                file.display()
            );
            create(&directory)?;
        }

        let (contents, commits) = verify_and_read(&file)?;
        // The format file is the last step of creation, so only an unused database can be without it.
        ensure!(
            has_format_file || commits == 0,
            Internal,
            "{} is missing",
            directory.path(FORMAT_FILE).display()
        );
        // The bit by which redb picks the newer of its two commits has no checksum.
        let acknowledged = acknowledged.unwrap_or(0);
        ensure!(
            commits >= acknowledged,
            Internal,
            "{} is damaged or an older copy: it ends at commit {commits}, \
             but {} records commit {acknowledged}",
            file.display(),
            directory.path(ACKNOWLEDGED_FILE).display()
        );

        directory.make_private()?;
        if !has_format_file {
            directory.write_format()?;
        }
        let database = run_redb(&file, || Ok(builder().open(&file)?))?;
        directory.record_acknowledged(commits)?;
        Ok((
            Self {
                database: Some(database),
                commits,
                in_doubt: DirtyRows::default(),
                directory,
            },
            contents,
        ))
    }

    /// Makes what `contents` has for `dirty` durable. After a failure, call [`Self::recover`].
    pub(super) fn save(&mut self, contents: &Contents, dirty: DirtyRows) -> Result<()> {
        if dirty.is_empty() {
            return Ok(());
        }
        self.commit(contents, dirty)
            .context("cannot write to the store")
    }

    /// Takes a failed commit back out of the file, so that a restart does not bring it to life. If that
    /// fails too, the next commit does it.
    pub(super) fn recover(&mut self, contents: &Contents) {
        if let Err(error) = self.commit(contents, DirtyRows::default()) {
            tracing::debug!(%error, "the database still cannot be written");
        }
    }

    fn commit(&mut self, contents: &Contents, dirty: DirtyRows) -> Result<()> {
        let file = self.directory.path(DATABASE_FILE);
        let database = match self.database.take() {
            Some(database) => database,
            None => self.reopen(&file)?,
        };
        self.in_doubt.merge(dirty);
        if self.in_doubt.is_empty() {
            self.database = Some(database);
            return Ok(());
        }
        let write = || {
            tables::write(&database, contents, &self.in_doubt, self.commits + 1).map(|()| database)
        };
        self.database = Some(run_redb(&file, write)?);
        self.in_doubt = DirtyRows::default();
        self.commits += 1;
        // The commit is durable by now, and a mark that lags is still true.
        if let Err(error) = self.directory.record_acknowledged(self.commits) {
            tracing::warn!(%error, "cannot record the latest commit");
        }
        Ok(())
    }

    fn reopen(&mut self, file: &Path) -> Result<Database> {
        let (commits, database) = run_redb(file, || {
            let database = builder().open(file)?;
            Ok((tables::commits(&database)?, database))
        })?;
        ensure!(
            commits >= self.commits,
            Internal,
            "{} is damaged: it has lost commits",
            file.display()
        );
        if commits == self.commits {
            self.in_doubt = DirtyRows::default();
        }
        Ok(database)
    }
}

fn create(directory: &Directory) -> Result<()> {
    let path = directory.path(DATABASE_FILE);
    directory.create_atomically(DATABASE_FILE, |file| {
        run_redb(&path, || {
            let database = builder().create_with_backend(FileBackend::new(file))?;
            tables::write(&database, &Contents::default(), &DirtyRows::default(), 0)?;
            Ok(database.close()?)
        })
    })
}

/// Verifies and reads the database. redb writes to a file that it opens, even one that it then refuses,
/// and its read-only mode refuses what a crash leaves, so this opens an overlay.
fn verify_and_read(path: &Path) -> Result<(Contents, u64)> {
    let file = File::open(path).map_err(io_error(path))?;
    let length = file.metadata().map_err(io_error(path))?.len();
    // redb would take an empty file for a new database.
    ensure!(
        length > 0,
        Internal,
        "{} is damaged: it is empty",
        path.display()
    );
    run_redb(path, || {
        tables::read(&builder().create_with_backend(Overlay::new(file, length))?)
    })
}

fn builder() -> Builder {
    let mut builder = Builder::new();
    // Unless asked, redb trusts a file that was closed cleanly, and can panic on it later.
    builder
        .set_cache_size(CACHE_BYTES)
        .set_check_integrity_on_open(true);
    builder
}

/// Runs redb, and turns its errors and its panics into ours.
fn run_redb<T>(path: &Path, work: impl FnOnce() -> Result<T, redb::Error>) -> Result<T> {
    use std::io::ErrorKind::{InvalidData, UnexpectedEof};

    let name = path.display();
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(redb::Error::Io(cause))) if !matches!(cause.kind(), InvalidData | UnexpectedEof) => {
            Err(io_error(path)(cause))
        }
        Ok(Err(cause @ redb::Error::PreviousIo)) => Err(error!(Unavailable, "{name}: {cause}")),
        Ok(Err(redb::Error::DatabaseAlreadyOpen)) => {
            Err(error!(Conflict, "{name} is locked by another process"))
        }
        Ok(Err(cause)) => Err(error!(Internal, "{name} is damaged: {cause}")),
        Err(_) => Err(error!(
            Internal,
            "{name} is damaged: its structure is inconsistent"
        )),
    }
}
