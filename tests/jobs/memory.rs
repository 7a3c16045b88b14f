//! The registration cache never serves stale pages, and children do not disturb transfers.
//!
//! Only a kernel driver pins pages, so only a guest can send stale ones.

use bed::{Host, OpenMpi};

use crate::outages::within;
use crate::stage::{
    Cases, DEBIAN_13_MPI, HOST_MPI, On, assert_unused, assert_used, every_series, library, on_beds,
};

/// Each leaves anonymous memory at the buffer's address.
const ANONYMOUS_REMAPS: &str = "remap_by_munmap remap_one_page remap_by_fixed_mmap \
    remap_by_mremap_away remap_by_mremap_over remap_by_mremap_dontunmap remap_by_madvise \
    remap_by_madvise_locked remap_by_madvise_free remap_by_raw_munmap remap_by_raw_madvise";
const OTHER_REMAPS: &str = "remap_by_raw_brk remap_by_shmat remap_by_shmdt remap_by_hole \
    remap_by_truncation remap_by_private_truncation remap_by_another_process";

fn every_remap(mpi: &OpenMpi) -> Cases {
    Cases::under(mpi, &format!("largest=262144 {ANONYMOUS_REMAPS} {OTHER_REMAPS}"))
}

pub fn without_userfaultfd(cases: Cases) -> Cases {
    cases.with(|job| job.preload(library(&HOST_MPI, "deny_userfaultfd.c")))
}

on_beds!(remapped_buffers_carry_fresh_bytes: soft_roce; full soft_iwarp);
fn remapped_buffers_carry_fresh_bytes(on: On) {
    for mpi in every_series() {
        let summary = every_remap(mpi).summary(on);
        assert_used(&summary, "gets registrations");
        assert_eq!(summary.rank(0).ports[0].registration_cache, "userfaultfd");
    }
}

#[test]
fn remapped_buffers_carry_fresh_bytes_without_open_mpis_hooks() {
    assert_used(&every_remap(&HOST_MPI).mca("memory", "^patcher").summary(On::SoftRoce), "gets");
}

#[test]
fn remapped_buffers_carry_fresh_bytes_without_userfaultfd() {
    let summary = without_userfaultfd(every_remap(&HOST_MPI)).summary(On::SoftRoce);
    assert_used(&summary, "gets unwatched_buffers");
    assert_unused(&summary, "open_registrations");
    assert_eq!(summary.rank(0).ports[0].registration_cache, "off");
}

#[test]
fn remapped_buffers_are_registered_again() {
    let report =
        Cases::new(&format!("counters largest=262144 {ANONYMOUS_REMAPS}")).pass(On::Adapter);
    for case in ANONYMOUS_REMAPS.split_whitespace() {
        // Two buffers, in each of three rounds.
        assert_eq!(report.during(case, 0, "registrations"), 2 * 3, "{case}");
    }
}

#[test]
fn huge_pages_are_cached_until_they_are_discarded() {
    On::SoftRoce.bed().shell(Host::First, "echo 8 >/proc/sys/vm/nr_hugepages").unwrap();
    let summary = Cases::new("largest=100000 remap_huge_pages").summary(On::SoftRoce);
    assert_eq!(summary.rank(0).counter("registrations"), 2 * 3);
}

#[test]
fn an_address_is_not_trusted_while_munmap_has_yet_to_report_it() {
    let cases = Cases::new("largest=65536 count=5 reuse_an_address_before_munmap_returns");
    assert_used(&cases.summary(On::SoftRoce), "gets");
}

fn disturb_memory(on: On, mpi: &OpenMpi, seed: u32, prepare: impl Fn(Cases) -> Cases) {
    let count = if on.is_emulated() { 12 } else { 300 };
    let cases =
        Cases::under(mpi, &format!("threads count={count} largest=294912 threads_disturb_memory"));
    let cases = cases.mca("mpi_yield_when_idle", 1).with(|job| job.env("SEED", seed.to_string()));
    assert_used(&prepare(cases).summary(on), "gets registrations");
}

fn disturb_memory_in_every_setting(on: On, seed: u32) {
    for mpi in every_series() {
        disturb_memory(on, mpi, seed, |cases| cases);
    }
    disturb_memory(on, &HOST_MPI, seed + 1, without_userfaultfd);
    // Each gives freed pages back at once, as it would in a long job.
    let allocators = [
        ("libjemalloc.so.2", "MALLOC_CONF", "dirty_decay_ms:0,muzzy_decay_ms:0"),
        ("libtcmalloc_minimal.so.4", "TCMALLOC_AGGRESSIVE_DECOMMIT", "1"),
    ];
    for (allocator, name, value) in allocators {
        let prepare = |cases: Cases| cases.with(|job| job.preload(allocator).env(name, value));
        disturb_memory(on, &HOST_MPI, seed + 2, prepare);
    }
}

on_beds!(threads_map_unmap_and_remap_between_transfers:; full adapter soft_roce soft_iwarp);
fn threads_map_unmap_and_remap_between_transfers(on: On) {
    disturb_memory_in_every_setting(on, 0);
}

