//! Windows and atomics, which osc/rdma must route over the plug-in with no setting.

use crate::exits::methods;
use crate::network::assert_stopped_saying;
use crate::stage::{
    Cases, HOST_MPI, On, assert_unused, assert_used, every_series, library, on_beds,
};

pub const WINDOWS: &str = "created_window allocated_window dynamic_window strided_window_access";
pub const ATOMICS: &str = "fetch_and_add fetch_and_add_under_lock compare_and_swap accumulate \
    exclusive_lock other_operations unaligned_word compare_and_swap_in_allocated_window";

pub fn scale(on: On) -> &'static str {
    if on.is_emulated() { "count=10 largest=40000" } else { "count=300 largest=1000000" }
}

fn spans_hosts(on: On) -> bool {
    matches!(on, On::TwoGuests | On::TwoNodeAdapter)
}

fn ranks(on: On) -> usize {
    if spans_hosts(on) { 4 } else { 3 }
}

on_beds!(every_window_works_in_every_mode: adapter two_node_adapter soft_roce soft_iwarp; full two_guests);
fn every_window_works_in_every_mode(on: On) {
    let on_one_host = if spans_hosts(on) { "" } else { "shared_window" };
    let cases = Cases::new(&format!("{} {WINDOWS} {on_one_host}", scale(on)));
    assert_used(&cases.ranks(ranks(on)).summary(on), "puts gets");
}

#[test]
fn a_rank_alone_on_its_node_addresses_its_own_window_in_its_own_unit() {
    for mpi in every_series() {
        let summary = Cases::under(mpi, "windows_of_different_units").summary(On::TwoNodeAdapter);
        assert_used(&summary, "puts");
    }
}

on_beds!(windows_use_the_plugin_beside_shared_memory: two_node_adapter; full two_guests);
fn windows_use_the_plugin_beside_shared_memory(on: On) {
    let cases = Cases::new(&format!("{} allocated_window fetch_and_add", scale(on))).ranks(4);
    let summary = cases.with(|job| job.mca("btl", "self,vader,verbs")).summary(on);
    assert_used(&summary, "puts gets atomics_served");
}

on_beds!(device_atomics_give_exact_totals: adapter two_node_adapter soft_roce; full two_guests);
fn device_atomics_give_exact_totals(on: On) {
    let cases = Cases::new(&format!("{} {ATOMICS}", scale(on))).ranks(ranks(on));
    let summary = cases.set("software_atomics=0").summary(on);
    assert_used(&summary, "device_atomics");
    assert_unused(&summary, "software_atomics atomics_served");
}

on_beds!(software_atomics_give_exact_totals: adapter two_node_adapter soft_iwarp; full soft_roce two_guests);
fn software_atomics_give_exact_totals(on: On) {
    let cases = Cases::new(&format!("{} {ATOMICS}", scale(on))).ranks(ranks(on));
    let summary = cases.summary(on);
    assert_used(&summary, "software_atomics atomics_served");
    assert_unused(&summary, "device_atomics");
}

on_beds!(locks_and_data_cross_the_device_between_hosts: two_node_adapter; full two_guests);
fn locks_and_data_cross_the_device_between_hosts(on: On) {
    let count = 10;
    // This case has no atomic of its own: the ones counted are those of its locks.
    let summary = Cases::new(&format!("count={count} exclusive_lock")).ranks(4).summary(on);
    for remote in [summary.rank(2), summary.rank(3)] {
        assert!(remote.counter("puts") >= count && remote.counter("gets") >= count, "{remote:?}");
        assert!(remote.counter("software_atomics") >= 2 * count, "{remote:?}");
    }
    assert!(summary.rank(0).counter("loopback_operations") >= 2 * count, "{summary:?}");
}

on_beds!(operations_finish_while_the_target_computes: two_node_adapter; full two_guests soft_roce soft_iwarp);
fn operations_finish_while_the_target_computes(on: On) {
    let cases = Cases::new("count=20 target_computes").ranks(ranks(on));
    assert_used(&cases.clone().set("software_atomics=0").summary(on), "puts gets");
    let summary = cases.summary(on);
    assert!(summary.rank(0).counter("atomics_served") >= 20, "{summary:?}");
}

on_beds!(a_rank_outside_mpi_accepts_connections: adapter soft_roce; full soft_iwarp);
fn a_rank_outside_mpi_accepts_connections(on: On) {
    for method in methods(on) {
        Cases::new("connect_to_a_sleeper").set(method).pass(on);
    }
}

on_beds!(a_dynamic_window_may_change_between_accesses: two_node_adapter; full two_guests);
fn a_dynamic_window_may_change_between_accesses(on: On) {
    for mpi in every_series() {
        let cases = Cases::under(mpi, "count=20 largest=40000 dynamic_window_that_changes");
        assert_used(&cases.ranks(4).summary(on), "atomics_served");
    }
}

#[test]
fn a_programs_own_lock_word_is_left_alone() {
    for is_lock_free in [0, 1] {
        let cases = Cases::new("lock_word_that_looks_like_osc_rdmas");
        cases.mca("osc_rdma_acc_single_intrinsic", is_lock_free).pass(On::TwoNodeAdapter);
    }
}

on_beds!(a_read_only_window_serves_gets: soft_roce; full soft_iwarp two_guests);
fn a_read_only_window_serves_gets(on: On) {
    for mpi in every_series() {
        assert_used(&Cases::under(mpi, "largest=100000 read_only_window").summary(on), "gets");
    }
}

#[test]
fn a_window_that_cannot_be_registered_is_refused_with_the_reason() {
    let output = On::SoftRoce.run(&Cases::new("unreadable_window").job);
    assert_stopped_saying(&output, &["for a window", "Bad address", "cannot be pinned"]);
}

#[test]
fn an_atomic_that_fetches_nothing_registers_nothing_of_the_plugins() {
    let cases = Cases::new("counters count=1 exclusive_lock count=50 exclusive_lock");
    let shim = library(&HOST_MPI, "forbid_exposing_the_plugin.c");
    let report =
        cases.mca("mpi_leave_pinned", 0).with(|job| job.preload(shim)).pass(On::TwoNodeAdapter);
    let [(_, first), (_, both)] = report.history(1, "registrations")[..] else { panic!() };
    assert_eq!(both, 2 * first);
}
