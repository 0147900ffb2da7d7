//! Decodes the text of a file.

use std::borrow::Cow;

use crate::runtime::error::{Result, ensure};

/// Decodes UTF-8, or the UTF-16 that a byte order mark announces.
pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    ensure!(
        !is_malformed && !text.contains('\0'),
        Invalid,
        "is not UTF-8 text; save it as UTF-8, and a certificate or a key as PEM"
    );
    Ok(text)
}