#[test]
#[ignore = "slow in guests"]
fn threads_map_unmap_and_remap_under_more_seeds() {
    (1..5).for_each(|round| disturb_memory_in_every_setting(On::SoftRoce, 3 * round));
}

on_beds!(a_reused_buffer_is_registered_once: adapter; full soft_roce);
fn a_reused_buffer_is_registered_once(on: On) {
    let line = "counters largest=262144 count=20 reused_buffers reused_static_and_stack_buffers";
    let report = Cases::new(line).pass(on);
    for case in line.split(' ').skip(3) {
        let counts = ["gets", "registrations"].map(|counter| report.during(case, 0, counter));
        assert_eq!(counts, [20, 2], "{case}");
    }
}

#[test]
fn a_hit_makes_a_system_call_only_if_there_may_be_other_threads() {
    for mpi in every_series() {
        for (threads, registrations) in [("", 2), ("threads", 2 + 2 * 10)] {
            let line = format!("{threads} count=10 reused_buffers_with_no_answer_from_the_kernel");
            let summary = Cases::under(mpi, &line).summary(On::Adapter);
            assert_eq!(summary.rank(0).counter("registrations"), registrations, "{line}");
        }
    }
}

#[test]
fn a_mapping_that_another_userfaultfd_has_is_not_cached() {
    let summary = Cases::new("remap_under_another_userfaultfd").summary(On::Adapter);
    assert_eq!(summary.rank(0).counter("registrations"), 2 * 3);
}

#[test]
fn memory_that_cannot_be_watched_is_copied_when_short_and_else_registered_each_time() {
    for (bytes, gets) in [(100_000, 0), (300_000, 20)] {
        let line = |case| format!("largest={bytes} count=20 {case}");
        let all = [
            Cases::new(&line("reused_shared_buffers")),
            without_userfaultfd(Cases::new(&line("reused_buffers"))),
            Cases::new(&line("reused_buffers")).mca("mpi_leave_pinned", 0),
        ];
        for summary in all.map(|cases| cases.summary(On::Adapter)) {
            let counters = ["gets", "registrations", "open_registrations", "registration_failures"];
            assert_eq!(counters.map(|it| summary.rank(0).counter(it)), [gets, 2 * gets, 0, 0]);
        }
    }
}

#[test]
fn leave_pinned_trusts_open_mpis_hooks_where_userfaultfd_is_blind() {
    for mpi in every_series() {
        let line = "counters largest=262144 count=20 reused_shared_buffers remap_by_munmap";
        let cases = Cases::under(mpi, line).mca("mpi_leave_pinned", 1);
        for cases in [cases.clone(), without_userfaultfd(cases)] {
            let report = cases.pass(On::Adapter);
            assert_eq!(report.during("reused_shared_buffers", 0, "registrations"), 2);
            assert_eq!(report.during("remap_by_munmap", 0, "registrations"), 2 * 3);
        }
    }
}

#[test]
fn leave_pinned_caches_nothing_without_those_hooks() {
    let cases = without_userfaultfd(Cases::new("largest=262144 count=3 reused_buffers"));
    let summary = cases.mca("mpi_leave_pinned", 1).mca("memory", "^patcher").summary(On::Adapter);
    assert_eq!(summary.rank(0).ports[0].registration_cache, "off");
}

#[test]
fn caching_survives_a_restart_of_mpi_sessions() {
    for leave_pinned in ["auto", "1"] {
        let cases =
            Cases::under(&DEBIAN_13_MPI, "count=3 sessions").mca("mpi_leave_pinned", leave_pinned);
        let summary = cases.summary(On::Adapter);
        assert_eq!(summary.ranks.len(), 2 * 3);
        for rank in summary.ranks {
            assert_eq!((rank.counter("gets"), rank.counter("registrations")), (3, 2), "{rank:?}");
        }
    }
}

#[test]
fn the_cache_is_bounded() {
    let summary = Cases::new("largest=20000 count=5000 many_buffers").summary(On::Adapter);
    let counts = ["registrations", "open_registrations"].map(|it| summary.rank(0).counter(it));
    assert_eq!(counts, [5000 + 1, 4096]);
}

#[test]
fn freed_pages_are_unpinned_while_the_program_computes() {
    within(60, Cases::new("freed_pages_are_unpinned")).pass(On::SoftRoce);
}

#[test]
fn freeing_memory_never_ends_the_process() {
    for mpi in every_series() {
        Cases::under(mpi, "memory_freed_before_its_window").pass(On::TwoNodeAdapter);
    }
}

#[test]
fn watching_a_mapping_changes_nothing_for_the_program() {
    Cases::new("grow_a_mapping_after_sending_a_part").pass(On::Adapter);
    within(30, Cases::new("unmap_after_finalize_beside_a_child")).pass(On::Adapter);
}

on_beds!(children_do_not_disturb_transfers: adapter soft_roce; full soft_iwarp);
fn children_do_not_disturb_transfers(on: On) {
    let line = "ping_pong largest=100000 children_during_transfers \
        largest=1000 children_during_transfers ping_pong";
    assert_used(&Cases::new(line).set("use_eager_rdma=1").summary(on), "gets ring_arrivals");
}
