//! Tests the redb store's data directory: what persists in it, and which damage stops it opening.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::future::try_join_all;
use meshpact::{
    Cluster, ErrorKind,
    parts::{RedbStore, Store, Transaction},
};
use tempfile::{TempDir, tempdir};

use crate::{
    store::{contents, put},
    support::*,
};

const DATABASE: &str = "store.redb";
const NEWEST_VALUE: &str = "the newest value";

/// Returns the contents of every file in `directory`, by name.
fn files(directory: impl AsRef<Path>) -> BTreeMap<OsString, Vec<u8>> {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    entries
        .map(|entry| (entry.file_name(), fs::read(entry.path()).unwrap()))
        .collect()
}

/// Returns two data directories that hold the same two commits. The first is a copy taken while the
/// store was open, as a killed process would leave it. The second was closed cleanly.
async fn killed_and_closed_directories() -> [TempDir; 2] {
    let killed = tempdir().unwrap();
    let closed = tempdir().unwrap();
    let store = RedbStore::open(&closed).unwrap();
    store.commit(put("a", "1")).await.unwrap();
    store.commit(put("b", NEWEST_VALUE)).await.unwrap();
    for (name, bytes) in files(&closed) {
        fs::write(killed.path().join(name), bytes).unwrap();
    }
    [killed, closed]
}

fn edit_file(directory: &TempDir, name: &str, change: impl FnOnce(&mut Vec<u8>)) -> PathBuf {
    let path = directory.path().join(name);
    let mut bytes = fs::read(&path).unwrap();
    change(&mut bytes);
    fs::write(&path, bytes).unwrap();
    path
}

/// Asserts that opening the directory of `file` fails with an error that names `file`, and that the
/// attempt changes no file.
#[track_caller]
fn assert_open_fails_without_writing(file: &Path, kind: ErrorKind, message: &str) {
    let directory = file.parent().unwrap();
    let before = files(directory);
    let error = assert_error(RedbStore::open(directory), kind, message);
    assert!(
        error.to_string().contains(file.to_str().unwrap()),
        "{error}"
    );
    assert!(files(directory) == before, "the files changed: {error}");
}

/// Applies `damage` to the file `name`, after a kill and after a clean close, and asserts that the
/// store refuses to open in both cases.
async fn assert_damage_is_detected(name: &str, damage: impl Fn(&mut Vec<u8>)) {
    for directory in killed_and_closed_directories().await {
        assert_open_fails_without_writing(
            &edit_file(&directory, name, &damage),
            ErrorKind::Internal,
            "is damaged",
        );
    }
}

#[tokio::test]
async fn a_cluster_restarts_with_its_catalog_and_intentions() {
    let directory = tempdir().unwrap();
    let start = async || {
        Cluster::builder("east")
            .store(RedbStore::open(&directory).unwrap())
            .start()
            .await
    };
    let east = start().await.unwrap();
    east.catalog()
        .register(instance("db", 1).with_tag("primary"))
        .await
        .unwrap();
    east.intentions().allow("web", "db").await.unwrap();
    east.shutdown(Duration::ZERO).await;
    drop(east);

    let east = start().await.unwrap();
    assert_eq!(
        east.catalog().instances("db").await.unwrap().get()[0]
            .service
            .tags,
        ["primary"]
    );
    assert!(
        east.intentions()
            .check("web", "db")
            .await
            .unwrap()
            .is_allowed()
    );
    assert!(
        !east
            .intentions()
            .check("api", "db")
            .await
            .unwrap()
            .is_allowed()
    );
}

#[tokio::test]
async fn revisions_and_deletions_persist_after_a_kill_or_a_close() {
    for directory in killed_and_closed_directories().await {
        let store = RedbStore::open(&directory).unwrap();
        let outcome = store
            .commit(Transaction::default().when("a", 2).delete("a"))
            .await
            .unwrap();
        assert_eq!((outcome.committed, outcome.revision), (true, 4));
        drop(store);

        let store = RedbStore::open(&directory).unwrap();
        assert_eq!(contents(&store).await, [format!("b={NEWEST_VALUE}")]);
        assert_eq!(store.snapshot().await.unwrap().revision, 4);
        assert!(store.changes(3).await.unwrap().is_none());
    }
}

