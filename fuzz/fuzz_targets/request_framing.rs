//! Fuzzes the scanner that detects HTTP/1.1 requests of ambiguous length. The last byte of the
//! input sets how many bytes each read returns.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let [requests @ .., read_size] = bytes {
        meshpact::fuzzing::request_framing(requests, (*read_size).into());
    }
});
