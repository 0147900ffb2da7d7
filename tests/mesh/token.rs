//! Tests the format of peering tokens, and the parsing of tokens that were copied or damaged.

use base64::{Engine, engine::general_purpose::STANDARD};
use meshpact::{ErrorKind, Token};
use serde_json::{Value, json};

use crate::support::*;

async fn new_token() -> String {
    cluster("east")
        .await
        .peerings()
        .generate_token("west")
        .await
        .unwrap()
        .expose()
        .into()
}

fn fields(token: &str) -> Value {
    serde_json::from_slice(&STANDARD.decode(token).unwrap()).unwrap()
}

/// Parses `token` with its JSON field `key` set to `value`.
fn parse_with_field(token: &str, key: &str, value: Value) -> meshpact::Result<Token> {
    let mut fields = fields(token);
    fields[key] = value;
    STANDARD.encode(fields.to_string()).parse()
}

#[tokio::test]
async fn a_token_has_the_keys_that_consul_writes() {
    let east = cluster("east").await;
    let token = east.peerings().generate_token("west").await.unwrap();
    let roots = east.identity().roots().await.unwrap().get();
    let fields = fields(token.expose());
    let expected = json!({
        "CA": roots.to_pem(),
        "ManualServerAddresses": null,
        "ServerAddresses": [east.peering_addr().unwrap()],
        "ServerName": format!("server.east.peering.{}", roots.trust_domain()),
        "PeerID": peering_status(&east, "west").await.id,
        "EstablishmentSecret": fields["EstablishmentSecret"],
        "Remote": {"Partition": "", "Datacenter": "east"},
    });
    assert_eq!(fields, expected);
    uuid::Uuid::parse_str(fields["EstablishmentSecret"].as_str().unwrap()).unwrap();
}

#[tokio::test]
async fn a_token_survives_copying_quoting_wrapping_and_re_encoding() {
    let token = new_token().await;
    let wrap = |text: &str, end| {
        text.as_bytes()
            .chunks(76)
            .map(|line| str::from_utf8(line).unwrap())
            .collect::<Vec<_>>()
            .join(end)
    };
    let reply = json!({"PeeringToken": token});
    let texts = [
        format!("{token}\n"),
        format!("{token}\r\n"),
        format!("\u{feff}{token}"),
        format!("\"{token}\"\n"),
        format!("  '{token}'  "),
        wrap(&token, "\n"),
        wrap(&token, "\r\n    "),
        reply.to_string(),
        format!("\u{feff}{reply:#}\r\n"),
        wrap(&reply.to_string(), "\n"),
    ];
    for text in texts {
        assert_eq!(text.parse::<Token>().unwrap().expose(), token, "{text:?}");
        let utf16: Vec<u8> = format!("\u{feff}{}", text.trim_start_matches('\u{feff}'))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        assert_eq!(Token::from_bytes(&utf16).unwrap().expose(), token);
    }
}

#[tokio::test]
async fn unknown_keys_nulls_and_key_case_are_tolerated() {
    let east = cluster("east").await;
    let west = cluster("west").await;
    let token = east.peerings().generate_token("west").await.unwrap();
    let Value::Object(fields) = fields(token.expose()) else {
        panic!()
    };
    let mut loose: Value = fields
        .into_iter()
        .map(|(key, value)| (key.to_lowercase(), value))
        .collect();
    loose["remote"] = Value::Null;
    loose["Later"] = json!({"a": [1]});
    west.peerings()
        .establish("east", &STANDARD.encode(loose.to_string()).parse().unwrap())
        .await
        .unwrap();
    assert_eq!(
        peering_status(&east, "west").await.remote_datacenter,
        "west"
    );
}

#[tokio::test]
async fn an_invalid_token_field_is_named_in_the_error() {
    let token = new_token().await;
    let cases = [
        ("CA", json!([]), "CA", "without TLS"),
        (
            "CA",
            json!(["not a certificate"]),
            "CA[0]",
            "not a PEM certificate",
        ),
        ("CA", json!("text"), "CA", "expected a list"),
        (
            "ServerAddresses",
            json!(null),
            "ServerAddresses",
            "no address",
        ),
        (
            "ServerAddresses",
            json!(["a:1", "host"]),
            "ServerAddresses[1]",
            "host:port",
        ),
        (
            "ServerAddresses",
            json!(["host:0"]),
            "ServerAddresses[0]",
            "1 to 65535",
        ),
        (
            "ServerAddresses",
            json!(["::1:80"]),
            "ServerAddresses[0]",
            "host:port",
        ),
        (
            "ManualServerAddresses",
            json!(["host:65536"]),
            "ManualServerAddresses[0]",
            "1 to 65535",
        ),
        ("ServerName", json!(""), "ServerName", "DNS name"),
        ("PeerID", json!(""), "PeerID", "required"),
        (
            "EstablishmentSecret",
            json!(null),
            "EstablishmentSecret",
            "required",
        ),
    ];
    for (key, value, field, message) in cases {
        assert_eq!(
            assert_error(
                parse_with_field(&token, key, value),
                ErrorKind::Invalid,
                message
            )
            .field(),
            Some(field)
        );
    }
    assert_error(
        parse_with_field(&token, "ServerAddresses", json!(["169.254.0.1:80"])),
        ErrorKind::Untrusted,
        "special-purpose",
    );
    parse_with_field(
        &token,
        "ServerAddresses",
        json!(["[::1]:8503", "mesh.example.com:1"]),
    )
    .unwrap();
}

#[tokio::test]
async fn damaged_and_oversized_tokens_are_refused_with_a_cause() {
    let token = new_token().await;
    assert_error("".parse::<Token>(), ErrorKind::Invalid, "empty");
    assert_error(
        "not a token!".parse::<Token>(),
        ErrorKind::Invalid,
        "not base64",
    );
    assert_error(
        token[..400].parse::<Token>(),
        ErrorKind::Invalid,
        "was all of it copied",
    );
    assert_error(
        Token::from_bytes(&STANDARD.decode(&token).unwrap()),
        ErrorKind::Invalid,
        "has been base64-decoded",
    );
    let root = fields(&token)["CA"][0].as_str().unwrap().to_owned();
    let missing_a_line = root.replace(&format!("{}\n", root.lines().nth(2).unwrap()), "");
    assert_error(
        parse_with_field(&token, "CA", json!([missing_a_line])),
        ErrorKind::Invalid,
        "was all of it copied",
    );
    assert_error(
        r#"{"Error": "no"}"#.parse::<Token>(),
        ErrorKind::Invalid,
        "PeeringToken: is required",
    );
    assert_error(
        STANDARD.encode("[".repeat(100_000)).parse::<Token>(),
        ErrorKind::Invalid,
        "JSON",
    );
    assert_error(
        format!("{token}{}", " ".repeat(Token::MAX_BYTES)).parse::<Token>(),
        ErrorKind::TooLarge,
        "1 MiB",
    );
}
