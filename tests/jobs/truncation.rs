//! A message that is too long for its receive is an error, and touches nothing behind the buffer.

use crate::stage::{Cases, On, assert_unused, assert_used, every_series, library, on_beds};

on_beds!(a_truncated_get_stays_within_its_buffer: adapter; full soft_roce);
fn a_truncated_get_stays_within_its_buffer(on: On) {
    for mpi in every_series() {
        let cases =
            Cases::under(mpi, "largest=262144 large_truncation truncation_at_the_end_of_a_mapping");
        assert_used(&cases.summary(on), "gets");
    }
}

#[test]
fn a_truncated_put_stays_within_its_buffer() {
    for mpi in every_series() {
        let cases = Cases::under(mpi, "large_truncation").set("rdma_pipeline_frag_size=200000");
        let pipelined =
            cases.clone().set("min_rdma_pipeline_size=100000 rdma_pipeline_send_length=30000");
        for cases in [cases.set("flags=send,put"), pipelined.mca("mpi_leave_pinned", 0)] {
            assert_used(&cases.summary(On::Adapter), "puts");
        }
    }
}

#[test]
fn large_messages_are_copied_if_ob1s_requests_are_laid_out_differently() {
    for mpi in every_series() {
        let shim = library(mpi, "other_layout.c");
        let cases = Cases::under(mpi, "large_truncation sizes")
            .with(|job| job.preload(&shim).env("OTHER_LAYOUT", "mca_pml_base_request_t_class"));
        for flags in ["", "flags=send,put"] {
            assert_unused(&cases.clone().set(flags).summary(On::Adapter), "gets puts");
        }
    }
}
