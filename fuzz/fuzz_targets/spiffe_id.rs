//! Fuzzes the SPIFFE ID parser. An accepted ID must survive a round trip through text, and must not
//! contain any character that could end a field in a header.
#![no_main]

use meshpact::model::SpiffeId;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(id) = text.parse::<SpiffeId>() {
        let written = id.to_string();
        assert!(
            written
                .bytes()
                .all(|byte| byte.is_ascii_graphic() && !b"\",;".contains(&byte)),
            "{written}"
        );
        assert_eq!(written.parse(), Ok(id));
    }
});
