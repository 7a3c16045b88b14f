//! The registration cache never serves stale pages, and children do not disturb transfers.

use crate::stage::{Cases, On, assert_used, on_beds};

/// Open MPI's hooks miss one more way: `mremap` onto a buffer, whose target they do not report.
pub const REMAPS: &str = "largest=262144 remap_by_munmap remap_one_page remap_by_fixed_mmap \
    remap_by_mremap_away remap_by_madvise remap_by_shmat";

// Only a kernel driver pins pages, so only a guest can send stale ones.
on_beds!(remapped_buffers_carry_fresh_bytes: soft_roce; full soft_iwarp);
fn remapped_buffers_carry_fresh_bytes(on: On) {
    assert_used(&Cases::new(REMAPS).summary(on), "gets registrations");
}

#[test]
fn remapped_buffers_are_registered_again() {
    let report = Cases::new(&format!("counters {REMAPS}")).pass(On::Adapter);
    for case in REMAPS.split_whitespace().skip(1) {
        // Two buffers, in each of three rounds.
        assert_eq!(report.during(case, 0, "registrations"), 2 * 3, "{case}");
    }
}

on_beds!(nothing_is_cached_without_memory_hooks: adapter soft_roce);
fn nothing_is_cached_without_memory_hooks(on: On) {
    let cases = Cases::new(&format!("counters {REMAPS} remap_by_mremap_over"));
    let report = cases.with(|job| job.mca("memory", "^patcher")).pass(on);
    assert!(report.during("remap_by_shmat", 0, "registrations") > 0);
    for (case, open) in report.history(0, "open_registrations") {
        assert_eq!(open, 0, "after {case}");
    }
}

on_beds!(a_reused_buffer_is_registered_once: adapter soft_roce);
fn a_reused_buffer_is_registered_once(on: On) {
    for rank in Cases::new("largest=262144 count=20 reused_buffers").summary(on).ranks {
        assert_eq!((rank.counter("gets"), rank.counter("registrations")), (20, 2), "{rank:?}");
    }
}

on_beds!(children_do_not_disturb_transfers: adapter soft_roce; full soft_iwarp);
fn children_do_not_disturb_transfers(on: On) {
    let line = "ping_pong largest=100000 children_during_transfers \
        largest=1000 children_during_transfers ping_pong";
    assert_used(&Cases::new(line).set("use_eager_rdma=1").summary(on), "gets ring_arrivals");
}
