//! A frame's header, and the control or the pack that may follow it.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    checks::header(bytes);
    checks::control(bytes);
    checks::pack(bytes);
});
