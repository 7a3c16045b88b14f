//! What a message costs, in counts: requests, completions, header bytes and pinned memory.

use bed::Job;

use crate::stage::{Cases, HOST_MPI, MIB, On, on_beds};

const MESSAGES: u64 = 3200;

on_beds!(small_messages_share_their_completions: adapter; full soft_roce);
fn small_messages_share_their_completions(on: On) {
    for eager_rdma in [0, 1] {
        let cases = Cases::new(&format!("count={MESSAGES} stream bursts"));
        let settings = format!("use_message_coalescing=0 use_eager_rdma={eager_rdma}");
        let summary = cases.set(&settings).summary(on);
        let sender = summary.rank(0);
        assert!(sender.counter("messages_sent") >= 2 * MESSAGES, "{sender:?}");
        assert!(sender.counter("send_completions") <= 2 * MESSAGES / 32, "{sender:?}");
    }
}

on_beds!(a_lone_message_is_one_inline_request: adapter; full soft_roce);
fn a_lone_message_is_one_inline_request(on: On) {
    let count = 640;
    let summary = Cases::new(&format!("count={count} ping_pong")).summary(on);
    for rank in &summary.ranks {
        assert!(rank.counter("inline_requests") >= count, "{rank:?}");
        assert!(rank.counter("work_requests") <= count + count / 32, "{rank:?}");
        assert!(rank.counter("send_completions") <= count / 32, "{rank:?}");
        // The closing barrier can follow the last reply with no poll between them.
        assert!(rank.counter("held_messages") <= 1, "{rank:?}");
    }
}

on_beds!(a_software_device_sends_32_kib_eagerly_in_two_frames: soft_roce; full soft_iwarp);
fn a_software_device_sends_32_kib_eagerly_in_two_frames(on: On) {
    let [one, two, read] = [16 << 10, 32 << 10, 33 << 10].map(|bytes| {
        let cases = Cases::new(&format!("largest={bytes} one_large_message"));
        let summary = cases.set("use_message_coalescing=0").summary(on);
        ["messages_sent", "sends", "gets"].map(|name| summary.total(name))
    });
    assert_eq!((two, one[2], read[2]), ([one[0], one[1] + 1, 0], 0, 1));
}

on_beds!(a_message_has_at_most_six_bytes_of_header: adapter; full soft_roce);
fn a_message_has_at_most_six_bytes_of_header(on: On) {
    for case in ["ping_pong", "bursts"] {
        let summary = Cases::new(&format!("count=320 {case}")).set("use_eager_rdma=0").summary(on);
        let (bytes, messages) = (summary.total("header_bytes"), summary.total("messages_sent"));
        assert!((messages..=6 * messages).contains(&bytes), "{summary:?}");
    }
}

on_beds!(the_plugin_does_not_allocate_for_each_message: adapter; full soft_roce);
fn the_plugin_does_not_allocate_for_each_message(on: On) {
    let source = bed::workspace().join("tests/jobs/files/count_allocations.c");
    let rounds = if on.is_emulated() { 150 } else { 2000 };
    let job = Job::new(&HOST_MPI, HOST_MPI.compile(&[source]).unwrap()).arg(rounds.to_string());
    let output = on.run(&job).checked().unwrap();
    let counts: Vec<u64> = output.stdout.split_whitespace().map(|n| n.parse().unwrap()).collect();
    let [warming, steady] = counts[..] else { panic!("{output}") };
    // A list may reach a new length, and the replay log grows while the peer lags. A round has 136 messages.
    assert!(warming > 64 && steady <= 32 + rounds / 20, "{output}");
}

on_beds!(two_ranks_pin_at_most_4_mib: adapter; full soft_roce);
fn two_ranks_pin_at_most_4_mib(on: On) {
    let cases = Cases::new("count=640 ping_pong stream bursts largest=8192 sizes alltoall");
    for rank in cases.set("use_eager_rdma=1").summary(on).ranks {
        assert!((1..=4 * MIB).contains(&rank.counter("peak_pinned_bytes")), "{rank:?}");
    }
}

#[test]
fn ranks_that_never_talk_are_never_connected() {
    let summary = Cases::new("largest=8 staggered_exits").ranks(5).summary(On::Adapter);
    let connections: Vec<_> = summary.ranks.iter().map(|r| r.counter("connections")).collect();
    assert_eq!(connections, [1, 2, 2, 2, 1]);
}
