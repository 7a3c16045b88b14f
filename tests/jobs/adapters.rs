//! Jobs on the software adapter's profile of each family of adapters.
//!
//! A job is healthy on each with no setting. Lifting a quirk brings its driver's fault back, which
//! shows both that the profile has the fault and that the correction is what avoids it.

use std::time::Duration;

use bed::{Job, Output, Summary};

use crate::doctor::{doctor, examine};
use crate::messages::every_case;
use crate::one_sided::{ATOMICS, WINDOWS};
use crate::stage::{
    Cases, DEBIAN_13_MPI, HOST_MPI, MIB, On, assert_unused, assert_used, program, take_turn,
};

const PROFILE: &str = "SOFTWARE_ADAPTER_PROFILE";

fn on(profile: &str, cases: Cases) -> Cases {
    cases.with(|job| job.env(PROFILE, profile))
}

fn summary(profile: &str, line: &str, settings: &str) -> Summary {
    on(profile, Cases::new(line)).set(settings).summary(On::Adapter)
}

/// Runs a job that must fail, and not by hanging.
#[track_caller]
fn failure(cases: Cases) -> Output {
    let output = On::TwoNodeAdapter.run(&cases.job.time_limit(Duration::from_secs(60)));
    assert!(!output.success() && !output.timed_out, "{output}");
    output
}

/// It opens with every pair connecting at once.
fn carries_messages(profile: &str) {
    let line = every_case(On::Adapter);
    let line = line.replace("count=2000 largest=3000000", "count=200 largest=140000");
    let summary = on(profile, Cases::new(&line)).ranks(4).summary(On::Adapter);
    assert_eq!(summary.total("messages_sent"), summary.total("messages_received"));
    assert_used(&summary, "messages_sent gets");
}

fn carries_windows_and_atomics(profile: &str, counter: &str) {
    let cases = Cases::new(&format!("count=20 largest=40000 {WINDOWS} {ATOMICS}")).ranks(4);
    // That leaves the atomics to any device that can do them.
    let summary = on(profile, cases).set("recovery_timeout=0").summary(On::TwoNodeAdapter);
    assert_used(&summary, &format!("puts gets {counter}"));
    assert_eq!(
        summary.total("device_atomics") + summary.total("software_atomics"),
        summary.total(counter)
    );
}

/// A rank that waited out this limit would run into the job's own.
fn finalizes(profile: &str, line: &str) {
    on(profile, Cases::new(line)).ranks(3).set("close_timeout=1000").pass(On::Adapter);
}

macro_rules! profiles {
    ($($profile:ident: $atomics:literal,)*) => {$(
        mod $profile {
            use super::*;
            const NAME: &str = stringify!($profile);

            #[test]
            fn messages_arrive() {
                carries_messages(NAME);
            }

            #[test]
            fn windows_and_atomics_are_exact() {
                carries_windows_and_atomics(NAME, $atomics);
            }

            #[test]
            fn finalize_delivers_accepted_sends() {
                finalizes(NAME, "count=2000 send_then_finalize");
            }

            #[test]
            #[ignore = "the quick tests have one way to finalize"]
            fn ranks_may_leave_one_by_one_or_while_connecting() {
                finalizes(NAME, "largest=100000 alltoall staggered_exits");
                // Nobody receives its messages, so it may warn.
                let cases = on(NAME, Cases::new("finalize_while_connecting")).ranks(3);
                cases.verify(On::Adapter.run(&cases.job));
            }

            #[test]
            #[ignore = "the quick tests have the same cases at a smaller scale"]
            fn every_case_passes_at_full_scale_with_forced_rings() {
                let cases = on(NAME, Cases::new(&every_case(On::Adapter))).ranks(4);
                assert_used(&cases.set("use_eager_rdma=1").summary(On::Adapter), "ring_arrivals");
            }

            #[test]
            #[ignore = "a profile is the same under either series"]
            fn open_mpi_5_runs() {
                let line = format!("count=20 largest=140000 alltoall sizes {WINDOWS} {ATOMICS}");
                let cases = on(NAME, Cases::under(&DEBIAN_13_MPI, &line)).ranks(4);
                assert_used(&cases.summary(On::TwoNodeAdapter), "atomics_served");
            }
        }
    )*};
}

profiles! {
    bnxt_re: "software_atomics",
    cxgb4: "software_atomics",
    hns: "device_atomics",
    irdma: "software_atomics",
    mana: "software_atomics",
    mlx5: "device_atomics",
    qedr: "device_atomics",
}

#[test]
fn bnxt_re_crashes_in_finalize_only_if_its_shared_queues_are_trusted() {
    summary("bnxt_re", "ping_pong", "receive_queues=S,16496,256");
    let output = failure(on("bnxt_re", Cases::new("ping_pong")).set("ignore_quirks=srq"));
    assert!(output.stdout.contains("passed ping_pong"), "{output}");
    assert!(output.stderr.contains("Segmentation fault"), "{output}");
}

