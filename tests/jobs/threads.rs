//! `MPI_THREAD_MULTIPLE`, with eight threads in each rank.

use crate::exits::methods;
use crate::stage::{Cases, On, assert_used, on_beds};

fn with_threads(case: &str, on: On) -> Cases {
    let count = if on.is_emulated() { 10 } else { 200 };
    let cases = Cases::new(&format!("threads count={count} largest=65536 {case}"));
    cases.with(|job| job.mca("mpi_yield_when_idle", 1))
}

on_beds!(many_threads_make_first_contact_together: adapter; full soft_roce two_guests soft_iwarp);
fn many_threads_make_first_contact_together(on: On) {
    for method in methods(on) {
        let summary = with_threads("threads_exchange", on).ranks(3).set(method).summary(on);
        assert_eq!(summary.total("messages_sent"), summary.total("messages_received"));
        assert_used(&summary, "gets");
    }
}

on_beds!(threads_map_and_free_buffers_while_others_send: adapter soft_roce);
fn threads_map_and_free_buffers_while_others_send(on: On) {
    assert_used(&with_threads("threads_churn_memory", on).summary(on), "gets registrations");
}

on_beds!(threads_share_a_window: two_node_adapter; full two_guests);
fn threads_share_a_window(on: On) {
    for (software, counter) in [(0, "device_atomics"), (1, "software_atomics")] {
        let cases = with_threads("threads_share_a_window", on);
        assert_used(&cases.set(&format!("software_atomics={software}")).summary(on), counter);
    }
}
