//! However a job ends, accepted sends arrive, and a correct program prints nothing.

use bed::Output;

use crate::stage::{Cases, On, on_beds};

/// A rank that waited out this limit would run into the job's own.
const NO_GIVING_UP: &str = "close_timeout=1000";

/// Both connection methods, where the bed has both.
pub fn methods(on: On) -> &'static [&'static str] {
    match on {
        On::SoftRoce | On::TwoGuests => &["cpc_include=rdmacm", "cpc_include=udcm"],
        _ => &[""],
    }
}

fn end_with(line: &str, on: On) {
    for method in methods(on) {
        Cases::new(line).ranks(3).set(method).set(NO_GIVING_UP).pass(on);
    }
}

on_beds!(finalize_delivers_accepted_sends: adapter; full soft_roce two_guests soft_iwarp);
fn finalize_delivers_accepted_sends(on: On) {
    end_with("count=2000 send_then_finalize", on);
}

on_beds!(ranks_may_leave_one_by_one: adapter soft_iwarp; full soft_roce two_guests);
fn ranks_may_leave_one_by_one(on: On) {
    end_with("largest=100000 alltoall staggered_exits", on);
}

on_beds!(ranks_may_leave_while_connecting: adapter; full soft_roce two_guests soft_iwarp);
fn ranks_may_leave_while_connecting(on: On) {
    for method in methods(on) {
        let cases = Cases::new("finalize_while_connecting").ranks(3).set(method);
        assert_only_warns_of_a_finalized_peer(&cases.verify(on.run(&cases.job)));
    }
}

/// For a program that sends what nobody receives. Whether those messages leave in time is a race.
#[track_caller]
pub fn assert_only_warns_of_a_finalized_peer(output: &Output) {
    let is_warning = |line: &str| {
        line.starts_with("btl_verbs: warning:") && line.contains("the peer has finalized")
    };
    assert!(output.stderr.lines().all(is_warning), "{output}");
}

on_beds!(ranks_may_leave_without_waiting_for_each_other: adapter; full soft_roce two_guests soft_iwarp);
fn ranks_may_leave_without_waiting_for_each_other(on: On) {
    let cases = Cases::new("largest=100000 alltoall staggered_exits").ranks(3);
    cases.with(|job| job.mca("async_mpi_finalize", 1)).pass(on);
}

on_beds!(short_jobs_always_end_quietly: ; full adapter soft_roce);
fn short_jobs_always_end_quietly(on: On) {
    for _ in 0..10 {
        end_with("largest=64 alltoall count=10 send_then_finalize", on);
    }
}
