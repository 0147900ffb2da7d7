//! Fuzzes the gateway's parser for the TLS ClientHello. The last byte of the input sets how many
//! bytes each read returns.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let [hello @ .., read_size] = bytes {
        meshpact::fuzzing::client_hello(hello, (*read_size).into());
    }
});
