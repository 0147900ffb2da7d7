//! Tests loading config entries from HCL and JSON files, in the encodings that editors produce.

use std::fs;

use meshpact::{
    ErrorKind, Files,
    model::{ConfigEntry, ConfigKind},
};
use serde_json::json;

use crate::support::*;

const HCL: &str = r#"# Who may call db.
Kind = "service-intentions"  Name = "db"
Meta { owner = "data", "on-call" = "é" }
/* Repeated blocks
   make a list. */
sources {
  name = "web"  // snake_case too
  permissions = [{ action = "allow", http { methods = ["GET",] } },]
  description = <<-END
    Reads
      only.
    END
}
sources { name = "*", action = "deny" }
"#;

fn read(bytes: impl AsRef<[u8]>) -> meshpact::Result<Vec<ConfigEntry>> {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("entry.hcl"), bytes).unwrap();
    Files::open(directory.path().join("entry.hcl"))?.config_entries()
}

#[test]
fn hcl_and_json_read_alike_in_any_encoding() {
    let json = json!({
        "Kind": "service-intentions",
        "Name": "db",
        "Meta": {"owner": "data", "on-call": "é"},
        "Sources": [
            {
                "Name": "web",
                "Description": "Reads\n  only.\n",
                "Permissions": [{"Action": "allow", "HTTP": {"Methods": ["GET"]}}],
            },
            {"Name": "*", "Action": "deny"},
        ],
    });
    for text in [
        HCL.into(),
        format!("// a comment\n{json:#}\n"),
        format!("[{json}]"),
    ] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| {
            text.encode_utf16().flat_map(bytes).collect::<Vec<_>>()
        };
        let encodings = [
            utf16(&windows, u16::to_le_bytes),
            utf16(&windows, u16::to_be_bytes),
        ];
        for bytes in encodings.into_iter().chain([text.into(), windows.into()]) {
            assert_eq!(read(bytes).unwrap(), [entry_from_json(json.clone())]);
        }
    }
}

#[test]
fn an_error_gives_the_file_the_line_and_the_field() {
    for (from, to, expected) in [
        (
            r#"action = "deny""#,
            r#"acton = "deny""#,
            "entry.hcl:14: Sources[1].acton: unknown key; did you mean Action?",
        ),
        (
            r#"["GET",]"#,
            r#"["GET", "GET"]"#,
            "entry.hcl:8: Sources[0].Permissions[0].HTTP.Methods[1]: GET is listed twice",
        ),
        (
            r#"name = "web""#,
            "name = web",
            "entry.hcl:7: expected a number, true or false; text needs double quotes",
        ),
        (
            r#"name = "web""#,
            "name = “web”",
            "entry.hcl:7: expected a value, found “; use straight double quotes",
        ),
        (
            r#""db""#,
            r#""db"#,
            "entry.hcl:2: a string is not closed on its line",
        ),
        (
            r#""deny" }"#,
            r#""deny""#,
            "entry.hcl:15: the { on line 14 is never closed",
        ),
        ("*/", "", "entry.hcl:4: a /* comment is never closed"),
    ] {
        assert_error(read(HCL.replace(from, to)), ErrorKind::Invalid, expected);
    }
    assert_error(read(""), ErrorKind::Invalid, "the file is empty");
    assert_error(
        read(b"Kind = \"mesh\"\n# caf\xe9"),
        ErrorKind::Invalid,
        "entry.hcl: is not UTF-8",
    );
}

#[test]
fn size_and_nesting_are_limited() {
    for deep in [
        "[".repeat(1 << 20),
        "a { ".repeat(1 << 18),
        "a ".repeat(1 << 19),
    ] {
        assert_error(read(deep), ErrorKind::TooLarge, "more than 32 levels");
    }
    assert_error(
        read(vec![b' '; (16 << 20) + 1]),
        ErrorKind::TooLarge,
        "over 16 MiB",
    );
}

#[tokio::test]
async fn a_directory_is_loaded_atomically() {
    let config = cluster("east").await.config();
    let directory = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(directory.path().join(name), text).unwrap();
    assert_error(
        config.load(directory.path()).await,
        ErrorKind::NotFound,
        "holds no .hcl or .json file",
    );
    assert_error(
        config.load(directory.path().join("absent")).await,
        ErrorKind::NotFound,
        "absent: no such file",
    );
    write("a.hcl", HCL);
    write("README.md", "not config");
    write("._a.hcl", "\0");
    assert_error(
        config.load(directory.path()).await,
        ErrorKind::Invalid,
        "must set Protocol to http",
    );

    write(
        "z.JSON",
        r#"{"Kind": "service-defaults", "Name": "db", "Protocol": "HTTP"}"#,
    );
    write("copy.hcl", HCL);
    assert_error(
        config.load(directory.path()).await,
        ErrorKind::Conflict,
        "copy.hcl: service-intentions db is already defined in",
    );
    assert!(
        config
            .list(ConfigKind::ServiceDefaults)
            .await
            .unwrap()
            .get()
            .is_empty()
    );

    fs::remove_file(directory.path().join("copy.hcl")).unwrap();
    config.load(directory.path()).await.unwrap();
    assert_eq!(
        config
            .list(ConfigKind::ServiceIntentions)
            .await
            .unwrap()
            .get()
            .len(),
        1
    );
}

#[test]
fn a_top_level_check_must_name_exactly_one_service() {
    let text = r#"
        service { name = "db"  namespace = "shop" }
        service { name = "db"  namespace = "billing" }
        check { name = "alive"  service_id = "db"  ttl = "10s" }
    "#;
    let mut files = Files::default();
    files.read("db.hcl", text.as_bytes()).unwrap();
    assert_error(
        files.services(),
        ErrorKind::Invalid,
        "names services in several namespaces",
    );
}
