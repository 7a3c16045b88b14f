//! Ranks that are set up differently, and what a user can ask a puzzling job to tell.

use crate::network::{Held, assert_stopped_saying};
use crate::stage::{Cases, On, on_beds, take_turn};

/// Runs each rank under another command.
pub fn wrapped(wrapper: &[&str], line: &str) -> Cases {
    Cases::new(line).with(|job| job.through(wrapper))
}

/// One rank for each value of `receive_queues`.
fn with_queues(queues: &[&str], line: &str) -> Cases {
    let script = r#"OMPI_MCA_btl_verbs_receive_queues=$(printenv "QUEUES_$PMIX_RANK") exec "$@""#;
    let cases = wrapped(&["sh", "-c", script, "sh"], line).ranks(queues.len());
    queues.iter().enumerate().fold(cases, |cases, (rank, queues)| {
        cases.with(|job| job.env(&format!("QUEUES_{rank}"), queues))
    })
}

on_beds!(queues_of_the_same_sizes_agree_whatever_their_kinds_and_depths: adapter; full soft_roce soft_iwarp);
fn queues_of_the_same_sizes_agree_whatever_their_kinds_and_depths(on: On) {
    let queues = ["P,256,8:S,16384,64", "S,256,512:P,16384,4", "P,256,128:P,16384,32"];
    let line = "count=150 largest=70000 alltoall sizes stream bursts all_flood_all";
    let summary = with_queues(&queues, line).summary(on);
    assert_eq!(summary.total("messages_sent"), summary.total("messages_received"));
    let pinned = |rank| summary.rank(rank).counter("peak_pinned_bytes");
    assert!(pinned(0) != pinned(1) && pinned(1) != pinned(2), "{summary:?}");
}

on_beds!(queues_of_other_sizes_stop_the_job_with_both_values: adapter; full two_guests);
fn queues_of_other_sizes_stop_the_job_with_both_values(on: On) {
    let output = on.run(&with_queues(&["S,16384,64", "P,256,8:S,32768,64"], "ping_pong").job);
    let words = ["rank 0", "rank 1", "[16384]", "[256, 32768]", "btl_verbs_receive_queues"];
    assert_stopped_saying(&output, &words);
}

#[test]
fn the_stall_report_says_what_a_stuck_rank_waits_for() {
    let cases = Cases::new("count=1000 largest=4000 send_until_released")
        .set("stall_report=0.3 receive_queues=P,16384,8 use_eager_rdma=0");
    let _turn = take_turn();
    let job = Held::start(&cases, On::Adapter.bed());
    job.running.wait_for("stalled").unwrap();
    job.release();
    let output = cases.verify(job.output());
    let said = |rank: usize, words: &str| {
        let prefix = format!("btl_verbs: [rank {rank} on ");
        output.stderr.lines().any(|line| line.starts_with(&prefix) && line.contains(words))
    };
    assert!(said(0, "stalled: no RDMA traffic for 0.3 s"), "{output}");
    assert!(said(0, "] rank 1: ") && !said(0, "rank 1: 0 messages queued"), "{output}");
    assert!(said(0, ", 0 receive credits"), "{output}");
    assert!(!said(1, "stalled"), "a rank outside MPI is not stuck: {output}");
}

#[test]
fn verbose_output_shows_decisions_and_effective_settings() {
    let cases = Cases::new("ping_pong").set("signal_batch=16 if_exclude=soft0:2").with(|job| {
        let job = job.env("SOFTWARE_ADAPTER_PORTS", "2").mca("btl_base_verbose", 100);
        job.mca("btl_openib_ib_timeout", 21).mca("btl_openib_free_list_max", 7)
    });
    let output = cases.verify(On::Adapter.run(&cases.job));
    for words in [
        &["btl_verbs_signal_batch", "16"][..],
        &["btl_verbs_ib_timeout", "21", "btl_openib_ib_timeout"],
        &["btl_openib_free_list_max is ignored"],
        &["] using soft0:1", "udcm"],
        &["not using soft0:2", "btl_verbs_if_exclude"],
        &["receive queues as fitted", "S,"],
        &["eager limit on this device: 12400"],
        &["registration cache: userfaultfd"],
    ] {
        let says_all = |line: &str| {
            line.starts_with("btl_verbs: [rank 0 ") && words.iter().all(|word| line.contains(word))
        };
        assert!(output.stderr.lines().any(says_all), "no line has {words:?}: {output}");
    }
}
