//! Tests of `meshpact snapshot` and `meshpact ca`.

use std::{fs, process::Command};

use serde_json::Value;
use time::{OffsetDateTime, format_description::well_known::Rfc3339};

use crate::{harness::*, support::*};

#[tokio::test]
async fn a_snapshot_is_saved_quietly_and_privately_and_survives_a_crash_once_restored() {
    let mut server = Server::start("east").await;
    let file = server.temp_dir().join("backup.snap");
    let save = format!("snapshot save {}", file.display());
    let restore = format!("snapshot restore {}", file.display());
    server.run("kv put a 1").await.success_stdout();
    let saved = server.run(&save).await;
    assert_eq!(
        (saved.code, saved.stdout.as_str(), saved.stderr.as_str()),
        (Some(0), "", "")
    );
    #[cfg(unix)]
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&fs::metadata(&file).unwrap()) & 0o777,
        0o600
    );

    server.run("kv put a 2").await.success_stdout();
    let snapshot = fs::read(&file).unwrap();
    server
        .run_with_stdin("snapshot restore -", &snapshot[..snapshot.len() - 9])
        .await
        .fails_with("cut short");
    assert_eq!(server.run("kv get a").await.success_stdout(), "2");
    assert_eq!(server.run(&restore).await.stderr, "");
    server.restart().await;
    assert_eq!(server.run("kv get a").await.success_stdout(), "1");

    server.process.kill();
    server.run(&save).await.fails_with("no answer");
    assert_eq!(fs::read(&file).unwrap(), snapshot);
    server
        .run(&format!("snapshot verify {}", file.display()))
        .await
        .success_stdout();
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_snapshot_shows_its_progress_on_a_terminal() {
    let server = Server::start("east").await;
    let file = server.temp_dir().join("backup.snap");
    for (verb, fragment) in [("save", "Saved and verified"), ("restore", "Restored")] {
        let mut terminal = Command::new("script");
        let command = format!(
            "{PROGRAM} snapshot {verb} {} --http-addr {}",
            file.display(),
            server.http
        );
        terminal.args(["-qec", &command, "/dev/null"]);
        let shown = run_to_end(terminal, "").await.success_stdout();
        assert!(
            shown.contains("KiB, 100%") && shown.contains(fragment),
            "{shown:?}"
        );
    }
}

#[tokio::test]
async fn a_rotated_root_reaches_the_peer_and_survives_a_crash() {
    let (mut east, west) = peered_servers().await;
    let rotated = east.run("ca rotate").await.success_stdout();
    assert!(
        rotated.contains("signs") && rotated.contains("trusted"),
        "{rotated}"
    );
    assert_eq!(
        west.remote()
            .await
            .peerings()
            .bundles()
            .await
            .unwrap()
            .get()[0]
            .bundle
            .roots()
            .len(),
        2
    );
    east.run("ca retire").await.fails_with("try again in");
    let before: Value =
        serde_json::from_str(&east.run("ca list --json").await.success_stdout()).unwrap();
    assert!(before[0]["TrustedUntil"].is_null(), "{before}");
    let trusted_until = before[1]["TrustedUntil"].as_str().unwrap();
    let trusted_for =
        OffsetDateTime::parse(trusted_until, &Rfc3339).unwrap() - OffsetDateTime::now_utc();
    assert_eq!((trusted_for + time::Duration::HOUR).whole_days(), 6);
    east.run("ca rotate --same-key").await.success_stdout();
    east.restart().await;
    let after: Value =
        serde_json::from_str(&east.run("ca list --json").await.success_stdout()).unwrap();
    assert!(
        after[0]["ID"] != before[0]["ID"] && after[0]["Active"] == true && after[1] == before[1]
    );
    eventually(async || {
        east.run("peering list")
            .await
            .success_stdout()
            .contains("ACTIVE")
    })
    .await;
}
