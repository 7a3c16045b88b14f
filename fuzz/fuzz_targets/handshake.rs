//! One step of a handshake.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    checks::handshake(bytes);
});
