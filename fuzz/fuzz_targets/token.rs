//! A token is refused or it reads back the same, and never panics.
#![no_main]

use base64::{Engine, engine::general_purpose::STANDARD};
use meshpact::Token;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Encoded as well, so that mutations reach the JSON and do not stop at the base64.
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
