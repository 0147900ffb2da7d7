//! Tests of `config apply`, `config plan` and `config export` on a directory of entries.

use std::{fs, path::PathBuf};

use crate::{harness::*, node::write_file};

fn intention(destination: &str, action: &str) -> String {
    format!(
        r#"Kind = "service-intentions"  Name = "{destination}"
           Sources = [{{ Name = "web", Action = "{action}" }}]"#
    )
}

/// Starts a server, and returns it with a directory whose subdirectory denies `web` the service `db`.
async fn server_and_repository() -> (Server, PathBuf) {
    let server = Server::start("east").await;
    let repository = server.temp_dir().join("repository");
    write_file(&repository.join("api.hcl"), &intention("api", "allow"));
    write_file(
        &repository.join("teams/data/db.hcl"),
        &intention("db", "deny"),
    );
    write_file(&repository.join(".git/config.json"), "not an entry");
    (server, repository)
}

#[tokio::test]
async fn a_deny_in_a_subdirectory_is_written() {
    let (server, repository) = server_and_repository().await;
    let write = format!("config write {}", repository.display());
    let written = server.run(&write).await.success_stdout();
    assert_eq!(
        written,
        "wrote service-intentions api\nwrote service-intentions db\n"
    );

    std::os::unix::fs::symlink(&repository, repository.join("loop")).unwrap();
    server
        .run(&write)
        .await
        .fails_with("a loop of symbolic links");
}

#[tokio::test]
async fn a_plan_shows_drift_and_apply_removes_it() {
    let (server, repository) = server_and_repository().await;
    let run = async |command: &str| {
        server
            .run(&format!("config {command} {}", repository.display()))
            .await
    };
    run("apply").await.success_stdout();
    run("plan --prune --exit-code").await.success_stdout();

    server.run("intention allow web db").await.success_stdout();
    server
        .run("intention allow web stray")
        .await
        .success_stdout();
    let plan = run("plan --prune --exit-code").await;
    assert_eq!(plan.code, Some(3), "{plan:?}");
    for line in [
        r#"    ~ Sources[web].Action: "allow" -> "deny""#,
        "- service-intentions stray is deleted",
        "- web loses access to db",
    ] {
        assert!(plan.stdout.lines().any(|it| it == line), "{line}: {plan:?}");
    }
    assert!(!run("plan").await.success_stdout().contains("stray"));

    let read_api = async || {
        server
            .run("config read service-intentions api")
            .await
            .success_stdout()
    };
    let untouched = read_api().await;
    run("apply").await.success_stdout();
    run("plan --exit-code").await.success_stdout();
    assert_eq!(run("plan --prune --exit-code").await.code, Some(3));
    assert!(
        run("apply --prune")
            .await
            .success_stdout()
            .contains("stray is deleted")
    );
    run("plan --prune --exit-code").await.success_stdout();
    assert_eq!(read_api().await, untouched);
}

#[tokio::test]
async fn a_broken_or_empty_directory_prunes_nothing() {
    let (server, repository) = server_and_repository().await;
    let apply = format!("config apply --prune {}", repository.display());
    server.run(&apply).await.success_stdout();
    let stored = server.run("config export").await.success_stdout();

    fs::remove_file(repository.join("api.hcl")).unwrap();
    write_file(
        &repository.join("teams/data/db.hcl"),
        &intention("db", "dney"),
    );
    server.run(&apply).await.fails_with("db.hcl:2");
    fs::remove_dir_all(repository.join("teams")).unwrap();
    server.run(&apply).await.fails_with("repository");
    server
        .run_with_stdin("config apply --prune -", "[]")
        .await
        .fails_with("would delete every entry");
    assert_eq!(server.run("config export").await.success_stdout(), stored);
}

#[tokio::test]
async fn an_export_recreates_the_entries_in_another_cluster() {
    let ((east, repository), west) = tokio::join!(server_and_repository(), Server::start("west"));
    write_file(&repository.join("all.hcl"), &intention("*", "deny"));
    write_file(
        &repository.join("shop.hcl"),
        &(intention("db", "allow") + "\nNamespace = \"shop\""),
    );
    east.run(&format!("config apply {}", repository.display()))
        .await
        .success_stdout();

    let exported = east.temp_dir().join("exported").display().to_string();
    let export = format!("config export {exported}");
    assert_eq!(east.run(&export).await.success_stdout().lines().count(), 4);
    east.run(&export).await.fails_with("is not empty");
    east.run(&format!("config plan --prune --exit-code {exported}"))
        .await
        .success_stdout();
    west.run(&format!("config apply {exported}"))
        .await
        .success_stdout();
    assert_eq!(
        west.run("config export").await.success_stdout(),
        east.run("config export").await.success_stdout()
    );
}

#[tokio::test]
async fn a_mistyped_service_or_partition_is_pointed_out() {
    let server = Server::start("east").await;
    let register = server.run_with_stdin("services register -", r#"service { name = "billing" }"#);
    register.await.success_stdout();
    let warning = async |arguments: &str, input: &str| {
        let output = server.run_with_stdin(arguments, input).await;
        assert_eq!(output.code, Some(0), "{output:?}");
        output.stderr
    };

    assert_eq!(warning("intention allow web billing", "").await, "");
    for (arguments, input) in [
        ("intention allow web biling", ""),
        ("exports add biling --peer west", ""),
        ("config plan -", &intention("biling", "deny")),
    ] {
        assert!(
            warning(arguments, input)
                .await
                .contains("did you mean billing?"),
            "{arguments}"
        );
    }
    warning("intention allow a b --partition retail", "").await;
    assert!(
        !warning("intention list --partition retail", "")
            .await
            .contains("has no services")
    );
    assert!(
        warning("services list --partition retial", "")
            .await
            .contains("did you mean retail?")
    );
}
