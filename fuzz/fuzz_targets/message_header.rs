//! A frame's header, and the control message, the coalesced messages or the piece that may follow it.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    checks::header(bytes);
    checks::control(bytes);
    checks::coalesced(bytes);
    checks::piece(bytes);
});
