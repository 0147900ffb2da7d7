//! The scanner for HTTP/1.1 requests of ambiguous length. The last byte is the size of a read.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let [requests @ .., read_size] = bytes {
        meshpact::fuzzing::request_framing(requests, (*read_size).into());
    }
});