#[tokio::test]
async fn concurrent_conditional_writes_have_one_durable_winner_per_key() {
    let directory = tempdir().unwrap();
    let store = RedbStore::open(&directory).unwrap();
    // Two writers race for each key.
    let writes = (0..600).map(|writer| {
        let key = format!("{:03}", writer / 2);
        store.commit(
            Transaction::default()
                .when(key.clone(), 0)
                .put(key, writer.to_string(), None),
        )
    });
    let outcomes = with_timeout(try_join_all(writes)).await.unwrap();
    let winners = outcomes
        .iter()
        .enumerate()
        .filter(|(_, outcome)| outcome.committed);
    let winning_writes: Vec<_> = winners
        .map(|(writer, outcome)| (writer.to_string().into(), outcome.revision))
        .collect();
    let changes = store.changes(1).await.unwrap().unwrap();
    assert!(changes.iter().map(|commit| commit.revision).eq(2..302));
    drop(store);

    let entries = RedbStore::open(&directory)
        .unwrap()
        .snapshot()
        .await
        .unwrap()
        .entries;
    assert_eq!(
        entries
            .into_iter()
            .map(|entry| (entry.value, entry.revision))
            .collect::<Vec<(bytes::Bytes, _)>>(),
        winning_writes
    );
}

#[tokio::test]
async fn a_restart_resets_a_leases_ttl_and_lease_ids_are_not_reused() {
    let directory = tempdir().unwrap();
    let clock = Clock::pause();
    let second = Duration::from_secs(1);
    let store = RedbStore::open(&directory).unwrap();
    let live = store.grant_lease(10 * second).await.unwrap();
    let revoked = store.grant_lease(10 * second).await.unwrap();
    store
        .commit(Transaction::default().put("held", "", Some(live)))
        .await
        .unwrap();
    store.revoke_lease(revoked).await.unwrap();
    clock.advance(9 * second).await;
    drop(store);

    let store = RedbStore::open(&directory).unwrap();
    assert_error(
        store.renew_lease(revoked).await,
        ErrorKind::NotFound,
        "has ended",
    );
    assert!(store.grant_lease(second).await.unwrap() > revoked);
    clock.advance(9 * second).await;
    assert_eq!(contents(&store).await, ["held="]);
    clock.advance(second).await;
    assert!(contents(&store).await.is_empty());
    drop(store);
    assert!(
        contents(&RedbStore::open(&directory).unwrap())
            .await
            .is_empty()
    );
}

