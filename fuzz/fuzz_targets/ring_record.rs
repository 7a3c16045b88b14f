//! An eager ring's contents, with and without checksums.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    checks::ring(bytes, false);
    checks::ring(bytes, true);
});
