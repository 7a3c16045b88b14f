//! The text of `btl_verbs_receive_queues`.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    checks::receive_queues(bytes);
});
