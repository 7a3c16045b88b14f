//! GPU memory goes through the host, or is refused by name. The accelerator is a mock.

use crate::network::assert_stopped_saying;
use crate::outages::within;
use crate::stage::{Cases, DEBIAN_13_MPI, On, assert_unused, assert_used, library, on_beds};

on_beds!(gpu_buffers_are_copied_through_the_host: two_node_adapter; full soft_roce);
fn gpu_buffers_are_copied_through_the_host(on: On) {
    let mock = library(&DEBIAN_13_MPI, "mock_accelerator.c");
    let cases = Cases::under(&DEBIAN_13_MPI, "largest=65536 gpu_messages gpu_puts_and_gets");
    let summary = cases.with(|job| job.preload(mock)).summary(on);
    assert_used(&summary, "puts gets");
    assert_unused(&summary, "registration_failures");
}

#[test]
#[ignore = "slow"]
fn memory_that_cannot_be_pinned_is_refused_by_name() {
    let output = On::SoftRoce.run(&within(60, Cases::new("put_from_an_unannounced_gpu")).job);
    assert_stopped_saying(&output, &["for a put or get", "Bad address", "GPU memory"]);
}
