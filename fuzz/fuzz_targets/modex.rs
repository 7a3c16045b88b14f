//! The modex entry that a peer publishes.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    checks::modex_entry(bytes);
});