#[test]
fn bnxt_re_adds_wrongly_only_if_its_atomics_are_asked_for() {
    let cases = on("bnxt_re", Cases::new("count=20 fetch_and_add"));
    let output = failure(cases.set("software_atomics=0"));
    assert!(output.stderr.contains("FAILED fetch_and_add"), "{output}");
}

#[test]
fn bnxt_re_damages_messages_only_if_inline_data_is_asked_for() {
    let output = failure(on("bnxt_re", Cases::new("ping_pong")).set("max_inline_data=96"));
    assert!(output.stderr.contains("FAILED ping_pong"), "{output}");
}

/// The first rank's device would do the atomics on its memory, and the second cannot request them.
fn beside_mlx5(line: &str) -> Cases {
    let choose = format!("[ $OMPI_COMM_WORLD_RANK = 0 ] || export {PROFILE}=bnxt_re; exec \"$@\"");
    let program = program(&HOST_MPI);
    let job = Job::new(&HOST_MPI, "sh").args(["-c", &choose, "sh"]);
    Cases::new(line).with(|_| job.arg(program).args(line.split_whitespace()))
}

#[test]
fn bnxt_re_never_requests_an_atomic_of_another_familys_device() {
    let cases = beside_mlx5("count=20 fetch_and_add");
    let output = failure(cases.clone().set("recovery_timeout=0"));
    assert!(output.stderr.contains("btl_verbs_software_atomics=1"), "{output}");
    assert_used(&cases.summary(On::TwoNodeAdapter), "atomics_served");
}

#[test]
fn hns_sends_32_bytes_inline_and_refuses_more_if_more_is_asked_for() {
    assert_used(&summary("hns", "ping_pong largest=300 sizes", ""), "inline_requests");
    let output = failure(on("hns", Cases::new("largest=300 sizes")).set("max_inline_data=256"));
    assert!(output.stderr.contains("lost rank"), "{output}");
}

#[test]
fn mana_splits_at_16_mib_and_sends_nothing_inline_whatever_is_asked() {
    let line = format!("ping_pong largest={} one_large_message", 17 * MIB);
    let summary = summary("mana", &line, "max_inline_data=256");
    assert!(summary.rank(1).ports[0].rdma_bytes >= 17 * MIB, "{summary:?}");
    assert_unused(&summary, "inline_requests");
}

#[test]
fn cxgb4_loses_no_message_to_crossing_dials() {
    let cases = Cases::new("count=300 largest=4096 all_flood_all alltoall").ranks(8);
    let summary = on("cxgb4", cases).summary(On::Adapter);
    assert_eq!(summary.total("messages_sent"), summary.total("messages_received"));
}

#[test]
fn doctor_lists_each_profiles_quirks() {
    let _turn = take_turn();
    for (profile, wanted) in [
        ("bnxt_re", &["srq", "atomics", "inline"][..]),
        ("cxgb4", &["flush"]),
        ("hns", &["inline"]),
        ("irdma", &["settings"]),
        ("mana", &["inline", "max_msg_sz"]),
        ("mlx5", &[]),
        ("qedr", &[]),
    ] {
        let verdict = examine(On::Adapter, doctor("").env(PROFILE, profile));
        let quirks = verdict.passes().json["quirks"].as_array().unwrap();
        assert!(quirks.iter().map(|quirk| &quirk["name"]).eq(wanted), "{}", verdict.output);
        for quirk in quirks {
            let words = ["correction", "reason"].map(|key| quirk[key].as_str().unwrap());
            verdict.finds("ok", "soft0:1", &words);
        }
        if profile == "cxgb4" {
            verdict.finds("ok", "soft0:1", &["fixed in rdma-core 54.0", "44.7"]);
        }
    }
}

#[test]
fn doctor_warns_of_a_setting_that_meets_a_quirk() {
    let _turn = take_turn();
    for (profile, setting, words) in [
        ("irdma", "ib_timeout 20", ["btl_verbs_ib_timeout is set", "no effect"]),
        ("mana", "max_inline_data 64", ["btl_verbs_max_inline_data is set", "Unset it"]),
        ("bnxt_re", "receive_queues S,16k,64", ["per-peer", "add srq to btl_verbs_ignore_quirks"]),
        ("bnxt_re", "software_atomics 0", ["atomics is lifted", "44.3"]),
    ] {
        let command = doctor(&format!("--mca btl_verbs_{setting}")).env(PROFILE, profile);
        examine(On::Adapter, command).passes().finds("warning", "soft0:1", &words);
    }
}

#[test]
fn bnxt_re_takes_a_flush_at_the_end_of_a_list() {
    // A small pool makes a stream of long eager messages queue, and flush.
    let line = "count=3000 largest=16000 all_flood_all";
    assert_used(&summary("bnxt_re", line, "send_pool_size=256k"), "flushes");
}
