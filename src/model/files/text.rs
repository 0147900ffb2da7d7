//! Decodes a file's bytes into text.

use std::borrow::Cow;

use crate::runtime::error::{Result, ensure};

/// Decodes `bytes` as UTF-8, or as UTF-16 if they start with a UTF-16 byte order mark. Malformed
/// text and text with NUL characters are refused.
pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    // UTF-8 is only the default: `decode` switches to the encoding that a byte order mark names.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(
        !is_malformed && !text.contains('\0'),
        Invalid,
        "is not UTF-8 text; save it as UTF-8, or as PEM if it is a certificate or a key"
    );
    Ok(text)
}
