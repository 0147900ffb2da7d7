//! Fuzzes the peering token parser. It must never panic, and an accepted token must survive a round
//! trip through text.
#![no_main]

use base64::{Engine, engine::general_purpose::STANDARD};
use meshpact::Token;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Also try the input encoded as base64, so that mutations reach the JSON parser instead of
    // failing in the base64 decoder.
    for input in [bytes, STANDARD.encode(bytes).as_bytes()] {
        if let Ok(token) = Token::from_bytes(input) {
            let reparsed: Token = token
                .expose()
                .parse()
                .expect("a token's own text is a token");
            assert_eq!(
                (reparsed.expose(), format!("{reparsed:?}")),
                (token.expose(), format!("{token:?}"))
            );
        }
    }
});
