//! Ordinary memory comes back.

use crate::stage::{Cases, On, assert_used, every_series};

#[test]
fn queued_sends_take_their_size_and_give_it_back() {
    for mpi in every_series() {
        let summary =
            Cases::under(mpi, "count=3000 queued_sends_take_their_size").summary(On::Adapter);
        assert!(summary.rank(0).counter("queued_messages") > 2500, "{summary:?}");
    }
}

#[test]
fn freed_windows_leave_no_staging_buffer() {
    for mpi in every_series() {
        let cases = Cases::under(mpi, "count=200 freed_windows_leave_no_staging_buffer");
        assert_used(&cases.summary(On::TwoNodeAdapter), "puts");
    }
}
