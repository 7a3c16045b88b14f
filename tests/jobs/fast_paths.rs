//! The whole list of messages with each fast path on and off, and counters to prove which it was.

use bed::Summary;

use crate::messages::every_case;
use crate::stage::{Cases, On, assert_unused, assert_used, on_beds};

fn run_with(settings: &str, on: On) -> Summary {
    let summary = Cases::new(&every_case(on)).ranks(3).set(settings).summary(on);
    assert_eq!(summary.total("messages_sent"), summary.total("messages_received"));
    summary
}

fn assert_method(summary: &Summary, method: &str) {
    assert!(summary.ranks.iter().all(|rank| rank.ports[0].method == method), "{summary:?}");
}

on_beds!(the_defaults_suit_the_device: adapter unordered_adapter soft_roce);
fn the_defaults_suit_the_device(on: On) {
    let summary = run_with("", on);
    assert_used(&summary, "sends ring_writes ring_arrivals inline_requests packs gets");
    assert_unused(&summary, "registration_failures dropped_handshakes");
    assert_method(&summary, if on == On::SoftRoce { "rdmacm" } else { "udcm" });
}

on_beds!(eager_rdma_can_be_forced: unordered_adapter; full soft_roce two_guests soft_iwarp);
fn eager_rdma_can_be_forced(on: On) {
    let summary = run_with("use_eager_rdma=1", on);
    assert_used(&summary, "ring_writes ring_arrivals");
}

on_beds!(a_full_ring_falls_back_to_sends: adapter unordered_adapter; full soft_roce);
fn a_full_ring_falls_back_to_sends(on: On) {
    let summary = run_with("use_eager_rdma=1 eager_rdma_size=4096", on);
    assert_used(&summary, "ring_writes ring_fallbacks");
}

on_beds!(only_some_peers_get_a_ring: adapter; full soft_roce);
fn only_some_peers_get_a_ring(on: On) {
    let summary = run_with("use_eager_rdma=1 max_eager_rdma=1 eager_rdma_threshold=1", on);
    assert!(summary.ranks.iter().all(|rank| rank.counter("ring_arrivals") > 0), "{summary:?}");
    assert!(summary.total("sends") > 100, "{summary:?}");
}

on_beds!(eager_rdma_can_be_turned_off: adapter);
fn eager_rdma_can_be_turned_off(on: On) {
    assert_unused(&run_with("use_eager_rdma=0", on), "ring_writes ring_arrivals");
}

on_beds!(coalescing_can_be_turned_off: adapter; full soft_roce);
fn coalescing_can_be_turned_off(on: On) {
    assert_unused(&run_with("use_message_coalescing=0", on), "packs packed_messages held_messages");
}

on_beds!(inline_data_can_be_turned_off: adapter; full soft_roce);
fn inline_data_can_be_turned_off(on: On) {
    assert_unused(&run_with("max_inline_data=0", on), "inline_requests");
}

on_beds!(large_messages_are_copied_without_put_and_get: adapter; full soft_roce);
fn large_messages_are_copied_without_put_and_get(on: On) {
    assert_unused(&run_with("flags=send", on), "puts gets registrations");
}

on_beds!(large_messages_are_put_without_get: adapter; full soft_roce soft_iwarp two_guests);
fn large_messages_are_put_without_get(on: On) {
    let summary = run_with("flags=send,put", on);
    assert_used(&summary, "puts");
    assert_unused(&summary, "gets");
}

on_beds!(every_request_can_be_signaled: adapter; full soft_roce);
fn every_request_can_be_signaled(on: On) {
    let summary = run_with("signal_batch=1", on);
    // A peer that closes first may leave the last few requests unanswered.
    assert!(summary.total("send_completions") * 100 >= summary.total("work_requests") * 98);
}

on_beds!(the_datagram_handshake_works_on_roce: soft_roce; full two_guests);
fn the_datagram_handshake_works_on_roce(on: On) {
    assert_method(&run_with("cpc_include=udcm", on), "udcm");
}

on_beds!(a_tiny_shared_queue_is_never_stuck: adapter soft_roce; full soft_iwarp);
fn a_tiny_shared_queue_is_never_stuck(on: On) {
    let summary = run_with("receive_queues=S,65536,8,4,2 use_eager_rdma=0", on);
    assert_used(&summary, "credit_stalls");
}

on_beds!(tiny_per_peer_queues_are_never_stuck: adapter; full soft_roce soft_iwarp);
fn tiny_per_peer_queues_are_never_stuck(on: On) {
    let summary = run_with("receive_queues=P,128,4:P,65536,4 use_eager_rdma=0", on);
    assert_used(&summary, "credit_stalls credit_updates");
}

on_beds!(tiny_queues_work_beside_rings: adapter unordered_adapter; full soft_roce);
fn tiny_queues_work_beside_rings(on: On) {
    for queues in ["S,65536,8,4,2", "P,128,4:P,65536,4"] {
        let summary = run_with(&format!("receive_queues={queues} use_eager_rdma=1"), on);
        assert_used(&summary, "ring_writes sends");
    }
}

on_beds!(openib_queue_layouts_work: adapter; full soft_roce);
fn openib_queue_layouts_work(on: On) {
    for queues in [
        "S,128,256,192,128:S,2048,1024,1008,64:S,12288,1024,1008,64:S,65536,1024,1008,64",
        "P,65536,256,192,128:S,128,256,192,128:S,2048,1024,1008,64:S,65536,1024,1008,64",
        "P,128,32:P,2048,32:P,12288,32",
    ] {
        let summary = run_with(&format!("receive_queues={queues}"), on);
        assert!(summary.rank(0).counter("connections") >= 2 * 3, "{summary:?}");
    }
}

on_beds!(every_fast_path_can_be_off_at_once: adapter; full soft_roce soft_iwarp);
fn every_fast_path_can_be_off_at_once(on: On) {
    let settings =
        "use_eager_rdma=0 use_message_coalescing=0 max_inline_data=0 flags=send signal_batch=1";
    assert_unused(&run_with(settings, on), "ring_writes packs inline_requests puts gets");
}
