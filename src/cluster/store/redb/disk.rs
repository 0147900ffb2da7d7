//! The redb database file. This module verifies the file before it changes anything, saves changes,
//! and recovers from failed commits.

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

/// Reads are served from memory, so redb's cache only needs to hold the pages that writes touch.
const CACHE_BYTES: usize = 16 << 20;

/// An open database in a locked data directory.
pub(super) struct Disk {
    /// The database, or `None` after a failure, because redb refuses all work until the database is
    /// reopened.
    database: Option<Database>,
    /// The number of commits that have succeeded since the directory was created.
    commits: u64,
    /// The rows that the last failed commit touched. That commit may have reached the file despite
    /// the error, so these rows are written again.
    rows_in_doubt: DirtyRows,
    // This field is declared last, so that the directory stays locked until the database is closed.
    directory: Directory,
}

impl Disk {
    /// Opens or creates the data directory at `path`, and returns the stored contents. The database
    /// is verified before it is opened for writing.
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
        // The format file is written last when a directory is created, so only a database without
        // commits may lack it.
        ensure!(
            has_format_file || commits == 0,
            Internal,
            "{} is missing",
            directory.path(FORMAT_FILE).display()
        );
        // redb keeps its last two commits, and the bit that selects the newer one has no checksum.
        // Damage to that bit would silently lose a commit, so compare the commit count with the
        // number in `ACKNOWLEDGED_FILE`.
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
                rows_in_doubt: DirtyRows::default(),
                directory,
            },
            contents,
        ))
    }

    /// Durably writes the `dirty` rows of `contents`. After a failure, call [`Self::recover`].
    pub(super) fn save(&mut self, contents: &Contents, dirty: DirtyRows) -> Result<()> {
        if dirty.is_empty() {
            return Ok(());
        }
        self.commit(contents, dirty)
            .context("cannot write to the store")
    }

    /// Undoes a failed commit in the file, so that it does not take effect after a restart.
    /// `contents` is the state before the failed commit. If this fails too, the next commit undoes
    /// the failed commit.
    pub(super) fn recover(&mut self, contents: &Contents) {
        if let Err(error) = self.commit(contents, DirtyRows::default()) {
            tracing::debug!(%error, "the database still cannot be written");
        }
    }

    /// Writes the `dirty` rows and the rows that are in doubt. Reopens the database first if the
    /// previous commit failed.
    fn commit(&mut self, contents: &Contents, dirty: DirtyRows) -> Result<()> {
        let file = self.directory.path(DATABASE_FILE);
        let database = match self.database.take() {
            Some(database) => database,
            None => self.reopen(&file)?,
        };
        self.rows_in_doubt.merge(dirty);
        if self.rows_in_doubt.is_empty() {
            self.database = Some(database);
            return Ok(());
        }
        let write = || {
            tables::write(&database, contents, &self.rows_in_doubt, self.commits + 1)
                .map(|()| database)
        };
        self.database = Some(run_redb(&file, write)?);
        self.rows_in_doubt = DirtyRows::default();
        self.commits += 1;
        // The commit is already durable, and it is harmless if the number in `ACKNOWLEDGED_FILE`
        // lags behind the database.
        if let Err(error) = self.directory.record_acknowledged(self.commits) {
            tracing::warn!(%error, "cannot record the latest commit");
        }
        Ok(())
    }

    /// Reopens the database after a failure, and finds out whether the failed commit reached the
    /// file.
    fn reopen(&mut self, file: &Path) -> Result<Database> {
        let (commits, database) = run_redb(file, || {
            let database = builder().open(file)?;
            Ok((tables::commit_count(&database)?, database))
        })?;
        ensure!(
            commits >= self.commits,
            Internal,
            "{} is damaged: it has lost commits",
            file.display()
        );
        if commits == self.commits {
            self.rows_in_doubt = DirtyRows::default();
        }
        Ok(database)
    }
}

/// Creates an empty database.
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

/// Verifies and reads the database without changing the file. Returns the contents and the number
/// of commits.
///
/// redb writes to any file that it opens, even a file that it then rejects. Its read-only mode is
/// no alternative, because that mode rejects a file that was left by a crash. So this function
/// opens the file through an [`Overlay`], which keeps redb's writes in memory.
fn verify_and_read(path: &Path) -> Result<(Contents, u64)> {
    let file = File::open(path).map_err(io_error(path))?;
    let length = file.metadata().map_err(io_error(path))?.len();
    // redb would treat an empty file as a new database.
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
    // By default redb trusts a file that was closed cleanly, and can panic later if the file is
    // damaged.
    builder
        .set_cache_size(CACHE_BYTES)
        .set_check_integrity_on_open(true);
    builder
}

/// Runs `work`, and converts redb's errors and panics into errors that name `path`.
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
