//! Preserves the capital letters in the header names of HTTP/1.1 messages.
//!
//! Header names are case-insensitive, but some programs compare them exactly. hyper can preserve the
//! case only within one process, because the type in which it does so is private. Between two
//! proxies a message travels as HTTP/2, whose names are all lower case. So the first proxy notes the
//! [`Spelling`] as it reads a head, and the last proxy applies it to the head that hyper writes.

use http::HeaderValue;
use memchr::memchr;

/// The capacity that a [`SpellingCollector`] keeps between two heads.
const RETAINED_BYTES: usize = 256;

/// An extension of a request or response: the names of its headers that had a capital letter, as
/// they were written, separated by commas.
#[derive(Clone)]
pub(crate) struct Spelling(pub(super) HeaderValue);

/// Builds the [`Spelling`] of a head from its lines.
#[derive(Default)]
pub(super) struct SpellingCollector {
    names: Vec<u8>,
}

impl SpellingCollector {
    pub(super) fn add_line(&mut self, line: &[u8]) {
        let name = line[..name_length(line)].trim_ascii_end();
        if name.iter().any(u8::is_ascii_uppercase) && name.iter().all(u8::is_ascii_graphic) {
            if !self.names.is_empty() {
                self.names.push(b',');
            }
            self.names.extend_from_slice(name);
        }
    }

    /// Ends the head. Returns `None` if all of its names were in lower case.
    pub(super) fn finish(&mut self) -> Option<Spelling> {
        if self.names.is_empty() {
            return None;
        }
        let names = HeaderValue::from_bytes(&self.names);
        self.names.clear();
        self.names.shrink_to(RETAINED_BYTES);
        names.ok().map(Spelling)
    }
}

impl Spelling {
    /// Respells the header names in `head`, which hyper has written in lower case. Only the case of
    /// letters can change, whatever this value contains.
    pub(super) fn apply(&self, head: &mut [u8]) {
        let compare = |a: &[u8], b: &[u8]| {
            let [a_letters, b_letters] = [a, b].map(|name| name.iter().map(u8::to_ascii_lowercase));
            a.len().cmp(&b.len()).then_with(|| a_letters.cmp(b_letters))
        };
        let mut names: Vec<_> = self
            .0
            .as_bytes()
            .split(|byte| *byte == b',')
            .map(safe_spelling)
            .collect();
        names.sort_unstable_by(|a, b| compare(a, b));
        // The first line is the request line or the status line.
        let line_length = |rest: &[u8]| memchr(b'\n', rest).map_or(rest.len(), |end| end + 1);
        let (_, mut rest) = head.split_at_mut(line_length(head));
        while !rest.is_empty() {
            let line;
            (line, rest) = rest.split_at_mut(line_length(rest));
            let length = name_length(line);
            let name = &mut line[..length];
            if let Ok(index) = names.binary_search_by(|spelt| compare(spelt, name)) {
                name.copy_from_slice(names[index]);
            }
        }
    }
}

/// Returns `name`, or the usual spelling of a header that frames a message. A program that overlooked
/// an odd spelling of such a header would take a body for the next request.
fn safe_spelling(name: &[u8]) -> &[u8] {
    let framing: [&[u8]; 2] = [b"Content-Length", b"Transfer-Encoding"];
    framing
        .into_iter()
        .find(|usual| usual.eq_ignore_ascii_case(name))
        .unwrap_or(name)
}

/// Returns the length of the header name that starts `line`, or 0 if the line has no colon.
fn name_length(line: &[u8]) -> usize {
    line.iter().position(|byte| *byte == b':').unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn respell(original_lines: &[&str], head: &str) -> String {
        let mut collector = SpellingCollector::default();
        for line in original_lines {
            collector.add_line(line.as_bytes());
        }
        let mut head = head.as_bytes().to_vec();
        collector.finish().unwrap().apply(&mut head);
        String::from_utf8(head).unwrap()
    }

    #[test]
    fn names_get_their_spelling_back_in_any_order() {
        assert_eq!(
            respell(
                &["SOAPAction: list", "accept: */*", "X-ID : 1"],
                "GET / HTTP/1.1\r\nx-id: 1\r\naccept: x-id\r\nsoapaction: list\r\n\r\n"
            ),
            "GET / HTTP/1.1\r\nX-ID: 1\r\naccept: x-id\r\nSOAPAction: list\r\n\r\n"
        );
    }

    #[test]
    fn a_header_that_frames_the_message_gets_its_usual_spelling() {
        assert_eq!(
            respell(
                &["cOnTeNt-LeNgTh: 1"],
                "POST / HTTP/1.1\r\ncontent-length: 1\r\n\r\n"
            ),
            "POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\n"
        );
    }

    #[test]
    fn a_forged_spelling_cannot_change_the_request_line_or_a_value() {
        let mut head = *b"GET /a:b HTTP/1.1\r\nx: y:z\r\n\r\n";
        Spelling(HeaderValue::from_static("GET /A,X: Y,,Y")).apply(&mut head);
        assert_eq!(&head, b"GET /a:b HTTP/1.1\r\nx: y:z\r\n\r\n");
    }
}
