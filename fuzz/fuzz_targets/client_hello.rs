//! The TLS hello at a gateway. The last byte is the size of a read.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let [hello @ .., read_size] = bytes {
        meshpact::fuzzing::client_hello(hello, (*read_size).into());
    }
});