#[cfg(unix)]
#[test]
fn the_directory_is_created_private_and_loosened_permissions_are_reset() {
    use std::os::unix::fs::PermissionsExt;

    let parent = tempdir().unwrap();
    let directory = parent.path().join("nested/data");
    drop(RedbStore::open(&directory).unwrap());
    let files = ["acknowledged", "format", "lock", DATABASE].map(|name| directory.join(name));
    let paths = || [&directory].into_iter().chain(&files);
    let modes = || {
        paths()
            .map(|path| path.metadata().unwrap().permissions().mode() & 0o777)
            .collect::<Vec<_>>()
    };
    assert_eq!(modes(), [0o700, 0o600, 0o600, 0o600, 0o600]);

    for path in paths() {
        fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    drop(RedbStore::open(&directory).unwrap());
    assert_eq!(modes(), [0o700, 0o600, 0o600, 0o600, 0o600]);
}

#[tokio::test]
async fn the_directory_is_locked_until_the_last_handle_is_dropped() {
    let directory = tempdir().unwrap();
    let first = RedbStore::open(&directory).unwrap();
    let last = first.clone();
    drop(first);
    let error = assert_error(
        RedbStore::open(&directory),
        ErrorKind::Conflict,
        "in use by another process",
    );
    assert!(
        error
            .to_string()
            .contains(directory.path().to_str().unwrap()),
        "{error}"
    );
    last.commit(put("a", "1")).await.unwrap();
    drop(last);
    assert_eq!(
        contents(&RedbStore::open(&directory).unwrap()).await,
        ["a=1"]
    );
}

#[tokio::test]
async fn an_interrupted_initialisation_is_completed() {
    let unused = tempdir().unwrap();
    drop(RedbStore::open(&unused).unwrap());
    let database = fs::read(unused.path().join(DATABASE)).unwrap();
    for leftovers in [
        &[("store.redb.new", &database[..100])][..],
        &[(DATABASE, &database), ("format.new", b"")],
        &[
            (DATABASE, &database),
            ("format", b"1\n"),
            ("acknowledged.new", b"00"),
        ],
    ] {
        let directory = tempdir().unwrap();
        for (name, bytes) in leftovers {
            fs::write(directory.path().join(name), bytes).unwrap();
        }
        RedbStore::open(&directory)
            .unwrap()
            .commit(put("a", "1"))
            .await
            .unwrap();
        assert_eq!(
            contents(&RedbStore::open(&directory).unwrap()).await,
            ["a=1"]
        );
        assert!(files(&directory).keys().eq(files(&unused).keys()));
    }
}

#[tokio::test]
async fn a_lost_file_is_refused() {
    for lost in [&[DATABASE][..], &["format"], &[DATABASE, "format"]] {
        let [_, directory] = killed_and_closed_directories().await;
        for name in lost {
            fs::remove_file(directory.path().join(name)).unwrap();
        }
        assert_open_fails_without_writing(
            &directory.path().join(lost[0]),
            ErrorKind::Internal,
            "is missing",
        );
    }
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let [_, directory] = killed_and_closed_directories().await;
    let format = edit_file(&directory, "format", |bytes| *bytes = b"2\n".into());
    assert_open_fails_without_writing(&format, ErrorKind::Unsupported, "says format 2");
}

#[tokio::test]
async fn an_empty_file_or_garbage_is_refused() {
    for name in [DATABASE, "format", "acknowledged"] {
        assert_damage_is_detected(name, Vec::clear).await;
        assert_damage_is_detected(name, |bytes| bytes.fill(0xA5)).await;
    }
}

#[tokio::test]
async fn a_truncated_database_is_refused() {
    for length in [5, 100, 4096, 8192, 10_000] {
        assert_damage_is_detected(DATABASE, |bytes| bytes.truncate(length)).await;
    }
}

#[tokio::test]
async fn a_flipped_byte_in_the_newest_commit_is_refused_and_not_rolled_back() {
    assert_damage_is_detected(DATABASE, |bytes| {
        let value = bytes
            .windows(NEWEST_VALUE.len())
            .position(|window| window == NEWEST_VALUE.as_bytes())
            .unwrap();
        bytes[value] ^= 1;
    })
    .await;
}

#[tokio::test]
async fn a_header_that_points_at_the_previous_commit_is_refused() {
    // The offset of the byte in redb's header that selects one of its two commit slots.
    const COMMIT_SELECTOR: usize = 9;
    let [killed, _] = killed_and_closed_directories().await;
    let database = edit_file(&killed, DATABASE, |bytes| bytes[COMMIT_SELECTOR] ^= 1);
    assert_open_fails_without_writing(&database, ErrorKind::Internal, "it ends at commit 1");
}

#[tokio::test]
async fn an_older_copy_of_the_database_opens_only_once_the_acknowledged_file_is_removed() {
    let [older, directory] = killed_and_closed_directories().await;
    RedbStore::open(&directory)
        .unwrap()
        .commit(put("c", "3"))
        .await
        .unwrap();
    let database = directory.path().join(DATABASE);
    fs::copy(older.path().join(DATABASE), &database).unwrap();
    assert_open_fails_without_writing(&database, ErrorKind::Internal, "an older copy");

    fs::remove_file(directory.path().join("acknowledged")).unwrap();
    assert_eq!(
        contents(&RedbStore::open(&directory).unwrap()).await,
        ["a=1".into(), format!("b={NEWEST_VALUE}")]
    );
}
